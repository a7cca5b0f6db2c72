"""Differentiable statistics for curves: exceedance, Fréchet regression and expectiles."""

from . import datasets, plot, simulate
from ._checks.messages import JaxfdaWarning
from ._data.cells import map_cells
from ._data.curves import Curves
from ._data.sample import Sample
from ._distributions.exceedance import Exceedance
from ._distributions.joint import joint_exceedance
from ._distributions.pairwise import pairwise_wasserstein
from ._distributions.spells import Spells, spells, without_spells
from ._distributions.transform import exceedance, pool, soft_exceedance
from ._distributions.wasserstein import frechet_mean, wasserstein
from ._inference.bands import Band, bootstrap_band
from ._inference.calibration import calibrate
from ._inference.change import ChangePoint, change_point
from ._inference.checkpoint import read_checkpoint
from ._inference.conformal import conformal_band, conformal_radius
from ._inference.effects import Effects, effects
from ._inference.monte_carlo import monte_carlo
from ._inference.significance import FrechetTest, frechet_test
from ._math.monotone import project_monotone
from ._math.tuning import Tuned, tune
from ._regression.backtest import (
    Backtest,
    Lagged,
    backtest,
    lagged_curves,
    persistence_forecaster,
    regression_forecaster,
)
from ._regression.expectile import expectile
from ._regression.fit import Fit
from ._regression.frechet_fit import FrechetFit
from ._regression.global_frechet import GlobalFrechetFit, global_frechet
from ._regression.local_frechet import LocalFrechetFit, local_frechet
from ._regression.losses import expectile_loss, pinball_loss
from ._regression.metrics import DerivativeMetric, L2Metric, PCAMetric
from ._regression.selection import CovariateSelection, select_covariates
from ._regression.tail import expectile_regression, quantile_regression
from ._regression.tail_fit import ExpectileFit
from ._regression.trend import SpatialTrend, spatial_trend
from ._smoothing.bandwidth import loo_error, select_bandwidth
from ._smoothing.climatology import climatology
from ._smoothing.denoise import denoise
from ._smoothing.fpca import FPCA, fpca
from ._smoothing.smoothing import smooth

__version__ = "0.6.0"

__all__ = [
    "FPCA",
    "Backtest",
    "Band",
    "ChangePoint",
    "CovariateSelection",
    "Curves",
    "DerivativeMetric",
    "Effects",
    "Exceedance",
    "ExpectileFit",
    "Fit",
    "FrechetFit",
    "FrechetTest",
    "GlobalFrechetFit",
    "JaxfdaWarning",
    "L2Metric",
    "Lagged",
    "LocalFrechetFit",
    "PCAMetric",
    "Sample",
    "SpatialTrend",
    "Spells",
    "Tuned",
    "backtest",
    "bootstrap_band",
    "calibrate",
    "change_point",
    "climatology",
    "conformal_band",
    "conformal_radius",
    "datasets",
    "denoise",
    "effects",
    "exceedance",
    "expectile",
    "expectile_loss",
    "expectile_regression",
    "fpca",
    "frechet_mean",
    "frechet_test",
    "global_frechet",
    "joint_exceedance",
    "lagged_curves",
    "local_frechet",
    "loo_error",
    "map_cells",
    "monte_carlo",
    "pairwise_wasserstein",
    "persistence_forecaster",
    "pinball_loss",
    "plot",
    "pool",
    "project_monotone",
    "quantile_regression",
    "read_checkpoint",
    "regression_forecaster",
    "select_bandwidth",
    "select_covariates",
    "simulate",
    "smooth",
    "soft_exceedance",
    "spatial_trend",
    "spells",
    "tune",
    "wasserstein",
    "without_spells",
]

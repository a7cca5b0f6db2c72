"""Differentiable statistics for curves: exceedance, Fréchet regression and expectiles."""

from . import datasets, plot, simulate
from ._curves.bandwidth import loo_error, select_bandwidth
from ._curves.curves import Curves
from ._curves.denoise import denoise
from ._curves.smoothing import smooth
from ._exceedance.events import Spells, joint_exceedance, spells
from ._exceedance.exceedance import Exceedance
from ._exceedance.fit import FrechetFit
from ._exceedance.global_fit import GlobalFrechetFit, global_frechet
from ._exceedance.local_fit import LocalFrechetFit, local_frechet
from ._exceedance.pairwise import pairwise_wasserstein
from ._exceedance.transform import exceedance, pool, soft_exceedance
from ._exceedance.wasserstein import frechet_mean, wasserstein
from ._expectile.backtest import (
    Backtest,
    Lagged,
    backtest,
    lagged_curves,
    persistence_forecaster,
    regression_forecaster,
)
from ._expectile.fit import ExpectileFit
from ._expectile.losses import expectile, expectile_loss, pinball_loss
from ._expectile.metrics import DerivativeMetric, L2Metric, PCAMetric
from ._expectile.regression import expectile_regression, quantile_regression
from ._expectile.trend import SpatialTrend, spatial_trend
from ._inference.bands import Band, bootstrap_band
from ._inference.checkpoint import read_checkpoint
from ._inference.conformal import conformal_band, conformal_radius
from ._inference.monte_carlo import monte_carlo
from ._inference.significance import FrechetTest, frechet_test
from ._numerics.checks import JaxfdaWarning
from ._numerics.monotone import project_monotone
from ._numerics.tuning import Tuned, tune

__version__ = "0.2.0"

__all__ = [
    "Backtest",
    "Band",
    "Curves",
    "DerivativeMetric",
    "Exceedance",
    "ExpectileFit",
    "FrechetFit",
    "FrechetTest",
    "GlobalFrechetFit",
    "JaxfdaWarning",
    "L2Metric",
    "Lagged",
    "LocalFrechetFit",
    "PCAMetric",
    "SpatialTrend",
    "Spells",
    "Tuned",
    "backtest",
    "bootstrap_band",
    "conformal_band",
    "conformal_radius",
    "datasets",
    "denoise",
    "exceedance",
    "expectile",
    "expectile_loss",
    "expectile_regression",
    "frechet_mean",
    "frechet_test",
    "global_frechet",
    "joint_exceedance",
    "lagged_curves",
    "local_frechet",
    "loo_error",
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
    "simulate",
    "smooth",
    "soft_exceedance",
    "spatial_trend",
    "spells",
    "tune",
    "wasserstein",
]

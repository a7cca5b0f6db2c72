"""Differentiable statistics for curves: exceedance, Fréchet regression and expectiles."""

from ._curves.bandwidth import loo_error, select_bandwidth
from ._curves.curves import Curves
from ._curves.smoothing import smooth
from ._numerics.checks import JaxfdaWarning
from ._numerics.monotone import project_monotone
from ._numerics.tuning import Tuned, tune
from . import datasets
from ._exceedance.events import Spells, joint_exceedance, spells
from ._exceedance.exceedance import Exceedance
from ._exceedance.fit import FrechetFit
from ._exceedance.global_fit import GlobalFrechetFit, global_frechet
from ._exceedance.local_fit import LocalFrechetFit, local_frechet
from ._exceedance.transform import exceedance, pool, soft_exceedance
from ._exceedance.wasserstein import frechet_mean, pairwise_wasserstein, wasserstein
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
from ._expectile.metrics import DerivativeMetric, L2Metric, Metric, PCAMetric
from ._expectile.regression import expectile_regression, quantile_regression
from ._expectile.trend import SpatialTrend, spatial_trend

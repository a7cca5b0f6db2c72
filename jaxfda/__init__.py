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

"""Plots, through matplotlib (the `plot` extra). Each draws on `ax`, or on new axes, and returns
them.
"""

from ._curves import curves, density, exceedance, force_of_centrality
from ._frechet import effects, threshold_exceedance
from ._tails import backtests, calibration, expectile_fan, importance
from ._tuning import sensitivity, tuning

__all__ = [
    "backtests",
    "calibration",
    "curves",
    "density",
    "effects",
    "exceedance",
    "expectile_fan",
    "force_of_centrality",
    "importance",
    "sensitivity",
    "threshold_exceedance",
    "tuning",
]

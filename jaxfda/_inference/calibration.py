"""Move a quantile fit's predictions so that they have coverage in finite samples."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._checks.messages import flagged, missing, warn
from .._checks.types import Frame, Ids, Numbers
from .._data.labels import group_codes
from .._data.pairing import groups_of, or_labels_of
from .._data.sample import Sample
from .._regression.losses import Level
from .._regression.predictors import Predictor
from .._regression.tail_data import read_responses
from .._regression.tail_fit import ExpectileFit, Forecast
from .._runtime.arrays import as_working, to_jax
from .._runtime.compiling import compiled
from .bands import draws_needed
from .conformal import conformal_bound


def calibrate(
    fit: ExpectileFit,
    curves: Predictor | Sequence[Predictor],
    y: Numbers,
    *,
    groups: Ids | str | None = None,
    covariates: Numbers | Frame | None = None,
    sites: Numbers | Frame | None = None,
) -> ExpectileFit:
    """A quantile fit moved so that new responses pass it no more often than its level allows.

    This is split conformal prediction (Romano, Patterson and Candès 2019). If the held-out rows (or
    groups) and a new one are exchangeable, its response is at or below a quantile at a level of 0.5
    or more with at least that chance, and below a lower one with at most that chance. This holds
    whether or not the model is right, on average over curves and not at each curve. With too few
    held-out rows a quantile is infinite.

    Args:
        fit: From `quantile_regression`.
        curves: Predictors that the fit has not seen.
        y: Their responses, none of them censored. NaN is left out.
        groups: As in `conformal_radius`.
        covariates: As in `predict`.
        sites: As in `predict`.

    Returns:
        The same fit, with `adjustments` that its `predict` and `distribution` apply. An automatic
        fit's are multiples of its scale at each curve.

    Examples:
        >>> data = fda.simulate.spatial(jax.random.key(0), 299, 20)
        >>> fit = fda.quantile_regression(data.curves[:200], data.y[:200], 0.9, neighbours=50)
        >>> fit = fda.calibrate(fit, data.curves[200:], data.y[200:])
        >>> int((data.y[200:] > fit.predict(data.curves[200:]) + 1e-4).sum())
        9
    """
    if not isinstance(fit, ExpectileFit) or not fit.model.quantile:
        raise TypeError(
            "`fit` must come from `quantile_regression`. An expectile has no coverage to keep."
        )
    levels = fit.model.levels
    labels, inputs, shift = fit.read(curves, covariates, sites, levels.above.shape)
    labels = or_labels_of(labels, y)
    responses = as_working(read_responses(y, labels))
    if len(empty := missing(responses)):
        warn(f"Left out of the calibration, for a NaN response: {labels.name(empty)}.")
    groups = groups_of(groups, y if covariates is None else covariates, labels)
    codes = None if groups is None else group_codes(groups, len(labels))
    adjustments = _adjustments(fit.forecast(inputs, shift), responses, codes, fit.sample, levels)
    if len(unbounded := flagged(abs(adjustments.reshape(-1)) == np.inf)):
        hardest = np.maximum(*levels).reshape(-1)[unbounded].max()
        warn(
            f"A calibrated quantile is infinite: its level needs at least {draws_needed(hardest)} "
            "held-out curves or groups that the fit can predict."
        )
    return dataclasses.replace(fit, adjustments=to_jax(adjustments))


@compiled
def _adjustments(
    forecast: Forecast, y: Array, groups: Array | None, training: Sample, levels: Level
) -> Array:
    scores = (y[:, None] - forecast.values.reshape(len(y), -1)) / forecast.scale[:, None]

    def adjustment(scores: Array, level: Level) -> Array:
        sign, chance = jnp.where(level.above >= level.below, 1, -1), jnp.maximum(*level)
        return sign * conformal_bound(sign * scores, ~jnp.isnan(y), groups, training, chance)

    found = jax.vmap(adjustment, (1, 0))(scores, jax.tree.map(jnp.ravel, levels))
    return found.reshape(levels.above.shape)

"""Turn curves into exceedance distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.curves import Curves, as_curves
from .._curves.sampling import Sampling
from .._curves.tables import id_column
from .._numerics.arrays import eagerly, is_concrete, namespace, own, to_jax, view
from .._numerics.checks import as_positive, check_size, missing, one_or_each, warn
from .._numerics.chunks import map_rows
from .._numerics.labels import Labels, factorise
from .._numerics.ordering import at, latest, shifted
from .._numerics.padding import pad, padded_length, trim
from .._numerics.staging import everywhere, shortcut, staged
from .exceedance import Exceedance, Observed, as_exceedance
from .laws import Piecewise, Soft


def exceedance(curves: Curves, *, interpolation: str = "linear") -> Exceedance:
    """Each curve's time above every threshold. The curves are taken as they are, never smoothed.

    Args:
        curves: Raw or smoothed curves.
        interpolation: `"linear"` joins readings by lines. `"step"` lets each reading stand for the
            time nearest to it, and for half the median spacing at an end or a gap, so that daily
            readings give counts of days.

    Examples:
        >>> days = fda.Curves.from_grid([60, 70, 80, 70, 60])
        >>> fda.exceedance(days).time_above(70).tolist()
        [2.0]
        >>> fda.exceedance(days, interpolation="step").time_above(70).tolist()
        [3.0]
    """
    curves = as_curves(curves)
    law, observed = piecewise(curves.values, curves.sampling, linear=is_linear(interpolation))
    if len(empty := missing(observed.duration)):
        warn(
            f"The exceedance is NaN for {curves.labels.name(empty)}: too few readings to cover any "
            "time. A curve needs two, at distinct times no more than `max_gap` apart."
        )
    return Exceedance(law, observed, curves.labels)


def soft_exceedance(
    curves: Curves, temperature: Any, *, interpolation: str = "linear"
) -> Exceedance:
    """`exceedance` with the indicator of Y ≥ u replaced by sigmoid((Y − u) / temperature).

    The result is smooth in the readings, the threshold and the temperature. The price is blur: it
    is the hard distribution plus logistic noise with standard deviation 1.81 × temperature.

    Args:
        curves: Raw or smoothed curves.
        temperature: In the units of the values: a number, or one for each curve.
        interpolation: As in `exceedance`.

    Examples:
        >>> print(fda.soft_exceedance(fda.Curves.from_grid([70, 70, 70]), 0.5).survival([70, 71]))
        [[0.5   0.119]]
    """
    hard = exceedance(curves, interpolation=interpolation)
    temperature = one_or_each(as_positive(temperature, "temperature"), len(hard), "temperature")
    observed = hard.observed
    if not is_concrete(temperature):
        observed = observed._replace(
            duration=jnp.where(temperature > 0, observed.duration, jnp.nan)
        )
    assert isinstance(hard.law, Piecewise)
    return Exceedance(Soft(hard.law, own(temperature)), observed, hard.labels)


def pool(exceedances: Exceedance, groups: Any) -> Exceedance:
    """One distribution for each group, over all its curves' observed time: a week from seven days.

    Times above a level add up. That differs from `frechet_mean`, which gives a typical day.
    NaN curves add nothing.

    Args:
        exceedances: From `exceedance` or `Exceedance.from_samples`.
        groups: A label for each curve, or the name of one of the `id` columns given to
            `Curves.from_frame`. The labels, sorted, become the result's ids.

    Examples:
        >>> days = fda.exceedance(fda.Curves.from_grid([[0, 0], [0, 4], [4, 4]]))
        >>> fda.pool(days, ["ann", "ann", "bo"]).time_above(2).tolist()
        [0.5, 1.0]
    """
    batch = as_exceedance(exceedances, "exceedances")
    if not isinstance(batch.law, Piecewise):
        raise TypeError(
            "`exceedances` must come from `exceedance` or `Exceedance.from_samples` to be pooled."
        )
    named = isinstance(groups, str)
    codes, ids = factorise(
        id_column(batch.labels, groups) if named else groups, len(batch), "groups"
    )
    sizes = np.bincount(codes)
    check_size(
        (len(ids), sizes.max() * batch.law.width),
        "The pooled curves",
        "Pool the largest groups apart.",
    )
    filled = np.arange(sizes.max()) < sizes[:, None]
    members = np.zeros(filled.shape, int)
    members[filled] = np.argsort(codes, kind="stable")
    with eagerly(batch):
        knots, weights, duration, coverage = map(
            view, (batch.law.knots, batch.law.weights, *batch.observed)
        )
        xp = namespace(knots, duration)
        counted = filled & ~xp.isnan(duration[members])
        # A curve's first knot has no weight, so nothing is drawn from one curve to the next.
        knots, weights = (
            to_jax(
                xp.where(counted[..., None], xp.broadcast_to(x, knots.shape)[members], 0).reshape(
                    len(ids), -1
                )
            )
            for x in (knots, weights)
        )
        total, span = (
            xp.where(counted, x[members], 0).sum(1) for x in (duration, duration / coverage)
        )
        total = xp.where(total > 0, total, np.nan)
        labels = Labels(ids, (groups,) if named else ())
        return Exceedance(
            Piecewise(knots, weights, batch.law.linear),
            Observed(own(total), own(total / span)),
            labels,
        )


def is_linear(interpolation: str) -> bool:
    if interpolation not in ("linear", "step"):
        raise ValueError(f"`interpolation` must be 'linear' or 'step', not {interpolation!r}.")
    return interpolation == "linear"


@staged
def piecewise(values: Array, sampling: Sampling, *, linear: bool) -> tuple[Piecewise, Observed]:
    """The interpolated curves, with their durations and coverage."""
    count, length = values.shape

    def filled() -> Array:
        size = padded_length(values, 1)
        rows = pad(values, size, 0, axis=1), pad(sampling.present, size, False, axis=1)
        return trim(map_rows(_carry_forward, rows, cost=size, internal=True), length, axis=1)

    knots = shortcut(everywhere(sampling.present), lambda: values, filled, count)
    weights, span = sampling.lead, view(sampling.span)
    if not linear:
        size = padded_length(sampling.present, 1)
        weights = trim(
            map_rows(_step_weights, sampling.padded(size), cost=size, internal=True), length, axis=1
        )
        span = span + view(sampling.spacing)
    xp = namespace(view(knots), view(weights), span)
    total = view(weights).sum(1)
    duration = xp.where(
        (total > 0) & ~xp.isnan(view(jax.lax.stop_gradient(knots) if xp is jnp else knots).max(1)),
        total,
        np.nan,
    )
    return (
        Piecewise(knots, weights, linear),
        Observed(own(duration), own(xp.minimum(duration / span, 1))),
    )


def _carry_forward(row: tuple[Array, Array]) -> Array:
    """Absent readings repeat the one before, so that each knot starts the next segment."""
    values, present = row
    return at(values, latest(present))


def step_halves(sampling: Sampling) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """The time that each reading stands for, before it and after it."""
    edge = jnp.nan_to_num(sampling.spacing) / 2
    before = jnp.where(sampling.starts, edge, sampling.lead / 2)
    last = latest(sampling.present)
    previous = jnp.where(
        sampling.present & (jnp.arange(len(last)) > last[0]), shifted(last, 1, 0), len(last)
    )
    after = jnp.where(sampling.present, edge, 0).at[previous].set(before, mode="drop")
    return before, after


def _step_weights(sampling: Sampling) -> Array:
    before, after = step_halves(sampling)
    return before + after

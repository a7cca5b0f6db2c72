"""Turn curves into exceedance distributions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.curves import Curves, as_curves
from .._curves.pairing import companion, in_curve_order
from .._curves.sampling import Sampling
from .._numerics.arrays import eagerly, epsilon, is_concrete, namespace, own, to_jax, view
from .._numerics.checks import as_positive, check_size, flagged, missing, one_or_each, warn
from .._numerics.chunks import map_rows
from .._numerics.labels import Labels, factorise, names_of
from .._numerics.linear import ratio
from .._numerics.ordering import at, bin_sums, latest, positions, running_count, shifted
from .._numerics.padding import pad, padded_length, trim
from .._numerics.staging import everywhere, shortcut, staged
from .exceedance import Exceedance, Observed, as_exceedance
from .laws import Piecewise, Soft


def exceedance(curves: Curves, *, interpolation: str = "linear") -> Exceedance:
    """Each curve's time above every threshold. The curves are taken as they are, never smoothed.

    Args:
        curves: Raw or smoothed curves.
        interpolation: `"linear"` joins readings by lines. `"step"` counts them: on a regular clock
            each stands for one interval, so daily readings give counts of days. At random times,
            or with a `max_gap`, each stands for the time nearest to it, and for half the median
            spacing at an end or a gap.

    Examples:
        >>> days = fda.Curves.from_grid([60, 70, 80, 70, 60])
        >>> fda.exceedance(days).time_above(70).tolist()
        [2.0]
        >>> fda.exceedance(days, interpolation="step").time_above(70).tolist()
        [3.0]
    """
    curves = as_curves(curves)
    law, observed = piecewise(curves.values, curves.sampling, linear=is_linear(interpolation))
    if law.linear:
        observed = unless_crowded(curves, observed, "no line can be drawn through them")
    if len(empty := missing(observed.duration)):
        warn(
            f"The exceedance is NaN for {curves.labels.name(empty)}: too few readings to cover any "
            "time. A curve needs two, at distinct times with no gap between them."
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
    temperature = in_curve_order(temperature, hard.labels, "temperature")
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
    codes, ids = factorise(companion(groups, None, batch.labels, "groups"), len(batch), "groups")
    named = isinstance(groups, str)
    labels = (
        Labels(ids, batch.labels.origin, (groups,))
        if named
        else Labels(ids, "given", names_of(groups))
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
    span = view(sampling.span)
    if linear:
        weights = view(sampling.lead) * ~sampling.breaks(linear)
    else:
        size = padded_length(sampling.present, 1)
        weights = trim(
            map_rows(_step_weights, sampling.padded(size), cost=size, internal=True), length, axis=1
        )
        span = span + view(sampling.interval)
    xp = namespace(view(knots), view(weights), span)
    total = view(weights).sum(1)
    duration = xp.where(
        (total > 0) & ~xp.isnan(view(jax.lax.stop_gradient(knots) if xp is jnp else knots).max(1)),
        total,
        np.nan,
    )
    return (
        Piecewise(knots, own(weights), linear),
        Observed(own(duration), own(xp.minimum(duration / span, 1))),
    )


def _carry_forward(row: tuple[Array, Array]) -> Array:
    """Absent readings repeat the one before, so that each knot starts the next segment."""
    values, present = row
    return at(values, latest(present))


def step_halves(sampling: Sampling) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """The time that each reading's moment stands for, before it and after it."""
    distinct = sampling.distinct()
    moment = running_count(distinct) - 1
    before = at(sampling.held, positions(distinct)) / 2
    following = jnp.where(moment < moment[-1], at(before, moment + 1), sampling.interval / 2)
    return at(before, moment), jnp.nan_to_num(following)


def _step_weights(sampling: Sampling) -> Array:
    """Readings at one moment share its time equally."""
    moment = jnp.maximum(running_count(sampling.distinct()) - 1, 0)
    (readings,) = bin_sums(moment, [sampling.present * 1.0], bins=len(moment))
    before, after = step_halves(sampling)
    return jnp.where(sampling.present, ratio(before + after, at(readings, moment)), 0)


def unless_crowded(curves: Curves, observed: Observed, task: str) -> Observed:
    """Refuse curves whose times fail to order their readings. Traced ones become NaN."""
    times = curves.sampling.times
    if is_concrete(times) and not (np.diff(times.value) == 0).any():
        return observed
    size = padded_length(curves.values, 1)
    rows = pad(curves.values, size, np.nan, axis=1), curves.sampling.padded(size)
    crowded = map_rows(_is_crowded, rows, cost=size, internal=True)
    if len(culprits := flagged(crowded)):
        raise ValueError(
            f"Many readings of {curves.labels.name(culprits)} share a time but differ, so {task}. "
            "The times may lack their hour, or several records may share an id. If the readings "
            "are replicates, `smooth` them, or count them with "
            '`exceedance(curves, interpolation="step")`.'
        )
    if is_concrete(crowded):
        return observed
    return observed._replace(duration=jnp.where(crowded, jnp.nan, observed.duration))


def _is_crowded(row: tuple[Array, Sampling]) -> Array:
    values, sampling = jax.lax.stop_gradient(row)
    distinct = sampling.distinct()
    repeats = sampling.present & ~distinct
    knots = _carry_forward((values, sampling.present))
    changes = jnp.abs(knots - shifted(knots, 1, knots[0])) > 64 * epsilon() * jnp.abs(knots)
    many = repeats.sum() > jnp.maximum(distinct.sum() / 2, 3)
    # Repeated rows change nothing at a shared time, and a staircase nothing between times.
    return many & jnp.any(changes & repeats) & jnp.any(changes & distinct)

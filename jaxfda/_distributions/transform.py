"""Turn curves into exceedance distributions."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_positive, check_size, one_or_each
from .._checks.messages import has_nan, missing, refuse, warn
from .._checks.types import Ids, Numbers
from .._data.curves import Curves, as_curves
from .._data.labels import Labels, factorise, names_of
from .._data.pairing import companion, in_curve_order
from .._data.sampling import Curve, Sampling
from .._math.arithmetic import ratio
from .._math.ordering import latest, positions
from .._runtime.arrays import (
    AnyArray,
    as_working,
    epsilon,
    held_constant,
    surely,
    take,
    take_rows,
    where,
)
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled_if_traced, either
from .._runtime.primitives import at, bin_sums, running_count, shifted
from .._runtime.sizes import pad
from .exceedance import Exceedance, as_exceedance
from .laws import Observed, Piecewise, Soft


def exceedance(curves: Curves, *, interpolation: str = "linear") -> Exceedance:
    """Each curve's time above every threshold. The curves are taken as they are, never smoothed.

    S(u) = |{t: Y(t) ≥ u}| / |{t observed}|, eq. 13 of the exceedance paper.

    Args:
        curves: Raw or smoothed curves.
        interpolation: `"linear"` joins readings by lines. `"step"` counts them: on a regular clock
            each stands for one interval, so daily readings give counts of days. At random times,
            or with a `max_gap`, each stands for the time nearest to it, and for half the median
            spacing at an end or a gap.

    Returns:
        A distribution for each curve.

    Examples:
        >>> days = fda.Curves.from_grid([60, 70, 80, 70, 60])
        >>> fda.exceedance(days).time_above(70).tolist()
        [2.0]
        >>> fda.exceedance(days, interpolation="step").time_above(70).tolist()
        [3.0]
    """
    curves = as_curves(curves)
    if interpolation not in ("linear", "step"):
        raise ValueError(f"`interpolation` must be 'linear' or 'step', not {interpolation!r}.")
    law, observed = _piecewise(curves.values, curves.sampling, linear=interpolation == "linear")
    if curves.whole is not None:
        whole = take(curves.whole, np.s_[:, int(law.linear)])
        observed = observed._replace(coverage=_coverage(observed.duration, whole))
    if law.linear:
        duration = unless_crowded(curves, observed.duration, "no line can be drawn through them")
        observed = observed._replace(duration=duration)
    if len(empty := missing(observed.duration)):
        warn(
            f"The exceedance is NaN for {curves.labels.name(empty)}: too few readings to cover any "
            "time. A curve needs two, at distinct times with no gap between them."
        )
    return Exceedance(law, observed, curves.labels)


def soft_exceedance(
    curves: Curves, temperature: Numbers, *, interpolation: str = "linear"
) -> Exceedance:
    """`exceedance` with the indicator of Y ≥ u replaced by sigmoid((Y − u) / temperature).

    The result is smooth in the readings, the threshold and the temperature. The price is blur: it
    is the hard distribution plus logistic noise with standard deviation 1.81 × temperature.

    Args:
        curves: Raw or smoothed curves.
        temperature: In the units of the values: a number, or one for each curve.
        interpolation: As in `exceedance`.

    Returns:
        A distribution for each curve.

    Examples:
        >>> print(fda.soft_exceedance(fda.Curves.from_grid([70, 70, 70]), 0.5).survival([70, 71]))
        [[0.5   0.119]]
    """
    hard = exceedance(curves, interpolation=interpolation)
    scale = as_positive(in_curve_order(temperature, hard.labels, "temperature"), "temperature")
    scale = as_working(one_or_each(scale, len(hard), "temperature"))
    observed = hard.observed._replace(duration=where(scale > 0, hard.observed.duration, np.nan))
    return Exceedance(Soft(cast(Piecewise, hard.law), scale), observed, hard.labels)


def pool(exceedances: Exceedance, groups: Ids | str) -> Exceedance:
    """One distribution for each group, over all its curves' observed time: a week from seven days.

    Times above a level add up. That differs from `frechet_mean`, which gives a typical day.
    NaN curves add nothing.

    Args:
        exceedances: From `exceedance` or `Exceedance.from_samples`.
        groups: A label for each curve, or the name of one of the `id` columns given to
            `Curves.from_frame`. The labels, sorted, become the result's ids.

    Returns:
        A distribution for each group.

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
    origin, names = (batch.labels.origin, (groups,)) if named else ("given", names_of(groups))
    labels = Labels(ids, origin, names)
    sizes = np.bincount(codes)
    shape = len(ids), sizes.max() * batch.law.width
    check_size(shape, "The pooled curves", "Pool the largest groups apart.")
    filled = np.arange(sizes.max()) < sizes[:, None]
    members = np.zeros(filled.shape, int)
    members[filled] = np.argsort(codes, kind="stable")
    rows = take_rows((batch.law, batch.observed), members, len(batch))
    cost = sizes.max() * batch.law.width
    law, observed = map_rows(_end_to_end, (*rows, filled), cost=int(cost))
    return Exceedance(law, observed, labels)


class Timeline(NamedTuple):
    """A curve's segments, with the times that put them in order."""

    law: Piecewise
    duration: Array
    sampling: Sampling


def timeline(curves: Curves, interpolation: str) -> Timeline:
    batch = exceedance(curves, interpolation=interpolation)
    law, duration = cast(Piecewise, batch.law), batch.observed.duration
    if not law.linear:
        duration = unless_crowded(curves, duration, "their order is unknown")
    return Timeline(law, duration, curves.sampling)


def _end_to_end(group: tuple[Piecewise, Observed, Array]) -> tuple[Piecewise, Observed]:
    """A curve's first knot has no weight, so nothing is drawn from one curve to the next."""
    law, (duration, coverage), filled = group
    counted = filled & ~jnp.isnan(duration)
    total, span = (jnp.sum(x, where=counted) for x in (duration, duration / coverage))
    total = jnp.where(total > 0, total, jnp.nan)
    joined = jax.tree.map(lambda x: jnp.where(counted[:, None], x, 0).ravel(), law)
    return joined, Observed(total, total / span)


@compiled_if_traced
def _piecewise(values: Array, sampling: Sampling, *, linear: bool) -> tuple[Piecewise, Observed]:
    """The interpolated curves, with their durations and coverage."""
    size = sampling.length
    padded = pad(values, size, axis=1)
    knots = either(
        sampling.present[:, : values.shape[1]],
        lambda: padded,
        lambda: map_rows(_carry_forward, (padded, sampling.present), cost=size),
    )
    if linear:
        weights = sampling.elapsed * ~sampling.breaks(linear)
    else:
        weights = map_rows(_step_weights, sampling, cost=size)
    total = weights.sum(1)
    duration = where((total > 0) & ~has_nan(held_constant(knots).max(1)), total, np.nan)
    coverage = _coverage(duration, sampling.extent(linear))
    return Piecewise(knots, weights, linear), Observed(duration, coverage)


def _coverage(duration: AnyArray, whole: AnyArray) -> AnyArray:
    return where(duration > whole, 1, duration / whole)


def _carry_forward(row: tuple[Array, Array]) -> Array:
    """Absent readings repeat the one before, so that each knot starts the next segment."""
    values, present = row
    return at(values, latest(present))


def step_halves(sampling: Sampling) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """The time that each reading's moment stands for, before it and after it."""
    distinct = sampling.distinct()
    moment = running_count(distinct) - 1
    before = at(sampling.step, positions(distinct)) / 2
    following = jnp.where(moment < moment[-1], at(before, moment + 1), sampling.interval / 2)
    return at(before, moment), jnp.nan_to_num(following)


def _step_weights(sampling: Sampling) -> Array:
    """Readings at one moment share its time equally."""
    moment = jnp.maximum(running_count(sampling.distinct()) - 1, 0)
    (readings,) = bin_sums(moment, [sampling.present * 1.0])
    before, after = step_halves(sampling)
    return jnp.where(sampling.present, ratio(before + after, at(readings, moment)), 0)


def unless_crowded(curves: Curves, duration: AnyArray, task: str) -> AnyArray:
    """The durations, refusing curves whose times fail to order their readings."""
    times = curves.sampling.times
    if surely(times[:, 1:] - times[:, :-1] != 0):
        return duration
    return refuse(
        duration,
        map_rows(_is_crowded, curves.rows(), cost=curves.sampling.length),
        lambda rows: (
            f"Many readings of {curves.labels.name(rows)} share a time but differ, so {task}. The "
            "times may lack their hour, or several records may share an id. If the readings are "
            "replicates, `smooth` them, or count them with "
            '`exceedance(curves, interpolation="step")`.'
        ),
    )


def _is_crowded(curve: Curve) -> Array:
    values, sampling = jax.lax.stop_gradient(curve)
    distinct = sampling.distinct()
    repeats = sampling.present & ~distinct
    knots = _carry_forward((values, sampling.present))
    changes = jnp.abs(knots - shifted(knots, 1, knots[0])) > 64 * epsilon() * jnp.abs(knots)
    many = repeats.sum() > jnp.maximum(distinct.sum() / 2, 3)
    # Repeated rows change nothing at a shared time, and a staircase nothing between times.
    return many & jnp.any(changes & repeats) & jnp.any(changes & distinct)

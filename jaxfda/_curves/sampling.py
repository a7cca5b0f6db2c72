"""When each curve was observed: its readings' times, and the gaps between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.arrays import AnyArray, float_type, is_concrete, namespace, numpy_for, own, view
from .._numerics.chunks import map_rows
from .._numerics.ordering import at, latest, median, positions, running_count, shifted
from .._numerics.padding import pad, padded_length, trim
from .._numerics.precise import Precise
from .._numerics.staging import everywhere, settled, shortcut, staged
from .clock import MOST_BRIDGED, Clock, read_clock

_GAP_IN_SPACINGS = 20
_ROUNDING = 1 + 1e-5  # A spacing of exactly `max_gap` is no gap, however it was rounded.
# The kinds of hole before a reading. Steps cross neither, and lines only a short one.
SHORT_HOLE, LONG_HOLE = 1, 2
_FOR_EACH_READING = "present", "starts", "lead", "held", "hole"


class Sampling(NamedTuple):
    """Each field has a row for each curve, or one row that all share.

    Times are in order, with NaN padding last. A *gap* is so long that not even a smooth crosses it,
    and a *stretch* is a run of readings with no gap in it. A *hole* is a shorter run of readings
    missing from a regular clock.
    """

    times: Precise
    present: Bool[Array, "#n N"]
    starts: Bool[Array, "#n N"]
    """Whether a reading is the first of its stretch."""
    lead: Float[Array, "#n N"]
    """The time since the reading before: zero at a start, a repeat or an absence."""
    held: Float[Array, "#n N"]
    """The part of the time since the reading before that the two stand for as steps, half each."""
    hole: Int[Array, "#n N"]
    """The kind of hole before a reading, or 0."""
    spacing: Float[Array, " #n"]
    """The median time between distinct readings."""
    interval: Float[Array, " #n"]
    """The clock's tick if there is one, and otherwise `spacing`."""
    jitter: Float[Array, " #n"]
    span: Float[Array, " #n"]
    """The time from the first reading to the last."""
    margins: Float[Array, "#n 2"]
    """How far before the first reading, and after the last, a fit may reach."""

    def padded(self, length: int) -> "Sampling":
        """With absent readings appended."""
        times = self.times.map(lambda part: pad(part, length, np.nan, axis=1))
        rows = {name: pad(getattr(self, name), length, 0, axis=1) for name in _FOR_EACH_READING}
        return self._replace(times=times, **rows)

    def without_holes(self) -> "Sampling":
        """The first row's times, as one stretch with every reading present."""
        times = self.times[:1]
        present = ~jnp.isnan(times.parts[0])
        lead = jnp.nan_to_num(times - times.map(lambda part: shifted(part, 1, jnp.nan)))
        starts = present & (jnp.arange(present.shape[1]) == 0)[None]
        return first_row(self)._replace(present=present, starts=starts, lead=lead, span=lead.sum(1))

    def smoothed(self) -> "Sampling":
        """A smooth is an estimate within holes too, so lines may cross them all."""
        hole = view(self.hole)
        return self._replace(hole=own(hole - (hole == LONG_HOLE)))

    def breaks(self, linear: bool) -> Bool[Array, "... N"]:
        """Whether unobserved time comes before a reading, for lines or for steps."""
        return view(self.starts) | (view(self.hole) >= (LONG_HOLE if linear else SHORT_HOLE))

    def distinct(self) -> Bool[Array, "... N"]:
        """Whether a reading is the first at its time."""
        return view(self.starts) | (view(self.lead) > 0)


def first_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else view(leaf)[:1], tree)


def rows_agree(tree: PyTree) -> AnyArray:
    """Whether every curve has the same row, so that one set of weights serves them all."""
    agree = True
    for leaf in map(view, jax.tree.leaves(tree)):
        if len(leaf) > 1 and agree is not False:
            agree = (
                everywhere((leaf == leaf[:1]) | ((leaf != leaf) & (leaf[:1] != leaf[:1]))) & agree
            )
    return agree


def describe(
    times: Precise, present: Bool[AnyArray, "#n N"], max_gap: Float[AnyArray, " #n"] | None
) -> Sampling:
    """Find the gaps among readings at ordered times."""
    if is_concrete((times, max_gap)) and times.shape[0] == 1:
        even = _evenly_spaced(times, max_gap)
        if even is not None and is_concrete(present) and everywhere(present):
            return even
    *found, regular, dense = _describe(times, present, max_gap)
    sampling = Sampling(times, *found)
    return sampling if max_gap is not None else _on_common_clock(sampling, regular, dense)


def _evenly_spaced(times: Precise, max_gap: AnyArray) -> Sampling | None:
    """A complete regular grid, the usual case, has nothing to find and so nothing to compile."""
    grid = times.value
    lead = grid - np.concatenate([grid[:, :1], grid[:, :-1]], 1)
    span = grid[:, -1] - grid[:, 0]
    spacing = span / max(grid.shape[1] - 1, 1)
    limit = _GAP_IN_SPACINGS * spacing if max_gap is None else np.asarray(max_gap)
    if not (
        spacing > 0
        and np.abs(lead[:, 1:] - spacing).max() <= 1e-6 * spacing
        and limit.min() >= spacing
    ):
        return None
    margins = np.repeat(limit[:, None] / 2, 2, 1)
    readings = (
        lead >= 0,
        lead == 0,
        lead,
        np.where(lead == 0, spacing, lead),
        np.zeros(lead.shape, np.int8),
    )
    return Sampling(times, *map(own, (*readings, spacing, spacing, 0 * spacing, span, margins)))


@staged
def _describe(times: Precise, present: Array, max_gap: Array | None) -> tuple[Array, ...]:
    length = present.shape[1]
    padded = padded_length(present, 1)
    rows = (
        times.map(lambda x: pad(x, padded, np.nan, axis=1)),
        pad(present, padded, False, axis=1),
        max_gap,
    )

    def each(rows: PyTree) -> tuple[Array, ...]:
        return map_rows(_find_gaps, rows, cost=4 * padded, internal=True)

    if times.shape[0] > 1:
        found = each(rows)
    else:
        count = max(len(leaf) for leaf in jax.tree.leaves(rows))
        found = shortcut(rows_agree(rows), lambda: each(first_row(rows)), lambda: each(rows), count)
    return *(trim(x, length, axis=1) for x in found[:5]), *found[5:]


def _find_gaps(row: tuple[Precise, Array, Array | None]) -> tuple[Array, ...]:
    """One curve's `Sampling`, less its times; and whether its clock is regular, and dense."""
    times, present, max_gap = row
    last = latest(present)
    # The first reading is its own predecessor.
    previous = settled(shifted(last, 1, last[0]))
    elapsed = settled(jnp.where(present, times - times.map(lambda part: at(part, previous)), 0))
    moved = elapsed > 0
    spacing, rank = median(elapsed, moved), running_count(moved)
    index = jnp.arange(len(moved))
    spacings = settled(jnp.where(index < rank[-1], at(elapsed, positions(moved)), jnp.inf))
    clock = read_clock(spacings, spacing)
    if max_gap is None:
        interval = jnp.where(clock.regular, clock.tick, spacing)
        limits, held, hole = settled(_default_rules(spacings, spacing, clock))
        ends = at(limits, jnp.stack([0, rank[-1] - 1]))
        limit, held, hole = (at(x, rank - 1) for x in (limits, held, hole))
    else:
        interval, limit, ends = spacing, max_gap, jnp.stack([max_gap, max_gap])
        held = jnp.where(elapsed > limit * _ROUNDING, spacing, elapsed)
        hole = jnp.zeros(len(index), jnp.int8)
        present &= max_gap > 0
    first = present & (index == last[0])
    starts = first | (present & (elapsed > limit * _ROUNDING))
    moved &= present
    lead, hole = jnp.where(moved & ~starts, elapsed, 0), jnp.where(moved, hole, 0)
    held = jnp.where(first, jnp.nan_to_num(interval), jnp.where(moved, held, 0))
    span = times[last[-1]] - times[last[0]]
    return (
        present,
        starts,
        lead,
        held,
        hole,
        spacing,
        interval,
        clock.jitter,
        span,
        ends / 2,
        clock.regular,
        clock.dense,
    )


def _on_common_clock(sampling: Sampling, regular: AnyArray, dense: AnyArray) -> Sampling:
    """Put a curve of a few lone readings on the clock that most of the curves keep.

    A day on which a device was hardly worn cannot show its own clock. Taken for random times, its
    two or three readings would stand for the whole day.
    """
    xp = numpy_for(sampling)
    regular, dense = xp.asarray(regular), xp.asarray(dense)
    if len(regular) == 1 or (xp is np and (regular.all() or not dense.any())):
        return sampling
    starts, lead, held, hole, spacing, interval, _, _, margins = map(xp.asarray, sampling[2:])
    tick = xp.sort(xp.where(dense, interval, np.inf))[xp.maximum(dense.sum() - 1, 0) // 2]
    common = 2 * xp.sum(dense & (abs(interval / tick - 1) < 0.01)) > xp.sum(spacing > 0)
    ticks = lead / tick
    on_ticks = (abs(ticks - xp.round(ticks)) < 0.1).all(1)
    lone = (common & ~regular & on_ticks & (spacing > (MOST_BRIDGED + 1.5) * tick))[:, None]
    gap = lone & (ticks > _GAP_IN_SPACINGS * _ROUNDING)
    changes = {
        "starts": starts | gap,
        "lead": xp.where(gap, 0, lead),
        "held": xp.where(lone & (held > 0), tick, held),
        "hole": xp.where(lone, _holes(ticks), hole).astype(np.int8),
        "interval": xp.where(lone[:, 0], tick, interval),
        "margins": xp.where(lone, _GAP_IN_SPACINGS * tick / 2, margins),
    }
    return sampling._replace(**{name: own(x) for name, x in changes.items()})


def _default_rules(spacings: Array, median: Array, clock: Clock) -> tuple[Array, Array, Array]:
    """For each spacing: the longest that would be no gap, how much steps hold, and its hole."""
    local = jnp.where(clock.dense, clock.rates, _local_medians(spacings, median))
    limits = _GAP_IN_SPACINGS * jnp.maximum(median, local)
    ticks = spacings / clock.rates
    # A spacing that only jitter keeps from being a tick counts as one, so steps count exactly.
    on_clock = jnp.where(ticks >= 0.9 - 3 * clock.wobble, clock.rates, spacings)
    at_random = jnp.where(spacings > limits * _ROUNDING, median, spacings)
    longest = jnp.where(clock.dense, LONG_HOLE, jnp.where(clock.regular, SHORT_HOLE, 0))
    hole = jnp.minimum(_holes(ticks), longest)
    return limits, jnp.where(clock.regular, on_clock, at_random), hole.astype(jnp.int8)


def _holes(ticks: AnyArray) -> AnyArray:
    """The kind of hole that a spacing of so many ticks holds."""
    return namespace(ticks).where(
        ticks >= MOST_BRIDGED + 1.5, LONG_HOLE, SHORT_HOLE * (ticks >= 1.5)
    )


def _local_medians(spacings: Float[Array, " N"], median: Array) -> Float[Array, " N"]:
    """The greater of the medians of the five spacings on either side of each.

    Past an end the overall median stands in, so that one lone reading cannot set the rate.
    """
    padded = jnp.pad(spacings, 5, constant_values=jnp.inf)
    padded = settled(jnp.where(padded < jnp.inf, padded, median))
    a, b, c, d, e = (padded[shift : shift + len(spacings) + 6] for shift in range(5))
    # Neither the least nor the greatest of four can be the median of five.
    low = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
    high = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
    medians = settled(jnp.clip(e, jnp.minimum(low, high), jnp.maximum(low, high)))
    return jnp.maximum(medians[:-6], medians[6:])


def too_coarse(times: AnyArray, sampling: Sampling) -> Bool[AnyArray, " #n"]:
    """Whether times that came as float32 have lost too much of their spacing to rounding."""
    xp = numpy_for((times, sampling))
    size = xp.max(xp.nan_to_num(xp.abs(xp.asarray(times, float_type()))), axis=1)
    rounding, spacing = xp.spacing(size.astype(times.dtype)), xp.asarray(sampling.spacing)
    # Without an offset to remove, rounding matters only once it reaches the spacing itself.
    return rounding > spacing / xp.where(size > 2 * xp.asarray(sampling.span), 64, 2)

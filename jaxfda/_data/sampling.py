"""When each curve was observed: its readings' times, and the gaps between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._math.arithmetic import choose
from .._math.ordering import latest, positions
from .._runtime.arrays import AnyArray, Tree, as_working, on_host, take_rows
from .._runtime.chunks import count_rows, map_rows
from .._runtime.compiling import compiled, compiled_if_traced, either, everywhere
from .._runtime.precise import Precise
from .._runtime.primitives import at, running_count, shifted
from .._runtime.sizes import pad, padded_length
from .clock import MOST_BRIDGED, Clock, read_clock

_GAP_IN_SPACINGS = 20
_ROUNDING = 1 + 1e-5  # A spacing of exactly `max_gap` is no gap, however it was rounded.
# The kinds of hole before a reading. Steps cross neither, and lines only a short one.
SHORT_HOLE, LONG_HOLE = 1, 2


class Sampling(NamedTuple):
    """Each field has a row for each curve, or one row that all share.

    Times are in order. Absent readings at NaN times pad them to a standard length, N. A *gap* is so
    long that not even a smooth crosses it, and a *stretch* is a run of readings with no gap in it.
    A *hole* is a shorter run of readings missing from a regular clock.
    """

    times: Precise
    present: Bool[Array, "#n N"]
    starts: Bool[Array, "#n N"]
    """Whether a reading is the first of its stretch."""
    elapsed: Float[Array, "#n N"]
    """The time since the reading before: zero at a start, a repeat or an absence."""
    step: Float[Array, "#n N"]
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

    @property
    def length(self) -> int:
        return self.present.shape[-1]

    @property
    def is_shared(self) -> bool:
        """Whether all curves have the same times, though perhaps not a reading at each."""
        return self.times.shape[0] == 1

    def smoothed(self) -> "Sampling":
        """A smooth is an estimate within holes too, so lines may cross them all."""
        return self._replace(hole=self.hole - (self.hole == LONG_HOLE))

    def breaks(self, linear: bool) -> Bool[Array, "... N"]:
        """Whether unobserved time comes before a reading, for lines or for steps."""
        return self.starts | (self.hole >= (LONG_HOLE if linear else SHORT_HOLE))

    def extent(self, linear: bool) -> Float[Array, " #n"]:
        """The time that lines or steps would cover if nothing were missing."""
        return self.span if linear else self.span + self.interval

    def distinct(self) -> Bool[Array, "... N"]:
        """Whether a reading is the first at its time."""
        return self.starts | (self.elapsed > 0)

    def ends(self) -> tuple[Precise, Precise]:
        """The times of each curve's first and last readings, `(#n, 1)`."""
        rows = np.arange(self.times.shape[0])[:, None]
        first, last = self.present.argmax(1), self.length - 1 - self.present[:, ::-1].argmax(1)
        return self.times[rows, first[:, None]], self.times[rows, last[:, None]]


class Curve(NamedTuple):
    """What the estimators see of one curve, or of a chunk of them."""

    values: Float[Array, "*n N"]
    sampling: Sampling


def span_of(times: Precise, present: Bool[Array, " N"]) -> Float[Array, ""]:
    """The time from one curve's first reading to its last."""
    return times[len(present) - 1 - jnp.argmax(present[::-1])] - times[jnp.argmax(present)]


def first_row(tree: Tree) -> Tree:
    return take_rows(tree, slice(1), 2)


def rows_agree(tree: PyTree) -> AnyArray:
    """Whether every curve has the same row, so that what is found for one serves them all."""
    agree = True
    for leaf in map(on_host, jax.tree.leaves(tree)):
        if len(leaf) > 1 and agree is not False:
            agree &= everywhere((leaf == leaf[:1]) | ((leaf != leaf) & (leaf[:1] != leaf[:1])))
    return agree


def evenly_spaced(times: np.ndarray, max_gap: np.ndarray | None, length: int) -> Sampling | None:
    """`find_gaps` for a complete regular grid, `(1, N)`, which has nothing to find or compile."""
    elapsed, span = np.diff(times, prepend=times[:, :1]), times[:, -1] - times[:, 0]
    spacing = span / max(times.shape[1] - 1, 1)
    limit = _GAP_IN_SPACINGS * spacing if max_gap is None else max_gap
    if not (
        0 < spacing <= limit.min() and np.abs(elapsed[:, 1:] - spacing).max() <= 1e-6 * spacing
    ):
        return None

    def padded(array: np.ndarray) -> AnyArray:
        return pad(as_working(array), length, 0, axis=1)

    return Sampling(
        times=Precise.of(pad(times, length, np.nan, axis=1)),
        present=padded(elapsed >= 0),
        starts=padded(elapsed == 0),
        elapsed=padded(elapsed),
        step=padded(np.where(elapsed == 0, spacing, elapsed)),
        hole=padded(np.zeros(times.shape, np.int8)),
        spacing=as_working(spacing),
        interval=as_working(spacing),
        jitter=as_working(0 * spacing),
        span=as_working(span),
        margins=as_working(np.repeat(limit[:, None] / 2, 2, 1)),
    )


def find_gaps(times: Precise, present: Bool[Array, "#n N"], max_gap: Array | None) -> Sampling:
    """The sampling of readings at ordered times."""
    return _find_gaps(times, present, max_gap)._replace(times=times)


@compiled_if_traced
def _find_gaps(times: Precise, present: Array, max_gap: Array | None) -> Sampling:
    rows, length = (times, present, max_gap), present.shape[1]

    def each(rows: PyTree) -> Sampling:
        sampling, regular, dense = map_rows(_gaps_of_one, rows, cost=2 * length)
        if max_gap is not None or len(regular) == 1:
            return sampling
        clear = regular.all() | ~dense.any()
        return either(clear, lambda: sampling, lambda: _on_common_clock(sampling, regular, dense))

    if times.shape[0] > 1:
        return each(rows)
    return either(
        rows_agree(rows), lambda: each(first_row(rows)), lambda: each(rows), count_rows(rows)
    )


def _gaps_of_one(row: tuple[Precise, Array, Array | None]) -> tuple[Sampling, Array, Array]:
    """One curve's sampling, less its times; and whether its clock is regular, and dense."""
    times, present, max_gap = row
    last = latest(present)
    # The first reading is its own predecessor.
    since = jnp.where(present, times - times.at(shifted(last, 1, last[0])), 0)
    moved, index = since > 0, jnp.arange(len(present))
    rank = running_count(moved)
    spacings = jnp.where(index < rank[-1], at(since, positions(moved)), jnp.inf)
    clock = read_clock(spacings)
    if max_gap is None:
        interval = jnp.where(clock.regular, clock.tick, clock.spacing)
        limits, steps, holes = _default_rules(spacings, clock)
        ends = at(limits, jnp.stack([0, rank[-1] - 1]))
        limit, step, hole = (at(x, rank - 1) for x in (limits, steps, holes))
    else:
        interval, limit, ends = clock.spacing, max_gap, jnp.stack([max_gap, max_gap])
        step, hole = jnp.where(since > limit * _ROUNDING, interval, since), jnp.int8(0)
        present &= max_gap > 0
    first, moved = present & (index == last[0]), present & moved
    starts = first | (present & (since > limit * _ROUNDING))
    sampling = Sampling(
        times=Precise(()),
        present=present,
        starts=starts,
        elapsed=jnp.where(moved & ~starts, since, 0),
        step=jnp.where(first, jnp.nan_to_num(interval), jnp.where(moved, step, 0)),
        hole=jnp.where(moved, hole, 0),
        spacing=clock.spacing,
        interval=interval,
        jitter=clock.jitter,
        span=times.at(last[-1]) - times.at(last[0]),
        margins=ends / 2,
    )
    return sampling, clock.regular, clock.dense


def _default_rules(spacings: Array, clock: Clock) -> tuple[Array, Array, Array]:
    """For each spacing: the longest that would be no gap, how much steps hold, and its hole."""
    local = jnp.where(clock.dense, clock.rates, _local_medians(spacings, clock.spacing))
    limits = _GAP_IN_SPACINGS * jnp.maximum(clock.spacing, local)
    ticks = spacings / clock.rates
    # A spacing that only jitter keeps from being a tick counts as one, so steps count exactly.
    on_clock = jnp.where(ticks >= 0.9 - 3 * clock.wobble, clock.rates, spacings)
    at_random = jnp.where(spacings > limits * _ROUNDING, clock.spacing, spacings)
    longest = jnp.where(clock.dense, LONG_HOLE, jnp.where(clock.regular, SHORT_HOLE, 0))
    hole = jnp.minimum(hole_of(ticks), longest.astype(jnp.int8))
    return limits, jnp.where(clock.regular, on_clock, at_random), hole


def hole_of(ticks: Array) -> Array:
    """The kind of hole that a spacing of so many ticks holds."""
    kind = jnp.where(ticks >= MOST_BRIDGED + 1.5, LONG_HOLE, SHORT_HOLE * (ticks >= 1.5))
    return kind.astype(jnp.int8)


def _local_medians(spacings: Float[Array, " N"], median: Array) -> Float[Array, " N"]:
    """The greater of the medians of the five spacings on either side of each.

    Past an end the overall median stands in, so that one lone reading cannot set the rate.
    """
    padded = jnp.pad(spacings, 5, constant_values=jnp.inf)
    padded = jnp.where(padded < jnp.inf, padded, median)
    a, b, c, d, e = (padded[shift : shift + len(spacings) + 6] for shift in range(5))
    # Neither the least nor the greatest of four can be the median of five.
    low = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
    high = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
    medians = jnp.clip(e, jnp.minimum(low, high), jnp.maximum(low, high))
    return jnp.maximum(medians[:-6], medians[6:])


def _on_common_clock(sampling: Sampling, regular: Array, dense: Array) -> Sampling:
    """Put each curve of a few lone readings on the clock that most of the curves keep.

    A day on which a device was hardly worn cannot show its own clock. Taken for random times, its
    two or three readings would stand for the whole day.
    """
    size = padded_length(dense, 0)
    tick = _common_tick(*(pad(x, size, 0) for x in (dense, sampling.interval, sampling.spacing)))
    return map_rows(_on_clock, (sampling, regular), tick, cost=sampling.length)


@compiled
def _common_tick(dense: Array, interval: Array, spacing: Array) -> Array:
    """The tick that over half of the curves keep, or NaN."""
    tick = jnp.sort(jnp.where(dense, interval, jnp.inf))[jnp.maximum(dense.sum() - 1, 0) // 2]
    keeping = jnp.sum(dense & (jnp.abs(interval / tick - 1) < 0.01))
    return jnp.where(2 * keeping > jnp.sum(spacing > 0), tick, jnp.nan)


def _on_clock(row: tuple[Sampling, Array], tick: Array) -> Sampling:
    sampling, regular = row
    ticks = sampling.elapsed / tick
    sparse = ~regular & (sampling.spacing > (MOST_BRIDGED + 1.5) * tick)
    gap = ticks > _GAP_IN_SPACINGS * _ROUNDING
    ticked = sampling._replace(
        starts=sampling.starts | gap,
        elapsed=jnp.where(gap, 0, sampling.elapsed),
        step=jnp.where(sampling.step > 0, tick, 0),
        hole=hole_of(ticks),
        interval=tick,
        margins=_GAP_IN_SPACINGS * tick / 2,
    )
    return choose(sparse & jnp.all(jnp.abs(ticks - jnp.round(ticks)) < 0.1), ticked, sampling)

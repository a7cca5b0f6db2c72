"""When each curve was observed: its readings' times, and the gaps between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from .._numerics.arrays import AnyArray, float_type, is_concrete, numpy_for, own, view
from .._numerics.chunks import map_rows
from .._numerics.ordering import at, latest, median, positions, running_count, shifted
from .._numerics.padding import pad, padded_length, trim
from .._numerics.precise import Precise
from .._numerics.staging import everywhere, settled, shortcut, staged

_GAP_IN_SPACINGS = 20
_ROUNDING = 1 + 1e-5  # A spacing of exactly `max_gap` is no gap, however it was rounded.


class Sampling(NamedTuple):
    """Each field has a row for each curve, or one row that all share.

    Times are in order, with NaN padding last. A *stretch* is a run of readings with no gap in it.
    """

    times: Precise
    present: Bool[Array, "#n N"]
    starts: Bool[Array, "#n N"]
    """Whether a reading is the first of its stretch."""
    lead: Float[Array, "#n N"]
    """The observed time since the reading before: zero at a start, a repeat or an absence."""
    spacing: Float[Array, " #n"]
    """The median time between distinct readings."""
    span: Float[Array, " #n"]
    """The time from the first reading to the last."""
    margins: Float[Array, "#n 2"]
    """How far before the first reading, and after the last, a fit may reach."""

    def padded(self, length: int) -> "Sampling":
        """With absent readings appended."""
        present, starts, lead = (
            pad(x, length, 0, axis=1) for x in (self.present, self.starts, self.lead)
        )
        times = self.times.map(lambda part: pad(part, length, np.nan, axis=1))
        return Sampling(times, present, starts, lead, self.spacing, self.span, self.margins)

    def without_holes(self) -> "Sampling":
        """The first row's times, as one stretch with every reading present."""
        times = self.times[:1]
        present = ~jnp.isnan(times.parts[0])
        lead = jnp.nan_to_num(times - times.map(lambda part: shifted(part, 1, jnp.nan)))
        starts = present & (jnp.arange(present.shape[1]) == 0)[None]
        return Sampling(
            times, present, starts, lead, self.spacing[:1], lead.sum(1), self.margins[:1]
        )

    def distinct(self) -> Bool[Array, "... N"]:
        """Whether a reading is the first at its time."""
        return self.starts | (self.lead > 0)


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
    return Sampling(times, *_describe(times, present, max_gap))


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
    return Sampling(times, *map(own, (lead >= 0, lead == 0, lead, spacing, span, margins)))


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
    return *(trim(x, length, axis=1) for x in found[:3]), *found[3:]


def _find_gaps(row: tuple[Precise, Array, Array | None]) -> tuple[Array, ...]:
    times, present, max_gap = row
    last = latest(present)
    # The first reading is its own predecessor.
    previous = settled(shifted(last, 1, last[0]))
    elapsed = settled(jnp.where(present, times - times.map(lambda part: at(part, previous)), 0))
    moved = elapsed > 0
    spacing = median(elapsed, moved)
    if max_gap is None:
        rank = running_count(moved)
        local = _medians_of_five(
            jnp.where(jnp.arange(len(moved)) < rank[-1], at(elapsed, positions(moved)), jnp.inf)
        )
        limit = _GAP_IN_SPACINGS * jnp.maximum(
            spacing, jnp.maximum(at(local, rank - 1), at(local, rank + 5))
        )
        ends = _GAP_IN_SPACINGS * jnp.maximum(spacing, at(local, jnp.stack([5, rank[-1]])))
    else:
        limit, ends = max_gap, jnp.stack([max_gap, max_gap])
        present &= max_gap > 0
    starts = present & ((elapsed > limit * _ROUNDING) | (jnp.arange(len(last)) == last[0]))
    span = times[last[-1]] - times[last[0]]
    return present, starts, jnp.where(starts | ~present, 0, elapsed), spacing, span, ends / 2


def _medians_of_five(spacings: Float[Array, " N"]) -> Float[Array, " N+6"]:
    """Entry k is the median of the finite spacings among the five before the k-th, or 0 if none
    are.
    """
    padded = settled(jnp.pad(settled(spacings), 5, constant_values=jnp.inf))
    window = [padded[shift : shift + len(spacings) + 6] for shift in range(5)]
    count = sum((x < jnp.inf).astype(jnp.int32) for x in window)
    for a, b in [
        (0, 1),
        (3, 4),
        (2, 4),
        (2, 3),
        (0, 3),
        (0, 2),
        (1, 4),
        (1, 3),
        (1, 2),
    ]:  # A sorting network.
        window[a], window[b] = jnp.minimum(window[a], window[b]), jnp.maximum(window[a], window[b])
    low, middle, high = window[:3]
    by_count = [jnp.zeros_like(low), low, (low + middle) / 2, middle, (middle + high) / 2, high]
    return settled(jax.lax.select_n(count, *by_count))


def too_coarse(times: AnyArray, sampling: Sampling) -> Bool[AnyArray, " #n"]:
    """Whether times that came as float32 have lost too much of their spacing to rounding."""
    xp = numpy_for((times, sampling))
    size = xp.max(xp.nan_to_num(xp.abs(xp.asarray(times, float_type()))), axis=1)
    rounding, spacing = xp.spacing(size.astype(times.dtype)), xp.asarray(sampling.spacing)
    # Without an offset to remove, rounding matters only once it reaches the spacing itself.
    return rounding > spacing / xp.where(size > 2 * xp.asarray(sampling.span), 64, 2)

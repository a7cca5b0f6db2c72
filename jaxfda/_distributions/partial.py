"""Distributions that are known only between two thresholds, as a table of occupation times is."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import as_finite, check_resolved, one_each, require
from .._checks.messages import has_nan, refuse
from .._data.labels import Labels
from .._runtime.arrays import AnyArray, as_working, epsilon, take
from .._runtime.compiling import compiled
from .laws import Law, Piecewise, Table
from .segments import Segments

_ROUNDING = 2e-6  # Of a share written to six decimals.
_WHOLE = np.array([-np.inf, np.inf], np.float32)


class Partial(Law):
    """Every answer that depends on the time spent outside the limits is NaN."""

    clipped: Law
    """With that time put at the limits."""
    limits: Float[Array, "#n 2"]
    outside: Float[Array, "n 2"]
    """The shares of time below the first limit and beyond the second."""

    @property
    def width(self) -> int:
        return self.clipped.width

    def segments(self) -> Segments:
        return self.clipped.segments()

    def breaks(self) -> Array:
        return self.clipped.breaks()

    def mirrored(self) -> "Partial":
        return Partial(self.clipped.mirrored(), -self.limits[::-1], self.outside[::-1])

    def quantile(self, levels: Array) -> Array:
        (below, beyond), slack = self.outside, 2 * epsilon()
        inside = (levels >= below - slack) & ((beyond == 0) | (levels <= 1 - beyond + slack))
        return jnp.where(inside & (below + beyond < 1), self.clipped.quantile(levels), jnp.nan)

    def above(self, thresholds: Array, strictly: bool = False) -> Array:
        (low, high), (below, beyond) = self.support(), self.outside * self.segments().weights.sum()
        weight = self.clipped.above(thresholds, strictly)
        if strictly:
            weight += jnp.where(thresholds == self.limits[1], beyond, 0)
        else:
            at_first = (thresholds == self.limits[0]) & (below > 0)
            weight = jnp.where(at_first, self.clipped.above(self.limits[:1], True), weight)
        unknown = (thresholds < self.limits[0]) & (low < thresholds)
        unknown |= (thresholds > self.limits[1]) & (thresholds < high)
        return jnp.where(unknown & jnp.isfinite(thresholds), jnp.nan, weight)

    def mean(self) -> Array:
        return jnp.where(self.outside.any(), jnp.nan, self.clipped.mean())

    def excess(self, threshold: Array, sign: float = 1) -> Array:
        near, far = (0, 1) if sign > 0 else (1, 0)
        # Time beyond the near limit may or may not pass a threshold that is beyond it too.
        unplaced = (self.outside[near] > 0) & (sign * threshold < sign * self.limits[near])
        unknown = (self.outside[far] > 0) | unplaced
        return jnp.where(unknown, jnp.nan, self.clipped.excess(threshold, sign))

    def support(self) -> tuple[Array, Array]:
        (low, high), (below, beyond) = self.clipped.support(), self.outside
        return jnp.where(below > 0, -jnp.inf, low), jnp.where(beyond > 0, jnp.inf, high)


def is_cut(law: Partial) -> Bool[AnyArray, " n"]:
    return take(law.outside, np.s_[:, 0]) + take(law.outside, np.s_[:, 1]) > 0


def read_table(
    shares: Float[AnyArray, "n m"], thresholds: Any, time: Float[AnyArray, " #n"], labels: Labels
) -> tuple[Partial, Float[AnyArray, " n"]]:
    """The law of each row of shares; and 1, or NaN for a row that is missing."""
    grid = one_each(as_finite(thresholds, "thresholds"), shares.shape[1], "thresholds", "column")
    if len(grid) < 2:
        raise ValueError("`thresholds` must hold at least two.")
    check_resolved(grid[None], "thresholds", lambda _: "the table")
    rule = "from 0 to 1 (divide times by the duration, and percentages by 100)"
    shares = require(shares, lambda s: ~((s < -_ROUNDING) | (s > 1 + _ROUNDING)), "shares", rule)
    order = grid.argsort()
    grid, shares = as_working(take(grid, order)), take(shares, np.s_[:, order])
    present = refuse(
        1 + 0 * shares.sum(1),
        ~(grid[1:] > grid[:-1]).all(),
        lambda _: "`thresholds` must all differ.",
    )
    present = refuse(
        present,
        (shares[:, 1:] > shares[:, :-1] + _ROUNDING).any(1) & ~has_nan(shares),
        lambda rows: (
            f"`shares` must not rise with the threshold, but do for {labels.name(rows)}. Each is "
            "the share of time at or above its threshold, not below it or in a bin."
        ),
    )
    return _law(as_working(shares), grid, as_working(time)), present


@compiled
def _law(shares: Float[Array, "n m"], thresholds: Array, time: Array) -> Partial:
    present, shares = ~jnp.isnan(shares).any(1, keepdims=True), jnp.nan_to_num(shares)
    shares = jnp.where(shares < 0, 0, jnp.where(shares > 1, 1, shares))
    # Each share is the time at or above its threshold, so their differences lie between two.
    cells = -jnp.diff(shares, prepend=1.0, append=0.0)
    weights = jnp.pad(jnp.where(cells < 0, 0, cells), ((0, 0), (1, 0))) * time[:, None]
    knots = jnp.broadcast_to(jnp.pad(thresholds, 1, "edge"), weights.shape)
    outside = jnp.where(present, cells[:, np.array([0, -1])], 0)
    return Partial(Piecewise(knots, weights, linear=True), knots[:1, np.array([0, -1])], outside)


@compiled
def averaged(table: Table, among: Partial, weights: Array, bounds: Any) -> Partial:
    """Averages of the clipped laws `among`, which are right only at levels where all are known.

    A bound at a limit says that no time is spent past it.
    """
    used = (weights[: len(among.outside)] > 0)[:, None]
    below, beyond = jnp.where(used, among.outside, 0).max(0)
    if bounds is not None:
        below = jnp.where(bounds[0] >= among.limits[:, 0].max(), 0, below)
        beyond = jnp.where(bounds[1] <= among.limits[:, 1].min(), 0, beyond)
    levels = table.levels[0]
    first = jnp.minimum(jnp.sum(levels < below), len(levels) - 1)
    last = jnp.maximum(jnp.sum(levels <= 1 - beyond) - 1, 0)
    cut = jnp.stack([below, beyond]) > 0
    outside = jnp.where(cut, jnp.stack([levels[first], 1 - levels[last]]), 0)
    ends = jnp.where(cut[None], table.quantiles[:, jnp.stack([first, last])], _WHOLE[None])
    # With no level in common, no threshold is within the limits.
    ends = jnp.where(outside.sum() < 1, ends, -_WHOLE[None])
    return Partial(table, ends, jnp.broadcast_to(outside, ends.shape))

"""Rows in order of time, and the blocks into which their serial dependence cuts them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks.arguments import one_each
from .._checks.messages import flagged, listing
from .._math.arithmetic import ratio, root
from .._math.selection import median
from .._runtime.arrays import AnyArray, as_working, known
from .._runtime.primitives import running_count, shifted
from .labels import as_keys
from .times import as_times

_FEWEST_BLOCKS = 8  # Flipping the signs of fewer could hardly give a p-value under 0.05.
_FEWEST_CROSSED = 20  # A shorter panel has too few times to show what they share.
_SCALES = 1, 4, 16, 64


class Series(NamedTuple):
    """Each field has an entry for every row, as the rest of a `Sample` has."""

    place: Int[Array, " n"]
    """A rank in time. Rows at one time share it."""
    block: Int[Array, " n"]
    length: Float[Array, " n"]
    """How many places a block spans. Rows closer than this may not predict each other."""
    inflation: Float[Array, " n"]
    """The factor by which correlation across the blocks' edges raises a variance."""

    @staticmethod
    def at(place: Int[AnyArray, " n"]) -> "Series":
        """Until residuals are known, blocks have the usual length: the cube root of the series'."""
        ones = as_working(np.ones(len(place)))
        length = as_working(ones * (place.max() + 1.0) ** (1 / 3))
        return Series(place, as_working(place // length).astype(np.int32), length, ones)

    def with_blocks(
        self, residuals: Float[Array, "n m"], weights: Float[Array, " n"], parameters: Any
    ) -> "Series":
        """Blocks that suit the residuals of a fit with about so many parameters.

        Their length is Carlstein's (1986) for an AR(1) process, (2ρ / (1 − ρ²))^⅔ n^⅓, and the same
        process gives the share of the long-run variance that falls between them. Dependence that
        dies away more slowly shows in sums of neighbours, so those are tried as well.
        """
        residuals, weights = jax.lax.stop_gradient((residuals, weights))
        filled = jax.ops.segment_sum(weights, self.place, len(weights)) > 0
        place, count = jnp.maximum(running_count(filled) - 1, 0)[self.place], filled.sum()
        terms = jnp.where(weights[:, None] > 0, weights[:, None] * residuals, 0)
        totals = _tamed(jax.ops.segment_sum(terms, place, len(place)), count)
        scales = jnp.array(_SCALES, jnp.int32)
        rho = jax.lax.map(lambda scale: _correlation(totals, count, scale, parameters), scales)
        gain = 2 * rho / (1 - rho**2)
        wanted = jnp.max(scales * gain ** (2 / 3) * (count / scales) ** (1 / 3))
        blocks = jnp.clip(jnp.round(count / jnp.maximum(wanted, 1)), _FEWEST_BLOCKS, count)
        spans = jnp.maximum(count / blocks / scales, 1)
        inflation = jnp.max(1 / (1 - gain * (1 - rho**spans) / spans))
        # Ties between two blocks are broken by a margin that no rounding reaches.
        block = ((place + 0.499) * (blocks / count)).astype(place.dtype)
        ones = jnp.ones_like(weights)
        return Series(place, block, ones * count / blocks, ones * inflation)


def _tamed(totals: Float[Array, "n m"], count: Array) -> Float[Array, "n m"]:
    """Without any huge column that one row makes, and no row longer than four times the median.

    One wild value would otherwise decide how much dependence there seems to be.
    """
    used, peaks = jnp.arange(len(totals)) < count, jnp.abs(totals).max(0)
    alone = jnp.sum((totals * ratio(1, peaks)[None]) ** 2, 0) < 2
    wild = alone & (peaks > 100 * median(peaks, peaks > 0))
    totals = jnp.where(wild[None], 0, totals) * ratio(1, jnp.where(wild, 0, peaks).max())
    sizes = root(jnp.sum(totals**2, 1))
    totals *= jnp.minimum(ratio(4 * median(sizes, used & (sizes > 0)), sizes), 1)[:, None]
    return jnp.where(used[:, None], totals - totals.sum(0, keepdims=True) / count, 0)


def _correlation(totals: Array, count: Array, scale: Array, parameters: Any) -> Float[Array, ""]:
    """Between successive sums of `scale` totals, corrected for what fitting takes out of it."""
    sums = jax.ops.segment_sum(totals, jnp.arange(len(totals)) // scale, len(totals))
    lagged = jnp.sum(sums * shifted(sums.T, 1, 0).T)
    rho, size = ratio(lagged, jnp.sum(sums**2), -1), count / scale
    rho += jnp.minimum(parameters + (parameters + 2) * jnp.maximum(rho, 0), size / 4) / size
    # A correlation well within its own noise is shrunk, so that independent data lose little.
    rho *= jnp.minimum(rho**2 * size / 2, 1)
    # Coarser scales count only for what exceeds their noise.
    coarse = jnp.where(size >= 20, rho - size**-0.5, 0)
    return jnp.clip(jnp.where(scale == 1, rho, coarse), 0, 0.95)


def read_times(order: Any, count: int, categories: list[Any]) -> AnyArray:
    """`order` as numbers. Dates, their text, periods and ordered `categories` all have an order."""
    if categories:
        ranks = {category: rank for rank, category in enumerate(categories)}
        order = [ranks.get(x, np.nan) for x in as_keys(np.asarray(order))]
    times = one_each(as_times(order, "order", None, digits=False)[0], count, "order")
    if len(absent := flagged(~(abs(times) < np.inf))):
        raise ValueError(
            f"`order` is missing at {listing(absent, 'position')}. Give every curve its time, or "
            "leave those curves out."
        )
    return times


def read_series(times: AnyArray, groups: np.ndarray) -> tuple[Series | None, bool]:
    """The series, if `order` adds anything to the groups; and whether those cross it.

    Groups that follow one another, as weeks do, each take one place. Groups that run side by side,
    as stations do, cross the series.
    """
    count = groups.max() + 1
    if (given := known(times)) is None:
        if count < len(groups):
            raise TypeError("With `groups`, `order` must be fixed while tracing. Close over it.")
        return Series.at(jnp.unique(times, return_inverse=True, size=len(times))[1]), False
    place = np.unique(given, return_inverse=True)[1].astype(np.int32)
    first, last = np.full(count, place.max()), np.zeros(count, np.int32)
    np.minimum.at(first, groups, place)
    np.maximum.at(last, groups, place)
    reached = np.zeros(place.max() + 1, np.int32)
    np.maximum.at(reached, first, last)
    ends = np.maximum.accumulate(reached) <= np.arange(len(reached))
    if ends.all() or ends.sum() >= min(count, _FEWEST_CROSSED):
        return Series.at((np.cumsum(ends) - ends).astype(np.int32)[place]), False
    return (Series.at(place), True) if len(ends) >= _FEWEST_CROSSED else (None, False)

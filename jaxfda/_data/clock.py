"""Tell a regular clock with missing readings from random sampling times.

On a clock, a long spacing means that readings are missing. Among random times it means nothing.
Only the spacings between one curve's readings are used, so NaN and an absent row are alike.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._math.arithmetic import ratio
from .._math.ordering import positions
from .._math.selection import kth_smallest
from .._runtime.primitives import at, count_true, running_count, shifted

MOST_BRIDGED = 3  # A line through raw readings crosses up to this many missing ones.
_STEADY_RUN = 10  # So many equal spacings in a row are a new rate, not a pattern of holes.
_MOST_WOBBLE = 0.1


class Clock(NamedTuple):
    regular: Bool[Array, ""]
    """Whether readings fall on ticks, of which about a sixth or more have one."""
    dense: Bool[Array, ""]
    """Whether about a third or more do. Fewer could as well be random times, rounded."""
    spacing: Float[Array, ""]
    """The median spacing."""
    tick: Float[Array, ""]
    rates: Float[Array, " N"]
    """The interval at each spacing: the tick, except where the device ran at another rate."""
    wobble: Float[Array, ""]
    """How far spacings are from a whole number of ticks on average, in ticks."""
    jitter: Float[Array, ""]
    """The furthest that a spacing of about one tick is from it, in time."""


def read_clock(spacings: Float[Array, " N"]) -> Clock:
    """The clock behind positive `spacings`, which are in order and padded with infinity."""
    real = spacings < jnp.inf
    count = count_true(real)
    ranks = (count + jnp.array([1, 2, 7])) // jnp.array([2, 2, 8])
    *middle, short = jax.vmap(kth_smallest, (None, 0))(spacings, ranks)
    median = jnp.where(count > 0, sum(middle) / 2, jnp.nan)

    def near(tick: Array) -> Array:
        return (spacings > 0.6 * tick) & (spacings < 1.5 * tick)

    def mean(among: Array, otherwise: Array) -> Array:
        return ratio(jnp.sum(spacings, where=among), count_true(among), otherwise)

    # With many holes the median is several ticks, so start from the short spacings. Far shorter
    # ones are stray extra readings.
    tick = jnp.where(median > 5 * short, median, short)
    tick = mean(near(tick), tick)
    steady = _at_another_rate(spacings, tick)
    tick = mean(near(tick) & ~steady, tick)
    # The mean conserves time, but the median is the nominal interval to the last digit.
    tick = jnp.where(jnp.abs(median - tick) < 1e-3 * tick, median, tick)
    rates = _local_rates(spacings, tick, steady, near(tick))

    ticks = spacings / rates
    judged = ~steady & (ticks < MOST_BRIDGED + 1.5)
    wobble = ratio(jnp.sum(jnp.abs(ticks - jnp.round(ticks)), where=judged), count_true(judged))
    # Random times are a quarter of a tick out on average, so each spacing does this well by chance
    # with a probability of about 4 × wobble.
    chance = (4 * wobble) ** jnp.maximum(count_true(judged | steady) - 1, 0)
    single = jnp.sum(jnp.round(ticks) == 1, dtype=spacings.dtype)
    share = ratio(single - jnp.sqrt(single), count)  # Less its standard error.
    # Spacings that only ever lengthen, as after a dose of a drug, are by design.
    lengthening = jnp.all(shifted(spacings, -1, jnp.inf) >= 0.99 * spacings)
    by_design = lengthening & (single < 0.6 * count) & jnp.any(real & ~judged)
    regular = (wobble <= _MOST_WOBBLE) & (chance < 1e-5) & (share >= 0.15) & ~by_design
    jitter = jnp.max(jnp.where(near(tick) & ~steady & regular, jnp.abs(spacings - tick), 0))
    return Clock(regular, regular & (share >= 0.28), median, tick, rates, wobble, jitter)


def _at_another_rate(spacings: Array, tick: Array) -> Bool[Array, " N"]:
    """Whether each spacing is in a long run of like ones that are not the tick."""

    def runs(combine: Callable, array: Array, fill: Any, widths: tuple[int, int]) -> Array:
        padded = jnp.pad(array, widths, constant_values=fill)
        return functools.reduce(combine, (padded[k : k + len(array)] for k in range(_STEADY_RUN)))

    ahead, behind = (0, _STEADY_RUN - 1), (_STEADY_RUN - 1, 0)
    low, high = (runs(x, spacings, jnp.inf, ahead) for x in (jnp.minimum, jnp.maximum))
    begins = (high < 1.15 * low) & ((low > 1.05 * tick) | (high < 0.95 * tick))
    return runs(jnp.logical_or, begins, False, behind)


def _local_rates(spacings: Array, tick: Array, steady: Array, single: Array) -> Array:
    """Across a hole, the slower of the rates that hold before it and after it."""
    timed = steady | single
    rates, rank = at(jnp.where(steady, spacings, tick), positions(timed)), running_count(timed)
    before, after = rank - 1, jnp.minimum(rank - timed, rank[-1] - 1)
    return jnp.maximum(at(rates, before), at(rates, after))

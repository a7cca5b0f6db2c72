"""Order statistics by bisection, which beats sorting by far. Most need non-negative values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._runtime.arrays import float_type
from .._runtime.primitives import (
    at,
    count_true,
    float_bits,
    masked_sum,
    materialised,
    running_count,
    sort,
)
from .._runtime.sizes import pad
from .arithmetic import choose, ratio
from .ordering import count_below

_MOST_SORTED = 4096  # Up to about here, sorting many rows at once is quicker than bisection.


def _bracket(
    values: Array, rank: Any, room: int, weights: Array | None, ends: tuple
) -> tuple[Array, ...]:
    """Bounds on the least value that has `rank`, in number or in weight, at or below it.

    It bisects on the values' bits until one value lies between the bounds, or at most `room` lie at
    or below the upper one.
    """
    values, ends = jax.lax.stop_gradient((values, ends))

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(bits, values.dtype)

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, before, through = state
        middle = low + (high - low) // 2
        count = count_true(below := values <= as_float(middle))
        reached = (count if weights is None else masked_sum(below, weights)) >= rank
        return choose(reached, (low, middle, before, count), (middle + 1, high, count, through))

    def loose(state: tuple[Array, ...]) -> Array:
        low, high, before, through = state
        return (low < high) & (through - before > 1) & (through > room)

    start = *map(float_bits, ends), jnp.int32(0), jnp.int32(len(values))
    return tuple(map(as_float, jax.lax.while_loop(loose, halve, start)[:2]))


def radius_holding(values: Float[Array, " n"], least: Any, most: int) -> Float[Array, ""]:
    """A finite bound with from `least` to `most` values at or below it, as far as ties allow."""
    ends = jnp.zeros(()), jnp.full((), np.finfo(float_type()).max / 2)
    return _bracket(values, least, most, None, ends)[1]


def kth_smallest(
    values: Float[Array, " n"], rank: Any, weights: Float[Array, " n"] | None = None
) -> Float[Array, ""]:
    """The least finite value with `rank`, in number or in weight, at or below it; or the greatest.

    It moves as that value does, or as any ties' mean.
    """
    ends = jnp.abs(values.min()), jnp.where(values < jnp.inf, values, 0).max()
    return jnp.where(values >= _bracket(values, rank, 0, weights, ends)[0], values, jnp.inf).min()


def median(values: Float[Array, " n"], included: Bool[Array, " n"]) -> Float[Array, ""]:
    """The median of the included values; NaN if there are none."""
    values, count = jnp.where(included, values, jnp.inf), count_true(included)
    middle = jax.vmap(kth_smallest, (None, 0))(values, (count + jnp.arange(1, 3)) // 2)
    return jnp.where(count > 0, middle.mean(), jnp.nan)


@jax.custom_jvp
def order_statistics(values: Float[Array, " n"], ranks: Int[Array, " k"]) -> Float[Array, " k"]:
    """The values, of either sign, at ranks from 0. Each moves as any ties' mean does."""
    if len(values) <= _MOST_SORTED:
        return at(sort(values), ranks)
    negatives = count_true(values < 0)

    def select(rank: Array) -> Array:
        negative = rank < negatives
        sizes = jnp.where((values < 0) == negative, jnp.abs(values), jnp.inf)
        size = kth_smallest(sizes, jnp.where(negative, negatives - rank, rank - negatives + 1))
        return jnp.where(negative, -size, size)

    return jax.vmap(select)(ranks)


@order_statistics.defjvp
def _statistics_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple:
    found = order_statistics(*primals)
    tied = primals[0][None] == found[:, None]
    return found, ratio(jnp.where(tied, tangents[0][None], 0).sum(1), count_true(tied))


def pick(mask: Bool[Array, " n"], size: int) -> tuple[Int[Array, " size"], Int[Array, ""]]:
    """`nonzero` in no set order, filled up to `size` with the mask's length; and the full count.

    The mask is packed into words, so picking a few out of many costs little more than reading them.
    """
    length, wanted = len(mask), jnp.arange(size, dtype=jnp.int32)
    rows = pad(mask, length + -length % 16, False).reshape(16, -1)
    words = jnp.zeros(rows.shape[1], jnp.int32)
    for bit, row in enumerate(rows):
        words = jnp.where(row, words | (1 << bit), words)
    words = materialised(words)
    through = running_count(jax.lax.population_count(words), 16)
    which = count_below(through, wanted + 1)
    word, later = materialised((at(words, which), at(through, which) - wanted))
    bit = jnp.zeros_like(wanted)
    for half in (8, 4, 2, 1):  # The highest place that leaves enough set bits at or above it.
        bit += jnp.where(jax.lax.population_count(word >> (bit + half)) >= later, half, 0)
    index = jnp.where(which < len(words), bit * len(words) + which, length)
    return materialised(index), through[-1]

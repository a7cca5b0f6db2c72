"""Order statistics of non-negative values, by bisection, which beats sorting by far."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._runtime.primitives import at, count_true, float_bits, materialised, running_count
from .._runtime.sizes import pad
from .arithmetic import choose
from .ordering import count_below


def kth_bounds(
    values: Float[Array, " n"], rank: Any, room: Any, weights: Float[Array, " n"] | None = None
) -> tuple[Array, Array]:
    """Bounds on the least value that has `rank`, in number or in weight, at or below it.

    It bisects on the values' bits until one value lies between the bounds, or at most `room` lie at
    or below the upper one. Infinite values count for nothing.
    """
    values = jax.lax.stop_gradient(values)
    finite = values < jnp.inf

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(bits, values.dtype)

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, before, through = state
        middle = low + (high - low) // 2
        below = values <= as_float(middle)
        count = count_true(below)
        reached = (count if weights is None else jnp.sum(weights, where=below)) >= rank
        return choose(reached, (low, middle, before, count), (middle + 1, high, count, through))

    def loose(state: tuple[Array, ...]) -> Array:
        low, high, before, through = state
        return (low < high) & (through - before > 1) & (through > room)

    ends = float_bits(jnp.abs(values.min())), float_bits(jnp.where(finite, values, 0).max())
    low, high, _, _ = jax.lax.while_loop(loose, halve, (*ends, jnp.int32(0), count_true(finite)))
    return as_float(low), as_float(high)


def kth_smallest(
    values: Float[Array, " n"], rank: Any, weights: Float[Array, " n"] | None = None
) -> Float[Array, ""]:
    """The value that `kth_bounds` brackets. It moves as that value does, or as any ties' mean."""
    return jnp.where(values >= kth_bounds(values, rank, 0, weights)[0], values, jnp.inf).min()


def median(values: Float[Array, " n"], included: Bool[Array, " n"]) -> Float[Array, ""]:
    """The median of the included values; NaN if there are none."""
    values, count = jnp.where(included, values, jnp.inf), count_true(included)
    middle = jax.vmap(kth_smallest, (None, 0))(values, (count + jnp.arange(1, 3)) // 2)
    return jnp.where(count > 0, middle.mean(), jnp.nan)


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
    return materialised(jnp.where(which < len(words), bit * len(words) + which, length)), through[
        -1
    ]

"""Search ordered arrays, and find where a mask holds."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._runtime.primitives import at, running_count


def bisect(before: Callable[[Array], Array], length: int, shape: tuple[int, ...]) -> Array:
    """How many of the indices below `length` satisfy `before`, which must hold for a prefix."""
    return _lowest_bits(before, length, jnp.zeros(shape, jnp.int32), length.bit_length())


def _lowest_bits(before: Callable[[Array], Array], length: int, start: Array, bits: int) -> Array:
    def halve(step: Array, count: Array) -> Array:
        trial = count + jnp.asarray(1 << (bits - 1 - step), jnp.int32)
        return jnp.where((trial <= length) & before(trial - 1), trial, count)

    return jax.lax.fori_loop(0, bits, halve, start)


def count_below(ordered: Float[Array, " n"], values: Float[Array, "..."]) -> Int[Array, "..."]:
    """How many of some ordered entries lie below each value: `searchsorted`."""
    start, bits = jnp.zeros(values.shape, jnp.int32), max(len(ordered).bit_length() - 4, 0)
    if len(ordered) == 0:
        return start
    # Comparing every value with a few landmarks costs less than the lookups that it saves.
    for index, landmark in enumerate(ordered[2**bits - 1 :: 2**bits], 1):
        start = jnp.where(landmark < values, index << bits, start)
    return _lowest_bits(lambda index: at(ordered, index) < values, len(ordered), start, bits)


def own_order(keys: Sequence[Array], used: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The used rows in order of their keys, the first deciding first; and then the other rows."""
    first, *rest = jax.lax.stop_gradient(keys)
    columns = jnp.where(used, first, jnp.inf), *rest, jnp.arange(len(used), dtype=jnp.int32)
    return jax.lax.sort(columns, num_keys=len(keys))[-1]


def positions(mask: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The indices at which the mask holds, in order, followed by copies of its length."""
    index = jnp.arange(len(mask), dtype=jnp.int32)
    ranks = jnp.where(mask, running_count(mask) - 1, len(mask))
    return jnp.full_like(index, len(mask)).at[ranks].set(index, mode="drop")


def latest(mask: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The last index up to each at which the mask holds; before any, the first that does."""
    return at(positions(mask), running_count(mask) - 1)

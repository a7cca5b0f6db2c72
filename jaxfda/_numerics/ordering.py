"""Sorting, searching and running totals, in the forms that XLA runs quickly on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .linear import contract


def at(array: Array, index: Any) -> Array:
    """Entries along the last axis, with indices clipped into range."""
    return jnp.take(array, index, axis=-1, mode="clip")


def shifted(array: Array, by: int, fill: Any) -> Array:
    """Each entry's predecessor (`by=1`) or successor (`by=-1`) along the last axis."""
    widths = [(0, 0, 0)] * (array.ndim - 1) + [(by, -by, 0)]
    return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)


def _ordered_bits(bits: Array) -> Array:
    """Make floats' bit patterns sort as the floats do. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _bits(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, jnp.dtype(f"i{values.dtype.itemsize}"))


def sort(values: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """Sorted values, without derivatives. XLA sorts integers over three times faster than floats."""
    keys = jax.lax.sort(_ordered_bits(_bits(jax.lax.stop_gradient(values))), is_stable=False)
    return jax.lax.bitcast_convert_type(_ordered_bits(keys), values.dtype)


def bisect(
    before: Callable[[Array], Array], length: int, shape: tuple[int, ...]
) -> Int[Array, "..."]:
    """How many of the indices below `length` satisfy `before`, which must hold for a prefix."""
    depth = length.bit_length()

    def halve(step: Array, count: Array) -> Array:
        trial = count + (1 << (depth - 1 - step)).astype(jnp.int32)
        return jnp.where((trial <= length) & before(trial - 1), trial, count)

    return jax.lax.fori_loop(0, depth, halve, jnp.zeros(shape, jnp.int32))


def count_below(ordered: Float[Array, " n"], values: Float[Array, "..."]) -> Int[Array, "..."]:
    return bisect(lambda index: at(ordered, index) < values, len(ordered), values.shape)


def kth_smallest(
    values: Float[Array, " n"], rank: Any, weights: Float[Array, " n"] | None = None
) -> Float[Array, ""]:
    """The least of some non-negative values with at least `rank` in number, or weight, at or below it.

    It bisects on the values' bits, and stops once a single value is left between the bounds. Each
    step is one vectorised pass, which beats sorting by far. Infinite values count for nothing.
    """
    values = jax.lax.stop_gradient(values)
    bits, finite = _bits(values), values < jnp.inf

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, before, through = state
        middle = low + (high - low) // 2
        # Sums of floats vectorise better than sums of integers.
        count = jnp.where(bits <= middle, 1.0, 0.0).sum()
        reached = (
            count if weights is None else jnp.where(bits <= middle, weights, 0).sum()
        ) >= rank
        return jax.tree.map(
            lambda a, b: jnp.where(reached, a, b),
            (low, middle, before, count),
            (middle + 1, high, count, through),
        )

    ends = _bits(values.min()), _bits(jnp.where(finite, values, 0).max())
    state = *ends, jnp.zeros(()), jnp.where(finite, 1.0, 0.0).sum()
    low = jax.lax.while_loop(lambda s: (s[0] < s[1]) & (s[3] - s[2] > 1), halve, state)[0]
    return jnp.where(bits >= low, values, jnp.inf).min()


def median(values: Float[Array, " n"], included: Bool[Array, " n"]) -> Float[Array, ""]:
    """The median of the included values, which must not be negative; NaN if there are none."""
    values = jnp.where(included, values, jnp.inf)
    count = included.sum()
    low = kth_smallest(values, (count + 1) // 2)
    following = jnp.min(jnp.where(values > low, values, jnp.inf))
    high = jnp.where(jnp.sum(values <= low) > count // 2, low, following)
    return jnp.where(count > 0, (low + high) / 2, jnp.nan)


def running_sum(values: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """`cumsum` along the last axis as triangular products, which is about three times faster."""
    length, block = values.shape[-1], 32
    if length <= block:
        return contract("...j,ij->...i", values, jnp.tri(length, dtype=values.dtype))
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -length % block)]
    within = running_sum(jnp.pad(values, widths).reshape(*values.shape[:-1], -1, block))
    earlier = shifted(running_sum(within[..., -1]), 1, 0)
    return (within + earlier[..., None]).reshape(*values.shape[:-1], -1)[..., :length]


def running_count(mask: Bool[Array, "... n"]) -> Int[Array, "... n"]:
    if mask.shape[-1] >= 2**24:  # Float32 no longer counts exactly.
        return jnp.cumsum(mask, -1, jnp.int32)
    return running_sum(mask.astype(jnp.float32)).astype(jnp.int32)


def positions(mask: Bool[Array, " n"], size: int | None = None) -> Int[Array, " size"]:
    """The indices at which the mask holds, in order, followed by copies of its length."""
    length = len(mask)
    size = length if size is None else size
    slots = jnp.where(mask, running_count(mask) - 1, size)
    return (
        jnp.full(size, length, jnp.int32)
        .at[slots]
        .set(jnp.arange(length, dtype=jnp.int32), mode="drop")
    )


def latest(mask: Bool[Array, " n"]) -> Int[Array, " n"]:
    """For each index the last one up to it at which the mask holds; before any, the first that does."""
    return at(positions(mask), running_count(mask) - 1)

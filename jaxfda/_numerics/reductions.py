"""Reductions along the last axis, in the forms that XLA runs quickly on a CPU.

There it writes out a reduction's operand in full before reducing it. Combining a long row's slabs
first leaves a fraction to write. Each combination is a selection, because XLA would hand plain
arithmetic to the reduction's own routine, and write out every slab for it.
"""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .arrays import on_cpu

_LEAST_SLAB = 64


def slabs(array: Array, most: int = 8) -> list[Array]:
    """The last axis cut into equal parts, up to `most`, a power of two. A short one stays whole."""
    count = math.gcd(array.shape[-1], most) if on_cpu() else 1
    while count > 1 and array.shape[-1] < count * _LEAST_SLAB:
        count //= 2
    width = array.shape[-1] // count
    return [array[..., k * width : (k + 1) * width] for k in range(count)]


def least(values: Float[Array, "... n"]) -> Float[Array, "..."]:
    """`min`, for values without NaN."""
    return functools.reduce(lambda a, b: jnp.where(a < b, a, b), slabs(values)).min(-1)


def greatest(values: Float[Array, "... n"]) -> Float[Array, "..."]:
    """`max`, for values without NaN."""
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), slabs(values)).max(-1)


def masked_sum(mask: Bool[Array, "... n"], terms: Float[Array, "... n"]) -> Float[Array, "..."]:
    total = jnp.zeros((), terms.dtype)
    for holds, term in zip(slabs(mask), slabs(terms), strict=True):
        total = jnp.where(holds, total + term, total)
    return total.sum(-1)


def tally(mask: Bool[Array, "... n"]) -> Float[Array, "..."]:
    """How often a mask holds. Floats sum several times faster than integers."""
    length = mask.shape[-1]
    return masked_sum(mask, jnp.ones(mask.shape, jnp.float32 if length < 2**24 else jnp.int32))


def first(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """`argmax` of a mask, as a vectorised minimum."""
    if len(mask) >= 2**24:
        return jnp.argmax(mask).astype(jnp.int32)
    index = jnp.arange(len(mask), dtype=jnp.float32)
    return jnp.where(mask, index, len(mask) - 1).min().astype(jnp.int32)

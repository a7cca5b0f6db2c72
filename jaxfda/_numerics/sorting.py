"""Sort rows, several times faster than XLA does on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .arrays import on_cpu
from .batching import over_rows
from .staging import settled

# A sorting network needs enough rows to fill the vector lanes, and all of them in the cache.
_LEAST_ROWS = 32
_LONGEST_ROW = 2**13


@jax.custom_jvp
def sort(values: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """Sorted values. Their bits are sorted, since integers compare faster."""
    keys = _sort_rows(_ordered_bits(float_bits(values)))
    return jax.lax.bitcast_convert_type(_ordered_bits(keys), values.dtype)


@sort.defjvp
def _sort_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    order = jnp.argsort(*primals)
    return jnp.take_along_axis(*primals, order, -1), jnp.take_along_axis(*tangents, order, -1)


def float_bits(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, jnp.dtype(f"i{values.dtype.itemsize}"))


def _ordered_bits(bits: Array) -> Array:
    """Make floats' bit patterns sort as the floats do. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


@over_rows
def _sort_rows(keys: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
    rows, length = keys.shape
    if not on_cpu() or rows < _LEAST_ROWS or not 1 < length <= _LONGEST_ROW:
        return jax.lax.sort(keys, is_stable=False)

    def two_stages(columns: Array, masks: Array) -> tuple[Array, None]:
        # A stage cannot work in place, so one to a step would need a copy after each.
        halfway = settled(_exchange(columns, _partners(masks[0], length)))
        return _exchange(halfway, _partners(masks[1], length)), None

    return jax.lax.scan(two_stages, keys.T, jnp.asarray(_bitonic_masks(length)).reshape(-1, 2))[0].T


@functools.cache
def _bitonic_masks(length: int) -> Int[np.ndarray, " stages"]:
    """Each stage pairs place i with i ^ mask. This form of Batcher's network always puts the lesser
    key first, so places past the end, which would hold infinity, need not exist.
    """
    masks = []
    for level in range(1, (length - 1).bit_length() + 1):
        masks += [2**level - 1, *(2**lower for lower in reversed(range(level - 1)))]
    return np.array(masks + [0] * (len(masks) % 2), np.int32)


def _partners(mask: Array, length: int) -> Int[Array, " n"]:
    index = jnp.arange(length, dtype=jnp.int32)
    return jnp.where(index ^ mask < length, index ^ mask, index)


def _exchange(columns: Int[Array, "n rows"], partners: Int[Array, " n"]) -> Int[Array, "n rows"]:
    others = columns.at[partners].get(mode="promise_in_bounds", wrap_negative_indices=False)
    # Flipping every bit turns a minimum into a maximum, with no branch to stop vectorisation.
    flip = jnp.where(partners > jnp.arange(len(partners)), 0, -1).astype(columns.dtype)[:, None]
    return jnp.minimum(columns ^ flip, others ^ flip) ^ flip

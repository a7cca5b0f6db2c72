"""Stand-ins for array operations that XLA runs slowly on a CPU. `docs/design.md` has figures."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from .arrays import Tree, on_cpu
from .sizes import pad

# A sorting network needs enough rows to fill the vector lanes, and all of them in the cache.
_LEAST_ROWS = 32
_LONGEST_ROW = 2**13


def materialised(tree: Tree) -> Tree:
    """The same arrays, computed in full and once.

    On a CPU, XLA drops its own barriers. It then repeats cheap work for each use, or fuses it into
    a loop that it cannot vectorise. It does not look through a loop, here one that never runs.
    """
    return _through_a_loop(tree) if on_cpu() else tree


@jax.custom_jvp
def _through_a_loop(tree: Tree) -> Tree:
    never = jax.lax.optimization_barrier(jnp.array(False))
    return jax.lax.while_loop(lambda s: s[0], jax.lax.optimization_barrier, (never, tree))[1]


_through_a_loop.defjvp(lambda primals, tangents: (_through_a_loop(*primals), *tangents))


def _on_all_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of `(rows, n)` arrays see every leading axis as one, those of `vmap` too."""

    @custom_vmap
    def flattened(*arrays: Any) -> Any:
        batch = jax.tree.leaves(arrays)[0].shape[:-1]
        results = function(*jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), arrays))
        return jax.tree.map(lambda x: x.reshape(*batch, x.shape[-1]), results)

    @flattened.def_vmap
    def with_another_axis(size: int, batched: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def expanded(x: Array, has_axis: bool) -> Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        results = flattened(*jax.tree.map(expanded, arrays, tuple(batched)))
        return results, jax.tree.map(lambda _: True, results)

    return flattened


def float_bits(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, jnp.dtype(f"i{values.dtype.itemsize}"))


@jax.custom_jvp
def sort(values: Float[Array, "... n"]) -> Float[Array, "... n"]:
    """`jnp.sort`. The values' bits are sorted, since integers compare faster."""

    def in_order(bits: Array) -> Array:  # It is its own inverse.
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    keys = _sort_rows(in_order(float_bits(values)))
    return jax.lax.bitcast_convert_type(in_order(keys), values.dtype)


@sort.defjvp
def _sort_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    order = jnp.argsort(*primals)
    return jnp.take_along_axis(*primals, order, -1), jnp.take_along_axis(*tangents, order, -1)


@_on_all_rows
def _sort_rows(keys: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
    rows, length = keys.shape
    if not on_cpu() or rows < _LEAST_ROWS or not 1 < length <= _LONGEST_ROW:
        return jax.lax.sort(keys, is_stable=False)
    index = jnp.arange(length, dtype=jnp.int32)

    def exchange(columns: Int[Array, "n rows"], mask: Array) -> Int[Array, "n rows"]:
        partners = jnp.where(index ^ mask < length, index ^ mask, index)
        others = columns.at[partners].get(mode="promise_in_bounds", wrap_negative_indices=False)
        # Flipping every bit turns a minimum into a maximum, with no branch to stop vectorisation.
        flip = jnp.where(partners > index, 0, -1).astype(columns.dtype)[:, None]
        return jnp.minimum(columns ^ flip, others ^ flip) ^ flip

    def two_stages(columns: Array, masks: Array) -> tuple[Array, None]:
        # A stage cannot work in place, so one to a step would need a copy after each.
        return exchange(materialised(exchange(columns, masks[0])), masks[1]), None

    return jax.lax.scan(two_stages, keys.T, jnp.asarray(_bitonic_masks(length)))[0].T


def _bitonic_masks(length: int) -> Int[np.ndarray, "steps 2"]:
    """Batcher's sorting network, in which each stage pairs place i with place i ^ mask.

    This form always puts the lesser key first, so the length need not be a power of two.
    """
    masks = []
    for level in range(1, (length - 1).bit_length() + 1):
        masks += [2**level - 1, *(2**lower for lower in reversed(range(level - 1)))]
    return np.array(masks + [0] * (len(masks) % 2), np.int32).reshape(-1, 2)


def running_sum(values: Float[Array, "... n"], reverse: bool = False) -> Float[Array, "... n"]:
    """`cumsum` along the last axis, as products with triangular matrices."""
    *batch, length = values.shape
    if not on_cpu():
        return jax.lax.cumsum(values, len(batch), reverse)
    if length <= 64:
        ones = np.tri(length, dtype=values.dtype)
        return jnp.dot(values, ones if reverse else ones.T, precision="highest")
    blocks = pad(values, length + -length % 16, 0, axis=len(batch)).reshape(*batch, -1, 16)
    within = running_sum(blocks, reverse)
    totals = running_sum(within[..., 0 if reverse else -1], reverse)
    earlier = shifted(totals, -1 if reverse else 1, 0)
    return (within + earlier[..., None]).reshape(*batch, -1)[..., :length]


def running_count(counts: Array, most: int = 1) -> Int[Array, "... n"]:
    """`running_sum` of a mask, or of whole numbers up to `most`."""
    if most * counts.shape[-1] >= 2**24:  # Float32 no longer counts exactly.
        return jnp.cumsum(counts, -1, jnp.int32)
    return running_sum(counts.astype(jnp.float32)).astype(jnp.int32)


def masked_sum(mask: Bool[Array, "... n"], terms: Any) -> Float[Array, "..."]:
    """XLA writes out all that it sums, so a long row's parts are first combined by selections."""
    parts = math.gcd(mask.shape[-1], 8) if mask.shape[-1] >= 512 and on_cpu() else 1
    width, total = mask.shape[-1] // parts, np.zeros((), terms.dtype)
    for start in range(0, parts * width, max(width, 1)):
        term = terms[..., start : start + width] if terms.ndim else terms
        total = jnp.where(mask[..., start : start + width], total + term, total)
    return total.sum(-1) if width else jnp.zeros(mask.shape[:-1], terms.dtype)


def count_true(mask: Bool[Array, "... n"]) -> Int[Array, "..."]:
    """Floats sum several times faster than integers, and exactly up to 2²⁴."""
    one = np.float32(1) if mask.shape[-1] < 2**24 else np.int32(1)
    return masked_sum(mask, one).astype(jnp.int32)


def bin_sums(index: Int[Array, " n"], terms: list[Array]) -> list[Array]:
    """`segment_sum` of each array of terms, into as many bins as it has entries."""
    options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return [jnp.zeros_like(x).at[index].add(x, **options) for x in materialised(terms)]


def at(array: Array, index: Any) -> Array:
    """Entries along the last axis, with indices clipped into range."""
    return jnp.take(array, index, axis=-1, mode="clip")


def shifted(array: Array, by: int, fill: Any) -> Array:
    """Each entry's predecessor (`by=1`) or successor (`by=-1`) along the last axis."""
    widths = [(0, 0, 0)] * (array.ndim - 1) + [(by, -by, 0)]
    return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)

"""Searching, selecting and running totals, in the forms that XLA runs quickly on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .arrays import on_cpu
from .batching import over_rows
from .linear import contract
from .reductions import first, greatest, least, masked_sum, tally
from .sorting import float_bits
from .staging import settled


def at(array: Array, index: Any) -> Array:
    """Entries along the last axis, with indices clipped into range."""
    return jnp.take(array, index, axis=-1, mode="clip")


def shifted(array: Array, by: int, fill: Any) -> Array:
    """Each entry's predecessor (`by=1`) or successor (`by=-1`) along the last axis."""
    widths = [(0, 0, 0)] * (array.ndim - 1) + [(by, -by, 0)]
    return jax.lax.pad(array, jnp.asarray(fill, array.dtype), widths)


def bisect(
    before: Callable[[Array], Array], length: int, shape: tuple[int, ...]
) -> Int[Array, "..."]:
    """How many of the indices below `length` satisfy `before`, which must hold for a prefix."""
    return _refine(before, length, jnp.zeros(shape, jnp.int32), length.bit_length())


def _refine(before: Callable[[Array], Array], length: int, start: Array, depth: int) -> Array:
    """Find the lowest `depth` bits of `bisect`'s count."""

    def halve(step: Array, count: Array) -> Array:
        trial = count + jnp.asarray(1 << (depth - 1 - step), jnp.int32)
        return jnp.where((trial <= length) & before(trial - 1), trial, count)

    return jax.lax.fori_loop(0, depth, halve, start)


def count_below(ordered: Float[Array, " n"], values: Float[Array, "..."]) -> Int[Array, "..."]:
    """How many of some ordered entries lie below each value."""
    if len(ordered) == 0:
        return jnp.zeros(values.shape, jnp.int32)
    # Comparing every value with a few landmarks costs less than the lookups that it saves.
    depth = max(len(ordered).bit_length() - 4, 0)
    landmarks = ordered[2**depth - 1 :: 2**depth]
    start = jnp.zeros(values.shape, jnp.int32)
    for index, landmark in enumerate(landmarks, 1):
        start = jnp.where(landmark < values, index << depth, start)
    return _refine(lambda index: at(ordered, index) < values, len(ordered), start, depth)


def kth_bounds(
    values: Float[Array, " n"], rank: Any, room: Any, weights: Float[Array, " n"] | None = None
) -> tuple[Array, Array]:
    """Bounds on the least of some non-negative values with `rank` in number, or weight, at or below
    it.

    It bisects on the values' bits until one value lies between the bounds, or at most `room` lie
    at or below the upper. Each step is one vectorised pass, which beats sorting by far. Infinite
    values count for nothing.
    """
    values = jax.lax.stop_gradient(values)
    finite = values < jnp.inf

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, before, through = state
        middle = low + (high - low) // 2
        below = values <= jax.lax.bitcast_convert_type(middle, values.dtype)
        count = tally(below)
        reached = (count if weights is None else masked_sum(below, weights)) >= rank
        return jax.tree.map(
            lambda a, b: jnp.where(reached, a, b),
            (low, middle, before, count),
            (middle + 1, high, count, through),
        )

    def loose(state: tuple[Array, ...]) -> Array:
        low, high, before, through = state
        return (low < high) & (through - before > 1) & (through > room)

    ends = float_bits(jnp.abs(least(values))), float_bits(greatest(jnp.where(finite, values, 0)))
    bounds = jax.lax.while_loop(loose, halve, (*ends, 0 * tally(finite), tally(finite)))[:2]
    return jax.tree.map(lambda bits: jax.lax.bitcast_convert_type(bits, values.dtype), bounds)


def kth_smallest(
    values: Float[Array, " n"], rank: Any, weights: Float[Array, " n"] | None = None
) -> Float[Array, ""]:
    """The value that `kth_bounds` brackets. It moves as that value does, or as the mean of any
    ties.
    """
    return jnp.where(values >= kth_bounds(values, rank, 0, weights)[0], values, jnp.inf).min()


def median(values: Float[Array, " n"], included: Bool[Array, " n"]) -> Float[Array, ""]:
    """The median of the included values, which must not be negative; NaN if there are none."""
    values = jnp.where(included, values, jnp.inf)
    count = tally(included).astype(jnp.int32)
    low = kth_smallest(values, (count + 1) // 2)
    following = jnp.min(jnp.where(values > low, values, jnp.inf))
    high = jnp.where(tally(values <= low) > count // 2, low, following)
    return jnp.where(count > 0, (low + high) / 2, jnp.nan)


def own_order(keys: list[Array], used: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The used rows in order of their keys, the first deciding first; and then the other rows."""
    first, *rest = jax.lax.stop_gradient(keys)
    columns = jnp.where(used, first, jnp.inf), *rest, jnp.arange(len(used), dtype=jnp.int32)
    return jax.lax.sort(columns, num_keys=len(keys))[-1]


def running_sum(values: Float[Array, "... n"], reverse: bool = False) -> Float[Array, "... n"]:
    """`cumsum` along the last axis; on a CPU as triangular products, three times faster."""
    length, block = values.shape[-1], 16
    if not on_cpu():
        return jax.lax.cumsum(values, values.ndim - 1, reverse)
    if length <= 4 * block:
        subscripts = "...j,ji->...i" if reverse else "...j,ij->...i"
        return contract(subscripts, values, jnp.tri(length, dtype=values.dtype))
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -length % block)]
    within = running_sum(jnp.pad(values, widths).reshape(*values.shape[:-1], -1, block), reverse)
    totals = running_sum(within[..., 0 if reverse else -1], reverse)
    earlier = shifted(totals, -1 if reverse else 1, 0)
    return (within + earlier[..., None]).reshape(*values.shape[:-1], -1)[..., :length]


def running_count(
    counts: Bool[Array, "... n"] | Int[Array, "... n"], most: int = 1
) -> Int[Array, "... n"]:
    """`running_sum` of a mask, or of whole numbers up to `most`."""
    if most * counts.shape[-1] >= 2**24:  # Float32 no longer counts exactly.
        return jnp.cumsum(counts, -1, jnp.int32)
    return settled(running_sum(counts.astype(jnp.float32)).astype(jnp.int32))


def positions(mask: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The indices at which the mask holds, in order, followed by copies of its length."""
    length = len(mask)
    # Each index lands on its rank, as a difference from the length; the others add nothing.
    terms = jnp.where(mask, jnp.arange(-length, 0, dtype=jnp.int32), 0)
    return length + bin_sums(jnp.maximum(running_count(mask) - 1, 0), [terms], bins=length)[0]


def pick(mask: Bool[Array, " n"], size: int) -> tuple[Int[Array, " size"], Int[Array, ""]]:
    """Up to `size` of `positions`, in no set order; and how many there are in all.

    The mask is packed into words, so picking a few out of many costs little more than reading them.
    """
    length, wanted = len(mask), jnp.arange(size, dtype=jnp.int32)
    rows = jnp.pad(mask, (0, -length % 16)).reshape(16, -1)
    words = jnp.zeros(rows.shape[1], jnp.int32)
    for bit, row in enumerate(rows):
        words = jnp.where(row, words | (1 << bit), words)
    words = settled(words)
    through = running_count(jax.lax.population_count(words), 16)
    which = count_below(through, wanted + 1)
    word, later = settled((at(words, which), at(through, which) - wanted))
    bit = jnp.zeros_like(wanted)
    for half in (8, 4, 2, 1):  # The highest place that leaves enough set bits at or above it.
        bit += jnp.where(jax.lax.population_count(word >> (bit + half)) >= later, half, 0)
    return settled(jnp.where(which < len(words), bit * len(words) + which, length)), through[-1]


def latest(mask: Bool[Array, " n"]) -> Int[Array, " n"]:
    """For each index the last one up to it at which the mask holds; before any, the first that
    does.
    """
    bits = jnp.pad(jnp.where(mask, jnp.float32(1), jnp.float32(0)), (0, -len(mask) % 16))
    words = contract(
        "wb,b->w", bits.reshape(-1, 16), 2 ** jnp.arange(16, dtype=jnp.float32)
    ).astype(jnp.int32)
    starts = 16 * jnp.arange(len(words), dtype=jnp.int32)

    def highest(bits: Array, start: Array, otherwise: Any) -> Array:
        return jnp.where(bits > 0, start + 31 - jax.lax.clz(bits), otherwise)

    earliest = first(mask)
    carried = jax.lax.cummax(shifted(highest(words, starts, earliest), 1, earliest))
    words, carried = settled((words, carried))
    so_far = words[:, None] & ((2 << jnp.arange(16, dtype=jnp.int32)) - 1)[None]
    return settled(highest(so_far, starts[:, None], carried[:, None])).reshape(-1)[: len(mask)]


@functools.partial(jax.custom_jvp, nondiff_argnames=("bins",))
def bin_sums(index: Int[Array, " n"], terms: list[Array], bins: int) -> list[Array]:
    """Each array of terms summed by bin. Indices must be in range."""
    return _bin_sums(index, terms, bins=bins)


@bin_sums.defjvp
def _bin_sums_tangent(
    bins: int, primals: tuple, tangents: tuple
) -> tuple[list[Array], list[Array]]:
    changes = [jax.ops.segment_sum(change, primals[0], bins) for change in tangents[1]]
    return bin_sums(*primals, bins), changes


@over_rows
def _bin_sums(index: Int[Array, "rows n"], terms: list[Array], *, bins: int) -> list[Array]:
    rows = len(index)

    # One long scatter needs half the indices of a batch of them.
    index = settled(index + bins * jnp.arange(rows, dtype=jnp.int32)[:, None]).ravel()
    options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return [
        jnp.zeros(rows * bins, term.dtype)
        .at[index]
        .add(term.ravel(), **options)
        .reshape(rows, bins)
        for term in settled(terms)
    ]

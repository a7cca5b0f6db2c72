"""The least-squares projection onto non-decreasing sequences."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import Bounds, as_bounds, as_positive, without_infinity
from .._checks.types import Numbers
from .._runtime.arrays import AnyArray, as_working, on_cpu, to_jax
from .._runtime.chunks import map_chunks
from .._runtime.compiling import most_steps
from .._runtime.primitives import at, count_true, running_count, shifted
from .._runtime.sizes import pad, padded_length, trim
from .ordering import positions


def project_monotone(
    values: Numbers,
    *,
    weights: Numbers | None = None,
    lower: Numbers | None = None,
    upper: Numbers | None = None,
) -> Float[Array, "*batch m"]:
    """The closest non-decreasing sequences to `values`, along the last axis.

    Minimises Σ wⱼ (qⱼ − valuesⱼ)² over `lower` ≤ q₁ ≤ … ≤ qₘ ≤ `upper`, exactly: the
    projection in eqs. 18 and 20 of the exceedance paper. It is differentiable in the values,
    weights and bounds.

    Args:
        values: One sequence or any batch of them.
        weights: Positive weights, one for each position or one for each value.
        lower: The least value allowed.
        upper: The greatest value allowed.

    Returns:
        q, shaped like `values`. A sequence with a NaN becomes all NaN.

    Examples:
        >>> fda.project_monotone([1.0, 4.0, 2.0, 5.0], upper=4.5).tolist()
        [1.0, 3.0, 3.0, 4.5]
    """
    array = without_infinity(values, "values")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`values` must hold at least one sequence, but has shape {array.shape}.")
    length = array.shape[-1]
    shares = np.ones(length) if weights is None else as_positive(weights, "weights")
    if shares.shape not in ((length,), array.shape):
        raise ValueError(
            f"`weights` must have shape {(length,)} or {array.shape}, not {shares.shape}."
        )
    rows, shares = (as_working(x.reshape(-1, length)) for x in (array, shares))
    size, top = padded_length(rows, 1), np.finfo(rows.dtype).max  # Padding this high never pools.
    rows = pad(rows, size, top, axis=1), pad(shares, size, axis=1)
    result = map_chunks(_project_chunk, rows, as_bounds(lower, upper), cost=size, repeats=8)
    return to_jax(trim(result, length, axis=1).reshape(array.shape))


def _project_chunk(rows: tuple[Array, Array], bounds: Bounds) -> Array:
    return project(*rows, bounds)


def project(
    values: Float[Array, "n m"], weights: Float[Array, "#n m"], bounds: Bounds
) -> Float[Array, "n m"]:
    """`project_monotone` for checked arrays. Clipping after pooling gives the bounded solution."""
    return clip(_pool(values, weights), bounds)


def clip(values: Array, bounds: Bounds) -> Array:
    return values if bounds is None else jnp.clip(values, *bounds)


@jax.custom_jvp
def _pool(values: Array, weights: Array) -> Array:
    """Pool the rows that need it, a few at a time, and pass the others through."""
    count, length = values.shape
    # A comparison with NaN is false, so a row that holds one is picked too, and comes back NaN.
    pending = (count_true(values[:, 1:] >= values[:, :-1]) < length - 1) | jnp.isnan(
        weights.sum(-1)
    )
    group = min(count, 32) if on_cpu() else count
    queue = pad(positions(pending), count + -count % group, count).reshape(-1, group)

    def fix(step: Array, result: Array) -> Array:
        picked = queue[step]  # Read from `result`, so that XLA need not keep a copy of `values`.
        rows = [jnp.take(x, picked, 0, mode="clip") if len(x) > 1 else x for x in (result, weights)]
        return result.at[picked].set(_pool_adjacent_violators(*rows), mode="drop")

    steps = most_steps(-(-pending.sum() // group))
    return values if length == 1 else jax.lax.fori_loop(0, steps, fix, values)


def _pool_adjacent_violators(values: Float[Array, "n m"], weights: Float[Array, "#n m"]) -> Array:
    """The classic stack algorithm, with every row taking one step at a time.

    A step either merges the current block into the one before it or starts the next, so 2m steps
    finish. `blocks[i]` is the mean, weight and start of the last block in the fit to entries up to
    i, and the full fit at j is the least of those means from j on.
    """
    count, length = values.shape
    index = jnp.arange(length, dtype=values.dtype)
    singles = jnp.stack(jnp.broadcast_arrays(values, weights, index), -1)
    # Sentinels: no block merges with the first, and the last takes the steps left over.
    ends = [
        jnp.broadcast_to(jnp.array(x, values.dtype), (count, 1, 3))
        for x in ([-np.inf, 1, -1], [np.inf, 1, length])
    ]
    blocks = jnp.concatenate([ends[0], singles, ends[1]], 1).reshape(-1, 3)
    base = jnp.arange(count, dtype=jnp.int32) * (length + 2)

    def step(_: AnyArray, state: tuple[Array, Array]) -> tuple[Array, Array]:
        blocks, places = state
        previous, current = blocks.at[places].get(mode="promise_in_bounds")
        merge = previous[:, 0] > current[:, 0]
        weight = previous[:, 1] + current[:, 1]
        mean = current[:, 0] + (previous[:, 0] - current[:, 0]) * previous[:, 1] / weight
        merged = jnp.where(merge[:, None], jnp.stack([mean, weight, previous[:, 2]], -1), current)
        blocks = blocks.at[places[1]].set(merged, mode="promise_in_bounds", unique_indices=True)
        following = jnp.stack([places[1], jnp.minimum(places[1] + 1, base + length + 1)])
        return blocks, jnp.where(
            merge, jnp.stack([base + previous[:, 2].astype(jnp.int32), places[1]]), following
        )

    blocks, _ = jax.lax.fori_loop(
        0, 2 * length - 2, step, (blocks, jnp.stack([base + 1, base + 2]))
    )
    fitted = jax.lax.cummin(blocks.reshape(count, -1, 3)[:, 1:-1, 0], 1, reverse=True)
    return jnp.where(jnp.isnan(values + weights).any(-1, keepdims=True), jnp.nan, fitted)


@_pool.defjvp
def _pool_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Within a pooled block the result is a weighted mean, so its tangent is one too."""
    values, weights = primals
    fitted = _pool(values, weights)
    # Ties that were never pooled keep their own derivatives.
    moved = jax.vmap(lambda x, run: _block_mean(x, jnp.ones_like(x), run))(
        (fitted != values).astype(values.dtype), running_count(fitted != shifted(fitted, 1, np.nan))
    )
    block = running_count((fitted != shifted(fitted, 1, np.nan)) | (moved == 0))
    weights = jnp.broadcast_to(jnp.nan_to_num(weights, nan=1.0), values.shape)
    change = tangents[0] + tangents[1] / weights * jnp.nan_to_num(values - fitted)
    return fitted, jax.vmap(_block_mean)(change, weights, block)


def _block_mean(values: Array, weights: Array, block: Array) -> Array:
    def total(terms: Array) -> Array:
        return at(jax.ops.segment_sum(terms, block - 1, len(block)), block - 1)

    return total(weights * values) / total(weights)

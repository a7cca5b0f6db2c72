"""Small linear algebra that stays finite, with finite derivatives, on degenerate input.

None of it calls LAPACK. jaxlib spreads a batched LAPACK call over XLA's thread pool and blocks one
of its threads meanwhile, so as many such calls at once as there are cores wait for ever.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .arrays import epsilon


def contract(subscripts: str, *operands: Any) -> Array:
    """`einsum` at full precision. A GPU would otherwise round float32 operands to ten bits."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def ratio(numerator: Any, denominator: Any, otherwise: float = 0.0) -> Array:
    """A quotient that is `otherwise`, with zero derivative, unless the denominator is positive."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), otherwise)


def root(square: Array) -> Array:
    """A square root whose derivative at zero is zero, as suits a distance."""
    zero = square <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, square)))


def rank_tolerance() -> float:
    """The share of its own sum of squares below which a column counts as explained by others."""
    return epsilon() ** 0.7


def solve_normal(
    gram: list[list[Array]], right: list[Array], floor: list[Array] | None = None
) -> tuple[list[Array], list[Bool[Array, "..."]]]:
    """Solve normal equations by elimination, dropping each column that earlier ones explain.

    Entries are arrays, so one call solves a batch of systems in a few fused loops; only the lower
    triangle of `gram` is read. A column is dropped when what remains of its diagonal is under a
    small share of the original, which does not depend on units, or is under `floor`. Gives the
    solution, zero for dropped columns, and which columns were kept.
    """
    size = len(right)
    rows = [list(row) for row in gram]
    right = list(right)
    inverses, kept = [], []
    for k in range(size):
        least = rank_tolerance() * gram[k][k]
        kept.append(rows[k][k] > (least if floor is None else jnp.maximum(least, floor[k])))
        inverses.append(ratio(1.0, jnp.where(kept[k], rows[k][k], 0)))
        for i in range(k + 1, size):
            factor = rows[i][k] * inverses[k]
            right[i] = right[i] - factor * right[k]
            for j in range(k + 1, i + 1):
                rows[i][j] = rows[i][j] - factor * rows[j][k]
    solution = list(right)
    for k in reversed(range(size)):
        known = sum(rows[i][k] * solution[i] for i in range(k + 1, size))
        solution[k] = (right[k] - known) * inverses[k]
    return solution, kept


@jax.custom_jvp
def inverse(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """By Gauss–Jordan elimination with partial pivoting."""
    size = len(matrix)
    index = jnp.arange(size)

    def eliminate(state: tuple[Array, Array], column: Array) -> tuple[tuple[Array, Array], Array]:
        table, free = state
        entries = table[:, column]
        row = jnp.argmax(jnp.where(free, jnp.abs(entries), -1))
        pivot = table[row] / entries[row]
        table = jnp.where((index == row)[:, None], pivot, table - entries[:, None] * pivot[None])
        return (table, free & (index != row)), row

    start = jnp.concatenate([matrix, jnp.eye(size)], 1), jnp.ones(size, bool)
    (table, _), rows = jax.lax.scan(eliminate, start, index)
    return table[rows, size:]


@inverse.defjvp
def _inverse_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -contract("ij,jk,kl->il", result, *tangents, result)


def nearest_zero(low: Array, high: Array) -> Array:
    """An origin for sums: the point from `low` to `high` that is nearest zero, or 0 if none is.

    It takes away a shared offset and keeps a constant exact. It also leaves no value larger than it
    was, so that a wild one cannot cost the others any digits, as it would if it set the origin.
    """
    return jax.lax.stop_gradient(jnp.where(low <= high, jnp.clip(0, low, high), 0))


def extent(values: Array, included: Bool[Array, "..."], axis: int = 0) -> tuple[Array, Array]:
    """The least and greatest included value, without derivatives. They cross if there is none."""
    values = jax.lax.stop_gradient(values)
    included = included.reshape(*included.shape, *[1] * (values.ndim - included.ndim))
    low = jnp.where(included, values, jnp.inf).min(axis)
    return low, jnp.where(included, values, -jnp.inf).max(axis)


def snapped(value: Array, target: Array, scale: Array) -> Array:
    """`target` where a sum of terms of size `scale` misses it only by rounding, and else `value`.

    Without this a plateau would fall on either side of a threshold at its own height. Derivatives
    are always those of `value`.
    """
    fixed, target, scale = jax.lax.stop_gradient((value, target, scale))
    return jnp.where(
        jnp.abs(fixed - target) <= 32 * epsilon() * scale, target + (value - fixed), value
    )


def weighted_mean(values: Float[Array, "n ..."], weights: Float[Array, " n"]) -> Array:
    """The mean over the first axis."""
    origin = nearest_zero(*extent(values, weights > 0))
    return origin + contract("n,n...->...", weights, values - origin[None]) / weights.sum()

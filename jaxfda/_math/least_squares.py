"""Small weighted least squares problems, which may be singular.

None of this calls LAPACK. jaxlib spreads a batched LAPACK call over XLA's thread pool and blocks
one of its threads meanwhile, so as many such calls at once as there are cores wait for ever.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._runtime.arrays import epsilon
from .arithmetic import contract, ratio, root


def rank_tolerance() -> float:
    """The share of its own sum of squares below which a column counts as explained by others."""
    return epsilon() ** 0.7


def solve_normal(
    gram: Sequence[Any], right: list[Array], floor: list[Array] | None = None
) -> tuple[list[Array], list[Bool[Array, "..."]]]:
    """Solve normal equations by elimination, dropping each column that earlier ones explain.

    Entries are arrays, so one call solves a batch of systems in a few fused loops; only the lower
    triangle of `gram` is read. A column is dropped when what remains of its diagonal is under a
    small share of the original, which does not depend on units, or is under `floor`. Gives the
    solution, zero for dropped columns, and which columns were not dropped.
    """
    size = len(right)
    rows = [list(row) for row in gram]
    right = list(right)
    inverses, identified = [], []
    for k in range(size):
        least = rank_tolerance() * gram[k][k]
        identified.append(rows[k][k] > (least if floor is None else jnp.maximum(least, floor[k])))
        inverses.append(ratio(1.0, jnp.where(identified[k], rows[k][k], 0)))
        for i in range(k + 1, size):
            factor = rows[i][k] * inverses[k]
            right[i] = right[i] - factor * right[k]
            for j in range(k + 1, i + 1):
                rows[i][j] = rows[i][j] - factor * rows[j][k]
    solution = list(right)
    for k in reversed(range(size)):
        known = sum(rows[i][k] * solution[i] for i in range(k + 1, size))
        solution[k] = (right[k] - known) * inverses[k]
    return solution, identified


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


class Basis(NamedTuple):
    """Columns that are orthonormal under some weights."""

    columns: Float[Array, "p n"]
    transform: Float[Array, "p p"]
    """Takes the original columns to these."""
    independent: Bool[Array, " p"]
    """False for a column that the earlier ones explain. It is then all zero."""


def orthonormalise(
    columns: Float[Array, "p n"], weights: Float[Array, " n"], tolerance: float, floor: Any = 0.0
) -> Basis:
    """Gram–Schmidt, applied twice to each column.

    Normal equations would square the condition number, which float32 cannot afford for a
    polynomial in calendar years. A column is dropped if what remains of its sum of squares is under
    a share `tolerance` of the original, or its length is under `floor`.
    """
    count, size = columns.shape
    columns = jnp.where(weights[None] > 0, columns, 0)
    unit = ratio(1, jax.lax.stop_gradient(jnp.abs(columns).max(1)))
    columns *= unit[:, None]

    def add(basis: Basis, k: Array) -> tuple[Basis, None]:
        column, recipe = columns[k], jnp.diag(unit)[k]
        least = jnp.maximum(tolerance * jnp.sum(weights * column**2), (floor * unit)[k] ** 2)
        for _ in range(2 * (count > 1)):
            shares = jnp.sum(basis.columns * (weights * column)[None], 1)[:, None]
            column -= jnp.sum(shares * basis.columns, 0)
            recipe -= jnp.sum(shares * basis.transform, 0)
        square = jnp.sum(weights * column**2)
        scale = ratio(1, root(jnp.where(square > least, square, 0)))
        found = Basis(column * scale, recipe * scale, square > least)
        return jax.tree.map(lambda rows, row: rows.at[k].set(row), basis, found), None

    empty = Basis(jnp.zeros((count, size)), jnp.zeros((count, count)), jnp.zeros(count, bool))
    return jax.lax.scan(add, empty, jnp.arange(count))[0] if count else empty


class LocalLine(NamedTuple):
    """A kernel-weighted line through the points near each of k queries.

    Its value at the query is a weighted average of the responses, with the weights
    Kᵢ (1 − m′S⁻¹(dᵢ − m)) / ΣK. Here dᵢ is a point's offset from the query, and m and S are the
    offsets' mean and covariance under the kernel. That is eq. 17 of the exceedance paper, centred
    so that it does not cancel.
    """

    total: Float[Array, " k"]
    means: list[Float[Array, " k"]]
    tilts: list[Float[Array, " k"]]
    """−S⁻¹m."""
    identified: Bool[Array, " k"]
    """Whether the points determine every slope."""
    unbiased: Bool[Array, " k"]
    """Whether the weights centre on the query, which they may although a slope was dropped."""

    @staticmethod
    def fit(summed: Callable[[Callable], Any], resolution: Sequence[Any]) -> "LocalLine":
        """`summed(term)` adds up `term(kernel, offsets)` over however many blocks of points.

        `kernel` is `(k, b)`, and `offsets` is a list of such. Offsets that vary by less than their
        `resolution` are taken to be constant.
        """
        total, *moments = summed(
            lambda kernel, offsets: [kernel.sum(-1), *((kernel * d).sum(-1) for d in offsets)]
        )
        means, size = [ratio(moment, total) for moment in moments], len(moments)

        def products(kernel: Array, offsets: list[Array]) -> list[list[Array]]:
            d = [offset - mean[:, None] for offset, mean in zip(offsets, means, strict=True)]
            return [[(kernel * d[i] * d[j]).sum(-1) for j in range(i + 1)] for i in range(size)]

        covariance = jax.tree.map(lambda x: ratio(x, total), summed(products))
        rounding = [
            jnp.maximum(least, 100 * epsilon() * jnp.abs(mean)) ** 2
            for least, mean in zip(resolution, means, strict=True)
        ]
        tilts, found = solve_normal(covariance, [-mean for mean in means], rounding)
        identified = unbiased = jnp.ones(total.shape, bool)
        for i in range(size):
            bias = means[i] + sum(covariance[max(i, j)][min(i, j)] * tilts[j] for j in range(size))
            identified &= found[i]
            unbiased &= found[i] | (jnp.abs(bias) < 1e-4)
        return LocalLine(total, means, tilts, identified, unbiased)

    def weights(self, kernel: Float[Array, "k b"], offsets: list[Array]) -> Float[Array, "k b"]:
        terms = zip(self.tilts, offsets, self.means, strict=True)
        line = 1 + sum(tilt[:, None] * (offset - mean[:, None]) for tilt, offset, mean in terms)
        return kernel * ratio(1, self.total)[:, None] * line

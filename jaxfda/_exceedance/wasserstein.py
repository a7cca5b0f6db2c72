"""Distances and means in Wasserstein space, which are those of quantile functions in L²."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import in_curve_order, matching_order
from .._numerics.arrays import AnyArray, adopt, own
from .._numerics.checks import as_weights, check_size, missing, warn
from .._numerics.chunks import BLOCK, in_blocks, map_chunks, map_rows, redo_where
from .._numerics.labels import Labels
from .._numerics.linear import root, weighted_mean
from .._numerics.ordering import at, count_below
from .._numerics.padding import pad, padded_length, trim
from .._numerics.staging import compiled
from .exceedance import Exceedance, Observed, as_exceedance, choose_levels, tabulate
from .laws import Cells, Law, Table, graded_levels, level_weights
from .questions import stand_ins

# Levels near 1 are too coarse in float32 for the top of a longer curve, so it is turned over.
_LONGEST_UNMIRRORED = 2**12
_DOUBT = 2e-3


def wasserstein(
    a: Exceedance, b: Exceedance, *, levels: int | None = None, by_position: bool = False
) -> Float[Array, " n"]:
    """The 2-Wasserstein distance (∫ (Q_a − Q_b)²)^½, row by row: eq. 3 of the exceedance paper.

    The integral is exact, except that soft distributions take quadrature. A batch of one is
    broadcast. Batches that have ids in common pair by them, and the result is in the order of `a`.

    Args:
        a: n distributions, or one.
        b: n distributions, or one.
        levels: Average over this many equally spaced levels instead, as R's packages do. That is
            quicker, but blind to whatever lies between them or beyond them.
        by_position: Pair the rows as they stand, whatever their ids, as for successive years.

    Examples:
        >>> a, b = (fda.exceedance(fda.Curves.from_grid(y)) for y in ([0, 1, 2], [5, 4, 3]))
        >>> print(fda.wasserstein(a, b))
        [3.]
    """
    a, b = as_exceedance(a, "a"), as_exceedance(b, "b")
    if len(a) != len(b) and 1 not in (len(a), len(b)):
        raise ValueError(
            f"`a` and `b` must be equally long, or one must hold a single distribution, but they "
            f"hold {len(a)} and {len(b)}. For all pairs use `pairwise_wasserstein`."
        )
    if len(a) == len(b) > 1 and not by_position:
        order = matching_order(a.labels, b.labels, "Unless paired `by_position`, `a` and `b`")
        b = b if order is None else b[order]
    if levels is None:
        rows = laws_of(a), laws_of(b)
        return map_rows(_exact_distance, rows, cost=2 * (a.law.width + b.law.width))
    grid = choose_levels(levels, max(a, b, key=len))
    return map_chunks(
        _row_by_row, (tabulate(a, grid), tabulate(b, grid)), own(grid), cost=len(grid)
    )


def pairwise_wasserstein(
    a: Exceedance, b: Exceedance | None = None, *, levels: int | None = None
) -> Float[Array, "n k"]:
    """`wasserstein` between every distribution in `a` and every one in `b`, by default `a`.

    Each distance is within 0.1% of the exact one.
    """
    a = as_exceedance(a, "a")
    b = a if b is None else as_exceedance(b, "b")
    check_size((len(a), len(b)), "The distance matrix", "Compare a part of the curves at a time.")
    grid = None if levels is None else choose_levels(levels, max(a, b, key=len))
    rows = _outlines(a, grid)
    columns = rows if b is a else _outlines(b, grid)
    size = padded_length(columns.heights, 0)
    columns = jax.tree.map(lambda x: pad(x, size) if len(x) == len(b) else x, columns)
    cost = max(rows.heights.shape[1] * BLOCK // 4, len(b))
    distances = map_chunks(_all_pairs, rows, adopt(columns), cost=cost)
    return adopt(trim(distances, len(b), axis=1))


def frechet_mean(a: Exceedance, weights: Any = None, *, levels: int | None = None) -> Exceedance:
    """The distribution whose quantiles are the weighted mean of those in `a`: a typical curve.

    Args:
        a: The distributions. NaN ones are left out, with a warning.
        weights: Non-negative weights, one for each.
        levels: How many levels to store, as in `global_frechet`.

    Examples:
        >>> two = fda.Exceedance.from_quantiles([[0.0, 2.0], [2.0, 6.0]])
        >>> fda.frechet_mean(two).quantile([0.25, 0.75]).tolist()
        [[1.0, 4.0]]
    """
    a = as_exceedance(a, "a")
    weights = as_weights(in_curve_order(weights, a.labels, "weights"), len(a))
    grid = choose_levels(levels, a)
    warn_of_missing(a, "mean")
    table = tabulate(a, grid)
    rows = (pad(x, padded_length(table, 0), 0) for x in (table, *a.observed, weights))
    quantiles, *observed = _mean(*rows)
    return Exceedance(Table(quantiles, own(grid[None])), Observed(*observed), Labels.of(None, 1))


def laws_of(batch: Exceedance) -> tuple[Law, AnyArray]:
    """Rows for `map_rows`: each curve's law, and its duration, which is NaN if it has none."""
    return batch.law.padded(), batch.observed.duration


def warn_of_missing(batch: Exceedance, result: str) -> None:
    empty = missing(batch.observed.duration)
    if len(empty) == len(batch):
        raise ValueError(
            f"Every exceedance is NaN, so there is no {result}. Check the curves' readings."
        )
    if len(empty):
        warn(f"NaN exceedances are left out of the {result}: {batch.labels.name(empty)}.")


def squared_distance(
    a: Float[Array, "... m"], b: Float[Array, "... m"], levels: Float[Array, " m"]
) -> Array:
    return jnp.sum((a - b) ** 2 * level_weights(levels).reshape(*[1] * (a.ndim - 1), -1), -1)


def _row_by_row(rows: tuple[Array, Array], levels: Array) -> Array:
    a, b = rows
    distance = root(squared_distance(jnp.nan_to_num(a), jnp.nan_to_num(b), levels))
    return jnp.where(jnp.isnan(a[:, 0]) | jnp.isnan(b[:, 0]), np.nan, distance)


def _exact_distance(pair: tuple[tuple[Law, Array], tuple[Law, Array]]) -> Array:
    (a, first), (b, second) = pair
    a, b = stand_ins((a, b))

    def integral(a: Law, b: Law, stop: float) -> Array:
        cells = Cells.between(a.breaks(), b.breaks(), stop=stop)
        return cells.integrals((cells.quantiles(a) - cells.quantiles(b)) ** 2).sum()

    if max(a.width, b.width) <= _LONGEST_UNMIRRORED:
        square = integral(a, b, 1)
    else:
        square = integral(a, b, 0.5) + integral(a.mirrored(), b.mirrored(), 0.5)
    return jnp.where(jnp.isnan(first) | jnp.isnan(second), jnp.nan, root(square))


class _Outline(NamedTuple):
    """A quantile function as steps over levels that all curves share."""

    heights: Float[Array, "n m"]
    widths: Float[Array, "1 m"]
    remainder: Float[Array, " #n"] | None
    """The distance from the steps to the function itself; None if the user chose the levels."""
    exact: tuple[Law, Array] | None


def _outlines(batch: Exceedance, levels: AnyArray | None) -> _Outline:
    if levels is not None:
        return _Outline(
            tabulate(batch, levels), own(np.full((1, len(levels)), 1 / len(levels))), None, None
        )
    edges = own(np.unique(np.r_[0, graded_levels(), np.arange(1, 800) / 800, 1].round(9)))
    laws = laws_of(batch)
    heights, remainder = map_rows(
        _outline, laws, edges, cost=2 * (batch.law.width + len(edges)), internal=True
    )
    return _Outline(heights, np.diff(edges)[None], remainder, laws)


def _outline(row: tuple[Law, Array], edges: Array) -> tuple[Array, Array]:
    """The quantile function's mean between each pair of edges, and the distance that this leaves."""
    law = stand_ins(row[0])
    cells = Cells.between(law.breaks(), edges)
    quantiles, step = (
        cells.quantiles(law),
        count_below(edges[1:-1], jax.lax.stop_gradient(cells.edges[1:])),
    )
    # Measured from a value within each step, a level stretch is kept exactly.
    origin = jax.lax.stop_gradient(law.quantile((edges[1:] + edges[:-1]) / 2))
    above = cells.integrals(quantiles - at(origin, step)[None])
    heights = origin + jax.ops.segment_sum(above, step, len(origin)) / jnp.diff(edges)
    remainder = root(cells.integrals((quantiles - at(heights, step)[None]) ** 2).sum())
    return jnp.where(jnp.isnan(row[1]), jnp.nan, heights), remainder


def _all_pairs(rows: _Outline, columns: _Outline) -> Array:
    """What the steps leave out is orthogonal to them all, so by Pythagoras the squared distance is
    theirs plus r² + s², to within 2rs for remainders r and s. Pairs in more doubt are done exactly.
    """
    count, size = len(rows.heights), len(columns.heights)
    absent = jnp.isnan(rows.heights[:, :1]) | jnp.isnan(columns.heights[:, 0])[None]

    def squares(block: Array) -> Array:
        # Differences, not a Gram matrix: near neighbours are the ones that matter, and would cancel.
        return jnp.sum(
            (block[:, None] - jnp.nan_to_num(rows.heights)[None]) ** 2 * rows.widths[None], -1
        )

    squared = in_blocks(squares, jnp.nan_to_num(columns.heights)).T
    if rows.remainder is None or columns.remainder is None:
        return jnp.where(absent, jnp.nan, root(squared))
    r, s = rows.remainder[:, None], columns.remainder[None]
    squared += r**2 + s**2
    doubtful = (2 * r * s > _DOUBT * squared) & ~absent

    def exact(pair: Array) -> Array:
        picks = (rows.exact, pair // size), (columns.exact, pair % size)
        return _exact_distance(
            tuple(
                jax.tree.map(lambda x, k=k: jnp.take(x, k, 0, mode="clip"), laws)
                for laws, k in picks
            )
        )

    distances = root(squared).ravel()
    return jnp.where(
        absent,
        jnp.nan,
        redo_where(doubtful.ravel(), jax.vmap(exact), distances).reshape(count, size),
    )


@compiled
def _mean(table: Array, duration: Array, coverage: Array, weights: Array) -> tuple[Array, ...]:
    weights = jnp.where(jnp.isnan(duration), 0, weights)
    return tuple(
        weighted_mean(jnp.nan_to_num(x), weights)[None] for x in (table, duration, coverage)
    )

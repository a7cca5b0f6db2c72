"""Wasserstein distances between all pairs, most of them without merging each pair's breaks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import check_size
from .._math.arithmetic import root
from .._math.ordering import count_below
from .._runtime.arrays import AnyArray, as_working, to_jax
from .._runtime.chunks import BLOCK, in_blocks, map_chunks, map_rows, redo_where
from .._runtime.primitives import at
from .._runtime.sizes import pad, padded_length, trim
from .exceedance import Exceedance, as_exceedance, choose_levels, tabulate
from .laws import Cells, Distribution
from .wasserstein import exact_distance

_DOUBT = 3e-3  # In a squared distance, and so half as much in a distance.
_TAIL = np.geomspace(1e-5, 0.1, 466)
_EDGES = np.r_[0, _TAIL, np.linspace(0.1, 0.9, 401)[1:-1], 1 - _TAIL[::-1], 1]


def pairwise_wasserstein(
    a: Exceedance, b: Exceedance | None = None, *, levels: int | None = None
) -> Float[Array, "n k"]:
    """`wasserstein` between every distribution in `a` and every one in `b`, by default `a`.

    Args:
        a: n distributions.
        b: k distributions.
        levels: As in `wasserstein`.

    Returns:
        The matrix of distances, each within 0.2% of the exact one.
    """
    a = as_exceedance(a, "a")
    b = a if b is None else as_exceedance(b, "b")
    check_size((len(a), len(b)), "The distance matrix", "Compare a part of the curves at a time.")
    grid = None if levels is None else choose_levels(levels, max(a, b, key=len))
    rows = _outlines(a, grid)
    columns = rows if b is a else _outlines(b, grid)
    size = padded_length(columns.coordinates, 0)
    columns = jax.tree.map(lambda x: pad(x, size) if len(x) == len(b) else x, columns)
    cost = max(rows.coordinates.shape[1] * BLOCK // 4, len(b))
    distances = map_chunks(_all_pairs, rows, to_jax(columns), cost=cost, repeats=-(-size // BLOCK))
    return to_jax(trim(distances, len(b), axis=1))


class _Outline(NamedTuple):
    """A quantile function as the nearest straight pieces between levels that all curves share."""

    coordinates: Float[Array, "n m"]
    weights: Float[AnyArray, "1 m"]
    """What each coordinate's squared difference adds to the squared distance."""
    remainder: Float[Array, " n"] | None
    """The distance from the pieces to the function itself; None if the user chose the levels."""
    exact: Distribution | None


def _outlines(batch: Exceedance, levels: AnyArray | None) -> _Outline:
    if levels is not None:
        weights = as_working(np.full((1, len(levels)), 1 / len(levels)))
        return _Outline(tabulate(batch, levels), weights, None, None)
    edges, laws = as_working(_EDGES), batch.rows()
    cost = 2 * (batch.law.width + len(edges))
    coordinates, remainder = map_rows(_outline, laws, edges, cost=cost)
    return _Outline(coordinates, np.tile(np.diff(edges), (1, 2)), remainder, laws)


def _outline(curve: Distribution, edges: Array) -> tuple[Array, Array]:
    """Each piece's mean and tilt, and the distance that they leave."""
    law, widths = curve.finite().law, jnp.diff(edges)
    cells = Cells.between(law.breaks(), edges)
    piece = count_below(edges[1:-1], jax.lax.stop_gradient(cells.edges[1:]))
    # The place within the piece, scaled to mean 0 and variance 1.
    along = 12**0.5 * (cells.nodes(at(edges, piece)) / at(widths, piece)[None] - 0.5)
    # Measured from a value within each piece, a level stretch is kept exactly.
    origin = jax.lax.stop_gradient(law.quantile(edges[:-1] + widths / 2))
    above = cells.quantiles(law) - at(origin, piece)[None]
    mean, tilt = (
        jax.ops.segment_sum(cells.integrals(x), piece, len(widths)) / widths
        for x in (above, above * along)
    )
    left = above - at(mean, piece)[None] - at(tilt, piece)[None] * along
    coordinates = jnp.where(
        jnp.isnan(curve.duration), jnp.nan, jnp.concatenate([origin + mean, tilt])
    )
    return coordinates, root(cells.integrals(left**2).sum())


def _all_pairs(rows: _Outline, columns: _Outline) -> Array:
    """What the pieces leave out is orthogonal to them all, so by Pythagoras the squared distance is
    theirs plus r² + s², to within 2rs for remainders r and s. Pairs in more doubt are done exactly.
    """
    size, own_side = len(columns.coordinates), jnp.nan_to_num(rows.coordinates)
    absent = jnp.isnan(rows.coordinates[:, :1]) | jnp.isnan(columns.coordinates[:, 0])[None]

    def squares(block: Array) -> Array:
        # Differences, not a Gram matrix: near neighbours are the ones that matter, and cancel.
        return jnp.sum((block[:, None] - own_side[None]) ** 2 * rows.weights[None], -1)

    squared = in_blocks(squares, jnp.nan_to_num(columns.coordinates)).T
    if rows.remainder is None or columns.remainder is None:
        return jnp.where(absent, jnp.nan, root(squared))
    r, s = rows.remainder[:, None], columns.remainder[None]
    squared += r**2 + s**2
    doubtful = (2 * r * s > _DOUBT * squared) & ~absent

    def exact(pair: Array) -> Array:
        def chosen(laws: Distribution | None, row: Array) -> Distribution:
            return jax.tree.map(lambda leaf: jnp.take(leaf, row, 0, mode="clip"), laws)

        return exact_distance(
            (chosen(rows.exact, pair // size), chosen(columns.exact, pair % size))
        )

    distances = redo_where(doubtful.ravel(), jax.vmap(exact), root(squared).ravel())
    return jnp.where(absent, jnp.nan, distances.reshape(absent.shape))

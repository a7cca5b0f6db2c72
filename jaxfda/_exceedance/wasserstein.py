"""Distances and means in Wasserstein space, which are those of quantile functions in L²."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import AnyArray, adopt, own
from .._numerics.checks import as_weights, check_size, missing, warn
from .._numerics.chunks import BLOCK, in_blocks, map_chunks
from .._numerics.labels import Labels
from .._numerics.linear import root, weighted_mean
from .._numerics.padding import pad, padded_length, trim
from .._numerics.staging import compiled
from .exceedance import (
    LEVELS,
    Exceedance,
    Observed,
    as_exceedance,
    choose_levels,
    midpoints,
    tabulate,
)
from .laws import Table, level_weights

_DISTANCE_LEVELS = 1000
_FEW_LEVELS = 16


def wasserstein(a: Exceedance, b: Exceedance, *, levels: int | None = None) -> Float[Array, " n"]:
    """The 2-Wasserstein distance (∫ (Q_a − Q_b)²)^½, row by row. A batch of one is broadcast.

    Args:
        a: n distributions, or one.
        b: n distributions, or one.
        levels: How many levels the integral uses. By default 1,000, or the stored levels of a
            prediction or of `from_quantiles` input if it has at least 16.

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
    grid = distance_levels(levels, a, b)
    return map_chunks(
        _row_by_row, (tabulate(a, grid), tabulate(b, grid)), own(grid), cost=len(grid)
    )


def pairwise_wasserstein(
    a: Exceedance, b: Exceedance | None = None, *, levels: int | None = None
) -> Float[Array, "n k"]:
    """`wasserstein` between every distribution in `a` and every one in `b`, by default `a`."""
    a = as_exceedance(a, "a")
    b = a if b is None else as_exceedance(b, "b")
    check_size((len(a), len(b)), "The distance matrix", "Compare a part of the curves at a time.")
    grid = distance_levels(levels, a, b)
    rows = tabulate(a, grid)
    columns = rows if b is a else tabulate(b, grid)
    columns = pad(columns, padded_length(columns, 0))
    distances = map_chunks(
        _all_pairs, rows, adopt(columns), own(grid), cost=max(len(grid) * BLOCK // 4, len(b))
    )
    return adopt(trim(distances, len(b), axis=1))


def frechet_mean(a: Exceedance, weights: Any = None, *, levels: int | None = None) -> Exceedance:
    """The distribution whose quantiles are the weighted mean of those in `a`: a typical curve.

    Args:
        a: The distributions. NaN ones are left out, with a warning.
        weights: Non-negative weights, one for each.
        levels: How many levels to store. By default 200, or those that `a` is stored at.

    Examples:
        >>> two = fda.Exceedance.from_quantiles([[0.0, 2.0], [2.0, 6.0]])
        >>> fda.frechet_mean(two).quantile([0.25, 0.75]).tolist()
        [[1.0, 4.0]]
    """
    a = as_exceedance(a, "a")
    weights, grid = as_weights(weights, len(a)), choose_levels(levels, LEVELS, a)
    warn_of_missing(a, "mean")
    table = tabulate(a, grid)
    rows = (pad(x, padded_length(table, 0), 0) for x in (table, *a.observed, weights))
    quantiles, *observed = _mean(*rows)
    return Exceedance(Table(quantiles, own(grid[None])), Observed(*observed), Labels.of(None, 1))


def distance_levels(count: int | None, *batches: Exceedance) -> Float[AnyArray, " m"]:
    """The levels for the integral. A handful would misjudge the lines between them."""
    levels = choose_levels(count, _DISTANCE_LEVELS, *batches)
    return (
        midpoints(_DISTANCE_LEVELS) if count is None and 1 < len(levels) < _FEW_LEVELS else levels
    )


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
    return jnp.sum((a - b) ** 2 * level_weights(levels), -1)


def _distance(a: Array, b: Array, levels: Array) -> Array:
    distance = root(squared_distance(jnp.nan_to_num(a), jnp.nan_to_num(b), levels))
    return jnp.where(jnp.isnan(a[..., 0]) | jnp.isnan(b[..., 0]), np.nan, distance)


def _row_by_row(rows: tuple[Array, Array], levels: Array) -> Array:
    return _distance(*rows, levels)


def _all_pairs(rows: Array, columns: Array, levels: Array) -> Array:
    # Differences, not a Gram matrix: near neighbours are the ones that matter, and would cancel.
    return in_blocks(lambda block: _distance(block[:, None], rows, levels), columns).T


@compiled
def _mean(table: Array, duration: Array, coverage: Array, weights: Array) -> tuple[Array, ...]:
    weights = jnp.where(jnp.isnan(duration), 0, weights)
    return tuple(
        weighted_mean(jnp.nan_to_num(x), weights)[None] for x in (table, duration, coverage)
    )

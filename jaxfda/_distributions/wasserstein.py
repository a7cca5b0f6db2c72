"""Distances and means in Wasserstein space, which are those of quantile functions in L²."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks.arguments import as_weights
from .._checks.messages import missing, warn
from .._checks.types import Numbers
from .._data.labels import Labels
from .._data.pairing import in_curve_order, matching_order
from .._math.arithmetic import root, weighted_mean
from .._runtime.arrays import as_working, to_jax
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled
from .._runtime.sizes import pad, padded_length
from .exceedance import Exceedance, as_exceedance, choose_levels, tabulate
from .laws import Cells, Distribution, Law, Observed, Table, level_weights

# Levels near 1 are too coarse in float32 for the top of a longer curve, so it is turned over.
_LONGEST_UNMIRRORED = 2**12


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

    Returns:
        A distance for each row, in the units of the values.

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
        cost = 2 * (a.law.width + b.law.width)
        return to_jax(map_rows(exact_distance, (a.rows(), b.rows()), cost=cost))
    grid = choose_levels(levels, max(a, b, key=len))
    tables = tabulate(a, grid), tabulate(b, grid)
    return to_jax(map_rows(_distance_at_levels, tables, as_working(grid), cost=len(grid)))


def frechet_mean(
    a: Exceedance, weights: Numbers | None = None, *, levels: int | None = None
) -> Exceedance:
    """The distribution whose quantiles are the weighted mean of those in `a`: a typical curve.

    Q = Σ wᵢQᵢ / Σ wᵢ minimises the weighted sum of squared `wasserstein` distances.

    Args:
        a: The distributions. NaN ones are left out, with a warning.
        weights: Non-negative weights, one for each.
        levels: How many levels to store, as in `global_frechet`.

    Returns:
        A batch of one distribution.

    Examples:
        >>> two = fda.Exceedance.from_quantiles([[0.0, 2.0], [2.0, 6.0]])
        >>> fda.frechet_mean(two).quantile([0.25, 0.75]).tolist()
        [[1.0, 4.0]]
    """
    a = as_exceedance(a, "a")
    shares = as_weights(in_curve_order(weights, a.labels, "weights"), len(a))
    grid = choose_levels(levels, a)
    warn_of_missing(a, "mean")
    table = tabulate(a, grid)
    quantiles, *observed = _mean(
        *(pad(x, padded_length(table, 0), 0) for x in (table, *a.observed, shares))
    )
    return Exceedance(
        Table(quantiles, as_working(grid[None])), Observed(*observed), Labels.of(None, 1)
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
    """The square of eq. 3, for quantiles at the same levels."""
    return jnp.sum((a - b) ** 2 * level_weights(levels).reshape(*[1] * (a.ndim - 1), -1), -1)


def _distance_at_levels(rows: tuple[Array, Array], levels: Array) -> Array:
    a, b = rows
    distance = root(squared_distance(jnp.nan_to_num(a), jnp.nan_to_num(b), levels))
    return jnp.where(jnp.isnan(a[0]) | jnp.isnan(b[0]), jnp.nan, distance)


def exact_distance(pair: tuple[Distribution, Distribution]) -> Array:
    """Eq. 3 of the exceedance paper."""
    a, b = (curve.finite().law for curve in pair)

    def integral(a: Law, b: Law, stop: float) -> Array:
        cells = Cells.between(a.breaks(), b.breaks(), stop=stop)
        return cells.integrals((cells.quantiles(a) - cells.quantiles(b)) ** 2).sum()

    if max(a.width, b.width) <= _LONGEST_UNMIRRORED:
        square = integral(a, b, 1)
    else:
        square = integral(a, b, 0.5) + integral(a.mirrored(), b.mirrored(), 0.5)
    return jnp.where(jnp.isnan(pair[0].duration + pair[1].duration), jnp.nan, root(square))


@compiled
def _mean(table: Array, duration: Array, coverage: Array, weights: Array) -> tuple[Array, ...]:
    weights = jnp.where(jnp.isnan(duration), 0, weights)
    return tuple(
        weighted_mean(jnp.nan_to_num(x), weights)[None] for x in (table, duration, coverage)
    )

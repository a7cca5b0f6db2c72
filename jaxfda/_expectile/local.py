"""The local fit at one curve: its prediction, and its cross-validated error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.kernels import Kernel
from .._numerics.linear import contract, rank_tolerance, ratio, solve_normal, weighted_mean
from .._numerics.ordering import at, kth_smallest
from .._numerics.reductions import tally
from .._numerics.sorting import sort
from .._numerics.staging import settled
from .._numerics.tracing import Portable
from .asymmetry import Asymmetry
from .neighbours import Geometry, Neighbourhood, Points, Training, neighbourhood, weigh
from .newton import fit_expectile
from .problem import Problem
from .simplex import fit_quantile


class Recipe(NamedTuple):
    """The static choices of a fit."""

    power: int
    """Of the loss: 2 for expectiles, and 1 for quantiles."""
    optimizer: Portable
    kernel: Kernel


class Reach(NamedTuple):
    """Either numbers of neighbours, or bandwidths."""

    neighbours: Int[Array, "*c"] | None
    bandwidth: Float[Array, "*c"] | None


def predict_at(
    query: Points,
    geometry: Geometry,
    training: Training,
    reach: Reach,
    levels: Asymmetry,
    *,
    recipe: Recipe,
    capacity: int,
) -> tuple[Float[Array, " m"], Bool[Array, " m"], Bool[Array, ""]]:
    """Predictions at each level, whether each converged, and whether `capacity` was enough."""
    usable = training.weights > 0
    sound = ~jnp.isnan(training.weights).any()
    near = neighbourhood(geometry, training, query, usable, reach.neighbours, capacity)  # pyright: ignore
    if reach.neighbours is None:
        squared_radius = reach.bandwidth**2  # pyright: ignore
    else:
        squared_radius = kth_smallest(near.squared, reach.neighbours)
        sound &= reach.neighbours <= usable.sum()
    weights = weigh(near, squared_radius, recipe.kernel, reach.neighbours is not None)
    predictions, converged = _solve(near, weights, levels, recipe.power, recipe.optimizer.value)
    valid = sound & (weights.sum() > 0) & (levels.above > 0)
    return jnp.where(valid, predictions, jnp.nan), converged & valid, near.whole | ~sound


def _solve(
    near: Neighbourhood, weights: Float[Array, " k"], levels: Asymmetry, power: int, optimizer: Any
) -> tuple[Float[Array, " m"], Bool[Array, " m"]]:
    """Eq. 6 at each level, and whether each solve converged."""
    solver: Callable = fit_expectile if power == 2 else fit_quantile
    # A quantile fit passes through some of the points, and stays on them as weights change.
    weights = weights if power == 2 else jax.lax.stop_gradient(weights)
    problem = Problem.of(near.offsets, near.y, weights, near.resolution)
    known = Asymmetry(*(jnp.where(levels.above > 0, side, 0.5) for side in levels))
    predictions, converged = jax.lax.map(lambda level: solver(problem, level, optimizer), known)
    # Rearrangement: the k-th lowest level gets the k-th lowest prediction.
    if len(predictions) > 1:
        order = jnp.argsort(jnp.where(levels.above > 0, predictions, jnp.inf))
        predictions = predictions[order[jnp.argsort(jnp.argsort(levels.above / levels.below))]]
    return predictions, converged


def held_out_errors(
    row: Int[Array, ""],
    geometry: Geometry,
    training: Training,
    reach: Reach,
    levels: Asymmetry | None,
    *,
    recipe: Recipe,
    capacity: int,
) -> tuple[Float[Array, " c"], Bool[Array, ""]]:
    """A curve's mean loss over the levels, predicted without its group, for each candidate.

    No levels means the expectile at 0.5, and its squared error.
    """
    usable = (training.weights > 0) & (training.groups != training.groups[row])
    largest = 0 if reach.neighbours is None else reach.neighbours.max()
    near = neighbourhood(geometry, training, training.points.take(row), usable, largest, capacity)
    if reach.neighbours is None:
        squared_radii = reach.bandwidth**2  # pyright: ignore
    else:
        ranks = jnp.minimum(reach.neighbours, tally(near.squared < jnp.inf).astype(int))
        # Sorting serves many ranks at once.
        squared_radii = (
            at(sort(near.squared), ranks - 1)
            if len(ranks) > 1
            else kth_smallest(near.squared, ranks[0])[None]
        )
    by_rank, own = reach.neighbours is not None, training.y[row]
    # A curve with no neighbour is charged the error of the overall mean.
    alone = own - weighted_mean(training.y, training.weights)

    def weights(squared_radius: Array) -> Array:
        return weigh(near, squared_radius, recipe.kernel, by_rank)

    def loss(squared_radius: Array) -> Array:
        assert levels is not None
        kernel = settled(weights(squared_radius))
        predictions, _ = _solve(near, kernel, levels, recipe.power, None)
        return levels.loss(
            jnp.where(kernel.sum() > 0, own - predictions, alone), recipe.power
        ).mean()

    if levels is None:
        residuals, total = _least_squares(near, own, settled(jax.vmap(weights)(squared_radii)))
        errors = jnp.where(total > 0, residuals, alone) ** 2
    else:
        errors = jax.lax.map(loss, squared_radii)
    return errors, near.whole | (training.weights[row] == 0)


def _least_squares(
    near: Neighbourhood, own: Array, weights: Float[Array, "c k"]
) -> tuple[Float[Array, " c"], Float[Array, " c"]]:
    """Each candidate's residual at level 0.5, and its total weight. One product gives all their
    normal equations.
    """
    columns = [*jnp.where(near.weights[None] > 0, near.offsets, 0), own - near.y]
    count = len(columns) - 1
    pairs = [(i, j) for i in range(count + 1) for j in range(min(i + 1, count))]
    terms = jnp.stack(
        [jnp.ones_like(near.y), *columns, *(columns[i] * columns[j] for i, j in pairs)]
    )
    total, *sums = contract("ck,fk->fc", weights, terms)
    means = [ratio(x, total) for x in sums[: count + 1]]
    covariance = {
        (i, j): ratio(x, total) - means[i] * means[j]
        for (i, j), x in zip(pairs, sums[count + 1 :], strict=True)
    }
    slopes, _ = solve_normal(
        [[covariance[i, j] for j in range(i + 1)] for i in range(count)],
        [covariance[count, j] for j in range(count)],
        [
            jnp.maximum(near.resolution[j] ** 2, rank_tolerance() * means[j] ** 2)
            for j in range(count)
        ],
    )
    return means[-1] - sum(slope * x for slope, x in zip(slopes, means, strict=False)), total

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
from .neighbours import Geometry, Points, Training, guard, neighbourhood, weigh
from .problem import Problem


class Recipe(NamedTuple):
    """The static choices of a fit."""

    solver: Callable[[Problem, Array, Any], tuple[Array, Array]]
    optimizer: Any
    kernel: Kernel
    guarded: bool


class Reach(NamedTuple):
    """Either numbers of neighbours, or bandwidths."""

    neighbours: Int[Array, "*c"] | None
    bandwidth: Float[Array, "*c"] | None


def predict_at(
    query: Points,
    geometry: Geometry,
    training: Training,
    reach: Reach,
    levels: Float[Array, " m"],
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
    problem = Problem.of(near.offsets, near.y, weights, training.resolution)
    known = jnp.where(levels > 0, levels, 0.5)
    predictions, converged = jax.lax.map(
        lambda level: recipe.solver(problem, level, recipe.optimizer), known
    )
    if recipe.guarded:
        predictions = guard(predictions, near, weights)
    if len(levels) > 1:  # Rearrangement: the k-th lowest level gets the k-th lowest prediction.
        order = jnp.argsort(jnp.where(levels > 0, predictions, jnp.inf))
        predictions = predictions[order[jnp.argsort(jnp.argsort(levels))]]
    valid = sound & (weights.sum() > 0) & (levels > 0)
    return jnp.where(valid, predictions, jnp.nan), converged & valid, near.whole | ~sound


def held_out_errors(
    row: Int[Array, ""],
    geometry: Geometry,
    training: Training,
    reach: Reach,
    *,
    recipe: Recipe,
    capacity: int,
) -> tuple[Float[Array, " c"], Bool[Array, ""]]:
    """A curve's squared error at level 0.5, predicted without its group, for every candidate at
    once.
    """
    usable = (training.weights > 0) & (training.groups != training.groups[row])
    largest = 0 if reach.neighbours is None else reach.neighbours.max()
    near = neighbourhood(geometry, training, training.points.take(row), usable, largest, capacity)
    if reach.neighbours is None:
        squared_radii = reach.bandwidth**2  # pyright: ignore
    else:
        ranks = jnp.minimum(reach.neighbours, tally(near.squared < jnp.inf).astype(int))
        # Sorting serves many ranks at once, but has no derivative; a chosen k needs none.
        squared_radii = (
            at(sort(near.squared), ranks - 1)
            if len(ranks) > 1
            else kth_smallest(near.squared, ranks[0])[None]
        )
    weights = settled(weigh(near, squared_radii, recipe.kernel, reach.neighbours is not None))

    # Level 0.5 is least squares, so one product gives every candidate's normal equations.
    own = training.y[row]
    columns = [*jnp.where(near.weights > 0, near.offsets, 0), near.y - own]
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
            jnp.maximum(training.resolution[j] ** 2, rank_tolerance() * means[j] ** 2)
            for j in range(count)
        ],
    )
    error = means[-1] - sum(slope * offset for slope, offset in zip(slopes, means, strict=False))
    if recipe.guarded:
        error = guard(error, near._replace(y=columns[-1]), weights)
    # A curve with no neighbour is charged the error of the overall mean.
    return jnp.where(
        total > 0, error, weighted_mean(training.y, training.weights) - own
    ) ** 2, near.whole | (training.weights[row] == 0)

"""Score numbers of neighbours, or bandwidths, by their loss on held-out curves."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import is_concrete
from .._numerics.chunks import map_rows
from .._numerics.linear import weighted_mean
from .._numerics.search import scored_rows
from .._numerics.staging import compiled, staged
from .asymmetry import Asymmetry
from .local import Reach, Recipe, held_out_errors
from .neighbours import Geometry, Training, search_cost, with_room

_MOST_LEVELS_SCORED = 9


def sort_keys(training: Training) -> list[Array]:
    """Columns that order the curves whatever order they came in, the first deciding first."""
    return [training.y, training.points.size]


def cross_validate(
    geometry: Geometry,
    training: Training,
    reach: Reach,
    levels: Asymmetry,
    *,
    recipe: Recipe,
    capacity: int,
) -> Float[Array, " c"]:
    """`ExpectileFit.cv_error` for each candidate."""
    is_mean = recipe.power == 2 and is_concrete(levels) and np.all(np.asarray(levels.above) == 0.5)
    scored = None if is_mean else _scored_levels(levels)
    return _cross_validate(geometry, training, reach, scored, recipe=recipe, capacity=capacity)


@compiled
def _scored_levels(levels: Asymmetry) -> Asymmetry:
    levels = jax.tree.map(jnp.ravel, levels)
    if len(levels.above) <= _MOST_LEVELS_SCORED:
        return levels
    ranks = np.linspace(0, len(levels.above) - 1, _MOST_LEVELS_SCORED).round().astype(int)
    return jax.tree.map(lambda side: side[jnp.argsort(levels.above)[ranks]], levels)


@staged
def _cross_validate(
    geometry: Geometry,
    training: Training,
    reach: Reach,
    levels: Asymmetry | None,
    *,
    recipe: Recipe,
    capacity: int,
) -> Float[Array, " c"]:
    scored, weights = _scored(sort_keys(training), training.weights)
    at_once = (
        len(jax.tree.leaves(reach)[0]) if levels is None else 2 * (1 + len(training.resolution))
    )

    def score(scored: Array, capacity: int) -> tuple[Array, ...]:
        cost = (search_cost(training) + at_once * capacity) // 4
        return map_rows(
            held_out_errors,
            scored,
            geometry,
            training,
            reach,
            levels,
            cost=cost,
            internal=True,
            recipe=recipe,
            capacity=capacity,
        )

    (errors,) = with_room(score, scored, capacity, len(training.y))
    return _mean_error(errors, weights, levels if recipe.power == 2 else None)


@compiled
def _scored(keys: list[Array], weights: Array) -> tuple[Array, Array]:
    scored, counts = scored_rows(keys, weights > 0)
    return scored, weights[scored] * counts


@compiled
def _mean_error(errors: Array, weights: Array, expectiles: Asymmetry | None) -> Array:
    error = weighted_mean(jnp.where(weights[:, None] > 0, errors, 0), weights)
    return (
        error if expectiles is None else error * jnp.where(jnp.all(expectiles.above == 0.5), 2, 1)
    )

"""The local fit at one curve, eq. 6 of Laksaci et al. (2023): its prediction and held-out loss."""

from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._data.sample import Sample
from .._math.arithmetic import contract, effective_size, weighted_mean
from .._math.kernels import Kernel
from .._math.least_squares import LocalLine
from .._math.selection import kth_smallest
from .._runtime.arrays import take_rows
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled_if_traced
from .._runtime.primitives import at, count_true, materialised, sort
from .._runtime.tracing import Portable
from .losses import MOST_LEVELS_SCORED, Level, rearranged, scored_levels, scored_loss
from .neighbours import Neighbourhood, Training, kernel_weights, neighbourhood, with_room
from .newton import fit_expectile
from .problem import Problem
from .simplex import fit_quantile


class Window(NamedTuple):
    """What sets λ: numbers of neighbours, or else bandwidths."""

    neighbours: Int[Array, "*c"] | None
    bandwidth: Float[Array, "*c"] | None


class TailModel(eqx.Module):
    """All that eq. 6 needs, but the sample's weights."""

    training: Training
    window: Window
    levels: Level
    floor: Float[Array, ""]
    """The least value that a prediction may take."""
    kernel: Kernel = eqx.field(static=True)
    optimizer: Portable = eqx.field(static=True)
    quantile: bool = eqx.field(static=True)
    """Whether the loss is `pinball_loss`, and not `expectile_loss`."""
    is_mean: bool = eqx.field(static=True)
    """Whether the fit is known to be the expectile at 0.5, which is least squares."""
    curved: bool = eqx.field(static=True, default=False)
    """Whether the square of each α is a regressor too."""
    size_needed: Float[Array, "*m"] | None = None
    """A prediction is NaN at each level for which the neighbours count as fewer than this."""


@compiled_if_traced
def predict_tail(
    rows: tuple, model: TailModel, sample: Sample, *, slots: int
) -> tuple[Array, Array]:
    """Predictions for rows of a curve and its response's trend, and whether each converged."""
    training, repeats = model.training, 16 * model.levels.above.size

    def solve(rows: tuple, slots: int) -> tuple[tuple[Array, Array], Array]:
        cost = (training.search_cost + slots * (1 + training.geometry.slopes)) // 4
        return map_rows(_predict, rows, model, sample, cost=cost, repeats=repeats, slots=slots)

    return with_room(solve, rows, slots, len(training.y))


def _predict(row: tuple, model: TailModel, sample: Sample, *, slots: int) -> tuple[tuple, Array]:
    (values, trend), (neighbours, bandwidth) = row, model.window
    geometry, levels = model.training.geometry, jax.tree.map(jnp.ravel, model.levels)
    sound = ~jnp.isnan(values).any() & ~jnp.isnan(sample.weights).any()
    query = geometry.points(jnp.where(sound, values, geometry.embedding.origin))
    near = neighbourhood(model.training, query, sample.weights, neighbours, slots)
    if neighbours is None:
        squared_radius = cast(Array, bandwidth) ** 2
    else:
        squared_radius = kth_smallest(near.squared, neighbours)
        sound &= count_true(sample.weights > 0) >= neighbours
    weights = kernel_weights(near, squared_radius, model.kernel, neighbours is not None)
    near = near.with_squares() if model.curved else near
    predictions, converged = _solve(near, weights, levels, model.quantile, model.optimizer.value)
    valid = sound & (weights.sum() > 0) & (levels.above > 0)
    if model.size_needed is not None:
        valid &= effective_size(weights) >= model.size_needed.ravel()
    predictions = jnp.where(valid, predictions + trend, jnp.nan)
    found = jnp.where(predictions < model.floor, model.floor, predictions), converged & valid
    return tuple(x.reshape(model.levels.above.shape) for x in found), near.overflowed & sound


def _solve(
    near: Neighbourhood, weights: Float[Array, " k"], levels: Level, quantile: bool, optimizer: Any
) -> tuple[Float[Array, " m"], Bool[Array, " m"]]:
    """β₁ of eq. 6 at each level, and whether each solve converged."""
    # A quantile fit passes through some of the points, and stays on them as weights change.
    weights = jax.lax.stop_gradient(weights) if quantile else weights
    problem = Problem.of(near.offsets, near.y, weights, near.resolution)
    solver, valid = fit_quantile if quantile else fit_expectile, levels.above > 0
    usable = Level(*(jnp.where(valid, side, 0.5) for side in levels))
    predictions, converged = jax.lax.map(lambda level: solver(problem, level, optimizer), usable)
    return rearranged(predictions, levels), converged


@compiled_if_traced
def held_out_losses(rows: Array, model: TailModel, sample: Sample, *, slots: int) -> Array:
    """Each row's mean loss over the levels, predicted without its group, in each of the windows."""
    training, candidates = model.training, jax.tree.leaves(model.window)[0].size
    at_once = candidates if model.is_mean else 2 * (1 + training.geometry.slopes)
    repeats = 4 if model.is_mean else candidates * min(model.levels.above.size, MOST_LEVELS_SCORED)

    def score(rows: Array, slots: int) -> tuple[Array, Array]:
        cost = (training.search_cost + at_once * slots) // 4
        return map_rows(_held_out, rows, model, sample, cost=cost, repeats=repeats, slots=slots)

    return with_room(score, rows, slots, len(training.y))


def _held_out(row: Array, model: TailModel, sample: Sample, *, slots: int) -> tuple[Array, Array]:
    training, windows = model.training, jax.tree.map(jnp.ravel, model.window)
    others = jnp.where(sample.may_predict(take_rows(sample, row)), sample.weights, 0)
    most = None if windows.neighbours is None else windows.neighbours.max()
    near = neighbourhood(training, training.points.at(row), others, most, slots)
    if windows.neighbours is None:
        squared_radii = windows.bandwidth**2
    else:
        ranks = jnp.minimum(windows.neighbours, count_true(near.squared < jnp.inf))
        squared_radii = at(sort(near.squared), ranks - 1)
    # A curve with no neighbour is charged the error of the overall mean.
    own, mean = training.y[row], weighted_mean(training.y, sample.weights)
    levels = scored_levels(model.levels)

    def weights(squared_radius: Array) -> Array:
        return kernel_weights(near, squared_radius, model.kernel, most is not None)

    def mean_loss(squared_radius: Array) -> Array:
        kernel = materialised(weights(squared_radius))
        predictions, _ = _solve(near, kernel, levels, model.quantile, None)
        residuals = own - jnp.where(kernel.sum() > 0, predictions, mean)
        return scored_loss(residuals, levels, model.quantile)

    if model.is_mean:  # Least squares needs no iteration, so all windows are done at once.
        kernel = jax.vmap(weights)(squared_radii)
        offsets = list(jnp.where(near.weights > 0, near.offsets, 0)[:, None])
        line = LocalLine.fit(lambda term: term(kernel, offsets), list(near.resolution))
        residuals = contract("ck,k->c", line.weights(kernel, offsets), own - near.y)
        losses = jnp.where(line.total > 0, residuals, own - mean) ** 2
    else:
        losses = jax.lax.map(mean_loss, squared_radii)
    return losses, near.overflowed & (sample.weights[row] > 0)

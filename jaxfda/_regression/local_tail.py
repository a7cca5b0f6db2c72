"""The local fit at one curve, eq. 6 of Laksaci et al. (2023): its prediction and held-out loss."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._data.sample import Sample
from .._math.arithmetic import contract, weighted_mean
from .._math.kernels import Kernel
from .._math.least_squares import LocalLine
from .._math.selection import kth_smallest
from .._runtime.arrays import take_rows
from .._runtime.chunks import count_rows, map_rows
from .._runtime.compiling import compiled_if_traced
from .._runtime.primitives import at, count_true, sort
from .._runtime.tracing import Portable
from .losses import Level, expectile_loss, pinball_loss
from .neighbours import Neighbourhood, Points, Training, kernel_weights, neighbourhood, with_room
from .newton import fit_expectile
from .problem import Problem
from .simplex import fit_quantile

_MOST_LEVELS_SCORED = 9


class TailMethod(NamedTuple):
    """The choices of a fit that are fixed while tracing."""

    quantile: bool
    """Whether the loss is `pinball_loss`, and not `expectile_loss`."""
    kernel: Kernel
    optimizer: Portable
    is_mean: bool
    """Whether the fit is known to be the expectile at 0.5, which is least squares."""


class Window(NamedTuple):
    """What sets λ: numbers of neighbours, or else bandwidths."""

    neighbours: Int[Array, "*c"] | None
    bandwidth: Float[Array, "*c"] | None


def predict_at(
    query: Points,
    training: Training,
    sample: Sample,
    window: Window,
    levels: Level,
    method: TailMethod,
    capacity: int,
) -> tuple[Float[Array, " m"], Bool[Array, " m"], Bool[Array, ""]]:
    """Predictions at each level, whether each converged, and whether `capacity` overflowed."""
    near = neighbourhood(training, query, sample.weights, window.neighbours, capacity)
    sound = ~jnp.isnan(sample.weights).any()
    if window.bandwidth is not None:
        squared_radius = window.bandwidth**2
    else:
        squared_radius = kth_smallest(near.squared, window.neighbours)
        sound &= count_true(sample.weights > 0) >= cast(Array, window.neighbours)
    weights = kernel_weights(near, squared_radius, method.kernel, window.bandwidth is None)
    predictions, converged = _solve(near, weights, levels, method.quantile, method.optimizer.value)
    valid = sound & (weights.sum() > 0) & (levels.above > 0)
    return jnp.where(valid, predictions, jnp.nan), converged & valid, near.overflowed & sound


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
    # Rearrangement: the k-th lowest level gets the k-th lowest prediction.
    if len(predictions) > 1:
        order = jnp.argsort(jnp.where(valid, predictions, jnp.inf))
        predictions = predictions[order[jnp.argsort(jnp.argsort(levels.above / levels.below))]]
    return predictions, converged


@compiled_if_traced
def held_out_losses(
    rows: Int[Array, " k"],
    training: Training,
    sample: Sample,
    windows: Window,
    levels: Level,
    *,
    method: TailMethod,
    capacity: int,
) -> Float[Array, "k c"]:
    """Each row's mean loss over the levels, predicted without its group, in each of c windows."""
    candidates, slopes = count_rows(windows), training.geometry.slopes
    at_once = candidates if method.is_mean else 2 * (1 + slopes)
    repeats = 1 if method.is_mean else candidates * min(levels.above.size, _MOST_LEVELS_SCORED)

    def score(rows: Array, capacity: int) -> tuple[Array, Array]:
        cost, shared = (
            (training.search_cost + at_once * capacity) // 4,
            (training, sample, windows, levels),
        )
        return map_rows(
            _held_out_loss,
            rows,
            *shared,
            cost=cost,
            repeats=repeats,
            method=method,
            capacity=capacity,
        )

    return with_room(score, rows, capacity, len(training.y))


def _held_out_loss(
    row: Array,
    training: Training,
    sample: Sample,
    windows: Window,
    levels: Level,
    *,
    method: TailMethod,
    capacity: int,
) -> tuple[Float[Array, " c"], Bool[Array, ""]]:
    others = jnp.where(sample.may_predict(take_rows(sample, row)), sample.weights, 0)
    most = None if windows.neighbours is None else windows.neighbours.max()
    near = neighbourhood(training, training.points.at(row), others, most, capacity)
    if windows.neighbours is None:
        squared_radii = jnp.square(windows.bandwidth)  # pyright: ignore[reportArgumentType]
    else:
        ranks = jnp.minimum(windows.neighbours, count_true(near.squared < jnp.inf))
        squared_radii = at(sort(near.squared), ranks - 1)
    # A curve with no neighbour is charged the error of the overall mean.
    own, mean = training.y[row], weighted_mean(training.y, sample.weights)
    levels, loss = _scored_levels(levels), pinball_loss if method.quantile else expectile_loss

    def weights(squared_radius: Array) -> Array:
        return kernel_weights(near, squared_radius, method.kernel, most is not None)

    def mean_loss(squared_radius: Array) -> Array:
        kernel = weights(squared_radius)
        predictions, _ = _solve(near, kernel, levels, method.quantile, None)
        return loss(own - jnp.where(kernel.sum() > 0, predictions, mean), levels).mean()

    if method.is_mean:  # Least squares needs no iteration, so all windows are done at once.
        kernel = jax.vmap(weights)(squared_radii)
        offsets = list(jnp.where(near.weights > 0, near.offsets, 0)[:, None])
        line = LocalLine.fit(lambda term: term(kernel, offsets), list(near.resolution))
        residuals = contract("ck,k->c", line.weights(kernel, offsets), own - near.y)
        losses = jnp.where(line.total > 0, residuals, own - mean) ** 2 / 2
    else:
        losses = jax.lax.map(mean_loss, squared_radii)
    # The loss of the expectile at 0.5 alone is doubled, to give the squared error.
    doubled = jnp.all(levels.above == 0.5) & (not method.quantile)
    return losses * jnp.where(doubled, 2, 1), near.overflowed & (sample.weights[row] > 0)


def _scored_levels(levels: Level) -> Level:
    levels = jax.tree.map(jnp.ravel, levels)
    if len(levels.above) <= _MOST_LEVELS_SCORED:
        return levels
    ranks = np.linspace(0, len(levels.above) - 1, _MOST_LEVELS_SCORED).round().astype(int)
    return take_rows(levels, jnp.argsort(levels.above)[ranks])

"""Minimise a smooth loss over non-negative numbers with a fixed sum, by Newton's method."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import optax
from jaxtyping import Array, Bool, Float

from .._runtime.arrays import epsilon
from .arithmetic import contract, ratio
from .descent import Evaluation, Minimiser, Minimum, largest, with_step_halving

_MOST_STEPS = 100
_ENTERING = 8  # How many entries may leave zero in one step. Most would only return to it.

Matrix = Float[Array, "p p"]


def minimise_on_simplex(
    evaluate: Callable[[Array], Evaluation], start: Float[Array, " p"], allowed: Bool[Array, " p"]
) -> Minimum:
    """From `start`, whose sum is kept. Only `allowed` entries leave zero.

    The extras of `evaluate` are its `hessian`, and a positive semidefinite `stand_in` for that.
    """
    tolerance = 0.1 * epsilon() ** 0.5

    def update(updates: Any, state: Any, params: Any = None, **given: Any) -> tuple[Array, Any]:
        return _step(params, updates, allowed, **given["extras"]), state

    def finished(step: Array, gradient: Array, extras: dict[str, Any]) -> Array:
        return largest(step) <= tolerance * start.sum()

    newton = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    minimiser = Minimiser(with_step_halving(newton), finished, _MOST_STEPS)
    return minimiser.run(evaluate, minimiser.begin(start))


def _step(
    point: Array, gradient: Array, allowed: Array, hessian: Matrix, stand_in: Matrix
) -> Array:
    """Towards the least of the quadratic model, dropping each entry that reaches zero on the way.

    Every move lowers the model, so the step goes downhill (Nocedal and Wright 2006, section 16.5).
    """
    # Only differences in the gradient matter, and they must not be lost beside what all share.
    shared = jnp.sum(gradient * point) / point.sum()
    gradient -= shared
    wanting = jnp.where(allowed & (point == 0), gradient, jnp.inf)
    rank = jnp.sum(wanting[None] < wanting[:, None], 1)
    free = (point > 0) | ((wanting < -200 * epsilon() * jnp.abs(shared)) & (rank < _ENTERING))

    def move(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        target, free, attempt, _ = state
        model = jnp.where(attempt == 0, hessian, stand_in)
        slope = gradient + contract("jk,k->j", model, target - point)
        stiffness = jnp.where(attempt > 1, 10.0**attempt, 4) * epsilon()
        direction = _within(free, model, slope, stiffness)
        failed = ~jnp.isfinite(direction).all()  # The model curves the wrong way.
        direction = jnp.where(failed, 0, direction)
        room = jnp.where(free & (direction < 0), ratio(target, -direction), jnp.inf)
        length = jnp.minimum(room.min(), 1)
        free &= room > length
        target = jnp.where(free, jnp.maximum(target + length * direction, 0), 0)
        return target, free, attempt + failed, jnp.where(failed, attempt < 16, length < 1)

    start = point, free, jnp.zeros((), point.dtype), jnp.array(True)
    target = jax.lax.while_loop(lambda state: state[-1], move, start)[0]
    return target * (point.sum() / target.sum()) - point


def _within(free: Array, model: Matrix, slope: Array, stiffness: Array) -> Array:
    """The model's least point among changes to the free entries that sum to zero."""
    both = free[:, None] & free[None]
    scale = jnp.where(free, jnp.diagonal(model), 0)
    ridge = stiffness * (scale + epsilon() * scale.max())
    lower = jnp.linalg.cholesky(jnp.where(both, model, 0) + jnp.diag(jnp.where(free, ridge, 1)))
    right = jnp.stack([jnp.where(free, slope, 0), free.astype(slope.dtype)], 1)
    pull, spread = jax.scipy.linalg.cho_solve((lower, True), right).T
    return spread * (pull.sum() / spread.sum()) - pull

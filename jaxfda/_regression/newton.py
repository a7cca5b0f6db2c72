"""Minimise the asymmetric squared loss through optax, and differentiate at the solution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from .._math.arithmetic import contract
from .._math.descent import Evaluation, Minimiser, largest, with_step_halving
from .._math.least_squares import solve_normal
from .._runtime.arrays import epsilon
from .losses import Level, expectile_loss
from .problem import Problem


def _objective(beta: Array, problem: Problem, level: Level) -> Float[Array, ""]:
    """Eq. 6 of Laksaci et al. (2023)."""
    loss = contract("k,k->", problem.weights, expectile_loss(problem.residuals(beta), level))
    # This scaling keeps the curvature near 1 at any level, so one learning rate suits them all.
    return loss / jax.lax.stop_gradient(2 * jnp.sqrt(level.above * level.below))


def _evaluate(beta: Array, problem: Problem, level: Level) -> Evaluation:
    """The loss and its gradient, with Newton's step as an extra."""
    (loss, gradient), change = jax.linearize(
        lambda b: jax.value_and_grad(_objective)(b, problem, level), beta
    )
    hessian = [change(direction)[1] for direction in np.eye(len(beta), dtype=beta.dtype)]
    return loss, gradient, {"newton": -jnp.stack(solve_normal(hessian, list(gradient))[0])}


# The loss is quadratic between changes of sign, so Newton's method lands on the exact minimiser.
# At extreme levels full steps can cycle, which halving cures.
_DAMPED_NEWTON = with_step_halving(
    optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda updates, state, params=None, **given: (given["extras"]["newton"], state),
    )
)


def fit_expectile(
    problem: Problem, level: Level, optimizer: optax.GradientTransformation | None
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The prediction, and whether the optimiser reached the minimiser."""
    fixed = jax.lax.stop_gradient((problem, level))
    tolerance = max(0.1 * epsilon() ** 0.5, 0 if optimizer is None else 1e-6)

    def finished(step: Array, gradient: Array, extras: dict[str, Any]) -> Array:
        return largest(extras["newton"]) <= tolerance

    minimiser = Minimiser(optimizer or _DAMPED_NEWTON, finished, 5000 if optimizer else 200)
    found = minimiser.run(
        lambda beta: _evaluate(beta, *fixed), minimiser.begin(fixed[0].least_squares())
    )
    return problem.predict(_minimiser(problem, level, found.point)), found.converged


@jax.custom_jvp
def _minimiser(problem: Problem, level: Level, found: Array) -> Array:
    return found


@_minimiser.defjvp
def _minimiser_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """While no residual changes sign the loss is quadratic, so one Newton step from `found` is the
    minimiser of any nearby problem. Its derivatives, of every order, are the minimiser's.
    """
    *given, found = primals

    def step(problem: Problem, level: Level) -> Array:
        return _evaluate(found, problem, level)[2]["newton"]

    moved, tangent = jax.jvp(step, tuple(given), tangents[:2])
    return found + (moved - jax.lax.stop_gradient(moved)), tangent

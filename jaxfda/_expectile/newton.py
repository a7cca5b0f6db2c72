"""Minimise the asymmetric squared loss through optax, and differentiate at the solution."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from .._numerics.arrays import epsilon
from .._numerics.descent import Walk, largest, with_step_halving
from .._numerics.linear import solve_normal
from .._numerics.reductions import masked_sum
from .asymmetry import Asymmetry
from .problem import Problem


def _solve(hessian: list[list[Array]], gradient: Array) -> Array:
    return jnp.stack(solve_normal(hessian, list(gradient))[0])


def _newton_step(updates: Any, state: Any, params: Any = None, **given: Any) -> tuple[Array, Any]:
    return -_solve(given["extras"]["hessian"], updates), state


# The loss is quadratic between changes of sign, so Newton's method lands on the exact minimiser.
# At extreme levels full steps can cycle, which halving cures.
_DAMPED_NEWTON = with_step_halving(
    optax.GradientTransformationExtraArgs(optax.init_empty_state, _newton_step)
)


def _evaluate(
    problem: Problem, level: Asymmetry, coefficients: Array
) -> tuple[Array, Array, dict[str, Any]]:
    residuals = problem.residuals(coefficients)
    # This scaling keeps the curvature near 1 at any level, so one learning rate suits them all.
    unit = 1 / jax.lax.stop_gradient(jnp.sqrt(level.above * level.below))
    weights = problem.weights * Asymmetry(level.above * unit, level.below * unit).weigh(residuals)
    columns = [1, *problem.regressors[1:]]
    total = functools.partial(masked_sum, weights > 0)
    hessian = [[total(weights * a * b) for b in columns[: i + 1]] for i, a in enumerate(columns)]
    gradient = -jnp.stack([total(weights * residuals * column) for column in columns])
    return total(weights * residuals**2) / 2, gradient, {"hessian": hessian}


def fit_expectile(
    problem: Problem, level: Asymmetry, optimizer: optax.GradientTransformation | None
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The prediction, and whether the optimiser reached the minimiser."""
    fixed = jax.lax.stop_gradient((problem, level))
    tolerance = max(0.1 * epsilon() ** 0.5, 0 if optimizer is None else 1e-6)

    def finished(step: Array, gradient: Array, extras: dict[str, Any]) -> Array:
        return largest(_solve(extras["hessian"], gradient)) <= tolerance

    walk = (
        Walk(_DAMPED_NEWTON, finished, 200)
        if optimizer is None
        else Walk(optimizer, finished, 5000)
    )
    result = walk.run(functools.partial(_evaluate, *fixed), walk.begin(fixed[0].least_squares()))
    return problem.predict(_minimiser(problem, level, result.point)), result.converged


@jax.custom_jvp
def _minimiser(problem: Problem, level: Asymmetry, found: Array) -> Array:
    return found


@_minimiser.defjvp
def _minimiser_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """While no residual changes sign the loss is quadratic, so one Newton step from `found` is the
    minimiser of any nearby problem. Its derivatives, of every order, are the minimiser's.
    """
    *given, found = primals

    def step(problem: Problem, level: Asymmetry) -> Array:
        _, gradient, extras = _evaluate(problem, level, found)
        return -_solve(extras["hessian"], gradient)

    moved, tangent = jax.jvp(step, tuple(given), tangents[:2])
    return found + (moved - jax.lax.stop_gradient(moved)), tangent

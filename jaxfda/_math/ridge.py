"""Penalised least squares with a few hundred columns, which may be collinear."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Float

from .arithmetic import contract, ratio

# Rounding in a float32 sum of products stays below this share of its diagonal.
_ROUNDING = 4e-5


def cholesky_solver(matrix: Float[Array, "p p"]) -> Callable[[Array], Array]:
    """Solves with a matrix held constant, and stiffened if rounding has left it singular."""
    matrix = jax.lax.stop_gradient(matrix)
    diagonal = jnp.diag(jnp.diagonal(matrix))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stiffer = matrix + state[0] * diagonal
        return 10 * state[0] + _ROUNDING, jnp.linalg.cholesky(stiffer, symmetrize_input=False)

    start = jnp.zeros((), matrix.dtype), jnp.full_like(matrix, jnp.nan)
    _, lower = jax.lax.while_loop(lambda s: jnp.isnan(s[1][-1, -1]) & (s[0] < 1), attempt, start)
    return lambda right: jax.scipy.linalg.cho_solve((lower, True), right)


def ridge(
    design: Float[Array, "n p"],
    y: Float[Array, " n"],
    weights: Float[Array, " n"],
    penalty: Float[Array, "p p"],
) -> tuple[Float[Array, " p"], Float[Array, ""]]:
    """The β and free intercept a that minimise Σ wᵢ (yᵢ − a − xᵢ′β)² + β′ `penalty` β.

    Each column's penalty is raised by a tiny share of its sum of squares, or rounding would decide
    the directions in which collinear columns differ. Two further Newton steps refine the solution,
    and carry its first two derivatives, so that none has to pass through the normal matrix.
    """
    shares = ratio(weights, weights.sum())
    centre = jax.lax.stop_gradient(contract("n,np->p", shares, design))
    centred = design - centre[None]
    penalty += jnp.diag(_ROUNDING * contract("n,np->p", weights, centred**2))
    solve = cholesky_solver(contract("nj,nk->jk", centred * weights[:, None], centred) + penalty)

    def step(beta: Array, residuals: Array) -> Array:
        pull = weights * (residuals - jnp.sum(shares * residuals))
        return beta + solve(contract("n,np->p", pull, centred) - contract("jk,k->j", penalty, beta))

    beta = jax.lax.stop_gradient(step(jnp.zeros(len(penalty)), y))
    for _ in range(2):
        beta = step(beta, y - contract("np,p->n", centred, beta))
    level = jnp.sum(shares * (y - contract("np,p->n", centred, beta)))
    return beta, level - jnp.sum(centre * beta)

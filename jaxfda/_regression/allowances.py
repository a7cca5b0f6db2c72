"""The Fréchet ridge selection operator (Tucker, Wu and Müller 2023): its path, and held-out errors.

With standardised covariates Z and allowances λ, the fitted quantiles are the monotone projection
of Q̄ + Z (Z′Z + n diag(1/λ))⁻¹ Z′Q. Before projection, all that matters of the data is G = Z′Z/n and
c = Z′Q/n. So each total is solved from those alone, and the projection then corrects the answer.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Bool, Float, Int

from .._distributions.laws import level_weights
from .._math.arithmetic import contract, ratio, root, weighted_mean
from .._math.descent import Evaluation
from .._math.least_squares import inverse, rank_tolerance
from .._math.simplex_newton import minimise_on_simplex
from .._runtime.compiling import compiled, either
from .frechet_data import FrechetData, QuantileSpace

FOLDS = 10


class Standardised(NamedTuple):
    """Standardised data. A covariate's columns share its allowance, which its first one holds."""

    z: Float[Array, "n p"]
    quantiles: Float[Array, "n m"]
    """Less their mean, and scaled to a Wasserstein variance of 1, as is the `mean`."""
    mean: Float[Array, " m"]
    weights: Float[Array, " n"]
    folds: Int[Array, " n"]
    first: Int[Array, " p"]
    """For each column, the first of its covariate."""
    space: QuantileSpace
    variance: Float[Array, ""]

    def spread(self, shares: Float[Array, " p"]) -> Float[Array, " p"]:
        """Each column's allowance, from each covariate's."""
        return (shares / jnp.maximum(self.gathered(jnp.ones_like(shares)), 1))[self.first]

    def gathered(self, terms: Float[Array, "p ..."]) -> Float[Array, "p ..."]:
        return jax.ops.segment_sum(terms, self.first, len(self.first))

    def averaged(self, terms: Float[Array, "p k"]) -> Float[Array, "p k"]:
        """The transpose of `spread`."""
        sizes = self.gathered(jnp.ones(len(terms)))
        return self.gathered(terms) / jnp.maximum(sizes, 1)[:, None]


@compiled
def standardise(
    data: FrechetData, weights: Array, groups: Array, first: Array, space: Any
) -> Standardised:
    """A category's columns are made orthonormal, so that its reference level cannot matter."""
    weights, used = weights / weights.sum(), weights[:, None] > 0
    x, mean = data.x - weighted_mean(data.x, weights)[None], weighted_mean(data.quantiles, weights)
    x, deviations = jnp.where(used, x, 0), jnp.where(used, data.quantiles - mean[None], 0)
    x /= jax.lax.stop_gradient(jnp.abs(x).max(0))[None]
    within = jnp.where(first[:, None] == first[None], contract("nj,n,nk->jk", x, weights, x), 0)
    z = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(within), x.T, lower=True).T
    variance = contract("n,nm,m->", weights, deviations**2, level_weights(space.levels))
    unit = ratio(1, root(variance))
    return Standardised(
        z, deviations * unit, mean * unit, weights, groups % FOLDS, first, space, variance
    )


class _Moments(NamedTuple):
    """Of some rows, about the mean of the training rows."""

    gram: Float[Array, "p p"]
    cross: Float[Array, "p m"]
    """Scaled, so that sums of squares over the levels are integrals."""
    square: Float[Array, ""]

    @staticmethod
    def of(problem: Standardised, weights: Array, training: Array) -> "_Moments":
        weights, training = weights * ratio(1, weights.sum()), training / training.sum()
        z, q = (x - contract("n,nk->k", training, x)[None] for x in problem[:2])
        q, weighted = q * jnp.sqrt(level_weights(problem.space.levels))[None], z * weights[:, None]
        gram, cross = (contract("nj,nk->jk", weighted, x) for x in (z, q))
        return _Moments(gram, cross, contract("n,nm->", weights, q**2))

    def error(self, slopes: Float[Array, "p m"]) -> Float[Array, ""]:
        """The mean squared distance from the fitted quantiles, before projection."""
        return self.square + jnp.sum(
            slopes * (contract("jk,km->jm", self.gram, slopes) - 2 * self.cross)
        )


def _ridge(gram: Array, allowances: Array) -> Float[Array, "p p"]:
    """(G + diag(1/λ))⁻¹, in a form that allows λ to be zero."""
    roots, eye = jnp.sqrt(allowances), jnp.eye(len(gram))
    lower = jnp.linalg.cholesky(eye + roots[:, None] * gram * roots[None], symmetrize_input=False)
    half = jax.scipy.linalg.solve_triangular(lower, jnp.diag(roots), lower=True)
    return contract("kj,kl->jl", half, half)


def _deviations(slopes: Float[Array, "p m"], problem: Standardised) -> Float[Array, "n m"]:
    """The fitted quantiles before projection, less their mean."""
    return contract(
        "np,pm->nm", problem.z, slopes / jnp.sqrt(level_weights(problem.space.levels))[None]
    )


def _is_monotone(slopes: Float[Array, "p m"], problem: Standardised) -> Bool[Array, ""]:
    return jnp.all(jnp.diff(problem.mean[None] + _deviations(slopes, problem)) >= 0)


def _projection_gain(slopes: Float[Array, "p m"], problem: Standardised) -> Float[Array, ""]:
    """The change in the mean squared distance that comes from projecting the fitted quantiles."""
    deviations = _deviations(slopes, problem)
    fitted = problem.mean[None] + deviations
    moves = problem.space.project(fitted) - fitted
    change = moves * (moves + 2 * (deviations - problem.quantiles))
    return contract("n,nm,m->", problem.weights, change, level_weights(problem.space.levels))


def _evaluate(
    shares: Array, problem: Standardised, moments: _Moments, projected: Array
) -> Evaluation:
    """The loss, its gradient, and its Hessian but for the projection's own curvature.

    With A = (G + diag(1/λ))⁻¹ and R = I − GA, the slopes are Ac, and they leave u = Rc of c.
    Raising λⱼ moves the slopes along R′eⱼuⱼ.
    """
    gram, cross, square = moments
    ridge = _ridge(gram, problem.spread(shares))
    rest = jnp.eye(len(gram)) - contract("jk,kl->jl", gram, ridge)
    slopes, u = (contract("jk,km->jm", x, cross) for x in (ridge, rest))
    gain, pull = either(
        either(~projected, lambda: jnp.array(True), lambda: _is_monotone(slopes, problem)),
        lambda: (jnp.zeros(()), jnp.zeros_like(slopes)),
        lambda: jax.value_and_grad(_projection_gain)(slopes, problem),
    )
    shrunk = contract("jk,kl->jl", rest, gram)
    turned = contract("jk,km,lm->jl", rest, pull - 2 * u, u)
    gauss_newton = 2 * contract("jk,lk->jl", shrunk, rest) * contract("jm,km->jk", u, u)
    hessian = gauss_newton - shrunk * (turned + turned.T)
    # For uncorrelated covariates and no projection, the Hessian is three times Gauss and Newton's.
    stand_in = 3 * gauss_newton + jnp.diag(jnp.maximum(jnp.diagonal(hessian - 3 * gauss_newton), 0))
    # The loss cancels against the total variance, so that sets its rounding.
    loss = 16 * square - jnp.sum(slopes * (cross + u)) + gain
    hessian, stand_in = (problem.averaged(problem.averaged(x).T) for x in (hessian, stand_in))
    gradient = problem.averaged(jnp.diagonal(turned)[:, None])[:, 0]
    return loss, gradient, {"hessian": hessian, "stand_in": stand_in}


class Path(NamedTuple):
    shares: Float[Array, "totals p"]
    """Each covariate's allowance."""
    converged: Bool[Array, " totals"]
    errors: Float[Array, " totals+1"]
    """On the held-out fold: of the mean alone, and of least squares on each total's covariates."""
    weight: Float[Array, ""]


def paths(folds: Int[Array, " k"], problem: Standardised, totals: Array) -> Path:
    """Along increasing totals, without each of some folds. Fold −1 has no rows."""
    return jax.lax.map(lambda fold: _path(fold, problem, totals), folds)


def _path(fold: Array, problem: Standardised, totals: Array) -> Path:
    held_out = problem.weights * (problem.folds == fold)
    training = problem.weights - held_out
    moments = _Moments.of(problem, training, training)
    scored, size = _Moments.of(problem, held_out, training), len(problem.first)
    allowed = problem.first == jnp.arange(size)

    def advance(shares: Array, total: Array) -> tuple[Array, Any]:
        def solve(stage: Array, state: tuple[Array, Any]) -> tuple[Array, Array]:
            start, projected = state[0] * total / state[0].sum(), jnp.equal(stage, 1)
            found = minimise_on_simplex(
                lambda x: _evaluate(x, problem, moments, projected), start, allowed
            )
            return found.point, found.converged

        # A fold only says which covariates to refit, and for that it goes without the projection.
        shares, converged = jax.lax.fori_loop(0, 1 + (fold < 0), solve, (shares, False))
        chosen = problem.spread(shares) > 0
        refit = contract(
            "jk,km->jm", _ridge(moments.gram, chosen / rank_tolerance()), moments.cross
        )
        return shares, (shares, converged, scored.error(refit))

    strongest = jnp.argmax(problem.averaged(jnp.sum(moments.cross**2, 1, keepdims=True))[:, 0])
    start = jax.nn.one_hot(strongest, size, dtype=totals.dtype)
    _, (shares, converged, errors) = jax.lax.scan(advance, start, totals)
    return Path(shares, converged, jnp.append(scored.square, errors), held_out.sum())


@jax.custom_jvp
def allowances_at(shares: Float[Array, "totals p"], problem: Standardised, totals: Array) -> Array:
    """Each column's allowance, with the derivatives of the minimiser that `shares` hold."""
    return jax.vmap(problem.spread)(shares)


@allowances_at.defjvp
def _allowances_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The covariates in use keep equal gradients, and their allowances keep their sum."""
    shares, problem, totals = primals

    def loss(shares: Array, problem: Standardised) -> Array:
        moments, allowances = _Moments.of(problem, *[problem.weights] * 2), problem.spread(shares)
        ridge = allowances[:, None] * inverse(
            jnp.eye(len(shares)) + moments.gram * allowances[None]
        )
        slopes = contract("jk,km->jm", ridge, moments.cross)
        return moments.error(slopes) + _projection_gain(slopes, problem)

    def conditions(shares: Array, problem: Standardised, total: Array, used: Array) -> Array:
        gradient = jnp.where(used, jax.grad(loss)(shares, problem), 0)
        return jnp.where(
            used, gradient - gradient.sum() / used.sum() + shares.sum() - total, shares
        )

    def sensitivity(row: tuple[Array, Array]) -> Array:
        shares, total = row
        _, along = jax.linearize(lambda x: conditions(x, problem, total, shares > 0), shares)
        return inverse(jax.lax.map(along, jnp.eye(len(shares))).T)

    inverses = jax.lax.map(sensitivity, (shares, totals))

    def step(problem: Standardised, totals: Array) -> Array:
        def one(row: tuple[Array, Array, Array]) -> Array:
            residual = conditions(row[0], problem, row[1], row[0] > 0)
            return problem.spread(-contract("jk,k->j", row[2], residual))

        return jax.lax.map(one, (shares, totals, inverses))

    moved, tangent = jax.jvp(step, (problem, totals), tangents[1:])
    return jax.vmap(problem.spread)(shares) + (moved - jax.lax.stop_gradient(moved)), tangent

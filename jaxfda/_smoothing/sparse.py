"""Pool sparsely observed curves, by fitting a Gaussian factor model to all their readings.

A curve's readings are y = B(θ₀ + Σₖ zₖθₖ) + ε, for a smooth basis B, standard normal scores z and
white noise ε: the reduced-rank model of James, Hastie and Sugar (2000). Each θₖ has a Gaussian
prior that favours low frequencies, and whose scale is learnt. Variational EM allows for error in
the θₖ, so those that the data do not support shrink to zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data.alignment import Interpolation
from .._math.arithmetic import contract
from .._math.least_squares import inverse
from .._runtime.chunks import map_rows
from .factors import Factors, cosine_basis
from .scores import posterior

GRID = 128
FREQUENCIES = 20
RANK = 8
_STEPS = 40
# The prior variance of each frequency, up to a scale. It falls as a cubic smoothing spline's does.
_SPECTRUM = np.maximum(np.arange(FREQUENCIES), 1.0) ** -4
# Relative to the variance about the mean. Float32 cannot resolve less from sums of squares.
_LEAST_NOISE = 1e-5
# The share of the coefficients' uncertainty that the scores allow for. In simulations, all of it
# (variational Bayes) overstates the noise and loses weak components, and none (the mode) overfits.
_DOUBT = 0.5
_BORROWED = 5.0


class _Sums(NamedTuple):
    """Each curve's sufficient statistics."""

    gram: Float[Array, "n M M"]
    """BᵀB."""
    right: Float[Array, "n M"]
    """Bᵀy."""
    squares: Float[Array, " n"]
    readings: Float[Array, " n"]


class _Model(NamedTuple):
    """The mean comes first, as a factor whose score is always 1. So F = K + 1."""

    coefficients: Float[Array, "F M"]
    uncertainty: Float[Array, "F M M"]
    """The posterior covariance of each row of coefficients."""
    scales: Float[Array, " F"]
    """Of their prior variances."""
    noise: Float[Array, ""]


def fit_factors(
    rows: tuple[Float[Array, "n N"], Bool[Array, "n N"], Interpolation], rank: int
) -> tuple[Factors, Float[Array, ""]]:
    """Factors on `GRID` equal steps, and the noise's variance, from values of about unit size."""
    basis = jnp.asarray(cosine_basis(GRID)[:, :FREQUENCIES].T) * GRID**0.5

    def sums_about(mean: Array) -> _Sums:
        return map_rows(_sums, rows, basis, mean, cost=FREQUENCIES * rows[0].shape[1])

    # Sums are taken about a first fit of the mean, so that a steep one costs no digits.
    raw = sums_about(jnp.zeros(FREQUENCIES))
    pilot = contract("ab,nb->a", inverse(raw.gram.sum(0) + np.diag(1e-3 / _SPECTRUM)), raw.right)
    sums = sums_about(pilot)
    variance = sums.squares.sum() / sums.readings.sum() + 1e-11
    unit = jnp.sqrt(variance)
    sums = _Sums(raw.gram, sums.right / unit, sums.squares / variance, sums.readings)

    # Start from the lowest frequencies, with about a third of the variance left to the noise.
    loadings = np.eye(rank, FREQUENCIES) * np.sqrt(0.5) / np.arange(1, rank + 1)[:, None]
    start = _Model(
        jnp.asarray(np.pad(loadings, ((1, 0), (0, 0)))),
        jnp.zeros((rank + 1, FREQUENCIES, FREQUENCIES)),
        jnp.full(rank + 1, 10.0).at[0].divide(variance),
        jnp.asarray(0.3, variance.dtype),
    )

    # The number of steps is fixed, so they are differentiated as they stand.
    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(model: _Model, _: None) -> tuple[_Model, None]:
        return _improve(model, sums, pilot / unit), None

    model = jax.lax.scan(step, start, length=_STEPS)[0]
    functions = contract("fm,mg->fg", (unit * model.coefficients).at[0].add(pilot), basis)
    return Factors(functions[0], functions[1:]), variance * model.noise


def _sums(row: tuple[Array, Array, Interpolation], basis: Array, mean: Array) -> _Sums:
    values, present, from_grid = row
    design = jnp.where(present[None], from_grid(basis), 0)
    residuals = values - contract("m,mn->n", mean, design)
    gram, right = contract("an,bn->ab", design, design), contract("mn,n->m", design, residuals)
    return _Sums(gram, right, jnp.sum(residuals**2), present.sum(dtype=values.dtype))


def _improve(model: _Model, sums: _Sums, pilot: Float[Array, " M"]) -> _Model:
    """One step of variational EM."""
    scores, moments, noise = _expect(model, sums)
    shift = _standardising(moments.sum(0))
    back = inverse(shift)
    gram = contract("nkl,nab->klab", moments, sums.gram)
    gram = contract("ik,jl,klab->ijab", back, back, gram) / noise
    right = contract("ik,nk,nm->im", back, scores, sums.right) / noise

    # The prior is on the whole mean, of which the coefficients hold what the pilot fit missed.
    offset = jnp.zeros_like(right).at[0].set(pilot)
    precision = 1 / (model.scales[:, None] * _SPECTRUM[None])
    information = contract("kkab->kab", gram)
    uncertainty = jax.vmap(lambda h, p: inverse(h + jnp.diag(p)))(information, precision)

    def update(k: Array, rows: Array) -> Array:
        slope = right[k] - contract("lab,lb->a", gram[k], rows) - precision[k] * (rows + offset)[k]
        return rows.at[k].add(contract("ab,b->a", uncertainty[k], slope))

    shifted = contract("kl,km->lm", shift, model.coefficients)
    coefficients = jax.lax.fori_loop(0, len(shift), update, shifted)
    freedom = contract("kab,kab->k", uncertainty, information)
    return _Model(coefficients, uncertainty, _scales(coefficients + offset, freedom), noise)


def _expect(model: _Model, sums: _Sums) -> tuple[Float[Array, "n F"], Float[Array, "n F F"], Array]:
    """Each curve's expected scores and their products, and the mean expected squared residual."""
    rows, used = model.coefficients, sums.readings > 0
    products = contract("ka,lb->klab", rows, rows)
    products += contract("kl,kab->klab", jnp.eye(len(rows)), _DOUBT * model.uncertainty)
    gram, right = (
        contract("nab,klab->nkl", sums.gram, products),
        contract("nm,km->nk", sums.right, rows),
    )
    scores, covariance = jax.vmap(posterior)(
        gram[:, 1:, 1:] / model.noise, (right[:, 1:] - gram[:, 1:, 0]) / model.noise
    )
    scores = jnp.pad(scores, ((0, 0), (1, 0)), constant_values=1)
    moments = scores[:, :, None] * scores[:, None] + jnp.pad(covariance, ((0, 0), (1, 0), (1, 0)))
    squares = sums.squares - 2 * jnp.sum(scores * right, 1) + jnp.sum(moments * gram, (1, 2))
    noise = jnp.maximum(squares.sum() / sums.readings.sum(), _LEAST_NOISE)
    return scores, moments * used[:, None, None], noise


def _standardising(moments: Float[Array, "F F"]) -> Float[Array, "F F"]:
    """L such that L⁻¹(1, z) has scores of mean zero and unit covariance over the sample.

    Moving L into the coefficients is parameter expansion (Liu, Rubin and Wu 1998). Without it, EM
    crawls when the noise is small.
    """
    return jnp.linalg.cholesky(moments / moments[0, 0])


def _scales(coefficients: Float[Array, "F M"], freedom: Float[Array, " F"]) -> Float[Array, " F"]:
    """MacKay's (1992) update: each function's roughness over its effective degrees of freedom.

    Each loading borrows a few degrees of freedom from the rest, or a weak one would soon vanish.
    """
    roughness = jnp.sum(coefficients**2 / _SPECTRUM[None], 1)
    borrowed = _BORROWED * (np.arange(len(freedom)) > 0)
    typical = roughness[1:].sum() / freedom[1:].sum()
    return (roughness + borrowed * typical) / (freedom + borrowed) + 1e-8

"""The mean and principal components of noisy curves on a regular grid.

Both are estimated in a cosine basis, where smooth functions are sparse and noise is spread evenly.
Each coefficient is kept to the extent that it stands above the noise, so nothing is left to tune.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._math.arithmetic import contract, ratio, root, weighted_mean
from .._math.components import principal_axes
from .._runtime.arrays import float_type

_MOST_FREQUENCIES = 256
MOST_COMPONENTS = 32


class Factors(NamedTuple):
    mean: Float[Array, " G"]
    components: Float[Array, "K G"]
    """Scaled so that their scores have unit variance. Those lost in the noise are zero."""


def cosine_basis(length: int) -> Float[np.ndarray, "G M"]:
    """Orthonormal cosines, led by a quadratic so that a slope at either end needs few of them."""
    # JAX remembers the precision in which it first saw an array, so each has its own.
    return _cosine_basis(length, float_type())


@functools.lru_cache(8)
def _cosine_basis(length: int, dtype: np.dtype) -> np.ndarray:
    count = min(length, _MOST_FREQUENCIES, max(2**24 // length, 16))
    times = (np.arange(length) + 0.5) / length
    columns = np.column_stack(
        [np.vander(times - 0.5, 3, True), np.cos(np.pi * times[:, None] * np.arange(1, count))]
    )
    return np.linalg.qr(columns[:, :count])[0].astype(dtype)


def _nearby_mean(values: Float[Array, "... M"], reach: int) -> Float[Array, "... M"]:
    index = np.arange(values.shape[-1])
    window = np.abs(index[:, None] - index) <= reach
    return contract("...j,ij->...i", values, window / window.sum(1, keepdims=True))


def _signal_share(power: Float[Array, "... M"], terms: Array | float) -> Float[Array, "... M"]:
    """The share of each coefficient to keep, from its mean square over `terms`, in units of noise.

    Neighbouring frequencies are pooled where terms are few. The threshold is about three standard
    errors above pure noise, and the share then rises smoothly to Wiener's.
    """
    shares = []
    for reach in (0, 3):
        pooled = _nearby_mean(power, reach)
        error = jnp.sqrt(2 / (terms * (2 * reach + 1)))
        significance = jnp.clip(((pooled - 1) / (error + error**2) - 2) / 2, 0, 1)
        shares.append(significance * (1 - 1 / jnp.maximum(pooled, 1)))
    return jnp.maximum(*shares)


def shrink(values: Float[Array, " G"]) -> Float[Array, " G"]:
    """Denoise one function, judging its noise from the upper half of its spectrum."""
    basis = cosine_basis(len(values))
    coefficients = contract("g,gm->m", values, basis)
    # Scaled by a power of two, which is exact, so that the ratio's derivative cannot overflow.
    exponent = jnp.frexp(jax.lax.stop_gradient(jnp.abs(coefficients).max()))[1]
    power = (coefficients * jnp.ldexp(1.0, -exponent)) ** 2
    noise = jnp.mean(power[len(power) // 2 :])
    return contract("m,gm->g", coefficients * _signal_share(ratio(power, noise, 1e9), 1), basis)


def estimate_factors(
    values: Float[Array, "n G"], noise: Float[Array, "n G"], weights: Float[Array, " n"]
) -> Factors:
    """Factors of `values`, given a sample of `noise` like theirs. Weights are 1, or 0 to skip a
    row.
    """
    basis, count = cosine_basis(values.shape[1]), weights.sum()
    coefficients, noise = (contract("ng,gm->nm", x, basis) for x in (values, noise))
    spectrum = _nearby_mean(weighted_mean(noise**2, weights), 16)
    # On noise-free curves, rounding stands in for noise.
    deviation = root(
        jnp.maximum(spectrum, 1e-12 * jnp.max(weighted_mean(coefficients**2, weights)))
    )
    coefficients *= ratio(1, deviation)[None]
    mean = weighted_mean(coefficients, weights)
    centred = (coefficients - mean[None]) * weights[:, None]

    # Scores come from the frequencies that carry signal, and each component from all of them.
    freedom = jnp.maximum(count - 1, 1)
    signal = _signal_share(jnp.sum(centred**2, 0) / freedom, freedom)
    filtered = centred * root(signal)[None]
    scores = contract(
        "nm,mk->nk", filtered, principal_axes(filtered, min(MOST_COMPONENTS, *centred.shape))
    )
    squares = jnp.sum(scores**2, 0)
    # The largest that noise alone would give, from the edge of the Marchenko–Pastur law.
    edge = (root(freedom * signal.max()) + root(signal.sum())) ** 2
    real = jnp.clip(4 * (ratio(squares, edge) - 1), 0, 1)
    loadings = (
        contract("nk,nm->km", scores * ratio(1, root(squares))[None], centred) * real[:, None]
    )
    rank = jnp.maximum(jnp.sum(real**2), 1)
    loadings *= (
        _signal_share(jnp.sum(loadings**2, 0) / rank, rank)[None]
        * root(1 - ratio(freedom, jnp.sum(loadings**2, 1), 1))[:, None]
    )
    mean *= _signal_share(count * mean**2, 1)
    back = basis * deviation[None]
    return Factors(
        contract("m,gm->g", mean, back), contract("km,gm->kg", loadings, back) / jnp.sqrt(freedom)
    )

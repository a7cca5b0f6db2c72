"""The best linear prediction of a curve's scores from its own readings."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._data.alignment import Interpolation
from .._math.arithmetic import contract, ratio
from .._math.least_squares import inverse
from .factors import Factors


def posterior(
    gram: Float[Array, "K K"], right: Float[Array, " K"]
) -> tuple[Float[Array, " K"], Float[Array, "K K"]]:
    """The mean and covariance of standard normal scores z, given readings y = μ + Φz + ε.

    With D the noise's covariance, `gram` is ΦᵀD⁻¹Φ and `right` is ΦᵀD⁻¹(y − μ). The mean is the
    conditional expectation of Yao, Müller and Wang (2005), with a K × K inverse in place of N × N.
    """
    # The ridge keeps float32 from losing the prior where readings are fewer than scores.
    covariance = inverse(gram + jnp.diag(1 + 1e-6 * jnp.diagonal(gram)))
    return contract("kj,j->k", covariance, right), covariance


def predict_scores(
    row: tuple[Float[Array, " N"], Bool[Array, " N"], Interpolation],
    factors: Factors,
    variance: Float[Array, " G"],
) -> Float[Array, " K"]:
    """One curve's standardised scores, given the noise's `variance` on the factors' grid."""
    values, present, from_grid = row
    mean, components = from_grid(factors.mean), from_grid(factors.components)
    weighted = components * jnp.where(present, ratio(1, from_grid(variance)), 0)[None]
    gram = contract("kn,jn->kj", weighted, components)
    return posterior(gram, contract("kn,n->k", weighted, values - mean))[0]

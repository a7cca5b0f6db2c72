"""A spline basis in which the L² norm of a derivative is a weighted sum of squares."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._math.arithmetic import contract
from .._runtime.arrays import AnyArray


def derivative_basis(
    times: Float[Array, " N"], order: int, knots: int
) -> tuple[Float[Array, "N K"], Float[Array, " K"]]:
    """Orthonormal modes that span the splines at `times`, and the norm of each one's derivative.

    The modes' derivatives are orthogonal too (Demmler and Reinsch's basis). `times` start at 0.
    """
    degree, spans = order + 2, knots + 1
    # Three Gauss–Legendre nodes on each span integrate the square of a quadratic exactly.
    nodes, weights = np.polynomial.legendre.leggauss(3)
    places = (np.arange(spans)[:, None] + (nodes + 1) / 2).ravel()
    differences = np.diff(np.eye(spans + degree), order, axis=0)
    derivatives = (
        np.sqrt(np.tile(weights / 2, spans))[:, None] * _b_splines(places, 2, spans) @ differences
    )

    step = times[-1] / spans
    left, singular, right = jnp.linalg.svd(
        _b_splines(times / step, degree, spans), full_matrices=False
    )
    # Spans with no readings leave some splines undetermined, and those are left out.
    determined = singular > 1e-4 * singular[0]
    to_coefficients = (
        right.T * jnp.where(determined, 1 / jnp.maximum(singular, 1e-4 * singular[0]), 0)[None]
    )
    _, roughness, turn = jnp.linalg.svd(contract("ij,jk->ik", derivatives, to_coefficients))
    roughness = jnp.pad(roughness, (0, len(turn) - len(roughness)))
    roughness = jnp.where(np.arange(len(turn)) < len(turn) - order, roughness, 0)
    return contract("ij,kj->ik", left, turn), roughness * step ** (0.5 - order)


def _b_splines(x: AnyArray, degree: int, spans: int) -> AnyArray:
    """B-splines on the integer knots that cover [0, spans], by the Cox–de Boor recursion."""
    offsets = x[:, None] - np.arange(-degree, spans + degree)[None]
    basis = ((offsets >= 0) & (offsets < 1)) * 1.0
    for k in range(1, degree + 1):
        offsets = offsets[:, :-1]
        basis = (offsets * basis[:, :-1] + (k + 1 - offsets) * basis[:, 1:]) / k
    return basis

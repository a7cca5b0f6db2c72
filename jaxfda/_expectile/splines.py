"""A spline basis in which the L² norm of a derivative is a weighted sum of squares."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._numerics.arrays import AnyArray, is_concrete, numpy_for


def derivative_basis(
    times: Float[AnyArray, " N"], order: int, knots: int
) -> tuple[Float[AnyArray, "N K"], Float[AnyArray, " K"]]:
    """Orthonormal modes that span the splines at `times`, and the norm of each one's derivative.

    The modes' derivatives are orthogonal too (Demmler and Reinsch's basis). `times` start at 0.
    """
    xp = numpy_for(times)
    degree, spans = order + 2, knots + 1
    # Three Gauss–Legendre nodes on each span integrate the square of a quadratic exactly.
    nodes, weights = np.polynomial.legendre.leggauss(3)
    places = (np.arange(spans)[:, None] + (nodes + 1) / 2).ravel()
    differences = np.diff(np.eye(spans + degree), order, axis=0)
    derivatives = (
        np.sqrt(np.tile(weights / 2, spans))[:, None]
        * _b_splines(places, 2, spans, np)
        @ differences
    )

    step = times[-1] / spans
    left, singular, right = xp.linalg.svd(
        _b_splines(times / step, degree, spans, xp), full_matrices=False
    )
    # Spans with no readings leave some splines undetermined, and those are left out.
    determined = singular > 1e-4 * singular[0]
    to_coefficients = right.T * xp.where(
        determined, 1 / xp.maximum(singular, 1e-4 * singular[0]), 0
    )
    _, roughness, turn = xp.linalg.svd(_product(derivatives, to_coefficients))
    roughness = xp.pad(roughness, (0, len(turn) - len(roughness)))
    roughness = xp.where(np.arange(len(turn)) < len(turn) - order, roughness, 0)
    return _product(left, turn.T), roughness * step ** (0.5 - order)


def _product(a: AnyArray, b: AnyArray) -> AnyArray:
    return a @ b if is_concrete((a, b)) else jnp.matmul(a, b, precision="highest")


def _b_splines(x: AnyArray, degree: int, spans: int, xp: Any) -> AnyArray:
    """B-splines on the integer knots that cover [0, spans], by the Cox–de Boor recursion."""
    offsets = x[:, None] - np.arange(-degree, spans + degree)
    basis = ((offsets >= 0) & (offsets < 1)) * 1.0
    for k in range(1, degree + 1):
        offsets = offsets[:, :-1]
        basis = (offsets * basis[:, :-1] + (k + 1 - offsets) * basis[:, 1:]) / k
    return basis

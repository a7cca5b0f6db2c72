"""The automatic fit's trend m(x) and scale s(x), in the model Y = m(X) + s(X) Z.

The trend is a line in the features plus a kernel expansion about landmark curves, fitted by ridge
regression: a Gaussian process, by subset of regressors (Rasmussen and Williams 2006, eq. 8.14).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Float

from .._math.arithmetic import contract, ratio
from .._math.ridge import ridge
from .features import squashed


class Relevance(NamedTuple):
    """How much each feature counts."""

    slopes: Float[Array, " D"]
    """The size expected of its slope."""
    metric: Float[Array, " D"]
    """Its weight in the distance between curves, which is one over its bandwidth."""
    amplitude: Float[Array, ""]
    """The size expected of the kernel's part of the trend."""


class Points(NamedTuple):
    """Observations' features, as the line and as the kernel see them."""

    linear: Float[Array, "n D"]
    squashed: Float[Array, "n D"]

    @staticmethod
    def of(features: Float[Array, "n D"]) -> "Points":
        return Points(features, squashed(features))


class Trend(NamedTuple):
    relevance: Relevance
    coefficients: Float[Array, " D+m"]
    intercept: Float[Array, ""]

    @staticmethod
    def fit(
        relevance: Relevance, landmarks: Array, points: Points, y: Array, precisions: Array
    ) -> tuple["Trend", Float[Array, " n"]]:
        """The trend, and its value at every point, those of zero precision included."""
        design = _design(relevance, landmarks, points)
        among = _similarity(landmarks, landmarks, relevance.metric) + 1e-3 * jnp.eye(len(landmarks))
        # Sizes enter through the penalty, where their derivatives involve no cancellation.
        penalty = jax.scipy.linalg.block_diag(
            jnp.diag(relevance.slopes**-2), among / relevance.amplitude**2
        )
        coefficients, intercept = ridge(design, y, precisions, penalty)
        fitted = intercept + contract("np,p->n", design, coefficients)
        return Trend(relevance, coefficients, intercept), fitted

    def __call__(self, landmarks: Float[Array, "m D"], points: Points) -> Float[Array, " n"]:
        design = _design(self.relevance, landmarks, points)
        return self.intercept + contract("np,p->n", design, self.coefficients)


def _design(relevance: Relevance, landmarks: Array, points: Points) -> Float[Array, "n D+m"]:
    return jnp.hstack([points.linear, _similarity(points.squashed, landmarks, relevance.metric)])


def _similarity(first: Array, second: Array, metric: Array) -> Float[Array, "n m"]:
    """The Cauchy kernel, a mixture of Gaussian ones of all widths."""
    return 1 / (1 + squared_gaps(first * metric[None], second * metric[None]) / 2)


def squared_gaps(first: Float[Array, "n D"], second: Float[Array, "m D"]) -> Float[Array, "n m"]:
    """Squared distances by a matrix product. They may fall below zero by rounding."""
    lengths = jnp.sum(first**2, 1)[:, None] + jnp.sum(second**2, 1)[None]
    return lengths - 2 * contract("nd,md->nm", first, second)


def scale_design(points: Points, trend: Float[Array, " n"], edge: Array) -> Float[Array, "n D+3"]:
    """What log s(x) is linear in: the features, the trend, and the log of its height above the
    responses' `edge`, which makes the scale a power of the trend.
    """
    height = jnp.log(jnp.hypot((trend - edge) / (jnp.abs(edge) + 1e-3), 0.05))
    return jnp.column_stack([jnp.ones_like(trend), points.squashed, squashed(trend), height])


def scale_of(design: Float[Array, "n D+3"], coefficients: Array) -> Float[Array, " n"]:
    return jnp.exp(jnp.clip(contract("nk,k->n", design, coefficients), -15, 15))


def robust_precisions(residuals: Array, scale: Array, weights: Array) -> Float[Array, " n"]:
    """Weights under which a least squares step lowers a pseudo-Huber loss of residuals / scale."""
    # Rows of almost no scale, such as curves of zeros, must not outweigh all the others.
    variance = scale**2 + (0.2 * ratio(jnp.sum(weights * scale), weights.sum())) ** 2
    return ratio(weights, variance * jnp.hypot(1, residuals / (2.5 * scale)))

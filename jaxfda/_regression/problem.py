"""One weighted linear regression, put in a standard form for the solvers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._math.arithmetic import extent, nearest_zero, ratio
from .._math.least_squares import orthonormalise, rank_tolerance
from .._runtime.arrays import epsilon


class Problem(NamedTuple):
    """Weights sum to 1, regressors are orthonormal under them, and the response has unit spread.

    So no solver, and no user's learning rate, depends on the data's units.
    """

    regressors: Float[Array, "q k"]
    """Besides the constant. One that the data cannot identify is all zero."""
    response: Float[Array, " k"]
    weights: Float[Array, " k"]
    query: Float[Array, " q"]
    """The regressors at the point to predict."""
    centre: Float[Array, ""]
    scale: Float[Array, ""]

    @staticmethod
    def of(
        offsets: Float[Array, "q k"],
        y: Float[Array, " k"],
        weights: Float[Array, " k"],
        resolution: Float[Array, " q"],
    ) -> "Problem":
        """The regression of y on `offsets` from the query, which vary only beyond `resolution`."""
        weights = weights * ratio(1, weights.sum())
        mean = jnp.sum(weights[None] * offsets, 1, where=weights[None] > 0)
        # Offsets that are all alike, as in a category that no neighbour shares, differ from their
        # mean by its rounding.
        resolution = jnp.maximum(resolution, 16 * epsilon() * jnp.abs(mean))
        basis = orthonormalise(offsets - mean[:, None], weights, rank_tolerance(), resolution)
        query = -jnp.sum(basis.transform * mean[None], 1)

        centre = nearest_zero(*extent(y, weights > 0))
        deviations = jnp.where(weights > 0, y - centre, 0)
        scale = jnp.sum(weights * jnp.abs(deviations - jnp.sum(weights * deviations)))
        scale = jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1))
        return Problem(basis.columns, deviations * (1 / scale), weights, query, centre, scale)

    @staticmethod
    def of_constant(y: Float[Array, " k"], weights: Float[Array, " k"]) -> "Problem":
        return Problem.of(jnp.zeros((0, len(y))), y, weights, jnp.zeros(0))

    @property
    def design(self) -> Float[Array, "q+1 k"]:
        return jnp.vstack([jnp.ones_like(self.response), self.regressors])

    def least_squares(self) -> Float[Array, " q+1"]:
        return jnp.stack([jnp.sum(self.weights * self.response * x) for x in (1, *self.regressors)])

    def residuals(self, beta: Float[Array, " q+1"]) -> Float[Array, " k"]:
        return self.response - sum(map(jnp.multiply, beta[1:], self.regressors), beta[0])

    def predict(self, beta: Float[Array, " q+1"]) -> Float[Array, ""]:
        return self.centre + self.scale * (beta[0] + jnp.sum(self.query * beta[1:]))

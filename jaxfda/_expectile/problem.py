"""One weighted linear regression, put in a standard form for the solvers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.linear import rank_tolerance, ratio, root


class Problem(NamedTuple):
    """Weights sum to 1, the regressors are orthonormal under them, and the response has unit spread.

    So no solver, and no user's learning rate, depends on the data's units. The first regressor is
    the constant. One that the data cannot identify is all zero.
    """

    regressors: Float[Array, "p k"]
    response: Float[Array, " k"]
    weights: Float[Array, " k"]
    query: Float[Array, " p"]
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
        """The regression of y on `offsets` from the query. Variation below `resolution` is rounding."""
        weights = weights * ratio(1, weights.sum())
        # The query rides along as a last point of no weight.
        columns = jnp.pad(jnp.where(weights > 0, offsets, 0), ((0, 0), (0, 1)))
        padded = jnp.append(weights, 0)
        columns -= jnp.sum(padded * columns, -1, keepdims=True)
        least = jnp.maximum(rank_tolerance() * jnp.sum(padded * columns**2, -1), resolution**2)
        basis = [jnp.ones_like(padded)]
        for index in range(len(offsets)):  # Gram–Schmidt.
            column, columns = columns[0], columns[1:]
            square = jnp.sum(padded * column**2)
            basis.append(column * ratio(1, root(jnp.where(square > least[index], square, 0))))
            columns -= jnp.sum(padded * basis[-1] * columns, -1, keepdims=True) * basis[-1]
        regressors = jnp.stack(basis)

        centre = jax.lax.stop_gradient(y[jnp.argmax(weights)])
        deviations = jnp.where(weights > 0, y - centre, 0)
        scale = jax.lax.stop_gradient(jnp.sum(weights * jnp.abs(deviations)))
        scale = jnp.where(scale > 0, scale, 1)
        return Problem(
            regressors[:, :-1], deviations / scale, weights, regressors[:, -1], centre, scale
        )

    def least_squares(self) -> Float[Array, " p"]:
        return jnp.sum(self.regressors * (self.weights * self.response), -1)

    def residuals(self, coefficients: Float[Array, " p"]) -> Float[Array, " k"]:
        return self.response - sum(
            c * column for c, column in zip(coefficients, self.regressors, strict=True)
        )

    def predict(self, coefficients: Float[Array, " p"]) -> Float[Array, ""]:
        return self.centre + self.scale * jnp.sum(self.query * coefficients)

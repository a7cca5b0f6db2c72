"""One weighted linear regression, put in a standard form for the solvers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.linear import extent, nearest_zero, rank_tolerance, ratio, root


class Problem(NamedTuple):
    """Weights sum to 1, the regressors are orthonormal under them, and the response has unit
    spread.

    So no solver, and no user's learning rate, depends on the data's units. The first regressor is
    the constant. One that the data cannot identify is all zero.
    """

    regressors: list[Float[Array, " k"]]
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
        """The regression of y on `offsets` from the query. Variation below `resolution` is
        rounding.
        """
        weights = weights * ratio(1, weights.sum())
        basis, query = [jnp.ones_like(weights)], [jnp.ones(())]
        for column, least in zip(offsets, resolution**2, strict=True):  # Gram–Schmidt.
            column, position = jnp.where(weights > 0, column, 0), jnp.zeros(())
            for index, (earlier, there) in enumerate(zip(basis, query, strict=True)):
                share = jnp.sum(weights * earlier * column)
                column, position = column - share * earlier, position - share * there
                if index == 0:
                    least = jnp.maximum(least, rank_tolerance() * jnp.sum(weights * column**2))
            square = jnp.sum(weights * column**2)
            unit = ratio(1, root(jnp.where(square > least, square, 0)))
            basis.append(column * unit)
            query.append(position * unit)

        centre = nearest_zero(*extent(y, weights > 0))
        deviations = jnp.where(weights > 0, y - centre, 0)
        scale = jnp.sum(weights * jnp.abs(deviations - jnp.sum(weights * deviations)))
        scale = jax.lax.stop_gradient(scale)
        scale = jnp.where(scale > 0, scale, 1)
        return Problem(basis, deviations * (1 / scale), weights, jnp.stack(query), centre, scale)

    def least_squares(self) -> Float[Array, " p"]:
        return jnp.stack(
            [jnp.sum(column * self.weights * self.response) for column in self.regressors]
        )

    def residuals(self, coefficients: Float[Array, " p"]) -> Float[Array, " k"]:
        return self.response - sum(
            c * column for c, column in zip(coefficients, self.regressors, strict=True)
        )

    def predict(self, coefficients: Float[Array, " p"]) -> Float[Array, ""]:
        return self.centre + self.scale * jnp.sum(self.query * coefficients)

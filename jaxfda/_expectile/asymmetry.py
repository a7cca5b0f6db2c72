"""The asymmetric loss that the solvers minimise and that cross-validation scores."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import AnyArray, eagerly, is_concrete, to_jax


class Asymmetry(NamedTuple):
    """What a positive residual weighs, which is the level, and what any other does.

    Both are kept, since float32 cannot tell a level of 1 − 10⁻⁸ from 1.
    """

    above: Float[Array, "*m"]
    below: Float[Array, "*m"]

    @staticmethod
    def of(level: AnyArray) -> "Asymmetry":
        with eagerly(level):
            level = np.asarray(level, np.float64) if is_concrete(level) else level
            return Asymmetry(to_jax(level), to_jax(1 - level))

    def weigh(self, residual: Array) -> Array:
        residual, above, below = jnp.broadcast_arrays(residual, *self)
        return jnp.where(residual > 0, above, below)

    def loss(self, residual: Array, power: int) -> Array:
        """|level − 1{residual ≤ 0}| × |residual|^power: eq. 6's loss, or for 1 the pinball loss."""
        weight = self.weigh(residual)
        residual = jnp.broadcast_to(residual, weight.shape)
        return weight * (residual**2 if power == 2 else jnp.abs(residual))

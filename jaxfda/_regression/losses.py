"""The asymmetric losses that the solvers minimise and that cross-validation scores."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_numbers, as_share
from .._checks.types import Numbers
from .._runtime.arrays import as_working, to_jax
from .._runtime.compiling import compiled


class Level(NamedTuple):
    """What a positive residual weighs, which is the level, and what any other does.

    Both are kept, since float32 cannot tell a level of 1 − 10⁻⁸ from 1.
    """

    above: Float[Array, "*m"]
    below: Float[Array, "*m"]

    @staticmethod
    def of(level: "Numbers | Level") -> "Level":
        if isinstance(level, Level):
            return level
        share = as_share(level, "level")
        return Level(as_working(share), as_working(np.float64(1) - share))


def expectile_loss(residual: Numbers, level: Numbers | Level) -> Float[Array, "..."]:
    """|level − 1{residual ≤ 0}| × residual²: the loss in eq. 6 of Laksaci et al. (2023).

    Args:
        residual: Observed less predicted values. Positive ones weigh `level`.
        level: A number strictly between 0 and 1, or several that broadcast against `residual`.

    Returns:
        The loss of each residual.

    Examples:
        >>> print(fda.expectile_loss([-2.0, 2.0], 0.9))
        [0.4 3.6]
    """
    return to_jax(_loss(as_working(as_numbers(residual, "residual")), Level.of(level), power=2))


def pinball_loss(residual: Numbers, level: Numbers | Level) -> Float[Array, "..."]:
    """|level − 1{residual ≤ 0}| × |residual|, which a quantile minimises.

    Args:
        residual: As in `expectile_loss`.
        level: As in `expectile_loss`.

    Returns:
        The loss of each residual.

    Examples:
        >>> print(fda.pinball_loss([-2.0, 2.0], 0.9))
        [0.2 1.8]
    """
    return to_jax(_loss(as_working(as_numbers(residual, "residual")), Level.of(level), power=1))


@compiled
def _loss(residual: Array, level: Level, *, power: int) -> Array:
    residual, above, below = jnp.broadcast_arrays(residual, *level)
    # Unlike `abs`, this has a slope of zero at zero, which is a subgradient at every level.
    size = residual**2 if power == 2 else residual * jnp.sign(residual)
    return jnp.where(residual > 0, above, below) * size

"""The asymmetric losses that the solvers minimise and that cross-validation scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_numbers, as_share
from .._checks.types import Numbers
from .._runtime.arrays import as_working, take_rows, to_jax
from .._runtime.compiling import compiled

MOST_LEVELS_SCORED = 9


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

    def log_odds(self) -> Float[Array, "*m"]:
        return jnp.log(self.above / self.below)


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


def scored_levels(levels: Level) -> Level:
    """The levels at which held-out loss is measured: all of a few, or nine spread among many."""
    levels = jax.tree.map(jnp.ravel, levels)
    if len(levels.above) <= MOST_LEVELS_SCORED:
        return levels
    ranks = np.linspace(0, len(levels.above) - 1, MOST_LEVELS_SCORED).round().astype(int)
    return take_rows(levels, jnp.argsort(levels.above)[ranks])


def scored_loss(residuals: Float[Array, " m"], levels: Level, quantile: bool) -> Float[Array, ""]:
    """The mean over levels. For the expectile at 0.5 alone it is doubled, to the squared error."""
    if quantile:
        return pinball_loss(residuals, levels).mean()
    return expectile_loss(residuals, levels).mean() * jnp.where(jnp.all(levels.above == 0.5), 2, 1)


def rearranged(predictions: Float[Array, " m"], levels: Level) -> Float[Array, " m"]:
    """The k-th lowest level gets the k-th lowest prediction. Invalid levels come last."""
    if len(predictions) == 1:
        return predictions
    order = jnp.argsort(jnp.where(levels.above > 0, predictions, jnp.inf))
    return predictions[order[jnp.argsort(jnp.argsort(levels.above / levels.below))]]

"""Asymmetric losses, and the sample expectile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import labels_of, with_rows_of
from .._numerics.arrays import is_concrete, to_jax
from .._numerics.checks import as_numbers, as_share, as_weights, warn, without_infinity
from .._numerics.chunks import in_blocks
from .._numerics.padding import pad, padded_length
from .._numerics.staging import compiled
from .asymmetry import Asymmetry
from .newton import fit_expectile
from .problem import Problem

_AT_ONCE = 2**18  # Values times levels.


def expectile_loss(residual: Any, level: Any) -> Float[Array, "..."]:
    """|level − 1{residual ≤ 0}| × residual², elementwise. Positive residuals weigh `level`.

    Examples:
        >>> print(fda.expectile_loss([-2.0, 2.0], 0.9))
        [0.4 3.6]
    """
    return _loss(to_jax(as_numbers(residual, "residual")), as_asymmetry(level), power=2)


def pinball_loss(residual: Any, level: Any) -> Float[Array, "..."]:
    """|level − 1{residual ≤ 0}| × |residual|, elementwise.

    Examples:
        >>> print(fda.pinball_loss([-2.0, 2.0], 0.9))
        [0.2 1.8]
    """
    return _loss(to_jax(as_numbers(residual, "residual")), as_asymmetry(level), power=1)


def expectile(y: Any, level: Any, *, weights: Any = None) -> Float[Array, "*levels"]:
    """The number e that minimises Σ wᵢ `expectile_loss`(yᵢ − e, level). Level 0.5 gives the mean.

    Args:
        y: A sample, `(n,)`. NaN is an absent value.
        level: A number strictly between 0 and 1, or several.
        weights: Non-negative weights, one for each value.

    Examples:
        >>> print(fda.expectile([0.0, 10.0], [0.5, 0.9]))
        [5. 9.]
    """
    given, y = y, as_numbers(y, "y")
    y = without_infinity(y, "y") if is_concrete(y) else jnp.where(jnp.isinf(y).any(), jnp.nan, y)
    if y.ndim != 1 or y.size == 0:
        raise ValueError(
            f"`y` must have shape (n,), not {y.shape}. For many samples use `jax.vmap`."
        )
    size = padded_length(y, 0)
    weights = with_rows_of(weights, labels_of(given, len(y)), "weights")
    weights = pad(as_weights(weights, len(y), "value"), size, 0)
    result = _expectile(to_jax(pad(y, size, 0)), weights, as_asymmetry(level))
    if is_concrete(result) and np.isnan(np.asarray(result)).any():
        warn("The expectile is NaN: `y` has no value with any weight.")
    return result


def as_asymmetry(level: Any) -> Asymmetry:
    return Asymmetry.of(as_share(level, "level"))


@compiled
def _loss(residual: Array, level: Asymmetry, *, power: int) -> Array:
    return level.loss(residual, power)


@compiled
def _expectile(y: Array, weights: Array, levels: Asymmetry) -> Array:
    weights = jnp.where(jnp.isnan(y), 0, weights)
    problem = Problem.of(jnp.zeros((0, len(y))), jnp.nan_to_num(y), weights, jnp.zeros(0))
    solve = jax.vmap(lambda pair: fit_expectile(problem, Asymmetry(*pair), None)[0])
    values = in_blocks(solve, jnp.stack(levels, -1).reshape(-1, 2), max(_AT_ONCE // len(y), 1))
    valid = (weights.sum() > 0) & (levels.above > 0)
    return jnp.where(valid, values.reshape(valid.shape), jnp.nan)

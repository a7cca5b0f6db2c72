"""Arithmetic that stays finite on degenerate input, and accurate beside wild values."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._runtime.arrays import Tree, epsilon


def contract(subscripts: str, *operands: Any) -> Array:
    """`einsum` at full precision. A GPU would otherwise round float32 operands to ten bits."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def ratio(numerator: Any, denominator: Any, otherwise: Any = 0.0) -> Array:
    """A quotient that is `otherwise`, with zero derivative, unless the denominator is positive."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), otherwise)


def root(square: Array) -> Array:
    """A square root whose derivative at zero is zero, as suits a distance."""
    zero = square <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, square)))


def nearest_zero(low: Array, high: Array) -> Array:
    """An origin for sums: the point from `low` to `high` that is nearest zero, or 0 if none is.

    It takes away a shared offset and keeps a constant exact. It also leaves no value larger than it
    was, so that a wild one cannot cost the others any digits, as it would if it set the origin.
    """
    return jax.lax.stop_gradient(jnp.where(low <= high, jnp.clip(0, low, high), 0))


def extent(values: Array, included: Bool[Array, "..."], axis: int = 0) -> tuple[Array, Array]:
    """The least and greatest included value, without derivatives. They cross if there is none."""
    values = jax.lax.stop_gradient(values)
    included = included.reshape(*included.shape, *[1] * (values.ndim - included.ndim))
    low = jnp.where(included, values, jnp.inf).min(axis)
    return low, jnp.where(included, values, -jnp.inf).max(axis)


def snapped(value: Array, target: Array, scale: Array) -> Array:
    """`target` where a sum of terms of size `scale` misses it only by rounding, and else `value`.

    Without this a plateau would fall on either side of a threshold at its own height. Derivatives
    are always those of `value`.
    """
    fixed, target, scale = jax.lax.stop_gradient((value, target, scale))
    return jnp.where(
        jnp.abs(fixed - target) <= 32 * epsilon() * scale, target + (value - fixed), value
    )


def weighted_mean(values: Float[Array, "n ..."], weights: Float[Array, " n"]) -> Array:
    """The mean over the first axis."""
    origin = nearest_zero(*extent(values, weights > 0))
    return origin + contract("n,n...->...", weights, values - origin[None]) / weights.sum()


def effective_size(weights: Float[Array, " n"]) -> Float[Array, ""]:
    """How many equal weights would give a mean as precise (Kish 1965)."""
    return ratio(weights.sum() ** 2, jnp.sum(weights**2))


def choose(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)

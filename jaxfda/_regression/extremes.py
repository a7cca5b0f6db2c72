"""A quantile function that goes on past its data, by extreme-value theory."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._math.arithmetic import ratio
from .._math.ordering import own_order
from .._runtime.arrays import as_working
from .._runtime.primitives import at

# Constants enter JAX as copies, since it remembers the precision in which it first met an array.
LOG_ODDS = np.linspace(-16, 16, 257)
_SHAPES = np.linspace(-1, 1, 81)
_CELLS = 8


class ExtendedLaw(NamedTuple):
    """Quantiles at `LOG_ODDS`: the data's own in the bulk, and generalised Pareto in both tails."""

    quantiles: Float[Array, " 257"]
    shapes: Float[Array, " 2"]
    """ξ for the lower and the upper tail: zero if exponential, 1/ν for Student's t."""

    @staticmethod
    def of(quantile: Callable[[Array], Array], count: Array) -> "ExtendedLaw":
        """Extend a quantile function that rests on `count` observations."""
        reach = jnp.minimum(25 / count, 0.15)
        chances = jax.nn.sigmoid(jnp.asarray(as_working(LOG_ODDS)))

        def tail(sign: Array) -> tuple[Array, Array]:
            def passed(chance: Array) -> Array:
                return sign * quantile(jnp.where(sign > 0, 1 - chance, chance))

            return _pareto_tail(passed, count, reach, chances)

        (lower, upper), shapes = jax.vmap(tail)(jnp.array([-1.0, 1.0]))
        ends = [chances < reach, chances[::-1] < reach]
        return ExtendedLaw(jnp.select(ends, [-lower, upper[::-1]], quantile(chances)), shapes)

    @staticmethod
    def of_sample(values: Float[Array, " n"], weights: Float[Array, " n"]) -> "ExtendedLaw":
        """The k-th of n values stands at k/(n + 1), the chance that a new one falls below it."""
        count = jnp.sum(weights > 0) * 1.0
        order = own_order([values, weights], weights > 0)
        shares = weights[order] * (count / weights.sum())
        places = (jnp.cumsum(shares) - shares / 2 + 0.5) / (count + 1)
        values = jnp.where(shares > 0, values[order], values[order[count.astype(int) - 1]])
        places = jnp.where(shares > 0, places, 2)
        return ExtendedLaw.of(lambda levels: jnp.interp(levels, places, values), count)

    def at(self, log_odds: Array) -> Array:
        """Quantiles, joined by lines in the log odds, which go on past both ends."""
        place = (log_odds - LOG_ODDS[0]) / (LOG_ODDS[1] - LOG_ODDS[0])
        left = jnp.clip(jnp.floor(place), 0, len(LOG_ODDS) - 2).astype(jnp.int32)
        low = at(self.quantiles, left)
        return low + (place - left) * (at(self.quantiles, left + 1) - low)


def _pareto_tail(
    passed: Callable[[Array], Array], count: Array, reach: Array, chances: Array
) -> tuple[Array, Array]:
    """The values passed with `chances` under `reach`, and the shape ξ.

    Under a generalised Pareto law, the value passed with chance p rises at the rate σ exp(ξ t) in
    t = log(reach / p). The rates between order statistics are nearly exponential (Beirlant et al.
    1999), which gives ξ a likelihood; its prior is N(0, 0.2²). The top 3√n values are used, but
    for the very greatest, which may be wild.
    """
    first = jnp.minimum(3 / jnp.sqrt(count), 0.3)
    last = jnp.minimum(2.5 / (count + 1), first / 2)
    edges = first * (last / first) ** np.linspace(0, 1, _CELLS + 1)
    depths, values = jnp.log(reach / edges), passed(jnp.append(edges, reach))
    middles, counts = (depths[1:] + depths[:-1]) / 2, -count * jnp.diff(edges)
    rates = jnp.maximum(jnp.diff(values[:-1]), 0) / jnp.diff(depths)

    def sigma(shape: Array) -> Array:
        return jnp.sum(counts * rates * jnp.exp(-shape * middles)) / counts.sum()

    shapes = jnp.asarray(as_working(_SHAPES))
    misfit = counts.sum() * jnp.log(jax.vmap(sigma)(shapes) + 1e-30)
    posterior = -misfit - shapes * jnp.sum(counts * middles) - (shapes / 0.2) ** 2 / 2
    shape = jnp.sum(shapes * jax.nn.softmax(posterior))
    depth = jnp.log(reach / chances)
    growth = ratio(jnp.abs(jnp.expm1(shape * depth)), jnp.abs(shape), depth)
    return values[-1] + sigma(shape) * growth, shape

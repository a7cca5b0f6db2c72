"""A curve as straight segments, and the share of each that lies above a threshold."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._runtime.arrays import epsilon
from .._runtime.primitives import shifted


class Segments(NamedTuple):
    """Each runs from `start` to `end` in time `weights`. Those of zero weight mean nothing."""

    start: Float[Array, " K"]
    end: Float[Array, " K"]
    weights: Float[Array, " K"]

    @staticmethod
    def through(knots: Array, weights: Array, linear: bool) -> "Segments":
        return Segments(shifted(knots, 1, knots[0]) if linear else knots, knots, weights)

    def ordered(self) -> tuple[Array, Array]:
        """The lower and the upper end of each."""
        rising = self.start < self.end
        return jnp.where(rising, self.start, self.end), jnp.where(rising, self.end, self.start)

    def scaled(self, factor: Array | float) -> "Segments":
        return Segments(factor * self.start, factor * self.end, self.weights)

    def extent(self) -> tuple[Array, Array]:
        """The least and the greatest value, or zeros if no time was observed."""
        (low, high), used = self.ordered(), self.weights > 0
        low, high = low.min(where=used, initial=jnp.inf), high.max(where=used, initial=-jnp.inf)
        return jnp.where(low <= high, low, 0), jnp.where(low <= high, high, 0)


def share_above(segments: Segments, threshold: Array, strictly: bool = False) -> Array:
    """The share of each segment at or above a threshold. Their weighted sum is eq. 13."""
    low, high = segments.ordered()
    crosses = (low < threshold) & (threshold <= high)
    ramp = jnp.where(crosses, high - threshold, 0) / jnp.where(crosses, high - low, 1)
    whole = (threshold <= low) & (threshold < high) if strictly else threshold <= low
    return jnp.where(whole, 1, ramp)


def soft_share_above(segments: Segments, threshold: Array, temperature: Array) -> Array:
    """The mean of sigmoid((y − threshold) / temperature) along each segment, in closed form."""
    start, end = ((y - threshold) * (1 / temperature) for y in (segments.start, segments.end))
    rise = end - start
    short = jnp.abs(rise) < 5 * epsilon() ** 0.2

    def softplus_parts(x: Array) -> tuple[Array, Array]:
        return jnp.where(x >= 0, x, 0), jnp.log1p(jnp.exp(jnp.where(x >= 0, -x, x)))

    # Differencing the linear part by itself keeps the result exact far above the threshold.
    (line_start, bend_start), (line_end, bend_end) = softplus_parts(start), softplus_parts(end)
    quotient = ((line_end - line_start) + (bend_end - bend_start)) / jnp.where(short, 1, rise)
    # On a short segment that quotient cancels, and a Taylor series about the middle takes over.
    middle = jax.nn.sigmoid((start + end) / 2)
    series = middle + jnp.where(short, rise, 0) ** 2 / 24 * middle * (1 - middle) * (1 - 2 * middle)
    return jnp.where(short, series, quotient)


def mean_excess(segments: Segments, threshold: Array) -> Array:
    """The mean of max(y − threshold, 0) along each segment."""
    low, high = (y - threshold for y in segments.ordered())
    return share_above(segments, threshold) * (jnp.where(low >= 0, low, 0) + high) / 2


def soft_mean_excess(segments: Segments, threshold: Array, temperature: Array) -> Array:
    """The mean of temperature × softplus((y − threshold) / temperature) along each segment."""
    start, end = ((y - threshold) * (1 / temperature) for y in (segments.start, segments.end))
    rise, middle = end - start, (start + end) / 2
    short = jnp.abs(rise) < 5 * epsilon() ** 0.2

    def bend(x: Array) -> Array:
        """The integral of softplus − max(·, 0) up to x, by the dilogarithm's Bernoulli series."""
        w = jnp.log1p(jnp.exp(jnp.where(x >= 0, -x, x)))
        odd = jnp.array([1 / 526901760, -1 / 10886400, 1 / 211680, -1 / 3600, 1 / 36, 1])
        tail = w * jnp.polyval(odd, w**2) + w**2 / 4
        return jnp.where(x >= 0, jnp.pi**2 / 6 - tail, tail)

    bent = (bend(end) - bend(start)) / jnp.where(short, 1, rise)
    slope = jax.nn.sigmoid(middle)
    series = jax.nn.softplus(middle) + jnp.where(short, rise, 0) ** 2 / 24 * slope * (1 - slope)
    hard = mean_excess(segments, threshold)
    return jnp.where(short, temperature * series, hard + temperature * bent)

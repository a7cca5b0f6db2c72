"""The kinds of distribution that an `Exceedance` can hold.

A law's arrays have a row for each curve, or one shared row. Its methods are written for one curve.
"""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.arrays import AnyArray, view
from .._numerics.chunks import in_blocks
from .._numerics.linear import ratio
from .._numerics.ordering import at, count_below, shifted
from .._numerics.padding import pad, padded_length
from .._numerics.records import Record
from .inversion import binned_quantiles, exact_quantiles, smooth_quantiles
from .segments import Segments, share_above, soft_share_above

# Up to this many knots, sorting them is as quick as binning them.
_MOST_SORTED = 256


class Law(Record, abc.ABC):
    @abc.abstractmethod
    def segments(self) -> Segments: ...

    @abc.abstractmethod
    def quantile(self, levels: Float[Array, " m"]) -> Float[Array, " m"]: ...

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of knots."""

    def padded(self) -> Self:
        """The same laws with a standard number of knots, where that saves compilations."""
        return self

    def tabulate(self, levels: Float[Array, " m"]) -> Float[Array, " m"]:
        """`quantile`, or a close and quicker stand-in for when levels are many."""
        return self.quantile(levels)

    def above(self, thresholds: Float[Array, " m"], strictly: bool = False) -> Float[Array, " m"]:
        """The weight at or above each threshold."""
        segments = self.segments()
        weight = in_blocks(
            lambda u: jnp.sum(segments.weights * share_above(segments, u[:, None], strictly), -1),
            thresholds,
        )
        # Below the curve it must be the total exactly, whatever the order of summation.
        low, _ = segments.extent()
        whole = thresholds < low if strictly else thresholds <= low
        total = segments.weights.sum()
        return jnp.where(whole | (weight > total), total, weight)

    def support(self) -> tuple[Array, Array]:
        return self.segments().extent()

    def spread(self) -> Array:
        low, high = self.segments().extent()
        return high - low


class Piecewise(Law):
    """Readings joined by lines, or each standing for a stretch of its own."""

    knots: Float[Array, "n K"]
    weights: Float[Array, "#n K"]
    """The time spent on the way to each knot if `linear`, and otherwise at it."""
    linear: bool = eqx.field(static=True)

    @property
    def width(self) -> int:
        return self.knots.shape[-1]

    def padded(self) -> "Piecewise":
        length = padded_length(self.knots, 1)
        return Piecewise(
            pad(self.knots, length, axis=1), pad(self.weights, length, 0, axis=1), self.linear
        )

    def segments(self) -> Segments:
        return Segments.through(self.knots, self.weights, self.linear)

    def quantile(self, levels: Array) -> Array:
        return exact_quantiles(self.knots, self.weights, levels, self.linear)

    def tabulate(self, levels: Array) -> Array:
        if self.linear and self.width > _MOST_SORTED:
            return binned_quantiles(self.knots, self.weights, levels)
        return self.quantile(levels)


class Soft(Law):
    """A piecewise law blurred by logistic noise whose scale is the temperature."""

    hard: Piecewise
    temperature: Float[Array, " #n"]

    @property
    def width(self) -> int:
        return self.hard.width

    def padded(self) -> "Soft":
        return Soft(self.hard.padded(), self.temperature)

    def segments(self) -> Segments:
        return self.hard.segments()

    def quantile(self, levels: Array) -> Array:
        return smooth_quantiles(self.segments(), self.temperature, levels)

    def above(self, thresholds: Array, strictly: bool = False) -> Array:
        segments = self.segments()
        finite = jnp.isfinite(thresholds)

        def weight(u: Array) -> Array:
            return jnp.sum(
                segments.weights * soft_share_above(segments, u[:, None], self.temperature), -1
            )

        total = segments.weights.sum()
        inside = in_blocks(weight, jnp.where(finite, thresholds, 0))
        return jnp.where(
            finite & (inside <= total), inside, jnp.where(thresholds == jnp.inf, 0, total)
        )

    def support(self) -> tuple[Array, Array]:
        return jnp.array(-jnp.inf), jnp.array(jnp.inf)

    def spread(self) -> Array:
        return super().spread() + 4 * self.temperature


class Table(Law):
    """Quantiles at given levels, joined by lines, and constant beyond the first and last."""

    quantiles: Float[Array, "n m"]
    levels: Float[Array, "1 m"]

    @property
    def width(self) -> int:
        return self.quantiles.shape[-1]

    def segments(self) -> Segments:
        levels = jnp.concatenate([jnp.zeros(1), self.levels, jnp.ones(1)])
        return Segments.through(
            jnp.append(self.quantiles, self.quantiles[-1]), jnp.diff(levels), True
        )

    def quantile(self, levels: Array) -> Array:
        upper = count_below(self.levels, jax.lax.stop_gradient(levels))
        step = at(self.levels, upper) - at(self.levels, upper - 1)
        high = at(self.quantiles, upper)
        return high - ratio(at(self.levels, upper) - levels, step) * (
            high - at(self.quantiles, upper - 1)
        )


def level_weights(levels: Float[Array, " m"]) -> Float[Array, " m"]:
    """The share of [0, 1] nearest each level: the midpoint rule, or the trapezoid rule if the ends
    are levels.
    """
    return (shifted(levels, -1, 2 - levels[-1]) - shifted(levels, 1, -levels[0])) / 2


def stored_levels(law: Law) -> Float[AnyArray, " m"] | None:
    return view(law.levels)[0] if isinstance(law, Table) else None

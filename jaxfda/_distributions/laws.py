"""The kinds of distribution that an `Exceedance` can hold.

A law's arrays have a row for each curve, or one shared row. Its methods are written for one curve.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._math.arithmetic import nearest_zero, ratio
from .._math.ordering import count_below
from .._runtime.arrays import AnyArray, epsilon, take
from .._runtime.chunks import in_blocks
from .._runtime.primitives import at, shifted, sort
from .inversion import exact_quantiles, quantile_breaks
from .segments import Segments, mean_excess, share_above, soft_mean_excess, soft_share_above
from .soft_inversion import smooth_quantiles

_SOFT_JUMPS = 256


class Law(eqx.Module):
    """The distribution of the values that a curve takes."""

    @abc.abstractmethod
    def segments(self) -> Segments: ...

    @abc.abstractmethod
    def quantile(self, levels: Float[Array, " m"]) -> Float[Array, " m"]: ...

    @abc.abstractmethod
    def breaks(self) -> Float[Array, " B"]:
        """Levels, in any order, between which the quantile function is a straight line."""

    @abc.abstractmethod
    def mirrored(self) -> "Law":
        """The law of the negated values."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of knots."""

    def above(self, thresholds: Float[Array, " m"], strictly: bool = False) -> Float[Array, " m"]:
        """The weight at or above each threshold."""
        segments = self.segments()
        weight = in_blocks(
            jax.vmap(lambda u: jnp.sum(segments.weights * share_above(segments, u, strictly))),
            thresholds,
        )
        # Below the curve it must be the total exactly, whatever the order of summation.
        low, _ = segments.extent()
        beneath = thresholds < low if strictly else thresholds <= low
        total = segments.weights.sum()
        return jnp.where(beneath | (weight > total), total, weight)

    def mean(self) -> Float[Array, ""]:
        start, end, weights = segments = self.segments()
        origin = nearest_zero(*segments.extent())
        return origin + _average((start - origin) + (end - origin), weights) / 2

    def excess(self, threshold: Float[Array, ""], sign: float = 1) -> Float[Array, ""]:
        """The mean amount by which values pass a threshold; or, for a `sign` of −1, fall short."""
        segments = self.segments().scaled(sign)
        return _average(self.excesses(segments, sign * threshold), segments.weights)

    def excesses(self, segments: Segments, threshold: Array) -> Float[Array, " K"]:
        return mean_excess(segments, threshold)

    def support(self) -> tuple[Array, Array]:
        return self.segments().extent()

    def spread(self) -> Array:
        low, high = self.segments().extent()
        return high - low


def _average(values: Array, weights: Array) -> Array:
    return ratio(jnp.sum(weights * jnp.where(weights > 0, values, 0)), weights.sum())


class Piecewise(Law):
    """Readings joined by lines, or each standing for a stretch of its own."""

    knots: Float[Array, "n K"]
    weights: Float[Array, "#n K"]
    """The time spent on the way to each knot if `linear`, and otherwise at it."""
    linear: bool = eqx.field(static=True)

    @property
    def width(self) -> int:
        return self.knots.shape[-1]

    def segments(self) -> Segments:
        return Segments.through(self.knots, self.weights, self.linear)

    def quantile(self, levels: Array) -> Array:
        return exact_quantiles(self.knots, self.weights, levels, self.linear)

    def breaks(self) -> Array:
        return quantile_breaks(self.knots, self.weights, self.linear)

    def mirrored(self) -> "Piecewise":
        return Piecewise(-self.knots, self.weights, self.linear)


class Soft(Law):
    """A piecewise law blurred by logistic noise whose scale is the temperature."""

    hard: Piecewise
    temperature: Float[Array, " #n"]

    @property
    def width(self) -> int:
        return self.hard.width

    def segments(self) -> Segments:
        return self.hard.segments()

    def quantile(self, levels: Array) -> Array:
        return smooth_quantiles(self.segments(), self.temperature, levels)

    def breaks(self) -> Array:
        """It is never straight, but is nearly so away from its tails and the hard law's jumps."""
        hard = jax.lax.stop_gradient(self.hard)
        breaks = sort(hard.breaks())
        middles = hard.quantile((breaks + shifted(breaks, 1, 0)) / 2)
        widest = jax.lax.top_k(
            jnp.diff(middles, append=middles[-1:]), min(len(breaks), _SOFT_JUMPS)
        )[1]
        return jnp.concatenate([graded_levels(), breaks[widest]])

    def mirrored(self) -> "Soft":
        return Soft(self.hard.mirrored(), self.temperature)

    def above(self, thresholds: Array, strictly: bool = False) -> Array:
        segments = self.segments()
        finite = jnp.isfinite(thresholds)

        def weight(u: Array) -> Array:
            return jnp.sum(segments.weights * soft_share_above(segments, u, self.temperature))

        total = segments.weights.sum()
        inside = in_blocks(jax.vmap(weight), jnp.where(finite, thresholds, 0))
        return jnp.where(
            finite & (inside <= total), inside, jnp.where(thresholds == jnp.inf, 0, total)
        )

    def excesses(self, segments: Segments, threshold: Array) -> Array:
        return soft_mean_excess(segments, threshold, self.temperature)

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

    def breaks(self) -> Array:
        return self.levels

    def mirrored(self) -> "Table":
        return Table(-self.quantiles[::-1], 1 - self.levels[::-1])


class Observed(NamedTuple):
    duration: Float[AnyArray, " n"]
    coverage: Float[AnyArray, " n"]


class Distribution(NamedTuple):
    """What the estimators see of one curve's exceedance, or of a chunk of them."""

    law: Law
    duration: Float[Array, "*n"]
    """NaN if the curve has no observed time."""

    def finite(self) -> "Distribution":
        """A missing curve is computed on ones, so that its NaN cannot reach a shared gradient."""
        return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 1, x), self)


class Cells(NamedTuple):
    """Intervals of levels, on each of which some quantile functions are straight.

    Two Gauss–Legendre nodes in each integrate their squares and products exactly.
    """

    edges: Float[Array, " C+1"]

    @staticmethod
    def between(*breaks: Array, stop: float = 1) -> "Cells":
        edges = sort(jnp.concatenate([jnp.array([0.0, stop]), *breaks]))
        return Cells(jnp.where(edges < stop, edges, stop))

    def nodes(self, origin: Array | float = 0.0) -> Float[Array, "2 C"]:
        shares = 0.5 + np.array([[-1], [1]]) / 12**0.5
        return (self.edges[:-1] - origin)[None] + jnp.diff(self.edges)[None] * shares

    def quantiles(self, law: Law) -> Float[Array, "2 C"]:
        # A soft law is infinite at both ends, where only a cell of no width can have its nodes.
        inside = jnp.clip(self.nodes(), 1e-30, 1 - epsilon() / 2)
        return law.quantile(inside.ravel()).reshape(2, -1)

    def integrals(self, values: Float[Array, "2 C"]) -> Float[Array, " C"]:
        return jnp.diff(self.edges) * (values[0] + values[1]) / 2


def midpoints(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def graded_levels() -> np.ndarray:
    """200 equally spaced levels, and ever closer ones out to a hundred-thousandth from each end.

    A day's last minutes above a level lie beyond the last of the 200.
    """
    tail = np.r_[
        0.0025 / 1.32 ** np.arange(1, 21), 0.0032, 0.004, 0.005, 0.0062, 0.009, 0.0106, 0.0148
    ]
    return np.sort(np.r_[tail, midpoints(200), 1 - tail])


def level_weights(levels: Float[Array, " m"]) -> Float[Array, " m"]:
    """The share of [0, 1] nearest each level: the midpoint rule, or the trapezoid rule if the ends
    are levels.
    """
    return (shifted(levels, -1, 2 - levels[-1]) - shifted(levels, 1, -levels[0])) / 2


def stored_levels(law: Law) -> Float[AnyArray, " m"] | None:
    return take(law.levels, 0) if isinstance(law, Table) else None

"""Bring curves to one grid by joining their readings with lines."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.messages import has_nan, missing, refuse
from .._math.arithmetic import ratio
from .._math.ordering import bisect, positions
from .._runtime.arrays import epsilon, where
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled_if_traced, either
from .._runtime.precise import Precise
from .._runtime.primitives import at, count_true
from .._runtime.sizes import pad, padded_length, trim
from .curves import Curves
from .sampling import Curve, Sampling

# A curve that covers less of the grid than this would be mostly invented.
_LEAST_COVERED = 0.5


def common_grid(curves: Curves) -> Precise:
    """The curves' own times if they share them, or else equal steps over their joint span."""
    length = curves.values.shape[1]
    times = curves.sampling.times[:, :length]
    if curves.sampling.is_shared and not len(missing(times.value)):
        return times[0]
    return joint_grid(curves.sampling, min(length, 256))


def joint_grid(sampling: Sampling, count: int) -> Precise:
    """Equal steps from the earliest reading of any curve to the latest."""
    (first, last), real = sampling.ends(), sampling.span[:, None] > 0
    earliest = where(real, first.value, np.inf).argmin(0) % first.shape[0]
    final = where(real, last.value, -np.inf).argmax(0) % last.shape[0]
    return Precise.linspace(first[earliest], last[final], count)[0]


def align(curves: Curves, grid: Precise) -> Float[Array, "n G"]:
    """Values at the grid's times, held level past a curve's ends; NaN if it misses most of them."""
    return _align(curves.values, curves.sampling, grid)


def align_new(curves: Curves, grid: Precise) -> Float[Array, "n G"]:
    """`align` to the training curves' grid, refusing curves that it would cut short."""
    values, (first, last) = align(curves, grid), curves.sampling.ends()
    span, interval = grid[-1] - grid[0], curves.sampling.interval[:, None]
    overruns = [
        (x > 0.75 * interval) & (x > max(0.75 / (grid.shape[0] - 1), 0.01) * span)
        for x in (grid[0] - first, last - grid[-1])
    ]
    return refuse(
        values,
        # A curve that misses most of the grid is NaN already.
        (overruns[0] | overruns[1])[:, 0] & ~has_nan(values),
        lambda rows: (
            f"The times of {curves.labels.name(rows)} run past those of the training curves, "
            f"{grid.value[0]:.10g} to {grid.value[-1]:.10g}. Keep the readings that you mean, and "
            "give them times in that range."
        ),
    )


@compiled_if_traced
def _align(values: Array, sampling: Sampling, grid: Precise) -> Float[Array, "n G"]:
    (count,) = grid.shape

    def interpolated() -> Array:
        size = padded_length(values, 1, count)
        curves = Curve(pad(values, sampling.length, np.nan, axis=1), sampling)
        targets = grid.map(lambda part: pad(part, size))
        found = map_rows(_interpolate, curves, targets, cost=2 * (sampling.length + size))
        return trim(found, count, axis=1)

    if values.shape[1] != count:
        return interpolated()
    # A regular grid that was rebuilt from its ends differs from the original by rounding.
    near = abs(sampling.times[:, :count] - grid[None]) <= 2 * epsilon() * sampling.span[:, None]
    return either(near & sampling.present[:, :count], lambda: values, interpolated)


def _interpolate(curve: Curve, grid: Precise) -> Array:
    lines = Interpolation.onto(grid, curve.sampling)
    return jnp.where(lines.covers(curve), lines(jnp.nan_to_num(curve.values)), jnp.nan)


class Interpolation(NamedTuple):
    """For each of G times, the entries on either side of it and how far it lies between them."""

    left: Int[Array, " G"]
    right: Int[Array, " G"]
    progress: Float[Array, " G"]
    enough: Bool[Array, ""]
    """Whether the entries cover enough of those times."""

    @staticmethod
    def onto(grid: Precise, sampling: Sampling) -> "Interpolation":
        """From one curve's readings to a grid."""
        order, count = positions(sampling.present), count_true(sampling.present)
        times = sampling.times.at(order)
        after = bisect(lambda k: (k < count) & (times.at(k) - grid <= 0), len(order), grid.shape)
        left, right = jnp.maximum(after - 1, 0), jnp.minimum(after, count - 1)
        progress = jnp.nan_to_num(ratio(grid - times.at(left), times.at(right) - times.at(left)))
        span = grid[-1] - grid[0]
        covered = jnp.minimum(times.at(count - 1) - grid[0], span)
        covered -= jnp.maximum(times[0] - grid[0], 0)
        covered -= sampling.span - sampling.elapsed.sum()  # Gaps are crossed, but not observed.
        enough = (count > 0) & (covered >= _LEAST_COVERED * span)
        return Interpolation(at(order, left), at(order, right), progress, enough)

    def covers(self, curve: Curve) -> Bool[Array, ""]:
        return self.enough & ~jnp.any(curve.sampling.present & jnp.isnan(curve.values))

    def __call__(self, values: Float[Array, "... N"]) -> Float[Array, "... G"]:
        low = at(values, self.left)
        return low + jnp.broadcast_to(self.progress, low.shape) * (at(values, self.right) - low)

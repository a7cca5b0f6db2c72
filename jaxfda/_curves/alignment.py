"""Bring curves to one grid by joining their readings with lines."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import epsilon, is_concrete, numpy_for, view
from .._numerics.checks import flagged
from .._numerics.chunks import map_rows
from .._numerics.linear import ratio
from .._numerics.ordering import at, bisect, positions
from .._numerics.padding import has_nan, pad, padded_length, trim
from .._numerics.precise import Precise
from .._numerics.staging import everywhere, shortcut, staged
from .batch import equally_spaced
from .curves import Curves
from .sampling import Sampling

# A curve that covers less of the grid than this would be mostly invented.
LEAST_COVERED = 0.5


def common_grid(sampling: Sampling) -> Precise:
    """The curves' own times if they share them, or else equal steps over their joint span. Shape
    `(N,)`.
    """
    times = sampling.times
    if times.shape[0] == 1 and not (is_concrete(times) and np.isnan(times.value).any()):
        return times.map(lambda part: view(part)[0])
    return joint_grid(sampling, min(times.shape[1], 256))


def joint_grid(sampling: Sampling, count: int) -> Precise:
    """Equal steps from the earliest reading of any curve to the latest."""
    xp = numpy_for(sampling)
    ends = equally_spaced(sampling, 2).times.map(xp.asarray)
    elapsed = xp.where(xp.asarray(sampling.span)[:, None] > 0, ends.value, np.nan)
    rows = (
        xp.argmin(xp.nan_to_num(elapsed[:, 0], nan=np.inf)),
        xp.argmax(xp.nan_to_num(elapsed[:, 1], nan=-np.inf)),
    )
    joint = ends.map(lambda part: xp.stack([part[rows[0], 0], part[rows[1], 1]])[None])
    whole = sampling._replace(times=joint, present=np.ones((1, 2), bool))
    return equally_spaced(whole, count).times.map(lambda part: view(part)[0])


def align_new(curves: Curves, grid: Precise) -> Float[Array, "n G"]:
    """`align` to the training curves' grid, refusing curves that it would cut short."""
    values, sampling = align(curves.values, curves.sampling, grid), curves.sampling
    xp = numpy_for((sampling, grid))
    ends, grid = equally_spaced(sampling, 2).times.map(xp.asarray), grid.map(xp.asarray)
    span = grid[-1] - grid[0]
    overrun = xp.maximum(grid[0] - ends[:, 0], ends[:, 1] - grid[-1])
    spacing = xp.maximum(xp.asarray(sampling.interval), span / (grid.shape[0] - 1))
    longer = overrun > xp.maximum(0.75 * spacing, 0.01 * span)
    if is_concrete(longer) and not longer.any():
        return values
    cut = longer & ~has_nan(values)  # A curve that misses most of the grid is NaN already.
    if len(culprits := flagged(cut)):
        raise ValueError(
            f"The times of {curves.labels.name(culprits)} run past those of the training curves, "
            f"{grid.value[0]:.10g} to {grid.value[-1]:.10g}. Keep the readings that you mean, and "
            "give them times in that range."
        )
    return values if is_concrete(cut) else jnp.where(cut[:, None], jnp.nan, values)


@staged
def align(values: Array, sampling: Sampling, grid: Precise) -> Float[Array, "n G"]:
    """Values at the grid's times, held level past a curve's ends. A curve that misses most of it is
    NaN.
    """

    def interpolated() -> Array:
        length, count = padded_length(values, 1), grid.shape[0]
        size = padded_length(grid.parts[0], 0) if is_concrete(values) else count
        rows = pad(values, length, np.nan, axis=1), sampling.padded(length)
        targets = grid.map(lambda part: pad(part, size))
        return trim(
            map_rows(_interpolate, rows, targets, cost=4 * (length + size), internal=True),
            count,
            axis=1,
        )

    if sampling.times.shape[1:] != grid.shape:
        return interpolated()
    # A regular grid that was rebuilt from its ends differs from the original by rounding.
    apart = abs(sampling.times.map(view) - grid.map(view)[None])
    same = everywhere(apart <= 2 * epsilon() * view(sampling.span)[:, None]) & everywhere(
        sampling.present
    )
    return shortcut(same, lambda: values, interpolated, len(values))


def _interpolate(row: tuple[Array, Sampling], grid: Precise) -> Array:
    values, sampling = row
    order, count = positions(sampling.present), sampling.present.sum()
    times = sampling.times.map(lambda part: at(part, order))
    after = bisect(
        lambda k: (k < count) & (times.map(lambda part: at(part, k)) - grid <= 0),
        len(order),
        grid.shape,
    )
    left, right = jnp.maximum(after - 1, 0), jnp.minimum(after, count - 1)
    progress = jnp.nan_to_num(ratio(grid - times[left], times[right] - times[left]))
    low, high = (at(jnp.nan_to_num(values), order[index]) for index in (left, right))
    span = grid[-1] - grid[0]
    covered = jnp.minimum(times[count - 1] - grid[0], span) - jnp.maximum(times[0] - grid[0], 0)
    # Lines are drawn across gaps, but that time was not observed.
    covered -= sampling.span - sampling.lead.sum()
    usable = (
        (count > 0)
        & (covered >= LEAST_COVERED * span)
        & ~jnp.any(sampling.present & jnp.isnan(values))
    )
    return jnp.where(usable, low + progress * (high - low), jnp.nan)

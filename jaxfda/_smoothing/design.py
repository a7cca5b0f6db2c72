"""What the times of a sample's readings allow: its range, its grid, and whether it is dense."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._data.curves import Curves
from .._data.sampling import Sampling
from .._math.arithmetic import extent
from .._runtime.arrays import AnyArray, known, where
from .._runtime.chunks import map_rows
from .._runtime.precise import Precise
from .._runtime.primitives import shifted
from .dense import grid_size
from .grids import locate, place

# Lines may stand in for a curve across this share of the grid, and half as much at either end.
_WIDEST_HOLE = 0.1
# A dense sample is estimated from its complete curves alone, so they must be nearly all.
_LEAST_COMPLETE = 0.9


def sample_range(sampling: Sampling) -> tuple[Precise, Precise]:
    """The earliest and latest time of any reading, `(1, 1)`, be it a curve's only one."""
    (first, last), observed = sampling.ends(), sampling.present.any(1)[:, None]
    origin = first[observed.argmax(0)]  # Traced times are exact only in their differences.
    earliest = where(observed, first - origin, np.inf).argmin(0)
    return first[earliest], last[where(observed, last - origin, -np.inf).argmax(0)]


def dense_grid(curves: Curves) -> Precise:
    """The readings' own times if the curves mostly share them, and otherwise equal steps."""
    sampling, most = curves.sampling, curves.values.shape[1]
    first, last = sample_range(sampling)
    if (seen := known(sampling)) is not None:
        present = seen.present.any(0, keepdims=True) if seen.is_shared else seen.present
        times, most = np.unique(seen.times.value[present]), int(seen.distinct().sum(1).max())
        if len(times) <= 2 * most:
            return Precise.of(times)
    elif sampling.is_shared:
        # Times outside the range cannot be dropped while tracing, so they move to its ends.
        times = sampling.times[:, :most]
        early, inside = times - first < 0, times - last <= 0
        parts = zip(first.parts, times.parts, last.parts, strict=True)
        return Precise(tuple(where(early, a, where(inside, t, b))[0] for a, t, b in parts))
    return Precise.linspace(first, last, grid_size(most))[0]


def is_complete(sampling: Sampling, grid: Precise) -> Bool[AnyArray, " #n"]:
    """Whether each curve has readings at all of the grid's times, or leaves no wide hole in it."""
    return map_rows(
        _is_complete, (sampling.times, sampling.present), grid, cost=4 * sampling.length
    )


def is_dense(sampling: Sampling, grid: Precise) -> Bool[AnyArray, ""]:
    """Whether nearly all of the curves that have readings are complete."""
    return is_complete(sampling, grid).sum() >= _LEAST_COMPLETE * sampling.present.any(1).sum()


def _is_complete(row: tuple[Precise, Array], grid: Precise) -> Array:
    times, present = row
    ranks = jnp.cumsum(jnp.pad(grid[1:] - grid[:-1] > 0, (1, 0)), dtype=float)
    rank = locate(times, grid)(ranks)
    reached = jax.lax.cummax(jnp.where(present, rank, jnp.where(present, rank, jnp.inf).min()))
    hole = jnp.max(reached - shifted(reached, 1, reached[0]))
    # Ends are judged in time, since one late reading adds little to the grid but much to the range.
    first, last = extent(place(times, grid), present)
    spanning = 2 * jnp.maximum(first, 1 - last) <= _WIDEST_HOLE
    return spanning & (hole <= 1.001 * jnp.maximum(_WIDEST_HOLE * ranks[-1], 1))

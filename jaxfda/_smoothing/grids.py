"""The times at which fitted curves are given."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import as_count, check_size
from .._checks.messages import flagged
from .._data.alignment import Interpolation
from .._data.curves import Curves
from .._data.sampling import Sampling, span_of
from .._data.times import as_times
from .._runtime.arrays import AnyArray, as_working, held_constant
from .._runtime.chunks import map_rows
from .._runtime.precise import Precise
from .._runtime.primitives import shifted
from .._runtime.sizes import pad, padded_length


def is_count(grid: Any) -> bool:
    return isinstance(grid, numbers.Number) and not isinstance(grid, np.timedelta64)


def as_grid(grid: Any, curves: Curves, count: int) -> tuple[Precise, Float[AnyArray, " #n"]]:
    """The times at which to fit `count` curves, in order, and their median spacing."""
    unit = curves.time_unit
    times = None if is_count(grid) else as_times(grid, "grid", unit, digits=unit is not None)[0]
    length = as_count(grid, "grid", 2) if times is None else times.size
    check_size((count, length), "The fitted curves", "Use a coarser `grid`.")
    if times is None:
        first, last = curves.sampling.ends()
        return Precise.linspace(first, last, length), (last - first)[:, 0] / (length - 1)
    if times.ndim != 1 or length == 0:
        raise ValueError(f"`grid` must be a count or a list of times, but has shape {times.shape}.")
    if len(flagged(~(abs(times) < np.inf))):
        raise ValueError("`grid` must hold finite times.")
    times = held_constant(times[times.argsort()])
    return Precise.of(times[None]), _median_step(times[1:] - times[:-1])


def _median_step(steps: Float[AnyArray, " steps"]) -> Float[AnyArray, " 1"]:
    steps = steps if len(steps) else np.full(1, np.nan)
    middle = steps[steps.argsort()[(len(steps) - 1) // 2 : len(steps) // 2 + 1]]
    return as_working(middle.mean(keepdims=True))


def grid_sampling(row: tuple[Precise, Array, Array]) -> Sampling:
    """A fit on a grid inherits its gaps from the readings, whatever the grid's own spacing."""
    times, stretch, spacing = row
    present = stretch > 0
    starts = present & (stretch != shifted(stretch, 1, 0))
    elapsed = jnp.where(present & ~starts, times - times.map(lambda x: shifted(x, 1, 0)), 0)
    return Sampling(
        times=Precise(()),
        present=present,
        starts=starts,
        elapsed=elapsed,
        step=jnp.where(starts, jnp.nan_to_num(spacing), elapsed),
        hole=jnp.zeros(len(present), jnp.int8),
        spacing=spacing,
        interval=spacing,
        jitter=jnp.zeros(()),
        span=span_of(times, present),
        margins=jnp.zeros(2),
    )


def unbroken_sampling(times: Precise, present: Bool[AnyArray, "1 G"]) -> Sampling:
    """The sampling of curves that are known all the way between shared `times`."""
    size, spacing = padded_length(present, 1), _median_step(times[0, 1:] - times[0, :-1])
    times = times.map(lambda part: pad(part, size, np.nan, axis=1))
    stretch = pad(present, size, False, axis=1).astype(np.int32)
    sampling = map_rows(grid_sampling, (times, stretch, spacing), cost=size)
    return sampling._replace(times=times, margins=(spacing / 2)[:, None].repeat(2, 1))


def place(times: Precise, grid: Precise) -> Float[Array, "*n N"]:
    """How far each time lies along a grid, from 0 at its start to 1 at its end; 0 if it is NaN."""
    return jnp.nan_to_num((times - grid[0]) / (grid[-1] - grid[0]))


def locate(times: Precise, grid: Precise) -> Interpolation:
    """From a grid, which need not be regular, to other times."""
    (size,) = grid.shape
    index = jnp.interp(place(times, grid), place(grid, grid), jnp.arange(size, dtype=float))
    return _between_entries(index, size)


def locate_evenly(times: Precise, grid: Precise, size: int) -> Interpolation:
    """From `size` equal steps over a grid's range to other times."""
    return _between_entries(place(times, grid) * (size - 1), size)


def _between_entries(index: Float[Array, "*n N"], size: int) -> Interpolation:
    """From a grid of `size` entries to fractional positions in it."""
    cell = jnp.clip(index, 0, size - 1).astype(jnp.int32)
    enough = jnp.ones(index.shape[:-1], bool)
    return Interpolation(cell, cell + 1, jnp.clip(index - cell, 0, 1), enough)

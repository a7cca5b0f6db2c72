"""The usual value at each time of the day or year, or a quantile of the values there."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import as_count, as_levels, as_scalar, check_size
from .._checks.types import Numbers
from .._data.curves import Curves, as_curves
from .._data.difference import leeway
from .._data.labels import Labels
from .._data.readings import sampling_at
from .._data.sampling import Sampling, find_gaps
from .._math.arithmetic import extent, nearest_zero, ratio, snapped
from .._math.selection import order_statistics
from .._runtime.arrays import AnyArray, as_working, known, on_host, take, to_jax, where
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled
from .._runtime.primitives import at, count_true, running_count
from .._runtime.sizes import padded_length

# Hyndman and Fan's (1996) types 7 and 8, by their plotting positions (k − a) / (n + 1 − 2a).
_METHODS = {"linear": 1.0, "median_unbiased": 1 / 3}


def climatology(
    curves: Curves, level: Numbers | None = None, *, window: int = 5, method: str = "linear"
) -> Curves:
    """At each time, the mean or a quantile of all curves' readings in a window centred there.

    Subtract it from the curves for anomalies, or for a threshold that follows the seasons. Where
    one period runs straight into the next, so does the window: that of 1 January takes in the end
    of December. At other ends, and at missing readings, it holds fewer.

    Args:
        curves: Curves that have their times in common, such as the years of a record.
        level: From 0 to 1, for a quantile; by default the mean.
        window: How many successive times to pool, an odd number.
        method: The quantile's definition, as in NumPy: `"linear"`, the default there and in R, or
            `"median_unbiased"`, which climate indices use.

    Returns:
        One curve, at every time at which some curve has a reading.

    Examples:
        >>> years = fda.Curves.from_grid([[0, 2, 4, 6], [2, 4, 6, 12]])
        >>> print(fda.climatology(years, window=3).values)
        [[2.    3.    5.667 7.   ]]
    """
    curves, window = as_curves(curves), as_count(window, "window", 1)
    if window % 2 == 0:
        raise ValueError(f"`window` must be odd, so that it has a centre, but is {window}.")
    if method not in _METHODS:
        raise ValueError(f"`method` must be 'linear' or 'median_unbiased', not {method!r}.")
    if level is not None:
        level = as_working(as_scalar(as_levels(level, "level"), "level"))
    index, grid = _on_one_grid(curves)
    length = index.shape[1]
    reach = min(window // 2, length)
    check_size((len(index), length + 2 * reach), "The readings", "Use a smaller `window`.")
    index, windows = _windows(index, grid, *_neighbours(curves, len(index)), reach=reach)
    readings = where(index >= 0, take(on_host(curves.values).reshape(-1), index), np.nan)
    options = {"cost": len(index[0]) * (2 * reach + 1), "repeats": 8, "shift": _METHODS[method]}
    values = map_rows(_pooled, windows, readings, level, **options)[None]
    values = to_jax(as_working(where(grid.present[:, :length], values, np.nan)))
    parts = {"labels": Labels.of(None, 1), "on_grid": True, "bandwidth": None, "whole": None}
    return dataclasses.replace(curves, values=values, sampling=grid, **parts)


def _on_one_grid(curves: Curves) -> tuple[Int[AnyArray, "rows G"], Sampling]:
    """Where each reading is among the flattened values, or −1; and the sampling of them all."""
    (count, length), sampling = curves.values.shape, curves.sampling
    present, times = sampling.present[:, :length], known(sampling.times.value[:, :length])
    index = where(present, np.arange(count * length, dtype=np.int32).reshape(count, length), -1)
    if times is None and sampling.is_shared:
        return index, find_gaps(sampling.times, sampling.present.any(0, keepdims=True), None)
    if times is None:
        raise TypeError(
            "Curves with their own times must be fixed while tracing, since those set the result's "
            "size. Close over them, and trace their readings with `with_values`."
        )
    if not sampling.is_shared:
        listed = times if known(present) is None else np.where(present, times, np.nan)
        table, times = _merged(listed, leeway(curves.cut))
        index = where(table >= 0, take(index.reshape(-1), table), -1)
    size = sampling.length if sampling.is_shared else padded_length(times, 1)
    return index, sampling_at(times, (index >= 0).any(0)[None], None, size)


def _merged(
    times: Float[np.ndarray, "n N"], slack: float
) -> tuple[Int[np.ndarray, "rows G"], Float[np.ndarray, "1 G"]]:
    """The flat place of each curve's reading at each of the times that they have in common.

    The first rows are the curves. Readings that repeat a time make further rows.
    """
    count, places, spacings = len(times), np.flatnonzero(~np.isnan(times)), np.diff(np.sort(times))
    interval = np.median(spacings[spacings > 0]) if (spacings > 0).any() else 0
    rows, times = places // times.shape[1], times.ravel()[places]
    grid, column = np.unique(times, return_inverse=True)
    apart = np.diff(grid, prepend=-np.inf) > slack * interval
    grid, column = grid[apart], (np.cumsum(apart) - 1)[column]
    steps = np.diff(rows * (len(grid) + 1) + column, prepend=-2)
    # Two close times are distinct only if some curve has both.
    distinct = np.isin(np.arange(1, len(grid)), column[steps == 1]) | (np.diff(grid) > interval / 2)
    pooled = np.sum(np.bincount(column[steps != 0])[column] > 1) > len(column) / 2
    if not (pooled and distinct.all()) or (times - grid[column] > slack * interval).any():
        raise ValueError(
            "The times of `curves` do not match, so there is nothing to pool at each. Cut records "
            "with `period`, bring curves to one grid with `smooth(..., grid=)`, or for sparse ones "
            "use `fpca(curves).mean`."
        )
    order = np.arange(len(steps))
    repeat = order - np.maximum.accumulate(np.where(steps != 0, order, 0))
    used, rows = np.unique(np.r_[np.arange(count), repeat * count + rows], return_inverse=True)
    check_size((len(used), len(grid)), "The curves, on one grid,", "Use fewer times.")
    table = np.full((len(used), len(grid)), -1, np.int32)
    table[rows[count:], column] = places
    return table, grid[None]


def _neighbours(curves: Curves, rows: int) -> tuple[AnyArray, AnyArray]:
    """The rows that run straight into each and out of it, or −1; and each one's period's length."""
    neighbours, lengths = np.full((2, rows), -1, np.int32), np.full(rows, np.inf)
    if (edges := curves.labels.edges) is not None:
        records = curves.labels.records
        for side in (0, 1):
            far = {
                key: row for row, key in enumerate(zip(records, edges[:, 1 - side], strict=True))
            }
            near = zip(records, edges[:, side], strict=True)
            neighbours[side, : len(edges)] = [far.get(key, -1) for key in near]
        lengths[: len(edges)] = edges[:, 1] - edges[:, 0]
    return neighbours, as_working(lengths)


class _Window(NamedTuple):
    start: Int[Array, "*G"]
    near: Bool[Array, "*G window"]
    """False for a time that only a gap brings into the window."""
    rows: Bool[Array, "*G rows"]
    """False for a period too short to hold the window's centre."""


@compiled
def _windows(
    index: Int[Array, "rows G"], grid: Sampling, neighbours: Array, lengths: Array, *, reach: int
) -> tuple[Int[Array, "G+2*reach rows"], _Window]:
    """The index, turned round and continued into each row's neighbours; and the windows."""
    (count, size), tick = index.shape, grid.interval[0]
    times, own = grid.times[0, :size], jnp.arange(count)[None]
    since = times.value[:, None]
    held = since < (lengths - 1e-3 * jnp.nan_to_num(tick))[None]
    ends = jnp.where(lengths < jnp.inf, held.sum(0), size)
    # A period runs into the next only if the grid has no break between them.
    unbroken = lengths - at(since[:, 0], ends - 1) + since[0, 0] < 1.5 * tick
    before = jnp.where(at(unbroken, neighbours[0]), neighbours[0], -1)
    after = jnp.where(unbroken, neighbours[1], -1)
    place = jnp.arange(-reach, size + reach)[:, None]
    early, late = place < 0, place >= ends[None]
    row = jnp.where(early, before[None], jnp.where(late, after[None], own))
    place += jnp.where(early, at(ends, before)[None], jnp.where(late, -ends[None], 0))
    found = (row >= 0) & (place >= 0) & (place < at(ends, row))
    continued = jnp.where(found, index[row, place], -1)

    start = jnp.arange(size)
    members = start[:, None] + jnp.arange(-reach, reach + 1)[None]
    stretch = running_count(grid.breaks(linear=False)[0, :size])
    near = jnp.abs(times.at(members) - times[:, None]) <= (reach + 0.5) * tick
    near |= at(stretch, members) == stretch[:, None]
    return continued, _Window(start, near, start[:, None] < ends[None])


def _pooled(window: _Window, readings: Array, level: Any, *, shift: float) -> Array:
    values = jax.lax.dynamic_slice_in_dim(readings, window.start, len(window.near)).ravel()
    counted = (window.near[:, None] & window.rows[None]).ravel() & ~jnp.isnan(values)
    count = count_true(counted)
    if level is None:
        origin = nearest_zero(*extent(values, counted))
        return origin + ratio(jnp.where(counted, values - origin, 0).sum(), count, jnp.nan)
    return _quantile(jnp.where(counted, values, jnp.inf), count, level, shift)


def _quantile(values: Float[Array, " k"], count: Array, level: Array, shift: float) -> Array:
    """Of the `count` values that are finite."""
    place = jnp.clip(level * (count + 1 - 2 * shift) + (shift - 1), 0, count - 1)
    # At a whole place it must be the reading itself, or a tie with it could count as beyond it.
    place = snapped(place, jnp.round(place), place / 8)
    below = place.astype(jnp.int32)
    ranks = jnp.minimum(below + jnp.arange(2), count - 1)
    low, high = jnp.where(count > 0, order_statistics(values, ranks), 0)
    return jnp.where(count > 0, low + (place - below) * (high - low), jnp.nan)

"""Run the local polynomial fit over a batch of curves, sharing its weights where times allow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.arrays import AnyArray, eagerly, is_concrete, numpy_for, own, to_jax, view
from .._numerics.checks import as_count, as_positive, one_or_each
from .._numerics.chunks import map_chunks, map_rows, redo_where
from .._numerics.kernels import as_kernel
from .._numerics.linear import extent, nearest_zero, snapped
from .._numerics.monotone import Bounds, clip
from .._numerics.ordering import at, shifted
from .._numerics.padding import pad, padded_length, trim, worth_padding
from .._numerics.precise import Precise
from .._numerics.reductions import masked_sum, tally
from .._numerics.staging import settled, shortcut, staged
from .curves import Curves
from .local_polynomial import Method, fit, too_narrow
from .pairing import in_curve_order
from .sampling import Sampling, first_row, rows_agree
from .times import as_duration
from .windows import Windows, locate, well_filled

# A bandwidth that serves fewer windows than this, without widening, is a mistake.
_LEAST_SERVED = 0.1
_LEAST_SHARING = 4


class Grid(NamedTuple):
    """Ordered times at which to fit, with their median spacing."""

    times: Precise
    spacing: Float[Array, " #n"]

    @staticmethod
    def at(times: AnyArray) -> "Grid":
        xp = numpy_for(times)
        times = xp.sort(xp.asarray(jax.lax.stop_gradient(times) if xp is jnp else times))
        spacing = xp.median(xp.diff(times)) if len(times) > 1 else np.nan
        return Grid(Precise.of(times[None]), own(xp.asarray([spacing], float)))


class Usage(NamedTuple):
    """For each curve, how many times were fitted, and how many of those without widening."""

    fitted: Int[Array, " n"]
    served: Int[Array, " n"]

    def hopeless(self) -> AnyArray:
        fitted, served = (view(counts).sum(dtype=float) for counts in self)
        return served < _LEAST_SERVED * fitted


class _Rows(NamedTuple):
    values: Float[Array, "n N"]
    sampling: Sampling
    bandwidth: Float[Array, " #n"]
    grid: Grid | None


class _Found(NamedTuple):
    values: Float[Array, "n N"]
    origin: Float[Array, "n 1"]
    fitted: Float[Array, "n G"]
    """Less the origin."""
    wanted: Bool[Array, "#n G"]
    sound: Bool[Array, "n 1"]
    nearest: Int[Array, " G"] | None
    """The reading nearest to each time of a grid."""


def as_method(kernel: str, degree: int, leave_out: int | None = None) -> Method:
    leave_out = None if leave_out is None else as_count(leave_out, "leave_out")
    return Method(as_kernel(kernel), as_count(degree, "degree", 0, 3), leave_out)


def as_bandwidth(bandwidth: Any, curves: Curves) -> Float[Array, "*n"]:
    bandwidth = in_curve_order(bandwidth, curves.labels, "bandwidth")
    array = as_positive(as_duration(bandwidth, "bandwidth", curves.time_unit), "bandwidth")
    one_or_each(array, len(curves), "bandwidth")
    return to_jax(array)


def equally_spaced(sampling: Sampling, count: int) -> Grid:
    """`count` times from each curve's first reading to its last."""
    xp = numpy_for(sampling)
    present = xp.asarray(sampling.present)
    ends = xp.argmax(present, 1), present.shape[1] - 1 - xp.argmax(present[:, ::-1], 1)
    times = sampling.times.map(xp.asarray)
    first, last = (
        times.map(lambda part, end=end: xp.take_along_axis(part, end[:, None], 1)) for end in ends
    )
    if xp is np:
        grid = Precise.of(np.linspace(first.value[:, 0], last.value[:, 0], count, axis=1))
    else:
        # Counting from the nearer end makes both ends exact.
        share, span = np.linspace(0, 1, count)[None], last - first
        halves = (first + share * span).parts, (last + (share - 1) * span).parts
        grid = Precise(tuple(jnp.where(share < 0.5, a, b) for a, b in zip(*halves, strict=True)))
    return Grid(grid, own((last - first)[:, 0] / (count - 1)))


@staged
def smooth_batch(
    values: Array,
    sampling: Sampling,
    bandwidth: Array,
    grid: Grid | None,
    bounds: Bounds,
    *,
    method: Method,
) -> tuple[Array, Sampling, Usage]:
    """Fitted values, and how they are sampled."""
    length = (sampling if grid is None else grid).times.shape[1]
    fitted, stretch, usage = _over_curves(
        _smooth, values, sampling, bandwidth, grid, bounds, method
    )
    fitted = trim(fitted, length, axis=1)
    if not is_concrete(usage):
        fitted = jnp.where(usage.hopeless(), jnp.nan, fitted)
    if grid is not None:
        rows = grid.times.map(lambda part: pad(part, stretch.shape[1], np.nan, axis=1)), stretch
        *readings, span = map_rows(_sample_grid, (*rows, grid.spacing), cost=length, internal=True)
        present, starts, lead, held, hole = (trim(x, length, axis=1) for x in readings)
        clock = grid.spacing, grid.spacing, own(np.zeros(1))
        sampling = Sampling(
            grid.times, present, starts, lead, held, hole, *clock, span, sampling.margins
        )
    return fitted, sampling.smoothed(), usage


@staged
def held_out_errors(
    values: Array, sampling: Sampling, bandwidth: Array, *, method: Method, unlike: bool = False
) -> tuple[Array, Usage]:
    """Each curve's sum of squared leave-out residuals.

    If the curves are known to be sampled `unlike` each other, the case that they are not need not
    be compiled.
    """
    squares, _, usage = _over_curves(
        _squared_error, values, sampling, bandwidth, None, None, method, unlike
    )
    return squares, usage


@staged
def held_out_fits(values: Array, sampling: Sampling, bandwidth: Array, *, method: Method) -> Array:
    """Each reading as predicted without it."""
    fitted = _over_curves(_smooth, values, sampling, bandwidth, None, None, method)[0]
    return trim(fitted, values.shape[1], axis=1)


def check_bandwidth(
    usage: Usage, curves: Curves, bandwidth: Array, method: Method, grid: Grid | None
) -> None:
    if not is_concrete(usage) or not usage.hopeless():
        return
    with eagerly(usage):
        windows = map_rows(
            _locate, (curves.sampling, grid), cost=curves.values.shape[1], method=method
        )
    needed = np.asarray(windows.needed)[np.asarray(windows.wanted)]
    least = np.quantile(needed, _LEAST_SERVED, method="higher") / method.kernel.core
    unit = curves.time_unit or "units of time"
    raise ValueError(
        f"`bandwidth` {np.max(np.asarray(bandwidth)):.3g} is too small: nearly every window holds "
        f"fewer than the {method.degree + 1} distinct times that a fit needs. The smallest usable "
        f"one is about {1.01 * least:.3g}, in the curves' {unit}."
    )


def _locate(row: tuple[Sampling, Grid | None], *, method: Method) -> Windows:
    sampling, grid = row
    return locate(sampling, None if grid is None else grid.times, method.degree, method.leave_out)


def _over_curves(
    finish: Callable,
    values: Array,
    sampling: Sampling,
    bandwidth: Array,
    grid: Grid | None,
    bounds: Bounds,
    method: Method,
    unlike: bool = False,
) -> tuple[Array, Any, Usage]:
    count, length = len(values), padded_length(values, 1)
    if grid is not None:
        targets = grid.times.shape[1]
        if is_concrete(values) and worth_padding(count * targets):
            targets = padded_length(grid.times.parts[0], 1)
        grid = grid._replace(times=grid.times.map(lambda part: pad(part, targets, np.nan, axis=1)))
    rows = _Rows(
        pad(values, length, np.nan, axis=1),
        sampling.padded(length),
        view(bandwidth).reshape(-1),
        grid,
    )
    cost = length + (0 if grid is None else grid.times.shape[1])
    options: Any = {"finish": finish, "method": method, "internal": True}

    def together() -> PyTree:
        common = first_row(rows._replace(values=None))
        windows = map_rows(_locate, (common.sampling, common.grid), cost=cost, method=method)
        result, usage = map_chunks(
            _sharing_weights, rows.values, common, windows, bounds, cost=cost // 4, **options
        )
        return result, None if grid is None else _stretches(jax.tree.map(view, windows)), usage

    def with_holes() -> PyTree:
        return map_chunks(_sharing_kernel, rows, bounds, cost=cost, **options)

    def apart() -> PyTree:
        return map_rows(_alone, rows, bounds, cost=4 * cost, **options)

    if count < _LEAST_SHARING or len(rows.bandwidth) > 1 or sampling.times.shape[0] > 1:
        return apart()
    # On another grid, or with neighbours left out, holes move each curve's windows as well.
    otherwise = with_holes if grid is None and not method.leave_out and method.degree < 2 else apart
    alike = not unlike and rows_agree((sampling.present, sampling.starts, sampling.margins, grid))
    return shortcut(alike, together, otherwise, count)


def _sharing_weights(
    values: Array, common: _Rows, windows: Windows, bounds: Bounds, **options: Any
) -> PyTree:
    common, windows = jax.tree.map(lambda leaf: leaf[0], (common, windows))
    return _fit_rows(common._replace(values=values), windows, bounds, **options)


def _sharing_kernel(rows: _Rows, bounds: Bounds, *, finish: Callable, method: Method) -> PyTree:
    """Curves with their own holes in shared times. Any with a short window are redone alone."""
    count = len(rows.values)
    whole = jax.tree.map(lambda leaf: leaf[0], rows.sampling.without_holes())
    common = _Rows(rows.values, whole, rows.bandwidth[0], None)
    present = jnp.broadcast_to(rows.sampling.present, rows.values.shape)
    windows = _locate((whole, None), method=method)
    shared = _fit_rows(common, windows, bounds, present, finish=finish, method=method)

    def redo(picked: Array) -> PyTree:
        some = jax.tree.map(
            lambda x: x if len(x) < count else jnp.take(x, picked, 0, mode="clip"), rows
        )
        result, _, usage = map_rows(_alone, some, bounds, cost=1, finish=finish, method=method)
        return result, usage

    reach = 0.9 * method.kernel.core * jax.lax.stop_gradient(rows.bandwidth[0])
    filled = well_filled(rows.sampling, reach, method.degree + 1 + (method.leave_out is not None))
    result, usage = redo_where(~jnp.broadcast_to(filled, count), redo, shared)
    return result, None, usage


def _alone(row: _Rows, bounds: Bounds, *, finish: Callable, method: Method) -> PyTree:
    windows = _locate((row.sampling, row.grid), method=method)
    fitted = _fit_rows(
        row._replace(values=row.values[None]), windows, bounds, finish=finish, method=method
    )
    result, usage = jax.tree.map(lambda leaf: leaf[0], fitted)
    return result, None if row.grid is None else _stretches(windows), usage


def _fit_rows(
    rows: _Rows,
    windows: Windows,
    bounds: Bounds,
    present: Array | None = None,
    *,
    finish: Callable,
    method: Method,
) -> PyTree:
    held = rows.sampling.present if present is None else present
    wanted = windows.wanted if present is None else present
    low, high = (end[:, None] for end in extent(rows.values, jnp.atleast_2d(held), 1))
    origin = nearest_zero(low, high)
    sound = jnp.isfinite(low) & (rows.bandwidth > 0)
    heights = jnp.where(jnp.atleast_2d(held) & sound, rows.values - origin, 0)
    bandwidth = jnp.where(rows.bandwidth > 0, rows.bandwidth, 1)
    fitted = fit(heights, rows.sampling, windows, bandwidth, method, present)
    wanted = jnp.atleast_2d(wanted)
    served = wanted & ~too_narrow(windows, rows.bandwidth, method.kernel)[None]
    counts = (jnp.where(sound[:, 0], tally(x).astype(jnp.int32), 0) for x in (wanted, served))
    nearest = None if rows.grid is None else windows.nearest
    found = _Found(rows.values, origin, *settled((fitted, wanted, sound)), nearest)
    return finish(found, bounds), Usage(*counts)


def _smooth(found: _Found, bounds: Bounds) -> Array:
    values, index = found.values, found.nearest
    if index is None:
        nearest, before = values, settled(shifted(values, 1, np.nan))
    else:
        nearest, before = at(values, index), at(values, index - 1)
    # A reading that differs from the one before it is not within a plateau.
    scale = jnp.where(jnp.abs(nearest - before) > 0, 0, jnp.abs(found.fitted))
    smoothed = snapped(found.fitted + found.origin, nearest, scale)
    return jnp.where(found.wanted & found.sound, clip(smoothed, bounds), jnp.nan)


def _squared_error(found: _Found, bounds: Bounds) -> Array:
    counted = found.wanted & found.sound
    return masked_sum(
        counted, jnp.where(counted, found.fitted - (found.values - found.origin), 0) ** 2
    )


def _stretches(windows: Windows) -> AnyArray:
    """Each target's stretch, counted from 1, or 0 if it is unobserved."""
    return windows.stretch * windows.wanted


def _sample_grid(row: tuple[Precise, Array, Array]) -> tuple[Array, ...]:
    """A fit on a grid inherits its gaps from the readings, whatever the grid's own spacing."""
    times, stretch, spacing = row
    present = stretch > 0
    starts = present & (stretch != shifted(stretch, 1, 0))
    lead = jnp.where(present & ~starts, times - times.map(lambda part: shifted(part, 1, 0)), 0)
    span = times[len(present) - 1 - jnp.argmax(present[::-1])] - times[jnp.argmax(present)]
    held = jnp.where(starts, jnp.nan_to_num(spacing), lead)
    return present, starts, lead, held, jnp.zeros(len(lead), jnp.int8), span

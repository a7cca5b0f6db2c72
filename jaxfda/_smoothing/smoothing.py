"""Local polynomial smoothing of a batch of curves."""

import numbers
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_bounds, as_count, check_size
from .._checks.messages import flagged, warn
from .._checks.types import Duration, Numbers, Times
from .._data.curves import Curves, as_curves
from .._data.sampling import Sampling
from .._data.times import as_times
from .._runtime.arrays import AnyArray, as_working, held_constant, to_jax
from .._runtime.chunks import map_rows
from .._runtime.precise import Precise
from .._runtime.primitives import shifted
from .._runtime.sizes import pad, padded_length, trim
from .bandwidth import select_bandwidth
from .batch import Batch, as_bandwidth, fit_batch, fitted_values, unless_too_narrow
from .local_polynomial import LocalPolynomial


def smooth(
    curves: Curves,
    bandwidth: Duration | None = None,
    *,
    kernel: str = "epanechnikov",
    degree: int = 1,
    grid: int | Times | None = None,
    lower: Numbers | None = None,
    upper: Numbers | None = None,
) -> Curves:
    """Smooth each curve by an exact local polynomial fit.

    The value at t is the intercept that minimises Σⱼ K((tⱼ − t)/h) (yⱼ − β₀ − β₁(tⱼ − t) − …)²,
    eq. 12 of the exceedance paper. A window with too few distinct times is widened until it has
    enough. Gaps stay unobserved in the result, and a curve with too few readings becomes NaN.

    Args:
        curves: The noisy curves.
        bandwidth: h, in units of time or as a `timedelta`: one for all curves or one for each.
            By default `select_bandwidth` chooses it.
        kernel: `"epanechnikov"`, `"uniform"`, `"triangular"`, `"biweight"`, `"triweight"`,
            `"tricube"` or `"cosine"`, for which h is the half-width; or `"gaussian"`, for which it
            is the standard deviation.
        degree: The polynomial's degree, from 0 to 3.
        grid: Where to fit: an array of times, or a count of equally spaced times over each curve's
            span. By default, at the readings' own times. Times in a gap, or more than half of
            `max_gap` past a curve's ends, give NaN.
        lower: Fitted values are raised to this, for example to keep counts from going negative.
        upper: Fitted values are lowered to this.

    Returns:
        Curves that also carry `.bandwidth`.

    Examples:
        >>> noisy = fda.Curves.from_grid([0.0, 2.0, 0.0, 2.0, 0.0])
        >>> print(fda.smooth(noisy, bandwidth=2, grid=[1, 2]).values)
        [[0.8 1.2]]
    """
    curves, method = as_curves(curves), LocalPolynomial.of(kernel, degree)
    bounds, length = as_bounds(lower, upper), curves.values.shape[1]
    targets = spacing = None
    if grid is not None:
        targets, spacing = _as_grid(grid, curves)
        length = targets.shape[1]
        size = padded_length(curves.values, 1, length)
        targets = targets.map(lambda part: pad(part, size, np.nan, axis=1))
    if bandwidth is None:
        bandwidth = select_bandwidth(curves, kernel=kernel, degree=degree).value
    chosen = as_bandwidth(cast(Duration, bandwidth), curves)
    batch = Batch(curves.rows(), chosen.reshape(-1), targets)

    fitted, usage, stretches = fit_batch(batch, bounds, finish=fitted_values, method=method)

    fitted = unless_too_narrow(trim(fitted, length, axis=1), usage, batch, method, curves.time_unit)
    if len(empty := flagged(usage.fitted == 0)):
        warn(
            f"The smooth is NaN for {curves.labels.name(empty)}: a fit of degree {degree} needs "
            f"readings at {degree + 1} distinct times"
            + ("." if grid is None else ", and `grid` times among them.")
        )
    sampling, on_grid = curves.sampling.smoothed(), curves.on_grid
    if targets is not None:
        sampling = map_rows(_grid_sampling, (targets, stretches, spacing), cost=length)
        sampling = sampling._replace(times=targets, margins=curves.sampling.margins)
        on_grid = sampling.is_shared and (on_grid or not _is_count(grid))
    return Curves(
        to_jax(fitted),
        sampling,
        curves.labels,
        on_grid,
        curves.time_unit,
        curves.dated,
        to_jax(chosen),
    )


def _is_count(grid: Any) -> bool:
    return isinstance(grid, numbers.Number) and not isinstance(grid, np.timedelta64)


def _as_grid(grid: Any, curves: Curves) -> tuple[Precise, Float[AnyArray, " #n"]]:
    """The times to fit, in order, and their median spacing."""
    unit = curves.time_unit
    times = None if _is_count(grid) else as_times(grid, "grid", unit, digits=unit is not None)[0]
    length = as_count(grid, "grid", 2) if times is None else times.size
    check_size((len(curves), length), "The smoothed curves", "Use a coarser `grid`.")
    if times is None:
        first, last = curves.sampling.ends()
        return Precise.linspace(first, last, length), (last - first)[:, 0] / (length - 1)
    if times.ndim != 1 or length == 0:
        raise ValueError(f"`grid` must be a count or a list of times, but has shape {times.shape}.")
    if len(flagged(~(abs(times) < np.inf))):
        raise ValueError("`grid` must hold finite times.")
    times = held_constant(times[times.argsort()])
    steps = times[1:] - times[:-1] if length > 1 else np.full(1, np.nan)
    middle = steps[steps.argsort()[(len(steps) - 1) // 2 : len(steps) // 2 + 1]]
    return Precise.of(times[None]), as_working(middle.mean(keepdims=True))


def _grid_sampling(row: tuple[Precise, Array, Array]) -> Sampling:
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
        span=times[len(present) - 1 - jnp.argmax(present[::-1])] - times[jnp.argmax(present)],
        margins=jnp.zeros(2),
    )

"""Local polynomial smoothing of a batch of curves."""

import numbers
from typing import Any

import numpy as np

from .._numerics.arrays import adopt, is_concrete
from .._numerics.checks import as_bounds, as_count, check_size, flagged, warn
from .bandwidth import select_bandwidth
from .batch import Grid, as_bandwidth, as_method, check_bandwidth, equally_spaced, smooth_batch
from .curves import Curves, as_curves
from .times import as_times


def smooth(
    curves: Curves,
    bandwidth: Any = None,
    *,
    kernel: str = "epanechnikov",
    degree: int = 1,
    grid: Any = None,
    lower: Any = None,
    upper: Any = None,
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
    curves, method = as_curves(curves), as_method(kernel, degree)
    bounds = as_bounds(lower, upper)
    targets, on_grid = (None, curves.on_grid) if grid is None else _as_grid(grid, curves)
    if bandwidth is None:
        bandwidth = select_bandwidth(curves, kernel=kernel, degree=degree).value
    bandwidth = as_bandwidth(bandwidth, curves)
    values, sampling, usage = smooth_batch(
        curves.values, curves.sampling, bandwidth, targets, bounds, method=method
    )
    check_bandwidth(usage, curves, bandwidth, method, targets)
    if is_concrete(usage) and len(empty := flagged(np.asarray(usage.fitted) == 0)):
        warn(
            f"The smooth is NaN for {curves.labels.name(empty)}: a fit of degree {degree} needs "
            f"readings at {degree + 1} distinct times"
            + (", and `grid` times among them." if targets else ".")
        )
    return Curves(adopt(values), sampling, curves.labels, on_grid, curves.time_unit, bandwidth)


def _as_grid(grid: Any, curves: Curves) -> tuple[Grid, bool]:
    """The times to fit, and whether all curves are known to share them."""
    counted = isinstance(grid, numbers.Number) and not isinstance(grid, np.timedelta64)
    times = (
        None
        if counted
        else as_times(grid, "grid", curves.time_unit, digits=curves.time_unit is not None)[0]
    )
    length = as_count(grid, "grid", 2) if times is None else times.size
    check_size((len(curves), length), "The smoothed curves", "Use a coarser `grid`.")
    if times is None:
        targets = equally_spaced(curves.sampling, length)
        return targets, curves.on_grid and targets.times.shape[0] == 1
    if times.ndim != 1 or length == 0:
        raise ValueError(f"`grid` must be a count or a list of times, but has shape {times.shape}.")
    if is_concrete(times) and not np.isfinite(times).all():
        raise ValueError("`grid` must hold finite times.")
    return Grid.at(times), True

"""Local polynomial smoothing of a batch of curves."""

import dataclasses
from typing import cast

import numpy as np

from .._checks.arguments import as_bounds
from .._checks.messages import flagged, warn
from .._checks.types import Duration, Numbers, Times
from .._data.curves import Curves, as_curves
from .._runtime.arrays import to_jax
from .._runtime.chunks import map_rows
from .._runtime.sizes import pad, padded_length, trim
from .bandwidth import select_bandwidth
from .batch import Batch, as_bandwidth, fit_batch, fitted_values, unless_too_narrow
from .grids import as_grid, grid_sampling, is_count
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
        targets, spacing = as_grid(grid, curves, len(curves))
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
        sampling = map_rows(grid_sampling, (targets, stretches, spacing), cost=length)
        sampling = sampling._replace(times=targets, margins=curves.sampling.margins)
        on_grid = sampling.is_shared and (on_grid or not is_count(grid))
    return dataclasses.replace(
        curves, values=to_jax(fitted), sampling=sampling, on_grid=on_grid, bandwidth=to_jax(chosen)
    )

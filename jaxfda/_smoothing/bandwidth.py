"""Choose a smoothing bandwidth by leave-one-out cross-validation."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.messages import flagged, has_nan, warn
from .._checks.types import Duration
from .._data.curves import Curves, as_curves
from .._data.sampling import Curve
from .._math.search import SearchRange, scan_then_minimise, summed_over_rows
from .._math.selection import median
from .._math.tuning import Tuned, trimmed
from .._runtime.arrays import AnyArray, as_working, held_constant, surely, to_jax, where
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled, compiled_if_traced
from .._runtime.sizes import pad, padded_length
from .batch import (
    Batch,
    Plan,
    as_bandwidth,
    fit_batch,
    squared_error,
    unless_too_narrow,
    with_best_plan,
)
from .local_polynomial import LocalPolynomial
from .windows import Windows

# Wider windows than this, in readings on each side, are not searched: their cost is quadratic.
_WIDEST = 2**14


def loo_error(
    curves: Curves,
    bandwidth: Duration,
    *,
    kernel: str = "epanechnikov",
    degree: int = 1,
    leave_out: int = 0,
) -> Float[Array, ""]:
    """The mean squared error of predicting each reading from the rest of its curve.

    That is the mean of (yⱼ − ŷ₋ⱼ(tⱼ))² over all readings, where ŷ₋ⱼ is `smooth` without reading j.
    Readings that share a time are left out together, so duplicated rows cannot favour a tiny
    bandwidth. The result is differentiable in the bandwidth and the values.

    Args:
        curves: The noisy curves.
        bandwidth: As in `smooth`.
        kernel: As in `smooth`.
        degree: As in `smooth`.
        leave_out: Also leave out this many readings on each side, when the noise is correlated.

    Returns:
        One number for the whole batch.

    Examples:
        >>> round(float(fda.loo_error(fda.Curves.from_grid([0.0, 1.0, 0.0]), bandwidth=5)), 3)
        3.0
    """
    curves, method = as_curves(curves), LocalPolynomial.of(kernel, degree, leave_out)
    batch = Batch(curves.rows(), as_bandwidth(bandwidth, curves).reshape(-1))
    squares, usage, _ = fit_batch(batch, None, finish=squared_error, method=method)
    squares = unless_too_narrow(squares, usage, batch, method, curves.time_unit)
    _report_short(usage.fitted > 0, curves, method, "left out of the error")
    count = where(has_nan(batch.bandwidth).any(), 0, usage.fitted.sum(dtype=float))
    return to_jax(as_working(squares.sum() / where(count > 0, count, np.nan)))


def select_bandwidth(
    curves: Curves,
    *,
    per_curve: bool = False,
    kernel: str = "epanechnikov",
    degree: int = 1,
    leave_out: int = 0,
) -> Tuned:
    """The bandwidth with the least `loo_error`.

    A coarse scan, from about the readings' spacing up to the curves' span, guards against local
    minima; gradient descent then refines its best point. An optimum at either end of that range
    sets `.at_edge`, with a warning that says what it suggests.

    Args:
        curves: The noisy curves.
        per_curve: Choose one bandwidth for each curve, not one for all.
        kernel: As in `smooth`.
        degree: As in `smooth`.
        leave_out: As in `loo_error`.

    Returns:
        The search, whose `.value` is the bandwidth.

    Examples:
        >>> times = np.linspace(0, 1, 200)
        >>> noise = np.random.default_rng(0).normal(0, 0.3, (20, 200))
        >>> tuned = fda.select_bandwidth(fda.Curves.from_grid(np.sin(6 * times) + noise, times))
        >>> round(float(tuned.value), 1)
        0.1
    """
    curves, method = as_curves(curves), LocalPolynomial.of(kernel, degree, leave_out)
    check_enough(curves, method, "given no bandwidth" if per_curve else None)
    rows = held_constant(curves.rows())
    if per_curve:
        cost = 16 * rows.sampling.length
        tuned, lowest = map_rows(_search_alone, rows, cost=cost, repeats=32, method=method)
    else:
        tuned, lowest = search(rows, method=method)
    _explain_edges(tuned, lowest, curves if per_curve else None)
    return trimmed(tuned)


@compiled_if_traced
def search(curves: Curve, *, method: LocalPolynomial) -> tuple[Tuned, Bool[Array, ""]]:
    """The search for one bandwidth, and whether it ended at the low end of its range."""
    (values, sampling), method = held_constant(curves), method._replace(reversible=False)
    real = (abs(values) < np.inf).any(1) & (sampling.spacing > 0)
    scales = (
        pad(where(real, x, 0), padded_length(real, 0), 0) for x in (sampling.spacing, sampling.span)
    )
    limits, edge = _search_range(*scales, method=method)

    def run(plan: Plan) -> Tuned:
        options = {"fitter": plan.fitter, "method": method}
        error = summed_over_rows(_errors, plan.batch, plan.windows, edge, cost=plan.cost, **options)
        return scan_then_minimise(error, limits)

    tuned = with_best_plan(run, Batch(Curve(values, sampling), edge[None]), method)
    lowest = tuned.value <= edge
    return dataclasses.replace(tuned, at_edge=tuned.at_edge | lowest), lowest


def _search_alone(curve: Curve, *, method: LocalPolynomial) -> tuple[Tuned, Array]:
    return search(jax.tree.map(lambda leaf: leaf[None], curve), method=method)


def _errors(
    batch: Batch,
    bandwidth: Array,
    windows: Windows | None,
    edge: Array,
    *,
    fitter: Callable,
    method: LocalPolynomial,
) -> tuple[Array, Array]:
    # On a regular grid the error is level up to `edge`, though the smooth itself is not. A slope
    # there is rounding, which must not be what chooses the bandwidth.
    bandwidth = jnp.where(bandwidth < edge, jax.lax.stop_gradient(bandwidth), bandwidth)
    batch = batch._replace(bandwidth=bandwidth[None])
    squares, usage, _ = fitter(batch, windows, None, finish=squared_error, method=method)
    return squares, usage.fitted.astype(float)


@compiled
def _search_range(
    spacing: Array, span: Array, *, method: LocalPolynomial
) -> tuple[SearchRange, Array]:
    """The bandwidths to try, and the greatest that still counts as the least of them."""
    spacing, span = jax.vmap(median, (0, None))(jnp.stack([spacing, span]), spacing > 0)
    compact = method.kernel.compact
    relative = 1.0 if compact else 5**-0.5 / method.kernel.deviation
    # Narrower windows than `least` all hold the same readings of a regular grid, or too few.
    readings = (method.leave_out or 0) + method.degree // 2 + 1
    least, plateau = (relative * spacing * (readings + extra) for extra in (0.5, 1.001))
    most = jnp.maximum(relative * jnp.minimum(span, _WIDEST * spacing), 2 * least)
    edge, start = (plateau, 1.01 * plateau) if compact else (1.001 * least, 1.002 * least)
    return SearchRange.of(least, most, start, costly=12 * start), edge


def check_enough(curves: Curves, method: LocalPolynomial, fate: str | None) -> None:
    times = curves.sampling.distinct().sum(1)
    _report_short(times > method.degree + 1 + (method.leave_out or 0), curves, method, fate)


def _report_short(
    enough: AnyArray, curves: Curves, method: LocalPolynomial, fate: str | None
) -> None:
    need = f"readings at {method.degree + 2 + (method.leave_out or 0)} distinct times or more"
    if surely(~enough):
        raise ValueError(f"Cross-validation needs a curve with {need}, and `curves` has none.")
    if fate and len(short := flagged(~enough)):
        warn(f"Cross-validation needs {need}; {fate}: {curves.labels.name(short)}.")


def _explain_edges(tuned: Tuned, lowest: AnyArray, curves: Curves | None) -> None:
    highest = tuned.at_edge & ~lowest
    meanings = [
        (lowest, "smallest", "noise may be correlated (try `leave_out`), or smoothing unneeded"),
        (highest, "largest", "data show no more shape than one polynomial"),
    ]
    notes = []
    for edge, end, meaning in meanings:
        if len(flagged(edge)):
            whose = "" if curves is None else f" for {curves.labels.name(flagged(edge))}"
            notes.append(
                f"Cross-validation chose the {end} bandwidth{whose}, at the edge of its range: the "
                f"{meaning}."
            )
    if notes:
        warn(" ".join(notes))

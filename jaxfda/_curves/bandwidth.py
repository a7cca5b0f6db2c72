"""Choose a smoothing bandwidth by leave-one-out cross-validation."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import AnyArray, eagerly, is_concrete, namespace, to_jax, view
from .._numerics.checks import flagged, warn
from .._numerics.chunks import map_rows
from .._numerics.ordering import median
from .._numerics.padding import pad, padded_length
from .._numerics.search import MeanError, scan_then_minimise
from .._numerics.staging import compiled
from .._numerics.tuning import Tuned, trimmed
from .batch import as_bandwidth, as_method, check_bandwidth, held_out_errors
from .curves import Curves, as_curves
from .local_polynomial import Method
from .sampling import Sampling, rows_agree

# Wider windows than this, in readings on each side, are not searched: their cost is quadratic.
_WIDEST = 2**14


def loo_error(
    curves: Curves,
    bandwidth: Any,
    *,
    kernel: str = "epanechnikov",
    degree: int = 1,
    leave_out: int = 0,
) -> Float[Array, ""]:
    """The mean squared error of predicting each reading from the rest of its curve.

    Readings that share a time are left out together, so duplicated rows cannot favour a tiny
    bandwidth. The result is differentiable in the bandwidth and the values.

    Args:
        curves: The noisy curves.
        bandwidth: As in `smooth`.
        kernel: As in `smooth`.
        degree: As in `smooth`.
        leave_out: Also leave out this many readings on each side, when the noise is correlated.

    Examples:
        >>> round(float(fda.loo_error(fda.Curves.from_grid([0.0, 1.0, 0.0]), bandwidth=5)), 3)
        3.0
    """
    curves, method = as_curves(curves), as_method(kernel, degree, leave_out)
    bandwidth = as_bandwidth(bandwidth, curves)
    squares, usage = held_out_errors(curves.values, curves.sampling, bandwidth, method=method)
    check_bandwidth(usage, curves, bandwidth, method, None)
    if is_concrete(usage):
        _report_short(np.asarray(usage.fitted) > 0, curves, method, "left out of the error")
    with eagerly(squares):
        squares, count = view(squares), view(usage.fitted).sum(dtype=float)
        failed = usage.hopeless() | (count == 0) | namespace(squares).isnan(view(bandwidth)).any()
        return to_jax(namespace(squares).where(failed, np.nan, squares.sum() / count))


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

    Examples:
        >>> times = np.linspace(0, 1, 200)
        >>> noise = np.random.default_rng(0).normal(0, 0.3, (20, 200))
        >>> tuned = fda.select_bandwidth(fda.Curves.from_grid(np.sin(6 * times) + noise, times))
        >>> round(float(tuned.value), 1)
        0.1
    """
    curves, method = as_curves(curves), as_method(kernel, degree, leave_out)
    values, sampling = curves.values, curves.sampling
    if not is_concrete(values):
        values = jax.lax.stop_gradient(values)
    check_enough(curves, method, "given no bandwidth" if per_curve else None)
    length = padded_length(values, 1)
    if per_curve:
        rows = pad(values, length, np.nan, axis=1), sampling.padded(length)
        tuned, lowest = map_rows(_select_alone, rows, cost=16 * length, method=method)
    else:
        tuned, lowest = search(*padded_batch(values, sampling, length), method=method)
    if is_concrete(tuned):
        _explain_edges(tuned, np.asarray(lowest), curves if per_curve else None)
    return trimmed(tuned)


def padded_batch(values: Array, sampling: Sampling, length: int) -> tuple[Array, Sampling]:
    """A standard number of curves, of `length` readings. The added curves are NaN, and count for
    nothing.
    """
    count = padded_length(values, 0) if len(values) >= 16 else len(values)
    sampling = jax.tree.map(
        lambda leaf: pad(leaf, count) if len(leaf) > 1 else leaf, sampling.padded(length)
    )
    return pad(pad(values, length, np.nan, axis=1), count, np.nan), sampling


def search(values: Array, sampling: Sampling, *, method: Method) -> tuple[Tuned, AnyArray]:
    """The search, and whether it ended at the low end of its range."""
    least, edge, start, most = _search_range(values, sampling.spacing, sampling.span, method=method)
    # Curves on shared times cost least, and gain most from being many to a chunk.
    cost = values.shape[1] // 2 if sampling.times.shape[0] == 1 else 2 * values.shape[1]
    unlike = is_concrete(sampling) and not rows_agree(sampling.present)
    options = ("method", method), ("unlike", unlike)
    loss = MeanError(_errors, (values, sampling), (edge,), cost, options)
    tuned = scan_then_minimise(loss, least, most, scan_from=start, patience_from=12)
    with eagerly(tuned):
        lowest = view(tuned.value) <= view(edge)
        return eqx.tree_at(lambda t: t.at_edge, tuned, to_jax(view(tuned.at_edge) | lowest)), lowest


def _errors(
    rows: tuple[Array, Sampling], bandwidth: Array, edge: Array, **options: Any
) -> tuple[Array, Array]:
    # On a regular grid the error is level up to `edge`, though the smooth itself is not. A slope
    # there is rounding, which must not be what chooses the bandwidth.
    bandwidth = jnp.where(bandwidth < edge, jax.lax.stop_gradient(bandwidth), bandwidth)
    squares, usage = held_out_errors(*rows, bandwidth, **options)
    return squares, usage.fitted.astype(float)


@compiled
def _search_range(
    values: Array, spacing: Array, span: Array, *, method: Method
) -> tuple[Array, ...]:
    """The least bandwidth to try; the greatest that counts as it; where to scan from; and the
    greatest to try.
    """
    real = jnp.isfinite(values).any(1) & (spacing > 0)
    spacing, span = (median(jnp.broadcast_to(x, real.shape), real) for x in (spacing, span))
    # Narrower windows than `least` all hold the same readings of a regular grid, or too few.
    readings = (method.leave_out or 0) + method.degree // 2 + 1
    relative = 5**-0.5 / method.kernel.deviation if not method.kernel.compact else 1.0
    least, plateau = (relative * spacing * (readings + extra) for extra in (0.5, 1.001))
    most = jnp.maximum(relative * jnp.minimum(span, _WIDEST * spacing), 2 * least)
    if not method.kernel.compact:
        return least, 1.001 * least, 1.002 * least, most
    return least, plateau, 1.01 * plateau, most


def _select_alone(row: tuple[Array, Sampling], *, method: Method) -> tuple[Tuned, Array]:
    return search(*jax.tree.map(lambda leaf: leaf[None], row), method=method)


def check_enough(curves: Curves, method: Method, fate: str | None) -> None:
    if is_concrete(curves.sampling):
        distinct = (
            np.asarray(curves.sampling.starts) | (np.asarray(curves.sampling.lead) > 0)
        ).sum(1)
        enough = distinct > method.degree + 1 + (method.leave_out or 0)
        _report_short(np.broadcast_to(enough, len(curves)), curves, method, fate)


def _report_short(enough: np.ndarray, curves: Curves, method: Method, fate: str | None) -> None:
    need = f"readings at {method.degree + 2 + (method.leave_out or 0)} distinct times or more"
    if not enough.any():
        raise ValueError(f"Cross-validation needs a curve with {need}, and `curves` has none.")
    if fate and not enough.all():
        warn(f"Cross-validation needs {need}; {fate}: {curves.labels.name(flagged(~enough))}.")


def _explain_edges(tuned: Tuned, lowest: np.ndarray, curves: Curves | None) -> None:
    highest = np.asarray(tuned.at_edge) & ~lowest
    meanings = [
        (lowest, "smallest", "noise may be correlated (try `leave_out`), or smoothing unneeded"),
        (highest, "largest", "data show no more shape than one polynomial"),
    ]
    notes = []
    for edge, end, meaning in meanings:
        if edge.any():
            whose = "" if curves is None else f" for {curves.labels.name(flagged(edge))}"
            notes.append(
                f"Cross-validation chose the {end} bandwidth{whose}, at the edge of its range: the "
                f"{meaning}."
            )
    if notes:
        warn(" ".join(notes))

"""Run the local polynomial fit over a batch of curves, sharing its work where their times allow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import Bounds, as_positive, one_or_each
from .._checks.messages import refuse
from .._checks.types import Duration
from .._data.curves import Curves
from .._data.pairing import in_curve_order
from .._data.sampling import Curve, Sampling, first_row, rows_agree
from .._data.times import as_duration
from .._math.arithmetic import extent, nearest_zero, snapped
from .._math.monotone import clip
from .._runtime.arrays import AnyArray, Tree, as_working, known, take_rows
from .._runtime.chunks import map_chunks, map_rows, redo_where, vmap_rows
from .._runtime.compiling import compiled_if_traced, either
from .._runtime.precise import Precise
from .._runtime.primitives import at, count_true, shifted
from .local_polynomial import LocalPolynomial, local_polynomial
from .windows import Windows, locate, well_filled, without_holes

# A bandwidth that serves a smaller share of the windows, without widening, is a mistake.
_LEAST_SERVED = 0.1
_LEAST_SHARING = 4


class Usage(NamedTuple):
    """For each curve, how many times were fitted, and how many of those without widening."""

    fitted: Int[Array, " n"]
    served: Int[Array, " n"]

    def hopeless(self) -> AnyArray:
        return self.served.sum(dtype=float) < _LEAST_SERVED * self.fitted.sum(dtype=float)


class Batch(NamedTuple):
    curves: Curve
    bandwidth: Float[Array, " #n"]
    grid: Precise | None = None
    """Where to fit, `(#n, G)`, if not at the readings."""


class _Fits(NamedTuple):
    values: Float[Array, "n N"]
    origin: Float[Array, "n 1"]
    deviations: Float[Array, "n G"]
    """The fits, less the origin."""
    valid: Bool[Array, "n G"]
    nearest: Int[Array, " G"] | None
    """The reading nearest to each time of a grid."""


class Outcome(NamedTuple):
    result: Float[Array, "n *G"]
    usage: Usage
    stretches: Int[Array, "#n G"] | None = None
    """The stretch of readings that each time of a grid is in, from 1; or 0 if it is unobserved."""


class Plan(NamedTuple):
    """A way through a batch: `fitter(chunk, windows, bounds, finish=, method=)` on each chunk."""

    fitter: Callable[..., Outcome]
    batch: Batch
    cost: int
    windows: Windows | None = None


def with_best_plan(
    run: Callable[[Plan], Tree], batch: Batch, method: LocalPolynomial, rows: int = 0
) -> Tree:
    """`run` the quickest plan that suits the batch. `rows` is as for `either`."""
    (values, sampling), bandwidth, grid = batch
    cost = sampling.length + (0 if grid is None else grid.shape[1])
    general = Plan(_each_alone, batch, cost * (4 if method.leave_out is None else 16))
    if len(values) < _LEAST_SHARING or len(bandwidth) > 1 or not sampling.is_shared:
        return run(general)
    # On another grid, or with neighbours left out, holes move each curve's windows as well.
    if grid is None and not method.leave_out and method.degree < 2:
        general = Plan(_sharing_kernel, batch, cost)

    def alike() -> Tree:
        common, targets = first_row((sampling, grid))
        windows = map_rows(_locate, (common, targets), cost=cost, method=method)
        shared = Batch(Curve(values, common), bandwidth, targets)
        return run(Plan(_sharing_weights, shared, cost // 4, windows))

    agree = rows_agree((sampling.present, sampling.starts, sampling.margins, grid))
    return either(agree, alike, lambda: run(general), rows)


@compiled_if_traced
def fit_batch(
    batch: Batch, bounds: Bounds, *, finish: Callable, method: LocalPolynomial
) -> Outcome:
    """`finish` of every curve's fit: its `fitted_values` or its `squared_error`."""

    def run(plan: Plan) -> Outcome:
        options = {"finish": finish, "method": method}
        found = map_chunks(
            plan.fitter, plan.batch, plan.windows, bounds, cost=plan.cost, repeats=4, **options
        )
        if batch.grid is None or plan.windows is None:
            return found
        return found._replace(stretches=plan.windows.stretch)

    return with_best_plan(run, batch, method, len(batch.curves.values))


def fitted_values(fits: _Fits, bounds: Bounds) -> Float[Array, "n G"]:
    if fits.nearest is None:
        nearest, before = fits.values, shifted(fits.values, 1, np.nan)
    else:
        nearest, before = at(fits.values, fits.nearest), at(fits.values, fits.nearest - 1)
    # A reading that differs from the one before it is not within a plateau.
    scale = jnp.where(jnp.abs(nearest - before) > 0, 0, jnp.abs(fits.deviations))
    smoothed = snapped(fits.deviations + fits.origin, nearest, scale)
    return jnp.where(fits.valid, clip(smoothed, bounds), jnp.nan)


def squared_error(fits: _Fits, bounds: Bounds) -> Float[Array, " n"]:
    return jnp.sum(jnp.where(fits.valid, fits.deviations - (fits.values - fits.origin), 0) ** 2, 1)


def _locate(row: tuple[Sampling, Precise | None], *, method: LocalPolynomial) -> Windows:
    return locate(*row, method.degree, method.leave_out)


def _sharing_weights(batch: Batch, windows: Windows, bounds: Bounds, **options: Any) -> Outcome:
    """Curves with the same readings present, whose fits are one weighted sum of their values."""
    return _fit_rows(batch.curves.values, *take_rows((batch, windows), 0), bounds, **options)


def _sharing_kernel(
    batch: Batch, _: None, bounds: Bounds, *, finish: Callable, method: LocalPolynomial
) -> Outcome:
    """Curves with their own holes in shared times. Any with a short window are redone alone."""
    (values, sampling), bandwidth = batch[:2]
    complete = without_holes(take_rows(sampling, 0))
    common = Batch(Curve(values, complete), bandwidth[0])
    present = jnp.broadcast_to(sampling.present, values.shape)
    options = {"finish": finish, "method": method}
    shared = _fit_rows(
        values, common, _locate((complete, None), method=method), bounds, present, **options
    )

    def alone(rows: Array) -> Outcome:
        return _each_alone(take_rows(batch, rows, len(values)), None, bounds, **options)

    reach = 0.9 * method.kernel.core * jax.lax.stop_gradient(bandwidth[0])
    filled = well_filled(sampling, reach, method.degree + 1 + (method.leave_out is not None))
    return redo_where(~jnp.broadcast_to(filled, len(values)), alone, shared)


def _each_alone(batch: Batch, _: None, bounds: Bounds, **options: Any) -> Outcome:
    def alone(row: Batch) -> Outcome:
        windows = _locate((row.curves.sampling, row.grid), method=options["method"])
        found = take_rows(_fit_rows(row.curves.values[None], row, windows, bounds, **options), 0)
        return found._replace(stretches=None if row.grid is None else windows.stretch)

    return vmap_rows(alone, batch)


def _fit_rows(
    values: Float[Array, "n N"],
    common: Batch,
    windows: Windows,
    bounds: Bounds,
    present: Bool[Array, "n N"] | None = None,
    *,
    finish: Callable,
    method: LocalPolynomial,
) -> Outcome:
    """Rows of values, with one sampling, bandwidth and grid in `common`."""
    (_, sampling), bandwidth, grid = common
    read, wanted = (
        (sampling.present[None], windows.wanted[None]) if present is None else (present,) * 2
    )
    low, high = extent(values, read, 1)
    origin, sound = nearest_zero(low, high)[:, None], jnp.isfinite(low) & (bandwidth > 0)
    centred = jnp.where(read & sound[:, None], values - origin, 0)
    usable = jnp.where(bandwidth > 0, bandwidth, 1)
    deviations = local_polynomial(centred, sampling, windows, usable, method, present)
    served = wanted & ~windows.too_narrow(bandwidth, method.kernel)[None]
    usage = Usage(*(jnp.where(sound, count_true(x), 0) for x in (wanted, served)))
    nearest = None if grid is None else windows.nearest
    return Outcome(
        finish(_Fits(values, origin, deviations, wanted & sound[:, None], nearest), bounds), usage
    )


def as_bandwidth(bandwidth: Duration, curves: Curves) -> Float[Array, "*n"]:
    paired = in_curve_order(bandwidth, curves.labels, "bandwidth")
    array = as_positive(as_duration(paired, "bandwidth", curves.time_unit), "bandwidth")
    one_or_each(array, len(curves), "bandwidth")
    return as_working(array)


def unless_too_narrow(
    result: AnyArray, usage: Usage, batch: Batch, method: LocalPolynomial, unit: str | None
) -> AnyArray:
    """Refuse a bandwidth that nearly every window had to widen."""

    def explain(_: np.ndarray) -> str:
        sampling = batch.curves.sampling
        windows = known(
            map_rows(_locate, (sampling, batch.grid), cost=sampling.length, method=method)
        )
        least = np.quantile(windows.needed[windows.wanted], _LEAST_SERVED, method="higher")
        return (
            f"`bandwidth` {np.max(known(batch.bandwidth)):.3g} is too small: nearly every window "
            f"holds fewer than the {method.degree + 1} distinct times that a fit needs. The "
            f"smallest usable one is about {1.01 * least / method.kernel.core:.3g}, in the curves' "
            f"{unit or 'units of time'}."
        )

    return refuse(result, usage.hopeless(), explain)

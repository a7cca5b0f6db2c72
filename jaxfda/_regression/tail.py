"""Local linear expectile and quantile regression of a number on a curve."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from .._checks.arguments import (
    as_count,
    as_numbers,
    as_positive,
    as_scalar,
    check_resolved,
    one_each,
    without_infinity,
)
from .._checks.messages import flagged, has_nan, missing, warn
from .._checks.types import Frame, Ids, Numbers
from .._data.alignment import align, common_grid
from .._data.curves import Curves, as_curves
from .._data.labels import Labels
from .._data.pairing import in_curve_order, or_labels_of
from .._data.sample import Sample, read_sample
from .._math.arithmetic import extent
from .._math.kernels import as_kernel
from .._math.selection import median
from .._runtime.arrays import as_working, float_type, held_constant, surely, to_jax
from .._runtime.compiling import compiled
from .._runtime.precise import Precise
from .._runtime.sizes import pad, padded_length
from .._runtime.tracing import Portable, Traced
from .fit import cross_validate
from .local_tail import TailModel, Window, held_out_losses
from .losses import Level
from .metrics import L2Metric, Metric, PCAMetric, learn_embedding
from .neighbours import Geometry, Pairwise, Points, Training, slots_for
from .sites import SpatialKernel, coordinate_names
from .tail_fit import ExpectileFit, Selection, Trends
from .trend import fit_trend

_MOST_SLOPES = 12
_CANDIDATES = 20
_MOST_NEIGHBOURS_TRIED = 1024


def expectile_regression(
    curves: Curves,
    y: Numbers,
    level: Numbers = 0.5,
    *,
    metric: Metric | Pairwise | None = None,
    neighbours: int | Sequence[int] | None = None,
    bandwidth: Numbers | None = None,
    slopes: int = 1,
    kernel: str = "epanechnikov",
    sites: Numbers | Frame | None = None,
    groups: Ids | str | None = None,
    weights: Numbers | None = None,
    optimizer: optax.GradientTransformation | None = None,
    locating: Pairwise | None = None,
    site_bandwidths: tuple[Numbers | None, Numbers | None] = (None, None),
    site_distance: str = "euclidean",
) -> ExpectileFit:
    """Predict an expectile of a number from a curve, by a local linear fit.

    At a new curve x the prediction is the β₁ that minimises
    Σᵢ K(d(x, Xᵢ)/λ) `expectile_loss`(Yᵢ − β₁ − β₂ α(Xᵢ, x), level), eq. 6 of Laksaci et al. (2023).
    Derivatives in the responses, curves, bandwidth and level are taken at the solution.

    With neither `neighbours` nor `bandwidth`, k is chosen by the held-out loss at the levels asked
    for. Responses that come down to zero but never pass it, as counts do, then get no negative
    prediction.

    Args:
        curves: The predictors. Missing readings, and curves with their own times, are brought to
            a common grid by linear interpolation.
        y: A response for each curve. Curves with a NaN response are left out, with a warning.
        level: A number strictly between 0 and 1, or a vector of them; predictions never cross.
        metric: d. `PCAMetric()` by default, `L2Metric()`, `DerivativeMetric()`, or a JAX function
            of two curves' values on the common grid.
        neighbours: k, which makes λ the distance to the k-th nearest training curve; or a list of
            candidates to cross-validate.
        bandwidth: A fixed λ, in the metric's units.
        slopes: How many principal scores of the metric make up α. 0 is the local constant fit,
            and 1 is the paper's. Slopes that the neighbours cannot identify are dropped.
        kernel: As in `smooth`.
        sites: `(n, d)` coordinates. Curves and responses are then detrended over space first, and
            `predict` adds the response's trend back.
        groups: A label for each curve. Cross-validation and bands hold out whole groups. Ids in
            several parts are grouped as in `global_frechet`.
        weights: A non-negative weight for each curve.
        optimizer: An optax optimiser, as in `tune`, in place of the default damped Newton steps.
            It sees a standardised problem, so its learning rate does not depend on units.
        locating: α, in place of `slopes`: a JAX function of a training curve's values and x's,
            giving a number or a vector.
        site_bandwidths: For the trends of the curves and of the response; None is cross-validated.
        site_distance: The `distance` of `spatial_trend`.

    Returns:
        The fit, for `predict`, `cv_error` and `bootstrap_band`.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> june = fda.Curves.from_grid(data.maximum.values[:, :30])
        >>> july_peak = data.maximum.values[:, 30:61].max(1)
        >>> fit = fda.expectile_regression(june[:-1], july_peak[:-1], [0.5, 0.95], neighbours=40)
        >>> print(fit.predict(june[-1]).round())
        [[94. 98.]]
    """
    return _regress(False, **locals())


def quantile_regression(
    curves: Curves,
    y: Numbers,
    level: Numbers = 0.5,
    *,
    metric: Metric | Pairwise | None = None,
    neighbours: int | Sequence[int] | None = None,
    bandwidth: Numbers | None = None,
    slopes: int = 1,
    kernel: str = "epanechnikov",
    sites: Numbers | Frame | None = None,
    groups: Ids | str | None = None,
    weights: Numbers | None = None,
    optimizer: optax.GradientTransformation | None = None,
    locating: Pairwise | None = None,
    site_bandwidths: tuple[Numbers | None, Numbers | None] = (None, None),
    site_distance: str = "euclidean",
) -> ExpectileFit:
    """`expectile_regression` with `pinball_loss`, so that it predicts a quantile.

    The prediction is the β₁ that minimises
    Σᵢ K(d(x, Xᵢ)/λ) `pinball_loss`(Yᵢ − β₁ − β₂ α(Xᵢ, x), level). The fit passes through
    `slopes` + 1 training points, so its derivatives in the level and the bandwidth are zero.

    Args:
        curves: The predictors. This and all other arguments are as in `expectile_regression`.
        optimizer: Only chooses where the solver starts. That is an exact simplex, since the loss
            has no curvature.

    Returns:
        The fit, for `predict`, `cv_error` and `bootstrap_band`.
    """
    return _regress(True, **locals())


def _regress(quantile: bool, curves: Curves, y: Any, level: Any, **options: Any) -> ExpectileFit:
    curves, levels = as_curves(curves), Level.of(level)
    if levels.above.ndim > 1 or levels.above.size == 0:
        raise ValueError(
            f"`level` must be a number or a vector, but has shape {levels.above.shape}."
        )
    kernel, optimizer = as_kernel(options["kernel"]), Portable(options["optimizer"])
    grid, labels = common_grid(curves), or_labels_of(curves.labels, y)
    values, weights, groups = align(curves, grid), options["weights"], options["groups"]
    sample, values, y = _read_rows(labels, values, y, weights, groups)
    responses, trends = y, None
    if (sites := options["sites"]) is not None:
        spatial = SpatialKernel.of("gaussian", options["site_distance"])
        sites, names = spatial.paired_sites(sites, labels), coordinate_names(sites, labels)
        pairs = zip((values, y), options["site_bandwidths"], strict=True)
        trends = Trends(*(fit_trend(sites, x, sample.weights, h, spatial, names) for x, h in pairs))
        values, y = (trend.residuals() for trend in trends)

    metric, locating, slopes = options["metric"], options["locating"], options["slopes"]
    geometry, values = _geometry(grid, values, sample, metric, locating, slopes)
    (points, typical_size), slopes = _points(geometry, values, sample.weights), geometry.slopes
    training = Training(geometry, points, y, typical_size)
    sample, count = sample.ordered_by(y, points.size), len(curves)

    usable, neighbours = count - len(flagged(sample.weights[:count] == 0)), options["neighbours"]
    window, most = _as_window(neighbours, options["bandwidth"], usable, slopes)
    if quantile and neighbours is None and window.neighbours is not None:
        window = Window(_enough_for_tail(window.neighbours, levels, slopes + 1), None)
    is_mean, floor = not quantile and surely(levels.above == 0.5), as_working(-np.inf)
    model = TailModel(training, window, levels, floor, kernel, optimizer, quantile, is_mean)
    selection = None
    if window.neighbours is not None and window.neighbours.ndim:
        selection = Selection(window.neighbours, _errors(*held_constant((model, sample)), most))
        window, floor = Window(_best(*selection), None), _floor(responses, sample.weights)
        model = dataclasses.replace(model, window=window, floor=floor)
    return ExpectileFit(
        sample, model, grid, to_jax(selection), trends, count, most, curves.time_unit
    )


def _read_rows(
    labels: Labels, values: Array, y: Any, weights: Any, groups: Any
) -> tuple[Sample, Array, Array]:
    """The sample, and its curves and responses."""
    responses = one_each(as_numbers(in_curve_order(y, labels, "y"), "y"), len(labels), "y")
    responses = without_infinity(responses, "y")
    check_resolved(responses[None], "y", lambda _: "the sample")
    empty = np.union1d(missing(values), missing(responses))
    reason = "a NaN response, or readings over less than half of the curves' common times"
    if len(empty) == len(labels):
        raise ValueError(f"Every curve has {reason}. Curves must share one domain of time.")
    if len(empty):
        warn(f"Left out of the fit, for {reason}: {labels.name(empty)}.")
    sample = read_sample(labels, y, weights, groups, ~(has_nan(values) | has_nan(responses)))
    sample = sample.padded(padded_length(values, 0))
    return sample, sample.fitted_to(values), sample.fitted_to(as_working(responses))


def _errors(model: TailModel, sample: Sample, most: int) -> Float[Array, " c"]:
    """`cv_error` for each candidate number of neighbours, of which `most` is the greatest."""
    if sample.count_groups() < 2:
        raise ValueError(
            "Cross-validation needs at least two curves, or `groups`. Give `neighbours` instead."
        )
    slots = slots_for(most, len(sample.weights), model.kernel)
    return cross_validate(sample, lambda rows: held_out_losses(rows, model, sample, slots=slots))


@compiled
def _floor(y: Array, weights: Array) -> Array:
    """Zero, if the responses show it to be a bound by coming close to it from above."""
    y, used = jax.lax.stop_gradient(y), weights > 0
    least = extent(y, used)[0]
    return jnp.where(
        (least >= 0) & (least <= 0.05 * median(jnp.abs(y), used)), jnp.zeros(()), -jnp.inf
    )


@compiled
def _points(geometry: Geometry, values: Array, weights: Array) -> tuple[Points, Array]:
    points = geometry.points(values)
    return points, jnp.nan_to_num(median(points.size, weights > 0))


@compiled
def _enough_for_tail(candidates: Any, levels: Level, parameters: int) -> Array:
    """The same number of candidates, from a k at which the tail has a curve for each parameter.

    A quantile fit to fewer is passed too often: by about `parameters` / k more than it should be.
    """
    least = parameters / jnp.min(jnp.minimum(*jax.lax.stop_gradient(levels)))
    first, last = jnp.clip(jnp.nan_to_num(least), candidates[0], candidates[-1]), candidates[-1]
    return jnp.round(jnp.geomspace(first, last, len(candidates))).astype(candidates.dtype)


@compiled
def _best(candidates: Array, errors: Array) -> Array:
    return candidates[jnp.argmin(jnp.nan_to_num(errors, nan=jnp.inf))]


def _geometry(
    grid: Precise, values: Array, sample: Sample, metric: Any, locating: Any, slopes: int
) -> tuple[Geometry, Array]:
    """d and α, and the curves padded for them."""

    def traced(function: Any, name: str) -> Traced | None:
        if function is None:
            return None
        if isinstance(function, type) or not callable(function):
            raise TypeError(
                f"`{name}` must be a function of two curves' "
                f"values{', or a metric such as `PCAMetric()`' * (name == 'metric')}."
            )
        curve = jax.ShapeDtypeStruct(grid.shape, float_type())
        return Traced.with_derivatives(functools.partial(_as_floats, function), curve, curve)

    built_in = metric is None or isinstance(metric, Metric)
    functions = traced(None if built_in else metric, "metric"), traced(locating, "locating")
    # A user's metric has no axes of its own, so slopes follow those of L².
    metric = (metric or PCAMetric()) if built_in else L2Metric()
    width = metric.width(values)
    if not any(functions):  # Users' own functions must see the curves as they are.
        values = pad(values, width, 0, axis=1)
    slopes = as_count(slopes, "slopes", 0, _MOST_SLOPES)
    return Geometry(
        learn_embedding(metric, grid, values, sample.weights > 0, slopes), *functions
    ), values


def _as_floats(function: Any, a: Array, b: Array) -> Array:
    return jnp.asarray(function(a, b), float)


def _as_window(neighbours: Any, bandwidth: Any, count: int, slopes: int) -> tuple[Window, int]:
    """The window, with a vector of neighbours if k is to be chosen; and the most neighbours."""
    if bandwidth is not None:
        if neighbours is not None:
            raise ValueError("Give `neighbours` or `bandwidth`, not both.")
        bandwidth = as_scalar(as_positive(bandwidth, "bandwidth"), "bandwidth")
        return Window(None, as_working(bandwidth)), 0
    if neighbours is None:
        least = min(5 * (slopes + 1), count)
        most = max(min(count, _MOST_NEIGHBOURS_TRIED), least)
        neighbours = np.geomspace(least, most, _CANDIDATES).round().astype(int)
        return Window(as_working(neighbours), None), most
    given = [
        as_count(k, "neighbours", 1) for k in (neighbours if np.ndim(neighbours) else [neighbours])
    ]
    if not given or max(given) > count:
        raise ValueError(
            f"`neighbours` must be at most the number of usable training curves, {count}, but is "
            f"{neighbours}."
        )
    return Window(as_working(given if np.ndim(neighbours) else given[0]), None), max(given)

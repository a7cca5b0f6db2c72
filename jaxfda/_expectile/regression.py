"""Local linear expectile and quantile regression of a number on a curve."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._curves.alignment import align, common_grid
from .._curves.curves import Curves, as_curves
from .._curves.pairing import companion, groups_of, in_curve_order, or_labels_of
from .._numerics.arrays import eagerly, float_type, is_concrete, own, to_jax, view
from .._numerics.checks import (
    as_count,
    as_numbers,
    as_positive,
    as_scalar,
    as_share,
    as_weights,
    flagged,
    one_each,
    warn,
    without_infinity,
)
from .._numerics.kernels import as_kernel
from .._numerics.labels import Labels, group_codes
from .._numerics.linear import extent
from .._numerics.ordering import median
from .._numerics.padding import blanked, has_nan, pad, padded_length
from .._numerics.precise import check_resolved
from .._numerics.staging import compiled
from .._numerics.tracing import Portable, Traced
from .asymmetry import Asymmetry
from .fit import ExpectileFit, Selection, Trends, as_points, capacity
from .local import Reach, Recipe
from .metrics import L2Metric, Metric, PCAMetric, embed, prepare_grid
from .neighbours import Geometry, Pairwise, Training
from .trend import as_space, coordinate_names, fit_trend, sites_of
from .validation import cross_validate

_MOST_SLOPES = 12
_CANDIDATES = 20
_MOST_NEIGHBOURS_TRIED = 1024


def expectile_regression(
    curves: Curves,
    y: Any,
    level: Any = 0.5,
    *,
    metric: Metric | Pairwise | None = None,
    neighbours: Any = None,
    bandwidth: Any = None,
    slopes: int = 1,
    kernel: str = "epanechnikov",
    sites: Any = None,
    groups: Any = None,
    weights: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    locating: Pairwise | None = None,
    site_bandwidths: tuple[Any, Any] = (None, None),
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

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> june = fda.Curves.from_grid(data.maximum.values[:, :30])
        >>> july_peak = data.maximum.values[:, 30:61].max(1)
        >>> fit = fda.expectile_regression(june[:-1], july_peak[:-1], [0.5, 0.95], neighbours=40)
        >>> print(fit.predict(june[-1]).round())
        [[94. 98.]]
    """
    return _regress(2, **locals())


def quantile_regression(
    curves: Curves,
    y: Any,
    level: Any = 0.5,
    *,
    metric: Metric | Pairwise | None = None,
    neighbours: Any = None,
    bandwidth: Any = None,
    slopes: int = 1,
    kernel: str = "epanechnikov",
    sites: Any = None,
    groups: Any = None,
    weights: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    locating: Pairwise | None = None,
    site_bandwidths: tuple[Any, Any] = (None, None),
    site_distance: str = "euclidean",
) -> ExpectileFit:
    """`expectile_regression` with `pinball_loss`, so that it predicts a quantile.

    The arguments are the same. The default solver is an exact simplex, since the loss has no
    curvature; an `optimizer` only chooses where it starts. The fit passes through
    `slopes` + 1 training points, so its derivatives in the level and the bandwidth are zero.
    """
    return _regress(1, **locals())


def _regress(power: int, curves: Curves, y: Any, level: Any, **options: Any) -> ExpectileFit:
    curves = as_curves(curves)
    level = as_share(level, "level")
    if level.ndim > 1 or level.size == 0:
        raise ValueError(f"`level` must be a number or a vector, but has shape {level.shape}.")
    grid = common_grid(curves.sampling)
    asymmetry, labels = Asymmetry.of(level), or_labels_of(curves.labels, y)
    values, y, weights, groups, complete, count = _rows(
        labels,
        align(curves.values, curves.sampling, grid),
        y,
        options["weights"],
        options["groups"],
    )
    given = y

    trends = None
    if options["sites"] is not None:
        space = as_space("gaussian", options["site_distance"])
        names = coordinate_names(options["sites"], labels)
        sites = sites_of(dataclasses.replace(curves, labels=labels), options["sites"], space)
        pairs = zip((values, y), options["site_bandwidths"], strict=True)
        trends = Trends(
            *(fit_trend(sites, x, weights, bandwidth, space, names) for x, bandwidth in pairs)
        )
        values, y = (trend.residuals() for trend in trends)

    metric, geometry = _as_geometry(options["metric"], options["locating"], values.shape[1])
    slopes = as_count(options["slopes"], "slopes", 0, _MOST_SLOPES)
    # Users' own functions must see the curves as they are.
    width = values.shape[1] if geometry.needs_values else padded_length(values, 1)
    values = pad(values, width, 0, axis=1)
    embedding = embed(
        metric, prepare_grid(metric, grid, width), values, view(weights) > 0, axes=slopes
    )
    resolution = embedding.resolution
    if geometry.locating is not None:
        resolution = to_jax(np.zeros(jax.eval_shape(geometry.locating, values[0], values[0]).size))
    points = as_points(values, embedding, geometry)
    training = Training(points, y, weights, groups, resolution, _typical(points.size, weights))

    reach, candidates = _as_reach(
        options["neighbours"], options["bandwidth"], count, len(resolution)
    )
    recipe = Recipe(power, Portable(options["optimizer"]), as_kernel(options["kernel"]))
    floor = _floor(given, weights) if reach is None else own(-np.inf)
    selection, most = None, max(candidates, default=0)
    if reach is None:
        if is_concrete(weights) and len(np.unique(np.asarray(groups)[np.asarray(weights) > 0])) < 2:
            raise ValueError(
                "Cross-validation needs at least two curves, or `groups`. Give `neighbours` "
                "instead."
            )
        tried = Reach(to_jax(np.array(candidates)), None)
        if options["neighbours"] is None and power == 1:
            tried = Reach(_enough_for_tail(tried.neighbours, asymmetry, len(resolution) + 1), None)
        fixed = geometry, training, tried, asymmetry
        fixed = jax.tree.map(lambda x: x if is_concrete(x) else jax.lax.stop_gradient(x), fixed)
        errors = cross_validate(*fixed, recipe=recipe, capacity=capacity(most, training, recipe))
        selection = Selection(to_jax(tried.neighbours), errors)
        reach = Reach(_best(*selection), None)
    return ExpectileFit(
        asymmetry,
        selection,
        trends,
        reach,
        grid,
        embedding,
        geometry,
        training,
        complete,
        floor,
        recipe,
        len(curves),
        most,
        curves.time_unit,
    )


def _rows(
    labels: Labels, values: Array, y: Any, weights: Any, groups: Any
) -> tuple[Array, Array, Array, Array, Array, int]:
    """The training rows, padded; which of them are complete; and how many count."""
    count = len(labels)
    weights = as_weights(companion(weights, y, labels, "weights"), count)
    groups = groups_of(groups, y, labels)
    y = one_each(as_numbers(in_curve_order(y, labels, "y"), "y"), count, "y")
    y = without_infinity(y, "y")
    check_resolved(y[None], "y", lambda _: "the sample")
    no_curve, no_response = has_nan(values), has_nan(y)
    usable = _warn_of_missing(np.union1d(flagged(no_curve), flagged(no_response)), labels)
    if is_concrete(weights):
        usable &= weights > 0
    size = padded_length(values, 0)
    with eagerly((values, y)):
        empty = no_curve | no_response
    values, y, weights, complete = blanked(
        (values, own(y), weights, np.ones(count, float_type())), empty, size
    )
    return values, y, weights, pad(group_codes(groups, count), size, 0), complete, int(usable.sum())


def _warn_of_missing(empty: np.ndarray, labels: Labels) -> np.ndarray:
    reason = "a NaN response, or readings over less than half of the curves' common times"
    if len(empty) == len(labels):
        raise ValueError(f"Every curve has {reason}. Curves must share one domain of time.")
    if len(empty):
        warn(f"Left out of the fit, for {reason}: {labels.name(empty)}.")
    return ~np.isin(np.arange(len(labels)), empty)


@compiled
def _floor(y: Array, weights: Array) -> Array:
    """Zero, if the responses show it to be a bound by coming close to it from above."""
    y, weights = jax.lax.stop_gradient((y, weights))
    least = extent(y, weights > 0)[0]
    return jnp.where(
        (least >= 0) & (least <= 0.05 * median(jnp.abs(y), weights > 0)), jnp.zeros(()), -jnp.inf
    )


@compiled
def _typical(sizes: Array, weights: Array) -> Array:
    return jnp.nan_to_num(median(sizes, weights > 0))


@compiled
def _enough_for_tail(candidates: Any, levels: Asymmetry, parameters: int) -> Array:
    """The same number of candidates, from a k at which the tail has a curve for each parameter.

    A quantile fit to fewer is passed too often: by about `parameters` / k more than it should be.
    """
    least = parameters / jnp.min(jnp.minimum(*jax.lax.stop_gradient(levels)))
    first, last = jnp.clip(jnp.nan_to_num(least), candidates[0], candidates[-1]), candidates[-1]
    return jnp.round(jnp.geomspace(first, last, len(candidates))).astype(candidates.dtype)


@compiled
def _best(candidates: Array, errors: Array) -> Array:
    return candidates[jnp.argmin(jnp.nan_to_num(errors, nan=jnp.inf))]


def _as_geometry(metric: Any, locating: Any, length: int) -> tuple[Metric, Geometry]:
    def traced(function: Any, name: str) -> Traced | None:
        if function is None:
            return None
        if isinstance(function, type) or not callable(function):
            raise TypeError(
                f"`{name}` must be a function of two curves' "
                f"values{', or a metric such as `PCAMetric()`' * (name == 'metric')}."
            )
        curve = jax.ShapeDtypeStruct((length,), float_type())
        return Traced.with_derivatives(functools.partial(_as_floats, function), curve, curve)

    if metric is None or isinstance(metric, Metric):
        return metric or PCAMetric(), Geometry(None, traced(locating, "locating"))
    # A user's metric has no axes of its own, so slopes follow those of L².
    return L2Metric(), Geometry(traced(metric, "metric"), traced(locating, "locating"))


def _as_floats(function: Any, a: Array, b: Array) -> Array:
    return jnp.asarray(function(a, b), float)


def _as_reach(
    neighbours: Any, bandwidth: Any, count: int, slopes: int
) -> tuple[Reach | None, list[int]]:
    """The reach, or None if it is to be chosen; and the numbers of neighbours in play."""
    if bandwidth is not None:
        if neighbours is not None:
            raise ValueError("Give `neighbours` or `bandwidth`, not both.")
        return Reach(None, to_jax(as_scalar(as_positive(bandwidth, "bandwidth"), "bandwidth"))), []
    if neighbours is None:
        least = min(5 * (slopes + 1), count)
        most = max(min(count, _MOST_NEIGHBOURS_TRIED), least)
        return None, np.geomspace(least, most, _CANDIDATES).round().astype(int).tolist()
    given = [
        as_count(k, "neighbours", 1) for k in (neighbours if np.ndim(neighbours) else [neighbours])
    ]
    if not given or max(given) > count:
        raise ValueError(
            f"`neighbours` must be at most the number of usable training curves, {count}, but is "
            f"{neighbours}."
        )
    return (None if np.ndim(neighbours) else Reach(to_jax(np.array(given[0])), None)), given

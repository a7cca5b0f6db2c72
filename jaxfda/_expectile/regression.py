"""Local linear expectile and quantile regression of a number on a curve."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._curves.alignment import align, common_grid
from .._curves.curves import Curves, as_curves
from .._curves.pairing import in_curve_order
from .._curves.tables import id_column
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
from .._numerics.padding import blanked, has_nan, pad, padded_length
from .._numerics.staging import compiled
from .._numerics.tracing import Traced
from .fit import ExpectileFit, Selection, Trends, as_points, capacity, cross_validate
from .local import Reach, Recipe
from .metrics import L2Metric, Metric, PCAMetric, embed, prepare_grid
from .neighbours import Geometry, Pairwise, Training
from .newton import fit_expectile
from .simplex import fit_quantile
from .trend import as_space, fit_trend, sites_of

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

    With neither `neighbours` nor `bandwidth`, k is cross-validated, and predictions are guarded:
    they stay within half their range of the neighbours' responses, and are not negative unless
    some training response is.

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
        groups: A label for each curve. Cross-validation and bands hold out whole groups.
        weights: A non-negative weight for each curve.
        optimizer: Any optax optimiser, in place of the default damped Newton steps. It sees a
            standardised problem, so its learning rate does not depend on the data's units.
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
    return _regress(fit_expectile, **locals())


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
    return _regress(fit_quantile, **locals())


def _regress(solver: Callable, curves: Curves, y: Any, level: Any, **options: Any) -> ExpectileFit:
    curves = as_curves(curves)
    level = as_share(level, "level")
    if level.ndim > 1 or level.size == 0:
        raise ValueError(f"`level` must be a number or a vector, but has shape {level.shape}.")
    grid = common_grid(curves.sampling)
    values, y, weights, groups, count = _rows(
        curves,
        align(curves.values, curves.sampling, grid),
        y,
        options["weights"],
        options["groups"],
    )
    given = y

    trends = None
    if options["sites"] is not None:
        space = as_space("gaussian", options["site_distance"])
        sites = sites_of(curves, options["sites"], space)
        pairs = zip((values, y), options["site_bandwidths"], strict=True)
        trends = Trends(*(fit_trend(sites, x, weights, bandwidth, space) for x, bandwidth in pairs))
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
    training = Training(as_points(values, embedding, geometry), y, weights, groups, resolution)

    reach, candidates = _as_reach(
        options["neighbours"], options["bandwidth"], count, len(resolution)
    )
    recipe = Recipe(solver, options["optimizer"], as_kernel(options["kernel"]), reach is None)
    selection, most = None, max(candidates, default=0)
    if reach is None:
        if is_concrete(weights) and len(np.unique(np.asarray(groups)[np.asarray(weights) > 0])) < 2:
            raise ValueError(
                "Cross-validation needs at least two curves, or `groups`. Give `neighbours` "
                "instead."
            )
        tried = Reach(to_jax(np.array(candidates)), None)
        fixed = (
            (geometry, training)
            if is_concrete((geometry, training))
            else jax.lax.stop_gradient((geometry, training))
        )
        errors = cross_validate(
            *fixed, tried, recipe=recipe, capacity=capacity(most, training, recipe)
        )
        selection = Selection(to_jax(np.array(candidates)), errors)
        reach = Reach(_best(*selection), None)
    floor = _floor(given, weights) if recipe.guarded else own(-np.inf)
    return ExpectileFit(
        to_jax(level),
        selection,
        trends,
        reach,
        grid,
        embedding,
        geometry,
        training,
        floor,
        recipe,
        most,
        curves.time_unit,
    )


def _rows(
    curves: Curves, values: Array, y: Any, weights: Any, groups: Any
) -> tuple[Array, Array, Array, Array, int]:
    """The training rows, padded, and how many of them count."""
    count, labels = len(curves), curves.labels
    y = one_each(as_numbers(in_curve_order(y, labels, "y"), "y"), count, "y")
    y = without_infinity(y, "y")
    weights = as_weights(in_curve_order(weights, labels, "weights"), count)
    groups = (
        id_column(labels, groups)
        if isinstance(groups, str)
        else in_curve_order(groups, labels, "groups")
    )
    no_curve, no_response = has_nan(values), has_nan(y)
    usable = _warn_of_missing(np.union1d(flagged(no_curve), flagged(no_response)), labels)
    if is_concrete(weights):
        usable &= weights > 0
    size = padded_length(values, 0)
    with eagerly((values, y)):
        empty = no_curve | no_response
    rows = blanked((values, own(y), weights), empty, size)
    return *rows, pad(group_codes(groups, count), size, 0), int(usable.sum())


def _warn_of_missing(empty: np.ndarray, labels: Labels) -> np.ndarray:
    reason = "a NaN response, or readings over less than half of the curves' common times"
    if len(empty) == len(labels):
        raise ValueError(f"Every curve has {reason}. Curves must share one domain of time.")
    if len(empty):
        warn(f"Left out of the fit, for {reason}: {labels.name(empty)}.")
    return ~np.isin(np.arange(len(labels)), empty)


@compiled
def _floor(y: Array, weights: Array) -> Array:
    return jnp.where(jnp.any((y < 0) & (weights > 0)), -jnp.inf, jnp.zeros(()))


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
        return Traced.of(lambda a, b: jnp.asarray(function(a, b), float), curve, curve)

    if metric is None or isinstance(metric, Metric):
        return metric or PCAMetric(), Geometry(None, traced(locating, "locating"))
    # A user's metric has no axes of its own, so slopes follow those of L².
    return L2Metric(), Geometry(traced(metric, "metric"), traced(locating, "locating"))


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
        most = max(min(count // 2, _MOST_NEIGHBOURS_TRIED), least)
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

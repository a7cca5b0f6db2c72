"""The mean, eigenfunctions and scores of a sample, whether it is dense or sparse.

Time runs from 0 to 1 here, and values are centred and scaled, until `_in_units`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data.alignment import Interpolation
from .._data.sampling import Curve
from .._math.arithmetic import choose, contract, extent, nearest_zero, ratio, root, weighted_mean
from .._math.components import principal_axes
from .._math.least_squares import orthonormalise, rank_tolerance
from .._math.ordering import positions
from .._runtime.arrays import AnyArray, surely, take_rows
from .._runtime.chunks import map_rows, vmap_rows
from .._runtime.compiling import either
from .._runtime.precise import Precise
from .._runtime.primitives import at, running_count
from . import sparse
from .dense import interpolate, pool, random_signs
from .design import is_complete
from .factors import Factors
from .grids import locate, locate_evenly, place
from .scores import predict_scores

# Dense curves are smoothed not at all if noise is under the first share of their variance, and
# fully if it is over the second.
_QUIET, _NOISY = 0.01, 0.03
# On a coarse grid the curves' own bends pass for noise at first, and less so with each pass.
_PASSES = 4
# As a share of the curves' spread. Factors finer than this have wild derivatives in float32.
_LEAST_NOISE = 5e-3
# A share of variance so small that it may be rounding.
_LEAST_SHARE = 1e-7
# Even a small sample takes enough steps to repay some optimisation of the program.
_LEAST_WORK = 2**21


class Decomposition(NamedTuple):
    mean: Float[Array, " G"]
    components: Float[Array, "K G"]
    variances: Float[Array, " K"]
    scores: Float[Array, "n K"]
    noise: Float[Array, ""]


class _Standardised(NamedTuple):
    values: Float[Array, "n N"]
    """Zero where not `counted`."""
    counted: Bool[Array, "n N"]
    centre: Float[Array, ""]
    scale: Float[Array, ""]


def decompose(
    curves: Curve, grid: Precise, dense: Bool[AnyArray, ""], *, count: int, exact: bool
) -> Decomposition:
    """The leading `count` components. Unless `exact`, those lost in the noise have no variance."""

    def run(method: Callable[..., Decomposition]) -> Decomposition:
        # The sample goes as one row, to say that the work far exceeds the size of the input.
        sample, cost = take_rows(curves, None), _LEAST_WORK + 16 * curves.values.size
        return take_rows(map_rows(method, sample, grid, cost=cost, count=count, exact=exact), 0)

    def skipped() -> Decomposition:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: run(_dense)))

    if surely(~dense):
        return run(_sparse)
    # Under `vmap` each sample keeps its own method, and a method that none needs is not run.
    found = either(~dense, skipped, lambda: run(_dense))
    return either(dense, lambda: found, lambda: choose(dense, found, run(_sparse)))


def _dense(curves: Curve, grid: Precise, *, count: int, exact: bool) -> Decomposition:
    """From the factors that `denoise` also uses."""
    data, sampling = _standardise(curves), curves.sampling
    onto_grid = vmap_rows(lambda row: Interpolation.onto(grid, row), sampling)
    from_grid, quadrature = locate(sampling.times, grid), _trapezoid(place(grid, grid))
    # Only the complete curves shape the fit, but all are given scores.
    complete = is_complete(sampling, grid) & data.counted.any(1)
    weights = 1.0 * (complete | ~complete.any())  # A sparse sample under `vmap` must stay finite.
    size, readings = weights.sum(), jnp.maximum(data.counted.sum(1), 1)

    def moments(filled: Array) -> tuple[Array, Array, Array]:
        """The mean, rows whose products sum to the covariance, and the total variance."""
        average = weighted_mean(filled, weights)
        centred = (filled - average[None]) * (weights * ratio(1, root(size - 1)))[:, None]
        return average, centred, jnp.sum(centred**2 * quadrature[None])

    least = _LEAST_NOISE * root(moments(interpolate(onto_grid, data.values))[2])
    scaled = Curve(data.values, sampling)
    pooled = pool(scaled, onto_grid, from_grid, weights, _signs(data), _PASSES, least)
    filled = pooled.on_grid + interpolate(onto_grid, data.values - pooled.fitted)
    average, centred, total = moments(filled)
    noise = weighted_mean(jnp.sum(pooled.noise**2, 1) / readings, weights)
    smoothing = jnp.clip((ratio(noise, total) - _QUIET) / (_NOISY - _QUIET), 0, 1)

    # What smoothing takes from the mean is kept as far as it exceeds noise (James and Stein 1961).
    rough = average - pooled.factors.mean
    mean = average - smoothing * jnp.minimum(ratio(noise / size, jnp.mean(rough**2)), 1) * rough

    space = orthonormalise(pooled.factors.components, quadrature, rank_tolerance()).columns
    loadings, rest = _split_covariance(centred, space, quadrature, smoothing)
    loadings = jnp.concatenate([loadings, rest]) if exact else loadings
    components, variances = _eigenfunctions(loadings, quadrature, max(count, len(space)))
    # White noise adds about σ²/N to the variance in any smooth direction.
    variances = jnp.maximum(variances - noise * weighted_mean(1 / readings, weights), 0)
    real = jnp.sum(contract("kg,jg->kj", components, space * quadrature[None]) ** 2, 1) > 0.5
    variances *= (real | (jnp.arange(len(variances)) < count)) if exact else 1
    # The noise keeps its shape over time, but not the floor on its size.
    profile = ratio(pooled.variance, pooled.variance.mean(), 1) * (noise + 1e-9 * total)
    scores = _scores(data, from_grid, Factors(mean, components), variances, profile)
    kept = exact | (variances > _LEAST_SHARE * variances.sum())
    found = Decomposition(mean, components, variances * kept, scores * kept[None], noise)
    return _in_units(found, data, grid, count)


def _split_covariance(
    centred: Float[Array, "n G"], space: Float[Array, "K G"], quadrature: Array, smoothing: Array
) -> tuple[Float[Array, "K G"], Float[Array, "n G"]]:
    """Loadings for what the curves' coordinates in an orthonormal `space` explain, and the rest.

    With no `smoothing`, the two together have the sample's covariance. With full smoothing, the
    first lie within the space.
    """
    coordinates = contract("ng,kg->kn", centred, space * quadrature[None])
    outside = centred - contract("kn,kg->ng", coordinates, space)
    scores = orthonormalise(coordinates, jnp.ones(len(centred)), rank_tolerance()).columns
    within = contract("jn,kn,kg->jg", scores, coordinates, space)
    beyond = contract("jn,ng->jg", scores, outside)
    return within + (1 - smoothing) * beyond, outside - contract("jn,jg->ng", scores, beyond)


def _sparse(curves: Curve, grid: Precise, *, count: int, exact: bool) -> Decomposition:
    """The fit has a grid of its own, and is only tabulated on this one."""
    data, size = _standardise(curves), sparse.GRID
    from_grid = locate_evenly(curves.sampling.times, grid, size)
    rank = int(np.clip(count * exact, sparse.RANK, sparse.FREQUENCIES))
    (mean, loadings), noise = sparse.fit_factors((data.values, data.counted, from_grid), rank)
    quadrature = _trapezoid(jnp.linspace(0, 1, size))
    components, variances = _eigenfunctions(loadings, quadrature, max(count, rank))
    # Noise hides a component weaker than this (Baik, Ben Arous and Péché 2005).
    real = variances > noise / jnp.sqrt(data.counted.sum())
    asked = (jnp.arange(len(variances)) < count * exact) & (variances > _LEAST_SHARE * noise)
    variances *= real | asked
    scores = _scores(data, from_grid, Factors(mean, components), variances, jnp.full(size, noise))
    tabulate = locate_evenly(grid, grid, size)
    found = Decomposition(tabulate(mean), tabulate(components), variances, scores, noise)
    return _in_units(found, data, grid, count)


def _standardise(curves: Curve) -> _Standardised:
    values, present = curves.values, curves.sampling.present
    counted = present & ~jnp.any(present & jnp.isnan(values), 1, keepdims=True)
    origin = nearest_zero(*extent(values.ravel(), counted.ravel()))
    values = jnp.where(counted, values - origin, 0)
    mean = values.sum() / counted.sum()
    values = jnp.where(counted, values - mean, 0)
    scale = jax.lax.stop_gradient(jnp.abs(values).max())
    return _Standardised(values * ratio(1, scale), counted, origin + mean, scale)


def _signs(data: _Standardised) -> Float[Array, "n N"]:
    """A random sign for each reading, which no absent reading beside it changes."""
    order, ranks = jax.vmap(positions)(data.counted), running_count(data.counted)
    packed = jnp.where(order < order.shape[1], jax.vmap(at)(data.values, order), jnp.nan)
    return jax.vmap(at)(random_signs(packed)[0], ranks - 1)


def _trapezoid(times: Float[Array, " G"]) -> Float[Array, " G"]:
    """The rule's weights. Those of repeated times stay positive, so that they can divide."""
    edges = jnp.concatenate([times[:1], times, times[-1:]])
    return jnp.maximum((edges[2:] - edges[:-2]) / 2, 1e-6 / len(times))


def _eigenfunctions(
    loadings: Float[Array, "J G"], quadrature: Float[Array, " G"], count: int
) -> tuple[Float[Array, "count G"], Float[Array, " count"]]:
    """The leading eigenfunctions and eigenvalues of the covariance Σⱼ Lⱼ(s) Lⱼ(t)."""
    lengths = jnp.sqrt(quadrature)[None]
    # Added rows of zeros complete the orthonormal set beyond the covariance's rank.
    scaled = jnp.pad(loadings * lengths, ((0, max(count - len(loadings), 0)), (0, 0)))
    # At unit size, loadings that have all but vanished still have finite derivatives.
    largest = jax.lax.stop_gradient(jnp.abs(scaled).max())
    axes = principal_axes(scaled * ratio(1, largest * (largest > 1e-12)), count)
    components = axes.T / lengths
    # A plain integral is zero for a sine or a cosine, whose sign rounding would then decide.
    tilted = contract("kg,g->k", components, quadrature * jnp.exp(quadrature.cumsum()))
    variances = jnp.sum(contract("jg,gk->jk", scaled, axes) ** 2, 0)
    return jnp.where(tilted[:, None] < 0, -components, components), variances


def _scores(
    data: _Standardised, from_grid: Interpolation, unit: Factors, variances: Array, noise: Array
) -> Float[Array, "n K"]:
    """The best linear predictions of scores on orthonormal components."""
    deviations = root(variances)
    factors = Factors(unit.mean, unit.components * deviations[:, None])
    rows, cost = (data.values, data.counted, from_grid), len(variances) * data.values.shape[1]
    scores = map_rows(predict_scores, rows, factors, noise, cost=cost)
    return scores * deviations[None]


def _in_units(
    found: Decomposition, data: _Standardised, grid: Precise, count: int
) -> Decomposition:
    length = jnp.sqrt(grid[-1] - grid[0])
    size = data.scale * length
    return Decomposition(
        data.centre + data.scale * found.mean,
        found.components[:count] / length,
        # Rounding may put equal eigenvalues out of order.
        jax.lax.cummin(found.variances[:count]) * size**2,
        jnp.where(data.counted.any(1, keepdims=True), found.scores[:, :count] * size, jnp.nan),
        found.noise * data.scale**2,
    )

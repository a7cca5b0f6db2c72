"""The mean, eigenfunctions and scores of a sample, whether it is dense or sparse.

Time runs from 0 to 1 here, and values are centred and scaled, until `_in_units`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data.alignment import Interpolation
from .._data.sampling import Curve
from .._math.arithmetic import contract, extent, nearest_zero, ratio, root, weighted_mean
from .._math.components import principal_axes
from .._math.least_squares import orthonormalise, rank_tolerance
from .._math.ordering import positions
from .._runtime.chunks import map_rows, vmap_rows
from .._runtime.compiling import compiled
from .._runtime.precise import Precise
from .._runtime.primitives import at, running_count
from . import sparse
from .dense import interpolate, pool, random_signs
from .design import is_complete
from .factors import Factors
from .grids import between_entries, locate, place
from .scores import predict_scores

# A component that nobody asked for is dropped under this share of the curves' variance.
_LEAST_SHARE = 1e-7
# In a sparse sample, a component under this share of the noise's variance is one still vanishing.
_LEAST_VISIBLE = 1e-3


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


@compiled
def decompose_dense(curves: Curve, grid: Precise, *, count: int, exact: bool) -> Decomposition:
    """The leading `count` components. Unless `exact`, those lost in the noise have no variance."""
    data, sampling = _standardise(curves), curves.sampling
    onto_grid = vmap_rows(lambda row: Interpolation.onto(grid, row), sampling)
    from_grid, quadrature = locate(sampling.times, grid), _trapezoid(place(grid, grid))
    weights = 1.0 * (is_complete(sampling, grid) & data.counted.any(1))
    size = weights.sum()
    # Only the complete curves shape the fit. The others' readings count when scores are predicted.
    pooled = pool(Curve(data.values, sampling), onto_grid, from_grid, weights, _signs(data))
    filled = pooled.on_grid + interpolate(onto_grid, data.values - pooled.fitted)
    readings = jnp.maximum(data.counted.sum(1), 1)
    noise = weighted_mean(jnp.sum(pooled.noise**2, 1) / readings, weights)

    # What smoothing took from the mean returns, as far as it exceeds noise (James and Stein 1961).
    average = weighted_mean(filled, weights)
    rough = average - pooled.factors.mean
    mean = average - jnp.minimum(ratio(noise / size, jnp.mean(rough**2)), 1) * rough

    # The factors give the space in which the curves vary, and the curves their covariance in it.
    centred = (filled - average[None]) * (weights * ratio(1, root(size - 1)))[:, None]
    space = orthonormalise(pooled.factors.components, quadrature, rank_tolerance()).columns
    coordinates = contract("ng,kg->kn", centred, space * quadrature[None])
    turn = orthonormalise(coordinates, weights, rank_tolerance()).columns
    loadings = contract("jn,kn,kg->jg", turn, coordinates, space)
    if exact:  # The rest of the space holds the components that smoothing left out.
        outside = centred - contract("kn,kg->ng", coordinates, space)
        loadings = jnp.concatenate([loadings, outside])
    components, variances = _eigenfunctions(loadings, quadrature, max(count, len(space)))
    # White noise adds about σ²/N to the variance in any smooth direction.
    variances = jnp.maximum(variances - noise * weighted_mean(1 / readings, weights), 0)
    inside = jnp.sum(contract("kg,jg->kj", components, space * quadrature[None]) ** 2, 1) > 0.5
    wanted = inside & (variances > _LEAST_SHARE * variances.sum())
    variances *= wanted | (jnp.arange(len(variances)) < count * exact)
    scores = _scores(data, from_grid, Factors(mean, components), variances, pooled.variance)
    return _in_units(Decomposition(mean, components, variances, scores, noise), data, grid, count)


@compiled
def decompose_sparse(curves: Curve, grid: Precise, *, count: int, exact: bool) -> Decomposition:
    """As `decompose_dense`. The fit has a grid of its own, and is only tabulated on this one."""
    data, size = _standardise(curves), sparse.GRID
    from_grid = between_entries(place(curves.sampling.times, grid) * (size - 1), size)
    rank = int(np.clip(count * exact, sparse.RANK, sparse.FREQUENCIES))
    (mean, loadings), noise = sparse.fit_factors((data.values, data.counted, from_grid), rank)
    quadrature = _trapezoid(jnp.linspace(0, 1, size))
    components, variances = _eigenfunctions(loadings, quadrature, max(count, rank))
    variances *= variances > _LEAST_VISIBLE * noise
    scores = _scores(data, from_grid, Factors(mean, components), variances, jnp.full(size, noise))
    tabulate = between_entries(place(grid, grid) * (size - 1), size)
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
    axes = principal_axes(scaled, count)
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

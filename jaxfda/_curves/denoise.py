"""Denoise each curve with what the whole sample knows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import adopt, is_concrete, namespace, view
from .._numerics.checks import flagged, warn
from .._numerics.chunks import map_rows
from .._numerics.linear import contract, inverse, nearest_zero, ratio, root, weighted_mean
from .._numerics.ordering import at, median, own_order, positions, running_count
from .._numerics.padding import bucket, padded_length, trim
from .._numerics.precise import Precise
from .._numerics.staging import compiled, each, staged
from .alignment import align, joint_grid
from .bandwidth import check_enough, padded_batch, search
from .batch import as_method, held_out_fits, smooth_batch
from .curves import Curves, as_curves
from .factors import Factors, estimate, shrink
from .sampling import Sampling

_PASSES = 2
_NUDGE = 0.25
_LEAST_GRID = 128


def denoise(curves: Curves) -> Curves:
    """Reconstruct each curve from the whole sample's smoothed mean and principal components.

    Scores are best linear predictions from each curve's own readings, weighted by a noise variance
    that may change over time. What the components miss is smoothed and kept. The result is then
    mixed with plain `smooth` in the proportion that minimises an estimate of the error, so little
    is lost when curves are few or share no structure. Every choice is made from the data.

    Readings may be irregular or missing. The noise is taken to be independent between readings.

    Returns:
        Curves at the readings' own times.

    Examples:
        >>> data = fda.simulate.curves(jax.random.key(0), 200, 100, noise=1.0)
        >>> noisy, truth = data.observed, fda.exceedance(data.truth)
        >>> def error(curves):
        ...     return round(float(fda.wasserstein(fda.exceedance(curves), truth).mean()), 1)
        >>> error(noisy), error(fda.smooth(noisy)), error(fda.denoise(noisy))
        (0.4, 0.3, 0.2)
    """
    curves = as_curves(curves)
    check_enough(curves, as_method("epanechnikov", 1, 0), None)
    count, length = curves.values.shape
    # Shared times are kept as the grid, which for regular ones spares any interpolation.
    shared = curves.sampling.times.shape[0] == 1
    values, sampling = padded_batch(
        curves.values, curves.sampling, length if shared else padded_length(curves.values, 1)
    )
    grid = joint_grid(curves.sampling, length if shared else max(bucket(length), _LEAST_GRID))
    values = adopt(trim(trim(_denoise(values, sampling, grid), count), length, axis=1))
    if is_concrete(values) and len(empty := flagged(np.isnan(np.asarray(values)).all(1))):
        warn(
            f"The result is NaN for {curves.labels.name(empty)}: a curve needs readings at 2 "
            "distinct times."
        )
    return Curves(
        values, curves.sampling.smoothed(), curves.labels, curves.on_grid, curves.time_unit
    )


class _Places(NamedTuple):
    """Where each reading falls on the common grid."""

    cell: Int[Array, "#n N"]
    progress: Float[Array, "#n N"]

    def read(self, values: Float[Array, "... G"]) -> Float[Array, "... N"]:
        low = at(values, self.cell)
        return low + jnp.broadcast_to(self.progress, low.shape) * (at(values, self.cell + 1) - low)


class _Pooled(NamedTuple):
    """All is done twice, once with noise added, to see how far each estimate follows noise."""

    readings: Float[Array, "2 n N"]
    """Less `origin`."""
    fitted: Float[Array, "2 n N"]
    residuals: Float[Array, "2 n N"]
    counted: Bool[Array, "n N"]
    probe: Float[Array, "n N"]
    """The noise that was added, before scaling."""
    inflation: Float[Array, ""]
    """How much larger the noise's variance is with its outliers than without."""
    origin: Float[Array, ""]


@staged
def _denoise(values: Array, sampling: Sampling, grid: Precise) -> Array:
    linear, held_out = as_method("epanechnikov", 1), as_method("epanechnikov", 1, 0)
    pooled = _pool_twice(values, sampling, grid)
    readings, residuals = view(pooled.readings), view(pooled.residuals)
    xp = namespace(readings)

    def bandwidth(values: Array) -> Array:
        padded = padded_batch(values, sampling, padded_length(values, 1))
        return search(*padded, method=held_out)[0].value

    def smoothed(job: tuple[Array, Array]) -> Array:
        return smooth_batch(job[0], sampling, job[1], None, None, method=linear)[0]

    fixed = xp.stack([readings[0], residuals[0]])
    fixed = fixed if is_concrete(fixed) else jax.lax.stop_gradient(fixed)
    bandwidths = each(bandwidth, fixed)
    smooths = each(smoothed, (xp.concatenate([readings, residuals]), xp.repeat(bandwidths, 2)))
    return _mix(pooled, smooths, held_out_fits(fixed[1], sampling, bandwidths[1], method=held_out))


@compiled
def _pool_twice(values: Array, sampling: Sampling, grid: Precise) -> _Pooled:
    poolable = ~jnp.isnan(align(values, sampling, grid)).any(1, keepdims=True)
    counted = poolable & sampling.present
    origin = nearest_zero(jnp.nanmin(values), jnp.nanmax(values))
    signs = _signs(values)
    values -= origin

    def pool(probe: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        pooled, noise = _pool(
            jnp.where(counted, values + _NUDGE * probe, 0),
            sampling,
            grid,
            poolable[:, 0] * 1.0,
            signs[0],
        )
        typical = map_rows(_without_outliers, (noise, counted), cost=noise.shape[1])
        return typical * signs[1], (probe, pooled, ratio(jnp.sum(noise**2), jnp.sum(typical**2), 1))

    _, (probes, pooled, inflation) = jax.lax.scan(pool, jnp.zeros_like(values), length=2)
    readings = values[None] + _NUDGE * probes
    residuals = jnp.where(poolable, readings - pooled, jnp.nan)
    return _Pooled(readings, pooled, residuals, counted, probes[1], inflation[0], origin)


@compiled
def _mix(pooled: _Pooled, smooths: Float[Array, "4 n N"], guess: Float[Array, "n N"]) -> Array:
    """`smooths` are those of the readings and of the residuals, and `guess` is each residual as
    predicted without it.
    """
    plain, missed = jnp.split(smooths, 2)
    # Residuals that are pure noise predict nothing when held out, and then none of them is kept.
    guess, residuals = jnp.nan_to_num(guess), jax.lax.stop_gradient(pooled.residuals[0])
    kept = jnp.clip(ratio(jnp.nansum(guess * residuals), jnp.sum(guess**2)), 0, 1)

    comparable = pooled.counted & ~jnp.isnan(plain[0])
    change = pooled.fitted + kept * jnp.nan_to_num(missed) - jnp.nan_to_num(plain)
    change = jnp.where(comparable, change, 0)
    rough = jnp.where(comparable, pooled.readings[0] - plain[0], 0)
    trust = _trust(*jax.lax.stop_gradient((rough, change, pooled.probe, pooled.inflation)))
    return pooled.origin + plain[0] + trust * change[0]


def _trust(
    residuals: Array, change: Float[Array, "2 n N"], probe: Array, inflation: Array
) -> Array:
    """How far to go from the plain smooth towards the pooled one, by Stein's estimate of the error.

    The change helps insofar as it fits the plain residuals, less the part that merely follows
    their noise. Where that is uncertain, the plain smooth gets the benefit of the doubt.
    """
    follows_noise = jnp.sum(probe * (change[1] - change[0])) / _NUDGE
    # Outliers among the rough residuals may be noise, or jumps in the curve. Assume the worse.
    gain = jnp.sum(residuals * change[0]) - jnp.maximum(follows_noise, inflation * follows_noise)
    doubt = root(jnp.sum(probe**2 * (change[0] ** 2 + ((change[1] - change[0]) / _NUDGE) ** 2)))
    return jnp.clip(ratio(gain - 2 * doubt, jnp.sum(change[0] ** 2)), 0, 1)


def _signs(values: Float[Array, "n N"]) -> Float[Array, "2 n N"]:
    """Two random signs for each reading, which neither the curves' order nor padding changes."""
    known = jnp.nan_to_num(values)
    keys = [jnp.nanmax(values, 1), jnp.sum(known * jnp.cos(jnp.arange(known.shape[1]))[None], 1)]
    ranks = jnp.argsort(own_order(keys, ~jnp.isnan(keys[0])))

    def draw(rank: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), rank)
        return jax.random.rademacher(key, (values.shape[1], 2), float)

    return jnp.moveaxis(jax.vmap(draw)(ranks), -1, 0)


def _without_outliers(row: tuple[Array, Array]) -> Array:
    """Noise clipped at about four standard deviations, as judged from its median."""
    noise, counted = row
    limit = 6 * jnp.nan_to_num(median(jnp.abs(noise), counted))
    return jnp.clip(noise, -limit, limit)


def _pool(
    values: Array, sampling: Sampling, grid: Precise, weights: Array, signs: Array
) -> tuple[Array, Array]:
    """Each curve as predicted by the sample's factors, and a sample of its noise.

    Each pass fills the grid from the last one's fit plus its residuals, and so estimates the noise
    afresh.
    """
    size = grid.shape[0]
    place = jnp.clip(
        jnp.nan_to_num((sampling.times - grid[0]) / (grid[-1] - grid[0])) * (size - 1), 0, size - 1
    )
    places = _Places(place.astype(jnp.int32), place % 1)

    def improve(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        on_grid, at_readings, _ = state
        residuals = values - at_readings
        noise = weights[:, None] * map_rows(
            _roughness, (residuals, sampling), cost=4 * values.shape[1]
        )
        filled, sample, squares = jnp.nan_to_num(
            jax.vmap(align, (0, None, None))(
                jnp.stack([residuals, noise * signs, noise**2]), sampling, grid
            )
        )
        factors = estimate(on_grid + filled, sample, weights)
        variance = weighted_mean(squares, weights)
        variance = jnp.maximum(shrink(variance), 0.1 * variance.mean() + 1e-10 * jnp.max(values**2))
        return *map_rows(
            _predict,
            (values, sampling.present, places),
            factors,
            variance,
            cost=values.shape[1] * 8,
        ), noise

    start = jnp.zeros((len(values), size)), jnp.zeros_like(values), jnp.zeros_like(values)
    return jax.lax.fori_loop(0, _PASSES, improve, start)[1:]


def _roughness(row: tuple[Array, Sampling]) -> Array:
    """Each reading's departure from the line through its neighbours, scaled to the noise's
    variance.
    """
    values, sampling = row
    order, rank = positions(sampling.present), running_count(sampling.present)
    middle = jnp.clip(rank - 1, 1, rank[-1] - 2)
    before, here, after = (at(order, middle + step) for step in (-1, 0, 1))
    times = sampling.times
    share = ratio(times[here] - times[before], times[after] - times[before], 0.5)
    departure = values[here] - (1 - share) * values[before] - share * values[after]
    return jnp.where(
        sampling.present & (rank[-1] > 2), departure / jnp.sqrt(1 + share**2 + (1 - share) ** 2), 0
    )


def _predict(
    row: tuple[Array, Array, _Places], factors: Factors, variance: Array
) -> tuple[Array, Array]:
    values, present, places = row
    mean, components = places.read(factors.mean), places.read(factors.components)
    weighted = components * jnp.where(present, ratio(1, places.read(variance)), 0)[None]
    gram = contract("kn,jn->kj", weighted, components)
    gram += jnp.diag(1 + 1e-6 * jnp.diagonal(gram))
    scores = contract("kj,j->k", inverse(gram), contract("kn,n->k", weighted, values - mean))
    return factors.mean + contract("k,kg->g", scores, factors.components), mean + contract(
        "k,kn->n", scores, components
    )

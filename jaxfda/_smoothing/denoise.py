"""Denoise each curve with what the whole sample knows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.messages import flagged, warn
from .._data.alignment import Interpolation, joint_grid
from .._data.curves import Curves, as_curves
from .._data.sampling import Curve
from .._math.arithmetic import contract, nearest_zero, ratio, root, weighted_mean
from .._math.least_squares import inverse
from .._math.ordering import own_order, positions
from .._math.selection import median
from .._runtime.arrays import held_constant, to_jax
from .._runtime.chunks import map_rows, vmap_rows
from .._runtime.compiling import compiled, compiled_if_traced, in_turn
from .._runtime.precise import Precise
from .._runtime.primitives import at, running_count
from .._runtime.sizes import pad, padded_length, standard_size, trim
from .bandwidth import check_enough, search
from .batch import Batch, fit_batch, fitted_values
from .factors import Factors, estimate_factors, shrink
from .local_polynomial import LocalPolynomial

_PASSES = 2
_NUDGE = 0.25
_LEAST_GRID = 128
_LINEAR, _HELD_OUT = LocalPolynomial.of("epanechnikov", 1), LocalPolynomial.of("epanechnikov", 1, 0)


def denoise(curves: Curves) -> Curves:
    """Reconstruct each curve from the whole sample's smoothed mean and principal components.

    Scores are best linear predictions from each curve's own readings, weighted by a noise variance
    that may change over time. What the components miss is smoothed and kept. The result is then
    mixed with plain `smooth` in the proportion that minimises an estimate of the error, so little
    is lost when curves are few or share no structure. Every choice is made from the data.

    Readings may be irregular or missing. The noise is taken to be independent between readings.

    Args:
        curves: The noisy curves.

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
    check_enough(curves, _HELD_OUT, None)
    (count, length), sampling = curves.values.shape, curves.sampling
    # Shared times are kept as the grid, which for regular ones spares any interpolation.
    size = length if sampling.is_shared else max(standard_size(length), _LEAST_GRID)
    total = padded_length(curves.values, 0) if count >= 16 else count
    # The added curves are NaN, and count for nothing.
    padded = Curve(
        pad(curves.rows().values, total, np.nan),
        jax.tree.map(lambda leaf: pad(leaf, total) if len(leaf) > 1 else leaf, sampling),
    )
    values = trim(trim(_denoise(padded, joint_grid(sampling, size)), count), length, axis=1)
    if len(empty := flagged((values != values).all(1))):
        warn(
            f"The result is NaN for {curves.labels.name(empty)}: a curve needs readings at 2 "
            "distinct times."
        )
    return Curves(
        to_jax(values),
        sampling.smoothed(),
        curves.labels,
        curves.on_grid,
        curves.time_unit,
        curves.dated,
    )


class _Pooled(NamedTuple):
    """All is done twice, once with noise added, to see how far each estimate follows noise."""

    series: Float[Array, "4 n N"]
    """Both sets of readings, less `origin`; and then their residuals from `fitted`."""
    fitted: Float[Array, "2 n N"]
    counted: Bool[Array, "n N"]
    probe: Float[Array, "n N"]
    """The noise that was added, before scaling."""
    inflation: Float[Array, ""]
    """How much larger the noise's variance is with its outliers than without."""
    origin: Float[Array, ""]


@compiled_if_traced
def _denoise(curves: Curve, grid: Precise) -> Array:
    pooled = _pool_twice(curves, grid)

    def bandwidth(values: Array) -> Array:
        return search(Curve(values, curves.sampling), method=_HELD_OUT)[0].value

    def smoothed(job: tuple[Array, Array], method: LocalPolynomial = _LINEAR) -> Array:
        batch = Batch(Curve(job[0], curves.sampling), job[1][None])
        return fit_batch(batch, None, finish=fitted_values, method=method).result

    plain = held_constant(pooled.series[::2])  # The readings and the residuals, without the probe.
    bandwidths = in_turn(bandwidth, plain)
    smooths = in_turn(smoothed, (pooled.series, bandwidths.repeat(2)))
    return _mix(pooled, smooths, smoothed((plain[1], bandwidths[1]), _HELD_OUT))


@compiled
def _pool_twice(curves: Curve, grid: Precise) -> _Pooled:
    values, sampling = curves
    onto_grid = vmap_rows(functools.partial(Interpolation.onto, grid), sampling)
    poolable = vmap_rows(lambda row: row[0].covers(row[1]), (onto_grid, curves))[:, None]
    counted = poolable & sampling.present
    origin, signs = nearest_zero(jnp.nanmin(values), jnp.nanmax(values)), _signs(values)
    values -= origin

    def pool(probe: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        nudged = Curve(jnp.where(counted, values + _NUDGE * probe, 0), sampling)
        pooled, noise = _pool(nudged, grid, onto_grid, poolable[:, 0] * 1.0, signs[0])
        typical = jax.vmap(_without_outliers)(noise, counted)
        return typical * signs[1], (probe, pooled, ratio(jnp.sum(noise**2), jnp.sum(typical**2), 1))

    _, (probes, pooled, inflation) = jax.lax.scan(pool, jnp.zeros_like(values), length=2)
    readings = values[None] + _NUDGE * probes
    series = jnp.concatenate([readings, jnp.where(poolable, readings - pooled, jnp.nan)])
    return _Pooled(series, pooled, counted, probes[1], inflation[0], origin)


@compiled
def _mix(pooled: _Pooled, smooths: Float[Array, "4 n N"], guess: Float[Array, "n N"]) -> Array:
    """`smooths` are those of `pooled.series`; `guess` is each residual, predicted without it."""
    plain, missed = jnp.split(smooths, 2)
    # Residuals that are pure noise predict nothing when held out, and then none of them is kept.
    guess, residuals = jnp.nan_to_num(guess), jax.lax.stop_gradient(pooled.series[2])
    share = jnp.clip(ratio(jnp.nansum(guess * residuals), jnp.sum(guess**2)), 0, 1)

    comparable = pooled.counted & ~jnp.isnan(plain[0])
    change = pooled.fitted + share * jnp.nan_to_num(missed) - jnp.nan_to_num(plain)
    change = jnp.where(comparable, change, 0)
    rough = jnp.where(comparable, pooled.series[0] - plain[0], 0)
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


def _without_outliers(noise: Array, counted: Array) -> Array:
    """Noise clipped at about four standard deviations, as judged from its median."""
    limit = 6 * jnp.nan_to_num(median(jnp.abs(noise), counted))
    return jnp.clip(noise, -limit, limit)


def _pool(
    curves: Curve, grid: Precise, onto_grid: Interpolation, weights: Array, signs: Array
) -> tuple[Array, Array]:
    """Each curve as predicted by the sample's factors, and a sample of its noise.

    Each pass fills the grid from the last one's fit plus its residuals, and so estimates the noise
    afresh.
    """
    (values, sampling), (size,) = curves, grid.shape
    place = jnp.nan_to_num((sampling.times - grid[0]) / (grid[-1] - grid[0])) * (size - 1)
    cell = jnp.clip(place, 0, size - 1).astype(jnp.int32)
    from_grid = Interpolation(cell, cell + 1, jnp.clip(place - cell, 0, 1), onto_grid.enough)

    def improve(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        on_grid, at_readings, _ = state
        residuals = values - at_readings
        noise = weights[:, None] * vmap_rows(_roughness, Curve(residuals, sampling))
        series = jnp.stack([residuals, noise * signs, noise**2], 1)
        filled, sample, squares = vmap_rows(
            lambda row: row[0](row[1]), (onto_grid, series)
        ).swapaxes(0, 1)
        factors = estimate_factors(on_grid + filled, sample, weights)
        variance = weighted_mean(squares, weights)
        variance = jnp.maximum(shrink(variance), 0.1 * variance.mean() + 1e-10 * jnp.max(values**2))
        rows = values, sampling.present, from_grid
        return *map_rows(_predict, rows, factors, variance, cost=8 * sampling.length), noise

    start = jnp.zeros((len(values), size)), jnp.zeros_like(values), jnp.zeros_like(values)
    return jax.lax.fori_loop(0, _PASSES, improve, start)[1:]


def _roughness(curve: Curve) -> Array:
    """Each reading's departure from the line through its neighbours, scaled to the noise's size."""
    values, (times, present, *_) = curve
    order, rank = positions(present), running_count(present)
    middle = jnp.clip(rank - 1, 1, rank[-1] - 2)
    before, here, after = (at(order, middle + step) for step in (-1, 0, 1))
    share = ratio(times.at(here) - times.at(before), times.at(after) - times.at(before), 0.5)
    departure = at(values, here) - (1 - share) * at(values, before) - share * at(values, after)
    return jnp.where(
        present & (rank[-1] > 2), departure / jnp.sqrt(1 + share**2 + (1 - share) ** 2), 0
    )


def _predict(
    row: tuple[Array, Array, Interpolation], factors: Factors, variance: Array
) -> tuple[Array, Array]:
    """The best linear prediction of a curve from its own readings: on the grid, and at them."""
    values, present, from_grid = row
    mean, components = from_grid(factors.mean), from_grid(factors.components)
    weighted = components * jnp.where(present, ratio(1, from_grid(variance)), 0)[None]
    gram = contract("kn,jn->kj", weighted, components)
    gram += jnp.diag(1 + 1e-6 * jnp.diagonal(gram))
    scores = contract("kj,j->k", inverse(gram), contract("kn,n->k", weighted, values - mean))
    on_grid = factors.mean + contract("k,kg->g", scores, factors.components)
    return on_grid, from_grid(on_grid)

"""Denoise each curve with what the whole sample knows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._checks.messages import flagged, warn
from .._data.alignment import Interpolation, joint_grid
from .._data.curves import Curves, as_curves
from .._data.sampling import Curve
from .._math.arithmetic import nearest_zero, ratio, root
from .._math.selection import median
from .._runtime.arrays import held_constant, to_jax
from .._runtime.chunks import vmap_rows
from .._runtime.compiling import compiled, compiled_if_traced, in_turn
from .._runtime.precise import Precise
from .._runtime.sizes import trim
from .bandwidth import check_enough, search
from .batch import Batch, fit_batch, fitted_values
from .dense import grid_size, padded_rows, pool, random_signs
from .grids import locate_evenly
from .local_polynomial import LocalPolynomial

_NUDGE = 0.25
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
    size = length if sampling.is_shared else grid_size(length)
    values = _denoise(padded_rows(curves), joint_grid(sampling, size))
    values = trim(trim(values, count), length, axis=1)
    if len(empty := flagged((values != values).all(1))):
        warn(
            f"The result is NaN for {curves.labels.name(empty)}: a curve needs readings at 2 "
            "distinct times."
        )
    return dataclasses.replace(
        curves, values=to_jax(values), sampling=sampling.smoothed(), bandwidth=None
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
    origin, signs = nearest_zero(jnp.nanmin(values), jnp.nanmax(values)), random_signs(values)
    values -= origin
    from_grid = locate_evenly(sampling.times, grid, grid.shape[0])

    def fit(probe: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        nudged = Curve(jnp.where(counted, values + _NUDGE * probe, 0), sampling)
        fitted, noise = pool(nudged, onto_grid, from_grid, poolable[:, 0] * 1.0, signs[0])[:2]
        typical = jax.vmap(_without_outliers)(noise, counted)
        return typical * signs[1], (probe, fitted, ratio(jnp.sum(noise**2), jnp.sum(typical**2), 1))

    _, (probes, pooled, inflation) = jax.lax.scan(fit, jnp.zeros_like(values), length=2)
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


def _without_outliers(noise: Array, counted: Array) -> Array:
    """Noise clipped at about four standard deviations, as judged from its median."""
    limit = 6 * jnp.nan_to_num(median(jnp.abs(noise), counted))
    return jnp.clip(noise, -limit, limit)

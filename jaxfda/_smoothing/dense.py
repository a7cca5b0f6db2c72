"""Pool densely observed curves, by filling in a common grid from each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data.alignment import Interpolation
from .._data.curves import Curves
from .._data.sampling import Curve
from .._math.arithmetic import contract, ratio, weighted_mean
from .._math.ordering import own_order, positions
from .._runtime.chunks import map_rows, vmap_rows
from .._runtime.primitives import at, running_count
from .._runtime.sizes import pad, padded_length, standard_size
from .factors import Factors, estimate_factors, shrink
from .scores import predict_scores

_LEAST_GRID = 128


class Pool(NamedTuple):
    fitted: Float[Array, "n N"]
    """Each curve as the factors predict it, at its readings."""
    noise: Float[Array, "n N"]
    """A sample like the readings' noise."""
    on_grid: Float[Array, "n G"]
    factors: Factors
    variance: Float[Array, " G"]
    """The noise's, smoothed over time and kept from zero."""


def grid_size(readings: int) -> int:
    """How many equal steps suit curves of up to so many readings, each at its own times."""
    return max(standard_size(readings), _LEAST_GRID)


def padded_rows(curves: Curves) -> Curve:
    """A standard number of curves. The added ones are NaN, and count for nothing."""
    total = padded_length(curves.values, 0) if len(curves) >= 16 else len(curves)
    return Curve(
        pad(curves.rows().values, total, np.nan),
        jax.tree.map(lambda leaf: pad(leaf, total) if len(leaf) > 1 else leaf, curves.sampling),
    )


def random_signs(values: Float[Array, "n N"]) -> Float[Array, "2 n N"]:
    """Two random signs for each reading, which neither the curves' order nor padding changes."""
    known = jnp.nan_to_num(values)
    keys = [jnp.nanmax(values, 1), jnp.sum(known * jnp.cos(jnp.arange(known.shape[1]))[None], 1)]
    ranks = jnp.argsort(own_order(keys, ~jnp.isnan(keys[0])))

    def draw(rank: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), rank)
        # A float32 chance gives the same draws in either precision.
        return jnp.where(
            jax.random.bernoulli(key, np.float32(0.5), (values.shape[1], 2)), 1.0, -1.0
        )

    return jnp.moveaxis(jax.vmap(draw)(ranks), -1, 0)


def pool(
    curves: Curve,
    onto_grid: Interpolation,
    from_grid: Interpolation,
    weights: Float[Array, " n"],
    signs: Float[Array, "n N"],
    passes: int = 2,
    least_noise: Float[Array, ""] | float = 0.0,
) -> Pool:
    """The factors of the curves whose weight is 1, and each curve as they predict it.

    Each pass fills the grid from the last one's fit plus its residuals, and so estimates the noise
    afresh. Its standard deviation is taken to be at least `least_noise`.
    """
    (values, sampling), size = curves, onto_grid.left.shape[1]

    def improve(state: tuple[Array, ...], _: None) -> tuple[tuple, tuple[Factors, Array]]:
        at_readings, _noise, on_grid = state
        residuals = values - at_readings
        noise = weights[:, None] * vmap_rows(_roughness, Curve(residuals, sampling))
        floored = noise + least_noise
        series = jnp.stack([residuals, floored * signs, floored**2], 1)
        filled, sample, squares = interpolate(onto_grid, series).swapaxes(0, 1)
        factors = estimate_factors(on_grid + filled, sample, weights)
        variance = weighted_mean(squares, weights)
        variance = jnp.maximum(shrink(variance), 0.1 * variance.mean() + 1e-10 * jnp.max(values**2))
        rows = values, sampling.present, from_grid
        on_grid, at_readings = map_rows(_predict, rows, factors, variance, cost=8 * sampling.length)
        return (at_readings, noise, on_grid), (factors, variance)

    start = jnp.zeros_like(values), jnp.zeros_like(values), jnp.zeros((len(values), size))
    state, models = jax.lax.scan(improve, start, length=passes)
    return Pool(*state, *jax.tree.map(lambda each: each[-1], models))


def interpolate(lines: Interpolation, values: Float[Array, "n ... N"]) -> Float[Array, "n ... G"]:
    """Each row by its own interpolation, or by the one that all share."""
    return vmap_rows(lambda row: row[0](row[1]), (lines, values))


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
    scores = predict_scores(row, factors, variance)
    on_grid = factors.mean + contract("k,kg->g", scores, factors.components)
    return on_grid, row[2](on_grid)

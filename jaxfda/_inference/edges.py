"""From a statistic's replicates to the edges of its band."""

from typing import NamedTuple

import jax
import jax.flatten_util
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._data.resampling import Resampling
from .._math.arithmetic import contract, ratio, root
from .._math.student import critical_value, normal_tail
from .._runtime.arrays import epsilon
from .._runtime.compiling import compiled

ROUGH = 96  # Replicates with squared factors, which stray about twice as far.
_MIXED = 256  # Replicates from which the entries' correlation is taken.
_FURTHEST = 5.0  # Past so many standard errors, the widening for few degrees grows no more.


class Edges(NamedTuple):
    """A band for the statistic's entries, all in one row."""

    lower: Float[Array, " entries"]
    upper: Float[Array, " entries"]
    error: Float[Array, " entries"]
    degrees: Float[Array, " entries"]
    """NaN for an entry that never moves, and zero for one that the data cannot support."""
    failed: Int[Array, " entries"]


@compiled
def find_edges(
    estimate: PyTree,
    draws: PyTree,
    resampling: Resampling,
    confidence: Array,
    key: Array,
    *,
    simultaneous: bool,
    smooth: bool,
) -> Edges:
    """`draws` are of the sample itself, then its jackknife, bootstrap and rough replicates."""
    own, sets = jax.flatten_util.ravel_pytree(estimate)[0], resampling.sets
    draws = jax.vmap(lambda draw: jax.flatten_util.ravel_pytree(draw)[0])(draws)
    draws, rough = jnp.split(draws, [len(draws) - ROUGH])
    supported = jnp.isfinite(own) & jnp.isfinite(draws[: 1 + sets]).all(0)
    centre = jnp.where(supported, draws[0], 0)
    deviations = jnp.where(supported[None], draws[1:] - centre[None], 0)
    failed = ~jnp.isfinite(deviations[sets:])
    deviations = jnp.where(jnp.isfinite(deviations), deviations, 0)
    moving = ((jnp.abs(deviations[sets:]) > _rounding(estimate)[None]) | failed).mean(0)
    unit = jax.lax.stop_gradient(jnp.abs(deviations).max(0))  # Fourth powers must not underflow.
    influence, drawn = jnp.split(deviations * ratio(1, unit)[None], [sets])

    spread = root(ratio(jnp.sum(drawn**2, 0), jnp.sum(~failed, 0)))
    sizes = jnp.where(failed, jnp.inf, jnp.abs(drawn) * ratio(1, spread)[None])
    # With few clusters the replicates' tails are too light, so normal ones set a floor.
    normal = _normal_like(jnp.where(moving[None] > 0.5, drawn[:_MIXED], 0), key, len(drawn))
    critical = jnp.maximum(
        *(_critical(x, moving > 0.5, confidence, simultaneous) for x in (sizes, normal))
    )
    error, degrees = _standard_error(spread, influence, resampling, smooth)
    margin = _student(jnp.nan_to_num(critical, posinf=0), degrees) * error * unit
    margin = jnp.where(supported & (critical < jnp.inf), margin, jnp.inf)

    # An entry that rests at a bound, as no time above a threshold does, hides its spread. The rough
    # replicates show how far it could move off.
    rough = jnp.where(jnp.isfinite(rough) & (moving < 0.9)[None], rough, own[None])
    lower = jnp.minimum(jnp.minimum(centre - margin, rough.min(0)), own)
    upper = jnp.maximum(jnp.maximum(centre + margin, rough.max(0)), own)
    degrees = jnp.where(supported, jnp.where(unit > 0, degrees, jnp.nan), 0)
    found = lower, upper, jnp.where(supported, error * unit, jnp.inf), degrees
    valid = jnp.isfinite(own + confidence) & (resampling.degrees() > 0)
    failures = jnp.full(own.shape, failed.any(1).sum())
    return Edges(*(jnp.where(valid, x, jnp.nan) for x in found), failed=failures)


def _standard_error(
    spread: Array, influence: Array, resampling: Resampling, smooth: bool
) -> tuple[Array, Array]:
    """The bootstrap's spread, corrected for how few clusters it rests on; and their degrees."""
    if resampling.strata is not None:
        return spread / resampling.bootstrap_scale, jnp.full_like(spread, resampling.degrees())
    error, degrees = _jackknife(influence, resampling.filled_sets())
    if smooth:
        spread = jnp.maximum(spread * jnp.sqrt(1 + 2 / jnp.maximum(degrees - 2, 1)), error)
    return spread * jnp.sqrt(resampling.inflation), degrees


def _student(z: Array, degrees: Array) -> Array:
    """The quantile of Student's t with the same tail as the normal's z."""
    t = critical_value(normal_tail(jnp.clip(z, 1e-2, _FURTHEST)), degrees)
    return t * jnp.maximum(z / _FURTHEST, 1)


def _critical(
    sizes: Float[Array, "draws entries"], moving: Array, confidence: Array, simultaneous: bool
) -> Float[Array, " entries"]:
    """How many standard deviations the replicates stay within, with this chance."""
    rank = jnp.ceil(confidence * (len(sizes) + 1) - 1e-3).astype(jnp.int32)
    if not simultaneous:
        return jnp.sort(sizes, 0)[rank - 1]
    # An entry that mostly stays put, but for rounding, makes rare moves that are huge beside its
    # spread. It must not set the critical value of the others.
    counted = jnp.where(moving[None] | (sizes == jnp.inf), sizes, 0)
    return jnp.where(moving, *jnp.sort(jnp.stack([counted.max(1), sizes.max(1)], 1), 0)[rank - 1])


def _normal_like(drawn: Float[Array, "some entries"], key: Array, count: int) -> Array:
    """The sizes of `count` standard normal draws, correlated as these replicates are."""
    columns = drawn * ratio(1, root(jnp.sum(drawn**2, 0)))[None]
    return jnp.abs(contract("ds,se->de", jax.random.normal(key, (count, len(drawn))), columns))


def _jackknife(influence: Float[Array, "sets entries"], filled: Array) -> tuple[Array, Array]:
    """The jackknife's standard errors, and Satterthwaite's degrees of freedom for them."""
    real, count = filled[:, None], filled.sum()
    mean = jnp.sum(influence * real, 0, keepdims=True) / count
    squares = jnp.where(real, influence - mean, 0) ** 2
    variance = squares.sum(0)
    degrees = ratio(2 * variance**2, jnp.sum(squares**2, 0) - variance**2 / count, jnp.inf)
    # That is too hopeful when the few clusters that matter happen to lie close to the fit. So it is
    # kept under about the number that matter, less the two that a line through them uses up.
    degrees = jnp.minimum(degrees, ratio(root(squares).sum(0) ** 2, variance, jnp.inf) - 2)
    return root(variance * (count - 1) / count), jnp.maximum(jnp.minimum(degrees, count - 1), 2)


def _rounding(estimate: PyTree) -> Array:
    """For each entry, a move that could be rounding, judged by its array's typical size."""

    def of_array(array: Array) -> Array:
        size = jnp.abs(jax.lax.stop_gradient(array))
        return 8 * epsilon() * jnp.maximum(size, jnp.nanmean(size))

    return jax.flatten_util.ravel_pytree(jax.tree.map(of_array, estimate))[0]

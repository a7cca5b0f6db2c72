"""Confidence bands for any statistic of a fit."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._exceedance import sample as frechet
from .._exceedance.fit import FrechetFit
from .._exceedance.global_fit import GlobalFrechetFit
from .._expectile import validation as tail
from .._expectile.fit import ExpectileFit
from .._numerics.arrays import adopt, epsilon, is_concrete, to_jax
from .._numerics.checks import as_count, as_scalar, as_share, warn
from .._numerics.linear import ratio, root
from .._numerics.ordering import own_order
from .._numerics.padding import trim
from .._numerics.staging import compiled
from .monte_carlo import as_key, replicate

Fit = TypeVar("Fit", FrechetFit, ExpectileFit)

_MOST_JACKKNIFE_BLOCKS = 256
_LEFT_OUT = 1e-3  # Not zero, or leaving out a category's only group would make the fit singular.
_FEW_GROUPS = 30
_FEW_DEGREES = 10
_HIGH_LEVERAGE = 0.45


class Band(eqx.Module):
    """The result of `bootstrap_band`. The first four are shaped like the statistic.

    Attributes:
        estimate: The statistic of the fit itself.
        lower: The band's lower edge.
        upper: Its upper edge.
        standard_error: The estimate's standard error.
        failed: How many replicates gave NaN where the estimate did not.
    """

    estimate: PyTree
    lower: PyTree
    upper: PyTree
    standard_error: PyTree
    failed: Int[Array, ""]


def bootstrap_band(
    fit: Fit,
    statistic: Callable[[Fit], PyTree],
    key: Array,
    *,
    confidence: Any = 0.95,
    replicates: int = 999,
    simultaneous: bool = True,
) -> Band:
    """A confidence band for `statistic(fit)`.

    Each replicate refits with every group's weight multiplied by an exponential draw (the Bayesian
    bootstrap), so no category ever drops out. The replicates give the critical value. A jackknife
    over groups then says how many of them each entry really rests on, and widens the band as
    Student's t would. A replicate that fails counts as falling outside the band.

    Bandwidths and k stay as in `fit`. So for a local fit the band covers what the fit estimates at
    that amount of smoothing, not the unsmoothed truth; halve the bandwidth to cut the difference
    to a quarter.

    Args:
        fit: A global Fréchet, local Fréchet or expectile fit.
        statistic: A JAX function from a fit to an array, or any pytree of them.
        key: A JAX random key.
        confidence: The chance of covering.
        replicates: How many refits to draw.
        simultaneous: Cover all of the statistic's entries at once, rather than each by itself.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(data.average, interpolation="step"))
        >>> def gain(fit):
        ...     return jnp.diff(fit.expected_time_above([1900, 1999], 70))[0]
        >>> band = fda.bootstrap_band(fit, gain, jax.random.key(0))
        >>> [round(float(days)) for days in (band.lower, band.estimate, band.upper)]
        [18, 25, 33]
    """
    if not isinstance(fit, FrechetFit | ExpectileFit):
        raise TypeError(f"`fit` must be a Fréchet or an expectile fit, not {type(fit).__name__}.")
    confidence = as_scalar(as_share(confidence, "confidence"), "confidence")
    least = (
        int(np.ceil(float(confidence) / (1 - float(confidence)) - 1e-4))
        if is_concrete(confidence)
        else 1
    )
    replicates = as_count(replicates, "replicates", max(least, 2))
    weights = fit.weights
    groups = adopt(trim(drawing_order(fit), len(weights)))
    blocks = min(len(weights), _MOST_JACKKNIFE_BLOCKS)
    key = as_key(key)
    estimate = jax.tree.map(lambda leaf: to_jax(leaf * 1.0), statistic(fit))

    def refit(_: Array, index: Array) -> PyTree:
        # The first replicates are the jackknife's, so that one compilation serves both.
        turn = index.astype(jnp.int32) - blocks
        drawn = jax.random.exponential(jax.random.fold_in(key, turn), weights.shape)[groups]
        left_out = jnp.where(groups % blocks == turn + blocks, _LEFT_OUT, 1)
        return statistic(fit.reweighted(weights * jnp.where(turn < 0, left_out, drawn)))

    draws = replicate(refit, key, blocks + replicates)
    # A quantile fit moves in jumps, which the jackknife cannot measure.
    smooth = not (isinstance(fit, ExpectileFit) and fit.recipe.power == 1)
    band, degrees = _summarise(
        estimate,
        draws,
        weights,
        groups,
        to_jax(confidence),
        blocks=blocks,
        simultaneous=simultaneous,
        smooth=smooth,
    )
    if is_concrete(band):
        _warn_of_doubts(fit, int(band.failed), replicates, float(degrees))
    return band


def drawing_order(fit: FrechetFit | ExpectileFit) -> Int[Array, " n"]:
    """Each row's group, numbered by the data that it holds, padding included.

    Random draws go by these numbers, so that the order of the rows cannot change a band or a test.
    """
    if isinstance(fit, FrechetFit):
        return _number_groups(fit.sample, keys=frechet.sort_keys)
    return _number_groups(fit.training, keys=tail.sort_keys)


@compiled
def _number_groups(rows: Any, *, keys: Callable[[Any], list[Array]]) -> Array:
    groups = rows.groups[own_order(keys(rows), rows.weights > 0)]
    places = jnp.arange(len(groups), dtype=jnp.int32)
    first = jax.ops.segment_min(places, groups, len(groups))
    return (jnp.cumsum(first[groups] == places) - 1).astype(jnp.int32)[first[rows.groups]]


@compiled
def _summarise(
    estimate: PyTree,
    draws: PyTree,
    weights: Array,
    groups: Array,
    confidence: Array,
    *,
    blocks: int,
    simultaneous: bool,
    smooth: bool,
) -> tuple[Band, Array]:
    """The band, and the median degrees of freedom of its entries."""
    centre, unflatten = jax.flatten_util.ravel_pytree(estimate)
    deviations = jax.vmap(lambda draw: jax.flatten_util.ravel_pytree(draw)[0])(draws) - centre[None]
    deviations = jnp.where(jnp.isfinite(centre)[None], deviations, 0)
    failed = ~jnp.isfinite(deviations[blocks:])
    deviations = jnp.where(jnp.isfinite(deviations), deviations, 0)
    unit = jax.lax.stop_gradient(jnp.abs(deviations).max(0))  # Fourth powers must not underflow.
    influence, drawn = jnp.split(deviations * ratio(1, unit)[None], [blocks])

    spread = root(ratio(jnp.sum(drawn**2, 0), jnp.sum(~failed, 0)))
    sizes = jnp.where(failed, jnp.inf, jnp.abs(drawn) * ratio(1, spread)[None])
    rank = jnp.ceil(confidence * (len(sizes) + 1) - 1e-3).astype(jnp.int32)
    if simultaneous:
        # An entry that mostly stays put, but for rounding, makes rare moves that are huge beside
        # its spread. It must not set the critical value of the others.
        moves = jnp.abs(deviations[blocks:]) > _rounding(estimate)[None]
        moving = (moves | failed).mean(0) > 0.5
        greatest = jnp.stack([jnp.where(moving[None] | failed, sizes, 0).max(1), sizes.max(1)], 1)
        critical = jnp.where(moving, *jnp.sort(greatest, 0)[rank - 1])
    else:
        critical = jnp.sort(sizes, 0)[rank - 1]

    real = (jax.ops.segment_sum(weights, groups % blocks, blocks) > 0)[:, None]
    count = real.sum()
    squares = (
        jnp.where(real, influence - jnp.sum(influence * real, 0, keepdims=True) / count, 0) ** 2
    )
    variance = squares.sum(0)
    # Satterthwaite's degrees of freedom for that sum of squares.
    degrees = ratio(2 * variance**2, jnp.sum(squares**2, 0) - variance**2 / count, jnp.inf)
    degrees = jnp.maximum(jnp.minimum(degrees, count - 1), 3)
    if smooth:
        spread = jnp.maximum(
            spread * jnp.sqrt(degrees / (degrees - 2)), root(variance * (count - 1) / count)
        )
    error = jnp.where(jnp.isfinite(centre + confidence) & (count > 1), spread * unit, jnp.nan)
    margin = jnp.where(
        critical < jnp.inf,
        _student(jnp.nan_to_num(critical, posinf=0), degrees) * error,
        jnp.inf + error,
    )
    lower, upper, error = map(unflatten, (centre - margin, centre + margin, error))
    band = Band(estimate, lower, upper, error, failed.any(1).sum())
    return band, jnp.nanmedian(jnp.where(unit > 0, degrees, jnp.nan))


def _rounding(estimate: PyTree) -> Array:
    """For each entry, a move that could be rounding, judged by its array's typical size."""

    def of_array(array: Array) -> Array:
        size = jnp.abs(jax.lax.stop_gradient(array))
        return 8 * epsilon() * jnp.maximum(size, jnp.nanmean(size))

    return jax.flatten_util.ravel_pytree(jax.tree.map(of_array, estimate))[0]


def _student(z: Array, degrees: Array) -> Float[Array, "..."]:
    """The quantile of Student's t with the same tail as the normal's z (Abramowitz and Stegun
    26.7.5).
    """
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees ** (power + 1) for power, term in enumerate(terms))


def doubt_of_few_groups(fit: FrechetFit | ExpectileFit) -> str | None:
    """Why large-sample inference on this fit is unsafe, if it is."""
    count = len(np.unique(np.asarray(fit.groups)[np.asarray(fit.weights) > 0]))
    if count < _FEW_GROUPS:
        return f"there are too few independent curves or groups ({count}, under {_FEW_GROUPS})"
    if isinstance(fit, GlobalFrechetFit) and np.asarray(fit.leverage()).max() > _HIGH_LEVERAGE:
        return "too few groups decide part of the fit, as in a rare category or at an outlying x"
    return None


def _warn_of_doubts(
    fit: FrechetFit | ExpectileFit, failed: int, replicates: int, degrees: float
) -> None:
    if failed:
        warn(
            f"{failed} of {replicates} replicates gave NaN. They count as outside the band, which "
            "widens it."
        )
    doubt = doubt_of_few_groups(fit)
    if doubt is None and degrees < _FEW_DEGREES:
        doubt = f"most entries rest on too few curves or groups ({degrees:.0f} degrees of freedom)"
    if doubt:
        warn(f"The band's coverage may fall short: {doubt}.")

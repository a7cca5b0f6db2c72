"""Confidence bands for any statistic of a fit."""

import math
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._checks.arguments import as_count, as_key, as_numbers, as_scalar, as_share
from .._checks.messages import warn
from .._checks.types import Numbers
from .._data.sample import Resampling
from .._math.arithmetic import ratio, root
from .._regression.fit import Fit
from .._runtime.arrays import AnyArray, as_working, epsilon, known, to_jax
from .._runtime.batches import Batches
from .._runtime.compiling import compiled
from .monte_carlo import replicate

AnyFit = TypeVar("AnyFit", bound=Fit)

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
    fit: AnyFit,
    statistic: Callable[[AnyFit], PyTree],
    key: PRNGKeyArray,
    *,
    confidence: Numbers = 0.95,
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
        fit: A Fréchet, expectile or quantile fit, or your own subclass of `Fit`.
        statistic: A JAX function from a fit to an array, or any pytree of them.
        key: A JAX random key.
        confidence: The chance of covering.
        replicates: How many refits to draw.
        simultaneous: Cover all of the statistic's entries at once, rather than each by itself.

    Returns:
        The estimate ± a critical value × its standard error.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(data.average, interpolation="step"))
        >>> def gain(fit):
        ...     return jnp.diff(fit.expected_time_above([1900, 1999], 70))[0]
        >>> band = fda.bootstrap_band(fit, gain, jax.random.key(0))
        >>> [round(float(days)) for days in (band.lower, band.estimate, band.upper)]
        [18, 25, 33]
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            "`fit` must be a Fréchet or an expectile fit, or another `Fit`, not "
            f"{type(fit).__name__}."
        )
    chance, key = as_scalar(as_share(confidence, "confidence"), "confidence"), as_key(key)
    replicates = as_count(replicates, "replicates", max(draws_needed(chance), 2))
    resampling = to_jax(fit.sample.resampling(fit.size))
    estimate = jax.tree.map(
        lambda leaf: to_jax(as_working(as_numbers(leaf, "statistic"))), statistic(fit)
    )

    def refitted(index: Array) -> PyTree:
        # The first replicates are the jackknife's, so that one compilation serves both.
        block = index.astype(jnp.int32)
        drawn = resampling.bootstrap(jax.random.fold_in(key, block - resampling.blocks))
        weights = jnp.where(block < resampling.blocks, resampling.jackknife(block), drawn)
        return statistic(fit.refit(fit.sample.with_weights(weights)))

    draws = replicate(Batches(refitted, resampling.blocks + replicates))
    options = {"simultaneous": simultaneous, "smooth": fit.is_smooth}
    band, degrees = _summarise(estimate, draws, resampling, as_working(chance), **options)
    if (found := known((band.failed, degrees))) is not None:
        _warn_of_doubts(fit, int(found[0]), replicates, float(found[1]))
    return to_jax(band)


def draws_needed(confidence: AnyArray) -> int:
    """The fewest draws whose largest a new one stays under with this chance, if that is known."""
    chance = known(confidence)
    return 1 if chance is None else math.ceil(float(chance) / (1 - float(chance)) - 1e-4)


@compiled
def _summarise(
    estimate: PyTree,
    draws: PyTree,
    resampling: Resampling,
    confidence: Array,
    *,
    simultaneous: bool,
    smooth: bool,
) -> tuple[Band, Array]:
    """The band, and the median degrees of freedom of its entries."""
    blocks = resampling.blocks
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

    real = resampling.filled_blocks()[:, None]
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
    student = _student(jnp.nan_to_num(critical, posinf=0), degrees)
    margin = jnp.where(critical < jnp.inf, student * error, jnp.inf + error)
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


def doubt_of_few_groups(fit: Fit) -> str | None:
    """Why large-sample inference on this fit is unsafe, if it is."""
    if (count := fit.sample.count_groups()) < _FEW_GROUPS:
        return f"there are too few independent curves or groups ({count}, under {_FEW_GROUPS})"
    if (leverage := known(fit.leverage())) is not None and leverage.max() > _HIGH_LEVERAGE:
        return "too few groups decide part of the fit, as in a rare category or at an outlying x"
    return None


def _warn_of_doubts(fit: Fit, failed: int, replicates: int, degrees: float) -> None:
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

"""Confidence bands for any statistic of a fit."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._checks.arguments import as_count, as_key, as_numbers, as_scalar, as_share
from .._checks.messages import warn
from .._checks.printing import table_text
from .._checks.types import Frame, Numbers
from .._data.resampling import Resampling
from .._data.sample import check_clusters
from .._data.tables import frame_of
from .._math.arithmetic import choose, contract, ratio, root
from .._math.student import critical_value, normal_tail
from .._regression.fit import Fit
from .._runtime.arrays import AnyArray, as_working, epsilon, known, to_jax
from .._runtime.batches import Batches
from .._runtime.compiling import compiled
from .doubts import doubt_of_few_groups
from .monte_carlo import replicate

AnyFit = TypeVar("AnyFit", bound=Fit)

_FEW_DEGREES = 5
_ROUGH = 96  # Replicates with squared factors, which stray about twice as far.
_MIXED = 256  # Replicates from which the entries' correlation is taken.
_FURTHEST = 5.0  # Past so many standard errors, the widening for few degrees grows no more.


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

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A row for each `entry` of the statistic, named as Python would index it."""
        entries = [
            jax.tree_util.keystr(path) + (str(list(index)) if index else "")
            for path, leaf in jax.tree.leaves_with_path(self.estimate)
            for index in np.ndindex(leaf.shape)
        ]
        columns = {
            name: np.concatenate([np.ravel(x) for x in jax.tree.leaves(getattr(self, name))])
            for name in ("estimate", "standard_error", "lower", "upper")
        }
        return frame_of({"entry": np.array(entries)} | columns, backend)

    def __repr__(self) -> str:
        if known(self) is None:
            return eqx.tree_pformat(self)
        return f"Band\n{table_text(self.to_frame(), ['entry'])}"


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
    Student's t would. A replicate that fails counts as falling outside the band. With `order` the
    groups are blocks of time. With `strata` the replicates are Fay's, and t has the design's
    degrees of freedom.

    The band is for the true function, not a smoothed one. So for a fit that smooths, it is centred
    on a refit with far less bias, and need not be symmetric about the estimate. Where the data
    cannot support a band it is infinite, and a warning says why.

    Args:
        fit: A Fréchet, expectile or quantile fit, or your own subclass of `Fit`.
        statistic: A JAX function from a fit to an array, or any pytree of them.
        key: A JAX random key.
        confidence: The chance of covering.
        replicates: How many refits to draw.
        simultaneous: Cover all of the statistic's entries at once, rather than each by itself.

    Returns:
        The estimate, the band's edges and the standard error.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> days = fda.exceedance(data.average, interpolation="step")
        >>> fit = fda.global_frechet(data.year, days, order=data.year)
        >>> def gain(fit):
        ...     return jnp.diff(fit.expected_time_above([1900, 1999], 70))[0]
        >>> band = fda.bootstrap_band(fit, gain, jax.random.key(0))
        >>> [round(float(days)) for days in (band.lower, band.estimate, band.upper)]
        [14, 25, 37]
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            "`fit` must be a Fréchet or an expectile fit, or another `Fit`, not "
            f"{type(fit).__name__}."
        )
    chance, key = as_scalar(as_share(confidence, "confidence"), "confidence"), as_key(key)
    replicates = as_count(replicates, "replicates", max(draws_needed(chance), 2))
    check_clusters(fit.sample, 1)
    estimate = jax.tree.map(
        lambda leaf: to_jax(as_working(as_numbers(leaf, "statistic"))), statistic(fit)
    )

    def edges(resampling: Resampling) -> _Edges:
        def refitted(index: Array) -> PyTree:
            # The sample itself comes first and then the jackknife, so one compilation serves all.
            draw = index.astype(jnp.int32) - 1 - resampling.sets
            drawn = resampling.bootstrap(jax.random.fold_in(key, draw))
            drawn = jnp.where(draw < replicates, drawn, drawn ** (2 / resampling.bootstrap_scale))
            factors = jnp.where(draw < 0, resampling.jackknife(draw + resampling.sets), drawn)
            return statistic(fit.refit_for_band(factors))

        draws = replicate(Batches(refitted, 1 + resampling.sets + replicates + _ROUGH))
        options = {"simultaneous": simultaneous, "smooth": fit.is_smooth}
        return _edges(estimate, draws, resampling, as_working(chance), key, **options)

    band, degrees = _widest(estimate, [edges(to_jax(r)) for r in fit.sample.resamplings()])
    if (found := known((band.failed, degrees))) is not None:
        _warn_of_doubts(fit, replicates, *found)
    return to_jax(band)


def draws_needed(confidence: AnyArray) -> int:
    """The fewest draws whose largest a new one stays under with this chance, if that is known."""
    chance = known(confidence)
    return 1 if chance is None else math.ceil(float(chance) / (1 - float(chance)) - 1e-4)


class _Edges(NamedTuple):
    """A band for the statistic's entries, all in one row."""

    lower: Float[Array, " entries"]
    upper: Float[Array, " entries"]
    error: Float[Array, " entries"]
    degrees: Float[Array, " entries"]
    """NaN for an entry that never moves, and zero for one that the data cannot support."""
    failed: Int[Array, " entries"]


@compiled
def _edges(
    estimate: PyTree,
    draws: PyTree,
    resampling: Resampling,
    confidence: Array,
    key: Array,
    *,
    simultaneous: bool,
    smooth: bool,
) -> _Edges:
    own, sets = jax.flatten_util.ravel_pytree(estimate)[0], resampling.sets
    draws = jax.vmap(lambda draw: jax.flatten_util.ravel_pytree(draw)[0])(draws)
    draws, rough = jnp.split(draws, [len(draws) - _ROUGH])
    supported = jnp.isfinite(own) & jnp.isfinite(draws[: 1 + sets]).all(0)
    centre = jnp.where(supported, draws[0], 0)
    deviations = jnp.where(supported[None], draws[1:] - centre[None], 0)
    failed = ~jnp.isfinite(deviations[sets:])
    deviations = jnp.where(jnp.isfinite(deviations), deviations, 0)
    unit = jax.lax.stop_gradient(jnp.abs(deviations).max(0))  # Fourth powers must not underflow.
    influence, drawn = jnp.split(deviations * ratio(1, unit)[None], [sets])

    spread = root(ratio(jnp.sum(drawn**2, 0), jnp.sum(~failed, 0)))
    sizes = jnp.where(failed, jnp.inf, jnp.abs(drawn) * ratio(1, spread)[None])
    moves = jnp.abs(deviations[sets:]) > _rounding(estimate)[None]
    moving = (moves | failed).mean(0)
    critical = _critical(sizes, moving > 0.5, confidence, simultaneous)
    # With few clusters the replicates' tails are too light, so normal ones set a floor.
    normal = _normal_like(jnp.where(moving[None] > 0.5, drawn[:_MIXED], 0), key, len(drawn))
    critical = jnp.maximum(critical, _critical(normal, moving > 0.5, confidence, simultaneous))
    if resampling.strata is None:
        error, degrees = _jackknife(influence, resampling.filled_sets())
        if smooth:
            spread = jnp.maximum(spread * jnp.sqrt(1 + 2 / jnp.maximum(degrees - 2, 1)), error)
    else:
        degrees = jnp.full_like(spread, resampling.degrees())
    error = spread * unit * jnp.sqrt(resampling.inflation) / resampling.bootstrap_scale

    finite = jnp.nan_to_num(critical, posinf=0)
    student = critical_value(normal_tail(jnp.clip(finite, 1e-2, _FURTHEST)), degrees)
    margin = student * jnp.maximum(finite / _FURTHEST, 1) * error
    margin = jnp.where(supported & (critical < jnp.inf), margin, jnp.inf)
    # An entry that rests at a bound, as no time above a threshold does, hides its spread. The rough
    # replicates show how far it could move off.
    rough = jnp.where(jnp.isfinite(rough) & (moving < 0.9)[None], rough, own[None])
    ends = jnp.minimum(centre - margin, rough.min(0)), jnp.maximum(centre + margin, rough.max(0))
    ends = jnp.minimum(ends[0], own), jnp.maximum(ends[1], own)
    degrees = jnp.where(supported, jnp.where(unit > 0, degrees, jnp.nan), 0)
    valid = jnp.isfinite(own + confidence) & (resampling.degrees() > 0)
    found = *ends, jnp.where(supported, error, jnp.inf), degrees
    failures = jnp.full(own.shape, failed.any(1).sum())
    return _Edges(*(jnp.where(valid, x, jnp.nan) for x in found), failed=failures)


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


@compiled
def _widest(estimate: PyTree, choices: list[_Edges]) -> tuple[Band, Array]:
    """The band, and each entry's degrees of freedom."""
    edges = functools.reduce(lambda a, b: choose(a.upper >= b.upper, a, b), choices)
    unflatten = jax.flatten_util.ravel_pytree(estimate)[1]
    lower, upper, error = map(unflatten, (edges.lower, edges.upper, edges.error))
    return Band(estimate, lower, upper, error, edges.failed.max()), edges.degrees


def _rounding(estimate: PyTree) -> Array:
    """For each entry, a move that could be rounding, judged by its array's typical size."""

    def of_array(array: Array) -> Array:
        size = jnp.abs(jax.lax.stop_gradient(array))
        return 8 * epsilon() * jnp.maximum(size, jnp.nanmean(size))

    return jax.flatten_util.ravel_pytree(jax.tree.map(of_array, estimate))[0]


def _warn_of_doubts(fit: Fit, replicates: int, failed: int, degrees: np.ndarray) -> None:
    if unsupported := np.sum(degrees == 0):
        warn(f"The band is infinite at {unsupported} of {len(degrees)} entries: {fit.shortage}.")
    if failed:
        warn(
            f"{failed} of {replicates} replicates gave NaN. They count as outside the band, which "
            "widens it."
        )
    if not len(degrees := degrees[degrees > 0]):
        return
    doubt, typical = doubt_of_few_groups(fit), np.median(degrees)
    # Blocks are few by design, and the band is measured to cover with them.
    if doubt is None and fit.sample.series is None and typical < _FEW_DEGREES:
        doubt = f"most entries rest on too few curves or groups ({typical:.0f} degrees of freedom)"
    if doubt:
        warn(f"The band's coverage may fall short: {doubt}.")

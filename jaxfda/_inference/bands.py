"""Confidence bands for any statistic of a fit."""

import math
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .._checks.arguments import as_count, as_key, as_numbers, as_scalar, as_share
from .._checks.messages import warn
from .._checks.printing import table_text
from .._checks.types import Frame, Numbers
from .._data.resampling import Resampling, widest
from .._data.sample import check_clusters
from .._data.tables import frame_of
from .._regression.fit import Fit
from .._runtime.arrays import AnyArray, as_working, known, to_jax
from .._runtime.batches import Batches
from .._runtime.compiling import compiled
from .doubts import doubt_of_few_groups
from .edges import ROUGH, Edges, find_edges
from .monte_carlo import replicate

AnyFit = TypeVar("AnyFit", bound=Fit)

_FEW_DEGREES = 5


class Band(eqx.Module):
    """The result of `bootstrap_band`. The first four are shaped like the statistic.

    Attributes:
        estimate: The statistic of the fit itself.
        lower: The band's lower edge.
        upper: Its upper edge.
        standard_error: The estimate's standard error; for a fit that smooths, its refit's.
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

    def edges(resampling: Resampling) -> Edges:
        def refitted(index: Array) -> PyTree:
            # The sample itself comes first and then the jackknife, so one compilation serves all.
            draw = index.astype(jnp.int32) - 1 - resampling.sets
            drawn = resampling.bootstrap(jax.random.fold_in(key, draw))
            drawn = jnp.where(
                draw < replicates, drawn, drawn ** round(2 / resampling.bootstrap_scale)
            )
            factors = jnp.where(draw < 0, resampling.jackknife(draw + resampling.sets), drawn)
            return statistic(fit.refit_for_band(factors))

        draws = replicate(Batches(refitted, 1 + resampling.sets + replicates + ROUGH))
        options = {"simultaneous": simultaneous, "smooth": fit.is_smooth}
        return find_edges(estimate, draws, resampling, as_working(chance), key, **options)

    band, degrees = _assemble(estimate, [edges(to_jax(r)) for r in fit.sample.resamplings()])
    if (found := known((band.failed, degrees))) is not None:
        _warn_of_doubts(fit, replicates, *found)
    return to_jax(band)


def draws_needed(confidence: AnyArray) -> int:
    """The fewest draws whose largest a new one stays under with this chance, if that is known."""
    chance = known(confidence)
    return 1 if chance is None else math.ceil(float(chance) / (1 - float(chance)) - 1e-4)


@compiled
def _assemble(estimate: PyTree, choices: list[Edges]) -> tuple[Band, Array]:
    """The band, and each entry's degrees of freedom."""
    edges = widest(choices)
    unflatten = jax.flatten_util.ravel_pytree(estimate)[1]
    lower, upper, error = map(unflatten, (edges.lower, edges.upper, edges.error))
    return Band(estimate, lower, upper, error, edges.failed.max()), edges.degrees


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

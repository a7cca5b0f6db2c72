"""Choose which covariates a global Fréchet regression should have."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import as_array, as_positive, is_table
from .._checks.messages import flagged, listing, warn
from .._checks.printing import fields_text
from .._checks.types import Frame, Ids, Numbers
from .._data.covariates import Covariates, for_pairing, paired
from .._data.pairing import groups_of
from .._data.sample import Design
from .._data.tables import as_table, frame_of
from .._distributions.exceedance import Exceedance
from .._math.arithmetic import ratio, root, weighted_mean
from .._runtime.arrays import AnyArray, as_working, epsilon, held_constant, known, take, to_jax
from .._runtime.chunks import ALONE, map_chunks
from .._runtime.compiling import compiled
from .allowances import FOLDS, Path, Standardised, allowances_at, paths, standardise
from .frechet_data import QuantileSpace, read_frechet_data
from .global_frechet import GlobalFrechetFit, global_frechet

_MOST_COLUMNS = 1000
_TOTALS = 24


class CovariateSelection(eqx.Module):
    """The result of `select_covariates`.

    Attributes:
        allowances: A row for each of `totals`, which it sums to, and a column for each of `terms`.
            A covariate with no allowance is out of the model.
        totals: The totals tried.
        errors: The held-out squared Wasserstein error of the refit on each total's covariates.
        converged: Whether the optimiser came to rest at each total.
        kept: For each of `terms`, whether it was selected. Unlike `selected`, it works under `jit`.
        terms: The names of the numeric columns, of which a category has one for each contrast.
    """

    allowances: Float[Array, "totals p"]
    totals: Float[Array, " totals"]
    errors: Float[Array, " totals"]
    converged: Bool[Array, " totals"]
    kept: Bool[Array, " p"]
    refitted: GlobalFrechetFit | None
    terms: tuple[str, ...] = eqx.field(static=True)
    sources: tuple[Any, ...] = eqx.field(static=True)
    """The covariate from which each term comes."""

    @property
    def selected(self) -> list[Any]:
        """The chosen covariates: names of a table's columns, or positions in an array."""
        if (kept := known(self.kept)) is None or kept.ndim > 1:
            raise TypeError("Under `jit` or `vmap`, use the mask `kept` in place of `selected`.")
        return _sources_of(self.sources, kept)

    @property
    def fit(self) -> GlobalFrechetFit | None:
        """`global_frechet` on the selected covariates alone; None if there are none."""
        if self.selected and self.refitted is None:
            raise TypeError("`fit` needs a plain call, since the selection sets its size.")
        return self.refitted

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A row for each `total` and `term`, with its `allowance` and whether it is `selected`."""
        count, size = self.allowances.shape
        columns = {
            "total": np.repeat(np.asarray(self.totals), size),
            "term": np.tile(self.terms, count),
            "allowance": np.asarray(self.allowances).ravel(),
            "selected": np.tile(np.asarray(self.kept), count),
        }
        return frame_of(columns, backend)

    def __repr__(self) -> str:
        if (found := known(self)) is None or self.kept.ndim > 1:
            return fields_text(self, "kept", "allowances")
        count = len(set(self.sources))
        lines = [f"Selected {len(self.selected)} of {count} covariates: {self.selected}", ""]
        lines.append(f"{'total':>8}  {'in model':>8}  {'held-out error':>14}  entering")
        before: list[Any] = []
        for k in np.argsort(found.totals):
            now = _sources_of(self.sources, found.allowances[k] > 0)
            if now != before:
                entering = listing([name for name in now if name not in before])
                lines.append(
                    f"{found.totals[k]:8.3g}  {len(now):8}  {found.errors[k]:14.4g}  {entering}"
                )
            before = now
        return "\n".join(lines)


def select_covariates(
    x: Numbers | Frame,
    exceedances: Exceedance,
    *,
    totals: Numbers | None = None,
    groups: Ids | str | None = None,
) -> CovariateSelection:
    """Choose covariates by the Fréchet ridge selection operator (Tucker, Wu and Müller 2023).

    Each standardised covariate has a ridge penalty of one over its *allowance*. The allowances are
    non-negative, sum to a total, and minimise the squared Wasserstein error of the fit. Small
    totals leave most at zero, as the lasso would. There may be more covariates than curves.

    Ten-fold cross-validation then scores least squares on each total's covariates. The choice is
    the smallest total whose error is within a standard error of the best, and may be no covariate
    at all. The refit's errors and p-values take no account of the choice, and so are too small.

    Args:
        x: Covariates, as in `global_frechet`, in up to 1,000 columns. A category's enter together.
        exceedances: The responses. NaN ones are left out, with a warning.
        totals: The totals to try. By default 24, in equal ratios from 0.05 to the number of curves.
        groups: As in `global_frechet`. Cross-validation holds out whole groups.

    Returns:
        The `allowances` at each total, the covariates `selected`, and the `fit` on those.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(60, 8))
        >>> days = x[:, [2]] - x[:, [5]] + rng.normal(size=(60, 1)) + rng.normal(size=(60, 48))
        >>> fda.select_covariates(x, fda.Exceedance.from_samples(days)).selected
        [2, 5]
    """
    sample, covariates, data, levels = read_frechet_data(
        x, exceedances, Design(groups=groups), None, None, _check_columns
    )
    if (count := sample.count_groups()) < 5:
        raise ValueError(f"Cross-validation needs at least 5 curves or `groups`, but has {count}.")
    tried, sources = _as_totals(totals, (sample.weights > 0).sum()), covariates.sources
    first, rising = as_working([sources.index(name) for name in sources]), tried.argsort()
    # The folds go by the responses alone, so that the columns' order cannot matter.
    numbers = sample.ordered_by(*sample.keys[1:], sample.keys[0]).numbered()[1]
    problem = standardise(data, sample.weights, numbers, first, QuantileSpace(levels, None))
    fixed = held_constant((problem, take(tried, rising)))
    found = map_chunks(paths, np.arange(-1, FOLDS), *fixed, cost=ALONE)
    allowances, errors, converged, kept = _choose(found, problem, tried, rising)
    if len(stuck := flagged(~converged)):
        warn(f"The allowances had not converged at {listing(stuck, 'position')} of `totals`.")
    chosen = _sources_of(sources, kept)
    refitted = _refit(x, exceedances, groups, chosen) if chosen else None
    numbers = to_jax((allowances, tried, errors, converged, kept))
    return CovariateSelection(*numbers, refitted, covariates.terms, sources)


def _sources_of(sources: tuple[Any, ...], columns: Bool[AnyArray, " p"]) -> list[Any]:
    """The covariates behind the marked columns, each named once."""
    return list(dict.fromkeys(sources[k] for k in flagged(columns)))


def _as_totals(totals: Any, count: AnyArray) -> Float[AnyArray, " totals"]:
    if totals is None:
        totals = 0.05 * (count.clip(20, 1000) / 0.05) ** as_working(np.linspace(0, 1, _TOTALS))
    array = as_working(as_positive(totals, "totals"))
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"`totals` must be a number or a vector, but has shape {array.shape}.")
    return array.reshape(-1)


def _check_columns(covariates: Covariates, x: np.ndarray) -> None:
    if x.shape[1] > _MOST_COLUMNS:
        raise ValueError(
            f"`x` has {x.shape[1]:,} columns, over the limit of {_MOST_COLUMNS:,}. Screen "
            "them first."
        )
    covariates.check_not_constant(x)


@compiled
def _choose(
    found: Path, problem: Standardised, totals: Array, rising: Int[Array, " totals"]
) -> tuple[Array, Array, Array, Array]:
    """The allowances, errors and convergence at the totals as they were given; and the choice."""
    shares, weights, folds = found.shares[0], found.weight[1:], found.errors[1:]
    allowances = allowances_at(shares, problem, totals[rising])
    candidates = jnp.vstack([jnp.zeros_like(allowances[:1]), allowances]) > 0
    folds = jnp.where(weights[:, None] > 0, folds, 0)
    errors = weighted_mean(folds, weights)
    possible = (candidates.sum(1) < jnp.sum(problem.weights > 0) - 1) & jnp.isfinite(errors)
    # Differences from the best, fold by fold, are far steadier than the errors themselves.
    excess = folds - folds[:, jnp.argmin(jnp.where(possible, errors, jnp.inf))][:, None]
    mean = weighted_mean(excess, weights)
    noise = root(
        ratio(weighted_mean((excess - mean[None]) ** 2, weights), jnp.sum(weights > 0) - 1)
    )
    kept = candidates[jnp.argmax(possible & (mean <= noise + 64 * epsilon()))]
    given, valid = jnp.argsort(rising), jnp.isfinite(problem.z.sum() + problem.variance)
    allowances = jnp.where(valid, allowances, jnp.nan)
    return allowances[given], errors[1:][given] * problem.variance, found.converged[0, given], kept


def _refit(x: Any, exceedances: Exceedance, groups: Any, chosen: list[Any]) -> GlobalFrechetFit:
    x, labels = for_pairing(x, exceedances.labels)
    groups = groups_of(groups, x, labels)
    if is_table(x):
        table = as_table(x, "x", labels.columns)
        keep = [k for k, name in enumerate(table.columns) if name in (*chosen, *labels.columns)]
        x = table[:, keep].to_native()
    else:
        x = as_array(paired(x, exceedances.labels), "x").reshape(len(labels), -1)[:, chosen]
    return global_frechet(x, exceedances, groups=groups)

"""Tests of a global Fréchet regression's predictors."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._checks.arguments import as_count, as_key
from .._checks.messages import warn
from .._checks.printing import fields_text
from .._data.resampling import Resampling
from .._data.sample import check_clusters
from .._distributions.laws import level_weights
from .._math.arithmetic import contract, ratio, root, weighted_mean
from .._regression.frechet_data import FrechetData
from .._regression.global_frechet import GlobalFrechetFit, centred_basis, check_global
from .._runtime.arrays import epsilon, known, to_jax, where
from .._runtime.batches import Batches
from .._runtime.compiling import compiled
from .doubts import doubt_of_few_groups
from .monte_carlo import replicate


class FrechetTest(eqx.Module):
    """The result of `frechet_test`.

    Attributes:
        statistic: The summed squared distance between the fits with and without the predictors.
        p_value: The share of replicates, counting the data as one, at least that large.
    """

    statistic: Float[Array, ""]
    p_value: Float[Array, ""]

    def __repr__(self) -> str:
        return fields_text(self, "statistic", "p_value")


def frechet_test(
    fit: GlobalFrechetFit,
    key: PRNGKeyArray,
    *,
    columns: str | int | Sequence[str | int] | None = None,
    replicates: int = 1999,
) -> FrechetTest:
    """Test whether predictors have any effect on the exceedance.

    The statistic is Σᵢ ∫ (Q̂ᵢ − Q̃ᵢ)², where Q̂ and Q̃ are the fitted quantiles, before projection,
    with and without the predictors: the Wasserstein F statistic of R's WRI. Its null distribution
    comes from flipping the sign of each group's residuals at random, which allows for unequal
    variances and for any dependence within groups. With `order`, whole blocks of time are flipped.
    With `strata`, clusters vary about their stratum's mean, on the design's degrees of freedom. On
    a categorical predictor the test is a Wasserstein analysis of variance.

    Args:
        fit: From `global_frechet`.
        key: A JAX random key.
        columns: The predictors to test, given the others: names of a table's columns or of a
            formula's terms, or positions in an array. By default, all of them.
        replicates: How many sign flips to draw.

    Returns:
        The statistic and its p-value.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(data.average), order=data.year)
        >>> fda.frechet_test(fit, jax.random.key(0))
        FrechetTest(statistic=86.77, p_value=0.0005)
    """
    check_global(fit)
    tested = range(fit.data.x.shape[1]) if columns is None else fit.covariates.positions(columns)
    if not tested:
        raise ValueError(
            "`columns` is empty. Name at least one predictor, or leave it out to test all."
        )
    key, replicates = as_key(key), as_count(replicates, "replicates", 1)
    check_clusters(fit.sample, 1)
    tests = [_test(fit, tuple(tested), r, key, replicates) for r in fit.sample.resamplings()]
    if known(tests) is not None and (doubt := doubt_of_few_groups(fit)):
        warn(f"The p-value is only approximate: {doubt}.")
    p_values = tests[0].p_value, tests[-1].p_value
    return to_jax(FrechetTest(tests[0].statistic, where(p_values[0] > p_values[1], *p_values)))


def _test(
    fit: GlobalFrechetFit, tested: tuple[int, ...], resampling: Resampling, key: Array, count: int
) -> FrechetTest:
    statistic, factors, negligible = _scores(resampling, fit.data, fit.space.levels, tested=tested)
    (directions, residuals), resampling = to_jax((factors, resampling))

    def flipped(index: Array) -> Array:
        signs = resampling.wild(jax.random.fold_in(key, index))
        return jnp.sum(contract("pn,nm->pm", directions * signs[None], residuals) ** 2)

    null = replicate(Batches(flipped, count))
    return FrechetTest(statistic, share_as_large(statistic, null, negligible))


@compiled
def _scores(
    sample: Resampling, data: FrechetData, levels: Array, *, tested: tuple[int, ...]
) -> tuple[Array, tuple[Float[Array, "p n"], Float[Array, "n m"]], Array]:
    """The statistic, two factors of the matrix whose squares it sums, and its rounding error.

    The factors are adjusted for resampling.
    """
    weights = sample.weights / sample.weights.sum() * jnp.sum(sample.weights > 0)
    others = [k for k in range(data.x.shape[1]) if k not in tested]
    _, basis = centred_basis(data.x[:, np.array([*others, *tested])], weights)
    reduced, extra = jnp.split(basis.columns * root(weights)[None], [len(others)])
    scale = root(weights)[:, None] * jnp.sqrt(level_weights(levels))[None]
    centred = (data.quantiles - weighted_mean(data.quantiles, weights)[None]) * scale
    residuals = centred - contract("pn,pm->nm", reduced, contract("pn,nm->pm", reduced, centred))
    statistic = jnp.sum(contract("pn,nm->pm", extra, residuals) ** 2)

    # Fitting the null model shrinks a group's residuals by its leverage, averaged over the tested
    # directions.
    null = jnp.vstack([root(weights / weights.sum()), reduced]).T
    overlap = jax.lax.map(lambda x: jnp.sum(sample.totals(x[:, None] * null) ** 2, 1), extra)
    leverage = ratio(overlap.sum(0), sample.totals(jnp.sum(extra**2, 0)))
    directions = extra / jnp.sqrt(1 - jnp.minimum(leverage, 0.9))[None, sample.clusters]
    negligible = (10 * epsilon()) ** 2 * jnp.sum((data.quantiles * scale) ** 2)
    statistic = jnp.where(basis.independent.all(), statistic, jnp.nan)
    return statistic, (directions, residuals), negligible


@compiled
def share_as_large(statistic: Array, null: Array, negligible: Array) -> Array:
    """The p-value: the share of draws, counting the data as one, that reach the statistic."""
    exceeding = jnp.sum(null >= statistic * (1 - 1e-5) - negligible)
    return jnp.where(jnp.isfinite(statistic), (1 + exceeding) / (1 + len(null)), jnp.nan)

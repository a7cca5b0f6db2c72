"""Tests of a global Fréchet regression's predictors."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._exceedance.global_fit import GlobalFrechetFit, orthogonalise
from .._exceedance.laws import level_weights
from .._exceedance.sample import Sample
from .._numerics.arrays import epsilon, is_concrete
from .._numerics.checks import as_count, warn
from .._numerics.linear import contract, ratio, root, weighted_mean
from .._numerics.ordering import at
from .._numerics.staging import compiled
from .bands import doubt_of_few_groups, drawing_order
from .monte_carlo import as_key, replicate


class FrechetTest(eqx.Module):
    """The result of `frechet_test`.

    Attributes:
        statistic: The summed squared distance between the fits with and without the predictors.
        p_value: The share of replicates, counting the data as one, at least that large.
    """

    statistic: Float[Array, ""]
    p_value: Float[Array, ""]


def frechet_test(
    fit: GlobalFrechetFit, key: Array, *, columns: Any = None, replicates: int = 1999
) -> FrechetTest:
    """Test whether predictors have any effect on the exceedance.

    The statistic is Σᵢ ∫ (Q̂ᵢ − Q̃ᵢ)², where Q̂ and Q̃ are the fitted quantiles, before projection,
    with and without the predictors: the Wasserstein F statistic of R's WRI. Its null distribution
    comes from flipping the sign of each group's residuals at random, which allows for unequal
    variances and for any dependence within groups. On a categorical predictor it is a Wasserstein
    analysis of variance.

    Args:
        fit: From `global_frechet`.
        key: A JAX random key.
        columns: The predictors to test, given the others: names of a table's columns or of a
            formula's terms, or positions in an array. By default, all of them.
        replicates: How many sign flips to draw.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(data.average))
        >>> round(float(fda.frechet_test(fit, jax.random.key(0)).p_value), 4)
        0.0005
    """
    if not isinstance(fit, GlobalFrechetFit):
        raise TypeError(f"`fit` must come from `global_frechet`, not be {type(fit).__name__}.")
    tested = range(fit.sample.x.shape[1]) if columns is None else fit.design.positions(columns)
    if not tested:
        raise ValueError(
            "`columns` is empty. Name at least one predictor, or leave it out to test all."
        )
    statistic, (directions, residuals), negligible = _scores(fit.sample, tested=tuple(tested))
    groups = drawing_order(fit)

    def flipped(key: Array, _: Array) -> Array:
        signs = jax.random.rademacher(key, (len(fit.exceedances),), float)
        return jnp.sum(contract("pn,nm->pm", directions * at(signs, groups)[None], residuals) ** 2)

    null = replicate(flipped, as_key(key), as_count(replicates, "replicates", 1))
    if is_concrete(fit) and (doubt := doubt_of_few_groups(fit)):
        warn(f"The p-value is only approximate: {doubt}.")
    return FrechetTest(statistic, _p_value(statistic, null, negligible))


@compiled
def _scores(
    sample: Sample, *, tested: tuple[int, ...]
) -> tuple[Array, tuple[Float[Array, "p n"], Float[Array, "n m"]], Array]:
    """The statistic; two factors of the matrix whose squared entries it sums, adjusted for
    resampling; and its rounding error.
    """
    weights = sample.weights / sample.weights.sum() * jnp.sum(sample.weights > 0)
    kept = [k for k in range(sample.x.shape[1]) if k not in tested]
    x = sample.x[:, jnp.array([*kept, *tested])]
    basis, _, independent = orthogonalise(x - weighted_mean(x, weights)[None], weights)
    reduced, extra = basis[:, : len(kept)], basis[:, len(kept) :]
    scale = root(weights)[:, None] * jnp.sqrt(level_weights(sample.space.levels))[None]
    centred = (sample.quantiles - weighted_mean(sample.quantiles, weights)[None]) * scale
    residuals = centred - contract("np,pm->nm", reduced, contract("np,nm->pm", reduced, centred))

    def by_group(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, sample.groups, len(x))

    # Fitting the null model shrinks a group's residuals by its leverage, averaged over the tested
    # directions.
    null = jnp.column_stack([root(weights / weights.sum()), reduced])
    overlap = jax.lax.map(lambda column: jnp.sum(by_group(column[:, None] * null) ** 2, 1), extra.T)
    leverage = ratio(overlap.sum(0), by_group(jnp.sum(extra**2, 1)))
    statistic = jnp.sum(contract("np,nm->pm", extra, residuals) ** 2)
    negligible = (10 * epsilon()) ** 2 * jnp.sum((sample.quantiles * scale) ** 2)
    directions = extra.T / jnp.sqrt(1 - jnp.minimum(leverage, 0.9))[None, sample.groups]
    return jnp.where(independent.all(), statistic, jnp.nan), (directions, residuals), negligible


@compiled
def _p_value(statistic: Array, null: Array, negligible: Array) -> Array:
    exceeding = jnp.sum(null >= statistic * (1 - 1e-5) - negligible)
    return jnp.where(jnp.isnan(statistic), jnp.nan, (1 + exceeding) / (1 + len(null)))

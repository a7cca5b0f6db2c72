"""Random and systematic changes to a sample, each of which treats a cluster of rows as one."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._math.arithmetic import choose, ratio

_MOST_JACKKNIFE_SETS = 256
_FAY = 0.5  # How far a survey's replicates move its weights. No weight then falls to zero.


class Resampling(NamedTuple):
    """A cluster is a group, or a block of a series. Clusters are taken to be independent."""

    weights: Float[Array, " n"]
    clusters: Int[Array, " n"]
    strata: Int[Array, " n"] | None
    inflation: Float[Array, ""]
    """The factor by which a variance exceeds that of independent clusters."""

    def totals(self, terms: Float[Array, "n ..."]) -> Float[Array, "clusters ..."]:
        """A row for each cluster's number, of which there are as many as rows."""
        return jax.ops.segment_sum(terms, self.clusters, len(self.clusters))

    def filled(self) -> Bool[Array, " clusters"]:
        return self.totals(self.weights) > 0

    def degrees(self) -> Int[Array, ""]:
        """The design's degrees of freedom: its clusters less its strata."""
        if self.strata is None:
            return self.filled().sum() - 1
        strata = jax.ops.segment_sum(self.weights, self.strata, len(self.strata))
        return self.filled().sum() - jnp.sum(strata > 0)

    def contrasts(self, values: Float[Array, "clusters m"]) -> Float[Array, "clusters m"]:
        """Deviations within a survey's strata, whose squares sum to the variance of the total.

        A stratum's lone cluster is measured from zero, which is the grand mean of a fit's scores.
        """
        deviations, sizes = self._within_strata(values)
        lone = jnp.where(self.filled()[:, None], values, 0)
        return jnp.where(sizes > 1, deviations * jnp.sqrt(ratio(sizes, sizes - 1, 1.0)), lone)

    def bootstrap(self, key: Array) -> Float[Array, " n"]:
        """Positive factors for the weights: the Bayesian bootstrap's, or Fay's for a survey."""
        if self.strata is None:
            return jax.random.exponential(key, self.weights.shape)[self.clusters]
        signs = jax.random.rademacher(key, (len(self.weights), 1), float)
        return 1 + _FAY * self.contrasts(signs)[self.clusters, 0]

    @property
    def bootstrap_scale(self) -> float:
        """The standard deviation of those factors."""
        return 1.0 if self.strata is None else _FAY

    @property
    def sets(self) -> int:
        """How many sets of clusters the jackknife leaves out in turn."""
        return min(len(self.weights), _MOST_JACKKNIFE_SETS)

    def jackknife(self, index: Array) -> Float[Array, " n"]:
        return jnp.where(self.clusters % self.sets == index, 0.0, 1.0)

    def filled_sets(self) -> Bool[Array, " sets"]:
        return jax.ops.segment_sum(self.weights, self.clusters % self.sets, self.sets) > 0

    def wild(self, key: Array) -> Float[Array, " n"]:
        """Factors for residuals, under which a sum of them varies as it would under the null."""
        if self.strata is None:
            signs = jax.random.rademacher(key, self.weights.shape, float)
            return jnp.sqrt(self.inflation) * signs[self.clusters]
        # Dividing by a chi variable allows for the design's few degrees of freedom, as t does.
        normal = jax.random.normal(key, (len(self.weights), 2))
        chi_squared = jnp.sum(self._within_strata(normal[:, 1:])[0] ** 2)
        factors = self.contrasts(normal[:, :1])[self.clusters, 0]
        return factors * jnp.sqrt(self.degrees() / chi_squared)

    def _within_strata(self, values: Array) -> tuple[Array, Array]:
        """Each cluster's deviation from its stratum's mean, and that stratum's size."""
        filled, size = self.filled()[:, None], len(self.weights)
        assert self.strata is not None
        strata = jnp.zeros_like(self.strata).at[self.clusters].max(self.strata * (self.weights > 0))
        sizes, sums = (
            jax.ops.segment_sum(jnp.where(filled, x, 0), strata, size)[strata]
            for x in (1.0, values)
        )
        return jnp.where(filled, values - ratio(sums, sizes), 0), sizes


def widest(intervals: Iterable[Any]) -> Any:
    """Entry by entry, whichever of the resamplings' results has the highest `upper` end."""
    return functools.reduce(lambda a, b: choose(a.upper >= b.upper, a, b), intervals)

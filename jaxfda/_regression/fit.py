"""The interface through which bands, tests and cross-validation see any fit."""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._checks.arguments import as_non_negative, one_each
from .._checks.types import Numbers
from .._data.sample import Sample
from .._math.arithmetic import weighted_mean
from .._runtime.arrays import take, take_rows, to_jax
from .._runtime.batches import Batches
from .._runtime.compiling import compiled
from .._runtime.sizes import trim

_LEFT_OUT = 1e-3  # Not zero, or leaving out a category's only group would make a fit singular.


class Fit(eqx.Module):
    """A fitted estimator. Subclass it to give your own a `bootstrap_band` and a `cv_error`.

    A subclass is an Equinox module: it declares its data as fields, and must weigh their rows by
    `self.sample.weights`. Its methods are traced, so they use `jax.numpy`. A row with no weight
    may still hold a NaN, which multiplying by zero does not remove.

    Attributes:
        sample: The rows' weights and dependence.
    """

    sample: Sample

    def refit(self, sample: Sample) -> Self:
        """The same estimator on a reweighted sample. Override it if fitting stores anything."""
        return dataclasses.replace(self, sample=sample)

    def refit_for_band(self, factors: Float[Array, " n"]) -> Self:
        """One of a band's replicates, with each weight multiplied by a factor.

        The band is centred on the one whose factors are all 1. Override this to take out a
        smoother's bias. The band is infinite wherever that replicate gives NaN.
        """
        return self.refit(self.multiplied(factors))

    def multiplied(self, factors: Float[Array, " n"], least: float = _LEFT_OUT) -> Sample:
        """The sample with its weights multiplied by the factors, or by `least` in place of zero."""
        factors = jnp.where(factors > 0, factors, least)
        return self.sample.with_weights(self.sample.weights * factors)

    def loss(self, row: Int[Array, ""]) -> Float[Array, ""]:
        """How badly this fit predicts one of its own rows. Only `cv_error` needs it."""
        raise NotImplementedError(f"`cv_error` needs {type(self).__name__} to define `loss(row)`.")

    def held_out_losses(self, rows: Int[Array, " k"]) -> Float[Array, " k"]:
        """Each row's `loss` when refitted without its group. Override it if there is a shortcut."""

        def held_out(index: Array) -> Array:
            row = take(rows, index)
            usable = self.sample.may_predict(take_rows(self.sample, row))
            return self.refit(self.sample.with_weights(usable * self.sample.weights)).loss(row)

        return Batches(held_out, len(rows)).all()

    def leverage(self) -> Float[Array, " groups"] | None:
        """How much each group decides its own fitted values, if that is known."""
        return None

    @property
    def is_smooth(self) -> bool:
        """False if estimates jump as weights change, which the jackknife cannot measure."""
        return True

    @property
    def shortage(self) -> str:
        """Why the data may support no band, and what to do about it."""
        return "the estimate is NaN without one of the groups"

    @property
    def size(self) -> int:
        """The number of rows. The library's own fits pad `sample` beyond it."""
        return len(self.sample.weights)

    @property
    def weights(self) -> Float[Array, " n"]:
        """Each row's weight, which is zero for one that was left out."""
        return to_jax(trim(self.sample.weights, self.size))

    @property
    def groups(self) -> Int[Array, " n"]:
        """A code from 0 for each row's group."""
        return to_jax(trim(self.sample.groups, self.size))

    @property
    def cv_error(self) -> Float[Array, ""]:
        """The mean loss on held-out rows, or held-out groups. At most 2,048 rows are scored."""
        return to_jax(cross_validate(self.sample, self.held_out_losses))

    def reweighted(self, weights: Numbers) -> Self:
        """The same model, with its tuning kept, fitted under other `weights`."""
        checked = one_each(as_non_negative(weights, "weights"), self.size, "weights")
        return self.refit(self.sample.with_weights(checked))


def cross_validate(sample: Sample, held_out_losses: Callable[[Array], Array]) -> Float[Array, "*c"]:
    """The weighted mean of some rows' losses, which may have a column for each candidate."""
    rows, weights = sample.scored_rows()
    return _mean_loss(held_out_losses(rows), weights)


@compiled
def _mean_loss(losses: Array, weights: Array) -> Array:
    return weighted_mean(jnp.where(weights > 0, losses.T, 0).T, weights)

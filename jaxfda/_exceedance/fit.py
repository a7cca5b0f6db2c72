"""What global and local Fréchet fits share.

Both are linear smoothers: a weighted average of the training curves' quantiles, projected onto the
non-decreasing functions. They differ only in their weights, which a `Smoother` supplies.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._numerics.arrays import (
    AnyArray,
    adopt,
    eagerly,
    is_concrete,
    namespace,
    own,
    take_rows,
    to_jax,
    view,
)
from .._numerics.checks import as_positive, check_size, listing, missing, one_or_each, warn
from .._numerics.chunks import map_chunks
from .._numerics.labels import Labels
from .._numerics.linear import extent, nearest_zero, ratio, snapped, weighted_mean
from .._numerics.monotone import project
from .._numerics.padding import as_new_weights, pad, trim
from .._numerics.records import Record
from .._numerics.staging import compiled, staged
from .covariates import Design
from .exceedance import Exceedance, Observed, as_thresholds
from .laws import Table
from .sample import Sample, Space
from .wasserstein import squared_distance


class Smoother(Record, abc.ABC):
    """A way of averaging the training curves at new covariates."""

    @abc.abstractmethod
    def prepare(
        self, x: Float[Array, "n p"], weights: Float[Array, " n"], responses: Float[Array, "n m"]
    ) -> PyTree:
        """All that `apply` needs to know of the training data."""

    @abc.abstractmethod
    def apply(
        self, prepared: PyTree, x: Float[Array, "k p"], in_sample: bool = False
    ) -> Float[Array, "k m"]: ...

    @abc.abstractmethod
    def cost(self, sample: Sample) -> int:
        """The size of one prediction's intermediate arrays."""

    def cancelled(self, prepared: PyTree) -> Float[Array, " m"] | float:
        """The size of any term that `apply` adds and may take away again, leaving its rounding."""
        return 0.0

    def visiting_order(self, x: Float[AnyArray, "k p"]) -> Int[AnyArray, " k"] | None:
        """An order in which predictions are quicker, if there is one."""
        return None


class Averages(NamedTuple):
    """Some columns of responses, ready for a smoother to average."""

    low: Float[Array, " m"]
    high: Float[Array, " m"]
    prepared: PyTree
    """Of the responses less `origin`."""

    @staticmethod
    def of(smoother: Smoother, x: Array, weights: Array, responses: Array) -> "Averages":
        low, high = extent(responses, weights > 0)
        return Averages(
            low, high, smoother.prepare(x, weights, responses - nearest_zero(low, high)[None])
        )

    @property
    def origin(self) -> Float[Array, " m"]:
        return nearest_zero(self.low, self.high)

    def at(self, smoother: Smoother, x: Array, in_sample: bool = False) -> Float[Array, "k m"]:
        """Where the curves that count all rest at a floor or a ceiling, so does their average."""
        deviations = smoother.apply(self.prepared, x, in_sample)
        scale = jnp.abs(deviations) + jnp.reshape(smoother.cancelled(self.prepared), (1, -1))
        fitted = self.origin[None] + deviations
        return snapped(snapped(fitted, self.low[None], scale), self.high[None], scale)


class FrechetFit(eqx.Module):
    """A fitted Fréchet regression of exceedances on covariates. It holds its training data."""

    smoother: Smoother
    sample: Sample
    prepared: Averages
    exceedances: Exceedance
    design: Design

    def predict(self, x: Any, *, duration: Any = None) -> Exceedance:
        """The typical curve's exceedance at each x: the paper's conditional exceedance function.

        Its `time_above(u)` is the paper's threshold exceedance function. Averaging quantiles thins
        tails and erases atoms, so for how long curves spend above u on average, use
        `expected_time_above`.

        Args:
            x: New covariates, in the form that the fit was given them.
            duration: The time that `time_above` divides up; by default the fitted one, which is the
                same regression applied to the curves' durations.
        """
        x = self.design.read(x)
        check_size(
            (len(x), len(self.sample.space.levels)),
            "The predictions",
            "Predict at fewer points at once.",
        )
        shared, cost = (self.prepared, self.sample.space), self.smoother.cost(self.sample)
        quantiles, fitted, valid = _over_points(_predict, (x,), self.smoother, *shared, cost=cost)
        _warn_of_unreached(valid)
        law = Table(quantiles, view(self.sample.space.levels)[None])
        observed = Observed(fitted if duration is None else _in_time(valid, duration), valid)
        return Exceedance(law, observed, Labels.of(None, len(x)))

    def expected_survival(self, x: Any, u: Any) -> Float[Array, "k *m"]:
        """The mean share of time at or above u among curves at each x.

        The regression weights are applied to each training curve's own S(u). The result is kept
        within [0, 1], and non-increasing over the thresholds asked for together.
        """
        return self._expected(x, u, in_time=False)

    def expected_time_above(self, x: Any, u: Any, *, duration: Any = None) -> Float[Array, "k *m"]:
        """The mean time at or above u among curves at each x.

        The regression weights are applied to each training curve's own time above u. The result is
        kept from 0 to the fitted duration, and non-increasing over the thresholds.

        Args:
            x: New covariates, in the form that the fit was given them.
            u: One threshold or several.
            duration: If given, the result is `expected_survival` times this: the time in a record
                of standard length, however long the curves at x were observed.
        """
        if duration is None:
            return self._expected(x, u, in_time=True)
        return adopt(_in_time(self.expected_survival(x, u), duration))

    @property
    def r_squared(self) -> Float[Array, ""]:
        """The share of the training curves' Wasserstein variance that the fit explains."""
        return _r_squared(self.smoother, self.prepared, self.sample)

    @property
    def levels(self) -> Float[Array, " m"]:
        """The levels at which predictions are exact. Between them, quantiles are linear."""
        return to_jax(self.sample.space.levels)

    @property
    def groups(self) -> Int[Array, " n"]:
        """A code from 0 for each curve's group."""
        return adopt(trim(self.sample.groups, len(self.exceedances)))

    @property
    def weights(self) -> Float[Array, " n"]:
        """Each curve's weight, which is zero for a NaN one."""
        return adopt(trim(self.sample.weights, len(self.exceedances)))

    def reweighted(self, weights: Float[Array, " n"]) -> Self:
        """The same model, with its tuning kept, fitted under other `weights`."""
        weights = as_new_weights(weights, self.sample.duration, len(self.exceedances))
        sample = self.sample._replace(weights=weights)
        return dataclasses.replace(self, sample=sample, prepared=prepare(self.smoother, sample))

    def __repr__(self) -> str:
        size = f"{len(self.exceedances):,} curves"
        if is_concrete(self.sample.groups) and (
            count := np.max(np.asarray(self.sample.groups)) + 1
        ) < len(self.exceedances):
            size += f" in {count:,} groups"
        return f"{type(self).__name__}({size}, {listing(self.design.columns.names, 'covariate')})"

    def _expected(self, x: Any, u: Any, *, in_time: bool) -> Array:
        x, thresholds, sample = self.design.read(x), as_thresholds(u, "u"), self.sample
        check_size(
            (len(x), *thresholds.shape),
            "The result",
            "Ask about fewer points or thresholds at once.",
        )
        ask = self.exceedances.time_above if in_time else self.exceedances.survival
        above = pad(ask(thresholds), len(sample.x), 0)
        whole = sample.duration if in_time else np.ones(len(sample.x), above.dtype)
        prepared = _with_whole(self.smoother, sample.x, sample.weights, above, whole, blank=True)
        cost = self.smoother.cost(sample) + thresholds.size
        expected = _over_points(
            _expect, (x,), self.smoother, prepared, to_jax(thresholds), cost=cost
        )
        _warn_of_unreached(expected)
        return adopt(expected)


def _in_time(shares: Array, duration: Any) -> AnyArray:
    duration = one_or_each(as_positive(duration, "duration"), len(shares), "duration", "prediction")
    with eagerly((shares, duration)):
        return own(view(shares) * duration.reshape(-1, *[1] * (shares.ndim - 1)))


def prepare(smoother: Smoother, sample: Sample) -> Averages:
    """The quantiles, with the durations as one more column."""
    return _with_whole(
        smoother, sample.x, sample.weights, sample.quantiles, sample.duration, blank=False
    )


@compiled
def _with_whole(
    smoother: Smoother, x: Array, weights: Array, responses: Array, whole: AnyArray, *, blank: bool
) -> Averages:
    responses = (jnp.nan_to_num(responses) if blank else responses).reshape(len(x), -1)
    return Averages.of(smoother, x, weights, jnp.column_stack([responses, whole]))


def _warn_of_unreached(result: Array) -> None:
    if len(rows := missing(result)):
        warn(
            f"The prediction is NaN at {listing(rows, 'position')} of `x`: too few training curves "
            "are within the bandwidth. Use a larger `bandwidth`, or stay within the data."
        )


def _over_points(
    function: Callable[..., PyTree], rows: tuple, smoother: Smoother, *shared: PyTree, cost: int
) -> Any:
    """`map_chunks` over rows that begin with their covariates, in the order that suits them."""
    order = smoother.visiting_order(rows[0])
    if order is None or (is_concrete(order) and np.all(order[1:] > order[:-1])):
        return map_chunks(function, rows, smoother, *shared, cost=cost, internal=True)
    results = map_chunks(
        function, take_rows(rows, order), smoother, *shared, cost=cost, internal=True
    )
    return take_rows(results, namespace(order).argsort(order))


def _predict(
    rows: tuple[Array], smoother: Smoother, prepared: Averages, space: Space
) -> tuple[Array, Array, Array]:
    """Quantiles (eqs. 18 and 20), the duration, and 1 or NaN for whether there is a prediction."""
    fitted = prepared.at(smoother, *rows)
    quantiles = space.project(fitted[:, :-1])
    valid = jnp.where(jnp.isnan(quantiles[:, 0]), jnp.nan, 1.0)
    return quantiles, valid * jnp.maximum(fitted[:, -1], 0), valid


def _expect(rows: tuple[Array], smoother: Smoother, prepared: Averages, thresholds: Array) -> Array:
    fitted = prepared.at(smoother, *rows)
    above, whole = fitted[:, :-1], jnp.maximum(fitted[:, -1:], 0)
    if thresholds.size > 1:
        descending = jnp.argsort(-thresholds.reshape(-1))
        rising = project(above[:, descending], jnp.ones((1, thresholds.size)), None)
        above = rising[:, jnp.argsort(descending)]
    above = jnp.where(above < 0, 0, jnp.where(above > whole, whole, above))
    return jnp.where(
        jnp.isnan(thresholds)[None], jnp.nan, above.reshape(len(above), *thresholds.shape)
    )


@staged
def _r_squared(smoother: Smoother, prepared: PyTree, sample: Sample) -> Array:
    rows = sample.x, sample.quantiles, sample.weights
    cost = smoother.cost(sample)
    return _explained(
        _over_points(_residuals, rows, smoother, prepared, sample.space, cost=cost), sample
    )


def _residuals(
    rows: tuple[Array, Array, Array], smoother: Smoother, prepared: Averages, space: Space
) -> Array:
    x, quantiles, weights = rows
    fitted = jnp.where(
        weights[:, None] > 0, space.project(prepared.at(smoother, x, True)[:, :-1]), quantiles
    )
    return weights * squared_distance(fitted, quantiles, space.levels)


@compiled
def _explained(residuals: Array, sample: Sample) -> Array:
    mean = weighted_mean(sample.quantiles, sample.weights)
    total = jnp.sum(
        sample.weights * squared_distance(sample.quantiles, mean[None], sample.space.levels)
    )
    return 1 - ratio(residuals.sum(), total, jnp.nan)

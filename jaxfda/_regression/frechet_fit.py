"""What global and local Fréchet fits share.

Both average the training curves' quantiles, and project the result onto the non-decreasing
functions. They differ only in their weights, which a `LinearSmoother` supplies.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._checks.arguments import as_positive, as_thresholds, check_size, one_or_each
from .._checks.messages import has_nan, listing, missing, warn
from .._checks.types import Frame, Numbers
from .._data.covariates import Covariates
from .._data.labels import Labels
from .._data.sample import Sample
from .._distributions.exceedance import Exceedance
from .._distributions.laws import Observed, Table, level_weights
from .._distributions.partial import Partial, averaged
from .._distributions.wasserstein import squared_distance
from .._math.arithmetic import extent, nearest_zero, ratio, snapped, weighted_mean
from .._math.monotone import project
from .._runtime.arrays import (
    AnyArray,
    as_working,
    held_constant,
    known,
    surely,
    take,
    take_rows,
    to_jax,
    where,
)
from .._runtime.chunks import map_chunks
from .._runtime.compiling import compiled
from .fit import Fit
from .frechet_data import FrechetData, QuantileSpace


class LinearSmoother(eqx.Module):
    """A way of averaging the training curves at new covariates."""

    @abc.abstractmethod
    def summarise(
        self, x: Float[Array, "n p"], sample: Sample, responses: Float[Array, "n m"]
    ) -> PyTree:
        """All that `average` needs to know of the training data."""

    @abc.abstractmethod
    def average(
        self, summary: PyTree, x: Float[Array, "k p"], in_sample: bool = False
    ) -> Float[Array, "k m"]:
        """NaN where too few curves are near, unless the points are the sample's own."""

    @abc.abstractmethod
    def cost(self, count: int, levels: int) -> int:
        """The size of one prediction's intermediate arrays."""

    def cancelled(self, summary: PyTree) -> Float[Array, " m"] | float:
        """The size of any term that `average` adds and may take away, leaving its rounding."""
        return 0.0

    def visiting_order(self, x: Float[AnyArray, "k p"], count: int) -> Int[AnyArray, " k"] | None:
        """An order in which predictions from `count` curves are quicker, if there is one."""
        return None


class Averages(NamedTuple):
    """Some columns of responses, ready for a smoother to average."""

    low: Float[Array, " m"]
    high: Float[Array, " m"]
    summary: PyTree
    """Of the responses less `origin`."""

    @property
    def origin(self) -> Float[Array, " m"]:
        return nearest_zero(self.low, self.high)

    def at(
        self, smoother: LinearSmoother, x: Array, in_sample: bool = False
    ) -> Float[Array, "k m"]:
        """Where the curves that count all rest at a floor or a ceiling, so does their average."""
        deviations = smoother.average(self.summary, x, in_sample)
        scale = jnp.abs(deviations) + jnp.reshape(smoother.cancelled(self.summary), (1, -1))
        fitted = self.origin[None] + deviations
        return snapped(snapped(fitted, self.low[None], scale), self.high[None], scale)


@compiled
def prepare_averages(
    smoother: LinearSmoother, sample: Sample, x: Array, responses: Array, total: Array
) -> Averages:
    """For the columns of `responses`, and then `total`."""
    low, high = map(jnp.append, *(extent(part, sample.weights > 0) for part in (responses, total)))
    centred = jnp.column_stack([responses, total]) - nearest_zero(low, high)[None]
    return Averages(low, high, smoother.summarise(x, sample, centred))


class FrechetFit(Fit):
    """A fitted Fréchet regression of exceedances on covariates. It holds its training data."""

    covariates: Covariates
    data: FrechetData
    space: QuantileSpace
    exceedances: Exceedance
    smoother: LinearSmoother
    averages: Averages
    """Of the quantiles, with the durations as one more column."""

    def predict(self, x: Numbers | Frame, *, duration: Numbers | None = None) -> Exceedance:
        """The typical curve's exceedance at each x: the paper's conditional exceedance function.

        Its `time_above(u)` is the paper's threshold exceedance function. Averaging quantiles thins
        tails and erases atoms, so for how long curves spend above u on average, use
        `expected_time_above`.

        Args:
            x: New covariates, in the form that the fit was given them.
            duration: The time that `time_above` divides up; by default the fitted one, which is the
                same regression applied to the curves' durations.

        Returns:
            A distribution for each row of `x`.
        """
        points, levels = self.covariates.read(x), self.space.levels
        check_size(
            (len(points), len(levels)), "The predictions", "Predict at fewer points at once."
        )
        quantiles, fitted, valid = self._over_points(_predict, (points,), self.averages, self.space)
        _warn_of_unreached(valid)
        observed = Observed(fitted if duration is None else _in_time(valid, duration), valid)
        law = Table(quantiles, take(levels, None))
        if isinstance(among := self.exceedances.law, Partial):
            law = averaged(law, among, self.sample.weights, self.space.bounds)
        return Exceedance(law, observed, Labels.of(None, len(points)))

    def expected_survival(self, x: Numbers | Frame, u: Numbers) -> Float[Array, "k *m"]:
        """The mean share of time at or above u among curves at each x.

        The regression weights are applied to each training curve's own S(u). The result is kept
        within [0, 1], and non-increasing over the thresholds asked for together.

        Args:
            x: New covariates, in the form that the fit was given them.
            u: One threshold or several.

        Returns:
            `(k,)` for one threshold, and `(k, m)` for m of them.
        """
        return to_jax(self._expected(x, u, in_time=False))

    def expected_time_above(
        self, x: Numbers | Frame, u: Numbers, *, duration: Numbers | None = None
    ) -> Float[Array, "k *m"]:
        """The mean time at or above u among curves at each x.

        The regression weights are applied to each training curve's own time above u. The result is
        kept from 0 to the fitted duration, and non-increasing over the thresholds.

        Args:
            x: New covariates, in the form that the fit was given them.
            u: One threshold or several.
            duration: If given, the result is `expected_survival` times this: the time in a record
                of standard length, however long the curves at x were observed.

        Returns:
            `(k,)` for one threshold, and `(k, m)` for m of them.
        """
        expected = self._expected(x, u, in_time=duration is None)
        return to_jax(expected if duration is None else _in_time(expected, duration))

    @property
    def r_squared(self) -> Float[Array, ""]:
        """The share of the training curves' Wasserstein variance that the fit explains."""
        rows = self.data.x, self.data.quantiles, self.sample.weights
        residuals = self._over_points(_residuals, rows, self.averages, self.space)
        return to_jax(_explained(residuals, *rows[1:], self.space.levels))

    @property
    def levels(self) -> Float[Array, " m"]:
        """The levels at which predictions are exact. Between them, quantiles are linear."""
        return to_jax(self.space.levels)

    @property
    def size(self) -> int:
        return len(self.exceedances)

    def refit(self, sample: Sample) -> Self:
        averages = prepare_averages(self.smoother, sample, *self.data)
        return dataclasses.replace(self, sample=sample, averages=averages)

    def loss(self, row: Int[Array, ""]) -> Float[Array, ""]:
        """A training curve's squared Wasserstein distance from its prediction."""
        rows = *take_rows(self.data[:2], np.zeros(1, int) + row), np.ones(1)
        return to_jax(self._over_points(_residuals, rows, self.averages, self.space)[0])

    def with_blocks(self, parameters: Any) -> Self:
        """With any series cut into blocks that suit the residuals."""
        if self.sample.series is None:
            return self
        rows, fit = held_constant(((self.data.x, self.data.quantiles), self))
        errors = fit._over_points(_errors, rows, fit.averages, fit.space)
        return self.refit(self.sample.with_blocks(errors, parameters))

    def __repr__(self) -> str:
        parts = [f"{self.size:,} curves{self.sample.describe()}"]
        parts.append(listing(self.covariates.terms, "covariate"))
        if known(self.averages) is not None and self.averages.low.ndim == 1:
            parts.append(self._headline())
        return f"{type(self).__name__}({', '.join(parts)})"

    @abc.abstractmethod
    def _headline(self) -> str:
        """The number to print."""

    def _expected(self, x: Any, u: Any, *, in_time: bool) -> AnyArray:
        points, thresholds = self.covariates.read(x), as_thresholds(u, "u")
        shape = len(points), *thresholds.shape
        check_size(shape, "The result", "Ask about fewer points or thresholds at once.")
        ask = self.exceedances.time_above if in_time else self.exceedances.survival
        above = self.sample.fitted_to(ask(thresholds.reshape(-1)))
        total = self.data.duration if in_time else as_working(np.ones(len(above)))
        # A threshold at which some curve's time is NaN must not spoil the others.
        unknown = has_nan(above.T)
        if not surely(~unknown):
            above = where(unknown[None], total[:, None], above)
        thresholds = as_working(where(unknown, np.nan, thresholds.reshape(-1)))
        averages = prepare_averages(self.smoother, self.sample, self.data.x, above, total)
        expected = self._over_points(_expect, (points,), averages, thresholds)
        if surely(~unknown):
            _warn_of_unreached(expected)
        return expected.reshape(shape)

    def _over_points(
        self, function: Callable, rows: tuple, averages: Averages, extra: PyTree
    ) -> Any:
        """`map_chunks` over rows that begin with their covariates, in the order that suits them."""
        count, shared = len(self.data.x), (self.smoother, averages, extra)
        cost = self.smoother.cost(count, max(len(self.space.levels), len(averages.low)))
        order = self.smoother.visiting_order(rows[0], count)
        if order is None or surely(order[1:] > order[:-1]):
            return map_chunks(function, rows, *shared, cost=cost, repeats=32)
        return take_rows(
            map_chunks(function, take_rows(rows, order), *shared, cost=cost, repeats=32),
            order.argsort(),
        )


def _in_time(shares: AnyArray, duration: Numbers) -> AnyArray:
    time = one_or_each(as_positive(duration, "duration"), len(shares), "duration", "prediction")
    return as_working(shares * time.reshape(-1, *[1] * (shares.ndim - 1)))


def _warn_of_unreached(result: Array) -> None:
    if len(rows := missing(result)):
        warn(
            f"The prediction is NaN at {listing(rows, 'position')} of `x`: too few training curves "
            "are within the bandwidth. Use a larger `bandwidth`, or stay within the data."
        )


def _predict(
    rows: tuple[Array], smoother: LinearSmoother, averages: Averages, space: QuantileSpace
) -> tuple[Array, Array, Array]:
    """Quantiles (eqs. 18 and 20), the duration, and 1 or NaN for whether there is a prediction."""
    fitted = averages.at(smoother, *rows)
    quantiles = space.project(fitted[:, :-1])
    valid = jnp.where(jnp.isnan(quantiles[:, 0]), jnp.nan, 1.0)
    return quantiles, valid * jnp.maximum(fitted[:, -1], 0), valid


def _expect(
    rows: tuple[Array], smoother: LinearSmoother, averages: Averages, thresholds: Array
) -> Array:
    fitted = averages.at(smoother, *rows)
    above, total = fitted[:, :-1], jnp.maximum(fitted[:, -1:], 0)
    if thresholds.size > 1:
        descending = jnp.argsort(-thresholds)
        above = jnp.where(jnp.isnan(thresholds)[None], jnp.finfo(above.dtype).max, above)
        rising = project(above[:, descending], jnp.ones((1, thresholds.size)), None)
        above = rising[:, jnp.argsort(descending)]
    above = jnp.where(above < 0, 0, jnp.where(above > total, total, above))
    return jnp.where(jnp.isnan(thresholds)[None], jnp.nan, above)


def _residuals(
    rows: tuple[Array, Array, Array],
    smoother: LinearSmoother,
    averages: Averages,
    space: QuantileSpace,
) -> Array:
    x, quantiles, weights = rows
    fitted = jnp.where(
        weights[:, None] > 0, space.project(averages.at(smoother, x, True)[:, :-1]), quantiles
    )
    return weights * squared_distance(fitted, quantiles, space.levels)


def _errors(
    rows: tuple[Array, Array], smoother: LinearSmoother, averages: Averages, space: QuantileSpace
) -> Array:
    """Residual quantiles, scaled so that their length is a Wasserstein distance."""
    errors = rows[1] - averages.at(smoother, rows[0], True)[:, :-1]
    return errors * jnp.sqrt(level_weights(space.levels))[None]


@compiled
def _explained(residuals: Array, quantiles: Array, weights: Array, levels: Array) -> Array:
    total = jnp.sum(
        weights * squared_distance(quantiles, weighted_mean(quantiles, weights)[None], levels)
    )
    return 1 - ratio(residuals.sum(), total, jnp.nan)

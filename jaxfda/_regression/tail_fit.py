"""What every expectile or quantile regression offers."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import check_size
from .._checks.messages import flagged, has_nan, missing, warn
from .._checks.types import Frame, Numbers
from .._data.labels import Labels
from .._data.sample import Sample
from .._distributions.exceedance import Exceedance
from .._distributions.laws import Observed, Table
from .._runtime.arrays import as_working, surely, to_jax, where
from .._runtime.chunks import map_rows
from .fit import Fit, cross_validate
from .losses import Level
from .predictors import Inputs, Predictor, Predictors
from .tail_data import Observations, Trends

# Every half per cent, and round numbers out to a millionth from each end.
_FAR = np.outer(10.0 ** np.arange(-6, -2), [1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5]).ravel()
_TABLE = np.unique(np.r_[_FAR, 0.0125, np.arange(2, 199) / 200, 0.9875, 1 - _FAR])
# At levels this near 0 or 1, bands that have fewer curves beyond them cover under 90%.
_EXTREME, _FEWEST_BEYOND_QUANTILE, _FEWEST_BEYOND_EXPECTILE = 0.15, 6, 10


class Selection(NamedTuple):
    """The numbers of neighbours or the bandwidths that were tried, and the `cv_error` of each."""

    candidates: Array
    errors: Float[Array, " c"]


class Forecast(NamedTuple):
    values: Float[Array, "*n m"]
    converged: Bool[Array, "*n m"]
    scale: Float[Array, "*n"]
    """The unit in which `calibrate` moves them."""


class ExpectileFit(Fit):
    """The result of `expectile_regression` or `quantile_regression`. It holds its training data.

    Attributes:
        selection: The `candidates` for k, or for the automatic fit's bandwidth, and their `errors`.
            None if nothing was chosen.
        trends: With `sites`, the `SpatialTrend` of the `curves` and of the `response`; otherwise
            None.
        adjustments: What `calibrate` added at each level, or None.
    """

    predictors: Predictors
    observed: Observations
    trends: Trends | None
    selection: Selection | None
    adjustments: Float[Array, "*m"] | None
    count: int = eqx.field(static=True)
    model: eqx.AbstractVar[Any]

    def predict(
        self,
        curves: Predictor | Sequence[Predictor],
        *,
        covariates: Numbers | Frame | None = None,
        sites: Numbers | Frame | None = None,
    ) -> Float[Array, "n *m"]:
        """The expectile or quantile at each curve.

        Args:
            curves: New curves, of the kind and over the times of the training curves.
            covariates: Their covariates, needed if and only if the fit was given some.
            sites: Their coordinates, likewise.

        Returns:
            `(n,)`, or `(n, levels)` for a vector of levels. A curve with no training curve within
            a fixed bandwidth gives NaN, with a warning.
        """
        labels, inputs, shift = self.read(curves, covariates, sites, self.model.levels.above.shape)
        predictions, converged, scale = self.forecast(inputs, shift)
        empty = _warn_of_missing(predictions, labels)
        if len(stuck := np.setdiff1d(flagged(~converged.reshape(len(labels), -1).all(1)), empty)):
            warn(
                f"The solver had not converged for {labels.name(stuck)}. Try the default "
                "`optimizer`."
            )
        return to_jax(self._adjusted(predictions, scale, self.model.levels))

    def distribution(
        self,
        curves: Predictor | Sequence[Predictor],
        *,
        covariates: Numbers | Frame | None = None,
        sites: Numbers | Frame | None = None,
    ) -> Exceedance:
        """The predictive distribution of each curve's response, as an `Exceedance` of duration 1.

        Its `survival(u)` is the chance of reaching u, `quantile` is the value at risk, and
        `expected_shortfall` the mean beyond that. Where the data run out, generalised Pareto tails
        carry it on to a chance of one in a million. The arguments are those of `predict`.
        """
        labels, inputs, shift = self.read(curves, covariates, sites, _TABLE.shape)
        levels = Level.of(_TABLE)
        table = self.quantiles(inputs, shift, levels)
        _warn_of_missing(table, labels)
        if self.adjustments is not None:
            if surely((abs(self.adjustments) == np.inf).any()):
                raise ValueError("`calibrate` had too few curves to bound every level.")
            table = self._adjusted(table, self.forecast(inputs, shift).scale, levels)
        duration = as_working(where(has_nan(table), np.nan, 1.0))
        return Exceedance(Table(table, levels.above[None]), Observed(duration, duration), labels)

    def converged(
        self,
        curves: Predictor | Sequence[Predictor],
        *,
        covariates: Numbers | Frame | None = None,
        sites: Numbers | Frame | None = None,
    ) -> Bool[Array, "n *m"]:
        """Whether the solve behind each of `predict`'s numbers reached the minimiser."""
        _, inputs, shift = self.read(curves, covariates, sites, self.model.levels.above.shape)
        return to_jax(self.forecast(inputs, shift).converged)

    def importance(self, *, backend: str = "pandas") -> Frame:
        """Which parts of the predictors an automatic fit's predictions depend on.

        The table has a row for each reading and covariate: its `predictor`, `time`, and
        `importance`. That is the root mean square of the prediction's derivative in it, times its
        standard deviation, in the response's units. `plot.importance` draws it.
        """
        raise TypeError("Only an automatic fit learns which parts of a curve matter.")

    @property
    def level(self) -> Float[Array, "*m"]:
        """The level or levels predicted."""
        return to_jax(self.model.levels.above)

    @property
    @abc.abstractmethod
    def neighbours(self) -> Int[Array, ""] | None:
        """k, or None if the bandwidth is fixed or the fit is automatic."""

    @property
    @abc.abstractmethod
    def bandwidth(self) -> Float[Array, ""] | None:
        """The bandwidth, or None if it follows the neighbours."""

    @property
    def cv_error(self) -> Float[Array, ""]:
        """The mean `expectile_loss` or `pinball_loss` on held-out curves, or held-out groups.

        It is averaged over the fit's levels, or over nine evenly spaced among them. For the
        expectile at 0.5 alone, which is the mean, it is doubled to give the mean squared error.

        An expectile fit's is differentiable in a fixed bandwidth, so `tune` can minimise it. It is
        jagged at bandwidths that leave some curve with only a few neighbours, and `tune` may stop
        there. A quantile fit's moves in jumps, so compare its values instead.
        """
        return to_jax(cross_validate(self.scored(), self.held_out_losses))

    @property
    def size(self) -> int:
        return self.count

    @property
    def is_smooth(self) -> bool:
        return not self.model.quantile

    @property
    def shortage(self) -> str:
        return (
            "too few curves lie beyond so extreme a level to bound it. Use a level nearer 0.5, "
            "more curves, or more `neighbours`"
        )

    def size_needed(self, factors: Float[Array, " n"]) -> Float[Array, "*m"]:
        """How many curves a band needs at each level, for its replicates to see into the tail.

        That is asked of the sample itself, whose factors are all 1, and not of the replicates.
        """
        tail = jnp.minimum(*self.model.levels)
        beyond = _FEWEST_BEYOND_QUANTILE if self.model.quantile else _FEWEST_BEYOND_EXPECTILE
        return jnp.where((factors == 1).all() & (tail < _EXTREME), beyond / tail, 0)

    def refit(self, sample: Sample) -> Self:
        """The same tuning on a reweighted sample, with any trends over space fitted again."""
        trends = self.trends
        if trends is not None:
            weights = self.observed.uncensored(sample).weights
            trends = Trends(*(trend.reweighted(weights) for trend in trends))
        return dataclasses.replace(self, sample=sample, trends=trends)

    @abc.abstractmethod
    def scored(self) -> Sample:
        """The sample under whose weights the held-out loss is averaged."""

    @abc.abstractmethod
    def forecast(self, inputs: Inputs, shift: Float[Array, " #n"]) -> Forecast: ...

    @abc.abstractmethod
    def quantiles(self, inputs: Inputs, shift: Array, levels: Level) -> Float[Array, "n m"]: ...

    def read(
        self, curves: Any, covariates: Any, sites: Any, shape: tuple[int, ...]
    ) -> tuple[Labels, Inputs, Float[Array, " #n"]]:
        """New predictors, less any trend over space; and the response's trend there."""
        if (sites is None) != (self.trends is None):
            raise ValueError(
                "`predict` needs `sites` if the fit was given them, and takes none otherwise."
            )
        labels, inputs = self.predictors.read(curves, covariates)
        check_size((len(labels), *shape), "The predictions", "Predict fewer curves at once.")
        if self.trends is None:
            return labels, inputs, as_working(np.zeros(1))
        places = self.trends.response.read_sites(sites, labels)
        detrended = inputs.with_first(inputs.curves[0] - self.trends.curves.at(places))
        return labels, detrended, self.trends.response.at(places)

    def _adjusted(self, values: Array, scale: Array, levels: Level) -> Array:
        if self.adjustments is None:
            return values
        shared = levels, self.adjustments, self.model.levels, self.model.floor
        return map_rows(_adjust, (values, scale), *shared, cost=8 * levels.above.size)


def _adjust(row: tuple, levels: Level, adjustments: Array, at: Level, floor: Array) -> Array:
    """Move quantiles by the adjustments, joined by lines between the levels that they are `at`.

    Any that then cross are moved outwards, which can only add to their coverage.
    """
    (values, scale), wanted, known = row, levels.log_odds().ravel(), at.log_odds().ravel()
    order, rising = jnp.argsort(known), jnp.argsort(wanted)
    adjustments = adjustments.ravel()[order]
    bounded = jnp.where(jnp.isinf(adjustments), 0, adjustments)
    unbounded = jnp.interp(wanted, known[order], jnp.sign(adjustments - bounded))
    moves = jnp.interp(wanted, known[order], bounded)
    moves += jnp.where(jnp.abs(unbounded) > 0.999, jnp.sign(unbounded) * jnp.inf, 0)
    moved, upper = (values.ravel() + scale * moves)[rising], wanted[rising] >= 0
    lowered = jax.lax.cummin(jnp.where(upper, jnp.inf, moved), reverse=True)
    moved = jax.lax.cummax(jnp.where(upper, moved, lowered))[jnp.argsort(rising)]
    return jnp.where(moved < floor, floor, moved).reshape(values.shape)


def _warn_of_missing(predictions: Array, labels: Labels) -> np.ndarray:
    if len(empty := missing(predictions)):
        warn(
            f"The prediction is NaN for {labels.name(empty)}: no training curve or site is within "
            "the bandwidth, or the readings cover under half of the training curves' times."
        )
    return empty

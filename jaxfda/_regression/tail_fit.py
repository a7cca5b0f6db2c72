"""A fitted expectile or quantile regression."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import check_size
from .._checks.messages import flagged, missing, warn
from .._checks.types import Frame, Numbers
from .._data.alignment import align_new
from .._data.curves import Curves, as_curves
from .._data.sample import Sample
from .._runtime.arrays import AnyArray, known, on_host, to_jax
from .._runtime.precise import Precise
from .._runtime.sizes import pad
from .fit import Fit
from .local_tail import TailModel, held_out_losses, predict_tail
from .neighbours import slots_for
from .trend import SpatialTrend


class Trends(NamedTuple):
    curves: SpatialTrend
    response: SpatialTrend


class Selection(NamedTuple):
    """The numbers of neighbours that were tried, and the cross-validated error of each."""

    candidates: Int[Array, " c"]
    errors: Float[Array, " c"]


class ExpectileFit(Fit):
    """The result of `expectile_regression` or `quantile_regression`. It holds its training data.

    Attributes:
        selection: For a cross-validated k, the `candidates` and their `errors`; otherwise None.
        trends: With `sites`, the `SpatialTrend` of the `curves` and of the `response`; otherwise
            None.
    """

    model: TailModel
    grid: Precise
    selection: Selection | None
    trends: Trends | None
    count: int = eqx.field(static=True)
    most_neighbours: int = eqx.field(static=True)
    time_unit: str | None = eqx.field(static=True)

    def predict(
        self, curves: Curves, *, sites: Numbers | Frame | None = None
    ) -> Float[Array, "n *m"]:
        """β₁ of eq. 6 at each curve.

        Args:
            curves: New curves, over the training curves' times.
            sites: Their coordinates, needed if and only if the fit was given some.

        Returns:
            `(n,)`, or `(n, levels)` for a vector of levels. A curve with no training curve within
            the bandwidth gives NaN, with a warning.
        """
        predictions, converged = self._solve(curves, sites)
        if len(empty := missing(predictions)):
            warn(
                f"The prediction is NaN for {curves.labels.name(empty)}: no training curve or site "
                "is within the bandwidth, or the readings cover under half of the training "
                "curves' times."
            )
        if len(stuck := np.setdiff1d(flagged(~converged.reshape(len(curves), -1).all(1)), empty)):
            warn(
                f"The solver had not converged for {curves.labels.name(stuck)}. Try the default "
                "`optimizer`."
            )
        return to_jax(predictions)

    def converged(
        self, curves: Curves, *, sites: Numbers | Frame | None = None
    ) -> Bool[Array, "n *m"]:
        """Whether the solve behind each of `predict`'s numbers reached the minimiser."""
        return to_jax(self._solve(curves, sites)[1])

    @property
    def level(self) -> Float[Array, "*m"]:
        """The level or levels predicted."""
        return to_jax(self.model.levels.above)

    @property
    def neighbours(self) -> Int[Array, ""] | None:
        """k, or None if the bandwidth is fixed."""
        return to_jax(self.model.window.neighbours)

    @property
    def bandwidth(self) -> Float[Array, ""] | None:
        """The fixed bandwidth, or None if it follows the neighbours."""
        return to_jax(self.model.window.bandwidth)

    @property
    def cv_error(self) -> Float[Array, ""]:
        """The mean `expectile_loss` or `pinball_loss` on held-out curves, or held-out groups.

        It is averaged over the fit's levels, or over nine evenly spaced among them. For the
        expectile at 0.5 alone, which is the mean, it is doubled to give the mean squared error.

        An expectile fit's is differentiable in a fixed bandwidth, so `tune` can minimise it. It is
        jagged at bandwidths that leave some curve with only a few neighbours, and `tune` may stop
        there. A quantile fit's moves in jumps, so compare its values instead.
        """
        if self.selection is None:
            return super().cv_error
        return to_jax(on_host(self.selection.errors).min())

    @property
    def size(self) -> int:
        return self.count

    @property
    def is_smooth(self) -> bool:
        return not self.model.quantile

    def held_out_losses(self, rows: Int[Array, " k"]) -> Float[Array, " k"]:
        return held_out_losses(rows, self.model, self.sample, slots=self._slots())[:, 0]

    def refit(self, sample: Sample) -> Self:
        """The metric's basis is kept, and any trends are fitted again."""
        if self.trends is None:
            return super().refit(sample)
        trends = Trends(*(trend.reweighted(sample.weights) for trend in self.trends))
        points = self.model.training.geometry.points(self._widened(trends.curves.residuals()))
        training = self.model.training._replace(points=points, y=trends.response.residuals())
        model = dataclasses.replace(self.model, training=training)
        return dataclasses.replace(self, sample=sample, model=model, trends=trends)

    def __repr__(self) -> str:
        fixed = self.neighbours is None
        window = f"bandwidth {self.bandwidth}" if fixed else f"{self.neighbours} neighbours"
        return f"ExpectileFit(level {self.level}, {window})"

    def _slots(self) -> int:
        neighbours = known(self.model.window.neighbours)
        most = self.most_neighbours if neighbours is None else int(neighbours)
        return slots_for(most, len(self.model.training.y), self.model.kernel)

    def _widened(self, values: Float[Array, "n N"]) -> AnyArray:
        """Curves padded as the training curves were."""
        return pad(values, len(self.model.training.geometry.embedding.origin), 0, axis=1)

    def _solve(self, curves: Curves, sites: Any) -> tuple[Array, Array]:
        curves = as_curves(curves)
        shape = len(curves), *self.model.levels.above.shape
        check_size(shape, "The predictions", "Predict fewer curves at once.")
        if curves.time_unit and self.time_unit and curves.time_unit != self.time_unit:
            raise ValueError(
                f"`curves` are timed in {curves.time_unit}, but the training curves in "
                f"{self.time_unit}."
            )
        if (sites is None) != (self.trends is None):
            raise ValueError(
                "`predict` needs `sites` if the fit was given them, and takes none otherwise."
            )
        values, shift = align_new(curves, self.grid), np.zeros(1)
        if self.trends is not None:
            places = self.trends.response.read_sites(sites, curves.labels)
            values, shift = values - self.trends.curves.at(places), self.trends.response.at(places)
        rows = self._widened(values), shift
        return predict_tail(rows, self.model, self.sample, slots=self._slots())

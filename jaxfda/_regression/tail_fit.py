"""A fitted expectile or quantile regression."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import check_size
from .._checks.messages import flagged, missing, warn
from .._checks.types import Frame, Numbers
from .._data.alignment import align_new
from .._data.curves import Curves, as_curves
from .._data.sample import Sample
from .._runtime.arrays import AnyArray, known, on_host, take_rows, to_jax
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled_if_traced
from .._runtime.precise import Precise
from .._runtime.sizes import pad
from .fit import Fit
from .local_tail import TailMethod, Window, held_out_losses, predict_at
from .losses import Level
from .neighbours import Training, slots_for, with_room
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

    training: Training
    grid: Precise
    levels: Level
    window: Window
    selection: Selection | None
    trends: Trends | None
    floor: Float[Array, ""]
    """The least value that a prediction may take."""
    method: TailMethod = eqx.field(static=True)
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
        return to_jax(self.levels.above)

    @property
    def neighbours(self) -> Int[Array, ""] | None:
        """k, or None if the bandwidth is fixed."""
        return to_jax(self.window.neighbours)

    @property
    def bandwidth(self) -> Float[Array, ""] | None:
        """The fixed bandwidth, or None if it follows the neighbours."""
        return to_jax(self.window.bandwidth)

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
        return not self.method.quantile

    def held_out_losses(self, rows: Int[Array, " k"]) -> Float[Array, " k"]:
        shared = self.training, self.sample, take_rows(self.window, None), self.levels
        return held_out_losses(rows, *shared, method=self.method, capacity=self._capacity())[:, 0]

    def refit(self, sample: Sample) -> Self:
        """The metric's basis is kept, and any trends are fitted again."""
        if self.trends is None:
            return super().refit(sample)
        trends = Trends(*(trend.reweighted(sample.weights) for trend in self.trends))
        points = self.training.geometry.points(self._widened(trends.curves.residuals()))
        training = self.training._replace(points=points, y=trends.response.residuals())
        return dataclasses.replace(self, sample=sample, training=training, trends=trends)

    def __repr__(self) -> str:
        window = (
            f"bandwidth {self.bandwidth}"
            if self.neighbours is None
            else f"{self.neighbours} neighbours"
        )
        return f"ExpectileFit(level {self.level}, {window})"

    def _capacity(self) -> int:
        neighbours = known(self.window.neighbours)
        most = self.most_neighbours if neighbours is None else int(neighbours)
        return slots_for(most, len(self.training.y), self.method.kernel)

    def _widened(self, values: Float[Array, "n N"]) -> AnyArray:
        """Curves padded as the training curves were."""
        return pad(values, len(self.training.geometry.embedding.origin), 0, axis=1)

    def _solve(self, curves: Curves, sites: Any) -> tuple[Array, Array]:
        curves = as_curves(curves)
        check_size(
            (len(curves), *self.levels.above.shape),
            "The predictions",
            "Predict fewer curves at once.",
        )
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
        shared = self.training, self.sample, self.window, self.levels, self.floor
        return _predict(
            (self._widened(values), shift), shared, method=self.method, capacity=self._capacity()
        )


@compiled_if_traced
def _predict(
    rows: tuple, shared: tuple, *, method: TailMethod, capacity: int
) -> tuple[Array, Array]:
    training, repeats = shared[0], 4 * shared[3].above.size

    def solve(rows: tuple, capacity: int) -> tuple[tuple[Array, Array], Array]:
        cost = (training.search_cost + capacity * (1 + training.geometry.slopes)) // 2
        return map_rows(
            _predict_one,
            rows,
            *shared,
            cost=cost,
            repeats=repeats,
            method=method,
            capacity=capacity,
        )

    return with_room(solve, rows, capacity, len(training.y))


def _predict_one(
    row: tuple[Array, Array],
    training: Training,
    sample: Sample,
    window: Window,
    levels: Level,
    floor: Array,
    *,
    method: TailMethod,
    capacity: int,
) -> tuple[tuple[Array, Array], Array]:
    (values, trend), geometry, shape = row, training.geometry, levels.above.shape
    sound = ~jnp.isnan(values).any()
    query = geometry.points(jnp.where(sound, values, geometry.embedding.origin))
    predictions, converged, overflowed = predict_at(
        query, training, sample, window, jax.tree.map(jnp.ravel, levels), method, capacity
    )
    predictions = jnp.where(sound, predictions + trend, jnp.nan)
    predictions = jnp.where(predictions < floor, floor, predictions)
    return (predictions.reshape(shape), converged.reshape(shape) & sound), overflowed & sound

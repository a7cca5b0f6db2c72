"""A fitted expectile or quantile regression."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._curves.alignment import align_new
from .._curves.curves import Curves, as_curves
from .._numerics.arrays import AnyArray, adopt, is_concrete, to_jax, view
from .._numerics.checks import check_size, flagged, missing, warn
from .._numerics.chunks import map_rows
from .._numerics.padding import as_new_weights, bucket, pad, trim
from .._numerics.precise import Precise
from .._numerics.staging import compiled, staged
from .asymmetry import Asymmetry
from .local import Reach, Recipe, predict_at
from .metrics import Embedding
from .neighbours import Geometry, Points, Screen, Training, search_cost, with_room
from .trend import SpatialTrend, sites_of
from .validation import cross_validate

_MOST_UNSCREENED = 32


class Trends(NamedTuple):
    curves: SpatialTrend
    response: SpatialTrend


class Selection(NamedTuple):
    """The numbers of neighbours that were tried, and the cross-validated error of each."""

    candidates: Int[Array, " c"]
    errors: Float[Array, " c"]


class ExpectileFit(eqx.Module):
    """The result of `expectile_regression` or `quantile_regression`. It holds its training data.

    Attributes:
        selection: For a cross-validated k, the `candidates` and their `errors`; otherwise None.
        trends: With `sites`, the `SpatialTrend` of the `curves` and of the `response`; otherwise
            None.
    """

    asymmetry: Asymmetry
    selection: Selection | None
    trends: Trends | None
    reach: Reach
    grid: Precise
    embedding: Embedding
    geometry: Geometry
    training: Training
    complete: Float[Array, " n"]
    """1 for each row that has a curve and a response, and 0 for the others."""
    floor: Float[Array, ""]
    """The least value that a prediction may take."""
    recipe: Recipe = eqx.field(static=True)
    count: int = eqx.field(static=True)
    most_neighbours: int = eqx.field(static=True)
    time_unit: str | None = eqx.field(static=True)

    def predict(self, curves: Curves, *, sites: Any = None) -> Float[Array, "n *m"]:
        """The prediction for each curve: `(n,)`, or `(n, levels)` for a vector of levels.

        A curve with no training curve within the bandwidth gives NaN, with a warning. `sites` is
        needed if, and only if, the fit was given them.
        """
        predictions, converged = self._solve(curves, sites)
        if len(empty := missing(predictions)):
            warn(
                f"The prediction is NaN for {curves.labels.name(empty)}: no training curve or site "
                "is within the bandwidth, or the readings cover under half of the training "
                "curves' times."
            )
        if is_concrete(converged) and len(
            stuck := np.setdiff1d(
                flagged(~np.asarray(converged).reshape(len(curves), -1).all(1)), empty
            )
        ):
            warn(
                f"The solver had not converged for {curves.labels.name(stuck)}. Try the default "
                "`optimizer`."
            )
        return adopt(predictions)

    def converged(self, curves: Curves, *, sites: Any = None) -> Bool[Array, "n *m"]:
        """Whether the solve behind each of `predict`'s numbers reached the minimiser."""
        return adopt(self._solve(curves, sites)[1])

    @property
    def level(self) -> Float[Array, "*m"]:
        """The level or levels predicted."""
        return self.asymmetry.above

    @property
    def neighbours(self) -> Int[Array, ""] | None:
        """k, or None if the bandwidth is fixed."""
        return self.reach.neighbours

    @property
    def bandwidth(self) -> Float[Array, ""] | None:
        """The fixed bandwidth, or None if it follows the neighbours."""
        return self.reach.bandwidth

    @property
    def cv_error(self) -> Float[Array, ""]:
        """The mean `expectile_loss` or `pinball_loss` on held-out curves, or held-out groups.

        It is averaged over the fit's levels, or over nine evenly spaced among them. For the
        expectile at 0.5 alone, which is the mean, it is doubled to give the mean squared error.

        An expectile fit's is differentiable in a fixed bandwidth, so `tune` can minimise it. It is
        jagged at bandwidths that leave some curve with only a few neighbours, and `tune` may stop
        there. A quantile fit's moves in jumps, so compare its values instead.
        """
        if self.selection is not None:
            return to_jax(view(self.selection.errors).min())
        reach = jax.tree.map(lambda leaf: view(leaf).reshape(1), self.reach)
        errors = cross_validate(
            self.geometry,
            self.training,
            reach,
            self.asymmetry,
            recipe=self.recipe,
            capacity=self._capacity(),
        )
        return to_jax(view(errors)[0])

    @property
    def groups(self) -> Int[Array, " n"]:
        """A code from 0 for each curve's group."""
        return adopt(trim(self.training.groups, self.count))

    @property
    def weights(self) -> Float[Array, " n"]:
        """Each curve's weight, which is zero for one that was left out."""
        return adopt(trim(self.training.weights, self.count))

    def reweighted(self, weights: Float[Array, " n"]) -> Self:
        """The same model, with its tuning and its metric's basis kept, fitted under other
        `weights`.
        """
        weights = as_new_weights(weights, self.complete, self.count)
        training, trends = self.training._replace(weights=weights), self.trends
        if trends is not None:
            trends = Trends(*(trend.reweighted(weights) for trend in trends))
            points = as_points(
                _widened(self.embedding, trends.curves.residuals()), self.embedding, self.geometry
            )
            training = training._replace(points=points, y=trends.response.residuals())
        return dataclasses.replace(self, training=training, trends=trends)

    def __repr__(self) -> str:
        reach = (
            f"bandwidth {self.bandwidth}"
            if self.neighbours is None
            else f"{self.neighbours} neighbours"
        )
        return f"ExpectileFit(level {self.level}, {reach})"

    def _capacity(self) -> int:
        known = self.neighbours is not None and is_concrete(self.neighbours)
        return capacity(
            int(view(self.neighbours)) if known else self.most_neighbours,
            self.training,
            self.recipe,
        )

    def _solve(self, curves: Curves, sites: Any) -> tuple[Array, Array]:
        curves = as_curves(curves)
        check_size(
            (len(curves), *self.level.shape), "The predictions", "Predict fewer curves at once."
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
        shifts = None
        if self.trends is not None:
            curve, response = self.trends
            sites = Precise.of(
                sites_of(
                    curves,
                    response.in_own_columns(sites),
                    response.space,
                    response.totals.sites.shape[1],
                )
            )
            shifts = _widened(self.embedding, curve.at(sites)), response.at(sites)
        rows = _widened(self.embedding, align_new(curves, self.grid)), shifts
        shared = (
            self.embedding,
            self.geometry,
            self.training,
            self.reach,
            self.asymmetry,
            self.floor,
        )
        return _predict(rows, shared, recipe=self.recipe, capacity=self._capacity())


def _widened(embedding: Embedding, values: Float[Array, "n N"]) -> AnyArray:
    """Curves padded as the training curves were."""
    return pad(values, len(embedding.origin), 0, axis=1)


def capacity(neighbours: int, training: Training, recipe: Recipe) -> int:
    """How many slots a neighbourhood needs. A kernel with no edge weighs every curve."""
    size = len(training.y)
    # The spare eighth lets the search over all curves stop early.
    slots = bucket(neighbours) * 9 // 8 + (0 if training.points.screen is None else 16)
    return min(slots, size) if neighbours and recipe.kernel.compact else size


@compiled
def as_points(values: Float[Array, "... N"], embedding: Embedding, geometry: Geometry) -> Points:
    coordinates = embedding.coordinates(values)
    screened = geometry.metric is None and coordinates.shape[-1] > _MOST_UNSCREENED
    screen = Screen(coordinates, jnp.sum(coordinates**2, -1)) if screened else None
    return Points(
        coordinates.T,
        embedding.scores(values).T,
        jax.lax.stop_gradient(jnp.abs(values).max(-1)),
        values.T if geometry.needs_values else None,
        screen,
    )


@staged
def _predict(rows: tuple, shared: tuple, *, recipe: Recipe, capacity: int) -> tuple[Array, Array]:
    training = shared[2]
    size = len(training.y)

    def solve(rows: tuple, capacity: int) -> tuple[Array, ...]:
        cost = (search_cost(training) + capacity * (1 + len(training.resolution))) // 2
        return map_rows(
            _predict_one, rows, *shared, cost=cost, internal=True, recipe=recipe, capacity=capacity
        )

    predictions, converged = with_room(solve, rows, capacity, size)
    return predictions, converged


def _predict_one(
    row: tuple,
    embedding: Embedding,
    geometry: Geometry,
    training: Training,
    reach: Reach,
    levels: Asymmetry,
    floor: Array,
    **options: Any,
) -> tuple[Array, ...]:
    values, shifts = row
    curve_trend, response_trend = (0, 0) if shifts is None else shifts
    values = values - curve_trend
    sound = ~jnp.isnan(values).any()
    query = as_points(jnp.where(sound, values, embedding.origin), embedding, geometry)
    predictions, converged, whole = predict_at(
        query, geometry, training, reach, jax.tree.map(jnp.ravel, levels), **options
    )
    predictions = jnp.where(sound, predictions + response_trend, jnp.nan).reshape(
        levels.above.shape
    )
    return (
        jnp.where(predictions < floor, floor, predictions),
        converged.reshape(levels.above.shape) & sound,
        whole | ~sound,
    )

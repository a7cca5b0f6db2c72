"""The expectile paper's local linear estimator, as a fit."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks.arguments import as_count, as_positive, as_scalar
from .._checks.messages import flagged
from .._data.sample import Sample
from .._math.selection import median
from .._runtime.arrays import as_working, held_constant, known, on_host, surely, to_jax
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled
from .censoring import warn_if_out_of_reach
from .extremes import ExtendedLaw
from .fit import cross_validate
from .layout import Layout, learn_geometry
from .local_tail import TailModel, Window, held_out_losses, predict_tail
from .losses import Level
from .neighbours import Geometry, Points, Training, slots_for
from .predictors import Inputs
from .tail_data import TailData
from .tail_fit import ExpectileFit, Forecast, Selection

_CANDIDATES = 20
_MOST_NEIGHBOURS_TRIED = 1024
# The levels at which a predictive distribution is fitted: from 0.01 to 0.99.
_FITTED_LEVELS = 1 / (1 + np.exp(np.linspace(4.6, -4.6, 47)))


class LocalLinearFit(ExpectileFit):
    model: TailModel
    layout: Layout
    most_neighbours: int = eqx.field(static=True)

    @property
    def neighbours(self) -> Int[Array, ""] | None:
        return to_jax(self.model.window.neighbours)

    @property
    def bandwidth(self) -> Float[Array, ""] | None:
        return to_jax(self.model.window.bandwidth)

    @property
    def cv_error(self) -> Float[Array, ""]:
        if self.selection is None:
            return super().cv_error
        return to_jax(on_host(self.selection.errors).min())

    def held_out_losses(self, rows: Int[Array, " k"]) -> Float[Array, " k"]:
        return held_out_losses(rows, self.model, self.scored(), slots=self._slots())[:, 0]

    def scored(self) -> Sample:
        return self.observed.uncensored(self.sample)

    def refit(self, sample: Sample) -> Self:
        """The metric's basis is kept, and any trends are fitted again."""
        fit = super().refit(sample)
        if fit.trends is None:
            return fit
        inputs, y, _ = fit.observed.less(fit.trends)
        points = self.model.training.geometry.points(self.layout.joined(inputs))
        training = self.model.training._replace(points=points, y=y)
        return dataclasses.replace(fit, model=dataclasses.replace(self.model, training=training))

    def refit_for_band(self, factors: Float[Array, " n"]) -> Self:
        """A local quadratic, as for a Fréchet fit, where enough neighbours lie beyond the level."""
        model = dataclasses.replace(self.model, curved=True, size_needed=self.size_needed(factors))
        return dataclasses.replace(self, model=model).refit(self.multiplied(factors))

    def forecast(self, inputs: Inputs, shift: Array) -> Forecast:
        return Forecast(*self._solve(inputs, shift, self.model), as_working(np.ones(1)))

    def quantiles(self, inputs: Inputs, shift: Array, levels: Level) -> Float[Array, "n m"]:
        """Local quantile fits, which extreme-value tails carry on past the neighbours' reach."""
        fitted = Level.of(_FITTED_LEVELS)
        changes = {"levels": fitted, "quantile": True, "is_mean": False, "size_needed": None}
        model = dataclasses.replace(self.model, **changes)
        table, neighbours = self._solve(inputs, shift, model)[0], model.window.neighbours
        count = np.int32(100) if neighbours is None else neighbours
        return map_rows(_extended, table, count, levels, model.floor, cost=4096)

    def __repr__(self) -> str:
        fixed = self.neighbours is None
        window = f"bandwidth {self.bandwidth}" if fixed else f"{self.neighbours} neighbours"
        return f"ExpectileFit(level {self.level!s}, {window})"

    def _slots(self) -> int:
        neighbours = known(self.model.window.neighbours)
        most = self.most_neighbours if neighbours is None else int(neighbours)
        return slots_for(most, len(self.model.training.y), self.model.kernel)

    def _solve(self, inputs: Inputs, shift: Array, model: TailModel) -> tuple[Array, Array]:
        rows = self.layout.joined(inputs), shift
        return predict_tail(rows, model, self.scored(), slots=self._slots())


def _extended(table: Array, neighbours: Array, levels: Level, floor: Array) -> Array:
    fitted = jnp.asarray(as_working(_FITTED_LEVELS))
    law = ExtendedLaw.of(lambda p: jnp.interp(p, fitted, table), jnp.minimum(neighbours, 200.0))
    return jnp.maximum(law.at(levels.log_odds()), floor)


def fit_locally(
    data: TailData, *, metric: Any, neighbours: Any, bandwidth: Any, slopes: Any, locating: Any
) -> LocalLinearFit:
    (inputs, y, censored), levels = data.observed.less(data.trends), data.levels
    if censored is not None:
        warn_if_out_of_reach(data.observed.y, censored, data.sample.weights, levels)
    grids = [source.grid for source in data.predictors.sources]
    geometry, layout = learn_geometry(grids, inputs, data.sample, metric, locating, slopes)
    points, typical_size = _points(geometry, layout.joined(inputs), data.sample.weights)
    training, sample = Training(geometry, points, y, typical_size), data.sample
    sample = sample.ordered_by(y, points.size)
    scored = data.observed.uncensored(sample)

    usable = data.size - len(flagged(scored.weights[: data.size] == 0))
    window, most = _as_window(neighbours, bandwidth, usable, geometry.slopes)
    if data.quantile and neighbours is None and window.neighbours is not None:
        window = Window(_enough_for_tail(window.neighbours, levels, geometry.slopes + 1), None)
    is_mean, floor = not data.quantile and surely(levels.above == 0.5), as_working(-np.inf)
    settings = data.kernel, data.optimizer, data.quantile, is_mean
    model, selection = TailModel(training, window, levels, floor, *settings), None
    if window.neighbours is not None and window.neighbours.ndim:
        selection = Selection(window.neighbours, _errors(*held_constant((model, scored)), most))
        model = dataclasses.replace(
            model, window=Window(_best(*selection), None), floor=data.floor()
        )
    # The model holds all that it needs of the curves, unless they must be detrended again.
    observed = data.observed._replace(inputs=None) if data.trends is None else data.observed
    shared = data.predictors, observed, data.trends, to_jax(selection), None, data.size
    return LocalLinearFit(sample, *shared, model, layout, most)


def _errors(model: TailModel, sample: Sample, most: int) -> Float[Array, " c"]:
    """`cv_error` for each candidate number of neighbours, of which `most` is the greatest."""
    if sample.count_groups() < 2:
        raise ValueError(
            "Cross-validation needs at least two curves, or `groups`. Give `neighbours` instead."
        )
    slots = slots_for(most, len(sample.weights), model.kernel)
    return cross_validate(sample, lambda rows: held_out_losses(rows, model, sample, slots=slots))


@compiled
def _points(geometry: Geometry, values: Array, weights: Array) -> tuple[Points, Array]:
    points = geometry.points(values)
    return points, jnp.nan_to_num(median(points.size, weights > 0))


@compiled
def _enough_for_tail(candidates: Any, levels: Level, parameters: int) -> Array:
    """The same number of candidates, from a k at which the tail has a curve for each parameter.

    A quantile fit to fewer is passed too often: by about `parameters` / k more than it should be.
    """
    least = parameters / jnp.min(jnp.minimum(*jax.lax.stop_gradient(levels)))
    first, last = jnp.clip(jnp.nan_to_num(least), candidates[0], candidates[-1]), candidates[-1]
    return jnp.round(jnp.geomspace(first, last, len(candidates))).astype(candidates.dtype)


@compiled
def _best(candidates: Array, errors: Array) -> Array:
    return candidates[jnp.argmin(jnp.nan_to_num(errors, nan=jnp.inf))]


def _as_window(neighbours: Any, bandwidth: Any, count: int, slopes: int) -> tuple[Window, int]:
    """The window, with a vector of neighbours if k is to be chosen; and the most neighbours."""
    if bandwidth is not None:
        if neighbours is not None:
            raise ValueError("Give `neighbours` or `bandwidth`, not both.")
        bandwidth = as_scalar(as_positive(bandwidth, "bandwidth"), "bandwidth")
        return Window(None, as_working(bandwidth)), 0
    if neighbours is None:
        least = min(5 * (slopes + 1), count)
        most = max(min(count, _MOST_NEIGHBOURS_TRIED), least)
        neighbours = np.geomspace(least, most, _CANDIDATES).round().astype(int)
        return Window(as_working(neighbours), None), most
    given = [
        as_count(k, "neighbours", 1) for k in (neighbours if np.ndim(neighbours) else [neighbours])
    ]
    if not given or max(given) > count:
        raise ValueError(
            f"`neighbours` must be at most the number of usable training curves, {count}, but is "
            f"{neighbours}."
        )
    return Window(as_working(given if np.ndim(neighbours) else given[0]), None), max(given)

"""Assemble the automatic fit by cross-fitting, and forecast with it.

Each of five members is tuned and fitted without one fold of the groups. Its errors on that fold are
therefore those of new data, tuning included. A forecast averages the members' trends and scales.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._data.sample import Sample, evenly_through
from .._math.arithmetic import ratio, root, weighted_mean
from .._math.kernels import Kernel
from .._runtime.arrays import AnyArray, as_working, held_constant, take_rows
from .._runtime.chunks import ALONE, map_chunks, map_rows
from .._runtime.compiling import compiled, compiled_if_traced
from .._runtime.tracing import Portable
from .censoring import completed, draws
from .features import Features, Standard, squashed
from .learning import FOLDS, Learnt, Rows, learn, scale_steps
from .local_errors import Errors
from .location_scale import Points, Trend, robust_precisions, scale_design, scale_of
from .losses import MOST_LEVELS_SCORED, Level, scored_levels, scored_loss
from .predictors import Inputs
from .tail_data import Observations
from .tail_fit import Forecast

_LANDMARKS = 192
_METRIC_SHARE = 1.2  # The spread of the curves in the metric, where the trend's and scale's is 1.
_BANDWIDTHS = np.array([4, 1.6, 1, 0.65, 0.4])  # Standard deviations of the kernel, for 500 curves.
_PILOT_SPACING = 4  # Tuning uses every fourth landmark.


class Tuning(NamedTuple):
    """What a refit keeps. Only the response's centre and unit carry derivatives."""

    features: Features
    response: Standard
    tameness: Float[Array, " n"]
    groups: Int[Array, " n"]
    ranks: Int[Array, " n"]
    landmarks: Float[Array, "m D"]
    members: Learnt
    """With a leading axis for the members."""


class _Placing(NamedTuple):
    """Neighbours are alike in their trend, their log scale, and the learnt metric."""

    centre: Float[Array, " D+2"]
    gain: Float[Array, " D+2"]


class Fitted(NamedTuple):
    trends: Trend
    """With a leading axis for the members."""
    placing: _Placing
    errors: Errors
    held_out: Float[Array, " n"]
    """Each row's standardised error, from the member that did not see it."""
    scale: Float[Array, " n"]
    weights: Float[Array, " n"]


class AutomaticModel(eqx.Module):
    tuning: Tuning
    fitted: Fitted
    bandwidth: Float[Array, "*c"]
    levels: Level
    floor: Float[Array, ""]
    ceiling: Float[Array, ""]
    kernel: Kernel = eqx.field(static=True)
    optimizer: Portable = eqx.field(static=True)
    quantile: bool = eqx.field(static=True)


@compiled_if_traced
def tune_and_fit(data: Observations, sample: Sample, levels: Level, *, quantile: bool) -> tuple:
    """The `Tuning`, and the `Fitted` members."""
    tuning, some = _prepare(data._replace(inputs=held_constant(data.inputs)), held_constant(sample))
    pilots = _pilots(tuning.landmarks)
    shared = held_constant((some, tuning.features, pilots, tuning.response.edge, levels))
    members = map_chunks(_learn, np.arange(FOLDS), *shared, cost=ALONE, quantile=quantile)
    tuning = tuning._replace(members=members)
    return tuning, fit_members(tuning, data, sample.weights)


@compiled
def _prepare(data: Observations, sample: Sample) -> tuple[Tuning, Rows]:
    """All but the members; and the rows to tune them on."""
    ranks, groups = sample.numbered()
    # Tuning magnifies rounding, so its sums run in an order that the data alone decide.
    order = jnp.zeros_like(ranks).at[ranks].set(jnp.arange(len(ranks), dtype=ranks.dtype))
    (inputs, y, _), weights = take_rows((data, sample.weights), order)
    features, tameness = Features.learn(inputs, weights)
    response, _ = Standard.of(y[:, None], weights)
    tuning = Tuning(
        features, response, tameness[ranks], groups, ranks, jnp.zeros(0), cast(Learnt, None)
    )
    rows = _rows(tuning, data, sample.weights)
    # Equal strides could take every row from one fold.
    index, filled = evenly_through([ranks], rows.weights > 1e-3, lambda slots: draws(slots, 0))
    some = take_rows(rows, index)
    places = (np.arange(_LANDMARKS) + 0.5) / _LANDMARKS * filled.sum()
    landmarks = some.points.squashed[(places + 1e-3).astype(int)]
    return tuning._replace(landmarks=landmarks), some._replace(weights=some.weights * filled)


@compiled
def _rows(tuning: Tuning, data: Observations, weights: Array) -> Rows:
    used = weights > 0
    features = jnp.where(used[:, None], jax.vmap(tuning.features)(data.inputs), 0)
    y = jnp.where(used, tuning.response(data.y), 0)
    weights = weights * tuning.tameness * (used.sum() / weights.sum())
    return Rows(Points.of(features), y, data.censored, weights, tuning.groups, tuning.ranks)


def _pilots(landmarks: Array) -> Array:
    return landmarks[_PILOT_SPACING // 2 :: _PILOT_SPACING]


def _learn(folds: Array, *shared: Any, quantile: bool) -> Learnt:
    return jax.lax.map(lambda fold: learn(fold, *shared, quantile=quantile), folds)


@compiled_if_traced
def fit_members(tuning: Tuning, data: Observations, weights: Array, trust: Any = 1.0) -> Fitted:
    """The trends' ridge penalties are divided by `trust`."""
    rows, members = _rows(tuning, data, weights), (np.arange(FOLDS), tuning.members)
    shared = rows, tuning.landmarks, tuning.response.edge, as_working(trust)
    return _pool(rows, *map_chunks(_fit, members, *shared, cost=ALONE))


@compiled
def with_scale_refitted(
    tuning: Tuning, fitted: Fitted, data: Observations, weights: Array
) -> Tuning:
    """With every member's scale moved as the held-out errors ask, under these weights."""
    rows, members, edge = _rows(tuning, data, weights), tuning.members, tuning.response.edge
    pilots = jax.vmap(lambda pilot: pilot(_pilots(tuning.landmarks), rows.points))(members.pilot)
    trend, start = pilots.mean(0), members.scale.mean(0)
    improve = scale_steps(rows, rows.weights, tuning.features, edge)
    y = trend + fitted.held_out * fitted.scale
    found = jax.lax.fori_loop(0, 3, lambda _, scale: improve(scale, trend, y), start)
    return tuning._replace(members=members._replace(scale=members.scale + (found - start)[None]))


def _scale(learnt: Learnt, points: Points, trend: Array, edge: Array) -> Float[Array, " n"]:
    """s(x), kept above about a third of its value at the average curve.

    Where responses are mostly zero it would fall to nothing. The rare error there would then be
    hundreds of scales, and give every other curve a tail to match.
    """
    typical = jnp.exp(learnt.scale[0])
    return jnp.hypot(scale_of(scale_design(points, trend, edge), learnt.scale), 0.35 * typical)


def _fit(
    members: tuple, rows: Rows, landmarks: Array, edge: Array, trust: Array
) -> tuple[Trend, Array, Array]:
    """Each member's trend, and its value and scale at every row."""

    def fit(member: tuple[Array, Learnt]) -> tuple[Trend, Array, Array]:
        fold, learnt = member
        pilot = learnt.pilot(_pilots(landmarks), rows.points)
        scale = _scale(learnt, rows.points, pilot, edge)
        y, own = rows.completed(pilot, scale, fold), rows.groups % FOLDS == fold
        precisions = trust * robust_precisions(y - pilot, scale, jnp.where(own, 0, rows.weights))
        trend, fitted = Trend.fit(learnt.pilot.relevance, landmarks, rows.points, y, precisions)
        return trend, fitted, _scale(learnt, rows.points, fitted, edge)

    return jax.lax.map(fit, members)


@compiled
def _pool(rows: Rows, trends: Trend, values: Array, scales: Array) -> Fitted:
    # A forecast has the members' mean scale, so no member's own may be larger throughout.
    sizes = weighted_mean(jnp.log(scales).T, rows.weights)
    scales, own = scales * jnp.exp(sizes.mean() - sizes)[:, None], (rows.groups % FOLDS)[None]
    trend, scale = (jnp.take_along_axis(x, own, 0)[0] for x in (values, scales))
    errors = (rows.y - trend) / scale
    if rows.censored is not None:
        errors = completed(errors, rows.censored, rows.weights, draws(rows.ranks, 0))
    raw = _coordinates(rows.points, trend, scale)
    centre = weighted_mean(raw, rows.weights)
    variances = weighted_mean((raw - centre[None]) ** 2, rows.weights)
    metric = trends.relevance.metric.mean(0)
    metric *= ratio(_METRIC_SHARE, root(jnp.sum(metric**2 * variances[2:])))
    # A trend or a scale that barely varies is noise, and should not be magnified.
    placing = _Placing(centre, jnp.concatenate([1 / jnp.sqrt(variances[:2] + 0.01), metric]))
    places = (raw - centre[None]) * placing.gain[None]
    law = Errors.of(errors, rows.weights, places)
    return Fitted(trends, placing, law, errors, scale, rows.weights)


def _coordinates(points: Points, trend: Array, scale: Array) -> Float[Array, "n D+2"]:
    return jnp.column_stack([squashed(trend), jnp.log(scale), points.squashed])


def candidate_bandwidths(count: int | Array, kernel: Kernel) -> Float[AnyArray, " c"]:
    """From one that takes in nearly all curves alike. They shrink as n^(−1/5)."""
    return as_working(_BANDWIDTHS) * (count / 500) ** -0.2 / kernel.deviation


@compiled
def near_best(bandwidths: Float[Array, " c"], errors: Float[Array, " c"]) -> Float[Array, ""]:
    """A mean of those with about the least error, so that rounding cannot tip the choice."""
    shares = jax.nn.softmax(-ratio(errors - errors.min(), 0.003 * errors.min()))
    return jnp.exp(jnp.sum(shares * jnp.log(bandwidths)))


def forecast(row: tuple[Inputs, Array], model: AutomaticModel) -> Forecast:
    """m(x) + s(x) × the local law's quantile or expectile, plus any trend over space."""
    (inputs, shift), tuning, fitted = row, model.tuning, model.fitted
    sound = ~jnp.isnan(shift + sum(x.sum() for x in inputs.blocks) + fitted.weights.sum())
    points = Points.of(
        tuning.features(jax.tree.map(lambda x: jnp.where(sound, x, 0), inputs))[None]
    )
    trends = jax.vmap(lambda trend: trend(tuning.landmarks, points))(fitted.trends)
    scales = jax.vmap(_scale, (0, None, 0, None))(
        tuning.members, points, trends, tuning.response.edge
    )
    trend, scale = trends.mean(0), jnp.exp(jnp.log(scales).mean(0))
    place = (_coordinates(points, trend, scale)[0] - fitted.placing.centre) * fitted.placing.gain
    (local,) = fitted.errors.near(place, fitted.weights, model.bandwidth[None], model.kernel)

    levels = jax.tree.map(jnp.ravel, model.levels)
    valid = sound & (levels.above > 0)
    usable = Level(*(jnp.where(side > 0, side, 0.5) for side in levels))
    tails, converged = fitted.errors.tails(local, usable, model.quantile, model.optimizer.value)
    centre, unit, _ = tuning.response
    values = jnp.where(valid, centre + unit * (trend[0] + scale[0] * tails) + shift, jnp.nan)
    values, shape = jnp.clip(values, model.floor, model.ceiling), model.levels.above.shape
    return Forecast(values.reshape(shape), (converged & valid).reshape(shape), unit * scale[0])


def over_rows(function: Callable, rows: PyTree, model: AutomaticModel, *shared: PyTree) -> Any:
    """`map_rows`, at the cost of weighing every training curve for each bandwidth."""
    levels = min(model.levels.above.size, MOST_LEVELS_SCORED) * (1 if model.quantile else 4)
    cost = model.bandwidth.size * (len(model.fitted.weights) + 64 * levels) // 8 + _LANDMARKS
    return map_rows(function, rows, model, *shared, cost=cost)


def held_out_loss(row: Array, model: AutomaticModel, sample: Sample) -> Float[Array, " c"]:
    """A row's mean loss over the levels, predicted without its group, at each bandwidth."""
    fitted, levels = model.fitted, scored_levels(model.levels)
    others = jnp.where(sample.may_predict(take_rows(sample, row)), fitted.weights, 0)
    near = fitted.errors.near(
        fitted.errors.places[row], others, model.bandwidth.ravel(), model.kernel
    )
    tails = jax.vmap(lambda local: fitted.errors.tails(local, levels, model.quantile, None)[0])(
        near
    )
    residuals = model.tuning.response.unit * fitted.scale[row] * (fitted.held_out[row] - tails)
    return jax.vmap(lambda each: scored_loss(each, levels, model.quantile))(residuals)

"""The automatic estimator, as a fit."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks.types import Frame
from .._data.sample import Sample
from .._data.tables import frame_of
from .._math.arithmetic import effective_size
from .._runtime.arrays import as_working, held_constant, known, take_rows, to_jax
from .._runtime.compiling import compiled
from .._runtime.sizes import pad, trim
from .automatic import (
    AutomaticModel,
    candidate_bandwidths,
    fit_members,
    forecast,
    held_out_loss,
    near_best,
    over_rows,
    tune_and_fit,
    with_scale_refitted,
)
from .censoring import warn_if_out_of_reach
from .features import check_count
from .fit import cross_validate
from .losses import Level
from .predictors import Inputs
from .tail_data import TailData
from .tail_fit import ExpectileFit, Forecast, Selection

_SMALL_BATCH = 32
_MOST_EXPLAINED = 256
_UNDERSMOOTHING = 9.0  # What a band divides the ridge penalty by.


class AutomaticFit(ExpectileFit):
    model: AutomaticModel

    @property
    def neighbours(self) -> None:
        return None

    @property
    def bandwidth(self) -> Float[Array, ""]:
        return to_jax(self.model.bandwidth)

    @property
    def is_smooth(self) -> bool:
        """Its quantiles are read off a smooth law, so they do not jump."""
        return True

    def held_out_losses(self, rows: Int[Array, " k"]) -> Float[Array, " k"]:
        return over_rows(held_out_loss, rows, self.model, self.sample)[:, 0]

    def scored(self) -> Sample:
        return self.sample.with_weights(self.model.fitted.weights)

    def refit(self, sample: Sample) -> Self:
        """The metrics, scales and bandwidth are kept. The trends and errors are fitted again."""
        return self._refit(sample, self.model, 1.0)

    def refit_for_band(self, factors: Float[Array, " n"]) -> Self:
        """With the scale refitted too, and far less shrinkage of the trend."""
        model, sample = self.model, self.multiplied(factors)
        supported = effective_size(self.sample.weights) >= self.size_needed(factors)
        levels = Level(*(jnp.where(supported, side, jnp.nan) for side in model.levels))
        data = self.observed.less(self.trends), sample.weights
        tuning = with_scale_refitted(model.tuning, model.fitted, *data)
        model = dataclasses.replace(model, tuning=tuning, levels=levels)
        return self._refit(sample, model, _UNDERSMOOTHING)

    def _refit(self, sample: Sample, model: AutomaticModel, trust: float) -> Self:
        fit = super().refit(sample)
        fitted = fit_members(model.tuning, fit.observed.less(fit.trends), sample.weights, trust)
        return dataclasses.replace(fit, model=dataclasses.replace(model, fitted=fitted))

    def forecast(self, inputs: Inputs, shift: Array) -> Forecast:
        # Small batches share one program, so they compile once and round alike.
        count = len(inputs.curves[0])
        size = count if known(inputs) is None else max(count, _SMALL_BATCH)
        rows = jax.tree.map(lambda x: pad(x, size), (inputs, shift))
        return jax.tree.map(lambda x: trim(x, count), over_rows(forecast, rows, self.model))

    def quantiles(self, inputs: Inputs, shift: Array, levels: Level) -> Float[Array, "n m"]:
        model = dataclasses.replace(self.model, levels=levels, quantile=True)
        return over_rows(forecast, (inputs, shift), model).values

    def importance(self, *, backend: str = "pandas") -> Frame:
        tuning, inputs = self.model.tuning, self.observed.less(self.trends).inputs
        (rows,) = np.nonzero((np.asarray(self.sample.weights) > 0) & (tuning.tameness > 0.5))
        rows = rows[np.argsort(np.asarray(tuning.ranks)[rows])]
        some = take_rows(inputs, rows[:: -(-len(rows) // _MOST_EXPLAINED)])
        slopes = over_rows(_slopes, some, self.model)
        pairs = zip(slopes.blocks, some.blocks, strict=True)
        sizes = [np.sqrt(np.mean(np.square(d * np.std(x, 0)), 0)) for d, x in pairs]
        times = [np.asarray(source.grid.value, float) for source in self.predictors.sources]
        times += [np.full(1, np.nan)] * (len(names := self.predictors.names) - len(times))
        columns = {
            "predictor": np.repeat(names, list(map(len, times))),
            "time": np.concatenate(times),
            "importance": np.concatenate(sizes),
        }
        return frame_of(columns, backend)

    def __repr__(self) -> str:
        kind = "quantile" if self.model.quantile else "expectile"
        head = f"ExpectileFit(automatic, {kind} at level {self.level!s})"
        if (found := known((self.model.fitted, self.model.bandwidth))) is None:
            return head
        fitted, bandwidth = found
        used, (lower, upper) = fitted.weights > 0, fitted.errors.law.shapes
        typical = np.average(np.abs(fitted.held_out * fitted.scale), weights=fitted.weights)
        unit = float(self.model.tuning.response.unit)
        narrow, wide = unit * np.quantile(fitted.scale[used], [0.1, 0.9])
        terms = self.model.tuning.features.by_predictor(fitted.trends.relevance.metric.mean(0) ** 2)
        pairs = zip(self.predictors.names, terms, strict=True)
        lines = {
            "data": f"{used.sum():,} curves in {self.sample.count_groups():,} groups",
            "trend": f"mean absolute error {unit * typical:.4g}, held out",
            "scale": f"mostly {narrow:.3g} to {wide:.3g}",
            "metric": ", ".join(f"{name} {term / sum(terms):.0%}" for name, term in pairs),
            "tail": f"bandwidth {bandwidth:.3g}; shape {lower:.2f} below and {upper:.2f} above",
            "cv_error": f"{self.cv_error:.4g}",
        }
        if self.adjustments is not None:
            lines["calibrated"] = f"by {self.adjustments} scales"
        return "\n".join([head, *(f"  {name:<11}{text}" for name, text in lines.items())])


def _slopes(inputs: Inputs, model: AutomaticModel) -> Inputs:
    return jax.grad(lambda x: forecast((x, jnp.zeros(())), model).values.mean())(inputs)


def fit_automatically(data: TailData) -> AutomaticFit:
    if data.sample.count_groups() < 2:
        raise ValueError(
            "The automatic fit needs at least two curves, or `groups`, so that it can hold one "
            "out. Give `neighbours` instead."
        )
    check_count(data.observed.inputs)
    observed = data.observed.less(data.trends)
    sample = data.sample.ordered_by(observed.y, *_keys(observed.inputs))
    tuning, fitted = tune_and_fit(observed, sample, data.levels, quantile=data.quantile)
    if observed.censored is not None:
        warn_if_out_of_reach(fitted.held_out, observed.censored, fitted.weights, data.levels)
    candidates = as_working(candidate_bandwidths((sample.weights > 0).sum(), data.kernel))
    bounds = data.floor(), _ceiling(data.observed.y, data.observed.censored, sample.weights)
    settings = data.levels, *bounds, data.kernel, data.optimizer, data.quantile
    model = AutomaticModel(tuning, fitted, candidates, *settings)
    fixed, scored = held_constant((model, sample.with_weights(fitted.weights)))
    errors = cross_validate(scored, lambda rows: over_rows(held_out_loss, rows, fixed, scored))
    selection = Selection(candidates, errors)
    model = dataclasses.replace(model, bandwidth=near_best(*selection))
    shared = data.predictors, data.observed, data.trends, to_jax(selection), None, data.size
    return AutomaticFit(sample, *shared, model)


@compiled
def _keys(inputs: Inputs) -> list[Array]:
    """Numbers that tell rows apart, and whose order no change of units alters."""
    mixes = [jnp.sum(x * np.sqrt(np.arange(2, x.shape[1] + 2))[None], 1) for x in inputs.curves]
    return mixes + ([] if inputs.covariates is None else list(inputs.covariates.T[:4]))


@compiled
def _ceiling(y: Array, censored: Array | None, weights: Array) -> Array:
    """The greatest response, if responses pile up on it, as shares do on 1."""
    y = jnp.where(weights > 0, jax.lax.stop_gradient(y), -jnp.inf)
    top = y == y.max()
    beneath = jnp.sum(y == jnp.where(top, -jnp.inf, y).max())
    piled = (top.sum() >= 10) & (
        (top.sum() > 2 * beneath) | (top.sum() > 0.2 * jnp.sum(weights > 0))
    )
    exceeded = False if censored is None else jnp.any(top & censored)
    return jnp.where(piled & ~jnp.asarray(exceeded), y.max(), jnp.inf)

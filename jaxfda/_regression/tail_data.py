"""A tail fit's training data, checked, paired and detrended."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import as_numbers, check_resolved, one_each, require, without_infinity
from .._checks.messages import flagged, has_nan, warn
from .._data.labels import Labels
from .._data.pairing import companion, in_curve_order, or_labels_of
from .._data.sample import Design, Sample, read_sample
from .._math.arithmetic import extent
from .._math.kernels import Kernel, as_kernel
from .._math.selection import median
from .._runtime.arrays import as_working, surely
from .._runtime.compiling import compiled
from .._runtime.sizes import padded_length
from .._runtime.tracing import Portable
from .censoring import redistributed
from .losses import Level
from .predictors import Inputs, Predictors
from .sites import SpatialKernel, coordinate_names
from .trend import SpatialTrend, fit_trend


class Trends(NamedTuple):
    curves: SpatialTrend
    response: SpatialTrend


class Observations(NamedTuple):
    """A row for each of the sample's. Incomplete rows, and padding, hold zeros."""

    inputs: Inputs
    y: Float[Array, " n"]
    censored: Bool[Array, " n"] | None

    def less(self, trends: Trends | None) -> "Observations":
        if trends is None:
            return self
        inputs = self.inputs.with_first(trends.curves.residuals())
        return Observations(inputs, trends.response.residuals(), self.censored)

    def uncensored(self, sample: Sample) -> Sample:
        """The sample in which the observed responses stand in for the censored ones."""
        if self.censored is None:
            return sample
        return sample.with_weights(redistributed(self.y, self.censored, sample.weights))


class TailData(NamedTuple):
    """What the automatic and the local linear fit both start from."""

    sample: Sample
    size: int
    predictors: Predictors
    observed: Observations
    trends: Trends | None
    levels: Level
    kernel: Kernel
    optimizer: Portable
    quantile: bool

    def floor(self) -> Array:
        return _floor(self.observed.y, self.sample.weights)


def read_tail_data(
    quantile: bool,
    *,
    curves: Any,
    y: Any,
    level: Any,
    covariates: Any,
    formula: str | None,
    censored: Any,
    kernel: str,
    sites: Any,
    groups: Any,
    weights: Any,
    optimizer: Any,
    site_bandwidths: tuple,
    site_distance: str,
) -> TailData:
    """The arguments are those of `expectile_regression`."""
    levels = Level.of(level)
    if levels.above.ndim > 1 or levels.above.size == 0:
        raise ValueError(
            f"`level` must be a number or a vector, but has shape {levels.above.shape}."
        )
    predictors, labels, inputs = Predictors.learn(curves)
    labels, table = or_labels_of(labels, y), y if covariates is None else covariates
    responses = read_responses(y, labels)
    incomplete = inputs.incomplete() | has_nan(responses)
    usable = _usable(incomplete, labels)
    predictors, offsets = predictors.with_covariates(
        covariates, formula, labels, usable, (weights, groups, censored)
    )
    inputs = inputs._replace(covariates=offsets)
    complete = ~(incomplete if offsets is None else incomplete | has_nan(offsets))
    sample = read_sample(labels, table, Design(weights, groups), complete)
    censored = _as_censored(companion(censored, table, labels, "censored"), sample, usable)
    sample = sample.padded(padded_length(max(inputs.curves, key=lambda x: x.size), 0))
    observed = jax.tree.map(sample.fitted_to, Observations(inputs, as_working(responses), None))
    if censored is not None:
        observed = observed._replace(censored=sample.fitted_to(censored) > 0)

    trends = None
    if sites is not None:
        spatial = SpatialKernel.of("gaussian", site_distance)
        sites, names = spatial.paired_sites(sites, labels), coordinate_names(sites, labels)
        pairs = zip((observed.inputs.curves[0], observed.y), site_bandwidths, strict=True)
        shares = observed.uncensored(sample).weights
        trends = Trends(*(fit_trend(sites, x, shares, h, spatial, names) for x, h in pairs))
    settings = levels, as_kernel(kernel), Portable(optimizer), quantile
    return TailData(sample, len(labels), predictors, observed, trends, *settings)


def read_responses(y: Any, labels: Labels) -> Float[Array, " n"]:
    responses = one_each(as_numbers(in_curve_order(y, labels, "y"), "y"), len(labels), "y")
    responses = without_infinity(responses, "y")
    check_resolved(responses[None], "y", lambda _: "the sample")
    return responses


def _usable(incomplete: Array, labels: Labels) -> np.ndarray:
    """The rows that are not known to be incomplete."""
    empty = flagged(incomplete)
    reason = "a NaN response, or readings over less than half of the curves' common times"
    if len(empty) == len(labels):
        raise ValueError(f"Every curve has {reason}. Curves must share one domain of time.")
    if len(empty):
        warn(f"Left out of the fit, for {reason}: {labels.name(empty)}.")
    return ~np.isin(np.arange(len(labels)), empty)


def _as_censored(censored: Any, sample: Sample, usable: np.ndarray) -> Float[Array, " n"] | None:
    """Ones and zeros, or None if no response is censored."""
    if censored is None:
        return None
    marks = one_each(as_numbers(censored, "censored"), len(usable), "censored")
    marks = require(marks, lambda x: (x == 0) | (x == 1) | ~usable, "censored", "true or false")
    if surely((marks == 1) | (sample.weights == 0)):
        raise ValueError(
            "Every response is `censored`, so none is known. `censored` must be true only where "
            "the response exceeds its value: the opposite of a survival analysis's event indicator."
        )
    return None if surely((marks == 0) | ~usable) else as_working(marks)


@compiled
def _floor(y: Array, weights: Array) -> Array:
    """Zero, if the responses show it to be a bound by coming close to it from above."""
    y, used = jax.lax.stop_gradient(y), weights > 0
    least = extent(y, used)[0]
    return jnp.where(
        (least >= 0) & (least <= 0.05 * median(jnp.abs(y), used)), jnp.zeros(()), -jnp.inf
    )

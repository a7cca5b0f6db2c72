"""A Fréchet fit's training data, checked and tabulated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import Bounds
from .._checks.messages import has_nan, missing
from .._data.covariates import Covariates, for_pairing
from .._data.pairing import order_of
from .._data.sample import Design, Sample, read_sample
from .._distributions.exceedance import Exceedance, as_exceedance, choose_levels, tabulate
from .._distributions.wasserstein import warn_of_missing
from .._math.monotone import project
from .._runtime.arrays import as_working, known
from .._runtime.sizes import padded_length


class FrechetData(NamedTuple):
    """A row for each of the sample's. NaN curves, and padding, hold zeros."""

    x: Float[Array, "n p"]
    quantiles: Float[Array, "n m"]
    duration: Float[Array, " n"]


class QuantileSpace(NamedTuple):
    """The quantile functions that a fit may predict."""

    levels: Float[Array, " m"]
    bounds: Bounds

    def project(self, quantiles: Float[Array, "k m"]) -> Float[Array, "k m"]:
        """The nearest members, in L², as in eqs. 18 and 20 of the exceedance paper."""
        spacing = jnp.gradient(self.levels) if len(self.levels) > 1 else jnp.ones(1)
        return project(quantiles, jnp.asarray(spacing)[None], self.bounds)


def read_frechet_data(
    x: Any,
    exceedances: Exceedance,
    design: Design,
    formula: str | None,
    levels: int | None,
    check: Callable[[Covariates, np.ndarray], None] = Covariates.check_variation,
) -> tuple[Sample, Covariates, FrechetData, Float[Array, " m"]]:
    """A fit's sample, how it reads covariates, its data, and the levels of their quantiles."""
    batch = as_exceedance(exceedances, "exceedances", whole=False).clipped()
    warn_of_missing(batch, "fit")
    duration, (x, labels) = batch.observed.duration, for_pairing(x, batch.labels)
    usable = np.ones(len(batch), bool)
    usable[missing(duration)] = False
    reserved = design.weights, design.groups, design.strata
    covariates, offsets = Covariates.learn(x, labels, usable, formula, reserved, design.order)
    if design.order is None and design.strata is None:
        design = design._replace(order=order_of(labels))
    sample = read_sample(labels, x, design, ~has_nan(duration))
    if (rows := known((offsets, sample.weights))) is not None:
        check(covariates, rows[0][rows[1] > 0])
    grid = choose_levels(levels, batch)
    quantiles = tabulate(batch, grid)
    sample = sample.padded(padded_length(quantiles, 0))
    data = FrechetData(*map(sample.fitted_to, (offsets, quantiles, duration)))
    keys = data.x[:, 0], data.quantiles[:, len(grid) // 2], data.quantiles[:, -1]
    return sample.ordered_by(*keys), covariates, data, as_working(grid)

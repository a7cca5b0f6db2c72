"""A Fréchet fit's training data, checked and tabulated."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._numerics.arrays import epsilon, is_concrete, own
from .._numerics.checks import as_bounds, as_weights, flagged, listing
from .._numerics.labels import group_codes
from .._numerics.monotone import Bounds, project
from .._numerics.padding import blanked, has_nan, pad, padded_length
from .covariates import Design, read_covariates
from .exceedance import Exceedance, as_exceedance, choose_levels, tabulate
from .wasserstein import warn_of_missing


class Space(NamedTuple):
    """The quantile functions that a fit may predict."""

    levels: Float[Array, " m"]
    bounds: Bounds

    def project(self, quantiles: Float[Array, "k m"]) -> Float[Array, "k m"]:
        """Levels weigh in proportion to their spacing, so equally spaced ones weigh the same."""
        spacing = jnp.gradient(self.levels) if len(self.levels) > 1 else jnp.ones(1)
        return project(quantiles, jnp.asarray(spacing)[None], self.bounds)


class Sample(NamedTuple):
    """The training data. NaN curves, and rows added as padding, have zero weight."""

    x: Float[Array, "n p"]
    quantiles: Float[Array, "n m"]
    duration: Float[Array, " n"]
    weights: Float[Array, " n"]
    groups: Int[Array, " n"]
    space: Space


def gather(
    x: Any,
    exceedances: Exceedance,
    lower: Any,
    upper: Any,
    weights: Any,
    groups: Any,
    formula: str | None,
    levels: int | None,
) -> tuple[Sample, Design]:
    """Check a fit's arguments, and tabulate its curves."""
    batch = as_exceedance(exceedances, "exceedances")
    warn_of_missing(batch, "fit")
    empty, usable = has_nan(batch.observed.duration), np.ones(len(batch), bool)
    usable[flagged(empty)] = False
    design, offsets, weights, groups = read_covariates(
        x, batch.labels, usable, formula, weights, groups
    )
    weights, groups = as_weights(weights, len(batch)), group_codes(groups, len(batch))
    bounds, grid = as_bounds(lower, upper), choose_levels(levels, batch)
    if is_concrete((offsets, weights)):
        _check_variation(np.compress(usable & (weights > 0), np.asarray(offsets), 0), design)
    quantiles = tabulate(batch, grid)
    size = padded_length(quantiles, 0)
    x, quantiles, duration, weights = blanked(
        (offsets, quantiles, batch.observed.duration, weights), empty, size
    )
    space = Space(own(grid), bounds)
    return Sample(x, quantiles, duration, weights, pad(groups, size, 0), space), design


def sort_keys(sample: Sample) -> list[Array]:
    """Columns that order the curves whatever order they came in, the first deciding first."""
    return [
        sample.x[:, 0],
        sample.quantiles[:, sample.quantiles.shape[1] // 2],
        sample.quantiles[:, -1],
    ]


def collinearity_tolerance() -> float:
    """The least share of its length by which a column must stand clear of the earlier ones."""
    return epsilon() ** 0.55


def _check_variation(x: np.ndarray, design: Design) -> None:
    if len(x) <= x.shape[1]:
        raise ValueError(
            f"A fit on {x.shape[1]} covariate columns needs more curves than that, but has "
            f"{len(x)}."
        )
    x = np.array(x.T, np.float64, order="C")
    if constant := [design.columns.names[k] for k in flagged(x.min(1) == x.max(1))]:
        raise ValueError(
            f"`x` is constant in {listing(constant, 'column')}, so no effect can be estimated. "
            "Drop it."
        )
    if len(x) == 1:
        return
    x -= x.mean(1, keepdims=True)
    gram = x @ x.T
    lengths = np.sqrt(gram.diagonal())
    # Most designs are too far from collinear to need a closer look.
    if np.linalg.det(gram / lengths / lengths[:, None]) > 1e-4:
        return
    triangle = np.linalg.qr(x.T, "r")
    triangle /= np.linalg.norm(triangle, axis=0)
    if len(dependent := flagged(np.abs(np.diagonal(triangle)) < collinearity_tolerance())):
        first = dependent[0]
        shares = np.linalg.solve(triangle[:first, :first], triangle[:first, first])
        names = [design.columns.names[k] for k in (*flagged(np.abs(shares) > 1e-3), first)]
        raise ValueError(
            f"`x` has collinear {listing(names, 'column')}, to working precision. Drop one, or "
            "centre them before taking powers."
        )

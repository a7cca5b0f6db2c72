"""Global Fréchet regression: the analogue of linear regression."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks.arguments import as_bounds
from .._checks.types import Frame, Ids, Numbers, Times
from .._data.covariates import collinearity_tolerance
from .._data.sample import Design, Sample
from .._distributions.exceedance import Exceedance
from .._math.arithmetic import contract, weighted_mean
from .._math.least_squares import Basis, orthonormalise
from .._runtime.arrays import to_jax
from .._runtime.compiling import compiled
from .._runtime.sizes import trim
from .frechet_data import QuantileSpace, read_frechet_data
from .frechet_fit import FrechetFit, LinearSmoother, prepare_averages


class GlobalFrechetFit(FrechetFit):
    """The result of `global_frechet`."""

    def leverage(self) -> Float[Array, " n"]:
        """For each group, how much its own curves decide their fitted values."""
        return to_jax(trim(_leverage(self.data.x, self.sample), self.size))

    def _headline(self) -> str:
        return f"R² {self.r_squared:.3f}"


def check_global(fit: object) -> None:
    if not isinstance(fit, GlobalFrechetFit):
        raise TypeError(f"`fit` must come from `global_frechet`, not be {type(fit).__name__}.")


class _Plane(NamedTuple):
    """The p + 1 coefficient curves, which is all that a global fit needs."""

    centre: Float[Array, " p"]
    mean: Float[Array, " m"]
    slopes: Float[Array, "p m"]


class _Linear(LinearSmoother):
    """Averaging with the weights of eq. 19 is least squares on the covariates, level by level."""

    def summarise(self, x: Array, sample: Sample, responses: Array) -> _Plane:
        weights = sample.weights
        centre, basis = centred_basis(x, weights)
        # One pass over the responses gives their mean and their slopes.
        averages = jnp.vstack([weights / weights.sum(), basis.columns * weights[None]])
        mean, projections = jnp.split(contract("pn,nm->pm", averages, responses), [1])
        # Rounding leaves the basis slightly short of orthogonal to the constant.
        projections -= averages[1:].sum(1)[:, None] * mean
        slopes = contract("qp,qm->pm", basis.transform, projections)
        return _Plane(centre, jnp.where(basis.independent.all(), mean[0], jnp.nan), slopes)

    def average(self, summary: _Plane, x: Array, in_sample: bool = False) -> Array:
        return summary.mean[None] + contract("kp,pm->km", x - summary.centre[None], summary.slopes)

    def cancelled(self, summary: _Plane) -> Array:
        return jnp.abs(summary.mean)

    def cost(self, count: int, levels: int) -> int:
        return levels


def centred_basis(x: Float[Array, "n p"], weights: Float[Array, " n"]) -> tuple[Array, Basis]:
    """The covariates' mean, and a basis for their deviations from it."""
    centre = weighted_mean(x, weights)
    return centre, orthonormalise(
        (x - centre[None]).T, weights, (collinearity_tolerance() / 2) ** 2
    )


@compiled
def _leverage(x: Array, sample: Sample) -> Array:
    weights, (_, basis) = sample.weights, centred_basis(x, sample.weights)
    return sample.group_sums(weights * (1 / weights.sum() + jnp.sum(basis.columns**2, 0)))


def global_frechet(
    x: Numbers | Frame,
    exceedances: Exceedance,
    *,
    lower: Numbers | None = None,
    upper: Numbers | None = None,
    weights: Numbers | str | None = None,
    groups: Ids | str | None = None,
    order: Times | str | None = None,
    strata: Ids | str | None = None,
    formula: str | None = None,
    levels: int | None = None,
) -> GlobalFrechetFit:
    """Regress exceedances on covariates, with quantiles linear in them.

    The prediction at x averages the curves' quantile functions with weights
    1 + (Xᵢ − X̄)ᵀ Σ⁻¹ (x − X̄), and projects the result onto non-decreasing functions: eqs. 19 and
    20 of the exceedance paper, after Petersen and Müller (2019).

    Args:
        x: Covariates: `(n,)`, `(n, p)` or a dataframe, whose text and categorical columns are
            coded. Rows pair with curves by id where both have ids, and otherwise by position.
        exceedances: The responses. NaN ones are left out, with a warning.
        lower: The least value that a predicted curve may take.
        upper: The greatest.
        weights: A non-negative weight for each curve, or the name of a column of `x`.
        groups: A label for each curve, or the name of a column, where curves are not independent:
            the person behind seven days, say. Tuning, bands, tests and conformal radii respect it.
            Ids in several parts, such as (person, day), are grouped by the first unasked.
        order: Each curve's place in time, or the name of a column, where neighbours may be
            correlated, as successive years are. Tuning, bands, tests and effects then work on
            blocks of time, whose length is chosen from the residuals.
        strata: A label for each curve's stratum, or the name of a column. With `groups` for the
            clusters within strata, and `weights`, it makes a survey design.
        formula: The right-hand side of a formulaic formula, such as `"age * sex"`.
        levels: How many quantile levels to store. They are then equally spaced. By default
            there are 200 such, with 54 more in the tails; or the levels of `from_quantiles` input.

    Returns:
        The fit, for `predict`, `expected_time_above`, `effects`, bands and tests.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(fda.smooth(data.average, 14)))
        >>> print(fit.predict([1900, 1999]).time_above(70).round())
        [ 7. 50.]
    """
    sample, covariates, data, grid = read_frechet_data(
        x, exceedances, Design(weights, groups, order, strata), formula, levels
    )
    space = QuantileSpace(grid, as_bounds(lower, upper))
    plane = prepare_averages(_Linear(), sample, *data)
    fit = GlobalFrechetFit(sample, covariates, data, space, exceedances, _Linear(), plane)
    return fit.with_blocks(1 + data.x.shape[1])

"""Local Fréchet regression: the analogue of local linear regression."""

import dataclasses
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks.arguments import as_bandwidths, as_bounds
from .._checks.types import Frame, Ids, Numbers, Times
from .._data.labels import Labels
from .._data.pairing import with_rows_of
from .._data.sample import Design, Sample
from .._distributions.exceedance import Exceedance
from .._distributions.wasserstein import squared_distance
from .._math.arithmetic import weighted_mean
from .._math.kernels import Kernel, as_kernel
from .._math.search import SearchRange, robust_deviation, scan_then_minimise, summed_over_rows
from .._math.tuning import Tuned, trimmed
from .._runtime.arrays import as_working, held_constant, take_rows, to_jax
from .._runtime.chunks import map_chunks
from .._runtime.compiling import compiled, compiled_if_traced
from .frechet_data import FrechetData, QuantileSpace, read_frechet_data
from .frechet_fit import Averages, FrechetFit, prepare_averages
from .local_weights import LocalLinear

_MOST_PREDICTORS = 6


class LocalFrechetFit(FrechetFit):
    """The result of `local_frechet`.

    Attributes:
        tuning: The search that chose the bandwidth, or None if one was given.
    """

    tuning: Tuned | None

    @property
    def bandwidth(self) -> Float[Array, "*p"]:
        """A number for one predictor, and otherwise one for each."""
        return to_jax(cast(LocalLinear, self.smoother).bandwidth)

    @property
    def shortage(self) -> str:
        return "too few curves or groups are within the bandwidth. Use a larger one"

    def refit_for_band(self, factors: Float[Array, " n"]) -> Self:
        """A local quadratic in the same window, which has almost none of the line's bias.

        Its replicates count the noise of that correction too (Calonico, Cattaneo and Farrell 2018).
        """
        smoother = cast(LocalLinear, self.smoother)
        widths = smoother.bandwidth
        if self.tuning is not None:
            widths = jnp.minimum(widths, _widest(self.data.x, self.sample.weights, smoother.kernel))
        smoother = LocalLinear(widths, smoother.kernel, curved=True)
        return dataclasses.replace(self, smoother=smoother).refit(self.multiplied(factors, 0))

    def held_out_losses(self, rows: Int[Array, " k"]) -> Float[Array, " k"]:
        smoother = cast(LocalLinear, self.smoother)
        cost = self.smoother.cost(*self.data.quantiles.shape)
        held_out, shared = _hold_out(
            self.sample, self.data, self.space, rows, kernel=smoother.kernel
        )
        return map_chunks(_held_out_losses, held_out, smoother, *shared, cost=cost)

    def _headline(self) -> str:
        return "bandwidth " + " × ".join(f"{h:.4g}" for h in np.ravel(self.bandwidth))


def local_frechet(
    x: Numbers | Frame,
    exceedances: Exceedance,
    bandwidth: Numbers | None = None,
    *,
    kernel: str = "epanechnikov",
    lower: Numbers | None = None,
    upper: Numbers | None = None,
    weights: Numbers | str | None = None,
    groups: Ids | str | None = None,
    order: Times | str | None = None,
    strata: Ids | str | None = None,
    levels: int | None = None,
) -> LocalFrechetFit:
    """Regress exceedances on one or a few covariates, assuming only that the effect is smooth.

    The prediction at x averages the curves' quantile functions with weights proportional to
    K((Xᵢ − x)/h) (μ₂ − μ₁(Xᵢ − x)), where μⱼ = Σ K((Xᵢ − x)/h) (Xᵢ − x)ʲ, and projects the result
    onto non-decreasing functions: eqs. 17 and 18 of the exceedance paper. Where too few curves are
    near x it is NaN, with a warning.

    Args:
        x: Up to six covariates, as in `global_frechet`.
        exceedances: As in `global_frechet`.
        bandwidth: In the covariates' units: a number, or one for each. By default it is tuned by
            gradient on the squared Wasserstein error of held-out curves, or held-out groups.
        kernel: As in `smooth`. Several covariates multiply their kernels.
        lower: As in `global_frechet`.
        upper: As in `global_frechet`.
        weights: As in `global_frechet`.
        groups: As in `global_frechet`.
        order: As in `global_frechet`.
        strata: As in `global_frechet`.
        levels: As in `global_frechet`.

    Returns:
        The fit, which also carries its `bandwidth` and the `tuning` that chose it.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.local_frechet(data.year, fda.exceedance(data.maximum), bandwidth=20)
        >>> print(fit.expected_time_above([1910, 1935], 90).round())
        [ 9. 13.]
    """
    chosen = as_kernel(kernel)
    sample, covariates, data, grid = read_frechet_data(
        x, exceedances, Design(weights, groups, order, strata), None, levels
    )
    space, count = QuantileSpace(grid, as_bounds(lower, upper)), data.x.shape[1]
    if count > _MOST_PREDICTORS:
        raise ValueError(
            f"A local fit takes at most {_MOST_PREDICTORS} columns of `x`, not {count}. Use "
            "`global_frechet`."
        )
    if bandwidth is None and sample.count_groups() < count + 2:
        raise ValueError(
            "There are too few curves, or groups, to hold some out. Give a `bandwidth`; or, if "
            "ids in several parts imply groups that you do not mean, give `groups`."
        )

    def fitted(sample: Sample) -> LocalFrechetFit:
        widths, tuning = bandwidth, None
        if widths is None:
            tuning = trimmed(_tune(*held_constant((sample, data, space)), kernel=chosen))
            widths = tuning.value
        if covariates.coding:
            widths = with_rows_of(widths, Labels.of(covariates.names, count), "bandwidth")
        smoother = LocalLinear(as_bandwidths(widths, count, "covariate", scalar=count == 1), chosen)
        parts = exceedances, smoother, prepare_averages(smoother, sample, *data), tuning
        return LocalFrechetFit(sample, covariates, data, space, *parts)

    fit = fitted(sample)
    if sample.series is None:
        return fit
    # A first fit's residuals say how far around a held-out curve the second must leave out.
    return fitted(fit.with_blocks(_parameters(data.x, sample.weights, fit.smoother)).sample)


def _unit(x: Array, weights: Array, kernel: Kernel) -> Float[Array, " p"]:
    """The bandwidth at which Epanechnikov's kernel, or its equal, spans a standard deviation."""
    return robust_deviation(x, weights) * 5**-0.5 / kernel.deviation


def _widest(x: Array, weights: Array, kernel: Kernel) -> Float[Array, "*p"]:
    """The widest tuned window that a band trusts. Noise can hide a bend from cross-validation."""
    rate = jnp.sum(weights > 0) ** (-1 / (4 + x.shape[1]))
    return jax.lax.stop_gradient(3 * rate * _unit(x, weights, kernel).squeeze())


@compiled
def _parameters(x: Array, weights: Array, smoother: Any) -> Float[Array, ""]:
    """About how many parameters a parametric fit would need to be as flexible."""
    unit = _unit(x, weights, smoother.kernel)
    return 1 + jnp.sum(1 + 5**0.5 * unit / jnp.broadcast_to(smoother.bandwidth, unit.shape))


@compiled_if_traced
def _tune(sample: Sample, data: FrechetData, space: QuantileSpace, *, kernel: Kernel) -> Tuned:
    rows, weights = sample.scored_rows()
    held_out, shared = _hold_out(sample, data, space, rows, kernel=kernel)
    cost = LocalLinear(as_working(1.0), kernel).cost(*data.quantiles.shape)
    error = summed_over_rows(
        _weighted_losses, (held_out, weights), *shared, cost=cost, kernel=kernel
    )
    return scan_then_minimise(
        error, _search_range(data.x, sample.weights, kernel=kernel), kinked=kernel.compact
    )


@compiled
def _search_range(x: Array, weights: Array, *, kernel: Kernel) -> SearchRange:
    """From windows that hold a handful of curves, to ones so wide that the fit is global."""
    unit = _unit(x, weights, kernel)
    unit = unit[0] if len(unit) == 1 else unit
    return SearchRange.of(unit * 6 / jnp.sum(weights > 0), 16 * unit)


@compiled
def _hold_out(
    sample: Sample, data: FrechetData, space: QuantileSpace, rows: Array, *, kernel: Kernel
) -> tuple[tuple[Sample, FrechetData], tuple[Averages, Array, QuantileSpace]]:
    """The rows to predict, and all that predicting them needs but a bandwidth."""
    averages = prepare_averages(LocalLinear(jnp.ones(()), kernel), sample, *data)
    mean = weighted_mean(data.quantiles, sample.weights)
    return take_rows((sample.ordered_by(), data), rows), (averages, mean, space)


def _held_out_losses(
    rows: tuple[Sample, FrechetData],
    smoother: LocalLinear,
    averages: Averages,
    mean: Array,
    space: QuantileSpace,
) -> Array:
    held_out, (x, quantiles, _) = rows
    deviations, enough, identified = smoother.local_average(averages.summary, x, held_out)
    # A curve that cannot be predicted is charged the error of the overall mean.
    fitted = (averages.origin[None] + deviations)[:, :-1]
    fitted = jnp.where((enough & identified)[:, None], fitted, mean[None])
    losses = squared_distance(space.project(fitted), quantiles, space.levels)
    # In a series it is charged double, or windows that see nothing past the gap could win.
    return losses if held_out.series is None else jnp.where(enough & identified, losses, 2 * losses)


def _weighted_losses(
    rows: tuple, bandwidth: Array, *shared: Any, kernel: Kernel
) -> tuple[Array, Array]:
    held_out, weights = rows
    return weights * _held_out_losses(held_out, LocalLinear(bandwidth, kernel), *shared), weights

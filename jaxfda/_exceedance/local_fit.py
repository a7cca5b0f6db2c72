"""Local Fréchet regression: the analogue of local linear regression."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import with_rows_of
from .._numerics.arrays import adopt, eagerly, is_concrete, namespace, own
from .._numerics.checks import as_positive, one_or_each
from .._numerics.kernels import Kernel, as_kernel
from .._numerics.labels import Labels
from .._numerics.linear import weighted_mean
from .._numerics.search import MeanError, robust_deviation, scan_then_minimise, scored_rows
from .._numerics.staging import compiled
from .._numerics.tuning import Tuned, trimmed
from .exceedance import Exceedance
from .fit import Averages, FrechetFit, prepare
from .local_weights import LocalLinear
from .sample import Sample, Space, gather, sort_keys
from .wasserstein import squared_distance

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
        assert isinstance(self.smoother, LocalLinear)
        return adopt(self.smoother.bandwidth)


def local_frechet(
    x: Any,
    exceedances: Exceedance,
    bandwidth: Any = None,
    *,
    kernel: str = "epanechnikov",
    lower: Any = None,
    upper: Any = None,
    weights: Any = None,
    groups: Any = None,
    levels: int | None = None,
) -> LocalFrechetFit:
    """Regress exceedances on one or a few covariates, assuming only that the effect is smooth.

    The prediction at x averages the curves' quantile functions with local linear weights, and
    projects the result onto non-decreasing functions: eqs. 17 and 18 of the exceedance paper. Where
    too few curves are near x it is NaN, with a warning.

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
        levels: As in `global_frechet`.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.local_frechet(data.year, fda.exceedance(data.maximum), bandwidth=20)
        >>> print(fit.expected_time_above([1910, 1935], 90).round())
        [ 9. 13.]
    """
    chosen = as_kernel(kernel)
    sample, design = gather(x, exceedances, lower, upper, weights, groups, None, levels)
    count = sample.x.shape[1]
    if count > _MOST_PREDICTORS:
        raise ValueError(
            f"A local fit takes at most {_MOST_PREDICTORS} columns of `x`, not {count}. Use "
            "`global_frechet`."
        )
    tuning = None
    if bandwidth is None:
        if (
            is_concrete(sample)
            and len(np.unique(np.asarray(sample.groups)[np.asarray(sample.weights) > 0]))
            < count + 2
        ):
            raise ValueError(
                "There are too few curves, or groups, to hold some out. Give a `bandwidth`; or, if "
                "ids in several parts imply groups that you do not mean, give `groups`."
            )
        tuning = trimmed(
            scan_then_minimise(*_search_space(sample, kernel=chosen), kinked=chosen.compact)
        )
        bandwidth = tuning.value
    if design.columns.coding:
        bandwidth = with_rows_of(bandwidth, Labels.of(design.columns.names, count), "bandwidth")
    bandwidth = one_or_each(as_positive(bandwidth, "bandwidth"), count, "bandwidth", "covariate")
    with eagerly(bandwidth):
        bandwidth = own(
            bandwidth.reshape(())
            if count == 1
            else namespace(bandwidth).broadcast_to(bandwidth, count)
        )
    smoother = LocalLinear.of(sample, bandwidth, chosen)
    return LocalFrechetFit(smoother, sample, prepare(smoother, sample), exceedances, design, tuning)


@compiled
def _search_space(sample: Sample, *, kernel: Kernel) -> tuple[MeanError, Array, Array]:
    """The held-out error, and the least and greatest bandwidths to try."""
    sample = jax.lax.stop_gradient(sample)
    count, used = sample.x.shape[1], sample.weights > 0
    unit = robust_deviation(sample.x, sample.weights) * 5**-0.5 / kernel.deviation
    unit = unit[0] if count == 1 else unit
    smoother = LocalLinear.of(sample, unit, kernel)
    training = Averages.of(smoother, sample.x, sample.weights, sample.quantiles)
    scored, counts = scored_rows(sort_keys(sample), used)
    rows = (
        sample.x[scored],
        sample.quantiles[scored],
        sample.groups[scored],
        sample.weights[scored] * counts,
    )
    shared = smoother, training, weighted_mean(sample.quantiles, sample.weights), sample.space
    loss = MeanError(_held_out_errors, rows, shared, smoother.cost(sample))
    # From windows that hold a handful of curves, to ones so wide that the fit is the global one.
    return loss, unit * 6 / used.sum(), 16 * unit


def _held_out_errors(
    rows: tuple[Array, ...],
    bandwidth: Array,
    smoother: LocalLinear,
    training: Averages,
    mean: Array,
    space: Space,
) -> tuple[Array, Array]:
    x, quantiles, groups, weights = rows
    smoother = dataclasses.replace(smoother, bandwidth=bandwidth)
    deviations, enough, identified = smoother.average(training.prepared, x, groups)
    # A curve that cannot be predicted is charged the error of the overall mean.
    fitted = jnp.where(
        (enough & identified)[:, None], training.origin[None] + deviations, mean[None]
    )
    return weights * squared_distance(space.project(fitted), quantiles, space.levels), weights

"""Local Fréchet regression: the analogue of local linear regression."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._numerics.arrays import eagerly, epsilon, is_concrete, namespace, to_jax
from .._numerics.checks import as_positive, one_or_each
from .._numerics.chunks import map_chunks
from .._numerics.kernels import Kernel, as_kernel
from .._numerics.linear import contract, ratio, solve_normal, weighted_mean
from .._numerics.ordering import tally
from .._numerics.staging import compiled
from .._numerics.tuning import Tuned, scan_then_minimise, scored_rows, trimmed
from .exceedance import Exceedance
from .fit import FrechetFit, Sample, Smoother, gather, prepare
from .wasserstein import squared_distance

_MOST_PREDICTORS = 6


class _Training(NamedTuple):
    x: Float[Array, "n p"]
    weights: Float[Array, " n"]
    mean: Float[Array, " m"]
    deviations: Float[Array, "n m"]


class _LocalLinear(Smoother):
    bandwidth: Float[Array, "*p"]
    kernel: Kernel = eqx.field(static=True)

    def prepare(self, x: Array, weights: Array, responses: Array) -> _Training:
        mean = weighted_mean(responses, weights)
        return _Training(x, weights, mean, responses - mean)

    def apply(self, prepared: _Training, x: Array, in_sample: bool = False) -> Array:
        weights, enough, _ = self.weigh(prepared, x, prepared.weights > 0)
        fitted = prepared.mean + contract("kn,nm->km", weights, prepared.deviations)
        return fitted if in_sample else jnp.where(enough[:, None], fitted, jnp.nan)

    def cost(self, sample: Sample) -> int:
        return len(sample.x) // 2

    def weigh(
        self, training: _Training, x: Array, usable: Bool[Array, "*k n"]
    ) -> tuple[Array, Array, Array]:
        """The weights of eq. 17; whether they give a prediction; and whether every slope was
        identified.
        """
        count = x.shape[1]
        scale = jnp.broadcast_to(1 / self.bandwidth, count)
        distances = [(training.x[:, j] - x[:, j, None]) * scale[j] for j in range(count)]
        kernel = self.kernel.product(distances, usable) * training.weights
        kernel *= ratio(1, kernel.sum(-1, keepdims=True))
        means = [jnp.sum(kernel * d, -1) for d in distances]
        centred = [d - mean[:, None] for d, mean in zip(distances, means, strict=True)]
        gram = [
            [jnp.sum(kernel * a * b, -1) for b in centred[: i + 1]] for i, a in enumerate(centred)
        ]
        tilt, kept = solve_normal(
            gram, [-mean for mean in means], [(100 * epsilon() * mean) ** 2 for mean in means]
        )
        weights = kernel * (1 + sum(t[:, None] * d for t, d in zip(tilt, centred, strict=True)))
        # A slope that was dropped does no harm if the weights still centre on the query.
        lean = [
            means[i] + sum(gram[max(i, j)][min(i, j)] * tilt[j] for j in range(count))
            for i in range(count)
        ]
        centres = jnp.all(
            jnp.stack([k | (jnp.abs(x) < 1e-4) for k, x in zip(kept, lean, strict=True)]), 0
        )
        farthest = functools.reduce(jnp.maximum, map(jnp.abs, distances))
        enough = centres & (tally(jnp.where(usable, farthest, jnp.inf) < self.kernel.core) > count)
        return weights, enough, jnp.all(jnp.stack(kept), 0)


class LocalFrechetFit(FrechetFit):
    """The result of `local_frechet`.

    Attributes:
        tuning: The search that chose the bandwidth, or None if one was given.
    """

    tuning: Tuned | None

    @property
    def bandwidth(self) -> Float[Array, "*p"]:
        """A number for one predictor, and otherwise one for each."""
        assert isinstance(self.smoother, _LocalLinear)
        return self.smoother.bandwidth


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
                "There are too few curves, or `groups`, to hold some out. Give a `bandwidth`."
            )
        tuning = trimmed(_tune(sample, kernel=chosen))
        bandwidth = tuning.value
    bandwidth = one_or_each(as_positive(bandwidth, "bandwidth"), count, "bandwidth", "covariate")
    with eagerly(bandwidth):
        bandwidth = to_jax(
            bandwidth.reshape(())
            if count == 1
            else namespace(bandwidth).broadcast_to(bandwidth, count)
        )
    smoother = _LocalLinear(bandwidth, chosen)
    return LocalFrechetFit(
        smoother,
        sample,
        prepare(smoother, sample.x, sample.weights, sample.quantiles),
        exceedances,
        design,
        tuning,
    )


@compiled
def _tune(sample: Sample, *, kernel: Kernel) -> Tuned:
    sample = jax.lax.stop_gradient(sample)
    size, count = sample.x.shape
    used = sample.weights > 0
    deviation = jnp.sqrt(
        weighted_mean((sample.x - weighted_mean(sample.x, sample.weights)) ** 2, sample.weights)
    )
    unit = deviation * 5**-0.5 / kernel.deviation
    unit = unit[0] if count == 1 else unit
    scored = scored_rows(size)
    rows = jax.tree.map(lambda leaf: leaf[scored], (sample.x, sample.quantiles, sample.groups))
    training = _LocalLinear(unit, kernel).prepare(sample.x, sample.weights, sample.quantiles)

    def loss(bandwidth: Array) -> Array:
        errors = map_chunks(
            _held_out_errors,
            rows,
            _LocalLinear(bandwidth, kernel),
            training,
            sample,
            cost=size // 2,
        )
        return weighted_mean(errors, sample.weights[scored])

    # From windows that hold a handful of curves, to ones so wide that the fit is the global one.
    return scan_then_minimise(loss, unit * 6 / used.sum(), 16 * unit, kinked=kernel.compact)


def _held_out_errors(
    rows: tuple[Array, Array, Array], smoother: _LocalLinear, training: _Training, sample: Sample
) -> Array:
    x, quantiles, groups = rows
    weights, enough, identified = smoother.weigh(
        training, x, (sample.weights > 0) & (sample.groups != groups[:, None])
    )
    # A curve that cannot be predicted is charged the error of the overall mean.
    weights = jnp.where((enough & identified)[:, None], weights, 0)
    fitted = sample.space.project(
        training.mean + contract("kn,nm->km", weights, training.deviations)
    )
    return squared_distance(fitted, quantiles, sample.space.levels)

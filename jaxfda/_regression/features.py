"""Describe each curve by 64 standardised numbers, among which the automatic fit learns a metric.

Forecasts often rest on the latest readings, and spectra on a faint principal component. So the
features are of both kinds, and overlap. None depends on a predictor's units.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._math.arithmetic import contract, extent, ratio, root
from .._math.components import principal_axes
from .predictors import Inputs

_SCORES, _STRETCHES, _SUMMARIES = 24, 16, 9
_SIZES = _SCORES, _STRETCHES, _STRETCHES - 1, _SUMMARIES
_MOST_FEATURES = 1024
_FINEST = 256  # Longer curves are averaged down to this many readings.
_FURTHEST = 1e9  # In units of the bulk. Squares of anything wilder could overflow.


class Standard(NamedTuple):
    """A centre and a unit that no wild row can set."""

    centre: Float[Array, ""]
    unit: Float[Array, ""]
    edge: Float[Array, ""]
    """The end of the range that the rows crowd towards, in those units: zero, for counts."""

    @staticmethod
    def of(values: Float[Array, "n N"], weights: Float[Array, " n"]) -> tuple["Standard", Array]:
        """The standard; and each row's tameness, which falls from 1 far outside the bulk."""
        used, levels = weights > 0, values.mean(1)
        middle = _share_point(values[:, values.shape[1] // 2], used, 0.5)
        distances = jnp.abs(values - middle).max(1)
        bulk = _share_point(distances, used & (distances > 0), 0.9)
        tameness = jnp.maximum(ratio(distances, 15 * bulk), 1) ** -4
        shares = weights * tameness / jnp.sum(weights * tameness)
        centre = middle + jnp.sum(shares * (levels - middle))
        spread = (values - centre) * (root(shares) * ratio(1, bulk))[:, None]
        unit = bulk * root(jnp.mean(spread**2, 1).sum())
        unit = jnp.where(unit > 0, unit, 1)
        low, high = extent(levels, used & (tameness > 0.5))
        edge = jnp.where(centre - low <= high - centre, low, high)
        return Standard(centre, unit, jax.lax.stop_gradient((edge - centre) / unit)), tameness

    def __call__(self, values: Array) -> Array:
        return jnp.clip((values - self.centre) / self.unit, -_FURTHEST, _FURTHEST)


def _share_point(values: Array, included: Array, share: float) -> Array:
    """The included value with this share of them below it; zero if there is none."""
    rank = jnp.floor(share * (included.sum() - 1) + 1e-3).astype(int)
    return jnp.where(included.any(), jnp.sort(jnp.where(included, values, jnp.inf))[rank], 0)


class _Describer(NamedTuple):
    """What one set of curves has taught about its features."""

    standard: Standard
    axes: Float[Array, "W scores"]
    softening: Float[Array, " 5"]
    """Added to each size before its logarithm is taken."""

    def __call__(self, values: Float[Array, " N"]) -> Float[Array, " 64"]:
        values = self.standard(values)
        coarse, sizes = _averaged(values), _sizes(values, self.standard.edge)
        linear = contract("w,wk->k", coarse, jnp.hstack([self.axes, _stretches(len(coarse))]))
        plain = jnp.stack([values.min(), values.max(), *sizes[:2]])
        return jnp.concatenate([linear, plain, jnp.log(sizes + self.softening)])


def _averaged(values: Float[Array, " N"]) -> Float[Array, " W"]:
    run = math.ceil(len(values) / _FINEST)
    return jnp.pad(values, (-len(values) % run, 0), "edge").reshape(-1, run).mean(1)


def _stretches(length: int) -> Float[np.ndarray, "W 31"]:
    """Gives the means over stretches that shorten towards the curve's end, and their changes."""
    count = min(_STRETCHES, length)
    later = np.arange(count, -1, -1)
    edges = np.round(length - later - (length - count) * (later / count) ** 2)
    times = np.arange(length)[:, None]
    means = ((edges[:-1] <= times) & (times < edges[1:])) / np.diff(edges)
    absent = (0, 0), (_STRETCHES - count, 0)
    return np.hstack([np.pad(means, absent), np.pad(np.diff(means), absent)])


def _sizes(values: Float[Array, " N"], edge: Array) -> Float[Array, " 5"]:
    """Roughness, spread, recent roughness, and the mean and last heights above the `edge`."""
    steps, heights = jnp.abs(jnp.diff(values, prepend=values[:1])), jnp.abs(values - edge)
    recent = np.exp(np.linspace(-6, 0, len(values)))
    spread = root(jnp.mean((values - values.mean()) ** 2))
    lately = jnp.sum(steps * (recent / recent.sum()))
    return jnp.stack([steps.mean(), spread, lately, heights.mean(), heights[-1]])


def check_count(inputs: Inputs) -> None:
    """Tuning takes a time that grows as the cube of the number of features."""
    columns = 0 if inputs.covariates is None else inputs.covariates.shape[1]
    if sum(_SIZES) * len(inputs.curves) + columns > _MOST_FEATURES:
        raise ValueError(
            f"{columns:,} columns of `covariates`, and {sum(_SIZES)} for each set of `curves`, "
            f"pass the limit of {_MOST_FEATURES:,}. Drop any column of ids, each a category."
        )


class Features(NamedTuple):
    """Takes one observation's predictors to its features."""

    describers: tuple[_Describer, ...]
    covariates: Standard | None
    centre: Float[Array, " D"]
    gain: Float[Array, " D"]
    prior: Float[Array, " D"]
    """The logarithm of each feature's weight before tuning."""

    @staticmethod
    def learn(inputs: Inputs, weights: Float[Array, " n"]) -> tuple["Features", Array]:
        """The features, and each row's tameness over all of its predictors."""
        standards, tameness = zip(*(Standard.of(x, weights) for x in inputs.curves), strict=True)
        tameness, covariates = math.prod(tameness, start=jnp.ones_like(weights)), None
        if inputs.covariates is not None:
            covariates, each = jax.vmap(Standard.of, (1, None))(
                inputs.covariates[:, :, None], weights
            )
            tameness *= each.min(0)
        shares = weights * tameness / jnp.sum(weights * tameness)
        pairs = zip(inputs.curves, standards, strict=True)
        describers = tuple(_describer(values, standard, shares) for values, standard in pairs)
        raw = jax.vmap(_described, (0, None, None))(inputs, describers, covariates)
        centre = contract("n,nd->d", shares, raw)
        spread = root(jnp.sum(((raw - centre[None]) * root(shares)[:, None]) ** 2, 0))

        rounding, prior = [], []
        for k, describer in enumerate(describers):
            scores = spread[k * sum(_SIZES) :][:_SCORES]
            fading = 0.6 * jnp.log(jnp.maximum(ratio(scores, scores[0]), np.exp(-5)))
            prior += [fading, np.repeat([-2.0, -1.0, -2.0], _SIZES[1:])]
            least = _rounding(describer.standard, len(describer.axes))
            rounding += [jnp.full(sum(_SIZES) - 5, least), np.full(5, 1e-3)]
        count = 0 if covariates is None else len(covariates.unit)
        prior.append(np.full(count, -0.5 * np.log(max(count / 4, 1))))
        # A feature that varies only by rounding fades out, where standardising would amplify it.
        least = jnp.concatenate([*rounding, np.full(count, 1e-3)])
        gain = ratio(jnp.clip(spread / least - 1, 0, 1), spread)
        return Features(describers, covariates, centre, gain, jnp.concatenate(prior)), tameness

    def __call__(self, row: Inputs) -> Float[Array, " D"]:
        return (_described(row, self.describers, self.covariates) - self.centre) * self.gain

    def families(self) -> Float[np.ndarray, "D F"]:
        """Patterns in which the features' log weights are likely to move together.

        They are: all at once; each kind of a curve's features; a tilt from early to late, or from
        the first component to the last; the very end of the curve; and each covariate by itself.
        """
        kinds = np.eye(4)[np.repeat(range(4), _SIZES)]
        back = np.concatenate([np.arange(size)[::-1] for size in _SIZES])[:, None]
        tilt = np.where(kinds[:, :1], -np.log(np.maximum(_SCORES - back, 1)) / 2, 1 - back / 7.5)
        one = np.hstack([kinds, kinds[:, :3] * tilt, kinds[:, 1:3] * np.exp(-back)])
        curves = np.kron(np.eye(len(self.describers)), one)
        count = len(self.prior) - len(curves)
        own = np.eye(len(self.prior))[:, len(curves) :]
        return np.hstack([np.ones((len(own), 1)), np.pad(curves, ((0, count), (0, 0))), own])

    def is_summary(self) -> np.ndarray:
        """The summaries and covariates, on which the spread of a response most often depends."""
        curves = np.tile(np.repeat([False, False, False, True], _SIZES), len(self.describers))
        return np.pad(curves, (0, len(self.prior) - len(curves)), constant_values=True)

    def by_predictor(self, terms: Float[np.ndarray, " D"]) -> list[float]:
        """Sums over each set of curves, and then each covariate's own term."""
        curves = len(self.describers) * sum(_SIZES)
        return [*terms[:curves].reshape(-1, sum(_SIZES)).sum(1), *terms[curves:]]


def _described(row: Inputs, describers: tuple, covariates: Standard | None) -> Float[Array, " D"]:
    curves = [describe(values) for describe, values in zip(describers, row.curves, strict=True)]
    others = [] if covariates is None or row.covariates is None else [covariates(row.covariates)]
    return jnp.concatenate(curves + others)


def _describer(values: Float[Array, "n N"], standard: Standard, shares: Array) -> _Describer:
    values = standard(values)
    coarse = jax.vmap(_averaged)(values)
    centred = coarse - contract("n,nw->w", shares, coarse)[None]
    axes = _axes(centred * root(shares)[:, None])
    sizes = contract("n,nk->k", shares, jax.vmap(_sizes, (0, None))(values, standard.edge))
    return _Describer(
        standard, axes, jnp.maximum(0.05 * sizes, 10 * _rounding(standard, len(axes)))
    )


def _axes(data: Float[Array, "n W"]) -> Float[Array, "W scores"]:
    """Principal axes, half at a time, or rounding in the strong ones would turn the faint ones."""

    def next_half(earlier: Array, _: None) -> tuple[Array, Array]:
        rest = jnp.eye(len(earlier)) - contract("ik,jk->ij", earlier, earlier)
        axes = principal_axes(contract("ni,ij->nj", data, rest), _SCORES // 2)
        axes = contract("ij,jk->ik", rest, axes)
        return axes, axes

    return jnp.hstack(
        jax.lax.scan(next_half, jnp.zeros((data.shape[1], _SCORES // 2)), length=2)[1]
    )


def _rounding(standard: Standard, length: int) -> Array:
    """What float32 may add to a feature. Float64 allows for the same, so that the two agree."""
    return jnp.maximum(1e-5 * length**0.5, 2e-7 * jnp.abs(standard.centre) / standard.unit)


def squashed(features: Array) -> Array:
    """Linear in the bulk and logarithmic beyond it, so that far curves still have neighbours."""
    return 2 * jnp.arcsinh(features / 2)

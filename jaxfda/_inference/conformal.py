"""Prediction sets for a new curve's exceedance, with coverage in finite samples."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_numbers, as_scalar, as_share, as_thresholds, check_size, require
from .._checks.messages import warn
from .._checks.types import Frame, Ids, Numbers
from .._data.covariates import paired
from .._data.labels import group_codes
from .._data.pairing import groups_of
from .._data.sample import Sample
from .._distributions.exceedance import Exceedance, as_exceedance
from .._distributions.laws import Cells, Distribution
from .._distributions.wasserstein import warn_of_missing, wasserstein
from .._math.arithmetic import ratio
from .._regression.frechet_fit import FrechetFit
from .._runtime.arrays import as_working, surely, to_jax
from .._runtime.chunks import BLOCK, in_blocks, map_rows
from .._runtime.compiling import compiled
from .._runtime.primitives import running_sum
from .._runtime.sizes import pad, padded_length
from .bands import draws_needed

_EDGES = np.arange(1, 1000) / 1000


def conformal_radius(
    fit: FrechetFit,
    x: Numbers | Frame,
    exceedances: Exceedance,
    *,
    confidence: Numbers = 0.9,
    groups: Ids | str | None = None,
) -> Float[Array, ""]:
    """The Wasserstein radius about `fit.predict` that holds a new curve with the given chance.

    This is split conformal prediction. If the held-out curves (or groups) and the new one are
    exchangeable, coverage is at least `confidence` whether or not the model is right. It holds on
    average over x, not at each x. With too few held-out curves the radius is infinite.

    Args:
        fit: A global or local Fréchet fit.
        x: The covariates of curves that the fit has not seen.
        exceedances: Those curves' exceedances.
        confidence: The chance of covering.
        groups: Their groups, each of which then counts as one draw. By default their ids imply
            them, or else they are taken to come in groups as large, on average, as the fit's.

    Returns:
        The ⌈confidence × (n + 1)⌉-th least of the n held-out distances.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> summers = fda.exceedance(data.average)
        >>> fit = fda.global_frechet(data.year[::2], summers[::2])
        >>> round(float(fda.conformal_radius(fit, data.year[1::2], summers[1::2])), 1)
        2.7
    """
    if not isinstance(fit, FrechetFit):
        raise TypeError(f"`fit` must be a Fréchet fit, not {type(fit).__name__}.")
    batch = as_exceedance(exceedances, "exceedances")
    chance = as_working(as_scalar(as_share(confidence, "confidence"), "confidence"))
    predicted = fit.predict(paired(x, batch.labels))
    if len(predicted) != len(batch):
        raise ValueError(
            f"`x` must have a row for each of the {len(batch)} curves, but has {len(predicted)}."
        )
    warn_of_missing(batch, "radius")
    groups = groups_of(groups, x, batch.labels)
    codes = None if groups is None else group_codes(groups, len(batch))
    distances = wasserstein(predicted, batch)
    size = padded_length(distances, 0)
    codes = None if codes is None else pad(codes, size, 0)
    rows = pad(distances, size, 0), pad(batch.observed.duration, size, np.nan), codes
    radius = _radius(*rows, fit.sample, chance)
    if surely(radius == np.inf):
        warn(
            f"The radius is infinite: this `confidence` needs at least {draws_needed(chance)} "
            "held-out curves or groups that the fit can predict."
        )
    return to_jax(radius)


def conformal_band(
    prediction: Exceedance, radius: Numbers, u: Numbers
) -> tuple[Float[Array, "n *m"], Float[Array, "n *m"]]:
    """The least and greatest `survival(u)` of any distribution within `radius` of each prediction.

    With the radius from `conformal_radius`, a new curve's whole exceedance function lies between
    them at least as often as its `confidence` says. Multiply by a duration for times.

    Args:
        prediction: From a fit's `predict`.
        radius: A Wasserstein distance.
        u: One threshold or several.

    Returns:
        The lower and the upper edge, each shaped like `prediction.survival(u)`.

    Examples:
        >>> uniform = fda.exceedance(fda.Curves.from_grid([0.0, 1.0]))
        >>> [round(float(edge[0]), 2) for edge in fda.conformal_band(uniform, 0.05, 0.5)]
        [0.3, 0.7]
    """
    batch, thresholds = as_exceedance(prediction, "prediction"), as_thresholds(u, "u")
    distance = as_scalar(as_numbers(radius, "radius"), "radius")
    distance = as_working(require(distance, lambda r: r >= 0, "radius", "non-negative"))
    check_size(
        (len(batch), *thresholds.shape), "The band", "Ask about fewer curves or thresholds at once."
    )
    cost = (batch.law.width + len(_EDGES)) * min(thresholds.size, BLOCK)
    repeats = -(-thresholds.size // BLOCK)
    edges = map_rows(_extremes, batch.rows(), distance, thresholds, cost=cost, repeats=repeats)
    return to_jax(edges)


@compiled
def _radius(
    distances: Array, duration: Array, groups: Array | None, training: Sample, confidence: Array
) -> Array:
    return conformal_bound(distances, ~jnp.isnan(duration), groups, training, confidence)


def conformal_bound(
    scores: Array, present: Array, groups: Array | None, training: Sample, confidence: Array
) -> Float[Array, ""]:
    """The least of the present scores that a new one stays at or under with this chance.

    Each group counts as one draw. With none given, they are taken to be as large as in `training`.
    """
    present = jnp.where(present, 1.0, 0.0)
    if groups is None:
        sizes = training.group_sums((training.weights > 0) * 1.0)
        shares = present * jnp.sum(sizes > 0) / sizes.sum()
    else:
        shares = ratio(present, jax.ops.segment_sum(present, groups, len(groups))[groups])
    # A curve that the fit cannot predict is covered by no bound. Nor is the new group, which
    # counts as one more.
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    order = jnp.argsort(scores)
    needed = confidence * (shares.sum() + 1)
    enough = jnp.cumsum(shares[order]) >= needed * (1 - 1e-6)
    return jnp.where(enough.any(), scores[order[jnp.argmax(enough)]], jnp.inf) + 0 * confidence


def _extremes(curve: Distribution, radius: Array, thresholds: Array) -> tuple[Array, Array]:
    """The cheapest way to change S(u) is to move the quantiles nearest u just across it.

    The cell in which the radius runs out counts as moved, so the band errs on the wide side.
    """
    law = curve.finite().law
    cells = Cells.between(law.breaks(), jnp.asarray(as_working(_EDGES)))
    quantiles = cells.quantiles(law)

    def at(u: Array) -> tuple[Array, Array]:
        lowering, raising = (
            cells.integrals(jnp.maximum(x, 0) ** 2) for x in (quantiles - u, u - quantiles)
        )
        stays_above = running_sum(lowering) > radius**2
        stays_below = running_sum(raising, reverse=True) > radius**2
        edges = (
            1 - jnp.where(stays_above, cells.edges[1:], 1).min(),
            1 - jnp.where(stays_below, cells.edges[:-1], 0).max(),
        )
        return jax.tree.map(
            lambda x: jnp.where(jnp.isnan(curve.duration + radius) | jnp.isnan(u), jnp.nan, x),
            edges,
        )

    return jax.tree.map(
        lambda x: x.reshape(thresholds.shape), in_blocks(jax.vmap(at), thresholds.reshape(-1))
    )

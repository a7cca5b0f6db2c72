"""Prediction sets for a new curve's exceedance, with coverage in finite samples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import groups_of
from .._exceedance.covariates import paired
from .._exceedance.exceedance import Exceedance, as_exceedance, as_thresholds, laws_of
from .._exceedance.fit import FrechetFit
from .._exceedance.laws import Cells, Law
from .._exceedance.questions import stand_ins
from .._exceedance.wasserstein import warn_of_missing, wasserstein
from .._numerics.arrays import is_concrete, to_jax
from .._numerics.checks import as_numbers, as_scalar, as_share, check_size, require, warn
from .._numerics.chunks import BLOCK, in_blocks, map_rows
from .._numerics.labels import group_codes
from .._numerics.linear import ratio
from .._numerics.ordering import running_sum
from .._numerics.padding import pad, padded_length
from .._numerics.staging import compiled

_EDGES = np.arange(1, 1000) / 1000


def conformal_radius(
    fit: FrechetFit, x: Any, exceedances: Exceedance, *, confidence: Any = 0.9, groups: Any = None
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
    confidence = to_jax(as_scalar(as_share(confidence, "confidence"), "confidence"))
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
    rows = (
        pad(distances, size, 0),
        pad(batch.observed.duration, size, np.nan),
        None if codes is None else pad(codes, size, 0),
    )
    radius = _radius(*rows, fit.sample.weights, fit.sample.groups, confidence)
    if is_concrete(radius) and np.isinf(np.asarray(radius)):
        needed = np.ceil(float(confidence) / (1 - float(confidence)) - 1e-4)
        warn(
            f"The radius is infinite: this `confidence` needs at least {needed:.0f} held-out "
            "curves or groups that the fit can predict."
        )
    return radius


def conformal_band(
    prediction: Exceedance, radius: Any, u: Any
) -> tuple[Float[Array, "n *m"], Float[Array, "n *m"]]:
    """The least and greatest `survival(u)` of any distribution within `radius` of each prediction.

    With the radius from `conformal_radius`, a new curve's whole exceedance function lies between
    them at least as often as its `confidence` says. Multiply by a duration for times.

    Examples:
        >>> uniform = fda.exceedance(fda.Curves.from_grid([0.0, 1.0]))
        >>> [round(float(edge[0]), 2) for edge in fda.conformal_band(uniform, 0.05, 0.5)]
        [0.3, 0.7]
    """
    batch, thresholds = as_exceedance(prediction, "prediction"), as_thresholds(u, "u")
    radius = require(
        as_scalar(as_numbers(radius, "radius"), "radius"),
        lambda r: r >= 0,
        "radius",
        "non-negative",
    )
    check_size(
        (len(batch), *thresholds.shape), "The band", "Ask about fewer curves or thresholds at once."
    )
    cost = (batch.law.width + len(_EDGES)) * min(thresholds.size, BLOCK)
    return map_rows(_extremes, laws_of(batch), to_jax(radius), to_jax(thresholds), cost=cost)


@compiled
def _radius(
    distances: Array,
    duration: Array,
    groups: Array | None,
    fit_weights: Array,
    fit_groups: Array,
    confidence: Array,
) -> Array:
    present = jnp.where(jnp.isnan(duration), 0.0, 1.0)
    if groups is None:
        sizes = jax.ops.segment_sum((fit_weights > 0) * 1.0, fit_groups, len(fit_groups))
        shares = present * jnp.sum(sizes > 0) / sizes.sum()
    else:
        shares = ratio(present, jax.ops.segment_sum(present, groups, len(groups))[groups])
    # A curve that the fit cannot predict is covered by no radius. Nor is the new group, which
    # counts as one more.
    distances = jnp.where(jnp.isnan(distances), jnp.inf, distances)
    order = jnp.argsort(distances)
    needed = confidence * (shares.sum() + 1)
    enough = jnp.cumsum(shares[order]) >= needed * (1 - 1e-6)
    return jnp.where(enough.any(), distances[order[jnp.argmax(enough)]], jnp.inf) + 0 * confidence


def _extremes(row: tuple[Law, Array], radius: Array, thresholds: Array) -> tuple[Array, Array]:
    """The cheapest way to change S(u) is to move the quantiles nearest u just across it.

    The cell in which the radius runs out counts as moved, so the band errs on the wide side.
    """
    law = stand_ins(row[0])
    cells = Cells.between(law.breaks(), jnp.asarray(_EDGES))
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
            lambda x: jnp.where(jnp.isnan(row[1] + radius) | jnp.isnan(u), jnp.nan, x), edges
        )

    return jax.tree.map(
        lambda x: x.reshape(thresholds.shape), in_blocks(jax.vmap(at), thresholds.reshape(-1))
    )

"""Responses that are known only to exceed their value."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.messages import warn
from .._math.arithmetic import ratio
from .._runtime.arrays import known
from .._runtime.compiling import compiled
from .losses import Level

_LOGISTIC = 1 / (2 * np.log(2))  # The scale at which a logistic law's mean size is 1.


def _kaplan_meier(values: Array, censored: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The rows in order, the chance of passing each, and the weight at or after each.

    A censored value passes an equal one that was observed.
    """
    order = jnp.lexsort((censored, jax.lax.stop_gradient(values)))
    at_risk = jax.lax.cumsum(weights[order], reverse=True)
    hazard = ratio(jnp.where(censored, 0, weights)[order], at_risk)
    return order, jnp.cumprod(jnp.maximum(1 - hazard, 0)), at_risk


@compiled
def redistributed(values: Array, censored: Array, weights: Array) -> Float[Array, " n"]:
    """The weights, with each censored row's shared among the rows above it (Efron 1967).

    These are the inverse probabilities of escaping censoring. The rows that no observed value lies
    above keep their weight, as if they had been observed.
    """
    censored &= ~_unreached(values, censored, weights)
    order, survival, at_risk = _kaplan_meier(values, censored, weights)
    before = jnp.concatenate([jnp.ones(1), survival[:-1]])
    gain = jnp.zeros_like(weights).at[order].set(ratio(before * weights.sum(), at_risk))
    return jnp.where(censored, 0, weights * gain)


def completed(values: Array, censored: Array, weights: Array, shares: Array) -> Float[Array, " n"]:
    """Each censored value replaced by the one that this share of the Kaplan–Meier law above it
    exceeds.
    """
    censored &= ~_unreached(values, censored, weights)
    order, survival, _ = _kaplan_meier(values, censored, weights)
    own = jnp.zeros_like(survival).at[order].set(survival)
    return jnp.where(censored, values[order[jnp.searchsorted(-survival, -own * shares)]], values)


def _unreached(values: Array, censored: Array, weights: Array) -> Bool[Array, " n"]:
    return values >= jnp.max(values, where=~censored & (weights > 0), initial=-jnp.inf)


def beyond(bound: Array, shares: Array) -> Array:
    """`completed`, for a logistic law of mean size 1."""
    log_survival = jnp.log(shares) - jax.nn.softplus(bound / _LOGISTIC)
    return _LOGISTIC * (jnp.log1p(-jnp.exp(log_survival)) - log_survival)


def draws(ranks: Int[Array, " n"], round_: Array | int) -> Float[Array, " n"]:
    """Numbers spread evenly over (0, 1) by the golden ratio, so that a fit needs no key."""
    turns = ranks.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    turns += jnp.asarray(round_, jnp.uint32) * np.uint32(0x6A09E667)
    return (((turns + np.uint32(2**31)) >> 16) + 0.5) / 2**16


def warn_if_out_of_reach(values: Array, censored: Array, weights: Array, levels: Level) -> None:
    """Where many of the greatest values are censored, nothing tells how far beyond they lie."""
    if (rows := known((values, censored, weights, levels))) is None:
        return
    values, censored, weights, levels = rows
    top = censored & (weights > 0) & (values >= values[~censored & (weights > 0)].max())
    share = redistributed(values, censored, weights)[top].sum() / weights.sum()
    if top.sum() >= 10 and share > levels.below.min() / 2:
        warn(
            f"The top {share:.0%} of the distribution lies wholly among `censored` responses, so "
            "forecasts that reach into it are only lower bounds."
        )

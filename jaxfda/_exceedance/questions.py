"""What an `Exceedance` answers, written for one curve's law and duration."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arrays import Tree
from .._numerics.linear import ratio
from .laws import Law

_DELTA_SHARE = 0.05


def answer(
    row: tuple[Law, Array],
    arguments: list[Array],
    *,
    question: Callable[..., Array],
    shape: tuple[int, ...],
) -> Array:
    law, duration = row
    valid = jnp.all(~jnp.isnan(jnp.stack(arguments)), 0) & ~jnp.isnan(duration)
    law, duration, arguments = stand_ins((law, duration, arguments))
    return jnp.where(valid, question(law, duration, *arguments), jnp.nan).reshape(shape)


def stand_ins(tree: Tree) -> Tree:
    """A missing curve is computed on these, so that its NaN cannot reach a shared gradient."""
    return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 1, x), tree)


def _share(law: Law, weight: Array) -> Array:
    total = law.segments().weights.sum()
    return jnp.where(weight >= total, 1, ratio(weight, total))


def _time(law: Law, duration: Array, weight: Array) -> Array:
    return weight * ratio(duration, law.segments().weights.sum())  # Whole counts stay whole.


def survival(law: Law, duration: Array, u: Array) -> Array:
    return _share(law, law.above(u))


def cdf(law: Law, duration: Array, u: Array) -> Array:
    return 1 - _share(law, law.above(u))


def time_above(law: Law, duration: Array, u: Array) -> Array:
    return _time(law, duration, law.above(u))


def time_below(law: Law, duration: Array, u: Array) -> Array:
    return _time(law, duration, law.segments().weights.sum() - law.above(u))


def time_between(law: Law, duration: Array, low: Array, high: Array) -> Array:
    weight = law.above(low) - law.above(high, strictly=True)
    return jnp.where(low <= high, _time(law, duration, jnp.where(weight < 0, 0, weight)), jnp.nan)


def quantile(law: Law, duration: Array, levels: Array) -> Array:
    return law.quantile(levels)


def density(law: Law, duration: Array, u: Array, delta: Array | None = None) -> Array:
    least, most = law.support()
    spread = law.spread()
    if delta is None:
        # A constant curve has no range to take a share of.
        delta = _DELTA_SHARE * jnp.where(
            spread > 0, spread, jnp.maximum(jnp.abs(jnp.nan_to_num(most)), 1)
        )
    inside = (least <= u) & (u <= most) & jnp.isfinite(u)
    u = jnp.where(inside, u, 0)
    low = jnp.where((spread > 0) & (u - delta < least), least, u - delta)
    high = jnp.where((spread > 0) & (u + delta > most), most, u + delta)
    above_low, above_high = _share(law, law.above(jnp.concatenate([low, high]))).reshape(2, -1)
    # An interval that reaches the maximum includes the time spent there.
    mass = above_low - jnp.where(high >= most, 0, above_high)
    return jnp.where(inside, ratio(mass, high - low, jnp.nan), 0)


def force(law: Law, duration: Array, u: Array, delta: Array | None = None) -> Array:
    return ratio(density(law, duration, u, delta), survival(law, duration, u), jnp.nan)

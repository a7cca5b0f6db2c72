"""The functionals of one curve's exceedance. Equations are those of the exceedance paper."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._math.arithmetic import ratio
from .._runtime.chunks import in_blocks
from .laws import Distribution, Law

_DELTA_SHARE = 0.05


def evaluate(
    curve: Distribution, arguments: list[Array], *, functional: Callable[..., Array]
) -> Float[Array, " m"]:
    valid = jnp.all(~jnp.isnan(jnp.stack(arguments)), 0) & ~jnp.isnan(curve.duration)
    arguments = [jnp.where(jnp.isnan(x), 1, x) for x in arguments]
    return jnp.where(valid, functional(*curve.finite(), *arguments), jnp.nan)


def _share(law: Law, weight: Array) -> Array:
    total = law.segments().weights.sum()
    return jnp.where(weight >= total, 1, ratio(weight, total))


def _time(law: Law, duration: Array, weight: Array) -> Array:
    return weight * ratio(duration, law.segments().weights.sum())  # Whole counts stay whole.


def survival(law: Law, duration: Array, u: Array) -> Array:
    """Eq. 13, as a share of the duration."""
    return _share(law, law.above(u))


def cdf(law: Law, duration: Array, u: Array) -> Array:
    return 1 - _share(law, law.above(u))


def time_above(law: Law, duration: Array, u: Array) -> Array:
    return _time(law, duration, law.above(u))


def time_below(law: Law, duration: Array, u: Array) -> Array:
    return _time(law, duration, law.segments().weights.sum() - law.above(u))


def strict_survival(law: Law, duration: Array, u: Array) -> Array:
    return _share(law, law.above(u, strictly=True))


def time_strictly_above(law: Law, duration: Array, u: Array) -> Array:
    return _time(law, duration, law.above(u, strictly=True))


def area_above(law: Law, duration: Array, u: Array, sign: int = 1) -> Array:
    """∫ max(Y(t) − u, 0) dt over observed time, which is the integral of `time_above` beyond u."""
    finite = jnp.isfinite(u)
    excess = in_blocks(jax.vmap(lambda level: law.excess(level, sign)), jnp.where(finite, u, 0))
    return jnp.where(finite, duration * excess, jnp.where(sign * u > 0, 0, jnp.inf))


def area_below(law: Law, duration: Array, u: Array) -> Array:
    return area_above(law, duration, u, -1)


def time_between(law: Law, duration: Array, low: Array, high: Array) -> Array:
    weight = law.above(low) - law.above(high, strictly=True)
    return jnp.where(low <= high, _time(law, duration, jnp.where(weight < 0, 0, weight)), jnp.nan)


def quantile(law: Law, duration: Array, levels: Array) -> Array:
    """Eq. 14."""
    return law.quantile(levels)


def mean(law: Law, duration: Array, nothing: Array) -> Array:
    return law.mean() + nothing


def expected_shortfall(law: Law, duration: Array, levels: Array, rest: Array) -> Array:
    """Q + E max(Y − Q, 0) / (1 − level), which holds with ties too (Rockafellar and Uryasev 2002).

    `rest` is 1 − `levels`, found before rounding.
    """
    quantiles = law.quantile(levels)
    return quantiles + in_blocks(jax.vmap(law.excess), quantiles) / rest


def expectile(law: Law, duration: Array, levels: Array, rest: Array) -> Array:
    """The e at which level × E max(Y − e, 0) = (1 − level) × E max(e − Y, 0)."""

    def solve(sides: tuple[Array, Array]) -> Array:
        def step(e: Array, law: Law, sides: tuple[Array, Array]) -> Array:
            above, below = sides
            share = _share(law, law.above(e[None]))[0]
            slope = jax.lax.stop_gradient(above * share + below * (1 - share))
            return e + (above * law.excess(e) - below * law.excess(e, -1)) / slope

        # From the mean, Newton's steps all go one way, so one that does not is only rounding.
        fixed = jax.lax.stop_gradient((law, sides))
        way, start = jnp.sign(fixed[1][0] - fixed[1][1]), fixed[0].mean()
        _, found, _ = jax.lax.while_loop(
            lambda state: (way * (state[1] - state[0]) > 0) & (state[2] < 100),
            lambda state: (state[1], step(state[1], *fixed), state[2] + 1),
            (-way * jnp.inf, start, 0),
        )
        return step(step(found, law, sides), law, sides)  # Each step carries one more derivative.

    return in_blocks(jax.vmap(solve), (levels, rest))


def density(law: Law, duration: Array, u: Array, delta: Array | None = None) -> Array:
    """Eq. 15."""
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
    """Eq. 16."""
    return ratio(density(law, duration, u, delta), survival(law, duration, u), jnp.nan)

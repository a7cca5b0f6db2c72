"""Quantiles of a soft exceedance, by iteration, with derivatives taken at the solution."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._math.arithmetic import nearest_zero, ratio
from .._runtime.arrays import epsilon
from .._runtime.chunks import in_blocks, stored_for_reverse_mode
from .._runtime.derivatives import with_rule_kept
from .segments import Segments, soft_share_above


def _soft_cdf(segments: Segments, temperature: Array, thresholds: Array) -> Array:
    def above(u: Array) -> Array:
        return jnp.sum(segments.weights * soft_share_above(segments, u, temperature))

    return 1 - ratio(jax.vmap(above)(thresholds), segments.weights.sum())


def _with_density(segments: Segments, temperature: Array, thresholds: Array) -> tuple[Array, Array]:
    cdf = functools.partial(_soft_cdf, segments, temperature)
    return jax.jvp(cdf, (thresholds,), (jnp.ones_like(thresholds),))


def smooth_quantiles(
    segments: Segments, temperature: Array, levels: Float[Array, " m"]
) -> Float[Array, " m"]:
    """Quantiles of a soft exceedance. They are infinite at levels 0 and 1."""
    origin = nearest_zero(*segments.extent())
    segments = Segments(segments.start - origin, segments.end - origin, segments.weights)
    inside = (levels > 0) & (levels < 1)
    found = origin + _solve(segments, temperature, jnp.where(inside, levels, 0.5))
    return jnp.where(inside, found, jnp.where(levels > 0, jnp.inf, -jnp.inf))


@jax.custom_jvp
def _solve(segments: Segments, temperature: Array, levels: Array) -> Array:
    """Newton's method from a coarse table, bisecting whenever a step fails to halve."""
    bottom, top = segments.extent()
    table = jnp.linspace(bottom - 5 * temperature, top + 5 * temperature, 48)
    guesses = jnp.interp(
        levels, in_blocks(functools.partial(_soft_cdf, segments, temperature), table), table
    )

    def rounding(value: Array) -> Array:
        return 4 * epsilon() * (jnp.abs(value) + temperature)

    def solve(block: Array) -> Array:
        levels, guess = block.T

        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            value, low, high, last, steps = state
            cdf, density = _with_density(segments, temperature, value)
            low, high = jnp.where(cdf < levels, value, low), jnp.where(cdf < levels, high, value)
            newton = value + ratio(levels - cdf, density, jnp.inf)
            trusted = (low <= newton) & (newton <= high) & (jnp.abs(newton - value) <= last / 2)
            found = (jnp.abs(cdf - levels) <= 4 * epsilon()) | (last <= rounding(value))
            following = jnp.where(found, value, jnp.where(trusted, newton, (low + high) / 2))
            return following, low, high, jnp.abs(following - value), steps + 1

        # The quantile of a constant curve bounds that of any curve on one side of it.
        low, high = (end + temperature * jax.scipy.special.logit(levels) for end in (bottom, top))
        state = jnp.clip(guess, low, high), low, high, 2 * (high - low), jnp.array(0)
        return jax.lax.while_loop(
            lambda s: jnp.any(s[3] > rounding(s[0])) & (s[4] < 250), improve, state
        )[0]

    return in_blocks(solve, jnp.stack([levels, guesses], -1))


@_solve.defjvp
def _solve_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    segments, temperature, _ = primals
    quantiles = stored_for_reverse_mode(with_rule_kept(_solve, *primals))

    def rates(values: Array) -> tuple[Array, Array]:
        _, shift = jax.jvp(
            functools.partial(_soft_cdf, thresholds=values), primals[:2], tangents[:2]
        )
        return shift, _with_density(segments, temperature, values)[1]

    shift, density = in_blocks(rates, quantiles)
    return quantiles, (tangents[2] - shift) * ratio(
        1, jnp.where(density * temperature > 1e-20, density, 0)
    )

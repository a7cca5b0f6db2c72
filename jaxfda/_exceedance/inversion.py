"""Quantiles of one curve's values: its distribution function, inverted.

Derivatives never pass through the sorting, binning or iteration. They come from the implicit
equation F(Q(q)) = q.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.arrays import epsilon
from .._numerics.chunks import in_blocks, kept
from .._numerics.linear import ratio
from .._numerics.ordering import at, bin_sums, count_below, running_sum, shifted
from .._numerics.reductions import greatest, least
from .._numerics.sorting import sort
from .._numerics.staging import everywhere, settled
from .segments import Segments, soft_share_above

_BINS = 512
_HEAVIEST_BIN = 0.1
_SHORT = 1 / 16


def _flat() -> float:
    """A segment that spans less than this share of the curve's range is treated as level."""
    return 32 * epsilon()


def _at_knots(per_segment: Array) -> Array:
    """For each knot, the next segment's value less that of the segment that ends there."""
    return shifted(per_segment, -1, 0) - per_segment


def _in_use(knots: Array, weights: Array, linear: bool) -> tuple[Array, Array, Array]:
    """Which knots the curve spends time at or next to; and its `extent`, more quickly."""
    used = (weights > 0) | (shifted(weights, -1, 0) > 0) if linear else weights > 0
    low, high = least(jnp.where(used, knots, jnp.inf)), greatest(jnp.where(used, knots, -jnp.inf))
    return used, jnp.where(low <= high, low, 0), jnp.where(low <= high, high, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def exact_quantiles(
    knots: Float[Array, " K"], weights: Float[Array, " K"], levels: Float[Array, " m"], linear: bool
) -> Float[Array, " m"]:
    """The density is constant between sorted knots, and changes at each by two slopes."""
    segments = Segments.through(knots, weights, linear)
    used, low, high = _in_use(knots, weights, linear)
    knots = jnp.where(used, knots, high)
    ordered = settled(sort(knots))
    rank = count_below(ordered, knots)

    gaps = shifted(ordered, -1, high) - ordered
    if linear:
        share = weights * ratio(1, weights.sum())
        unit = ratio(1, high - low)
        rise = (segments.end - segments.start) * unit
        level = jnp.abs(rise) < _flat()
        slope = jnp.where(level, 0, share / jnp.where(level, 1, rise))
        # A nearly level segment adds a huge slope and later removes it. Multiples of 1/32 sum
        # exactly, so keeping them apart from the remainders leaves no trace of it.
        coarse = jnp.round(32 * slope) / 32
        halves = jnp.where(level, share / 2, 0)
        terms = [halves + shifted(halves, -1, 0), _at_knots(coarse), _at_knots(slope - coarse)]
        atoms, *changes = bin_sums(rank, terms, bins=len(knots))
        between = jnp.maximum(sum(map(running_sum, changes)), 0) * gaps * unit
    else:
        (atoms,), between = bin_sums(rank, [weights], bins=len(knots)), jnp.zeros_like(gaps)
    cell, progress = _invert(*settled((atoms + between, between)), levels)
    value = jnp.minimum(at(ordered, cell) + progress * at(gaps, cell), at(ordered, cell + 1))
    return jnp.where(levels >= 1, high, value)


def _invert(masses: Array, spread: Array, levels: Array) -> tuple[Array, Array]:
    """The cell that holds each level, and how far through the last `spread` of its mass it lies."""
    cumulative = settled(running_sum(masses))
    target = levels * cumulative[-1]
    # A level that meets the top of an atom belongs to it, however the product rounds.
    cell = count_below(cumulative[:-1], target * (1 - 4 * epsilon()))
    return cell, jnp.clip(1 - ratio(at(cumulative, cell) - target, at(spread, cell), 1), 0, 1)


@exact_quantiles.defjvp
def _exact_tangent(linear: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """A quantile moves as the curve does at that value, slow crossings counting most."""
    knots, weights, _ = primals
    quantiles = kept(exact_quantiles(*primals, linear))
    segments, moved = (
        Segments.through(knots, weights, linear),
        Segments.through(tangents[0], weights, linear),
    )
    (low, high), (bottom, top) = segments.ordered(), jax.lax.stop_gradient(segments.extent())
    scale = jnp.where(top > bottom, top - bottom, 1)
    level = high - low < _flat() * scale
    steepness = jnp.where(level, _flat() * scale, segments.end - segments.start)
    density = weights * ratio(1, weights.sum()) * (scale / jnp.abs(steepness))

    # The curve's motion at a crossing is that at the segment's start, plus a share of the change.
    at_start = density * jnp.where(level, (moved.start + moved.end) / 2, moved.start)
    along = density * (moved.end - moved.start)
    rate = jnp.where(level, 0, 1 / steepness)

    def pull(value: Array) -> Array:
        crosses = (low <= value) & (value <= high)
        progress = jnp.where(crosses, (value - segments.start) * rate, 0)
        return jnp.sum(jnp.where(crosses, at_start, 0) + progress * along)

    def crossing(values: Array) -> Array:
        return jnp.where((low <= values[:, None]) & (values[:, None] <= high), density, 0).sum(-1)

    # Written out in turn, so that reverse mode adds a whole block's terms in one loop.
    pulls = in_blocks(lambda values: jnp.stack([pull(value) for value in values]), quantiles, 8)
    total = in_blocks(crossing, quantiles, 4)
    return quantiles, (pulls + (top - bottom) * tangents[2]) * ratio(1, total)


@jax.custom_jvp
def binned_quantiles(
    knots: Float[Array, " K"], weights: Float[Array, " K"], levels: Float[Array, " m"]
) -> Array:
    """Quantiles of a long linear curve without sorting, from the time it spends in each of 512
    bins.

    A curve that crowds into one bin, by resting at a value or because an outlier stretches its
    range, gets `exact_quantiles` instead.
    """
    _, low, high = _in_use(knots, weights, True)
    width = (high - low) / _BINS
    # Weightless segments are added at the ends, so that every knot has one before and after it.
    extended = settled(jnp.pad(settled(jnp.clip((knots - low) * ratio(1, width), 0, _BINS)), 1))
    before, place, after = extended[:-2], extended[1:-1], extended[2:]
    index = jnp.clip(place.astype(jnp.int32), 0, _BINS - 1)

    def slope(weights: Array, rise: Array) -> Array:
        # A short segment goes whole into one bin, since its steep slope would cancel badly.
        return jnp.where(jnp.abs(rise) < _SHORT, 0, weights / rise)

    change = settled(
        slope(settled(shifted(weights, -1, 0)), after - place) - slope(weights, place - before)
    )
    whole = jnp.where(jnp.abs(place - before) < _SHORT, weights, 0)
    # A change of density counts in every later bin, and in the part of its own that lies above it.
    changes, missed = bin_sums(index, [change, change * (place - index) - whole], bins=_BINS)
    masses = settled(jnp.maximum(running_sum(changes) - missed, 0))
    cell, progress = _invert(masses, masses, levels)
    binned = low + (cell + progress) * width
    resolved = masses.max() <= _HEAVIEST_BIN * weights.sum()
    return jax.lax.cond(
        everywhere(resolved),
        lambda: binned,
        lambda: jnp.where(resolved, binned, exact_quantiles(knots, weights, levels, True)),
    )


@binned_quantiles.defjvp
def _binned_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda *arguments: exact_quantiles(*arguments, True), primals, tangents)


def _soft_cdf(segments: Segments, temperature: Array, thresholds: Array) -> Array:
    above = jnp.sum(
        segments.weights * soft_share_above(segments, thresholds[:, None], temperature), -1
    )
    return 1 - ratio(above, segments.weights.sum())


def _with_density(segments: Segments, temperature: Array, thresholds: Array) -> tuple[Array, Array]:
    return jax.jvp(
        functools.partial(_soft_cdf, segments, temperature),
        (thresholds,),
        (jnp.ones_like(thresholds),),
    )


def smooth_quantiles(
    segments: Segments, temperature: Array, levels: Float[Array, " m"]
) -> Float[Array, " m"]:
    """Quantiles of a soft exceedance. They are infinite at levels 0 and 1."""
    origin = jax.lax.stop_gradient(segments.extent()[0])
    segments = Segments(segments.start - origin, segments.end - origin, segments.weights)
    inside = (levels > 0) & (levels < 1)
    found = origin + _solve(segments, temperature, jnp.where(inside, levels, 0.5))
    return jnp.where(inside, found, jnp.where(levels > 0, jnp.inf, -jnp.inf))


@jax.custom_jvp
def _solve(segments: Segments, temperature: Array, levels: Array) -> Array:
    """Newton's method from a coarse table, bisecting whenever a step fails to halve."""
    bottom, top = segments.extent()
    scale = top - bottom + temperature
    table = jnp.linspace(bottom - 5 * temperature, top + 5 * temperature, 48)
    guesses = jnp.interp(
        levels, in_blocks(functools.partial(_soft_cdf, segments, temperature), table), table
    )

    def solve(block: Array) -> Array:
        levels, guess = block.T

        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            value, low, high, last, steps = state
            cdf, density = _with_density(segments, temperature, value)
            low, high = jnp.where(cdf < levels, value, low), jnp.where(cdf < levels, high, value)
            newton = value + ratio(levels - cdf, density, jnp.inf)
            trusted = (low <= newton) & (newton <= high) & (jnp.abs(newton - value) <= last / 2)
            settled = (jnp.abs(cdf - levels) <= 4 * epsilon()) | (last <= 4 * epsilon() * scale)
            following = jnp.where(settled, value, jnp.where(trusted, newton, (low + high) / 2))
            return following, low, high, jnp.abs(following - value), steps + 1

        # The quantile of a constant curve bounds that of any curve on one side of it.
        low, high = (end + temperature * jax.scipy.special.logit(levels) for end in (bottom, top))
        state = jnp.clip(guess, low, high), low, high, 2 * (high - low), jnp.array(0)
        return jax.lax.while_loop(
            lambda s: (s[3].max() > 4 * epsilon() * scale) & (s[4] < 120), improve, state
        )[0]

    return in_blocks(solve, jnp.stack([levels, guesses], -1))


@_solve.defjvp
def _solve_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    segments, temperature, _ = primals
    quantiles = kept(_solve(*primals))

    def rates(values: Array) -> tuple[Array, Array]:
        _, shift = jax.jvp(
            functools.partial(_soft_cdf, thresholds=values), primals[:2], tangents[:2]
        )
        return shift, _with_density(segments, temperature, values)[1]

    shift, density = in_blocks(rates, quantiles)
    return quantiles, (tangents[2] - shift) * ratio(
        1, jnp.where(density * temperature > 1e-20, density, 0)
    )

"""Exact quantiles of one curve's values: eq. 14 of the exceedance paper.

The density is constant between sorted knots, and changes at each by the slopes of the two segments
that meet there. A quantile's derivatives come from the implicit equation F(Q(q)) = q.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._math.arithmetic import ratio
from .._math.ordering import count_below
from .._runtime.arrays import epsilon
from .._runtime.derivatives import with_rule_kept
from .._runtime.primitives import (
    at,
    bin_sums,
    count_true,
    float_bits,
    materialised,
    running_sum,
    shifted,
    sort,
)
from .segments import Segments


class _Knots(NamedTuple):
    ordered: Float[Array, " K"]
    """With the greatest in place of any that the curve spends no time at or next to."""
    rank: Int[Array, " K"]
    """Where each knot is among them, or the first of its equals."""
    unit: Float[Array, ""]
    """The spread of the bulk of them."""


def _flat() -> float:
    """A segment that spans less than this share of the unit is treated as level."""
    return 32 * epsilon()


def _sorted_knots(knots: Array, weights: Array, linear: bool) -> _Knots:
    used = (weights > 0) | (shifted(weights, -1, 0) > 0) if linear else weights > 0
    ordered = materialised(sort(jnp.where(used, knots, jnp.inf)))
    last = count_true(used) - 1
    rank = jnp.minimum(count_below(ordered, knots), len(knots) - 1)
    ordered = jnp.where(ordered < jnp.inf, ordered, jnp.where(last < 0, 0, at(ordered, last)))
    fixed = jax.lax.stop_gradient(ordered)
    tail = jnp.maximum(last // 16, last > 3)
    # A curve that mostly rests has no bulk, so its gaps' geometric mean stands in. A float's bits
    # are close to its logarithm.
    gaps = jnp.diff(fixed, append=fixed[-1:])
    bits = float_bits(gaps)
    mean = ratio(jnp.sum(bits.astype(gaps.dtype), where=gaps > 0), count_true(gaps > 0))
    typical = jax.lax.bitcast_convert_type(mean.astype(bits.dtype), gaps.dtype)
    unit = jnp.maximum(at(fixed, last - tail) - at(fixed, tail), typical)
    return _Knots(ordered, rank, jnp.where(unit > 0, unit, 1))


def _masses(knots: Array, weights: Array, order: _Knots, linear: bool) -> tuple[Array, Array]:
    """The time at or below each sorted knot's successor but not at it, and the part of that time
    which lies strictly between the two.
    """
    count = len(knots)
    if not linear:
        (atoms,) = bin_sums(order.rank, [weights])
        return running_sum(atoms), jnp.zeros_like(atoms)
    # Shares are scaled up by a power of two, or those of a segment to a wild value would underflow.
    scale = 2.0 ** count.bit_length()
    share = weights * ratio(scale, weights.sum())
    rise = (knots - shifted(knots, 1, knots[0])) * (1 / order.unit)
    level = jnp.abs(rise) < _flat()
    slope = materialised(jnp.where(level, 0, share / jnp.where(level, 1, rise)))
    # A nearly level segment adds a huge slope and later removes it. Multiples of one quantum sum
    # exactly, so keeping them apart from the remainders leaves no trace of it.
    quantum = scale / 32
    coarse = jnp.round(slope * (1 / quantum)) * quantum
    halves = jnp.where(level, share / 2, 0)
    changes = [shifted(part, -1, 0) - part for part in (coarse, slope - coarse)]
    atoms, coarse, fine = bin_sums(order.rank, [halves + shifted(halves, -1, 0), *changes])
    # Summed inwards from both ends, the wide gap before a wild value meets none of the rounding.
    upper = order.ordered >= at(order.ordered, count_true(order.ordered < order.ordered[-1]) // 2)
    fine = jnp.where(upper, -shifted(running_sum(fine, reverse=True), -1, 0), running_sum(fine))
    gaps = jnp.diff(order.ordered, append=order.ordered[-1:]) * (1 / order.unit)
    between = jnp.maximum(running_sum(coarse) + fine, 0) * gaps
    return materialised((running_sum(atoms + between), between))


def quantile_breaks(knots: Array, weights: Array, linear: bool) -> Float[Array, " B"]:
    """The levels between which the quantile function is a straight line."""
    cumulative, between = _masses(knots, weights, _sorted_knots(knots, weights, linear), linear)
    breaks = jnp.concatenate([cumulative - between, cumulative]) if linear else cumulative
    return jnp.clip(ratio(breaks, cumulative[-1]), 0, 1)


def exact_quantiles(
    knots: Float[Array, " K"], weights: Float[Array, " K"], levels: Float[Array, " m"], linear: bool
) -> Float[Array, " m"]:
    return _invert(knots, weights, levels, linear)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _invert(
    knots: Array, weights: Array, levels: Array, linear: bool
) -> tuple[Array, _Knots, Array]:
    """The quantiles, the sorted knots, and whether each quantile lies on an atom."""
    order = _sorted_knots(knots, weights, linear)
    cumulative, between = _masses(knots, weights, order, linear)
    target = levels * cumulative[-1]
    # A level that meets the top of an atom belongs to it, however the product rounds.
    cell = count_below(cumulative[:-1], target * (1 - 4 * epsilon()))
    low, high = at(order.ordered, cell), at(order.ordered, cell + 1)
    progress = 1 - ratio(at(cumulative, cell) - target, at(between, cell), 2)
    value = jnp.minimum(low + jnp.maximum(progress, 0) * (high - low), high)
    return jnp.where(levels >= 1, order.ordered[-1], value), order, progress < 0


@_invert.defjvp
def _invert_tangent(linear: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """A quantile moves as the curve does at that value, slow crossings counting most."""
    knots, weights, _ = primals
    found = quantiles, order, on_atom = with_rule_kept(lambda *x: _invert(*x, linear), *primals)
    order = jax.lax.stop_gradient(order)
    segments, moved = (Segments.through(x, weights, linear) for x in (knots, tangents[0]))
    rise = segments.end - segments.start
    level = jnp.abs(rise) < _flat() * order.unit
    rise = jnp.where(level, _flat() * order.unit, rise)
    density = weights * ratio(1, weights.sum()) * (order.unit / jnp.abs(rise))
    # The curve's motion at a crossing is that at the segment's start, plus a share of the change.
    at_start = density * jnp.where(level, (moved.start + moved.end) / 2, moved.start)
    slope = density * jnp.where(level, 0, 1 / rise) * (moved.end - moved.start)
    ranks = jnp.stack([shifted(order.rank, 1, order.rank[0]) if linear else order.rank, order.rank])
    total, pull = _sum_crossings(
        order.ordered, ranks, quantiles, density, (segments.start, at_start, slope)
    )
    change = (pull + jnp.where(on_atom, 0, order.unit) * tangents[2]) * ratio(1, total)
    return found, (change, *jax.tree.map(jax.custom_derivatives.zero_from_primal, found[1:]))


def _sum_crossings(
    ordered: Float[Array, " K"],
    ranks: Int[Array, "2 K"],
    values: Float[Array, " m"],
    density: Float[Array, " K"],
    line: tuple[Array, Array, Array],
) -> tuple[Array, Array]:
    """Over the segments that reach each value, the sums of their densities and of their lines.

    A line is a start, a height there and a slope. A segment reaches a run of the sorted knots and
    of the gaps between them, which a binary tree covers with at most two nodes of each size. That
    takes K log K steps, like running sums, but adds nothing that must later cancel.
    """
    start, height, slope = line
    fixed, count = jax.lax.stop_gradient(values), len(ordered)
    above = count_below(ordered, fixed)
    # Even places are knots, and odd ones are gaps.
    place = 2 * above - (at(ordered, above) != fixed)
    first, stop = 2 * ranks.min(0), 2 * ranks.max(0) + 1

    def add(sums: tuple[Array, Array], depth: Array) -> tuple[tuple[Array, Array], None]:
        def anchor(node: Array) -> Array:
            return at(ordered, (node << depth) // 2)

        def gathered(terms: Array) -> Array:
            return at(
                jax.ops.segment_sum(jnp.where(taken, terms, 0).ravel(), nodes.ravel(), 2 * count),
                holder,
            )

        ends = jnp.stack([-(-first >> depth), stop >> depth])
        taken = (ends % 2 == 1) & (ends[:1] < ends[1:])
        nodes, holder = jnp.where(taken, ends - jnp.array([[0], [1]]), 0), place >> depth
        heights = height[None] + slope[None] * jnp.where(taken, anchor(nodes) - start[None], 0)
        pull = gathered(heights) + gathered(slope[None]) * (values - anchor(holder))
        return (sums[0] + gathered(density[None]), sums[1] + pull), None

    depths = jnp.arange((2 * count).bit_length(), dtype=jnp.int32)
    return jax.lax.scan(add, (jnp.zeros_like(values), jnp.zeros_like(values)), depths)[0]

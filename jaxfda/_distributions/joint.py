"""The time that several curves spend above their levels at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_finite, as_positive, check_size
from .._checks.messages import missing, warn
from .._checks.types import Numbers
from .._data.curves import Curves, as_curves, in_order_of
from .._math.arithmetic import ratio
from .._math.ordering import bisect, latest, positions
from .._runtime.arrays import as_working, to_jax
from .._runtime.chunks import BLOCK, in_blocks, map_rows
from .._runtime.precise import Precise
from .._runtime.primitives import at, running_count, shifted, sort
from .._runtime.sizes import pad
from .transform import Timeline, step_halves, timeline


def joint_exceedance(
    curves: Sequence[Curves],
    thresholds: Sequence[Numbers],
    *,
    temperature: Numbers | None = None,
    interpolation: str = "linear",
) -> Float[Array, "n *m"]:
    """The share of time that several curves are all at or above their levels.

    That is |{t: Y₁(t) ≥ u₁, Y₂(t) ≥ u₂, …}| / |{t observed}|.
    Curves pair by id, or by position if they have none, and may have their own reading times. Only
    time at which all of them are observed counts.

    Args:
        curves: One batch of n curves for each variable.
        thresholds: A threshold for each variable, or m of them for each.
        temperature: If given, each indicator becomes a sigmoid as in `soft_exceedance`. A number,
            or one for each variable.
        interpolation: As in `exceedance`.

    Returns:
        `(n,)`, or `(n, m)` for m sets of thresholds.

    Examples:
        >>> rising, falling = fda.Curves.from_grid([0, 4]), fda.Curves.from_grid([4, 0])
        >>> fda.joint_exceedance([rising, falling], [1, 1]).tolist()
        [0.5]
    """
    if isinstance(curves, Curves) or not curves or len(curves) != len(thresholds):
        raise ValueError(
            "`curves` and `thresholds` must be lists with one entry for each variable."
        )
    first, *others = (as_curves(batch) for batch in curves)
    if any(len(batch) != len(first) or batch.time_unit != first.time_unit for batch in others):
        raise ValueError(
            "Every batch in `curves` must hold as many curves, in the same unit of time."
        )
    if len({batch.cut for batch in curves if batch.cut}) > 1:
        raise ValueError("Every batch in `curves` must have the same `period` and `between`.")
    curves = [first, *in_order_of(first, others, "The batches in `curves`")]
    given = [as_finite(u, "thresholds") for u in thresholds]
    shape = np.broadcast_shapes(*(u.shape for u in given))
    check_size((len(first), *shape), "The result", "Ask about fewer thresholds at once.")
    scale = None if temperature is None else as_working(as_positive(temperature, "temperature"))
    if scale is not None and scale.shape not in ((), (len(curves),)):
        raise ValueError("`temperature` must be a number, or one for each batch in `curves`.")
    rows = [timeline(batch, interpolation) for batch in curves]
    cost = sum(row.law.width for row in rows) * min(len(rows) * math.prod(shape), BLOCK)
    cost *= 1 if scale is None else 32
    repeats = -(-math.prod(shape) // BLOCK)
    shares = map_rows(_joint, rows, list(map(as_working, given)), scale, cost=cost, repeats=repeats)
    empty = np.concatenate([missing(row.duration) for row in rows])
    if len(apart := np.setdiff1d(missing(shares), empty)):
        warn(
            f"The joint exceedance is NaN for {first.labels.name(apart)}: the variables share no "
            "observed time."
        )
    return to_jax(shares)


class _Pieces(NamedTuple):
    """A curve's segments of positive length, in time order, followed by empty ones."""

    begin: Precise
    length: Array
    start: Array
    end: Array


def _pieces(row: Timeline) -> _Pieces:
    segments, times = jax.tree.map(jnp.nan_to_num, row.law.segments()), row.sampling.times
    if row.law.linear:
        begin = times[shifted(latest(row.sampling.present), 1, 0)]
    else:
        # Readings at one moment follow each other through its time.
        index = jnp.arange(len(segments.weights))
        repeats = row.sampling.present & ~row.sampling.distinct()
        earlier = running_count(repeats)
        earlier -= at(earlier, jax.lax.cummax(jnp.where(row.sampling.distinct(), index, 0)))
        begin = times + (earlier * segments.weights - step_halves(row.sampling)[0])
    order = positions(segments.weights > 0)
    pieces = _Pieces(begin.map(jnp.nan_to_num), segments.weights, segments.start, segments.end)
    return jax.tree.map(lambda x: at(pad(x, len(x) + 1, 0), order), pieces)


def _overlap(pieces: list[_Pieces], owner: int) -> tuple[Array, Array, Array]:
    """The intervals, one piece of each variable wide, that begin where a piece of `owner` does.

    Every such interval begins with some variable's piece, so no merged timeline is needed. Gives
    their lengths, and each variable's values at their starts and ends.
    """
    begin = pieces[owner].begin
    found = []
    for index, other in enumerate(pieces):

        def begun(k: Array, other: _Pieces = other) -> Array:
            return (at(other.length, k) > 0) & (other.begin.at(k) - begin <= 0)

        size = len(other.length)
        count = jnp.arange(size) + 1 if index == owner else bisect(begun, size, begin.shape)
        piece = jax.tree.map(lambda x, count=count: at(x, count - 1), other)
        elapsed = begin - piece.begin
        # An interval that begins with several pieces belongs to the first of their variables.
        usable = (count > 0) & ((elapsed > 0) | (index >= owner))
        found.append((piece, elapsed, jnp.where(usable, jnp.maximum(piece.length - elapsed, 0), 0)))
    length = functools.reduce(jnp.minimum, (remaining for _, _, remaining in found))

    def values(offset: Any) -> Array:
        shares = [(p, jnp.clip(ratio(elapsed + offset, p.length), 0, 1)) for p, elapsed, _ in found]
        lines = [jnp.where(x < 1, p.start + x * (p.end - p.start), p.end) for p, x in shares]
        return jnp.stack(lines)

    return length, values(0), values(length)


def _joint(rows: list[Timeline], levels: list[Array], temperature: Array | None) -> Array:
    thresholds = jnp.stack(jnp.broadcast_arrays(*levels), -1)
    pieces = [_pieces(row) for row in rows]
    overlaps = zip(*(_overlap(pieces, owner) for owner in range(len(rows))), strict=True)
    length, start, end = (jnp.concatenate(parts, -1) for parts in overlaps)

    def share(levels: Array) -> Array:
        a, b = start - levels[:, None], end - levels[:, None]
        if temperature is None:
            inside = _all_above(a, b)
        else:
            inside = _all_softly_above(*(x / temperature.reshape(-1, 1) for x in (a, b)))
        return jnp.where(
            jnp.isnan(levels).any(), jnp.nan, ratio(jnp.sum(length * inside), length.sum(), jnp.nan)
        )

    shares = in_blocks(jax.vmap(share), thresholds.reshape(-1, len(rows))).reshape(
        thresholds.shape[:-1]
    )
    return jnp.where(jnp.isnan(sum(row.duration for row in rows)), jnp.nan, shares)


def _all_above(a: Float[Array, "variables cells"], b: Float[Array, "variables cells"]) -> Array:
    """The share of each cell over which every line from a to b is at or above 0."""
    crosses = (a < 0) != (b < 0)
    crossing = jnp.where(crosses, a / jnp.where(crosses, a - b, 1), 1)
    first, last = jnp.where(a < 0, crossing, 0).max(0), jnp.where(b < 0, crossing, 1).min(0)
    return jnp.where(last > first, last - first, 0)


def _all_softly_above(
    a: Float[Array, "variables cells"], b: Float[Array, "variables cells"]
) -> Array:
    """The mean product of sigmoids, by Gauss–Legendre rules on panels that crowd round each
    crossing.
    """
    marks = jnp.array([-16.0, -7.0, -2.5, 0.0, 2.5, 7.0, 16.0])[:, None, None]
    cuts = (
        jnp.clip(jnp.nan_to_num((marks - a[None]) / (b - a)[None]), 0, 1).reshape(-1, a.shape[1]).T
    )
    edges = jnp.pad(
        sort(jax.lax.stop_gradient(cuts)), ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1))
    )
    nodes, weights = (x[None, None] for x in np.polynomial.legendre.leggauss(5))
    widths = jnp.diff(edges)[..., None]
    where = edges[:, :-1, None] + widths * (nodes + 1) / 2
    product = jax.nn.sigmoid(a[..., None, None] + (b - a)[..., None, None] * where[None]).prod(0)
    return jnp.sum(product * widths * weights / 2, (1, 2))

"""Find a curve's nearest training curves, and weigh them."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.arrays import AnyArray, epsilon, is_concrete, on_cpu, take_rows
from .._numerics.checks import flagged
from .._numerics.chunks import in_blocks
from .._numerics.kernels import Kernel
from .._numerics.linear import contract, ratio
from .._numerics.ordering import at, kth_bounds, pick
from .._numerics.records import Record
from .._numerics.staging import everywhere, settled, shortcut
from .._numerics.tracing import Traced
from .metrics import squared_distances

Pairwise = Callable[[Array, Array], Array]


class Screen(NamedTuple):
    """Many coordinates, laid out for a matrix product to rule out the curves that are far."""

    rows: Float[Array, "n d"]
    squares: Float[Array, " n"]


class Points(NamedTuple):
    """Curves as a regression sees them, with the curve on the last axis."""

    coordinates: Float[Array, "d *n"]
    scores: Float[Array, "q *n"]
    size: Float[Array, "*n"]
    """The largest reading, which sets the scores' rounding error."""
    values: Float[Array, "N *n"] | None
    """Kept only for users' own functions."""
    screen: Screen | None

    def take(self, index: Array) -> "Points":
        return jax.tree.map(lambda leaf: at(leaf, index), self._replace(screen=None))


class Training(NamedTuple):
    """Curves that are NaN, and any added as padding, have zero weight."""

    points: Points
    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    groups: Int[Array, " n"]
    resolution: Float[Array, " q"]
    """The rounding error of the scores of a curve of size 1."""
    size: Float[Array, ""]
    """That of a typical curve."""


class Geometry(Record):
    """How far apart two curves are, and in which direction. None means the built-in way."""

    metric: Traced | None
    locating: Traced | None

    @property
    def needs_values(self) -> bool:
        return self.metric is not None or self.locating is not None

    def squared_distances(self, points: Points, query: Points) -> Float[Array, " n"]:
        if self.metric is None:
            return squared_distances(points.coordinates, query.coordinates)
        return _against(self.metric, points, query).reshape(-1) ** 2

    def offsets(self, points: Points, query: Points) -> Float[Array, "q n"]:
        if self.locating is None:
            return points.scores - query.scores[:, None]
        offsets = _against(self.locating, points, query)
        return offsets.reshape(len(offsets), -1).T


class Neighbourhood(NamedTuple):
    squared: Float[Array, " k"]
    """Squared distances; infinite for a slot that holds no curve."""
    offsets: Float[Array, "q k"]
    y: Float[Array, " k"]
    weights: Float[Array, " k"]
    resolution: Float[Array, " q"]
    """Offsets that vary by less than this are only rounding."""
    whole: Bool[Array, ""]
    """False if so many curves are tied that they did not all fit."""


def neighbourhood(
    geometry: Geometry,
    training: Training,
    query: Points,
    usable: Bool[Array, " n"],
    count: Array | int,
    capacity: int,
) -> Neighbourhood:
    """At least the `count` nearest usable curves, in `capacity` slots; every curve if that many
    fit.
    """
    points, y, weights = training.points, training.y, training.weights
    resolution = training.resolution * jnp.maximum(query.size, training.size)
    if points.screen is not None and 2 * capacity < len(y):
        index, found, squared = _screened(points.screen, query.coordinates, usable, count, capacity)
    else:
        squared = settled(jnp.where(usable, geometry.squared_distances(points, query), jnp.inf))
        if capacity >= len(y):
            return Neighbourhood(
                squared,
                geometry.offsets(points, query),
                y,
                jnp.where(usable, weights, 0),
                resolution,
                jnp.array(True),
            )
        index, found = _within(squared, kth_bounds(squared, count, capacity - 1)[1], capacity)
        squared = at(squared, index)
    held = index < len(y)
    squared, weights = jnp.where(held, squared, jnp.inf), jnp.where(held, at(weights, index), 0)
    offsets = geometry.offsets(points.take(index), query)
    return Neighbourhood(
        *settled((squared, offsets, at(y, index), weights)), resolution, found <= capacity
    )


def _within(squared: Array, bound: Array, capacity: int) -> tuple[Array, Array]:
    return pick(squared <= bound * (1 + _tie()), capacity)


def _screened(
    screen: Screen, query: Float[Array, " d"], usable: Array, count: Array | int, capacity: int
) -> tuple[Array, Array, Array]:
    """The curves that may be among the nearest, how many there are, and their squared distances.

    |a|² + |b|² − 2ab is quick but cancels, so it only brackets each distance. The curves that it
    cannot rule out are then measured by differences.
    """
    (rows, squares), fixed = jax.lax.stop_gradient((screen, query))
    size = squares + jnp.sum(fixed**2)
    rough = jnp.where(usable, size - 2 * contract("d,nd->n", fixed, rows), jnp.inf)
    slack = (4 * len(query) ** 0.5 + 8) * epsilon() * size
    at_most = settled(jnp.abs(rough + slack))
    # Half of the spare slots are left for curves that the slack lets in.
    bound = kth_bounds(at_most, count, (count + capacity) // 2)[1]
    index, found = _within(at_most - 2 * slack, bound, capacity)

    def measure(some: Array) -> Array:
        return jnp.sum((jnp.take(screen.rows, some, 0, mode="clip") - query[None]) ** 2, -1)

    return (
        index,
        found,
        in_blocks(measure, index, max(2**11 // len(query), 1) if on_cpu() else capacity),
    )


def weigh(
    near: Neighbourhood, squared_radius: Float[Array, ""], kernel: Kernel, by_rank: bool
) -> Float[Array, " k"]:
    """Kernel weights, all zero if no curve is near.

    If the radius is the distance to a neighbour and none is closer, as among duplicates, those at
    the radius share the weight equally: the limit of a radius that shrinks to theirs.
    """
    present = near.weights > 0
    relative = jnp.where(present, near.squared, 0) * ratio(1, squared_radius)
    weights = kernel.of_square(relative)
    if kernel.compact:  # A weight that is only rounding could otherwise decide a slope.
        weights = jnp.where(relative < 1 - _tie(), weights, 0)
    nearest = near.squared.min()
    if by_rank:
        tied = near.squared <= squared_radius * (1 + _tie())
        weights = jnp.where(
            (nearest < squared_radius * (1 - _tie()))
            | ((squared_radius > 0) & (not kernel.compact)),
            weights,
            tied,
        )
    else:
        weights = jnp.where(nearest < squared_radius * kernel.core**2, weights, 0)
    return weights * near.weights


def _tie() -> float:
    """Squared distances closer than this share are equal but for rounding."""
    return epsilon() ** 0.6


def _against(function: Traced, points: Points, query: Points) -> Array:
    assert points.values is not None and query.values is not None
    return _pairs(function, points.values, query.values)


def _plain_pairs(function: Traced, values: Float[Array, "N n"], query: Float[Array, " N"]) -> Array:
    return jax.vmap(function, (1, None))(values, query)


_pairs = eqx.filter_custom_jvp(_plain_pairs)


@_pairs.def_jvp
def _pairs_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Where a user's function has no derivative, as a root has none at zero, it gets zero.

    Masking would not do, since 0 × NaN is NaN. Such a pair is computed on a stand-in instead.
    """
    fixed = jax.lax.stop_gradient(primals)
    probe = jax.tree.map(jnp.ones_like, tangents)
    result, change = eqx.filter_jvp(_plain_pairs, fixed, probe)
    smooth = jnp.isfinite(change).reshape(len(change), -1).all(1)

    def masked(function: Traced, values: Array, query: Array) -> Array:
        stand_in = values[:, jnp.argmax(smooth), None]
        found = _plain_pairs(function, jnp.where(smooth[None], values, stand_in), query)
        return jnp.where(smooth.reshape(-1, *[1] * (found.ndim - 1)), found, result)

    return eqx.filter_jvp(masked, primals, tangents)


def with_room(
    compute: Callable[[PyTree, int], tuple[Array, ...]], rows: PyTree, capacity: int, size: int
) -> tuple[AnyArray, ...]:
    """`compute(rows, capacity)`, done again with a slot for every curve where ties overflowed."""
    *found, whole = compute(rows, capacity)
    if capacity == size:
        return tuple(found)
    if not is_concrete(whole):
        return shortcut(
            everywhere(whole), lambda: tuple(found), lambda: compute(rows, size)[:-1], len(whole)
        )
    if len(tied := flagged(~np.asarray(whole))):
        found = [np.array(part) for part in found]
        for part, again in zip(found, compute(take_rows(rows, tied), size), strict=False):
            part[tied] = again
    return tuple(found)


def search_cost(training: Training) -> int:
    """A user's functions take every pair of curves whole. The built-in ones add up as they go."""
    points, size = training.points, len(training.y)
    if points.values is not None:
        return size * (1 + len(points.values) // 8)
    # A matrix product needs a few dozen curves at a time, however many it compares them with.
    return size if points.screen is None else min(size, 2**13)

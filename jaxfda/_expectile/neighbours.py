"""Find a curve's nearest training curves, and weigh them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import epsilon
from .._numerics.kernels import Kernel
from .._numerics.linear import ratio
from .._numerics.ordering import at, kth_bounds, positions, tally
from .._numerics.records import Record
from .._numerics.staging import settled
from .metrics import squared_distances

Pairwise = Callable[[Array, Array], Array]


class Points(NamedTuple):
    """Curves as a regression sees them, with the curve on the last axis."""

    coordinates: Float[Array, "d *n"]
    scores: Float[Array, "q *n"]
    values: Float[Array, "N *n"] | None
    """Kept only for users' own functions."""

    def take(self, index: Array) -> "Points":
        return jax.tree.map(lambda leaf: at(leaf, index), self)


class Training(NamedTuple):
    """Curves that are NaN, and any added as padding, have zero weight."""

    points: Points
    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    groups: Int[Array, " n"]
    resolution: Float[Array, " q"]


class Geometry(Record):
    """How far apart two curves are, and in which direction. None means the built-in way."""

    metric: Pairwise | None
    locating: Pairwise | None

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
    squared = settled(
        jnp.where(usable, geometry.squared_distances(training.points, query), jnp.inf)
    )
    points, y, weights, whole = training.points, training.y, training.weights, jnp.array(True)
    if capacity < len(y):
        near = squared <= kth_bounds(squared, count, capacity - 1)[1] * (1 + _tie())
        index = positions(near, capacity)
        usable, whole = index < len(y), tally(near) <= capacity
        squared, y, weights = (at(x, index) for x in (squared, y, weights))
        points, squared = points.take(index), jnp.where(usable, squared, jnp.inf)
    offsets = geometry.offsets(points, query)
    return Neighbourhood(*settled((squared, offsets, y, jnp.where(usable, weights, 0))), whole)


def weigh(
    near: Neighbourhood, squared_radius: Float[Array, "*c"], kernel: Kernel, by_rank: bool
) -> Float[Array, "*c k"]:
    """Kernel weights, all zero if no curve is near.

    If the radius is the distance to a neighbour and none is closer, as among duplicates, those at
    the radius share the weight equally: the limit of a radius that shrinks to theirs.
    """
    squared_radius = squared_radius[..., None]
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


def guard(prediction: Array, near: Neighbourhood, weights: Float[Array, "*c k"]) -> Array:
    """Keep a prediction within half their range of the responses that it was made from."""
    low, high = (
        jnp.where(weights > 0, near.y, jnp.inf).min(-1),
        jnp.where(weights > 0, near.y, -jnp.inf).max(-1),
    )
    low, high = jnp.where(low <= high, low, 0), jnp.where(low <= high, high, 0)
    low, high = low - (high - low) / 2, high + (high - low) / 2
    return jnp.where(prediction < low, low, jnp.where(prediction > high, high, prediction))


def _tie() -> float:
    """Squared distances closer than this share are equal but for rounding."""
    return epsilon() ** 0.6


def _against(function: Pairwise, points: Points, query: Points) -> Array:
    assert points.values is not None and query.values is not None
    return jnp.asarray(jax.vmap(function, (1, None))(points.values, query.values), float)

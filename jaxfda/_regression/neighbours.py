"""Find a curve's nearest training curves, and weigh them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from .._math.arithmetic import ratio
from .._math.kernels import Kernel
from .._math.selection import pick, radius_holding
from .._runtime.arrays import Tree, epsilon, take_rows
from .._runtime.chunks import redo_where
from .._runtime.compiling import compiled
from .._runtime.primitives import at, materialised
from .._runtime.sizes import standard_size
from .._runtime.tracing import Traced
from .metrics import Embedding, squared_distances

Pairwise = Callable[[Array, Array], Array]


class Points(NamedTuple):
    """Curves as a regression sees them, with the curve on the last axis."""

    coordinates: Float[Array, "d *n"]
    scores: Float[Array, "q *n"]
    size: Float[Array, "*n"]
    """The largest reading, which sets the scores' rounding error."""
    values: Float[Array, "N *n"] | None
    """Kept only for users' own functions."""

    def at(self, index: Array) -> "Points":
        return jax.tree.map(lambda leaf: at(leaf, index), self)


class Geometry(eqx.Module):
    """d and α of eq. 6: how far apart two curves are, and in which direction."""

    embedding: Embedding
    metric: Traced | None
    """The user's d, in place of the embedding's."""
    locating: Traced | None
    """The user's α, in place of the embedding's scores."""

    @property
    def slopes(self) -> int:
        return self.embedding.axes.shape[1] if self.locating is None else self.locating.shapes.size

    def points(self, values: Float[Array, "*n N"]) -> Points:
        return _points(values, self)

    def squared_distances(self, points: Points, query: Points) -> Float[Array, " n"]:
        if self.metric is None:
            return squared_distances(points.coordinates, query.coordinates)
        return _pairs(self.metric, points.values, query.values).reshape(-1) ** 2

    def offsets(self, points: Points, query: Points) -> Float[Array, "q n"]:
        if self.locating is None:
            return points.scores - query.scores[:, None]
        return _pairs(self.locating, points.values, query.values).reshape(-1, self.slopes).T

    def resolution(self, size: Array) -> Float[Array, " q"]:
        """The rounding error of the offsets between curves whose largest reading is `size`."""
        return self.embedding.resolution * size if self.locating is None else jnp.zeros(self.slopes)


@compiled
def _points(values: Array, geometry: Geometry) -> Points:
    own_functions = geometry.metric is not None or geometry.locating is not None
    return Points(
        geometry.embedding.coordinates(values).T,
        geometry.embedding.scores(values).T,
        jax.lax.stop_gradient(jnp.abs(values).max(-1)),
        values.T if own_functions else None,
    )


class Training(NamedTuple):
    geometry: Geometry
    points: Points
    y: Float[Array, " n"]
    typical_size: Float[Array, ""]
    """The median of `points.size`."""

    @property
    def search_cost(self) -> int:
        """A user's functions take each pair of curves whole; built-in ones add up as they go."""
        values = self.points.values
        return len(self.y) * (1 if values is None else 1 + len(values) // 8)


class Neighbourhood(NamedTuple):
    squared: Float[Array, " k"]
    """Squared distances; infinite for a slot that holds no curve."""
    offsets: Float[Array, "q k"]
    y: Float[Array, " k"]
    weights: Float[Array, " k"]
    resolution: Float[Array, " q"]
    """Offsets that vary by less than this are only rounding."""
    overflowed: Bool[Array, ""]
    """Whether so many curves are tied that they did not all fit."""

    def with_squares(self) -> "Neighbourhood":
        """With the square of each offset as one more, for a local quadratic."""
        offsets = jnp.where(self.weights[None] > 0, self.offsets, 0)
        unit = ratio(1, jax.lax.stop_gradient(jnp.abs(offsets).max(1)))
        return self._replace(
            offsets=jnp.vstack([offsets, (offsets * unit[:, None]) ** 2]),
            resolution=jnp.concatenate([self.resolution, 2 * self.resolution * unit]),
        )


def neighbourhood(
    training: Training, query: Points, weights: Float[Array, " n"], count: Any, slots: int
) -> Neighbourhood:
    """At least the `count` nearest curves of any weight, in so many `slots`; or else all."""
    geometry, points, y, typical_size = training
    squared = jnp.where(weights > 0, geometry.squared_distances(points, query), jnp.inf)
    squared, overflowed = materialised(squared), jnp.array(False)
    if slots < len(y):
        bound = radius_holding(squared, count, slots - 1)
        index, found = pick(squared <= bound * (1 + _tie()), slots)
        filled, overflowed = index < len(y), found > slots
        squared = jnp.where(filled, at(squared, index), jnp.inf)
        points = points.at(index)
        y = at(y, index)
        weights = jnp.where(filled, at(weights, index), 0)
    columns = materialised((squared, geometry.offsets(points, query), y, weights))
    return Neighbourhood(
        *columns, geometry.resolution(jnp.maximum(query.size, typical_size)), overflowed
    )


def kernel_weights(
    near: Neighbourhood, squared_radius: Float[Array, ""], kernel: Kernel, by_rank: bool
) -> Float[Array, " k"]:
    """K(d/λ) of eq. 6, times the curves' own weights; all zero if no curve is near.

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
        closer = nearest < squared_radius * (1 - _tie())
        weights = jnp.where(closer | ((squared_radius > 0) & (not kernel.compact)), weights, tied)
    else:
        weights = jnp.where(nearest < squared_radius * kernel.core**2, weights, 0)
    return weights * near.weights


def _tie() -> float:
    """Squared distances closer than this share are equal but for rounding."""
    return epsilon() ** 0.6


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


def slots_for(neighbours: int, size: int, kernel: Kernel) -> int:
    """Slots for so many neighbours out of `size` curves. A kernel with no edge weighs them all."""
    # The spare eighth lets the search over all curves stop early.
    return min(standard_size(neighbours) * 9 // 8, size) if neighbours and kernel.compact else size


def with_room(
    compute: Callable[[PyTree, int], tuple[Tree, Array]], rows: PyTree, slots: int, size: int
) -> Tree:
    """`compute(rows, slots)`, done again with a slot for every curve where ties overflowed."""
    found, overflowed = compute(rows, slots)
    if slots == size:
        return found
    return redo_where(
        overflowed, lambda tied: compute(take_rows(rows, tied, len(overflowed)), size)[0], found
    )

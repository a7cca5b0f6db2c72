"""Distances between curves. Each is Euclidean in coordinates that are linear in the curve."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._checks.arguments import as_count, check_size
from .._checks.messages import has_nan
from .._data.alignment import align, align_new, common_grid
from .._data.curves import Curves, as_curves
from .._math.arithmetic import contract, extent, nearest_zero, ratio, root, weighted_mean
from .._math.components import principal_axes
from .._runtime.arrays import AnyArray, epsilon, held_constant, on_cpu, to_jax
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled
from .._runtime.precise import Precise
from .._runtime.primitives import materialised
from .._runtime.sizes import pad, padded_length
from .splines import derivative_basis

_MOST_COMPONENTS = 2**12


class Embedding(NamedTuple):
    """A metric as learnt from training curves."""

    origin: Float[Array, " N"]
    transform: Float[Array, " N"] | Float[Array, "N d"]
    """Takes a centred curve to its coordinates: a weight for each time, or a matrix."""
    axes: Float[Array, "N q"]
    """Takes a centred curve to its principal scores."""
    resolution: Float[Array, " q"]
    """The rounding error of those scores, for a curve whose largest reading is 1."""

    def coordinates(self, values: Float[Array, "... N"]) -> Float[Array, "... d"]:
        return _apply(values - jnp.broadcast_to(self.origin, values.shape), self.transform)

    def scores(self, values: Float[Array, "... N"]) -> Float[Array, "... q"]:
        return _apply(values - jnp.broadcast_to(self.origin, values.shape), self.axes)


class Metric(eqx.Module):
    """A distance between curves on a common grid."""

    @abc.abstractmethod
    def learn(
        self,
        times: Float[Array, " N"],
        values: Float[Array, "n N"],
        used: Bool[Array, " n"],
        axes: int,
    ) -> tuple[Array, Array]:
        """An `Embedding`'s `transform` and `axes`. Padding repeats the last of the `times`."""

    def width(self, values: Float[AnyArray, "n N"]) -> int:
        """How many readings to pad these curves to."""
        return padded_length(values, 1)

    def distances(self, training: Curves, curves: Curves | None = None) -> Float[Array, "n k"]:
        """The distance from each training curve to each of `curves`, by default the same ones.

        Args:
            training: The curves from which any basis is learnt.
            curves: Others, over the same times.

        Returns:
            A row for each training curve.
        """
        training = as_curves(training, "training")
        curves = training if curves is None else as_curves(curves)
        shape = len(training), len(curves)
        check_size(shape, "The distance matrix", "Compare a part of the curves at a time.")
        grid = common_grid(training)
        rows, columns = align(training, grid), align_new(curves, grid)
        rows, columns = (pad(x, self.width(rows), 0, axis=1) for x in (rows, columns))
        embedding = learn_embedding(self, grid, rows, ~has_nan(rows), 0)
        cost = len(columns)
        points = _points(columns, embedding)
        return to_jax(map_rows(_distances_to, rows, embedding, points, cost=cost, repeats=8))


class L2Metric(Metric):
    """The root of the integrated squared difference, by the trapezoid rule."""

    def learn(self, times: Array, values: Array, used: Array, axes: int) -> tuple[Array, Array]:
        roots = _quadrature_roots(times, ends=0.5)
        return roots, _axes(roots, _centred(values, used), axes)


class PCAMetric(Metric):
    """The L² distance within the leading principal components of the training curves.

    Attributes:
        components: How many components count.
        centre: Whether they are those of the covariance. False takes those of the raw second
            moments and weighs the ends of the grid fully, as R's fda.usc does; its distances are
            these divided by the root of the grid's spacing.
    """

    components: int = eqx.field(
        static=True, default=3, converter=lambda x: as_count(x, "components", 1, _MOST_COMPONENTS)
    )
    centre: bool = eqx.field(static=True, default=True)

    def learn(self, times: Array, values: Array, used: Array, axes: int) -> tuple[Array, Array]:
        data = _centred(values, used) if self.centre else values * used[:, None]
        roots = _quadrature_roots(times, ends=0.5 if self.centre else 1)
        leading = _axes(roots, data, max(axes, self.components))
        return leading[:, : self.components], leading[:, :axes]


class DerivativeMetric(Metric):
    """The L² distance between derivatives, which ignores polynomials of lower degree.

    Curves are fitted by splines. Each mode of the fit is then shrunk by the share of its variance
    over the training curves that is noise, so the roughest modes count only if they hold signal.

    Attributes:
        order: Which derivative, from 1 to 3.
        knots: The most interior knots to use. A short grid gets fewer.
    """

    order: int = eqx.field(static=True, default=2, converter=lambda x: as_count(x, "order", 1, 3))
    knots: int = eqx.field(static=True, default=20, converter=lambda x: as_count(x, "knots"))

    def width(self, values: AnyArray) -> int:
        """The splines depend on how many readings there are, so none are added."""
        if values.shape[1] < self.order + 3:
            raise ValueError(
                f"A derivative of order {self.order} needs curves of at least {self.order + 3} "
                "readings."
            )
        return values.shape[1]

    def learn(self, times: Array, values: Array, used: Array, axes: int) -> tuple[Array, Array]:
        knots = max(min(self.knots, 2 * len(times) // 3 - self.order - 3), 0)
        modes, roughness = derivative_basis(times, self.order, knots)
        freedom = len(times) - modes.shape[1]
        centred = _centred(values, used)
        amplitudes = _apply(centred, modes)
        noise = ratio(jnp.sum((centred - _apply(amplitudes, modes.T)) ** 2), freedom)
        variance = jnp.sum(amplitudes**2, 0)
        # A mode of pure noise exceeds its expected variance by four standard errors too rarely to
        # matter.
        signal = variance > noise * (1 + 4 * jnp.sqrt(2 / jnp.maximum(used.sum() - 1, 1)))
        transform = modes * (roughness * jnp.where(signal, 1 - ratio(noise, variance), 0))[None]
        return transform, _axes(transform, centred, axes)


def learn_embedding(
    metric: Metric, grid: Precise, values: Array, used: Array, axes: int
) -> Embedding:
    """Learn a metric from the rows of `values` that are used."""
    if grid.shape[0] < 2:
        raise ValueError("`curves` need at least two readings each to have distances.")
    times = pad(held_constant(grid - grid[0]), values.shape[1])
    return _embedding(metric, times, values, used, axes=axes)


@compiled
def _embedding(metric: Metric, times: Array, values: Array, used: Array, *, axes: int) -> Embedding:
    values = jnp.where(used[:, None], values, 0)
    transform, directions = metric.learn(times, values, used, axes)
    lengths = jnp.linalg.norm(jax.lax.stop_gradient(directions), axis=0)
    origin = nearest_zero(*extent(values, used))
    return Embedding(origin, transform, directions, 4 * epsilon() * lengths)


def squared_distances(points: Float[Array, "d n"], query: Float[Array, " d"]) -> Float[Array, " n"]:
    """By differences rather than a Gram matrix, so that duplicates are at distance zero."""

    if not on_cpu():
        return jnp.sum((points - query[:, None]) ** 2, 0)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add(total: Array, some: tuple[Array, Array]) -> tuple[Array, None]:
        terms = ((row - x) ** 2 for row, x in zip(*materialised(some), strict=True))
        return materialised(sum(terms, total)), None

    # A few coordinates make one fused loop over the points, where a sum would store every term.
    size = min(len(query), 8)
    groups = (
        pad(x, len(x) + -len(x) % size, 0).reshape(-1, size, *x.shape[1:]) for x in (points, query)
    )
    return jax.lax.scan(add, jnp.zeros(points.shape[1]), tuple(groups))[0]


@compiled
def _points(values: Array, embedding: Embedding) -> Float[Array, "d n"]:
    return embedding.coordinates(values).T


def _distances_to(values: Array, embedding: Embedding, points: Array) -> Array:
    return root(squared_distances(points, embedding.coordinates(values)))


def _quadrature_roots(times: Array, ends: float) -> Array:
    """The roots of the trapezoid rule's weights, with each end weighing so many steps."""
    steps = jnp.diff(times)
    before, after = jnp.pad(steps, (1, 0)), jnp.pad(steps, (0, 1))
    index = jnp.arange(len(times))
    at_end = (index == 0) | (index == jnp.argmax(times))
    return jnp.sqrt((before + after) * jnp.where(at_end, ends, 0.5))


def _apply(values: Array, transform: Array) -> Array:
    if transform.ndim == 1:
        return values * jnp.broadcast_to(transform, values.shape)
    return contract("...i,ij->...j", values, transform)


def _centred(values: Array, used: Array) -> Array:
    return jnp.where(used[:, None], values - weighted_mean(values, used * 1.0)[None], 0)


def _axes(transform: Array, data: Array, count: int) -> Array:
    if count == 0:
        return jnp.zeros((len(transform), 0))
    axes = principal_axes(_apply(data, transform), count)
    return transform[:, None] * axes if transform.ndim == 1 else _apply(transform, axes)

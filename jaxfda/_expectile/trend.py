"""Kernel estimates of a trend over space."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._curves.curves import Curves
from .._curves.pairing import (
    covariate_columns,
    in_curve_order,
    labels_of,
    or_labels_of,
    with_rows_of,
)
from .._curves.tables import as_table
from .._numerics.arrays import AnyArray, eagerly, is_concrete, namespace, to_jax, view
from .._numerics.checks import (
    as_finite,
    as_positive,
    as_weights,
    is_table,
    listing,
    missing,
    one_or_each,
    require,
    warn,
    without_infinity,
)
from .._numerics.chunks import map_chunks
from .._numerics.kernels import Kernel, as_kernel
from .._numerics.labels import Labels
from .._numerics.linear import contract, extent, nearest_zero, ratio, root, weighted_mean
from .._numerics.padding import blanked, bucket, has_nan, pad, padded_length
from .._numerics.precise import Precise
from .._numerics.search import MeanError, robust_deviation, scan_then_minimise, scored_rows
from .._numerics.staging import compiled
from .._numerics.tuning import Tuned, trimmed

_EARTH_RADIUS_KM = 6371.0088


class Space(NamedTuple):
    kernel: Kernel
    great_circle: bool

    def weights(
        self, queries: Precise, sites: Precise, bandwidth: Array, usable: Array
    ) -> Float[Array, "k S"]:
        count = sites.shape[1]
        steps = [sites[None, :, j] - queries[:, j, None] for j in range(count)]
        if not self.great_circle:
            scale = jnp.broadcast_to(1 / bandwidth, count)
            return self.kernel.product([step * scale[j] for j, step in enumerate(steps)], usable)
        north, east = (jnp.sin(jnp.radians(step) / 2) ** 2 for step in steps)
        here, there = (jnp.cos(jnp.radians(x.parts[0][:, 0])) for x in (queries, sites))
        haversine = jnp.minimum(north + here[:, None] * there[None] * east, 1 - 1e-7)
        return self.kernel.product(
            [2 * _EARTH_RADIUS_KM * jnp.arcsin(root(haversine)) / bandwidth], usable
        )


class _Totals(NamedTuple):
    """Rows summed over each distinct site, so that many days at few sites cost little."""

    sites: Precise
    weight: Float[Array, " S"]
    rows: Float[Array, " S"]
    total: Float[Array, "S m"]
    """Of weighted deviations from `origin`."""
    origin: Float[Array, " m"]


class _Rows(NamedTuple):
    site: Int[Array, " n"]
    values: Float[Array, "n *m"]
    weights: Float[Array, " n"]


class SpatialTrend(eqx.Module):
    """The result of `spatial_trend`.

    Attributes:
        bandwidth: One for each coordinate, or a number of kilometres for great-circle distances.
        tuning: The search that chose it, or None if it was given.
    """

    bandwidth: Float[Array, "*d"]
    tuning: Tuned | None
    rows: _Rows
    totals: _Totals
    space: Space = eqx.field(static=True)
    coordinates: tuple[str, ...] = eqx.field(static=True)

    def predict(self, sites: Any) -> Float[Array, "k *m"]:
        """The trend at each site, `(k, d)`. It is NaN, with a warning, where no site has any
        weight.
        """
        count = self.totals.sites.shape[1]
        array = as_sites(self.in_own_columns(sites), self.space, count)
        trend = self.at(Precise.of(array))
        if len(rows := missing(trend)):
            warn(
                f"The trend is NaN at {listing(rows, 'row')} of `sites`: no training site is "
                "within the bandwidth."
            )
        return trend

    @property
    def cv_error(self) -> Float[Array, ""]:
        """The mean squared error of predicting each row from the others, differentiable in the
        bandwidth.
        """
        return _cv_error(self.rows, self.totals, self.bandwidth, space=self.space)

    def at(self, sites: Precise) -> Array:
        shape = self.rows.values.shape[1:]
        return map_chunks(
            _trend,
            sites,
            self.totals,
            self.bandwidth,
            cost=len(self.totals.weight) + self.totals.origin.size,
            space=self.space,
            shape=shape,
        )

    def residuals(self) -> Array:
        """The training rows, padding included, less the trend."""
        return _subtract(self.rows, self.at(self.totals.sites))

    def reweighted(self, weights: Array) -> "SpatialTrend":
        rows = self.rows._replace(weights=weights)
        return dataclasses.replace(self, rows=rows, totals=_total(rows, self.totals.sites))

    def in_own_columns(self, sites: Any) -> Any:
        """A table of new sites, with its coordinates in the order that the trend was given them."""
        if not (self.coordinates and is_table(sites)):
            return sites
        table = as_table(sites, "sites", self.coordinates)
        if absent := [name for name in self.coordinates if name not in table.columns]:
            raise ValueError(
                f"`sites` has no {listing(absent, 'column')}, which the trend was fitted on."
            )
        others = [name for name in table.columns if name not in self.coordinates]
        return table.select(*self.coordinates, *others).to_native()

    def __repr__(self) -> str:
        return f"SpatialTrend(bandwidth {self.bandwidth})"


def spatial_trend(
    sites: Any,
    values: Any,
    bandwidth: Any = None,
    *,
    kernel: str = "gaussian",
    distance: str = "euclidean",
    weights: Any = None,
) -> SpatialTrend:
    """The Nadaraya–Watson trend of numbers, or of rows of numbers, over space.

    Args:
        sites: `(n, d)` coordinates. A site may have many rows, such as one for each day.
        values: `(n,)` or `(n, m)`. A row with a NaN is left out.
        bandwidth: A number, or one for each coordinate. By default it minimises the error of
            predicting each row from the other rows, those at its own site included.
        kernel: As in `smooth`.
        distance: `"euclidean"` multiplies a kernel for each coordinate. `"great_circle"` takes
            latitude and longitude in degrees, and one bandwidth in kilometres.
        weights: A non-negative weight for each row.

    Examples:
        >>> trend = fda.spatial_trend([[0, 0], [2, 0]], [10, 20], bandwidth=1)
        >>> print(trend.predict([[0, 0], [1, 5]]))
        [11.192 15.   ]
    """
    space = as_space(kernel, distance)
    given, sites = sites, as_sites(sites, space)
    labels = or_labels_of(labels_of(given, len(sites)), values)
    weights = with_rows_of(weights, labels, "weights")
    values = without_infinity(with_rows_of(values, labels, "values"), "values")
    if values.ndim not in (1, 2) or len(values) != len(sites):
        raise ValueError(
            f"`values` must have a row for each of the {len(sites)} sites, but has shape "
            f"{values.shape}."
        )
    if len(missing(values)) == len(values):
        raise ValueError("Every row of `values` has a NaN, so there is no trend.")
    size = padded_length(values, 0)
    weights = pad(as_weights(weights, len(sites), "row"), size, 0)
    return fit_trend(
        sites,
        to_jax(pad(values, size, 0)),
        weights,
        bandwidth,
        space,
        coordinate_names(given, labels),
    )


def as_space(kernel: str, distance: str) -> Space:
    if distance not in ("euclidean", "great_circle"):
        raise ValueError(
            f"The distance between sites must be 'euclidean' or 'great_circle', not {distance!r}."
        )
    return Space(as_kernel(kernel), distance == "great_circle")


def as_sites(sites: Any, space: Space, count: int | None = None) -> Float[AnyArray, "n d"]:
    array = as_finite(sites, "sites")
    count = 2 if space.great_circle else count
    if array.ndim < 2:
        array = array.reshape(-1, 1) if count in (None, 1) else array[None]
    if array.ndim != 2 or array.size == 0 or array.shape[1] != (count or array.shape[1]):
        raise ValueError(f"`sites` must have shape (n, {count or 'd'}), not {array.shape}.")
    if space.great_circle:
        return require(
            array,
            lambda x: abs(x) <= np.array([90, 360]),
            "sites",
            "latitude then longitude, in degrees",
        )
    return array


def coordinate_names(sites: Any, labels: Labels) -> tuple[str, ...]:
    names = covariate_columns(as_table(sites, "sites"), labels) if is_table(sites) else []
    return tuple(names) if all(isinstance(name, str) for name in names) else ()


def sites_of(curves: Curves, sites: Any, space: Space, count: int | None = None) -> AnyArray:
    """`as_sites`, with a row for each curve and in their order."""
    sites = as_sites(in_curve_order(sites, curves.labels, "sites"), space, count)
    if len(sites) != len(curves):
        raise ValueError(
            f"`sites` must have a row for each of the {len(curves)} curves, but has {len(sites)}."
        )
    return sites


def fit_trend(
    sites: AnyArray,
    values: Array,
    weights: AnyArray,
    bandwidth: Any,
    space: Space,
    names: tuple[str, ...],
) -> SpatialTrend:
    """`spatial_trend` for checked arrays. `values` and `weights` may be padded beyond the sites."""
    if is_concrete(sites):
        distinct, index = np.unique(np.asarray(sites), axis=0, return_inverse=True)
        distinct = pad(distinct, bucket(len(distinct)))
    else:
        distinct, index = sites, np.arange(len(sites))
    rows = _Rows(
        to_jax(pad(index.reshape(-1), len(values), 0)),
        *blanked((values, weights), has_nan(values), len(values)),
    )
    totals = _total(rows, Precise.of(distinct))
    tuning = None
    if bandwidth is None:
        tuning = trimmed(_tune(rows, totals, space=space))
        bandwidth = tuning.value
    count = 1 if space.great_circle else sites.shape[1]
    bandwidth = one_or_each(as_positive(bandwidth, "bandwidth"), count, "bandwidth", "coordinate")
    with eagerly(bandwidth):
        bandwidth = (
            bandwidth.reshape(())
            if space.great_circle
            else namespace(view(bandwidth)).broadcast_to(bandwidth, count)
        )
    return SpatialTrend(to_jax(bandwidth), tuning, rows, totals, space, names)


@compiled
def _total(rows: _Rows, sites: Precise) -> _Totals:
    values = rows.values.reshape(len(rows.site), -1)
    origin = nearest_zero(*extent(values, rows.weights > 0))
    terms = rows.weights, (rows.weights > 0) * 1.0, rows.weights[:, None] * (values - origin[None])
    weight, count, total = (jax.ops.segment_sum(x, rows.site, sites.shape[0]) for x in terms)
    return _Totals(sites, weight, count, total, origin)


@compiled
def _subtract(rows: _Rows, trend: Array) -> Array:
    return rows.values - jnp.nan_to_num(trend)[rows.site]


def _trend(
    sites: Precise, totals: _Totals, bandwidth: Array, *, space: Space, shape: tuple[int, ...]
) -> Array:
    weight, total = _sums(space.weights(sites, totals.sites, bandwidth, totals.weight > 0), totals)
    return (totals.origin[None] + ratio(total, weight[:, None], jnp.nan)).reshape(-1, *shape)


def _sums(kernel: Array, totals: _Totals) -> tuple[Array, Array]:
    sums = contract("ks,sm->km", kernel, jnp.column_stack([totals.weight, totals.total]))
    return sums[:, 0], sums[:, 1:]


def _elsewhere(
    index: Array, totals: _Totals, bandwidth: Array, *, space: Space
) -> tuple[Array, Array]:
    """Sums over the other sites, on the scale on which a site's own remaining rows weigh 1."""
    own = index[:, None] == jnp.arange(len(totals.weight))[None]
    usable = jnp.where(own, totals.rows > 1, totals.weight > 0)
    return _sums(
        jnp.where(own, 0, space.weights(totals.sites[index], totals.sites, bandwidth, usable)),
        totals,
    )


@compiled
def _cv_error(rows: _Rows, totals: _Totals, bandwidth: Array, *, space: Space) -> Array:
    size = len(totals.weight)
    scored, _ = scored_rows(list(totals.sites.parts[0].T), totals.weight > 0)
    weight, total = map_chunks(_elsewhere, scored, totals, bandwidth, cost=size // 2, space=space)
    slot = jnp.full(size, -1).at[scored].set(np.arange(len(scored)))[rows.site]
    deviations = rows.values.reshape(len(slot), -1) - totals.origin[None]
    shared = totals.rows[rows.site] > 1
    weight = weight[slot] + jnp.where(shared, totals.weight[rows.site] - rows.weights, 0)
    total = total[slot] + jnp.where(
        shared[:, None], totals.total[rows.site] - rows.weights[:, None] * deviations, 0
    )
    # A row with no neighbour is charged the error of the overall mean.
    fitted = jnp.where(
        weight[:, None] > 0,
        total * ratio(1, weight)[:, None],
        weighted_mean(deviations, rows.weights)[None],
    )
    errors = jnp.mean((deviations - fitted) ** 2, 1)
    return weighted_mean(errors, jnp.where(slot >= 0, rows.weights, 0))


@compiled
def _tune(rows: _Rows, totals: _Totals, *, space: Space) -> Tuned:
    rows, totals = jax.lax.stop_gradient((rows, totals))
    used = (totals.weight > 0) * 1.0
    origin = Precise((nearest_zero(*extent(totals.sites.parts[0], used > 0))[None],))
    spread = robust_deviation(totals.sites - origin, used)
    if space.great_circle:
        spread = _EARTH_RADIUS_KM * jnp.radians(jnp.linalg.norm(spread))
    unit = jnp.where(spread > 0, spread, 1) / space.kernel.deviation
    # Rows share their sites' sums, so the error is taken whole, as that of a single row.
    loss = MeanError(_whole_error, jnp.ones(1), (rows, totals), 1, (("space", space),))
    return scan_then_minimise(loss, unit / (2 * used.sum()), 8 * unit, kinked=space.kernel.compact)


def _whole_error(
    one: Array, bandwidth: Array, rows: _Rows, totals: _Totals, *, space: Space
) -> tuple[Array, Array]:
    return one * _cv_error(rows, totals, bandwidth, space=space), one

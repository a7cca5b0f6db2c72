"""Kernel estimates of a trend over space."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks.arguments import as_bandwidths, as_weights, without_infinity
from .._checks.messages import has_nan, listing, missing, warn
from .._checks.types import Frame, Numbers
from .._data.labels import Labels, group_codes
from .._data.pairing import labels_of, or_labels_of, with_rows_of
from .._data.sample import Sample, evenly_through
from .._math.arithmetic import contract, extent, nearest_zero, ratio, weighted_mean
from .._math.search import SearchRange, robust_deviation, scan_then_minimise, summed_over_rows
from .._math.tuning import Tuned, trimmed
from .._runtime.arrays import AnyArray, as_working, held_constant, known, to_jax
from .._runtime.chunks import map_chunks
from .._runtime.compiling import compiled, compiled_if_traced
from .._runtime.precise import Precise
from .._runtime.sizes import pad, padded_length, standard_size
from .sites import EARTH_RADIUS_KM, SpatialKernel, coordinate_names, in_column_order


class _Totals(NamedTuple):
    """Rows summed over each distinct site, so that many days at few sites cost little."""

    sites: Precise
    weight: Float[Array, " S"]
    rows: Float[Array, " S"]
    total: Float[Array, "S m"]
    """Of weighted deviations from `origin`."""
    origin: Float[Array, " m"]
    scored: Int[Array, " k"]
    """The sites whose rows cross-validation holds out."""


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
    spatial: SpatialKernel = eqx.field(static=True)
    coordinates: tuple[str, ...] = eqx.field(static=True)

    def predict(self, sites: Numbers | Frame) -> Float[Array, "k *m"]:
        """The trend at each site, `(k, d)`; NaN, with a warning, where no site has any weight."""
        trend = self.at(self.read_sites(sites))
        if len(rows := missing(trend)):
            warn(
                f"The trend is NaN at {listing(rows, 'row')} of `sites`: no training site is "
                "within the bandwidth."
            )
        return to_jax(trend)

    @property
    def cv_error(self) -> Float[Array, ""]:
        """The mean squared error of predicting each row from the others, differentiable in the
        bandwidth.
        """
        return to_jax(_cv_error(self.rows, self.totals, self.bandwidth, spatial=self.spatial))

    def at(self, sites: Precise) -> Array:
        shape = self.rows.values.shape[1:]
        cost, shared = (
            len(self.totals.weight) + self.totals.origin.size,
            (self.totals, self.bandwidth),
        )
        return map_chunks(_trend, sites, *shared, cost=cost, spatial=self.spatial, shape=shape)

    def residuals(self) -> Array:
        """The training rows, padding included, less the trend."""
        return _subtract(self.rows, self.at(self.totals.sites))

    def reweighted(self, weights: Array) -> "SpatialTrend":
        rows = self.rows._replace(weights=weights)
        return dataclasses.replace(self, rows=rows, totals=_total(rows, self.totals.sites))

    def read_sites(self, sites: Any, labels: Labels | None = None) -> Precise:
        """New sites; if `labels` are given, one for each of those curves."""
        sites, count = in_column_order(sites, self.coordinates), self.totals.sites.shape[1]
        if labels is None:
            return Precise.of(self.spatial.as_sites(sites, count))
        return Precise.of(self.spatial.paired_sites(sites, labels, count))

    def __repr__(self) -> str:
        return f"SpatialTrend(bandwidth {self.bandwidth})"


def spatial_trend(
    sites: Numbers | Frame,
    values: Numbers,
    bandwidth: Numbers | None = None,
    *,
    kernel: str = "gaussian",
    distance: str = "euclidean",
    weights: Numbers | None = None,
) -> SpatialTrend:
    """The Nadaraya–Watson trend of numbers, or of rows of numbers, over space.

    The trend at s is Σᵢ wᵢ K((sᵢ − s)/h) yᵢ / Σᵢ wᵢ K((sᵢ − s)/h).

    Args:
        sites: `(n, d)` coordinates. A site may have many rows, such as one for each day.
        values: `(n,)` or `(n, m)`. A row with a NaN is left out.
        bandwidth: A number, or one for each coordinate. By default it minimises the error of
            predicting each row from the other rows, those at its own site included.
        kernel: As in `smooth`.
        distance: `"euclidean"` multiplies a kernel for each coordinate. `"great_circle"` takes
            latitude and longitude in degrees, and one bandwidth in kilometres.
        weights: A non-negative weight for each row.

    Returns:
        The trend, for `predict` and `cv_error`.

    Examples:
        >>> trend = fda.spatial_trend([[0, 0], [2, 0]], [10, 20], bandwidth=1)
        >>> print(trend.predict([[0, 0], [1, 5]]))
        [11.192 15.   ]
    """
    spatial = SpatialKernel.of(kernel, distance)
    places = spatial.as_sites(sites)
    labels = or_labels_of(labels_of(sites, len(places)), values)
    array = without_infinity(with_rows_of(values, labels, "values"), "values")
    if array.ndim not in (1, 2) or len(array) != len(places):
        raise ValueError(
            f"`values` must have a row for each of the {len(places)} sites, but has shape "
            f"{array.shape}."
        )
    if len(missing(array)) == len(array):
        raise ValueError("Every row of `values` has a NaN, so there is no trend.")
    shares = as_weights(with_rows_of(weights, labels, "weights"), len(places), "row")
    sample = Sample(shares, group_codes(None, len(array)), ~has_nan(array), ()).padded(
        padded_length(array, 0)
    )
    array, shares = sample.fitted_to(as_working(array)), sample.fitted_to(shares)
    return fit_trend(places, array, shares, bandwidth, spatial, coordinate_names(sites, labels))


def fit_trend(
    sites: AnyArray,
    values: Array,
    weights: AnyArray,
    bandwidth: Any,
    spatial: SpatialKernel,
    names: tuple[str, ...],
) -> SpatialTrend:
    """`spatial_trend` for checked arrays. `values` and `weights` may be padded beyond the sites."""
    distinct, index = sites, np.arange(len(sites))
    if (places := known(sites)) is not None:
        distinct, index = np.unique(places, axis=0, return_inverse=True)
        distinct = pad(distinct, standard_size(len(distinct)))
    rows = _Rows(as_working(pad(index.reshape(-1), len(values), 0)), values, weights)
    totals, tuning = _total(rows, Precise.of(distinct)), None
    if bandwidth is None:
        tuning = trimmed(_tune(*held_constant((rows, totals)), spatial=spatial))
        bandwidth = tuning.value
    count = 1 if spatial.great_circle else sites.shape[1]
    bandwidth = as_bandwidths(bandwidth, count, "coordinate", scalar=spatial.great_circle)
    return SpatialTrend(to_jax(bandwidth), tuning, rows, totals, spatial, names)


@compiled
def _total(rows: _Rows, sites: Precise) -> _Totals:
    values = rows.values.reshape(len(rows.site), -1)
    origin = nearest_zero(*extent(values, rows.weights > 0))
    terms = rows.weights, (rows.weights > 0) * 1.0, rows.weights[:, None] * (values - origin[None])
    weight, count, total = (jax.ops.segment_sum(x, rows.site, sites.shape[0]) for x in terms)
    scored, _ = evenly_through(list(sites.parts[0].T), weight > 0)
    return _Totals(sites, weight, count, total, origin, scored)


@compiled
def _subtract(rows: _Rows, trend: Array) -> Array:
    return rows.values - jnp.nan_to_num(trend)[rows.site]


def _trend(
    sites: Precise,
    totals: _Totals,
    bandwidth: Array,
    *,
    spatial: SpatialKernel,
    shape: tuple[int, ...],
) -> Array:
    weight, total = _sums(
        spatial.weights(sites, totals.sites, bandwidth, totals.weight > 0), totals
    )
    return (totals.origin[None] + ratio(total, weight[:, None], jnp.nan)).reshape(-1, *shape)


def _sums(kernel: Array, totals: _Totals) -> tuple[Array, Array]:
    sums = contract("ks,sm->km", kernel, jnp.column_stack([totals.weight, totals.total]))
    return sums[:, 0], sums[:, 1:]


def _elsewhere(
    index: Array, totals: _Totals, bandwidth: Array, *, spatial: SpatialKernel
) -> tuple[Array, Array]:
    """Sums over the other sites, on the scale on which a site's own remaining rows weigh 1."""
    own = index[:, None] == jnp.arange(len(totals.weight))[None]
    usable = jnp.where(own, totals.rows > 1, totals.weight > 0)
    return _sums(
        jnp.where(own, 0, spatial.weights(totals.sites[index], totals.sites, bandwidth, usable)),
        totals,
    )


@compiled
def _cv_error(rows: _Rows, totals: _Totals, bandwidth: Array, *, spatial: SpatialKernel) -> Array:
    error, weight = _held_out_errors(totals.scored[None], bandwidth, rows, totals, spatial=spatial)
    return error[0] / weight[0]


def _held_out_errors(
    sites: Int[Array, "1 k"],
    bandwidth: Array,
    rows: _Rows,
    totals: _Totals,
    *,
    spatial: SpatialKernel,
) -> tuple[Float[Array, " 1"], Float[Array, " 1"]]:
    """The summed error of predicting each row at some sites from all other rows, and its weight."""
    size, scored = len(totals.weight), sites[0]
    weight, total = map_chunks(
        _elsewhere, scored, totals, bandwidth, cost=2 * size, spatial=spatial
    )
    slot = jnp.full(size, -1).at[scored].set(np.arange(len(scored)))[rows.site]
    deviations = rows.values.reshape(len(slot), -1) - totals.origin[None]
    shared = totals.rows[rows.site] > 1
    weight = weight[slot] + jnp.where(shared, totals.weight[rows.site] - rows.weights, 0)
    total = total[slot] + jnp.where(
        shared[:, None], totals.total[rows.site] - rows.weights[:, None] * deviations, 0
    )
    # A row with no neighbour is charged the error of the overall mean.
    mean = weighted_mean(deviations, rows.weights)[None]
    fitted = jnp.where(weight[:, None] > 0, total * ratio(1, weight)[:, None], mean)
    errors = jnp.mean((deviations - fitted) ** 2, 1)
    weights = jnp.where(slot >= 0, rows.weights, 0)
    return jnp.sum(weights * errors, keepdims=True), weights.sum(keepdims=True)


@compiled_if_traced
def _tune(rows: _Rows, totals: _Totals, *, spatial: SpatialKernel) -> Tuned:
    # Each part of the sites takes a pass over all rows, so there are only enough to share out.
    pairs = len(totals.scored) * len(totals.weight)
    parts = totals.scored.reshape(math.gcd(len(totals.scored), 4) if pairs >= 2**19 else 1, -1)
    cost = pairs // len(parts)
    error = summed_over_rows(_held_out_errors, parts, rows, totals, cost=cost, spatial=spatial)
    return scan_then_minimise(
        error, _search_range(totals, spatial=spatial), kinked=spatial.kernel.compact
    )


@compiled
def _search_range(totals: _Totals, *, spatial: SpatialKernel) -> SearchRange:
    used = (totals.weight > 0) * 1.0
    origin = Precise((nearest_zero(*extent(totals.sites.parts[0], used > 0))[None],))
    spread = robust_deviation(totals.sites - origin, used)
    if spatial.great_circle:
        spread = EARTH_RADIUS_KM * jnp.radians(jnp.linalg.norm(spread))
    unit = jnp.where(spread > 0, spread, 1) / spatial.kernel.deviation
    return SearchRange.of(unit / (2 * used.sum()), 8 * unit)

"""Places in space, and kernels over them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_finite, is_table, require
from .._checks.messages import listing
from .._data.labels import Labels
from .._data.pairing import covariate_columns, in_curve_order
from .._data.tables import as_table
from .._math.arithmetic import root
from .._math.kernels import Kernel, as_kernel
from .._runtime.arrays import AnyArray
from .._runtime.precise import Precise

EARTH_RADIUS_KM = 6371.0088


class SpatialKernel(NamedTuple):
    kernel: Kernel
    great_circle: bool

    @staticmethod
    def of(kernel: str, distance: str) -> "SpatialKernel":
        if distance not in ("euclidean", "great_circle"):
            raise ValueError(
                "The distance between sites must be 'euclidean' or 'great_circle', not "
                f"{distance!r}."
            )
        return SpatialKernel(as_kernel(kernel), distance == "great_circle")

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
            [2 * EARTH_RADIUS_KM * jnp.arcsin(root(haversine)) / bandwidth], usable
        )

    def as_sites(self, sites: Any, count: int | None = None) -> Float[AnyArray, "n d"]:
        array = as_finite(sites, "sites")
        count = 2 if self.great_circle else count
        if array.ndim < 2:
            array = array.reshape(-1, 1) if count in (None, 1) else array[None]
        if array.ndim != 2 or array.size == 0 or array.shape[1] != (count or array.shape[1]):
            raise ValueError(f"`sites` must have shape (n, {count or 'd'}), not {array.shape}.")
        if self.great_circle:
            rule = "latitude then longitude, in degrees"
            return require(array, lambda x: abs(x) <= np.array([[90, 360]]), "sites", rule)
        return array

    def paired_sites(self, sites: Any, labels: Labels, count: int | None = None) -> AnyArray:
        """`as_sites`, with a row for each curve and in their order."""
        array = self.as_sites(in_curve_order(sites, labels, "sites"), count)
        if len(array) != len(labels):
            raise ValueError(
                f"`sites` must have a row for each of the {len(labels)} curves, but has "
                f"{len(array)}."
            )
        return array


def coordinate_names(sites: Any, labels: Labels) -> tuple[str, ...]:
    names = covariate_columns(as_table(sites, "sites"), labels) if is_table(sites) else []
    return tuple(names) if all(isinstance(name, str) for name in names) else ()


def in_column_order(sites: Any, names: tuple[str, ...]) -> Any:
    """A table of new sites, with its coordinates in the order that a trend was given them."""
    if not (names and is_table(sites)):
        return sites
    table = as_table(sites, "sites", names)
    if absent := [name for name in names if name not in table.columns]:
        raise ValueError(
            f"`sites` has no {listing(absent, 'column')}, which the trend was fitted on."
        )
    return table.select(*names, *(x for x in table.columns if x not in names)).to_native()

"""Apply a function of curves to every cell of a field, a block of cells at a time."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_numbers, check_resolved
from .._checks.messages import flagged
from .._checks.types import Duration, Numbers
from .._runtime.arrays import float_type
from .._runtime.batches import over_rows
from .._runtime.tracing import NOT_TRACEABLE, Snapshot, Traced
from .curves import Curves
from .fields import Axis, as_index, with_whole_series
from .labels import Labels
from .records import from_cells
from .times import as_unit

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


def map_cells(
    function: Callable[[Curves], Any],
    array: "DataArray",
    *,
    time: str = "time",
    period: str | None = None,
    between: tuple[str, str] | None = None,
    dims: Sequence[str] | Mapping[str, Numbers] | None = None,
    max_gap: Duration | None = None,
    time_unit: str | None = None,
) -> "DataArray | Dataset":
    """A function of one cell's `Curves`, for every cell of an xarray field.

    Each cell gets what `Curves.from_xarray` would make of it alone, and one with no readings gives
    NaN. The function is compiled, so it must compute with jaxfda and `jax.numpy`, as under `vmap`.
    A Dask array gives a lazy result, which streams by chunks or runs on a cluster.

    Args:
        function: Gives an array, or a dict of arrays, or a result such as `Spells`.
        array: The field. Its dates may be in any of cftime's calendars.
        time: The name of the dimension of time.
        period: As in `Curves.from_frame`.
        between: As in `Curves.from_frame`.
        dims: Names for the result's own axes, or a dict of their coordinates. A first axis with an
            entry for each period needs none: it is `period`. A first axis of one is dropped.
        max_gap: As in `Curves.from_grid`, but one for all cells.
        time_unit: As in `Curves.from_grid`.

    Returns:
        A `DataArray`, or a `Dataset` for several results, with the field's other coordinates.

    Examples:
        >>> import xarray as xr
        >>> days = xr.date_range("2001-01-01", "2002-12-31")
        >>> field = xr.DataArray(np.outer(days.month, [1, 2]), {"time": days, "site": ["a", "b"]})
        >>> def count(years):
        ...     return fda.exceedance(years, interpolation="step").time_above(12)
        >>> hot = fda.map_cells(count, field, period="year")
        >>> hot.dims, hot.values.tolist()
        (('site', 'period'), [[31.0, 31.0], [214.0, 214.0]])
    """
    axis = Axis.of(array, time, period, between, as_unit(time_unit))
    if (np.diff(axis.clock.times) < 0).any():
        array = array.isel({time: np.argsort(axis.clock.times, kind="stable")})
        axis = Axis.of(array, time, period, between, as_unit(time_unit))
    import xarray as xr

    job = _Job(function, axis, max_gap, float_type(), uuid.uuid4().hex)
    shapes, coordinates = _name_axes(job.complete.shapes, axis, dims)
    if clash := {name for axes in shapes.values() for name in axes} & {*array.dims} - {time}:
        raise ValueError(f"`array` already has the dimension {clash.pop()!r}. Rename it.")
    apply: Any = functools.partial(job, shapes=[tuple(x.values()) for x in shapes.values()])
    if array.chunks is not None:
        # A lazy result must not depend on what the function's variables hold by the time it runs.
        apply, array, _ = Snapshot(apply), with_whole_series(array, time), job.incomplete
    results = xr.apply_ufunc(
        apply,
        array,
        input_core_dims=[[time]],
        output_core_dims=[list(axes) for axes in shapes.values()],
        exclude_dims={time},
        dask="parallelized",
        output_dtypes=[job.precision] * len(shapes),
        dask_gufunc_kwargs={"output_sizes": {k: n for x in shapes.values() for k, n in x.items()}},
        keep_attrs=True,
    )
    results = [x.drop_attrs(deep=False) for x in (results if len(shapes) > 1 else [results])]
    found = results[0] if "" in shapes else xr.Dataset(dict(zip(shapes, results, strict=True)))
    return found.assign_coords({k: x for k, x in coordinates.items() if k in found.dims})


@dataclasses.dataclass(frozen=True)
class _Job:
    function: Callable[[Curves], Any]
    axis: Axis
    max_gap: Any
    precision: np.dtype
    token: str
    """Tells Dask that this is not some other job."""

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot travel, so each worker makes its own."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def complete(self) -> Traced:
        """For cells with every reading, which all have the same sampling."""
        model, pieces = self._curves(np.zeros(len(self.axis.clock.times))), self.axis.pieces

        def curves(series: Array) -> Curves:
            values = series[None] if pieces is None else pieces.values(series[None])
            return dataclasses.replace(model, values=values)

        return self._traced(curves)

    @functools.cached_property
    def incomplete(self) -> Traced:
        return self._traced(self._curves)

    def _curves(self, series: Any) -> Curves:
        return Curves(**from_cells(series[None], self.axis, Labels.of(None, 1), self.max_gap))

    def _traced(self, curves: Callable[[Array], Curves]) -> Traced:
        def apply(series: Float[Array, " T"]) -> dict[str, Array]:
            return _by_name(self.function(curves(series)))

        try:
            return Traced.of(apply, np.zeros(len(self.axis.clock.times), self.precision))
        except NOT_TRACEABLE as error:
            raise TypeError(
                "`function` is compiled for all cells at once, so it cannot give their numbers to "
                "NumPy, `float` or `if`. Use `jax.numpy`; or loop over `Curves.from_xarray(array)`."
            ) from error

    def __call__(self, block: np.ndarray, *, shapes: list[tuple[int, ...]]) -> Any:
        with jax.enable_x64(self.precision.itemsize == 8):
            rows = as_numbers(block, "array").reshape(-1, block.shape[-1])
            results = [np.full((len(rows), *x), np.nan, self.precision) for x in shapes]
            for program, cells in _by_completeness(rows):
                chosen = rows if len(cells) == len(rows) else rows.T.take(cells, 1).T
                found = over_rows(getattr(self, program), chosen.astype(self.precision, copy=False))
                for whole, name in zip(results, sorted(found), strict=True):
                    whole[cells] = np.asarray(found[name]).reshape(-1, *whole.shape[1:])
        results = [x.reshape(block.shape[:-1] + x.shape[1:]) for x in results]
        return tuple(results) if len(results) > 1 else results[0]


def _by_completeness(rows: Float[np.ndarray, "cells T"]) -> list[tuple[str, np.ndarray]]:
    """The cells with every reading, and those with only some, once all are checked."""
    with np.errstate(over="ignore", invalid="ignore"):
        complete = np.isfinite(rows.sum(1))
    if not complete.all() and np.isinf(rows).any():
        raise ValueError("`array` holds infinity. Mark a missing reading with NaN.")
    masked = ~complete if complete.all() else np.isnan(rows).all(1)
    check_resolved(rows, "array", lambda _: "some cells")
    kinds = {"complete": complete, "incomplete": ~complete & ~masked}
    return [(name, flagged(cells)) for name, cells in kinds.items() if cells.any()]


def _by_name(result: Any) -> dict[str, Array]:
    """A result's arrays, as floats. Curves stand for their values, and a lone array is unnamed."""
    leaves = jax.tree.leaves_with_path(result, lambda node: isinstance(node, Curves))
    if not leaves:
        raise TypeError(f"`function` must return an array or a dict of arrays, not {result!r}.")
    return {
        jax.tree_util.keystr(path, simple=True, separator="_"): jnp.asarray(
            leaf.values if isinstance(leaf, Curves) else leaf, float_type()
        )
        for path, leaf in leaves
    }


def _name_axes(
    results: dict[str, Any], axis: Axis, dims: Any
) -> tuple[dict[str, dict[str, int]], dict[str, Any]]:
    """Each result's dimensions with their sizes; and the coordinates of those that have some."""
    names = [dims] if isinstance(dims, str) else list(dims or ())
    coordinates = dict(dims) if isinstance(dims, Mapping) else {}
    count = None
    # Names for every axis say that none is the periods, however long it is.
    if axis.pieces is not None and (
        not names or len(names) < max(x.ndim for x in results.values())
    ):
        count, coordinates["period"] = len(axis.pieces.dates), as_index(axis.pieces.dates)
    shapes = {}
    for key, result in sorted(results.items()):
        sizes, axes = list(result.shape), {}
        if sizes[:1] == [count]:
            axes["period"] = sizes.pop(0)
        elif sizes[:1] == [1] and len(sizes) != len(names):
            sizes.pop(0)
        if names and len(sizes) > len(names):
            raise ValueError(
                f"`dims` names {len(names)} axes, but a result has shape {result.shape}."
            )
        own = names or [f"{key}_dim_{k}".lstrip("_") for k in range(len(sizes))]
        shapes[key] = axes | dict(zip(own, sizes, strict=False))
    return shapes, coordinates

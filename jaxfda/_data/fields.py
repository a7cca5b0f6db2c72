"""Read the time axis and the cells of an xarray field."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._checks.arguments import as_utc_array
from .._checks.messages import flagged, listing
from .calendars import Cut
from .labels import Labels
from .pairing import is_xarray
from .periods import Pieces
from .times import Clock, as_local_dates, as_times, microseconds_in, zone_name, zone_of

_BYTES_IN_A_PASS = 2e8  # Dask has several passes under way at once.
_MOST_PASSES = 32


class Axis(NamedTuple):
    """The times that all cells share, and how they are cut."""

    name: str
    clock: Clock
    zone: str | None
    pieces: Pieces | None = None

    @staticmethod
    def of(array: Any, name: str, period: Any, between: Any, unit: str | None) -> "Axis":
        if not is_xarray(array):
            raise TypeError(
                f"`array` must be an xarray `DataArray`, not {type(array).__name__}. From a "
                "`Dataset`, take one variable."
            )
        if name not in array.dims:
            raise ValueError(
                f"`array` has no dimension {name!r}, only {array.dims}. Name it with `time`."
            )
        if array.size == 0:
            raise ValueError(f"`array` is empty: its sizes are {dict(array.sizes)}.")
        index = array[name].to_index()
        if len(absent := flagged(index.isna())):
            raise ValueError(f"`{name}` is missing at {listing(absent, 'position')}. Drop those.")
        times, zone = as_utc_array(index, name), zone_of(index)
        if period is None and between is None:
            return Axis(name, as_times(times, name, unit), zone_name(zone, times))
        dates, unit = as_local_dates(times, name, zone, None), unit or "days"
        cut = Cut.of(period, between, dates.calendar)
        clock = Clock(dates.moments / microseconds_in(unit), unit, False)
        order = np.argsort(dates.moments, kind="stable")[None]
        offsets = None if dates.offsets is None else dates.offsets[order]
        pieces = Pieces.of(dates._replace(moments=dates.moments[order], offsets=offsets), cut, unit)
        return Axis(name, clock, zone_name(zone, times), pieces)


def cell_labels(array: Any, time: str) -> Labels:
    """The coordinates of every cell, with the last dimension changing fastest."""
    import pandas as pd

    names = [name for name in array.dims if name != time]
    if not names:
        return Labels.of(None, 1)
    sizes = [array.sizes[name] for name in names]
    places = np.unravel_index(np.arange(math.prod(sizes)), sizes)
    indexes = [array[name].to_index()[place] for name, place in zip(names, places, strict=True)]
    return Labels.of(pd.concat([x.to_frame(index=False) for x in indexes], axis=1), len(places[0]))


def with_whole_series(array: Any, time: str) -> Any:
    """A Dask field in chunks that each hold all times of some cells."""
    if len(array.chunksizes[time]) == 1:
        return array
    import dask.array
    import dask.config
    from dask.graph_manipulation import clone

    chunks = dict.fromkeys(array.dims, "auto") | {time: -1}
    passes = min(math.ceil(array.nbytes / _BYTES_IN_A_PASS), _MOST_PASSES)
    if passes == 1 or array.ndim == 1 or dask.config.get("scheduler", None) == "dask.distributed":
        return array.chunk(chunks)  # A cluster spills to disk as it turns the chunks round.
    # Every cell needs every chunk of time. So that Dask need not hold them all, each slab of cells
    # reads its own copy.
    across = max(
        (name for name in array.dims if name != time),
        key=lambda name: (min(array.sizes[name], passes), len(array.chunksizes[name])),
    )
    step = -(-array.sizes[across] // passes)
    slabs = [
        array.copy(data=clone(array.data)).isel({across: slice(start, start + step)})
        for start in range(0, array.sizes[across], step)
    ]
    cut = slabs[0].chunk(chunks).chunksizes
    slabs = [slab.chunk({name: sizes[0] for name, sizes in cut.items()}).data for slab in slabs]
    return array.copy(data=dask.array.concatenate(slabs, array.get_axis_num(across)))


def as_index(dates: np.ndarray) -> Any:
    """The pandas index that suits dates in the usual calendar, or in a model's."""
    import pandas as pd

    if not hasattr(dates[0], "calendar"):
        return pd.DatetimeIndex(dates, name="period")
    import xarray as xr

    return xr.CFTimeIndex(dates, name="period")

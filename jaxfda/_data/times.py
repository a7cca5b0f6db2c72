"""Read times and durations as numbers."""

import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._checks.arguments import as_array, as_numbers, as_utc_array
from .._runtime.arrays import AnyArray, known
from .calendars import Calendar
from .spellings import calendar_of, has_offsets, parse_times, utc_offsets

_SECONDS = {"weeks": 604800, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_SHORT = {"W": "weeks", "D": "days", "h": "hours", "m": "minutes", "min": "minutes", "s": "seconds"}


def as_unit(unit: str | None) -> str | None:
    if unit is None:
        return None
    for name in (unit, f"{unit}s", _SHORT.get(unit)):
        if name in _SECONDS:
            return name
    raise ValueError(f"`time_unit` must be one of {', '.join(_SECONDS)}, not {unit!r}.")


class Clock(NamedTuple):
    times: AnyArray
    unit: str | None
    """If it is known."""
    dated: bool
    """Whether the times were dates, and so count from 1970 in UTC."""


class Dates(NamedTuple):
    """Times that are dates, with what it takes to tell the local time at each."""

    moments: Float[np.ndarray, "..."]
    """Microseconds since 1970: in UTC, unless they came with neither a zone nor offsets."""
    offsets: Float[np.ndarray, "..."] | None
    """How far local time is ahead at each, if no `zone` says."""
    zone: Any
    calendar: Calendar

    def local(self) -> np.ndarray:
        if self.zone is None:
            return self.moments if self.offsets is None else self.moments + self.offsets
        return _moved(self.moments, lambda x: x.tz_localize("UTC").tz_convert(self.zone))

    def moment_of(self, local: np.ndarray, nearest: Any) -> np.ndarray:
        """When the clocks first reached each local time. `nearest` indexes a date near each."""
        if self.zone is None:
            return local if self.offsets is None else local - self.offsets[nearest]
        rules = {"ambiguous": np.ones(len(local), bool), "nonexistent": "shift_forward"}
        return _moved(local, lambda x: x.tz_localize(self.zone, **rules).tz_convert("UTC"))


def _moved(moments: np.ndarray, move: Callable[[Any], Any]) -> np.ndarray:
    import pandas as pd

    moved = move(pd.DatetimeIndex(moments.ravel().astype("datetime64[us]"))).tz_localize(None)
    return _in_microseconds(moved.to_numpy()).reshape(moments.shape)


def as_times(
    value: Any, name: str, unit: str | None, *, digits: bool = True, spelling: str | None = None
) -> Clock:
    """Times as numbers. With `digits`, whole numbers that all spell dates, such as 19010101, are
    dates. `spelling` is their format, if the user gave one.
    """
    array = parse_times(as_utc_array(value, name), name, digits, spelling)
    if array.dtype.kind in "mM":
        return Clock(_in_units(array, unit or "days"), unit or "days", array.dtype.kind == "M")
    if array.dtype.kind in "iu" and known(array) is None:
        return Clock(array, unit, False)  # A float32 would round them.
    return Clock(as_numbers(array, name), unit, False)


def as_local_dates(array: np.ndarray, name: str, zone: Any, spelling: str | None) -> Dates:
    """Times that a calendar can cut."""
    parsed, calendar = parse_times(array, name, True, spelling), Calendar(calendar_of(array))
    if parsed.dtype.kind != "M" and calendar.name is None:
        raise ValueError(
            f"`period` needs dates, but `{name}` holds "
            f"{'durations' if parsed.dtype.kind == 'm' else 'plain numbers'}, which have no "
            "calendar. Convert them with `pandas.to_datetime`, or name their `time_format`."
        )
    offsets = utc_offsets(array)
    if offsets is None and "%z" in (spelling or "") and array.dtype.kind != "M":
        raise ValueError(
            f"The UTC offsets in `{name}` cannot be told from its dates, so their local calendar "
            "is unknown. Parse them with `pandas.to_datetime`, and convert them to their zone."
        )
    return Dates(_in_microseconds(parsed), offsets, zone, calendar)


def zone_of(value: Any) -> Any:
    """The time zone of a pandas or Polars column or index, if it has one."""
    dtype = getattr(value, "dtype", None)
    return getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)


def zone_name(zone: Any, times: AnyArray) -> str | None:
    """In which zone to give dates back: their own if it has a name, and None if they had none."""
    if zone is None:
        return "UTC" if has_offsets(times) else None
    return zone if isinstance(zone, str) else getattr(zone, "key", getattr(zone, "zone", "UTC"))


def microseconds_in(unit: str) -> float:
    return 1e6 * _SECONDS[unit]


def as_dates(times: np.ndarray, unit: str) -> np.ndarray:
    """Undo `as_times`, to the millisecond."""
    return (1000 * _SECONDS[unit] * times).round().astype("datetime64[ms]")


def as_duration(value: Any, name: str, unit: str | None) -> AnyArray:
    """A number, or a `timedelta` expressed in the curves' unit."""
    array = as_array(value, name)
    if array.dtype == object and array.size and isinstance(array.flat[0], datetime.timedelta):
        array = array.astype("timedelta64[us]")
    if array.dtype.kind != "m":
        return as_numbers(array, name)
    if unit is None:
        raise TypeError(
            f"`{name}` is a timedelta, but the times are plain numbers. "
            "Pass a number, or give the curves a `time_unit`."
        )
    return _in_units(array, unit)


def _in_units(array: np.ndarray, unit: str) -> np.ndarray:
    return np.asarray(_since_1970(array) / np.timedelta64(_SECONDS[unit], "s"))


def _in_microseconds(array: np.ndarray) -> np.ndarray:
    """Dividing would round those far from 1970, whose count a float holds exactly."""
    whole = _since_1970(array).astype("timedelta64[us]")
    return np.where(np.isnat(whole), np.nan, whole.astype(np.int64))


def _since_1970(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "M":
        return array
    if np.datetime_data(array.dtype)[0] in "YM":
        array = array.astype("datetime64[D]")
    return array - np.datetime64(0, "D")

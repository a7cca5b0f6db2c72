"""Read times and durations as numbers."""

import datetime
from typing import Any

import numpy as np

from .._numerics.arrays import AnyArray, is_concrete
from .._numerics.checks import as_array, as_numbers, blanks_as_missing, listing

_SECONDS = {"weeks": 604800, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_SHORT = {"W": "weeks", "D": "days", "h": "hours", "m": "minutes", "min": "minutes", "s": "seconds"}
_UTC_OFFSET = r"\d\d:\d\d.*(?:Z|[+-]\d\d(?::?\d\d)?)$"


def as_unit(unit: str | None) -> str | None:
    if unit is None:
        return None
    for name in (unit, f"{unit}s", _SHORT.get(unit)):
        if name in _SECONDS:
            return name
    raise ValueError(f"`time_unit` must be one of {', '.join(_SECONDS)}, not {unit!r}.")


def as_times(value: Any, name: str, unit: str | None) -> tuple[AnyArray, str | None]:
    """Times as numbers, and their unit if it is known. Datetimes count from 1970, in UTC."""
    if getattr(getattr(value, "dtype", None), "tz", None) is not None:
        value = value.to_numpy("datetime64[ns]")  # Much faster than one object for each time.
    array = as_array(value, name)
    if array.dtype.kind in "OUT":
        array = _parse(array, name)
    if array.dtype.kind in "mM":
        return _in_units(array, unit or "days"), unit or "days"
    if array.dtype.kind in "iu" and not is_concrete(array):
        return array, unit  # A float32 would round them.
    return as_numbers(array, name), unit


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
    if array.dtype.kind == "M":
        if np.datetime_data(array.dtype)[0] in "YM":
            array = array.astype("datetime64[D]")
        array = array - np.datetime64(0, "D")
    return np.asarray(array / np.timedelta64(_SECONDS[unit], "s"))


def _parse(array: np.ndarray, name: str) -> np.ndarray:
    import pandas as pd

    entries = blanks_as_missing(array.ravel())
    given = entries.dropna()
    if len(given) and isinstance(given.iloc[0], datetime.timedelta):
        return pd.to_timedelta(entries).to_numpy().reshape(array.shape)
    if len(given) == 0 or pd.notna(pd.to_numeric(given.iloc[:1], errors="coerce")).all():  # pyright: ignore
        return as_numbers(array, name)
    parsed = pd.to_datetime(entries, format="ISO8601", utc=True, errors="coerce")
    stray = entries[parsed.isna() & entries.notna()]
    if len(stray):
        raise ValueError(
            f"`{name}` must hold numbers, datetimes or ISO 8601 text such as '2024-07-01 13:30', "
            f"but has {listing(dict.fromkeys(stray))}. Parse other formats first, stating theirs."
        )
    if isinstance(given.iloc[0], str) and given.astype(str).str.contains(_UTC_OFFSET).nunique() > 1:
        raise ValueError(
            f"`{name}` mixes times with and without a UTC offset. Give all one, or none."
        )
    return parsed.dt.tz_localize(None).to_numpy().reshape(array.shape)

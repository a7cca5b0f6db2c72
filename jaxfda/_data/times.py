"""Read times and durations as numbers."""

import datetime
import warnings
from typing import Any, NamedTuple

import numpy as np

from .._checks.arguments import as_array, as_numbers, as_utc_array, blanks_as_missing
from .._checks.messages import listing
from .._runtime.arrays import AnyArray, known

_SECONDS = {"weeks": 604800, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_SHORT = {"W": "weeks", "D": "days", "h": "hours", "m": "minutes", "min": "minutes", "s": "seconds"}
_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_UTC_OFFSET = r"\d\d:\d\d.*(?:Z|[+-]\d\d(?::?\d\d)?)$"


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


def as_times(value: Any, name: str, unit: str | None, *, digits: bool = True) -> Clock:
    """Times as numbers. With `digits`, whole numbers that all spell dates, such as 19010101, are
    dates.
    """
    array = as_utc_array(value, name)
    if array.dtype.kind in "OUT":
        array, digits = _parse(array, name), True
    if digits and array.dtype.kind in "iuf" and (given := known(array)) is not None:
        array = _dates_if_spelt(given, name)
    if array.dtype.kind in "mM":
        return Clock(_in_units(array, unit or "days"), unit or "days", array.dtype.kind == "M")
    if array.dtype.kind in "iu" and known(array) is None:
        return Clock(array, unit, False)  # A float32 would round them.
    return Clock(as_numbers(array, name), unit, False)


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
    if len(given) and isinstance(given.iloc[0], pd.Period):
        return pd.PeriodIndex(entries).start_time.to_numpy().reshape(array.shape)
    if len(given) == 0 or pd.notna(pd.to_numeric(given.iloc[:1], errors="coerce")).all():  # pyright: ignore
        return as_numbers(array, name)
    parsed = pd.to_datetime(entries, format="ISO8601", utc=True, errors="coerce")
    stray = entries[parsed.isna() & entries.notna()]
    if len(stray):
        readings = _readings_of(entries, stray)
        if len(readings) != 1:
            fault = "could have the day or the month first" if readings else "fit no one format"
            raise ValueError(
                f"`{name}` must hold numbers, datetimes or unambiguous text, such as ISO 8601's "
                f"'2024-07-01 13:30', but has {listing(dict.fromkeys(stray))}, and its entries "
                f"{fault}. Parse them first, with `pandas.to_datetime` and their `format`."
            )
        (parsed,) = readings
    if isinstance(given.iloc[0], str) and given.astype(str).str.contains(_UTC_OFFSET).nunique() > 1:
        raise ValueError(
            f"`{name}` mixes times with and without a UTC offset. Give all one, or none."
        )
    return parsed.dt.tz_localize(None).to_numpy().reshape(array.shape)


def _readings_of(entries: Any, stray: Any) -> list[Any]:
    """The different ways in which one format reads all of the text as dates."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    # Several entries are tried, since "May" or "12:00" alone leaves the format open.
    examples = stray.iloc[np.linspace(0, len(stray) - 1, 12).astype(int)].astype(str)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parsing dates in")
        formats = {guess_datetime_format(x, dayfirst=d) for x in examples for d in (False, True)}
    readings = []
    for spelling in formats:
        if spelling is None or "%Y" not in spelling or spelling[:2] + spelling[3:5] == "%Y%d":
            continue
        dates = pd.to_datetime(entries, format=spelling, utc=True, errors="coerce")
        if dates.count() == entries.count() and not any(map(dates.equals, readings)):
            readings.append(dates)
    return readings


def _dates_if_spelt(array: np.ndarray, name: str) -> np.ndarray:
    """Numbers whose digits spell dates from 1800 to 2199 as those dates, and others as they are."""
    first = next((x for x in array.flat if x == x), 0)
    text = f"{first:.0f}"
    if len(text) not in _DIGITS or not "18" <= text[:2] <= "21" or first % 1:
        return array
    import pandas as pd

    distinct, index = np.unique(array, return_inverse=True)
    given = distinct[distinct == distinct]
    # A handful of counters or Unix times could spell months or hours by chance.
    by_chance = len(text) in (6, 10) and np.ptp(given % 100) < 6
    if by_chance or (given % 1).any() or {len(f"{x:.0f}") for x in given[[0, -1]]} != {len(text)}:
        return array
    spelling = _DIGITS[len(text)]
    dates = pd.to_datetime(given.astype(np.int64).astype(str), format=spelling, errors="coerce")
    # Dates and counters that run on unbroken differ only in name.
    unbroken = len(text) in (6, 10) and np.ptp(given // 100) == 0
    if unbroken or dates.isna().mean() > 0.1:
        return array
    if dates.hasnans:
        raise ValueError(
            f"`{name}` looks like dates in the form {spelling}, but has "
            f"{listing(given[dates.isna()].astype(np.int64))}. Correct them; or, if these are "
            "plain numbers, subtract an offset."
        )
    return np.append(dates.to_numpy(), np.datetime64("NaT", "s"))[index].reshape(array.shape)

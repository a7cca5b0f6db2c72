"""Read dates from the text, digits and objects in which tables hold them."""

import datetime
import re
import warnings
from typing import Any

import numpy as np

from .._checks.arguments import as_numbers, blanks_as_missing
from .._checks.messages import listing
from .._runtime.arrays import AnyArray, known

_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_BLANKS = "", "None", "nan", "NaT", "<NA>"
# An offset follows the time of day, or else stands apart.
_UTC_OFFSET = (
    r"(?:(?:T\d\d|\d:\d\d)[\d.:,]*[ APMUTCG]*|(?:^| )(?=[+-]\d\d:?\d\d))"
    r"(?:Z$|([+-])(\d\d):?(\d\d)?(?![-\d]))"
)


def _first_entry(array: AnyArray) -> Any:
    """The first text or object that is not blank."""
    entries = array.flat if array.dtype.kind in "OUT" else ()
    return next((x for x in entries if str(x).strip() not in _BLANKS), None)


def has_offsets(array: AnyArray) -> bool:
    return re.search(_UTC_OFFSET, str(_first_entry(array)).strip()) is not None


def utc_offsets(array: np.ndarray) -> np.ndarray | None:
    """How many microseconds each entry is ahead of UTC, if they say."""
    if not has_offsets(array):
        return None
    text = blanks_as_missing(array).astype(str).str.extract(_UTC_OFFSET).fillna("0")
    minutes = 60 * text[1].astype(int) + text[2].astype(int)
    return 60e6 * np.where(text[0] == "-", -minutes, minutes)


def calendar_of(array: np.ndarray) -> str | None:
    return getattr(_first_entry(array), "calendar", None)


def parse_times(array: AnyArray, name: str, digits: bool, spelling: str | None) -> AnyArray:
    """Datetimes in UTC, timedeltas or numbers. Dates in a model's calendar are time since 1970."""
    if calendar_of(array):
        import cftime

        since = cftime.date2num(array, "microseconds since 1970-01-01")
        return np.asarray(since).astype("timedelta64[us]")
    if spelling is not None and array.dtype.kind not in "mM":
        return _parse_as(array, name, spelling)
    if array.dtype.kind in "OUT":
        array, digits = _parse(array, name), True
    if digits and array.dtype.kind in "iuf" and (given := known(array)) is not None:
        return _dates_if_spelt(given, name)
    return array


def _parse_as(array: np.ndarray, name: str, spelling: str) -> np.ndarray:
    import pandas as pd

    if "%" not in str(spelling) or "%Z" in spelling:
        raise ValueError(
            f"`time_format` must be like '%d/%m/%Y %H:%M', with any offset as %z, not {spelling!r}."
        )
    entries = blanks_as_missing(array)
    if array.dtype.kind in "iuf":
        entries = entries.map("{:.15g}".format, na_action="ignore")
    parsed = pd.to_datetime(entries, format=spelling, utc=True, errors="coerce")
    if len(stray := entries[parsed.isna() & entries.notna()]):
        raise ValueError(
            f"`{name}` has {listing(dict.fromkeys(stray))}, which `time_format={spelling!r}` does "
            "not fit. Correct the format, or those entries."
        )
    return parsed.dt.tz_localize(None).to_numpy()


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
                f"{fault}. Name their `time_format` in `from_frame`, or parse them first, with "
                "`pandas.to_datetime` and their `format`."
            )
        (parsed,) = readings
    if isinstance(given.iloc[0], str) and given.astype(str).str.count(_UTC_OFFSET).nunique() > 1:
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

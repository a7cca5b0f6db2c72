"""The days, weeks, months or years of a calendar, and the part of each that is kept.

Moments here are microseconds since 1970 on the local clock, as floats, which hold them exactly.
"""

import functools
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

DAY = 86_400e6
_WEEKDAYS = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_FIRST_MONDAY = 4  # Of 1970, in days from its start.
_EXAMPLES = {
    "day": "times of day, such as ('22:00', '06:00')",
    "week": "days of the week, such as ('Sat', 'Sun')",
    "year": "dates as month-day, such as ('12-01', '02-28')",
}


class Calendar(NamedTuple):
    name: str | None = None
    """One of cftime's, such as `"360_day"`; or None for the usual one."""

    def month_starts(self, months: Int[np.ndarray, " k"]) -> Int[np.ndarray, " k"]:
        """The first day of each month. Both count from January 1970."""
        if self.name is None:
            return months.astype("datetime64[M]").astype("datetime64[D]").astype(int)
        import cftime

        # A run that starts in year 1 needs the year before, whatever its calendar calls that.
        date = functools.partial(cftime.datetime, calendar=self.name, has_year_zero=True)
        with warnings.catch_warnings(action="ignore", category=cftime.CFWarning):
            dates = [date(1970 + k // 12, 1 + k % 12, 1) for k in months.tolist()]
            return np.asarray(cftime.date2num(dates, "days since 1970-01-01"))

    def dates(self, days: Int[np.ndarray, " k"]) -> np.ndarray:
        if self.name is None:
            return days.astype("datetime64[D]").astype("datetime64[us]")
        import cftime

        return np.asarray(cftime.num2date(days, "days since 1970-01-01", self.name))

    def year_of(self, day: int) -> int:
        (date,) = self.dates(np.array([day]))
        return date.year - 1970 if self.name else int(date.astype("datetime64[Y]").astype(int))


class Windows(NamedTuple):
    """Successive periods. The part kept runs from `begin` up to `end`, which it leaves out."""

    day: Int[np.ndarray, " k"]
    """The period's own first day."""
    begin: Float[np.ndarray, " k"]
    end: Float[np.ndarray, " k"]


class Cut(NamedTuple):
    """How records are cut: the arguments `period` and `between`, checked."""

    period: str
    between: tuple[Any, Any] | None
    """Moments of the day, days of the week from Monday, or months and days from 1."""

    @staticmethod
    def of(period: Any, between: Any, calendar: Calendar) -> "Cut":
        if period is None:
            raise ValueError(
                "`between` keeps part of each period, so it needs `period`: 'day' for times of "
                "day, 'week' for days of the week, or 'year' for dates."
            )
        if period not in ("day", "week", "month", "year"):
            raise ValueError(f"`period` must be 'day', 'week', 'month' or 'year', not {period!r}.")
        if between is None:
            return Cut(period, None)
        if period == "month":
            raise ValueError("`between` needs a `period` of 'day', 'week' or 'year', not 'month'.")
        ends = between if isinstance(between, tuple | list) else ()
        read = [_read_end(str(end).strip(), period, calendar) for end in ends]
        if len(read) != 2 or None in read:
            raise ValueError(
                f"With `period={period!r}`, `between` must be two {_EXAMPLES[period]}, not "
                f"{between!r}."
            )
        return Cut(period, (read[0], read[1]))

    def windows(self, first: float, last: float, calendar: Calendar) -> Windows:
        """All that could hold a moment from `first` to `last`."""
        low, high = int(first // DAY), int(last // DAY)
        if self.period == "day":
            days, (begin, end) = np.arange(low - 1, high + 1), self.between or (0, DAY)
            return Windows(days, days * DAY + begin, (days + (end <= begin)) * DAY + end)
        if self.period == "week":
            days = np.arange(low - (low - _FIRST_MONDAY) % 7 - 7, high + 1, 7)
            begin, end = self.between or (0, 6)
            return Windows(days, (days + begin) * DAY, (days + end + 1 + 7 * (end < begin)) * DAY)
        years = calendar.year_of(low) - 1, calendar.year_of(high) + 2
        starts = calendar.month_starts(np.arange(12 * years[0], 12 * years[1] + 1))
        if self.period == "month":
            return Windows(starts[:-1], starts[:-1] * DAY, starts[1:] * DAY)
        januaries, (begin, end) = (
            np.arange(0, len(starts) - 13, 12),
            self.between or ((1, 1), (12, 31)),
        )

        def day(months: np.ndarray, days: int) -> np.ndarray:
            """A date that a month lacks, such as 29 February, is the month's end."""
            return np.minimum(starts[months - 1] + days, starts[months]) * DAY

        ends = day(januaries + end[0] + 12 * (end < begin), end[1])
        return Windows(starts[januaries], day(januaries + begin[0], begin[1] - 1), ends)


def _read_end(text: str, period: str, calendar: Calendar) -> Any:
    """One end of `between`, or None if it is malformed."""
    if period == "week":
        named = [k for k, day in enumerate(_WEEKDAYS) if text.lower() in (day, day[:3])]
        return named[0] if named else None
    if period == "day":
        if not (found := re.fullmatch(r"(\d?\d):([0-5]\d)(?::([0-5]\d))?", text)):
            return None
        hours, minutes, seconds = (int(part or 0) for part in found.groups())
        moment = 1e6 * (3600 * hours + 60 * minutes + seconds)
        return moment if moment <= DAY else None
    if not (found := re.fullmatch(r"(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])", text)):
        return None
    month, day = map(int, found.groups())
    longest = (31, 29 + (calendar.name == "360_day"), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
    return (month, day) if day <= longest[month - 1] else None

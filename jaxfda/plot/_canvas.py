"""What all plots share: axes, legends, and users' text and dates."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks.arguments import is_table
from .._data.labels import names_of
from .._data.times import as_dates, as_times
from .._extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None") -> "Axes":
    return ax or import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def plain(text: Any) -> str:
    """Users' text, which matplotlib must neither typeset nor, for a leading underscore, hide."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def legend(ax: "Axes", artists: list[Any], names: Any, title: str | None = None) -> None:
    ax.legend(artists, [plain(name) for name in names], title=title and plain(title), frameon=False)


def name_of(column: Any, otherwise: str = "") -> str:
    """A series' name, or that of a table's last column."""
    return (otherwise, *names_of(column))[-1] if not is_table(column) else str(column.columns[-1])


def on_axis(ax: "Axes", values: np.ndarray, *, times_only: bool = False) -> np.ndarray:
    """Horizontal positions. Dates get an axis of dates, and categories a tick each."""
    if values.dtype.kind in "OUT" and (times_only or not isinstance(values[0], str)):
        times, _, dated = as_times(values, "x", "days", digits=False)
        values = as_dates(times, "days") if dated else times
    if values.dtype.kind == "M":
        dates = import_extra("matplotlib.dates", "plot")
        locator = dates.AutoDateLocator()
        ax.xaxis_date()
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    if values.dtype.kind not in "OUTb":
        return values
    places = {name: place for place, name in enumerate(dict.fromkeys(values.tolist()))}
    ax.set_xticks(range(len(places)), list(map(plain, places)))
    ax.set_xlim(-0.5, len(places) - 0.5)
    return np.array([places[name] for name in values.tolist()])


def shade(ax: "Axes", along: np.ndarray, lower: Any, upper: Any, line: Any) -> None:
    """The interval about a line, or about each of its points. An infinite one leaves the axes."""
    ends = np.array([lower, upper], float)
    if np.isinf(ends).any():
        seen = np.r_[ends[np.isfinite(ends)], ax.get_ylim()]
        ax.set_ylim(seen.min(), seen.max())
        ends = np.clip(ends, seen.min() - 1e3 * np.ptp(seen), seen.max() + 1e3 * np.ptp(seen))
    if line.get_linestyle() == "None":
        ax.vlines(along, *ends, color=line.get_color())
    else:
        ax.fill_between(along, *ends, color=line.get_color(), alpha=0.2, linewidth=0)

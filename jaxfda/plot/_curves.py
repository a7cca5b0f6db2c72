"""Plots of curves, and of their distributions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks.arguments import as_finite, as_utc_array, one_each
from .._checks.types import Ids, Numbers
from .._data.curves import Curves, as_curves
from .._data.labels import as_keys, factorise
from .._data.pairing import in_curve_order, matching_order
from .._data.tables import declared_order
from .._data.times import as_dates
from .._distributions.exceedance import Exceedance, as_exceedance
from .._extras import import_extra
from ._canvas import axes, legend, name_of, on_axis, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_IN_LEGEND = 10


def curves(observed: Curves, smoothed: Curves | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Curves as lines that break at gaps; or, with `smoothed`, as points under their smooth."""
    ax, lines = axes(ax), as_curves(observed if smoothed is None else smoothed)
    if len(lines) != len(as_curves(observed)):
        raise ValueError(
            f"`smoothed` must hold the same {len(observed)} curves, but has {len(lines)}."
        )
    if (
        order := matching_order(observed.labels, lines.labels, "`observed` and `smoothed`")
    ) is not None:
        lines = lines[order]
    drawn = [
        ax.plot(*line, color=f"C{k}", linewidth=1.5)[0] for k, line in enumerate(_lines(ax, lines))
    ]
    if smoothed is not None:
        for k, points in enumerate(_lines(ax, observed)):
            ax.plot(*points, ".", color=f"C{k}", markersize=4, alpha=0.4, zorder=1)
    if 1 < len(lines) <= _MOST_IN_LEGEND:
        legend(ax, drawn, lines.ids)
    unit = "UTC" if lines.dated else lines.time_unit
    ax.set(xlabel=f"Time ({unit})" if unit else "Time", ylabel="Value")
    return ax


def exceedance(
    exceedances: Exceedance,
    u: Numbers | None = None,
    *,
    by: Ids | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each curve's share of time at or above u.

    Args:
        exceedances: Observed or predicted distributions.
        u: The thresholds; by default they span the curves' values.
        by: A number, date or category for each curve, to colour it by.
        label: What to call `by`; by default its name.
        ax: Where to draw.
    """
    return _by_threshold(
        Exceedance.survival, "Share of time at or above", exceedances, u, by, label, ax
    )


def density(
    exceedances: Exceedance,
    u: Numbers | None = None,
    *,
    by: Ids | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each curve's exceedance density. The arguments are those of `exceedance`."""
    return _by_threshold(Exceedance.density, "Density", exceedances, u, by, label, ax)


def force_of_centrality(
    exceedances: Exceedance,
    u: Numbers | None = None,
    *,
    by: Ids | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each curve's force of centrality, up to where only 2% of its time is left above."""

    def force(batch: Exceedance, u: np.ndarray) -> np.ndarray:
        # It grows without bound towards a curve's maximum, which would flatten everything else.
        return np.where(np.asarray(batch.survival(u)) >= 0.02, batch.force_of_centrality(u), np.nan)

    return _by_threshold(force, "Force of centrality", exceedances, u, by, label, ax)


def _lines(ax: "Axes", batch: Curves) -> list[tuple[np.ndarray, ...]]:
    """Each curve's times and values, with a NaN at every gap."""
    values, sampling = batch.rows()
    columns = sampling.times.value, values, sampling.present, sampling.breaks(True)
    rows = zip(*np.broadcast_arrays(*columns), strict=True)
    lines = [
        tuple(np.insert(x[present], np.flatnonzero(starts[present]), np.nan) for x in line)
        for *line, present, starts in rows
    ]
    if not (batch.dated and batch.time_unit):
        return lines
    return [(on_axis(ax, as_dates(times, batch.time_unit)), values) for times, values in lines]


def _by_threshold(
    function: Callable[..., Any],
    name: str,
    batch: Exceedance,
    u: Any,
    by: Any,
    label: str | None,
    ax: "Axes | None",
) -> "Axes":
    ax, batch = axes(ax), as_exceedance(batch, "exceedances", whole=False)
    if u is None:
        ends = np.asarray(batch.clipped().quantile([0.001, 0.999]))
        u = np.linspace(np.nanmin(ends), np.nanmax(ends), 300)
    u = np.asarray(as_finite(u, "u"))
    alpha = 1 if len(batch) <= 30 else 0.6
    lines = ax.plot(u, np.asarray(function(batch, u)).T, color="C0", linewidth=1.2, alpha=alpha)
    if by is not None:
        paired = one_each(
            as_utc_array(in_curve_order(by, batch.labels, "by"), "by"), len(batch), "by"
        )
        _colour(
            ax,
            lines,
            np.asarray(paired),
            name_of(by) if label is None else label,
            declared_order(by),
        )
    ax.set(xlabel="Threshold", ylabel=name)
    return ax


def _colour(ax: "Axes", lines: list[Any], by: np.ndarray, label: str, order: list[Any]) -> None:
    if by.dtype.kind in "iufM" and not order:
        scale = import_extra("matplotlib.cm", "plot").ScalarMappable(cmap="viridis")
        dates, dated = import_extra("matplotlib.dates", "plot"), by.dtype.kind == "M"
        for line, colour in zip(
            lines, scale.to_rgba(dates.date2num(by) if dated else by), strict=True
        ):
            line.set_color(colour)
        ticks = dates.AutoDateLocator() if dated else None
        marks = dates.ConciseDateFormatter(ticks) if dated else None
        ax.figure.colorbar(scale, ax=ax, label=plain(label), ticks=ticks, format=marks)
        return
    codes, names = factorise(by, len(lines), "by")
    if order:
        places = np.argsort([order.index(name) for name in as_keys(names)])
        codes, names = np.argsort(places)[codes], names[places]
    for line, code in zip(lines, codes, strict=True):
        line.set_color(f"C{code}")
    legend(ax, [lines[np.argmax(codes == k)] for k in range(len(names))], names, label)

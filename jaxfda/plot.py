"""Plots, through matplotlib (the `plot` extra). Each draws on `ax`, or on new axes, and returns
them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ._checks.arguments import as_array, as_finite, as_numbers, as_positive, one_each
from ._checks.types import Frame, Ids, Numbers, Times
from ._data.curves import Curves, as_curves
from ._data.labels import as_keys, factorise
from ._data.pairing import in_curve_order, matching_order
from ._data.tables import declared_order
from ._distributions.exceedance import Exceedance, as_exceedance
from ._extras import import_extra
from ._inference.bands import bootstrap_band
from ._math.tuning import Tuned
from ._regression.backtest import Backtest
from ._regression.frechet_fit import FrechetFit
from ._regression.tail_data import read_responses
from ._regression.tail_fit import ExpectileFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "backtests",
    "calibration",
    "curves",
    "density",
    "exceedance",
    "expectile_fan",
    "force_of_centrality",
    "importance",
    "sensitivity",
    "threshold_exceedance",
    "tuning",
]

_MOST_IN_LEGEND = 10


def curves(observed: Curves, smoothed: Curves | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Curves as lines that break at gaps; or, with `smoothed`, as points under their smooth."""
    ax, lines = _axes(ax), as_curves(observed if smoothed is None else smoothed)
    if len(lines) != len(as_curves(observed)):
        raise ValueError(
            f"`smoothed` must hold the same {len(observed)} curves, but has {len(lines)}."
        )
    if (
        order := matching_order(observed.labels, lines.labels, "`observed` and `smoothed`")
    ) is not None:
        lines = lines[order]
    drawn = [
        ax.plot(*line, color=f"C{k}", linewidth=1.5)[0] for k, line in enumerate(_lines(lines))
    ]
    if smoothed is not None:
        for k, points in enumerate(_lines(observed)):
            ax.plot(*points, ".", color=f"C{k}", markersize=4, alpha=0.4, zorder=1)
    if 1 < len(lines) <= _MOST_IN_LEGEND:
        _legend(ax, drawn, lines.ids)
    ax.set(xlabel=f"Time ({lines.time_unit})" if lines.time_unit else "Time", ylabel="Value")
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
        by: A number or category for each curve, to colour it by.
        label: What to call `by`.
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


def threshold_exceedance(
    fit: FrechetFit,
    x: Numbers | Frame,
    u: Numbers,
    *,
    expected: bool = False,
    key: PRNGKeyArray | None = None,
    confidence: float = 0.95,
    label: str = "x",
    ax: "Axes | None" = None,
) -> "Axes":
    """Time at or above each threshold, against one covariate.

    Args:
        fit: A Fréchet fit.
        x: The covariate's values; or, for a fit on several, a table or `(k, p)` array in which
            only one column varies.
        u: One threshold or several.
        expected: Plot `expected_time_above` rather than the typical curve's time.
        key: A JAX random key. If given, a band that is simultaneous over x and u is drawn too.
        confidence: That band's confidence.
        label: What to call the covariate.
        ax: Where to draw.
    """
    ax, thresholds = _axes(ax), np.atleast_1d(as_finite(u, "u"))
    columns = np.asarray(as_array(x, "x"))
    varying = [
        column for column in columns.reshape(len(columns), -1).T if (column != column[0]).any()
    ]
    if len(varying) != 1:
        raise ValueError(
            f"Exactly one column of `x` must vary, to be the horizontal axis, but {len(varying)} "
            "do."
        )
    along = as_finite(varying[0], "x")

    def statistic(fit: FrechetFit) -> Any:
        if expected:
            return fit.expected_time_above(x, thresholds)
        return fit.predict(x).time_above(thresholds)

    lines = ax.plot(along, statistic(fit))
    if key is not None:
        band = bootstrap_band(fit, statistic, key, confidence=confidence)
        for line, lower, upper in zip(
            lines, np.asarray(band.lower).T, np.asarray(band.upper).T, strict=True
        ):
            ax.fill_between(
                along, np.maximum(lower, 0), upper, color=line.get_color(), alpha=0.2, linewidth=0
            )
    _legend(ax, lines, [f"≥ {threshold:g}" for threshold in thresholds])
    ax.set(xlabel=_plain(label), ylabel=f"{'Expected' if expected else 'Typical'} time at or above")
    return ax


def tuning(tuned: Tuned, *, ax: "Axes | None" = None) -> "Axes":
    """The path of a search: the loss against a lone parameter, or else against the step."""
    ax, history = _axes(ax), np.asarray(tuned.history).T
    lone = getattr(tuned.path, "shape", None) == history.shape == (len(history),)
    along = np.asarray(tuned.path) if lone else np.arange(1, len(history) + 1)
    ax.plot(along, history, "o-", color="C0", markersize=4)
    if lone:
        ends = ax.plot(along[0], history[0], "s", color="C2")
        ends += ax.plot(along[-1], history[-1], "*", color="C1", markersize=14)
        _legend(ax, ends, [f"start: {along[0]:.3g}", f"best: {along[-1]:.3g}"])
    ax.set(xlabel="Parameter" if lone else "Step", ylabel="Loss")
    return ax


def sensitivity(
    result: Callable[[float], Numbers],
    bandwidths: Numbers,
    *,
    chosen: float | Array | None = None,
    labels: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """How a result depends on the bandwidth.

    Args:
        result: A function from a bandwidth to a number, or to several.
        bandwidths: Where to evaluate it.
        chosen: A bandwidth to mark.
        labels: A name for each of the numbers.
        ax: Where to draw.
    """
    ax, bandwidths = _axes(ax), np.atleast_1d(as_positive(bandwidths, "bandwidths"))
    lines = ax.plot(
        bandwidths, [np.ravel(result(float(bandwidth))) for bandwidth in bandwidths], ".-"
    )
    if chosen is not None:
        ax.axvline(float(chosen), color="0.5", linestyle="--")
    if labels is not None:
        _legend(ax, lines, labels)
    ax.set(xlabel="Bandwidth", ylabel="Result")
    return ax


def expectile_fan(
    x: Times,
    predictions: Numbers,
    levels: Numbers,
    *,
    observed: Numbers | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Predictions at several levels, shaded between the outer pairs.

    Args:
        x: The horizontal position of each prediction, such as its date.
        predictions: `(n, levels)`, from a fit's `predict`.
        levels: Their levels.
        observed: The responses, to draw as points.
        ax: Where to draw.
    """
    ax, x, levels = _axes(ax), np.asarray(x), np.atleast_1d(np.asarray(levels))
    order, rising = np.argsort(x), np.argsort(levels)
    predictions = np.asarray(as_numbers(predictions, "predictions"))
    if predictions.shape != (len(x), len(levels)):
        raise ValueError(
            f"`predictions` must have shape {(len(x), len(levels))}, not {predictions.shape}."
        )
    fan, levels, pairs = predictions[order][:, rising], levels[rising], len(levels) // 2
    shades = import_extra("matplotlib", "plot").colormaps["Blues"](np.linspace(0.2, 0.5, pairs))
    drawn: list[Any] = [
        ax.fill_between(x[order], fan[:, k], fan[:, -1 - k], color=shades[k], linewidth=0)
        for k in range(pairs)
    ]
    names = [f"{levels[k]:g} to {levels[-1 - k]:g}" for k in range(pairs)]
    if len(levels) % 2:
        drawn = drawn + ax.plot(x[order], fan[:, pairs], color="navy")
        names = [*names, f"{levels[pairs]:g}"]
    if observed is not None:
        drawn = drawn + ax.plot(x, np.asarray(observed), ".", color="black", markersize=4)
        names = [*names, "observed"]
    _legend(ax, drawn, names)
    ax.set(ylabel="Response")
    return ax


def importance(fit: ExpectileFit, predictor: int | str = 0, *, ax: "Axes | None" = None) -> "Axes":
    """Which parts of a curve an automatic fit's predictions depend on: `fit.importance()`.

    Args:
        fit: An automatic fit.
        predictor: Which set of curves to draw, by its position; or `"covariates"`.
        ax: Where to draw.
    """
    table: Any = fit.importance()
    sources, title = fit.predictors.sources, "Change in the prediction per standard deviation"
    choices = [*range(len(sources)), *["covariates"] * (fit.predictors.covariates is not None)]
    if predictor not in choices:
        raise ValueError(f"`predictor` must be one of {choices}, not {predictor!r}.")
    ax = _axes(ax)
    if isinstance(predictor, str):
        rows = table[table.time.isna()]
        ax.barh(range(len(rows)), rows.importance, tick_label=list(map(_plain, rows.predictor)))
        ax.set(xlabel=title)
        return ax
    rows = table[(table.predictor == fit.predictors.names[predictor]) & table.time.notna()]
    ax.fill_between(rows.time, rows.importance, color="C0", alpha=0.3, linewidth=0)
    ax.plot(rows.time, rows.importance, color="C0")
    ax.set(xlabel="Level" if sources[predictor].is_distribution else "Time", ylabel=title)
    return ax


def calibration(predicted: Exceedance, y: Numbers, *, ax: "Axes | None" = None) -> "Axes":
    """How often responses were at or below each predicted quantile, on scales that show the tails.

    The shading is where 95% of such shares fall, if the predictions are right and independent.

    Args:
        predicted: From a fit's `distribution`, for curves that it has not seen.
        y: Their responses.
        ax: Where to draw.
    """
    ax, batch = _axes(ax), as_exceedance(predicted, "predicted")
    y = np.asarray(read_responses(y, batch.labels))
    levels = 1 / (1 + np.geomspace(len(y), 1 / len(y), 101))
    gaps = np.asarray(batch.quantile(levels)) - y[:, None]
    gaps = gaps[~np.isnan(gaps).any(1)]
    # Wilson's interval, which stays inside (0, 1).
    spare = 1.96**2 / len(gaps)
    half = np.sqrt(spare * (levels * (1 - levels) + spare / 4))
    low, high = ((levels + spare / 2 + sign * half) / (1 + spare) for sign in (-1, 1))
    ax.fill_between(levels, low, high, color="0.88", linewidth=0)
    ax.plot(levels, levels, color="0.5", linestyle="--")
    ax.plot(levels, (gaps >= 0).mean(0), color="C0")
    ticks, limits = [0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999], levels[[0, -1]]
    ax.set(xscale="logit", yscale="logit", xlabel="Level", ylabel="Share at or below the quantile")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(ticks, list(map(str, ticks)))
        axis.set_ticks([], minor=True)
    ax.set(xlim=limits, ylim=limits)
    return ax


def backtests(results: Mapping[str, Backtest], *, ax: "Axes | None" = None) -> "Axes":
    """A box plot of each named model's daily losses, on a logarithmic scale."""
    ax = _axes(ax)
    ax.boxplot(
        [result.loss for result in results.values()], tick_labels=[_plain(name) for name in results]
    )
    ax.set(ylabel="Daily pinball loss", yscale="log")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    return ax or import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _plain(text: Any) -> str:
    """Users' text, which matplotlib must neither typeset nor, for a leading underscore, hide."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _legend(ax: "Axes", artists: list[Any], names: Any, title: str | None = None) -> None:
    ax.legend(
        artists, [_plain(name) for name in names], title=title and _plain(title), frameon=False
    )


def _lines(batch: Curves) -> list[tuple[np.ndarray, ...]]:
    """Each curve's times and values, with a NaN at every gap."""
    values, sampling = batch.rows()
    columns = sampling.times.value, values, sampling.present, sampling.breaks(True)
    rows = zip(*np.broadcast_arrays(*columns), strict=True)
    return [
        tuple(np.insert(x[present], np.flatnonzero(starts[present]), np.nan) for x in line)
        for *line, present, starts in rows
    ]


def _by_threshold(
    function: Callable[..., Any],
    name: str,
    batch: Exceedance,
    u: Any,
    by: Any,
    label: str | None,
    ax: "Axes | None",
) -> "Axes":
    ax, batch = _axes(ax), as_exceedance(batch, "exceedances")
    if u is None:
        ends = np.asarray(batch.quantile([0.001, 0.999]))
        u = np.linspace(np.nanmin(ends), np.nanmax(ends), 300)
    u = np.asarray(as_finite(u, "u"))
    alpha = 1 if len(batch) <= 30 else 0.6
    lines = ax.plot(u, np.asarray(function(batch, u)).T, color="C0", linewidth=1.2, alpha=alpha)
    if by is not None:
        paired = one_each(as_array(in_curve_order(by, batch.labels, "by"), "by"), len(batch), "by")
        _colour(ax, lines, np.asarray(paired), label, declared_order(by))
    ax.set(xlabel="Threshold", ylabel=name)
    return ax


def _colour(
    ax: "Axes", lines: list[Any], by: np.ndarray, label: str | None, order: list[Any]
) -> None:
    if by.dtype.kind in "iuf" and not order:
        scale = import_extra("matplotlib.cm", "plot").ScalarMappable(cmap="viridis")
        for line, colour in zip(lines, scale.to_rgba(by), strict=True):
            line.set_color(colour)
        ax.figure.colorbar(scale, ax=ax, label=_plain(label or ""))
        return
    codes, names = factorise(by, len(lines), "by")
    if order:
        places = np.argsort([order.index(name) for name in as_keys(names)])
        codes, names = np.argsort(places)[codes], names[places]
    for line, code in zip(lines, codes, strict=True):
        line.set_color(f"C{code}")
    _legend(ax, [lines[np.argmax(codes == k)] for k in range(len(names))], names, label)

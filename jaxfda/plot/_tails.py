"""Plots of tail forecasts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks.arguments import as_numbers, as_utc_array
from .._checks.types import Numbers, Times
from .._distributions.exceedance import Exceedance, as_exceedance
from .._extras import import_extra
from .._regression.backtest import Backtest
from .._regression.tail_data import read_responses
from .._regression.tail_fit import ExpectileFit
from ._canvas import axes, legend, name_of, on_axis, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    ax, name, levels = axes(ax), name_of(x), np.atleast_1d(np.asarray(levels))
    x = on_axis(ax, np.asarray(as_utc_array(x, "x")), times_only=True)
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
    legend(ax, drawn, names)
    ax.set(xlabel=plain(name), ylabel=plain(name_of(observed, "Response")))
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
    ax = axes(ax)
    if isinstance(predictor, str):
        rows = table[table.time.isna()]
        ax.barh(range(len(rows)), rows.importance, tick_label=list(map(plain, rows.predictor)))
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
    ax, batch = axes(ax), as_exceedance(predicted, "predicted")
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
    ax = axes(ax)
    ax.boxplot(
        [result.loss for result in results.values()], tick_labels=[plain(name) for name in results]
    )
    ax.set(ylabel="Daily pinball loss", yscale="log")
    return ax

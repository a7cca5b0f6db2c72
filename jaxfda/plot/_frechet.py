"""Plots of a Fréchet regression."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import PRNGKeyArray

from .._checks.arguments import as_finite, as_utc_array, is_table
from .._checks.messages import listing
from .._checks.types import Frame, Numbers
from .._data.tables import as_table, column
from .._inference.bands import bootstrap_band
from .._inference.effects import Effects
from .._regression.frechet_fit import FrechetFit
from ._canvas import axes, legend, name_of, on_axis, plain, shade

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def threshold_exceedance(
    fit: FrechetFit,
    x: Numbers | Frame,
    u: Numbers,
    *,
    expected: bool = False,
    key: PRNGKeyArray | None = None,
    confidence: float = 0.95,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Time at or above each threshold, against one covariate.

    Args:
        fit: A Fréchet fit.
        x: The covariate's values; or, for a fit on several, a table or `(k, p)` array in which
            only one column varies. Categories are drawn as points, with bars.
        u: One threshold or several.
        expected: Plot `expected_time_above` rather than the typical curve's time.
        key: A JAX random key. If given, a band that is simultaneous over x and u is drawn too.
        confidence: That band's confidence.
        label: What to call the covariate; by default its name.
        ax: Where to draw.
    """
    ax, thresholds = axes(ax), np.atleast_1d(as_finite(u, "u"))
    name, values = _varying(x, fit)
    along, apart = on_axis(ax, values), values.dtype.kind == "b" or isinstance(values[0], str)
    order = np.argsort(along)

    def statistic(fit: FrechetFit) -> Any:
        if expected:
            return fit.expected_time_above(x, thresholds)
        return fit.predict(x).time_above(thresholds)

    lines = ax.plot(along[order], np.asarray(statistic(fit))[order], "o" if apart else "-")
    if key is not None:
        band = bootstrap_band(fit, statistic, key, confidence=confidence)
        lower, upper = np.maximum(np.asarray(band.lower), 0)[order], np.asarray(band.upper)[order]
        for k, line in enumerate(lines):
            shade(ax, along[order], lower[:, k], upper[:, k], line)
    legend(ax, lines, [f"≥ {threshold:g}" for threshold in thresholds])
    ylabel = f"{'Expected' if expected else 'Typical'} time at or above"
    ax.set(xlabel=plain(name if label is None else label), ylabel=ylabel)
    return ax


def effects(
    found: Effects, terms: str | Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Each term's effect, with its intervals, against the threshold or the level.

    Args:
        found: From `effects`.
        terms: Which of its `terms` to draw; by default all but the intercept.
        ax: Where to draw.
    """
    if not isinstance(found, Effects):
        raise TypeError(f"`found` must come from `effects`, not be {type(found).__name__}.")
    names = found.terms[1:] if terms is None else [terms] if isinstance(terms, str) else terms
    if unknown := [name for name in names if name not in found.terms]:
        raise ValueError(f"`terms` names {listing(unknown)}, but there are {list(found.terms)}.")
    ax, order, lines = axes(ax), np.argsort(np.asarray(found.at)), []
    along, numbers = np.asarray(found.at)[order], (found.estimate, found.lower, found.upper)
    for name in names:
        estimate, *ends = (np.asarray(x)[found.terms.index(name), order] for x in numbers)
        lines += ax.plot(along, estimate, "o" if len(along) == 1 else "-")
        shade(ax, along, *ends, line=lines[-1])
    ax.axhline(0, color="0.5", linewidth=0.8)
    legend(ax, lines, names)
    response = "time at or above" if found.kind == "threshold" else "the quantile"
    ax.set(xlabel=found.kind.capitalize(), ylabel=f"Effect on {response}")
    return ax


def _varying(x: Any, fit: FrechetFit) -> tuple[str, np.ndarray]:
    """The name and the values of the one covariate that varies."""
    sources = () if fit.covariates.coding is None else fit.covariates.coding.sources
    if is_table(x):
        table = as_table(x, "x", sources)
        columns = {str(name): column(table, name) for name in sources or table.columns}
    else:
        array = np.asarray(as_utc_array(x, "x"))
        names = map(str, sources or fit.covariates.terms)
        columns = dict(zip(names, array.reshape(len(array), -1).T, strict=False))
    varying = [(name, values) for name, values in columns.items() if (values != values[0]).any()]
    if len(varying) != 1:
        raise ValueError(
            f"Exactly one column of `x` must vary, to be the horizontal axis, but {len(varying)} "
            "do."
        )
    name, values = varying[0]
    return name_of(x, name) if name == "x" and not is_table(x) else name, values

"""Plots of how a bandwidth was chosen, and how much it matters."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Array

from .._checks.arguments import as_positive
from .._checks.types import Numbers
from .._math.tuning import Tuned
from ._canvas import axes, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def tuning(tuned: Tuned, *, ax: "Axes | None" = None) -> "Axes":
    """The path of a search: the loss against a lone parameter, or else against the step."""
    ax, history = axes(ax), np.asarray(tuned.history).T
    lone = getattr(tuned.path, "shape", None) == history.shape == (len(history),)
    along = np.asarray(tuned.path) if lone else np.arange(1, len(history) + 1)
    ax.plot(along, history, "o-", color="C0", markersize=4)
    if lone:
        ends = ax.plot(along[0], history[0], "s", color="C2")
        ends += ax.plot(along[-1], history[-1], "*", color="C1", markersize=14)
        legend(ax, ends, [f"start: {along[0]:.3g}", f"best: {along[-1]:.3g}"])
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
    ax, bandwidths = axes(ax), np.atleast_1d(as_positive(bandwidths, "bandwidths"))
    lines = ax.plot(
        bandwidths, [np.ravel(result(float(bandwidth))) for bandwidth in bandwidths], ".-"
    )
    if chosen is not None:
        ax.axvline(float(chosen), color="0.5", linestyle="--")
    if labels is not None:
        legend(ax, lines, labels)
    ax.set(xlabel="Bandwidth", ylabel="Result")
    return ax

"""Distributions that users give as quantiles, samples or occupation times."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import (
    as_levels,
    as_non_negative,
    as_numbers,
    as_positive,
    check_resolved,
    one_each,
    one_or_each,
    without_infinite_rows,
)
from .._checks.messages import has_nan, missing, refuse, warn
from .._data.labels import Labels
from .._data.pairing import along_dimensions, in_curve_order, labels_of, with_ids
from .._runtime.arrays import AnyArray, as_working, epsilon, surely, surely_finite, where
from .._runtime.chunks import map_rows
from .._runtime.sizes import pad, padded_length
from .laws import Law, Observed, Piecewise, Table, midpoints
from .partial import read_table


def read_quantiles(
    values: Any, levels: Any, duration: Any, ids: Any
) -> tuple[Law, Observed, Labels]:
    array, labels = _as_batch(values, ids)
    if array.ndim != 2:
        raise ValueError(f"`values` must have shape (n, m) or (m,), not {array.shape}.")
    count, length = array.shape
    grid = midpoints(length) if levels is None else as_levels(levels, "levels")
    grid = one_each(grid, length, "levels", "quantile")
    time, coverage = _as_duration(duration, labels), np.ones(count)
    unordered = ~(grid[1:] > grid[:-1]).all() | (grid != grid).any()
    coverage = refuse(coverage, unordered, lambda _: "`levels` must increase.")
    array = as_working(array)
    if not (surely(array[:, 1:] >= array[:, :-1]) and surely_finite(array[:, [0, -1]])):
        array = without_infinite_rows(array, "values")
        coverage = refuse(
            where(has_nan(array), np.nan, coverage),
            map_rows(_falls, array, cost=length),
            lambda rows: (
                f"`values` must not decrease along a row, but do for {labels.name(rows)}. For "
                "raw readings use `from_samples`; to repair quantiles, `project_monotone`."
            ),
        )
    observed = Observed(as_working(coverage * time), as_working(coverage))
    return Table(array, as_working(grid[None])), observed, labels


def read_samples(values: Any, weights: Any, ids: Any) -> tuple[Law, Observed, Labels]:
    array, labels = _as_batch(values, ids)
    array = without_infinite_rows(array, "values")
    cells = along_dimensions(1.0 if weights is None else weights, values, "weights")
    cells = as_non_negative(cells, "weights")
    trailing = zip(cells.shape[::-1], array.shape[::-1], strict=False)
    if cells.ndim > array.ndim or any(a not in (1, b) for a, b in trailing):
        raise ValueError(
            f"`weights` of shape {cells.shape} do not broadcast against `values` of shape "
            f"{array.shape}."
        )
    cells = where(np.ones((1, *array.shape[1:]), bool), cells, 0)
    array, cells = (as_working(x.reshape(len(x), -1)) for x in (array, cells))
    size = padded_length(array, 1)
    rows = pad(array, size, np.nan, axis=1), pad(cells, size, 0, axis=1)
    law, observed = map_rows(_weighted_sample, rows, cost=size)
    if len(empty := missing(observed.duration)):
        warn(
            f"The exceedance is NaN for {labels.name(empty)}: no value with any weight is present."
        )
    return law, observed, labels


def read_survival(
    shares: Any, thresholds: Any, duration: Any, ids: Any
) -> tuple[Law, Observed, Labels]:
    array, labels = _as_batch(shares, ids, "shares")
    if array.ndim != 2:
        raise ValueError(f"`shares` must have shape (n, m) or (m,), not {array.shape}.")
    time = _as_duration(duration, labels)
    law, present = read_table(array, thresholds, time, labels)
    return law, Observed(as_working(present * time), as_working(present)), labels


def _as_batch(values: Any, ids: Any, name: str = "values") -> tuple[AnyArray, Labels]:
    """An array with a row for each distribution, and their labels."""
    array = as_numbers(values, name)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`{name}` must hold at least one row, but has shape {array.shape}.")
    array, indexed = (array[None], None) if array.ndim == 1 else (array, values)
    labels = with_ids(labels_of(indexed, len(array)), ids)
    if name == "values":
        check_resolved(array.reshape(len(array), -1), name, labels.name)
    return array, labels


def _as_duration(duration: Any, labels: Labels) -> Float[AnyArray, " #n"]:
    time = as_positive(in_curve_order(duration, labels, "duration"), "duration")
    return one_or_each(time, len(labels), "duration")


def _falls(quantiles: Float[Array, " m"]) -> Bool[Array, ""]:
    """Whether they decrease by more than rounding, judged by their bulk and not by a wild one."""
    tail = min(len(quantiles) // 10 + 1, (len(quantiles) - 1) // 2)
    bulk = jnp.maximum(jnp.abs(quantiles[tail]), jnp.abs(quantiles[-1 - tail]))
    rounding = min(epsilon() ** 0.6, 2e-6) * jnp.maximum(jnp.abs(quantiles[1:]), bulk)
    return jnp.any(jnp.diff(quantiles) < -rounding)


def _weighted_sample(row: tuple[Array, Array]) -> tuple[Piecewise, Observed]:
    values, cells = row
    values, weights = (jnp.where(jnp.isnan(values), 0, x) for x in (values, cells))
    duration = jnp.where(weights.sum() > 0, weights.sum(), jnp.nan)
    return Piecewise(values, weights, linear=False), Observed(duration, duration / cells.sum())

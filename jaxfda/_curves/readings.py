"""Check raw readings and put them in time order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import (
    AnyArray,
    adopt,
    extremes,
    float_type,
    is_concrete,
    numpy_for,
    own,
    to_jax,
)
from .._numerics.checks import check_size, flagged, one_or_each, require, warn
from .._numerics.chunks import spread_rows
from .._numerics.labels import Labels
from .._numerics.precise import Precise, check_resolved
from .._numerics.staging import compiled, everywhere
from .sampling import Sampling, describe, first_row, rows_agree, too_coarse
from .times import as_duration

_TOLERATED_LOSS = 0.05


def pack(readings: Float[AnyArray, " total"], lengths: np.ndarray) -> Float[AnyArray, "n N"]:
    """Cut one long array into rows of the given lengths, padded with NaN."""
    shape = len(lengths), max(int(lengths.max()), 1)
    check_size(shape, "The curves, padded to the longest,", "Handle the longest curves apart.")
    filled = np.arange(shape[1]) < lengths[:, None]
    if not is_concrete(readings):
        return jnp.where(filled, readings[np.cumsum(filled).reshape(shape) - 1], jnp.nan)
    rows = np.full(shape, np.nan, readings.dtype)
    rows[filled] = readings
    return rows


def from_arrays(
    values: Float[AnyArray, "n N"],
    times: Float[AnyArray, "#n N"],
    max_gap: Any,
    unit: str | None,
    labels: Labels,
    names: tuple[str, str] = ("values", "times"),
) -> tuple[Array, Sampling]:
    if max_gap is not None:
        max_gap = require(
            as_duration(max_gap, "max_gap", unit), lambda x: x > 0, "max_gap", "positive"
        )
        max_gap = jax.lax.stop_gradient(to_jax(one_or_each(max_gap, len(values), "max_gap")))
    if is_concrete(times):
        values, times = _sorted_by_time(values, np.asarray(times))
    else:
        values, times = _sorted_by_traced_time(to_jax(values), jax.lax.stop_gradient(times))
    if is_concrete(values):
        values, present = _checked(values, labels, names[0])
    else:
        values, present = _voided(to_jax(values))
    values, present = _timed(values, present, times, labels, names[1])

    precise = Precise.of(times)
    if is_concrete(precise) and rows_agree(precise):
        precise = first_row(precise)
    sampling = describe(precise, present, max_gap)
    if times.dtype.itemsize < 8 and jnp.issubdtype(times.dtype, jnp.floating):
        values = _unless_coarse(values, too_coarse(times, sampling), names[1])
    if max_gap is None and is_concrete(sampling):
        _warn_of_gaps(sampling, labels)
    return values, sampling


def _sorted_by_time(values: AnyArray, times: np.ndarray) -> tuple[AnyArray, np.ndarray]:
    if ((times[:, 1:] >= times[:, :-1]) | np.isnan(times[:, 1:])).all():
        return values, times
    order = np.argsort(times, axis=1, kind="stable")
    xp = numpy_for(values)
    return xp.take_along_axis(xp.asarray(values), order, 1), np.take_along_axis(times, order, 1)


@compiled
def _sorted_by_traced_time(values: Array, times: Array) -> tuple[Array, Array]:
    ordered = everywhere((times[:, 1:] >= times[:, :-1]) | jnp.isnan(times[:, 1:]))

    def reorder() -> tuple[Array, Array]:
        order = jnp.argsort(times, axis=1, stable=True)
        return jnp.take_along_axis(values, order, 1), jnp.take_along_axis(times, order, 1)

    return jax.lax.cond(ordered, lambda: (values, times), reorder)


def _checked(raw: AnyArray, labels: Labels, name: str) -> tuple[Array, np.ndarray]:
    """Concrete values in the working precision, and which of them are present."""
    with np.errstate(over="ignore"):
        kept = own(raw)
    values = spread_rows(adopt(kept))
    known = np.asarray(kept)
    low, high = extremes(known)
    present = np.ones((1, known.shape[1]), bool)
    if np.isnan(low):
        present = known == known
        low, high = np.fmin.reduce(known, None), np.fmax.reduce(known, None)
    if np.isinf([low, high]).any():
        raise ValueError(
            f"`{name}` is infinite in {float_type()} for "
            f"{labels.name(flagged(np.isinf(known).any(1)))}. Mark a missing reading with NaN."
        )
    check_resolved(raw, name, labels.name)
    return values, present


@compiled
def _voided(values: Array) -> tuple[Array, Array]:
    """Traced values, with any curve that holds an infinity made empty."""
    values = jnp.where(jnp.isinf(values).any(1, keepdims=True), jnp.nan, values)
    return values, ~jnp.isnan(values)


def _timed(
    values: Array, present: AnyArray, times: AnyArray, labels: Labels, name: str
) -> tuple[Array, AnyArray]:
    """Make sure that every reading has a finite time."""
    if is_concrete(times) and np.isfinite(times).all():
        return values, present
    xp = numpy_for((present, times))
    untimed = (xp.isinf(times) | (present & xp.isnan(times))).any(1)
    if not is_concrete(untimed):
        return jnp.where(untimed[:, None], jnp.nan, values), present & ~untimed[:, None]
    if untimed.any():
        culprits = labels.name(flagged(np.broadcast_to(untimed, len(labels))))
        raise ValueError(
            f"`{name}` is missing or infinite at a reading of {culprits}. Give every reading a "
            "time."
        )
    return values, present


def _unless_coarse(values: Array, coarse: AnyArray, name: str) -> Array:
    if not is_concrete(coarse):
        return jnp.where(coarse[:, None], jnp.nan, values)
    if coarse.any():
        raise ValueError(
            f"`{name}` came as float32, which is too coarse for their spacing. "
            "Pass NumPy float64, integers or datetimes."
        )
    return values


def _warn_of_gaps(sampling: Sampling, labels: Labels) -> None:
    lossy = np.asarray(sampling.lead).sum(1) < (1 - _TOLERATED_LOSS) * np.asarray(sampling.span)
    if lossy.any():
        warn(
            f"Over {_TOLERATED_LOSS:.0%} of the span of "
            f"{labels.name(flagged(np.broadcast_to(lossy, len(labels))))} lies in long gaps "
            "between readings, and counts as unobserved. Set `max_gap` to the longest gap that "
            "may be bridged."
        )

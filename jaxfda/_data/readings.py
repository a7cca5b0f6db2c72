"""Check raw readings and put them in time order."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import check_resolved, one_or_each, require
from .._checks.messages import flagged, refuse, warn
from .._checks.types import Duration
from .._runtime.arrays import (
    AnyArray,
    as_working,
    float_type,
    held_constant,
    is_float,
    known,
    surely,
    surely_finite,
    take,
    to_jax,
    where,
)
from .._runtime.chunks import map_rows, on_plain_mesh
from .._runtime.compiling import compiled_if_traced, either
from .._runtime.precise import Precise
from .._runtime.sizes import pad, padded_length
from .labels import Labels
from .pairing import in_curve_order
from .sampling import Sampling, evenly_spaced, find_gaps, rows_agree
from .times import as_duration

_TOLERATED_LOSS = 0.05


def from_arrays(
    values: Float[AnyArray, "n N"],
    times: Float[AnyArray, "#n N"],
    max_gap: Duration | None,
    unit: str | None,
    labels: Labels,
    names: tuple[str, str] = ("values", "times"),
    *,
    quiet: bool = False,
) -> tuple[Array, Sampling]:
    """The values in time order and the working precision, and how they were sampled.

    Unless `quiet`, it warns of curves that are mostly gaps.
    """
    limit, times = _as_max_gap(max_gap, unit, labels), held_constant(times)
    if not surely(_in_order(times)):
        order = _time_order(times)
        values, times = (take(x, (np.arange(len(x))[:, None], order)) for x in (values, times))
    values, present = _as_values(values, labels, names[0])
    if not surely_finite(times):
        untimed = ((abs(times) == np.inf) | (present & (times != times))).any(1)
        values = refuse(
            values,
            untimed,
            lambda rows: (
                f"`{names[1]}` is missing or infinite at a reading of {labels.name(rows)}. Give "
                "every reading a time."
            ),
        )
        present = present & ~untimed[:, None]
    sampling = sampling_at(times, present, limit, padded_length(values, 1))
    if times.dtype.itemsize < 8 and is_float(times):
        largest = abs(where(times == times, times, 0)).max(1)
        values = refuse(
            values,
            map_rows(_too_coarse, (largest, sampling.spacing, sampling.span), cost=1),
            lambda _: (
                f"`{names[1]}` came as float32, which is too coarse for their spacing. Pass NumPy "
                "float64, integers or datetimes."
            ),
        )
    lossy = sampling.elapsed.sum(1) < (1 - _TOLERATED_LOSS) * sampling.span
    if limit is None and not quiet and len(flagged(lossy)):
        warn(
            f"Over {_TOLERATED_LOSS:.0%} of the span of "
            f"{labels.name(flagged(np.broadcast_to(lossy, len(labels))))} lies in long gaps "
            "between readings, and counts as unobserved. Set `max_gap` to the longest gap that "
            "may be bridged."
        )
    return on_plain_mesh(to_jax(values)), sampling


def _as_max_gap(max_gap: Duration | None, unit: str | None, labels: Labels) -> AnyArray | None:
    if max_gap is None:
        return None
    limit = as_duration(in_curve_order(max_gap, labels, "max_gap"), "max_gap", unit)
    limit = require(limit, lambda x: x > 0, "max_gap", "positive")
    return held_constant(as_working(one_or_each(limit, len(labels), "max_gap")))


def _in_order(times: AnyArray) -> AnyArray:
    return (times[:, 1:] >= times[:, :-1]) | (times[:, 1:] != times[:, 1:])


@compiled_if_traced
def _time_order(times: AnyArray) -> AnyArray:
    unmoved = np.broadcast_to(np.arange(times.shape[1]), times.shape)
    return either(_in_order(times), lambda: unmoved, lambda: times.argsort(1, stable=True))


def _as_values(raw: AnyArray, labels: Labels, name: str) -> tuple[AnyArray, Bool[AnyArray, "#n N"]]:
    """The values, and which of them are present."""
    values = as_working(raw)
    present = np.ones((1, values.shape[1]), bool)
    if not surely_finite(values):
        values = refuse(
            values,
            (abs(values) == np.inf).any(1),
            lambda rows: (
                f"`{name}` is infinite in {float_type()} for {labels.name(rows)}. Mark a missing "
                "reading with NaN."
            ),
        )
        present = values == values
    check_resolved(raw, name, labels.name)
    return values, present


def sampling_at(
    times: AnyArray, present: AnyArray, max_gap: AnyArray | None, length: int
) -> Sampling:
    times = times[:1] if surely(rows_agree(times)) else times
    given = known((times, max_gap)) if len(times) == 1 and surely(present) else None
    if given and (even := evenly_spaced(given[0].astype(float), given[1], length)):
        return even
    precise = Precise.of(times).map(lambda part: pad(part, length, np.nan, axis=1))
    return find_gaps(precise, pad(present, length, False, axis=1), max_gap)


def _too_coarse(row: tuple[Array, Array, Array]) -> Array:
    """Whether times that came as float32 have lost too much of their spacing to rounding."""
    largest, spacing, span = row
    # Without an offset to remove, rounding matters only once it reaches the spacing itself.
    return jnp.spacing(largest) > spacing / jnp.where(largest > 2 * span, 64, 2)

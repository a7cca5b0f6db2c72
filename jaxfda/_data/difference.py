"""Subtract curves from curves, reading by reading."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.messages import refuse
from .._math.ordering import bisect, positions
from .._runtime.arrays import AnyArray, on_host, take, where
from .._runtime.chunks import map_rows
from .._runtime.compiling import compiled_if_traced, either
from .._runtime.precise import Precise
from .._runtime.primitives import at, count_true, running_count
from .calendars import Cut
from .labels import Labels
from .sampling import Curve, Sampling
from .thinning import without


def leeway(cut: Cut | None) -> float:
    """By what share of their spacing two times may differ, and be the same.

    That allows for rounding; and among periods, for a leap day's shift of monthly readings.
    """
    return 1e-3 if cut is None else 0.05


def subtract(
    curves: Curve, other: Curve, labels: Labels, slack: float
) -> tuple[Float[AnyArray, "n N"], Sampling]:
    """`other` has one row or as many. Neither's values are padded."""
    (values, sampling), length = curves, curves.values.shape[1]
    place, found, matched = _match(sampling.times, other.sampling, slack=slack)
    rows = np.arange(len(other.values))[:, None]
    kept = (sampling.present & found)[:, :length]
    subtrahend = where(found[:, :length], take(other.values, (rows, place[:, :length])), 0)
    difference = refuse(
        where(kept, on_host(values) - subtrahend, np.nan),
        (sampling.present & ~matched).any(1),
        lambda rows: (
            f"The times of {labels.name(rows)} do not match those of the curves subtracted, which "
            "must include them. Cut both with the same `period`, or bring both to one grid with "
            "`smooth(..., grid=)`."
        ),
    )
    return difference, without(sampling, ~found, bridged=True)


@compiled_if_traced
def _match(times: Precise, other: Sampling, *, slack: float) -> tuple[AnyArray, ...]:
    """For each time: its place in `other`, whether a reading is there, and whether one is due."""
    rows = max(times.shape[0], len(other.present), other.times.shape[0])

    def searched() -> tuple[AnyArray, ...]:
        return map_rows(
            _look_up, (times, other), cost=2 * (times.shape[1] + other.length), slack=slack
        )

    if times.shape[1] != other.length:
        return searched()
    offsets = times - other.times
    place = np.arange(other.length, dtype=np.int32)[None]
    same = (offsets == 0) | (times.parts[0] != times.parts[0])
    return either(same, lambda: (place, other.present, place >= 0), searched, rows)


def _look_up(
    row: tuple[Precise, Sampling], *, slack: float
) -> tuple[Int[Array, " N"], Array, Bool[Array, " N"]]:
    times, other = row
    place = bisect(lambda k: other.times.at(k) - times < 0, other.length, times.shape)
    before, after = (jnp.abs(other.times.at(place + k) - times) for k in (-1, 0))
    nearest = jnp.clip(jnp.where(after <= before, place, place - 1), 0, other.length - 1)
    listed = jnp.fmin(before, after) <= slack * jnp.nan_to_num(other.spacing)
    # A time that the other curve does not list may be a row missing from its table.
    earlier = at(running_count(other.present) - other.present, place)
    following = at(positions(other.present), earlier)
    in_hole = (
        (earlier > 0)
        & (earlier < count_true(other.present))
        & (other.times.at(following) - times > 0)
    )
    in_hole &= at(other.breaks(linear=False), following)
    return jnp.where(listed, nearest, 0), listed & at(other.present, nearest), listed | in_hole

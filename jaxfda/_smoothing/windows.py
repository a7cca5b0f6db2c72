"""Locate the times to fit among one curve's readings. Nothing here depends on the bandwidth."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._data.sampling import Sampling
from .._math.kernels import Kernel
from .._math.ordering import bisect, positions
from .._runtime.precise import Precise
from .._runtime.primitives import at, count_true, running_count, shifted


class Windows(NamedTuple):
    """For each of G target times, what a local fit there needs to know."""

    wanted: Bool[Array, " G"]
    """Whether the target is in observed time, on a curve with enough readings."""
    nearest: Int[Array, " G"]
    """The nearest usable reading."""
    centre: Precise
    """Its time."""
    offset: Float[Array, " G"]
    """The target's time, less the centre's."""
    needed: Float[Array, " G"]
    """The least distance that takes in enough distinct times."""
    widened: Float[Array, " G"]
    """The distance to use instead of one that does not."""
    skipped: tuple[Int[Array, " G"], Int[Array, " G"]] | None
    """The range of readings left out."""
    stretch: Int[Array, " G"]
    """Which stretch of readings the target lies in, counted from 1; or 0 if it is not wanted."""

    def too_narrow(self, bandwidth: Array, kernel: Kernel) -> Bool[Array, " G"]:
        # A reading must be well inside a window to count, or its weight would be mostly rounding.
        return self.needed >= (1 - 1e-4) * kernel.core * bandwidth


def locate(
    sampling: Sampling, targets: Precise | None, degree: int, leave_out: int | None
) -> Windows:
    """Windows at `targets`, or at the readings themselves if that is None.

    With `leave_out`, each window omits the readings at its own time and at that many either side.
    """
    distinct = sampling.distinct()
    first_at, rank = positions(distinct), running_count(distinct)
    times, count = sampling.times.at(first_at), rank[-1]
    asked = sampling.times if targets is None else targets

    def distance(index: Array) -> Array:
        return jnp.where((index >= 0) & (index < count), jnp.abs(times.at(index) - asked), jnp.inf)

    if targets is None:
        after = rank
    else:
        after = bisect(
            lambda index: (index < count) & (times.at(index) - asked <= 0), len(rank), asked.shape
        )
    left, right = (
        (after - 1, after) if leave_out is None else (after - 2 - leave_out, after + leave_out)
    )
    to_left, to_right = [
        [distance(start + way * k) for k in range(degree + 1)]
        for start, way in ((left, -1), (right, 1))
    ]
    # The degree + 1 nearest times are k on the left and the rest on the right, for some k.
    splits = (jnp.maximum(to_left[k], to_right[degree - 1 - k]) for k in range(degree))
    needed = functools.reduce(jnp.minimum, splits, jnp.minimum(to_left[-1], to_right[-1]))
    # A widened window also reaches both sides of its target, or it would extrapolate wildly.
    bracket = jnp.maximum(to_left[0], to_right[0])
    widened = 1.05 * jnp.maximum(
        needed, jnp.where((to_left[0] > 0) & (bracket < jnp.inf), bracket, 0)
    )

    stretches = at(running_count(sampling.starts), first_at)
    nearest = jnp.where(to_left[0] <= to_right[0], left, right)
    if targets is None:
        observed = sampling.present
    else:
        beyond = jnp.where(
            left < 0, sampling.margins[0], jnp.where(right >= count, sampling.margins[1], 0)
        )
        reach = jnp.fmax(beyond * (1 + 1e-5), jnp.nan_to_num(1e-3 * sampling.spacing))
        inside = (bracket < jnp.inf) & (at(stretches, left) == at(stretches, right))
        observed = inside | (jnp.minimum(to_left[0], to_right[0]) <= reach)
    skipped = None
    if leave_out is not None:
        skipped = at(first_at, left + 1), jnp.where(right < count, at(first_at, right), len(rank))
    wanted = observed & (needed < jnp.inf)
    centre = times.at(nearest)
    offset, needed, widened = (jnp.where(wanted, x, 0) for x in (asked - centre, needed, widened))
    stretch = jnp.where(wanted, at(stretches, nearest), 0)
    return Windows(wanted, at(first_at, nearest), centre, offset, needed, widened, skipped, stretch)


def without_holes(sampling: Sampling) -> Sampling:
    """One curve's times, as one stretch with a reading at each."""
    times = sampling.times
    present, index = ~jnp.isnan(times.parts[0]), jnp.arange(sampling.length)
    elapsed = jnp.nan_to_num(times - times.map(lambda part: shifted(part, 1, jnp.nan)))
    return sampling._replace(
        present=present, starts=present & (index == 0), elapsed=elapsed, span=elapsed.sum()
    )


def well_filled(sampling: Sampling, reach: Array, least: int) -> Bool[Array, " n"]:
    """For curves on shared times, whether each reading has `least` distinct times within `reach`.

    They must also be a fair share of the window, or powers taken about a hole would cancel.
    """
    times, length = sampling.times[0], sampling.present.shape[1]
    ends = jnp.stack([-reach, reach])[:, None]
    low, high = bisect(lambda k: times.at(k) - times[None] < ends, length, (2, length))
    before = jnp.pad(running_count(sampling.distinct()), ((0, 0), (1, 0)))
    enough = jnp.maximum(least, (high - low) // 16)
    short = at(before, high) - at(before, low) < enough[None]
    return count_true(sampling.present & short) == 0

"""Take readings out of curves, and with them the time that they stood for."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._math.ordering import latest, positions
from .._runtime.chunks import count_rows, map_rows
from .._runtime.compiling import compiled_if_traced, either
from .._runtime.precise import Precise
from .._runtime.primitives import at, running_count, shifted
from .sampling import SHORT_HOLE, Sampling, hole_of


def without(sampling: Sampling, dropped: Bool[Array, "#n N"], *, bridged: bool) -> Sampling:
    """If `bridged`, lines cross a few dropped readings, as on any clock. Otherwise nothing does."""
    return _without(sampling, dropped, bridged=bridged)._replace(times=sampling.times)


@compiled_if_traced
def _without(sampling: Sampling, dropped: Array, *, bridged: bool) -> Sampling:
    rows = sampling, dropped
    return either(
        ~(dropped & sampling.present),
        lambda: sampling._replace(times=Precise(())),
        lambda: map_rows(_one_without, rows, cost=2 * sampling.length, bridged=bridged),
        count_rows(rows),
    )


def _one_without(row: tuple[Sampling, Array], *, bridged: bool) -> Sampling:
    sampling, dropped = row
    times, present = sampling.times, sampling.present & ~dropped
    last = latest(present)
    previous, first = shifted(last, 1, last[0]), present & (jnp.arange(len(present)) == last[0])
    since = jnp.where(present, times - times.at(previous), 0)

    moment, stretch = running_count(sampling.distinct()), running_count(sampling.starts)
    lost = present & (moment > at(moment, previous) + 1)
    too_long = since > 2 * sampling.margins.max() if bridged else True
    starts = first | (present & (stretch > at(stretch, previous))) | (lost & too_long)
    # The readings on either side of a loss keep the time that they stood for, and gain none.
    steps, holes = (at(x, positions(sampling.distinct())) for x in (sampling.step, sampling.hole))
    own = at(steps, moment - 1)
    step = jnp.where(lost, (own + at(steps, at(moment, previous))) / 2, own)
    hole = jnp.maximum(hole_of(since / sampling.interval), SHORT_HOLE)
    return sampling._replace(
        times=Precise(()),
        present=present,
        starts=starts,
        elapsed=jnp.where(starts, 0, since),
        step=jnp.where(first | (since > 0), step, 0),
        hole=jnp.where(lost, hole, jnp.where(since > 0, at(holes, moment - 1), 0)),
        span=jnp.where(present.any(), times.at(last[-1]) - times.at(last[0]), 0),
    )

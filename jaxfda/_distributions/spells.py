"""Spells above a level, which a curve's distribution alone cannot show."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks.arguments import as_scalar, as_thresholds, check_size, require
from .._checks.types import Duration, Numbers
from .._data.curves import Curves, as_curves
from .._data.sampling import Sampling
from .._data.times import as_duration
from .._math.arithmetic import ratio
from .._runtime.arrays import as_working, to_jax
from .._runtime.chunks import BLOCK, in_blocks, map_rows
from .._runtime.primitives import running_count, shifted
from .laws import Piecewise
from .segments import share_above
from .transform import exceedance, unless_crowded


class Spells(NamedTuple):
    """The stretches of each curve at or above a level. All three are NaN for an empty curve.

    Attributes:
        number: How many there are.
        longest: The length of the longest, or 0.
        mean: Their mean length, or NaN if there are none.
    """

    number: Float[Array, "n *m"]
    longest: Float[Array, "n *m"]
    mean: Float[Array, "n *m"]


def spells(
    curves: Curves, u: Numbers, *, interpolation: str = "linear", min_length: Duration = 0
) -> Spells:
    """The number, longest and mean length of the stretches at or above u, such as heat waves.

    Lengths are exact for the interpolated curve. No spell runs across an unobserved gap, and a
    curve that only touches u for an instant makes none.

    Args:
        curves: Raw or smoothed curves.
        u: One threshold or several.
        interpolation: As in `exceedance`.
        min_length: Count only spells at least this long: a number or a `timedelta`. A
            shortfall that the clock's jitter explains, up to 2%, is forgiven.

    Returns:
        Three arrays, each `(n,)` for one threshold and `(n, m)` for m of them.

    Examples:
        >>> days = fda.Curves.from_grid([90, 91, 92, 80, 90])
        >>> [x.item() for x in fda.spells(days, 90, interpolation="step")]
        [2.0, 3.0, 2.0]
    """
    thresholds = as_thresholds(u, "u")
    least = as_scalar(
        as_duration(min_length, "min_length", as_curves(curves).time_unit), "min_length"
    )
    least = require(least, lambda x: x >= 0, "min_length", "non-negative")
    check_size(
        (len(curves), *thresholds.shape), "The result", "Ask about fewer thresholds at once."
    )
    row = timeline(curves, interpolation)
    cost, repeats = row.law.width * min(thresholds.size, BLOCK), -(-thresholds.size // BLOCK)
    return to_jax(map_rows(_spells, row, thresholds, as_working(least), cost=cost, repeats=repeats))


class Timeline(NamedTuple):
    """A curve's segments, with the times that put them in order."""

    law: Piecewise
    duration: Array
    sampling: Sampling


def timeline(curves: Curves, interpolation: str) -> Timeline:
    batch = exceedance(curves, interpolation=interpolation)
    law, duration = cast(Piecewise, batch.law), batch.observed.duration
    if not law.linear:
        duration = unless_crowded(curves, duration, "their order is unknown")
    return Timeline(law, duration, curves.sampling)


def _spells(row: Timeline, thresholds: Array, least: Array) -> Spells:
    segments = jax.tree.map(jnp.nan_to_num, row.law.segments())

    breaks = row.sampling.breaks(row.law.linear)
    # A spell that only the clock's jitter keeps short of the least length still counts.
    shortest = least * (1 - 1e-5) - jnp.minimum(2 * row.sampling.jitter, 0.02 * least)

    def measure(u: Array) -> Spells:
        above = segments.end >= u
        begins = above & (breaks | ~shifted(above, 1, True))
        lengths = jax.ops.segment_sum(
            segments.weights * share_above(segments, u), running_count(begins) - 1, len(above)
        )
        lengths = jnp.where(lengths >= shortest, lengths, 0)
        number = jnp.sum(lengths > 0, dtype=lengths.dtype)
        found = Spells(number, lengths.max(), ratio(lengths.sum(), number, jnp.nan))
        return jax.tree.map(
            lambda x: jnp.where(jnp.isnan(row.duration + least) | jnp.isnan(u), jnp.nan, x), found
        )

    return jax.tree.map(
        lambda x: x.reshape(thresholds.shape), in_blocks(jax.vmap(measure), thresholds.reshape(-1))
    )

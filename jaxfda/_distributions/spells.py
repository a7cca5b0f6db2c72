"""Spells beyond a level, which a curve's distribution alone cannot show."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_scalar, as_thresholds, check_size, require
from .._checks.printing import fields_text
from .._checks.types import Duration, Frame, Numbers
from .._data.curves import Curves, as_curves
from .._data.thinning import without
from .._data.times import as_duration
from .._math.arithmetic import ratio
from .._runtime.arrays import AnyArray, as_working, known, surely, to_jax, where
from .._runtime.chunks import BLOCK, in_blocks, map_rows
from .._runtime.sizes import trim
from .episodes import Query, list_spells
from .runs import Rules, find_spells
from .transform import Timeline, timeline

_FIELDS = "number", "longest", "mean", "total"


class _Three(NamedTuple):
    number: Float[Array, "n *m"]
    longest: Float[Array, "n *m"]
    mean: Float[Array, "n *m"]


@jax.tree_util.register_pytree_with_keys_class
class Spells(_Three):
    """Each curve's spells. It unpacks into the first three, and all are NaN for an empty curve.

    Attributes:
        number: How many there are.
        longest: The length of the longest, or 0.
        mean: Their mean length, or NaN if there are none.
        total: The sum of their lengths.
    """

    total: Float[Array, "n *m"] = None  # pyright: ignore[reportAssignmentType]
    _query: Query | None = None

    def __new__(cls, number: Any, longest: Any, mean: Any, total: Any = None, query: Any = None):
        found = super().__new__(cls, number, longest, mean)
        vars(found).update(total=total, _query=query)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"`Spells` cannot be changed, so {name!r} cannot be set.")

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A row for each spell: id, `start`, `end`, `length`, `peak` and `area`.

        The start and end are dates if the times were. As steps, a spell starts at its first
        reading. `peak` is the value furthest beyond the level, and `area` is that between curve and
        level, where the curve is beyond it. With several levels there is also a column `threshold`.
        `backend` is `"pandas"` or `"polars"`.
        """
        if self._query is None or known(self) is None:
            raise TypeError(
                "Only the result of a plain call of `spells` can list them, since their number "
                "depends on the data. Call it outside `jit`, `vmap` and the like."
            )
        return list_spells(self._query, backend)

    def __repr__(self) -> str:
        return fields_text(self, *_FIELDS)

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        """The curves stay behind, or a Monte Carlo study would store every replicate's."""
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "Spells":
        return cls(*leaves)


def spells(
    curves: Curves,
    u: Numbers,
    *,
    below: bool = False,
    strict: bool = False,
    min_length: Duration = 0,
    min_break: Duration = 0,
    onset: Duration = 0,
    interpolation: str = "linear",
) -> Spells:
    """The stretches at or above u, such as heat waves; or at or below it, such as low glucose.

    Lengths are exact for the interpolated curve. No spell runs across unobserved time, and a curve
    that only touches u for an instant makes none. Each duration is a number or a `timedelta`, and
    a shortfall that the clock's jitter explains, up to 2%, is forgiven.

    Args:
        curves: Raw or smoothed curves.
        u: One threshold or several.
        below: Look below u, not above.
        strict: Leave out time spent exactly at u.
        min_length: Count only spells at least this long, once they are joined.
        min_break: Join spells with a shorter break between them. The break counts in the length.
        onset: A spell starts only with an unbroken stretch this long. Shorter ones may extend it.
        interpolation: As in `exceedance`.

    Returns:
        Arrays that are `(n,)` for one threshold and `(n, m)` for m of them, and a table on request.

    Examples:
        >>> days = fda.Curves.from_grid([90, 91, 92, 80, 90])
        >>> fda.spells(days, 90, interpolation="step")
        Spells(number=[2.0], longest=[3.0], mean=[2.0], total=[4.0])
        >>> fda.spells(days, 90, interpolation="step", min_break=2).to_frame()
           id  start  end  length  peak  area
        0   0    0.0  5.0     5.0  92.0   3.0
    """
    thresholds, rules = as_thresholds(u, "u"), _as_rules(curves, min_length, min_break, onset)
    check_size(
        (len(curves), *thresholds.shape), "The result", "Ask about fewer thresholds at once."
    )
    row, side = timeline(curves, interpolation), {"below": bool(below), "strict": bool(strict)}
    cost, repeats = row.law.width * min(thresholds.size, BLOCK), -(-thresholds.size // BLOCK)
    found = map_rows(_summary, row, thresholds, rules, cost=cost, repeats=repeats, **side)
    return Spells(*to_jax(found), query=Query(curves, row, thresholds, rules, **side))


def without_spells(
    curves: Curves,
    u: Numbers,
    *,
    below: bool = False,
    strict: bool = False,
    min_length: Duration = 0,
    min_break: Duration = 0,
    onset: Duration = 0,
    interpolation: str = "linear",
) -> Curves:
    """The same curves with their `spells` unobserved, as when a device was not worn.

    The readings in each spell are dropped, and nothing is drawn or smoothed across it. So steps
    lose exactly its length, and lines the time from the reading before it to the one after.
    `coverage` falls by as much.

    Args:
        curves: Raw or smoothed curves.
        u: One threshold.
        below: As in `spells`, like the rest.
        strict: Leave out time spent exactly at u.
        min_length: Drop only spells at least this long.
        min_break: Join spells with a shorter break between them, and drop the break too.
        onset: A spell starts only with an unbroken stretch this long.
        interpolation: How spells are measured.

    Returns:
        Curves at the same times, with NaN in the spells.

    Examples:
        >>> counts = fda.Curves.from_grid([5, 0, 0, 0, 7, 0, 9])
        >>> fda.without_spells(counts, 0, below=True, min_length=2).values.tolist()
        [[5.0, nan, nan, nan, 7.0, 0.0, 9.0]]
    """
    level = as_scalar(as_thresholds(u, "u"), "u")
    rules, row = _as_rules(curves, min_length, min_break, onset), timeline(curves, interpolation)
    side = {"below": bool(below), "strict": bool(strict)}
    dropped, spoilt = map_rows(_within, row, level, rules, cost=row.law.width, **side)
    unknown = trim(dropped, curves.values.shape[1], axis=1) | spoilt[:, None]
    sampling, whole = curves.sampling, curves.whole
    if whole is None:
        steps, lines = (sampling.extent(linear)[:, None] for linear in (False, True))
        whole = where(np.array([[True, False]]), steps, lines)
    return dataclasses.replace(
        curves,
        values=to_jax(as_working(where(unknown, np.nan, curves.values))),
        sampling=without(sampling, dropped, bridged=False),
        whole=whole,
    )


def _as_rules(curves: Curves, min_length: Any, min_break: Any, onset: Any) -> Rules:
    def read(value: Any, name: str) -> AnyArray:
        length = as_scalar(as_duration(value, name, as_curves(curves).time_unit), name)
        return as_working(require(length, lambda x: x >= 0, name, "non-negative"))

    pause, start = read(min_break, "min_break"), read(onset, "onset")
    start = None if surely(start == 0) else start
    plain = surely(pause == 0) and start is None
    return Rules(read(min_length, "min_length"), None if plain else pause, start)


def _is_spoilt(u: Array, rules: Rules) -> Array:
    """Whether some traced argument was bad."""
    return jnp.isnan(u) | jnp.isnan(sum(jax.tree.leaves(rules)))


def _summary(
    row: Timeline, thresholds: Array, rules: Rules, *, below: bool, strict: bool
) -> list[Array]:
    def measure(u: Array) -> list[Array]:
        lengths = find_spells(row, u, rules, below, strict).lengths
        number, total = jnp.sum(lengths > 0, dtype=lengths.dtype), lengths.sum()
        found = number, lengths.max(), ratio(total, number, jnp.nan), total
        return [
            jnp.where(jnp.isnan(row.duration) | _is_spoilt(u, rules), jnp.nan, x) for x in found
        ]

    found = in_blocks(jax.vmap(measure), thresholds.reshape(-1))
    return [x.reshape(thresholds.shape) for x in found]


def _within(
    row: Timeline, u: Array, rules: Rules, *, below: bool, strict: bool
) -> tuple[Array, Array]:
    within = find_spells(row, u, rules, below, strict).within
    return within & ~jnp.isnan(row.duration), _is_spoilt(u, rules)

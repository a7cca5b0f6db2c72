"""A batch of exceedance distributions, and the questions that it answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import along_dimensions, in_curve_order, labels_of, select
from .._curves.tables import long_frame
from .._numerics.arrays import (
    AnyArray,
    adopt,
    eagerly,
    epsilon,
    is_concrete,
    namespace,
    own,
    take_rows,
    view,
)
from .._numerics.checks import (
    as_count,
    as_non_negative,
    as_numbers,
    as_positive,
    check_size,
    flagged,
    missing,
    one_each,
    one_or_each,
    require,
    warn,
    without_infinity,
)
from .._numerics.chunks import BLOCK, map_rows
from .._numerics.labels import Labels
from .._numerics.precise import check_resolved
from . import questions
from .laws import Law, Piecewise, Soft, Table, graded_levels, midpoints, stored_levels

_MOST_LEVELS = 10**6  # Float32 could not tell many more apart.


class Observed(NamedTuple):
    duration: Float[AnyArray, " n"]
    coverage: Float[AnyArray, " n"]


class Exceedance(eqx.Module):
    """n distributions, each of the values that one curve takes over its observed time.

    Methods give shape `(n,)` for a scalar argument and `(n, m)` for m of them. A curve with no
    observed time gives NaN. Index with a slice, mask or array of positions to select curves.
    """

    law: Law
    observed: Observed
    labels: Labels = eqx.field(static=True)

    @staticmethod
    def from_quantiles(
        values: Any, levels: Any = None, *, duration: Any = 1.0, ids: Any = None
    ) -> "Exceedance":
        """Distributions from rows of quantiles, joined by lines and constant beyond the end levels.

        Args:
            values: Non-decreasing rows, `(n, m)` or `(m,)`. A row with a NaN is a missing curve.
            levels: m increasing levels in [0, 1]; by default (j + ½)/m.
            duration: The time that `time_above` divides up: a number, or one for each row.
            ids: A unique label for each row.

        Examples:
            >>> fda.Exceedance.from_quantiles([0.0, 8.0], levels=[0, 1]).survival(6).tolist()
            [0.25]
        """
        array = _as_batch(values)
        if array.ndim != 2:
            raise ValueError(f"`values` must have shape (n, m) or (m,), not {array.shape}.")
        count, length = array.shape
        levels = (
            midpoints(length)
            if levels is None
            else one_each(_as_levels(levels, "levels"), length, "levels", "quantile")
        )
        labels = labels_of(values if getattr(values, "ndim", 1) > 1 else None, count, ids)
        check_resolved(array, "values", labels.name)
        duration = in_curve_order(duration, labels, "duration")
        duration = one_or_each(as_positive(duration, "duration"), count, "duration")
        with eagerly((array, levels, duration)):
            xp = namespace(array, levels, duration)
            unordered = ~(xp.diff(levels) > 0).all() | xp.isnan(levels).any()
            if len(flagged(unordered)):
                raise ValueError("`levels` must increase.")
            array, falling, absent = _faults(array)
            if len(rows := flagged(falling)):
                raise ValueError(
                    f"`values` must not decrease along a row, but do for {labels.name(rows)}. "
                    "For raw readings use `from_samples`; to repair quantiles, `project_monotone`."
                )
            valid = xp.where(falling | unordered | absent, np.nan, 1.0)
            law = Table(own(array), own(levels[None]))
            return Exceedance(law, Observed(own(valid * duration), own(valid)), labels)

    @staticmethod
    def from_samples(values: Any, weights: Any = None, *, ids: Any = None) -> "Exceedance":
        """Distributions of raw samples, or of random fields over their cells.

        `duration` is the total weight of the cells that are not masked, so with cell areas as
        weights, `time_above` is an area.

        Args:
            values: The first axis is the batch and the rest are the domain. NaN masks a cell.
            weights: Non-negative weights that broadcast against `values`, by name if both are
                xarray arrays; by default 1.
            ids: A unique label for each distribution.

        Examples:
            >>> field = [[[1.0, 5.0], [3.0, float("nan")]]]
            >>> fda.Exceedance.from_samples(field, weights=[[1, 2], [1, 2]]).survival(3).tolist()
            [0.75]
        """
        array = _without_infinite_rows(_as_batch(values))
        weights = along_dimensions(1.0 if weights is None else weights, values, "weights")
        weights = as_non_negative(weights, "weights")
        trailing = zip(weights.shape[::-1], array.shape[::-1], strict=False)
        if weights.ndim > array.ndim or any(a not in (1, b) for a, b in trailing):
            raise ValueError(
                f"`weights` of shape {weights.shape} do not broadcast against `values` of shape "
                f"{array.shape}."
            )
        labels = labels_of(values if getattr(values, "ndim", 1) > 1 else None, len(array), ids)
        check_resolved(array.reshape(len(array), -1), "values", labels.name)
        with eagerly((array, weights)):
            xp = namespace(array, weights)
            weights = xp.broadcast_to(weights, array.shape).reshape(len(array), -1)
            array = array.reshape(len(array), -1)
            observed = xp.where(xp.isnan(array), 0, weights)
            total = observed.sum(1)
            duration = xp.where(total > 0, total, np.nan)
            law = Piecewise(own(xp.where(xp.isnan(array), 0, array)), own(observed), linear=False)
            result = Exceedance(
                law, Observed(own(duration), own(duration / weights.sum(1))), labels
            )
        if len(empty := missing(result.observed.duration)):
            warn(
                f"The exceedance is NaN for {labels.name(empty)}: no value with any weight is "
                "present."
            )
        return result

    @property
    def duration(self) -> Float[Array, " n"]:
        """Each curve's observed time."""
        return adopt(self.observed.duration)

    @property
    def coverage(self) -> Float[Array, " n"]:
        """That time as a share of the curve's span."""
        return adopt(self.observed.coverage)

    @property
    def ids(self) -> np.ndarray:
        """A unique label for each curve."""
        return self.labels.ids

    def survival(self, u: Any) -> Float[Array, "n *m"]:
        """S(u), the share of observed time at or above u, exact for the interpolated curve."""
        return _ask(self, questions.survival, as_thresholds(u, "u"))

    def cdf(self, u: Any) -> Float[Array, "n *m"]:
        """F(u) = 1 − S(u), the share of observed time strictly below u."""
        return _ask(self, questions.cdf, as_thresholds(u, "u"))

    def time_above(self, u: Any) -> Float[Array, "n *m"]:
        """The time at or above u."""
        return _ask(self, questions.time_above, as_thresholds(u, "u"))

    def time_below(self, u: Any) -> Float[Array, "n *m"]:
        """The time strictly below u."""
        return _ask(self, questions.time_below, as_thresholds(u, "u"))

    def time_between(self, low: Any, high: Any) -> Float[Array, "n *m"]:
        """The time from `low` to `high`, both included, such as glucose time in range."""
        low, high = as_thresholds(low, "low"), as_thresholds(high, "high")
        if is_concrete((low, high)) and np.any(np.asarray(low) > np.asarray(high)):
            raise ValueError("`low` must not exceed `high`.")
        return _ask(self, questions.time_between, low, high)

    def quantile(self, q: Any) -> Float[Array, "n *m"]:
        """Q(q), the least value that the curve is at or below for a share q of the time."""
        return _ask(self, questions.quantile, _as_levels(q, "q"))

    def density(self, u: Any, delta: Any = None) -> Float[Array, "n *m"]:
        """The difference quotient (F(u + δ) − F(u − δ)) / 2δ, eq. 15 of the exceedance paper.

        Near the ends of a curve's range the interval is cut to that range, and outside it the
        density is 0. δ defaults to 5% of the range.
        """
        return _ask(self, questions.density, as_thresholds(u, "u"), *_as_delta(delta))

    def force_of_centrality(self, u: Any, delta: Any = None) -> Float[Array, "n *m"]:
        """`density` / `survival`: how fast time above u falls as u rises. NaN where S(u) = 0."""
        return _ask(self, questions.force, as_thresholds(u, "u"), *_as_delta(delta))

    def to_frame(self, u: Any, *, backend: str = "pandas") -> Any:
        """A long table of id, `threshold`, `survival`, `time_above` and `duration`.

        `backend` is `"pandas"` or `"polars"`.
        """
        thresholds = np.asarray(as_thresholds(u, "u")).reshape(-1)
        rows = np.repeat(np.arange(len(self)), len(thresholds))
        columns = {
            "threshold": np.tile(thresholds, len(self)),
            "survival": np.asarray(self.survival(thresholds)).ravel(),
            "time_above": np.asarray(self.time_above(thresholds)).ravel(),
            "duration": np.asarray(self.duration)[rows],
        }
        return long_frame(self.labels, rows, columns, backend)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "Exceedance":
        rows, labels = select(self.labels, index)
        return Exceedance(*take_rows((self.law, self.observed), rows, len(self)), labels)

    def __repr__(self) -> str:
        return f"Exceedance({len(self):,} distribution{'s' * (len(self) > 1)})"


def _ask(
    batch: Exceedance, question: Callable[..., Array], *arguments: AnyArray, internal: bool = False
) -> Array:
    shape = np.broadcast_shapes(*(x.shape for x in arguments))
    check_size((len(batch), *shape), "The result", "Ask about fewer curves or values at once.")
    with eagerly(arguments):
        flat = [own(namespace(x).broadcast_to(x, shape).reshape(-1)) for x in arguments]
    # Levels add next to nothing to the work of inverting a hard distribution.
    inverts = question is questions.quantile and not isinstance(batch.law, Soft)
    at_once = 2 if inverts else min(len(flat[0]), BLOCK)
    cost = batch.law.width * at_once + len(flat[0])
    rows = laws_of(batch)
    return map_rows(
        questions.answer, rows, flat, cost=cost, internal=internal, question=question, shape=shape
    )


def laws_of(batch: Exceedance) -> tuple[Law, AnyArray]:
    """Rows for `map_rows`: each curve's law, and its duration, which is NaN if it has none."""
    return batch.law.padded(), batch.observed.duration


def as_exceedance(value: Any, name: str) -> Exceedance:
    if not isinstance(value, Exceedance):
        raise TypeError(
            f"`{name}` must be an `Exceedance`, not {type(value).__name__}. "
            "Use `exceedance(curves)` or `Exceedance.from_quantiles(values)`."
        )
    return value


def as_thresholds(value: Any, name: str) -> AnyArray:
    return require(as_numbers(value, name), lambda u: u == u, name, "a number")


def choose_levels(count: int | None, batch: Exceedance) -> Float[AnyArray, " m"]:
    """`count` midpoints if given; else the levels that the batch is stored at; else graded ones."""
    if count is None:
        stored = stored_levels(batch.law)
        return graded_levels() if stored is None else stored
    count = as_count(count, "levels", 1, _MOST_LEVELS)
    check_size((len(batch), count), "The table of quantiles", "Use fewer `levels`.")
    return midpoints(count)


def tabulate(batch: Exceedance, levels: Float[AnyArray, " m"]) -> Float[AnyArray, "n m"]:
    """Every curve's quantiles. Missing curves hold NaN."""
    stored = stored_levels(batch.law)
    known = is_concrete((stored, levels, batch.observed.duration)) and not len(
        missing(batch.observed.duration)
    )
    if isinstance(batch.law, Table) and known and np.array_equal(view(batch.law.levels)[0], levels):
        return batch.law.quantiles
    return _ask(batch, questions.quantile, levels, internal=True)


def _as_batch(values: Any) -> AnyArray:
    array = as_numbers(values, "values")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`values` must hold at least one row, but has shape {array.shape}.")
    return array[None] if array.ndim == 1 else array


def _without_infinite_rows(array: AnyArray) -> AnyArray:
    if is_concrete(array):
        return without_infinity(array, "values")
    return jnp.where(jnp.isinf(array).any(range(1, array.ndim), keepdims=True), jnp.nan, array)


def _faults(quantiles: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The rows without infinities; which decrease by more than rounding; and which hold a NaN."""
    xp = namespace(quantiles)
    if xp is np:  # The usual case takes one pass: rows that rise between finite ends are finite.
        flat, length = quantiles.reshape(-1), quantiles.shape[1]
        rising = flat[1:] >= flat[:-1]
        rising[length - 1 :: length] = True
        if (
            rising.all()
            and np.isfinite(quantiles[:, 0]).all()
            and np.isfinite(quantiles[:, -1]).all()
        ):
            none = np.zeros(len(quantiles), bool)
            return quantiles, none, none
    quantiles = _without_infinite_rows(quantiles)
    # Rounding is judged by the bulk of a row, so that one wild quantile cannot excuse a fall.
    tail = min(quantiles.shape[1] // 10 + 1, (quantiles.shape[1] - 1) // 2)
    bulk = xp.maximum(abs(quantiles[:, tail]), abs(quantiles[:, -1 - tail]))
    rounding = min(epsilon() ** 0.6, 2e-6) * xp.maximum(abs(quantiles[:, 1:]), bulk[:, None])
    falling = (xp.diff(quantiles, axis=1) < -rounding).any(1)
    return quantiles, falling, xp.isnan(quantiles).any(1)


def _as_levels(value: Any, name: str) -> AnyArray:
    return require(as_numbers(value, name), lambda q: (q >= 0) & (q <= 1), name, "from 0 to 1")


def _as_delta(delta: Any) -> tuple[AnyArray, ...]:
    return () if delta is None else (as_positive(delta, "delta"),)

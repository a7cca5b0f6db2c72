"""A batch of exceedance distributions, and the questions that it answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import (
    as_count,
    as_non_negative,
    as_numbers,
    as_positive,
    as_share,
    as_thresholds,
    check_resolved,
    check_size,
    one_each,
    one_or_each,
    require,
    without_infinite_rows,
)
from .._checks.messages import flagged, has_nan, missing, refuse, warn
from .._checks.types import Frame, Ids, Numbers, Selector
from .._data.labels import Labels
from .._data.pairing import along_dimensions, in_curve_order, labels_of, select, with_ids
from .._data.tables import long_frame
from .._runtime.arrays import (
    AnyArray,
    as_working,
    epsilon,
    known,
    on_host,
    surely,
    surely_finite,
    take_rows,
    to_jax,
    where,
)
from .._runtime.chunks import BLOCK, map_rows
from .._runtime.sizes import pad, padded_length
from . import functionals
from .laws import Distribution, Law, Piecewise, Soft, Table, graded_levels, midpoints, stored_levels
from .partial import Partial, is_cut, read_table

_MOST_LEVELS = 10**6  # Float32 could not tell many more apart.


class Observed(NamedTuple):
    duration: Float[AnyArray, " n"]
    coverage: Float[AnyArray, " n"]


class Exceedance(eqx.Module):
    """n distributions, each of the values that one curve takes over its observed time.

    Methods give shape `(n,)` for a scalar argument and `(n, m)` for m of them. A curve with no
    observed time gives NaN. Index with a slice, mask or array of positions to select curves.
    Equations are those of the exceedance paper.
    """

    law: Law
    observed: Observed
    labels: Labels = eqx.field(static=True)

    @staticmethod
    def from_quantiles(
        values: Numbers,
        levels: Numbers | None = None,
        *,
        duration: Numbers = 1.0,
        ids: Ids | None = None,
    ) -> "Exceedance":
        """Distributions from rows of quantiles, joined by lines and constant beyond the end levels.

        Args:
            values: Non-decreasing rows, `(n, m)` or `(m,)`. A row with a NaN is a missing curve.
            levels: m increasing levels in [0, 1]; by default (j + ½)/m.
            duration: The time that `time_above` divides up: a number, or one for each row.
            ids: A unique label for each row.

        Returns:
            A distribution for each row.

        Examples:
            >>> fda.Exceedance.from_quantiles([0.0, 8.0], levels=[0, 1]).survival(6).tolist()
            [0.25]
        """
        array, labels = _as_batch(values, ids)
        if array.ndim != 2:
            raise ValueError(f"`values` must have shape (n, m) or (m,), not {array.shape}.")
        count, length = array.shape
        grid = midpoints(length) if levels is None else _as_levels(levels, "levels")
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
        return Exceedance(Table(array, as_working(grid[None])), observed, labels)

    @staticmethod
    def from_samples(
        values: Numbers, weights: Numbers | None = None, *, ids: Ids | None = None
    ) -> "Exceedance":
        """Distributions of raw samples, or of random fields over their cells.

        `duration` is the total weight of the cells that are not masked, so with cell areas as
        weights, `time_above` is an area.

        Args:
            values: The first axis is the batch and the rest are the domain. NaN masks a cell.
            weights: Non-negative weights that broadcast against `values`, by name if both are
                xarray arrays; by default 1.
            ids: A unique label for each distribution.

        Returns:
            A distribution for each entry along the first axis.

        Examples:
            >>> field = [[[1.0, 5.0], [3.0, float("nan")]]]
            >>> fda.Exceedance.from_samples(field, weights=[[1, 2], [1, 2]]).survival(3).tolist()
            [0.75]
        """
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
                f"The exceedance is NaN for {labels.name(empty)}: no value with any weight is "
                "present."
            )
        return Exceedance(law, observed, labels)

    @staticmethod
    def from_survival(
        shares: Numbers, thresholds: Numbers, *, duration: Numbers = 1.0, ids: Ids | None = None
    ) -> "Exceedance":
        """Distributions from a table of occupation times, joined by lines between its thresholds.

        A row that ends above 0 does not say how high that time is spent, nor one that starts under
        1 how low. Answers that depend on it, such as the mean or a far quantile, are NaN. Distances
        are refused until you take `clipped()`. Tests and tuning see only the table's range.

        Args:
            shares: The share of time at or above each threshold: `(n, m)`, or `(m,)` for one curve.
                A row with a NaN is a missing curve.
            thresholds: One for each column.
            duration: The time that `time_above` divides up: a number, or one for each row.
            ids: A unique label for each row.

        Returns:
            A distribution for each row.

        Examples:
            >>> table = fda.Exceedance.from_survival([1, 0.5, 0.25], [0, 10, 20], duration=24)
            >>> table.time_above([5, 20]).tolist()
            [[18.0, 6.0]]
        """
        array, labels = _as_batch(shares, ids, "shares")
        if array.ndim != 2:
            raise ValueError(f"`shares` must have shape (n, m) or (m,), not {array.shape}.")
        time = _as_duration(duration, labels)
        law, present = read_table(array, thresholds, time, labels)
        return Exceedance(law, Observed(as_working(present * time), as_working(present)), labels)

    def clipped(self) -> "Exceedance":
        """With any time that lies outside a `from_survival` table put at the table's ends."""
        law = self.law.clipped if isinstance(self.law, Partial) else self.law
        return Exceedance(law, self.observed, self.labels)

    @property
    def duration(self) -> Float[Array, " n"]:
        """Each curve's observed time."""
        return to_jax(self.observed.duration)

    @property
    def coverage(self) -> Float[Array, " n"]:
        """That time as a share of the curve's span."""
        return to_jax(self.observed.coverage)

    @property
    def ids(self) -> np.ndarray:
        """A unique label for each curve."""
        return self.labels.ids

    def survival(self, u: Numbers) -> Float[Array, "n *m"]:
        """S(u), the share of observed time at or above u: eq. 13, exact for the joined readings."""
        return self._evaluate(functionals.survival, as_thresholds(u, "u"))

    def cdf(self, u: Numbers) -> Float[Array, "n *m"]:
        """F(u) = 1 − S(u), the share of observed time strictly below u."""
        return self._evaluate(functionals.cdf, as_thresholds(u, "u"))

    def time_above(self, u: Numbers) -> Float[Array, "n *m"]:
        """The time at or above u."""
        return self._evaluate(functionals.time_above, as_thresholds(u, "u"))

    def time_below(self, u: Numbers) -> Float[Array, "n *m"]:
        """The time strictly below u."""
        return self._evaluate(functionals.time_below, as_thresholds(u, "u"))

    def time_between(self, low: Numbers, high: Numbers) -> Float[Array, "n *m"]:
        """The time from `low` to `high`, both included, such as glucose time in range."""
        ends = as_thresholds(low, "low"), as_thresholds(high, "high")
        if (given := known(ends)) and np.any(given[0] > given[1]):
            raise ValueError("`low` must not exceed `high`.")
        return self._evaluate(functionals.time_between, *ends)

    def quantile(self, q: Numbers) -> Float[Array, "n *m"]:
        """Q(q), the least value that the curve is at or below for a share q of its time: eq. 14."""
        return self._evaluate(functionals.quantile, _as_levels(q, "q"))

    def mean(self) -> Float[Array, " n"]:
        """The mean value over observed time."""
        return self._evaluate(functionals.mean, np.zeros(()))

    def expectile(self, level: Numbers) -> Float[Array, "n *m"]:
        """The value that minimises the mean `expectile_loss`, at levels strictly inside (0, 1)."""
        levels = as_share(level, "level")
        return self._evaluate(functionals.expectile, levels, np.float64(1) - levels)

    def expected_shortfall(self, level: Numbers) -> Float[Array, "n *m"]:
        """The mean beyond that quantile: of the highest values, which fill 1 − `level` of the time.

        Examples:
            >>> fda.Exceedance.from_samples([1.0, 2, 3, 10]).expected_shortfall(0.5).tolist()
            [6.5]
        """
        levels = as_share(level, "level")
        return self._evaluate(functionals.expected_shortfall, levels, np.float64(1) - levels)

    def density(self, u: Numbers, delta: Numbers | None = None) -> Float[Array, "n *m"]:
        """The difference quotient (F(u + δ) − F(u − δ)) / 2δ, eq. 15 of the exceedance paper.

        Near the ends of a curve's range the interval is cut to that range, and outside it the
        density is 0. δ defaults to 5% of the range.
        """
        return self._evaluate(functionals.density, as_thresholds(u, "u"), *_as_delta(delta))

    def force_of_centrality(self, u: Numbers, delta: Numbers | None = None) -> Float[Array, "n *m"]:
        """`density` / `survival`, eq. 16: how fast time above u falls. NaN where S(u) = 0."""
        return self._evaluate(functionals.force, as_thresholds(u, "u"), *_as_delta(delta))

    def to_frame(self, u: Numbers, *, backend: str = "pandas") -> Frame:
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

    def __getitem__(self, index: Selector) -> "Exceedance":
        rows, labels = select(self.labels, index)
        return Exceedance(*take_rows((self.law, self.observed), rows, len(self)), labels)

    def __repr__(self) -> str:
        return f"Exceedance({len(self):,} distribution{'s' * (len(self) > 1)})"

    def rows(self) -> Distribution:
        """The arrays alone, for `map_rows`. Ids must stay out of what is compiled."""
        return Distribution(self.law, self.observed.duration)

    def _evaluate(self, functional: Callable[..., Array], *arguments: AnyArray) -> Array:
        found = _evaluate(self, functional, *arguments)
        cut = flagged(is_cut(self.law)) if isinstance(self.law, Partial) else ()
        if len(cut) and len(unknown := np.intersect1d(missing(found), cut)):
            warn(
                f"Part of the answer is unknown, and so NaN, for {self.labels.name(unknown)}: it "
                "depends on time spent outside the `from_survival` table's thresholds."
            )
        return to_jax(found)


def _evaluate(
    batch: Exceedance, functional: Callable[..., Array], *arguments: AnyArray
) -> AnyArray:
    shape = np.broadcast_shapes(*(x.shape for x in arguments))
    check_size((len(batch), *shape), "The result", "Ask about fewer curves or values at once.")
    flat = [as_working(where(np.ones(shape, bool), x, 0).reshape(-1)) for x in arguments]
    # Levels add next to nothing to the work of inverting a hard distribution.
    inverts, soft = functional is functionals.quantile, isinstance(batch.law, Soft)
    cost = batch.law.width * (2 if inverts and not soft else min(len(flat[0]), BLOCK)) + len(
        flat[0]
    )
    repeats = -(-len(flat[0]) // BLOCK) if soft or not inverts else 1
    repeats *= 8 if soft or functional is functionals.expectile else 1
    options = {"cost": cost, "repeats": repeats, "functional": functional}
    found = map_rows(functionals.evaluate, batch.rows(), flat, **options)
    return found.reshape(len(batch), *shape)


def as_exceedance(value: Any, name: str, *, whole: bool = True) -> Exceedance:
    """If they must be `whole`, distributions from a table that stops short are refused."""
    if not isinstance(value, Exceedance):
        raise TypeError(
            f"`{name}` must be an `Exceedance`, not {type(value).__name__}. "
            "Use `exceedance(curves)` or `Exceedance.from_quantiles(values)`."
        )
    if not (whole and isinstance(value.law, Partial)):
        return value
    duration = refuse(
        value.observed.duration,
        is_cut(value.law),
        lambda rows: (
            f"`{name}` is unknown outside its table's thresholds for {value.labels.name(rows)}, "
            "and this needs whole distributions. Extend the table to shares of 1 and 0; or take "
            "`.clipped()`, to put that time at the table's ends."
        ),
    )
    return Exceedance(value.law.clipped, value.observed._replace(duration=duration), value.labels)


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
    same = stored is not None and len(stored) == len(levels) and surely(stored == levels)
    if same and isinstance(batch.law, Table) and surely_finite(batch.observed.duration):
        return on_host(batch.law.quantiles)
    return _evaluate(batch, functionals.quantile, levels)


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


def _as_levels(value: Any, name: str) -> AnyArray:
    return require(as_numbers(value, name), lambda q: (q >= 0) & (q <= 1), name, "from 0 to 1")


def _as_delta(delta: Any) -> tuple[AnyArray, ...]:
    return () if delta is None else (as_positive(delta, "delta"),)

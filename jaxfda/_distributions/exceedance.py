"""A batch of exceedance distributions, and the questions that it answers."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import (
    as_count,
    as_levels,
    as_positive,
    as_share,
    as_thresholds,
    check_size,
)
from .._checks.messages import flagged, missing, refuse, warn
from .._checks.types import Frame, Ids, Numbers, Selector
from .._data.labels import Labels
from .._data.pairing import select
from .._data.tables import long_frame
from .._runtime.arrays import (
    AnyArray,
    as_working,
    known,
    on_host,
    surely,
    surely_finite,
    take_rows,
    to_jax,
    where,
)
from .._runtime.chunks import BLOCK, map_rows
from . import functionals
from .given import read_quantiles, read_samples, read_survival
from .laws import Distribution, Law, Observed, Soft, Table, graded_levels, midpoints, stored_levels
from .partial import Partial, is_cut

_MOST_LEVELS = 10**6  # Float32 could not tell many more apart.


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
        return Exceedance(*read_quantiles(values, levels, duration, ids))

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
        return Exceedance(*read_samples(values, weights, ids))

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
        return Exceedance(*read_survival(shares, thresholds, duration, ids))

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
        """That time as a share of the curve's span, or of its whole period."""
        return to_jax(self.observed.coverage)

    @property
    def ids(self) -> np.ndarray:
        """A unique label for each curve."""
        return self.labels.ids

    def survival(self, u: Numbers, *, strict: bool = False) -> Float[Array, "n *m"]:
        """S(u), the share of observed time at or above u, or only above it if `strict`.

        That is eq. 13, exact for the joined readings.
        """
        share = functionals.strict_survival if strict else functionals.survival
        return self._evaluate(share, as_thresholds(u, "u"))

    def cdf(self, u: Numbers) -> Float[Array, "n *m"]:
        """F(u) = 1 − S(u), the share of observed time strictly below u."""
        return self._evaluate(functionals.cdf, as_thresholds(u, "u"))

    def time_above(self, u: Numbers, *, strict: bool = False) -> Float[Array, "n *m"]:
        """The time at or above u, or only above it if `strict`."""
        time = functionals.time_strictly_above if strict else functionals.time_above
        return self._evaluate(time, as_thresholds(u, "u"))

    def time_below(self, u: Numbers) -> Float[Array, "n *m"]:
        """The time strictly below u."""
        return self._evaluate(functionals.time_below, as_thresholds(u, "u"))

    def time_between(self, low: Numbers, high: Numbers) -> Float[Array, "n *m"]:
        """The time from `low` to `high`, both included, such as glucose time in range."""
        ends = as_thresholds(low, "low"), as_thresholds(high, "high")
        if (given := known(ends)) and np.any(given[0] > given[1]):
            raise ValueError("`low` must not exceed `high`.")
        return self._evaluate(functionals.time_between, *ends)

    def area_above(self, u: Numbers) -> Float[Array, "n *m"]:
        """∫ max(Y(t) − u, 0) dt over observed time: degree-days, or area over a glucose limit.

        For a soft distribution the maximum is a softplus.

        Examples:
            >>> fda.exceedance(fda.Curves.from_grid([0, 4, 0])).area_above([0, 2]).tolist()
            [[4.0, 1.0]]
        """
        return self._evaluate(functionals.area_above, as_thresholds(u, "u"))

    def area_below(self, u: Numbers) -> Float[Array, "n *m"]:
        """∫ max(u − Y(t), 0) dt over observed time, such as heating degree-days."""
        return self._evaluate(functionals.area_below, as_thresholds(u, "u"))

    def quantile(self, q: Numbers) -> Float[Array, "n *m"]:
        """Q(q), the least value that the curve is at or below for a share q of its time: eq. 14."""
        return self._evaluate(functionals.quantile, as_levels(q, "q"))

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


def _as_delta(delta: Any) -> tuple[AnyArray, ...]:
    return () if delta is None else (as_positive(delta, "delta"),)

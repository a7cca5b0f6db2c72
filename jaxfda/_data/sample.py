"""How much each row of a sample counts, and which rows depend on each other."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import as_numbers, as_weights
from .._checks.messages import has_nan
from .._checks.types import Ids, Numbers, Times
from .._math.arithmetic import ratio, weighted_mean
from .._math.ordering import own_order
from .._runtime.arrays import (
    AnyArray,
    as_working,
    held_constant,
    known,
    surely,
    take,
    to_jax,
    where,
)
from .._runtime.compiling import compiled
from .._runtime.primitives import running_count
from .._runtime.sizes import pad
from .labels import Labels, factorise, group_codes
from .pairing import companion, groups_of, labels_of, ordered_categories
from .resampling import Resampling
from .series import Series, read_series, read_times
from .tables import warn_of_lookalikes

_MOST_SCORED = 2048


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A fit's weights and dependence, from which its hold-outs and its resampling follow.

    Build one with `Sample.of`. Rows in one group may depend on each other in any way. Groups are
    independent, unless they are neighbours in time, or were drawn within a survey's strata.

    Attributes:
        weights: Each row's weight, which is zero for one that is left out.
        groups: A code from 0 for each row's group.
    """

    weights: Float[Array, " n"]
    groups: Int[Array, " n"]
    complete: Bool[Array, " n"]
    """False for padding and for rows with a NaN, which no reweighting brings in."""
    keys: tuple[Float[Array, " n"], ...]
    """Columns of the data. Random draws go by these, so that the rows' order cannot matter."""
    strata: Int[Array, " n"] | None = None
    series: Series | None = None
    crossed: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the groups run side by side through the series, as stations do."""

    @staticmethod
    def of(
        data: Numbers,
        *,
        weights: Numbers | None = None,
        groups: Ids | None = None,
        order: Times | None = None,
        strata: Ids | None = None,
    ) -> "Sample":
        """The sample for an estimator of your own.

        Args:
            data: A row for each observation. Rows with a NaN get no weight.
            weights: A non-negative weight for each row. Only their ratios matter.
            groups: A label for each row; by default each row is its own group.
            order: Each row's place in time. The blocks' length is chosen from `data` less a
                straight line in time, so pass residuals if you have them.
            strata: A label for each row's stratum, in a survey.

        Returns:
            The sample, with its rows in the order of `data`.

        Examples:
            >>> sample = fda.Sample.of([1.0, float("nan"), 3.0], groups=["b", "a", "b"])
            >>> sample.weights.tolist(), sample.groups.tolist()
            ([1.0, 0.0, 1.0], [1, 0, 1])
        """
        array = as_working(as_numbers(data, "data"))
        if array.ndim == 0 or array.size == 0:
            raise ValueError(
                f"`data` must have a row for each observation, not shape {array.shape}."
            )
        rows, labels = array.reshape(len(array), -1), labels_of(data, len(array))
        keys = tuple(rows[:, k] for k in sorted({0, rows.shape[1] // 2, rows.shape[1] - 1}))
        sample = read_sample(labels, None, Design(weights, groups, order, strata), ~has_nan(rows))
        if sample.series is not None:
            sample = sample.with_blocks(_detrended(sample.fitted_to(rows), sample), 2)
        return to_jax(sample.ordered_by(*keys))

    def ordered_by(self, *keys: Array) -> "Sample":
        return dataclasses.replace(self, keys=held_constant(keys))

    def padded(self, size: int) -> "Sample":
        return jax.tree.map(lambda column: pad(column, size, 0), self)

    def fitted_to(self, array: Float[AnyArray, "rows ..."]) -> Float[AnyArray, "n ..."]:
        """An array padded as this is, with zeros in the rows that are not complete."""
        complete = self.complete[: len(array)]
        if not surely(complete):
            array = where(complete.reshape(-1, *[1] * (array.ndim - 1)), array, 0)
        return pad(array, len(self.weights), 0)

    def with_weights(self, weights: Float[AnyArray, " rows"]) -> "Sample":
        return dataclasses.replace(self, weights=as_working(self.fitted_to(weights)))

    def with_blocks(self, residuals: Float[AnyArray, "n m"], parameters: Any) -> "Sample":
        """The series cut into blocks that suit the residuals of a fit with so many parameters."""
        series = _with_blocks(*held_constant((self.series, residuals, self.weights, parameters)))
        return dataclasses.replace(self, series=series)

    def count_groups(self) -> float:
        """How many groups have any weight; infinity while that is not known."""
        rows = known((self.groups, self.weights))
        return math.inf if rows is None else len(np.unique(rows[0][rows[1] > 0]))

    def group_sums(self, terms: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
        """A row for each group's code."""
        return jax.ops.segment_sum(terms, self.groups, len(self.groups))

    def may_predict(self, held_out: "Sample") -> Bool[Array, "*k n"]:
        """The rows from which cross-validation may predict a held-out one, or each of several."""
        groups, own = jnp.broadcast_arrays(self.groups, held_out.groups[..., None])
        apart = groups != own
        if self.series is not None and held_out.series is not None:
            places, own = jnp.broadcast_arrays(self.series.place, held_out.series.place[..., None])
            apart &= jnp.abs(places - own) >= held_out.series.length[..., None]
        return apart & jnp.broadcast_to(self.weights > 0, apart.shape)

    def scored_rows(self) -> tuple[Int[Array, " k"], Float[Array, " k"]]:
        """The rows that cross-validation holds out in turn, and the weight of each one's error."""
        return _scored_rows(self)

    def resamplings(self) -> list[Resampling]:
        """One; or two if groups cross a series, and then the more cautious result stands."""
        by_group = Resampling(self.weights, self.numbered()[1], self.strata, as_working(1.0))
        if self.series is None:
            return [by_group]
        by_block = Resampling(self.weights, self.series.block, None, take(self.series.inflation, 0))
        return [by_group, by_block] if self.crossed else [by_block]

    def count_clusters(self) -> tuple[float, int]:
        """The fewest clusters that any resampling has, as for `count_groups`; and the strata."""
        if (sample := known(self)) is None:
            return math.inf, 1
        used = sample.weights > 0
        blocks = math.inf if sample.series is None else len(np.unique(sample.series.block[used]))
        strata = 1 if sample.strata is None else len(np.unique(sample.strata[used]))
        return min(self.count_groups(), blocks), strata

    @property
    def cluster_name(self) -> str:
        if self.series is not None:
            return "or more groups and blocks of time" if self.crossed else "blocks of time"
        return "independent curves or groups" if self.strata is None else "clusters within strata"

    def describe(self) -> str:
        """Its dependence in words, to follow a number of curves."""
        if (sample := known(self)) is None or sample.weights.ndim > 1:
            return ""
        used, groups = sample.weights > 0, self.count_groups()
        if sample.strata is not None:
            return f" in {groups:,} clusters of {self.count_clusters()[1]:,} strata"
        text = f" in {groups:,} groups" if groups < used.sum() else ""
        if sample.series is not None:
            text += f"{' and' * bool(text)} in {sample.series.block.max() + 1:,} blocks of time"
        return text

    def numbered(self) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
        """Each row's place, and its group's number, in the order of the data that they hold."""
        return _numbered(self)


class Design(NamedTuple):
    """A fit's arguments as the user gave them: arrays, columns, or the names of columns."""

    weights: Any = None
    groups: Any = None
    order: Any = None
    strata: Any = None


def read_sample(labels: Labels, table: Any, design: Design, complete: AnyArray) -> Sample:
    """The design, which may name columns of `table`, in the curves' order."""
    count = len(labels)
    weights = as_weights(companion(design.weights, table, labels, "weights"), count)
    groups = group_codes(groups_of(design.groups, table, labels), count)
    sample = Sample(where(complete, weights, 0), groups, complete, ())
    if design.order is not None and design.strata is not None:
        raise ValueError("Give `order` for a series in time, or `strata` for a survey, not both.")
    if design.order is not None:
        order = companion(design.order, table, labels, "order")
        times = read_times(order, count, ordered_categories(design.order, table))
        series, crossed = read_series(times, groups)
        weights = where((abs(times) < np.inf).all(), sample.weights, np.nan)
        return dataclasses.replace(sample, weights=weights, series=series, crossed=crossed)
    if design.strata is not None:
        strata, names = factorise(
            companion(design.strata, table, labels, "strata"), count, "strata"
        )
        warn_of_lookalikes(names, design.strata if isinstance(design.strata, str) else "strata")
        # Surveys number their clusters afresh in each stratum.
        groups = group_codes(strata * count + groups, count)
        sample = dataclasses.replace(sample, groups=groups, strata=strata.astype(np.int32))
        check_clusters(sample, 1)
    return sample


def check_clusters(sample: Sample, needed: int) -> None:
    """Refuse a design with fewer degrees of freedom than are `needed`."""
    clusters, strata = sample.count_clusters()
    if clusters - strata >= needed:
        return
    if sample.strata is not None:
        raise ValueError(
            f"The design has too few clusters: {clusters} in {strata} strata leave "
            f"{clusters - strata} degrees of freedom, and this needs {needed}. Check that `groups` "
            "names the clusters within `strata`, or merge strata."
        )
    kind = "curves or `groups`" if sample.series is None else "`groups` or times in `order`"
    raise ValueError(
        f"There are too few clusters to measure uncertainty: {clusters}, where this needs "
        f"{needed + 1}. A cluster is one of the independent {kind}."
    )


def evenly_through(
    keys: Sequence[Array], used: Bool[Array, " n"], phase: Callable = lambda slots: 0.5
) -> tuple[Array, Array]:
    """Up to 2,048 used rows, so that tuning takes linear time; and which slots hold one.

    They are spread evenly through the order of `keys`, so that neither the order of the rows nor
    their padding chooses them. `phase` says how far into its own stretch of that order each lies.
    """
    order, count = own_order(keys, used), used.sum()
    slots = jnp.arange(min(len(used), _MOST_SCORED))
    spread = ((slots + phase(slots)) * (count / _MOST_SCORED)).astype(slots.dtype)
    return order[
        jnp.where(count > _MOST_SCORED, jnp.minimum(spread, count - 1), slots)
    ], slots < count


@compiled
def _scored_rows(sample: Sample) -> tuple[Array, Array]:
    rows, filled = evenly_through(sample.keys, sample.weights > 0)
    return rows, sample.weights[rows] * filled


@compiled
def _numbered(sample: Sample) -> tuple[Array, Array]:
    order = own_order(sample.keys, sample.weights > 0)
    groups, places = sample.groups[order], jnp.arange(len(order), dtype=jnp.int32)
    first = jax.ops.segment_min(places, groups, len(groups))
    numbers = (running_count(first[groups] == places) - 1)[first[sample.groups]]
    return places.at[order].set(places), numbers


@compiled
def _with_blocks(series: Any, residuals: Array, weights: Array, parameters: Any) -> Series:
    return series.with_blocks(residuals, weights, parameters)


@compiled
def _detrended(data: Float[Array, "n m"], sample: Any) -> Float[Array, "n m"]:
    time, weights = sample.series.place[:, None] * 1.0, sample.weights
    time, data = (x - weighted_mean(x, weights)[None] for x in (time, data))
    slopes = ratio(weighted_mean(time * data, weights), weighted_mean(time**2, weights))
    return data - time * slopes[None]

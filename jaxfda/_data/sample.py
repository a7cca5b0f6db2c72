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
from .._checks.types import Ids, Numbers
from .._math.ordering import own_order
from .._runtime.arrays import AnyArray, as_working, held_constant, known, surely, to_jax, where
from .._runtime.compiling import compiled
from .._runtime.primitives import running_count
from .._runtime.sizes import pad, trim
from .labels import Labels, group_codes
from .pairing import companion, groups_of, labels_of

_MOST_SCORED = 2048
_MOST_JACKKNIFE_BLOCKS = 256
_LEFT_OUT = 1e-3  # Not zero, or leaving out a category's only group would make a fit singular.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A fit's weights and dependence, from which its hold-outs and its resampling follow.

    Build one with `Sample.of`. Rows in one group may depend on each other in any way.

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

    @staticmethod
    def of(data: Numbers, *, weights: Numbers | None = None, groups: Ids | None = None) -> "Sample":
        """The sample for an estimator of your own.

        Args:
            data: A row for each observation. Rows with a NaN get no weight.
            weights: A non-negative weight for each row. Only their ratios matter.
            groups: A label for each row; by default each row is its own group.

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
        return to_jax(read_sample(labels, None, weights, groups, ~has_nan(rows)).ordered_by(*keys))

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
        return jnp.where(self.weights > 0, groups != own, False)

    def scored_rows(self) -> tuple[Int[Array, " k"], Float[Array, " k"]]:
        """The rows that cross-validation holds out in turn, and the weight of each one's error."""
        return _scored_rows(self)

    def resampling(self, count: int) -> "Resampling":
        """For the first `count` rows, which are all but the padding."""
        return Resampling(trim(self.weights, count), trim(self.numbered()[1], count))

    def numbered(self) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
        """Each row's place, and its group's number, in the order of the data that they hold."""
        return _numbered(self)


def read_sample(
    labels: Labels, table: Any, weights: Any, groups: Any, complete: AnyArray
) -> Sample:
    """A fit's `weights` and `groups`, which may name columns of `table`, in the curves' order."""
    weights = as_weights(companion(weights, table, labels, "weights"), len(labels))
    codes = group_codes(groups_of(groups, table, labels), len(labels))
    return Sample(where(complete, weights, 0), codes, complete, ())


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


class Resampling(NamedTuple):
    """Random and systematic changes to a sample, each of which treats a group as one."""

    weights: Float[Array, " n"]
    groups: Int[Array, " n"]

    @property
    def blocks(self) -> int:
        """How many sets of groups the jackknife leaves out in turn."""
        return min(len(self.weights), _MOST_JACKKNIFE_BLOCKS)

    def bootstrap(self, key: Array) -> Float[Array, " n"]:
        """The Bayesian bootstrap's weights, under which no category ever drops out."""
        return self.weights * jax.random.exponential(key, self.weights.shape)[self.groups]

    def jackknife(self, block: Array) -> Float[Array, " n"]:
        return self.weights * jnp.where(self.groups % self.blocks == block, _LEFT_OUT, 1)

    def filled_blocks(self) -> Bool[Array, " blocks"]:
        return jax.ops.segment_sum(self.weights, self.groups % self.blocks, self.blocks) > 0

    def signs(self, key: Array) -> Float[Array, " n"]:
        return jax.random.rademacher(key, self.weights.shape, float)[self.groups]

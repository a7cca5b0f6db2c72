"""The names of a batch's items, carried beside its arrays."""

import dataclasses
import datetime
import functools
from typing import Any, Literal

import narwhals.dependencies as frames
import numpy as np

from .._checks.arguments import as_utc_array, one_each, tidy_entries
from .._checks.messages import flagged, listing
from .._runtime.arrays import AnyArray, known

# Where ids came from: nowhere; an unnamed pandas index of integers, which may be only the rows that
# a filter left; the user; or a long table, whose curves are sorted out of the user's sight.
Origin = Literal["position", "row numbers", "given", "table"]


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """Unique ids. They are static to JAX, so estimators keep them out of what they compile."""

    ids: np.ndarray
    origin: Origin
    columns: tuple[str, ...] = ()
    """What the ids are called, if anything, by which tables pair with them."""
    edges: np.ndarray | None = None
    """For pieces of records, `(n, 2)`: when each one's period began and ended, since 1970."""

    def __post_init__(self) -> None:
        self.ids.flags.writeable = False

    @staticmethod
    def of(ids: Any, count: int) -> "Labels":
        if ids is None:
            return Labels(np.arange(count), "position")
        array = np.array(one_each(as_labels(ids, "ids").reshape(-1), count, "ids"))
        codes = _codes(array, "ids")
        if len(repeated := np.flatnonzero(np.bincount(codes)[codes] > 1)):
            raise ValueError(
                "`ids` must be unique, but repeats "
                f"{listing(dict.fromkeys(as_keys(array[repeated])))}. Give repeated records ids "
                "in two parts, such as (person, day)."
            )
        return Labels(array, "given", names_of(ids))

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def keys(self) -> tuple:
        return tuple(as_keys(self.ids))

    @functools.cached_property
    def parts(self) -> list[np.ndarray]:
        """The ids' first entries, second entries and so on, if they are tuples; else just them."""
        if not isinstance(self.ids[0], tuple):
            return [self.ids]
        import pandas as pd

        return [np.asarray(pd.Index(part)) for part in zip(*self.ids, strict=True)]

    @property
    def records(self) -> list[tuple]:
        """For pieces of records, each one's id without its period."""
        return [key[:-1] if isinstance(key, tuple) else () for key in self.keys]

    def __hash__(self) -> int:
        return hash(self.keys)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Labels)
            and (self.origin, self.columns, self.keys) == (other.origin, other.columns, other.keys)
            and np.array_equal(self.edges, other.edges)  # pyright: ignore[reportArgumentType]
        )

    def name(self, positions: np.ndarray) -> str:
        return listing(self.ids[positions], "curve")

    def select(self, index: Any) -> tuple[Any, "Labels"]:
        """The positions that a slice, mask or index array picks, and their labels.

        A resample with repeats, or a traced one, is numbered afresh, since ids must stay unique.
        """
        if known(index) is None:
            if index.dtype == bool:
                raise TypeError("A mask must be fixed while tracing, since it sets the size.")
            return index.reshape(-1), Labels.of(None, index.size)
        if isinstance(index, tuple):
            raise TypeError("Index with one slice, mask or array of positions; it selects curves.")
        index = index if isinstance(index, slice) else np.asarray(index)
        if not isinstance(index, slice) and index.size == 0:
            index = index.astype(int)
        positions = np.arange(len(self))[index].reshape(-1)
        if len(positions) == 0:
            raise ValueError("The selection is empty. It must keep at least one curve.")
        if len(np.unique(positions)) < len(positions):
            return positions, Labels.of(None, len(positions))
        edges = None if self.edges is None else self.edges[positions]
        return positions, dataclasses.replace(self, ids=self.ids[positions], edges=edges)


def as_labels(labels: Any, name: str) -> np.ndarray:
    """An array with one entry for each label, with text tidied and dates in UTC."""
    if frames.is_pandas_dataframe(labels):
        labels = labels.set_index(list(labels.columns)).index
    if getattr(labels, "nlevels", 1) > 1:
        levels = (as_labels(labels.get_level_values(k), name) for k in range(labels.nlevels))
        labels = list(zip(*map(as_keys, levels), strict=True))
    if isinstance(labels, list) and labels and isinstance(labels[0], tuple):
        return np.fromiter(labels, object, len(labels))
    if (array := known(as_utc_array(labels, name))) is None:
        raise TypeError(f"`{name}` must be fixed while tracing. Close over it, as a NumPy array.")
    if array.dtype.kind == "f" and (np.spacing(np.abs(array[np.isfinite(array)])) > 1).any():
        raise ValueError(
            f"`{name}` holds ids too long for {array.dtype}, which may have merged some. Read them "
            "as text, or as pandas' 'Int64'."
        )
    return tidy_entries(array) if array.dtype.kind in "OUT" else array


def as_keys(labels: np.ndarray) -> list[Any]:
    """Python objects that are equal if the labels are, whatever a date's type or resolution."""
    if labels.dtype.kind in "mM":
        return labels.astype(f"{labels.dtype.kind}8[us]").tolist()
    if labels.dtype != object:
        return labels.tolist()
    midnight = datetime.time()
    return [
        datetime.datetime.combine(x, midnight) if type(x) is datetime.date else x
        for x in labels.tolist()
    ]


def names_of(labels: Any) -> tuple[str, ...]:
    """The names of a table's columns, an index's levels or a series, if it has them all."""
    if frames.is_pandas_dataframe(labels):
        names = tuple(labels.columns)
    else:
        names = labels.names if frames.is_pandas_index(labels) else [getattr(labels, "name", None)]
    return tuple(map(str, names)) if all(name and isinstance(name, str) for name in names) else ()


def factorise(labels: Any, count: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A code from 0 for each item, and the sorted labels that the codes stand for."""
    labels = one_each(as_labels(labels, name), count, name)
    codes = _codes(labels, name)
    return codes, labels[np.unique(codes, return_index=True)[1]]


def group_codes(groups: Any, count: int) -> AnyArray:
    """Each item's group. Without `groups`, each item is its own."""
    codes = np.arange(count) if groups is None else factorise(groups, count, "groups")[0]
    return codes.astype(np.int32)


def _codes(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.dtype == object:
        import pandas as pd

        codes = pd.factorize(labels, sort=True)[0]
        absent = codes < 0
    else:
        codes = np.unique(labels, return_inverse=True)[1]
        absent = labels != labels
    if len(positions := flagged(absent)):
        raise ValueError(f"`{name}` is missing at {listing(positions, 'position')}. Fill it in.")
    return codes

"""The names of a batch's items, carried beside its arrays."""

import dataclasses
import functools
from typing import Any

import numpy as np

from .arrays import is_concrete
from .checks import as_array, flagged, listing, one_each


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """Unique ids. They are static to JAX, so estimators keep them out of what they compile."""

    ids: np.ndarray
    columns: tuple[str, ...] = ()
    """The id columns of the table that the items came from, by which other tables pair with them.
    """

    def __post_init__(self) -> None:
        self.ids.flags.writeable = False

    @staticmethod
    def of(ids: Any, count: int) -> "Labels":
        if ids is None:
            return Labels(np.arange(count))
        ids = np.array(one_each(_fixed(ids, "ids").reshape(-1), count, "ids"))
        codes = _codes(ids, "ids")
        if len(repeated := np.flatnonzero(np.bincount(codes)[codes] > 1)):
            raise ValueError(
                "`ids` must be unique, but repeats "
                f"{listing(dict.fromkeys(ids[repeated].tolist()))}. Give repeated records their "
                "own ids, and pass what they share as `groups`."
            )
        return Labels(ids)

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def _key(self) -> tuple:
        return self.columns, tuple(self.ids.tolist())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Labels) and self._key == other._key)

    def name(self, positions: np.ndarray) -> str:
        return listing(self.ids[positions], "curve")

    def select(self, index: Any) -> tuple[Any, "Labels"]:
        """The positions that a slice, mask or index array picks, and their labels.

        A resample with repeats, or a traced one, is numbered afresh, since ids must stay unique.
        """
        if not is_concrete(index):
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
        return positions, Labels(self.ids[positions], self.columns)


def factorise(labels: Any, count: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A code from 0 for each item, and the sorted labels that the codes stand for."""
    labels = one_each(_fixed(labels, name), count, name)
    codes = _codes(labels, name)
    return codes, labels[np.unique(codes, return_index=True)[1]]


def group_codes(groups: Any, count: int) -> np.ndarray:
    """Each item's group. Without `groups`, each item is its own."""
    codes = np.arange(count) if groups is None else factorise(groups, count, "groups")[0]
    return codes.astype(np.int32)


def _fixed(labels: Any, name: str) -> np.ndarray:
    array = as_array(labels, name)
    if not is_concrete(array):
        raise TypeError(f"`{name}` must be fixed while tracing. Close over it, as a NumPy array.")
    return np.asarray(array)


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

"""Read and write long pandas and Polars tables."""

import collections
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jaxtyping import Float

from .._checks.arguments import as_numbers, check_size, is_table, tidy, tidy_entries
from .._checks.messages import flagged, listing, warn
from .._runtime.arrays import AnyArray, known
from .labels import Labels, as_keys, as_labels, factorise
from .times import zone_of


def as_table(frame: Any, name: str, index_names: Sequence[str] = ()) -> nw.DataFrame:
    """Any eager dataframe. Levels of a pandas index that are in `index_names` become columns."""
    if not is_table(frame):
        raise TypeError(
            f"`{name}` must be a pandas or Polars dataframe, not {type(frame).__name__}."
        )
    # Stray spaces in a header are no part of a name.
    names = [tidy(x) if isinstance(x, str) else x for x in frame.columns]
    if repeated := [x for x, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"`{name}` has {listing(repeated, 'column')} twice. Rename or drop one.")
    if nw.dependencies.is_pandas_dataframe(frame):
        levels = [x for x in frame.index.names if x in index_names and x not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
    table = nw.from_native(frame, eager_only=True)
    spellings = {
        x: key for x in table.columns for key in index_names if _same_name(x, key) and x != key
    }
    return table.rename(spellings) if spellings else table


def _same_name(first: Any, second: Any) -> bool:
    return tidy(str(first)) == tidy(str(second))


def series_of(table: nw.DataFrame, name: str) -> nw.Series:
    found = [x for x in table.columns if _same_name(x, name)]
    if len(found) != 1:
        raise ValueError(f"The table has no column {name!r}. Its columns are {table.columns}.")
    return table.get_column(found[0])


def column(table: nw.DataFrame, name: str) -> np.ndarray:
    """A column as a NumPy array: numbers, UTC datetimes, or objects with blank text as None."""
    series = series_of(table, name)
    if isinstance(series.dtype, nw.Datetime) and series.dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if series.dtype.is_integer() and series.null_count():
        whole = series.fill_null(0).to_numpy()
        if np.abs(whole).max() >= 2**53:  # As floats, which NaN needs, they would be rounded.
            return np.where(series.is_null().to_numpy(), np.array(None), whole.astype(object))
    array = series.to_numpy()
    return tidy_entries(array) if array.dtype.kind in "OUT" else array


def declared_order(series: Any) -> list[Any]:
    """The categories of a pandas categorical or a Polars enum, in their order; otherwise none."""
    categories = getattr(getattr(series, "dtype", None), "categories", None)
    # A Polars categorical has no order of its own, only a function by this name.
    if not hasattr(categories, "to_numpy"):
        return []
    return as_keys(as_labels(categories, "categories"))


def is_blank(array: np.ndarray) -> np.ndarray:
    return np.equal(array, None) if array.dtype == object else array != array  # pyright: ignore


def read_ids(keys: list[np.ndarray], columns: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, and the sorted ids that the codes stand for: tuples, for several columns."""
    coded = [
        factorise(_whole_if_possible(key), len(key), name)
        for key, name in zip(keys, columns, strict=True)
    ]
    for (_, ids), name in zip(coded, columns, strict=True):
        warn_of_lookalikes(ids, name)
    if len(coded) == 1:
        return coded[0]
    joint = np.ravel_multi_index([codes for codes, _ in coded], [len(ids) for _, ids in coded])
    _, first, codes = np.unique(joint, return_index=True, return_inverse=True)
    ids = zip(*(as_keys(ids[codes[first]]) for codes, ids in coded), strict=True)
    return codes, np.fromiter(ids, object, len(first))


def warn_of_lookalikes(labels: Any, name: str) -> None:
    """Labels that differ only in case, width or a final full stop are more often slips than not."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        if isinstance(label, str):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            spellings.setdefault(plain, []).append(label)
    if alike := [label for group in spellings.values() if len(group) > 1 for label in group]:
        warn(f"Column {name!r} has {listing(alike)}, which are kept apart. Merge any that are one.")


def _whole_if_possible(ids: np.ndarray) -> np.ndarray:
    """A blank row turns a column of integer ids into floats; turn them back."""
    if ids.dtype.kind == "f" and (np.spacing(np.abs(ids)) <= 1).all() and not (ids % 1).any():
        return ids.astype(np.int64)
    if ids.dtype == object and type(ids[0]) is int and set(map(type, ids)) == {int}:
        return np.array(
            ids.tolist(), np.uint64 if ids.min() >= 0 and 2**63 <= ids.max() < 2**64 else None
        )
    return ids


class LongTable(NamedTuple):
    """A table with a row for each reading."""

    labels: Labels
    rows: np.ndarray
    """Those that hold a reading, id by id."""
    lengths: np.ndarray
    values: np.ndarray
    times: np.ndarray
    """As `column` gives them."""
    zone: Any
    names: tuple[str, str]
    """Of the columns of values and times."""

    @staticmethod
    def read(frame: Any, id: str | Sequence[str] | None, time: str, value: str) -> "LongTable":
        columns: Any = tuple(id) if isinstance(id, list | tuple) else (id,) * (id is not None)
        table = as_table(frame, "frame", (*columns, time))
        keys = [column(table, name) for name in columns]
        values, times = as_numbers(column(table, value), value), column(table, time)

        has_value = ~np.isnan(values)
        named = np.ones(len(values), bool) if keys else has_value.copy()
        for name, key in zip(columns, keys, strict=True):
            if len(rows := flagged(is_blank(key) & has_value)):
                raise ValueError(
                    f"Column {name!r} is blank in {listing(rows, 'row')} (counted from 0), where "
                    f"{value!r} has a reading. Fill it in, or drop those rows."
                )
            named &= ~is_blank(key)
        if not named.any():
            raise ValueError("`frame` has no readings.")
        codes, labels = np.zeros(named.sum(), int), Labels.of(None, 1)
        if keys:
            codes, ids = read_ids([key[named] for key in keys], columns)
            labels = Labels(ids, "table", columns)

        codes = codes[has_value[named]]
        # The narrowest type lets NumPy sort by radix, and short rows then sort far faster than one
        # column.
        order = np.argsort(codes.astype(np.min_scalar_type(len(labels))), kind="stable")
        rows, lengths = np.flatnonzero(has_value)[order], np.bincount(codes, minlength=len(labels))
        zone = zone_of(series_of(table, time).to_native())
        return LongTable(labels, rows, lengths, values, times, zone, (value, time))

    def by_id(self, times: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
        """The values, `times` and other columns, each with a row for each id, in time order."""
        packed = [pack(x[self.rows], self.lengths) for x in (self.values, times, *others)]
        order = np.argsort(packed[1])
        if (np.diff(np.take_along_axis(packed[1], order, 1)) == 0).any():
            # Readings at one time go in order of value, so that the order of rows cannot matter.
            order = np.lexsort(packed[:2])
        return [np.take_along_axis(x, order, 1) for x in packed]


def frame_of(columns: dict[str, np.ndarray], backend: str) -> Any:
    if backend not in ("pandas", "polars"):
        raise ValueError(f"`backend` must be 'pandas' or 'polars', not {backend!r}.")
    return nw.from_dict(columns, backend=backend).to_native()


def long_frame(
    labels: Labels, rows: np.ndarray, columns: dict[str, np.ndarray], backend: str
) -> Any:
    """A table of the ids at `rows`, under their own column names, followed by `columns`."""
    names = labels.columns or ("id",)
    keys = labels.parts if len(names) > 1 else [labels.ids]
    if clash := [name for name in names if name in columns]:
        raise ValueError(
            f"The id {listing(clash, 'column')} would clash with a column of results. Rename it."
        )
    ids = {name: _plain(key)[rows] for name, key in zip(names, keys, strict=True)}
    return frame_of(ids | columns, backend)


def _plain(ids: np.ndarray) -> np.ndarray:
    """Text as NumPy's own, since Polars would keep it as objects."""
    return ids.astype(str) if isinstance(ids[0], str) else ids


def id_column(labels: Labels, name: str) -> np.ndarray:
    """One of the columns that the ids were read from."""
    if name not in labels.columns:
        raise ValueError(f"{name!r} is not among the curves' id columns, {list(labels.columns)}.")
    return labels.ids if len(labels.columns) == 1 else labels.parts[labels.columns.index(name)]


def pack(readings: Float[AnyArray, " total"], lengths: np.ndarray) -> Float[AnyArray, "n N"]:
    """Cut one long array into rows of the given lengths, padded with NaN."""
    shape = len(lengths), max(int(lengths.max()), 1)
    check_size(shape, "The curves, padded to the longest,", "Handle the longest curves apart.")
    filled = np.arange(shape[1]) < lengths[:, None]
    if known(readings) is None:
        return jnp.where(filled, readings[np.cumsum(filled).reshape(shape) - 1], jnp.nan)
    rows = np.full(shape, np.nan, readings.dtype)
    rows[filled] = readings
    return rows

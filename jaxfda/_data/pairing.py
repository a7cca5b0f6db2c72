"""Pair things by their labels where both sides have some, and otherwise by position."""

import datetime
import sys
from typing import Any

import narwhals as nw
import narwhals.dependencies as frames
import numpy as np

from .._checks.arguments import as_array, is_table
from .._checks.messages import flagged, listing
from .labels import Labels, as_keys, as_labels, group_codes, names_of
from .spellings import parse_times
from .tables import as_table, column, declared_order, id_column, is_blank


def is_xarray(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def index_of(value: Any) -> Any:
    """The pandas index of a value's first axis, or None if it has none but the default."""
    if is_xarray(value):
        return value.indexes.get(value.dims[0]) if value.ndim else None
    if not (frames.is_pandas_series(value) or frames.is_pandas_dataframe(value)):
        return None
    index = value.index
    return (
        None if _is_row_numbers(index) and np.array_equal(index, np.arange(len(index))) else index
    )


def labels_of(value: Any, count: int) -> Labels:
    """Labels for a value's `count` rows: its index, if it has one that is unique."""
    index = index_of(value)
    if index is None or not (len(index) == len(index.dropna()) == count and index.is_unique):
        return Labels.of(None, count)
    labels = Labels.of(index, count)
    return Labels(labels.ids, "row numbers") if _is_row_numbers(index) else labels


def with_ids(labels: Labels, ids: Any) -> Labels:
    """The `ids` given for rows that have these labels; or the labels, if none were."""
    return labels if ids is None else Labels.of(with_rows_of(ids, labels, "ids"), len(labels))


def with_time_last(values: Any, times: Any) -> Any:
    named = is_xarray(values) and is_xarray(times) and set(times.dims) <= set(values.dims)
    return values.transpose(..., *times.dims) if named else values


def or_labels_of(labels: Labels, value: Any) -> Labels:
    """Curves without ids borrow those of a value that goes with them, for others to pair with."""
    return labels_of(value, len(labels)) if labels.origin == "position" else labels


def in_curve_order(value: Any, labels: Labels, name: str) -> Any:
    """A labelled value's entries, or a table's columns, in the curves' order.

    Anything else passes through.
    """
    if is_table(value):
        table, rows = as_table(value, name, labels.columns), pair_rows(value, labels, name)
        columns = [column(table, key)[rows] for key in covariate_columns(table, labels)]
        return columns[0] if len(columns) == 1 else np.stack(columns, 1)
    if frames.is_pandas_series(value) and set(value.index.names) & set(labels.columns):
        return value.iloc[pair_rows(value.to_frame(name), labels, name)]
    return with_rows_of(value, labels, name)


def with_rows_of(value: Any, labels: Labels, name: str) -> Any:
    """A value whose index, if it has one, is put in the order of `labels`."""
    rows = _rows_by_index(value, labels, name)
    return value if rows is None else value[rows] if is_xarray(value) else value.iloc[rows]


def select(labels: Labels, index: Any) -> tuple[Any, Labels]:
    """`Labels.select`, for which a mask may have labels of its own."""
    is_mask = getattr(getattr(index, "dtype", None), "kind", None) == "b"
    return labels.select(in_curve_order(index, labels, "mask") if is_mask else index)


def covariate_columns(table: nw.DataFrame, labels: Labels, reserved: Any = ()) -> list[str]:
    """The columns other than the ids. An id that stands alone, such as a year, is the covariate."""
    columns = [key for key in table.columns if key not in reserved]
    others = [key for key in columns if key not in labels.columns]
    return others if others or labels.origin == "table" else columns


def pair_rows(frame: Any, labels: Labels, name: str = "x") -> np.ndarray:
    """Each curve's row of a table: by id columns, or else by its index, or else by position."""
    table = as_table(frame, name, labels.columns)
    if names := [key for key in labels.columns if key in table.columns]:
        keys = [as_labels(column(table, key), key) for key in names]
        wanted = [id_column(labels, key) for key in names]
        if labels.edges is not None and "period" in names and wanted[-1].dtype.kind == "M":
            keys[-1] = parse_times(keys[-1], "period", True, None)
        return _look_up(wanted, keys, labels, name, listing(names, "column"), table)
    if (rows := _rows_by_index(frame, labels, name)) is not None:
        return rows
    if labels.origin == "table":
        raise ValueError(
            f"`{name}` has no column or index named {listing(labels.columns)}, by which its rows "
            "would pair with the curves. Add it, or pass an array in the order of `.ids`."
        )
    if len(table) != len(labels):
        raise ValueError(
            f"`{name}` must have a row for each of the {len(labels)} curves, but has {len(table)}."
        )
    return np.arange(len(labels))


def companion(value: Any, x: Any, labels: Labels, name: str) -> Any:
    """Weights or the like in the curves' order, from an array, a column, or a column's name."""
    if value is None:
        return None
    if isinstance(value, str):
        if value in labels.columns or not is_table(x):
            return id_column(labels, value)
        return column(as_table(x, "x", (*labels.columns, value)), value)[pair_rows(x, labels)]
    # A column of the table goes where the table's rows go.
    if is_table(x) and frames.is_into_series(value) and len(value) == len(x):
        if frames.is_pandas_series(value) and frames.is_pandas_dataframe(x):
            if (
                not value.index.equals(x.index)
                and x.index.is_unique
                and x.index.isin(value.index).all()
            ):
                value = value.loc[x.index]
            beside = value.index.equals(x.index) or index_of(value) is None
        else:
            beside = index_of(value) is None
        if beside:
            return as_array(value, name)[pair_rows(x, labels)]
    return in_curve_order(value, or_labels_of(labels, x), name)


def ordered_categories(value: Any, x: Any) -> list[Any]:
    """The categories of a column that declares their order; it may be named in the table `x`."""
    if isinstance(value, str) and is_table(x):
        table = as_table(x, "x", (value,))
        value = table.get_column(value).to_native() if value in table.columns else None
    ordered = getattr(getattr(value, "dtype", None), "ordered", True)
    return declared_order(value) if ordered else []


def groups_of(groups: Any, x: Any, labels: Labels) -> Any:
    """The groups given; or else those that ids in several parts imply, such as (person, day).

    That is the first part that varies and is not a date, unless the table `x` has its rows by
    another that makes more groups.
    """
    if groups is not None:
        return companion(groups, x, labels, "groups")
    if labels.ids.dtype != object or len(labels.parts) == 1:
        return None
    varying = [part for part in labels.parts if len(set(as_keys(part))) > 1]
    if len(varying) < 2:
        return None
    undated = [part for part in varying if not isinstance(as_keys(part[:1])[0], datetime.date)]
    choices = [(undated or varying)[0]]
    if is_table(x) and len(set((rows := pair_rows(x, labels)).tolist())) < len(labels):
        choices.append(rows)
    elif (
        is_table(x)
        and len(set(labels.columns) & set(as_table(x, "x", labels.columns).columns)) == 1
    ):
        return None  # One part alone tells the curves apart.
    return max(choices, key=lambda part: len(set(as_keys(part))))


def order_of(labels: Labels) -> np.ndarray | None:
    """Each curve's place in time, if they were cut from records and some record has several."""
    if labels.edges is None or len(set(labels.records)) == len(labels):
        return None
    return group_codes(id_column(labels, "period"), len(labels))


def matching_order(first: Labels, second: Labels, name: str) -> np.ndarray | None:
    """How to reorder a second batch to pair with a first, or None to pair by position.

    Batches with no id in common are taken to be of different things, and so pair by position.
    """
    if "position" in (first.origin, second.origin) or first.keys == second.keys:
        return None
    if not set(map(str, first.keys)) & set(map(str, second.keys)):
        return None
    place = {key: row for row, key in enumerate(second.keys)}
    if odd := sorted(set(first.keys) ^ set(place), key=str):
        raise ValueError(
            f"{name} must have the same ids, but only one has {listing(odd)}. Select those they "
            "share."
        )
    return np.array([place[key] for key in first.keys])


def along_dimensions(value: Any, field: Any, name: str) -> Any:
    """A labelled value laid along the dimensions or columns of a field that bear its labels."""
    if frames.is_pandas_series(field):
        return with_rows_of(value, labels_of(field, len(field)), name)
    if frames.is_pandas_series(value) and frames.is_pandas_dataframe(field):
        columns = field.columns
        return with_rows_of(value, labels_of(columns.to_series(), len(columns)), name)
    if frames.is_pandas_dataframe(value) and frames.is_pandas_dataframe(field):
        value = with_rows_of(value, labels_of(field, len(field)), name)
        return with_rows_of(value.T, labels_of(field.T, field.shape[1]), name).T
    if not (is_xarray(value) and is_xarray(field)):
        return value
    if unknown := [dimension for dimension in value.dims if dimension not in field.dims]:
        raise ValueError(
            f"`{name}` has {listing(unknown, 'dimension')}, but `values` has {field.dims}."
        )
    for dimension in value.dims:
        labels = labels_of(field.transpose(dimension, ...), field.sizes[dimension])
        value = with_rows_of(value.transpose(dimension, ...), labels, name)
    absent = [dimension for dimension in field.dims if dimension not in value.dims]
    return value.variable.set_dims([*absent, *value.dims]).transpose(*field.dims).data


def _is_row_numbers(index: Any) -> bool:
    return index.name is None and index.dtype.kind in "iu"


def _rows_by_index(value: Any, labels: Labels, name: str) -> np.ndarray | None:
    """Each curve's row by the value's index; None if either side has no labels."""
    if labels.origin == "position" or (index := index_of(value)) is None:
        return None
    keys = [as_labels(index.get_level_values(level), name) for level in range(index.nlevels)]
    wanted = labels.parts
    if (_is_row_numbers(index) and _beyond(labels.ids, keys[0])) or (
        labels.origin == "row numbers" and _beyond(as_labels(index, name), labels.ids)
    ):
        return None
    if len(keys) == len(wanted) and set(names_of(index)) == set(labels.columns) != set():
        wanted = [id_column(labels, key) for key in names_of(index)]
    elif len(keys) < len(wanted):
        known = set(as_keys(keys[0]))
        wanted = [max(wanted, key=lambda part: len(known.intersection(as_keys(part))))]
    table = None
    if not index.is_unique:
        rows = value.to_pandas() if is_xarray(value) else value
        table = as_table(rows if is_table(rows) else rows.to_frame(name), name)
    return _look_up(wanted, keys, labels, name, "index", table)


def _beyond(ids: np.ndarray, row_numbers: np.ndarray) -> bool:
    """Whether ids are so unlike the row numbers left by a filter that the two cannot be meant to
    match.
    """
    return ids.dtype.kind not in "iuf" or ids.min() > row_numbers.max()


def _look_up(
    wanted: list[np.ndarray],
    keys: list[np.ndarray],
    labels: Labels,
    name: str,
    source: str,
    table: nw.DataFrame | None,
) -> np.ndarray:
    named = np.flatnonzero(~np.any([is_blank(key) for key in keys], 0))
    found: dict[tuple, int] = {}
    repeats = []
    for row, *key in zip(named.tolist(), *(as_keys(key[named]) for key in keys), strict=True):
        if found.setdefault(tuple(key), row) != row:
            repeats.append((found[tuple(key)], row))
    if repeats and table is not None:
        _check_repeats(table, np.array(repeats), keys[0], name)
    rows = np.array([found.get(key, -1) for key in zip(*map(as_keys, wanted), strict=True)])
    if len(absent := flagged(rows < 0)):
        raise ValueError(
            f"`{name}` has no row for {labels.name(absent)}. Its {source} holds "
            f"{listing(keys[0][named])}. Add the rows, or leave those curves out; or, to pair by "
            "position, pass an array."
        )
    return rows


def _check_repeats(table: nw.DataFrame, repeats: np.ndarray, ids: np.ndarray, name: str) -> None:
    first, again = repeats.T
    for key in table.columns:
        values = column(table, key)
        differs = (values[first] != values[again]) & ~(
            is_blank(values[first]) & is_blank(values[again])
        )
        if differs.any():
            raise ValueError(
                f"`{name}` has several rows for "
                f"{listing(dict.fromkeys(as_keys(ids[again[differs]])), 'id')}, which disagree in "
                f"column {key!r}. Keep one row for each id."
            )

"""Match the rows of a table to curves."""

from typing import Any

import narwhals as nw
import numpy as np

from .._numerics.checks import flagged, is_table, listing
from .._numerics.labels import Labels
from .tables import as_table, column, id_column, is_blank


def is_indexed_by_id(value: Any, id_columns: tuple[str, ...]) -> bool:
    return nw.dependencies.is_pandas_series(value) and bool(
        set(value.index.names) & set(id_columns)
    )


def in_curve_order(value: Any, labels: Labels, name: str) -> Any:
    """A table's columns, or a series indexed by id, in the curves' order. Arrays pass through."""
    if is_indexed_by_id(value, labels.columns):
        value = value.to_frame(name)
    if not is_table(value):
        return value
    table = as_table(value, name, labels.columns)
    rows = pair_rows(table, labels, name)
    columns = [column(table, key)[rows] for key in table.columns if key not in labels.columns]
    return columns[0] if len(columns) == 1 else np.stack(columns, 1)


def pair_rows(table: nw.DataFrame, labels: Labels, name: str = "x") -> np.ndarray:
    """Each curve's row: by id if the curves came from a table, and otherwise by position."""
    if not labels.columns:
        if len(table) != len(labels):
            raise ValueError(
                f"`{name}` must have a row for each of the {len(labels)} curves, but has "
                f"{len(table)}."
            )
        return np.arange(len(labels))
    names = [key for key in labels.columns if key in table.columns]
    if not names:
        raise ValueError(
            f"`{name}` has no column or index named {listing(labels.columns)}, by which its rows "
            "would pair with the curves. Add it, or pass an array in the order of `.ids`."
        )
    keys = [column(table, key) for key in names]
    named = np.flatnonzero(~np.any([is_blank(key) for key in keys], 0))
    found: dict[tuple, int] = {}
    repeats = []
    for row, key in zip(
        named.tolist(), zip(*(key[named].tolist() for key in keys), strict=True), strict=True
    ):
        if found.setdefault(key, row) != row:
            repeats.append((found[key], row))
    if repeats:
        first, again = np.array(repeats).T
        _check_repeats(table, first, again, keys[0], name)
    wanted = list(zip(*(id_column(labels, key).tolist() for key in names), strict=True))
    if len(absent := flagged(np.array([key not in found for key in wanted]))):
        raise ValueError(
            f"`{name}` has no row for {labels.name(absent)}. Its {listing(names, 'column')} "
            f"holds {listing(keys[0][named])}. Add the rows, or leave those curves out."
        )
    return np.array([found[key] for key in wanted])


def _check_repeats(
    table: nw.DataFrame, first: np.ndarray, again: np.ndarray, ids: np.ndarray, name: str
) -> None:
    for key in table.columns:
        values = column(table, key)
        differs = (values[first] != values[again]) & ~(
            is_blank(values[first]) & is_blank(values[again])
        )
        if differs.any():
            raise ValueError(
                f"`{name}` has several rows for "
                f"{listing(dict.fromkeys(ids[again[differs]].tolist()), 'id')}, which disagree in "
                f"column {key!r}. Keep one row for each id."
            )

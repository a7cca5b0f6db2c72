"""Turn covariates, as arrays or tables, into numbers that pair with the right curves."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import narwhals as nw
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import in_curve_order, is_indexed_by_id, pair_rows
from .._curves.tables import as_table, column, id_column
from .._curves.times import as_times
from .._numerics.arrays import AnyArray, is_concrete, own
from .._numerics.checks import as_array, as_finite, is_table, listing
from .._numerics.labels import Labels
from .._numerics.precise import Precise
from .._numerics.records import Record
from .formulas import Coding


@dataclasses.dataclass(frozen=True)
class _Columns:
    """How to read `x`, and what to call the numeric columns that it gives."""

    count: int
    coding: Coding | None

    @property
    def names(self) -> tuple[Any, ...]:
        return tuple(range(self.count)) if self.coding is None else self.coding.names


class Design(Record):
    """Reads covariates as a fit's own were read, measured from the first of those."""

    origin: Precise
    columns: _Columns = eqx.field(static=True)

    def read(self, x: Any) -> Float[Array, "k p"]:
        count, coding = self.columns.count, self.columns.coding
        x = _framed(x, ()) if coding else x
        if coding and is_table(x):
            return self._offsets(coding.encode(as_table(x, "x", coding.sources)))
        if coding and not coding.is_plain:
            return self._offsets(coding.encode(_as_columns(x, coding.sources)))
        array = _as_covariates(x)
        # A vector is one covariate at several points, or several covariates at one point.
        array = (
            array.reshape(-1, 1)
            if count == 1 and array.ndim < 2
            else array[None]
            if array.ndim == 1
            else array
        )
        if array.ndim != 2 or array.shape[1] != count or len(array) == 0:
            raise ValueError(
                f"`x` must have shape (k, {count}), as in the fit, but has shape {array.shape}."
            )
        return self._offsets(array)

    def positions(self, names: Any) -> list[int]:
        """The numeric columns that come from the named covariates."""
        names = [names] if np.ndim(names) == 0 else list(names)
        coding = self.columns.coding
        known = {name: [index] for index, name in enumerate(self.columns.names)} | (
            coding.uses if coding else {}
        )
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"`columns` names {listing(unknown)}, but the fit has {list(known)}.")
        return sorted({index for name in names for index in known[name]})

    def _offsets(self, array: AnyArray) -> Array:
        if is_concrete((array, self.origin)):
            return own(np.asarray(array) - self.origin.value)
        return Precise.of(array) - self.origin


class Covariates(NamedTuple):
    design: Design
    offsets: Float[Array, "n p"]
    weights: Any
    groups: Any


def read_covariates(
    x: Any, labels: Labels, usable: np.ndarray, formula: str | None, weights: Any, groups: Any
) -> Covariates:
    """Training covariates in the curves' order, with the weights and groups that go with them.

    `usable` says which curves enter the fit, and so which categories it has seen.
    """
    x = _framed(x, labels.columns)
    if formula is not None and not is_table(x):
        raise TypeError("`formula` needs `x` to be a dataframe, whose columns it names.")
    coding = None
    if is_table(x):
        table = as_table(x, "x", labels.columns)
        reserved = {*labels.columns, *(name for name in (weights, groups) if isinstance(name, str))}
        rows = pair_rows(table, labels)
        coding, array = Coding.learn(table, rows, usable, formula, reserved)
    else:
        array = _as_covariates(x)
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or len(array) != len(labels) or array.size == 0:
            raise ValueError(
                f"`x` must have a row for each of the {len(labels)} curves, but has shape "
                f"{array.shape}."
            )

    design = Design(Precise.of(array[0]), _Columns(array.shape[1], coding))
    return Covariates(
        design,
        design._offsets(array),
        *(companion(value, x, labels) for value in (weights, groups)),
    )


def companion(value: Any, x: Any, labels: Labels) -> Any:
    """Weights or groups in the curves' order, given as an array, a column, or a column's name."""
    if isinstance(value, str) and (value in labels.columns or not is_table(x)):
        return id_column(labels, value)
    if is_indexed_by_id(value, labels.columns):
        return in_curve_order(value, labels, "weights or groups")
    if is_table(x) and (
        isinstance(value, str) or (nw.dependencies.is_into_series(value) and len(value) == len(x))
    ):
        # A column of the table goes where the table's rows go.
        table = as_table(x, "x", labels.columns)
        return (column(table, value) if isinstance(value, str) else np.asarray(value))[
            pair_rows(table, labels)
        ]
    return value


def paired(x: Any, labels: Labels) -> Any:
    """`x` with its rows in the curves' order."""
    x = _framed(x, labels.columns)
    if not is_table(x):
        return x
    table = as_table(x, "x", labels.columns)
    return table[pair_rows(table, labels)].to_native()


def _framed(x: Any, id_columns: tuple[str, ...]) -> Any:
    """A lone column as a table, if it holds categories or is indexed by the curves' ids."""
    if not isinstance(x, np.ndarray) and nw.dependencies.is_into_series(x):
        if (
            is_indexed_by_id(x, id_columns)
            or not nw.from_native(x, series_only=True).dtype.is_numeric()
        ):
            return x.to_frame(x.name or "x")
    elif not is_table(x) and (array := as_array(x, "x")).dtype.kind in "OUT" and array.ndim <= 1:
        return _as_columns(array, ("x",)).to_native()
    return x


def _as_columns(x: Any, names: tuple[str, ...]) -> nw.DataFrame:
    array = as_array(x, "x")
    if len(names) > 1 or not is_concrete(array):
        raise TypeError(
            "This fit codes its covariates, so `x` must be a dataframe with "
            f"{listing(names, 'column')}."
        )
    return nw.from_dict(dict.fromkeys(names, np.asarray(array).reshape(-1)), backend="pandas")


def _as_covariates(x: Any) -> AnyArray:
    array = as_array(x, "x")
    array = as_times(array, "x", None)[0] if array.dtype.kind in "mM" else array
    exact = not is_concrete(array) and np.issubdtype(array.dtype, np.integer)
    return array if exact else as_finite(array, "x")

"""Turn covariates, as arrays or tables, into numbers that pair with the right curves."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import narwhals as nw
import numpy as np
from jaxtyping import Array, Float

from .._curves.pairing import companion, covariate_columns, groups_of, in_curve_order, pair_rows
from .._curves.tables import as_table, declared_order
from .._curves.times import as_times
from .._numerics.arrays import AnyArray, is_concrete, own
from .._numerics.checks import as_array, as_finite, is_table, listing
from .._numerics.labels import Labels
from .._numerics.linear import nearest_zero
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
    """Reads covariates as a fit's own were read, measured from a typical one of those."""

    origin: Precise
    columns: _Columns = eqx.field(static=True)

    def read(self, x: Any) -> Float[Array, "k p"]:
        count, coding = self.columns.count, self.columns.coding
        if coding and nw.dependencies.is_pandas_series(x) and set(coding.sources) <= set(x.index):
            x = x.to_frame().T.infer_objects()  # One row of a table.
        x = _framed(x, Labels.of(None, 1)) if coding else x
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
        return Precise.of(array) - self.origin[None]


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
    x, labels = _framed(x, labels), _for_pairing(x, labels)
    if formula is not None and not is_table(x):
        raise TypeError("`formula` needs `x` to be a dataframe, whose columns it names.")
    coding = None
    if is_table(x):
        table = as_table(x, "x", labels.columns)
        reserved = [name for name in (weights, groups) if isinstance(name, str)]
        offered = covariate_columns(table, labels, reserved)
        coding, array = Coding.learn(table, pair_rows(x, labels), usable, formula, offered)
    else:
        array = _as_covariates(in_curve_order(x, labels, "x"))
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or len(array) != len(labels) or array.size == 0:
            raise ValueError(
                f"`x` must have a row for each of the {len(labels)} curves, but has shape "
                f"{array.shape}."
            )

    design = Design(Precise.of(_typical(array, usable)), _Columns(array.shape[1], coding))
    weights, groups = companion(weights, x, labels, "weights"), groups_of(groups, x, labels)
    return Covariates(design, design._offsets(array), weights, groups)


def paired(x: Any, labels: Labels) -> Any:
    """`x` with its rows in the curves' order."""
    x, labels = _framed(x, labels), _for_pairing(x, labels)
    if not is_table(x):
        return in_curve_order(x, labels, "x")
    return as_table(x, "x", labels.columns)[pair_rows(x, labels)].to_native()


def _typical(x: Float[AnyArray, "n p"], usable: np.ndarray) -> Float[AnyArray, " p"]:
    """An origin that no wild row can move. Traced values have no spare digits to save."""
    if not is_concrete(x):
        return nearest_zero(x.min(0), x.max(0))
    rows = np.asarray(x) if usable.all() else np.asarray(x)[usable]
    return np.partition(rows, len(rows) // 2, 0)[len(rows) // 2]


def _framed(x: Any, labels: Labels) -> Any:
    """A lone column as a table, if it holds categories or is indexed by the curves' ids."""
    if not isinstance(x, np.ndarray) and nw.dependencies.is_into_series(x):
        indexed = nw.dependencies.is_pandas_series(x) and set(x.index.names) & set(labels.columns)
        if indexed or not nw.from_native(x, series_only=True).dtype.is_numeric():
            return x.to_frame(x.name or "x")
    elif declared_order(x):
        return _as_columns(x, ("x",)).to_native().astype(x.dtype)
    elif not is_table(x) and (array := as_array(x, "x")).dtype.kind in "OUT" and array.ndim <= 1:
        return _as_columns(array, ("x",)).to_native()
    return x


def _for_pairing(x: Any, labels: Labels) -> Labels:
    """Only a table must name the ids of curves from a table. A lone column may go by position."""
    lenient = labels.origin == "table" and not is_table(x)
    return dataclasses.replace(labels, origin="given") if lenient else labels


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

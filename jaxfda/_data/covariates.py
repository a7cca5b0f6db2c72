"""Turn covariates, as arrays or tables, into numbers that pair with the right curves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import narwhals as nw
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_array, as_finite, is_table, tidy
from .._checks.messages import flagged, listing
from .._math.arithmetic import nearest_zero
from .._runtime.arrays import AnyArray, epsilon, known
from .._runtime.precise import Precise
from .formulas import Coding
from .labels import Labels, names_of
from .pairing import covariate_columns, in_curve_order, pair_rows
from .tables import as_table, declared_order
from .times import as_times


class Covariates(eqx.Module):
    """Reads covariates as a fit's own were read, measured from a typical one of those."""

    origin: Precise
    coding: Coding | None = eqx.field(static=True)
    label: str = eqx.field(static=True)
    """What a lone column is called."""

    @staticmethod
    def learn(
        x: Any,
        labels: Labels,
        usable: np.ndarray,
        formula: str | None,
        reserved: Sequence[Any],
        order: Any = None,
    ) -> tuple["Covariates", Float[Array, "n p"]]:
        """How to read `x`, and its numbers in the curves' order.

        `usable` says which curves enter the fit, and so which categories it has seen. Columns named
        in `reserved` hold weights or groups, and are no covariates unless `formula` says so. Nor
        is the column of `order`, unless there is no other.
        """
        if formula is not None and not is_table(x):
            raise TypeError("`formula` needs `x` to be a dataframe, whose columns it names.")
        coding = None
        if is_table(x):
            table = as_table(x, "x", labels.columns)
            offered = covariate_columns(table, labels, [n for n in reserved if isinstance(n, str)])
            if isinstance(order, str):
                offered = [name for name in offered if tidy(str(name)) != tidy(order)] or offered
            coding, array = Coding.learn(table, pair_rows(x, labels), usable, formula, offered)
        else:
            array = _as_covariates(in_curve_order(x, labels, "x"))
            array = array[:, None] if array.ndim == 1 else array
            if array.ndim != 2 or len(array) != len(labels) or array.size == 0:
                raise ValueError(
                    f"`x` must have a row for each of the {len(labels)} curves, but has shape "
                    f"{array.shape}."
                )
        label = next(iter(names_of(x)), "x")
        covariates = Covariates(Precise.of(_typical(array, usable)), coding, label)
        return covariates, covariates.origin.offsets(array)

    @property
    def names(self) -> tuple[Any, ...]:
        """What to call the numeric columns."""
        return tuple(range(self.origin.shape[0])) if self.coding is None else self.coding.names

    @property
    def terms(self) -> tuple[str, ...]:
        """Those names as text. An array's columns are x0, x1 and so on."""
        if self.coding is not None:
            return tuple(map(str, self.names))
        return (self.label,) if len(self.names) == 1 else tuple(f"x{k}" for k in self.names)

    @property
    def sources(self) -> tuple[Any, ...]:
        """The covariate from which each numeric column comes, if there is no formula."""
        if self.coding is None:
            return self.names
        pairs = self.coding.categories.items()
        return tuple(name for name, kinds in pairs for _ in (kinds or [0, 1])[1:])

    def read(self, x: Any) -> Float[Array, "k p"]:
        count, coding = self.origin.shape[0], self.coding
        if coding and nw.dependencies.is_pandas_series(x) and set(coding.sources) <= set(x.index):
            x = x.to_frame().T.infer_objects()  # One row of a table.
        x = _framed(x, Labels.of(None, 1)) if coding else x
        if coding and is_table(x):
            return self.origin.offsets(coding.encode(as_table(x, "x", coding.sources)))
        if coding and not coding.is_plain:
            return self.origin.offsets(coding.encode(_as_columns(x, coding.sources)))
        array = _as_covariates(x)
        # A vector is one covariate at several points, or several covariates at one point.
        if array.ndim < 2:
            array = array.reshape(-1, 1) if count == 1 else array[None]
        if array.ndim != 2 or array.shape[1] != count or len(array) == 0:
            raise ValueError(
                f"`x` must have shape (k, {count}), as in the fit, but has shape {array.shape}."
            )
        return self.origin.offsets(array)

    def positions(self, names: Any) -> list[int]:
        """The numeric columns that come from the named covariates."""
        names = [names] if np.ndim(names) == 0 else list(names)
        coding = self.coding
        known = {name: [index] for index, name in enumerate(self.names)} | (
            coding.uses if coding else {}
        )
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"`columns` names {listing(unknown)}, but the fit has {list(known)}.")
        return sorted({index for name in names for index in known[name]})

    def check_not_constant(self, x: np.ndarray) -> None:
        if constant := [self.names[k] for k in flagged(x.min(0) == x.max(0))]:
            raise ValueError(
                f"`x` is constant in {listing(constant, 'column')}, so no effect can be estimated. "
                "Drop it."
            )

    def check_variation(self, x: np.ndarray) -> None:
        """Refuse training rows from which some effect could not be estimated."""
        if len(x) <= x.shape[1]:
            raise ValueError(
                f"A fit on {x.shape[1]} covariate columns needs more curves than that, but has "
                f"{len(x)}. `select_covariates` can choose among them."
            )
        x = np.array(x.T, np.float64, order="C")
        self.check_not_constant(x.T)
        if len(x) == 1:
            return
        triangle = np.linalg.qr((x - x.mean(1, keepdims=True)).T, "r")
        triangle /= np.linalg.norm(triangle, axis=0)
        if len(dependent := flagged(np.abs(np.diagonal(triangle)) < collinearity_tolerance())):
            first = dependent[0]
            shares = np.linalg.solve(triangle[:first, :first], triangle[:first, first])
            names = [self.names[k] for k in (*flagged(np.abs(shares) > 1e-3), first)]
            raise ValueError(
                f"`x` has collinear {listing(names, 'column')}, to working precision. Drop one, or "
                "centre them before taking powers."
            )


def collinearity_tolerance() -> float:
    """The least share of its length by which a column must stand clear of the earlier ones."""
    return epsilon() ** 0.55


def for_pairing(x: Any, labels: Labels) -> tuple[Any, Labels]:
    """Covariates as a table if they must be one, and the labels by which they pair with curves.

    Only a table must name the ids of curves from a table. A lone column may go by position.
    """
    lenient = labels.origin == "table" and not is_table(x)
    return _framed(x, labels), dataclasses.replace(labels, origin="given") if lenient else labels


def paired(x: Any, labels: Labels) -> Any:
    """`x` with its rows in the curves' order."""
    x, labels = for_pairing(x, labels)
    if not is_table(x):
        return in_curve_order(x, labels, "x")
    return as_table(x, "x", labels.columns)[pair_rows(x, labels)].to_native()


def _typical(x: Float[AnyArray, "n p"], usable: np.ndarray) -> Float[AnyArray, " p"]:
    """An origin that no wild row can move. Traced values have no spare digits to save."""
    if (rows := known(x)) is None:
        return nearest_zero(x.min(0), x.max(0))
    rows = rows if usable.all() else rows[usable]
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


def _as_columns(x: Any, names: tuple[str, ...]) -> nw.DataFrame:
    array = as_array(x, "x")
    if len(names) > 1 or known(array) is None:
        raise TypeError(
            "This fit codes its covariates, so `x` must be a dataframe with "
            f"{listing(names, 'column')}."
        )
    return nw.from_dict(dict.fromkeys(names, np.asarray(array).reshape(-1)), backend="pandas")


def _as_covariates(x: Any) -> AnyArray:
    array = as_array(x, "x")
    array = as_times(array, "x", None)[0] if array.dtype.kind in "mM" else array
    exact = known(array) is None and np.issubdtype(array.dtype, np.integer)
    return array if exact else as_finite(array, "x")

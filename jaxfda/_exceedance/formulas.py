"""Code a table's columns as numbers, through formulaic."""

import dataclasses
import re
import warnings
from typing import Any

import narwhals as nw
import numpy as np

from .._curves.tables import column, is_blank, warn_of_lookalikes
from .._curves.times import as_times
from .._numerics.checks import as_numbers, flagged, listing

_LIKE_A_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d[\d.,]*([eE][-+]?\d+)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Coding:
    """What a fit learnt of its table: its columns, their categories, and formulaic's recipe."""

    categories: dict[str, list[Any] | None]
    """For each column used, its categories, or None if it is numeric."""
    recipe: Any
    """None if the columns are used just as they are."""

    @staticmethod
    def learn(
        table: nw.DataFrame,
        rows: np.ndarray,
        usable: np.ndarray,
        formula: str | None,
        reserved: set[str],
    ) -> tuple["Coding", np.ndarray]:
        """The coding, and the numbers for `rows`. Rows that are not `usable` may hold anything."""
        terms = (
            None
            if formula is None
            else _parse(formula, [x for x in table.columns if x not in reserved])
        )
        if terms is None:
            sources = [name for name in table.columns if name not in reserved]
        else:
            sources = _required(terms, table)
        if not sources:
            raise ValueError(
                "`x` has no covariate. The id column does not count unless `formula` names it."
            )
        rows = np.where(usable, rows, rows[np.argmax(usable)])
        coding = Coding({name: _categories(table, name, rows) for name in sources}, None)
        if terms is not None or any(coding.categories.values()):
            matrix = _materialise(
                _lookups(sources) if terms is None else terms, coding._clean(table, rows)
            )
            coding = Coding(coding.categories, matrix.model_spec)
        return coding, coding.encode(table, rows)

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.categories)

    @property
    def names(self) -> tuple[str, ...]:
        return self.sources if self.recipe is None else tuple(self.recipe.column_names[1:])

    @property
    def is_plain(self) -> bool:
        return self.names == self.sources

    @property
    def uses(self) -> dict[str, list[int]]:
        """The numeric columns that come from each of the table's columns, and from each term."""
        if self.recipe is None:
            return {}
        found = {str(term): indices for term, indices in self.recipe.term_indices.items()}
        found |= {
            str(name): indices
            for name, indices in self.recipe.variable_indices.items()
            if name in self.sources
        }
        return {
            name: [index - 1 for index in indices]
            for name, indices in found.items()
            if 0 not in indices
        }

    def encode(self, table: nw.DataFrame, rows: np.ndarray | None = None) -> np.ndarray:
        if len(self.sources) == 1 and table.columns == ["x"]:  # A lone, unnamed column.
            table = table.rename({"x": self.sources[0]})
        frame = self._clean(table, np.arange(len(table)) if rows is None else rows)
        matrix = (
            frame.to_numpy(float)
            if self.recipe is None
            else np.asarray(_materialise(self.recipe, frame), float)[:, 1:]
        )
        if len(broken := flagged(~np.isfinite(matrix).all(0))):
            raise ValueError(
                f"`x` is not finite in {listing([self.names[k] for k in broken], 'column')}."
            )
        return matrix

    def _clean(self, table: nw.DataFrame, rows: np.ndarray) -> Any:
        import pandas as pd

        columns = {}
        for name, categories in self.categories.items():
            values = column(table, name)[rows]
            if len(blank := flagged(is_blank(values))):
                raise ValueError(
                    f"Column {name!r} of `x` is missing in "
                    f"{listing(np.unique(rows[blank]), 'row')} (counted from 0). Fill it in, or "
                    "leave those curves out."
                )
            if categories is None:
                columns[name] = (
                    as_times(values, name, None)[0]
                    if values.dtype.kind in "mM"
                    else as_numbers(values, name)
                )
                continue
            if unseen := [x for x in dict.fromkeys(values.tolist()) if x not in categories]:
                raise ValueError(
                    f"Column {name!r} of `x` has {listing(unseen)}, but the fit has seen only "
                    f"{listing(categories)}."
                )
            columns[name] = pd.Categorical(values, categories)
        return pd.DataFrame(columns)


def _categories(table: nw.DataFrame, name: str, rows: np.ndarray) -> list[Any] | None:
    values = column(table, name)[rows]
    declared = isinstance(table.schema[name], nw.Categorical | nw.Enum)
    if values.dtype != object and not declared:
        return None
    seen = list(dict.fromkeys(values[~is_blank(values)].tolist()))
    if not declared and any(_LIKE_A_NUMBER.fullmatch(str(x)) for x in seen):
        try:
            as_numbers(values, name)
        except TypeError as error:
            raise TypeError(
                f"{error} If they are categories, give the column a categorical type."
            ) from None
        return None
    if len(seen) == 1:
        raise ValueError(
            f"Column {name!r} of `x` is constant, so its effect cannot be estimated. Drop it."
        )
    warn_of_lookalikes(seen, name)
    return sorted(seen, key=str)


def _parse(formula: str, columns: list[str]) -> Any:
    import formulaic
    import formulaic.errors

    try:
        terms = formulaic.Formula.from_spec(
            formula, context={"__formulaic_variables_available__": columns}
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"`formula` {formula!r} cannot be read: {error}") from error
    if not isinstance(terms, formulaic.SimpleFormula) or "1" not in list(terms):
        raise ValueError(
            "`formula` must be a right-hand side with an intercept, such as 'age + sex'."
        )
    return terms


def _required(terms: Any, table: nw.DataFrame) -> list[str]:
    """The columns that a formula mentions. formulaic omits those in stateful transforms."""
    factors = [factor for term in terms for factor in term.factors]
    words = {
        x
        for factor in factors
        for x in (factor.expr, *re.findall(r"\w+", factor.expr), *factor.expr.split("`")[1::2])
    }
    if absent := [
        x.expr for x in factors if x.eval_method.value == "lookup" and x.expr not in table.columns
    ]:
        raise ValueError(
            f"`formula` names {listing(absent, 'column')}, but `x` has {table.columns}."
        )
    return [name for name in table.columns if name in words]


def _lookups(names: list[str]) -> Any:
    """A formula with one term for each column, built so that no name is ever parsed as code."""
    import formulaic
    from formulaic.parser.types import Factor, Term

    factors = [
        Factor("1", eval_method="literal"),
        *(Factor(str(name), eval_method="lookup") for name in names),
    ]
    return formulaic.SimpleFormula([Term([factor]) for factor in factors])


def _materialise(recipe: Any, frame: Any) -> Any:
    import formulaic.errors

    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            return recipe.get_model_matrix(
                frame.rename(columns=str), context={}, na_action="ignore", output="numpy"
            )
    except (formulaic.errors.FormulaicError, formulaic.errors.DataMismatchWarning) as error:
        raise ValueError(f"`formula` cannot be applied to `x`: {error}") from error

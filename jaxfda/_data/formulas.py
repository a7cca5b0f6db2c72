"""Code a table's columns as numbers, through formulaic."""

import dataclasses
import re
import warnings
from typing import Any

import narwhals as nw
import numpy as np

from .._checks.arguments import as_numbers
from .._checks.messages import flagged, listing
from .expressions import columns_read, with_summaries_fixed
from .labels import as_keys
from .tables import as_table, column, declared_order, is_blank, warn_of_lookalikes
from .times import as_times

_LIKE_A_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d[\d.,]*([eE][-+]?\d+)?")


@dataclasses.dataclass(frozen=True, eq=False)
class Coding:
    """What a fit learnt of its table: its columns, their categories, and formulaic's model spec."""

    categories: dict[str, list[Any] | None]
    """For each column used, its categories, or None if it is numeric."""
    spec: Any
    """None if the columns are used just as they are."""
    summaries: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The training values of expressions such as `x.mean()`."""
    originals: dict[str, str] = dataclasses.field(default_factory=dict)
    """The user's text for each factor that `spec` has with summaries in it."""
    entangled: tuple[str, ...] = ()
    """Columns whose value in one row depends on other rows, as a rank does."""

    @staticmethod
    def learn(
        table: nw.DataFrame,
        rows: np.ndarray,
        usable: np.ndarray,
        formula: str | None,
        offered: list[str],
    ) -> tuple["Coding", np.ndarray]:
        """The coding, and the numbers for `rows`. Rows that are not `usable` may hold anything.

        `offered` are the columns to use unless the formula names others.
        """
        terms = None if formula is None else _parse(formula, offered)
        table, sources = (table, offered) if terms is None else _required(terms, table)
        if not sources:
            raise ValueError(
                "`x` has no covariate. The id column does not count unless `formula` names it."
            )
        coding = Coding({name: _categories(table, name, rows[usable]) for name in sources}, None)
        frame = coding._clean(table, rows[usable])
        if terms is not None or any(coding.categories.values()):
            terms = _lookups(sources) if terms is None else terms
            terms, summaries, originals = with_summaries_fixed(terms, frame)
            spec = _materialise(terms, frame, summaries).model_spec
            coding = Coding(coding.categories, spec, summaries, originals)
        matrix = coding._numbers(frame)
        if formula is not None:
            coding = dataclasses.replace(coding, entangled=coding._entangled(frame, matrix))
        return coding, matrix[np.maximum(np.cumsum(usable) - 1, 0)]

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.categories)

    @property
    def names(self) -> tuple[str, ...]:
        if self.spec is None:
            return self.sources
        return tuple(map(self._as_written, self.spec.column_names[1:]))

    @property
    def is_plain(self) -> bool:
        return self.names == self.sources

    @property
    def uses(self) -> dict[str, list[int]]:
        """The numeric columns that come from each of the table's columns, and from each term."""
        if self.spec is None:
            return {}
        found: dict[str, list[int]] = {}
        for term, indices in list(self.spec.term_indices.items())[1:]:
            read = set().union(*map(columns_read, term.factors)) & set(map(str, self.sources))
            for name in {self._as_written(str(term)), *read}:
                found.setdefault(name, []).extend(index - 1 for index in indices)
        return found

    def encode(self, table: nw.DataFrame) -> np.ndarray:
        """The numbers for new rows."""
        if self.entangled:
            raise ValueError(
                f"`formula` computes {listing(self.entangled)} from all rows together, so it has "
                "no meaning for new ones. Put it in a column of its own before fitting."
            )
        if len(self.sources) == 1 and table.columns == ["x"]:  # A lone, unnamed column.
            table = table.rename({"x": self.sources[0]})
        return self._numbers(self._clean(table, np.arange(len(table))))

    def _as_written(self, name: str) -> str:
        for text, original in self.originals.items():
            name = name.replace(text, original)
        return name

    def _numbers(self, frame: Any) -> np.ndarray:
        if self.spec is None:
            matrix = frame.to_numpy(float)
        else:
            matrix = np.asarray(_materialise(self.spec, frame, self.summaries), float)[:, 1:]
        if len(broken := flagged(~np.isfinite(matrix).all(0))):
            raise ValueError(
                f"`x` is not finite in {listing([self.names[k] for k in broken], 'column')}."
            )
        return matrix

    def _entangled(self, frame: Any, matrix: np.ndarray) -> tuple[str, ...]:
        """Found by coding a few rows again, without the others."""
        some = np.unique([*matrix.argmin(0), *matrix.argmax(0), len(frame) // 2])[::-1]
        changed = np.zeros(matrix.shape[1], bool)
        for rows in (some, some[:1], some[-1:]):
            try:
                alone = self._numbers(frame.iloc[rows].reset_index(drop=True))
            except ValueError:
                return self.names
            changed |= (np.abs(alone - matrix[rows]) > 1e-6 * np.abs(matrix).max(0)).any(0)
        return tuple(self.names[k] for k in flagged(changed))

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
                dated = values.dtype.kind in "mM"
                columns[name] = (
                    as_times(values, name, None)[0] if dated else as_numbers(values, name)
                )
                continue
            values = as_keys(values)
            if unseen := [x for x in dict.fromkeys(values) if x not in categories]:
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
    seen = list(dict.fromkeys(as_keys(values[~is_blank(values)])))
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
    order = dict.fromkeys(declared_order(table.get_column(name).to_native()))
    return [x for x in order if x in seen] or sorted(seen, key=str)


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


def _required(terms: Any, table: nw.DataFrame) -> tuple[nw.DataFrame, list[str]]:
    """The table with its headers spelt as in a formula, and the columns that the formula reads."""
    factors = [factor for term in terms for factor in term.factors]
    read = set().union(*map(columns_read, factors))
    table = as_table(table.to_native(), "x", list(read))
    if absent := [
        x.expr for x in factors if x.eval_method.value == "lookup" and x.expr not in table.columns
    ]:
        raise ValueError(
            f"`formula` names {listing(absent, 'column')}, but `x` has {table.columns}."
        )
    return table, [name for name in table.columns if name in read]


def _lookups(names: list[str]) -> Any:
    """A formula with one term for each column, built so that no name is ever parsed as code."""
    import formulaic
    from formulaic.parser.types import Factor, Term

    factors = [
        Factor("1", eval_method="literal"),
        *(Factor(str(name), eval_method="lookup") for name in names),
    ]
    return formulaic.SimpleFormula([Term([factor]) for factor in factors])


def _materialise(spec: Any, frame: Any, summaries: dict[str, Any]) -> Any:
    import formulaic.errors

    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            return spec.get_model_matrix(
                frame.rename(columns=str), context=summaries, na_action="ignore", output="numpy"
            )
    except (formulaic.errors.FormulaicError, formulaic.errors.DataMismatchWarning) as error:
        raise ValueError(f"`formula` cannot be applied to `x`: {error}") from error

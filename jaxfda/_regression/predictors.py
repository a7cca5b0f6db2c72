"""Read what a tail fit predicts from: curves, distributions and covariates, paired by label."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_numbers, is_table
from .._checks.messages import has_nan, listing, renaming
from .._checks.types import Frame, Numbers
from .._data.alignment import align, align_new, common_grid
from .._data.covariates import Covariates, for_pairing, paired
from .._data.curves import Curves
from .._data.labels import Labels
from .._data.pairing import matching_order
from .._distributions.exceedance import Exceedance, as_exceedance, tabulate
from .._runtime.arrays import as_working, known, take
from .._runtime.precise import Precise

Predictor: TypeAlias = Curves | Exceedance | Numbers | Frame
"""Curves; distributions; or an `(n, N)` array with a curve in each row, on an even grid."""

# A distribution predicts through its quantile function, sampled most closely in the tails.
_LEVELS = (1 - np.cos(np.pi * (np.arange(48) + 0.5) / 48)) / 2


class Inputs(NamedTuple):
    """The predictors as numbers, with a row for each observation."""

    curves: tuple[Float[Array, "*n N"], ...]
    covariates: Float[Array, "*n p"] | None

    @property
    def blocks(self) -> tuple[Array, ...]:
        return self.curves if self.covariates is None else (*self.curves, self.covariates)

    def with_first(self, curves: Array) -> "Inputs":
        return self._replace(curves=(curves, *self.curves[1:]))

    def incomplete(self) -> Array:
        return sum(map(has_nan, self.blocks)) > 0  # pyright: ignore[reportReturnType]


class _Source(eqx.Module):
    """Where one of the predictors is sampled."""

    grid: Precise
    is_distribution: bool = eqx.field(static=True)
    time_unit: str | None = eqx.field(static=True)
    columns: tuple[Any, ...] = eqx.field(static=True)
    """The names of the readings, if they came as a table's columns."""

    @staticmethod
    def learn(item: Any) -> tuple["_Source", Labels, Array]:
        if isinstance(item, Exceedance):
            source = _Source(Precise.of(_LEVELS), True, None, ())
            return source, *source.read(item)
        columns = tuple(item.columns) if is_table(item) else ()
        if not isinstance(item, Curves):
            if (values := as_numbers(item, "curves")).ndim != 2:
                raise ValueError(
                    f"`curves` must have a curve in each row, but has shape {values.shape}. Single "
                    "numbers go in `covariates`."
                )
            item = _on_grid(item, None)
        source = _Source(common_grid(item), False, item.time_unit, columns)
        return source, item.labels, align(item, source.grid)

    def read(self, item: Any) -> tuple[Labels, Array]:
        if isinstance(item, Exceedance) != self.is_distribution:
            kind = "an `Exceedance`" if self.is_distribution else "`Curves` or an array"
            raise TypeError(f"`curves` must be {kind}, as in the fit, not {type(item).__name__}.")
        if isinstance(item, Exceedance):
            return item.labels, tabulate(as_exceedance(item, "curves"), as_working(_LEVELS))
        if not isinstance(item, Curves):
            item = self._as_curves(item)
            return item.labels, align(item, common_grid(item))
        if item.time_unit and self.time_unit and item.time_unit != self.time_unit:
            raise ValueError(
                f"`curves` are timed in {item.time_unit}, but the training curves in "
                f"{self.time_unit}."
            )
        return item.labels, align_new(item, self.grid)

    def _as_curves(self, item: Any) -> Curves:
        """Plain rows have no times of their own, so they must match the grid reading by reading."""
        if self.columns and is_table(item) and tuple(item.columns) != self.columns:
            if absent := [name for name in self.columns if name not in item.columns]:
                raise ValueError(f"`curves` lacks {listing(absent, 'column')}, which the fit had.")
            item = item[list(self.columns)]
        values = as_numbers(item, "curves")
        if values.ndim not in (1, 2) or values.shape[-1:] != self.grid.shape:
            raise ValueError(
                f"`curves` must have {self.grid.shape[0]} readings in each row, as in the fit, but "
                f"has shape {values.shape}."
            )
        return _on_grid(item, known(self.grid.value))


class Predictors(eqx.Module):
    """Reads new predictors as a fit's own were read."""

    sources: tuple[_Source, ...]
    covariates: Covariates | None

    @staticmethod
    def learn(curves: Any) -> tuple["Predictors", Labels, Inputs]:
        sources, *found = zip(*map(_Source.learn, _listed(curves)), strict=True)
        labels, values = _in_one_order(*found)
        return Predictors(sources, None), labels, Inputs(values, None)

    @property
    def names(self) -> list[str]:
        """What to call each set of curves, and each numeric column of the covariates."""
        sets = [f"curves[{k}]" for k in range(len(self.sources))]
        columns = () if self.covariates is None else self.covariates.names
        named = [x if isinstance(x, str) else f"covariates[{x}]" for x in columns]
        return (sets if len(sets) > 1 else ["curves"]) + named

    def with_covariates(
        self, x: Any, formula: str | None, labels: Labels, usable: np.ndarray, reserved: Sequence
    ) -> tuple["Predictors", Float[Array, "n p"] | None]:
        """As `Covariates.learn`, where there may be none."""
        if x is None:
            if formula is not None:
                raise ValueError("`formula` needs `covariates`, a dataframe with its columns.")
            return self, None
        with renaming("x", "covariates"):
            covariates, offsets = Covariates.learn(
                *for_pairing(x, labels), usable, formula, reserved
            )
        return Predictors(self.sources, covariates), offsets

    def read(self, curves: Any, x: Any) -> tuple[Labels, Inputs]:
        if len(items := _listed(curves)) != len(self.sources):
            raise ValueError(
                f"`curves` must hold as many sets of curves as in the fit, {len(self.sources)}, "
                f"but holds {len(items)}."
            )
        found = (source.read(item) for source, item in zip(self.sources, items, strict=True))
        labels, values = _in_one_order(*zip(*found, strict=True))
        if self.covariates is None:
            if x is not None:
                raise ValueError("The fit had no `covariates`, so it can take none now.")
            return labels, Inputs(values, None)
        if x is None:
            raise ValueError("The fit had `covariates`, so it needs the new curves' too.")
        with renaming("x", "covariates"):
            offsets = self.covariates.read(paired(x, labels))
        if len(offsets) != len(labels):
            raise ValueError(
                f"`covariates` must have a row for each of the {len(labels)} curves, but has "
                f"{len(offsets)}."
            )
        return labels, Inputs(values, offsets)


def _listed(curves: Any) -> Sequence[Any]:
    """A list of sets of curves as it is. Anything else, such as a list of rows, is one set."""

    def is_set(item: Any) -> bool:
        return isinstance(item, Curves | Exceedance) or np.ndim(item) == 2

    several = isinstance(curves, list | tuple) and len(curves) > 0 and is_set(curves[0])
    return curves if several else [curves]


def _on_grid(item: Any, times: Any) -> Curves:
    with renaming("values", "curves"):
        return Curves.from_grid(item, times)


def _in_one_order(labels: Sequence[Labels], values: Sequence[Array]) -> tuple[Labels, tuple]:
    """The first labels that there are, and every set's rows in their order."""
    first = next((ids for ids in labels if ids.origin != "position"), labels[0])
    orders = [matching_order(first, ids, "The sets in `curves`") for ids in labels]
    if len(set(sizes := [len(ids) for ids in labels])) > 1:
        raise ValueError(f"The sets in `curves` must be equally large, but hold {sizes} curves.")
    pairs = zip(values, orders, strict=True)
    return first, tuple(rows if order is None else take(rows, order) for rows, order in pairs)

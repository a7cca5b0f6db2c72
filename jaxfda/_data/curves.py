"""A batch of curves."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_finite, as_numbers, as_utc_array, check_size
from .._checks.types import Duration, Frame, Ids, Numbers, Selector, Times
from .._runtime.arrays import AnyArray, as_working, known, on_host, take_rows, to_jax, where
from .._runtime.sizes import pad
from .calendars import Cut
from .difference import leeway, subtract
from .fields import Axis, as_index, cell_labels
from .labels import Labels, as_keys
from .pairing import labels_of, matching_order, select, with_ids, with_rows_of, with_time_last
from .readings import from_arrays
from .records import from_cells, from_table
from .sampling import Curve, Sampling
from .tables import LongTable, id_column, long_frame, pack
from .times import as_times, as_unit, zone_name, zone_of

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray


class Curves(eqx.Module):
    """n curves, each a series of readings in time order.

    Build them with `from_grid`, `from_lists`, `from_frame` or `from_xarray`, by these rules:

    - NaN is an absent reading, and infinity is an error.
    - Times may be unsorted or repeated. A repeat adds no duration: a line jumps there, and steps
      share the interval.
    - Datetimes, unambiguous date text and integers such as 19010101 become days since 1970 in
      UTC, or the `time_unit` given: weeks, days, hours, minutes or seconds.
    - Unobserved time counts neither above nor below any level. On a regular clock a step stands
      for one interval, a line crosses up to 3 missing readings, and a smooth up to 19. Among random
      times all cross up to 20 times the local spacing. A `max_gap` replaces these rules, and
      `max_gap=inf` bridges everything.

    Index with a slice, mask or array of positions to select curves.

    Attributes:
        values: The readings, `(n, N)`. Shorter curves end in NaN.
        bandwidth: The bandwidth that `smooth` used, or None.
        time_unit: The unit of `times`, where it is known.
        dated: Whether the times were given as dates, and so count from 1970.
        zone: Their time zone, if they had one.
    """

    values: Float[Array, "n N"]
    sampling: Sampling
    labels: Labels = eqx.field(static=True)
    on_grid: bool = eqx.field(static=True)
    time_unit: str | None = eqx.field(static=True, default=None)
    dated: bool = eqx.field(static=True, default=False)
    bandwidth: Float[Array, "*n"] | None = None
    zone: str | None = eqx.field(static=True, default=None)
    cut: Cut | None = eqx.field(static=True, default=None)
    whole: Float[Array, "#n 2"] | None = None
    """The time of which coverage is a share, for steps and for lines, if it is not their span."""

    __array_ufunc__ = None  # NumPy then leaves `number - curves` to `__rsub__`.

    @staticmethod
    def from_grid(
        values: Numbers,
        times: Times | None = None,
        *,
        ids: Ids | None = None,
        max_gap: Duration | None = None,
        time_unit: str | None = None,
    ) -> "Curves":
        """Curves from the rows of an array.

        Args:
            values: `(n, N)`, or `(N,)` for one curve.
            times: `(N,)` for all curves or `(n, N)`; by default 0, 1, 2, …
            ids: A unique label for each curve; by default the index of `values` if it has one, and
                otherwise 0, 1, 2, …
            max_gap: The longest stretch to draw across, even as steps: a number or `timedelta`, or
                one for each curve.
            time_unit: The unit for datetimes and timedeltas.

        Returns:
            The curves, in the order of the rows.

        Examples:
            >>> fda.Curves.from_grid([[1, 2, 3], [4, float("nan"), 6]], [0.0, 0.5, 1.0])
            Curves(2 curves of up to 3 readings, times 0 to 1)
        """
        values = with_time_last(values, times)
        array = as_numbers(values, "values")
        if array.ndim not in (1, 2) or array.size == 0:
            raise ValueError(f"`values` must have shape (n, N) or (N,), not {array.shape}.")
        rows = labels_of(values, len(array))
        labels = with_ids(rows, ids) if array.ndim == 2 else Labels.of(ids, 1)
        if getattr(times, "ndim", 1) == array.ndim:
            # The rows of a table of times, or the entries of a series, may have their own order.
            times = with_rows_of(times, rows, "times")
        array = array if array.ndim == 2 else array[None]
        count, length = array.shape
        given = np.arange(length) if times is None else as_utc_array(times, "times")
        clock, unit, dated = as_times(given, "times", as_unit(time_unit))
        if clock.shape not in ((length,), (count, length)):
            raise ValueError(
                f"`times` must have shape {(length,)} or {array.shape} to match `values`, not "
                f"{clock.shape}. Each row of `values` is one curve."
            )
        readings = from_arrays(array, clock.reshape(-1, length), max_gap, unit, labels)
        zone = zone_name(zone_of(times), given) if dated else None
        return Curves(*readings, labels, clock.ndim == 1, unit, dated, zone=zone)

    @staticmethod
    def from_lists(
        values: Sequence[Numbers],
        times: Sequence[Times],
        *,
        ids: Ids | None = None,
        max_gap: Duration | None = None,
        time_unit: str | None = None,
    ) -> "Curves":
        """Curves that each have their own times.

        Args:
            values: A sequence of readings for each curve.
            times: A sequence of times for each curve.
            ids: As in `from_grid`.
            max_gap: As in `from_grid`.
            time_unit: As in `from_grid`.

        Returns:
            The curves, in the order given.

        Examples:
            >>> fda.Curves.from_lists([[5, 7], [1, 2, 4]], [[0, 1], [3, 1, 2]]).values.tolist()
            [[5.0, 7.0, nan], [2.0, 4.0, 1.0]]
        """
        if len(values) != len(times) or len(values) == 0:
            raise ValueError(
                "`values` and `times` must each hold one sequence for every curve, "
                f"but hold {len(values)} and {len(times)}."
            )
        index, unit = labels_of(values, len(values)), as_unit(time_unit)
        labels, times = with_ids(index, ids), with_rows_of(times, index, "times")
        rows = [as_numbers(row, "values") for row in values]
        clocks = [as_utc_array(row, "times") for row in times]
        unlike = [a.ndim != 1 or a.shape != b.shape for a, b in zip(rows, clocks, strict=True)]
        if len(odd := np.flatnonzero(unlike)):
            raise ValueError(
                f"`values` and `times` must be sequences of equal length for {labels.name(odd)}; "
                f"the first has shapes {rows[odd[0]].shape} and {clocks[odd[0]].shape}."
            )
        # All curves' times are read together, so that they cannot be read in different ways.
        joined, unit, dated = as_times(_joined(clocks), "times", unit)
        lengths = np.array([len(row) for row in rows])
        packed = [pack(x, lengths) for x in (_joined(rows), joined)]
        readings = from_arrays(packed[0], packed[1], max_gap, unit, labels)
        zone = zone_name(zone_of(next(iter(times))), clocks[0]) if dated else None
        return Curves(*readings, labels, False, unit, dated, zone=zone)

    @staticmethod
    def from_frame(
        frame: Frame,
        *,
        time: str,
        value: str,
        id: str | Sequence[str] | None = None,
        period: str | None = None,
        between: tuple[str, str] | None = None,
        time_format: str | None = None,
        max_gap: Duration | None = None,
        time_unit: str | None = None,
    ) -> "Curves":
        """Curves, sorted by id, from a long pandas or Polars table with a row for each reading.

        The order of rows never matters, and blank rows are skipped. A regression on these curves
        pairs a table of covariates with them by the `id` column.

        Args:
            frame: The table.
            time: The column of times.
            value: The column of readings.
            id: The column that says which record a row belongs to, or several such columns.
                Without it the table is one record.
            period: `"day"`, `"week"` (from Monday), `"month"` or `"year"`, to cut each record by
                its local calendar. The ids gain `period`, the date on which that began. Times count
                from the start of the part kept, and `coverage` is a share of all of that part.
            between: The part of each period to keep, which may run on into the next: times of day,
                `("22:00", "06:00")`, without the second; or days, `("Sat", "Sun")` or
                `("12-01", "02-28")`, with it.
            time_format: How dates are spelt, such as `"%d/%m/%Y %H:%M"`, where that is ambiguous.
            max_gap: As in `from_grid`.
            time_unit: As in `from_grid`.

        Returns:
            A curve for each id, or for each period in which it has a reading.

        Examples:
            >>> import pandas as pd
            >>> table = pd.DataFrame({"who": ["b", "a", "b", "a"], "hour": [1, 0, 0, 1]})
            >>> table["pulse"] = [80, 60, 70, 65]
            >>> curves = fda.Curves.from_frame(table, id="who", time="hour", value="pulse")
            >>> curves.ids.tolist(), curves.values.tolist()
            (['a', 'b'], [[60.0, 65.0], [70.0, 80.0]])
        """
        table, unit = LongTable.read(frame, id, time, value), as_unit(time_unit)
        return Curves(**from_table(table, period, between, time_format, max_gap, unit))

    @staticmethod
    def from_xarray(
        array: "DataArray",
        *,
        time: str = "time",
        period: str | None = None,
        between: tuple[str, str] | None = None,
        max_gap: Duration | None = None,
        time_unit: str | None = None,
    ) -> "Curves":
        """Curves from each cell of an xarray field, which is read into memory.

        The ids are the coordinates of the other dimensions, under their names and in their order.
        Masked cells are NaN curves. For results as a field, or for a large one, use `map_cells`.

        Args:
            array: The field. Its dates may be in any of cftime's calendars.
            time: The name of the dimension of time.
            period: As in `from_frame`.
            between: As in `from_frame`.
            max_gap: As in `from_grid`.
            time_unit: As in `from_grid`.

        Returns:
            A curve for each cell, or for each cell and period.
        """
        axis = Axis.of(array, time, period, between, as_unit(time_unit))
        check_size(array.shape, "The curves", "Use `map_cells`, which streams.")
        values = as_numbers(array.transpose(..., time).values, "array").reshape(
            -1, len(array[time])
        )
        return Curves(**from_cells(values, axis, cell_labels(array, time), max_gap))

    @property
    def times(self) -> AnyArray:
        """`(N,)` for curves made on one grid, otherwise `(n, N)`; NumPy float64 unless traced."""
        times = self.sampling.times.value[..., : self.values.shape[-1]]
        if self.on_grid:
            return times[0]
        if self.cut is not None:
            times = where(self.sampling.present[:, : times.shape[-1]], times, np.nan)
        return (np if isinstance(times, np.ndarray) else jnp).broadcast_to(times, self.values.shape)

    @property
    def periods(self) -> "Index":
        """The date on which each curve's period began, as a pandas index with `.year` and so on."""
        if self.labels.edges is None:
            raise ValueError("These curves have no periods. Pass `period` when you read them.")
        return as_index(id_column(self.labels, "period"))

    @property
    def ids(self) -> np.ndarray:
        """A unique label for each curve."""
        return self.labels.ids

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A long table of id, `time` and `value`, for `"pandas"` or `"polars"`."""
        present = ~np.isnan(np.asarray(self.values))
        times = np.broadcast_to(self.times, present.shape)
        columns = {"time": times[present], "value": np.asarray(self.values)[present]}
        return long_frame(self.labels, np.nonzero(present)[0], columns, backend)

    def with_values(self, values: Numbers) -> "Curves":
        """Other readings at the same times, such as `curves.with_values(jnp.log1p(curves.values))`.

        Absent readings stay absent. A curve that gains a NaN has only NaN results.
        """
        array = as_numbers(with_rows_of(values, self.labels, "values"), "values")
        if array.shape != self.values.shape:
            raise ValueError(f"`values` must have shape {self.values.shape}, not {array.shape}.")
        present = self.sampling.present[:, : array.shape[1]] & (abs(array) < np.inf)
        array = to_jax(as_working(where(present, array, np.nan)))
        return dataclasses.replace(self, values=array, bandwidth=None)

    def rows(self) -> Curve:
        """The arrays alone, padded, for `map_rows`. Ids must stay out of what is compiled."""
        return Curve(pad(self.values, self.sampling.length, np.nan, axis=1), self.sampling)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Selector) -> "Curves":
        rows, labels = select(self.labels, index)
        values, sampling = take_rows((self.values, self.sampling), rows, len(self))
        each = self.bandwidth is not None and self.bandwidth.ndim > 0
        bandwidth = take_rows(self.bandwidth, rows, len(self)) if each else self.bandwidth
        whole = take_rows(self.whole, rows, len(self))
        parts = {"values": to_jax(values), "bandwidth": to_jax(bandwidth), "whole": whole}
        return dataclasses.replace(self, sampling=sampling, labels=labels, **parts)

    def __sub__(self, other: "Curves | Numbers") -> "Curves":
        """Less a number, one curve, or as many paired by id: a threshold that varies in time.

        `other` must have each of these curves' times, or a missing reading there, in which case the
        difference is missing too.

        Examples:
            >>> days = fda.Curves.from_grid([[20, 26, 31], [22, 24, 35]])
            >>> (days - fda.Curves.from_grid([21, 25, 33])).values.tolist()
            [[-1.0, 1.0, -2.0], [1.0, -1.0, 2.0]]
        """
        if not isinstance(other, Curves):
            return self.with_values(on_host(self.values) - _as_subtrahend(other))
        if len(other) not in (1, len(self)):
            raise ValueError(f"Subtract one curve or as many, {len(self)}, not {len(other)}.")
        for name, own, theirs in (
            ("`time_unit`", self.time_unit, other.time_unit),
            ("`period` and `between`", self.cut, other.cut),
        ):
            if own and theirs and own != theirs:
                raise ValueError(f"The curves' times do not match. Read both with the same {name}.")
        if len(other) > 1:
            (other,) = in_order_of(self, [other], "The curves subtracted")
        pair = Curve(self.values, self.sampling), Curve(other.values, other.sampling)
        values, sampling = subtract(*pair, self.labels, leeway(self.cut))
        values = to_jax(as_working(values))
        return dataclasses.replace(self, values=values, sampling=sampling, bandwidth=None)

    def __rsub__(self, other: Numbers) -> "Curves":
        return self.with_values(_as_subtrahend(other) - on_host(self.values))

    def __repr__(self) -> str:
        size = f"{len(self):,} curve{'s' * (len(self) > 1)}"
        size += f" of up to {self.values.shape[-1]:,} readings"
        if (times := known(self.sampling.times.value)) is None or np.isnan(times).all():
            return f"Curves({size})"
        unit = f" {self.time_unit}" if self.time_unit else ""
        return f"Curves({size}, times {np.nanmin(times):.10g} to {np.nanmax(times):.10g}{unit})"


def in_order_of(first: Curves, others: Sequence[Curves], name: str) -> list[Curves]:
    """Other batches, paired with the first by id, or by position if they have none."""
    orders = [matching_order(first.labels, x.labels, name) for x in others]
    paired = [x if order is None else x[order] for x, order in zip(others, orders, strict=True)]
    if len({x.labels.keys for x in (first, *paired) if x.labels.origin == "table"}) > 1:
        raise ValueError(f"{name} must have the same ids, but share none.")
    return paired


def _as_subtrahend(other: Any) -> AnyArray:
    if (number := as_finite(other, "other")).ndim:
        raise TypeError(
            "Subtract a number or `Curves`, since an array could run along the curves or along "
            "time. Use `Curves.from_grid(array, times)`, or `with_values`."
        )
    return as_working(number)  # Rounded as the readings were, so that a tie stays one.


def as_curves(curves: Any, name: str = "curves") -> Curves:
    if not isinstance(curves, Curves):
        raise TypeError(
            f"`{name}` must be `Curves`, not {type(curves).__name__}. "
            "Use `Curves.from_grid`, `from_lists` or `from_frame`."
        )
    return curves


def _joined(rows: list[AnyArray]) -> AnyArray:
    filled = [row for row in rows if len(row)] or rows
    kinds = {row.dtype.kind for row in filled}
    if kinds & set("mM") and kinds & set("iuf"):
        raise TypeError("`times` mixes datetimes with plain numbers. Use one kind for all curves.")
    if len(kinds) > 1 and kinds & set("OUT"):
        filled = [np.array(as_keys(row), object) for row in filled]
    return (jnp if known(filled) is None else np).concatenate(filled)

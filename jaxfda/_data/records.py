"""The fields of `Curves`, from the records of a long table or of a field's cells."""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from .._checks.messages import warn
from .._checks.types import Duration
from .._runtime.arrays import AnyArray, as_working, to_jax
from .calendars import Cut
from .fields import Axis
from .labels import Labels
from .periods import Pieces
from .readings import from_arrays
from .sampling import Sampling
from .tables import LongTable
from .times import as_local_dates, as_times, microseconds_in, zone_name

Parts: TypeAlias = dict[str, Any]


def from_table(
    table: LongTable,
    period: str | None,
    between: Any,
    spelling: str | None,
    max_gap: Duration | None,
    unit: str | None,
) -> Parts:
    labels, names, zone = table.labels, table.names, zone_name(table.zone, table.times)
    if period is None and between is None:
        times, unit, dated = as_times(table.times, names[1], unit, spelling=spelling)
        values, times = table.by_id(times)
        values, sampling = from_arrays(values, times, max_gap, unit, labels, names)
        whole = {"values": values, "sampling": sampling, "labels": labels, "dated": dated}
        return whole | {"on_grid": False, "time_unit": unit, "zone": zone}
    if not len(table.rows):
        raise ValueError(f"`frame` has no readings: {names[0]!r} is blank throughout.")
    dates, unit = as_local_dates(table.times, names[1], table.zone, spelling), unit or "days"
    cut = Cut.of(period, between, dates.calendar)
    values, moments, *offsets = table.by_id(*(x for x in dates[:2] if x is not None))
    times = moments / microseconds_in(unit)
    values, sampling = from_arrays(values, times, max_gap, unit, labels, names, quiet=True)
    pieces = Pieces.of(
        dates._replace(moments=moments, offsets=next(iter(offsets), None)), cut, unit
    )
    if len(absent := np.setdiff1d(np.arange(len(values)), pieces.record)):
        warn(f"There is no reading in any period of {labels.name(absent)}.")
    return _cut_up(values, sampling, labels, pieces) | {"time_unit": unit, "zone": zone}


def from_cells(
    values: Float[AnyArray, "cells T"], axis: Axis, labels: Labels, max_gap: Duration | None
) -> Parts:
    (times, unit, dated), names = axis.clock, ("array", axis.name)
    values, sampling = from_arrays(
        values, times[None], max_gap, unit, labels, names, quiet=axis.pieces is not None
    )
    if axis.pieces is None:
        whole = {"values": values, "sampling": sampling, "labels": labels, "dated": dated}
        return whole | {"on_grid": True, "time_unit": unit, "zone": axis.zone}
    pieces = axis.pieces.for_each(len(values))
    return _cut_up(values, sampling, labels, pieces) | {"time_unit": unit, "zone": axis.zone}


def _cut_up(values: AnyArray, sampling: Sampling, labels: Labels, pieces: Pieces) -> Parts:
    return {
        "values": to_jax(as_working(pieces.values(values))),
        "sampling": pieces.sampling(sampling),
        "labels": pieces.labels(labels),
        "on_grid": False,
        "cut": pieces.cut,
        "whole": as_working(np.stack([pieces.length] * 2, 1)),
    }

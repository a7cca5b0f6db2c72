"""List spells one by one, in a table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jaxtyping import Array

from .._data.curves import Curves
from .._data.tables import id_column, long_frame
from .._data.times import as_dates, microseconds_in
from .._runtime.arrays import AnyArray
from .._runtime.chunks import map_rows
from .runs import Rules, find_spells, oriented
from .segments import mean_excess
from .transform import Timeline


class Query(NamedTuple):
    """A call of `spells`."""

    curves: Curves
    row: Timeline
    thresholds: AnyArray
    rules: Rules
    below: bool
    strict: bool


def list_spells(query: Query, backend: str) -> Any:
    curves, thresholds = query.curves, np.asarray(query.thresholds)
    found = [_spells_at(query, u) for u in thresholds.reshape(-1)]
    columns = {name: np.concatenate([x[name] for x in found]) for name in found[0]}
    order = np.argsort(columns["row"], kind="stable")
    columns = {name: x[order] for name, x in columns.items()}
    rows = columns.pop("row")
    if thresholds.ndim == 0:
        del columns["threshold"]
    edges = curves.labels.edges
    if edges is not None and id_column(curves.labels, "period").dtype.kind == "M":
        origin = edges[rows, 0]
    elif curves.dated:
        origin = 0
    else:
        return long_frame(curves.labels, rows, columns, backend)
    for name in ("start", "end"):
        columns[name] = _as_dates(origin + columns[name], curves)
    table = nw.from_native(long_frame(curves.labels, rows, columns, backend))
    if curves.zone is not None:
        in_utc = nw.col("start", "end").dt.replace_time_zone("UTC")
        table = table.with_columns(in_utc.dt.convert_time_zone(curves.zone))
    return table.to_native()


def _as_dates(times: np.ndarray, curves: Curves) -> np.ndarray:
    """To the second, unless readings are closer than ten: finer digits would be rounding."""
    unit = curves.time_unit or "days"
    second = 1e6 / microseconds_in(unit)
    if not np.any(np.asarray(curves.sampling.spacing) < 10 * second):
        times = np.round(times / second) * second
    return as_dates(times, unit).astype("datetime64[us]")


def _spells_at(query: Query, u: np.ndarray) -> dict[str, np.ndarray]:
    row, side = query.row, {"below": query.below, "strict": query.strict}
    found = map_rows(_describe, row, u, query.rules, cost=2 * row.law.width, **side)
    rows, spell = np.nonzero(np.asarray(found[0]) > 0)
    length, peak, area, first, lead = (np.asarray(x)[rows, spell] for x in found)
    times = row.sampling.times
    start = times[rows % times.shape[0], first].value - lead
    columns = {"start": start, "end": start + length, "length": length, "peak": peak, "area": area}
    return {"row": rows, "threshold": np.full(len(rows), u)} | columns


def _describe(
    row: Timeline, u: Array, rules: Rules, *, below: bool, strict: bool
) -> tuple[Array, ...]:
    """Each spell's length, peak, area and first reading, and how long before that it started."""
    lengths, member, inside, within = find_spells(row, u, rules, below, strict)
    (segments, level), size = oriented(row, u, below), len(member)
    readings = jnp.where(within & row.sampling.present, member, -1)
    first = jnp.minimum(jax.ops.segment_min(jnp.arange(size), readings, size), size - 1)
    peak = jax.ops.segment_max(segments.end, readings, size)
    area = jax.ops.segment_sum(segments.weights * mean_excess(segments, level), member, size)
    lengths = jnp.where(jnp.isnan(row.duration), 0, lengths)
    return lengths, -peak if below else peak, area, first, inside[first] * row.law.linear

"""Cut long records into a curve for each period of their local calendar."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks.arguments import check_size
from .._checks.messages import listing
from .._math.selection import median
from .._runtime.arrays import AnyArray, as_working, surely, take, take_rows, where
from .._runtime.chunks import map_rows
from .._runtime.precise import Precise
from .._runtime.primitives import running_count
from .._runtime.sizes import pad, padded_length
from .calendars import Cut
from .labels import Labels, as_keys
from .sampling import Sampling, first_row, rows_agree, span_of
from .times import Dates, microseconds_in

_BY_READING = "present", "starts", "elapsed", "step", "hole"


class Pieces(NamedTuple):
    """Where each period's readings lie among those of the records, which are in time order."""

    record: Int[np.ndarray, " n"]
    places: Int[np.ndarray, "n N"]
    """−1 where there is none."""
    times: Float[np.ndarray, "#n N"]
    """Since the period began."""
    edges: Float[np.ndarray, "n 2"]
    """When it began and ended, since 1970."""
    length: Float[np.ndarray, " n"]
    dates: np.ndarray
    cut: Cut

    @staticmethod
    def of(dates: Dates, cut: Cut, unit: str) -> "Pieces":
        """`dates` has a row for each record. A period without any of them makes no piece."""
        record, column = np.nonzero(~np.isnan(dates.moments))
        moments = dates.moments[record, column]
        # An hour that the clocks repeat stays in the period that it first fell in.
        local = np.fmax.accumulate(dates.local(), 1)[record, column]
        windows = cut.windows(local.min(), local.max(), dates.calendar)
        window = np.searchsorted(windows.begin, local, "right") - 1
        kept = np.flatnonzero(local < windows.end[window])
        if not len(kept):
            raise ValueError("No reading falls within `between`. Check it against the times.")
        new = np.diff(record[kept] * len(windows.day) + window[kept], prepend=-1) != 0
        piece, first, last = np.cumsum(new) - 1, kept[new], kept[np.roll(new, -1)]

        def moment_of(edge: np.ndarray, before: np.ndarray) -> np.ndarray:
            """Without a zone, an edge takes the UTC offset of its record's nearest reading."""
            sides = np.clip([before, before + 1], 0, len(local) - 1)
            apart = np.where(record[sides] == record[first], abs(local[sides] - edge), np.inf)
            nearest = sides[apart.argmin(0), np.arange(len(edge))]
            return dates.moment_of(edge, (record[nearest], column[nearest]))

        begin = np.minimum(moment_of(windows.begin[window[first]], first - 1), moments[first])
        end = np.maximum(moment_of(windows.end[window[first]], last), moments[last])
        places, times = _lay_out(piece, column[kept], moments[kept] - begin[piece])
        spans = times, np.stack([begin, end], 1), end - begin
        times, edges, length = (x / microseconds_in(unit) for x in spans)
        days = dates.calendar.dates(windows.day[window[first]])
        return Pieces(record[first], places, times, edges, length, days, cut)

    def for_each(self, count: int) -> "Pieces":
        """The pieces of one record, for so many that share its times."""
        check_size((count, *self.places.shape), "The curves", "Use `map_cells`, which streams.")
        rows = np.tile(np.arange(len(self.record)), count)
        record = np.repeat(np.arange(count), len(self.record))
        return Pieces(record, *take_rows(self[1:-1], rows, len(self.record)), self.cut)

    def labels(self, records: Labels) -> Labels:
        """The records' ids, if they have any, and then the period."""
        if "period" in records.columns:
            raise ValueError(
                f"The ids, {listing(records.columns)}, would gain a second `period`. Rename theirs."
            )
        ids = self.dates
        if records.columns:
            parts = [as_keys(part[self.record]) for part in records.parts]
            ids = np.fromiter(zip(*parts, as_keys(ids), strict=True), object, len(ids))
        return Labels(ids, "table", (*records.columns, "period"), self.edges)

    def values(self, records: Float[AnyArray, "r T"]) -> Float[AnyArray, "n N"]:
        return where(self.places >= 0, take(records, (self.record[:, None], self.places)), np.nan)

    def sampling(self, records: Sampling) -> Sampling:
        """A piece keeps its record's clock, which its own few readings might not show."""
        size = padded_length(self.places, 1)
        places = pad(self.places, size, -1, axis=1)

        def share(name: str) -> AnyArray:
            field = getattr(records, name)
            rows = self.record % len(field)
            return take(field, (rows[:, None], places) if name in _BY_READING else rows)

        times = Precise.of(pad(self.times, size, np.nan, axis=1))
        pieces = Sampling(times, *map(share, Sampling._fields[1:]))
        pieces = pieces._replace(present=pieces.present & (places >= 0))
        rows = pieces, as_working(self.length)
        pieces = map_rows(_begun_afresh, rows, cost=2 * size)
        return (first_row(pieces) if surely(rows_agree(pieces)) else pieces)._replace(times=times)


def _lay_out(piece: np.ndarray, column: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, ...]:
    """The `places` and `times` of pieces: on one grid, if they nearly fill one."""
    counts = np.bincount(piece)
    grid = np.unique(times)
    repeats = (np.diff(times) == 0) & (np.diff(piece) == 0)
    # A change of clocks moves some daily readings by an hour, which makes them no new times.
    close = len(grid) > 1 and np.diff(grid).min() < np.median(np.diff(grid)) / 2
    shared = len(grid) <= 1.25 * counts.max() and not (repeats.any() or close)
    shape = len(counts), len(grid) if shared else int(counts.max())
    check_size(shape, "The periods, padded to the longest,", "Handle the longest apart.")
    if shared:
        place = np.searchsorted(grid, times)
    else:
        place = np.arange(len(piece)) - (counts.cumsum() - counts)[piece]
        grid = np.full(shape, np.nan)
        grid[piece, place] = times
    places = np.full(shape, -1, np.int32)
    places[piece, place] = column
    return places, np.atleast_2d(grid)


def _begun_afresh(row: tuple[Sampling, Array]) -> Sampling:
    """A piece's sampling, less its times, with nothing drawn from the reading before its first."""
    piece, length = row
    present, times = piece.present, piece.times
    later = present & (running_count(present) > 1)
    elapsed, step = (jnp.where(later, x, 0) for x in (piece.elapsed, piece.step))
    spacings = jnp.stack([elapsed, step])
    spacing, interval = jax.vmap(median)(spacings, spacings > 0)
    interval = jnp.where(interval > 0, interval, jnp.minimum(piece.interval, length))
    return piece._replace(
        times=Precise(()),
        starts=present & (piece.starts | ~later),
        elapsed=elapsed,
        step=jnp.where(present & ~later, jnp.nan_to_num(interval), step),
        hole=jnp.where(later, piece.hole, 0),
        spacing=jnp.where(spacing > 0, spacing, interval),
        interval=interval,
        span=jnp.where(present.any(), span_of(times, present), 0),
    )

"""From a loaded table to an answer, beside a few lines of pandas that assume clean data.

python benchmarks/records.py
"""

import numpy as np
import pandas as pd
from measure import best_times, duration, header, in_fresh_process, row, timed

import jaxfda as fda


def glucose(people):
    rng, times = np.random.default_rng(0), pd.date_range("2024", periods=14 * 288, freq="5min")
    wave = 50 * np.sin(np.arange(len(times)) / rng.uniform(10, 30, (people, 1)))
    table = pd.DataFrame({"id": np.arange(people).repeat(len(times)), "t": np.tile(times, people)})
    table["t"] += pd.to_timedelta(rng.integers(0, 300, people).repeat(len(times)), "s")
    table["gl"] = (115 + wave + rng.normal(0, 5, wave.shape)).round().ravel()
    return table[rng.random(len(table)) > 0.02]


def time_in_range(table):
    def ours():
        days = fda.Curves.from_frame(table, id="id", time="t", value="gl", period="day")
        days = fda.exceedance(days, interpolation="step")
        return days.time_between(70, 180) / days.duration

    return ours, lambda: table.gl.between(70, 180).groupby([table.id, table.t.dt.floor("D")]).mean()


def episodes(table):
    def ours():
        records = fda.Curves.from_frame(table, id="id", time="t", value="gl", time_unit="minutes")
        return (
            fda.spells(records, 70, below=True, min_length=15, interpolation="step").to_frame().peak
        )

    def theirs():
        low = table.gl <= 70
        runs = (
            low.diff().ne(False) | table.t.diff().ne(pd.Timedelta("5min")) | table.id.diff().ne(0)
        ).cumsum()
        found = table[low].groupby(runs[low]).agg(size=("t", "size"), peak=("gl", "min"))
        return found.peak[found["size"] >= 3]

    return ours, theirs


def side_by_side(job, people):
    table = glucose(people)
    ours, theirs = job(table)
    first, found = timed(ours)
    np.testing.assert_allclose(found, theirs(), rtol=1e-5)
    warm, rival = best_times([ours, theirs], 2)
    return f"{len(table):,}", *map(duration, (first, warm, rival)), f"{rival / warm:.2g}×"


if __name__ == "__main__":
    header("Job", "Rows", "First call", "Warm", "pandas", "Ratio")
    for name, job in (("Time in range each day", time_in_range), ("List episodes", episodes)):
        for people in (10, 1000):
            row(name, *in_fresh_process(side_by_side, job, people))

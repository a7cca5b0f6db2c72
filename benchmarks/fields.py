"""Gridded fields through `map_cells`: W13 beside xclim, and a field of 4 GB streamed from disk.

python benchmarks/fields.py [speed memory]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import dask.array
import numpy as np
import xarray as xr
from measure import best_times, duration, header, in_fresh_process, peak_gibibytes, row, timed

import jaxfda as fda

DAYS = xr.date_range("1991-01-01", "2020-12-31")
JOBS = {
    "Yearly hot spells": lambda years: (
        fda.spells(years, 30, strict=True, min_length=3, interpolation="step").number
    ),
    "Day-of-year percentiles": lambda years: fda.climatology(years, 0.9, method="median_unbiased"),
    "Yearly counts": lambda years: fda.exceedance(years, interpolation="step").time_above(
        30, strict=True
    ),
}


def temperatures(rng, days, *shape):
    seasons = 20 - 10 * np.cos(2 * np.pi * np.asarray(days.day_of_year, np.float32) / 365)
    return seasons[:, None, None] + 4 * rng.standard_normal((len(days), *shape), np.float32)


def as_field(values):
    coordinates = {"lat": np.arange(values.shape[1]), "lon": np.arange(values.shape[2])}
    return xr.DataArray(values, {"time": DAYS} | coordinates, attrs={"units": "degC"})


def side_by_side(job, missing):
    import xclim.compute
    from xclim.core.calendar import percentile_doy

    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    field = as_field(temperatures(rng, DAYS, 40, 50))
    field = field.where(rng.random(field.shape) >= missing)
    theirs = {
        "Yearly hot spells": lambda: xclim.compute.hot_spell_frequency(field, "30 degC", 3, "YS"),
        "Day-of-year percentiles": lambda: percentile_doy(field, 5, 90).squeeze("percentiles"),
        "Yearly counts": lambda: xclim.compute.tx_days_above(field, "30 degC", "YS"),
    }[job]

    def ours():
        return fda.map_cells(JOBS[job], field, period="year")

    (first, found), (their_first, expected) = timed(ours), timed(theirs)
    expected = expected.transpose("lat", "lon", ...).values
    if "percentiles" in job:  # xclim stretches the first 365 days over 366.
        place = np.linspace(0, 364, 366)
        found = np.apply_along_axis(lambda y: np.interp(place, range(365), y[:365]), 2, found)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    warm, rival = best_times([ours, theirs], 2)
    return *map(duration, (first, their_first, warm, rival)), f"{rival / warm:.2g}×"


def speed():
    header("Job", "Missing", "First call", "xclim's", "Warm", "xclim's", "Ratio")
    for missing in (0, 0.01):
        for job in JOBS:
            row(job, f"{missing:.0%}", *in_fresh_process(side_by_side, job, missing))


class OnDisk:
    """Reads only the part asked for, as a netCDF variable does."""

    def __init__(self, path):
        stored = np.load(path, "r")
        self.path, self.shape, self.dtype, self.ndim = path, stored.shape, stored.dtype, 3

    def __getitem__(self, index):
        return np.array(np.load(self.path, "r")[index])


def streamed(folder, chunks):
    files = [OnDisk(path) for path in sorted(Path(folder).glob("*.npy"))]
    field = as_field(dask.array.concatenate([dask.array.from_array(x, chunks) for x in files]))
    lazy = fda.map_cells(JOBS["Yearly hot spells"], field, period="year")
    seconds, found = timed(lazy.compute)
    corner = fda.Curves.from_xarray(field[:, -1, -1], period="year")
    np.testing.assert_array_equal(found[-1, -1], JOBS["Yearly hot spells"](corner))
    return f"{field.nbytes / 1e9:.2f} GB", duration(seconds), f"{peak_gibibytes():.2f}"


def write(folder):
    rng = np.random.default_rng(0)
    for year in range(1991, 2021):
        np.save(f"{folder}/{year}.npy", temperatures(rng, DAYS[DAYS.year == year], 300, 310))


def memory():
    header("Chunks of each yearly file", "Size", "Time", "Peak GiB")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write, folder)
        for name, chunks in (("10 latitudes", (-1, 10, -1)), ("One", -1)):
            row(name, *in_fresh_process(streamed, folder, chunks))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "memory"]:
        globals()[part]()

"""The recipes of the manual on real tables, beside pandas, plain loops and xclim."""

import itertools
import re
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxfda as fda

PAGE = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def run(number, **tables):
    names = {"fda": fda, "jnp": jnp, "pd": pd} | tables
    exec(RECIPES[number], names)
    return names


@pytest.fixture
def glucose(data_folder):
    return pd.read_csv(data_folder / "cgm_hall.csv")


@pytest.fixture
def weather(data_folder):
    table = pd.read_csv(data_folder / "fort_collins_weather.csv")
    return table.assign(
        date=pd.to_datetime({"year": table.Year, "month": table.Mn, "day": table.Dy})
    )


def test_each_takes_at_most_five_lines():
    assert len(RECIPES) == 5 and max(len(re.findall(r".+", x)) for x in RECIPES) <= 5


def test_time_in_range(glucose):
    shown, times = [], pd.to_datetime(glucose.time)
    run(0, glucose=glucose.rename(columns={"time": "t"}), print=shown.append)
    for found, night, size in zip(shown, (True, False), (72, 216), strict=True):
        rows = glucose[(times.dt.hour < 6) == night]
        rows = rows[rows.groupby(["id", rows.time.str[:10]]).gl.transform("count") >= 0.7 * size]
        expected = rows.gl.between(70, 180).groupby(rows.id).mean()
        assert list(found.index) == list(expected.index)
        # A few readings come early, and stand for less than 5 minutes.
        assert_allclose(found, expected, atol=1e-3)


def slow_episodes(person):
    """The first and last row of each, reading by reading. A missing reading ends one."""
    found, low, high, is_open, before = [], 0, 0, False, None
    for row, (time, value) in enumerate(zip(pd.to_datetime(person.time), person.gl, strict=True)):
        if before is not None and time - before > pd.Timedelta("7.5min"):
            low, is_open = 0, False
        before, low, high = time, (low + 1) * (value < 70), (high + 1) * (value >= 70)
        if is_open and low:
            found[-1][1] = row
        elif low == 3:
            found, is_open = [*found, [row - 2, row]], True
        is_open &= high < 3
    return [person.iloc[first : last + 1] for first, last in found]


@pytest.mark.filterwarnings("ignore:Over 5% of the span")
def test_hypoglycaemic_episodes(glucose):
    found = run(1, glucose=glucose.rename(columns={"time": "t"}))["episodes"]
    slow = [x for _, person in glucose.dropna().groupby("id") for x in slow_episodes(person)]
    assert len(slow) > 50
    assert list(zip(found.id, found.start.astype(str), found.peak, strict=True)) == [
        (x.id.iloc[0], x.time.iloc[0], x.gl.min()) for x in slow
    ]
    assert_allclose(found.length, [5 * len(x) for x in slow], rtol=1e-5)
    assert_allclose(found.area, [5 * (70 - x.gl).clip(0).sum() for x in slow], rtol=1e-5)


def slow_wear(day):
    worn, start, end, place = np.ones(len(day), bool), None, None, 0
    for still, run in itertools.groupby(day == 0):
        length = len(list(run))
        if still:
            start, end = place if end is None or place - end > 2 else start, place + length
            worn[start:end] = end - start < 60
        place += length
    return day[worn]


@pytest.mark.filterwarnings("ignore:The exceedance is NaN")
def test_active_minutes(data_folder):
    counts = pd.read_csv(data_folder / "nhanes_week_counts.csv.gz")
    found = run(2, counts=counts)["active"]
    days = {
        key: slow_wear(row.to_numpy()) for key, row in counts.set_index(["SEQN", "day"]).iterrows()
    }
    expected = [(*key, np.sum(x >= 2020), len(x)) for key, x in days.items() if len(x) >= 600]
    assert found[["SEQN", "day", "time_above", "duration"]].to_numpy().tolist() == list(
        map(list, expected)
    )


@pytest.fixture
def xclim():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import xclim.compute
        import xclim.core.calendar

        yield xclim


def as_series(table):
    return xr.DataArray(table.MxT * 1.0, {"time": table.date.to_numpy()}, attrs={"units": "degF"})


def test_hot_days_degree_days_and_hot_spells_agree_with_xclim(weather, xclim):
    series, years = as_series(weather), run(3, weather=weather)["years"]
    days = fda.exceedance(years, interpolation="step")
    waves = fda.spells(years, 90, strict=True, min_length=3, interpolation="step")
    for found, index, level in (
        (days.time_above(90, strict=True), xclim.compute.tx_days_above, 90),
        (days.area_above(65), xclim.compute.cooling_degree_days, 65),
        (days.area_below(65), xclim.compute.heating_degree_days, 65),
        (waves.number, xclim.compute.hot_spell_frequency, 90),
    ):
        expected = index(series, f"{level} degF")
        assert expected.sum() > 100
        assert_allclose(found, expected, rtol=1e-6)


def test_the_warm_spell_index_agrees_with_xclim(weather, xclim):
    """xclim stretches 365 days' limits over 366, so the two are compared without leap days too."""
    percentiles, index = xclim.core.calendar.percentile_doy, xclim.compute.warm_spell_duration_index
    series, found = as_series(weather), run(3, weather=weather)
    limits = percentiles(series.sel(time=slice("1961", "1990")), 5, 90).squeeze("percentiles")
    ours = np.asarray(found["limit"].values[0])
    assert_allclose(np.interp(np.linspace(0, 364, 366), range(365), ours[:365]), limits, atol=1e-3)
    assert_allclose(found["index"], index(series, limits.copy(data=ours)))

    series = series.convert_calendar("noleap")
    limits = percentiles(series.sel(time=slice("1961", "1990")), 5, 90).squeeze("percentiles")
    years = fda.Curves.from_xarray(series, period="year")
    anomalies = years - fda.climatology(years[61:91], 0.9, method="median_unbiased")
    total = fda.spells(anomalies, 0, strict=True, min_length=6, interpolation="step").total
    assert total.sum() > 100
    assert_allclose(total, index(series, limits))


def test_a_map_of_the_trend_in_hot_days(weather):
    station = (as_series(weather[weather.Year >= 1970]) - 32) / 1.8
    field = station + xr.DataArray([[0.1, 3.1], [np.nan, -2.1]], {"y": [1, 2], "x": [7, 8]})
    field[400:600, 0, 1] = np.nan
    trend = run(4, field=field)["trend"]
    years = (field >= 30).groupby("time.year").sum().where(field.groupby("time.year").count() > 328)
    expected = 10 * years.polyfit("year", 1).polyfit_coefficients.sel(degree=1, drop=True)
    xr.testing.assert_allclose(trend, expected, atol=1e-3)

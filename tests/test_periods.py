import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves


def record(times, **columns):
    return pd.DataFrame({"t": times, "y": np.arange(len(times)) % 7 * 1.0} | columns)


def read(table, period, **options):
    return Curves.from_frame(table, time="t", value="y", period=period, **options)


def steps(curves):
    return fda.exceedance(curves, interpolation="step")


def hours(first, last, zone=None):
    return pd.date_range(first, last, freq="h", tz=zone, inclusive="left")


@pytest.mark.parametrize("spelling", ["zoned", "text", "objects", "polars", "index"])
@pytest.mark.parametrize(
    ("zone", "short", "long"),
    [
        ("Australia/Melbourne", "2018-10-07", "2018-04-01"),
        ("America/Sao_Paulo", "2018-11-04", "2018-02-17"),  # Its clocks changed at midnight.
    ],
)
def test_days_follow_the_local_clock_however_it_is_spelt(spelling, zone, short, long):
    table = record(hours("2018-01-01", "2019-01-01", zone)).sample(frac=1, random_state=0)
    expected = table.groupby(table.t.dt.date).y.agg(["size", "mean"])
    in_utc = pl.Series(table.t.to_numpy("datetime64[us]")).dt.replace_time_zone("UTC")
    spelt = {
        "zoned": table,
        "text": table.assign(t=table.t.map(pd.Timestamp.isoformat)),
        "objects": table.assign(t=table.t.astype(str).map(pd.Timestamp)),
        "polars": pl.DataFrame({"t": in_utc.dt.convert_time_zone(zone), "y": table.y.to_numpy()}),
        "index": table.set_index("t"),
    }
    days = read(spelt[spelling], "day", time_unit="hours")
    found = steps(days)
    assert list(days.periods.date) == list(expected.index)
    assert pd.Series(np.asarray(found.duration), days.periods)[[short, long]].tolist() == [23, 25]
    assert_allclose(found.duration, expected["size"])
    assert_allclose(found.mean(), expected["mean"], rtol=1e-5)
    assert_allclose(found.coverage, 1)
    assert_allclose(np.nanmin(days.times, 1), 0)
    assert_allclose(np.nanmax(days.times, 1), expected["size"] - 1)


def test_nights_wrap_and_belong_to_the_evening():
    table = record(hours("2021-03-26", "2021-03-30", "Europe/Paris"))
    nights = read(table, "day", between=("22:00", "06:00"), time_unit="hours")
    assert list(nights.periods.day) == [25, 26, 27, 28, 29]
    assert_allclose(steps(nights).duration, [6, 8, 7, 8, 2])
    assert_allclose(steps(nights).coverage, [6 / 8, 1, 1, 1, 2 / 8])
    assert_allclose(np.nanmin(nights.times, 1), [2, 0, 0, 0, 0])
    noon_to_noon = read(table, "day", between=("12:00", "12:00"), time_unit="hours")
    assert_allclose(steps(noon_to_noon).duration, [12, 24, 23, 24, 12])


@pytest.mark.parametrize(
    ("period", "between", "lengths"),
    [
        ("year", None, [365, 366, 365]),
        ("year", ("12-01", "02-28"), [59, 90, 90, 31]),
        ("year", ("12-01", "02-29"), [59, 91, 90, 31]),
        ("year", ("02-29", "03-01"), [1, 2, 1]),
        ("year", ("10-01", "09-30"), [273, 366, 365, 92]),
        ("month", None, pd.period_range("1999-01", "2001-12", freq="M").days_in_month),
        ("week", None, [3] + [7] * 156 + [1]),
        ("week", ("Sat", "monday"), [3] * 157),
    ],
)
def test_seasons_leap_days_and_weeks(period, between, lengths):
    table = record(pd.date_range("1999-01-01", "2001-12-31"))
    assert_allclose(steps(read(table, period, between=between)).duration, lengths)


@settings(max_examples=15)
@given(st.integers(0, 2**30), st.sampled_from([0.05, 0.3, 0.5]))
def test_every_reading_counts_once_however_few_its_period_has(seed, missing):
    """A week of two readings cannot show its clock, but its record can."""
    rng, dates = np.random.default_rng(seed), pd.date_range("2024-01-01", periods=105)
    table = pd.concat([record(dates, who=name) for name in "ab"], ignore_index=True)
    table.loc[rng.random(len(table)) < missing, "y"] = np.nan
    weeks = steps(read(table, "week", id="who"))
    seen = table.dropna()
    expected = seen.groupby(["who", seen.t.dt.to_period("W")]).y
    assert_allclose(weeks.time_above(3), expected.agg(lambda y: (y >= 3).sum()))
    assert_allclose(weeks.coverage, expected.size() / 7, rtol=1e-6)


def test_coverage_is_a_share_of_the_whole_period_and_survives_what_follows():
    times = pd.date_range("2024-05-01 23:00", periods=12 + 288 + 1, freq="5min")
    days = read(record(times), "day")
    expected = np.array([1 / 24, 1, 1 / 288])
    assert_allclose(steps(days).coverage, expected, rtol=1e-5)
    assert_allclose(steps(days[[2, 2, 0]] - 1).coverage, expected[[2, 2, 0]], rtol=1e-5)
    assert_allclose(jax.jit(lambda x: steps(x).coverage)(days), expected, rtol=1e-5)
    lines = fda.exceedance(fda.smooth(days[:2], 0.02))
    assert_allclose(lines.coverage, [11 / 288, 287 / 288], rtol=1e-5)


def test_pieces_keep_a_change_of_rate_and_a_max_gap():
    slow = pd.date_range("2024-05-01", periods=96, freq="15min")
    quick = pd.date_range("2024-05-02", periods=576, freq="5min").delete(range(30, 40))
    table = record(slow.append(quick))
    assert_allclose(steps(read(table, "day")).coverage, [1, 278 / 288, 1], rtol=1e-5)
    bridged = read(table, "day", max_gap=pd.Timedelta("1h"))
    assert_allclose(steps(bridged).coverage, 1, rtol=1e-5)


def test_fits_group_and_order_pieces_unasked(rng):
    dates, key = hours("2024-01-01", "2024-02-10"), jax.random.key(0)
    drift = np.cumsum(rng.normal(size=(6, len(dates))), 1)
    table = pd.concat([record(dates, who=k).assign(y=y) for k, y in enumerate(drift)])
    for id, rows in (("who", table), (None, table[table.who == 0])):
        days = read(rows, "day", id=id)
        x, pieces = rng.normal(size=len(days)), fda.exceedance(days)
        plain = fda.exceedance(Curves.from_grid(days.values))
        groups = [key[0] for key in days.ids] if id else None
        told = fda.global_frechet(x, plain, order=days.periods, groups=groups)
        unasked = fda.global_frechet(x, pieces)
        assert "blocks of time" in repr(unasked) and repr(unasked) == repr(told)
    errors = [fda.effects(f, key, levels=[0.5]).standard_error for f in (unasked, told)]
    assert_allclose(*errors, rtol=1e-3)
    change = fda.change_point(pieces[rng.permutation(40)], key, replicates=9)
    assert change.order == days.periods[int(fda.change_point(plain, key, replicates=9).index)]


def test_one_period_of_each_record_is_no_series(rng):
    table = pd.concat(
        record(hours(f"2024-01-0{1 + k % 2}", f"2024-01-0{2 + k % 2}"), who=k) for k in range(40)
    )
    days = fda.exceedance(read(table.assign(y=rng.normal(size=960)), "day", id="who"))
    assert "blocks" not in repr(fda.global_frechet(rng.normal(size=40), days))


def test_a_table_pairs_with_periods_by_dates_or_their_text(rng):
    days = read(record(hours("2024-01-01", "2024-02-10")).assign(y=rng.normal(size=960)), "day")
    x, pieces = rng.normal(size=40), fda.exceedance(days)
    expected = fda.global_frechet(x, pieces).r_squared
    for period in (days.periods, days.periods.strftime("%Y-%m-%d"), days.periods.date):
        table = pd.DataFrame({"period": period, "x": x})[::-1]
        assert_allclose(fda.global_frechet(table, pieces).r_squared, expected, rtol=1e-4)


def test_a_time_format_settles_ambiguous_dates_and_no_id_is_one_record():
    table = record(["01/02/2024", "02/02/2024", "03/02/2024"])
    with pytest.raises(ValueError, match="time_format"):
        read(table, "month")
    assert len(read(table, "month", time_format="%d/%m/%Y")) == 1
    assert_allclose(np.diff(read(table, None, time_format="%m/%d/%Y").times), [[31, 29]])
    assert list(read(record([1999, 2000, 2001]), "year", time_format="%Y").periods.year) == [
        *range(1999, 2002)
    ]


@pytest.mark.parametrize(
    "spelling", ["%d/%m/%Y %I:%M %p %z", "%H:%M %d-%m-%Y %z", "%a %b %d %H:%M:%S %z %Y"]
)
def test_an_offset_gives_local_days_wherever_the_format_puts_it(spelling):
    times = hours("2024-01-01", "2024-01-03", "Australia/Melbourne")
    days = read(record(times.strftime(spelling)), "day", time_format=spelling, time_unit="hours")
    assert_allclose(steps(days).duration, [24, 24])


DAYS = record(hours("2024-01-01", "2024-01-03"))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (record(np.arange(9)), {}, "needs dates, but `t` holds plain numbers"),
        (record(pd.to_timedelta(np.arange(9), "h")), {}, "needs dates, but `t` holds durations"),
        (record([*DAYS.t[:3], None]), {}, "`t` is missing"),
        (DAYS.assign(y=np.nan, who=1), {"id": "who"}, "'y' is blank throughout"),
        (DAYS, {"period": "D"}, "`period` must be 'day'"),
        (DAYS, {"period": None, "between": ("22:00", "06:00")}, "needs `period`"),
        (DAYS, {"between": "22:00-06:00"}, "two times of day"),
        (DAYS, {"between": ("22:00",)}, "two times of day"),
        (DAYS, {"between": (22, 6)}, "two times of day"),
        (DAYS, {"between": ("25:00", "06:00")}, "two times of day"),
        (DAYS, {"between": ("12-01", "02-28")}, "two times of day"),
        (DAYS, {"period": "year", "between": ("31-12", "28-02")}, "two dates as month-day"),
        (DAYS, {"period": "year", "between": ("12-01", "02-30")}, "two dates as month-day"),
        (DAYS, {"period": "month", "between": (1, 9)}, "not 'month'"),
        (DAYS, {"period": "year", "between": ("06-01", "08-31")}, "No reading falls within"),
        (DAYS.assign(period=1), {"id": "period"}, "a second `period`"),
        (record(["1/2/24", "30/2/24"]), {"time_format": "%d/%m/%y"}, "'30/2/24', which `time_f"),
        (record(["10:00 1/2/24-0500"]), {"time_format": "%H:%M %d/%m/%y%z"}, "UTC offsets in `t`"),
        (record(["1/2/24"]), {"time_format": "dd/mm/yy"}, "`time_format` must be like"),
    ],
)
def test_errors_name_their_cause(table, options, message):
    with pytest.raises(ValueError, match=message):
        read(table, **{"period": "day"} | options)


def test_a_record_with_nothing_in_any_period_is_named():
    table = pd.concat([DAYS.assign(who="a"), DAYS[:3].assign(who="b")])
    with pytest.warns(fda.JaxfdaWarning, match="any period of curve 'b'"):
        assert len(read(table, "day", id="who", between=("09:00", "17:00"))) == 2

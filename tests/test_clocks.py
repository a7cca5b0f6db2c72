"""Time that nobody observed counts neither above nor below."""

import itertools

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves

pytestmark = pytest.mark.filterwarnings("ignore:Over 5% of the span")
seeds = st.integers(0, 2**32)
SHAPE = 4, 400


def counted(curves):
    return fda.exceedance(curves, interpolation="step")


def with_holes(rng, missing):
    values = np.where(rng.random(SHAPE) < missing, np.nan, rng.normal(size=SHAPE).round(1))
    # An outage with a few lone readings in it, as a device that is not worn gives.
    values[0, 100:300] = np.where(np.isin(np.arange(200), [30, 70, 95, 140, 165]), 2, np.nan)
    return values


@given(seeds, st.sampled_from([0, 0.1, 0.4, 0.65]), st.sampled_from([0, 1, 20]))
def test_steps_on_a_clock_count_readings(seed, missing, jitter):
    rng = np.random.default_rng(seed)
    values = with_holes(rng, missing)
    times = 1.7e9 + 300 * np.arange(400) + rng.uniform(-jitter, jitter, SHAPE)
    steps = counted(Curves.from_grid(values, times))
    for u in (-9, 0.55):
        assert_allclose(steps.time_above(u) / 300, (values >= u).sum(1), rtol=1e-3 * jitter + 1e-5)
    assert_allclose(steps.survival(0.55), (values >= 0.55).sum(1) / (values > -9).sum(1), atol=1e-5)


@given(seeds, st.sampled_from([0.1, 0.4]))
def test_lines_cross_three_missing_readings_and_spells_of_steps_none(seed, missing):
    values, times = with_holes(np.random.default_rng(seed), missing), np.arange(400.0)
    curves = Curves.from_grid(values)
    expected = [oracles.time_above(times, row, 0.55, max_gap=4) for row in values]
    assert_allclose(fda.exceedance(curves).time_above(0.55), expected, rtol=1e-5)
    runs = [[len(list(run)) for up, run in itertools.groupby(row >= -0.55) if up] for row in values]
    found = fda.spells(curves, -0.55, interpolation="step", min_length=2)
    assert_array_equal(found.number, [np.sum(np.array(lengths) >= 2) for lengths in runs])
    assert_array_equal(found.longest, list(map(max, runs)))


def test_holes_are_alike_as_nan_as_absent_rows_and_under_jit(rng):
    values, other = with_holes(rng, 0.3), with_holes(rng, 0.3)
    rows = [np.flatnonzero(~np.isnan(row)) for row in values]
    absent = Curves.from_lists([row[k] for row, k in zip(values, rows, strict=True)], rows)
    traced = jax.jit(lambda y: counted(Curves.from_grid(y)).time_above(0.55))(values)
    assert_array_equal([counted(absent).time_above(0.55), traced], [(values >= 0.55).sum(1)] * 2)
    both = fda.joint_exceedance(
        [absent, Curves.from_grid(other)], [0.05, 0.05], interpolation="step"
    )
    observed = ~np.isnan(values + other)
    assert_allclose(both, ((values > 0) & (other > 0)).sum(1) / observed.sum(1), rtol=1e-5)


def test_a_smooth_fills_holes_but_lone_readings_bridge_no_gap(rng):
    values = with_holes(rng, 0.1)
    values[1, 50:60] = np.nan
    curves = Curves.from_grid(values)
    assert (fda.exceedance(fda.smooth(curves, 8)).coverage[1:] == 1).all()
    filled = ~np.isnan(fda.smooth(curves, 8, grid=np.arange(400)).values)
    assert filled[1:, 10:-10].all() and filled[0, 100:300].sum() == 5


@pytest.mark.parametrize("length", [12, 400])
def test_random_times_are_not_gaps(rng, length):
    times = np.sort(rng.uniform(0, 1e5, (200, length)))
    for clock in (times, times.round()):
        curves = Curves.from_grid(rng.normal(size=times.shape), clock)
        for batch in (fda.exceedance(curves), counted(curves)):
            assert np.mean(batch.coverage > 0.999) > 0.97


def test_planned_changes_of_rate_are_not_holes():
    doses = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24]
    assert fda.exceedance(Curves.from_grid(np.ones(11), doses)).duration == 24
    # Every minute, then every 5 with one reading lost, then every 15.
    times = np.delete(np.r_[0:100, 100:300:5, 300:600:15], 120)
    steps = counted(Curves.from_grid(np.ones(len(times)), times))
    assert steps.duration == np.ptp(times) + 1 - 5


def test_days_that_daylight_saving_stretches_are_still_days():
    days = pd.date_range("2024-01-01", "2024-06-30", tz="Europe/Oslo")
    assert counted(Curves.from_grid(np.ones(len(days)), days)).time_above(1) == len(days)


@pytest.mark.parametrize("max_gap", [None, 2700])
@pytest.mark.parametrize(("interpolation", "readings"), [("step", 3), ("linear", 4)])
def test_jitter_neither_loses_an_episode_nor_makes_one(rng, interpolation, readings, max_gap):
    values = np.tile(np.r_[[180] * readings, [90] * 5, [180] * (readings - 1), [90] * 5], 30)[:400]
    times = 300 * np.arange(400) + rng.uniform(-1, 1, 400)
    found, exact = (
        fda.spells(
            Curves.from_grid(values, t, max_gap=max_gap),
            180,
            interpolation=interpolation,
            min_length=900,
        ).number
        for t in (times, 300 * np.arange(400))
    )
    assert found == exact == len(range(0, 400 - readings + 1, 2 * readings + 9))


def test_readings_that_share_a_time_share_its_interval_or_are_refused(rng):
    values = rng.normal(size=(100, 4))
    curves = Curves.from_grid(values.ravel(), np.arange(100).repeat(4))
    assert_allclose(counted(curves).time_above(0.3), (values >= 0.3).sum() / 4)
    for ask in (fda.exceedance, lambda c: fda.spells(c, 0.3, interpolation="step")):
        with pytest.raises(ValueError, match=r"share a time.*lack their hour"):
            ask(curves)
    assert np.isnan(jax.jit(lambda c: fda.exceedance(c).time_above(0.3))(curves))
    assert fda.exceedance(fda.smooth(curves, 5)).duration == 99
    twice = Curves.from_grid(values[:, 0].repeat(4), np.arange(100).repeat(4))
    assert_allclose(
        fda.exceedance(twice).time_above(0.3),
        oracles.time_above(np.arange(100), values[:, 0], 0.3),
        rtol=1e-5,
    )
    assert_allclose(
        fda.joint_exceedance([twice, twice], [0.3, 0], interpolation="step"),
        np.mean(values[:, 0] >= 0.3),
    )


@pytest.mark.parametrize(
    ("spelling", "step"),
    [
        *(
            (s, "D")
            for s in ("%Y%m%d", "%d %b %Y", "%B %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y")
        ),
        *((s, "7h") for s in ("%Y%m%d%H", "%Y%m%d%H%M", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M")),
        ("%Y%m", "MS"),
    ],
)
def test_unambiguous_dates_are_read(spelling, step):
    dates = pd.date_range("2001-05-01", periods=400, freq=step)
    expected, text = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1), dates.strftime(spelling)
    for times in [text, *([text.astype(int), text.astype(float)] if text[0].isdigit() else [])]:
        assert_allclose(Curves.from_grid(np.ones(400), times).times, expected, rtol=1e-12)
    # One curve's dates would be ambiguous by themselves.
    ragged = Curves.from_lists([np.ones(3), np.ones(397)], [text[:3], text[3:]])
    assert_allclose(ragged.times[0, :3], expected[:3], rtol=1e-12)


def test_numbers_that_only_resemble_dates():
    for times in (
        20000101 + np.arange(400),
        1_801_010_100 + 300 * np.arange(400),
        190001 + 100 * np.arange(400),
    ):
        assert_array_equal(Curves.from_grid(np.ones(400), times).times, times)
    with pytest.raises(ValueError, match=r"looks like dates.*20010230"):
        Curves.from_grid(np.ones(30), 20010201 + np.arange(30))
    with pytest.raises(ValueError, match="day or the month first"):
        Curves.from_grid([1, 2], ["01/02/2024", "01/03/2024"])


def test_a_day_of_a_few_lone_readings_is_on_the_clock_of_the_other_days(rng):
    values = with_holes(rng, 0.1)
    values[1] = np.where(np.isin(np.arange(400), [30, 170, 171, 390]), 2, np.nan)
    table = Curves.from_grid(values).to_frame()
    traced = jax.jit(lambda y: counted(Curves.from_grid(y)).time_above(0.55))(values)
    for curves in (
        Curves.from_grid(values),
        Curves.from_frame(table, id="id", time="time", value="value"),
    ):
        assert_array_equal(
            [counted(curves).time_above(0.55), traced], [(values >= 0.55).sum(1)] * 2
        )
        assert fda.exceedance(curves).duration[1] == 1

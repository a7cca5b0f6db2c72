import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves

NAN = np.nan


def test_areas_are_integrals_of_the_interpolated_curve(rng, tolerance):
    values, times = rng.normal(size=(3, 12)), np.cumsum(rng.uniform(0.5, 1.5, 12))
    fine, u = np.linspace(times[0], times[-1], 400_001), np.array([-9, -0.3, 0.8, 9])
    margins = np.array([np.interp(fine, times, y) for y in values])[:, None] - u[:, None]
    curves = Curves.from_grid(values, times)
    for found, hinge in (
        (fda.exceedance(curves), lambda x: np.maximum(x, 0)),
        (fda.soft_exceedance(curves, 0.4), lambda x: 0.4 * np.logaddexp(x / 0.4, 0)),
    ):
        limits = {"atol": 10 * tolerance, "rtol": tolerance}
        assert_allclose(found.area_above(u), np.trapezoid(hinge(margins), fine), **limits)
        assert_allclose(found.area_below(u), np.trapezoid(hinge(-margins), fine), **limits)


def test_strict_counts_and_areas_of_steps_and_tables():
    days = fda.exceedance(Curves.from_grid([60, 70, NAN, 70, 80, 75]), interpolation="step")
    assert_allclose(days.time_above([60, 70, 80], strict=True), [[4, 2, 0]])
    assert_allclose(days.survival(70, strict=True), 0.4)
    assert_allclose(days.area_above([-np.inf, 70, np.inf]), [[np.inf, 15, 0]])
    assert_allclose(days.area_below([-np.inf, 70, np.inf]), [[0, 10, np.inf]])
    # A fifth of the time lies somewhere under 0, so only areas above 0 or more are known.
    table = fda.Exceedance.from_survival([0.8, 0], [0, 10])
    with pytest.warns(fda.JaxfdaWarning, match="unknown"):
        assert_allclose(table.area_above([-1, 0, 5]), [[NAN, 4, 1]], rtol=1e-6)


def slow_climatology(table, level, window, method):
    """Each day's window of a daily record, pooled over the years that have any reading."""
    series = table.set_index("t").y.reindex(pd.date_range("1990", "2010"))
    shifts = pd.concat([series.shift(k) for k in range(-(window // 2), window // 2 + 1)], axis=1)
    shifts = shifts[shifts.index.year.isin(table.t.dt.year)]
    return [
        np.nanmean(rows) if level is None else np.nanquantile(rows, level, method=method)
        for _, rows in shifts.groupby(shifts.index.day_of_year)
    ]


@pytest.mark.parametrize(
    ("level", "window", "method"),
    [(None, 5, "linear"), (0.9, 5, "linear"), (0.1, 5, "median_unbiased"), (1, 1, "linear")],
)
def test_a_window_runs_over_new_year_and_leap_days(rng, level, window, method):
    dates = pd.date_range("1995-03-01", "2004-12-31")
    table = pd.DataFrame({"t": dates, "y": 1000 + rng.normal(size=len(dates))})
    table = table[(rng.random(len(dates)) > 0.1) & (dates.year != 1999) | (dates.year == 2000)]
    years = Curves.from_frame(table, time="t", value="y", period="year")
    expected = slow_climatology(table, level, window, method)

    def usual(years):
        return fda.climatology(years[::-1], level, window=window, method=method).values[0]

    assert_allclose(usual(years), expected, atol=2e-4)
    if level == 0.9:
        assert_allclose(jax.jit(usual)(years), expected, atol=2e-4)


@settings(max_examples=10)
@given(st.integers(0, 2**30))
def test_absent_rows_are_nan_and_a_window_stops_at_ends_and_gaps(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((6, 32)) < 0.15, NAN, rng.integers(0, 9, (6, 32)))
    values[0], values[:, 10:13] = 4, NAN
    padded = np.pad(values, ((0, 0), (2, 2)), constant_values=NAN)
    times = np.flatnonzero(~np.isnan(values[0]))
    expected = [np.nanquantile(padded[:, t : t + 5], 0.75) for t in times]
    ragged = [y[~np.isnan(y)] for y in values], [np.flatnonzero(~np.isnan(y)) for y in values]
    for curves in (Curves.from_grid(values), Curves.from_lists(*ragged)):
        found = fda.climatology(curves, 0.75).to_frame()
        assert_allclose(found.time, times)
        assert_allclose(found.value, expected, rtol=1e-6)


def test_monthly_readings_match_although_leap_years_shift_them(rng):
    table = pd.DataFrame(
        {"t": pd.date_range("1999", periods=72, freq="MS"), "y": rng.normal(size=72)}
    )
    years = Curves.from_frame(table, time="t", value="y", period="year")
    expected = table.y - table.groupby(table.t.dt.month).y.transform("mean")
    assert_allclose((years - fda.climatology(years, window=1)).values.ravel(), expected, atol=1e-6)


def test_a_change_of_clocks_makes_no_new_days(rng):
    dates = pd.date_range("1999", "2004", inclusive="left", tz="Europe/Paris")
    table = pd.DataFrame({"t": dates, "y": rng.normal(size=len(dates))})
    years = Curves.from_frame(table, time="t", value="y", period="year")
    expected = slow_climatology(table.assign(t=dates.tz_localize(None)), 0.9, 5, "linear")
    found = (years - fda.climatology(years, 0.9)).to_frame()
    assert_allclose(found.value, table.y - np.array(expected)[dates.day_of_year - 1], atol=1e-5)


def test_a_tie_with_the_number_subtracted_stays_one():
    assert (Curves.from_grid([70.1, 3.9]) - 70.1).values[0, 0] == 0


def test_quantiles_of_many_curves_are_exact_and_ties_share_the_gradient(rng):
    values = np.where(rng.random((5000, 3)) < 0.1, NAN, rng.normal([-9, 0, 9], 1, (5000, 3)))
    curves = Curves.from_grid(values.round(2), max_gap=np.inf)
    for level in (0, 0.3, 0.9, 1):
        expected = np.nanquantile(values.round(2), level, 0)
        assert_allclose(fda.climatology(curves, level, window=1).values[0], expected, atol=1e-5)
    tied = Curves.from_grid([[1.0], [2], [2], [3], [2]])
    slopes = jax.grad(lambda y: fda.climatology(tied.with_values(y), 0.5).values.sum())(tied.values)
    assert_allclose(slopes[:, 0], [0, 1 / 3, 1 / 3, 0, 1 / 3], rtol=1e-6)


def test_repeated_times_all_count():
    curves = Curves.from_lists([[1, 2, 9, 3], [3, 4, 5]], [[0, 1, 1, 2], [0, 1, 2]])
    assert_allclose(fda.climatology(curves, window=1).values, [[2, 5, 4]])


def test_a_difference_is_the_curve_of_the_differences(rng):
    first, second = rng.normal(size=(2, 4, 40))
    first[0, :3] = first[1, 20] = second[1, 5:7] = second[2, 10:16] = second[3, 30] = NAN
    expected, ids = Curves.from_grid(first - second), list("abcd")
    listed = [y[~np.isnan(y)] for y in second], [np.flatnonzero(~np.isnan(y)) for y in second]
    own = Curves.from_grid(first, ids=ids)

    def summary(curves):
        found = [fda.exceedance(curves, interpolation=kind) for kind in ("linear", "step")]
        return curves.values, [(x.duration, x.area_above(0.2)) for x in found]

    for other in (Curves.from_grid(second, ids=ids), Curves.from_lists(*listed, ids=ids)):
        traced = jax.jit(lambda a, b: summary(a - b))
        for found in (summary(own - other[::-1]), traced(own, other[::-1])):
            assert_allclose(found[0], expected.values, atol=1e-6)
            assert_allclose(found[1], summary(expected)[1], rtol=1e-5)
    assert_allclose((np.float64(2) - (own - 1)).values, 3 - first, atol=1e-6)
    wider = Curves.from_grid(np.arange(-5.0, 50, 0.5), np.arange(-5, 50, 0.5))
    assert_allclose((own - wider).values, first - np.arange(40), atol=1e-5)


def years_of(between=None):
    table = pd.DataFrame({"t": pd.date_range("2001-01-01", "2002-12-31"), "y": 1.0})
    return Curves.from_frame(table, time="t", value="y", period="year", between=between)


TEN = Curves.from_grid(np.ones((3, 10)))
SHIFTED = Curves.from_grid(np.ones((3, 10)), np.arange(10) + 0.3 * np.eye(3, 10))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TEN - Curves.from_grid(np.ones(10), np.arange(10) + 0.5), "do not match"),
        (lambda: TEN - Curves.from_grid(np.ones(10), np.arange(10) * 2), "do not match"),
        (lambda: TEN - Curves.from_grid(np.ones(9)), "times of curves 0, 1, 2 do not match"),
        (lambda: TEN - TEN[:2], "one curve or as many"),
        (lambda: TEN - np.ones(10), "a number or `Curves`"),
        (lambda: TEN - NAN, "finite"),
        (lambda: years_of(("06-01", "08-31")) - fda.climatology(years_of()), "same `period`"),
        (lambda: fda.climatology(TEN, window=4), "must be odd"),
        (lambda: fda.climatology(SHIFTED), "do not match"),
        (lambda: fda.climatology(TEN, 90), "from 0 to 1"),
        (
            lambda: fda.climatology(Curves.from_grid(np.ones((2, 3)), [[0, 1, 2], [5, 6, 7]])),
            "do not match",
        ),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_traced_mismatch_spoils_its_own_curve_alone():
    times = np.arange(10) + np.array([[0], [0.5], [0]])
    found = jax.jit(lambda a, b: (a - b).values)(Curves.from_grid(np.ones((3, 10)), times), TEN[0])
    assert_allclose(found[:, 0], [0, NAN, 0])


def test_derivatives(rng, x64):
    curves = Curves.from_grid(np.where(np.eye(3, 12, 4), NAN, 0))

    def summary(point):
        own = curves.with_values(point[0])
        anomalies = own - fda.climatology(own, point[1], window=3)
        soft = fda.soft_exceedance(own - fda.climatology(own), point[3])
        return fda.exceedance(anomalies).area_above(point[2]).sum() + soft.area_below(0).sum()

    oracles.assert_derivatives(summary, (rng.normal(size=(3, 12)), 0.63, -0.2, 0.3), rtol=1e-4)

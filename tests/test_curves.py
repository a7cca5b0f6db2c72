import datetime
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves


def duration(curves):
    return np.asarray(fda.exceedance(curves).duration)


def test_importing_changes_no_jax_setting():
    code = "import jax; a = dict(jax.config.values); import jaxfda; "
    code += "assert a.items() <= jax.config.values.items()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_times_round_trip_exactly_in_float32(rng):
    times = 1.7e9 + np.sort(rng.random(20)) * 1e3
    curves = Curves.from_grid(rng.random((2, 20)), times, max_gap=np.inf)
    assert curves.times.dtype == np.float64
    assert_array_equal(curves.times, times)


def test_input_is_copied():
    values = np.zeros((4, 16), np.float32)
    curves = Curves.from_grid(values)
    values += 1
    assert not np.any(curves.values)


def test_unsorted_and_repeated_times():
    curves = Curves.from_grid([30, 10, 20, 20, 50, 40], [3, 1, 2, 2, 5, 4])
    assert_array_equal(curves.values, [[10, 20, 20, 30, 40, 50]])
    assert_allclose(fda.exceedance(curves).time_above([10, 25]), [[4, 2.5]])
    assert_allclose(
        fda.exceedance(curves, interpolation="step").time_above([10, 20, 30]), [[5, 4, 3]]
    )


def test_traced_unsorted_times():
    above = jax.jit(lambda y, t: fda.exceedance(Curves.from_grid(y, t)).time_above(25))
    assert_allclose(
        above(jnp.array([30.0, 10, 20, 20, 50, 40]), jnp.array([3.0, 1, 2, 2, 5, 4])), [2.5]
    )


@pytest.mark.parametrize(
    "times",
    [
        np.array(["2024-03-01T00", "2024-03-01T12", "2024-03-03T00"], "datetime64[ns]"),
        ["2024-03-01", "2024-03-01 12:00", " 2024-03-03T00:00:00 "],
        ["2024-03-01T01:00+01:00", "2024-03-01T12:00Z", "2024-03-02T19:00-05:00"],
        [
            datetime.datetime(2024, 3, 1),
            datetime.datetime(2024, 3, 1, 12),
            datetime.datetime(2024, 3, 3),
        ],
    ],
)
def test_datetimes_become_days(times):
    assert_array_equal(Curves.from_grid([1, 2, 3], times).times, 19783 + np.array([0, 0.5, 2]))
    hours = Curves.from_lists(
        [[1, 2, 3]], [times], time_unit="hours", max_gap=datetime.timedelta(hours=12)
    )
    assert_allclose(duration(hours), [12])


def test_indexing_keeps_ids_and_gaps():
    curves = Curves.from_lists(
        [[1, 2], [3, 4, 5], [6, 7]], [[0, 1], [0, 1, 9], [0, 2]], ids=["a", "b", "c"], max_gap=2
    )
    assert curves[1:].ids.tolist() == ["b", "c"]
    assert curves[np.array([True, False, True])].ids.tolist() == ["a", "c"]
    assert_array_equal(duration(curves[[2, 1]]), [2, 1])
    assert_array_equal(duration(curves[-1]), [2])
    assert curves[[0, 0]].ids.tolist() == [0, 1]
    assert [len(curve) for curve in curves] == [1, 1, 1]
    assert_array_equal(jax.jit(lambda rows: curves[rows].values[:, 0])(jnp.array([2, 0])), [6, 1])


def default_gaps(times):
    steps = np.diff(np.unique(times))
    padded = np.pad(steps, 5, constant_values=np.median(steps))

    def limit(k):
        return 20 * max(map(np.median, (steps, padded[k : k + 5], padded[k + 6 : k + 11])))

    return sum(step for k, step in enumerate(steps) if step > limit(k))


@pytest.mark.filterwarnings("ignore::jaxfda.JaxfdaWarning")
@given(st.integers(0, 2**32), st.integers(1, 15))
def test_default_gap_among_random_times_follows_their_rate(seed, count):
    rng = np.random.default_rng(seed)
    steps = rng.choice([0, 1, 1, 1, 2, 20, 45, 900], count) * rng.exponential(size=count)
    times = np.cumsum([0, 1, *steps])
    assert_allclose(
        duration(Curves.from_grid(np.ones(len(times)), times)),
        times[-1] - default_gaps(times),
        rtol=1e-6,
    )


def test_a_slower_sampling_rate_is_no_gap():
    times = np.r_[np.arange(60), 60 + 5 * np.arange(13)]
    curves = Curves.from_grid(np.where(times < 60, 200, 100), times)
    assert_allclose(fda.exceedance(curves).survival(150), 0.5, atol=0.01)


def test_one_warning_names_curves_that_lose_time():
    times = [np.r_[0:50, 500:550], np.arange(100)]
    with pytest.warns(fda.JaxfdaWarning, match="curve 'gappy'.*max_gap") as caught:
        curves = Curves.from_lists([np.ones(100)] * 2, times, ids=["gappy", "whole"])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_allclose(fda.exceedance(curves).coverage, [98 / 549, 1])


def test_nan_is_an_absent_reading(rng):
    times, values = np.arange(200.0), rng.normal(size=200)
    values[[0, 5, 6, *range(50, 90), 199]] = np.nan
    present = ~np.isnan(values)
    holes = Curves.from_grid(np.ma.masked_invalid(values), times, max_gap=10)
    absent = Curves.from_grid(values[present], times[present], max_gap=10)
    for interpolation in ("linear", "step"):
        a, b = (
            fda.exceedance(fda.smooth(c, 4), interpolation=interpolation) for c in (holes, absent)
        )
        assert_allclose(a.time_above([-9, 0, 0.3]), b.time_above([-9, 0, 0.3]), rtol=1e-5)


def test_a_spacing_of_exactly_max_gap_is_bridged():
    times = np.datetime64("2024-01-01") + np.r_[0:50, 52:99] * np.timedelta64(5, "m")
    curves = Curves.from_grid(
        np.ones(97), times, max_gap=datetime.timedelta(minutes=5), time_unit="minutes"
    )
    assert_allclose(duration(curves), 95 * 5)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: Curves.from_grid([[1, np.inf], [1, 2]], ids=["a", "b"]),
            ValueError,
            "infinite.*curve 'a'",
        ),
        (lambda: Curves.from_grid([1, 1e300]), ValueError, "infinite in float32"),
        (lambda: Curves.from_grid(1e9 + np.arange(10.0)), ValueError, "Subtract the offset"),
        (lambda: Curves.from_grid([1, 2, 3], [0, 1]), ValueError, "`times` must have shape"),
        (lambda: Curves.from_grid(np.ones((2, 2, 2))), ValueError, "`values` must have shape"),
        (lambda: Curves.from_grid([[1, 2], [3]]), ValueError, "from_lists"),
        (lambda: Curves.from_grid([1, 2], [0, np.nan]), ValueError, "`times` is missing"),
        (lambda: Curves.from_grid([1, 2], ["01/02/2024", "02/02/2024"]), ValueError, "ISO 8601"),
        (
            lambda: Curves.from_grid([1, 2], ["2024-01-01T01:00Z", "2024-01-01T02:00"]),
            ValueError,
            "UTC offset",
        ),
        (lambda: Curves.from_grid([1, "Low"]), TypeError, "'Low'"),
        (lambda: Curves.from_grid(np.ones((2, 3)), ids=["a", "a"]), ValueError, "unique"),
        (lambda: Curves.from_grid([1, 2], max_gap=-1), ValueError, "`max_gap` must be positive"),
        (lambda: Curves.from_grid([1, 2], max_gap=datetime.timedelta(1)), TypeError, "time_unit"),
        (lambda: Curves.from_lists([[1, 2]], [[0]]), ValueError, "equal length for curve 0"),
        (
            lambda: Curves.from_grid(np.ones(99), np.float32(1.7e9 + 300 * np.arange(99))),
            ValueError,
            "too coarse",
        ),
        (lambda: fda.smooth(np.ones((2, 3))), TypeError, "Curves.from_grid"),
    ],
)
def test_bad_input_names_its_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_bad_traced_input_is_nan_for_its_curve_alone():
    @jax.jit
    def above(values, times):
        return fda.exceedance(Curves.from_grid(values, times)).time_above(0.5)

    values, steps = np.ones((2, 99)), 300 * np.arange(99)
    assert np.isnan(above(values, 1.7e9 + steps)).all()
    assert_allclose(above(values, 1_700_000_000 + steps), 300 * 98)
    values[0, 3] = np.inf
    assert_allclose(above(values, 1.0 * steps), [np.nan, 300 * 98])

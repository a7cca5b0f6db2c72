import datetime

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves


def noisy(rng, count=6, length=80, noise=0.3):
    times = np.linspace(0, 1, length)
    return np.sin(6 * times + rng.random((count, 1))) + rng.normal(0, noise, (count, length)), times


def test_agrees_with_fdapace(reference, tolerance):
    data = reference("local_linear")
    curves = Curves.from_lists(data["inputs"]["y"], data["inputs"]["t"])
    for case in data["cases"]:
        if case["derivative"] == 0:
            fit = fda.smooth(
                curves, case["bandwidth"], kernel=case["kernel"], grid=data["inputs"]["grid"]
            )
            assert_allclose(fit.values, case["expected"], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("kernel", "degree"), list(zip(oracles.KERNELS, [3, 2, 0, 1, 2, 0, 1, 1], strict=True))
)
def test_kernels_and_degrees(rng, kernel, degree):
    values, times = noisy(rng)
    fit = fda.smooth(Curves.from_grid(values, times), 0.13, kernel=kernel, degree=degree)
    expected = [oracles.local_polynomial(times, y, times, 0.13, kernel, degree) for y in values]
    assert_allclose(fit.values, expected, atol=2e-4)


def test_many_chunks_and_wide_windows(rng):
    values, times = noisy(rng, 700, 900)
    hat = np.array(
        [oracles.local_polynomial(times, unit, times[::100], 0.3) for unit in np.eye(900)[::75]]
    )
    curves = Curves.from_grid(values * (np.arange(900) % 75 == 0), times)
    for fit in (fda.smooth(curves, 0.3), jax.jit(fda.smooth)(curves, 0.3)):
        assert_allclose(fit.values[:, ::100], values[:, ::75] @ hat, atol=1e-5)


@given(st.integers(0, 2**32), st.floats(0.08, 5), st.floats(0, 0.5))
def test_a_line_is_reproduced_whatever_the_sampling(seed, bandwidth, missing):
    rng = np.random.default_rng(seed)
    times = rng.random((4, 40)).round(2)
    values = np.where(rng.random(times.shape) < missing, np.nan, 3 - 2 * times)
    fit = fda.smooth(Curves.from_grid(values, times, max_gap=1), bandwidth, grid=30)
    assert_allclose(fit.values, 3 - 2 * fit.times, atol=1e-4)


def test_ragged_curves_equal_their_own_results(rng):
    times = [np.sort(rng.random(length)) for length in (1, 5, 40, 200)]
    values = [rng.normal(size=len(t)) for t in times]
    with pytest.warns(fda.JaxfdaWarning, match="NaN for curve 0:"):
        together = fda.smooth(Curves.from_lists(values, times), 0.2)
    with pytest.warns(fda.JaxfdaWarning, match="NaN for curve 0:"):
        above = fda.exceedance(together).time_above(0)
    assert np.isnan(together.values[0]).all() and np.isnan(above[0])
    for row in (1, 2, 3):
        alone = fda.smooth(Curves.from_grid(values[row], times[row]), 0.2)
        assert_allclose(together.values[row, : len(times[row])], alone.values[0], atol=1e-5)
        assert_allclose(above[row], fda.exceedance(alone).time_above(0)[0], atol=1e-5)


@pytest.mark.parametrize("bandwidth", [0.02, 0.15])
def test_curves_with_holes_equal_their_own_results(rng, bandwidth):
    values, times = noisy(rng)
    values = np.where(rng.random(values.shape) < 0.25, np.nan, 1e3 + values)
    values[0, 20:50] = np.nan
    times[11] = times[10]
    curves = Curves.from_grid(values, 1.7e9 + times, max_gap=1)
    for estimate in (lambda h: fda.smooth(curves, h).values, lambda h: fda.loo_error(curves, h)):
        # A bandwidth for each curve makes each be fitted by itself.
        assert_allclose(estimate(bandwidth), estimate(np.full(6, bandwidth)), atol=2e-4, rtol=0)
    alone = oracles.local_polynomial(times, values[1], times, 0.15)
    assert np.nanmax(np.abs(fda.smooth(curves, 0.15).values[1] - alone)) < 2e-4


def test_a_bandwidth_for_each_curve(rng):
    values, times = noisy(rng)
    widths = np.linspace(0.05, 0.3, 6)
    fit = fda.smooth(Curves.from_grid(values, times), widths)
    assert_allclose(
        fit.values,
        [oracles.local_polynomial(times, y, times, h) for y, h in zip(values, widths, strict=True)],
        atol=1e-5,
    )
    assert_allclose(fit[2:].bandwidth, widths[2:])


def test_a_constant_curve_with_holes_stays_exactly_constant(rng):
    values = np.where(rng.random((6, 80)) < 0.3, np.nan, 70.1)
    fit = fda.smooth(Curves.from_grid(values), 5, grid=30)
    assert_array_equal(fit.values, np.float32(70.1))
    assert_array_equal(fda.exceedance(fit).survival(70.1), 1)


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_float32_with_offsets_and_a_year_long_gap(rng, origin):
    elapsed = 300.0 * np.r_[0:150, 120_000:120_150] + rng.uniform(0, 30, 300)
    values = 1e4 + 5 * np.sin(elapsed / 900) + rng.normal(size=300)
    fit = fda.smooth(Curves.from_grid(values, origin + elapsed, max_gap=3600), 1000)
    assert_allclose(
        fit.values[0], oracles.local_polynomial(elapsed, values, elapsed, 1000), atol=2e-3, rtol=0
    )


def test_gaps_survive_any_grid():
    times = np.r_[0:40, 60:100]
    curves = Curves.from_grid(times, times, max_gap=4)
    fit = fda.smooth(curves, 3, grid=[-3, -2, 39, 45, 60, 101, 102])
    assert_allclose(fit.values, [[np.nan, -2, 39, np.nan, 60, 101, np.nan]], atol=1e-3)
    coarse = fda.smooth(curves, 3, grid=[0, 30, 70, 90])
    assert_allclose(fda.exceedance(coarse).duration, [50])


def test_a_narrow_window_is_widened_across_its_hole():
    times = np.r_[0:20, 32:52]
    values = np.where(times == 18, 1.0, 0.0)
    fit = fda.smooth(Curves.from_grid(values, times), 1.5, grid=np.arange(52))
    assert np.abs(fit.values[0, 20:32]).max() < 1


def test_bounds_and_timedeltas():
    days = np.datetime64("2020-01-01") + np.arange(20)
    counts = np.r_[np.zeros(2), np.full(18, 9.0)]
    curves = Curves.from_grid(counts, days)
    free = fda.smooth(curves, 4).values
    assert_allclose(
        fda.smooth(curves, datetime.timedelta(hours=96), lower=0, upper=8).values,
        np.clip(free, 0, 8),
    )
    assert free.min() < 0


def test_hopeless_bandwidths(rng):
    curves = Curves.from_grid(noisy(rng)[0], 2.0 * np.arange(80))
    with pytest.raises(ValueError, match=r"too small.*smallest usable one is about 2\.02"):
        fda.smooth(curves, 0.1)
    assert np.isfinite(fda.smooth(curves, 2.02).values).all()
    for bandwidth in (-1, 0, np.nan, np.inf):
        with pytest.raises(ValueError, match="`bandwidth` must be positive"):
            fda.smooth(curves, bandwidth)
    fits = jax.vmap(lambda h: fda.smooth(curves, h).values)(jnp.array([-1, 0.1, 9.0]))
    assert np.isnan(fits[:2]).all()
    assert_allclose(fits[2], fda.smooth(curves, 9).values, atol=1e-5)
    with pytest.raises(ValueError, match=r"would hold 6 × 1,000,000,000.*GiB"):
        fda.smooth(curves, 9, grid=10**9)


@pytest.mark.parametrize("holes", [False, True])
def test_transformations_agree_with_plain_calls(rng, holes):
    values, times = noisy(rng, 10)
    values = np.where(holes & (rng.random(values.shape) < 0.1), np.nan, values).reshape(2, 5, -1)

    def fit(y):
        result = fda.smooth(Curves.from_grid(y, 1.7e9 + 1e3 * times), 100, grid=25)
        return result.values, fda.exceedance(result).duration

    for mapped, *plain in zip(jax.jit(jax.vmap(fit))(values), *map(fit, values), strict=True):
        assert_allclose(mapped, plain, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("holes", [False, True])
def test_derivatives(rng, x64, holes):
    values, times = noisy(rng)
    curves = Curves.from_grid(
        np.where(holes & (rng.random(values.shape) < 0.2), np.nan, values), times
    )
    oracles.assert_derivatives(
        lambda p: jnp.nansum(
            jnp.sin(jnp.nan_to_num(fda.smooth(curves.with_values(p[0]), p[1], grid=30).values))
        ),
        (values, 0.11),
    )


def test_second_derivatives(rng, x64):
    values, times = noisy(rng)
    curves = Curves.from_grid(values, times)
    slope = jax.jit(jax.grad(lambda p: fda.loo_error(curves.with_values(values * p[1]), p[0])))
    point = np.array([0.11, 1.0])
    expected = [(slope(point + step) - slope(point - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    assert_allclose(jax.jacfwd(slope)(point), expected, rtol=1e-5)


@pytest.mark.parametrize(("leave_out", "holes"), [(0, 0), (2, 0.1)])
def test_loo_error_is_the_error_of_refitting(rng, x64, leave_out, holes):
    values, times = noisy(rng, 4, 40)
    values[rng.random(values.shape) < holes] = np.nan
    residuals = []
    for row in values:
        t, y = times[~np.isnan(row)], row[~np.isnan(row)]
        for j in range(len(t)):
            rest = np.abs(np.arange(len(t)) - j) > leave_out
            residuals.append(y[j] - oracles.local_polynomial(t[rest], y[rest], t[[j]], 0.25)[0])
    assert_allclose(
        fda.loo_error(Curves.from_grid(values, times), 0.25, leave_out=leave_out),
        np.mean(np.square(residuals)),
        rtol=1e-10,
    )


def test_selected_bandwidth_beats_a_fine_scan(rng):
    curves = Curves.from_grid(*noisy(rng))
    tuned = fda.select_bandwidth(curves)
    assert tuned.converged and not tuned.at_edge
    assert tuned.loss <= min(fda.loo_error(curves, h) for h in np.geomspace(0.02, 1, 100)) * 1.001
    assert_allclose(fda.smooth(curves).bandwidth, tuned.value)
    # Under differentiation it is a constant.
    automatic, fixed = (
        jax.grad(lambda y, h=h: (fda.smooth(curves.with_values(y), h).values ** 2).sum())(
            curves.values
        )
        for h in (None, tuned.value)
    )
    assert_allclose(automatic, fixed, atol=1e-2)


def test_bandwidths_selected_for_each_curve(rng):
    times = np.linspace(0, 1, 300)
    values = np.sin([[5], [40]] * times) + rng.normal(0, 0.2, (2, 300))
    curves = Curves.from_grid(values, times)
    tuned = fda.select_bandwidth(curves, per_curve=True)
    assert tuned.value[0] > 2 * tuned.value[1]
    assert_allclose(tuned.loss[1], fda.loo_error(curves[1], tuned.value[1]), rtol=1e-4)


def test_an_optimum_at_the_edge_is_explained(rng):
    with pytest.warns(fda.JaxfdaWarning, match="noise may be correlated"):
        assert fda.select_bandwidth(Curves.from_grid(*noisy(rng, noise=0))).at_edge
    with pytest.warns(fda.JaxfdaWarning, match="no more shape"):
        assert fda.select_bandwidth(
            Curves.from_grid(np.tile((-1.0) ** np.arange(80), (6, 1)))
        ).at_edge


@pytest.mark.filterwarnings("ignore:Cross-validation chose")
def test_rounding_does_not_choose_among_bandwidths_of_equal_error(rng):
    # Below two spacings, leaving a reading out always interpolates its two neighbours.
    values, times = noisy(rng, noise=0.001)
    chosen = [
        float(fda.select_bandwidth(Curves.from_grid(unit * values, times)).value)
        for unit in np.geomspace(0.1, 10, 12)
    ]
    assert max(chosen) < 2 * times[1]
    assert_allclose(chosen, chosen[0], rtol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only arrays on the CPU are padded")
def test_similar_data_sets_compile_nothing_new(rng, compilations):
    def analyse(count, length):
        values, times = noisy(rng, count, length)
        curves = Curves.from_grid(values, times, ids=[f"{rng.random()}" for _ in range(count)])
        fit = fda.global_frechet(
            rng.random(count), fda.exceedance(fda.smooth(curves, rng.uniform(0.1, 0.2)))
        )
        return (
            fit.predict([0.2, 0.5]).time_above(0),
            fit.expected_time_above([0.2, 0.5], 0),
            fit.r_squared,
        )

    with compilations() as first:
        analyse(50, 131)
    with compilations() as later:
        for count, length in [(50, 131), (53, 140), (61, 135)]:
            analyse(count, length)
    assert first and not later

"""Distances, means and fits keep atoms, spikes and tails."""

import jax
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves, Exceedance
from jaxfda._distributions.laws import Piecewise

seeds = st.integers(0, 2**32)


def between_samples(a, b):
    """Exact: repeating each sample to a common size leaves its distribution as it was."""
    size = np.lcm(len(a), len(b))
    return np.sqrt(
        np.mean((np.sort(a).repeat(size // len(a)) - np.sort(b).repeat(size // len(b))) ** 2)
    )


@given(seeds)
def test_distances_between_samples_of_unequal_size(seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.standard_t(2, size).round(seed % 3) for size in (45, 60))
    found = fda.wasserstein(Exceedance.from_samples(a), Exceedance.from_samples(b))
    assert_allclose(found, between_samples(a, b), rtol=1e-4)


def test_distances_between_lines_with_plateaus(rng, tolerance):
    values, times = rng.normal(size=(2, 30)).clip(-1, 0.8), np.cumsum(rng.uniform(1, 3, 30))
    levels = (np.arange(20_000) + 0.5) / 20_000
    first, second = (oracles.quantiles(times, row, levels) for row in values)
    laws = fda.exceedance(Curves.from_grid(values, times, max_gap=9))
    assert_allclose(
        fda.wasserstein(laws[0], laws[1]),
        np.sqrt(np.mean((first - second) ** 2)),
        rtol=max(tolerance, 1e-6),
    )


@pytest.mark.parametrize("size", [4096, 1_000_000])
@pytest.mark.heavy
def test_one_spike_or_one_switch_among_any_number_of_readings(rng, spy, size):
    mirrored = spy(Piecewise, "mirrored")
    calm = np.float32(rng.normal(size=size) + 50 * (np.arange(size) % 3 == 0))
    spiked, dipped, switched = (np.r_[value, calm[1:]] for value in (900, -900, 0))
    others = [spiked, dipped, *[switched] * (size < 10**5)]
    found = fda.wasserstein(Exceedance.from_samples(calm), Exceedance.from_samples(others))
    assert_allclose(found, [between_samples(calm, x) for x in others], rtol=2e-3)
    assert bool(mirrored) == (size > 4096)


def test_soft_distances_see_a_spike(rng):
    calm = rng.normal(size=500)
    curves = Curves.from_grid([calm, np.r_[900, calm[1:]]])
    laws = fda.soft_exceedance(curves, 1e-3, interpolation="step")
    assert_allclose(
        fda.wasserstein(laws[0], laws[1]), between_samples(*np.asarray(curves.values)), rtol=2e-3
    )


def test_all_pairs_are_within_their_bound_whether_near_or_far(rng):
    values = rng.normal(size=(12, 700)) + 3 * np.arange(12)[:, None]
    values[1], values[2], values[3] = np.r_[90, values[0, 1:]], values[0] + 1e-3, np.nan
    with pytest.warns(fda.JaxfdaWarning):
        laws = Exceedance.from_samples(values)
    found = fda.pairwise_wasserstein(laws)
    assert_allclose(found, [[between_samples(a, b) for b in values] for a in values], rtol=1e-3)
    assert_allclose(jax.jit(fda.pairwise_wasserstein)(laws[::-1]), found[::-1, ::-1], rtol=1e-5)


def test_derivatives_of_distances(rng, x64):
    values, weights = rng.normal(size=(2, 3, 12)), rng.uniform(1, 2, 12)

    def total(p):
        lines, steps = (
            fda.exceedance(Curves.from_grid(p[0][0])),
            Exceedance.from_samples(p[0][1], p[1]),
        )
        return fda.wasserstein(lines, steps).sum() + fda.pairwise_wasserstein(steps).sum()

    oracles.assert_derivatives(total, (values, weights))


FITS = {
    "mean": lambda laws: fda.frechet_mean(laws, np.arange(1, 9)),
    "global": lambda laws: fda.global_frechet(np.arange(8) / 7, laws).predict(0.37),
    "local": lambda laws: fda.local_frechet(np.arange(8) / 7, laws, 0.5).predict(0.37),
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_identical_curves_give_back_their_atoms_and_last_minutes(rng, fit):
    wave = 200.3 + 170 * np.sin(np.arange(1440) / 229)
    for day in (wave, wave.clip(70.1, 360.7), rng.lognormal(4, 1.5, 1440)):
        laws = fda.exceedance(Curves.from_grid(np.tile(day, (8, 1))))
        ends = np.float32([day.min(), day.max()])
        assert_allclose(
            fit(laws).time_between(ends, ends), laws[0].time_between(ends, ends), atol=0.005 * 1440
        )
        u = np.sort(day)[[-2, -4, -7, -15, -30]] - 1e-4
        assert_allclose(fit(laws).time_above(u), laws[0].time_above(u), rtol=0.2)


def test_a_ceiling_that_only_some_curves_reach_survives_among_them(rng):
    high = np.arange(40) >= 20
    values = (rng.normal(size=(40, 300)) * 40 + np.where(high, 400, 100)[:, None]).clip(max=400.1)
    laws = Exceedance.from_samples(values)
    least = (values[high] == 400.1).mean(1).min()
    x = high + rng.uniform(0, 0.3, 40)
    for typical in (
        fda.global_frechet(high, laws).predict(1),
        fda.local_frechet(x, laws, 0.3).predict(1.1),
    ):
        assert typical.survival(400.1) >= least - 0.005


@pytest.mark.parametrize("options", [{}, {"grid": np.arange(0.5, 299)}, {"degree": 3}])
def test_a_plateau_is_smoothed_to_its_own_height(rng, options):
    heights = rng.normal(0, 50, (6, 3)).astype(np.float32)
    smoothed = fda.smooth(Curves.from_grid(heights.repeat(100, 1)), 7.3, **options).values
    assert_array_equal(
        np.asarray(smoothed)[:, np.r_[0:90, 110:190, 210:299]], heights.repeat([90, 80, 89], 1)
    )


@pytest.mark.parametrize("regress", [fda.global_frechet, lambda x, y: fda.local_frechet(x, y, 0.5)])
def test_expected_time_is_the_regression_of_each_curves_own(rng, regress):
    x = rng.random(60)
    lengths = (20 + 60 * x + rng.integers(0, 20, 60)).astype(int)
    values = np.where(
        np.arange(100) < lengths[:, None], rng.normal(size=(60, 100)) - x[:, None], np.nan
    )
    fit = regress(x, fda.exceedance(Curves.from_grid(values), interpolation="step"))
    bandwidth, new = float(getattr(fit, "bandwidth", 1e9)), [0.1, 0.8]
    times, shares, durations = (
        oracles.local_polynomial(x, y * 1.0, new, bandwidth)
        for y in ((values >= 0).sum(1), (values >= 0).sum(1) / lengths, lengths)
    )
    assert_allclose(fit.expected_time_above(new, 0), times, rtol=1e-4)
    assert_allclose(
        [fit.predict(new).duration, fit.expected_time_above(new, -9)], [durations] * 2, rtol=1e-4
    )
    assert_allclose(fit.expected_time_above(new, 0, duration=50), 50 * shares, rtol=1e-4)

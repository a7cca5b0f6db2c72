"""One wild value changes only what the maths says it changes."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxfda as fda
from jaxfda import Curves, Exceedance

wild = pytest.mark.parametrize("wild", [-1e9, 1e7, 1e20])
LEVELS = np.linspace(0.05, 0.95, 19)


def spoilt(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@wild
@pytest.mark.parametrize("holes", [0, 0.1])
def test_smoothing(rng, wild, holes):
    values = np.where(rng.random((6, 80)) < holes, np.nan, 100 + rng.normal(size=(6, 80)))
    clean, dirty = (
        fda.smooth(Curves.from_grid(spoilt(values, (0, 0), x)), 5).values for x in (100, wild)
    )
    assert_allclose(np.ravel(dirty)[6:], np.ravel(clean)[6:], atol=2e-4, rtol=0)


@wild
def test_quantiles(rng, wild):
    wave, times = np.sin(np.arange(300) / 20), np.arange(300.0)
    values = spoilt([rng.normal(size=300), wave, wave.clip(0.95)], np.s_[:, 50], wild)
    # The two segments to the wild value spend no time among the others, however far it is.
    expected = [oracles.quantiles(times, row.clip(-1e6, 1e6), LEVELS) for row in values]
    assert_allclose(fda.exceedance(Curves.from_grid(values)).quantile(LEVELS), expected, atol=1e-4)
    soft = fda.soft_exceedance(Curves.from_grid(values[:1].clip(-1e9, 1e9)), 0.1)
    assert_allclose(soft.cdf(soft.quantile(LEVELS)[0])[0], LEVELS, atol=1e-4)


@wild
def test_a_wild_curve_or_covariate_beyond_a_local_fits_reach(rng, wild):
    x = np.r_[-5, rng.random(59)]
    quantiles = np.sort(rng.normal(0, 0.2, (60, 20))) + np.sin(6 * x)[:, None]

    def predicted(x, quantiles, bandwidth=0.2, **options):
        fit = fda.local_frechet(x, Exceedance.from_quantiles(quantiles), bandwidth, **options)
        return fit.predict([0.2, 0.7]).quantile(LEVELS)

    assert_allclose(predicted(x, spoilt(quantiles, 0, wild)), predicted(x, quantiles), atol=1e-5)
    assert_allclose(predicted(spoilt(x, 0, wild), quantiles), predicted(x, quantiles), atol=1e-5)
    tuned = predicted(spoilt(x, 0, min(wild, 1e9)), quantiles, None)
    assert_allclose(tuned, predicted(spoilt(x, 0, -99), quantiles, None), atol=0.01)


@wild
def test_a_wild_row_with_no_weight(rng, wild):
    x, quantiles, weights = rng.random(60), np.sort(rng.normal(size=(60, 20))), np.arange(60) > 0
    for ask in (
        lambda laws: fda.frechet_mean(laws, weights),
        lambda laws: fda.global_frechet(x, laws, weights=weights).predict([0.2, 0.7]),
    ):
        found = (
            ask(Exceedance.from_quantiles(spoilt(quantiles, 0, q))).quantile(LEVELS)
            for q in (0, wild)
        )
        assert_allclose(*found, atol=1e-5)


@wild
def test_spatial_trends(rng, wild):
    sites = np.r_[50, rng.random(59)]
    y = np.sin(6 * sites) + rng.normal(0, 0.2, 60)
    clean, dirty = (
        fda.spatial_trend(sites, spoilt(y, 0, v), 0.1).predict(sites[1:]) for v in (0, wild)
    )
    assert_allclose(dirty, clean, atol=1e-5)
    near, far = (fda.spatial_trend(spoilt(sites, 0, s), y).bandwidth for s in (50, min(wild, 1e9)))
    assert_allclose(far, near, rtol=0.3)


@wild
@pytest.mark.parametrize("offset", [0, 1e3])
def test_quantile_fits_ignore_how_far_an_outlier_lies(rng, wild, offset):
    values = rng.normal(size=(120, 13))
    y, curves = offset + values[:, 0] + rng.normal(size=120), Curves.from_grid(values)
    near, far = (
        fda.quantile_regression(curves, spoilt(y, 0, offset + v), 0.6, neighbours=100).predict(
            curves[1:9]
        )
        for v in (50 * np.sign(wild), wild)
    )
    assert_allclose(far, near, atol=1e-3, rtol=0)


@pytest.mark.parametrize("wild", [-1e9, 1e7])
def test_a_wild_curve_is_nobodys_neighbour(rng, wild):
    values, y = rng.normal(size=(120, 13)), rng.normal(size=120)

    def predicted(first):
        curves = Curves.from_grid(spoilt(values, (0, 3), first))
        fit = fda.expectile_regression(curves, y, 0.8, metric=fda.L2Metric(), neighbours=40)
        return fit.predict(curves[1:9])

    # The first principal axis points at the wild curve in either case.
    assert_allclose(predicted(wild), predicted(1e5), atol=1e-3)


@pytest.mark.parametrize("tail", [1e-8, 1e-12])
def test_levels_too_extreme_for_float32(rng, tail):
    y = rng.normal(size=120)
    levels = [tail, 1 - tail]
    assert_allclose(
        fda.expectile(y, levels), [stats.expectile(y, level) for level in levels], atol=1e-4
    )
    assert_allclose(fda.expectile_loss(-1.0, 1 - tail), tail, rtol=1e-3)
    curves = Curves.from_grid(rng.normal(size=(120, 13)))
    for regress in (fda.expectile_regression, fda.quantile_regression):
        found = regress(curves, y, levels, bandwidth=1e3, slopes=0).predict(curves[:1])
        assert_allclose(found[0], [y.min(), y.max()], atol=1e-3)


def test_values_that_float32_would_blur_are_refused(rng):
    z = rng.normal(size=(3, 50))
    blurred = spoilt(z + np.c_[[0, 1e8, 0]], (1, 7), 0)
    for build in (
        Curves.from_grid,
        Exceedance.from_samples,
        lambda v: Exceedance.from_quantiles(np.sort(v)),
    ):
        with pytest.raises(ValueError, match=r"curve 1.*Subtract the offset"):
            build(blurred)
    # Whole numbers that it holds exactly, and a stuck sensor among working ones, lose nothing.
    Curves.from_grid(1e6 + z.round())
    Curves.from_grid(70.1 + z * [[1], [1e-7], [1]])


def test_a_wild_quantile_excuses_no_fall():
    for row in ([5, 1, 3, 4, 1e9], [-1e9, 1, 3, 2, 4], [1e4, 1e4 + 0.5, 1e4, 1e4 + 9]):
        with pytest.raises(ValueError, match="must not decrease"):
            Exceedance.from_quantiles(row)

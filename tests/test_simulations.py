import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxfda as fda

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("setting", "level", "variance"), [(1, 20, 4 * sum(1 / np.arange(1, 9))), (2, 15, 5.5)]
)
def test_curves_have_the_papers_moments(setting, level, variance):
    data = fda.simulate.curves(KEY, 4000, 101, 0.5, setting=setting)
    truth, times = np.asarray(data.truth.values), data.observed.times
    assert_allclose([truth.mean(), truth.var(0).mean()], [level, variance], rtol=0.03)
    expected = 0.25 * (1.5 + np.sin(4 * np.pi * times)) if setting == 1 else 0.25
    assert_allclose((data.observed.values - truth[:, ::10]).var(0), expected, rtol=0.1)


def test_the_true_conditional_is_what_a_large_sample_finds():
    data = fda.simulate.regression(KEY, 4000, 10, 1.0, design="local")
    fit = fda.local_frechet(data.x, fda.exceedance(data.truth), 0.3)
    assert fda.wasserstein(fit.predict([2.7, 3.2]), data.conditional([2.7, 3.2])).max() < 0.4
    assert_allclose([data.x.mean(), data.x.std()], [3, 0.5], atol=0.03)


def test_spatial_design_has_the_expectiles_it_states():
    def residuals(key):
        data = fda.simulate.spatial(key, 50, 8, trend=2.0)
        return (
            data.y - data.expectile([0.9])[:, 0],
            data.sites,
            (data.y - data.mean) / data.deviation,
        )

    errors, sites, noise = map(np.asarray, fda.monte_carlo(residuals, KEY, 400))
    assert abs(stats.expectile(errors.ravel(), 0.9)) < 0.02
    distances = np.linalg.norm(sites[:, :, None] - sites[:, None], axis=-1)
    assert_allclose(
        (noise[:, :, None] * noise[:, None])[abs(distances - 0.05) < 0.01].mean(),
        np.exp(-0.5),
        atol=0.05,
    )


@pytest.mark.heavy
def test_expectile_regression_converges_on_the_spatial_design():
    data = fda.simulate.spatial(KEY, 4200, 13, correlation_length=0.01)
    errors = []
    for count in (125, 4000):
        rows = slice(200, 200 + count)
        fit = fda.expectile_regression(data.curves[rows], data.y[rows], 0.9, slopes=2)
        errors.append(np.mean((fit.predict(data.curves[:200]) - data.expectile(0.9)[:200]) ** 2))
    # In three dimensions the squared error should fall as n^(-4/7), here sevenfold.
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize(
    ("points", "paper"), [(100, [0.851, 0.830, 0.819]), (500, [0.211, 0.126, 0.072])]
)
@pytest.mark.heavy
def test_denoise_halves_the_papers_error_and_smooth_beats_it(points, paper):
    for noise, published in zip([1, 0.5, 0.05], paper, strict=True):
        squares = []
        for key in jax.random.split(KEY, 4):
            data = fda.simulate.curves(key, 200, points, noise)
            with (
                pytest.warns(fda.JaxfdaWarning) if (points, noise) == (100, 0.05) else np.errstate()
            ):
                estimates = fda.smooth(data.observed), fda.denoise(data.observed)
            squares.append(
                [
                    fda.wasserstein(fda.exceedance(x), fda.exceedance(data.truth)) ** 2
                    for x in estimates
                ]
            )
        smoothed, denoised = np.sqrt(np.mean(squares, (0, 2)))
        assert smoothed < published and denoised < published / 2


def error_ratio(curves, truth):
    errors = [
        np.nanmean((method(curves).values - truth) ** 2) for method in (fda.denoise, fda.smooth)
    ]
    return np.sqrt(errors[0] / errors[1])


@pytest.mark.filterwarnings("ignore:Cross-validation chose")
@pytest.mark.parametrize("count", [5, 200])
def test_denoise_loses_little_without_shared_structure(rng, count):
    times = np.linspace(0, 1, 100)
    bumps = sum(
        3 * np.exp(-0.5 * ((times - rng.random((count, 1))) / 0.015) ** 2) for _ in range(3)
    )
    steps = 2.0 * (times > rng.random((count, 1)))
    for truth in (bumps, steps):
        for noise in (0.5, 0.05):
            assert (
                error_ratio(
                    fda.Curves.from_grid(truth + rng.normal(0, noise, truth.shape), times), truth
                )
                < 1.1
            )


def test_denoise_pools_irregular_curves_with_missing_readings(rng):
    times = 1.7e9 + 1e4 * np.sort(rng.random((60, 90)), 1)
    times[1] += 1e4 * np.linspace(0, -0.8, 90)  # Too short to pool, and so only smoothed.
    times.sort(1)
    phase = 2 * np.pi * (times - 1.7e9) / 1e4
    truth = 1e4 + sum(rng.normal(size=(60, 1)) * np.sin(k * phase + k) for k in (1, 2, 4))
    values = np.where(
        rng.random(truth.shape) < 0.2, np.nan, truth + rng.normal(0, 0.5, truth.shape)
    )
    values[0] = np.nan
    curves = fda.Curves.from_grid(values, times, max_gap=np.inf)
    with pytest.warns(fda.JaxfdaWarning, match="NaN for curve 0"):
        assert error_ratio(curves, truth) < 0.65
        assert (np.isnan(fda.denoise(curves).values) == np.isnan(values)).all()


def test_denoise_leaves_constants_alone_and_has_derivatives(rng):
    assert_allclose(fda.denoise(fda.Curves.from_grid(np.full((5, 100), 3.0))).values, 3)
    data = fda.simulate.curves(KEY, 12, 30, 0.3, setting=2)
    gradient = jax.jit(
        jax.grad(lambda y: jnp.mean(fda.denoise(data.observed.with_values(y)).values))
    )(data.observed.values)
    assert np.isfinite(gradient).all()
    assert_allclose(gradient.sum(), 1, atol=0.01)

"""Shortcuts that only large inputs take, against the slow obvious answers."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves, Exceedance
from jaxfda._math import search
from jaxfda._runtime import chunks, primitives, sizes
from jaxfda._smoothing import batch

ON_CPU = jax.default_backend() == "cpu"
LEVELS = (np.arange(8) + 0.5) / 8


def distributions(rng, predictors):
    x = rng.random((700, predictors))
    return x, np.sin(6 * x).sum(1)[:, None] + np.sort(rng.normal(0, 0.3, (700, 8)))


def local_fits(x, quantiles, queries, bandwidth, weights):
    """`weights` has a row for each query."""
    fits = []
    for query, own in zip(queries, weights, strict=True):
        kernel = oracles.KERNELS["epanechnikov"]((x - query) / bandwidth).prod(1) * own
        fits.append(oracles.least_squares(np.c_[np.ones(len(x)), x - query], quantiles, kernel)[0])
    return oracles.isotonic(fits)


def test_a_local_fit_that_skips_distant_curves(rng, tolerance):
    (x, quantiles), weights = distributions(rng, 2), rng.integers(0, 4, 700)
    queries, bandwidth = rng.random((300, 2)), np.array([0.15, 0.4])
    fit = fda.local_frechet(x, Exceedance.from_quantiles(quantiles), bandwidth, weights=weights)
    assert len(fit.averages.summary.x) > 1 or not ON_CPU  # It is in blocks.
    expected = local_fits(x, quantiles, queries, bandwidth, [weights] * 300)
    assert_allclose(fit.predict(queries).quantile(LEVELS), expected, atol=tolerance)
    residuals = local_fits(x, quantiles, x, bandwidth, [weights] * 700) - quantiles
    deviations = quantiles - np.average(quantiles, 0, weights)
    unexplained = np.sum(weights @ residuals**2) / np.sum(weights @ deviations**2)
    assert_allclose(fit.r_squared, 1 - unexplained, atol=tolerance)


def test_derivatives_of_a_local_fit_that_skips_distant_curves(rng, x64):
    x, quantiles = distributions(rng, 1)

    def predicted(p):
        responses = Exceedance.from_quantiles(quantiles + p["shift"])
        fit = fda.local_frechet(p["x"], responses, p["bandwidth"], weights=p["weights"])
        return jnp.sum(fit.predict(p["at"]).quantile(0.5) * np.arange(1, 4))

    point = {"x": x, "shift": 0 * x, "bandwidth": 0.1, "weights": np.ones(700)}
    oracles.assert_derivatives(predicted, point | {"at": np.array([0.1, 0.02, 0.15])})


def test_local_fits_under_vmap_reach_their_own_curves(rng):
    x, quantiles = distributions(rng, 1)
    queries, responses = np.array([[0.1], [0.95], [0.5]]), Exceedance.from_quantiles(quantiles)
    found = jax.vmap(lambda at: fda.local_frechet(x, responses, 0.05).predict(at).quantile(LEVELS))(
        queries
    )
    assert_allclose(found[:, 0], local_fits(x, quantiles, queries, 0.05, np.ones(3)), atol=1e-4)


def test_a_search_shared_among_cores_finds_what_a_compiled_one_does(rng, spy):
    steps = spy(search, "_descent_step")
    (x, quantiles), groups = distributions(rng, 1), rng.integers(0, 90, 700)

    def tuning(quantiles):
        return fda.local_frechet(x, Exceedance.from_quantiles(quantiles), groups=groups).tuning

    def error(bandwidth):
        fits = local_fits(x, quantiles, x, bandwidth, groups != groups[:, None])
        return np.mean((fits - quantiles) ** 2)

    plain, compiled = tuning(quantiles), jax.jit(tuning)(quantiles)
    assert len(steps) == plain.steps + 1  # Each step is called from Python, and one is traced.
    assert plain.converged and compiled.converged
    assert_allclose(plain.loss, compiled.loss, rtol=1e-4)
    assert_allclose(plain.loss, error(float(plain.value)), rtol=1e-4)
    assert plain.loss < min(error(factor * float(plain.value)) for factor in (0.7, 1.4))


@pytest.mark.parametrize("apart", [0, 30, 3000])
def test_neighbours_of_long_curves_in_clusters_and_with_duplicates(rng, apart):
    """Distances through a matrix product would cancel within clusters that are far apart."""
    values = rng.normal(size=(300, 70)).cumsum(1) / 8 + apart * (np.arange(300) % 2)[:, None]
    values = values.astype(np.float32).astype(float)
    values[:40], y = values[40:80], rng.normal(size=300)
    fit = fda.expectile_regression(
        Curves.from_grid(values), y, metric=fda.L2Metric(), neighbours=15, slopes=0
    )
    queries = values[::10]
    squared = np.trapezoid((queries[:, None] - values) ** 2)
    kernel = np.maximum(1 - squared / np.sort(squared)[:, 14:15], 0)
    assert_allclose(fit.predict(Curves.from_grid(queries)), kernel @ y / kernel.sum(1), atol=1e-3)


def test_one_very_long_curve(rng, x64):
    times = np.sort(rng.random(20_000))
    values, picked = np.sin(40 * times) + rng.normal(size=20_000), np.arange(0, 20_000, 97)
    curve = Curves.from_grid(values, times)
    expected = oracles.local_polynomial(times, values, times[picked], 0.002)
    assert_allclose(np.asarray(fda.smooth(curve, 0.002).values)[0, picked], expected, atol=1e-9)


def test_many_curves_each_get_their_own_result(rng, spy):
    shared = spy(chunks, "on_threads")
    values = rng.normal(size=(70_001, 30))
    counts = fda.exceedance(Curves.from_grid(values), interpolation="step").time_above(
        [-1, 0, 1, 2]
    )
    assert_allclose(counts, (values.astype(np.float32)[..., None] >= [-1, 0, 1, 2]).sum(1))
    assert shared or not ON_CPU


@pytest.mark.parametrize(("holes", "path"), [(0, "_sharing_weights"), (0.1, "_sharing_kernel")])
def test_four_curves_share_their_weights_and_three_do_not(rng, spy, holes, path):
    values = np.where(rng.random((4, 80)) < holes, np.nan, rng.normal(size=(4, 80)))
    shared = spy(batch, "map_chunks")
    three, four = (fda.smooth(Curves.from_grid(v), 5).values for v in (values[:3], values))
    assert [arguments[0].__name__ for arguments in shared] == ["_each_alone", path]
    assert_allclose(three, four[:3], atol=1e-5)


@pytest.mark.skipif(not ON_CPU, reason="only the CPU has the sorting network")
def test_quantiles_are_alike_on_both_sides_of_the_sorting_networks_limit(rng, spy):
    network = spy(primitives, "_bitonic_masks")
    laws = fda.exceedance(Curves.from_grid(rng.normal(size=(32, 440)).round(1)))
    few = laws[:16].quantile(LEVELS)
    assert not network
    assert_allclose(laws.quantile(LEVELS)[:16], few, atol=1e-6)
    assert network


def test_arrays_too_large_to_pad(rng):
    values = np.sort(rng.normal(size=(10_501, 201)).astype(np.float32))
    assert sizes.padded_length(values, 0) == len(values)
    assert sizes.padded_length(values[:101], 0) > 101 or not ON_CPU
    small, large = (
        fda.frechet_mean(Exceedance.from_quantiles(v), np.arange(len(v)) < 101).quantile(LEVELS)
        for v in (values[:101], values)
    )
    assert_allclose(large, small, atol=1e-6)


@pytest.mark.parametrize("length", [256, 257])
def test_principal_axes_on_both_sides_of_their_limit(rng, length):
    values = rng.normal(size=(300, length)).cumsum(1)
    weighted = values * np.sqrt(np.r_[0.5, np.ones(length - 2), 0.5])
    scores = weighted @ np.linalg.svd(weighted - weighted.mean(0), full_matrices=False)[2][:3].T
    curves = Curves.from_grid(values)
    expected = np.linalg.norm(scores - scores[0], axis=1)
    assert_allclose(
        fda.PCAMetric().distances(curves, curves[0])[:, 0], expected, rtol=1e-3, atol=1e-3
    )

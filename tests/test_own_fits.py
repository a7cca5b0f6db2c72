"""The interface that every fit shares, against closed forms and slow obvious versions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfda as fda

KEY = jax.random.key(0)
LEVELS = (np.arange(8) + 0.5) / 8


class Mean(fda.Fit):
    y: jax.Array

    def mean(self):
        return jnp.average(jnp.nan_to_num(self.y), weights=self.sample.weights)

    def loss(self, row):
        return (self.y[row] - self.mean()) ** 2


class StoredMean(fda.Fit):
    y: jax.Array
    stored: jax.Array

    def refit(self, sample):
        stored = jnp.average(self.y, weights=sample.weights)
        return dataclasses.replace(self, sample=sample, stored=stored)


def mean_of(y, **options):
    return Mean(fda.Sample.of(y, **options), jnp.asarray(y))


def test_a_band_for_a_mean_has_the_clustered_standard_error(rng):
    groups = np.repeat(np.arange(200), 3)
    y = rng.normal(size=200)[groups] + 0.2 * rng.normal(size=600)
    band = fda.bootstrap_band(mean_of(y, groups=groups), Mean.mean, KEY, replicates=4000)
    error = pd.Series(y).groupby(groups).mean().sem()
    assert_allclose(band.estimate, y.mean(), atol=1e-6)
    assert_allclose(band.standard_error, error, rtol=0.05)
    assert_allclose(band.upper - band.estimate, 1.97 * error, rtol=0.08)


def test_row_order_and_stored_coefficients_do_not_change_a_band(rng):
    y, order = rng.normal(size=60), rng.permutation(60)
    stored = StoredMean(fda.Sample.of(y), jnp.asarray(y), jnp.mean(y))
    first = fda.bootstrap_band(mean_of(y), Mean.mean, KEY)
    assert_allclose(fda.bootstrap_band(mean_of(y[order]), Mean.mean, KEY).upper, first.upper, 1e-4)
    assert_allclose(fda.bootstrap_band(stored, lambda f: f.stored, KEY).upper, first.upper, 1e-4)
    with pytest.raises(NotImplementedError, match="StoredMean to define `loss"):
        _ = stored.cv_error


def test_cross_validation_holds_out_groups_and_skips_missing_rows(rng, tolerance):
    y, groups, weights = rng.normal(size=40), rng.integers(0, 9, 40), rng.random(40)
    y[3] = np.nan
    used = ~np.isnan(y)
    others = (groups[:, None] != groups) * used * weights
    errors = (y - others @ np.nan_to_num(y) / others.sum(1)) ** 2
    expected = np.average(errors[used], weights=weights[used])

    def error(y):
        return mean_of(y, groups=groups, weights=weights).cv_error

    assert_allclose([error(y), jax.jit(error)(y)], expected, atol=tolerance)
    assert mean_of(y).reweighted(np.ones(40)).weights[3] == 0


def test_cross_validation_of_a_users_fit_is_differentiable(rng, x64):
    oracles.assert_derivatives(lambda p: mean_of(p["y"]).cv_error, {"y": rng.normal(size=12)})


@pytest.mark.parametrize("bandwidth", [None, 0.5])
def test_the_held_out_error_of_frechet_fits(rng, tolerance, bandwidth):
    x, groups = rng.random(50), rng.integers(0, 12, 50)
    quantiles = x[:, None] + np.sort(rng.normal(size=(50, 8)))
    laws = fda.Exceedance.from_quantiles(quantiles)
    if bandwidth is None:
        fit, kernel = fda.global_frechet(x, laws, groups=groups), np.ones((50, 50))
    else:
        fit = fda.local_frechet(x, laws, bandwidth, groups=groups)
        kernel = oracles.KERNELS["epanechnikov"]((x - x[:, None]) / bandwidth)
    fits = [
        oracles.least_squares(np.c_[np.ones(50), x - at], quantiles, own * (groups != group))[0]
        for at, own, group in zip(x, kernel, groups, strict=True)
    ]
    expected = np.mean((oracles.isotonic(fits) - quantiles) ** 2)
    assert_allclose(fit.cv_error, expected, atol=tolerance)


def test_bad_samples_and_fits_are_refused():
    with pytest.raises(ValueError, match="`data` must have a row"):
        fda.Sample.of(3.0)
    with pytest.raises(ValueError, match="`groups` must have one entry"):
        fda.Sample.of([1.0, 2.0], groups=[1])
    with pytest.raises(TypeError, match="another `Fit`"):
        fda.bootstrap_band(object(), lambda fit: 0.0, KEY)

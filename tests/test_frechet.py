import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves, Exceedance

LEVELS = (np.arange(20) + 0.5) / 20


def sample(rng, count=60, effect=lambda x: x):
    x = rng.random(count)
    return x, effect(x)[:, None] + np.sort(rng.normal(0, 0.2, (count, 20)), 1) * (1.1 - x[:, None])


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(1, 9)), min_size=12, max_size=12))
def test_projection_matches_scipy(pairs):
    values, weights = np.array(pairs, float).T
    expected = np.clip(oracles.isotonic([values], weights)[0], -1, 2)
    assert_allclose(
        fda.project_monotone(values, weights=weights, lower=-1, upper=2), expected, atol=1e-5
    )


def test_projection_of_batches(reference, rng, tolerance):
    case = reference("frechet_global")["projection_only"]
    assert_allclose(
        fda.project_monotone(case["V"], lower=case["lower"], upper=case["upper"]),
        case["bounded"],
        atol=tolerance,
    )
    rows = rng.normal(size=(300, 31))
    rows[::2].sort()
    rows[5, 3] = np.nan
    expected = oracles.isotonic(np.nan_to_num(rows))
    expected[5] = np.nan
    assert_allclose(
        fda.project_monotone(rows.reshape(3, 100, 31)).reshape(300, 31), expected, atol=tolerance
    )
    assert_allclose(jax.vmap(fda.project_monotone)(rows), expected, atol=tolerance)


def test_projection_derivatives(rng, x64):
    def summary(p):
        return jnp.sum(
            jnp.arange(12)[None] * fda.project_monotone(p[0], weights=p[1], upper=p[2]) ** 2
        )

    oracles.assert_derivatives(summary, (rng.normal(size=(5, 12)), rng.uniform(1, 2, 12), 0.3))
    assert_allclose(jax.jacrev(fda.project_monotone)(jnp.ones(3)), np.eye(3))


def test_global_agrees_with_fastfrechet(reference, tolerance):
    data = reference("frechet_global")
    inputs = data["inputs"]
    responses = Exceedance.from_quantiles(inputs["Q"], inputs["levels"])
    for case in data["cases"]:
        fit = fda.global_frechet(inputs["X"], responses, lower=case["lower"], upper=case["upper"])
        assert_allclose(
            fit.predict(inputs["X_new"]).quantile(inputs["levels"]),
            case["fastfrechet"],
            atol=tolerance,
            rtol=0,
        )
    assert_allclose(
        fda.global_frechet(inputs["X"], responses).r_squared, data["r_squared"], atol=tolerance
    )


def test_local_agrees_with_frechet(reference, tolerance):
    data = reference("frechet_local")
    inputs = data["inputs"]
    responses = Exceedance.from_quantiles(inputs["Q"], inputs["levels"])
    for case in data["cases"]:
        x = np.array(inputs["X"])[:, : case["n_predictors"]]
        fit = fda.local_frechet(
            x,
            responses,
            case["bandwidth"],
            kernel=case["kernel"],
            lower=case["lower"],
            upper=case["upper"],
        )
        assert_allclose(
            fit.predict(case["X_new"]).quantile(inputs["levels"]),
            case["frechet_tight"],
            atol=tolerance,
            rtol=0,
        )


def test_fort_collins():
    data = fda.datasets.fort_collins()
    for curves, u, typical in [(data.average, 70, [7.5, 50.4]), (data.maximum, 85, [18.0, 36.5])]:
        fit = fda.global_frechet(data.year, fda.exceedance(fda.smooth(curves, 14)))
        assert_allclose(fit.predict([1900, 1999], duration=92).time_above(u), typical, atol=0.15)
        counts = fda.global_frechet(data.year, fda.exceedance(curves, interpolation="step"))
        line = np.polyfit(data.year, (np.asarray(curves.values) >= u).sum(1), 1)
        assert_allclose(
            counts.expected_time_above([1900, 1999], u), np.polyval(line, [1900, 1999]), rtol=1e-5
        )


@pytest.mark.parametrize(
    "regress", [fda.global_frechet, lambda x, y, **options: fda.local_frechet(x, y, 0.4, **options)]
)
def test_weights_are_repeats_and_nan_curves_are_left_out(rng, regress):
    x, quantiles = sample(rng)
    repeats = rng.integers(0, 3, 60)
    repeated = regress(x.repeat(repeats), Exceedance.from_quantiles(quantiles.repeat(repeats, 0)))
    quantiles[repeats == 0] = np.nan
    with pytest.warns(fda.JaxfdaWarning, match="left out of the fit"):
        weighted = regress(
            x, Exceedance.from_quantiles(quantiles), weights=1e-30 * np.maximum(repeats, 1)
        )
    for ask in (
        lambda f: f.predict([0.2, 0.9]).quantile(LEVELS),
        lambda f: f.r_squared,
        lambda f: f.expected_survival(0.5, [0.4, 0.6]),
    ):
        assert_allclose(ask(weighted), ask(repeated), atol=1e-5)


def test_float32_with_unix_times_calendar_years_and_large_values(rng):
    x, quantiles = sample(rng)
    responses = Exceedance.from_quantiles(1e4 + 10 * quantiles)
    years = 1900 + 100 * x
    for covariates, degree in [(1.7e9 + 3600 * x, 1), (np.c_[years, years**2], 2)]:
        fitted = np.vander(x, degree + 1) @ oracles.least_squares(
            np.vander(x, degree + 1), quantiles, np.ones(60)
        )
        found = fda.global_frechet(covariates, responses).predict(covariates).quantile(LEVELS)
        assert_allclose(found, 1e4 + 10 * oracles.isotonic(fitted), atol=3e-3, rtol=0)
    shifted, plain = (
        fda.local_frechet(origin + 3600 * x, responses, 900).predict(origin + 1000).quantile(0.5)
        for origin in (1.7e9, 0)
    )
    assert_allclose(shifted, plain, atol=3e-3, rtol=0)


def test_r_squared_does_not_depend_on_where_you_predict(rng):
    x, quantiles = sample(rng)
    fit = fda.global_frechet(x, Exceedance.from_quantiles(quantiles))
    fit.predict([-50, 50])
    fitted = oracles.isotonic(
        np.vander(x, 2) @ oracles.least_squares(np.vander(x, 2), quantiles, np.ones(60))
    )
    assert_allclose(
        fit.r_squared,
        1 - ((quantiles - fitted) ** 2).sum() / ((quantiles - quantiles.mean(0)) ** 2).sum(),
        rtol=1e-5,
    )


def test_expected_survival_is_monotone_and_in_range(rng):
    x, quantiles = sample(rng)
    u = rng.permutation(np.linspace(-1, 2, 30))
    shares = fda.global_frechet(x, Exceedance.from_quantiles(quantiles)).expected_survival(
        [-1, 0.5, 3], u
    )[:, np.argsort(u)]
    assert shares.min() >= 0 and shares.max() <= 1 and np.diff(shares).max() <= 0


def held_out_error(x, quantiles, groups, bandwidth):
    fitted = [
        oracles.least_squares(
            np.vander(x - at, 2),
            quantiles,
            oracles.KERNELS["epanechnikov"]((x - at) / bandwidth) * (groups != group),
        )[1]
        for at, group in zip(x, groups, strict=True)
    ]
    return ((oracles.isotonic(fitted) - quantiles) ** 2).mean()


def test_local_bandwidth_minimises_the_error_on_held_out_groups(rng):
    x, quantiles = sample(rng, 40, lambda x: np.sin(5 * x))
    quantiles += rng.normal(0, 0.3, (40, 1))
    x, quantiles, groups = (np.repeat(a, 3, 0) for a in (x, quantiles, np.arange(40)))
    fit = fda.local_frechet(x, Exceedance.from_quantiles(quantiles), groups=groups)
    assert_allclose(
        fit.tuning.loss, held_out_error(x, quantiles, groups, float(fit.bandwidth)), rtol=1e-4
    )
    assert fit.tuning.loss <= 1.005 * min(
        held_out_error(x, quantiles, groups, h) for h in np.geomspace(0.15, 2, 15)
    )
    assert fit.bandwidth > fda.local_frechet(x, Exceedance.from_quantiles(quantiles)).bandwidth


def test_each_predictor_gets_its_own_bandwidth(rng):
    x, quantiles = sample(rng, 200, lambda x: np.sin(9 * x))
    bandwidth = jax.jit(lambda x, q: fda.local_frechet(x, Exceedance.from_quantiles(q)).bandwidth)(
        np.c_[x, rng.random(200)], quantiles
    )
    assert bandwidth[1] > 4 * bandwidth[0]


@pytest.mark.parametrize("kernel", ["epanechnikov", "gaussian"])
def test_a_local_prediction_far_from_the_data_is_nan(rng, kernel):
    x, quantiles = sample(rng)
    fit = fda.local_frechet(x, Exceedance.from_quantiles(quantiles), 0.2, kernel=kernel)
    with pytest.warns(fda.JaxfdaWarning, match="NaN at position 1 "):
        assert np.isnan(fit.predict([0.5, 9]).time_above(0.5)).tolist() == [False, True]


def test_gradient_from_bandwidth_through_an_active_projection(rng, x64):
    x, times = rng.random(20), np.linspace(0, 1, 40)
    values = (1.05 - x[:, None]) * np.sin(6 * times) + rng.normal(0, 0.2, (20, 40))
    curves = Curves.from_grid(values, times)

    def fit(h, temperature, covariates=x):
        return fda.global_frechet(
            covariates, fda.soft_exceedance(fda.smooth(curves, h), temperature), levels=30
        )

    assert (np.diff(fit(0.11, 0.05).predict(1.2).quantile((np.arange(30) + 0.5) / 30)) == 0).any()
    oracles.assert_derivatives(
        lambda p: fit(*p).predict(1.2).time_above([-0.05, 0.0, 0.05]).sum(), (0.11, 0.05, x)
    )


def test_local_derivatives(rng, x64):
    x, quantiles = sample(rng)

    def summary(p):
        fit = fda.local_frechet(p[0], Exceedance.from_quantiles(p[1]), p[2], weights=p[4])
        return (
            fit.predict(p[3]).time_above(0.5).sum()
            + fit.expected_time_above(p[3], 0.5).sum()
            + fit.r_squared
        )

    oracles.assert_derivatives(
        summary, (x, quantiles + 0.01 * LEVELS, 0.3, [0.4, 0.6], rng.uniform(1, 2, 60))
    )


@pytest.mark.parametrize("soft", [False, True])
def test_gradients_stay_finite_with_gaps_ties_constants_and_empty_curves(rng, soft):
    values = np.round(rng.normal(size=(8, 60)))
    values[0], values[1], values[2, 10:50], values[3, 1:] = 1, np.nan, np.nan, np.nan

    def predicted(values, bandwidth):
        curves = fda.smooth(Curves.from_grid(values), bandwidth)
        responses = fda.soft_exceedance(curves, 0.1) if soft else fda.exceedance(curves)
        return fda.global_frechet(np.arange(8), responses, levels=30).predict(5).time_above(0)[0]

    by_value, by_bandwidth = jax.jit(jax.grad(predicted, (0, 1)))(values, 3.5)
    assert np.isfinite(by_value).all() and np.isfinite(by_bandwidth) and by_bandwidth != 0
    assert not by_value[1].any() and by_value[0].any()


def test_a_degenerate_fit_under_vmap_spoils_no_other(rng):
    x, quantiles = sample(rng)
    responses = Exceedance.from_quantiles(quantiles)
    medians = jax.vmap(lambda x: fda.global_frechet(x, responses).predict(0.5).quantile(0.5)[0])(
        np.array([x, 0 * x + 0.3])
    )
    assert_allclose(
        medians, [fda.global_frechet(x, responses).predict(0.5).quantile(0.5)[0], np.nan], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("covariates", "options", "message"),
    [
        (lambda x: np.c_[x, np.ones(60)], {}, "constant in column 1"),
        (lambda x: np.c_[x, x**2, 3 - 2 * x], {}, "collinear columns 0, 2"),
        (lambda x: x[1:], {}, "a row for each of the 60 curves"),
        (lambda x: np.where(np.arange(60) == 4, np.nan, x), {}, "`x` must be finite.*position 4"),
        (lambda x: x, {"weights": -np.ones(60)}, "`weights` must be"),
        (lambda x: x, {"groups": [1, 2]}, "`groups` must have one entry"),
        (lambda x: x, {"lower": 1, "upper": 0}, "must not exceed"),
    ],
)
def test_bad_input_names_its_cause(rng, covariates, options, message):
    x, quantiles = sample(rng)
    with pytest.raises(ValueError, match=message):
        fda.global_frechet(covariates(x), Exceedance.from_quantiles(quantiles), **options)


def test_users_are_given_jax_arrays(rng):
    x, quantiles = sample(rng)
    responses = Exceedance.from_quantiles(quantiles)
    fit = fda.local_frechet(x, responses, 0.4)
    predicted = fit.predict([0.2, 0.5, 0.9])
    given = [responses.duration, predicted.duration, predicted.coverage, fit.bandwidth]
    given += [ask([0.2, 0.5, 0.9], 0.5) for ask in (fit.expected_survival, fit.expected_time_above)]
    assert all(isinstance(array, jax.Array) for array in given)


@pytest.mark.parametrize("row", [[-np.inf, 0, 1], [0, 1, np.inf], [0, np.inf, 1]])
def test_infinite_quantiles_are_refused(row):
    with pytest.raises(ValueError, match="must be finite or NaN"):
        Exceedance.from_quantiles([[0, 1, 2], row])

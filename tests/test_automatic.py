"""The automatic tail fit, against known truths and a linear fit. Sizes repeat, to compile less."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxfda as fda
from jaxfda._math.ridge import ridge

pytestmark = pytest.mark.heavy
BASIS = np.sin(np.pi * np.outer([1, 2, 3], np.linspace(0.05, 1, 20)))
NORMAL_EXPECTILES = {0.75: 0.43633, 0.9: 0.86159}


def draw(rng, count=600, spread=0.0):
    """Curves, and their responses' trend and scale."""
    scores = rng.normal(size=(count, 3))
    curves = scores @ BASIS + rng.normal(0, 0.1, (count, 20))
    return curves, scores[:, 0] + np.sin(2 * scores[:, 1]), 0.4 * np.exp(spread * scores[:, 2])


def excess_loss(forecasts, trend, scale, level=0.9):
    """The expected pinball loss under Gaussian noise, over that of the true quantile."""
    z = (np.asarray(forecasts) - trend) / scale
    loss = scale * (stats.norm.pdf(z) + z * (stats.norm.cdf(z) - level))
    return loss.mean() / np.mean(scale * stats.norm.pdf(stats.norm.ppf(level)))


@pytest.fixture
def problem(rng):
    (x, trend, scale), new = draw(rng), draw(rng)
    return x, trend + scale * rng.normal(size=600), *new


def test_a_curved_trend_and_a_varying_scale_are_found(rng):
    (x, trend, scale), (new, centre, unit) = draw(rng, spread=0.6), draw(rng, spread=0.6)
    y = trend + scale * rng.normal(size=600)
    fit = fda.quantile_regression(x, y, 0.9)
    assert excess_loss(fit.predict(new), centre, unit) < 1.15
    # Even the true trend, with the best constant added, does worse.
    assert min(excess_loss(centre + c, centre, unit) for c in np.arange(0, 2, 0.02)) > 1.2
    tested = fda.pinball_loss(centre + unit * rng.normal(size=600) - fit.predict(new), 0.9).mean()
    assert_allclose(fit.cv_error, tested, rtol=0.25)
    found = fda.expectile_regression(x, y, 0.9).predict(new)
    assert np.abs(found - centre - NORMAL_EXPECTILES[0.9] * unit).mean() < 0.15


def test_the_tail_follows_a_skew_that_changes_with_the_curve(rng):
    x, _, _ = draw(rng)
    side = np.sign(x @ BASIS[0])
    fit = fda.quantile_regression(x, 5 * side + side * rng.exponential(size=600), 0.9)
    low, middle, high = (
        fit.distribution(np.outer([1.2, -1.2], BASIS[0])).quantile([0.1, 0.5, 0.9]).T
    )
    assert np.all(np.array([1, -1]) * (high + low - 2 * middle) > 0.3)  # The truth is 1.02.


def test_pure_noise_gives_a_constant_and_an_honest_error(rng):
    x, new = draw(rng)[0], draw(rng)[0]
    y = rng.normal(size=600)
    fit = fda.quantile_regression(x, y, 0.9)
    assert excess_loss(fit.predict(new), 0, 1) < 1.05
    assert fit.cv_error > 0.98 * fda.pinball_loss(y - np.quantile(y, 0.9), 0.9).mean()


def test_groups_are_held_out_whole(rng):
    x, y, groups = (
        draw(rng, 60)[0].repeat(10, 0),
        rng.normal(size=60).repeat(10),
        np.arange(600) // 10,
    )
    constant = fda.pinball_loss(y - np.quantile(y, 0.9), 0.9).mean()
    assert fda.quantile_regression(x, y, 0.9, groups=groups).cv_error > 0.95 * constant
    assert fda.quantile_regression(x, y, 0.9).cv_error < 0.5 * constant


def test_units_and_row_order_change_nothing(problem):
    x, y, new, *_ = problem
    expected = fda.quantile_regression(x, y, 0.9).predict(new)

    @settings(max_examples=6)
    @given(st.floats(-12, 12), st.floats(-12, 12), st.floats(-100, 100), st.integers(0, 99))
    def check(x_power, y_power, offset, seed):
        a, b, order = 10**x_power, 10**y_power, np.random.default_rng(seed).permutation(600)
        fit = fda.quantile_regression(a * (x[order] + offset), b * (y[order] + offset), 0.9)
        found = fit.predict(a * (new + offset)) / b - offset
        assert_allclose(found, expected, atol=1e-3 * np.ptp(np.quantile(y, [0.1, 0.9])))

    check()


@pytest.mark.parametrize("wild", [1e3, -1e9, 1e30])
def test_one_wild_value_barely_moves_a_quantile(problem, wild):
    x, y, new, centre, unit = problem
    clean = excess_loss(fda.quantile_regression(x, y, 0.9).predict(new), centre, unit)
    x[0, -1], y[1] = wild, wild
    found = fda.quantile_regression(x, y, 0.9).predict(new)
    assert excess_loss(found, centre, unit) < clean + 0.05


def test_degenerate_samples(problem):
    x, y, new, *_ = problem
    assert_allclose(fda.quantile_regression(x, np.full(600, 2.5), 0.9).predict(new), 2.5)
    flat = fda.quantile_regression(np.full_like(x, 0.1), y, 0.9).predict(new)
    assert_allclose(flat, np.quantile(y, 0.9), atol=0.1)
    shares = fda.quantile_regression(x, np.clip(y, 0, 1), 0.9).distribution(3 * new)
    assert_allclose([shares.quantile(0).min(), shares.quantile(1).max()], [0, 1])
    for count in (2, 3, 10):
        found = fda.quantile_regression(x[:count], y[:count], 0.9).predict(new[:9])
        assert np.abs(found).max() < 3 * np.abs(y).max()


def test_derivatives_in_the_new_curve(rng, x64):
    x, trend, scale = draw(rng, 90)
    y, direction = trend + scale * rng.normal(size=90), rng.normal(size=20)
    for regress in (fda.expectile_regression, fda.quantile_regression):
        fit = regress(x, y, 0.9)

        def along(t, fit=fit):
            return fit.predict(0.9 * x[0] + t * direction)[0]

        slope = jax.jit(jax.grad(along))
        assert_allclose(slope(0.0), (along(1e-6) - along(-1e-6)) / 2e-6, rtol=1e-5)
    assert_allclose(jax.grad(slope)(0.0), (slope(1e-6) - slope(-1e-6)) / 2e-6, rtol=1e-4)


def test_a_fit_under_transformations(rng):
    x, trend, scale = draw(rng, 90)
    y = trend + scale * rng.normal(size=90)

    def predicted(y):
        return fda.expectile_regression(x, y, 0.9).predict(x[:1])[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(predicted)))(np.stack([y, y**2]))
    assert_allclose(values, [predicted(y), predicted(y**2)], atol=1e-3)
    # Shifting or stretching the responses does the same to a prediction.
    assert_allclose([slopes[0].sum(), slopes[0] @ y], [1, values[0]], atol=1e-3)
    holed = jnp.asarray(x[:2]).at[0].set(jnp.nan)
    found = jax.jit(lambda fit, new: fit.predict(new))(fda.expectile_regression(x, y, 0.9), holed)
    assert np.isnan(found).tolist() == [True, False]


def test_predictions_are_those_of_the_distribution_and_never_cross(problem):
    x, y, new, *_ = problem
    levels = np.array([0.999, 0.01, 0.5, 0.9, 0.9001])
    for regress, ask in [
        (fda.quantile_regression, fda.Exceedance.quantile),
        (fda.expectile_regression, fda.Exceedance.expectile),
    ]:
        fit = regress(x, y, levels)
        found, laws = fit.predict(new), fit.distribution(new)
        assert (np.diff(found[:, np.argsort(levels)]) >= 0).all()
        assert_allclose(found, ask(laws, levels), atol=0.01)
    assert_array_equal(laws.duration, 1)
    assert_allclose(laws[0].survival(laws.quantile(0.97)[0]), 0.03, rtol=1e-3)


def test_expectiles_are_solved_by_the_optimiser_given(rng):
    x, y, _ = draw(rng, 90)
    stuck = fda.expectile_regression(x, y, 0.9, optimizer=optax.sgd(1e-9))
    with pytest.warns(fda.JaxfdaWarning, match="not converged"):
        stuck.predict(x[:2])


@pytest.mark.parametrize("noise", [stats.norm(), stats.t(5)], ids=["normal", "t5"])
def test_extreme_quantiles_are_passed_as_often_as_they_should_be(rng, noise):
    rates = []
    for _ in range(5):
        (x, trend, scale), (new, centre, unit) = draw(rng, 1000, 0.3), draw(rng, spread=0.3)
        y = trend + scale * noise.rvs(1000, random_state=rng)
        found = fda.quantile_regression(x, y, [0.99, 0.999]).predict(new)
        rates.append(noise.sf((np.asarray(found).T - centre) / unit).mean(1))
    once, rarely = np.mean(rates, 0)
    assert 0.005 < once < 0.02 and 0.0002 < rarely < 0.004


@pytest.mark.parametrize(
    ("follows_curve", "options"), [(0, {}), (1, {}), (0, {"slopes": 3, "neighbours": 100})]
)
def test_censoring_is_allowed_for(rng, problem, follows_curve, options):
    x, _, new, *_ = problem
    trend = x @ BASIS[0] / 10
    y, truth = trend + rng.normal(size=600), new @ BASIS[0] / 10 + NORMAL_EXPECTILES[0.75]
    limit = trend + rng.normal(0.74, 1, 600) if follows_curve else rng.normal(1.05, 1.4, 600)
    assert 0.25 < np.mean(y > limit) < 0.35

    def bias(responses, **more):
        fit = fda.expectile_regression(x, responses, 0.75, **options, **more)
        return np.mean(fit.predict(new) - truth)

    seen, whole = np.minimum(y, limit), bias(y)
    assert abs(bias(seen, censored=y > limit) - whole) < abs(bias(seen) - whole) / 4


def test_a_censored_top_is_reported(rng):
    x, y = draw(rng)[0], rng.normal(size=600)
    for options in ({}, {"neighbours": 100}):
        with pytest.warns(fda.JaxfdaWarning, match="lower bounds"):
            fda.expectile_regression(x, np.minimum(y, 0.5), 0.9, censored=y > 0.5, **options)


def test_a_refit_keeps_the_tuning_and_follows_the_weights(rng):
    x, trend, _ = draw(rng, 90)
    y = trend + np.resize([-3, 3], 90)
    fit = fda.expectile_regression(x, y, 0.5)
    assert_allclose(fit.reweighted(np.full(90, 7)).predict(x[:9]), fit.predict(x[:9]), atol=1e-4)
    raised = fit.reweighted(np.resize([0, 1], 90)).predict(x[:9]) - fit.predict(x[:9])
    assert_allclose(raised.mean(), 3, atol=0.6)
    band = fda.bootstrap_band(fit, lambda f: f.predict(x[:9]), jax.random.key(0), replicates=39)
    assert 3 / 90**0.5 < band.standard_error.mean() < 3


def test_a_fit_says_what_it_chose_and_which_readings_matter(rng):
    x = rng.normal(size=(600, 20))
    fit = fda.quantile_regression(x, 3 * x[:, 7] + rng.normal(0, 0.3, 600), 0.9)
    text, table = repr(fit), fit.importance().set_index("time").importance
    assert "automatic, quantile at level 0.9)" in text and f"{fit.cv_error:.4g}" in text
    assert_allclose(table[7], 3, rtol=0.1)
    assert table.drop(7).max() < 0.3
    assert_allclose(fda.plot.importance(fit, ax=Figure().subplots()).lines[0].get_ydata(), table)


def test_the_ridge_solver_and_its_derivatives(rng, x64):
    x, y, weights = rng.normal(size=(30, 4)), rng.normal(size=30), rng.random(30)

    def slow(t):
        design = np.c_[x + t * x**2, np.ones(30)]
        gram = design.T * weights @ design + np.diag([1 + t] * 4 + [0])
        return np.linalg.solve(gram, design.T @ (weights * y))[0]

    def quick(t):
        return ridge(x + t * x**2, y, weights, (1 + t) * jnp.eye(4))[0][0]

    found = quick(0.0), jax.grad(quick)(0.0), jax.grad(jax.grad(quick))(0.0)
    low, middle, high = map(slow, (-1e-4, 0, 1e-4))
    assert_allclose(found, [middle, (high - low) / 2e-4, (high + low - 2 * middle) / 1e-8], 1e-3)


def linear_forecast(x, y, new, level, components):
    """Quantile regression on principal scores, as a linear programme."""
    axes = np.linalg.svd(x - x.mean(0), full_matrices=False)[2][:components].T
    design, rows = np.c_[np.ones(len(x)), (x - x.mean(0)) @ axes], np.eye(len(x))
    costs = np.r_[np.zeros(components + 1), np.repeat([level, 1 - level], len(x))]
    bounds = [(None, None)] * (components + 1) + [(0, None)] * (2 * len(x))
    beta = optimize.linprog(costs, A_eq=np.c_[design, rows, -rows], b_eq=y, bounds=bounds).x
    return beta[0] + (new - x.mean(0)) @ axes @ beta[1 : components + 1]


def test_spectra_are_forecast_far_better_than_by_any_line(data_folder):
    meat = pd.read_csv(data_folder / "tecator.csv")
    x, y = meat.filter(like="x_").to_numpy(), meat.Fat.to_numpy()
    lines = [linear_forecast(x[:160], y[:160], x[160:], 0.9, k) for k in (5, 10, 15, 20, 30)]
    own = fda.quantile_regression(x[:160], y[:160], 0.9).predict(x[160:])
    *rivals, loss = (fda.pinball_loss(y[160:] - found, 0.9).mean() for found in (*lines, own))
    assert loss < 0.5 * min(rivals)


def test_35_weather_stations_are_enough(data_folder):
    daily = pd.read_csv(data_folder / "canadian_weather_daily.csv")
    heat = daily.pivot(index="place", columns="day", values="Temperature.C")
    rain = np.log10(daily.groupby("place")["Precipitation.mm"].sum())[::-1]
    errors = [
        rain[place] - fda.expectile_regression(heat.drop(place), rain).predict(heat.loc[place])[0]
        for place in heat.index
    ]
    assert np.mean(np.square(errors)) < 0.5 * rain.var()


def test_rare_errors_where_responses_are_mostly_zero_leave_other_tails_alone(rng):
    x = draw(rng)[0]
    wet = x @ BASIS[0] > 0
    y = rng.exponential(size=600) * (wet | (rng.random(600) < 0.03))
    shortfall = fda.quantile_regression(x, y).distribution(x[wet]).expected_shortfall(0.99)
    assert_allclose(np.median(shortfall), 1 + np.log(100), rtol=0.5)


def test_every_member_is_tuned_when_only_some_rows_are(rng):
    (x, trend, scale), (new, centre, unit) = draw(rng, 5 * 2048), draw(rng)
    y = trend + scale * rng.normal(size=len(x))
    few, many = (fda.quantile_regression(x[:n], y[:n], 0.9).predict(new) for n in (600, None))
    assert excess_loss(many, centre, unit) < excess_loss(few, centre, unit)
    lopsided = fda.quantile_regression(x, y, 0.9, groups=np.arange(len(x)) == 0)
    assert np.isfinite(lopsided.predict(new)).all()


def test_a_bands_replicates_move_the_scale_and_need_curves_in_the_tail(rng):
    curves = rng.normal(size=(200, 1)) * np.ones(8)
    y = np.exp(curves[:, 0] / 2) * rng.normal(size=200)
    fit, new = fda.quantile_regression(curves, y, [0.1, 0.9, 0.99]), np.ones((1, 8)) * 1.5
    # More weight on the large errors on the right, and on the small ones on the left.
    tilt = np.where((curves[:, 0] > 0) == (abs(y) > 0.7 * np.exp(curves[:, 0] / 2)), 3.0, 0.3)
    tilt = np.pad(tilt, (0, len(fit.sample.weights) - 200), constant_values=1)
    own, tilted = (fit.refit_for_band(jnp.asarray(x)) for x in (np.ones_like(tilt), tilt))
    scales = [x.forecast(*x.read(new, None, None, ())[1:]).scale for x in (own, tilted)]
    assert scales[1] > 1.2 * scales[0]
    with pytest.warns(fda.JaxfdaWarning):
        assert np.isnan(own.predict(new))[0].tolist() == [False, False, True]

"""Means, expectiles and shortfalls of distributions; extreme tails; calibration; violations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxfda as fda
from jaxfda import Curves, Exceedance
from jaxfda._regression.censoring import redistributed
from jaxfda._regression.extremes import ExtendedLaw
from jaxfda._regression.violations import independence_p_value, rate_p_value

LEVELS = np.array([0.02, 0.5, 0.9, 0.999])


def test_risk_measures_of_a_uniform_law(tolerance):
    for law in (
        fda.exceedance(Curves.from_grid([0, 1, 0])),
        Exceedance.from_quantiles([0, 1], [0, 1]),
    ):
        assert_allclose(law.mean(), [0.5], atol=tolerance)
        assert_allclose(law.expected_shortfall(LEVELS)[0], (1 + LEVELS) / 2, atol=tolerance)
        expected = 1 / (1 + np.sqrt(1 / LEVELS - 1))
        assert_allclose(law.expectile(LEVELS)[0], expected, atol=tolerance)


@given(st.lists(st.integers(-3, 9), min_size=10, max_size=10), st.integers(1, 9))
def test_risk_measures_of_a_sample_with_ties(values, tenths):
    law, level = Exceedance.from_samples([*values, np.nan]), tenths / 10
    assert_allclose(law.mean(), np.mean(values), atol=1e-5)
    assert_allclose(law.expected_shortfall(level), np.mean(sorted(values)[tenths:]), atol=1e-4)
    assert_allclose(law.expectile(level), stats.expectile(values, level), atol=1e-4)


def test_risk_measures_of_a_soft_law(x64):
    law = fda.soft_exceedance(Curves.from_grid([0, 3, 3, 3.0001, 1]), 0.4)

    def excess(u):
        grid = np.linspace(u, u + 25, 4001)
        return integrate.simpson(np.asarray(law.survival(grid))[0], x=grid)

    mean, quantile = (1.5 + 3 + 3.00005 + 2.00005) / 4, float(law.quantile(0.9)[0])
    assert_allclose(law.mean(), mean)
    assert_allclose(law.expected_shortfall(0.9), quantile + excess(quantile) / 0.1, rtol=1e-7)
    root = optimize.brentq(lambda e: 0.8 * excess(e) - 0.1 * (e - mean), 0, 9)
    assert_allclose(law.expectile(0.9), root, rtol=1e-7)


@pytest.mark.parametrize("measure", [Exceedance.expectile, Exceedance.expected_shortfall])
def test_derivatives_of_risk_measures(rng, x64, measure):
    curves, direction = Curves.from_grid(rng.normal(size=9)), rng.normal(size=(1, 9))

    def risk(t):
        return measure(fda.exceedance(curves.with_values(curves.values + t * direction)), 0.7 + t)[
            0
        ]

    low, middle, high = map(risk, (-1e-4, 0.0, 1e-4))
    assert_allclose(jax.grad(risk)(0.0), (high - low) / 2e-4, rtol=1e-6)
    assert_allclose(jax.hessian(risk)(0.0), (high + low - 2 * middle) / 1e-8, rtol=1e-4)


@pytest.mark.parametrize("shape", [-0.3, 0, 0.5])
def test_a_pareto_tail_is_continued(shape):
    truth = stats.genpareto(shape)
    values = jnp.asarray(truth.ppf(np.arange(1, 50_001) / 50_001)).at[-1].set(1e9)
    law = jax.jit(ExtendedLaw.of_sample)(values, jnp.ones(50_000))
    assert_allclose(law.shapes[1], shape, atol=0.03)
    assert_allclose(law.at(jnp.log(jnp.array([9, 1e6]))), truth.isf([0.1, 1e-6]), rtol=0.15)


def test_redistributed_weights_are_the_jumps_of_kaplan_meier(rng):
    values, censored = rng.integers(0, 15, 60) * 1.0, rng.random(60) < 0.3
    censored[values == values.max()] = False
    curve = stats.ecdf(stats.CensoredData.right_censored(values, censored)).sf
    weights = redistributed(values, censored, np.ones(60))
    above = [weights[values > x].sum() / 60 for x in curve.quantiles]
    assert_allclose(above, curve.probabilities, atol=1e-6)


def line(rng, count):
    x = rng.normal(size=count)
    return np.outer(x, np.ones(4)), x + rng.normal(size=count)


def test_the_papers_fit_has_a_distribution(rng):
    fit = fda.expectile_regression(*line(rng, 1500), neighbours=1500)
    law = fit.distribution(np.ones(4))
    assert_allclose(law.quantile([0.1, 0.5, 0.9])[0], stats.norm(1).ppf([0.1, 0.5, 0.9]), atol=0.15)
    assert 2e-4 < stats.norm(1).sf(law.quantile(0.999)[0]) < 4e-3


@pytest.mark.parametrize("options", [{}, {"neighbours": 40}])
def test_calibrated_quantiles_cover_although_the_fit_is_wrong(rng, options):
    levels, (x, y) = np.array([0.9, 0.25]), line(rng, 64)
    fit, (new, truth) = fda.quantile_regression(x, y / 5, levels, **options), line(rng, 2000)
    covered = []
    for _ in range(60):
        calibrated = fda.calibrate(fit, *line(rng, 19))
        covered.append(np.mean(truth[:, None] <= calibrated.predict(new), 0))
    # With 19 rows these are exactly 18/20 and 5/20, and their standard errors about 0.012.
    assert_allclose(np.mean(covered, 0), levels, atol=0.04)
    moved, before = (f.distribution(new[:9]).quantile(0.9) for f in (calibrated, fit))
    expected = calibrated.predict(new[:9]) - fit.predict(new[:9])
    assert_allclose(moved - before, expected[:, 0], atol=1e-3)


def test_calibration_takes_the_conformal_rank_and_counts_groups_once(rng):
    fit, (x, y) = fda.quantile_regression(*line(rng, 64), 0.9, neighbours=40), line(rng, 29)
    expected = np.sort(y - fit.predict(x))[26]
    assert_allclose(fda.calibrate(fit, x, y).adjustments, expected, rtol=1e-5)
    twice = fda.calibrate(
        fda.calibrate(fit, x, -y), x.repeat(2, 0), y.repeat(2), groups=y.repeat(2)
    )
    assert_allclose(twice.predict(x), fit.predict(x) + expected, atol=1e-5)
    with pytest.warns(fda.JaxfdaWarning, match="at least 9 held-out"):
        assert (fda.calibrate(fit, x[:8], y[:8]).predict(x) == np.inf).all()
    with pytest.raises(TypeError, match="quantile_regression"):
        fda.calibrate(fda.expectile_regression(x, y, neighbours=9), x, y)


def violations(hits):
    panel = np.c_[np.zeros((len(hits), 3)), hits]
    data = fda.lagged_curves(panel, panel, 2)
    return fda.backtest(data, lambda *_: 0.5, level=0.9, days=hits.shape[1])


def test_violation_tests_are_kupiecs_and_christoffersens(rng):
    hits = np.repeat(rng.random(100) < 0.15, rng.integers(1, 3, 100))
    result, count = violations(hits[None]), len(hits)
    rate = stats.power_divergence(np.bincount(hits), [0.9 * count, 0.1 * count], lambda_=0)
    pairs = np.bincount(2 * hits[:-1] + hits[1:]).reshape(2, 2)
    runs = stats.chi2_contingency(pairs, correction=False, lambda_=0)
    assert_allclose([result.rate_p_value, result.independence_p_value], [rate.pvalue, runs.pvalue])
    assert result.to_frame().eval("y > forecast").tolist() == hits.tolist()
    # Sites that only repeat each other add no evidence.
    copies = violations(np.tile(hits, (20, 1)))
    assert_allclose(copies.independence_p_value, runs.pvalue)
    assert copies.rate_p_value >= rate.pvalue * (1 - 1e-9)


def test_overlapping_horizons_do_not_pass_for_a_wrong_model(rng):
    rejected = []
    for _ in range(1000):
        shocks = rng.normal(size=(5, 202)) + rng.normal(size=202)
        errors = (shocks[:, :-2] + shocks[:, 1:-1] + shocks[:, 2:]) / 6**0.5
        hits = 1.0 * (stats.norm.ppf(0.9) < errors.T)
        rejected.append([rate_p_value(hits, 0.1, 3) < 0.05, independence_p_value(hits, 3) < 0.05])
    assert np.mean(rejected, 0).max() < 0.08


def test_a_calibration_plot_shows_the_share_at_or_below():
    laws = Exceedance.from_quantiles(np.tile([0.0, 1], (1000, 1)), [0, 1])
    ax = fda.plot.calibration(laws, np.linspace(0, 1, 1000) ** 2, ax=Figure().subplots())
    levels, shares = ax.lines[1].get_data()
    assert_allclose(shares, np.sqrt(levels), atol=2e-3)

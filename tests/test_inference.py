import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxfda as fda
from jaxfda import Exceedance

KEY = jax.random.key(0)
NORMAL = stats.norm.ppf((np.arange(20) + 0.5) / 20)
GRID = np.linspace(0.1, 0.9, 5)


def people(key, count, days=1, slope=1.0):
    """Each person has a covariate and a level of their own, shared by their days."""
    for_x, for_person, for_day = jax.random.split(key, 3)
    x = jax.random.uniform(for_x, (count,))
    level = jnp.repeat(slope * x + (0.3 + 0.5 * x) * jax.random.normal(for_person, (count,)), days)
    shift, spread = jax.random.uniform(for_day, (2, count * days, 1), minval=-0.3, maxval=0.3)
    return (
        jnp.repeat(x, days),
        Exceedance.from_quantiles(level[:, None] + shift + (1 + spread) * NORMAL[None]),
        np.repeat(np.arange(count), days),
    )


def assert_rate(outcomes, low, high):
    """The rate lies in the range, give or take two Monte Carlo standard errors."""
    error = 2 * np.sqrt(low * (1 - low) / len(outcomes))
    assert low - error <= np.mean(outcomes) <= high + error


@pytest.mark.parametrize(
    ("regress", "days"),
    [(fda.global_frechet, 3), (lambda *data, groups: fda.local_frechet(*data, 0.3), 1)],
)
@pytest.mark.heavy
def test_simultaneous_bands_cover(regress, days):
    truth = Exceedance.from_quantiles(GRID[:, None] + NORMAL).survival(0.5)

    def covers(key):
        key, for_band = jax.random.split(key)
        x, responses, groups = people(key, 100, days)
        band = fda.bootstrap_band(
            regress(x, responses, groups=groups),
            lambda fit: fit.predict(GRID).survival(0.5),
            for_band,
            replicates=199,
        )
        return jnp.all((band.lower <= truth) & (truth <= band.upper))

    assert_rate(fda.monte_carlo(covers, KEY, 400), 0.93, 0.97)


def test_a_pointwise_band_is_the_robust_t_interval(rng):
    x, y = rng.normal(size=(2, 200))
    fit = fda.global_frechet(x, Exceedance.from_quantiles(y[:, None]))

    def statistic(fit):
        return {"levels": fit.predict([0, 1]).quantile(0.5), "fit": fit.r_squared}

    pointwise, simultaneous = (
        fda.bootstrap_band(fit, statistic, KEY, simultaneous=s, replicates=3999)
        for s in (False, True)
    )
    design = np.vander(x, 2)
    weights = np.vander([0, 1], 2) @ np.linalg.pinv(design)
    residuals = (y - design @ np.linalg.pinv(design) @ y) / (
        1 - np.diag(design @ np.linalg.pinv(design))
    )
    assert_allclose(
        pointwise.upper["levels"] - pointwise.estimate["levels"],
        1.98 * np.sqrt(weights**2 @ residuals**2),
        rtol=0.06,
    )
    assert (simultaneous.upper["levels"] > pointwise.upper["levels"]).all()


@pytest.mark.parametrize(
    ("regress", "error"), [(fda.expectile_regression, 1), (fda.quantile_regression, 1.25)]
)
def test_bands_for_fits_on_curves(rng, regress, error):
    curves, y = fda.Curves.from_grid(rng.normal(size=(400, 4))), rng.normal(size=400)
    fit = regress(curves, y, bandwidth=1e3, slopes=0, sites=np.zeros(400), site_bandwidths=(1, 1))
    band = fda.bootstrap_band(
        fit, lambda fit: fit.predict(curves[:1], sites=[0]), KEY, replicates=199
    )
    assert_allclose(band.standard_error, error / 20, rtol=0.35)


def test_rare_categories_survive_and_thin_evidence_is_flagged():
    x, responses, _ = people(KEY, 60)
    fit = fda.global_frechet(["rare"] * 2 + ["common"] * 58, responses)
    with pytest.warns(fda.JaxfdaWarning, match="rare category"):
        band = fda.bootstrap_band(
            fit, lambda fit: fit.predict(["rare", "common"]).quantile(0.5), KEY
        )
    assert band.failed == 0 and np.isfinite([band.lower, band.upper]).all()
    with pytest.warns(fda.JaxfdaWarning, match=r"too few independent.*\(20,"):
        fda.frechet_test(fda.global_frechet(x, responses, groups=np.arange(60) // 3), KEY)


def test_failed_replicates_count_against_the_band():
    fit = fda.global_frechet(*people(KEY, 60)[:2])

    def median(fit, limit):
        return jnp.where(fit.weights[0] > limit, jnp.nan, fit.predict(0.5).quantile(0.5))

    sound = fda.bootstrap_band(fit, lambda fit: median(fit, np.inf), KEY)
    with pytest.warns(fda.JaxfdaWarning, match="replicates gave NaN"):
        few, many = (
            fda.bootstrap_band(fit, lambda fit, limit=limit: median(fit, limit), KEY)
            for limit in (3.5, 1.5)
        )
    assert sound.upper < few.upper < many.upper == np.inf


def test_statistic_agrees_with_wri(reference, tolerance):
    data = reference("wasserstein_ftest")
    for case in data["cases"]:
        fit = fda.global_frechet(
            data["inputs"]["X"], Exceedance.from_quantiles(case["Q"], data["inputs"]["levels"])
        )
        test = fda.frechet_test(fit, KEY)
        assert_allclose(
            [test.statistic, fit.r_squared],
            [case["statistic"], case["r_squared"]],
            atol=tolerance,
            rtol=0,
        )
        assert_allclose(test.p_value, case["p_value"], atol=0.06)


@pytest.mark.heavy
def test_tests_hold_their_level_with_seven_days_a_person():
    def p_values(key):
        key, for_null, for_test = jax.random.split(key, 3)
        x, responses, groups = people(key, 50, 7)
        null = jnp.repeat(jax.random.uniform(for_null, (50,)), 7) + x
        partial = fda.global_frechet(jnp.c_[x, null], responses, groups=groups)
        overall = fda.global_frechet(x, people(key, 50, 7, slope=0)[1], groups=groups)
        return [
            fda.frechet_test(fit, for_test, columns=columns, replicates=199).p_value
            for fit, columns in [(overall, None), (partial, [1]), (partial, None)]
        ]

    overall, partial, real = fda.monte_carlo(p_values, KEY, 1000)
    assert_rate(overall <= 0.05, 0.03, 0.07)
    assert_rate(partial <= 0.05, 0.03, 0.07)
    assert np.mean(real <= 0.05) > 0.6


def test_a_test_among_categories_is_the_between_group_sum_of_squares(rng):
    table = pd.DataFrame({"diet": np.repeat(["a", "b", "c"], 20), "age": np.tile(np.arange(20), 3)})
    y = rng.normal(size=60) + (table.diet == "c") * 2.0
    fit = fda.global_frechet(table, Exceedance.from_quantiles(np.array(y)[:, None]))
    test = fda.frechet_test(fit, KEY, columns=["diet"])
    assert_allclose(
        test.statistic, ((y.groupby(table.diet).transform("mean") - y.mean()) ** 2).sum(), rtol=1e-4
    )
    assert test.p_value < 0.001
    assert (
        fda.frechet_test(
            fda.global_frechet(table, Exceedance.from_quantiles(np.full((60, 1), 0.1))), KEY
        ).p_value
        == 1
    )
    with pytest.raises(ValueError, match="'weight'"):
        fda.frechet_test(fit, KEY, columns="weight")


@pytest.mark.parametrize("days", [1, 7])
@pytest.mark.heavy
def test_conformal_sets_cover(days):
    u = np.linspace(-3, 4, 16)

    def covers(key):
        training, held_out, new = (
            people(k, count, days)
            for k, count in zip(jax.random.split(key, 3), (20, 59, 10), strict=True)
        )
        fit = fda.global_frechet(*training[:2], groups=training[2])
        radius = fda.conformal_radius(fit, *held_out[:2])
        inside = fda.wasserstein(fit.predict(new[0]), new[1]) <= radius
        lower, upper = fda.conformal_band(fit.predict(new[0]), radius, u)
        return inside.mean(), jnp.all(
            ~inside
            | jnp.all(
                (lower <= new[1].survival(u) + 1e-6) & (new[1].survival(u) <= upper + 1e-6), 1
            )
        )

    coverage, implied = fda.monte_carlo(covers, KEY, 1000)
    assert 0.88 < coverage.mean() < 0.92 and implied.all()


def test_the_conformal_radius_is_the_right_order_statistic():
    fit = fda.global_frechet([0, 1, 2], Exceedance.from_quantiles(np.zeros((3, 1))))

    def radius(count, **options):
        return fda.conformal_radius(
            fit,
            np.zeros(count),
            Exceedance.from_quantiles(np.arange(1.0, count + 1)[:, None]),
            **options,
        )

    assert [radius(9), radius(19), radius(20), radius(18, groups=np.arange(18) // 2)] == [
        9,
        18,
        19,
        18,
    ]
    with pytest.warns(fda.JaxfdaWarning, match="at least 9"):
        assert radius(8) == np.inf


def test_entries_that_stay_put_do_not_widen_the_rest_of_a_band():
    fit = fda.global_frechet(*people(KEY, 60)[:2])

    def statistic(fit):
        shares = fit.expected_survival(GRID, 0.5)
        # One is constant but for rounding, and the others move in few replicates.
        return shares, (shares + 1) / 3 - shares / 3, 1.0 * (fit.weights[:20] > 4.5)

    alone = fda.bootstrap_band(fit, lambda fit: statistic(fit)[0], KEY)
    assert_allclose(fda.bootstrap_band(fit, statistic, KEY).upper[0], alone.upper, rtol=1e-5)


@pytest.mark.heavy
def test_a_tuned_local_band_covers_a_curved_truth():
    grid = np.linspace(0.05, 0.95, 7)

    def covers(key):
        for_x, for_noise, for_band = jax.random.split(key, 3)
        x = jax.random.uniform(for_x, (400,))
        y = jnp.sin(2 * np.pi * x) + 0.5 * jax.random.normal(for_noise, (400,))
        fit = fda.local_frechet(x, Exceedance.from_quantiles(y[:, None]))
        band = fda.bootstrap_band(fit, lambda f: f.predict(grid).mean(), for_band, replicates=99)
        return jnp.all(
            abs(2 * np.sin(2 * np.pi * grid) - band.lower - band.upper) <= band.upper - band.lower
        )

    assert_rate(fda.monte_carlo(covers, KEY, 200), 0.92, 0.99)


def test_local_bands_are_centred_without_the_bias_of_smoothing(rng):
    x = rng.uniform(-1, 1, 200)
    y = x**2 + 0.01 * rng.normal(size=200)

    def lines(x):
        return np.outer(x, [0.0, 1, 0])

    local = fda.local_frechet(x, Exceedance.from_quantiles(y[:, None]), 0.6)
    tail = fda.expectile_regression(lines(x), y, 0.5, neighbours=120)
    for fit, statistic in [
        (local, lambda fit: fit.predict(0.0).mean()),
        (tail, lambda fit: fit.predict(lines([0.0]))),
    ]:
        band = fda.bootstrap_band(fit, statistic, KEY, replicates=99, confidence=0.99)
        assert band.estimate > 0.05 and -0.01 < band.lower < 0 and band.upper == band.estimate


def test_a_band_is_infinite_where_the_data_cannot_support_one(rng):
    x, y = np.r_[rng.random(57), 3, 3.1, 3.2], rng.normal(size=60)
    local = fda.local_frechet(x, Exceedance.from_quantiles(y[:, None]), 0.5)
    tail = fda.quantile_regression(np.outer(x, [0.0, 1, 0]), y, [0.5, 0.99], neighbours=50)
    for fit, statistic, reason in [
        (local, lambda fit: fit.predict([0.5, 3.1]).mean(), "within the bandwidth"),
        (tail, lambda fit: fit.predict(np.array([[0, 0.5, 0]]))[0], "beyond so extreme a level"),
    ]:
        with pytest.warns(fda.JaxfdaWarning, match=f"infinite at 1 of 2 entries: .*{reason}"):
            band = fda.bootstrap_band(fit, statistic, KEY, replicates=99)
        assert np.isfinite([*band.estimate, band.lower[0], band.upper[0]]).all()
        assert band.lower[1] == -np.inf and band.upper[1] == np.inf

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxfda as fda
from jaxfda import Curves

TIMES = np.linspace(0, 1, 13)
# Orthonormal under the trapezoid rule, so that L² distances are those between the scores.
BASIS = np.sqrt(2) * np.sin(np.pi * np.arange(1, 4)[:, None] * TIMES)
REGRESSIONS = [fda.expectile_regression, fda.quantile_regression]


def curves_of(scores):
    scores = np.reshape(scores, (len(scores), -1))
    return Curves.from_grid(scores @ BASIS[: scores.shape[1]], TIMES)


def sample(rng, count=120):
    scores = rng.normal(size=(count, 3)) * [2, 1, 0.5]
    return scores, np.sin(scores[:, 0]) + scores[:, 1] + 0.3 * rng.standard_t(4, count)


def test_sample_expectiles_agree_with_scipy(reference, tolerance):
    data = reference("expectile_scalar")
    y, weights, levels = (data["inputs"][key] for key in ("y", "weights", "levels"))
    assert_allclose(
        fda.expectile(y, levels), data["expected"]["scipy_unweighted"], atol=tolerance, rtol=0
    )
    assert_allclose(
        fda.expectile(y, levels, weights=weights),
        data["expected"]["scipy_weighted"],
        atol=tolerance,
        rtol=0,
    )


@given(
    st.lists(st.integers(-5, 5), min_size=1, max_size=16),
    st.sampled_from([1e-4, 0.01, 0.3, 0.9, 0.9999]),
    st.sampled_from([1e-6, 1, 1e6]),
)
def test_sample_expectiles_in_any_units(values, level, unit):
    expected = stats.expectile(values, level) if np.ptp(values) else values[0]
    assert_allclose(fda.expectile(unit * np.array(values), level) / unit, expected, atol=1e-4)


def test_nan_is_absent_and_a_traced_infinity_gives_nan():
    found = jax.vmap(lambda y: fda.expectile(y, 0.5))(jnp.array([[0, 1, jnp.nan], [0, 1, jnp.inf]]))
    assert_allclose(found, [0.5, np.nan])


@pytest.mark.parametrize(
    ("regress", "name"), zip(REGRESSIONS, ["local_expectile", "local_quantile"], strict=True)
)
def test_local_fits_agree_with_r(reference, tolerance, regress, name):
    data = reference(name)
    for case in data["cases"]:
        fit = regress(
            curves_of(data["inputs"]["x"]),
            data["inputs"]["y"],
            case["level"],
            bandwidth=case["bandwidth"],
        )
        assert_allclose(
            fit.predict(curves_of([case["x0"]])), case["intercept"], atol=tolerance, rtol=0
        )


def test_kernel_regression_agrees_with_fda_usc(reference, x64):
    data = reference("kernel_regression")
    training, new = (
        Curves.from_grid(data["inputs"][key], data["inputs"]["t"]) for key in ("X", "X_new")
    )
    for case in data["cases"]:
        metric = fda.L2Metric() if case["metric"] == "l2" else fda.PCAMetric(3, centre=False)

        def fit(metric=metric, **options):
            return fda.expectile_regression(
                training, data["inputs"]["y"], metric=metric, slopes=0, **options
            )

        if case["bandwidth_type"] == "knn":
            chosen = fit(neighbours=case["candidates"])
            errors = chosen.selection.errors
            assert chosen.neighbours == case["selected"]
            assert_allclose(fit(neighbours=case["selected"]).cv_error, chosen.cv_error)
        else:
            chosen, errors = (
                fit(bandwidth=case["selected"]),
                [fit(bandwidth=h).cv_error for h in case["candidates"]],
            )
        assert_allclose(errors, case["cv"], atol=1e-10)
        assert_allclose(chosen.predict(new), case["predicted"], atol=1e-10)
        assert_allclose(chosen.predict(training), case["fitted"], atol=1e-10)


def test_metrics_agree_with_fda_usc(reference, tolerance):
    data = reference("semimetrics")
    times = data["inputs"]["t"]
    training, new = (Curves.from_grid(data["inputs"][key], times) for key in ("X", "X_new"))
    assert_allclose(fda.L2Metric().distances(training, new), data["l2"], atol=tolerance)
    for case in data["pca"]:
        assert_allclose(
            fda.PCAMetric(case["q"], centre=False).distances(training, new),
            np.sqrt(times[1]) * np.array(case["train_new"]),
            atol=tolerance,
        )


@pytest.mark.parametrize("order", [1, 2])
def test_derivative_metric_is_exact_when_clean_and_close_when_noisy(rng, order):
    times, heights = np.linspace(0, 2, 100), rng.normal(size=200)
    polynomials = rng.normal(size=(200, order)) @ np.vander(times, order).T
    values = heights[:, None] * np.sin(np.pi * times) + polynomials
    expected = np.abs(heights[:, None] - heights) * np.pi**order
    clean, noisy = (
        fda.DerivativeMetric(order).distances(
            Curves.from_grid(values + rng.normal(0, s, values.shape), times)
        )
        for s in (0, 0.05)
    )
    assert_allclose(clean, expected, rtol=1e-3, atol=5e-3)
    assert np.sqrt(np.mean((noisy - expected) ** 2)) < 0.1 * expected.mean()


@pytest.mark.parametrize(
    ("regress", "oracle"),
    zip(REGRESSIONS, [oracles.local_expectile, oracles.local_quantile], strict=True),
)
def test_several_slopes_at_extreme_levels(rng, tolerance, regress, oracle):
    scores, y = sample(rng)
    queries, weights = sample(rng, 24)[0], rng.uniform(0.5, 2, 120)
    levels = [1e-4, 0.1, 0.5, 0.999, 0.9999]
    fit = regress(curves_of(scores), y, levels, neighbours=40, slopes=3, weights=weights)
    expected = []
    for query in queries:
        squared = ((scores - query) ** 2).sum(1)
        kernel = np.maximum(1 - squared / np.sort(squared)[39], 0) * weights
        near = kernel > 0
        expected.append(
            sorted(oracle((scores - query)[near], y[near], kernel[near], level) for level in levels)
        )
    assert_allclose(fit.predict(curves_of(queries)), expected, atol=10 * tolerance, rtol=0)
    assert fit.converged(curves_of(queries)).all()


def test_quantile_fits_with_heavily_tied_data(rng):
    x, y = rng.integers(0, 6, 200), rng.poisson(2, 200)
    queries = rng.uniform(0, 5, 16)
    found = fda.quantile_regression(curves_of(x), y, 0.77, bandwidth=2.9).predict(
        curves_of(queries)
    )
    expected = [
        oracles.local_quantile(x - at, y, oracles.KERNELS["epanechnikov"]((x - at) / 2.9), 0.77)
        for at in queries
    ]
    assert_allclose(found, expected, atol=1e-3)


def test_level_one_half_is_the_local_linear_mean_with_any_kernel(rng):
    x, y = rng.normal(size=(2, 120))
    for kernel in ("gaussian", "tricube"):
        found = fda.expectile_regression(curves_of(x), y, neighbours=30, kernel=kernel).predict(
            curves_of([0.3])
        )
        assert_allclose(
            found,
            oracles.local_polynomial(x, y, [0.3], np.sort(np.abs(x - 0.3))[29], kernel),
            atol=1e-5,
        )


@pytest.mark.parametrize(
    ("regress", "optimizer"),
    [
        (fda.expectile_regression, optax.adam(0.05)),
        (fda.expectile_regression, optax.lbfgs()),
        (fda.quantile_regression, optax.adam(0.05)),
    ],
)
def test_other_optimizers_reach_the_same_fit(rng, regress, optimizer):
    scores, y = sample(rng)
    default, other = (
        regress(curves_of(scores), 1e4 * y, 0.9, neighbours=40, optimizer=o).predict(
            curves_of(scores[:8])
        )
        for o in (None, optimizer)
    )
    assert_allclose(other, default, atol=2)


def test_an_optimizer_that_falls_short_is_reported(rng):
    scores, y = sample(rng)
    fit = fda.expectile_regression(
        curves_of(scores), y, 0.9, neighbours=40, optimizer=optax.sgd(1e-9)
    )
    with pytest.warns(fda.JaxfdaWarning, match="not converged"):
        fit.predict(curves_of(scores[:1]))
    assert not fit.converged(curves_of(scores[:1])).any()


@pytest.mark.parametrize("regress", REGRESSIONS)
def test_a_prediction_does_not_depend_on_its_company_or_on_units(rng, regress):
    scores, y = sample(rng)
    queries = sample(rng, 8)[0]
    together = regress(curves_of(scores), y, 0.9, neighbours=40).predict(curves_of(queries))
    assert_allclose(
        regress(curves_of(scores), y, 0.9, neighbours=40).predict(curves_of(queries[3:4])),
        together[3],
        atol=1e-5,
    )
    for unit in (1e-6, 1e6):
        scaled = regress(
            curves_of(unit * scores), y / unit, 0.9, neighbours=40, weights=np.full(120, unit)
        )
        assert_allclose(scaled.predict(curves_of(unit * queries)) * unit, together, atol=1e-4)
    offset = regress(
        Curves.from_grid(1e4 + 5 * scores @ BASIS, TIMES), 1e4 + 5 * y, 0.9, neighbours=40
    )
    assert_allclose(
        offset.predict(Curves.from_grid(1e4 + 5 * queries @ BASIS, TIMES)),
        1e4 + 5 * together,
        atol=0.01,
        rtol=0,
    )


@pytest.mark.parametrize("regress", REGRESSIONS)
def test_duplicates_ties_and_constants(rng, regress):
    x, y = np.repeat([-1.0, 1, 5], 39), rng.normal(size=117)

    def plain(values):
        return (
            stats.expectile(values, 0.7)
            if regress is fda.expectile_regression
            else np.quantile(values, 0.7, method="inverted_cdf")
        )

    # At 5 there are 39 duplicates, and at 0 there are 78 curves equally far away.
    fit = regress(curves_of(x), y, 0.7, neighbours=10, slopes=0)
    assert_allclose(fit.predict(curves_of([5, 0])), [plain(y[78:]), plain(y[:78])], atol=1e-5)
    # Only the duplicates at 5 are near 4, and they identify no slope.
    assert_allclose(
        regress(curves_of(x), y, 0.7, neighbours=50, slopes=3).predict(curves_of([4])),
        plain(y[78:]),
        atol=1e-5,
    )
    assert_array_equal(
        regress(curves_of(x), np.full(117, 2.5), 0.7, slopes=1).predict(curves_of([0.5, 9])), 2.5
    )


def test_slopes_along_axes_that_hold_only_rounding_are_dropped(rng):
    x, y = rng.normal(size=(2, 120))
    one, three = (
        fda.expectile_regression(curves_of(x), y, 0.8, neighbours=40, slopes=q).predict(
            curves_of(x[:8] + 0.1)
        )
        for q in (1, 3)
    )
    assert_allclose(three, one, atol=1e-5)


def test_cross_validation_holds_out_groups(rng, x64):
    x, y = np.repeat(rng.normal(size=(2, 40)), 3, 1) + rng.normal(0, 0.01, (2, 120))
    groups = np.repeat(np.arange(40), 3)
    residuals = []
    for at, own, group in zip(x, y, groups, strict=True):
        rest = groups != group
        residuals.append(
            own
            - oracles.local_polynomial(x[rest], y[rest], [at], np.sort(np.abs(x[rest] - at))[19])[0]
        )
    assert_allclose(
        fda.expectile_regression(curves_of(x), y, neighbours=20, groups=groups).cv_error,
        np.mean(np.square(residuals)),
    )


def test_fits_that_choose_k_follow_a_trend_but_not_through_a_floor_of_zero(rng):
    x = rng.uniform(1, 2, 120)
    automatic = fda.expectile_regression(curves_of(x), x, slopes=1)
    assert automatic.selection.candidates[0] == 10
    assert_allclose(automatic.predict(curves_of([-50, 1.5, 50])), [-50, 1.5, 50], rtol=1e-3)
    assert (
        fda.expectile_regression(curves_of(x), x - x.min(), slopes=1).predict(curves_of([-50])) == 0
    )
    given = fda.expectile_regression(curves_of(x), x - x.min(), neighbours=40)
    assert_allclose(given.predict(curves_of([-50])), -50 - x.min(), rtol=1e-3)


@pytest.mark.parametrize(
    ("regress", "oracle", "power"),
    zip(REGRESSIONS, [oracles.local_expectile, oracles.local_quantile], [2, 1], strict=True),
)
def test_k_is_chosen_by_the_held_out_loss_at_the_levels(rng, regress, oracle, power):
    (x, y), levels, groups = rng.normal(size=(2, 30)), np.array([0.7, 0.95]), np.arange(30) // 2

    def loss(row, k):
        offsets, known = (x - x[row])[groups != groups[row]], y[groups != groups[row]]
        kernel = np.maximum(1 - offsets**2 / np.sort(offsets**2)[k - 1], 0)
        residuals = y[row] - np.sort([oracle(offsets, known, kernel, level) for level in levels])
        return np.abs(levels - (residuals <= 0)) * np.abs(residuals) ** power

    expected = [np.mean([loss(row, k) for row in range(30)]) for k in (8, 25)]
    fit = regress(curves_of(x), y, levels, neighbours=[8, 25], groups=groups)
    assert_allclose(fit.selection.errors, expected, rtol=1e-4)
    assert (
        fit.neighbours == (8, 25)[np.argmin(expected)]
        and fit.cv_error == fit.selection.errors.min()
    )


@pytest.mark.heavy
def test_a_one_per_cent_tail_is_passed_about_that_often(rng):
    scores, y = sample(rng, 5000)
    fit = fda.quantile_regression(curves_of(scores[:1000]), y[:1000], 0.99, slopes=1)
    assert 0.002 < np.mean(y[1000:] > fit.predict(curves_of(scores[1000:]))) < 0.025


def test_a_fixed_bandwidth_can_be_tuned(rng, x64):
    x = rng.uniform(-3, 3, 120)
    y = np.sin(2 * x) + rng.normal(0, 0.3, 120)

    def loss(bandwidth):
        return fda.expectile_regression(curves_of(x), y, bandwidth=bandwidth).cv_error

    oracles.assert_derivatives(loss, 1.5)
    assert fda.tune(loss, 1.5).loss <= 1.01 * min(loss(h) for h in np.linspace(0.3, 1.5, 25))


@pytest.mark.parametrize(
    ("regress", "options"),
    [
        (fda.expectile_regression, lambda h: {"bandwidth": h, "slopes": 2}),
        (fda.expectile_regression, lambda h: {"neighbours": 30, "metric": fda.DerivativeMetric(1)}),
        (fda.quantile_regression, lambda h: {"neighbours": 30, "metric": fda.PCAMetric(2)}),
    ],
)
def test_derivatives(rng, x64, regress, options):
    scores, y = sample(rng, 60)
    curves = curves_of(scores)

    def predicted(p):
        fit = regress(curves.with_values(p[0]), p[1], p[2], **options(p[3]))
        return fit.predict(curves[:4].with_values(p[4])).sum()

    values = scores @ BASIS + rng.normal(0, 0.05, (60, 13))
    oracles.assert_derivatives(predicted, (values, y, 0.9, 3.0, values[:4] + 0.1 * BASIS[0]))


def test_gradients_stay_finite_among_duplicates_of_low_rank(rng):
    x, y = np.repeat([-1.0, 1, 5], 20), rng.normal(size=60)

    def predicted(values, y):
        curves = Curves.from_grid(values, TIMES)
        return (
            fda.expectile_regression(curves, y, 0.9, neighbours=25, slopes=2)
            .predict(curves[:4])
            .sum()
        )

    by_values, by_y = jax.jit(jax.grad(predicted, (0, 1)))(x[:, None] * BASIS[0], y)
    assert np.isfinite(by_values).all()
    assert_allclose(by_y.sum(), 4, rtol=1e-4)


def test_automatic_fits_under_jit_and_vmap(rng):
    scores, y = sample(rng)
    sites = rng.integers(0, 3, (120, 2))

    def predicted(values, y):
        curves = Curves.from_grid(values, TIMES)
        return fda.expectile_regression(curves, y, 0.9, sites=sites, slopes=1).predict(
            curves[:8], sites=sites[:8]
        )

    responses = np.array([y + sites[:, 0], y**2 + sites.sum(1)])
    found = jax.jit(jax.vmap(predicted, (None, 0)))(scores @ BASIS, responses)
    assert_allclose(found, [predicted(scores @ BASIS, row) for row in responses], atol=2e-3)


def test_users_own_metric_and_locating_function(rng):
    scores, y = sample(rng)
    values, query = scores @ BASIS, 0.3 * BASIS[0]

    def supremum(a, b):
        return jnp.abs(a - b).max()

    fit = fda.expectile_regression(
        curves_of(scores), y, 0.8, neighbours=40, metric=supremum, locating=supremum
    )
    distances = np.abs(values - query).max(1)
    weights = np.maximum(1 - (distances / np.sort(distances)[39]) ** 2, 0)
    assert_allclose(
        fit.predict(curves_of([0.3])),
        oracles.local_expectile(distances, y, weights, 0.8),
        atol=1e-4,
    )


def test_curves_with_holes_or_their_own_times_are_aligned(rng):
    slopes, y = rng.normal(size=(2, 60))
    times = [np.r_[0, np.sort(rng.random(length)), 1] for length in rng.integers(3, 12, 60)]
    holes = np.where(
        (rng.random((60, 13)) < 0.3) & (TIMES % 1 > 0), np.nan, slopes[:, None] * TIMES
    )
    batches = [
        Curves.from_grid(slopes[:, None] * TIMES, TIMES),
        Curves.from_grid(holes, TIMES),
        Curves.from_lists([s * t for s, t in zip(slopes, times, strict=True)], times, max_gap=1),
    ]
    found = [
        fda.expectile_regression(a, y, 0.8, neighbours=20).predict(b)
        for a, b in zip(batches, batches[::-1], strict=True)
    ]
    assert_allclose(found[1:], [found[0]] * 2, atol=1e-4)


def test_missing_responses_and_empty_neighbourhoods(rng):
    scores, y = sample(rng)
    with pytest.warns(fda.JaxfdaWarning, match="Left out.*curve 0"):
        fit = fda.expectile_regression(curves_of(scores), np.r_[np.nan, y[1:]], bandwidth=2)
    with pytest.warns(fda.JaxfdaWarning, match="NaN for curve 1:"):
        found = fit.predict(curves_of([0, 99]))
    assert_allclose(
        found,
        [
            fda.expectile_regression(curves_of(scores[1:]), y[1:], bandwidth=2).predict(
                curves_of([0])
            )[0],
            np.nan,
        ],
        atol=1e-5,
    )
    with pytest.warns(fda.JaxfdaWarning, match="under half"):
        assert np.isnan(fit.predict(Curves.from_grid(BASIS[0], TIMES + 5)))
    levels = jax.vmap(
        lambda level: fda.expectile_regression(curves_of(scores), y, level, neighbours=40).predict(
            curves_of([0])
        )[0]
    )
    assert np.isnan(levels(jnp.array([0.5, 1.5]))).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 1}, "`level` must be strictly between 0 and 1"),
        ({"neighbours": 121}, "at most the number of usable training curves, 120"),
        ({"y": np.ones(119)}, "`y` must have one entry for each curve"),
        ({"y": np.full(120, np.inf)}, "`y` must be finite"),
        ({"neighbours": 5, "bandwidth": 1}, "not both"),
        ({"bandwidth": -1}, "`bandwidth` must be positive"),
        ({"sites": np.ones((3, 2))}, "`sites` must have a row for each"),
        ({"groups": np.ones(120)}, "at least two"),
    ],
)
def test_bad_input_names_its_cause(rng, options, message):
    scores, y = sample(rng)
    with pytest.raises(ValueError, match=message):
        fda.expectile_regression(curves_of(scores), **{"y": y} | options)


def test_tecator(data_folder):
    table = pd.read_csv(data_folder / "tecator.csv")
    spectra = Curves.from_grid(table.filter(like="x_"), np.linspace(850, 1050, 100))
    fit = fda.expectile_regression(
        spectra[:160], table.Fat[:160], metric=fda.DerivativeMetric(2), slopes=5
    )
    assert np.mean((fit.predict(spectra[160:]) - table.Fat[160:].to_numpy()) ** 2) < 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only arrays on the CPU are padded")
def test_similar_data_sets_compile_nothing_new(rng, compilations):
    def analyse(count, length):
        curves = Curves.from_grid(rng.normal(size=(count, length)))
        fda.expectile_regression(curves, rng.normal(size=count), 0.9, neighbours=[10, 15]).predict(
            curves[:5]
        )

    with compilations() as first:
        analyse(70, 50)
    with compilations() as later:
        analyse(75, 61)
    assert first and not later


@pytest.mark.parametrize("metric", [fda.PCAMetric(), fda.DerivativeMetric()])
def test_a_fit_measures_curves_as_its_metric_does(rng, x64, metric):
    values, y = rng.normal(size=(60, 21)).cumsum(1).cumsum(1), rng.normal(size=60)
    curves = Curves.from_grid(values + rng.normal(0, 0.5, values.shape))
    squared = np.asarray(metric.distances(curves)) ** 2
    kernel = np.maximum(1 - squared / np.sort(squared)[:, 19:20], 0)
    fit = fda.expectile_regression(curves, y, metric=metric, neighbours=20, slopes=0)
    assert_allclose(fit.predict(curves), kernel @ y / kernel.sum(1), atol=1e-9)


def test_a_users_metric_is_taken_as_it_stands_at_each_fit(rng):
    (scores, y), settings = sample(rng), {}

    def metric(a, b):
        return jnp.abs((a - b) @ settings["direction"])

    fits = []
    for direction in BASIS[:2]:
        settings["direction"] = direction / 12
        fits.append(
            fda.expectile_regression(curves_of(scores), y, metric=metric, bandwidth=0.5, slopes=0)
        )
    for fit, score in zip(fits, scores.T, strict=False):
        kernel = oracles.KERNELS["epanechnikov"]((score[:9, None] - score) / 0.5)
        assert_allclose(fit.predict(curves_of(scores[:9])), kernel @ y / kernel.sum(1), atol=1e-4)

"""Functional principal components, against the SVD, the oracle's predictions and real data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda._smoothing import decomposition, sparse

# Nearly every test has 160 curves at these times, so that few programs are compiled.
TIMES = np.linspace(0, 2, 48)
VARIANCES = np.array([4.0, 1.0])
COMPONENTS = np.array([np.sin(np.pi * TIMES), np.cos(np.pi * TIMES)])
MEAN = 3 * TIMES + np.sin(3 * TIMES)
NOISE = 0.25


@pytest.fixture(autouse=True)
def quick_to_compile(monkeypatch):
    """Each program runs too few times here to repay its optimisation."""
    monkeypatch.setattr(decomposition, "_LEAST_WORK", 0)


def simulate(rng, design, count=160):
    """Noisy readings, NaN where the design has none; and the true curves."""
    truth = MEAN + (rng.normal(size=(count, 2)) * np.sqrt(VARIANCES)) @ COMPONENTS
    ranks, index = rng.random(truth.shape).argsort(1), np.arange(len(TIMES))
    seen = {
        "holes": ranks >= 2,
        "sparse": ranks < rng.integers(1, 9, (count, 1)),
        "fragments": np.abs(index - rng.integers(0, len(TIMES), (count, 1))) < 12,
        "mixed": ranks < np.where(np.arange(count) % 4, 3, len(TIMES))[:, None],
    }[design]
    return np.where(seen, truth + np.sqrt(NOISE) * rng.normal(size=truth.shape), np.nan), truth


def on_grid(values, times=TIMES, **options):
    return fda.Curves.from_grid(values, times, max_gap=np.inf, **options)


def oracle(values):
    """Each curve's conditional expectation, given the true mean, covariance and noise."""
    covariance = COMPONENTS.T * VARIANCES @ COMPONENTS

    def predict(row):
        seen = ~np.isnan(row)
        among = covariance[np.ix_(seen, seen)] + NOISE * np.eye(seen.sum())
        return MEAN + covariance[:, seen] @ np.linalg.solve(among, (row - MEAN)[seen])

    return np.array([predict(row) for row in values])


def inner(first, second, times):
    return np.trapezoid(np.asarray(first)[:, None] * np.asarray(second)[None], times)


def assert_matches_svd(result, values, times, tolerance):
    """To a share of each component's own size, however small that is."""
    lengths, count = np.sqrt(np.trapezoid(np.eye(len(times)), times)), len(result.variances)
    left, singular, right = np.linalg.svd((values - values.mean(0)) * lengths, False)
    deviations = singular[:count] / np.sqrt(len(values) - 1)
    cosines = inner(result.components.values, right[:count] / lengths, times).diagonal()
    errors = np.asarray(result.scores) - (left * singular)[:, :count] * np.sign(cosines)
    assert_allclose(result.mean.values[0], values.mean(0), atol=1e-4 * deviations[0])
    assert_allclose(result.variances, deviations**2, tolerance)
    assert_allclose(np.abs(cosines), 1, tolerance)
    assert (errors.std(0) < tolerance * deviations).all()


@pytest.mark.parametrize("design", ["holes", "sparse", "fragments", "mixed"])
def test_known_components_are_found_and_predict_almost_as_well_as_the_oracle(rng, design):
    errors, variances = [], []
    for _ in range(6):
        values, truth = simulate(rng, design)
        result = fda.fpca(on_grid(values))
        times, found = result.mean.times, result.components.values[:2]
        assert_allclose(inner(found, found, times), np.eye(2), atol=1e-5)
        known = [np.interp(times, TIMES, row) for row in COMPONENTS]
        assert (np.abs(inner(found, known, times).diagonal()) > 0.95).all()
        assert (inner(found, [np.exp(times / 2)], times) > 0).all()
        fits = np.array([result.reconstruct(TIMES).values, oracle(values)])
        errors.append(np.mean((fits - truth) ** 2, (1, 2)))
        variances.append([*np.asarray(result.variances)[:2], float(result.noise)])
    # The standard error of a mean of 6 variances is 4.6% even if the curves are known.
    assert_allclose(np.mean(variances, 0), [*VARIANCES, NOISE], 0.15)
    ours, best = np.mean(errors, 0)
    assert ours < 1.5 * best


def test_curves_without_noise_match_the_svd_even_at_uneven_times(rng):
    times = np.sort(rng.uniform(0, 2, len(TIMES)))
    values = rng.normal(size=(160, 2)) @ [np.exp(times), 1e-2 * np.sin(4 * times)]
    holed = values.copy()
    holed[0, 20] = np.nan
    result = fda.fpca(on_grid(holed, times))
    assert len(result.variances) == 2
    assert_matches_svd(result, values, times, 1e-3)


def test_spectra_and_temperatures_match_the_svd_in_their_small_components(data_folder):
    spectra = pd.read_csv(data_folder / "tecator.csv").filter(like="x_").to_numpy()
    weather = pd.read_csv(data_folder / "canadian_weather_daily.csv")
    temperatures = weather.pivot(index="place", columns="day", values="Temperature.C").to_numpy()
    for values, tolerance in (spectra, 0.01), (temperatures, 0.05):
        result = fda.fpca(fda.Curves.from_grid(values), 8)
        assert_matches_svd(result, values, np.arange(values.shape[1]), tolerance)


def test_held_out_cd4_counts_are_predicted_as_well_as_by_fdapace(data_folder):
    table = pd.read_csv(data_folder / "cd4.csv").sort_values(["id", "month"])
    table["root"], people = np.sqrt(table.cd4), table.groupby("id")
    counts = people.month.transform("size")
    held = (counts >= 3) & (people.cumcount() == table.id % counts)
    curves = fda.Curves.from_frame(
        table[~held], id="id", time="month", value="root", max_gap=np.inf
    )
    fitted = fda.fpca(curves).reconstruct(np.unique(table.month)).to_frame()
    both = table[held].merge(fitted, left_on=["id", "month"], right_on=["id", "time"])
    assert len(both) == held.sum() and np.mean((both.root - both.value) ** 2) < 22.3


@pytest.mark.parametrize("design", ["holes", "sparse"])
def test_order_units_offsets_and_absent_readings_change_nothing(rng, design):
    values, order = simulate(rng, design)[0], rng.permutation(160)
    plain, seen = fda.fpca(on_grid(values)), ~np.isnan(values[order])
    seconds = 1.7e9 + 100 * TIMES
    changed = fda.fpca(
        fda.Curves.from_lists(
            [1e-6 * (row[mask] + 500) for row, mask in zip(values[order], seen, strict=True)],
            [seconds[mask] for mask in seen],
            max_gap=np.inf,
        )
    )
    assert_allclose(changed.variances, 1e-10 * plain.variances, 1e-3)
    assert_allclose(changed.noise, 1e-12 * plain.noise, 1e-3)
    assert_allclose(1e5 * changed.scores, plain.scores[order], atol=1e-3)
    assert_allclose(10 * changed.components.values, plain.components.values, atol=1e-3)
    assert_allclose(1e6 * changed.mean.values - 500, plain.mean.values, atol=1e-3)


def test_times_without_readings_change_nothing_and_empty_curves_have_no_scores(rng):
    values = simulate(rng, "mixed")[0][:, 1:-1]
    padded = np.pad(values[:150], ((0, 10), (1, 1)), constant_values=np.nan)
    with pytest.warns(fda.JaxfdaWarning, match="scores are NaN for curves 150, 151"):
        result = fda.fpca(on_grid(padded))
    plain = fda.fpca(on_grid(values[:150], TIMES[1:-1]))
    assert_allclose(result.scores[:150], plain.scores, atol=1e-4)
    assert np.isnan(result.reconstruct(5).values[150:]).all()


def test_the_number_of_components_is_chosen_alike_under_jit_and_vmap(rng):
    samples = np.stack([simulate(rng, design)[0] for design in ("sparse", "holes", "sparse")])
    samples[2, 1:] = np.nan

    def analyse(curves):
        result = fda.fpca(curves)
        return result.variances, result.reconstruct(TIMES).values

    curves = [on_grid(values) for values in samples]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *curves)
    variances, fitted = jax.jit(jax.vmap(analyse))(stacked)
    for k in range(2):
        plain = analyse(curves[k])
        assert len(plain[0]) == 2 and not variances[k, 2:].any()
        assert_allclose(variances[k, :2], plain[0], 1e-3)
        assert_allclose(fitted[k], plain[1], atol=1e-3)
    assert np.isnan(variances[2]).all() and np.isnan(fitted[2]).all()


@pytest.mark.parametrize("design", ["holes", "sparse"])
def test_a_steep_mean_hides_no_component(rng, design):
    values = simulate(rng, design)[0]
    plain, steep = (fda.fpca(on_grid(values + size * np.sin(2 * TIMES))) for size in (0, 1000))
    assert_allclose(steep.variances[:2], plain.variances[:2], 0.1)


def test_lone_readings_among_dense_curves_get_the_oracles_scores(rng):
    values = simulate(rng, "holes")[0]
    values[:8] = np.where(np.eye(8, len(TIMES), 20), 3.0, np.nan)
    fitted = fda.fpca(on_grid(values)).reconstruct()
    assert_allclose(fitted.times, TIMES)
    # The curves' own variance is 2.5, and their mean is known to about a 152nd of that.
    assert np.mean((fitted.values[:8] - oracle(values[:8])) ** 2) < 0.1


def test_one_late_reading_does_not_stretch_dense_curves_over_its_range(rng):
    values = simulate(rng, "holes")[0]
    values[1:, -1], values[0, -1] = np.nan, 0.0
    assert len(fda.fpca(on_grid(values, np.append(TIMES[:-1], 4.0))).mean.times) == sparse.GRID


def test_constant_curves_have_no_variance(rng):
    constant = fda.fpca(on_grid(1 + 0 * simulate(rng, "holes")[0]))
    assert not constant.variances.any() and (constant.reconstruct().values == 1).all()


@pytest.mark.parametrize("design", ["holes", "sparse"])
def test_gradients_match_finite_differences(rng, x64, design):
    values = simulate(rng, design, 24)[0]
    curves, direction = on_grid(values), rng.normal(size=values.shape)

    @jax.jit
    @jax.value_and_grad
    def summary(step):
        result = fda.fpca(curves.with_values(values + step * direction), 3)
        return result.variances[0] + result.noise + jnp.sin(result.reconstruct(7).values).sum()

    assert_allclose(summary(0.0)[1], (summary(1e-6)[0] - summary(-1e-6)[0]) / 2e-6, 1e-5)


def test_the_result_keeps_ids_and_dates_and_does_not_extrapolate(rng):
    days, ids = np.datetime64("2024-01-01") + np.arange(48), [f"p{k}" for k in range(160)]
    result = fda.fpca(on_grid(simulate(rng, "holes")[0], days, ids=ids))
    whole = result.reconstruct()
    assert whole.ids.tolist() == ids and whole.dated and result.mean.time_unit == "days"
    assert_allclose(
        whole.values, result.mean.values + result.scores @ result.components.values, 0, 1e-5
    )
    assert_allclose(result.reconstruct(2).values, whole.values[:, ::47], atol=1e-5)
    with pytest.warns(fda.JaxfdaWarning, match="NaN at time 19722.0 of `grid`"):
        some = result.reconstruct(["2024-01-03", "2023-12-31"])
    assert np.isnan(some.values[:, 0]).all()
    assert_allclose(some.values[:, 1], whole.values[:, 2], atol=1e-5)
    table = pickle.loads(pickle.dumps(result)).to_frame()
    assert list(table) == ["id", "score_1", "score_2"] and table.id.tolist() == ids
    assert_allclose(table.score_2, result.scores[:, 1])
    assert f"noise={result.noise:.4g}" in repr(result)


@pytest.mark.parametrize(
    ("values", "components", "cause"),
    [
        ([[1, 2, 3], [np.nan] * 3, [np.nan] * 3], None, "at least 2 curves"),
        ([[1, np.nan, np.nan]] * 3, None, "distinct times or more"),
        (np.where(np.eye(3), 1, np.nan), None, "No curve .* cannot be told from noise"),
        (np.eye(3), 3, "at most 2 for 3 curves"),
        (np.eye(5, 3), 4, "at most 3 for a grid of 3 times"),
        (np.eye(3), 0, "at least 1"),
    ],
)
def test_errors_name_their_cause(values, components, cause):
    with pytest.raises(ValueError, match=cause):
        fda.fpca(fda.Curves.from_grid(values), components)

"""Effects and survey designs, against dense matrix formulas, SciPy and R's survey."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxfda as fda
from jaxfda import Exceedance
from jaxfda._math.student import critical_value, two_sided_tail

KEY = jax.random.key(0)


def points(y):
    """Curves that each stay at one value, so that every quantile is that value."""
    return Exceedance.from_quantiles(y[:, None])


def sandwich(design, y, weights, groups):
    """Coefficients, standard errors and Satterthwaite's degrees, from n × n matrices."""
    shares = np.linalg.solve(design.T @ (design * weights[:, None]), design.T * weights)
    residual_maker, found = np.eye(len(y)) - design @ shares, []
    for row in shares:
        own = (groups == np.unique(groups)[:, None]) * row
        scores = own @ residual_maker
        scores *= np.sqrt((own**2).sum(1) / (scores**2).sum(1))[:, None]
        gram = scores @ scores.T
        found.append([row @ y, np.linalg.norm(scores @ y), np.trace(gram) ** 2 / (gram**2).sum()])
    return np.transpose(found)


@given(st.floats(1, 1e6), st.floats(0.01, 30))
def test_students_t_is_scipys(degrees, t):
    tail = 2 * stats.t.sf(t, degrees)
    assert_allclose(jax.jit(two_sided_tail)(t, degrees), tail, rtol=2e-4, atol=1e-36)
    if tail > 1e-12:
        assert_allclose(jax.jit(critical_value)(tail, degrees), t, rtol=2e-4)


@given(st.integers(0, 2**16), st.booleans(), st.booleans())
def test_effects_are_the_cluster_sandwich(seed, grouped, weighted):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(48, 2)) * [30, 1] + [1950, 0], rng.standard_t(4, 48)
    groups = rng.permutation(48) % 14 if grouped else np.arange(48)
    weights = rng.exponential(size=48) + 0.1 if weighted else np.ones(48)
    fit = fda.global_frechet(x, points(y), groups=groups, weights=weights)
    found = fda.effects(fit, KEY, levels=0.5, confidence=0.9)
    estimate, error, degrees = sandwich(np.c_[np.ones(48), x], y, weights, groups)
    assert found.terms == ("Intercept", "x0", "x1")
    assert_allclose(found.estimate[:, 0] / error, estimate / error, atol=1e-4)
    assert_allclose([found.standard_error[:, 0], found.degrees[:, 0]], [error, degrees], 1e-3)
    assert_allclose((found.upper - found.estimate)[:, 0], stats.t.ppf(0.95, degrees) * error, 1e-3)
    assert_allclose(found.p_value[:, 0], 2 * stats.t.sf(abs(estimate / error), degrees), 2e-3)


def test_two_samples_get_welchs_error_and_a_table(rng):
    table = pd.DataFrame({"diet": pd.Categorical(["b"] * 12 + ["a"] * 30, ["b", "a"])})
    days = rng.normal(size=(42, 24)) + rng.normal(size=(42, 1))
    found = fda.effects(
        fda.global_frechet(table, Exceedance.from_samples(days)), KEY, thresholds=[0, 0.9, 99]
    )
    hours = pd.Series((days >= 0.9).sum(1)).groupby(table.diet, observed=True)
    row = found.to_frame().set_index(["term", "threshold"]).loc["diet[T.a]", 0.9]
    assert_allclose(row.estimate, hours.mean().diff()["a"], 1e-5)
    assert_allclose(row.standard_error, np.hypot(*hours.sem()), 1e-5)
    assert found.p_value[1, 2] == 1 and found.upper[1, 2] == 0
    assert f"{row.estimate:.4g}" in repr(pickle.loads(pickle.dumps(found)))
    assert isinstance(found.to_frame(backend="polars"), pl.DataFrame)


def test_simultaneous_intervals_lie_between_pointwise_and_sidaks(rng):
    x, noise = rng.normal(size=300), rng.normal(size=(300, 4))
    for spread, tests in [(noise, 4), (noise[:, :1], 1)]:
        fit = fda.global_frechet(x, Exceedance.from_quantiles(spread + 20 * np.arange(4)))
        alone, joint = (
            fda.effects(fit, KEY, levels=fit.levels, simultaneous=s) for s in (False, True)
        )
        t = stats.t.isf((1 - 0.95 ** (1 / tests)) / 2, joint.degrees)
        assert_allclose(joint.upper - joint.estimate, t * joint.standard_error, 0.02)
        assert_allclose(joint.p_value, 1 - (1 - alone.p_value) ** tests, atol=0.03)


def test_effects_transform_and_differentiate(rng, x64):
    x, y, weights = rng.normal(size=(3, 32))

    def upper(p):
        fit = fda.global_frechet(p["x"], points(p["y"]), weights=jnp.exp(p["weights"]))
        return fda.effects(fit, KEY, levels=0.5).upper[1, 0]

    oracles.assert_derivatives(upper, {"x": x, "y": y, "weights": weights})
    both = jax.vmap(lambda y: upper({"x": x, "y": y, "weights": weights}))(np.stack([y, 2 * y]))
    assert_allclose(both[1], 2 * both[0])


def test_a_slope_within_clusters_needs_no_variation_between_them(rng):
    table = pd.DataFrame({"x": rng.normal(size=60), "site": np.repeat(list("abcdefghij"), 6)})
    y = rng.normal(size=60)
    fit = fda.global_frechet(table, points(y), groups="site", formula="x + site")
    with pytest.warns(fda.JaxfdaWarning, match="infinite for terms 'Intercept', 'site"):
        found = fda.effects(fit, KEY, levels=0.5)
    design = np.c_[table.x, pd.get_dummies(table.site)].astype(float)
    with np.errstate(all="ignore"):
        expected = sandwich(design, y, np.ones(60), table.site.factorize()[0])[1, 0]
    assert_allclose(found.standard_error[1], expected, 1e-4)


def test_what_effects_cannot_say(rng):
    x, laws = rng.normal(size=40), points(rng.normal(size=40))
    with pytest.raises(TypeError, match="local fit has no coefficients"):
        fda.effects(fda.local_frechet(x, laws, 1.0), KEY)
    with pytest.raises(ValueError, match="not both"):
        fda.effects(fda.global_frechet(x, laws), KEY, thresholds=0, levels=0.5)
    with pytest.raises(ValueError, match="`levels` must be from 0 to 1"):
        fda.effects(fda.global_frechet(x, laws), KEY, levels=90)
    with pytest.raises(ValueError, match="too few clusters"):
        fda.effects(fda.global_frechet(x, laws, groups=np.arange(40) % 2), KEY)
    with pytest.raises(ValueError, match="too few clusters"):
        fda.frechet_test(fda.global_frechet(x, laws, groups=np.zeros(40)), KEY)
    with pytest.raises(ValueError, match="too few clusters: 4 in 4 strata"):
        fda.global_frechet(x, laws, strata=np.arange(40) % 4, groups=np.ones(40))
    with pytest.raises(ValueError, match="`strata` is missing"):
        fda.global_frechet(x, laws, strata=[None] + ["a"] * 39)
    with pytest.warns(fda.JaxfdaWarning, match="'North', 'north', which are kept apart"):
        fda.global_frechet(x, laws, strata=["North"] + ["north"] * 39)
    with pytest.warns(fda.JaxfdaWarning, match=r"infinite for term 'x\[T.rare\]'"):
        found = fda.effects(fda.global_frechet(["rare"] + ["common"] * 39, laws), KEY)
    assert np.isinf(found.upper[1]).all() and np.isfinite(found.upper[0]).all()


@pytest.fixture
def survey(rng):
    """Strata of one, two and three clusters, which each stratum numbers from 0."""
    sizes = [1, *[2] * 12, *[3] * 6]
    table = pd.DataFrame(
        [(f"s{h}", c) for h, size in enumerate(sizes) for c in range(size) for _ in range(4)],
        columns=["stratum", "cluster"],
    )
    table["x"], table["weight"] = rng.normal(size=172), rng.uniform(1, 3, 172)
    level = table.groupby("stratum").ngroup() + np.repeat(rng.normal(size=43), 4)
    return table, (level + rng.normal(size=172)).to_numpy()


def test_a_survey_is_linearised_within_its_strata(survey, rng):
    table, y = survey
    design, w = np.c_[np.ones(172), table.x], table.weight.to_numpy()
    shares = np.linalg.solve(design.T @ (design * w[:, None]), design.T * w)
    scores = pd.DataFrame((shares * (y - design @ shares @ y)).T)
    totals = scores.groupby([table.stratum, table.cluster]).sum()
    parts = totals.groupby("stratum").apply(
        lambda s: s.var() * len(s) if len(s) > 1 else s.sum() ** 2
    )

    def infer(rows):
        options = {"weights": "weight", "groups": "cluster", "strata": "stratum"}
        fit = fda.global_frechet(table.iloc[rows], points(y[rows]), **options)
        band = fda.bootstrap_band(fit, lambda f: f.predict(0).quantile(0.5), KEY, replicates=3999)
        return fda.effects(fit, KEY, levels=0.5), band, fda.frechet_test(fit, KEY)

    found, band, test = results = infer(np.arange(172))
    assert_allclose(found.standard_error[:, 0], np.sqrt(parts.sum()), 1e-4)
    assert (found.degrees == 43 - 19).all()
    assert_allclose(band.upper - band.estimate, (found.upper - found.estimate)[0], 0.06)
    assert_allclose(test.p_value, found.p_value[1, 0], atol=0.04)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-3), infer(rng.permutation(172)), results)


def test_nhanes_agrees_with_r_survey(data_folder, reference):
    counts = pd.read_csv(data_folder / "nhanes_week_counts.csv.gz")
    people, expected = pd.read_csv(data_folder / "nhanes_week_people.csv"), reference("survey")
    days = Exceedance.from_samples(counts.filter(like="min_"), ids=counts[["SEQN", "day"]])
    design = {"weights": "WTMEC2YR", "groups": "SDMVPSU", "strata": "SDMVSTRA"}
    fit = fda.global_frechet(people, days, formula=expected["formula"], **design)
    found = fda.effects(fit, KEY, thresholds=expected["threshold"])
    assert_allclose(found.estimate[:, 0], expected["estimate"], 1e-4)
    assert_allclose(found.standard_error[:, 0], expected["standard_error"], 1e-4)
    assert (found.degrees == expected["degrees"]).all()


def test_results_print_their_numbers():
    data = fda.datasets.fort_collins()
    fit = fda.global_frechet(pd.Series(data.year, name="year"), fda.exceedance(data.average))
    band = fda.bootstrap_band(fit, lambda fit: {"hot": fit.predict([1900]).time_above(70)}, KEY)
    assert band.to_frame().entry.tolist() == ["['hot'][0]"]
    assert f"{band.upper['hot'][0]:.4g}" in repr(band)
    assert repr(fit) == f"GlobalFrechetFit(100 curves, covariate 'year', R² {fit.r_squared:.3f})"
    assert "p_value=0.0005" in repr(fda.frechet_test(fit, KEY))
    assert repr(fda.tune(lambda h: 4 / h + h, 1.0)).startswith("Tuned(value=2.0")
    stacked = jax.tree.map(lambda x: jnp.stack([x, x]), fda.frechet_test(fit, KEY))
    assert "0.0005" in repr(stacked)

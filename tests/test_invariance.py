"""No result depends on the order of rows, on batch mates, on padding, or on `jit`.

Seventeen or so curves are padded in a plain call and not under `jit`, so that compares both.
"""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves

pytestmark = pytest.mark.filterwarnings("ignore::jaxfda.JaxfdaWarning")
KEY, U, AT = jax.random.key(0), np.array([-0.5, 0.4]), np.array([0.3, 0.6])
NEW = Curves.from_grid(np.random.default_rng(1).normal(size=(3, 21)))


class Data(NamedTuple):
    values: np.ndarray
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    built: Curves | None = None

    @staticmethod
    def draw(seed, count=35):
        rng = np.random.default_rng(seed)
        x = rng.random(count)
        values = np.sin(np.arange(21) / 3 + 5 * x[:, None]) + rng.normal(0, 0.4, (count, 21))
        holes = np.where(rng.random(values.shape) < 0.1, np.nan, values)
        return Data(holes, x, values[:, 5] + rng.normal(0, 0.3, count), rng.uniform(1, 2, count))

    def rows(self, index):
        return Data(*(column[index] for column in self[:-1]))

    @property
    def curves(self):
        return Curves.from_grid(self.values) if self.built is None else self.built

    @property
    def laws(self):
        return fda.exceedance(self.curves)

    def fit(self):
        return fda.global_frechet(self.x, self.laws, weights=self.weights)


def questions(laws):
    return laws.time_above(U), laws.quantile(AT), laws.force_of_centrality(U), laws.duration


def band(fit, statistic):
    found = fda.bootstrap_band(fit, statistic, KEY, replicates=39)
    return found.lower, found.upper


FOR_EACH_CURVE = {
    "smooth": lambda d: fda.smooth(d.curves, 4.0, grid=9).values,
    "lines": lambda d: questions(d.laws),
    "steps": lambda d: questions(fda.exceedance(d.curves, interpolation="step")),
    "risk": lambda d: (d.laws.mean(), d.laws.expectile(AT), d.laws.expected_shortfall(AT)),
    "soft": lambda d: questions(fda.soft_exceedance(d.curves, 0.2)),
    "samples": lambda d: questions(fda.Exceedance.from_samples(d.values)),
    "events": lambda d: (fda.spells(d.curves, U), fda.joint_exceedance([d.curves] * 2, U)),
    "distances": lambda d: (
        fda.wasserstein(d.laws, fda.exceedance(NEW[0])),
        fda.conformal_band(d.laws, 0.1, U),
    ),
    "projection": lambda d: fda.project_monotone(jnp.nan_to_num(d.values)),
}
FOR_THE_SAMPLE = {
    "loo error": lambda d: fda.loo_error(d.curves, 4.0),
    "mean": lambda d: questions(fda.frechet_mean(d.laws, d.weights)),
    "global": lambda d: (
        questions(d.fit().predict(AT)),
        d.fit().expected_time_above(AT, U),
        d.fit().r_squared,
        fda.conformal_radius(d.fit(), d.x, d.laws),
    ),
    "inference": lambda d: (
        band(d.fit(), lambda fit: fit.expected_survival(AT, U)),
        fda.frechet_test(fda.global_frechet(d.weights, d.laws), KEY, replicates=99),
    ),
    "local": lambda d: fda.local_frechet(d.x, d.laws, 0.3).predict(AT).quantile(AT),
    "expectile": lambda d: fda.expectile(d.y, AT, weights=d.weights),
    "trend": lambda d: fda.spatial_trend(d.x, d.y, weights=d.weights).cv_error,
    "expectile fit": lambda d: band(
        fda.expectile_regression(d.curves, d.y, 0.8, neighbours=20), lambda fit: fit.predict(NEW)
    ),
    "quantile fit": lambda d: fda.quantile_regression(
        d.curves, d.y, 0.8, weights=d.weights, slopes=1
    ).predict(NEW),
    "automatic fit": lambda d: fda.quantile_regression(
        d.curves, d.y, 0.8, weights=d.weights, covariates=d.x, censored=d.weights > 1.8
    ).predict(NEW, covariates=np.full(3, 0.5)),
}
ESTIMATORS = FOR_EACH_CURVE | FOR_THE_SAMPLE


def assert_same(a, b):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=2e-4, atol=2e-4), a, b)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_row_order_batch_mates_and_jit(name):
    estimate, compiled = ESTIMATORS[name], jax.jit(ESTIMATORS[name])

    @settings(max_examples=8)
    @given(st.integers(0, 2**32))
    def check(seed):
        data, order = Data.draw(seed), np.random.default_rng(seed).permutation(35)
        found = estimate(data)
        # Finding gaps under `jit` is slow to compile, and `test_clocks` covers it.
        assert_same(compiled(data._replace(built=data.curves)), found)
        if name in FOR_THE_SAMPLE:
            return assert_same(estimate(data.rows(order)), found)
        data.values[order[-1]] *= 1e9
        for rows in (order[:-1], order[:1]):
            assert_same(
                estimate(data.rows(rows)), jax.tree.map(lambda x, k=rows: np.asarray(x)[k], found)
            )
        assert_same(*jax.tree.map(lambda x: np.asarray(x)[order[:-1]], (estimate(data), found)))

    check()


def test_chosen_bandwidths_and_denoise_do_not_depend_on_row_order(rng):
    data, order = Data.draw(0), rng.permutation(35)
    for choose in (
        lambda d: fda.select_bandwidth(d.curves).value,
        lambda d: fda.local_frechet(d.x, d.laws).bandwidth,
    ):
        assert_allclose(choose(data.rows(order)), choose(data), rtol=5e-3)
    assert_allclose(
        fda.denoise(data.rows(order).curves).values,
        fda.denoise(data.curves).values[order],
        atol=1e-3,
    )


def test_searches_that_score_only_some_rows_score_the_same_ones(rng, x64):
    data, order = Data.draw(0, 2100), rng.permutation(2100)

    def error(d, rows=np.s_[:]):
        return fda.expectile_regression(
            Curves.from_grid(np.nan_to_num(d.values[rows])), d.y[rows], neighbours=9
        ).cv_error

    assert_allclose(
        [error(data, order), jax.jit(lambda y: error(data._replace(y=y)))(data.y)],
        error(data),
        rtol=1e-9,
    )


def test_padding_never_shows():
    data = Data.draw(0)
    tail = fda.expectile_regression(data.curves, data.y, 0.8, neighbours=20)
    assert data.fit().leverage().shape == (35,)
    for fit in (data.fit(), tail):
        assert (
            fit.weights.shape == fit.groups.shape == fit.reweighted(data.x).weights.shape == (35,)
        )
    weighted = fda.expectile_regression(data.curves, data.y, 0.8, neighbours=20, weights=data.x)
    assert_same(tail.reweighted(data.x).predict(NEW), weighted.predict(NEW))


def test_every_fit_pickles():
    data, scale = Data.draw(0), np.linspace(1, 2, 21)
    table = pd.DataFrame({"x": data.x, "kind": np.resize(["a", "b"], 35)})
    own = {"metric": lambda a, b: jnp.abs(scale * (a - b)).sum(), "optimizer": optax.adam(0.1)}
    for fit, ask in [
        (
            fda.global_frechet(table, data.laws, formula="bs(x, df=3) + kind:I(x > x.mean())"),
            lambda fit: fit.expected_time_above(table, U),
        ),
        (fda.local_frechet(data.x, data.laws), lambda fit: fit.predict(AT).quantile(AT)),
        (fda.spatial_trend(data.x, data.y, weights=data.weights), lambda fit: fit.predict(AT)),
        (
            fda.quantile_regression(data.curves, data.y, 0.8, weights=data.weights),
            lambda fit: fit.predict(NEW),
        ),
        (
            fda.expectile_regression(data.curves, data.y, neighbours=20, **own),
            lambda fit: fit.predict(NEW),
        ),
    ]:
        assert_array_equal(ask(pickle.loads(pickle.dumps(fit))), ask(fit))


def test_the_library_runs_with_jit_disabled():
    def analyse():
        laws = fda.exceedance(fda.smooth(NEW, 4.0))
        return laws.time_above(U), fda.monte_carlo(jax.random.normal, KEY, 3)

    with jax.disable_jit():
        found = analyse()
    assert_same(found, analyse())

"""Distributions from tables of occupation times, which may stop short at either end."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Exceedance

KEY = jax.random.key(0)
UNKNOWN = pytest.mark.filterwarnings("ignore:Part of the answer is unknown")


@given(st.integers(0, 2**16))
def test_a_table_is_read_back_and_joined_by_lines(seed):
    rng = np.random.default_rng(seed)
    thresholds, order = np.cumsum(rng.uniform(0.1, 5, 8)), rng.permutation(8)
    shares = -np.sort(-rng.integers(0, 11, (3, 8)) / 10)
    table = Exceedance.from_survival(shares[:, order], thresholds[order], duration=[1, 7, 24])
    u = np.r_[thresholds, rng.uniform(*thresholds[[0, -1]], 8)]
    expected = np.array([np.interp(u, thresholds, row) for row in shares])
    assert_allclose(table.time_above(u), expected * [[1], [7], [24]], atol=3e-4)
    assert_allclose(table.time_between(*u[[0, 7]]) / table.duration, np.ptp(shares, 1), atol=1e-5)


def test_a_whole_table_is_an_ordinary_distribution():
    table = Exceedance.from_survival([[1, 0.5, 0], [1, 1, 0]], [0, 2, 4])
    assert_allclose(table.mean(), [2, 3])
    assert_allclose(table.quantile([0, 0.25, 1]), [[0, 1, 4], [2, 2.5, 4]])
    assert_allclose(table.survival([-1, 9]), [[1, 0]] * 2)
    assert_allclose(fda.wasserstein(table[0], table[1]), (4 / 3) ** 0.5, 1e-5)
    assert_allclose(fda.pool(table, [0, 0]).survival(2), 0.75)


@UNKNOWN
def test_what_lies_outside_a_table_is_unknown():
    table, nan = Exceedance.from_survival([[1, 0.5, 0.1], [0.6, 0.5, 0]], [0, 2, 4]), np.nan
    with pytest.warns(fda.JaxfdaWarning, match="unknown, and so NaN, for curve 0: .* outside"):
        assert_allclose(table.survival(5), [nan, 0])
    assert_allclose(table.survival([-1, 0, np.inf]), [[1, 1, 0], [nan, 0.6, 0]])
    assert_allclose(table.quantile([0.25, 0.9, 0.95]), [[1, 4, nan], [nan, 3.6, 3.8]], 1e-5)
    assert_allclose(table.expected_shortfall(0.5), [nan, 3], 1e-5)
    assert_allclose(table.density([1, 3.9], 0.2), [[0.25, nan], [0.05, 0.25]], 1e-4)
    assert np.isnan([table.mean(), table.expectile(0.9)]).all()
    assert_allclose(table.clipped().mean(), [2.1, 1.6], 1e-5)
    for call in (fda.frechet_mean, fda.pairwise_wasserstein):
        with pytest.raises(ValueError, match=r"unknown outside .* curves 0, 1.*clipped"):
            call(table)
    assert np.isnan(jax.jit(fda.wasserstein)(table, table)).all()


@UNKNOWN
def test_a_fit_to_a_short_table_agrees_with_the_whole_one_or_says_nothing(rng):
    x, thresholds = rng.random(60), np.arange(11.0)
    shares = np.maximum(1 - thresholds / (5 + 3 * x + 2 * rng.random(60))[:, None], 0)
    whole, short = (
        fda.global_frechet(x, Exceedance.from_survival(shares[:, :k], thresholds[:k]))
        for k in (11, 6)
    )
    for ask in (
        lambda fit: fit.predict([0.2, 0.8]).quantile([0.1, 0.45, 0.9]),
        lambda fit: fit.predict([0.2, 0.8]).survival([1, 2.5, 6]),
        lambda fit: fit.expected_survival([0.2, 0.8], [5, 1, 6]),
        lambda fit: fda.effects(fit, KEY, thresholds=[1, 5, 6]).upper,
    ):
        assert_allclose(ask(short)[:, :2], ask(whole)[:, :2], atol=1e-4)
        assert np.isnan(ask(short)[:, 2]).all()


def test_bad_tables_are_refused():
    for shares, thresholds, message in [
        ([100, 50], [0, 1], "percentages by 100"),
        ([0.2, 0.9], [0, 1], "must not rise"),
        ([1, 0.5], [1, 1], "must all differ"),
        ([1, 0.5], [0, 1, 2], "one entry for each column"),
    ]:
        with pytest.raises(ValueError, match=message):
            Exceedance.from_survival(shares, thresholds)


def test_age_matters_in_chang_and_mckeagues_table(data_folder):
    table = pd.read_csv(data_folder / "nhanes_occupation_time.csv.gz")
    batch = Exceedance.from_survival(table.filter(like="above_"), np.arange(500))
    fit = fda.global_frechet(table[["age"]], batch)
    means = table.groupby("age")[["above_100", "above_499"]].mean()
    found = fda.effects(fit, KEY, thresholds=[100, 499])
    assert_allclose(found.estimate, [means.iloc[0], means.diff().iloc[1]], 1e-4)
    assert fda.frechet_test(fit, KEY).p_value < 0.001

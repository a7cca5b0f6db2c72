"""Tail fits on covariates, on several curves and on distributions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 200, 8)).cumsum(2)
TABLE = pd.DataFrame({"dose": RNG.normal(size=200), "arm": RNG.choice(["a", "b", "c"], 200)})
TREND = (X[:, -1] + 2 * TABLE.dose + 3 * (TABLE.arm == "b")).to_numpy()
Y = TREND + RNG.normal(0, 0.3, 200)
BOTH = pytest.mark.parametrize("options", [{}, {"slopes": 8, "neighbours": 150}])


@BOTH
def test_covariates_count_whatever_their_units(options):
    def predicted(table):
        fit = fda.expectile_regression(X[:180], Y[:180], covariates=table[:180], **options)
        return fit.predict(X[180:], covariates=table[180:])

    found = predicted(TABLE)
    assert np.abs(found - TREND[180:]).mean() < 0.15
    assert_allclose(predicted(TABLE.assign(dose=1e6 * TABLE.dose + 2e7)), found, atol=4e-3)
    assert_allclose(predicted(pl.DataFrame(TABLE.to_dict("list"))), found, atol=1e-6)


def test_the_papers_fit_on_a_curve_and_a_covariate_is_a_kernel_on_both():
    level, dose = X[:, 0], TABLE.dose.to_numpy()
    curves = np.outer(level, np.ones(4))
    fit = fda.expectile_regression(curves, Y, 0.8, covariates=1e3 * dose, bandwidth=1.5, slopes=0)
    squared = (level - level[0]) ** 2 / level.var() + (dose - dose[0]) ** 2 / dose.var()
    expected = fda.expectile(Y, 0.8, weights=np.maximum(1 - squared / 1.5**2, 0))
    assert_allclose(fit.predict(curves[:1], covariates=1e3 * dose[:1]), expected, rtol=1e-4)


def test_the_papers_fit_weighs_by_kaplan_meier():
    x, y = np.array([[0.0, 0]] * 5), np.array([1.0, 2, 2, 3, 5])
    fit = fda.expectile_regression(x, y, 0.5, censored=[0, 1, 0, 1, 0], bandwidth=1, slopes=0)
    assert_allclose(fit.predict(x[:1]), (1 + 2 + 3 * 5) / 5, rtol=1e-6)
    # Without the second row the curve falls by a quarter at 1 and at 2.
    assert_allclose(fit.reweighted([1, 0, 1, 1, 1]).predict(x[:1]), (1 + 2 + 2 * 5) / 4, rtol=1e-6)


@BOTH
def test_several_sets_pair_by_id_and_a_distribution_is_one(options):
    options, ids = options and options | {"slopes": 4}, np.array([f"day {k}" for k in range(200)])
    y = X[:, -1] + Z.mean(1)

    def predicted(rows, unit):
        laws = fda.Exceedance.from_samples(unit * Z[rows], ids=ids[rows])
        sets = [Curves.from_grid(X, ids=ids), laws]
        return fda.expectile_regression(sets, y, **options).predict(sets)

    found = predicted(np.arange(200), 1)
    assert np.abs(found - y).mean() < 0.5 < np.abs(Z.mean(1)).mean() / 2
    assert_allclose(predicted(RNG.permutation(200), 1e4), found, atol=1e-2)


def test_tables_pair_by_label_and_hold_weights_groups_and_censoring():
    ids = pd.Index(np.arange(200) + 1000, name="id")
    wide = pd.DataFrame(X, ids, list("abcdefgh"))
    table = TABLE.assign(id=ids, w=RNG.uniform(1, 2, 200), g=ids // 2, lost=ids % 9 == 0)
    named = {"weights": "w", "groups": "g", "censored": "lost"}
    arrays = {key: table[name].to_numpy() for key, name in named.items()}
    plain = fda.expectile_regression(X, Y, covariates=TABLE, neighbours=90, **arrays)
    fit = fda.expectile_regression(
        wide, pd.Series(Y, ids)[::-1], covariates=table[::-1], neighbours=90, **named
    )
    found = fit.predict(wide.iloc[:9, ::-1], covariates=table.sample(frac=1, random_state=0))
    assert_allclose(found, plain.predict(X[:9], covariates=TABLE[:9]), atol=1e-4)


def test_a_category_that_no_neighbour_shares_has_no_slope():
    for count in range(33, 41):
        rare = (np.arange(count) == 0) * 1.0
        options = {"covariates": rare, "censored": rare, "neighbours": 25}
        fit = fda.expectile_regression(X[:count], Y[:count], **options)
        assert abs(fit.predict(X[:1], covariates=[1])[0]) < np.abs(Y).max()


def test_a_formula_makes_its_terms():
    y, options = TABLE.dose**2, {"covariates": TABLE, "neighbours": 150}
    fit = fda.expectile_regression(X, y, formula="I(dose ** 2)", **options)
    assert_allclose(fit.predict(X[:2], covariates=pd.DataFrame({"dose": [-1, 2]})), [1, 4], 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": TABLE[:9]}, "`covariates` must have a row for each of the 200"),
        ({"covariates": np.ones(9)}, "`covariates` must have a row for each of the 200"),
        ({"covariates": TABLE.assign(dose=np.nan)}, "'dose' of `covariates` is missing"),
        ({"formula": "dose"}, "`formula` needs `covariates`"),
        ({"censored": np.ones(200, bool)}, "Every response is `censored`"),
        ({"censored": np.arange(200)}, "`censored` must be true or false"),
        ({"censored": [True]}, "`censored` must have one entry for each curve"),
        ({"curves": [X, Z[:9]]}, r"equally large, but hold \[200, 9\]"),
        ({"curves": X[:, 0]}, "a curve in each row"),
        ({"curves": np.where(X > 5, np.inf, X)}, "`curves` is infinite"),
        ({"curves": [X, Z], "metric": lambda a, b: (a - b).sum()}, "compares single curves"),
        ({"covariates": np.ones((200, 961))}, "limit of 1,024"),
        ({"covariates": Z, "slopes": 5}, "need 13 slopes"),
    ],
)
def test_bad_training_data_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fda.quantile_regression(**{"curves": X, "y": Y} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": None}, "needs the new curves' too"),
        ({"covariates": TABLE[:2]}, "`covariates` must have a row for each of the 3"),
        ({"covariates": TABLE[:3].assign(arm="d")}, "'d'"),
        ({"covariates": TABLE[:3].drop(columns="dose")}, "'dose'"),
        ({"curves": X[:3, :7]}, "8 readings in each row"),
        ({"curves": [X[:3], Z[:3]]}, "as in the fit, 1, but holds 2"),
        ({"curves": fda.Exceedance.from_samples(X[:3])}, "`Curves` or an array, as in the fit"),
    ],
)
def test_mismatched_new_data_name_their_cause(options, message):
    fit = fda.expectile_regression(X, Y, covariates=TABLE, neighbours=90)
    with pytest.raises((ValueError, TypeError), match=message):
        fit.predict(**{"curves": X[:3], "covariates": TABLE[:3]} | options)

"""Covariate selection, against R's fastfrechet and a general-purpose optimiser."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxfda as fda
from jaxfda import Exceedance

SHAPE = np.linspace(-1, 1, 6)


def laws(means, spreads=1.0):
    return Exceedance.from_quantiles(means[:, None] + jnp.reshape(spreads, (-1, 1)) * SHAPE[None])


def test_allowances_agree_with_fastfrechet(reference, tolerance):
    data = reference("selection")
    batch = Exceedance.from_quantiles(data["quantiles"])
    found = fda.select_covariates(np.array(data["x"]), batch, totals=data["tau"][::-1])
    assert_allclose(found.allowances[::-1], data["allowances"], atol=10 * tolerance)
    assert found.converged.all()


def test_the_projection_counts_and_derivatives_are_the_minimisers(rng, x64):
    x = rng.normal(size=(32, 3))
    quantiles = np.exp(x[:, :1] + x[:, 1:2]) * SHAPE + 0.6 * x[:, 2:] + rng.normal(size=(32, 1))
    z, mean = (x - x.mean(0)) / x.std(0), quantiles.mean(0)

    def best(project):
        def loss(allowances):
            fitted = mean + z @ np.linalg.solve(z.T @ z + np.diag(32 / allowances), z.T @ quantiles)
            return np.mean((project(fitted) - quantiles) ** 2)

        total = optimize.LinearConstraint(np.ones(3), 4, 4)
        options = {"bounds": [(1e-9, 4)] * 3, "constraints": total, "tol": 1e-14}
        return optimize.minimize(loss, np.ones(3), **options).x

    def allowances(x, total=4.0):
        batch = Exceedance.from_quantiles(quantiles)
        return fda.select_covariates(x, batch, totals=total).allowances[0]

    assert abs(best(oracles.isotonic) - best(lambda fitted: fitted)).max() > 0.02
    assert_allclose(allowances(x), best(oracles.isotonic), atol=1e-4)
    step = rng.normal(size=x.shape)
    value, slope = jax.jvp(allowances, (x, 4.0), (step, 1.0))
    ahead, behind = (allowances(x + h * step, 4 + h) for h in (1e-4, -1e-4))
    assert_allclose(value, allowances(x), atol=1e-7)
    assert_allclose(slope, (ahead - behind) / 2e-4, atol=2e-3)


def test_more_covariates_than_curves_in_any_order_and_units(rng):
    x = rng.normal(size=(48, 64))
    means = 2 * x[:, 7] - 2 * x[:, 40] + rng.normal(size=48)
    found = fda.select_covariates(x, laws(means))
    chosen = found.selected
    assert {7, 40} <= set(chosen) and len(chosen) <= 5
    assert_allclose(found.allowances.sum(1), found.totals, 1e-5)
    slopes = np.linalg.lstsq(np.c_[np.ones(48), x[:, chosen]], means)[0]
    assert_allclose(found.fit.predict(np.ones(len(chosen))).mean(), slopes.sum(), atol=1e-4)
    assert str(chosen) in repr(pickle.loads(pickle.dumps(found)))

    rows, units = rng.permutation(48), 10 ** rng.uniform(-6, 6, 64)
    again = fda.select_covariates(((x + 100) * units)[rows, ::-1], laws(means[rows]))
    assert again.selected == [63 - k for k in chosen[::-1]]
    assert_allclose(again.allowances[:12, ::-1], found.allowances[:12], atol=1e-3)
    assert_allclose(again.errors[:12], found.errors[:12], 1e-3)

    nothing = fda.select_covariates(x, laws(np.ones(48)))
    assert nothing.selected == [] and nothing.fit is None


def test_categories_enter_whole_and_groups_are_held_out(rng):
    person = np.repeat(np.arange(40), 5)
    table = pd.DataFrame(rng.normal(size=(40, 8)), columns=[f"$noise {k}" for k in range(8)])
    table["diet"], table["who"] = np.tile(list("abcd"), 10), np.arange(40)
    table = table.iloc[person].reset_index(drop=True)
    batch = laws((4 * (table.diet == "c") + rng.normal(size=40)[person]).to_numpy())
    found = fda.select_covariates(table, batch, groups="who")
    assert found.selected == ["diet"] and found.fit.groups.max() == 39
    assert found.to_frame().query("selected").term.nunique() == 3
    leaky = fda.select_covariates(table.drop(columns="who"), batch)
    assert found.errors[-1] > 1.3 * leaky.errors[-1]
    recoded = table.assign(diet=pd.Categorical(table.diet, list("cdab")))
    again = fda.select_covariates(recoded, batch, groups="who")
    assert_allclose(again.allowances, found.allowances, rtol=5e-3, atol=1e-3)


def test_bad_selections_are_refused(rng):
    x, batch = rng.normal(size=(12, 3)), laws(rng.normal(size=12))
    for arguments, options, message in [
        (x, {"totals": [1, 0]}, "`totals` must be positive"),
        (x, {"groups": np.arange(12) % 3}, "at least 5"),
        (x * [1, 0, 1], {}, "constant in column 1"),
        (rng.normal(size=(12, 1001)), {}, "limit of 1,000"),
    ]:
        with pytest.raises(ValueError, match=message):
            fda.select_covariates(arguments, batch, **options)

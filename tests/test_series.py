"""Serial dependence through `order`, and change points."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal
from test_inference import assert_rate

import jaxfda as fda
from jaxfda import Exceedance

KEY = jax.random.key(0)
TIME = np.arange(100)
SHAPE = np.array([-1.0, 0, 1])


def laws(means):
    return Exceedance.from_quantiles(means[:, None] + SHAPE[None])


def autoregression(rng, rho, *shape):
    shocks = rng.normal(size=(*shape[:-1], shape[-1] + 50))
    return signal.lfilter([1], [1, -rho], shocks)[..., 50:]


def slope(fit):
    return fda.effects(fit, KEY, levels=0.5).standard_error[1, 0]


@pytest.mark.heavy
def test_tests_and_bands_hold_with_dependence_and_lose_little_without(rng):
    grid = np.linspace(0, 99, 5)

    def study(key, series):
        fit, plain = (fda.global_frechet(TIME, laws(series), order=x) for x in (TIME, None))
        band, narrow = (
            fda.bootstrap_band(x, lambda f: f.predict(grid).quantile(0.5), key, replicates=199)
            for x in (fit, plain)
        )
        return {
            "covers": jnp.all((band.lower <= 0) & (band.upper >= 0)),
            "widening": jnp.mean((band.upper - band.lower) / (narrow.upper - narrow.lower)),
            "test": fda.frechet_test(fit, key, replicates=199).p_value <= 0.05,
            "effect": fda.effects(fit, key, levels=0.5).p_value[1, 0] <= 0.05,
            "change": fda.change_point(laws(series), key, replicates=199).p_value <= 0.05,
        }

    run = jax.jit(
        lambda series: jax.lax.map(lambda x: study(*x), (jax.random.split(KEY, 400), series))
    )
    independent, dependent = (run(autoregression(rng, rho, 400, 100)) for rho in (0, 0.5))
    for found in (independent, dependent):
        assert_rate(found["covers"], 0.92, 0.99)
        for name in ("test", "effect", "change"):
            assert_rate(found[name], 0.01, 0.08)
    assert independent["widening"].mean() < 1.2


@pytest.mark.parametrize(("rho", "noise"), [(0.6, 0), (0.9, 2)])
def test_errors_reach_the_long_run_variance(rng, rho, noise):
    time = np.arange(4000)
    series = autoregression(rng, rho, 4000) + noise * rng.normal(size=4000)
    exact = np.sqrt((1 / (1 - rho) ** 2 + noise**2) / (4000 * time.var()))
    assert_allclose(slope(fda.global_frechet(time, laws(series), order=time)), exact, 0.25)


def test_every_form_of_order_gives_one_answer(rng):
    series, rows = autoregression(rng, 0.6, 100), rng.permutation(100)
    dates = pd.date_range("1999-11-01", periods=100)
    names = [f"day {k}" for k in TIME]

    def infer(x, series, order):
        fit = fda.global_frechet(x, laws(series), order=order)
        band = fda.bootstrap_band(fit, lambda f: f.predict(0).quantile(0.5), KEY)
        return slope(fit), band.upper[0], fda.frechet_test(fit, KEY).p_value

    expected = infer(TIME, series, TIME)
    assert expected[0] > 1.4 * infer(TIME, series, None)[0]
    forms = [
        dates,
        dates.tz_localize("Europe/Oslo"),
        dates.strftime("%d/%m/%Y"),
        dates.to_period("D"),
        dates.date,
        TIME.astype(str),
        pd.Categorical(names, names, ordered=True),
    ]
    for form in forms:
        table = pd.DataFrame({"x": TIME, "when": form}).iloc[rows]
        assert_allclose(infer(table, series[rows], "when"), expected, 1e-4)
    assert_allclose(infer(pd.DataFrame({"x": TIME}), series, "x"), expected, 1e-4)
    assert_allclose(jax.jit(infer)(TIME[rows], series[rows], TIME[rows]), expected, 1e-4)
    with pytest.warns(fda.JaxfdaWarning, match="left out"):
        extra = infer(np.r_[TIME, 5], np.r_[series, np.nan], np.r_[TIME, 40.5])
    assert_allclose(extra, expected, 1e-4)


def test_bad_orders_are_refused(rng):
    batch = laws(rng.normal(size=100))
    dates = pd.Series(pd.date_range("2000", periods=100))
    for order in (np.where(TIME == 7, np.nan, TIME), dates.mask(TIME == 7)):
        with pytest.raises(ValueError, match="`order` is missing at position 7"):
            fda.global_frechet(TIME, batch, order=order)
        with pytest.raises(ValueError, match="`order` is missing at position 7"):
            fda.change_point(batch, KEY, order=order)
    with pytest.raises(ValueError, match="not both"):
        fda.global_frechet(TIME, batch, order=TIME, strata=TIME % 2)
    with pytest.raises(ValueError, match="8 or more times"):
        fda.change_point(batch, KEY, order=TIME % 3)


def test_copies_of_a_series_add_nothing(rng):
    """Whether they share only their times, or are groups that run side by side."""
    series = autoregression(rng, 0.5, 100)
    alone = slope(fda.global_frechet(TIME, laws(series), order=TIME))
    time, copies = np.tile(TIME, 4), laws(np.tile(series, 4))
    for groups in (None, time, np.repeat(np.arange(4), 100)):
        assert_allclose(
            slope(fda.global_frechet(time, copies, order=time, groups=groups)), alone, 1e-3
        )


def test_a_short_panel_rests_on_its_groups(rng):
    person, day = np.divmod(np.arange(280), 7)
    x, batch = rng.normal(size=40)[person], laws(rng.normal(size=40)[person])
    assert slope(fda.global_frechet(x, batch, groups=person, order=day)) == slope(
        fda.global_frechet(x, batch, groups=person)
    )


def test_cross_validation_leaves_out_the_neighbours_in_time(rng, tolerance):
    series = autoregression(rng, 0.8, 100)
    fit = fda.local_frechet(TIME, laws(series), order=TIME)
    assert fit.bandwidth > 3 * fda.local_frechet(TIME, laws(series)).bandwidth
    gaps, fits = TIME[None] - TIME[:, None], []
    for gap in gaps:
        kernel = np.maximum(1 - (gap / float(fit.bandwidth)) ** 2, 0)
        weights = kernel * (abs(gap) >= fit.sample.series.length[0])
        fits.append(np.polyfit(gap, series, 1, w=np.sqrt(weights))[1])
    assert_allclose(fit.cv_error, np.mean((fits - series) ** 2), atol=10 * tolerance)


@given(st.integers(0, 2**16))
def test_the_change_is_the_best_split(seed):
    rng = np.random.default_rng(seed)
    quantiles, time = np.sort(rng.normal(size=(30, 5))), rng.permutation(30) // 2

    def squares(rows):
        return np.sum(quantiles[rows].var(0).mean() * rows.sum())

    gains = [squares(time >= 0) - squares(time < t) - squares(time >= t) for t in range(1, 15)]
    found = fda.change_point(Exceedance.from_quantiles(quantiles), KEY, order=time, replicates=9)
    assert found.order == time[found.index] == 1 + np.argmax(gains)
    assert_allclose(found.statistic, max(gains), 1e-4)


def test_a_change_in_spread_is_found_and_dated(rng):
    dates = pd.date_range("2020-01-01", periods=100)
    days = rng.normal(size=(100, 50)) * np.where(TIME < 63, 1, 1.7)[:, None]
    batch = Exceedance.from_samples(days, ids=pd.Index(dates, name="date"))
    found = fda.change_point(batch[::-1], KEY, order="date")
    assert (found.index, found.order) == (36, dates[63]) and found.p_value < 0.002
    assert "2020-03-04" in repr(found)
    traced = jax.jit(
        lambda days, time: fda.change_point(Exceedance.from_samples(days), KEY, order=time)
    )
    assert traced(days, TIME + 1900).order == 1963
    assert fda.change_point(laws(np.full(100, 0.1)), KEY).p_value == 1


def test_neither_a_wild_reading_nor_a_long_rest_hides_dependence(rng):
    days = 9 + autoregression(rng, 0.7, 100)[:, None] + rng.normal(size=(100, 40))
    wild, resting = days.copy(), np.c_[days, 1e-7 * rng.random((100, 200))]
    wild[3, 0] = 1e20
    lengths = [
        fda.global_frechet(TIME, Exceedance.from_samples(x), order=TIME).sample.series.length[0]
        for x in (days, wild, resting)
    ]
    assert min(lengths) > 5
    for scale in (1, 100):  # The second overflows.
        assert not fda.change_point(Exceedance.from_samples(scale * wild), KEY).p_value < 0.05

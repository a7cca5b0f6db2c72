import io

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxfda as fda

MARKUP = r"$\nonsense$"


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())  # Text that was taken for markup would fail here.


def test_curves_break_at_gaps_and_keep_their_ids(ax):
    curves = fda.Curves.from_grid(
        [[1, 2, np.nan, 3, 4]] * 2, [0, 1, 2, 9, 10], max_gap=3, ids=[MARKUP, "_hidden"]
    )
    assert fda.plot.curves(curves, curves, ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), [np.nan, 1, 2, np.nan, 3, 4])
    assert len(ax.get_legend().texts) == 2


@pytest.mark.parametrize(
    ("plot", "by", "expected"),
    [
        (fda.plot.exceedance, [1, 2], 0.75),
        (fda.plot.density, [MARKUP, "b"], 0.25),
        (fda.plot.force_of_centrality, [1.0, 2.0], 1 / 3),
    ],
)
def test_functions_of_the_threshold(ax, plot, by, expected):
    plot(
        fda.exceedance(fda.Curves.from_grid([[0, 4], [0, 2]])), [1, 1.5], by=by, label=MARKUP, ax=ax
    )
    assert_allclose(ax.lines[0].get_ydata()[0], expected, rtol=1e-4)
    assert not np.array_equal(ax.lines[0].get_color(), ax.lines[1].get_color())


def test_threshold_exceedance_with_bands(ax):
    data = fda.datasets.fort_collins()
    fit = fda.global_frechet(data.year, fda.exceedance(data.average, interpolation="step"))
    fda.plot.threshold_exceedance(
        fit, [1900, 1999], [70, 75], expected=True, key=jax.random.key(0), label=MARKUP, ax=ax
    )
    assert_allclose(ax.lines[0].get_ydata(), [25.45, 50.91], atol=0.01)
    assert len(ax.collections) == 2


def test_tuning_and_sensitivity(ax):
    fda.plot.tuning(fda.tune(lambda h: 4 / h + h, 1.0), ax=ax)
    assert_allclose(ax.lines[0].get_xydata()[[0, -1]], [[1, 5], [2, 4]], rtol=1e-2)
    fda.plot.sensitivity(lambda h: [h, h**2], [2, 3], labels=[MARKUP, "square"], ax=ax)
    assert_allclose(ax.lines[-1].get_ydata(), [4, 9])


def test_fans_and_backtests(ax):
    fda.plot.expectile_fan([1, 0], [[5, 6, 4], [2, 3, 1]], [0.5, 0.9, 0.1], ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), [2, 5])
    panel = [np.arange(1.0, 9)]
    fda.plot.backtests(
        {
            MARKUP: fda.backtest(
                fda.lagged_curves(panel, panel, 2),
                lambda past, today, level: today.previous,
                days=3,
            )
        },
        ax=ax,
    )
    assert_allclose(ax.lines[-2].get_ydata(), 0.95)


def test_a_legend_follows_a_declared_order():
    doses = pd.Series(pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"]))
    ax = fda.plot.exceedance(fda.Exceedance.from_samples(np.eye(3)), by=doses)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["low", "mid", "high"]
    assert [line.get_color() for line in ax.lines] == ["C2", "C0", "C1"]


def test_covariates_are_named_and_may_be_dates_or_categories(ax, rng):
    table = pd.DataFrame({MARKUP: ["b", MARKUP] * 20, "day": pd.date_range("2020", periods=40)})
    batch = fda.Exceedance.from_samples(rng.normal(size=(40, 9)))
    fit, key = fda.global_frechet(table, batch), jax.random.key(0)
    new = table[:2].assign(day=table.day[0])
    fda.plot.threshold_exceedance(fit, new, 0, expected=True, key=key, ax=ax)
    assert ax.get_xlabel() == ax.get_xticklabels()[1].get_text() == MARKUP.replace("$", r"\$")
    assert_allclose(ax.lines[0].get_ydata(), fit.expected_time_above(new, 0))

    dated = fda.plot.threshold_exceedance(fit, table[::-2], 0, ax=Figure().subplots())
    assert dated.get_xlabel() == "day" and dated.lines[0].get_xdata()[0] == table.day[1]
    coloured = fda.plot.exceedance(batch, by=table.day, ax=Figure().subplots())
    coloured.figure.draw_without_rendering()
    assert coloured.figure.axes[1].get_ylabel() == "day"
    assert "Feb" in [text.get_text() for text in coloured.figure.axes[1].get_yticklabels()]


def test_curves_of_dates_are_drawn_against_dates(ax):
    times = pd.date_range("2024-03-01 06:00", periods=9, freq="h")
    curves = fda.Curves.from_grid(np.arange(9.0), times, time_unit="minutes")
    fda.plot.curves(curves[0], fda.smooth(curves, 200), ax=ax)
    assert all(line.get_xdata()[1] == times[0] for line in ax.lines)


def test_a_fan_reads_dates_from_text(ax):
    days = pd.Series(["2024-03-02", "2024-03-01"], name="day")
    fda.plot.expectile_fan(days, [[5], [2]], [0.5], ax=ax)
    assert ax.get_xlabel() == "day" and ax.lines[0].get_xdata()[0] == np.datetime64("2024-03-01")


def test_effects_against_the_threshold(ax, rng):
    batch = fda.Exceedance.from_samples(rng.normal(size=(40, 9)))
    fit = fda.global_frechet(pd.DataFrame({MARKUP: rng.random(40)}), batch)
    found = fda.effects(fit, jax.random.key(0), thresholds=[1, -1, 0])
    fda.plot.effects(found, ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), np.c_[[-1, 0, 1], np.roll(found.estimate[1], -1)])
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1].max(), found.upper[1].max())
    with pytest.raises(ValueError, match="`terms` names 'age'"):
        fda.plot.effects(found, "age", ax=ax)

import shutil

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda


def test_spatial_trend_agrees_with_np(reference, tolerance):
    data = reference("nw_spatial")
    sites, y, new = (data["inputs"][key] for key in ("sites", "y", "sites_new"))
    for case in data["cases"]:
        # R's np scales the Epanechnikov kernel to unit variance.
        bandwidth = np.array(case["bandwidth"]) * (
            1 if case["kernel"] == "gaussian" else np.sqrt(5)
        )
        trend = fda.spatial_trend(sites, y, bandwidth, kernel=case["kernel"])
        assert_allclose(trend.predict(new), case["predicted"], atol=tolerance, rtol=0)
        assert_allclose(trend.cv_error, case["cv"], atol=tolerance, rtol=0)
        assert fda.spatial_trend(sites, y, kernel=case["kernel"]).cv_error <= case["cv"] + 1e-6


def test_rows_are_held_out_one_at_a_time_at_repeated_sites(rng):
    sites = 5e6 + np.r_[rng.integers(0, 4, (60, 2)), [[9, 9]]]
    values = rng.normal(size=(61, 3))
    kernel = np.exp(-0.5 * (((sites[:, None] - sites) / [0.3, 0.6]) ** 2).sum(2)) * (1 - np.eye(61))
    expected = np.mean((values - kernel @ values / kernel.sum(1, keepdims=True)) ** 2)
    assert_allclose(fda.spatial_trend(sites, values, [0.3, 0.6]).cv_error, expected, rtol=1e-5)


def test_great_circle_distances_cross_the_date_line():
    trend = fda.spatial_trend([[0, 179], [0, -177]], [0, 1], 111.195, distance="great_circle")
    weights = np.exp(-0.5 * np.array([1, 9]))
    assert_allclose(trend.predict([0, 180]), weights[1] / weights.sum(), rtol=1e-3)


def test_a_trend_far_from_every_site():
    assert_allclose(fda.spatial_trend([0, 1], [3, 7], 0.1).predict([500]), 7)
    with pytest.warns(fda.JaxfdaWarning, match="NaN at row 0"):
        assert np.isnan(
            fda.spatial_trend([0, 1], [3, 7], 0.1, kernel="epanechnikov").predict([500])
        )


def test_trend_derivatives(rng, x64):
    sites = rng.random((20, 2))
    oracles.assert_derivatives(
        lambda p: fda.spatial_trend(*p).predict(sites[:3] + 0.1).sum(),
        (sites, rng.random(20), [0.2, 0.3]),
    )


def test_detrending_is_regression_on_residuals_plus_the_trend(rng):
    sites = rng.integers(0, 3, (120, 2)) * 1.0
    values, y = rng.normal(size=(120, 13)) + sites[:, :1], rng.normal(size=120) + 9 * sites[:, 1]
    curves = fda.Curves.from_grid(values)
    fit = fda.expectile_regression(
        curves, y, 0.9, neighbours=40, sites=sites, site_bandwidths=(0.5, 0.3)
    )
    curve_trend, response_trend = (
        fda.spatial_trend(sites, x, h).predict(sites) for x, h in ((values, 0.5), (y, 0.3))
    )
    residuals = fda.Curves.from_grid(values - curve_trend)
    expected = (
        fda.expectile_regression(residuals, y - response_trend, 0.9, neighbours=40).predict(
            residuals
        )
        + response_trend
    )
    assert_allclose(fit.predict(curves, sites=sites), expected, atol=1e-3)
    with pytest.raises(ValueError, match="needs `sites`"):
        fit.predict(curves)


def test_lagged_curves():
    response = np.array([[0, 1, 2, np.nan, 4, 5], [9, 8, 7, 6, 5, 4]])
    data = fda.lagged_curves(
        np.arange(12).reshape(2, 6), response, 2, sites=[[0, 0], [1, 1]], horizon=2
    )
    assert_array_equal(data.days, [3, 4, 4, 5, 5])
    assert_array_equal(data.curves.values, [[6, 7], [1, 2], [7, 8], [2, 3], [8, 9]])
    assert_array_equal(
        [data.y, data.previous, data.sites[:, 0]],
        [[6, 4, 5, 5, 4], [8, 2, 7, 2, 6], [1, 0, 1, 0, 1]],
    )


@pytest.mark.parametrize("horizon", [1, 3])
def test_a_model_is_handed_nothing_from_the_future(horizon):
    calendar = np.tile(np.arange(20.0), (2, 1))

    def spy(past, today, level):
        known = [x for rows in (past, today) for x in (rows.curves.values, rows.y, rows.previous)]
        assert max(np.nan_to_num(x).max() for x in known) == today.days[0] - horizon
        return today.previous

    result = fda.backtest(
        fda.lagged_curves(calendar, calendar, 4, horizon=horizon), spy, level=0.9, days=5
    )
    assert_array_equal(result.days, np.arange(15, 20))
    assert_allclose([result.loss, result.violation_rate], [[0.9 * horizon] * 5, [1] * 5], rtol=1e-6)


def test_changing_the_future_changes_no_forecast(rng, capsys):
    panels, sites = rng.normal(size=(2, 4, 44)).cumsum(2), rng.random((4, 2))
    changed = np.where(np.arange(44) >= 42, 1e3, panels)
    model = fda.regression_forecaster(detrend=True, slopes=1)
    before, after = (
        fda.backtest(fda.lagged_curves(*x, 13, sites=sites), model, days=3, progress=True)
        for x in (panels, changed)
    )
    early = before.rows.days <= 42
    # A GPU sums in no fixed order, so two runs agree only to rounding.
    assert_allclose(
        before.forecasts[early],
        after.forecasts[early],
        atol=0 if jax.default_backend() == "cpu" else 1e-3,
        rtol=0,
    )
    assert (before.forecasts[~early] != after.forecasts[~early]).all()
    assert "3/3" in capsys.readouterr().err


@pytest.mark.heavy
def test_covid_backtest(data_folder):
    covid = fda.datasets.covid_tracking(data_folder / "upstream")
    texas = covid.states.tolist().index("TX")
    assert covid.new_cases[texas, covid.dates == np.datetime64("2020-11-01")] == 71_734
    assert np.isnan(covid.hospitalised[:, 30:]).sum() == 730
    assert_allclose(covid.sites[[1, texas]], [[61.4, -149.0], [30.9, -97.3]], atol=0.1)
    data = fda.lagged_curves(covid.new_cases, covid.hospitalised, 30, sites=covid.sites)
    data = data[data.days < 320]
    models = (
        fda.regression_forecaster(detrend=True, slopes=1),
        fda.regression_forecaster(change=True, slopes=1),
        fda.persistence_forecaster,
    )
    paper, change, persistence = (fda.backtest(data, model, days=5) for model in models)
    assert change.loss.mean() < min(paper.loss.mean() / 5, persistence.loss.mean())
    assert paper.forecasts.min() >= 0 and paper.forecasts.max() < 2 * data.y.max()


def test_a_local_folder_is_checked_and_never_written(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"all-states-history\.csv"):
        fda.datasets.covid_tracking(tmp_path)
    (tmp_path / "all-states-history.csv").write_text("edited")
    with pytest.raises(ValueError, match="checksum"):
        fda.datasets.covid_tracking(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["edited"]


def test_verified_files_in_the_cache_are_not_downloaded_again(data_folder, monkeypatch):
    monkeypatch.delenv("JAXFDA_DATA", raising=False)
    monkeypatch.setattr("pooch.os_cache", lambda name: data_folder / "upstream")
    monkeypatch.setattr(
        "pooch.core.stream_download", lambda *_, **__: pytest.fail("It tried to download.")
    )
    assert fda.datasets.covid_tracking().hospitalised.shape == (50, 369)


def test_the_covid_table_loads_from_other_bytes_but_not_with_other_numbers(data_folder, tmp_path):
    shutil.copy(data_folder / "upstream" / "CenPop2020_Mean_ST.txt", tmp_path)
    table = pd.read_csv(data_folder / "upstream" / "all-states-history.csv")
    table[::-1].to_csv(tmp_path / "all-states-history.csv", lineterminator="\r\n")
    assert np.nanmax(fda.datasets.covid_tracking(tmp_path).new_cases) == 71_734
    table.replace(71_734, 7_173).to_csv(tmp_path / "all-states-history.csv")
    with pytest.raises(ValueError, match="not the published table"):
        fda.datasets.covid_tracking(tmp_path)


def test_a_failed_download_says_how_to_work_offline(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("No route.")

    monkeypatch.delenv("JAXFDA_DATA", raising=False)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path)
    monkeypatch.setattr("pooch.core.stream_download", offline)
    with pytest.raises(OSError, match=r"No route.*`folder` or set JAXFDA_DATA"):
        fda.datasets.covid_tracking()

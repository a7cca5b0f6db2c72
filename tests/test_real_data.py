"""Messy real data sets, in default float32."""

import subprocess
import sys

import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda


def test_the_demonstration():
    output = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-m", "jaxfda"],
        check=True,
        capture_output=True,
        text=True,
    ).stdout
    for figures in ("7.5 -> 49.9", "25.5 (", "50.9 (", "37.9 (", "44.6 (", "0.95 expectile"):
        assert figures in output


def test_the_shipped_temperatures_are_the_published_ones(data_folder):
    table = pd.read_csv(data_folder / "fort_collins_weather.csv").query("6 <= Mn <= 8")
    assert_array_equal(
        fda.datasets.fort_collins().average.values,
        ((table.MxT + table.MnT) / 2).to_numpy().reshape(100, 92),
    )


def test_glucose_with_a_417_day_gap(data_folder):
    table = pd.read_csv(data_folder / "cgm_hall.csv")
    with pytest.warns(fda.JaxfdaWarning, match="max_gap"):
        default = fda.Curves.from_frame(table, id="id", time="time", value="gl")
    table["days"] = (pd.to_datetime(table.time) - pd.Timestamp(0)) / pd.Timedelta(days=1)
    for curves, minutes in [
        (default, 22.5),  # Up to three readings of a five-minute clock may be missing.
        (fda.datasets.glucose(data_folder / "upstream").glucose, 45),
    ]:
        expected = [
            oracles.time_above(
                rows.days.to_numpy(), rows.gl.to_numpy(), 140, minutes * 1.00001 / 1440
            )
            for _, rows in table.sort_values("days").groupby("id")
        ]
        assert_allclose(fda.exceedance(curves).time_above(140), expected, atol=1e-4)
        assert_allclose(
            fda.exceedance(curves, interpolation="step").time_above(140) * 288,
            (table.gl >= 140).groupby(table.id).sum(),
            rtol=1e-4,
        )
    assert fda.exceedance(fda.smooth(default, np.timedelta64(30, "m"))).duration.max() < 10


def test_activity_with_many_zeros_and_seven_days_a_person(data_folder):
    table = pd.read_csv(data_folder / "chf_activity.csv.gz")
    values = table.filter(like="min_").to_numpy()
    days = fda.exceedance(fda.Curves.from_grid(values), interpolation="step")
    active = (values >= 0.01).sum(1)
    assert_array_equal(days.time_above(0.01), active)
    assert_array_equal(
        fda.pool(days, table.id).time_above(0.01), pd.Series(active).groupby(table.id).sum()
    )
    fit = fda.global_frechet(table[["age"]], days, groups=table.id, lower=0)
    assert_allclose(fit.expected_time_above(table.age.mean(), 0.01), active.mean(), rtol=1e-5)
    assert fit.predict(table.age.mean()).time_above(0.01) > 1.3 * active.mean()


def test_medflies_that_never_laid(data_folder):
    data = fda.datasets.medflies(data_folder / "upstream")
    eggs = fda.exceedance(fda.smooth(data.eggs, 3, lower=0))
    assert len(eggs) == 789 and np.sum(eggs.time_above(1e-6) == 0) == 39
    assert 0 < fda.global_frechet(data.flies, eggs).r_squared < 1


def test_nhanes_activity(data_folder):
    data = fda.datasets.activity(data_folder / "upstream")
    table = pd.read_csv(data_folder / "nhanes_2003_sunday_counts.csv.gz")
    assert_array_equal(
        fda.exceedance(data.counts, interpolation="step").time_above(101),
        table.groupby("id").value.sum(),
    )
    assert data.people.id.tolist() == data.counts.ids.tolist()


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdata", None)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install rdata"):
        fda.datasets.medflies()
    with pytest.raises(ImportError, match="pip install matplotlib"):
        fda.plot.curves(fda.Curves.from_grid([1, 2]))

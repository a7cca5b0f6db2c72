import dask
import distributed
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves
from jaxfda._data import fields


def field_of(rng, calendar="standard"):
    """Three years at 3 × 2 cells: one masked, one with holes, and one read every other day."""
    days = xr.date_range("1999-01-01", "2002-01-01", calendar=calendar, inclusive="left")
    values = rng.normal(size=(len(days), 3, 2)).astype(np.float32)
    values[:, 0, 1] = values[300:800, 1, 0] = values[::2, 2, 1] = np.nan
    coordinates = {"time": days, "lat": [50.0, 40.0, 30.0], "lon": [5, 6]}
    field = xr.DataArray(values, coordinates, attrs={"units": "K"})
    field.lat.attrs["units"] = "degrees_north"
    return field.assign_coords(height=(("lat", "lon"), np.arange(6).reshape(3, 2)))


def hot(curves):
    return fda.exceedance(curves, interpolation="step").time_above(1)


def counted(field):
    """The count by xarray, where a reading every other day stands for two."""
    years = (field >= 1).where(field.notnull()).resample(time="YS").sum(min_count=1)
    return (years * xr.where(field.height == 5, 2, 1)).rename(time="period")


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_cells_keep_their_coordinates_calendars_and_masks(rng, calendar):
    field = field_of(rng, calendar)
    found = fda.map_cells(hot, field, period="year")
    xr.testing.assert_allclose(found, counted(field).transpose(*found.dims))
    assert found.lat.attrs == field.lat.attrs and not found.attrs
    with pytest.warns(fda.JaxfdaWarning, match=r"\(50.0, 6, "):
        table = fda.exceedance(Curves.from_xarray(field, period="year"), interpolation="step")
    assert list(table.to_frame(1))[:3] == ["lat", "lon", "period"]
    assert_allclose(table.time_above(1), found.values.ravel())
    assert_allclose(table.coverage[:3], 1)


def test_a_model_calendar_has_its_own_februaries(rng):
    series = field_of(rng, "360_day")[:, 0, 0]
    winters = Curves.from_xarray(series, period="year", between=("12-01", "02-30"))
    assert np.isfinite(winters.values).sum(1).tolist() == [60, 90, 90, 30]
    assert list(winters.periods.year) == [1998, 1999, 2000, 2001]
    assert Curves.from_xarray(series, period="day").periods[59].strftime("%m-%d") == "02-30"
    assert_allclose(np.diff(Curves.from_xarray(series).times), 1)


def test_dimensions_go_by_name_and_times_may_be_in_any_order(rng):
    field = field_of(rng)
    moved = field[rng.permutation(len(field))].rename(time="day").transpose("lon", "day", "lat")
    found = fda.map_cells(hot, moved, time="day", period="year")
    xr.testing.assert_allclose(found, counted(field).transpose("lon", "lat", "period"))
    curves = [Curves.from_xarray(moved[0], time="day", period="year")]
    curves.append(Curves.from_xarray(field[..., 0], period="year"))
    assert_allclose(*(x.values for x in curves))


def test_results_of_every_shape_are_labelled(rng):
    field = field_of(rng)[:, :1]

    def summary(years):
        waves = fda.spells(years, 1, interpolation="step")
        return {"waves": waves, "usual": fda.climatology(years), "size": len(years)}

    found = fda.map_cells(summary, field, period="year")
    assert found.waves_total.dims == ("lat", "lon", "period") and found["size"].ndim == 2
    assert found.usual.shape == (1, 2, 366) and found.sel(lon=6).isnull().all().to_array().all()
    assert_allclose(found.waves_total, counted(field).transpose(..., "period"))
    # Three thresholds are not the three years.
    levels = {"u": [0, 1, 2]}
    pooled = fda.map_cells(lambda x: x.values[0, :3] > 0, field, period="year", dims=levels)
    assert pooled.dims == ("lat", "lon", "u") and list(pooled.u) == [0, 1, 2]
    assert fda.map_cells(hot, field).values[0, 0] == (field[:, 0, 0] >= 1).sum()


def test_monthly_anomalies_with_missing_months(rng):
    months = pd.date_range("1999", periods=72, freq="MS")
    field = xr.DataArray(rng.normal(size=(72, 2)), {"time": months, "site": [1, 2]})
    field[[7, 30], 1] = np.nan
    found = fda.map_cells(lambda x: x - fda.climatology(x, window=1), field.chunk(), period="year")
    expected = field.groupby("time.month") - field.groupby("time.month").mean()
    assert_allclose(found.values.reshape(2, -1), expected.T, atol=1e-6)


def test_a_function_that_calls_lapack(rng):
    field = xr.DataArray(rng.normal(size=(16, 40)), dims=("time", "site"))
    found = fda.map_cells(lambda x: jax.numpy.linalg.det(x.values.reshape(4, 4)), field)
    assert_allclose(found, np.linalg.det(field.values.T.reshape(40, 4, 4)), atol=1e-4)


def test_dask_fields_are_lazy_and_run_on_a_cluster(rng, monkeypatch):
    field, lazy = field_of(rng), []

    def refuse(*_, **__):
        raise AssertionError("It computed.")

    with dask.config.set(scheduler=refuse):
        for u, chunks in ((1, {"lat": 1}), (1, {"time": 100}), (99, {})):
            # `u` will have moved on by the time that this is computed.
            def count(curves):
                return fda.exceedance(curves, interpolation="step").time_above(u)  # noqa: B023

            lazy.append(fda.map_cells(count, field.chunk(chunks), period="year"))
    expected = counted(field).transpose(..., "period")
    results = list(dask.compute(*lazy[:2]))
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}),
        distributed.LocalCluster(n_workers=1, processes=True, **options) as cluster,
        distributed.Client(cluster),
    ):
        results.append(lazy[0].compute())
        monkeypatch.setattr(fields, "_BYTES_IN_A_PASS", 1)
        once = fda.map_cells(hot, field.chunk(time=100), period="year")
        assert once.data.npartitions == 1
        results.append(once.compute())
    for found in results:
        xr.testing.assert_allclose(found, expected)


def test_a_large_field_in_chunks_of_time_is_read_a_slab_at_a_time(rng, monkeypatch):
    field, reads = field_of(rng), []

    def read(block):
        reads.append(block.size)
        return block

    lazy = field.copy(data=field.chunk(time=600).data.map_blocks(read, meta=field.values[:0]))
    monkeypatch.setattr(fields, "_BYTES_IN_A_PASS", field.nbytes // 3)
    found = fda.map_cells(hot, lazy, period="year").compute()
    xr.testing.assert_allclose(found, counted(field).transpose(..., "period"))
    assert sum(reads) == 3 * field.size


def test_the_precision_goes_with_the_job(rng):
    field = 1e9 + field_of(rng)[:20, :1, :1].astype(float)
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        fda.map_cells(lambda x: x.values[:, 0], field)
    with jax.enable_x64(True):
        lazy = fda.map_cells(lambda x: x.values[:, 0], field.chunk())
    assert lazy.compute().item() == field[0].item()


FIELD = xr.DataArray(np.ones((4, 2)), {"time": pd.date_range("2024", periods=4), "x": [0, 1]})


@pytest.mark.parametrize(
    ("function", "array", "options", "message"),
    [
        (hot, FIELD.to_dataset(name="a"), {}, "take one variable"),
        (hot, FIELD.rename(time="t"), {}, "no dimension 'time'"),
        (hot, FIELD.drop_vars("time"), {"period": "year"}, "needs dates"),
        (hot, FIELD.rename(x="period"), {"period": "day"}, "already has the dimension 'period'"),
        (hot, FIELD * np.inf, {}, "holds infinity"),
        (lambda x: np.asarray(x.values), FIELD, {}, "Use `jax.numpy`"),
        (lambda x: None, FIELD, {}, "must return an array"),
    ],
)
def test_errors_name_their_cause(function, array, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fda.map_cells(function, array, **options)

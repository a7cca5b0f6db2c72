"""Labels beat positions."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves, Exceedance

KEY = jax.random.key(0)
IDS = {
    "text": pd.Index([f"site {k}" for k in range(40)]),
    "named": pd.Index(np.arange(40)[::-1] + 7, name="who"),
    "dates": pd.date_range("2024-01-01", periods=40, unit="ns"),
    "pairs": pd.MultiIndex.from_product([range(20), ["left", "right"]], names=["who", "side"]),
}


def shuffled(labelled, seed=0):
    return labelled.sample(frac=1, random_state=seed)


@pytest.fixture
def table(rng):
    columns = {"x": rng.uniform(1, 9, 40), "w": rng.uniform(1, 3, 40), "g": np.arange(40) // 2}
    return pd.DataFrame(columns).assign(y=lambda t: t.x + rng.normal(size=40))


@pytest.fixture
def values(rng, table):
    return table.x.to_numpy()[:, None] + rng.normal(size=(40, 13))


ASKS = {
    "global fit": lambda c, t: (
        fda.global_frechet(t("x"), fda.exceedance(c), weights=t("w")).r_squared
    ),
    "table": lambda c, t: (
        fda.global_frechet(t(["x", "y"]), fda.exceedance(c), weights=t("w")).r_squared
    ),
    "groups": lambda c, t: fda.global_frechet(t("x"), fda.exceedance(c), groups=t("g")).groups,
    "mean": lambda c, t: fda.frechet_mean(fda.exceedance(c), t("w")).quantile(0.5),
    "pool": lambda c, t: fda.pool(fda.exceedance(c), t("g")).time_above(5),
    "bandwidth": lambda c, t: fda.smooth(c, t("w") + 1).values,
    "temperature": lambda c, t: fda.soft_exceedance(c, t("w")).survival(5),
    "mask": lambda c, t: c[t("x") > 5].values,
    "tail": lambda c, t: fda.expectile_regression(c, t("y"), weights=t("w"), neighbours=20).predict(
        c
    ),
    "radius": lambda c, t: fda.conformal_radius(
        fda.global_frechet(t("x"), fda.exceedance(c)), t("x"), fda.exceedance(c), groups=t("g")
    ),
}


@pytest.mark.parametrize("ask", ASKS.values(), ids=ASKS)
def test_every_argument_with_an_entry_for_each_curve_pairs_by_id(table, values, ask):
    expected = ask(Curves.from_grid(values), lambda name: table[name].to_numpy())
    for ids in IDS.values():
        labelled = table.set_axis(ids)
        for curves in (
            Curves.from_grid(values, ids=ids),
            Curves.from_grid(pd.DataFrame(values, ids)),
        ):
            found = ask(curves, lambda name, t=labelled: shuffled(t[name], ord(name[0])))
            assert_allclose(found, expected, rtol=1e-6)


def test_labels_that_do_not_match_are_an_error_but_leftover_row_numbers_are_not_labels(
    table, values
):
    laws = Exceedance.from_samples(values, ids=IDS["text"])
    with pytest.raises(ValueError, match="no row for curve 'site 3'"):
        fda.global_frechet(table.x.set_axis(IDS["text"]).rename({"site 3": "site three"}), laws)
    expected = fda.global_frechet(table.x.to_numpy()[::2], laws[::2]).r_squared
    for ids in (IDS["text"], np.arange(1900, 1940)):
        laws = Exceedance.from_samples(values, ids=ids)
        assert fda.global_frechet(table[["x"]][::2], laws[::2]).r_squared == expected


def test_companions_pair_with_each_other_when_curves_have_no_ids(table, values):
    named, laws = table.set_axis(IDS["text"]), Exceedance.from_samples(values)
    for ask in (
        lambda t, w: fda.global_frechet(t.x, laws, weights=w).r_squared,
        lambda t, w: fda.expectile(t.y, 0.8, weights=w),
        lambda t, w: fda.spatial_trend(t[["x"]], w, 1.0).predict([3.0]),
        lambda t, w: Exceedance.from_samples(t.y, w).survival(5),
    ):
        assert ask(named, shuffled(named.w)) == ask(table, table.w)


def test_two_batches_pair_by_id(rng, values):
    first, second = (Curves.from_grid(v, ids=IDS["text"]) for v in (values, values + 1))
    mixed = second[rng.permutation(40)]
    assert_allclose(fda.wasserstein(fda.exceedance(first), fda.exceedance(mixed)), 1, rtol=1e-5)
    assert_array_equal(*(fda.joint_exceedance([first, c], [4, 6]) for c in (mixed, second)))
    laws = fda.exceedance(first)
    with pytest.raises(ValueError, match=r"by_position.*same ids"):
        fda.wasserstein(laws[1:], laws[:-1])
    assert fda.wasserstein(laws[1:], laws[:-1], by_position=True).min() > 0


def test_columns_pair_by_name(table, values):
    trend = fda.spatial_trend(table[["x", "w"]], table.y, 1.0)
    assert_array_equal(
        trend.predict(table[["w", "x"]]), trend.predict(table[["x", "w"]].to_numpy())
    )
    fit = fda.global_frechet(table[["x", "y"]], Exceedance.from_samples(values))
    row = pd.Series({"y": 2.0, "x": 7.0})
    assert fit.predict(row).quantile(0.5) == fit.predict([7.0, 2.0]).quantile(0.5)


def test_xarray_pairs_by_dimension_and_coordinate(rng):
    coordinates = {"year": [3, 1, 2], "lat": [0, 30, 60], "lon": [5, 6, 7]}
    field = xr.DataArray(rng.normal(size=(3, 3, 3)), coordinates)
    area = xr.DataArray(rng.random((3, 3)), {"lon": [7, 5, 6], "lat": [60, 30, 0]})
    for weights in (area, area.isel(lon=0, drop=True)):
        laws = Exceedance.from_samples(field, weights)
        assert_allclose(
            laws.survival(0), (field >= 0).weighted(weights).mean(["lat", "lon"]), rtol=1e-5
        )
    assert laws.ids.tolist() == [3, 1, 2]
    with pytest.raises(ValueError, match="dimension 'depth'"):
        Exceedance.from_samples(field, area.rename(lon="depth"))
    plane = field.isel(lon=0)
    assert_allclose(Curves.from_grid(plane, plane.year).values, plane.sortby("year").T, rtol=1e-6)


def test_ids_in_parts_are_groups(table, values):
    def groups(ids, x=None, **options):
        laws = Exceedance.from_samples(values, ids=ids)
        return fda.global_frechet(table.x.to_numpy() if x is None else x, laws, **options).groups

    pairs, people = IDS["pairs"], pd.DataFrame({"who": range(20), "x": table.x[:20]})
    days = pd.MultiIndex.from_arrays([IDS["dates"][np.arange(40) % 2], table.g])
    for found in (
        groups(pairs),
        groups(list(pairs)),
        groups(pairs.swaplevel(), people),
        groups(days),
    ):
        assert_array_equal(found, table.g)
    tail = fda.expectile_regression(Curves.from_grid(values, ids=pairs), table.y, neighbours=20)
    assert_array_equal(tail.groups, table.g)
    # One person's days are not a single group, and nor are the people of one site.
    alone = pd.MultiIndex.from_product([["ann"], range(40)])
    sites = pd.MultiIndex.from_arrays([np.arange(40) % 2, range(40)], names=["site", "who"])
    for found in (
        groups(alone),
        groups(pairs, groups=range(40)),
        groups(sites, table[["x"]].assign(who=range(40))),
    ):
        assert_array_equal(found, range(40))


def test_ids_survive_how_they_were_stored(table):
    days, long = IDS["dates"], 2**60 + np.arange(40)
    for in_readings, in_table in [
        (days, days.as_unit("s")),
        (days, days.date),
        (pd.array(long, "Int64"), pd.array(long, "Int64")),
        (IDS["text"].str.replace(" ", "\u00a0"), "\ufeff" + IDS["text"]),
    ]:
        people = table.assign(who=in_table)[["who", "x"]]
        readings = table.assign(who=in_readings, day=1).merge(
            pd.DataFrame({"t": [0, 1]}), how="cross"
        )
        # A blank row at the end, as spreadsheets leave.
        readings, people = readings.reindex(range(81)), shuffled(people.reindex(range(41)))
        for id in ("who", ["who", "day"]):
            laws = fda.exceedance(Curves.from_frame(readings, id=id, time="t", value="x"))
            assert_allclose(fda.global_frechet(people, laws).r_squared, 1, atol=1e-5)
    text = f"who,t,x\n{2**60},0,1\n{2**60 + 1},0,1\n,,\n"
    assert len(Curves.from_frame(pl.read_csv(text.encode()), id="who", time="t", value="x")) == 2
    with pytest.raises(ValueError, match="too long for float64"):
        Curves.from_frame(pd.read_csv(io.StringIO(text)), id="who", time="t", value="x")


def test_masks_are_missing_wherever_they_are():
    rows = np.ma.masked_equal([[1, -99, 3], [4, 5, 6]], -99)
    assert_array_equal(Exceedance.from_samples([[rows[0]], [rows[1]]]).duration, [2, 3])
    assert_array_equal(Curves.from_lists(list(rows), [range(3)] * 2).values[0], [1, np.nan, 3])
    assert fda.expectile(list(rows[0]), 0.5) == 2
    dates = np.ma.array(np.arange(3).astype("datetime64[D]"), mask=rows.mask[0])
    assert_array_equal(Curves.from_grid(rows[0], dates).times, [0, 2, np.nan])


def test_a_declared_order_sets_the_baseline(values):
    order, laws = ["low", "mid", "high"], Exceedance.from_samples(values)
    doses = pd.Categorical(np.resize(order, 40), ["none", *order])
    for x in (
        pd.DataFrame({"x": doses}),
        doses,
        pl.DataFrame({"x": list(doses)}, {"x": pl.Enum(order)}),
    ):
        assert "'x[T.mid]', 'x[T.high]'" in repr(fda.global_frechet(x, laws))


@pytest.mark.parametrize(
    ("formula", "column"),
    [
        ("I((x - x.mean())**2)", lambda x, known: (x - known.mean()) ** 2),
        ("np.log(`the dose` / np.median(`the dose`))", lambda x, known: np.log(x)),
        ("I((x - 5).abs() / x.std())", lambda x, known: abs(x - 5)),
        (
            "I(1.0 * (Q('the dose') > x.quantile(0.3)))",
            lambda x, known: 1.0 * (x > known.quantile(0.3)),
        ),
        ("np.sqrt(scale)", lambda x, known: np.sqrt(x)),
    ],
)
def test_a_formula_means_the_same_on_new_rows(table, values, formula, column):
    def frame(x):
        unused = dict.fromkeys(["log", "np", "mean", "I", "abs", "dose"])
        return pd.DataFrame({"x": x, "the dose": x, "scale": x, **unused})

    laws, new = Exceedance.from_samples(values), pd.Series([2.0, 2.5, 8.0])
    fit = fda.global_frechet(frame(table.x), laws, formula=formula)
    expected = fda.global_frechet(column(table.x, table.x), laws).predict(column(new, table.x))
    assert_allclose(fit.predict(frame(new)).quantile(0.5), expected.quantile(0.5), rtol=1e-5)
    assert "_summary" not in repr(fit)


def test_a_formula_with_no_meaning_on_new_rows_is_refused_there(table, values):
    fit = fda.global_frechet(table, Exceedance.from_samples(values), formula="x.rank()")
    assert fit.r_squared > 0.5
    with pytest.raises(ValueError, match="from all rows together"):
        fit.predict(table[:3])


@pytest.mark.parametrize("times", [np.arange(14), np.arange(-1, 13), np.arange(13) + 3])
def test_curves_that_outrun_the_training_ones_are_not_cut(rng, table, values, times):
    training, new = Curves.from_grid(values), rng.normal(size=(2, len(times)))
    fit = fda.expectile_regression(training, table.y, neighbours=20)
    for ask in (fit.predict, lambda curves: fda.L2Metric().distances(training, curves)):
        with pytest.raises(ValueError, match="run past those of the training curves, 0 to 12"):
            ask(Curves.from_grid(new, times))
    if len(times) == 13:
        assert np.isnan(jax.jit(lambda y: fit.predict(Curves.from_grid(y, times)))(new)).all()

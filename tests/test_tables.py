import io

import jax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda import Curves

CLEAN = """who,when,level
b,2024-03-01 00:00,4
a,2024-03-01 00:00,0
a,2024-03-02 00:00,2
b,2024-03-03 00:00,0
"""
READERS = [
    lambda text: pd.read_csv(io.StringIO(text)),
    lambda text: pd.read_csv(io.StringIO(text)).convert_dtypes(),
    lambda text: pl.read_csv(text.encode()),
]


def read(frame, **options):
    return Curves.from_frame(frame, id="who", time="when", value="level", **options)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN + ",,\n\n",
        CLEAN + "a,2024-03-01 00:00,0\n",
        CLEAN + "a,2024-03-01 06:00,\n",
        CLEAN.replace("\na,", "\n a ,", 1).replace(",4", ", 4 "),
        CLEAN.replace("2024-03-02 00:00", "2024-03-02"),
    ],
)
def test_tables_as_people_save_them(reader, text):
    result = fda.exceedance(read(reader(text)))
    assert result.ids.tolist() == ["a", "b"]
    assert_allclose(result.time_above(1), [0.5, 1.5])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",4", ",High"), "`level` must hold numbers, but has 'High'"),
        (CLEAN.replace("2024-03-02", "02/03/2024"), "`when` must hold.*'02/03/2024 00:00'"),
        (CLEAN.replace("2024-03-02 00:00", ""), "`when` is missing.*curve 'a'"),
        (CLEAN.replace("\nb,", "\n,", 1), "Column 'who' is blank in row 0"),
        (CLEAN.replace("level", "Level"), "no column 'level'"),
    ],
)
def test_ambiguous_tables_name_the_column(reader, text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(reader(text))


def test_readings_at_one_time_do_not_depend_on_the_order_of_rows():
    table = pd.DataFrame(
        {"who": [1, 1, 1, 1, 2], "when": [1, 0, 1, 2, 0], "level": [5, 9, 3, 1, 7]}
    )
    for rows in (table, table[::-1]):
        assert_array_equal(read(rows).values[0], [9, 3, 5, 1])


def test_spellings_of_ids_and_headers():
    text = (
        CLEAN.replace("\na,", "\n\u00e9,", 1)
        .replace("\na,", "\ne\u0301,")
        .replace(",level", ", level")
    )
    assert read(READERS[0](text)).ids.tolist() == ["b", "\u00e9"]
    with pytest.warns(fda.JaxfdaWarning, match="'who' has 'A', 'a'"):
        read(READERS[0](CLEAN.replace("\na,", "\nA,", 1)))


def test_daylight_saving_gives_true_elapsed_time():
    times = pd.date_range("2024-11-03", "2024-11-04", freq="h", tz="America/New_York")
    table = pd.DataFrame({"who": 1, "when": times, "level": 1.0})
    polars = pl.DataFrame({"who": 1, "when": times.to_pydatetime().tolist(), "level": 1.0})
    for curves in (
        read(table),
        read(polars),
        read(table.astype({"when": str})),
        read(table.set_index(["who", "when"])),
        Curves.from_grid(table.level, table.when),
    ):
        assert_allclose(fda.exceedance(curves).duration, 25 / 24)


def test_integer_ids_survive_a_blank_row_and_a_round_trip():
    curves = read(
        pd.read_csv(io.StringIO("who,when,level\n10,0,1\n,,\n9,0,2\n9,1,3\n10,2,4\n7,0,\n"))
    )
    assert curves.ids.tolist() == [7, 9, 10] and curves.ids.dtype.kind == "i"
    assert curves.to_frame(backend="polars").rows() == [
        (9, 0, 2),
        (9, 1, 3),
        (10, 0, 1),
        (10, 2, 4),
    ]
    assert fda.exceedance(curves[1:]).to_frame([2.5]).to_dict("list") == {
        "who": [9, 10],
        "threshold": [2.5, 2.5],
        "survival": [0.5, 0.5],
        "time_above": [0.5, 1],
        "duration": [1, 2],
    }


@pytest.fixture
def study(rng):
    """Forty people for two days each, whose level is exactly linear in their covariates."""
    people = pd.DataFrame(
        {
            "who": [f"p{k:02}" for k in range(40)],
            "age": rng.uniform(20, 60, 40),
            "sex": rng.choice(["f", "m"], 40),
        }
    )
    readings = people.merge(pd.DataFrame({"day": [1, 1, 2, 2], "when": [0, 1, 0, 1]}), how="cross")
    readings["level"] = readings.age + 5 * (readings.sex == "m") + readings.when
    days = Curves.from_frame(
        readings.sample(frac=1, random_state=0), id=["who", "day"], time="when", value="level"
    )
    return people.sample(frac=1, random_state=1), fda.exceedance(days)


def median(fit, **columns):
    return fit.predict(pd.DataFrame(columns)).quantile(0.5)


def test_rows_pair_by_id_in_any_order(study):
    people, days = study
    weeks = fda.pool(days, "who")
    assert_allclose(weeks.duration, 2)
    blank = pd.concat([people, people[:1], pd.DataFrame({"who": [None]})])
    for table in (
        people,
        people.set_index("who"),
        pl.DataFrame(people.to_dict("list")),
        people.astype({"sex": "category"}),
        blank,
    ):
        for responses in (weeks, days):
            assert_allclose(
                median(fda.global_frechet(table, responses), sex=["m", "f"], age=[30, 40]),
                [35.5, 40.5],
                rtol=1e-5,
            )


def test_groups_weights_and_lone_columns_follow_their_rows(study):
    people, days = study
    weeks, ordered = fda.pool(days, "who"), people.sort_values("who")
    expected = (
        fda.global_frechet(ordered.age.to_numpy(), weeks, weights=ordered.age.to_numpy())
        .predict(30)
        .quantile(0.5)
    )
    indexed = people.set_index("who").age
    fits = [
        fda.global_frechet(people[["who", "age"]], weeks, weights=people.age),
        fda.global_frechet(people.assign(w=people.age).drop(columns="sex"), weeks, weights="w"),
        fda.global_frechet(indexed, weeks, weights=indexed),
    ]
    assert_allclose([fit.predict(30).quantile(0.5) for fit in fits], [expected] * 3, rtol=1e-5)
    assert_array_equal(fda.global_frechet(people, days, groups="who").groups[:4], [0, 0, 1, 1])
    assert fda.conformal_radius(fda.global_frechet(people, days), people, days, groups="who") < 1e-3


def test_responses_of_an_expectile_fit_pair_by_id(study):
    people, _ = study
    readings = people.merge(pd.DataFrame({"when": [0, 1]}), how="cross").rename(
        columns={"age": "level"}
    )
    fit = fda.expectile_regression(read(readings), people[["who", "age"]], neighbours=10)
    assert_allclose(fit.predict(read(readings)), people.sort_values("who").age, rtol=1e-4)


@pytest.mark.parametrize(
    "formula",
    [
        "age * sex",
        "poly(age, 2) + C(sex)",
        "center(age) + sex + np.log(age)",
        "bs(age, df=4) + sex",
        ".",
    ],
)
@pytest.mark.filterwarnings("ignore:The p-value is only approximate")
def test_formulas(study, formula):
    people, days = study
    fit = fda.global_frechet(people, days, formula=formula)
    assert_allclose(median(fit, age=[30, 40], sex=["m", "m"]), [35.5, 45.5], rtol=1e-4)
    assert fda.frechet_test(fit, jax.random.key(0), columns="age").p_value < 0.01


def test_a_formula_finds_headers_with_stray_spaces(study):
    people, days = study
    fit = fda.global_frechet(people.rename(columns=" {} ".format), days, formula="age + C(sex)")
    assert_allclose(median(fit, age=[30], sex=["m"]), 35.5, rtol=1e-5)


def test_column_names_are_never_code(study):
    people, days = study
    names = {"age": "1/0 + `x` {y}", "sex": "C(print('run'))"}
    fit = fda.global_frechet(people.rename(columns=names), days)
    assert_allclose(median(fit, **{names["age"]: [30], names["sex"]: ["m"]}), 35.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.drop(columns="who"), "no column or index named 'who'"),
        (lambda t: t[t.who != "p03"], r"no row for curves \('p03', 1\)"),
        (lambda t: pd.concat([t, t[:1].assign(age=0)]), "several rows.*column 'age'"),
        (lambda t: t.assign(age=t.age.where(t.who != "p03")), "Column 'age' of `x` is missing"),
        (
            lambda t: t.assign(age=t.age.astype(object).where(t.who != "p03", "unknown")),
            "`age` must hold numbers, but has 'unknown'",
        ),
        (
            lambda t: t.assign(age=[f"{x:.1f}".replace(".", ",") for x in t.age]),
            "`age` must hold numbers",
        ),
        (lambda t: t.assign(months=12 * t.age), "collinear columns 'age', 'months'"),
        (lambda t: t.assign(site="x"), "'site' of `x` is constant"),
    ],
)
def test_bad_covariates_name_their_cause(study, spoil, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fda.global_frechet(spoil(study[0]), study[1])


def test_bad_formulas_and_unseen_categories(study):
    with pytest.raises(ValueError, match="'sex' of `x` has 'x'"):
        median(fda.global_frechet(*study), age=[30], sex=["x"])
    with pytest.raises(ValueError, match="cannot be applied"):
        median(fda.global_frechet(*study, formula="C(age > 40) + nothing(age)"), age=[30])
    for formula, message in [
        ("height", "names column 'height'"),
        ("y ~ age", "right-hand side"),
        ("age +* (", "cannot be read"),
    ]:
        with pytest.raises(ValueError, match=message):
            fda.global_frechet(*study, formula=formula)

import itertools
import pickle

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import jaxfda as fda
from jaxfda import Curves

readings = st.lists(
    st.tuples(st.sampled_from([1, 1, 2, 9]), st.sampled_from([0, 1, 2, 4, np.nan])),
    min_size=16,
    max_size=16,
)
FINE = (np.arange(150 * 240) + 0.5) / 240


def unpack(pairs):
    steps, values = np.array(pairs).T
    values[:2], steps[1] = np.nan_to_num(values[:2]), 1
    return values, np.cumsum(steps)


def finely(values, times, interpolation, max_gap=4):
    """The curve at `FINE` times, which never meet a crossing, and NaN where it is unobserved."""
    values, times = values[~np.isnan(values)], times[~np.isnan(values)]
    after = np.searchsorted(times, FINE)
    observed = np.diff(times, prepend=-99, append=999)[after] <= max_gap
    if interpolation == "linear":
        return np.where(observed, np.interp(FINE, times, values), np.nan)
    nearest = np.abs(FINE[:, None] - times).argmin(1)
    return np.where(
        observed | (np.abs(FINE - times[nearest]) < np.median(np.diff(times)) / 2),
        values[nearest],
        np.nan,
    )


def typical(pairs):
    """Whether steps at the two sides of a gap stay apart, as they do unless `max_gap` is below the
    usual spacing.
    """
    values, times = unpack(pairs)
    return np.median(np.diff(times[~np.isnan(values)])) <= 2


def slow_spells(margins, beyond, min_length, min_break, onset):
    """The first and last place of each spell on the fine grid, run by run."""
    states, found, place, is_open = np.where(np.isnan(margins), -1, beyond), [], 0, False
    for state, run in itertools.groupby(states):
        length = len(list(run))
        if state == 1 and is_open:
            found[-1][1] = place + length
        elif state == 1 and length >= 240 * onset:
            found, is_open = [*found, [place, place + length]], True
        elif state == -1 or length >= 240 * min_break:
            is_open = False
        place += length
    return [(a, b) for a, b in found if b - a >= 240 * min_length]


@pytest.mark.parametrize(
    ("interpolation", "below", "strict", "rules"),
    [
        ("linear", False, False, (0, 0, 0)),
        ("step", False, False, (0, 0, 0)),
        ("linear", True, False, (2, 1.5, 0)),
        ("linear", False, True, (0, 2.5, 1)),
        ("step", True, True, (3, 2, 2)),
    ],
)
@given(readings.filter(typical))
def test_spells_match_a_fine_grid(interpolation, below, strict, rules, pairs):
    (values, times), sign = unpack(pairs), -1 if below else 1
    margins = sign * (finely(values, times, interpolation) - 2)
    spans = slow_spells(margins, margins > 0 if strict else margins >= 0, *rules)
    lengths = [(b - a) / 240 for a, b in spans]
    curves = Curves.from_grid(values, times, max_gap=4)
    options = dict(zip(["min_length", "min_break", "onset"], rules, strict=True))
    options |= {"below": below, "strict": strict, "interpolation": interpolation}
    found = fda.spells(curves, 2, **options)
    assert_allclose(
        np.ravel([*found, found.total]),
        [len(lengths), max(lengths, default=0), np.mean(lengths or np.nan), sum(lengths)],
        atol=1e-4,
    )
    table = found.to_frame()
    assert_allclose(table.length, lengths, atol=1e-4)
    assert_allclose(table.peak, [2 + sign * margins[a:b].max() for a, b in spans], atol=0.01)
    assert_allclose(table.area, [margins[a:b].clip(0).sum() / 240 for a, b in spans], atol=1e-3)
    if interpolation == "linear":
        assert_allclose(table[["start", "end"]], np.reshape(spans, (-1, 2)) / 240, atol=1e-4)
    inside = sum(((a <= 240 * times) & (240 * times <= b) for a, b in spans), 0 * times) > 0
    rest = fda.without_spells(curves, 2, **options)
    # A line that starts or ends on the level has a reading on the spell's very edge.
    clear = (values != 2) | (interpolation == "step")
    assert (np.isnan(rest.values[0]) == (inside | np.isnan(values)))[clear].all()


def test_spells_stay_a_tuple_of_three_and_a_pytree():
    curves = Curves.from_grid([[1, 1, 0, 1], [0, 0, 0, 1]], ids=["a", "b"])
    found = fda.spells(curves, [1, 5], interpolation="step")
    number, _, _ = found
    assert isinstance(found, tuple) and found[0] is number
    copy = pickle.loads(pickle.dumps(found))
    assert copy.to_frame(backend="polars").rows() == [
        ("a", 1, 0, 2, 2, 1, 0),
        ("a", 1, 3, 4, 1, 1, 0),
        ("b", 1, 3, 4, 1, 1, 0),
    ]
    traced = jax.jit(lambda x, gap: fda.spells(x, [1, 5], interpolation="step", min_break=gap))
    assert_allclose(traced(curves, 0.0).total, found.total)
    assert_allclose(traced(curves, 2.0).total, [[4, 0], [1, 0]])
    assert np.isnan(traced(curves, -1.0).total).all()
    with pytest.raises(TypeError, match="plain call"):
        traced(curves, 0.0).to_frame()
    assert " ".join(fda.spells(curves, 5).to_frame()) == "id start end length peak area"


def test_spells_are_listed_by_date_in_their_own_zone():
    times = pd.date_range("2024-03-30", periods=71, freq="h", tz="Europe/Paris")
    table = pd.DataFrame({"t": times, "y": (np.arange(71) % 30 >= 25) * 2.0})
    for period in (None, "day"):
        curves = Curves.from_frame(table, time="t", value="y", period=period)
        found = fda.spells(curves, 1).to_frame()
        assert list(found.start) == list(times[[25, 55]] - pd.Timedelta("30min"))
        assert list(found.end) == list(times[[30, 60]] - pd.Timedelta("30min"))
        assert str(found.start.dt.tz) == "Europe/Paris"


def test_nothing_is_drawn_across_a_dropped_spell_and_coverage_falls():
    counts = Curves.from_grid([[0, 0, 4, 6, 0, 0, 8, 0, 2, 2], [1] * 10])

    def worn(counts):
        rest = fda.without_spells(counts, 0, below=True, min_length=2, interpolation="step")
        steps, lines = fda.exceedance(rest, interpolation="step"), fda.exceedance(rest)
        return steps.duration, steps.coverage, lines.duration, steps.time_above(4)

    for found in (worn(counts), jax.jit(worn)(counts)):
        assert_allclose(found, [[6, 10], [0.6, 1], [4, 9], [3, 0]], rtol=1e-6)


def test_spells_of_a_least_length_and_of_empty_curves():
    curves = Curves.from_grid([[1, 1, 1, 0, 1, 0, 1, 1], [np.nan] * 8])
    with pytest.warns(fda.JaxfdaWarning):
        found = fda.spells(curves, [1, 2], interpolation="step", min_length=2)
    assert_allclose(found.number, [[2, 0], [np.nan] * 2])
    assert_allclose(found.mean[0], [2.5, np.nan])


@pytest.mark.filterwarnings("ignore:The joint exceedance is NaN")
@pytest.mark.parametrize(
    ("interpolation", "temperature"), [("linear", None), ("step", None), ("linear", 0.3)]
)
@given(readings.filter(typical), readings.filter(typical))
def test_joint_exceedance_on_different_times_matches_a_fine_grid(
    interpolation, temperature, first, second
):
    series = [unpack(first), unpack(second)]
    margins = np.array([finely(*one, interpolation) for one in series]) - [[1], [2]]
    margins = margins[:, ~np.isnan(margins).any(0)]
    inside = margins >= 0 if temperature is None else special.expit(margins / temperature)
    found = fda.joint_exceedance(
        [Curves.from_grid(*one, max_gap=4) for one in series],
        [1, 2],
        temperature=temperature,
        interpolation=interpolation,
    )
    assert_allclose(found, inside.prod(0).mean() if inside.size else np.nan, atol=1e-4)


def test_tables_with_other_ids_never_pair_by_position():
    def table(ids):
        rows = pd.DataFrame({"who": np.repeat(ids, 2), "t": [0, 1] * 2, "y": 1.0})
        return Curves.from_frame(rows, id="who", time="t", value="y")

    plain, first, second = Curves.from_grid(np.ones((2, 2))), table(["a", "b"]), table(["c", "d"])
    with pytest.raises(ValueError, match="share none"):
        fda.joint_exceedance([plain, first, second], [0, 0, 0])
    with pytest.raises(ValueError, match="share none"):
        first - second


def test_hot_days_with_warm_nights():
    data = fda.datasets.fort_collins()
    both = (np.asarray(data.maximum.values) >= 85) & (np.asarray(data.minimum.values) >= 55)
    assert_allclose(
        fda.joint_exceedance([data.maximum, data.minimum], [85, 55], interpolation="step"),
        both.mean(1),
        atol=1e-6,
    )
    hard, soft = (
        fda.joint_exceedance([data.maximum, data.minimum], [[85.5, 90.5], 55.5], temperature=t)
        for t in (None, 1e-3)
    )
    assert_allclose(soft, hard, atol=1e-4)


def test_derivatives(rng, x64):
    values = rng.normal(size=(2, 3, 12))

    def summary(point):
        a, b = (Curves.from_grid(y) for y in point[0])
        shares = fda.joint_exceedance([a, b], point[1]) + fda.joint_exceedance(
            [a, b], point[1], temperature=point[2]
        )
        return shares.sum() + fda.spells(a, point[1][0], min_break=0.9).longest.sum()

    oracles.assert_derivatives(summary, (values, [0.1, -0.2], 0.3), rtol=1e-4)
    level = jax.grad(lambda y: summary((y, [0.0, 0.0], 0.3)))(np.round(values))
    assert np.isfinite(level).all()


def test_area_of_a_cone_above_a_level():
    """A cone of height h over the unit disc is above u on a share (1 − u/h)² of it."""
    edges = np.sinh(np.linspace(-1, 1, 201)) / np.sinh(1)
    centres, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    radius, heights = np.hypot(centres[:, None], centres), np.linspace(1, 3, 9)
    fields = np.where(radius <= 1, heights[:, None, None] * (1 - radius), np.nan)
    areas = fda.Exceedance.from_samples(fields, np.outer(widths, widths))
    assert_allclose(areas.time_above(0.5), np.pi * (1 - 0.5 / heights) ** 2, rtol=5e-3)
    assert_allclose(fda.global_frechet(heights, areas).predict(2.2).survival(1.1), 0.25, atol=3e-3)

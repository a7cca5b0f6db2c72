import itertools

import jax
import numpy as np
import oracles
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


@pytest.mark.parametrize("interpolation", ["linear", "step"])
@given(readings.filter(typical))
def test_spells_match_a_fine_grid(interpolation, pairs):
    values, times = unpack(pairs)
    lengths = [
        len(list(run)) / 240
        for above, run in itertools.groupby(finely(values, times, interpolation) >= 2)
        if above
    ]
    found = fda.spells(Curves.from_grid(values, times, max_gap=4), 2, interpolation=interpolation)
    assert_allclose(
        np.ravel(found),
        [len(lengths), max(lengths, default=0), np.mean(lengths or np.nan)],
        atol=1e-4,
    )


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
        return shares.sum() + fda.spells(a, point[1][0]).longest.sum()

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

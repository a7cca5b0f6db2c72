import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxfda as fda
from jaxfda import Curves, Exceedance

LEVELS = (np.arange(200) + 0.5) / 200
readings = st.lists(
    st.tuples(st.integers(1, 6), st.integers(-3, 3) | st.floats(-3, 3).map(lambda x: round(x, 4))),
    min_size=2,
    max_size=16,
)


def test_a_sine_wave_follows_the_arcsine_law(x64):
    times = np.linspace(0, 2 * np.pi, 100_001)
    wave = fda.exceedance(Curves.from_grid(np.sin(times), times))
    u = np.linspace(-0.9, 0.9, 7)
    survival = np.arccos(u) / np.pi
    assert_allclose(wave.survival(u)[0], survival, atol=1e-8)
    assert_allclose(wave.quantile(LEVELS)[0], -np.cos(np.pi * LEVELS), atol=1e-8)
    density = 1 / (np.pi * np.sqrt(1 - u**2))
    assert_allclose(wave.density(u, 1e-3)[0], density, rtol=1e-4)
    assert_allclose(wave.force_of_centrality(u, 1e-3)[0], density / survival, rtol=1e-4)


@given(readings, st.integers(-4, 4))
def test_times_match_a_loop_over_segments(pairs, u):
    steps, values = np.array(pairs, float).T
    times = np.cumsum(steps)
    result = fda.exceedance(Curves.from_grid(values, times))
    above, strictly_above = (
        oracles.time_above(times, values, u),
        np.ptp(times) - oracles.time_above(times, -values, -u - 1),
    )
    assert_allclose(result.time_above(u), above, atol=1e-4)
    assert_allclose(result.time_below(u), np.ptp(times) - above, atol=1e-4)
    assert_allclose(result.time_between(u, u + 1), above - strictly_above, atol=1e-4)
    assert_allclose(result.cdf(u) + result.survival(u), 1, atol=1e-6)


@given(readings)
def test_quantiles_are_exact_with_ties_and_level_stretches(pairs):
    steps, values = np.array(pairs, float).T
    times, levels = np.cumsum(steps), np.array([0, 0.013, 0.251, 0.503, 0.777, 0.991, 1])
    found = fda.exceedance(Curves.from_grid(values, times)).quantile(levels)[0]
    assert_allclose(found, oracles.quantiles(times, values, levels), atol=1e-4)


def awkward_curves(rng, length):
    times = np.cumsum(rng.exponential(size=length))
    rough, wave = rng.normal(size=length), np.sin(20 * times / times[-1])
    outlier = np.where(np.arange(length) == 7, 1e4, rough)
    plateaus = np.clip(wave, -0.5, 0.5) + 1e-6 * rough
    counts = np.where(wave > 0, np.round(np.exp(2 * rough)), 0)
    return np.array(
        [rough, wave, np.cumsum(rough), 1e4 + 5 * wave, outlier, plateaus, counts]
    ), times


def test_quantiles_of_long_awkward_curves(rng):
    values, times = awkward_curves(rng, 3000)
    result = fda.exceedance(Curves.from_grid(values, times))
    expected = np.array([oracles.quantiles(times, y, LEVELS) for y in values])
    spread = np.ptp(expected, axis=1, keepdims=True)
    assert (np.abs(result.quantile(LEVELS) - expected) / spread).max() < 1e-3
    tabulated = np.concatenate(
        [fda.frechet_mean(result[row]).quantile(LEVELS) for row in range(len(values))]
    )
    assert np.sqrt((((tabulated - expected) / spread) ** 2).mean(1)).max() < 5e-4
    assert_array_equal(tabulated[-1, :60], 0)


def test_steps_count_days_exactly():
    curves = fda.datasets.fort_collins().maximum
    days, values = fda.exceedance(curves, interpolation="step"), np.asarray(curves.values)
    u = np.array([40, 85, 90, 110])
    assert_array_equal(days.time_above(u), (values[:, :, None] >= u).sum(1))
    assert_array_equal(days.time_between(80, 85), ((values >= 80) & (values <= 85)).sum(1))
    levels = [0, 0.25, 0.3, 0.5, 1]
    assert_array_equal(
        days.quantile(levels), np.quantile(values, levels, axis=1, method="inverted_cdf").T
    )


def test_steps_at_gaps_and_uneven_times():
    steps = fda.exceedance(
        Curves.from_grid([1, 2, 3, 4, 5, 6], [0, 2, 4, 8, 50, 52], max_gap=5), interpolation="step"
    )
    assert_allclose(-np.diff(steps.time_above([1, 2, 3, 4, 5, 6, 7])), [[2, 2, 3, 3, 2, 2]])


def test_empty_curves_are_nan_and_zero_curves_are_zero():
    values = np.array([[np.nan] * 4, [0] * 4, [np.nan, 1, np.nan, np.nan], [0, 1, 2, 3]])
    with pytest.warns(fda.JaxfdaWarning, match="curves 0, 2:") as caught:
        result = fda.exceedance(Curves.from_grid(values))
    assert len(caught) == 1
    assert_array_equal(result.time_above(1), [np.nan, 0, np.nan, 2])
    assert_array_equal(result.quantile(0.5), [np.nan, 0, np.nan, 1.5])
    assert_array_equal(result.survival(0), [np.nan, 1, np.nan, 1])


def test_density_is_one_sided_at_the_ends_of_the_range():
    ramp = fda.exceedance(Curves.from_grid([10, 14]))
    assert_allclose(
        ramp.density([9.9, 10, 10.1, 12, 14, 14.1]), [[0, 0.25, 0.25, 0.25, 0.25, 0]], rtol=1e-4
    )
    assert_allclose(ramp.force_of_centrality([12, 14, 15]), [[0.5, np.nan, np.nan]], rtol=1e-4)


def test_soft_exceedance_is_the_integral_of_the_sigmoid(rng, tolerance):
    values = np.r_[rng.normal(size=10), 0.3, 0.3, 0.3001, 0.31, 0.35]
    fine = np.interp((np.arange(14 * 20_000) + 0.5) / 20_000, np.arange(15), values)
    u = np.array([-np.inf, -2, 0.3, 1, np.inf])
    soft = fda.soft_exceedance(Curves.from_grid(values), 0.2)
    assert_allclose(
        soft.survival(u)[0], special.expit((fine - u[:, None]) / 0.2).mean(1), atol=tolerance
    )
    assert_allclose(soft.cdf(soft.quantile(LEVELS)[0])[0], LEVELS, atol=tolerance)


def test_soft_tends_to_hard(rng):
    curves = Curves.from_grid(1e3 + rng.normal(size=(3, 50)))
    hard, soft = fda.exceedance(curves), fda.soft_exceedance(curves, 1e-4)
    assert_allclose(soft.survival([999, 1000.5]), hard.survival([999, 1000.5]), atol=1e-4)
    assert_allclose(soft.quantile(LEVELS), hard.quantile(LEVELS), atol=1e-3, rtol=0)
    flat = fda.soft_exceedance(Curves.from_grid([2, 2, 2]), 0.5)
    assert_allclose(
        flat.quantile([0, 0.1, 0.5, 1])[0], stats.logistic(2, 0.5).ppf([0, 0.1, 0.5, 1]), rtol=1e-5
    )
    assert_allclose(flat.density(2.5, 1e-2), stats.logistic(2, 0.5).pdf(2.5), rtol=1e-3)


@pytest.mark.parametrize("kind", ["linear", "step", "soft"])
def test_derivatives(rng, x64, kind):
    values = rng.normal(size=(3, 30))
    curves = Curves.from_grid(
        np.where(rng.random(values.shape) < 0.2, np.nan, values), np.cumsum(rng.uniform(1, 2, 30))
    )

    def summary(point):
        values, u, q, temperature = point
        moved = curves.with_values(values)
        result = (
            fda.soft_exceedance(moved, temperature)
            if kind == "soft"
            else fda.exceedance(moved, interpolation=kind)
        )
        return (
            (result.quantile(q) ** 2).sum()
            + result.time_above(u).sum()
            + result.force_of_centrality(u).sum()
        )

    oracles.assert_derivatives(summary, (values, 0.2, rng.uniform(0.01, 0.99, 20), 0.3))


def test_derivatives_of_long_curves_are_those_of_the_exact_quantiles(rng, x64):
    values, direction, times = rng.normal(size=400), rng.normal(size=400), np.arange(400.0)
    curves = Curves.from_grid(values)
    _, found = jax.jvp(
        lambda y: fda.frechet_mean(fda.exceedance(curves.with_values(y[None]))).quantile(LEVELS)[0],
        (values,),
        (direction,),
    )
    ahead, behind = (
        oracles.quantiles(times, values + step * direction, LEVELS) for step in (1e-7, -1e-7)
    )
    assert_allclose(found, (ahead - behind) / 2e-7, atol=1e-5)


def test_ties_and_constants_have_sensible_derivatives():
    values = jnp.array([[1.0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 2, 3]])
    shift = jax.jacrev(
        lambda c: fda.exceedance(Curves.from_grid(values + c)).quantile([0, 0.5, 1])
    )(0.0)
    assert_allclose(shift, 1, rtol=1e-5)
    assert_allclose(
        jax.grad(lambda u: fda.exceedance(Curves.from_grid(values)).time_above(u)[2])(2.0), -1
    )


def test_from_samples_with_weights_and_masks(rng):
    values, weights = rng.normal(size=(3, 4, 5)), rng.random((4, 5))
    values[0, 0] = np.nan
    result = Exceedance.from_samples(values, weights)
    assert_allclose(result.time_above(0.1), (weights * (values >= 0.1)).sum((1, 2)), rtol=1e-5)
    assert_allclose(result.coverage, [weights[1:].sum() / weights.sum(), 1, 1], rtol=1e-6)
    expected = np.quantile(
        values[1].ravel(), LEVELS, weights=weights.ravel(), method="inverted_cdf"
    )
    assert_allclose(result.quantile(LEVELS)[1], expected, rtol=1e-6)


def test_from_quantiles():
    result = Exceedance.from_quantiles([[0, 0, 4], [np.nan, 1, 2]], [0.1, 0.5, 0.9], duration=10)
    assert_allclose(result.time_above([-1, 0, 2, 4, 5])[0], [10, 10, 3, 1, 0], rtol=1e-6)
    assert_allclose(result.quantile([0, 0.7, 1]), [[0, 2, 4], [np.nan] * 3], rtol=1e-6)
    with pytest.raises(ValueError, match=r"must not decrease.*curve 1"):
        Exceedance.from_quantiles([[0, 1], [1, 0]])
    traced = jax.jit(lambda q: Exceedance.from_quantiles(q).quantile(0.5))(
        jnp.array([[0.0, 1], [1, 0], [0, jnp.inf]])
    )
    assert_allclose(traced, [0.5, np.nan, np.nan])


def test_wasserstein_distances_between_uniform_laws():
    ends = np.array([[0, 1], [2, 5], [1e4, 1e4 + 1], [1e4, 1e4 + 1.5]])
    laws = fda.exceedance(Curves.from_grid(ends))
    centre, width = ends.mean(1), np.ptp(ends, axis=1)
    expected = np.hypot(centre[:, None] - centre, (width[:, None] - width) / np.sqrt(12))
    assert_allclose(fda.pairwise_wasserstein(laws), expected, rtol=1e-3)
    assert_allclose(fda.wasserstein(laws[1], laws), expected[1], rtol=1e-3)
    assert_allclose(
        fda.pairwise_wasserstein(Exceedance.from_quantiles(ends, [0, 1])), expected, rtol=1e-3
    )
    assert_allclose(
        fda.frechet_mean(laws, [1, 3, 0, 0]).quantile([0.25, 0.5]), [[2.125, 2.75]], rtol=1e-5
    )
    assert jax.grad(
        lambda y: fda.wasserstein(Exceedance.from_quantiles(y), Exceedance.from_quantiles([0, 1]))[
            0
        ]
    )(jnp.array([0.0, 1])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda e: e.quantile(1.5), "`q` must be from 0 to 1"),
        (lambda e: e.survival(np.nan), "`u` must be a number"),
        (lambda e: e.density(0, -1), "`delta` must be positive"),
        (lambda e: e.time_between(2, 1), "`low` must not exceed"),
        (lambda e: fda.frechet_mean(e, levels=10**10), "`levels` must be from 1 to"),
        (lambda e: fda.wasserstein(e, e, levels=10**10), "`levels` must be from 1 to"),
        (lambda e: fda.wasserstein(e, e[:2]), "pairwise_wasserstein"),
        (
            lambda e: fda.soft_exceedance(Curves.from_grid([1, 2]), 0),
            "`temperature` must be positive",
        ),
        (
            lambda e: fda.exceedance(Curves.from_grid([1, 2]), interpolation="cubic"),
            "'linear' or 'step'",
        ),
        (
            lambda e: fda.pairwise_wasserstein(Exceedance.from_quantiles(np.zeros((10**6, 1)))),
            "1,000,000 × 1,000,000",
        ),
    ],
)
def test_bad_input_names_its_cause(ask, message):
    with pytest.raises(ValueError, match=message):
        ask(Exceedance.from_quantiles(np.zeros((3, 2))))

"""Hessians agree with differences of gradients, inside a user's `scan` too."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import jaxfda as fda
from jaxfda import Curves

RNG = np.random.default_rng(0)
VALUES, CHANGE = RNG.normal(size=(2, 20, 7))
X, Y = RNG.random(20), VALUES[:, 0] + RNG.normal(size=20)


def curves(t):
    return Curves.from_grid(VALUES).with_values(VALUES + t * CHANGE)


def tail(regress, p, **options):
    return regress(curves(p[0]), Y * p[1], 0.7 + p[1] / 9, **options).predict(curves(0.5)[:2]).sum()


FUNCTIONS = {
    "quantiles": lambda p: (fda.exceedance(curves(p[0])).quantile(p[1] / 2) ** 2).sum(),
    "soft quantiles": lambda p: (
        fda.soft_exceedance(curves(p[0]), p[1] / 3).quantile(0.3) ** 2
    ).sum(),
    "distances": lambda p: fda.wasserstein(*(fda.exceedance(curves(t)) for t in p)).sum(),
    "local fit": lambda p: (
        fda.local_frechet(X, fda.exceedance(curves(p[0])), p[1], levels=9).r_squared
    ),
    "expectile": lambda p: fda.expectile(Y + p[0] * X, p[1] / 2, weights=X ** p[0]),
    "expectile fit": lambda p: tail(fda.expectile_regression, p, bandwidth=9 * p[1]),
    "quantile fit": lambda p: tail(fda.quantile_regression, p, neighbours=15),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_hessians(x64, function):
    def in_a_scan(point):
        return jax.lax.map(function, point[None])[0]

    along = jax.jit(lambda point, direction: jax.jvp(jax.grad(in_a_scan), (point,), (direction,)))
    point, direction = np.array([0.13, 0.87]), np.array([0.6, -0.8])
    ahead, behind = (along(point + step * direction, direction)[0] for step in (1e-6, -1e-6))
    assert_allclose(along(point, direction)[1], (ahead - behind) / 2e-6, rtol=1e-4, atol=1e-7)


def test_a_metric_with_a_root_has_the_derivatives_of_its_values(x64):
    twice = Curves.from_grid(VALUES.repeat(2, 0)[:35])

    def error(w):
        def metric(a, b):
            return jnp.linalg.norm(w * (a - b))

        options = {"metric": metric, "locating": metric, "bandwidth": 9.0}
        return fda.expectile_regression(twice, Y.repeat(2)[:35], 0.8, **options).cv_error

    oracles.assert_derivatives(error, np.linspace(1, 2, 7))


def test_metrics_that_differ_only_in_a_custom_derivative_are_told_apart():
    def gradient(factor):
        @jax.custom_jvp
        def size(difference):
            return jnp.sum(difference**2)

        size.defjvp(lambda x, dx: (size(*x), factor * 2 * jnp.sum(x[0] * dx[0])))
        fit = fda.expectile_regression(
            curves(0), Y, metric=lambda a, b: size(a - b), bandwidth=40, slopes=0
        )
        return jax.grad(lambda t: fit.predict(curves(t)[:1])[0])(0.5)

    once = gradient(1.0)
    assert once != 0
    assert_allclose(gradient(3.0), 3 * once, rtol=1e-5)

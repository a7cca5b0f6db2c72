import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxfda as fda


def bowl(h):
    return 4 / h + h


def test_does_not_depend_on_the_units_of_parameter_or_loss():
    tuned = jax.vmap(
        lambda unit, size, start: fda.tune(lambda h: size * bowl(h / unit), start * unit)
    )(jnp.array([1, 1e-6, 1e6, 1]), jnp.array([1, 1e6, 1e-9, 1]), jnp.array([0.1, 50, 0.01, 1e5]))
    assert_allclose(tuned.value, [2, 2e-6, 2e6, 2], rtol=2e-3)
    assert tuned.converged.all() and (np.diff(tuned.history) <= 1e-5 * tuned.history[:, 1:]).all()


def test_a_pytree_along_a_curved_valley(x64):
    def loss(p):
        return (1.5 - p["a"]) ** 2 + 20 * jnp.sum((p["b"] - p["a"] ** 2) ** 2)

    tuned = fda.tune(loss, {"a": 0.3, "b": jnp.array([1.0, 4.0])}, max_steps=200)
    assert_allclose([tuned.value["a"], *tuned.value["b"]], [1.5, 2.25, 2.25], rtol=1e-5)
    assert len(tuned.history) == tuned.steps == len(tuned.path["b"])


def test_bounds():
    tuned = fda.tune(lambda p: bowl(p[0]) + bowl(p[1] * p[0] / 3), (5.0, 1.0), lower=(3, None))
    assert_allclose(tuned.value, (3, 2), rtol=2e-3)
    assert tuned.at_edge and tuned.converged


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_any_optimizer(optimizer):
    tuned = fda.tune(bowl, 0.5, optimizer=optimizer)
    assert_allclose(tuned.value, 2, rtol=1e-2)
    assert tuned.converged


def test_steps_into_nan_are_taken_back():
    assert_allclose(
        fda.tune(lambda h: jnp.where(h > 2.1, jnp.nan, bowl(h)), 0.1).value, 2, rtol=2e-3
    )


def test_the_result_is_constant_to_differentiation():
    assert_allclose(
        jax.grad(lambda a: a * fda.tune(lambda h: a / h + h, 1.0).value)(4.0), 2, rtol=2e-3
    )


def test_failures_are_reported():
    with pytest.warns(fda.JaxfdaWarning, match="not converged"):
        assert not fda.tune(bowl, 0.5, optimizer=optax.sgd(1e-7), max_steps=20).converged
    with pytest.raises(ValueError, match="`init` must be positive"):
        fda.tune(bowl, -1.0)
    with pytest.raises(ValueError, match="not finite at `init`"):
        fda.tune(lambda h: jnp.log(-h), 1.0)


def test_a_loss_sees_the_data_of_the_moment_and_compiles_once(compilations):
    data = {}

    def loss(h):
        return jnp.sum((jnp.log(h) - data["logs"]) ** 2)

    def check(target, loss):
        data["logs"] = np.log(target) + np.array([-1.0, 1.0])
        assert_allclose(fda.tune(loss, 1.0).value, target, rtol=1e-3)

    check(2, loss)
    with compilations() as seen:
        check(5, loss)
        check(7, lambda h: loss(h))
    assert not seen


def test_a_loss_with_no_slope_is_not_called_converged():
    with pytest.warns(fda.JaxfdaWarning, match="no slope"):
        assert not fda.tune(lambda h: jnp.floor(h), 2.5).converged

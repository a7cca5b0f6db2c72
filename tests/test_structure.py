"""The rules of `docs/design.md` that a program can check."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfda as fda
from jaxfda._regression import newton, simplex

PACKAGE = Path(fda.__file__).parent
LAYERS = [
    "_runtime",
    "_checks",
    "_math",
    "_data",
    "_smoothing",
    "_distributions",
    "_regression",
    "_inference",
]
FUNCTIONS = [x for x in map(vars(fda).get, fda.__all__) if inspect.isfunction(x)]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way_and_only_the_runtime_knows_of_tracers(layer):
    for file in (PACKAGE / layer).glob("*.py"):
        text = file.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                assert node.module.partition(".")[0] in LAYERS[: LAYERS.index(layer)], file
        if layer not in LAYERS[:2]:
            assert not re.search(
                r"is_concrete|Tracer|jax\.core|equinox\.internal|on_threads", text
            ), file


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_public_functions_are_typed_and_say_what_they_return(function):
    parameters = inspect.signature(function).parameters.values()
    types = [str(p.annotation) for p in parameters if p.kind is not p.VAR_KEYWORD]
    assert "typing.Any" not in types
    assert "Args:" in function.__doc__ and "Returns:" in function.__doc__


@pytest.mark.parametrize(
    ("regress", "solver", "loss"),
    [
        (fda.expectile_regression, newton, "expectile_loss"),
        (fda.quantile_regression, simplex, "pinball_loss"),
    ],
)
def test_the_solvers_minimise_the_public_losses(rng, spy, regress, solver, loss):
    calls, curves = spy(solver, loss), fda.Curves.from_grid(rng.normal(size=(9, 4)))
    with jax.disable_jit():
        regress(curves, rng.normal(size=9), 0.8, neighbours=9).predict(curves[0])
    assert calls


def test_the_pinball_loss_has_a_subgradient_at_zero():
    slopes = jax.vmap(jax.grad(fda.pinball_loss), (0, None))(np.array([-1.0, 0.0, 1.0]), 0.9)
    np.testing.assert_allclose(slopes, [-0.1, 0, 0.9], atol=1e-7)


def test_the_persistent_cache_holds_every_program(tmp_path):
    script = Path(__file__).with_name("programs.py")
    command = [sys.executable, script, "with_persistent_cache", tmp_path]
    first, second = (list(map(int, subprocess.check_output(command).split())) for _ in range(2))
    assert first[0] > 5 and second == [0, sum(first)]

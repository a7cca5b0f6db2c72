"""The examples in docstrings are tests."""

import doctest
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfda as fda

MODULES = [
    importlib.import_module(info.name) for info in pkgutil.walk_packages(fda.__path__, "jaxfda.")
]
NAMES = {"fda": fda, "jax": jax, "jnp": jnp, "np": np}
EXAMPLES = [
    test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, globs=NAMES)
    if test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name.rsplit(".")[-1])
def test_docstring(example):
    with np.printoptions(precision=3):
        assert doctest.DocTestRunner().run(example).failed == 0

"""The examples in docstrings and in the manual are tests."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfda as fda

ROOT = Path(__file__).parent.parent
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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_manual(page):
    text = page.read_text(encoding="utf-8")
    if page.name != "recipes.md":  # Those need real tables, and have their own tests.
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"::: jaxfda\.(\w+)", reference)) == sorted([*fda.__all__, "sklearn"])

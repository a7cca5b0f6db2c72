"""Compile users' functions by what they compute, not by which Python object they are.

`jit` knows a function by its identity. So it compiles each new lambda, and misses a global that an
old function reads. Tracing afresh and comparing the traces has neither fault, and is quick.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.extend.linear_util import WrappedFun

from .records import Record

# Most of a trace is calls of compiled functions, whose own traces JAX reuses.
_known: weakref.WeakKeyDictionary[Any, frozenset] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Steps:
    jaxpr: Any = dataclasses.field(compare=False)
    signature: Hashable
    result: Any


class Traced(Record):
    """A function as it stood when traced. The arrays that it closed over are its leaves."""

    constants: list[Any]
    steps: _Steps = eqx.field(static=True)

    @staticmethod
    def of(function: Callable[..., Any], *examples: Any) -> "Traced":
        closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
        steps = _Steps(closed.jaxpr, signature(closed.jaxpr), jax.tree.structure(result))
        return Traced(list(closed.consts), steps)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.steps.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return self.steps.result.unflatten(leaves)


def signature(jaxpr: Any) -> Hashable:
    """Equal for traces that compute the same from the same arguments and constants."""
    numbers: dict[Any, int] = {}

    def named(atoms: list[Any]) -> tuple:
        return tuple(
            (
                x.aval,
                _content(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)),
            )
            for x in atoms
        )

    def step(equation: Any) -> tuple:
        # Beside a trace, a function is its source or a rule for transforming it, and is made anew
        # each time.
        traced = any(True for _ in jaxprs_in_params(equation.params))
        settings = tuple(
            (name, _of_setting(value))
            for name, value in equation.params.items()
            if not (traced and (callable(value) or isinstance(value, WrappedFun)))
        )
        return equation.primitive, settings, named(equation.invars), named(equation.outvars)

    return (
        named([*jaxpr.constvars, *jaxpr.invars]),
        tuple(map(step, jaxpr.eqns)),
        named(jaxpr.outvars),
    )


def _of_setting(value: Any) -> Hashable:
    """Anything unfamiliar is compared by its own equality, which at worst misses a match."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _known:
            parts = (
                signature(getattr(value, "jaxpr", value)),
                _of_setting(getattr(value, "consts", ())),
            )
            _known[value] = frozenset([parts])  # Unlike a tuple, it remembers its hash.
        return _known[value]
    if isinstance(value, tuple | list):
        return type(value), *map(_of_setting, value)
    if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        return _content(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def _content(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    """An array's type and shape, and a digest of its entries."""
    kind = str(getattr(array, "dtype", type(array)))
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return kind, array.shape, hashlib.sha256(array.tobytes()).digest()


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)

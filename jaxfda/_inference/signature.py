"""Tell that two traces are the same program, in a fraction of the time it takes to lower one."""

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.extend.linear_util import WrappedFun

# The functions that a replicate calls are mostly compiled ones, whose traces JAX reuses.
_known: weakref.WeakKeyDictionary[Any, frozenset] = weakref.WeakKeyDictionary()


def signature(value: Any) -> Hashable:
    """Equal for traces, or parts of them, that compute the same. Anything unfamiliar is compared
    by its own equality, which at worst misses a match.
    """
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _known:  # Unlike a tuple, a frozen set remembers its hash.
            _known[value] = frozenset([_of_trace(value)])
        return _known[value]
    if isinstance(value, tuple | list):
        return type(value), *map(signature, value)
    if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        return _content(value)
    return (type(value), value) if isinstance(value, Hashable) else object()


def _content(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    """An array's type and shape, and a digest of its entries."""
    kind = str(getattr(array, "dtype", type(array)))
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return kind, array.shape, hashlib.sha256(array.tobytes()).digest()


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def _of_trace(trace: Any) -> Hashable:
    jaxpr = getattr(trace, "jaxpr", trace)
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
            (name, signature(value))
            for name, value in equation.params.items()
            if not (traced and (callable(value) or isinstance(value, WrappedFun)))
        )
        return equation.primitive, settings, named(equation.invars), named(equation.outvars)

    return (
        signature(getattr(trace, "consts", ())),
        named([*jaxpr.constvars, *jaxpr.invars]),
        tuple(map(step, jaxpr.eqns)),
        named(jaxpr.outvars),
    )

"""Compile users' functions by what they compute, not by which Python object they are.

`jit` knows a function by its identity. So it compiles each new lambda, and misses a global that an
old function reads. Tracing afresh and comparing the traces has neither fault, and is quick.
"""

import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import equinox as eqx
import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.extend.linear_util import WrappedFun
from jaxtyping import PyTree

from .arrays import as_working, is_key

NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
# Most of a trace is calls of compiled functions, whose own traces JAX reuses.
_known: weakref.WeakKeyDictionary[Any, frozenset] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Portable:
    """Something of the user's that a fit holds, such as an optimiser, and that is made of closures.

    The standard `pickle` cannot save those, so cloudpickle does it when the user pickles the fit.
    """

    value: Any

    def __getstate__(self) -> "_Saved":
        return _Saved(self.value)

    def __setstate__(self, state: tuple[Any]) -> None:
        object.__setattr__(self, "value", state[0])


class _Saved(NamedTuple):
    value: Any

    def __reduce__(self) -> tuple:
        return cloudpickle.loads, (cloudpickle.dumps((self.value,)),)


class Snapshot:
    """A function that other processes receive as it stood when this was made."""

    def __init__(self, function: Callable[..., Any]):
        self.function, self.saved = function, cloudpickle.dumps(function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple:
        return cloudpickle.loads, (self.saved,)


@dataclasses.dataclass(frozen=True)
class _Steps:
    jaxpr: Any = dataclasses.field(compare=False)
    signature: Hashable
    result: Any
    """The result's pytree structure."""
    source: tuple[Portable, tuple] | None = dataclasses.field(default=None, compare=False)
    """The function and its example arguments, since a trace cannot be pickled."""

    def __reduce__(self) -> tuple:
        return _traced_again, (self.source, digest(self.jaxpr, []))


class Traced(eqx.Module):
    """A function as it stood when traced. The arrays that it closed over are its leaves."""

    constants: list[Any]
    steps: _Steps = eqx.field(static=True)

    @staticmethod
    def of(function: Callable[..., Any], *examples: Any) -> "Traced":
        """For a function that will not be differentiated."""
        # A new lambda each time, or JAX would reuse an old trace.
        closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
        steps = _Steps(closed.jaxpr, signature(closed.jaxpr), jax.tree.structure(result))
        return Traced(list(closed.consts), steps)

    @staticmethod
    def with_derivatives(function: Callable[..., Any], *examples: Any) -> "Traced":
        """A trace does not show custom derivatives, so any that it has are traced too."""
        traced = Traced.of(function, *examples)
        steps = traced.steps
        custom = any("custom_" in step.primitive.name for step in equations(steps.jaxpr))
        rules = _second_derivative(traced, examples) if custom else None
        steps = _Steps(
            steps.jaxpr, (steps.signature, rules), steps.result, (Portable(function), examples)
        )
        # Copies, which the user cannot go on to change and which, unlike a trace's own, pickle.
        constants = [as_working(x) if isinstance(x, np.ndarray) else x for x in traced.constants]
        return Traced(constants, steps)

    @property
    def cost(self) -> int:
        """The size of its largest intermediate array."""
        steps = equations(self.steps.jaxpr)
        return max([1, *(getattr(x.aval, "size", 1) for step in steps for x in step.outvars)])

    @property
    def shapes(self) -> PyTree:
        """The shape and type of each array in the result."""
        shapes = [
            jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in self.steps.jaxpr.outvars
        ]
        return self.steps.result.unflatten(shapes)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.steps.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return self.steps.result.unflatten(leaves)


def _second_derivative(traced: Traced, examples: tuple) -> Hashable:
    """The signature of a trace that runs through a function's first and second derivatives."""

    def gradient(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def total(point: Any) -> Any:
            return sum((x**2).sum() for x in jax.tree.leaves(function(point)))

        return eqx.filter_grad(total)

    try:
        closed = jax.make_jaxpr(gradient(gradient(lambda point: point[0](*point[1]))))(
            (traced, examples)
        )
    except (NotImplementedError, TypeError, ValueError):
        return object()  # With no way to compare it, it shares no compilation.
    return _of_setting(closed)


def _traced_again(source: tuple[Portable, tuple], expected: str) -> _Steps:
    steps = Traced.with_derivatives(source[0].value, *source[1]).steps
    if digest(steps.jaxpr, []) != expected:
        raise ValueError(
            "This fit's `metric` or `locating` function has changed since. Fit it again."
        )
    return steps


def equations(jaxpr: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """A trace's equations, and those of each trace within it."""
    seen = set() if seen is None else seen
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from equations(inner, seen)


def digest(jaxpr: Any, constants: list[Any]) -> str:
    """Like `signature`, but the same in every process that has the same libraries."""

    @functools.cache
    def of_set(parts: frozenset) -> str:
        return hashlib.sha256(repr(sorted(map(text, parts))).encode()).hexdigest()

    def text(part: Any) -> str:
        if isinstance(part, tuple):
            return f"({','.join(map(text, part))})"
        return (
            of_set(part) if isinstance(part, frozenset) else re.sub(r"0x[0-9a-f]+", "", repr(part))
        )

    return of_set(frozenset([(signature(jaxpr), *map(_content, constants))]))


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
        return object(), repr(value)
    return type(value), value


def _content(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    """An array's type and shape, and a digest of its entries."""
    kind = str(getattr(array, "dtype", type(array)))
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return kind, array.shape, hashlib.sha256(array.tobytes()).digest()

"""Decide what runs at once and what is compiled, and branch cheaply in either case."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox.internal as eqxi
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .arrays import AnyArray, Tree, as_under_jit, is_concrete, namespace, on_cpu, view
from .threads import CPU_OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])


def _jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    def traced(*arguments: Any, **settings: Any) -> Any:
        return function(*as_under_jit(arguments), **settings)

    return jax.jit(traced, static_argnames=static, **options)


def compiled(function: Function) -> Function:
    """`jax.jit`, with keyword-only arguments static and concrete arguments evaluated at once."""
    jitted, on_host = _jit(function), _jit(function, compiler_options=CPU_OPTIONS)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not is_concrete(arguments):
            return jitted(*arguments, **options)
        with jax.core.eval_context():
            return (on_host if on_cpu() else jitted)(*arguments, **options)

    return cast(Function, call)


def staged(function: Function) -> Function:
    """For functions that only direct compiled pieces: Python if concrete, else one `jit`."""
    jitted = _jit(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not is_concrete(arguments):
            return jitted(*arguments, **options)
        with jax.core.eval_context():
            return function(*arguments, **options)

    return cast(Function, call)


def everywhere(condition: AnyArray) -> AnyArray:
    """Whether a condition holds throughout, across `vmap` too, so that `cond` still skips work."""
    if is_concrete(condition):
        return bool(view(condition).all())
    return eqxi.unvmap_all(jnp.all(condition))


def shortcut(
    applies: AnyArray, quick: Callable[[], Tree], general: Callable[[], Tree], rows: int
) -> Tree:
    """`quick()` if it applies, else `general()`. Either may give one row for all `rows`."""
    if is_concrete(applies):
        return quick() if applies else general()

    def expanded(branch: Callable[[], Tree]) -> Callable[[], Tree]:
        return lambda: jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), branch())

    return jax.lax.cond(applies, expanded(quick), expanded(general))


def with_rule_kept(function: Callable[..., Tree], *primals: PyTree) -> Tree:
    """A `custom_jvp` function's result, for its own rule to return.

    When JAX reverses a `scan`, it strips such calls of their rules, and a second derivative then
    silently loses a term. It leaves whole a branch whose condition may vary, so this hides in one.
    """
    probe = jnp.stack([leaf.ravel()[:1].sum() for leaf in jax.tree.leaves(primals)])
    shapes = jax.eval_shape(function, *primals)
    return jax.lax.cond(
        everywhere((probe == probe) | (probe != probe)),
        lambda: function(*primals),
        lambda: jax.tree.map(jnp.zeros_like, shapes),
    )


def repeat(
    unfinished: Callable[[Tree], AnyArray], advance: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """`lax.while_loop`, which runs in Python if it starts from concrete values."""
    if not is_concrete(state):
        return jax.lax.while_loop(unfinished, advance, state)
    while unfinished(state):
        state = advance(state)
    return state


def each(function: Callable[[Any], AnyArray], stacked: PyTree) -> AnyArray:
    """`lax.map`, which compiles its function once; or a loop of plain calls on concrete arrays."""
    if not is_concrete(stacked):
        return jax.lax.map(function, stacked)
    count = len(jax.tree.leaves(stacked)[0])
    results = [view(function(jax.tree.map(operator.itemgetter(k), stacked))) for k in range(count)]
    return namespace(*results).stack(results)


def settled(tree: Tree) -> Tree:
    """The same arrays, computed in full and once.

    On a CPU, XLA drops its own barriers. It then repeats cheap work for each use, or fuses it into
    a loop that it cannot vectorise. It does not look through a loop, here one that never runs.
    """
    return jax.tree.map(_settled, tree) if on_cpu() else tree


@jax.custom_jvp
def _settled(array: Array) -> Array:
    never = jax.lax.optimization_barrier(jnp.array(False))
    return jax.lax.while_loop(
        lambda state: state[0],
        lambda state: (state[0], jax.lax.optimization_barrier(state[1])),
        (never, array),
    )[1]


_settled.defjvp(lambda primals, tangents: (_settled(*primals), *tangents))

"""Compile functions, and branch or loop between them whether or not they are being traced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import equinox.internal as eqxi
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .arrays import AnyArray, Tree, is_concrete, on_cpu, on_host, surely, take_rows, to_jax
from .tracing import Traced

Function = TypeVar("Function", bound=Callable[..., Any])
Options: TypeAlias = tuple[tuple[str, Any], ...]

# Optimising a program costs a few tenths of a second, which only a large job earns back. So a job's
# size sets the level. Nothing else does, or the same call could round differently the next time.
_TINY_ARRAY, _TINY_WORK = 2**16, 2**20
_MODERATE_WORK = 2**23
_WIDE_VECTORS = "xla_cpu_prefer_vector_width", 512  # By default half of a wide unit is idle.
_ONE_CORE = "xla_disable_hlo_passes", "cpu-parallel-task-assigner"
# XLA's older emitters compile quickest. Later versions refuse the option.
_QUICKLY = (
    ("xla_llvm_disable_expensive_passes", True),
    ("xla_cpu_parallel_codegen_split_count", 2),
    *[("xla_cpu_use_fusion_emitters", False)] * (jax.__version_info__ < (0, 11)),
)


def compiler_options(largest: int, work: int = 0, *, alone: bool = True) -> Options:
    """XLA's options for a job that runs `alone`, or else on every core.

    `largest` is the size of its largest input, and `work` about how many numbers it handles in all.
    """
    if not on_cpu():
        return ()
    if max(largest, work) > _MODERATE_WORK:
        return (_WIDE_VECTORS,) if alone else (_WIDE_VECTORS, _ONE_CORE)
    tiny = largest <= _TINY_ARRAY and work <= _TINY_WORK
    return *_QUICKLY, _ONE_CORE, ("xla_backend_optimization_level", int(not tiny))


@functools.cache
def jitted(function: Callable[..., Any], options: Options = ()) -> Callable[..., Any]:
    """`jax.jit` with keyword-only arguments static."""
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    def on_jax_arrays(*arguments: Any, **settings: Any) -> Any:
        # `jit` converts NumPy's arrays itself, unless the user has disabled it.
        return function(*to_jax(arguments), **settings)

    return jax.jit(on_jax_arrays, static_argnames=static, compiler_options=dict(options) or None)


def compiled(function: Function) -> Function:
    """`jitted`, for a function of JAX arrays. On concrete ones it runs at once, even in `jit`."""

    @functools.wraps(function)
    def call(*arguments: Any, **settings: Any) -> Any:
        if not is_concrete(arguments):
            return jitted(function)(*arguments, **settings)
        leaves = jax.tree.leaves(arguments, lambda node: isinstance(node, Traced))
        # A user's function is passed in to be called many times, and may hold any amount of work.
        largest = max(
            (8 * x.cost if isinstance(x, Traced) else np.size(x) for x in leaves), default=0
        )
        with jax.core.eval_context():
            results = jitted(function, compiler_options(largest, 4 * largest))(
                *arguments, **settings
            )
        return jax.tree.map(on_host, results)

    return cast(Function, call)


def compiled_if_traced(function: Function) -> Function:
    """For a function that only directs compiled ones, with `either`, `repeat` and the like.

    A plain call runs it in Python, so only the branches taken are compiled, and each piece may use
    every core.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **settings: Any) -> Any:
        if not is_concrete(arguments):
            return jitted(function)(*arguments, **settings)
        with jax.core.eval_context():
            return function(*jax.tree.map(on_host, arguments), **settings)

    return cast(Function, call)


def everywhere(condition: AnyArray) -> AnyArray:
    """Whether a condition holds throughout, across `vmap` too, so that `cond` still skips work."""
    return surely(condition) if is_concrete(condition) else eqxi.unvmap_all(jnp.all(condition))


def most_steps(count: Array) -> Array:
    """A loop's length, made the same across `vmap`, so that no step has to be masked."""
    return eqxi.unvmap_max(count).astype(jnp.int32)


def either(
    condition: AnyArray, quick: Callable[[], Tree], general: Callable[[], Tree], rows: int = 0
) -> Tree:
    """`quick()` if a condition holds everywhere, and else `general()`.

    If `rows` is given, either may return one row that stands for so many.
    """
    if is_concrete(condition):
        return quick() if surely(condition) else general()

    def expanded(branch: Callable[[], Tree]) -> Callable[[], Tree]:
        return lambda: jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), branch())

    branches = map(expanded, (quick, general)) if rows else (quick, general)
    return jax.lax.cond(everywhere(condition), *branches)


def repeat(
    unfinished: Callable[[Tree], AnyArray], advance: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """`lax.while_loop`, which runs in Python if it starts from concrete values."""
    if not is_concrete(state):
        return jax.lax.while_loop(unfinished, advance, state)
    while unfinished(state):
        state = advance(state)
    return state


def in_turn(function: Callable[[Any], AnyArray], stacked: PyTree) -> AnyArray:
    """`lax.map`, which runs in Python over concrete arrays."""
    if not is_concrete(stacked):
        return jax.lax.map(function, stacked)
    count = len(jax.tree.leaves(stacked)[0])
    return np.stack([function(take_rows(stacked, k)) for k in range(count)])

"""Where arrays live, and how to touch them without compiling.

Every JAX operation compiles once for each new shape. So the light work around an estimator (checks,
padding, slicing) runs in NumPy when the data are concrete and on the CPU, and in JAX otherwise.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import equinox.internal as eqxi
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .threads import on_threads

# A NumPy array, a JAX array or a tracer. The two libraries' stubs do not combine usefully.
AnyArray: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])
Tree = TypeVar("Tree")

_ALIGNMENT = 64  # XLA adopts a host buffer without copying it when it is aligned to this.
_SMALL = 2**12
_SLAB = 2**20
_LARGEST_PADDED = 2**21  # Beyond this many numbers, a padded copy costs more than it saves.


def float_type() -> np.dtype:
    """The working precision, which follows JAX's."""
    return np.dtype(np.float64 if jax.config.read("jax_enable_x64") else np.float32)


def epsilon() -> float:
    return float(np.finfo(float_type()).eps)


def is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def devices() -> list[Any]:
    """Every device that JAX sees, unless the user has chosen a default one."""
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    return jax.devices(chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def view(array: AnyArray) -> AnyArray:
    """The same data as a NumPy array if that is free, and otherwise unchanged."""
    if isinstance(array, jax.core.Tracer):
        return array
    if isinstance(array, jax.Array):
        first, *others = array.sharding.device_set
        if others or first.platform != "cpu":
            return array
    return np.asarray(array)


def namespace(*arrays: AnyArray) -> Any:
    """`jax.numpy` if any of these is a JAX array, and otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def host_buffer(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory for `adopt`. NumPy asks for huge pages, so filling it is several times faster."""
    if math.prod(shape) < _SMALL:
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def adopt(buffers: PyTree) -> Any:
    """Hand JAX some buffers that nobody else will write to."""
    with jax.core.eval_context():
        return jax.device_put(buffers, may_alias=True)


def to_jax(array: AnyArray) -> Array:
    """A JAX array, floats in the working precision, that shares no memory with a NumPy input."""
    array = own(array)
    return array if isinstance(array, jax.Array) else adopt(array)


def own(array: AnyArray) -> AnyArray:
    """`to_jax` for arrays that users never see: NumPy input stays NumPy, which `jit` takes more
    cheaply.
    """
    if not isinstance(array, jax.Array):
        array = np.asarray(array)
    is_float = array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating)
    dtype = float_type() if is_float else jax.dtypes.canonicalize_dtype(array.dtype)
    if isinstance(array, jax.Array):
        if array.dtype == dtype:
            return array
        with eagerly(array):
            return array.astype(dtype)
    if array.size < _SMALL:
        return np.array(array, dtype)
    buffer = host_buffer(array.shape, dtype)

    def copy(rows: slice) -> None:
        with np.errstate(over="ignore"):  # Callers report the infinities that result.
            buffer[rows] = array[rows]

    on_threads(copy, _slabs(array))
    return buffer


def extremes(array: np.ndarray) -> tuple[Any, Any]:
    """The least and greatest entry, or NaN if there is one; reading each slab only once from
    memory.
    """
    found = []
    on_threads(lambda rows: found.append((array[rows].min(), array[rows].max())), _slabs(array))
    return np.min(found), np.max(found)


def _slabs(array: np.ndarray) -> list[slice]:
    step = max(_SLAB * len(array) // array.size, 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def eagerly(tree: PyTree) -> contextlib.AbstractContextManager:
    """Work on concrete data is done at once, even inside `jit`, so that it can be checked."""
    return jax.core.eval_context() if is_concrete(tree) else contextlib.nullcontext()


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    return jax.jit(
        function, static_argnames=[p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    )


def compiled(function: Function) -> Function:
    """`jax.jit`, with keyword-only arguments static and concrete arguments evaluated at once."""
    jitted = _jit(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        with eagerly(arguments):
            return jitted(*arguments, **options)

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


def unfused(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`, with the arguments computed in full beforehand.

    On a CPU, XLA drops its own barriers and may fuse cheap work into a loop that it then cannot
    vectorise. It does not look through a `cond`, here one that always takes the same branch.
    """
    if not on_cpu():
        return function(*arguments)
    probe = jax.lax.stop_gradient(jax.tree.leaves(arguments)[0]).reshape(-1)[0]
    always = everywhere((probe >= 0) | ~(probe > 0))
    nothing = jax.eval_shape(function, *arguments)
    return jax.lax.cond(
        always, function, lambda *_: jax.tree.map(jnp.zeros_like, nothing), *arguments
    )


def take_rows(tree: Tree, index: Any, count: int | None = None) -> Tree:
    """Index each leaf's first axis. With `count` given, a leaf of one row stands for that many."""

    def take(leaf: AnyArray) -> Array:
        if count is not None and len(leaf) < count:
            return leaf
        with eagerly((leaf, index)):
            leaf = view(leaf)
            return to_jax(leaf[index] if is_concrete(index) else jnp.asarray(leaf)[index])

    return jax.tree.map(take, tree)


def bucket(size: int) -> int:
    """Round up to one of four sizes in each doubling, so similar inputs share a compilation."""
    step = max(16, 2 ** max(size.bit_length() - 3, 0))
    return -(-size // step) * step


def padded_length(array: AnyArray, axis: int) -> int:
    """The length to pad an axis to. Only small concrete arrays on the host are worth padding."""
    length = array.shape[axis]
    worthwhile = isinstance(view(array), np.ndarray) and array.size <= _LARGEST_PADDED
    return bucket(length) if worthwhile else length


def pad(array: AnyArray, length: int, fill: Any = None, *, axis: int = 0) -> AnyArray:
    """Lengthen an axis with `fill`, or by repeating its last entry."""
    present = array.shape[axis]
    if present == length:
        return array
    array = view(array)
    before = (slice(None),) * (axis % array.ndim)
    if isinstance(array, np.ndarray):
        shape = list(array.shape)
        shape[axis] = length
        result = host_buffer(tuple(shape), array.dtype)
        result[*before, :present] = array
        result[*before, present:] = array[*before, -1:] if fill is None else fill
        return result
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - present)
    with eagerly(array):
        return (
            jnp.pad(array, widths, "edge")
            if fill is None
            else jnp.pad(array, widths, constant_values=fill)
        )


def trim(array: AnyArray, length: int, *, axis: int = 0) -> Array:
    """Undo `pad`."""
    if array.shape[axis] == length:
        return array
    return take_rows(array, (*(slice(None),) * (axis % array.ndim), slice(length)))

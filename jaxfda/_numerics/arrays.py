"""Where arrays live, and how to touch them without compiling.

Every JAX operation compiles once for each new shape. So the light work around an estimator (checks,
padding, slicing) runs in NumPy when the data are concrete and on the CPU, and in JAX otherwise.
"""

import contextlib
import math
from typing import Any, TypeAlias, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .threads import on_threads

# A NumPy array, a JAX array or a tracer. The two libraries' stubs do not combine usefully.
AnyArray: TypeAlias = Any
Tree = TypeVar("Tree")

_ALIGNMENT = 64  # XLA adopts a host buffer without copying it when it is aligned to this.
_SMALL = 2**12
_SLAB = 2**20


def float_type() -> np.dtype:
    """The working precision, which follows JAX's."""
    return np.dtype(np.float64 if jax.config.read("jax_enable_x64") else np.float32)


def epsilon() -> float:
    return float(np.finfo(float_type()).eps)


def is_float(array: AnyArray) -> bool:
    return array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating)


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


def numpy_for(tree: PyTree) -> Any:
    """NumPy unless something here is traced, for light work that is worth a trip to the host."""
    return np if is_concrete(tree) else jnp


def host_buffer(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory for `adopt`. NumPy asks for huge pages, so filling it is several times faster."""
    if math.prod(shape) < _SMALL:
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def adopt(buffers: PyTree) -> Any:
    """Hand JAX some buffers that nobody else will write to. It takes some 30 µs for each."""

    def put(buffer: AnyArray) -> Array:
        if not isinstance(buffer, np.ndarray):
            return buffer
        with jax.core.eval_context():
            return jax.device_put(buffer, may_alias=True)

    return jax.tree.map(put, buffers)


def to_jax(array: AnyArray) -> Array:
    """A JAX array, floats in the working precision, that shares no memory with a NumPy input."""
    return adopt(own(array))


def own(array: AnyArray) -> AnyArray:
    """`to_jax` for internal arrays. NumPy input stays NumPy, which `jit` takes more cheaply."""
    if not isinstance(array, jax.Array):
        array = np.asarray(array)
    dtype = float_type() if is_float(array) else jax.dtypes.canonicalize_dtype(array.dtype)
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


def as_under_jit(tree: Tree) -> Tree:
    """Compiled code expects JAX arrays, which `jit` makes of NumPy's unless it is disabled."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, tree)


def extremes(array: np.ndarray) -> tuple[Any, Any]:
    """The least and greatest entry, or NaN if there is one. Each slab is read while cached."""
    if array.size <= _SLAB:
        return array.min(), array.max()
    found = []
    on_threads(lambda rows: found.append((array[rows].min(), array[rows].max())), _slabs(array))
    return np.min(found), np.max(found)


def _slabs(array: np.ndarray) -> list[slice]:
    step = max(_SLAB * len(array) // array.size, 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def eagerly(tree: PyTree) -> contextlib.AbstractContextManager:
    """Work on concrete data is done at once, even inside `jit`, so that it can be checked."""
    return jax.core.eval_context() if is_concrete(tree) else contextlib.nullcontext()


def take_rows(tree: Tree, index: Any, count: int | None = None) -> Tree:
    """Index each leaf's first axis. With `count` given, a leaf of one row stands for that many."""

    def take(leaf: AnyArray) -> Array:
        if count is not None and len(leaf) < count:
            return leaf
        with eagerly((leaf, index)):
            leaf = view(leaf)
            return to_jax(leaf[index] if is_concrete(index) else jnp.asarray(leaf)[index])

    return jax.tree.map(take, tree)

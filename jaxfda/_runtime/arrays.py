"""Where arrays live, and whether their values are known yet.

Every JAX operation compiles once for each new shape, even a reshape. So on a CPU, concrete arrays
pass between compiled functions as NumPy views, which cost nothing to make. The few operators and
methods that join those functions work alike on NumPy arrays and on tracers, and compile nothing.
"""

import contextlib
import math
from typing import Any, TypeAlias, TypeVar

import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .threads import on_threads

# A NumPy array, a JAX array or a tracer. The two libraries' stubs do not combine usefully.
AnyArray: TypeAlias = Any
Tree = TypeVar("Tree")

_ALIGNMENT = 64  # XLA takes a host buffer without copying it when it is aligned to this.
_SMALL = 2**12
_SLAB = 2**20


def float_type() -> np.dtype:
    """The working precision, which follows JAX's."""
    return np.dtype(np.float64 if jax.config.read("jax_enable_x64") else np.float32)


def epsilon() -> float:
    return float(np.finfo(float_type()).eps)


def is_float(array: AnyArray) -> bool:
    return array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def devices() -> list[Any]:
    """Every device that JAX sees, unless the user has chosen a default one."""
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    return jax.devices(chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def known(tree: PyTree) -> Any:
    """The same arrays as NumPy's, for a check or a message; or None if any is traced."""
    return jax.tree.map(np.asarray, tree) if is_concrete(tree) else None


def surely(condition: AnyArray) -> bool:
    """Whether a condition is known to hold throughout, which a traced one is not."""
    return is_concrete(condition) and bool(np.all(np.asarray(condition)))


def eagerly(tree: PyTree) -> contextlib.AbstractContextManager:
    """Work on concrete arrays is done at once, even inside `jit`, so that it can be checked."""
    return jax.core.eval_context() if is_concrete(tree) else contextlib.nullcontext()


def held_constant(tree: Tree) -> Tree:
    """`stop_gradient`, which leaves concrete arrays concrete."""
    return jax.tree.map(lambda x: x if is_concrete(x) else jax.lax.stop_gradient(x), tree)


def on_host(array: AnyArray) -> AnyArray:
    """The same data as a NumPy array if that is free, and otherwise unchanged."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return array
    first, *others = array.sharding.device_set
    return array if others or first.platform != "cpu" or is_key(array) else np.asarray(array)


def as_working(array: AnyArray) -> AnyArray:
    """An array that a user cannot go on to change, with any floats in the working precision."""
    if not isinstance(array, jax.Array):
        array = np.asarray(array)
    dtype = float_type() if is_float(array) else jax.dtypes.canonicalize_dtype(array.dtype)
    if isinstance(array, jax.Array):
        with eagerly(array):
            return array if array.dtype == dtype else array.astype(dtype)
    buffer = host_buffer(array.shape, dtype)

    def copy(rows: Any) -> None:
        with np.errstate(over="ignore"):  # Callers report the infinities that result.
            buffer[rows] = array[rows]

    on_threads(copy, _slabs(array))
    return buffer


def to_jax(tree: Tree) -> Tree:
    """Results as JAX arrays, for a user. Nothing else may write to them, as they are not copied."""

    def put(array: AnyArray) -> Array:
        if not isinstance(array, np.ndarray | np.generic):
            return array
        with jax.core.eval_context():
            return jax.device_put(array, may_alias=True)

    return jax.tree.map(put, tree)


def host_buffer(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory that JAX can share. NumPy asks for huge pages, so it fills several times faster."""
    if math.prod(shape) < _SMALL:
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def surely_finite(array: AnyArray) -> bool:
    """Whether an array is known to hold neither NaN nor infinity."""
    if not is_concrete(array):
        return False
    array, found = np.asarray(array), []
    on_threads(lambda rows: found.append(np.isfinite(array[rows]).all()), _slabs(array))
    return all(found)


def _slabs(array: np.ndarray) -> list[Any]:
    if array.size <= _SLAB:
        return [...]
    step = max(_SLAB * len(array) // array.size, 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def where(condition: AnyArray, first: AnyArray, second: AnyArray) -> AnyArray:
    """`where` between compiled functions, which arrays have no operator for."""
    arrays = [on_host(x) for x in (condition, first, second)]
    with eagerly(arrays):
        return (jnp if any(isinstance(x, jax.Array) for x in arrays) else np).where(*arrays)


def take(array: AnyArray, index: Any) -> AnyArray:
    """`array[index]` between compiled functions, where only the index may be traced."""
    array = on_host(array) if is_concrete(index) else jnp.asarray(array)
    if isinstance(array, np.ndarray):
        return array[index]
    with eagerly((array, index)):
        return array[index]


def take_rows(tree: Tree, index: Any, count: int = 0) -> Tree:
    """Index each leaf's first axis. A leaf with one row stands for all `count`, and is kept."""
    return jax.tree.map(lambda leaf: leaf if count > 1 == len(leaf) else take(leaf, index), tree)

"""Map a function over rows in chunks of bounded size.

Under a transformation the chunks run in a `lax.map`. In a plain call on the CPU they run on a pool
of threads instead: XLA keeps sorts, scatters and loops on one core, and a chunk's shape does not
depend on the number of rows, so a longer data set compiles nothing new.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .arrays import (
    AnyArray,
    Tree,
    adopt,
    as_under_jit,
    eagerly,
    host_buffer,
    is_concrete,
    on_cpu,
    view,
)
from .ordering import positions
from .padding import pad
from .staging import everywhere
from .threads import ONE_CORE_OPTIONS, cores, on_threads

# Numbers in a chunk's largest intermediate array: about a cache on a CPU, far more on a GPU.
_CPU_BUDGET = 2**17
_ACCELERATOR_BUDGET = 2**26
BLOCK = 16
_KEPT = "jaxfda.kept"


class _Task(NamedTuple):
    """A function with its static options, hashable so that `jit` can cache on it."""

    function: Callable[..., PyTree]
    options: tuple[tuple[str, Any], ...]
    by_row: bool

    def __call__(self, rows: PyTree, shared: tuple) -> PyTree:
        def apply(rows: PyTree) -> PyTree:
            return self.function(rows, *shared, **dict(self.options))

        if not self.by_row:
            return apply(rows)
        count = _count(rows)
        axes = jax.tree.map(lambda leaf: 0 if len(leaf) == count else None, rows)
        squeezed = jax.tree.map(lambda leaf: leaf if len(leaf) == count else leaf[0], rows)
        return jax.vmap(apply, (axes,))(squeezed)


def map_chunks(
    function: Callable[..., PyTree],
    rows: PyTree,
    *shared: PyTree,
    cost: int,
    internal: bool = False,
    **options: Any,
) -> Any:
    """Stack `function(chunk, *shared, **options)` over chunks of `rows`.

    Each leaf of `rows` has a row for each item, or a single row that all items share. `cost` is the
    size of one row's intermediate arrays. `function` must be defined at module level and `options`
    hashable, or every call would compile. `internal` results may be left as NumPy arrays.
    """
    return _map(_Task(function, tuple(options.items()), False), rows, shared, cost, internal)


def map_rows(
    function: Callable[..., PyTree],
    rows: PyTree,
    *shared: PyTree,
    cost: int,
    internal: bool = False,
    **options: Any,
) -> Any:
    """`map_chunks` for a function of a single row."""
    return _map(_Task(function, tuple(options.items()), True), rows, shared, cost, internal)


def is_shared_out(rows: PyTree, cost: int) -> bool:
    """Whether a plain call would give these rows to several threads."""
    return on_cpu() and _mesh(rows) is None and _count(rows) > _chunk_size(cost)


def spread_rows(array: Array) -> Array:
    """Put an array that spans several devices on a plain mesh, whatever mesh it came on."""
    mesh = _mesh(array)
    if mesh is None:
        return array
    spec = PartitionSpec("rows") if len(array) % mesh.size == 0 else PartitionSpec()
    with eagerly(array):
        return jax.device_put(array, NamedSharding(mesh, spec))


def _map(task: _Task, rows: PyTree, shared: tuple, cost: int, internal: bool) -> Any:
    size = _chunk_size(cost)
    if not is_concrete((rows, shared)):
        return _in_sequence(task, size, rows, shared)
    with jax.core.eval_context():
        if mesh := _mesh((rows, shared)):
            return _across_devices(task, size, mesh, rows, shared)
        if on_cpu():
            results = _across_cores(task, size, rows, shared)
            return results if internal else adopt(results)
        return _in_sequence(task, size, rows, shared)


def _chunk_size(cost: int) -> int:
    budget = _CPU_BUDGET if on_cpu() else _ACCELERATOR_BUDGET
    return _power_of_two(max(budget // max(cost, 1), 1))


def _count(rows: PyTree) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(rows))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=ONE_CORE_OPTIONS)
def _one_call(task: _Task, size: int, rows: PyTree, shared: tuple) -> PyTree:
    return _in_sequence(task, size, rows, shared)


def _across_cores(task: _Task, inner: int, rows: PyTree, shared: tuple) -> PyTree:
    count = _count(rows)
    size = inner = min(inner, _power_of_two(count))
    if count >= 8 * size * cores():
        # With plenty to share out, fewer calls cost less, and smaller chunks suit the cache better.
        size, inner = 2 * size, max(size // 2, min(size, 32))
    if size == count:
        return _one_call(task, inner, rows, shared)
    leaves, structure = jax.tree.flatten(rows)
    leaves = [view(leaf) if len(leaf) == count else leaf for leaf in leaves]

    def run(start: int) -> PyTree:
        chunk = [pad(x[start : start + size], size) if len(x) == count else x for x in leaves]
        return _one_call(task, inner, structure.unflatten(chunk), shared)

    if size > count:
        return jax.tree.map(lambda part: np.asarray(part)[:count], run(0))
    results: list[PyTree] = []
    allocating = threading.Lock()

    def compute(start: int) -> None:
        parts, shape = jax.tree.flatten(run(start))
        with allocating:  # The first chunk to finish shows what the results look like.
            if not results:
                results.extend(
                    [shape, [host_buffer((count, *x.shape[1:]), x.dtype) for x in parts]]
                )
        for result, part in zip(results[1], parts, strict=True):
            result[start : start + size] = np.asarray(part)[: count - start]

    on_threads(compute, range(0, count, size))
    return results[0].unflatten(results[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _in_sequence(task: _Task, size: int, rows: PyTree, shared: tuple) -> PyTree:
    count, (rows, shared) = _count(rows), as_under_jit((rows, shared))
    if count <= size:
        return task(rows, shared)
    # A size that divides the count spares a padded copy.
    size = min(range(size, size // 2, -1), key=lambda candidate: -count % candidate)
    total = count + -count % size
    leaves, structure = jax.tree.flatten(rows)
    stacks = [
        pad(x, total).reshape(-1, size, *x.shape[1:]) if len(x) == count else None for x in leaves
    ]

    @_recomputed
    def compute(chunk: list[AnyArray]) -> PyTree:
        merged = [leaf if part is None else part for part, leaf in zip(chunk, leaves, strict=True)]
        return task(structure.unflatten(merged), shared)

    return jax.tree.map(
        lambda x: x.reshape(total, *x.shape[2:])[:count], jax.lax.map(compute, stacks)
    )


def _mesh(tree: PyTree) -> Mesh | None:
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and is_concrete(leaf) and len(leaf.sharding.device_set) > 1:
            devices = sorted(leaf.sharding.device_set, key=lambda device: device.id)
            return Mesh(np.array(devices), ("rows",))
    return None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _across_devices(task: _Task, size: int, mesh: Mesh, rows: PyTree, shared: tuple) -> PyTree:
    count = _count(rows)
    total = count + -count % mesh.size
    split, whole = PartitionSpec("rows"), PartitionSpec()
    specs = jax.tree.map(lambda leaf: split if len(leaf) == count else whole, rows)
    rows = jax.tree.map(
        lambda leaf: pad(jnp.asarray(leaf), total) if len(leaf) == count else leaf, rows
    )
    local = functools.partial(_in_sequence, task, size)
    results = jax.shard_map(
        local, mesh=mesh, in_specs=(specs, whole), out_specs=split, check_vma=False
    )
    return jax.tree.map(lambda leaf: leaf[:count], results(rows, shared))


def in_blocks(function: Callable[[Array], PyTree], items: Array, size: int = BLOCK) -> PyTree:
    """While tracing, handle thresholds or the like a few at a time, to bound memory."""
    count = len(items)
    if count <= size:
        return function(items)
    blocks = pad(items, count + -count % size).reshape(-1, size, *items.shape[1:])
    results = jax.lax.map(_recomputed(function), blocks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def redo_where(mask: Array, compute: Callable[[Array], Tree], results: Tree) -> Tree:
    """While tracing, replace the rows of `results` in a mask by `compute(their indices)`.

    It works on a few at a time, and skips the work altogether once none is left.
    """
    count = len(mask)

    def skip(rows: Array) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros((len(rows), *x.shape[1:]), x.dtype), results)

    queue = positions(mask)
    redone = in_blocks(
        lambda k: jax.lax.cond(everywhere(k[0] == count), skip, compute, k),
        queue,
        min(count, BLOCK),
    )
    return jax.tree.map(lambda x, new: x.at[queue].set(new, mode="drop"), results, redone)


def kept(result: Array) -> Array:
    """Mark a small result of costly work, for reverse mode to store rather than recompute."""
    return checkpoint_name(result, _KEPT)


def _recomputed(function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """Recomputing each chunk on the way back keeps a gradient's memory as small as a value's."""
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)  # pyright: ignore[reportPrivateImportUsage]
    return jax.checkpoint(function, prevent_cse=False, policy=policy)  # pyright: ignore[reportPrivateImportUsage]

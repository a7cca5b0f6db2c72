"""Map a function over rows in chunks of bounded size.

Under a transformation the chunks run in a `lax.map`. In a plain call on the CPU they run on a pool
of threads instead: XLA keeps sorts, scatters and loops on one core, and a chunk's shape does not
depend on the number of rows, so a longer data set compiles nothing new.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .arrays import AnyArray, Tree, eagerly, host_buffer, is_concrete, on_cpu, on_host
from .compiling import Options, compiler_options, everywhere, jitted
from .sizes import pad
from .threads import cores, on_threads

# Numbers in a chunk's largest intermediate array: about a cache on a CPU, far more on a GPU.
_CPU_BUDGET = 2**17
_ACCELERATOR_BUDGET = 2**26
BLOCK = 16
ALONE = 2**18  # The least cost at which each row is a chunk, and its program is optimised.
_STORED = "jaxfda.stored"


class _Task(NamedTuple):
    """A function with its static options, hashable so that `jit` can cache on it."""

    function: Callable[..., PyTree]
    options: Options
    by_row: bool

    def __call__(self, rows: PyTree, shared: tuple) -> PyTree:
        def apply(rows: PyTree) -> PyTree:
            return self.function(rows, *shared, **dict(self.options))

        return vmap_rows(apply, rows) if self.by_row else apply(rows)


def vmap_rows(function: Callable[[Any], Tree], rows: PyTree) -> Tree:
    """`vmap`, for which a leaf of one row is shared by all."""
    count = count_rows(rows)
    axes = jax.tree.map(lambda leaf: 0 if len(leaf) == count else None, rows)
    squeezed = jax.tree.map(lambda leaf: leaf if len(leaf) == count else leaf[0], rows)
    return jax.vmap(function, (axes,))(squeezed)


def map_chunks(
    function: Callable[..., PyTree],
    rows: PyTree,
    *shared: PyTree,
    cost: int,
    repeats: int = 1,
    **options: Any,
) -> Any:
    """Stack `function(chunk, *shared, **options)` over chunks of `rows`.

    Args:
        function: Defined at module level, or every call would compile.
        rows: Each leaf has a row for each item, or a single row that all items share.
        shared: Arrays that every chunk sees whole.
        cost: The size of one row's intermediate arrays.
        repeats: About how often that work is done, by a loop in the function or around this call.
        options: Hashable, and fixed while tracing.
    """
    return _map(_Task(function, tuple(options.items()), False), rows, shared, cost, repeats)


def map_rows(
    function: Callable[..., PyTree],
    rows: PyTree,
    *shared: PyTree,
    cost: int,
    repeats: int = 1,
    **options: Any,
) -> Any:
    """`map_chunks` for a function of a single row."""
    return _map(_Task(function, tuple(options.items()), True), rows, shared, cost, repeats)


def count_rows(rows: PyTree) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(rows))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _map(task: _Task, rows: PyTree, shared: tuple, cost: int, repeats: int) -> Any:
    budget = _CPU_BUDGET if on_cpu() else _ACCELERATOR_BUDGET
    size = power_of_two(max(budget // max(cost, 1), 1))
    if not is_concrete((rows, shared)):
        return jitted(_in_sequence)(rows, shared, task=task, size=size)
    with jax.core.eval_context():
        if mesh := _mesh((rows, shared)):
            return jitted(_on_mesh)(rows, shared, task=task, size=size, mesh=mesh)
        if on_cpu():
            return _on_cores(rows, shared, task, size, cost * repeats)
        return jitted(_in_sequence)(rows, shared, task=task, size=size)


def _in_sequence(rows: PyTree, shared: tuple, *, task: _Task, size: int) -> PyTree:
    count = count_rows(rows)
    if count <= size:
        return task(rows, shared)
    # A size that divides the count spares a padded copy.
    size = min(range(size, size // 2, -1), key=lambda candidate: -count % candidate)
    own, common = eqx.partition(rows, lambda leaf: len(leaf) == count)
    return in_blocks(lambda chunk: task(eqx.combine(chunk, common), shared), own, size)


def _on_cores(rows: PyTree, shared: tuple, task: _Task, size: int, work: int) -> PyTree:
    count = count_rows(rows)
    total, (leaves, structure) = power_of_two(count), jax.tree.flatten(rows)
    sizes = [total * math.prod(x.shape[1:]) for x in leaves]
    size, largest = min(size, total), max([*sizes, *map(np.size, jax.tree.leaves(shared))])
    program = jitted(_in_sequence, compiler_options(largest, total * work, alone=total == 1))

    inner = size
    if count >= 8 * size * cores():
        # With plenty to share out, fewer calls cost less, and smaller chunks suit the cache better.
        size, inner = 2 * size, max(size // 2, min(size, 32))

    def run(start: int) -> PyTree:
        chunk = [
            pad(on_host(x)[start : start + size], size) if len(x) == count else x for x in leaves
        ]
        found = program(structure.unflatten(chunk), shared, task=task, size=inner)
        return jax.tree.map(lambda x: np.asarray(x)[: count - start], found)

    if count <= size:
        return run(0)
    results: list[PyTree] = []
    allocating = threading.Lock()

    def store(start: int) -> None:
        found = run(start)
        with allocating:  # The first chunk to finish shows what the results look like.
            if not results:
                results.append(
                    jax.tree.map(lambda x: host_buffer((count, *x.shape[1:]), x.dtype), found)
                )
        jax.tree.map(lambda whole, part: np.copyto(whole[start:][:size], part), results[0], found)

    on_threads(store, range(0, count, size))
    return results[0]


def _mesh(tree: PyTree) -> Mesh | None:
    """The devices that some concrete array is spread over, if there are several."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and is_concrete(leaf) and len(leaf.sharding.device_set) > 1:
            return Mesh(np.array(sorted(leaf.sharding.device_set, key=lambda d: d.id)), ("rows",))
    return None


def on_plain_mesh(array: Array) -> Array:
    """Put an array that spans several devices on a mesh of rows, whatever mesh it came on."""
    if (mesh := _mesh(array)) is None:
        return array
    spec = PartitionSpec("rows") if len(array) % mesh.size == 0 else PartitionSpec()
    with eagerly(array):
        return jax.device_put(array, NamedSharding(mesh, spec))


def _on_mesh(rows: PyTree, shared: tuple, *, task: _Task, size: int, mesh: Mesh) -> PyTree:
    return across_devices(functools.partial(_in_sequence, task=task, size=size), rows, shared, mesh)


def across_devices(
    function: Callable[[PyTree, Any], PyTree], rows: PyTree, shared: PyTree, mesh: Mesh
) -> PyTree:
    """While tracing, give each device its share of the rows for `function(rows, shared)`."""
    count, split, whole = count_rows(rows), PartitionSpec("rows"), PartitionSpec()
    specs = jax.tree.map(lambda x: split if len(x) == count else whole, rows)
    total = count + -count % mesh.size
    rows = jax.tree.map(lambda x: pad(x, total) if len(x) == count else x, rows)
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=(specs, whole), out_specs=split, check_vma=False
    )
    return jax.tree.map(lambda x: x[:count], sharded(rows, shared))


def in_blocks(function: Callable[[Any], PyTree], items: PyTree, size: int = BLOCK) -> PyTree:
    """While tracing, stack `function` over a few items at a time, to bound memory.

    Reverse mode computes each block again, so a gradient needs no more memory than a value.
    """
    count = count_rows(items)
    if count <= size:
        return function(items)
    total = count + -count % size
    blocks = jax.tree.map(lambda x: pad(x, total).reshape(total // size, size, *x.shape[1:]), items)
    policy = jax.checkpoint_policies.save_only_these_names(_STORED)  # pyright: ignore[reportPrivateImportUsage]
    results = jax.lax.map(jax.checkpoint(function, prevent_cse=False, policy=policy), blocks)  # pyright: ignore[reportPrivateImportUsage]
    return jax.tree.map(lambda x: x.reshape(total, *x.shape[2:])[:count], results)


def stored_for_reverse_mode(result: Array) -> Array:
    """Mark a small result of costly work, which `in_blocks` should not compute again."""
    return checkpoint_name(result, _STORED)


def redo_where(mask: AnyArray, compute: Callable[[AnyArray], Tree], results: Tree) -> Tree:
    """Replace the rows of `results` in a mask by `compute(their indices)`, if there are any."""
    count = len(mask)
    if is_concrete((mask, results)):
        if not len(rows := np.flatnonzero(np.asarray(mask))):
            return results
        results = jax.tree.map(np.array, results)
        jax.tree.map(lambda x, new: operator.setitem(x, rows, new), results, compute(rows))
        return results

    def skip(rows: Array) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros((len(rows), *x.shape[1:]), x.dtype), results)

    def some(rows: Array) -> Tree:
        return jax.lax.cond(everywhere(rows[0] == count), skip, compute, rows % count)

    (queue,) = jnp.nonzero(mask, size=count, fill_value=count)
    redone = in_blocks(some, queue)
    return jax.tree.map(lambda x, new: x.at[queue].set(new, mode="drop"), results, redone)

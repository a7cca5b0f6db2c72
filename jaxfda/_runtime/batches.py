"""Run a user's function on many indices or rows, a batch at a time, on every device."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .arrays import AnyArray, devices, host_buffer, is_concrete, is_key, on_cpu, to_jax
from .chunks import BLOCK, across_devices, in_blocks, map_rows, power_of_two
from .compiling import Options, compiler_options
from .threads import cores, on_threads
from .tracing import Traced, digest, equations

# Numbers in a batch's largest intermediate array.
_CPU_BUDGET = 2**18
_ACCELERATOR_BUDGET = 2**27
_LAPACK = {x for x in vars(jax.lax.linalg).values() if isinstance(x, Primitive)}
_STEPS = 8  # About how many passes a user's function makes over its largest array.
_one_at_a_time = threading.Lock()


class Batches:
    """`function(i)` for each i below `count`. Each device computes `size` of them at once."""

    def __init__(self, function: Callable[[Array], PyTree], count: int, size: int | None = None):
        self.function, self.count = Traced.of(function, np.uint32(0)), count
        self.cost = self.function.cost
        budget = _CPU_BUDGET if on_cpu() else _ACCELERATOR_BUDGET
        fitting = min(power_of_two(budget // self.cost // 2 + 1), 2**16)
        # A short run needs no more than its share on each device.
        self.size = min(size or fitting, power_of_two(-(-count // len(devices()))))

    @property
    def is_traced(self) -> bool:
        """Whether the function closes over tracers, so that it cannot run until later."""
        return not is_concrete(self.function)

    def fingerprint(self) -> str | None:
        """A digest of all that decides the results; None if some come from a Python callback."""
        jaxpr = self.function.steps.jaxpr
        if any("callback" in step.primitive.name and step.outvars for step in equations(jaxpr)):
            return None
        partitionable = jax.config.jax_threefry_partitionable  # pyright: ignore[reportAttributeAccessIssue]
        return digest(jaxpr, [*self.function.constants, partitionable])

    def all(self) -> PyTree:
        """Every result, stacked."""
        if self.is_traced:
            batch = functools.partial(
                _batch, self.function.steps, constants=self.function.constants
            )
            return self.assemble(in_blocks(batch, jnp.arange(self.count, dtype="u4"), self.size))
        leaves = self.allocate()
        for _ in self.fill(leaves, 0):
            pass
        return self.assemble(leaves)

    def allocate(self) -> list[np.ndarray]:
        """Room for the leaves of all results, with any random keys as their raw data."""
        leaves = jax.tree.leaves(self.function.shapes)
        shapes = [jax.eval_shape(jax.random.key_data, x) if is_key(x) else x for x in leaves]
        return [host_buffer((self.count, *x.shape), x.dtype) for x in shapes]

    def fill(self, leaves: list[np.ndarray], done: int) -> Iterator[int]:
        """Compute the results after the first `done`, yielding from time to time how many are."""
        if done == self.count:
            return
        mesh, rounds = Mesh(np.array(devices()), ("rows",)), 1
        stride, workers = self.size * mesh.size, self.workers
        options = compiler_options(
            self.cost, power_of_two(self.count) * self.cost // 8, alone=workers == 1
        )
        if devices()[0].platform == "gpu":  # Triton can take minutes over one batched product.
            options = (("xla_gpu_enable_triton_gemm", False),)
        program = _program(self.function.steps, self.size, mesh, options)
        with jax.core.eval_context():
            constants = [_on_every_device(x, mesh) for x in self.function.constants]

        def store(first: int) -> None:
            with jax.core.eval_context():
                parts = program(constants, np.uint32(first), np.uint32(self.count - 1))
            for leaf, part in zip(leaves, parts, strict=True):
                leaf[first : first + stride] = np.asarray(part)[: self.count - first]

        while done < self.count:
            started, stop = time.monotonic(), min(done + rounds * workers * stride, self.count)
            on_threads(store, range(done, stop, stride))
            yield (done := stop)
            if workers > 1 and time.monotonic() - started < 0.1:
                rounds *= 2  # Longer rounds leave cores idle less often.

    def assemble(self, leaves: list[AnyArray]) -> PyTree:
        shapes, structure = jax.tree.flatten(self.function.shapes)
        pairs = zip(to_jax(leaves), shapes, strict=True)
        return structure.unflatten([_as_keys(x, a.dtype) if is_key(a) else x for x, a in pairs])

    @property
    def workers(self) -> int:
        """How many batches should run at once.

        XLA gives one CPU device little parallelism within a batch, so each core runs its own. But
        batched LAPACK calls share XLA's thread pool, and several at once can deadlock it.
        """
        if not on_cpu() or len(devices()) > 1:
            return 1
        if not _calls_lapack(self.function):
            return cores()
        batch = jax.make_jaxpr(functools.partial(_batch, self.function.steps))
        steps = equations(batch(np.zeros(self.size, np.uint32), self.function.constants).jaxpr)
        batched = any(x.primitive in _LAPACK and x.invars[0].aval.ndim > 2 for x in steps)
        return 1 if batched else cores()


def over_rows(function: Traced, rows: np.ndarray) -> PyTree:
    """Stack `function(row)`, sharing the rows among the cores unless LAPACK could deadlock them."""
    function = to_jax(function)
    if not (on_cpu() and _calls_lapack(function)):
        return map_rows(_called, rows, function, cost=function.cost, repeats=_STEPS)
    with _one_at_a_time:  # Dask calls from several threads.
        parts = [
            map_rows(_called, rows[k : k + BLOCK], function, cost=1, repeats=function.cost * _STEPS)
            for k in range(0, len(rows), BLOCK)
        ]
    return jax.tree.map(lambda *blocks: np.concatenate(blocks), *parts)


def _called(row: Array, function: Traced) -> PyTree:
    return function(row)


def _calls_lapack(function: Traced) -> bool:
    return any(step.primitive in _LAPACK for step in equations(function.steps.jaxpr))


def _batch(steps: Any, indices: Array, constants: list[Array]) -> list[Array]:
    def one(index: Array) -> list[Array]:
        leaves = jax.tree.leaves(Traced(constants, steps)(index))
        return [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in leaves]

    if len(indices) == 1:
        return [x[None] for x in one(indices[0])]
    # Under `vmap`, the rbg generators would draw a whole batch from its first key.
    values = (x.aval for step in equations(steps.jaxpr) for x in step.outvars)
    rbg = any("rbg" in str(x.dtype) for x in values if is_key(x))
    return jax.lax.map(one, indices) if rbg else jax.vmap(one)(indices)


@functools.lru_cache(32)
def _program(steps: Any, size: int, mesh: Mesh, options: Options) -> Callable[..., Any]:
    """Shared by all functions with the same `steps`, whichever Python object they came from."""

    def run(constants: list[Array], first: Array, last: Array) -> list[Array]:
        # Slots past the last index repeat it, so a remainder needs no compilation of its own.
        indices = jnp.minimum(first + jnp.arange(size * mesh.size, dtype="u4"), last)
        if mesh.size == 1:
            return _batch(steps, indices, constants)
        return across_devices(functools.partial(_batch, steps), indices, constants, mesh)

    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.jit(run, out_shardings=replicated, compiler_options=dict(options) or None)


def _as_keys(data: Array, dtype: Any) -> Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), dtype)))


def _on_every_device(array: AnyArray, mesh: Mesh) -> Array:
    sharding = NamedSharding(mesh, PartitionSpec())
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if is_key(array):
        return _as_keys(_on_every_device(jax.random.key_data(array), mesh), array.dtype)
    # Every process runs the same program, so each supplies its own copy.
    return jax.make_array_from_process_local_data(sharding, np.asarray(array), np.shape(array))

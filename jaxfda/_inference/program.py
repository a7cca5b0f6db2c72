"""Trace one replicate, and compile batches of it for all devices."""

import functools
import hashlib
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .._numerics.arrays import devices, on_cpu
from .._numerics.threads import ONE_CORE_OPTIONS, cores
from .._numerics.tracing import digest, equations, is_key, signature

# Numbers in a batch's largest intermediate array.
_CPU_BUDGET = 2**18
_ACCELERATOR_BUDGET = 2**27
_KEPT_EXECUTABLES = 32
_executables: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()


class Program(NamedTuple):
    """A traced replicate, with the arrays that it closed over made explicit."""

    jaxpr: Any
    constants: list[Any]
    result: PyTree
    """The shape and type of one replicate's result."""

    @staticmethod
    def of(fn: Callable[[Array, Array], PyTree], key: Array) -> "Program":
        closed, result = jax.make_jaxpr(fn, return_shape=True)(key, np.uint32(0))
        if not jax.tree.leaves(result):
            raise ValueError("`fn` must return at least one array.")
        return Program(closed.jaxpr, list(closed.consts), result)

    def replicate(self, constants: list[Any], key: Array, index: Array) -> list[Array]:
        """The leaves of one result, with any random keys as their raw data."""
        leaves = jax.core.eval_jaxpr(self.jaxpr, constants, jax.random.fold_in(key, index), index)
        return [jax.random.key_data(x) if is_key(x) else jnp.asarray(x) for x in leaves]

    def assemble(self, leaves: list[Array]) -> PyTree:
        shapes, structure = jax.tree.flatten(self.result)
        pairs = zip(leaves, shapes, strict=True)
        return structure.unflatten(
            [_as_keys(x, like.dtype) if is_key(like) else x for x, like in pairs]
        )

    def batch_size(self) -> int:
        """As many replicates as keep the largest intermediate array within a device's budget."""
        sizes = (getattr(x.aval, "size", 1) for step in equations(self.jaxpr) for x in step.outvars)
        largest = max([1, *sizes])
        budget = _CPU_BUDGET if on_cpu() else _ACCELERATOR_BUDGET
        return min(2 ** int(math.log2(max(budget / largest, 1))), 2**16)

    def fingerprint(self) -> str | None:
        """A digest of all that decides the results; None if some come from a Python callback."""
        if any(
            "callback" in step.primitive.name and step.outvars for step in equations(self.jaxpr)
        ):
            return None
        return digest(self.jaxpr, [*self.constants, jax.config.jax_threefry_partitionable])  # pyright: ignore[reportAttributeAccessIssue]

    def batch(self, constants: list[Any], key: Array, indices: Array) -> list[Array]:
        """Several replicates, stacked."""
        one = functools.partial(self.replicate, constants, key)
        if len(indices) == 1:
            return [x[None] for x in one(indices[0])]
        # Under `vmap`, the rbg generators draw a whole batch from its first key.
        values = [key, *(x.aval for step in equations(self.jaxpr) for x in step.outvars)]
        in_turn = any("rbg" in str(x.dtype) for x in values if is_key(x))
        return jax.lax.map(one, indices) if in_turn else jax.vmap(one)(indices)

    def compile(self, key: Array, size: int) -> tuple[Callable[[int, int], list[np.ndarray]], int]:
        """A function of `(first, last)` that runs `size` replicates on each device, from `first`
        on.

        Slots past `last` repeat it, so a remainder needs no compilation of its own. Also gives how
        many calls should run at once.
        """
        mesh = Mesh(np.array(devices()), ("replicates",))
        everywhere, split = PartitionSpec(), PartitionSpec("replicates")

        def run(constants: list[Any], key: Array, first: Array, last: Array) -> list[Array]:
            indices = jnp.minimum(first + jnp.arange(size * mesh.size, dtype=jnp.uint32), last)
            if mesh.size == 1:
                return self.batch(constants, key, indices)
            sharded = jax.shard_map(
                self.batch,
                mesh=mesh,
                in_specs=(everywhere, everywhere, split),
                out_specs=split,
                check_vma=False,
            )
            return sharded(constants, key, indices)

        replicated = NamedSharding(mesh, everywhere)
        shared: tuple[Any, Any] = jax.tree.map(
            lambda x: _replicate(x, replicated), (self.constants, key)
        )
        arguments = *shared, np.uint32(0), np.uint32(0)

        def lower() -> tuple[Any, int]:
            return _compile(
                jax.jit(run, out_shardings=replicated, keep_unused=True).lower(*arguments), mesh
            )

        settings = repr(jax.config.values), *map(jax.typeof, jax.tree.leaves(shared))
        executable: Callable[..., Any] = run
        workers = 1
        if not jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            executable, workers = _remembered((signature(self.jaxpr), size, mesh, settings), lower)

        def call(first: int, last: int) -> list[np.ndarray]:
            return [np.asarray(x) for x in executable(*shared, np.uint32(first), np.uint32(last))]

        return call, workers


def _as_keys(data: Array, dtype: Any) -> Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), dtype)))


def _replicate(array: Any, sharding: NamedSharding) -> Array:
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if is_key(array):
        return _as_keys(_replicate(jax.random.key_data(array), sharding), array.dtype)
    # Every process runs the same program, so each supplies its own copy.
    return jax.make_array_from_process_local_data(sharding, np.asarray(array), np.shape(array))


def _compile(lowered: Any, mesh: Mesh) -> tuple[Any, int]:
    """The executable, and how many calls of it should run at once."""
    text = lowered.as_text()
    # XLA gives one CPU device little parallelism within a batch, so each core runs its own.
    # Batched LAPACK calls are the exception: several at once can deadlock.
    batched_lapack = re.search(r'@lapack_.*num_batch_dims = "[1-9]', text)
    workers = cores() if on_cpu() and mesh.size == 1 and not batched_lapack else 1
    options = dict(ONE_CORE_OPTIONS) if workers > 1 else {}
    if devices()[0].platform == "gpu":  # Triton can take minutes to compile one batched product.
        options["xla_gpu_enable_triton_gemm"] = False
    if "callback" in text:  # The text does not say which Python function would be called.
        return lowered.compile(options), workers
    # Other libraries' traces can hold objects that are made anew each time, yet lower alike.
    types = tuple(str(argument.dtype) for argument in jax.tree.leaves(lowered.args_info))
    identity = hashlib.sha256(text.encode()).digest(), types, mesh
    return _remembered(identity, lambda: (lowered.compile(options), workers))


def _remembered(identity: Hashable, build: Callable[[], tuple[Any, int]]) -> tuple[Any, int]:
    """Reuse the executable of an identical program, whichever Python function it came from."""
    found = _executables[identity] = _executables.pop(identity, None) or build()
    if len(_executables) > _KEPT_EXECUTABLES:
        _executables.popitem(last=False)
    return found

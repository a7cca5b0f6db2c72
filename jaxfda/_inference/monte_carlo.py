"""Run many replicates of a simulation, on every device."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, PyTree
from tqdm import tqdm

from .._numerics.arrays import adopt, devices, host_buffer, is_concrete
from .._numerics.checks import as_count, check_size
from .._numerics.chunks import in_blocks
from .._numerics.threads import on_threads
from .._numerics.tracing import is_key
from .checkpoint import Checkpoint
from .program import Program


def monte_carlo(
    fn: Callable[[Array], PyTree],
    key: Array,
    replicates: int,
    *,
    batch_size: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> PyTree:
    """Stack `fn(jax.random.fold_in(key, i))` over i, using all the devices that JAX sees.

    `fn` is traced, so a degenerate replicate gives NaN and stops nothing. Rounding aside, replicate
    i is the same whatever the batch size, the number of replicates or the devices.

    Args:
        fn: One replicate: a function from a random key to any pytree of arrays.
        key: A JAX random key.
        replicates: How many to run.
        batch_size: How many each device runs at once. By default, as many as suit its memory.
        progress: Whether to show a progress bar; by default only in a terminal, once
            the run has taken a second.
        checkpoint: A file in which to keep finished replicates. Running again resumes from it,
            and may ask for more. A file from any other study is refused and left untouched.

    Examples:
        >>> def mean(key):
        ...     return jax.random.normal(key, (100,)).mean()
        >>> means = fda.monte_carlo(mean, jax.random.key(0), 5000)
        >>> means.shape, round(float(means.std()), 2)
        ((5000,), 0.1)
    """
    replicates = as_count(replicates, "replicates", 1, 2**31)
    # A new function each time, or JAX would reuse its trace and miss a global that a loop has
    # changed.
    return replicate(
        lambda key, _: fn(key), as_key(key), replicates, batch_size, progress, checkpoint
    )


def replicate(
    fn: Callable[[Array, Array], PyTree],
    key: Array,
    replicates: int,
    batch_size: int | None = None,
    progress: bool | None = None,
    checkpoint: Any = None,
) -> PyTree:
    """`monte_carlo` for a function that is also given its index."""
    program = Program.of(fn, key)
    check_size(
        (replicates, sum(x.size for x in jax.tree.leaves(program.result))),
        "The results",
        "Return a summary of each replicate.",
    )
    size = program.batch_size() if batch_size is None else as_count(batch_size, "batch_size", 1)
    # A short run needs no more than its share on each device.
    size = min(size, 1 << (-(-replicates // len(devices())) - 1).bit_length())
    if is_concrete((key, program.constants)):
        with jax.core.eval_context():
            return program.assemble(_run(program, key, replicates, size, progress, checkpoint))
    if progress or checkpoint is not None:
        raise TypeError(
            "`progress` and `checkpoint` need `monte_carlo` to run outside `jit`, `vmap` and "
            "`grad`."
        )
    batch = functools.partial(program.batch, program.constants, key)
    return program.assemble(in_blocks(batch, jnp.arange(replicates, dtype=jnp.uint32), size))


def as_key(key: Any) -> Array:
    if not (is_key(key) and key.shape == ()) and (
        getattr(key, "dtype", None) != np.uint32 or key.ndim != 1
    ):
        raise TypeError("`key` must be a single JAX random key, such as `jax.random.key(0)`.")
    return key


def _run(
    program: Program, key: Array, replicates: int, size: int, progress: bool | None, path: Any
) -> list[Array]:
    shapes = [
        jax.eval_shape(jax.random.key_data, x) if is_key(x) else x
        for x in jax.tree.leaves(program.result)
    ]
    results = [host_buffer((replicates, *x.shape), x.dtype) for x in shapes]
    checkpoint = None if path is None else _checkpoint(path, program, key)
    done = 0 if checkpoint is None else _restore(checkpoint, results)
    leader = jax.process_index() == 0
    if done == replicates:
        return adopt(results)
    (run, workers), stride = program.compile(key, size), size * len(devices())

    def compute(first: int) -> None:
        for result, part in zip(results, run(first, replicates - 1), strict=True):
            result[first : first + stride] = part[: replicates - first]

    hidden = (None if progress is None else not progress) if leader else True
    rounds = 1
    with tqdm(
        desc="Replicates", total=replicates, initial=done, disable=hidden, delay=progress is None
    ) as bar:
        try:
            while done < replicates:
                started, stop = time.monotonic(), min(done + rounds * workers * stride, replicates)
                on_threads(compute, range(done, stop, stride))
                if checkpoint is not None:
                    checkpoint.check(results, done, stop)
                bar.update(stop - done)
                done = stop
                if checkpoint is not None and leader:
                    checkpoint.save(results, done)
                if workers > 1 and time.monotonic() - started < 0.1:
                    rounds *= 2  # Longer rounds leave cores idle less often.
        finally:
            if checkpoint is not None and leader:
                checkpoint.save(results, done, force=True)
    if checkpoint is not None and jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxfda checkpoint saved")
    return adopt(results)


def _checkpoint(path: Any, program: Program, key: Array) -> Checkpoint:
    typed = key if is_key(key) else jax.random.wrap_key_data(key)
    identity = {
        "implementation": str(jax.random.key_impl(typed)),
        "data": jax.random.key_data(typed).tolist(),
    }
    results = [
        {"path": jax.tree_util.keystr(where), "shape": list(x.shape), "dtype": str(x.dtype)}
        for where, x in jax.tree.leaves_with_path(program.result)
    ]
    return Checkpoint(path, identity, results, program.fingerprint())


def _restore(checkpoint: Checkpoint, results: list[np.ndarray]) -> int:
    """How many replicates need not be computed."""
    for result, stored in zip(results, checkpoint.arrays, strict=False):
        result[: len(stored)] = stored[: len(result)]
    if jax.process_count() > 1:
        multihost_utils.assert_equal(
            np.int32(checkpoint.stored), "Every process must see the same `checkpoint` file."
        )
    return min(checkpoint.stored, len(results[0])) if checkpoint.is_trusted else 0

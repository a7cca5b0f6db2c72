"""Run many replicates of a simulation, on every device."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, PRNGKeyArray, PyTree
from tqdm import tqdm

from .._checks.arguments import as_count, as_key, check_size
from .._runtime.arrays import eagerly, is_key
from .._runtime.batches import Batches
from .checkpoint import Checkpoint


def monte_carlo(
    fn: Callable[[Array], PyTree],
    key: PRNGKeyArray,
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

    Returns:
        `fn`'s result, with a leading axis of replicates on each array.

    Examples:
        >>> def mean(key):
        ...     return jax.random.normal(key, (100,)).mean()
        >>> means = fda.monte_carlo(mean, jax.random.key(0), 5000)
        >>> means.shape, round(float(means.std()), 2)
        ((5000,), 0.1)
    """
    count, key = as_count(replicates, "replicates", 1, 2**31), as_key(key)
    size = None if batch_size is None else as_count(batch_size, "batch_size", 1)
    batches = Batches(lambda index: fn(jax.random.fold_in(key, index)), count, size)
    if batches.is_traced and (progress or checkpoint is not None):
        raise TypeError(
            "`progress` and `checkpoint` need `monte_carlo` to run outside `jit`, `vmap` and "
            "`grad`."
        )
    return replicate(
        batches, progress, None if checkpoint is None else _checkpoint(checkpoint, batches, key)
    )


def replicate(
    batches: Batches, progress: bool | None = None, checkpoint: Checkpoint | None = None
) -> PyTree:
    """Run the batches, showing their progress and saving it."""
    if not (shapes := jax.tree.leaves(batches.function.shapes)):
        raise ValueError("`fn` must return at least one array.")
    size = batches.count, sum(x.size for x in shapes)
    check_size(size, "The results", "Return a summary of each replicate.")
    if batches.is_traced:
        return batches.all()
    results, leader = batches.allocate(), jax.process_index() == 0
    done = 0 if checkpoint is None else _restore(checkpoint, results)
    hidden = (None if progress is None else not progress) if leader else True
    options = {"total": batches.count, "disable": hidden, "delay": progress is None}
    with tqdm(desc="Replicates", initial=done, **options) as bar:
        try:
            for stop in batches.fill(results, done):
                if checkpoint is not None:
                    checkpoint.check(results, done, stop)
                bar.update(stop - done)
                done = stop
                if checkpoint is not None and leader:
                    checkpoint.save(results, done)
        finally:
            if checkpoint is not None and leader:
                checkpoint.save(results, done, force=True)
    if checkpoint is not None and jax.process_count() > 1:
        multihost_utils.sync_global_devices("jaxfda checkpoint saved")
    return batches.assemble(results)


def _checkpoint(path: Any, batches: Batches, key: Array) -> Checkpoint:
    with eagerly(key):
        typed = key if is_key(key) else jax.random.wrap_key_data(key)
        data = jax.random.key_data(typed).tolist()
    identity = {"implementation": str(jax.random.key_impl(typed)), "data": data}
    results = [
        {"path": jax.tree_util.keystr(place), "shape": list(x.shape), "dtype": str(x.dtype)}
        for place, x in jax.tree.leaves_with_path(batches.function.shapes)
    ]
    return Checkpoint(path, identity, results, batches.fingerprint())


def _restore(checkpoint: Checkpoint, results: list[np.ndarray]) -> int:
    """How many replicates need not be computed."""
    for result, stored in zip(results, checkpoint.arrays, strict=False):
        result[: len(stored)] = stored[: len(result)]
    if jax.process_count() > 1:
        multihost_utils.assert_equal(
            np.int32(checkpoint.stored), "Every process must see the same `checkpoint` file."
        )
    return min(checkpoint.stored, len(results[0])) if checkpoint.is_trusted else 0

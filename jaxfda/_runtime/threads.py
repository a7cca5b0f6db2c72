"""Share work among the cores. JAX and NumPy release the interpreter lock while they compute."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_MOST_THREADS = 16  # More would only queue for the lock.


@functools.cache
def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, _MOST_THREADS)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "jaxfda")


def on_threads(function: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Call `function` on every item. The caller takes its share, so a short job never waits."""
    if len(items) == 1:
        return function(items[0])
    queue = iter(items)
    # JAX keeps these settings for each thread, so helpers must be given the caller's.
    wide = jax.config.read("jax_enable_x64")
    device = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]

    def work() -> None:
        try:
            for item in queue:
                function(item)
        finally:  # After an error or an interrupt, leave the others nothing to start.
            for _ in queue:
                pass

    def assist() -> None:
        with jax.enable_x64(wide), jax.default_device(device):
            work()

    helpers = [_pool().submit(assist) for _ in range(min(cores(), len(items)) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()

"""Time a call, and run a measurement in a process of its own."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np


def timed(function):
    started = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - started, result


def best_time(function, seconds=1.0, least=3):
    """The best of at least `least` calls, and of as many as fit in `seconds`."""
    times = []
    while len(times) < least or sum(times) < seconds:
        times.append(timed(function)[0])
    return min(times)


def best_times(functions, rounds=4):
    """Each function's best time. They take turns, so that a slow spell falls on all alike."""
    times = []
    for _ in range(rounds):
        for function in functions:
            time.sleep(0.15)  # OpenBLAS's threads keep a core busy for a while after its last call.
            times.append(best_time(function, 0.3, 1))
    return np.reshape(times, (rounds, -1)).min(0).tolist()


def warm_allocator():
    """Put `malloc` in the state that any long analysis leaves it in.

    Until a large block has been freed, glibc maps each array of a megabyte afresh. That alone makes
    NumPy's shortest workloads up to three times slower, which would flatter us.
    """
    np.empty(31 * 2**20, np.uint8)


def peak_gibibytes():
    """The process's peak resident memory, with the interpreter and the input."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )


def in_fresh_process(function, *arguments):
    """So that first calls are really first, and peak memory is the call's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))

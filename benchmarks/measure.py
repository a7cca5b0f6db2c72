"""Time a call, and run a measurement in a process of its own."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax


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

"""Time and memory at ten times the size, each run in a process that is stopped if it passes 6 GiB.

python benchmarks/scaling.py
"""

import os
import threading
import time

import numpy as np
from measure import best_time, duration, header, in_fresh_process, peak_gibibytes, row, timed
from workloads import noisy_curves, walks

import jaxfda as fda

CAP = 6


def pipeline(count, length):
    values, times, x = noisy_curves(np.random.default_rng(0), count, length, np.float32)

    def run():
        smoothed = fda.smooth(fda.Curves.from_grid(values, times), 29 / length)
        return fda.global_frechet(x, fda.exceedance(smoothed)).predict(x[:100]).time_above(0)

    return run


def one_curve(count, length):
    values, times, _ = noisy_curves(np.random.default_rng(0), count, length, np.float32)
    return lambda: fda.exceedance(
        fda.smooth(fda.Curves.from_grid(values, times), 100 / length)
    ).quantile([0.1, 0.9])


def expectiles(count, length):
    curves, y = walks(np.random.default_rng(0), count, np.float32)
    return lambda: fda.expectile_regression(fda.Curves.from_grid(curves), y, 0.95).predict(
        fda.Curves.from_grid(curves[:500])
    )


JOBS = [
    ("Smooth, exceedance, fit", pipeline, (10_000, 1440), (100_000, 1440)),
    ("The same, longer curves", pipeline, (1000, 1440), (1000, 14_400)),
    ("One curve: smooth, quantiles", one_curve, (1, 100_000), (1, 1_000_000)),
    ("Automatic expectile fit", expectiles, (5000, 30), (50_000, 30)),
]


def enforce_cap():
    # A limit on address space would not do: XLA reserves far more than it touches.
    while peak_gibibytes() < CAP:
        time.sleep(0.02)
    os._exit(1)


def measure(job, size):
    threading.Thread(target=enforce_cap, daemon=True).start()
    run = job(*size)
    timed(run)
    return best_time(run), peak_gibibytes()


if __name__ == "__main__":
    header("Job", "Size", "Time", "Peak GiB", "Ten times", "Time", "Peak GiB")
    for name, job, *sizes in JOBS:
        results = [in_fresh_process(measure, job, size) for size in sizes]
        cells = [
            ("{:,} × {:,}".format(*size), duration(seconds), f"{memory:.2f}")
            for size, (seconds, memory) in zip(sizes, results, strict=True)
        ]
        row(name, *cells[0], *cells[1])

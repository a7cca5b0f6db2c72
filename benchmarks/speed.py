"""Time W1 to W10 beside their rivals, checking that the answers agree.

python benchmarks/speed.py [W1 W9 ...] [--precision float32]
"""

import argparse
import importlib.util
import warnings

import jax
import numpy as np
from measure import (
    best_times,
    duration,
    header,
    in_fresh_process,
    peak_gibibytes,
    row,
    timed,
    warm_allocator,
)
from workloads import WORKLOADS

MODULES = {"NumPy": "scipy", "scikit-fda": "skfda", "statsmodels": "statsmodels"}


def measure(name, precision):
    jax.config.update("jax_enable_x64", precision == "float64")
    warm_allocator()
    device = jax.devices()[0].device_kind
    workload = WORKLOADS[name](np.random.default_rng(0), np.dtype(precision))
    first, result = timed(workload.run)
    ours = np.atleast_1d(np.array(workload.answer(result)))
    del result
    timed(workload.run)
    memory, comparisons, rivals = peak_gibibytes(), [], {}
    warnings.showwarning = lambda *_: None  # Some rivals warn on every solve.
    for rival_name, rival in workload.rivals.items():
        if importlib.util.find_spec(MODULES[rival_name]) is None:
            comparisons.append(f"{rival_name} is not installed")
            continue
        once, theirs = timed(rival.run)
        theirs = np.atleast_1d(theirs)
        difference = np.sqrt(np.mean((ours[: len(theirs)] - theirs) ** 2))
        assert difference <= rival.tolerance, (
            f"{name} differs from {rival_name} by {difference:.2g}"
        )
        # A rival that takes seconds is timed just once more, now that it has been imported.
        rivals[rival_name] = timed(rival.run)[0] if once > 2 else None
    quick = [rival_name for rival_name, seconds in rivals.items() if seconds is None]
    warm, *repeated = best_times([workload.run, *(workload.rivals[key].run for key in quick)])
    for rival_name, seconds in (rivals | dict(zip(quick, repeated, strict=True))).items():
        share = workload.rivals[rival_name].share
        comparisons.append(
            f"{rival_name} {duration(seconds / share)}{'*' * (share < 1)} "
            f"(**{float(f'{seconds / share / warm:.3g}'):g}×**)"
        )
    return device, (name, duration(warm), duration(first), f"{memory:.2f}", "; ".join(comparisons))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--precision", nargs="+", default=["float32", "float64"])
    options = parser.parse_args()
    names = [name for name in WORKLOADS if name.split()[0] in (options.workloads or name.split())]
    for precision in options.precision:
        header(precision, "Warm", "First call", "Peak GiB", "Rivals (their time over ours)")
        for name in names:
            device, cells = in_fresh_process(measure, name, precision)
            row(*cells)
        print(f"\nJAX {jax.__version__} on {device}. * Scaled up from part of the work.")

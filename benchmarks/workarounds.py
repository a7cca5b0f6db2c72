"""Switch off each CPU workaround in turn, and time the workload that it helps most.

python benchmarks/workarounds.py [materialised sort ...]
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from measure import best_times, header, in_fresh_process, row, timed, warm_allocator
from workloads import WORKLOADS, Workload

import jaxfda as fda
from jaxfda._smoothing import batch


def holes(rng, dtype):
    values = rng.normal(size=(1453, 1440)).astype(dtype)
    curves = fda.Curves.from_grid(np.where(rng.random(values.shape) < 0.1, np.nan, values))
    return Workload(lambda: fda.smooth(curves, 60).values, {})


def each_alone(fitter, rows, cost, windows=None, plan=batch.Plan):
    return plan(batch._each_alone, rows, 4 * cost, windows)


def running_sum(values, reverse=False):
    return jax.lax.cumsum(values, values.ndim - 1, reverse)


# The name to replace wherever the package uses it, its plain stand-in, and the workload.
PLAIN = {
    "cores": (lambda: 1, "W9"),
    "materialised": (lambda tree: tree, "W9"),
    "sort": (jnp.sort, "W9"),
    "running_sum": (running_sum, "W9"),
    "count_below": (jnp.searchsorted, "W9"),
    "host_buffer": (np.empty, "W2"),
    "_WIDE_VECTORS": (("xla_cpu_prefer_vector_width", 256), "W9"),
    "_ONE_CORE": (("xla_disable_hlo_passes", ""), "W9"),
    "_block_sum": (lambda terms, weight: terms.sum(1, keepdims=True), "W3"),
    "Plan": (each_alone, "holes"),
    "_BLOCK": (10**9, "W5 search"),
    "squared_distances": (lambda x, query: jnp.sum((x - query[:, None]) ** 2, 0), "W6"),
    "masked_sum": (lambda mask, terms: jnp.where(mask, terms, 0).sum(-1), "W7 expectile"),
    "radius_holding": (lambda values, least, most: jnp.sort(values)[least - 1], "W7 expectile"),
    "pick": (
        lambda mask, size: (jnp.nonzero(mask, size=size, fill_value=len(mask))[0], mask.sum()),
        "W7 expectile",
    ),
}


def measure(name, switched_off):
    warm_allocator()
    warnings.simplefilter("ignore", fda.JaxfdaWarning)
    stand_in, workload = PLAIN[name]
    for module in [m for key, m in sys.modules.items() if key.startswith("jaxfda.")] * switched_off:
        if hasattr(module, name):
            setattr(module, name, stand_in)
    run = (WORKLOADS | {"holes": holes})[workload](np.random.default_rng(0), np.dtype("f4")).run
    timed(run)
    return best_times([run], 2)[0]


if __name__ == "__main__":
    header("Without", "Workload", "Times as long")
    for name in sys.argv[1:] or PLAIN:
        usual, plain = (in_fresh_process(measure, name, off) for off in (False, True))
        row(f"`{name}`", PLAIN[name][1], f"{plain / usual:.2f}")

"""Check and time jaxfda on whatever accelerator is present.

It compares float32 on the default device with float64 on the CPU, then runs the numerical tests
and the workloads.

python benchmarks/accelerator.py [--processes 8] [--skip tests speed]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from measure import header, in_fresh_process, row

import jaxfda as fda

ROOT = Path(__file__).parent.parent


def results():
    """Values near 10,000 that vary by about 10, at Unix times, with holes."""
    rng, phase = np.random.default_rng(0), np.linspace(0, 1, 400)
    x = rng.uniform(1900, 2000, 300)
    values = (
        1e4
        + (x[:, None] - 1850) / 30 * np.sin(9 * phase + rng.random((300, 1)))
        + rng.normal(size=(300, 400))
    )
    whole, gappy = (
        fda.Curves.from_grid(
            np.where(rng.random(values.shape) < share, np.nan, values), 1.7e9 + 1e5 * phase
        )
        for share in (0, 0.1)
    )
    smoothed = fda.smooth(whole, 4000)
    laws, levels = fda.exceedance(smoothed), np.linspace(0.05, 0.95, 19)
    found = {
        "smooth": smoothed.values,
        "smooth, with holes": fda.smooth(gappy, 4000).values,
        "quantile": laws.quantile(levels),
        "soft quantile": fda.soft_exceedance(smoothed, 0.3).quantile(levels),
        "global_frechet": fda.global_frechet(x, laws).predict([1900, 2000]).quantile(levels),
        "local_frechet": fda.local_frechet(x, laws, 20).predict([1900, 2000]).quantile(levels),
    }
    for regress in (fda.expectile_regression, fda.quantile_regression):
        found[regress.__name__] = regress(whole[50:], values[50:, 70], 0.9, neighbours=60).predict(
            whole[:50]
        )
    return {name: np.asarray(result, np.float64) for name, result in found.items()}


def compare():
    single = results()
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        double = results()
    header(
        f"float32 on {jax.devices()[0].device_kind}",
        "Largest difference from CPU float64, over the spread",
    )
    errors = {
        name: np.nanmax(abs(single[name] - exact)) / (np.nanmax(exact) - np.nanmin(exact))
        for name, exact in double.items()
    }
    for name, error in errors.items():
        row(name, f"{error:.1e}")
    assert max(errors.values()) < 1e-3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", default="2", help="how many tests to run at once")
    parser.add_argument("--skip", nargs="+", default=[], choices=["tests", "speed"])
    options = parser.parse_args()
    os.environ.setdefault(
        "XLA_PYTHON_CLIENT_PREALLOCATE", "false"
    )  # Several processes share the card.
    in_fresh_process(compare)
    if "tests" not in options.skip:
        tests = "-m", "pytest", "-q", "-n", options.processes, "--ignore", "tests/test_tables.py"
        subprocess.run([sys.executable, *tests], cwd=ROOT, check=True)
    if "speed" not in options.skip:
        subprocess.run(
            [sys.executable, "benchmarks/speed.py", "--precision", "float32"], cwd=ROOT, check=True
        )

"""Time whole analyses from a cold start, beside an earlier commit, in a fresh process each.

python benchmarks/first_answer.py [glucose activity tails study] [--against 1b11c3f] [--steps]

With `--steps` it also shows how long each public function spent tracing and compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAGES = {"jaxpr_trace": 0, "jaxpr_to_mlir_module": 0, "backend_compile": 1}
ANALYSES = "glucose", "activity", "tails", "study"


def run(name):
    """One analysis, in this process. Prints each step's total, tracing and compile time."""
    import analyses
    import jax

    spans, steps = ([], []), []

    def listen(event, start, end, **_):
        if (stage := STAGES.get(event.rpartition("/")[2].removesuffix("_duration"))) is not None:
            spans[stage].append((start, end))

    def covered(spans):  # Traces nest, and threads overlap.
        total = reached = 0.0
        for start, end in sorted(spans):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        spans.clear()
        return total

    def step(function, *arguments, **options):
        started = time.perf_counter()
        result = jax.block_until_ready(function(*arguments, **options))
        steps.append((function.__name__, time.perf_counter() - started, *map(covered, spans)))
        return result

    jax.monitoring.register_event_time_span_listener(listen)
    getattr(analyses, name)(step)
    print(json.dumps(steps))


def timed(name, package, cache=None):
    """The wall time, imports included, and the steps."""
    settings = {"PYTHONPATH": str(package), "JAX_COMPILATION_CACHE_DIR": cache or ""}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    started = time.perf_counter()
    command = [sys.executable, "-W", "ignore", __file__, "--run", name]
    output = subprocess.check_output(command, env=os.environ | settings, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started, json.loads(output)


def compare(names, commit, show_steps, scratch):
    from measure import header, row

    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "jaxfda"])
    subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    header("Analysis", commit, "Now", "Now, from the cache")
    steps = {}
    for name in names:
        (before, old), (cold, new) = timed(name, scratch), timed(name, ROOT)
        cached = [timed(name, ROOT, f"{scratch}/{name}")[0] for _ in range(2)][1]
        row(name, f"{before:.1f} s", *(f"{x:.1f} s ({x / before:.2f})" for x in (cold, cached)))
        steps[name] = zip(old, new, strict=True)
    for name in names if show_steps else []:
        header(f"{name}, in seconds: {commit} → now", "Total", "Tracing", "Compiling")
        for old, new in steps[name]:
            row(new[0], *(f"{a:.2f} → {b:.2f}" for a, b in zip(old[1:], new[1:], strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("analyses", nargs="*", default=ANALYSES)
    parser.add_argument("--against", default="1b11c3f", help="the commit to compare with")
    parser.add_argument("--steps", action="store_true")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        run(options.run)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(options.analyses, options.against, options.steps, folder)

import contextlib
import json
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

# Compilation dominates the suite, so workers must not each claim a whole GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# OpenBLAS's idle threads spin, and so would take a core from the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most tests are too small to repay optimised code, which takes over three times as long to compile.
QUICK = not os.environ.get("JAXFDA_TEST_OPTIMISED")
if QUICK and jax.__version_info__ < (0, 11):  # A later XLA may not know these, and would abort.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
# Users may forbid silent broadcasting, so the library must do none.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def optimisation(request):
    quick = (
        QUICK and jax.default_backend() == "cpu" and not request.node.get_closest_marker("heavy")
    )
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True)
def room_to_compile():
    """Linux allows a process about 65,000 memory maps, and each compiled program keeps dozens."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 50_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Runs a test in both precisions, giving the error allowed on data whose spread is about 1."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 1e-4


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def reference():
    """Inputs and outputs of R and SciPy. Each file names its source."""
    return lambda name: json.loads(
        (Path(__file__).parent / "reference" / f"{name}.json").read_text()
    )


@pytest.fixture
def data_folder():
    """Real data sets that cannot be shipped."""
    folder = Path(os.environ.get("JAXFDA_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; point JAXFDA_TEST_DATA at their folder")
    return folder


@pytest.fixture
def compilations():
    """A context manager giving a list that gains an entry whenever XLA compiles."""

    @contextlib.contextmanager
    def count(stage="backend_compile_duration"):
        seen = []

        def listen(event, duration, **details):
            if event.endswith(stage):
                seen.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count


@pytest.fixture
def spy(monkeypatch):
    """Gives a list of the arguments of each call to an internal function, to show that it ran."""

    def watch(owner, name):
        calls, original = [], getattr(owner, name)

        def recorded(*arguments, **options):
            calls.append(arguments)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, recorded)
        return calls

    return watch

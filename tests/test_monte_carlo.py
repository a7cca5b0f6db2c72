import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda
from jaxfda._runtime.batches import Batches

KEY = jax.random.key(7)


def draw(key):
    return {"sample": jax.random.normal(key, (3,)), "count": jax.random.randint(key, (), 0, 9)}


def one_by_one(fn, count, key=KEY):
    return jax.tree.map(
        lambda *leaves: np.stack(leaves), *(fn(jax.random.fold_in(key, i)) for i in range(count))
    )


def assert_same(a, b):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5), a, b)


def start(program, *arguments):
    script = Path(__file__).with_name("programs.py")
    command = [sys.executable, "-W", "error::UserWarning", script, program, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})


@pytest.mark.parametrize("batch_size", [None, 1, 5, 100])
def test_replicates_do_not_depend_on_the_batch_size(batch_size):
    assert_same(fda.monte_carlo(draw, KEY, 23, batch_size=batch_size), one_by_one(draw, 23))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_generators_that_vmap_would_change(impl):
    key = jax.random.key(0, impl=impl)
    expected = one_by_one(draw, 7, key)
    assert_same(fda.monte_carlo(draw, key, 7, batch_size=4), expected)
    assert_same(jax.jit(lambda key: fda.monte_carlo(draw, key, 7))(key), expected)


def test_one_compilation_whatever_the_remainder(compilations):
    with compilations() as seen:
        for replicates in (23, 31):
            fda.monte_carlo(
                lambda key: jax.random.uniform(key, (11,)), KEY, replicates, batch_size=7
            )
    assert len(seen) == 1


def test_a_changed_global_is_never_missed():
    settings = {}

    def replicate(key):
        return settings["number"] + settings["array"]

    for k in range(3):
        settings.update(number=k // 2, array=np.full(9, k))
        assert_array_equal(fda.monte_carlo(replicate, KEY, 2), k // 2 + k)


@pytest.mark.parametrize(
    "build",
    [
        lambda k: jax.jit(lambda: jnp.asarray(np.arange(4.0) + k).mean() - 1.5)(),
        lambda k: jax.lax.fori_loop(0, 2, lambda _, total: total + k / 2, 0.0),
        lambda k: jnp.arange(4.0)[k : k + 1].sum(),
        lambda k: [jnp.subtract, jnp.multiply, jnp.add][k](jnp.ones(()), 1),
        lambda k: jax.nn.relu(k * jnp.ones(())),
        lambda k: jax.pure_callback(
            lambda: np.float32(k), jax.ShapeDtypeStruct((), np.float32), vmap_method="sequential"
        ),
    ],
)
def test_programs_that_differ_only_deep_inside_are_told_apart(build):
    for k in (0, 1, 2, 1):
        assert_array_equal(fda.monte_carlo(lambda key, k=k: build(k), KEY, 2), k)


def test_the_same_pipeline_is_not_even_lowered_again(compilations):
    def replicate(key):
        return fda.exceedance(fda.simulate.curves(key, 40, 20, 1.0).observed).quantile(0.5)

    first = fda.monte_carlo(replicate, KEY, 2)
    with compilations("jaxpr_to_mlir_module_duration") as seen:
        assert_array_equal(fda.monte_carlo(replicate, KEY, 2), first)
    assert not seen


def test_keys_and_modules_as_results_and_legacy_keys(capsys):
    keys, curves = fda.monte_carlo(
        lambda key: (key, fda.Curves.from_grid(jax.random.normal(key, (4,)))), KEY, 3, progress=True
    )
    assert keys[2] == jax.random.fold_in(KEY, 2) and curves.values.shape == (3, 1, 4)
    assert "3/3" in capsys.readouterr().err
    assert_same(fda.monte_carlo(draw, jax.random.PRNGKey(7), 4), one_by_one(draw, 4))
    with pytest.raises(TypeError, match="random key"):
        fda.monte_carlo(draw, 7, 4)


def test_a_degenerate_replicate_is_nan_and_stops_nothing():
    def covariate(key):
        return jax.random.bernoulli(key, 0.2, (4,)) * 1.0

    responses = fda.Exceedance.from_quantiles(np.arange(8.0).reshape(4, 2) ** 2)
    found = fda.monte_carlo(
        lambda key: fda.global_frechet(covariate(key), responses).r_squared, KEY, 20
    )
    constant = np.ptp(one_by_one(covariate, 20), axis=1) == 0
    assert constant.any()
    assert_array_equal(np.isnan(found), constant)


def test_it_can_be_differentiated():
    slope = jax.jit(
        jax.grad(
            lambda scale: fda.monte_carlo(
                lambda key: scale * draw(key)["sample"], KEY, 23, batch_size=5
            ).sum()
        )
    )
    assert_allclose(slope(2.0), one_by_one(draw, 23)["sample"].sum(), rtol=1e-5)


def test_a_checkpoint_is_extended_and_never_shortened(tmp_path):
    path = tmp_path / "study" / "run.npz"
    for replicates in (9, 23, 4):
        assert_same(
            fda.monte_carlo(draw, KEY, replicates, batch_size=4, checkpoint=path),
            one_by_one(draw, replicates),
        )
    assert len(np.load(path)["result_0"]) == 23 and list(path.parent.iterdir()) == [path]


def test_another_runs_checkpoint_is_refused_and_left_alone(tmp_path):
    path, newer, notes = (tmp_path / name for name in ("run.npz", "newer.npz", "notes.txt"))
    fda.monte_carlo(draw, KEY, 4, checkpoint=path)
    np.savez(newer, header=json.dumps({"format": "jaxfda-monte-carlo", "version": 2}))
    notes.write_text("not a checkpoint")
    for fn, key, file, message in [
        (draw, jax.random.key(8), path, "another `key`"),
        (lambda key: draw(key)["sample"], KEY, path, "another shape"),
        (draw, KEY, newer, "version 2"),
        (draw, KEY, notes, "not a readable"),
    ]:
        before = file.read_bytes()
        with pytest.raises(ValueError, match=message):
            fda.monte_carlo(fn, key, 8, checkpoint=file)
        assert file.read_bytes() == before


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "run.npz"
    with start("slow_run", path, 10**6) as run:
        while not path.exists() and run.poll() is None:
            time.sleep(0.02)
        run.kill()
    stored = len(np.load(path)["result_0"])
    assert 0 < stored < 10**6
    assert start("slow_run", path, stored + 5).wait() == 0


def test_two_devices():
    assert start("two_devices").wait() == 0


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    runs = [
        start("one_of_two_processes", address, process, tmp_path / "run.npz")
        for process in range(2)
    ]
    try:
        assert [run.wait(180) for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()


def test_batched_lapack_calls_never_run_side_by_side():
    """jaxlib can deadlock if they do, so the library makes none, and users' are serialised."""

    def workers(fn):
        return Batches(lambda i: fn(jax.random.fold_in(KEY, i)), 4).workers

    def fits(key):
        data = fda.simulate.regression(key, 20, 10, 1.0)
        return fda.global_frechet(data.x, fda.exceedance(data.observed), levels=5).r_squared

    assert workers(lambda key: jax.numpy.linalg.inv(jax.random.normal(key, (9, 9)))) == 1
    assert workers(fits) == workers(draw)
    correlated = workers(lambda key: jax.random.multivariate_normal(key, np.zeros(3), np.eye(3)))
    assert correlated == workers(draw)  # Its one factorisation serves the whole batch.

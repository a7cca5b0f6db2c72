"""Tests that need a process of their own: `python programs.py NAME ARGUMENTS...`."""

import sys

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda


def slow_run(path, replicates):
    def slow(key):
        return jax.lax.fori_loop(
            0, 100_000, lambda i, x: x + jax.random.bits(jax.random.fold_in(key, i)), np.uint32(0)
        )

    found = fda.monte_carlo(slow, jax.random.key(0), int(replicates), batch_size=1, checkpoint=path)
    assert_array_equal(found, fda.monte_carlo(slow, jax.random.key(0), len(found), batch_size=1))


def two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    key = jax.random.key(0)
    expected = [jax.random.normal(jax.random.fold_in(key, i)) for i in range(11)]
    assert_allclose(fda.monte_carlo(jax.random.normal, key, 11, batch_size=2), expected, rtol=1e-6)

    rng = np.random.default_rng(0)
    values, x = rng.normal(size=(20, 40)).astype("f4"), rng.random(20)

    def analyse(values):
        smoothed = fda.smooth(fda.Curves.from_grid(values), 4)
        return smoothed.values, fda.global_frechet(x, fda.exceedance(smoothed)).predict(
            [0.2, 0.8]
        ).time_above(0)

    def sharded(mesh):
        return jax.device_put(values, jax.NamedSharding(mesh, jax.P("curves")))

    smoothed, predicted = analyse(sharded(jax.make_mesh((2,), ("curves",))))
    assert [shard.data.shape for shard in smoothed.addressable_shards] == [(10, 40)] * 2
    assert_allclose(predicted, analyse(values)[1], rtol=1e-5)
    automatic = jax.sharding.Mesh(np.array(jax.devices()), ("curves",))
    assert_allclose(jax.jit(analyse)(sharded(automatic))[1], predicted, rtol=1e-5)


def one_of_two_processes(address, process, path):
    jax.distributed.initialize(
        address,
        2,
        int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    assert jax.device_count() == 2
    key, shift = jax.random.key(0), np.arange(3.0)

    def replicate(key):
        return fda.expectile(shift + jax.random.normal(key, (3,)), 0.5)

    expected = [1 + jax.random.normal(jax.random.fold_in(key, i), (3,)).mean() for i in range(11)]
    for count in (5, 11):
        assert_allclose(
            fda.monte_carlo(replicate, key, count, batch_size=2, checkpoint=path),
            expected[:count],
            atol=1e-5,
        )


def with_persistent_cache(folder):
    """Prints how many programs were compiled and how many were found in the cache."""
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    data = fda.datasets.fort_collins()
    fit = fda.global_frechet(data.year, fda.exceedance(fda.smooth(data.average)))
    fda.bootstrap_band(fit, lambda fit: fit.expected_survival([1950], 70), jax.random.key(0))
    print(*(sum(x.endswith(kind) for x in events) for kind in ("cache_misses", "cache_hits")))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

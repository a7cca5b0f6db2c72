"""How often bands and conformal sets cover, and how often tests reject a true null.

python benchmarks/calibration.py [--replicates 2000] [--processes 4]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from measure import header, row

import jaxfda as fda

SIZES = 20, 100, 400
NORMAL = np.array([NormalDist().inv_cdf((j + 0.5) / 30) for j in range(30)])
GRID, U = np.linspace(0.1, 0.9, 9), np.array([0.0, 1.0])


def people(key, count, days=1, slope=1.0):
    """Normal laws whose mean is x plus a person's own effect, more variable at larger x."""
    for_x, for_person, for_day = jax.random.split(key, 3)
    x = jax.random.uniform(for_x, (count,))
    mean = jnp.repeat(slope * x + (0.25 + 0.5 * x) * jax.random.normal(for_person, (count,)), days)
    shift, stretch = jax.random.uniform(for_day, (2, count * days, 1), minval=-0.4, maxval=0.4)
    laws = fda.Exceedance.from_quantiles(mean[:, None] + shift + (1 + stretch) * NORMAL)
    return jnp.repeat(x, days), laws, np.repeat(np.arange(count), days)


def covers(fit, statistic, truth, key):
    band = fda.bootstrap_band(fit, statistic, key, replicates=499)
    return jnp.all((band.lower <= truth) & (truth <= band.upper))


def frechet_band(keys, count, days=1, bandwidth=None):
    x, laws, groups = people(keys[0], count, days)
    fit = (
        fda.global_frechet(x, laws, groups=groups)
        if bandwidth is None
        else fda.local_frechet(x, laws, bandwidth)
    )
    truth = fda.Exceedance.from_quantiles(GRID[:, None] + NORMAL).survival(U)
    return covers(fit, lambda fit: fit.predict(GRID).survival(U), truth, keys[1])


def tail_band(keys, count, regress, truth):
    def curves(heights):
        return fda.Curves.from_grid(heights[:, None] * np.array([0.0, 1.0, 0.0]))

    x = jax.random.uniform(keys[0], (count,))
    fit = regress(curves(x), x + jax.random.normal(keys[1], (count,)), 0.8, neighbours=count // 2)
    return covers(fit, lambda fit: fit.predict(curves(GRID[::2])), GRID[::2] + truth, keys[2])


def rejects(keys, count, days=1, kind="global", grouped=True):
    x, laws, groups = people(keys[0], count, days, slope=float(kind == "partial"))
    if kind == "partial":
        x = jnp.c_[x, x + jnp.repeat(jax.random.uniform(keys[1], (count,)), days)]
    if kind == "categories":  # Three classes of unequal size and variance.
        rank = jnp.argsort(jnp.argsort(x))
        x = jnp.c_[rank >= 0.5 * len(x), rank >= 0.8 * len(x)] * 1.0
    fit = fda.global_frechet(x, laws, groups=groups if grouped else None)
    return (
        fda.frechet_test(
            fit, keys[2], columns=1 if kind == "partial" else None, replicates=499
        ).p_value
        <= 0.05
    )


def conformal(keys, count, days=1):
    training, held_out, new = (people(key, count, days) for key in keys)
    fit = fda.global_frechet(*training[:2], groups=training[2])
    return jnp.mean(
        fda.wasserstein(fit.predict(new[0]), new[1]) <= fda.conformal_radius(fit, *held_out[:2])
    )


STUDIES = {
    "95% band, global": (frechet_band, {}),
    "95% band, global, 7 days each": (frechet_band, {"days": 7}),
    "95% band, local": (frechet_band, {"bandwidth": 0.25}),
    "95% band, 0.8 expectile": (tail_band, {"regress": fda.expectile_regression, "truth": 0.5492}),
    "95% band, 0.8 quantile": (tail_band, {"regress": fda.quantile_regression, "truth": 0.8416}),
    "5% test, global": (rejects, {}),
    "5% test, global, 7 days each": (rejects, {"days": 7}),
    "5% test, partial, 7 days each": (rejects, {"days": 7, "kind": "partial"}),
    "5% test, three categories": (rejects, {"kind": "categories"}),
    "5% test, 7 days each, `groups` omitted": (rejects, {"days": 7, "grouped": False}),
    "90% conformal set": (conformal, {}),
    "90% conformal set, 7 days each": (conformal, {"days": 7}),
}


def rate(job):
    name, count, replicates = job
    study, options = STUDIES[name]
    outcomes = fda.monte_carlo(
        lambda key: study(jax.random.split(key, 3), count, **options),
        jax.random.key(1),
        replicates,
        progress=False,
    )
    return f"{100 * np.mean(outcomes):.1f} ± {100 * np.std(outcomes) / np.sqrt(replicates):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=1, help="cells to compile and run at once")
    options = parser.parse_args()
    header("Per cent", *(f"n = {count}" for count in SIZES))
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        rates = pool.map(
            rate, [(name, count, options.replicates) for name in STUDIES for count in SIZES]
        )
        for name in STUDIES:
            row(name, *(next(rates) for _ in SIZES))

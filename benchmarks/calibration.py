"""How often bands and intervals cover, and how often tests reject a true null.

python benchmarks/calibration.py [--replicates 2000] [--processes 4] [--only "AR(1)"]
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
TRENDS = {"flat": lambda x: 0 * x, "line": lambda x: x, "wave": lambda x: jnp.sin(2 * np.pi * x)}


def laws_about(key, means):
    shift, stretch = jax.random.uniform(key, (2, len(means), 1), minval=-0.4, maxval=0.4)
    return fda.Exceedance.from_quantiles(means[:, None] + shift + (1 + stretch) * NORMAL)


def people(key, count, trend="line", days=1):
    """Normal laws whose mean is a trend plus a person's own effect, more variable at larger x."""
    for_x, for_person, for_day = jax.random.split(key, 3)
    x = jax.random.uniform(for_x, (count,))
    means = TRENDS[trend](x) + (0.25 + 0.5 * x) * jax.random.normal(for_person, (count,))
    design = {"groups": np.repeat(np.arange(count), days)}
    return jnp.repeat(x, days), laws_about(for_day, jnp.repeat(means, days)), design


def years(key, count, trend="line", rho=0.0):
    """A law for each year. Its mean is a trend plus a stationary AR(1) process."""
    for_years, for_shape = jax.random.split(key)
    x, shocks = np.linspace(0, 1, count), jax.random.normal(for_years, (count + 1,))
    step = lambda past, shock: (rho * past + (1 - rho**2) ** 0.5 * shock,) * 2  # noqa: E731
    noise = jax.lax.scan(step, shocks[0], shocks[1:])[1]
    return x, laws_about(for_shape, TRENDS[trend](x) + noise), {"order": np.arange(count)}


def survey(key, count, trend="line"):
    """Two clusters of five people in each stratum, with unequal weights."""
    for_x, for_cluster, for_person, for_weight, for_shape = jax.random.split(key, 5)
    clusters = np.arange(5 * count) // 5
    x = jax.random.uniform(for_x, (count, 6))
    x = ((x[:, :1] + x[:, 1:]) / 2).ravel()
    noise = jax.random.normal(for_cluster, (count,))[clusters] + jax.random.normal(
        for_person, x.shape
    )
    weights = jnp.exp(jax.random.normal(for_weight, x.shape) / 2)
    design = {"groups": clusters % 2, "strata": clusters // 2, "weights": weights}
    return x, laws_about(for_shape, TRENDS[trend](x) + noise / 2), design


def judged(band, truth):
    """Whether it nowhere excludes the truth; and the share of entries with no finite band."""
    misses = (truth < band.lower) | (truth > band.upper)
    return ~misses.any(), 1 - jnp.isfinite(band.upper).mean()


def frechet_band(keys, count, draw=people, trend="line", local=False, bandwidth=None, **options):
    x, laws, design = draw(keys[0], count, trend, **options)
    if local:
        fit = fda.local_frechet(x, laws, bandwidth, **design)
    else:
        fit = fda.global_frechet(x, laws, **design)
    truth = fda.Exceedance.from_quantiles(TRENDS[trend](GRID)[:, None] + NORMAL).survival(U)
    band = fda.bootstrap_band(fit, lambda f: f.predict(GRID).survival(U), keys[1], replicates=499)
    return judged(band, truth)


def tail_band(keys, count, regress, level, truth, trend="line", tuned=False):
    def curves(heights):
        return fda.Curves.from_grid(heights[:, None] * np.array([0.0, 1.0, 0.0]))

    x, at = jax.random.uniform(keys[0], (count,)), GRID[::2]
    y = TRENDS[trend](x) + jax.random.normal(keys[1], (count,))
    fit = regress(curves(x), y, level, slopes=1, neighbours=None if tuned else count // 2)
    band = fda.bootstrap_band(fit, lambda f: f.predict(curves(at)), keys[2], replicates=499)
    return judged(band, TRENDS[trend](at) + truth)


def interval(keys, count, draw=people, simultaneous=False, **options):
    x, laws, design = draw(keys[0], count, **options)
    levels = np.linspace(0.1, 0.9, 9) if simultaneous else 0.5
    fit = fda.global_frechet(x, laws, **design)
    found = fda.effects(fit, keys[1], levels=levels, simultaneous=simultaneous)
    return jnp.all((found.lower[1] <= 1) & (found.upper[1] >= 1)), 0


def widening(keys, count):
    """The band's width with `order`, over that without, where there is no dependence."""
    x, laws, design = years(keys[0], count)

    def width(**design):
        fit = fda.global_frechet(x, laws, **design)
        band = fda.bootstrap_band(fit, lambda f: f.predict(GRID).quantile(0.5), keys[1])
        return jnp.mean(band.upper - band.lower)

    return width(**design) / width(), 0


def rejects(keys, count, draw=people, kind="global", declared=True, **options):
    x, laws, design = draw(keys[0], count, "line" if kind == "partial" else "flat", **options)
    if kind == "partial":
        x = jnp.c_[x, x + jnp.repeat(jax.random.uniform(keys[1], (count,)), len(x) // count)]
    if kind == "categories":  # Three classes of unequal size and variance.
        rank = jnp.argsort(jnp.argsort(x))
        x = jnp.c_[rank >= 0.5 * len(x), rank >= 0.8 * len(x)] * 1.0
    fit = fda.global_frechet(x, laws, **design if declared else {})
    columns = 1 if kind == "partial" else None
    return fda.frechet_test(fit, keys[2], columns=columns, replicates=499).p_value <= 0.05, 0


def false_change(keys, count, rho):
    laws = years(keys[0], count, "flat", rho)[1]
    return fda.change_point(laws, keys[1], replicates=499).p_value <= 0.05, 0


def conformal(keys, count, days=1):
    (x, laws, design), held_out, new = (people(key, count, days=days) for key in keys)
    fit = fda.global_frechet(x, laws, **design)
    radius = fda.conformal_radius(fit, *held_out[:2])
    return jnp.mean(fda.wasserstein(fit.predict(new[0]), new[1]) <= radius), 0


EXPECTILE = {"regress": fda.expectile_regression, "level": 0.8, "truth": 0.5492}
QUANTILE = {"regress": fda.quantile_regression, "level": 0.8, "truth": 0.8416}
WAVE = {"trend": "wave", "local": True}
STUDIES = {
    "95% band, global": (frechet_band, {}),
    "95% band, global, 7 days each": (frechet_band, {"days": 7}),
    **{
        f"95% band, global, AR(1) {rho}": (frechet_band, {"draw": years, "rho": rho})
        for rho in (0, 0.25, 0.5)
    },
    "Width of a band with `order`, over that without, AR(1) 0": (widening, {}),
    "95% band, global, survey": (frechet_band, {"draw": survey}),
    "95% band, local": (frechet_band, {"local": True, "bandwidth": 0.25}),
    "95% band, local, tuned on a wave": (frechet_band, WAVE),
    "95% band, local, tuned on a wave, AR(1) 0.5": (
        frechet_band,
        WAVE | {"draw": years, "rho": 0.5},
    ),
    "95% band, 0.8 expectile": (tail_band, EXPECTILE),
    "95% band, 0.8 expectile, tuned on a wave": (
        tail_band,
        EXPECTILE | {"trend": "wave", "tuned": True},
    ),
    "95% band, 0.8 quantile": (tail_band, QUANTILE),
    "95% band, 0.95 quantile": (tail_band, QUANTILE | {"level": 0.95, "truth": 1.6449}),
    "95% band, 0.99 quantile": (tail_band, QUANTILE | {"level": 0.99, "truth": 2.3263}),
    "95% effect": (interval, {}),
    "95% effect, 7 days each": (interval, {"days": 7}),
    "95% effect, nine levels at once": (interval, {"simultaneous": True}),
    "95% effect, AR(1) 0.5": (interval, {"draw": years, "rho": 0.5}),
    "95% effect, survey": (interval, {"draw": survey}),
    "5% test, global": (rejects, {}),
    "5% test, global, 7 days each": (rejects, {"days": 7}),
    "5% test, partial, 7 days each": (rejects, {"days": 7, "kind": "partial"}),
    "5% test, three categories": (rejects, {"kind": "categories"}),
    "5% test, 7 days each, `groups` omitted": (rejects, {"days": 7, "declared": False}),
    **{
        f"5% test, AR(1) {rho}": (rejects, {"draw": years, "rho": rho})
        for rho in (0, 0.25, 0.5, 0.8)
    },
    "5% test, AR(1) 0.5, `order` omitted": (
        rejects,
        {"draw": years, "rho": 0.5, "declared": False},
    ),
    "5% test, survey": (rejects, {"draw": survey}),
    **{f"5% change point, AR(1) {rho}": (false_change, {"rho": rho}) for rho in (0, 0.25, 0.5)},
    "90% conformal set": (conformal, {}),
    "90% conformal set, 7 days each": (conformal, {"days": 7}),
}


def rate(job):
    name, count, replicates = job
    study, options = STUDIES[name]
    replicates //= 2 if study is tail_band else 1  # These take most of the time.
    outcomes, infinite = fda.monte_carlo(
        lambda key: study(jax.random.split(key, 3), count, **options),
        jax.random.key(1),
        replicates,
        progress=False,
    )
    text = f"{100 * np.mean(outcomes):.1f} ± {100 * np.std(outcomes) / np.sqrt(replicates):.1f}"
    return text + f" ({np.mean(infinite):.0%} ∞)" * bool(np.mean(infinite) >= 0.005)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=1, help="cells to compile and run at once")
    parser.add_argument("--only", default="", help="run the studies whose names hold this")
    options = parser.parse_args()
    names = [name for name in STUDIES if options.only in name]
    header("Per cent", *(f"n = {count}" for count in SIZES))
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        rates = pool.map(rate, [(name, n, options.replicates) for name in names for n in SIZES])
        for name in names:
            row(name, *(next(rates) for _ in SIZES))

"""Time every public estimator through each way of calling it, on inputs that nothing was tuned to.

python benchmarks/calls.py [tiny large gappy ragged tables] [--only smooth denoise]
"""

import argparse
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from measure import best_time, duration, header, row, timed, warm_allocator

import jaxfda as fda

KEY = jax.random.key(0)
SIZES = {"tiny": (35, 45), "large": (3100, 730), "gappy": (1100, 330), "ragged": (1100, 330)}


def make(kind, extra=0):
    rng, (count, length) = np.random.default_rng(0), np.add(SIZES[kind], extra)
    times = (
        np.sort(rng.random((count, length)), 1) if kind == "ragged" else np.linspace(0, 1, length)
    )
    x = rng.random(count)
    values = (1 + x[:, None]) * np.sin(9 * times + rng.random((count, 1))) + rng.normal(
        0, 0.3, (count, length)
    )
    if kind == "gappy":
        start = rng.random((count, 1))
        values[(rng.random(values.shape) < 0.1) | (abs(times - start) < 0.05)] = np.nan
    if kind == "ragged":
        values[np.arange(length) > rng.integers(2 * length // 3, length, (count, 1))] = np.nan
    return fda.Curves.from_grid(values, times), x


def fit(curves, x, **design):
    return fda.global_frechet(x, fda.exceedance(curves), **design)


def complete(curves):
    values = curves.values
    return jnp.nan_to_num(values) if isinstance(values, jax.core.Tracer) else np.nan_to_num(values)


U = np.linspace(-1, 1, 5)
CALLS = {
    "from_grid": lambda c, x: fda.Curves.from_grid(c.values, c.times).sampling.elapsed,
    "smooth": lambda c, x: fda.smooth(c, 0.07).values,
    "loo_error": lambda c, x: fda.loo_error(c, 0.07),
    "select_bandwidth": lambda c, x: fda.select_bandwidth(c).value,
    "tune": lambda c, x: fda.tune(lambda h: fda.loo_error(c, h), 0.1).value,
    "denoise": lambda c, x: fda.denoise(c).values,
    "time_above": lambda c, x: fda.exceedance(c).time_above(U),
    "quantile": lambda c, x: fda.exceedance(c).quantile([0.1, 0.5, 0.9]),
    "soft_quantile": lambda c, x: fda.soft_exceedance(c, 0.1).quantile([0.1, 0.5, 0.9]),
    "force_of_centrality": lambda c, x: fda.exceedance(c).force_of_centrality(U),
    "density": lambda c, x: fda.exceedance(c).density(U),
    "from_samples": lambda c, x: fda.Exceedance.from_samples(c.values).quantile([0.1, 0.5, 0.9]),
    "pool": lambda c, x: fda.pool(fda.exceedance(c), np.arange(len(c)) // 7).time_above(U),
    "spells": lambda c, x: fda.spells(c, 0.5).longest,
    "joint_exceedance": lambda c, x: fda.joint_exceedance([c, c[::-1]], [0, 0.5]),
    "wasserstein": lambda c, x: fda.wasserstein(
        fda.exceedance(c), fda.exceedance(c[0]), levels=200
    ),
    "frechet_mean": lambda c, x: fda.frechet_mean(fda.exceedance(c)).quantile(0.5),
    "project_monotone": lambda c, x: fda.project_monotone(complete(c)),
    "pairwise_wasserstein": lambda c, x: fda.pairwise_wasserstein(
        fda.exceedance(c), fda.exceedance(c[:30]), levels=200
    ),
    "global_frechet": lambda c, x: fit(c, x).predict(U).time_above(0),
    "local_frechet": lambda c, x: (
        fda.local_frechet(x, fda.exceedance(c)).predict(0.5).time_above(0)
    ),
    "bootstrap_band": lambda c, x: (
        fda.bootstrap_band(fit(c, x), lambda f: f.predict(U).time_above(0), KEY).upper
    ),
    "frechet_test": lambda c, x: fda.frechet_test(fit(c, x), KEY).statistic,
    "effects": lambda c, x: fda.effects(fit(c, x), KEY, thresholds=U).upper,
    "effects, with order": lambda c, x: fda.effects(fit(c, x, order=x), KEY, thresholds=U).upper,
    "change_point": lambda c, x: fda.change_point(fda.exceedance(c), KEY).statistic,
    "select_covariates": lambda c, x: (
        fda.select_covariates(np.cos(np.outer(x, np.arange(1, 9))), fda.exceedance(c)).allowances
    ),
    "conformal_radius": lambda c, x: fda.conformal_radius(
        fit(c[::2], x[::2]), x[1::2], fda.exceedance(c[1::2])
    ),
    "conformal_band": lambda c, x: fda.conformal_band(fit(c, x).predict(x), 0.1, U)[1],
    "expectile": lambda c, x: fda.expectile(complete(c)[:, 0], 0.9),
    "spatial_trend": lambda c, x: fda.spatial_trend(x, complete(c)[:, 0]).predict(x[:30]),
    "L2 neighbours": lambda c, x: fda.expectile_regression(
        c, x, 0.9, metric=fda.L2Metric(), neighbours=20, slopes=0
    ).predict(c),
    "expectile_regression": lambda c, x: fda.expectile_regression(c, x, 0.9).predict(c[:30]),
    "quantile_regression": lambda c, x: fda.quantile_regression(c, x, 0.9, neighbours=20).predict(
        c[:30]
    ),
}
CONSTANT = ("from_grid", "select_bandwidth", "tune", "conformal_band")


def measure(name, kind, transformations):
    (curves, x), call = make(kind), CALLS[name]
    first = timed(lambda: call(curves, x))[0]
    plain, similar = best_time(lambda: call(curves, x), 0.2, 1), make(kind, 1)
    cells = [duration(first), duration(timed(lambda: call(*similar))[0]), duration(plain)]

    def of_values(values):
        return call(curves.with_values(values), x)

    ways = [
        (of_values, curves.values, 1),
        (jax.vmap(of_values), jnp.stack([curves.values] * 2), 2),
        (jax.grad(lambda values: jnp.nansum(of_values(values))), curves.values, 1),
    ]
    for function, values, count in ways[: (3 - (name in CONSTANT)) * transformations]:
        compiled = functools.partial(jax.jit(function), values)
        timed(compiled)
        cells.append(duration(best_time(compiled, 0.2, 1) / count))
    row(name, *cells, *[""] * (6 - len(cells)))


def measure_tables():
    curves, x = make("large")
    long = curves.to_frame()
    shuffled = long.sample(frac=1, random_state=0)
    text = shuffled.assign(id="p" + shuffled.id.astype(str))

    def read(table):
        return fda.Curves.from_frame(table, id="id", time="time", value="value")

    laws = fda.exceedance(read(long))
    people = long.drop_duplicates("id")[["id"]].assign(age=x, sex=np.where(x > 0.5, "f", "m"))
    calls = {
        "from_frame, in order": lambda: read(long).values,
        "from_frame, shuffled": lambda: read(shuffled).values,
        "from_frame, shuffled, text ids": lambda: read(text).values,
        "pandas `pivot` alone, shuffled": lambda: shuffled.pivot(
            index="id", columns="time", values="value"
        ),
        "global_frechet, arrays": lambda: fda.global_frechet(np.c_[x, x > 0.5], laws).averages,
        "global_frechet, formula": lambda: (
            fda.global_frechet(people, laws, formula="age + sex").averages
        ),
    }
    header(f"Table of {len(long):,} rows", "Warm")
    for name, call in calls.items():
        row(name, duration(best_time(call, 0.2, 2)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*SIZES, "tables"])
    parser.add_argument("--only", nargs="+", default=list(CALLS))
    parser.add_argument("--plain", action="store_true", help="skip jit, vmap and grad")
    options = parser.parse_args()
    warm_allocator()
    warnings.simplefilter("ignore", fda.JaxfdaWarning)
    for kind in options.kinds:
        if kind == "tables":
            measure_tables()
            continue
        header(
            "{}, {} × {}".format(kind, *SIZES[kind]),
            "First",
            "Next size",
            "Plain",
            "jit",
            "vmap, each",
            "grad",
        )
        for name in options.only:
            measure(name, kind, not options.plain)

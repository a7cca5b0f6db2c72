"""The figures of docs/components.md, and the time of `fpca` on the CD4 counts (W14).

python benchmarks/components.py FOLDER

FOLDER holds cd4.csv, canadian_weather_daily.csv, medfly25_eggs.csv and tecator.csv.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from measure import best_time, duration, header, row, timed

import jaxfda as fda

REPLICATES = 10
TIMES = np.linspace(0, 1, 101)
VARIANCES = np.array([4, 2, 1, 0.5])
WAVES = np.sqrt(2) * np.array([f(2 * np.pi * k * TIMES) for k in (1, 2) for f in (np.sin, np.cos)])
MEAN = 3 * TIMES + 2 * np.sin(5 * TIMES)
NOISE = 0.25


def read_counts(table):
    return fda.Curves.from_frame(table, id="id", time="month", value="root", max_gap=np.inf)


def held_out_counts(table):
    header("Position held out", "`fpca`", "Its mean curve")
    people, months = table.groupby("id"), np.unique(table.month)
    counts = people.month.transform("size")
    for shift in range(3):
        held = (counts >= 3) & (people.cumcount() == (table.id + shift) % counts)
        result, test = fda.fpca(read_counts(table[~held])), table[held]
        who, when = np.searchsorted(result.curves.ids, test.id), np.searchsorted(months, test.month)
        fitted = np.asarray(result.reconstruct(months).values)[who, when]
        mean = np.interp(test.month, result.mean.times, result.mean.values[0])
        row(
            f"(id + {shift}) mod count",
            *(f"{np.mean((x - test.root) ** 2):.1f}" for x in (fitted, mean)),
        )


def scattered(rng, shape, readings):
    return rng.random(shape).argsort(1) < readings


def fit_on(values, seen, times=None):
    return fda.fpca(fda.Curves.from_grid(np.where(seen, values, np.nan), times, max_gap=np.inf))


def oracle(values, seen):
    """A curve's conditional expectation, given the true mean, components and noise."""
    known = WAVES[:, seen]
    precision = known @ known.T + NOISE * np.diag(1 / VARIANCES)
    return MEAN + np.linalg.solve(precision, known @ (values - MEAN)[seen]) @ WAVES


def simulations():
    def fragments(rng, shape):
        return np.abs(np.arange(shape[1]) - rng.integers(0, shape[1], (shape[0], 1))) <= 15

    def mixed(rng, shape):
        return scattered(rng, shape, np.where(np.arange(shape[0]) % 10, 5, shape[1])[:, None])

    designs = [
        ("All 101 readings", 200, lambda rng, shape: np.ones(shape, bool)),
        ("12 readings", 200, lambda rng, shape: scattered(rng, shape, 12)),
        ("5 readings", 200, lambda rng, shape: scattered(rng, shape, 5)),
        ("5 readings", 50, lambda rng, shape: scattered(rng, shape, 5)),
        ("A tenth complete, the rest 5 readings", 200, mixed),
        ("Fragments of up to 31 readings in a row", 200, fragments),
    ]
    header("Design", "Curves", "Error / oracle's", "`noise`", "Components")
    for name, count, design in designs:
        found = []
        for rng in np.random.default_rng(0).spawn(REPLICATES):
            truth = MEAN + rng.normal(0, np.sqrt(VARIANCES), (count, 4)) @ WAVES
            values, seen = rng.normal(truth, np.sqrt(NOISE)), design(rng, truth.shape)
            result, inside = fit_on(values, seen, TIMES), within_range(seen)
            best = np.array(list(map(oracle, values, seen)))[:, inside]
            fits = np.array([result.reconstruct(TIMES[inside]).values, best])
            errors = np.mean((fits - truth[:, inside]) ** 2, (1, 2))
            found.append([*errors, result.noise, len(result.variances)])
        ours, best, noise, components = np.mean(found, 0)
        row(name, count, f"{ours / best:.2f}", f"{noise:.2f}", f"{components:.1f}")


def within_range(seen):
    first, *_, last = np.flatnonzero(seen.any(0))
    return np.arange(first, last + 1)


def thinned(records):
    header("Data", "Curves × times", "`fpca`", "Lines between readings", "The full sample's mean")
    for name, values in records.items():
        errors = []
        for rng in np.random.default_rng(0).spawn(REPLICATES):
            seen = scattered(rng, values.shape, 6)
            inside = within_range(seen)
            pairs = zip(values, seen, strict=True)
            lines = np.array([np.interp(inside, np.flatnonzero(s), v[s]) for v, s in pairs])
            fitted = np.asarray(fit_on(values, seen).reconstruct(inside).values)
            fits, hidden = (fitted, lines, values.mean(0)[inside]), ~seen[:, inside]
            errors.append([np.mean((x - values[:, inside])[hidden] ** 2) for x in fits])
        row(name, "{} × {}".format(*values.shape), *(f"{x:.3g}" for x in np.mean(errors, 0)))


def against_svd(records, count=10):
    header("Data", "Largest error of a variance", "Least cosine between components")
    for name, values in records.items():
        result = fda.fpca(fda.Curves.from_grid(values), count)
        lengths = np.sqrt(np.trapezoid(np.eye(values.shape[1])))
        _, singular, axes = np.linalg.svd((values - values.mean(0)) * lengths, False)
        shares = np.asarray(result.variances) * (len(values) - 1) / singular[:count] ** 2
        cosines = np.sum(np.asarray(result.components.values) * lengths * axes[:count], 1)
        row(name, f"{np.abs(shares - 1).max():.2%}", f"{np.abs(cosines).min():.4f}")


def main(folder):
    table = pd.read_csv(folder / "cd4.csv").sort_values(["id", "month"])
    table["root"] = np.sqrt(table.cd4)
    curves = read_counts(table)
    header("Workload", "First call", "Warm")
    first = timed(lambda: fda.fpca(curves))[0]
    row("W14", duration(first), duration(best_time(lambda: fda.fpca(curves))))

    def wide(file, index, columns, values):
        long = pd.read_csv(folder / file)
        return long.pivot(index=index, columns=columns, values=values).to_numpy(float)

    quiet = {
        "Canadian temperatures": wide(
            "canadian_weather_daily.csv", "place", "day", "Temperature.C"
        ),
        "Tecator spectra": pd.read_csv(folder / "tecator.csv").filter(like="x_").to_numpy(),
    }
    held_out_counts(table)
    simulations()
    thinned(quiet | {"Medfly eggs": wide("medfly25_eggs.csv", "ID", "Days", "nEggs")})
    against_svd(quiet)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Regenerate Tables 1, 2 and S3 of the exceedance paper, with Monte Carlo standard errors.

python benchmarks/tables.py [--full] [--processes 4] [--checkpoints FOLDER]
"""

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from measure import header, row

import jaxfda as fda

POINTS, NOISES, COUNTS, DESIGNS = (
    (100, 200, 500),
    (1.0, 0.5, 0.05),
    (50, 100, 200),
    ("global", "local"),
)
X = np.linspace(2, 4, 21)
# From arXiv:2504.02296. Rows are as the loops below run.
PAPER_1 = [0.851, 0.830, 0.819, 0.417, 0.370, 0.341, 0.211, 0.126, 0.072]
PAPER_2 = np.ravel(
    [
        [1.981, 0.987, 0.779],
        [1.969, 0.961, 0.729],
        [1.957, 0.932, 0.711],
        [5.579, 2.036, 1.307],
        [5.507, 1.810, 0.940],
        [5.468, 1.708, 0.705],
    ]
)
PAPER_S3 = np.ravel(
    [
        [21.032, 15.541, 14.471],
        [20.626, 14.881, 13.501],
        [20.400, 13.984, 13.381],
        [12.636, 8.461, 8.129],
        [11.120, 6.326, 5.913],
        [10.550, 5.094, 4.451],
    ]
)


def curve_errors(points, noise):
    noise = jnp.asarray(noise)  # As an array it is data, so one compilation serves every level.

    def replicate(key):
        data = fda.simulate.curves(key, 200, points, noise)
        estimates = (
            fda.smooth(data.observed, 10 / points),
            fda.smooth(data.observed),
            fda.denoise(data.observed),
        )
        truth = fda.exceedance(data.truth)
        return jnp.stack(
            [(fda.wasserstein(fda.exceedance(x), truth) ** 2).mean() for x in estimates]
        )

    return replicate


def fit_errors(design, count, points):
    truth = fda.simulate.regression(jax.random.key(0), 1, 2, 0, design=design).conditional(X)
    u = np.linspace(*np.asarray(truth[len(X) // 2].quantile([0.05, 0.95]))[0], 21)
    regress = fda.global_frechet if design == "global" else fda.local_frechet

    def replicate(key):
        data = fda.simulate.regression(key, count, points, 1.0, design=design)

        def errors(values):
            fitted = regress(data.x, fda.exceedance(data.observed.with_values(values))).predict(X)
            squares = (
                fda.wasserstein(fitted, truth) ** 2,
                (1000 * (fitted.survival(u) - truth.survival(u))) ** 2,
            )
            # A local fit is NaN where too few covariates fell near x. That share is reported too.
            return jnp.stack(
                [*(jnp.sqrt(jnp.nanmean(x)) for x in squares), jnp.isnan(squares[0]).mean()]
            )

        return jax.lax.map(
            errors, jnp.stack([fda.smooth(data.observed, h).values for h in (10 / points, None)])
        )

    return replicate


def run(job):
    study, cell, replicates, folder = job
    checkpoint = folder and folder / ("-".join(map(str, (study.__name__, *cell))) + ".npz")
    return np.asarray(
        fda.monte_carlo(
            study(*cell), jax.random.key(0), replicates, checkpoint=checkpoint, progress=False
        )
    )


def with_error(mean, error):
    digits = max(-int(np.floor(np.log10(error))), 0)
    return f"{mean:.{digits}f} ± {error:.{digits}f}"


def slope(sizes, errors):
    return f"{np.polyfit(np.log(sizes), np.log(errors), 1)[0]:.2f}"


def print_table_1(cells, results):
    header("N", "ν", "Paper", "h = 10/N", "`smooth`", "`denoise`", "`denoise` / paper")
    errors = np.sqrt(np.mean(results, 1))
    for cell, paper, squares, error in zip(cells, PAPER_1, results, errors, strict=True):
        spread = squares.std(0) / np.sqrt(len(squares)) / (2 * error)
        row(*cell, f"{paper:.3f}", *map(with_error, error, spread), f"{error[2] / paper:.2f}")
    header("Exponent of N", "`smooth`", "`denoise`")
    for k, noise in enumerate(NOISES):
        row(f"ν = {noise}", *(slope(POINTS, errors[k :: len(NOISES), method]) for method in (1, 2)))


def print_fit_tables(cells, results):
    header(
        "Design",
        "n",
        "N",
        "Table 2",
        "h = 10/N",
        "Automatic",
        "Table S3",
        "h = 10/N",
        "Automatic",
        "NaN",
    )
    for cell, *papers, result in zip(cells, PAPER_2, PAPER_S3, results, strict=True):
        mean, error = result.mean(0), result.std(0) / np.sqrt(len(result))
        columns = [
            (f"{papers[k]:.3f}", *map(with_error, mean[:, k], error[:, k])) for k in range(2)
        ]
        row(*cell, *columns[0], *columns[1], f"{mean[1, 2]:.1%}")
    header("Exponent of n, automatic, N = 500", "Table 2", "Table S3")
    means = np.mean(results, 1).reshape(len(DESIGNS), len(COUNTS), len(POINTS), 2, 3)
    for design, errors in zip(DESIGNS, means[:, :, -1, 1], strict=True):
        row(design, slope(COUNTS, errors[:, 0]), slope(COUNTS, errors[:, 1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full", action="store_true", help="the paper's 1,000 and 500 replicates, not 40 and 20"
    )
    parser.add_argument("--processes", type=int, default=1, help="cells to compile and run at once")
    parser.add_argument("--checkpoints", type=Path, help="a folder from which to resume")
    options = parser.parse_args()
    replicates = 500 if options.full else 20
    first, second = (
        list(itertools.product(POINTS, NOISES)),
        list(itertools.product(DESIGNS, COUNTS, POINTS)),
    )
    jobs = [(curve_errors, cell, 2 * replicates, options.checkpoints) for cell in first]
    jobs += [(fit_errors, cell, replicates, options.checkpoints) for cell in second]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(run, jobs)
        print_table_1(first, list(itertools.islice(results, len(first))))
        print_fit_tables(second, list(results))

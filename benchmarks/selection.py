"""How often `select_covariates` finds the true covariates, and how long its path takes (W12).

python benchmarks/selection.py [recovery speed]
"""

import sys
from statistics import NormalDist

import numpy as np
from measure import best_time, duration, header, in_fresh_process, row, timed

import jaxfda as fda


def draw(rng, count, columns, levels=50, correlation=0.0, spread=0.3):
    """Normal laws. Two covariates move the mean, and a third the log of the standard deviation."""
    gaps = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    x = rng.normal(size=(count, columns)) @ np.linalg.cholesky(correlation**gaps).T
    normal = np.array([NormalDist().inv_cdf((j + 0.5) / levels) for j in range(levels)])
    means = x[:, 0] - 0.5 * x[:, 3] + rng.normal(size=count)
    scales = np.exp(spread * x[:, 6] + 0.2 * rng.normal(size=count))
    return x, means[:, None] + scales[:, None] * normal


def recovery(replicates=200):
    header(
        "Curves", "Correlation", "All three found", "Each found", "False ones kept", "Exactly right"
    )
    for count, correlation in ((40, 0), (100, 0), (100, 0.7), (400, 0), (400, 0.7)):
        kept = []
        for rng in map(np.random.default_rng, range(replicates)):
            x, quantiles = draw(rng, count, 50, correlation=correlation)
            kept.append(fda.select_covariates(x, fda.Exceedance.from_quantiles(quantiles)).kept)
        true = np.array(kept)[:, [0, 3, 6]]
        false, each = np.sum(kept, 1) - true.sum(1), ", ".join(f"{x:.0%}" for x in true.mean(0))
        right = np.mean(true.all(1) & (false == 0))
        row(
            count,
            correlation,
            f"{true.all(1).mean():.0%}",
            each,
            f"{false.mean():.2f}",
            f"{right:.0%}",
        )


def times(count, columns, spread):
    x, quantiles = draw(np.random.default_rng(0), count, columns, 200, spread=spread)
    totals = np.arange(1, 21) / 2

    def run():
        laws = fda.Exceedance.from_quantiles(quantiles)
        return fda.select_covariates(x, laws, totals=totals).allowances

    return duration(timed(run)[0]), duration(best_time(run, 2, 1))


def speed():
    header("Curves", "Covariates", "Fitted quantiles cross", "First call", "Warm")
    for count, columns, spread in (
        (2000, 50, 0.3),
        (2000, 50, 1),
        (100, 200, 0.3),
        (100, 1000, 0.3),
    ):
        crossing = "often" if spread == 1 else "seldom"
        row(count, columns, crossing, *in_fresh_process(times, count, columns, spread))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["recovery", "speed"]:
        globals()[part]()

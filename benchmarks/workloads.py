"""The ten workloads. Each goes from NumPy input to a finished result, input checks included."""

from collections.abc import Callable
from typing import NamedTuple

import baselines
import jax
import numpy as np

import jaxfda as fda

LEVELS = (np.arange(200) + 0.5) / 200


class Rival(NamedTuple):
    run: Callable
    share: float = 1.0
    """A slow rival does only the first part of the work, and its time is scaled up."""
    tolerance: float = 1e-4
    """The root mean square difference allowed between its answer and ours."""


class Workload(NamedTuple):
    run: Callable
    rivals: dict[str, Rival]
    answer: Callable = np.asarray
    """Turns our result into what the rivals give. It is not timed."""


def noisy_curves(rng, count, length, dtype):
    times, x = np.linspace(0, 1, length), rng.uniform(1, 2, count)
    values = rng.standard_normal((count, length), dtype)
    for rows in np.array_split(np.arange(count), 1 + count // 500):  # Keeps the peak memory ours.
        signal = x[rows, None] * np.sin(9 * times + 6 * rng.random((len(rows), 1)))
        values[rows] = signal + 0.3 * values[rows]
    return values, times, x


def smoothing(count, length, bandwidth, share):
    def workload(rng, dtype):
        values, times, _ = noisy_curves(rng, count, length, dtype)
        return Workload(
            lambda: fda.smooth(fda.Curves.from_grid(values, times), bandwidth).values,
            {
                "NumPy": Rival(lambda: baselines.smooth(values, times, times, bandwidth)),
                "scikit-fda": Rival(
                    lambda: baselines.skfda_smooth(
                        values[: int(share * count)], times, times, bandwidth
                    ),
                    share,
                ),
            },
        )

    return workload


def irregular(rng, dtype):
    times = [(np.arange(n) + rng.random(n)) / n for n in rng.integers(100, 301, 2000)]
    values = [(np.sin(9 * t) + rng.normal(0, 0.3, len(t))).astype(dtype) for t in times]
    grid = np.linspace(0, 1, 200)

    def each(smooth, count):
        return np.vstack(
            [smooth(y[None], t, grid, 0.05) for y, t in zip(values[:count], times, strict=False)]
        )

    return Workload(
        lambda: fda.smooth(fda.Curves.from_lists(values, times), 0.05, grid=grid).values,
        {
            "NumPy": Rival(lambda: each(baselines.smooth, 2000)),
            "scikit-fda": Rival(lambda: each(baselines.skfda_smooth, 200), 0.1),
        },
    )


def distributions(rng, dtype):
    x = rng.uniform(-1, 1, (2000, 5))
    shapes = np.sort(rng.normal(size=(2000, 200)))
    return x, (np.sin(2 * x[:, :1]) + x[:, 1:2] + (1.1 + x[:, :1]) * shapes).astype(dtype)


def global_fit(projected):
    def workload(rng, dtype):
        x, quantiles = distributions(rng, dtype)
        # Around x = -1.1 the fitted spread changes sign, and further out predictions decrease.
        new = np.where(
            (rng.random((2000, 1)) < projected) & (np.arange(5) == 0),
            -1.1 - rng.exponential(0.02, (2000, 1)),
            x / 2,
        )
        return Workload(
            lambda: fda.global_frechet(x, fda.Exceedance.from_quantiles(quantiles)).predict(new),
            {"NumPy": Rival(lambda: baselines.global_frechet(x, quantiles, new))},
            lambda result: result.quantile(LEVELS),
        )

    return workload


def local_fit(rng, dtype):
    x, quantiles = distributions(rng, dtype)
    x, new = x[:, 0], np.linspace(-1, 1, 200)
    return Workload(
        lambda: fda.local_frechet(x, fda.Exceedance.from_quantiles(quantiles), 0.2).predict(new),
        {
            "NumPy": Rival(
                lambda: baselines.project(baselines.hat_matrix(x, new, 0.2, dtype) @ quantiles)
            )
        },
        lambda result: result.quantile(LEVELS),
    )


def local_search(rng, dtype):
    x, quantiles = distributions(rng, dtype)
    return Workload(
        lambda: fda.local_frechet(x[:, 0], fda.Exceedance.from_quantiles(quantiles)).tuning.loss,
        {
            "NumPy": Rival(
                lambda: baselines.least_held_out_error(x[:, 0], quantiles), tolerance=1e-3
            )
        },
    )


def walks(rng, count, dtype):
    curves = rng.normal(size=(count, 30)).cumsum(1)
    return curves.astype(dtype), (np.sin(curves.mean(1) / 2) + rng.normal(0, 0.3, count)).astype(
        dtype
    )


def choosing_k(rng, dtype):
    curves, y = walks(rng, 2000, dtype)
    candidates, roots = list(range(5, 205, 10)), baselines.trapezoid_roots(30).astype(dtype)
    return Workload(
        lambda: (
            fda.expectile_regression(
                fda.Curves.from_grid(curves),
                y,
                metric=fda.L2Metric(),
                slopes=0,
                neighbours=candidates,
            ).selection.errors
        ),
        {
            "NumPy": Rival(lambda: baselines.neighbour_errors(curves * roots, y, candidates)),
            # It integrates by Simpson's rule, so its neighbours differ a little.
            "scikit-fda": Rival(
                lambda: baselines.skfda_neighbour_errors(curves, y, candidates), tolerance=2e-3
            ),
        },
    )


def tail_fit(regress):
    def workload(rng, dtype):
        (curves, y), (new, _) = walks(rng, 5000, dtype), walks(rng, 500, dtype)
        if regress is fda.expectile_regression:
            rivals = {
                "NumPy": Rival(
                    lambda: baselines.local_expectiles(
                        *baselines.local_problems(curves, y, new, 500), 0.95
                    )
                )
            }
        else:  # Its reweighted least squares is not exact.
            rivals = {
                "statsmodels": Rival(
                    lambda: baselines.statsmodels_quantiles(
                        *baselines.local_problems(curves, y, new[:100], 500), 0.95
                    ),
                    0.2,
                    5e-3,
                )
            }
        return Workload(
            lambda: regress(fda.Curves.from_grid(curves), y, 0.95, neighbours=500).predict(
                fda.Curves.from_grid(new)
            ),
            rivals,
        )

    return workload


def spatial_search(rng, dtype):
    sites = rng.random((1000, 2))
    y = (np.sin(6 * sites[:, 0]) + np.cos(4 * sites[:, 1]) + rng.normal(0, 0.3, 1000)).astype(dtype)
    return Workload(
        lambda: fda.spatial_trend(sites, y).bandwidth,
        {
            "NumPy": Rival(lambda: baselines.spatial_bandwidth(sites, y), tolerance=1e-3),
            "statsmodels": Rival(lambda: baselines.statsmodels_bandwidth(sites, y), tolerance=1e-3),
        },
    )


def pipeline(rng, dtype):
    values, times, x = noisy_curves(rng, 12_000, 1440, dtype)
    new, grid = np.linspace(1, 2, 100), np.linspace(0, 1, 600)
    return Workload(
        lambda: fda.global_frechet(
            x, fda.exceedance(fda.smooth(fda.Curves.from_grid(values, times), 0.02, grid=grid))
        ).predict(new),
        {
            "NumPy": Rival(
                lambda: baselines.global_frechet(
                    x, baselines.quantiles(baselines.smooth(values, times, grid, 0.02)), new
                ),
                tolerance=2e-3,
            )
        },
        lambda result: result.quantile(LEVELS),
    )


def table_cell(rng, dtype):
    def replicate(key):
        data = fda.simulate.curves(key, 200, 500, 1.0)
        smoothed = fda.exceedance(fda.smooth(data.observed, 0.02))
        return (fda.wasserstein(smoothed, fda.exceedance(data.truth), levels=200) ** 2).mean()

    return Workload(
        lambda: fda.monte_carlo(replicate, jax.random.key(0), 1000, progress=False),
        # The two draw different random numbers.
        {"NumPy": Rival(lambda: baselines.table_cell(200, dtype), 0.2, 3e-3)},
        lambda squares: np.sqrt(np.mean(squares)),
    )


WORKLOADS = {
    "W1": smoothing(200, 500, 0.03, 1.0),
    "W2": smoothing(12_000, 1440, 0.02, 0.25),
    "W3": irregular,
    "W4 2%": global_fit(0.02),
    "W4 98%": global_fit(0.98),
    "W5": local_fit,
    "W5 search": local_search,
    "W6": choosing_k,
    "W7 expectile": tail_fit(fda.expectile_regression),
    "W7 quantile": tail_fit(fda.quantile_regression),
    "W8": spatial_search,
    "W9": pipeline,
    "W10": table_cell,
}

"""Scripts such as a researcher writes first. `step(function, ...)` calls and times a function."""

import jax
import numpy as np
import pandas as pd

import jaxfda as fda


def monitors(rng, people=19, readings=1850):
    """A glucose monitor's five-minute readings, with jitter, dropouts and a few long gaps."""
    shape = people, readings
    ticks = rng.choice([1, 2, 30, 3000], shape, p=[0.99, 0.0085, 0.0012, 0.0003]).cumsum(1)
    level = 110 + 25 * np.sin(ticks / 20 + 6 * rng.random((people, 1))) + 10 * np.sin(ticks / 7)
    seconds = 300 * ticks + rng.integers(-1, 2, shape)
    columns = {
        "time": pd.to_datetime(seconds.ravel(), unit="s"),
        "gl": level + rng.normal(0, 3, shape),
    }
    return pd.DataFrame({k: np.ravel(x) for k, x in columns.items()}).assign(
        id=np.repeat(np.arange(people), readings)
    )


def glucose(step):
    """35,000 ragged readings, and then the 100 Fort Collins summers."""
    key, table = jax.random.key(0), monitors(np.random.default_rng(0))
    people = pd.DataFrame({"id": range(19), "diagnosis": ["diabetic"] * 5 + ["not"] * 14})
    curves = step(fda.Curves.from_frame, table, id="id", time="time", value="gl")
    laws = step(fda.exceedance, step(fda.smooth, curves))
    step(laws.time_between, 70, 180)
    fit, both = step(fda.global_frechet, people, laws), people.iloc[[0, -1]]
    step(fda.bootstrap_band, fit, lambda fit: fit.expected_survival(both, 140), key)
    step(fda.frechet_test, fit, key)
    step(fda.spells, curves, 140)
    data = fda.datasets.fort_collins()
    fit = step(fda.local_frechet, data.year, fda.exceedance(data.average))
    step(step(fit.predict, [1950]).time_above, 70)
    step(fda.denoise, data.average)
    highs = np.asarray(data.maximum.values)
    june, options = fda.Curves.from_grid(highs[:, :30]), {"metric": fda.PCAMetric(3), "slopes": 1}
    step(step(fda.expectile_regression, june, highs[:, 30:61].max(1), 0.9, **options).predict, june)


def activity(step):
    """700 days of 1,440 minutes, a tenth of them missing."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    table = pd.DataFrame({"age": rng.uniform(20, 80, 100), "sex": rng.choice(["f", "m"], 100)})
    table = table.loc[np.repeat(table.index, 7)].reset_index(names="person")
    counts = rng.poisson(20 + 15 * np.sin(np.arange(1440) / 200), (700, 1440)).astype(float)
    counts[rng.random(counts.shape) < 0.1] = np.nan
    days = step(fda.Curves.from_grid, counts)
    laws = step(fda.exceedance, step(fda.smooth, days, 30))
    fit = step(fda.global_frechet, table, laws, formula="age * sex", groups="person")
    step(fda.bootstrap_band, fit, lambda fit: fit.expected_time_above(table[:1], [20, 30]), key)
    step(fda.frechet_test, fit, key, columns="age")
    step(fda.conformal_radius, fit, table[:140], laws[:140])
    step(fda.wasserstein, laws, step(fda.frechet_mean, laws))
    step(laws.density, np.linspace(5, 35, 50))


def tails(step):
    """500 curves of 40 readings at sites in space, as predictors."""
    data, key = step(fda.simulate.spatial, jax.random.key(0), 500, 40, trend=1.0), jax.random.key(1)
    new = data.curves[:50]
    step(step(fda.quantile_regression, data.curves, data.y, 0.9, slopes=1).predict, new)
    options = {"sites": data.sites, "neighbours": 100}
    fit = step(fda.expectile_regression, data.curves, data.y, [0.5, 0.95], **options)
    step(fit.predict, new, sites=data.sites[:50])
    fit = step(fda.expectile_regression, data.curves, data.y, 0.9, metric=fda.L2Metric())
    step(fda.bootstrap_band, fit, lambda fit: fit.predict(new[:3]), key)
    step(fda.expectile, data.y, [0.1, 0.9])


def study(step):
    """Tuning by gradient, and a Monte Carlo study, on 100 curves of 200 readings."""
    data = step(fda.simulate.regression, jax.random.key(0), 100, 200, 1.0)
    truth = fda.exceedance(data.truth).survival(40)

    def loss(bandwidth):
        soft = fda.soft_exceedance(fda.smooth(data.observed, bandwidth), 0.2)
        return ((soft.survival(40) - truth) ** 2).mean()

    def replicate(key):
        data = fda.simulate.regression(key, 100, 200, 1.0)
        laws = fda.exceedance(fda.smooth(data.observed, 0.05))
        return fda.global_frechet(data.x, laws).predict([2, 4]).time_above(40)

    step(fda.select_bandwidth, data.observed)
    step(fda.tune, loss, 0.1)
    step(fda.monte_carlo, replicate, jax.random.key(1), 200)

"""The expectile paper's 60-day backtest over the 50 states, beside baselines.

python benchmarks/covid.py    (downloads the data, or reads them from $JAXFDA_DATA)
"""

import time

import numpy as np
from measure import duration, header, row

import jaxfda as fda


def papers(*regress, **options):
    return fda.regression_forecaster(*regress, slopes=1, **options)


MODELS = {
    "SEWD: expectile, detrended": papers(detrend=True),
    "SEWOD: expectile": papers(),
    "SQWD: quantile, detrended": papers(fda.quantile_regression, detrend=True),
    "SQWOD: quantile": papers(fda.quantile_regression),
    "Automatic quantile": fda.regression_forecaster(fda.quantile_regression),
    "Yesterday's count": lambda past, today, level: today.previous,
    "Persistence: yesterday's count times pooled growth": fda.persistence_forecaster,
    "The paper's expectile, of the change since yesterday": papers(change=True),
    "Automatic quantile, of that change": fda.regression_forecaster(
        fda.quantile_regression, change=True
    ),
}

if __name__ == "__main__":
    covid = fda.datasets.covid_tracking()
    data = fda.lagged_curves(covid.new_cases, covid.hospitalised, 30, sites=covid.sites)
    patients = fda.lagged_curves(covid.hospitalised, covid.hospitalised, 30)
    runs = [(name, data, model) for name, model in MODELS.items()]
    runs.append(
        ("Automatic quantile, from the curve of patients", patients, MODELS["Automatic quantile"])
    )
    header("Model", "Mean loss", "Median day", "Exceeded", "Time")
    for name, rows, model in runs:
        started = time.perf_counter()
        result = fda.backtest(rows, model, level=0.95, days=60, progress=False)
        scores = (
            f"{result.loss.mean():.1f}",
            f"{np.median(result.loss):.1f}",
            f"{result.violation_rate.mean():.1%}",
        )
        row(name, *scores, duration(time.perf_counter() - started))

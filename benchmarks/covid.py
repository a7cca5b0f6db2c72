"""The expectile paper's 60-day backtest over the 50 states, beside baselines.

python benchmarks/covid.py    (downloads the data, or reads them from $JAXFDA_DATA)
"""

import time

import numpy as np
from measure import duration, header, row

import jaxfda as fda

MODELS = {
    "SEWD: expectile, detrended": fda.regression_forecaster(detrend=True),
    "SEWOD: expectile": fda.regression_forecaster(),
    "SQWD: quantile, detrended": fda.regression_forecaster(fda.quantile_regression, detrend=True),
    "SQWOD: quantile": fda.regression_forecaster(fda.quantile_regression),
    "Yesterday's count": lambda past, today, level: today.previous,
    "Persistence: yesterday's count times pooled growth": fda.persistence_forecaster,
    "Expectile of the change since yesterday": fda.regression_forecaster(change=True),
}

if __name__ == "__main__":
    covid = fda.datasets.covid_tracking()
    data = fda.lagged_curves(covid.new_cases, covid.hospitalised, 30, sites=covid.sites)
    header("Model", "Mean loss", "Median day", "Exceeded", "Time")
    for name, model in MODELS.items():
        started = time.perf_counter()
        result = fda.backtest(data, model, level=0.95, days=60, progress=False)
        scores = (
            f"{result.loss.mean():.1f}",
            f"{np.median(result.loss):.1f}",
            f"{result.violation_rate.mean():.1%}",
        )
        row(name, *scores, duration(time.perf_counter() - started))

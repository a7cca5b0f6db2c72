"""Forecast a panel one step at a time, from the past alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from .._checks.arguments import as_count, as_finite, as_scalar, as_share, is_table, without_infinity
from .._checks.types import Frame, Numbers, Selector
from .._data.curves import Curves
from .._data.pairing import along_dimensions, index_of, labels_of, with_rows_of
from .._data.tables import frame_of
from .._runtime.arrays import take
from .expectile import expectile
from .losses import pinball_loss
from .tail import expectile_regression
from .tail_fit import ExpectileFit
from .violations import independence_p_value, rate_p_value


@dataclasses.dataclass(frozen=True)
class Lagged:
    """The result of `lagged_curves`: a row for each site and day. Index it to select rows.

    Attributes:
        curves: The predictor over the days before, at times −window − horizon + 1 to −horizon.
        y: The response on the day.
        previous: The latest response known when the forecast is made; NaN if there is none.
        days: The day, as a column of the panel.
        site_index: The site, as a row of the panel.
        sites: The site's coordinates, or None if none were given.
        horizon: How many days ahead each row looks.
    """

    curves: Curves
    y: np.ndarray
    previous: np.ndarray
    days: np.ndarray
    site_index: np.ndarray
    sites: np.ndarray | None
    horizon: int

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Selector) -> "Lagged":
        columns = (
            None if x is None else take(x, rows)
            for x in (self.y, self.previous, self.days, self.site_index, self.sites)
        )
        return Lagged(self.curves[rows], *columns, self.horizon)  # pyright: ignore

    def __repr__(self) -> str:
        return f"Lagged({len(self):,} rows, days {self.days.min()} to {self.days.max()})"


@dataclasses.dataclass(frozen=True)
class Backtest:
    """The result of `backtest`.

    Attributes:
        days: The days forecast.
        loss: Each day's mean `pinball_loss` over the sites.
        violation_rate: Each day's share of sites whose response exceeded the forecast. A 0.95
            expectile is exceeded more often than 5% of the time: 12.7% under normality.
        forecasts: Every forecast, in the order of `rows`.
        rows: The rows that were forecast.
        level: The level at which they were.
    """

    days: np.ndarray
    loss: np.ndarray
    violation_rate: np.ndarray
    forecasts: np.ndarray
    rows: Lagged
    level: float

    @property
    def rate_p_value(self) -> float:
        """Kupiec's test that forecasts are exceeded 1 − `level` of the time, as quantiles are."""
        return rate_p_value(self._violations(), 1 - self.level, self.rows.horizon)

    @property
    def independence_p_value(self) -> float:
        """Christoffersen's test that a site's violations do not come in runs."""
        return independence_p_value(self._violations(), self.rows.horizon)

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A row for each forecast: its `day`, `site`, `y` and `forecast`."""
        rows = self.rows
        table = {"day": rows.days, "site": rows.site_index, "y": rows.y, "forecast": self.forecasts}
        return frame_of(table, backend)

    def __repr__(self) -> str:
        loss, rate = self.loss.mean(), self.violation_rate.mean()
        return (
            f"Backtest({len(self.days)} days, mean loss {loss:.4g}, violation rate {rate:.1%})\n"
            f"  a rate of {1 - self.level:.1%}, as for a quantile: p = {self.rate_p_value:.2g}\n"
            f"  independent violations: p = {self.independence_p_value:.2g}"
        )

    def _violations(self) -> np.ndarray:
        days, sites = self.rows.days - self.days[0], self.rows.site_index
        panel = np.full((days.max() + 1, sites.max() + 1), np.nan)
        panel[days, sites] = np.where(
            np.isnan(self.forecasts), np.nan, self.rows.y > self.forecasts
        )
        return panel


Forecaster = Callable[[Lagged, Lagged, float], Numbers]


def lagged_curves(
    predictor: Numbers,
    response: Numbers,
    window: int = 30,
    *,
    sites: Numbers | None = None,
    horizon: int = 1,
) -> Lagged:
    """Pair each day's response with the predictor's curve over the days before it.

    Rows are left out where the response is missing, or half of the curve is.

    Args:
        predictor: A panel, `(sites, days)`, over consecutive days.
        response: A panel of the same shape.
        window: How many days each curve holds.
        sites: `(sites, d)` coordinates, for detrending.
        horizon: How many days before the response the curve ends.

    Returns:
        A row for each site and day, in order of day.

    Examples:
        >>> data = fda.lagged_curves([[1, 2, 3, 4]], [[10, 20, 30, 40]], window=2)
        >>> data.curves.values.tolist(), data.y.tolist(), data.days.tolist()
        ([[1.0, 2.0], [2.0, 3.0]], [30.0, 40.0], [2, 3])
    """
    window, horizon = as_count(window, "window", 2), as_count(horizon, "horizon", 1)
    if index_of(predictor) is not None or is_table(predictor):
        response = along_dimensions(response, predictor, "response")
        sites = with_rows_of(sites, labels_of(predictor, np.shape(predictor)[0]), "sites")
    predictor, response = (
        np.atleast_2d(without_infinity(x, name))
        for x, name in ((predictor, "predictor"), (response, "response"))
    )
    if (
        predictor.shape != response.shape
        or predictor.ndim != 2
        or predictor.shape[1] < window + horizon
    ):
        raise ValueError(
            "`predictor` and `response` must share a shape (sites, days) with at least "
            f"{window + horizon} days, but have shapes {predictor.shape} and {response.shape}."
        )
    if sites is not None and len(sites := np.asarray(as_finite(sites, "sites"))) != len(response):
        raise ValueError(
            f"`sites` must have a row for each of the panel's {len(response)} rows, but has "
            f"{len(sites)}."
        )
    first = window + horizon - 1
    windows = np.lib.stride_tricks.sliding_window_view(predictor[:, :-horizon], window, axis=1)
    kept = ~np.isnan(response[:, first:]) & (np.isnan(windows).mean(2) < 0.5)
    if not kept.any():
        raise ValueError("No day has both a response and a curve before it.")
    start, site = np.nonzero(kept.T)
    days = start + first
    latest = np.maximum.accumulate(np.where(np.isnan(response), 0, np.arange(response.shape[1])), 1)
    curves = Curves.from_grid(windows[site, start], np.arange(-first, 1 - horizon), max_gap=np.inf)
    previous = response[site, latest[site, days - horizon]]
    places = None if sites is None else sites[site]
    return Lagged(curves, response[site, days], previous, days, site, places, horizon)


def regression_forecaster(
    regress: Callable[..., ExpectileFit] = expectile_regression,
    *,
    detrend: bool = False,
    change: bool = False,
    **options: Any,
) -> Forecaster:
    """A model for `backtest` that regresses the response on the lagged curve.

    Cross-validation holds out blocks of days as long as a curve, since overlapping curves would
    otherwise predict each other.

    Args:
        regress: `expectile_regression` or `quantile_regression`.
        detrend: Remove spatial trends first. The data must have `sites`.
        change: Model the change since the latest known response, not the response itself.
        **options: Passed on to `regress`. With none the fit is automatic; `slopes=1` gives the
            expectile paper's.

    Returns:
        A function to give `backtest` as its `model`.
    """

    def forecast(past: Lagged, today: Lagged, level: float) -> Any:
        if detrend and past.sites is None:
            raise ValueError("`detrend` needs `sites`. Give them to `lagged_curves`.")
        past = past[~np.isnan(past.previous)] if change else past
        elapsed = past.days - past.days.min()
        blocks = elapsed // max(min(past.curves.values.shape[1], (elapsed.max() + 1) // 4), 1)
        sites, new_sites = (past.sites, today.sites) if detrend else (None, None)
        y = past.y - past.previous if change else past.y
        fit = regress(past.curves, y, level, sites=sites, groups=blocks, **options)
        return np.asarray(fit.predict(today.curves, sites=new_sites)) + (
            today.previous if change else 0
        )

    return forecast


def persistence_forecaster(past: Lagged, today: Lagged, level: float) -> np.ndarray:
    """A baseline for `backtest` with no curves: the latest response times an expectile of growth.

    Args:
        past: The rows from which to learn the ratios of a response to the one before.
        today: The rows to forecast.
        level: The expectile's level.

    Returns:
        A forecast for each row of `today`.
    """
    grew = past.previous > 0
    if not grew.any() or (past.y < 0).any():
        raise ValueError(
            "Growth needs a response that is never negative and sometimes positive, such as a "
            "count."
        )
    return today.previous * float(expectile(past.y[grew] / past.previous[grew], level))


def backtest(
    data: Lagged,
    model: Forecaster | None = None,
    *,
    level: float = 0.95,
    days: int = 60,
    progress: bool | None = None,
) -> Backtest:
    """Forecast each of the last `days` days, refitting and retuning each time on the past alone.

    The model is handed only the rows whose responses were known when the forecast was due, and the
    day's own rows with their responses blanked, so it cannot see the future.

    Args:
        data: From `lagged_curves`.
        model: A function `(past, today, level)` of two `Lagged`, giving a forecast for each row of
            `today`. By default `regression_forecaster()`.
        level: The level to forecast, and at which to score.
        days: How many days to forecast.
        progress: Whether to show a progress bar; by default only in a terminal.

    Returns:
        Every forecast, with each day's loss and violation rate, and tests of the violations.

    Examples:
        >>> doubling = [2.0 ** np.arange(8)]
        >>> data = fda.lagged_curves(doubling, doubling, window=2)
        >>> fda.backtest(data, fda.persistence_forecaster, days=3)
        Backtest(3 days, mean loss 0, violation rate 0.0%)
          a rate of 5.0%, as for a quantile: p = 0.58
          independent violations: p = 1
    """
    if not isinstance(data, Lagged):
        raise TypeError(f"`data` must come from `lagged_curves`, not be {type(data).__name__}.")
    model = regression_forecaster() if model is None else model
    level = float(as_scalar(as_share(level, "level"), "level"))
    possible = np.unique(data.days[data.days >= data.days.min() + data.horizon])
    tested = possible[-as_count(days, "days", 1, len(possible)) :]
    rows = data[data.days >= tested[0]]
    forecasts = np.empty(len(rows))
    for day in tqdm(
        tested, "Backtest", unit="day", disable=None if progress is None else not progress
    ):
        today = rows[rows.days == day]
        blind = dataclasses.replace(today, y=np.full(len(today), np.nan))
        forecasts[rows.days == day] = model(data[data.days <= day - data.horizon], blind, level)
    errors = rows.y - forecasts
    index = np.searchsorted(tested, rows.days)
    scores = np.asarray(pinball_loss(errors, level)), np.where(np.isnan(errors), np.nan, errors > 0)
    loss, violations = (np.bincount(index, x) / np.bincount(index) for x in scores)
    return Backtest(tested, loss, violations, forecasts, rows, level)

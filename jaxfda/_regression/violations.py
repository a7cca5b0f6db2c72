"""Test whether a backtest's forecasts are exceeded at the right rate, and independently.

Both tests are likelihood ratios. Sites on the same day, and days within one horizon, tend to be
exceeded together. So each statistic is divided by its design effect (Rao and Scott 1981), which is
1 for a single site forecast one day ahead.
"""

import math

import numpy as np
from jaxtyping import Float


def rate_p_value(hits: Float[np.ndarray, "days sites"], rate: float, horizon: int) -> float:
    """Kupiec's (1995) test that a share `rate` of forecasts are exceeded. NaN marks no forecast."""
    present = hits[~np.isnan(hits)]
    if not present.size:
        return math.nan
    statistic = 2 * (_likelihood(present, present.mean()) - _likelihood(present, rate))
    # Violations bunch more as they grow common, so a shortage of them understates the effect.
    shortage = max(rate * present.size / max(present.sum(), 1), 1)
    effect = 1 + (_design_effect(hits - present.mean(), horizon) - 1) * shortage
    return _p_value(statistic / effect)


def independence_p_value(hits: Float[np.ndarray, "days sites"], horizon: int) -> float:
    """Christoffersen's (1998) test that a site's last known violation says nothing of its next."""
    before, after = hits[:-horizon], hits[horizon:]
    paired = ~np.isnan(before + after)
    if not paired.any():
        return math.nan
    parts = [after[paired & (before == state)] for state in (0, 1)]
    apart = sum(_likelihood(part, part.mean()) for part in parts if part.size)
    statistic = 2 * (apart - _likelihood(after[paired], after[paired].mean()))
    scores = (before - before[paired].mean()) * (after - after[paired].mean())
    return _p_value(statistic / _design_effect(scores - scores[paired].mean(), horizon))


def _likelihood(hits: np.ndarray, rate: float) -> float:
    counts = (hits.sum(), rate), (hits.size - hits.sum(), 1 - rate)
    return sum(count * math.log(chance) for count, chance in counts if count)


def _design_effect(scores: Float[np.ndarray, "days sites"], horizon: int) -> float:
    daily, independent = np.nansum(scores, 1), np.nansum(scores**2)
    variance = daily @ daily + 2 * sum(daily[lag:] @ daily[:-lag] for lag in range(1, horizon))
    return max(variance / independent, 1) if independent > 0 else 1


def _p_value(statistic: float) -> float:
    """The upper tail of χ² with one degree of freedom."""
    return math.erfc(math.sqrt(max(statistic, 0) / 2))

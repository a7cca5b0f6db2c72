"""How results print their numbers, and when they warn that there is too little behind them."""

from typing import Any

import numpy as np

from .._regression.fit import Fit
from .._runtime.arrays import known

_FEW_GROUPS = 30
FEW_DEGREES = 10
_HIGH_LEVERAGE = 0.45
_MOST_ROWS = 60


def table_text(frame: Any, index: list[str]) -> str:
    """A pandas table to four figures, cut short if it is long."""
    formats = {"p_value": p_text} if "p_value" in frame else None
    return frame.set_index(index).to_string(
        float_format="{:.4g}".format, formatters=formats, max_rows=_MOST_ROWS, min_rows=20
    )


def p_text(p_value: float) -> str:
    return "<0.0001" if p_value < 1e-4 else f"{p_value:.4f}"


def percent(share: Any) -> str:
    return f"{100 * float(np.ravel(share)[0]):.4g}%"


def doubt_of_few_groups(fit: Fit) -> str | None:
    """Why large-sample inference on this fit is unsafe, if it is."""
    clusters, strata = fit.sample.count_clusters()
    if fit.sample.strata is not None:
        if clusters - strata < FEW_DEGREES:
            return f"the design has only {clusters - strata} degrees of freedom"
    elif (count := fit.sample.count_groups()) < _FEW_GROUPS:
        return f"there are too few independent curves or groups ({count}, under {_FEW_GROUPS})"
    elif (leverage := known(fit.leverage())) is not None and leverage.max() > _HIGH_LEVERAGE:
        return "too few groups decide part of the fit, as in a rare category or at an outlying x"
    return None

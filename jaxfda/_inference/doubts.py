"""When a band or a test has too little behind it to be trusted."""

from .._regression.fit import Fit
from .._runtime.arrays import known

_FEW_GROUPS = 30
_FEW_DEGREES = 10
_HIGH_LEVERAGE = 0.45


def doubt_of_few_groups(fit: Fit) -> str | None:
    """Why large-sample inference on this fit is unsafe, if it is."""
    clusters, strata = fit.sample.count_clusters()
    if fit.sample.strata is not None:
        if clusters - strata < _FEW_DEGREES:
            return f"the design has only {clusters - strata} degrees of freedom"
    elif (count := fit.sample.count_groups()) < _FEW_GROUPS:
        return f"there are too few independent curves or groups ({count}, under {_FEW_GROUPS})"
    elif (leverage := known(fit.leverage())) is not None and leverage.max() > _HIGH_LEVERAGE:
        return "too few groups decide part of the fit, as in a rare category or at an outlying x"
    return None

"""Expectile and quantile regression of a number on curves."""

from collections.abc import Sequence
from typing import Any

import optax

from .._checks.types import Frame, Ids, Numbers
from .automatic_fit import fit_automatically
from .local_tail_fit import fit_locally
from .metrics import Metric
from .neighbours import Pairwise
from .predictors import Predictor
from .tail_data import read_tail_data
from .tail_fit import ExpectileFit

_PAPERS_OPTIONS = "metric", "neighbours", "bandwidth", "slopes", "locating"


def expectile_regression(
    curves: Predictor | Sequence[Predictor],
    y: Numbers,
    level: Numbers = 0.5,
    *,
    covariates: Numbers | Frame | None = None,
    formula: str | None = None,
    censored: Numbers | str | None = None,
    metric: Metric | Pairwise | None = None,
    neighbours: int | Sequence[int] | None = None,
    bandwidth: Numbers | None = None,
    slopes: int | None = None,
    kernel: str = "epanechnikov",
    sites: Numbers | Frame | None = None,
    groups: Ids | str | None = None,
    weights: Numbers | str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    locating: Pairwise | None = None,
    site_bandwidths: tuple[Numbers | None, Numbers | None] = (None, None),
    site_distance: str = "euclidean",
) -> ExpectileFit:
    """Predict an expectile of a number from a curve.

    With none of `metric`, `neighbours`, `bandwidth`, `slopes` and `locating`, the fit is automatic.
    It learns a trend, a scale and a metric by gradient descent on the held-out loss at the levels
    asked for, and takes the tail from the held-out errors of nearby curves.

    With any of them it is the local linear fit of Laksaci et al. (2023), eq. 6: at a new curve x,
    the β₁ that minimises Σᵢ K(d(x, Xᵢ)/λ) `expectile_loss`(Yᵢ − β₁ − β₂ α(Xᵢ, x), level).

    Derivatives hold whatever was tuned constant. Responses that come down to zero but never pass
    it, as counts do, get no negative prediction unless k or λ was fixed.

    Args:
        curves: `Curves`, an `(n, N)` array, an `Exceedance`, or a list of these. Missing readings,
            and curves with their own times, are brought to a common grid by linear interpolation.
        y: A response for each curve. Curves with a NaN response are left out, with a warning.
        level: A number strictly between 0 and 1, or a vector of them; predictions never cross.
        covariates: Numbers or categories for each curve, as `x` is for `global_frechet`.
        formula: Terms to make from the columns of `covariates`, as in `global_frechet`.
        censored: True for each response that is known only to exceed its value.
        metric: d. `PCAMetric()` by default, `L2Metric()`, `DerivativeMetric()`, or a JAX function
            of two curves' values on the common grid.
        neighbours: k, which makes λ the distance to the k-th nearest training curve; or a list of
            candidates to cross-validate. By default it is chosen at the levels asked for.
        bandwidth: A fixed λ, in the metric's units.
        slopes: How many principal scores of the metric make up α. 0 is the local constant fit,
            and 1, the default, is the paper's. Those that the neighbours cannot identify are
            dropped.
        kernel: As in `smooth`.
        sites: `(n, d)` coordinates. The responses and the first set of curves are then detrended
            over space, and `predict` adds the response's trend back.
        groups: A label for each curve. Cross-validation and bands hold out whole groups. Ids in
            several parts are grouped as in `global_frechet`.
        weights: A non-negative weight for each curve. This, `groups` and `censored` may name a
            column of `covariates`.
        optimizer: An optax optimiser, as in `tune`, in place of the default damped Newton steps.
            It sees a standardised problem, so its learning rate does not depend on units.
        locating: α, in place of `slopes`: a JAX function of a training curve's values and x's,
            giving a number or a vector.
        site_bandwidths: For the trends of the curves and of the response; None is cross-validated.
        site_distance: The `distance` of `spatial_trend`.

    Returns:
        The fit, for `predict`, `distribution`, `cv_error` and `bootstrap_band`.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> june = fda.Curves.from_grid(data.maximum.values[:, :30])
        >>> july_peak = data.maximum.values[:, 30:61].max(1)
        >>> fit = fda.expectile_regression(june[:-1], july_peak[:-1], [0.5, 0.95], neighbours=40)
        >>> print(fit.predict(june[-1]).round())
        [[94. 98.]]
    """
    return _regress(False, **locals())


def quantile_regression(
    curves: Predictor | Sequence[Predictor],
    y: Numbers,
    level: Numbers = 0.5,
    *,
    covariates: Numbers | Frame | None = None,
    formula: str | None = None,
    censored: Numbers | str | None = None,
    metric: Metric | Pairwise | None = None,
    neighbours: int | Sequence[int] | None = None,
    bandwidth: Numbers | None = None,
    slopes: int | None = None,
    kernel: str = "epanechnikov",
    sites: Numbers | Frame | None = None,
    groups: Ids | str | None = None,
    weights: Numbers | str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    locating: Pairwise | None = None,
    site_bandwidths: tuple[Numbers | None, Numbers | None] = (None, None),
    site_distance: str = "euclidean",
) -> ExpectileFit:
    """`expectile_regression` with `pinball_loss`, so that it predicts a quantile.

    The automatic fit's prediction is that quantile of its `distribution`. The local linear fit
    passes through `slopes` + 1 training points, so its derivatives in the level and the bandwidth
    are zero.

    Args:
        curves: The predictors. This and all other arguments are as in `expectile_regression`.
        optimizer: Only chooses where the local linear fit's solver starts. That is an exact
            simplex, since the loss has no curvature.

    Returns:
        The fit, for `predict`, `distribution`, `cv_error` and `bootstrap_band`.
    """
    return _regress(True, **locals())


def _regress(quantile: bool, **arguments: Any) -> ExpectileFit:
    papers = {name: arguments.pop(name) for name in _PAPERS_OPTIONS}
    data = read_tail_data(quantile, **arguments)
    if all(value is None for value in papers.values()):
        return fit_automatically(data)
    return fit_locally(data, **papers)

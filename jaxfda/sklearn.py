"""Estimators for scikit-learn (the `sklearn` extra). Each row of `X` is a curve on an even grid.

NaN in `X` is a missing reading.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ._checks.arguments import as_scalar, as_share, as_thresholds
from ._checks.types import Frame, Ids, Numbers
from ._data.curves import Curves
from ._distributions.transform import exceedance
from ._extras import import_extra
from ._regression.expectile import expectile
from ._regression.tail import expectile_regression, quantile_regression
from ._regression.tail_fit import ExpectileFit

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["ExceedanceTransformer", "ExpectileRegressor", "QuantileRegressor"]


class _OnCurves(BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validated(self, *data: Any, **options: Any) -> Any:
        return validate_data(self, *data, ensure_all_finite="allow-nan", **options)


class _TailRegressor(RegressorMixin, _OnCurves):
    _regress: ClassVar[Callable[..., ExpectileFit]]
    _power: ClassVar[int]

    def __init__(
        self, level: float = 0.5, *, neighbours: int | None = None, slopes: int | None = None
    ) -> None:
        self.level = level
        self.neighbours = neighbours
        self.slopes = slopes

    def fit(self, X: Numbers | Frame, y: Numbers, groups: Ids | None = None) -> Self:
        """Rows pair by position, as everywhere in scikit-learn. `groups` are held out whole."""
        X, y = self._validated(X, y, y_numeric=True, ensure_min_samples=2)
        level = as_scalar(as_share(self.level, "level"), "level")
        groups = None if groups is None else np.asarray(groups)
        options = {"neighbours": self.neighbours, "slopes": self.slopes, "groups": groups}
        self.fit_ = type(self)._regress(X, y, level, **options)
        return self

    def predict(self, X: Numbers | Frame) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self.fit_.predict(self._validated(X, reset=False)), float)

    def score(self, X: Numbers | Frame, y: Numbers, sample_weight: Numbers | None = None) -> float:
        """The share of the best constant's loss at this level that the fit removes.

        R² would steer a search towards the mean, and away from the tail.
        """
        y = np.asarray(y, float).ravel()
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)

        def loss(residuals: np.ndarray) -> float:
            sides = np.where(residuals > 0, self.level, 1 - self.level)
            return float(weights @ (sides * np.abs(residuals) ** self._power))

        own, constant = loss(y - self.predict(X)), loss(y - self._constant(y, weights))
        return 1 - own / constant if constant > 0 else float(own == 0)

    def _constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        raise NotImplementedError


class ExpectileRegressor(_TailRegressor):
    """`expectile_regression`. It is automatic unless `neighbours` or `slopes` is given.

    Attributes:
        fit_: The `ExpectileFit`, for `distribution` and the like.
    """

    _regress, _power = staticmethod(expectile_regression), 2

    def _constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return float(expectile(y, self.level, weights=weights))


class QuantileRegressor(_TailRegressor):
    """`quantile_regression`. It is automatic unless `neighbours` or `slopes` is given.

    Attributes:
        fit_: The `ExpectileFit`, for `distribution` and the like.
    """

    _regress, _power = staticmethod(quantile_regression), 1

    def _constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return float(np.quantile(y, self.level, weights=weights, method="inverted_cdf"))


class ExceedanceTransformer(TransformerMixin, _OnCurves):
    """Each curve's share of observed time at or above each threshold.

    Args:
        thresholds: One or several. By default, the nine deciles of the training readings.
        interpolation: As in `exceedance`.

    Attributes:
        thresholds_: Those in use.
    """

    def __init__(self, thresholds: Numbers | None = None, *, interpolation: str = "linear") -> None:
        self.thresholds = thresholds
        self.interpolation = interpolation

    def fit(self, X: Numbers | Frame, y: Numbers | None = None) -> Self:
        readings, given = self._validated(X), self.thresholds
        thresholds = np.nanquantile(readings, np.arange(1, 10) / 10) if given is None else given
        as_thresholds(thresholds, "thresholds")
        self.thresholds_ = np.array(thresholds, float).ravel()
        return self

    def transform(self, X: Numbers | Frame) -> np.ndarray:
        check_is_fitted(self)
        curves = Curves.from_grid(self._validated(X, reset=False))
        laws = exceedance(curves, interpolation=self.interpolation)  # pyright: ignore[reportArgumentType]
        return np.array(laws.survival(self.thresholds_), float)

    def get_feature_names_out(self, input_features: Ids | None = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"above_{threshold:.10g}" for threshold in self.thresholds_], object)

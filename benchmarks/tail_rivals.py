"""What a user could pick instead of the automatic tail fit. Each gives a task's test forecasts."""

import warnings

import numpy as np
from quantile_forest import ExtraTreesQuantileRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import GroupKFold
from statsmodels.regression.quantile_regression import QuantReg


def loss(residuals, level, power=1):
    return np.mean(np.abs(level - (residuals <= 0)) * np.abs(residuals) ** power)


def quantile_line(design, y, level):
    with warnings.catch_warnings(action="ignore"):  # Of its standard errors, which go unused.
        return QuantReg(y, design).fit(level, max_iter=300).params


def expectile_line(design, y, level):
    roots = np.ones(len(y))
    for _ in range(30):
        beta = np.linalg.lstsq(design * roots[:, None], y * roots)[0]
        roots = np.sqrt(np.abs(level - (y <= design @ beta)))
    return beta


def linear(task, level, power=1):
    """A line in principal scores, their number chosen by grouped five-fold cross-validation."""
    line = quantile_line if power == 1 else expectile_line
    most = min(task.x.shape[1], len(task.x) // 2, 30)
    scores = PCA(most, whiten=True, svd_solver="full").fit(task.x)
    x, new = (np.c_[np.ones(len(x)), scores.transform(x)] for x in (task.x, task.x_test))
    y, folds = task.y / task.y.std(), GroupKFold(min(5, len(np.unique(task.groups))))

    def error(k):
        residuals = [
            y[out] - x[out, : k + 1] @ line(x[kept, : k + 1], y[kept], level)
            for kept, out in folds.split(x, groups=task.groups)
        ]
        return loss(np.concatenate(residuals), level, power)

    k = min({min(k, most) for k in (1, 2, 3, 5, 8, 12, 20, 30)}, key=error)
    return new[:, : k + 1] @ line(x[:, : k + 1], y, level) * task.y.std()


def boosting(task, level):
    model = HistGradientBoostingRegressor(loss="quantile", quantile=level, random_state=0)
    return model.fit(task.x, task.y).predict(task.x_test)


def forest(task, level, power=1):
    """For an expectile, that of 200 of the forest's quantiles."""
    model = ExtraTreesQuantileRegressor(
        200, min_samples_leaf=5, max_samples_leaf=None, random_state=0
    ).fit(task.x, task.y)
    if power == 1:
        return model.predict(task.x_test, quantiles=level)
    values = model.predict(task.x_test, quantiles=list((np.arange(200) + 0.5) / 200))
    expectiles = values.mean(1)
    for _ in range(30):
        weights = np.abs(level - (values <= expectiles[:, None]))
        expectiles = np.average(values, 1, weights)
    return expectiles

import io

import joblib
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from jaxfda.sklearn import ExceedanceTransformer, ExpectileRegressor, QuantileRegressor


@pytest.mark.parametrize("kind", [ExceedanceTransformer, ExpectileRegressor, QuantileRegressor])
def test_estimator_checks(kind):
    results = check_estimator(kind(), on_skip=None)
    others = [result["check_name"] for result in results if result["status"] != "passed"]
    assert len(results) > 40 and set(others) <= {"check_array_api_input"}


def test_a_pipeline_is_searched_and_saved(rng):
    x = rng.normal(size=(200, 30)) * rng.uniform(0.5, 2, (200, 1))
    y = (x >= 1).mean(1) + rng.normal(0, 0.01, 200)
    steps = make_pipeline(ExceedanceTransformer(interpolation="step"), QuantileRegressor(0.9))
    grid = {"exceedancetransformer__thresholds": [[-9, -1], [0, 1]]}
    search = GridSearchCV(steps, grid, cv=2).fit(x, y)
    assert search.best_index_ == 1
    best, file = search.best_estimator_, io.BytesIO()
    assert best[0].get_feature_names_out().tolist() == ["above_0", "above_1"]
    assert_allclose(best[0].transform(x)[:, 1], (x >= 1).mean(1), atol=1e-6)
    assert_allclose(search.score(x, y), d2_pinball_score(y, search.predict(x), alpha=0.9))
    joblib.dump(best, file)
    file.seek(0)
    assert_array_equal(joblib.load(file).predict(x), best.predict(x))


def test_the_score_of_a_mean_is_r_squared(rng):
    x = rng.normal(size=(60, 5))
    y = x.sum(1) + rng.normal(size=60)
    model = ExpectileRegressor(neighbours=30).fit(x, y)
    assert_allclose(model.score(x, y), r2_score(y, model.predict(x)), rtol=1e-5)

"""Tests of unusual arguments: zero-weight or unseen classes, null targets and misspelled keywords."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import VotingClassifier

import dasktree
from dasktree import (
    Dataset,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
)

CLASSIFIERS = [name for name in dasktree.__all__ if name.endswith("Classifier")]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_zero_weight_class_keeps_its_probability_column(name):
    X, y = np.arange(300.0).reshape(-1, 1) // 100, np.repeat([0, 1, 2], 100)
    ensemble = VotingClassifier([("model", getattr(dasktree, name)())], voting="soft")
    ensemble.fit(X, y, sample_weight=(y != 0) * 1.0)
    assert ensemble.predict([[1.0], [2.0]]).tolist() == [1, 2]
    assert ensemble.predict_proba([[0.0], [1.0], [2.0]])[:, 0].max() < 0.05


@pytest.mark.parametrize(
    "parameters",
    [{"class_weight": "balanced"}, {"priors": [0.2, 0.4, 0.4]}, {"costs": 1 - np.eye(3)}],
    ids=str,
)
def test_zero_weight_class_has_zero_probability_despite_priors_or_costs(parameters):
    X, y = np.arange(30.0).reshape(-1, 1), np.repeat(["a", "b", "c"], 10)
    model = DecisionTreeClassifier(**parameters).fit(X, y, sample_weight=(y != "a") * 1.0)
    assert model.predict_proba([[15.0], [25.0]]).tolist() == [[0, 1, 0], [0, 0, 1]]


def test_null_targets_of_a_dataset_warn_once():
    data = Dataset(pd.DataFrame({"x": [1, 2, 3], "y": [1, None, 3]}), "y")

    def fit_on_dataset_and_view():
        DecisionTreeRegressor().fit(data)
        DecisionTreeRegressor().fit(data.where("x > 0"))

    with pytest.warns(UserWarning, match="1 rows with a null target") as caught:
        fit_on_dataset_and_view()
    assert len(caught) == 1


@pytest.mark.parametrize("method", ["evaluate", "predict_frame", "score", "rules", "permutation_importance"])
def test_unexpected_keyword_error_names_the_method(method):
    frame = pd.DataFrame({"x": [1, 2], "y": [0, 1]})
    with pytest.raises(TypeError, match=rf"{method}\(\) got an unexpected keyword argument 'filter'"):
        getattr(DecisionTreeClassifier().fit(frame, "y"), method)(frame, filter="x > 1")


def test_eval_set_ignores_rows_of_an_unseen_class():
    X, y = pd.DataFrame({"x": np.arange(20)}), np.repeat(["down", "up"], 10)
    model = GradientBoostingClassifier(n_estimators=5).fit(
        X, y, eval_set=[(X, ["flat", *y[1:]]), (X[1:], y[1:])]
    )
    assert model.history_["validation_0"].tolist() == model.history_["validation_1"].tolist()

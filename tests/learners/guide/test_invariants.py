"""Invariants that hold for GUIDE classification and regression with every kind of split and leaf model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier

from dasktree import GUIDEClassifier, GUIDERegressor
from dasktree.engine import local_executor
from dasktree.engine.histogram_budget import HistogramBudget
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.guide_reference import compute_row_masks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CLASSIFIER_PARAMETERS = {"max_depth": 5, "pruning": None}
REGRESSOR_PARAMETERS = {"max_depth": 3, "pruning": None}
ESTIMATORS = {
    "linear-splits": GUIDEClassifier(linear_splits=True, **CLASSIFIER_PARAMETERS),
    "linear-splits-first": GUIDEClassifier(linear_splits="first", **CLASSIFIER_PARAMETERS),
    "kernel": GUIDEClassifier(leaf_model="kernel", **CLASSIFIER_PARAMETERS),
    "nearest-neighbors": GUIDEClassifier(leaf_model="nearest_neighbors", **CLASSIFIER_PARAMETERS),
    "constant": GUIDERegressor(**REGRESSOR_PARAMETERS),
    "stepwise": GUIDERegressor(leaf_model="stepwise", **REGRESSOR_PARAMETERS),
    "polynomial": GUIDERegressor(leaf_model="polynomial", **REGRESSOR_PARAMETERS),
    "robust": GUIDERegressor(leaf_model="simple", criterion="least_median", **REGRESSOR_PARAMETERS),
}


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return clone(ESTIMATORS[request.param])


def make_training_data(model, n_rows):
    frame = make_loans(n_rows)
    return frame[FEATURES], frame.grade if is_classifier(model) else frame.risk


def predict_outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def make_edge_case_datasets():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(120, 3)), columns=list("abc"))
    y = (X.a * X.b + 0.3 * X.c).to_numpy()
    timestamps = pd.Timestamp("2020") + pd.to_timedelta((X.a * 1e6).round(), "s")
    other_types = pd.DataFrame(
        {"timestamp": timestamps, "boolean": X.b > 0, "ordinal": pd.cut(X.c, 3, labels=list("xyz"))}
    )
    degenerate = X.assign(
        constant=1.0, all_missing=np.nan, duplicate=X.a, one_or_missing=np.where(y > 0, 1.0, np.nan)
    )
    return {
        "one row": (X[:1], y[:1]),
        "three rows": (X[:3], y[:3]),
        "one feature": (X[["a"]], y),
        "constant target": (X, y * 0),
        "infinite values": (X.mask(X > 1.5, np.inf).mask(X < -1.5, -np.inf), y),
        "outliers": (X.mask(X > 2, 1e15), y),
        "degenerate features": (degenerate, y),
        "only missing values": (X * np.nan, y),
        "only categorical features": ((X * 3).round().astype(str).mask(X > 1.5), y),
        "other column types": (other_types, y),
    }


@pytest.mark.slow
def test_prediction_routes_rows_like_training_and_model_is_independent_of_budget(model, monkeypatch):
    X, y = make_training_data(model, 2000)
    tree = model.fit(X, y).model_.trees[0]
    assert len(tree) > 7
    np.testing.assert_array_equal(compute_row_masks(model, X).sum(axis=1), tree.n_samples)
    monkeypatch.setattr(local_executor, "compute_histogram_budget", lambda *_: HistogramBudget(1, 0, 1))
    assert_same_model(clone(model).fit(X, y), model)


@pytest.mark.slow
def test_frequency_weights_are_equivalent_to_repeated_rows(model):
    X, y = make_training_data(model, 250)
    weights = np.random.default_rng(0).integers(1, 4, len(X))
    repeated_rows = np.arange(len(X)).repeat(weights)
    weighted = clone(model).set_params(frequency_weights=True).fit(X, y, weights)
    repeated = clone(model).fit(X.iloc[repeated_rows], y.iloc[repeated_rows])
    np.testing.assert_allclose(predict_outputs(weighted, X), predict_outputs(repeated, X), atol=1e-7)


@pytest.mark.slow
def test_edge_cases_give_valid_probabilities_or_predictions_within_target_range(model):
    for name, (X, y) in make_edge_case_datasets().items():
        if is_classifier(model):
            probabilities = model.set_params(max_depth=3).fit(X, np.floor(y * 3).clip(-3, 3)).predict_proba(X)
            np.testing.assert_allclose(probabilities.sum(axis=1), 1, err_msg=name)
        else:
            predictions = model.set_params(max_depth=2).fit(X, y).predict(X)
            assert y.min() - 1e-9 <= predictions.min() <= predictions.max() <= y.max() + 1e-9, name

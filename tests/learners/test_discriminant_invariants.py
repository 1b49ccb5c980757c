"""Invariants that hold for every variant of FACT, CRUISE and QUEST."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from dasktree import CRUISEClassifier, FACTClassifier, QUESTClassifier
from dasktree.engine import local_executor
from dasktree.engine.histogram_budget import HistogramBudget
from tests.helpers.discriminant_reference import (
    assert_predictions_match_training_leaves,
    make_three_class_data,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ESTIMATORS = {
    "fact": FACTClassifier(min_samples_class=1),
    "fact linear": FACTClassifier(min_samples_class=1, linear_splits=True),
    "cruise": CRUISEClassifier(pruning=None),
    "cruise 1d": CRUISEClassifier(pruning=None, interactions=False),
    "cruise linear": CRUISEClassifier(pruning=None, linear_splits=True),
    "cruise leaves": CRUISEClassifier(pruning=None, leaf_model="discriminant"),
    "quest": QUESTClassifier(pruning=None),
    "quest exhaustive": QUESTClassifier(pruning=None, split_point="exhaustive"),
    "quest linear": QUESTClassifier(pruning=None, linear_splits=True),
}


def make_edge_case_data(n_rows):
    """Append features with extreme values, without variation, and of the less common types."""
    X, y = make_three_class_data(n_rows, missing_fraction=0.1)
    rng = np.random.default_rng(1)
    X = X.assign(
        infinite=np.where(rng.random(n_rows) < 0.05, np.where(y, np.inf, -np.inf), rng.normal(y)),
        outlier=np.where(rng.random(n_rows) < 0.01, 1e15, rng.normal(y).round(1)),
        constant=1.0,
        all_missing=np.nan,
        high_cardinality=(rng.integers(300, size=n_rows) * (1 + y)).astype(str),
        timestamp=pd.Timestamp("2020") + pd.to_timedelta(rng.normal(y), "D"),
        boolean=rng.random(n_rows) < 0.2 + 0.2 * y,
        ordinal=pd.Categorical(rng.binomial(3, 0.3 + 0.2 * y), ordered=True),
    )
    return X, y


@pytest.mark.parametrize("name", ["fact", "fact linear", "cruise", "cruise 1d", "cruise linear"])
def test_rows_reach_the_same_leaves_in_training_and_prediction(name):
    X, y = make_edge_case_data(1500)
    assert_predictions_match_training_leaves(clone(ESTIMATORS[name]).set_params(max_depth=5).fit(X, y), X)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_frequency_weights_are_equivalent_to_repeated_rows(name):
    X, y = make_three_class_data(200, missing_fraction=0.1)
    weights = np.random.default_rng(0).integers(4, size=200)
    model = clone(ESTIMATORS[name]).set_params(max_depth=3, frequency_weights=True)
    repeated_rows = np.arange(200).repeat(weights)
    expected = clone(model).fit(X.iloc[repeated_rows], y[repeated_rows]).predict_proba(X)
    assert model.fit(X, y, weights).predict_proba(X) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_model_is_independent_of_histogram_budget(monkeypatch, tmp_path, name):
    X, y = make_three_class_data(1200, missing_fraction=0.1)
    rng = np.random.default_rng(0)
    y, weights = 4 * y + rng.integers(4, size=len(y)), 0.5 + rng.random(len(y))
    model = clone(ESTIMATORS[name]).set_params(max_depth=3)
    model.fit(X, y, weights).save(tmp_path / "default_budget.json")
    monkeypatch.setattr(local_executor, "compute_histogram_budget", lambda *_: HistogramBudget(2**17, 0, 1))
    model.fit(X, y, weights).save(tmp_path / "small_budget.json")
    assert (tmp_path / "small_budget.json").read_text() == (tmp_path / "default_budget.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_tiny_datasets_and_single_features_give_valid_probabilities(name):
    X, y = make_edge_case_data(60)
    model = clone(ESTIMATORS[name]).set_params(max_depth=2, min_samples_split=2)
    subsets = [(n_rows, X.columns) for n_rows in (1, 2, 5)] + [(60, [column]) for column in X.columns[4:]]
    for n_rows, columns in subsets:
        probabilities = model.fit(X[:n_rows][columns], y[:n_rows]).predict_proba(X[columns])
        assert probabilities.sum(axis=1) == pytest.approx(1)

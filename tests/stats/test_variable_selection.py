"""Tests of selection bias: if no feature predicts the target, all should split the root equally often."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone, is_classifier

import dasktree as dt

N_ROWS = 120
N_TRIALS = 200
UNBIASED_ESTIMATORS = {
    "quest": dt.QUESTClassifier(),
    "cruise 1d": dt.CRUISEClassifier(interactions=False),
    "cruise 2d": dt.CRUISEClassifier(),
    "guide": dt.GUIDEClassifier(linear_splits=False),
    "guide constant": dt.GUIDERegressor(),
    "guide linear": dt.GUIDERegressor(leaf_model="multiple"),
    "ctree": dt.CTreeClassifier(alpha=1.0),
    "ctree regressor": dt.CTreeRegressor(alpha=1.0),
}


def make_noise_features(rng):
    columns = {"normal": rng.normal(size=N_ROWS), "skewed": rng.exponential(size=N_ROWS)}
    for n_categories in (2, 4, 12):
        columns[f"{n_categories} categories"] = pd.Categorical(rng.integers(n_categories, size=N_ROWS))
    return pd.DataFrame(columns)


def count_root_selections(estimator):
    """Return how many trials split the root on each feature."""
    rng, root_features = np.random.default_rng(0), []
    model = clone(estimator).set_params(max_depth=1, pruning=None, n_jobs=1)
    for trial in range(N_TRIALS):
        X, y = make_noise_features(rng), rng.normal(size=N_ROWS)
        model.set_params(random_state=trial).fit(X, y > 0 if is_classifier(model) else y)
        root_features.append(model.model_.trees[0].feature[0])
    return np.equal.outer(root_features, np.arange(X.shape[1])).sum(axis=0)


@pytest.mark.long
@pytest.mark.parametrize("name", UNBIASED_ESTIMATORS)
def test_selection_by_significance_tests_is_unbiased(name):
    counts = count_root_selections(UNBIASED_ESTIMATORS[name])
    assert counts.sum() > 0.95 * N_TRIALS
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.slow
def test_cart_is_biased_toward_features_with_many_possible_splits():
    counts = count_root_selections(dt.DecisionTreeClassifier())
    normal, skewed, two_categories, four_categories, twelve_categories = counts
    assert stats.chisquare(counts).pvalue < 1e-10
    assert two_categories < four_categories < min(normal, skewed) <= max(normal, skewed) < twelve_categories

"""Random forests and extra trees agree with single trees on bootstrap samples, and with scikit-learn."""

import copy
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pytest
import sklearn.ensemble
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss, mean_squared_error, r2_score

import dasktree
from dasktree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from dasktree.engine.bootstrap import InitBootstrapRoots
from dasktree.learners.parameters import derive_seeds
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_low_memory_cluster
from tests.helpers.datasets import FEATURES, make_loans


def count_bootstrap_draws(tree_index, n_rows, n_draws=None):
    """Return how often one tree of a forest with `random_state=0` draws each row."""
    seeds = derive_seeds(0, tree_index, 1, "bag")
    root_init = InitBootstrapRoots.from_seeds(None, seeds, n_rows, n_draws or n_rows, keeps_out_of_bag=False)
    row_counts = np.empty(n_rows, np.uint8)
    root_init.count_row_draws(0, 0, n_rows, row_counts)
    return row_counts


def keep_one_tree(estimator, tree):
    """Return a copy of a fitted forest that predicts with only `tree`."""
    single_tree_forest = copy.copy(estimator)
    single_tree_forest.model_ = replace(estimator.model_, trees=(tree,))
    return single_tree_forest


def test_bootstrap_counts_are_poisson_and_independent_between_trees():
    row_counts = count_bootstrap_draws(0, 200_000)
    assert row_counts.sum() == 200_000
    np.testing.assert_allclose(np.bincount(row_counts)[:4] / 200_000, np.exp(-1) / [1, 1, 2, 6], atol=0.004)
    assert abs(np.corrcoef(row_counts, count_bootstrap_draws(1, 200_000))[0, 1]) < 0.01
    assert count_bootstrap_draws(0, 200_000, n_draws=777).sum() == 777


@pytest.mark.parametrize(
    ("forest_type", "tree_type", "target"),
    [
        (RandomForestClassifier, DecisionTreeClassifier, "grade"),
        (RandomForestRegressor, DecisionTreeRegressor, "risk"),
    ],
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_forest_averages_trees_fitted_on_bootstrap_samples(forest_type, tree_type, target, is_weighted):
    n_rows, n_trees, size_limits = 800, 7, {"max_depth": 5, "min_samples_leaf": 4}
    frame = make_loans(n_rows)
    X, y, weights = frame[FEATURES], frame[target], frame.weight if is_weighted else np.ones(n_rows)
    forest = forest_type(n_estimators=n_trees, max_features=None, oob_score=True, **size_limits)
    forest.fit(X, y, weights if is_weighted else None)

    draw_counts = np.array([count_bootstrap_draws(index, n_rows) for index in range(n_trees)])
    for tree, row_counts in zip(forest.model_.trees, draw_counts, strict=True):
        (expected_tree,) = tree_type(**size_limits).fit(X, y, weights * row_counts).model_.trees
        np.testing.assert_array_equal(tree.n_samples, expected_tree.n_samples)
        np.testing.assert_allclose(tree.value, expected_tree.value, atol=1e-9)

    def predict_outputs(estimator):
        predict = estimator.predict_proba if target == "grade" else estimator.predict
        return predict(X).reshape(n_rows, -1)

    tree_outputs = np.array([predict_outputs(keep_one_tree(forest, tree)) for tree in forest.model_.trees])
    np.testing.assert_allclose(predict_outputs(forest), tree_outputs.mean(axis=0))

    is_out_of_bag = draw_counts == 0
    is_scored = is_out_of_bag.any(axis=0)
    oob_sums = (tree_outputs * is_out_of_bag[:, :, None]).sum(axis=0)
    oob_outputs = oob_sums[is_scored] / is_out_of_bag.sum(axis=0)[is_scored, None]
    if target == "grade":
        is_correct = forest.classes_[oob_outputs.argmax(axis=1)] == y[is_scored]
        expected_score = np.average(is_correct, weights=weights[is_scored])
    else:
        expected_score = r2_score(y[is_scored], oob_outputs[:, 0], sample_weight=weights[is_scored])
    assert forest.oob_score_ == pytest.approx(expected_score)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forest_type", [RandomForestClassifier, ExtraTreesClassifier, RandomForestRegressor, ExtraTreesRegressor]
)
def test_held_out_loss_is_within_two_percent_of_scikit_learn(forest_type):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 8))
    y = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] + rng.normal(size=12_000)
    if is_classifier(forest_type()):
        y = y > 0

    def compute_test_loss(estimator_type):
        model = estimator_type(n_estimators=40, min_samples_leaf=5, random_state=0).fit(X[:6000], y[:6000])
        if is_classifier(model):
            return log_loss(y[6000:], model.predict_proba(X[6000:]))
        return mean_squared_error(y[6000:], model.predict(X[6000:]))

    reference_type = getattr(sklearn.ensemble, forest_type.__name__)
    assert compute_test_loss(forest_type) < 1.02 * compute_test_loss(reference_type)


@pytest.mark.long
def test_out_of_core_forest_equals_in_memory_forest():
    frame = make_loans(70_000)[[*FEATURES, "late"]]
    estimator = RandomForestClassifier(n_estimators=5, min_samples_leaf=5, oob_score=True)
    with start_low_memory_cluster([1, 1]) as client, client.as_current():
        out_of_core_model = clone(estimator).fit(dd.from_pandas(frame, 4), "late")
    assert_same_model(out_of_core_model, estimator.fit(frame, "late"))
    assert out_of_core_model.oob_score_ == estimator.oob_score_


def test_warm_start_from_a_saved_forest_equals_a_single_fit(tmp_path):
    frame, path = make_loans(2000)[[*FEATURES, "risk"]], tmp_path / "forest.json"
    RandomForestRegressor(n_estimators=3, max_features=2, oob_score=True).fit(frame, "risk").save(path)
    actual = dasktree.load(path).set_params(n_estimators=8, warm_start=True).fit(frame, "risk")
    expected = RandomForestRegressor(n_estimators=8, max_features=2, oob_score=True).fit(frame, "risk")
    assert_same_model(actual, expected)
    assert actual.oob_score_ == expected.oob_score_
    assert "tree 7: " in actual.export_text(max_depth=0)


def test_invalid_parameters_are_named_in_errors():
    X, y = np.arange(10)[:, None], np.arange(10)
    with pytest.raises(ValueError, match="need bootstrap=True"):
        ExtraTreesRegressor(oob_score=True).fit(X, y)
    with pytest.raises(ValueError, match="max_samples=11 is more than the 10 rows"):
        RandomForestRegressor(max_samples=11).fit(X, y)


def test_oob_score_is_absent_unless_requested():
    X, y = np.arange(10)[:, None], np.arange(10)
    assert not hasattr(RandomForestRegressor(n_estimators=2).fit(X, y), "oob_score_")

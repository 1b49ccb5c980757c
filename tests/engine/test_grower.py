"""Single trees match a brute-force split search and scikit-learn, and follow the stopping rules."""

import numpy as np
import pandas as pd
import pytest
import sklearn.tree
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.base import clone

import dasktree
from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor
from dasktree.engine import local_executor
from dasktree.engine.histogram_budget import HistogramBudget
from dasktree.learners.base import TreeLearner
from tests.helpers import brute_force
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans

SEEDS = st.integers(0, 2**32)
CRITERIA = ["gini", "entropy", "squared_error"]
SIZE_LIMITS = [
    {"max_depth": 3},
    {"min_samples_leaf": 25},
    {"min_samples_leaf": 0.1},
    {"min_samples_split": 90, "min_samples_leaf": 10},
    {"min_weight_fraction_leaf": 0.08},
    {"max_leaf_nodes": 9},
    {"min_impurity_decrease": 0.01},
]


def make_tree(criterion, library=dasktree, **parameters):
    """Return the regressor or classifier of `library` that supports `criterion`."""
    if criterion == "squared_error":
        return library.DecisionTreeRegressor(criterion=criterion, **parameters)
    return library.DecisionTreeClassifier(criterion=criterion, **parameters)


@given(SEEDS, st.sampled_from(CRITERIA), st.integers(2, 4), st.booleans(), st.integers(1, 4))
def test_every_split_matches_brute_force_search(seed, criterion, n_classes, is_weighted, min_rows):
    rng = np.random.default_rng(seed)
    X = brute_force.make_random_frame(rng, 40)
    y = rng.normal(size=40) if criterion == "squared_error" else rng.integers(0, n_classes, 40)
    weights = rng.uniform(0.1, 5, 40) if is_weighted else np.ones(40)
    estimator = make_tree(criterion, max_depth=3, min_samples_leaf=min_rows)
    estimator.fit(X, y, weights if is_weighted else None)
    (tree,) = estimator.model_.trees
    node_masks = brute_force.compute_node_masks(estimator.model_, tree, X)
    for node, in_node in enumerate(node_masks):
        node_y, node_weights = y[in_node], weights[in_node]
        outputs = node_y[:, None] if criterion == "squared_error" else node_y[:, None] == estimator.classes_
        assert tree.n_samples[node] == in_node.sum() >= min_rows
        np.testing.assert_allclose(tree.value[node], np.average(outputs, 0, node_weights), atol=1e-12)

        def compute_cost(mask, y=node_y, weights=node_weights):
            return brute_force.compute_impurity(criterion, y[mask], weights[mask])

        best_gain = brute_force.find_best_gain(X[in_node], compute_cost, min_rows)
        if tree.n_children[node]:
            left = node_masks[tree.first_child[node]][in_node]
            actual_gain = compute_cost(left | ~left) - compute_cost(left) - compute_cost(~left)
            assert actual_gain == pytest.approx(best_gain, abs=1e-9)
            assert tree.gain[node] == pytest.approx(best_gain, abs=1e-9)
        else:
            assert tree.depth[node] == 3 or best_gain is None or len(set(node_y)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("criterion", CRITERIA)
def test_sorting_categories_finds_the_best_subset(criterion):
    rng = np.random.default_rng(0)
    X = brute_force.make_random_frame(rng, 200, n_categories=11)[["string"]]
    y = rng.normal(size=200) if criterion == "squared_error" else rng.integers(0, 2, 200)

    def compute_cost(mask):
        return brute_force.compute_impurity(criterion, y[mask], np.ones(mask.sum()))

    expected_gain = brute_force.find_best_gain(X, compute_cost, 1)
    assert make_tree(criterion, max_depth=1).fit(X, y).to_frame().gain[0] == pytest.approx(expected_gain)


def test_multiclass_tree_groups_many_categories_by_class():
    codes = np.arange(4000) % 40
    X, y = pd.DataFrame({"shop": [f"s{code}" for code in codes]}), codes % 4
    tree = DecisionTreeClassifier().fit(X, y)
    assert tree.get_n_leaves() == 4
    assert tree.score(X, y) == 1


@given(
    SEEDS,
    st.sampled_from(CRITERIA),
    st.sampled_from(SIZE_LIMITS),
    st.booleans(),
    st.sampled_from([None, "balanced", {1: 3}]),
)
@example(7610, "gini", {"max_depth": 3}, False, {1: 3})  # scikit-learn splits a pure node
def test_tree_matches_scikit_learn(seed, criterion, parameters, has_nulls, class_weight):
    """Random weights prevent tied gains, which scikit-learn breaks at random."""
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=(400, 4)).astype(np.float32), rng.uniform(0.5, 2, 400)
    y = X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=400)
    X[rng.random(X.shape) < (0.1 if has_nulls else 0)] = np.nan
    if criterion != "squared_error":
        y = np.digitize(y, [-1, 1])
        if class_weight == "balanced":  # scikit-learn's trees balance row counts, and dasktree's weights.
            class_weight = {label: 1 / weights[y == label].sum() for label in range(3)}
        parameters = parameters | {"class_weight": class_weight}
    actual = make_tree(criterion, **parameters).fit(X, y, weights)
    expected = make_tree(criterion, sklearn.tree, random_state=0, **parameters).fit(X, y, weights)
    method = "predict" if criterion == "squared_error" else "predict_proba"
    np.testing.assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-9)
    assert (actual.get_n_leaves(), actual.get_depth()) == measure_sklearn_tree(expected.tree_)


def measure_sklearn_tree(tree, node=0):
    """Return the leaf count and depth, ignoring splits of one-class nodes, which are due to rounding."""
    children = tree.children_left[node], tree.children_right[node]
    has_one_class = tree.value.shape[2] > 1 and np.count_nonzero(tree.value[node]) == 1
    if children[0] < 0 or has_one_class:
        return 1, 0
    leaf_counts, depths = zip(*(measure_sklearn_tree(tree, child) for child in children), strict=True)
    return sum(leaf_counts), 1 + max(depths)


def test_thresholds_and_importances_match_scikit_learn():
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(2, 900, 5)).astype(np.float32)
    y = X[:, 0] + np.abs(X[:, 1]) + rng.normal(size=900)
    actual = DecisionTreeRegressor(min_samples_leaf=20).fit(X, y)
    expected = sklearn.tree.DecisionTreeRegressor(min_samples_leaf=20).fit(X, y)
    np.testing.assert_allclose(actual.predict(X_test), expected.predict(X_test))
    np.testing.assert_allclose(actual.feature_importances_, expected.feature_importances_)


@pytest.mark.parametrize("estimator_type", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_zero_gain_splits_are_made_to_learn_xor(estimator_type):
    X, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 3), np.array([0, 1, 1, 0] * 3)
    tree = estimator_type().fit(X, y)
    assert tree.get_n_leaves() == 4
    np.testing.assert_array_equal(tree.predict(X), y)


def test_rounding_error_does_not_split_a_constant_target():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    tree = DecisionTreeRegressor().fit(X, np.where(X[:, 1] > 0, 0.1, 1e10 / 3), rng.uniform(0.1, 9, 500))
    assert tree.get_n_leaves() == 2


def test_ties_select_the_first_feature_and_the_lowest_threshold():
    x = np.arange(4.0)
    root = DecisionTreeClassifier().fit(pd.DataFrame({"a": x, "b": x}), [0, 1, 1, 0]).to_frame().iloc[0]
    assert (root.feature, root.threshold) == ("a", 0.5)


def test_balanced_class_weights_give_a_uniform_root():
    frame = make_loans(500)
    tree = DecisionTreeClassifier(max_depth=1, class_weight="balanced")
    tree.fit(frame[FEATURES], frame.grade, frame.weight)
    np.testing.assert_allclose(tree.model_.trees[0].value[0], 1 / 3)


def test_max_features_resamples_at_each_node_and_skips_constant_features():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.zeros((300, 5)), rng.normal(size=(300, 3))])
    y = X[:, 5] > 0
    trees = [DecisionTreeClassifier(max_features=1, random_state=seed).fit(X, y) for seed in range(20)]
    assert {tree.to_frame().feature[0] for tree in trees} == {"x5", "x6", "x7"}
    assert all(tree.score(X, y) == 1 for tree in trees)


def test_default_leaf_limit_stops_growth_with_a_warning(monkeypatch):
    monkeypatch.setattr(TreeLearner, "default_max_leaves", 100)
    frame = make_loans(2000)
    with pytest.warns(UserWarning, match="default limit"):
        assert DecisionTreeRegressor().fit(frame[FEATURES], frame.risk).get_n_leaves() == 100


@pytest.mark.parametrize("max_features", [None, 2])
@pytest.mark.parametrize(("pass_bytes", "cache_bytes"), [(10**5, 0), (50_000, 10**5), (1, 2**27), (1, 0)])
def test_histogram_budget_does_not_change_the_tree(monkeypatch, pass_bytes, cache_bytes, max_features):
    tree = DecisionTreeClassifier(max_depth=9, max_features=max_features)
    small_budget = HistogramBudget(pass_bytes, cache_bytes, n_total_threads=1)
    with Dataset(make_loans(3000), "grade", columns=FEATURES) as data:
        expected = clone(tree).fit(data)
        monkeypatch.setattr(local_executor, "compute_histogram_budget", lambda *_: small_budget)
        assert_same_model(tree.fit(data), expected)

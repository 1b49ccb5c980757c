"""The boosting loop, compared with a brute-force split search and with scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss

from dasktree import GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import brute_force
from tests.helpers.datasets import FEATURES, make_loans


def compute_derivatives(raw_predictions, y, n_classes):
    """Return the (n_rows, n_outputs) negative gradients and hessians. `n_classes=0` is regression."""
    if not n_classes:
        return y[:, None] - raw_predictions, np.ones_like(raw_predictions)
    if n_classes == 2:
        return y[:, None] - expit(raw_predictions), expit(raw_predictions) * expit(-raw_predictions)
    probabilities = softmax(raw_predictions, axis=1)
    hessians = probabilities * (1 - probabilities) * n_classes / (n_classes - 1)
    return np.eye(n_classes)[y] - probabilities, hessians


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([0, 2, 3]), st.sampled_from([0, 0.3]), st.sampled_from([0, 2]))
def test_every_round_makes_the_best_newton_splits(seed, n_classes, l1, l2):
    rng = np.random.default_rng(seed)
    X, weights = brute_force.make_random_frame(rng, 40), rng.uniform(0.5, 3, 40)
    y = rng.permutation(40) % n_classes if n_classes else rng.normal(size=40)
    estimator_type = GradientBoostingClassifier if n_classes else GradientBoostingRegressor
    estimator = estimator_type(
        n_estimators=3,
        max_depth=2,
        learning_rate=0.5,
        l1_regularization=l1,
        l2_regularization=l2,
        min_split_gain=0.2,
    ).fit(X, y, weights)
    model = estimator.model_
    raw_predictions = np.tile(model.baseline, (40, 1))
    np.testing.assert_allclose(weights @ compute_derivatives(raw_predictions, y, n_classes)[0], 0, atol=1e-9)
    for tree in model.trees:
        if tree.first_output == 0:
            negative_gradients, hessians = (
                weights[:, None] * values for values in compute_derivatives(raw_predictions, y, n_classes)
            )
        for node, rows in enumerate(brute_force.compute_node_masks(model, tree, X)):
            # The negative gradients and the hessians of the node's rows.
            g, h = negative_gradients[rows, tree.first_output], hessians[rows, tree.first_output]
            newton_step = np.sign(g.sum()) * max(abs(g.sum()) - l1, 0) / (h.sum() + l2)
            assert tree.value[node, 0] == pytest.approx(0.5 * newton_step, abs=1e-9)

            def compute_cost(mask, g=g, h=h):
                return -(max(abs(g[mask].sum()) - l1, 0) ** 2) / (h[mask].sum() + l2)

            best_gain = brute_force.find_best_gain(X[rows], compute_cost, 1) or 0
            if tree.n_children[node]:
                assert tree.gain[node] == pytest.approx(best_gain)
            assert tree.depth[node] == 2 or (best_gain > 0.2) == (tree.n_children[node] > 0)
        raw_predictions[:, [tree.first_output]] += brute_force.predict_tree(model, tree, X)
    if n_classes:
        expected = softmax(
            np.column_stack([0 * raw_predictions, raw_predictions]) if n_classes == 2 else raw_predictions,
            axis=1,
        )
        np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-12)
    else:
        np.testing.assert_allclose(estimator.predict(X), raw_predictions[:, 0], atol=1e-12)


def make_discrete_dataset(n_rows, seed):
    """Return features with so few distinct values that binning is lossless, and a numeric target."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 100, (n_rows, 5)).astype(float)
    return X, np.sin(X[:, 0] / 15) + X[:, 1] * X[:, 2] / 3000 - 1 + rng.normal(0, 1, n_rows)


TREE_PARAMETERS = {"max_depth": 5, "max_leaf_nodes": 12, "min_samples_leaf": 20, "l2_regularization": 1.0}


def make_estimator_pair(is_classification, n_rounds):
    """Return a dasktree estimator and its scikit-learn equivalent."""
    estimator_type = GradientBoostingClassifier if is_classification else GradientBoostingRegressor
    reference_type = HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    return (
        estimator_type(n_estimators=n_rounds, **TREE_PARAMETERS),
        reference_type(max_iter=n_rounds, early_stopping=False, **TREE_PARAMETERS),
    )


@pytest.mark.parametrize("is_classification", [False, True])
def test_predictions_match_scikit_learn(is_classification):
    """The tolerance allows for scikit-learn's float32 gradients."""
    X, y = make_discrete_dataset(3000, 0)
    models = [
        model.fit(X, y > 0 if is_classification else y)
        for model in make_estimator_pair(is_classification, 20)
    ]
    actual, expected = (model.predict_proba(X) if is_classification else model.predict(X) for model in models)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0, 2, 4.6])
def test_quantized_gradients_lose_no_accuracy(threshold):
    """The data is large enough to be quantized. At the last threshold, about 1 row in 10,000 is positive."""
    (X, y), (X_test, y_test) = make_discrete_dataset(200_000, 0), make_discrete_dataset(200_000, 1)
    models = [model.fit(X, y > threshold) for model in make_estimator_pair(True, 30)]
    actual, expected = (log_loss(y_test > threshold, model.predict_proba(X_test)) for model in models)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_subsample_draws_its_fraction_and_updates_all_raw_predictions():
    data = make_loans(20_000)
    X, y = data[FEATURES], data.risk
    subsampled_model = GradientBoostingRegressor(n_estimators=30, max_depth=3, subsample=0.5).fit(X, y)
    root_sizes = subsampled_model.to_frame().query("depth == 0").n_samples
    assert root_sizes.between(9_600, 10_400).all()
    assert root_sizes.nunique() > 20
    all_rows_model = GradientBoostingRegressor(n_estimators=30, max_depth=3).fit(X, y)
    assert subsampled_model.score(X, y) == pytest.approx(all_rows_model.score(X, y), abs=0.005)


def test_colsample_bytree_limits_the_features_of_each_tree():
    X = np.random.default_rng(0).normal(size=(500, 10))
    nodes = GradientBoostingRegressor(n_estimators=20, colsample_bytree=0.3).fit(X, X.sum(axis=1)).to_frame()
    assert set(nodes.groupby("tree").feature.nunique()) == {3}
    assert nodes.feature.nunique() == 10


def test_random_state_affects_predictions_only_with_sampling():
    data = make_loans(500)

    def predict_bytes(seed, **sampling):
        model = GradientBoostingRegressor(n_estimators=3, random_state=seed, **sampling)
        return model.fit(data[FEATURES], data.risk).predict(data).tobytes()

    assert predict_bytes(0) == predict_bytes(1)
    for sampling in ({"subsample": 0.5}, {"colsample_bytree": 0.5}, {"max_features": 2}):
        assert predict_bytes(0, **sampling) == predict_bytes(0, **sampling) != predict_bytes(1, **sampling)


def test_class_weights_equal_sample_weights():
    data = make_loans(600)
    class_weighted = GradientBoostingClassifier(n_estimators=5, max_depth=3, class_weight={"A": 4, "C": 0.5})
    sample_weighted = GradientBoostingClassifier(n_estimators=5, max_depth=3)
    class_weighted.fit(data[FEATURES], data.grade)
    sample_weighted.fit(data[FEATURES], data.grade, data.grade.map({"A": 4, "B": 1, "C": 0.5}))
    np.testing.assert_allclose(
        class_weighted.predict_proba(data), sample_weighted.predict_proba(data), atol=1e-9
    )


def test_weights_that_sum_to_one_equal_unit_weights():
    data = make_loans(1000)
    X, y = data[FEATURES], data.late
    weighted = GradientBoostingClassifier(n_estimators=10).fit(X, y, np.full(1000, 2.0**-10))
    unweighted = GradientBoostingClassifier(n_estimators=10).fit(X, y)
    np.testing.assert_allclose(weighted.predict_proba(X), unweighted.predict_proba(X), atol=1e-9)


def test_one_frequent_category_among_a_thousand_is_isolated():
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(20_000) < 0.1, 617, rng.integers(0, 1000, 20_000))
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    nodes = GradientBoostingClassifier(n_estimators=1).fit(X, codes == 617).to_frame()
    assert sorted(nodes.n_samples[nodes.is_leaf]) == [(codes == 617).sum(), (codes != 617).sum()]


def test_single_class_raises():
    with pytest.raises(ValueError, match="only one class, 'yes'"):
        GradientBoostingClassifier().fit([[1], [2]], ["yes", "yes"])

"""CART, compared with rpart's stored results, and with brute force for the options that rpart lacks."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from dasktree import DecisionTreeClassifier, DecisionTreeRegressor
from tests.helpers.assertions import assert_same_model
from tests.helpers.reference_results import (
    REFERENCE_DIRECTORY,
    compare_trees,
    load_reference_dataset,
    load_reference_result,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Each case is "<algorithm>__<dataset>". Without the reference files, one placeholder case is skipped.
RPART_FILES = sorted((REFERENCE_DIRECTORY / "expected").glob("cart*.json"))
RPART_CASES = [path.stem for path in RPART_FILES] or ["cart__iris"]


def fit_like_rpart(reference, X, y, **overrides):
    """Fit with the reference's settings. Like rpart, drop the rows whose features are all missing."""
    settings, is_kept = reference["settings"], X.notna().any(axis=1)
    parameters = {
        "min_samples_split": settings["minsplit"],
        "min_samples_leaf": settings["minbucket"],
        "cp": settings["cp"],
        "max_surrogates": settings["maxsurrogate"],
        "pruning": "cost_complexity",
        "cv": np.flatnonzero(is_kept) % 10,
    } | overrides
    if y.dtype == float:
        return DecisionTreeRegressor(**parameters).fit(X[is_kept], y[is_kept])
    criterion = "gini" if settings["criterion"] == "gini" else "entropy"
    return DecisionTreeClassifier(criterion=criterion, **parameters).fit(X[is_kept], y[is_kept])


def get_reference_side(model, node, reference_node, paired_nodes):
    """Return the index of the rpart child that corresponds to the first child of `node`."""
    first_child = dict(paired_nodes)[model.model_.trees[0].first_child[node]]
    return 0 if first_child is reference_node["children"][0] else 1


def assert_same_surrogates(actual, expected, side):
    """Compare a node's rows of `surrogates()` with rpart's. `side` is the result of `get_reference_side`."""
    assert list(actual.feature) == [surrogate["when"][0]["var"] for surrogate in expected]
    np.testing.assert_allclose(actual.agreement.astype(float), [surrogate["agree"] for surrogate in expected])
    np.testing.assert_allclose(actual.adjusted.astype(float), [surrogate["adj"] for surrogate in expected])
    for row, surrogate in zip(actual.itertuples(), expected, strict=True):
        condition = surrogate["when"][side]
        if condition["op"] != "in":
            assert row.threshold == pytest.approx(condition["value"])
            assert (" <= " in row.condition) == (condition["op"] == "<")
        elif " in {" in row.condition:
            assert set(row.condition.split(" in {")[1][:-1].split(", ")) == set(condition["value"])
        else:  # An ordinal feature.
            assert (row.threshold in condition["value"]) == (" <= " in row.condition)


@pytest.mark.parametrize("case", RPART_CASES)
def test_trees_surrogates_and_importances_match_rpart(shared, case):
    algorithm, name = case.split("__")
    reference = load_reference_result(algorithm, name)
    X, y = load_reference_dataset(name)
    overrides = {} if algorithm == "cart_1se" else {"pruning": None, "cv": None}
    model = fit_like_rpart(reference, X, y, **overrides)
    comparison, surrogates = compare_trees(model, reference["tree"]), model.surrogates()
    assert not comparison.mismatches
    for node, reference_node in comparison.paired_nodes:
        assert model.model_.trees[0].n_samples[node] == reference_node["n"]
        if reference_node.get("children"):
            side = get_reference_side(model, node, reference_node, comparison.paired_nodes)
            assert_same_surrogates(
                surrogates[surrogates.node == node], reference_node.get("surrogates", []), side
            )
    predictions = reference["predictions"]
    assert list(model.predict(X)) == (pytest.approx(predictions) if y.dtype == float else predictions)
    importance_by_feature = reference.get("variable_importance") or {}
    importances = np.array([importance_by_feature.get(feature, 0.0) for feature in X])
    np.testing.assert_allclose(model.feature_importances_ * importances.sum(), importances)


# In one fold of each of these, two features have the same gain, and rpart's rounding selects the second.
CASES_WITH_TIED_FOLDS = {"cart__ozone_la", "cart_1se__ozone_la", "cart_1se__pima", "cart_1se__cpu_vendor"}


@pytest.mark.parametrize("case", RPART_CASES)
def test_cp_table_matches_rpart(shared, case):
    algorithm, name = case.split("__")
    reference = load_reference_result(algorithm, name)
    actual = fit_like_rpart(reference, *load_reference_dataset(name)).cp_table_
    # Rounding can make rpart list one cp twice.
    expected = pd.DataFrame(reference["cp_table"]).drop_duplicates("cp")
    np.testing.assert_allclose(actual[["cp", "error"]], expected[["cp", "rel_error"]], atol=1e-12)
    assert list(actual.n_leaves) == list(expected.nsplit + 1)
    if case in CASES_WITH_TIED_FOLDS:
        assert (np.abs(actual.cv_error - expected.xerror.to_numpy()) < actual.cv_std / 4).all()
    elif "xerror" in expected:
        np.testing.assert_allclose(actual[["cv_error", "cv_std"]], expected[["xerror", "xstd"]])


def test_zero_gain_split_is_rejected_if_max_surrogates_is_set():
    X, y = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (5, 1)), np.tile([0, 1, 1, 0], 5)
    for estimator_type in (DecisionTreeClassifier, DecisionTreeRegressor):
        assert estimator_type().fit(X, y).get_n_leaves() == 4
        assert estimator_type(max_surrogates=5).fit(X, y).get_n_leaves() == 1


def make_correlated_dataset(n_rows, seed):
    """Return correlated features with missing values, a numeric target, and a target of four classes."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(n_rows, 1))
    X = pd.DataFrame((latent + rng.normal(size=(n_rows, 3))).round(2), columns=["a", "b", "category"])
    target = X.a + np.sin(2 * X.b) + rng.normal(size=n_rows)
    X["category"] = np.array(list("qwert"))[np.digitize(X.category, [-1.5, -0.5, 0.5, 1.5])]
    return X.mask(rng.random(X.shape) < 0.15), target.to_numpy(), np.digitize(target, [-1, 0, 1])


def test_integer_weights_give_the_same_surrogates_as_repeated_rows():
    X, _, y = make_correlated_dataset(150, 0)
    weights = np.random.default_rng(0).integers(2, 5, len(y))
    rows = np.arange(len(y)).repeat(weights)
    weighted = DecisionTreeClassifier(max_surrogates=2).fit(X, y, weights)
    repeated = DecisionTreeClassifier(max_surrogates=2).fit(X.iloc[rows], y[rows])
    assert len(weighted.surrogates()) > 10
    pd.testing.assert_frame_equal(weighted.surrogates(), repeated.surrogates())


def test_surrogate_minimum_size_counts_rows_if_min_samples_leaf_exceeds_one():
    X, y = pd.DataFrame({"a": np.arange(8.0), "b": [0.0, 1, 1, 1, 1, 1, 1, 1]}), np.arange(8) > 3
    weights = [3.0, 1, 1, 1, 2, 2, 2, 2]
    assert len(DecisionTreeClassifier(max_surrogates=1).fit(X, y, weights).surrogates()) == 1
    assert DecisionTreeClassifier(max_surrogates=1, min_samples_leaf=2).fit(X, y, weights).surrogates().empty


def iterate_left_masks(X):
    """Yield the left child's row mask of every binary split of data without missing values."""
    for _, column in X.items():
        values = sorted(column.unique())
        if column.dtype == float:
            yield from ((column <= value).to_numpy() for value in values[:-1])
        else:
            subsets = (subset for size in range(1, len(values)) for subset in combinations(values, size))
            yield from (column.isin(subset).to_numpy() for subset in subsets)


def compute_twoing(left, right):
    differences = np.abs(left / left.sum() - right / right.sum())
    return left.sum() * right.sum() / (left + right).sum() / 4 * differences.sum() ** 2


def compute_gini_gain(left, right):
    def compute_impurity(counts):
        return counts.sum() - (counts**2).sum() / counts.sum()

    return compute_impurity(left + right) - compute_impurity(left) - compute_impurity(right)


def find_best_split(X, y, weights, compute_gain):
    """Return the left mask and gain of the best split. `compute_gain` takes the children's class weights."""

    def score_mask(is_left):
        left = np.bincount(y, weights * is_left, minlength=y.max() + 1)
        right = np.bincount(y, weights * ~is_left, minlength=y.max() + 1)
        return compute_gain(left, right)

    best_mask = max(iterate_left_masks(X), key=score_mask)
    return best_mask, score_mask(best_mask)


def make_complete_dataset(seed):
    """Return the rows of the correlated dataset that have no missing value, with the class target."""
    X, _, y = make_correlated_dataset(160, seed)
    is_kept = X.notna().all(axis=1)
    return X[is_kept], y[is_kept]


@pytest.mark.parametrize("seed", range(4))
def test_twoing_matches_brute_force(seed):
    X, y = make_complete_dataset(seed)
    is_left, gain = find_best_split(X, y, 1.0, compute_twoing)
    nodes = DecisionTreeClassifier(criterion="twoing", max_depth=1).fit(X, y).to_frame()
    assert nodes.gain[0] == pytest.approx(gain)
    assert set(nodes.n_samples[1:]) == {is_left.sum(), (~is_left).sum()}


@pytest.mark.parametrize("seed", range(4))
def test_priors_and_costs_determine_the_split_the_predictions_and_the_risk(seed):
    X, y = make_complete_dataset(seed)
    rng = np.random.default_rng(seed)
    priors, costs = rng.dirichlet([5] * 4), rng.uniform(1, 3, (4, 4)) * (1 - np.eye(4))
    row_probabilities = (priors / np.bincount(y))[y]
    is_left, _ = find_best_split(X, y, row_probabilities * costs.sum(axis=1)[y], compute_gini_gain)
    model = DecisionTreeClassifier(priors=priors, costs=costs, max_depth=1).fit(X, y)
    risk = 0.0
    for side in (is_left, ~is_left):
        joint_probabilities = np.bincount(y, row_probabilities * side)
        np.testing.assert_allclose(
            model.predict_proba(X[side]), [joint_probabilities / joint_probabilities.sum()] * side.sum()
        )
        assert set(model.predict(X[side])) == {(joint_probabilities @ costs).argmin()}
        risk += (joint_probabilities @ costs).min()
    errors = model.set_params(cp=0.0).fit(X, y).cp_table_.error
    assert errors.iloc[-1] == pytest.approx(risk / (priors @ costs).min())


@pytest.mark.parametrize(
    "parameters",
    [
        {"priors": [0.5, 0.5]},
        {"priors": [0, 1, 1, 1]},
        {"priors": "equal", "class_weight": "balanced"},
        {"costs": np.ones((4, 4))},
        {"costs": np.eye(4) - 1},
        {"costs": {(0, 9): 2}},
    ],
)
def test_invalid_priors_and_costs_raise(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        DecisionTreeClassifier(**parameters).fit(*make_complete_dataset(0))


def make_oblique_dataset(n_rows):
    """Return data whose class is a + 2b > 0.5. The skew of `a` biases the discriminant direction."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=["a", "b", "noise_1", "noise_2"])
    X["a"] = rng.lognormal(0, 1, n_rows) - 1
    return X, (X.a + 2 * X.b > 0.5).to_numpy()


@pytest.mark.parametrize("estimator_type", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_linear_split_finds_the_boundary_and_drops_uninformative_features(estimator_type):
    X, y = make_oblique_dataset(3000)
    X = X.assign(constant=1.0, empty=np.nan)
    model = estimator_type(linear_splits=True, max_depth=1).fit(X, y.astype(int))
    functions = model.model_.trees[0].split_info[0].primary_test.functions
    assert list(functions.features) == [0, 1]
    assert functions.coefficients[0, 1] / functions.coefficients[0, 0] == pytest.approx(2, rel=0.05)
    assert np.mean((model.predict(X) > 0.5) == y) > 0.99


def test_row_with_a_missing_term_follows_the_univariate_split():
    X, y = make_oblique_dataset(2000)
    X.loc[:199, "a"] = np.nan
    linear, univariate = (
        DecisionTreeClassifier(linear_splits=enabled, max_depth=1).fit(X, y) for enabled in (True, False)
    )
    np.testing.assert_array_equal(linear.predict(X[:200]), univariate.predict(X[:200]))
    assert linear.score(X[200:], y[200:]) > 0.98 > univariate.score(X[200:], y[200:])
    assert sorted(linear.to_frame().n_samples[1:]) == sorted(np.bincount(linear.predict(X)))


def test_no_linear_split_is_made_if_one_feature_suffices():
    X, _ = make_oblique_dataset(500)
    nodes = DecisionTreeClassifier(linear_splits=True).fit(X, X.b > 0).to_frame()
    assert len(nodes) == 3
    assert nodes.condition[1].startswith("b <= ")


def test_surrogates_linear_splits_and_folds_are_the_same_on_a_cluster(three_workers):
    X, y, _ = make_correlated_dataset(1500, 1)
    parameters = {"max_surrogates": 2, "linear_splits": True, "max_depth": 3, "min_samples_leaf": 7}
    parameters |= {"pruning": "cost_complexity", "cv": 3}
    expected = DecisionTreeRegressor(**parameters).fit(X, y)
    with three_workers.as_current():
        assert_same_model(DecisionTreeRegressor(**parameters).fit(X, y), expected)

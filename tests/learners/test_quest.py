"""Tests of QUEST against its authors' program, the published iris trees and a reference implementation."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from dasktree import QUESTClassifier, load
from tests.helpers.discriminant_reference import (
    WITH_PRIORS,
    assert_predictions_match_training_leaves,
    assert_splits_match_reference,
    build_imputed_matrix,
    compute_canonical_variate,
    compute_class_imputed_values,
    convert_to_numeric,
    is_numeric,
    make_three_class_data,
    parametrize_data_and_costs,
    run_levene_test,
    select_quest_feature,
)
from tests.helpers.reference_results import compare_trees, load_reference_dataset, load_reference_result

DATASETS = ["house_votes", "iris", "kyphosis", "labor", "pima", "stagec", "titanic"]
LINEAR_DATASETS = ["iris", "kyphosis", "pima"]
VARIANT_PARAMETERS = {
    "qda": {"min_samples_split": 6},  # The program does not split a node of its minimum size, 5.
    "exhaustive": {"split_point": "exhaustive"},
    "linear": {"linear_splits": True, "min_samples_split": 6},
}
UNIVARIATE_CASES = [(variant, name) for variant in ("qda", "exhaustive") for name in DATASETS]
# How many of the program's largest subtrees differ from dasktree's, due to unpublished rules for small nodes.
N_DIFFERING_SUBTREES = {
    ("qda", "kyphosis"): 1,
    ("qda", "stagec"): 1,
    ("qda", "pima"): 4,
    ("exhaustive", "pima"): 5,
    ("linear", "kyphosis"): 1,
}

make_unpruned = partial(QUESTClassifier, pruning=None)


def find_qda_threshold(values, y, class_weights):
    """Form two superclasses by 2-means, and solve the quadratic equation of their QDA boundary."""
    is_present = ~np.isnan(values)
    values, y = values[is_present], y[is_present]
    class_means = pd.Series(values).groupby(y).mean()
    is_lower = class_means <= (class_means.min() + class_means.max()) / 2
    for _ in class_means:
        is_lower = class_means <= (class_means[is_lower].mean() + class_means[~is_lower].mean()) / 2
    in_a = is_lower[y].to_numpy()
    (mean_a, var_a, prior_a), (mean_b, var_b, prior_b) = (
        (values[rows].mean(), values[rows].var(ddof=1), class_weights[y[rows]].sum())
        for rows in (in_a, ~in_a)
    )
    log_ratio = np.log(prior_a * var_b**0.5 / (prior_b * var_a**0.5))
    constant = mean_b * mean_b * var_a - mean_a * mean_a * var_b + 2 * var_a * var_b * log_ratio
    roots = np.roots([var_a - var_b, 2 * (mean_a * var_b - mean_b * var_a), constant])
    root = min(roots, key=lambda root: abs(root - mean_a))
    return root.real if not root.imag and values.min() <= root < values.max() else (mean_a + mean_b) / 2


def find_min_entropy_threshold(values, y, class_weights, min_larger_weight):
    def compute_entropy(threshold):
        sides = [
            np.bincount(y[rows], minlength=3) * class_weights
            for rows in (values <= threshold, values > threshold)
        ]
        if max(counts.sum() for counts in sides) < min_larger_weight:
            return np.inf
        return -sum(special.xlogy(counts, counts / counts.sum()).sum() for counts in sides)

    distinct = np.unique(values[~np.isnan(values)])
    return min((distinct[1:] + distinct[:-1]) / 2, key=compute_entropy)


def split_univariate(X, y, class_weights, find_threshold=find_qda_threshold):
    name, _ = select_quest_feature(X, y)
    values = convert_to_numeric(X[name], y)
    imputed = compute_class_imputed_values(X[name], values, y)[np.unique(y, return_inverse=True)[1]]
    return np.where(np.isnan(values), imputed, values) > find_threshold(values, y, class_weights)


def split_linear(X, y, class_weights):
    matrix = stats.zscore(build_imputed_matrix(X, y))
    values = matrix @ compute_canonical_variate(matrix, y)
    values *= -np.sign(values[y == y.min()].mean())
    return values > find_qda_threshold(values, y, class_weights)


def iterate_linear_splits(model, reference_tree, X):
    """Yield the model's coefficients and threshold, and the reference's condition, at each of its splits."""
    tree, pending = model.model_.trees[0], [(0, reference_tree)]
    while pending:
        node, reference_node = pending.pop()
        assert tree.n_samples[node] == reference_node.get("n", tree.n_samples[node])
        if "children" in reference_node:
            functions = tree.split_info[node].primary_test.functions
            coefficients = pd.Series(functions.coefficients[0], X.columns[functions.features])
            threshold = functions.coefficients[0] @ functions.centers - functions.intercepts[0]
            yield coefficients, threshold, reference_node["children"][0]["when"]
            pending += zip(tree.first_child[node] + np.arange(2), reference_node["children"], strict=True)


@pytest.mark.parametrize(("variant", "name"), UNIVARIATE_CASES)
def test_unpruned_tree_contains_tree_of_original_program(shared, variant, name):
    model = make_unpruned(max_depth=6, **VARIANT_PARAMETERS[variant]).fit(*load_reference_dataset(name))
    reference_tree = load_reference_result(f"quest_{variant}", name)["tree"]
    tree, comparison = model.model_.trees[0], compare_trees(model, reference_tree, 1e-6)
    assert not [reference_node for _, reference_node in comparison.mismatches if "children" in reference_node]
    for node, reference_node in comparison.paired_nodes:
        assert tree.value[node] * tree.n_samples[node] == pytest.approx(
            list(reference_node["counts"].values())
        )


@pytest.mark.parametrize("name", LINEAR_DATASETS)
def test_unpruned_linear_tree_contains_tree_of_original_program(shared, name):
    X, y = load_reference_dataset(name)
    model = make_unpruned(max_depth=3, **VARIANT_PARAMETERS["linear"]).fit(X, y)
    reference_tree = load_reference_result("quest_linear", name)["tree"]
    for coefficients, threshold, expected in iterate_linear_splits(model, reference_tree, X):
        scale = expected["value"] / threshold
        assert scale > 0
        assert dict(coefficients * scale) == pytest.approx(expected["linear"], rel=1e-3)


@pytest.mark.parametrize(
    ("variant", "name"), UNIVARIATE_CASES + [("linear", name) for name in LINEAR_DATASETS]
)
def test_pruning_path_contains_subtrees_of_original_program(shared, variant, name):
    X, y = load_reference_dataset(name)
    cp_table = make_unpruned(cp=0.0, **VARIANT_PARAMETERS[variant]).fit(X, y).cp_table_
    error_counts = cp_table.error * (len(y) - y.value_counts().max())
    subtrees = load_reference_result(f"quest_{variant}", name)["subtree_sequence"]
    subtrees = subtrees[N_DIFFERING_SUBTREES.get((variant, name), 0) :]
    expected = {(subtree["leaves"], round(subtree["training_error"] * len(y))) for subtree in subtrees}
    assert expected <= set(zip(cp_table.n_leaves, error_counts.round(), strict=True))


def test_reproduces_published_iris_tree(shared):
    model = QUESTClassifier(split_point="exhaustive", max_leaf_nodes=3).fit(*load_reference_dataset("iris"))
    assert not compare_trees(model, load_reference_result("published_quest", "iris")["tree"]).mismatches


def test_reproduces_published_linear_iris_tree(shared):
    X, y = load_reference_dataset("iris")
    X = X[["Petal_Length", "Petal_Width"]]
    model = QUESTClassifier(linear_splits=True, split_point="exhaustive").fit(X, y)
    assert model.get_n_leaves() == 3
    published = load_reference_result("published_quest_linear", "iris")["tree"]
    for coefficients, threshold, expected in iterate_linear_splits(model, published, X):
        assert dict((coefficients / coefficients["Petal_Width"]).round(1)) == expected["linear"]
        assert round(threshold / coefficients["Petal_Width"], 1) == expected["value"]


@parametrize_data_and_costs
@pytest.mark.parametrize(
    ("linear_splits", "reference_split"), [(False, split_univariate), (True, split_linear)]
)
def test_qda_splits_match_reference_implementation(
    linear_splits, reference_split, n_rows, missing_fraction, cost_parameters
):
    model = make_unpruned(
        linear_splits=linear_splits, max_depth=3, min_samples_split=n_rows // 6, **cost_parameters
    )
    assert_splits_match_reference(reference_split, model, *make_three_class_data(n_rows, missing_fraction))


@pytest.mark.parametrize(("missing_fraction", "cost_parameters"), [(0.15, {}), (0.0, WITH_PRIORS)])
def test_exhaustive_splits_match_reference_implementation(missing_fraction, cost_parameters):
    model = make_unpruned(split_point="exhaustive", max_depth=3, min_samples_split=100, **cost_parameters)
    find_threshold = partial(find_min_entropy_threshold, min_larger_weight=100)
    reference_split = partial(split_univariate, find_threshold=find_threshold)
    assert_splits_match_reference(reference_split, model, *make_three_class_data(600, missing_fraction))


def test_levene_test_selects_feature_whose_classes_differ_only_in_variance():
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    X = pd.DataFrame({"noise": rng.normal(size=600), "unequal_variance": rng.normal(0, 1 + 2 * y)})
    model = make_unpruned(max_depth=1)
    assert select_quest_feature(X, y) == ("unequal_variance", True)
    assert_splits_match_reference(split_univariate, model, X, y)
    expected = run_levene_test(X.unequal_variance, y).statistic
    assert model.model_.trees[0].split_info[0].statistic == pytest.approx(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_constant_class_is_split_off_midway_to_next_value_even_within_a_bin(sign):
    other_values = 1 + np.random.default_rng(0).random(3000)
    x, y = sign * np.append(other_values, np.ones(500)), np.repeat([0, 1], [3000, 500])
    model = make_unpruned().fit(pd.DataFrame({"x": x}), y).model_
    assert model.columns[0].decode_key(model.trees[0].upper_bound[1]) == sign * (1 + other_values.min()) / 2


@pytest.mark.parametrize("variant", VARIANT_PARAMETERS)
def test_rows_reach_the_same_leaves_in_training_and_prediction(variant):
    # Univariate splits impute by class in training only, so they need complete rows.
    X, y = make_three_class_data(3000, missing_fraction=0.1 if variant == "linear" else 0.0)
    assert_predictions_match_training_leaves(
        make_unpruned(max_depth=7, **VARIANT_PARAMETERS[variant]).fit(X, y), X
    )


@pytest.mark.parametrize("variant", ["qda", "exhaustive"])
@pytest.mark.parametrize("name", ["normal", "integer", "category"])
def test_prediction_imputes_mean_or_mode(variant, name):
    X, y = make_three_class_data(600, missing_fraction=0.2)
    x, model = X[name], make_unpruned(max_depth=1, **VARIANT_PARAMETERS[variant]).fit(X[[name]], y)
    imputed = x.fillna(x.mean() if is_numeric(x) else x.mode()[0])
    assert np.array_equal(model.predict_proba(x.to_frame()), model.predict_proba(imputed.to_frame()))


def test_imputation_by_class_does_not_leak_labels_into_cross_validation():
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame(rng.normal(size=(600, 2))).mask(rng.random((600, 2)) < 0.6), rng.integers(2, size=600)
    cp_table = QUESTClassifier(max_depth=3).fit(X, y).cp_table_
    assert cp_table.error.min() < 0.6
    assert cp_table.cv_error.min() > 0.85


def test_saving_preserves_missing_branch_by_class(tmp_path):
    model = make_unpruned(max_depth=1).fit(*make_three_class_data(600, missing_fraction=0.2))
    model.save(tmp_path / "tree.json")
    expected = model.model_.trees[0].split_info[0].missing_branch_by_class
    actual = load(tmp_path / "tree.json").model_.trees[0].split_info[0].missing_branch_by_class
    assert set(expected) == {0, 1}
    assert np.array_equal(actual, expected)

"""Tests of GUIDE classification against published trees and a reference implementation of Loh (2009)."""

import math
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

from dasktree import GUIDEClassifier
from tests.helpers.guide_reference import (
    compute_chi_square_log_p,
    compute_pearson_statistic,
    compute_split_errors,
    encode_categories,
    is_numeric,
    iterate_splits,
    list_left_masks,
)
from tests.helpers.reference_results import compare_trees, load_reference_dataset, load_reference_result

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Interval edges, in standard deviations from the mean.
HALVES = np.zeros(1)
THIRDS = np.array([-1, 1]) * 3**0.5 / 3
QUARTERS = np.array([-1, 0, 1]) * 3**0.5 / 2
NONPARAMETRIC_MODELS = ["kernel", "nearest_neighbors"]

make_unpruned = partial(GUIDEClassifier, pruning=None)
make_single_leaf = partial(make_unpruned, min_samples_split=10**6)


def group_values(x, edges):
    """Return each row's category or interval. Missing values form a separate group."""
    if not is_numeric(x):
        return encode_categories(x)
    return np.where(x.isna(), len(edges) + 1, np.searchsorted(x.mean() + x.std() * edges, x - 1e-9))


def compute_wilson_hilferty(groups, y):
    """Return Pearson's statistic, converted to one degree of freedom."""
    statistic, dof = compute_pearson_statistic(groups, y)
    if dof <= 1:
        return statistic
    return max(0, (7 / 9 + dof**0.5 * ((statistic / dof) ** (1 / 3) - 1 + 2 / (9 * dof))) ** 3)


def compute_main_effect(x, y):
    return compute_wilson_hilferty(group_values(x, QUARTERS if len(y) >= 20 * y.nunique() else THIRDS), y)


def project_on_discriminant(X, y):
    """Project all rows onto the LDA direction of those within two standard deviations of their class mean."""
    by_class = X.groupby(y)
    is_kept = ((X - by_class.transform("mean")).abs() <= 2 * by_class.transform("std")).all(axis=1)
    within = X[is_kept] - X[is_kept].groupby(y[is_kept]).transform("mean")
    return X @ linalg.eigh(X[is_kept].cov(), within.cov())[1][:, -1]


def run_reference_tests(X, y, linear_splits):
    """Return the kind of test that selects the split, and its statistic for each tuple of features."""
    names = [name for name in X if X[name].nunique(dropna=False) > 1]
    main_effects, n_features = {(name,): compute_main_effect(X[name], y) for name in names}, len(names)
    if n_features == 1 or max(main_effects.values()) > stats.chi2.isf(0.05 / n_features, 1):
        return "main effect", main_effects
    groups = {name: group_values(X[name], THIRDS if len(y) >= 45 * y.nunique() else HALVES) for name in names}
    pairs = list(combinations(names, 2))
    interactions = {(a, b): compute_wilson_hilferty(groups[a] * 100 + groups[b], y) for a, b in pairs}
    critical_value = stats.chi2.isf(0.05 / (n_features * (n_features - 1)), 1)
    if max(interactions.values()) > critical_value:
        return "interaction", interactions
    if linear_splits:
        linear = {pair: compute_main_effect(project_on_discriminant(X[list(pair)], y), y) for pair in pairs}
        if max(linear.values()) > critical_value:
            return "linear", linear
    return "main effect", main_effects


def compute_two_level_impurity(goes_left, second_feature, indicators, min_rows):
    """Return the minimum impurity if each child of a split may be split again on `second_feature`."""
    impurity = 0
    for rows in (goes_left, ~goes_left):
        child = indicators[rows]
        if len(child) < min_rows:
            return np.inf
        split_impurities = compute_split_errors(list_left_masks(second_feature[rows]), child, min_rows)
        impurity += split_impurities.min(initial=child.var(axis=0).sum() * len(child))
    return impurity


def check_splits(model, X, y):
    """Fit `model`, check every split against the reference, and return the kind of test behind each."""
    test_kinds, min_rows = [], model.min_samples_leaf
    for rows, name, goes_left, info in iterate_splits(model.fit(X, y), X):
        node_X, indicators = X[rows], pd.get_dummies(y[rows]).to_numpy(float)
        kind, statistics = run_reference_tests(node_X, y[rows], model.linear_splits)
        best = max(statistics.values())
        assert info.statistic == pytest.approx(best)
        assert info.log_p == pytest.approx(compute_chi_square_log_p(best, 1))
        selected = next(
            list(key) for key in statistics if name in key and statistics[key] == pytest.approx(best)
        )
        if kind == "interaction":
            expected = min(
                compute_two_level_impurity(top_mask, node_X[second], indicators, min_rows)
                for first, second in (selected, selected[::-1])
                for top_mask in list_left_masks(node_X[first])
            )
            other_name = selected[1] if selected[0] == name else selected[0]
            actual = compute_two_level_impurity(goes_left, node_X[other_name], indicators, min_rows)
        else:
            x = project_on_discriminant(node_X[selected], y[rows]) if kind == "linear" else node_X[name]
            expected = compute_split_errors(list_left_masks(x), indicators, min_rows).min()
            actual = compute_split_errors(goes_left[None], indicators, min_rows)[0]
        assert actual == pytest.approx(expected)
        test_kinds.append(kind)
    return test_kinds


def predict_reference_probabilities(leaf_model, X, y):
    """Predict the training rows with a single nonparametric leaf that uses all columns of X."""
    differences = X.to_numpy()[:, None] - X.to_numpy()
    if leaf_model == "nearest_neighbors":
        distances = ((differences / X.std().to_numpy()) ** 2).sum(axis=2)
        n_neighbors = max(3, math.ceil(math.log(len(y))))
        radii = np.sort(distances)[:, [n_neighbors - 1]]
        scores = (distances <= radii + 1e-9) @ pd.get_dummies(y).to_numpy(float)
    else:
        scores = np.zeros((len(y), 2))
        for label, class_X in X.groupby(y.astype(int)):
            lower, upper = np.quantile(class_X, [0.25, 0.75], axis=0, method="inverted_cdf")
            bandwidths = 2.5 * np.minimum(class_X.std().to_numpy(), 0.7413 * (upper - lower)) * len(y) ** -0.2
            scores[:, label] = (
                stats.norm.pdf(differences[:, class_X.index], scale=bandwidths).prod(axis=2).sum(axis=1)
            )
    return scores / scores.sum(axis=1, keepdims=True)


def test_reproduces_published_iris_tree(shared):
    model = GUIDEClassifier().fit(*load_reference_dataset("iris"))
    comparison = compare_trees(model, load_reference_result("published_guide", "iris")["tree"])
    assert (len(comparison.paired_nodes), comparison.mismatches) == (7, [])


def test_reproduces_published_linear_iris_tree(shared):
    X, y = load_reference_dataset("iris")
    tree = GUIDEClassifier(linear_splits="first").fit(X, y).model_.trees[0]
    root = load_reference_result("published_guide_linear", "iris")["tree"]
    assert tree.n_children.tolist() == [2, 0, 2, 0, 0]
    for info, published_node in zip(tree.split_info[[0, 2]], (root, root["children"][1]), strict=True):
        functions, expected = info.primary_test.functions, published_node["children"][0]["when"]
        coefficients = functions.coefficients[0] / functions.coefficients[0, 1]
        threshold = coefficients @ functions.centers - functions.intercepts[0] / functions.coefficients[0, 1]
        assert (
            dict(zip(X.columns[functions.features], coefficients.round(1), strict=True)) == expected["linear"]
        )
        assert round(threshold, 1) == expected["value"]


@pytest.mark.parametrize("name", ["house_votes", "kyphosis", "labor", "pima", "stagec", "titanic"])
def test_root_feature_and_accuracy_match_guide_version_41(shared, name):
    X, y = load_reference_dataset(name)
    reference = load_reference_result("guide_depth3", name)
    model = make_unpruned(max_depth=3).fit(X, y)
    assert X.columns[model.model_.trees[0].feature[0]] == reference["tree"]["split_var"]
    assert model.score(X, y) > np.mean(y == reference["predictions"]) - 0.02


@pytest.mark.parametrize("name", ["iris", "kyphosis", "stagec", "house_votes", "pima"])
def test_splits_on_real_datasets_match_reference_implementation(shared, name):
    model = make_unpruned(max_depth=3, min_samples_split=30, min_samples_leaf=1)
    assert "main effect" in check_splits(model, *load_reference_dataset(name))


@pytest.mark.parametrize("n_rows", [80, 3000], ids=["counted by pair", "counted by bundle"])
@pytest.mark.parametrize("pair", ["ab", "ac", "cd"])
def test_interactions_are_tested_and_searched_two_levels_deep(n_rows, pair):
    rng = np.random.default_rng(1)
    X = pd.DataFrame({name: rng.integers(0, 12, n_rows).astype(float) for name in "ab"})
    X = X.assign(c=rng.choice(list("wxyz"), n_rows), d=rng.choice(list("xy"), n_rows))
    X = X.assign(**{name: rng.choice(list("xy"), n_rows) for name in "efghijk"})
    first, second = (X[name] > 5 if name in "ab" else X[name].isin(["x", "z"]) for name in pair)
    y = first ^ second ^ (rng.random(n_rows) < 0.03)
    assert check_splits(make_unpruned(max_depth=1, n_jobs=1), X, y) == ["interaction"]


@pytest.mark.parametrize("n_categories", [2, 6, 30])
def test_xor_of_numeric_and_categorical_features_takes_four_leaves(n_categories):
    rng = np.random.default_rng(2)
    codes = rng.integers(0, n_categories, 1000)
    X = pd.DataFrame({"x": rng.integers(0, 40, 1000), "c": codes.astype(str), "noise": rng.random(1000)})
    y = (X.x < 20) ^ (codes % 2 == 0)
    model = GUIDEClassifier(cv=3).fit(X, y)
    assert (model.get_n_leaves(), model.score(X, y)) == (4, 1.0)


def test_checkerboard_is_learned_despite_noise_features():
    X = np.random.default_rng(3).random((4000, 6))
    y = (np.floor(4 * X[:, 0]) + np.floor(4 * X[:, 1])) % 2
    model = GUIDEClassifier(cv=3).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > 0.95
    assert model.feature_importances_[:2].sum() > 0.98


def test_linear_split_is_used_when_no_other_test_is_significant():
    rng = np.random.default_rng(4)
    common, y = rng.normal(size=150) * 30, pd.Series(rng.integers(0, 3, 150))
    X = pd.DataFrame({"a": common, "noise": rng.normal(size=150), "b": common + y + rng.normal(0, 0.2, 150)})
    model = make_unpruned(max_depth=2, linear_splits=True, min_samples_split=70)
    assert check_splits(model, X, y) == ["linear", "linear"]


@pytest.mark.parametrize("leaf_model", NONPARAMETRIC_MODELS)
@pytest.mark.parametrize(("informative", "n_values"), [(["a"], 60), (["a", "b"], 20)])
def test_nonparametric_leaves_are_exact_if_each_value_has_a_group(leaf_model, informative, n_values):
    rng = np.random.default_rng(5)
    X = pd.DataFrame(rng.integers(0, n_values, (200, 3)) * [1.0, 7.0, 1.0], columns=list("abc"))
    y = ((X[informative] - X[informative].mean()).prod(axis=1) > 0) ^ (rng.random(200) < 0.1)
    model = make_single_leaf(leaf_model=leaf_model).fit(X, y)
    expected = predict_reference_probabilities(leaf_model, X[informative], y)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-9)
    np.testing.assert_allclose(model.predict_proba(X[:1] * np.nan), [[1 - y.mean(), y.mean()]])


@pytest.mark.parametrize("leaf_model", NONPARAMETRIC_MODELS)
def test_nonparametric_leaves_separate_categories_and_accept_infinite_values(leaf_model):
    rng = np.random.default_rng(6)
    X = pd.DataFrame({"x": rng.normal(size=3000), "c": rng.choice(["u", "v"], 3000)})
    y = (X.x > 0) ^ (X.c == "u")
    model = make_single_leaf(leaf_model=leaf_model).fit(X.assign(x=X.x.mask(X.x > 2.5, np.inf)), y)
    assert model.model_.trees[0].leaf_models[0].values.shape == (23, 2, 2)
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("leaf_model", NONPARAMETRIC_MODELS)
def test_nonparametric_leaves_need_fewer_splits_for_a_circular_boundary(leaf_model):
    X = np.random.default_rng(7).uniform(-1, 1, (3000, 3))
    y = X[:, 0] ** 2 + X[:, 1] ** 2 < 0.6
    baseline = GUIDEClassifier(leaf_model="constant", cv=3).fit(X[:1000], y[:1000])
    model = GUIDEClassifier(leaf_model=leaf_model, cv=3).fit(X[:1000], y[:1000])
    assert model.get_n_leaves() <= baseline.get_n_leaves()
    assert model.score(X[1000:], y[1000:]) > 0.92


def test_linear_splits_with_leaf_model_raises():
    with pytest.raises(ValueError, match="leaf_model='kernel' cannot be combined with linear_splits=True"):
        GUIDEClassifier(linear_splits=True, leaf_model="kernel").fit([[0], [1]], [0, 1])

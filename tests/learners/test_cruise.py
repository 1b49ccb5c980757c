"""Tests of CRUISE against the published iris trees and a brute-force reference implementation."""

from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import special

from dasktree import CRUISEClassifier
from tests.helpers.discriminant_reference import (
    WITH_COSTS,
    WITH_PRIORS,
    assert_splits_match_reference,
    assert_splits_on_absolute_deviation,
    build_imputed_matrix,
    compute_absolute_deviations,
    compute_class_imputed_values,
    compute_imputed_value,
    compute_lda_scores,
    compute_main_effect_p_value,
    convert_to_numeric,
    group_by_class,
    is_numeric,
    make_three_class_data,
    parametrize_data_and_costs,
    run_chi_square_test,
    select_quest_feature,
    split_by_lda,
)
from tests.helpers.reference_results import load_reference_dataset, load_reference_result

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

make_unpruned = partial(CRUISEClassifier, pruning=None)


def fit_box_cox(values, y):
    """Return the Box-Cox transformation of maximum likelihood, as a function."""
    lowest, second_lowest = np.unique(values)[:2]
    shift, is_present = 0 if lowest > 0 else second_lowest - 2 * lowest, ~np.isnan(values)

    def compute_log_likelihood(power):
        groups = group_by_class(special.boxcox(values + shift, power), y)
        within_squares = sum(((group - group.mean()) ** 2).sum() for group in groups)
        log_jacobian = (power - 1) * np.log(values[is_present] + shift).sum()
        return -is_present.sum() / 2 * np.log(within_squares) + log_jacobian

    best_power = max(np.linspace(-2, 2, 9), key=compute_log_likelihood)
    return lambda x: special.boxcox(x + shift, best_power)


def group_by_quantiles(x, levels):
    """Return each row's category code, or the number of quantiles that it reaches (0 for the minimum)."""
    if not is_numeric(x):
        return np.where(x.isna(), np.nan, pd.factorize(x)[0])
    sorted_values = np.sort(x.dropna())
    quantiles = sorted_values[(np.array(levels) * len(sorted_values) - 1e-9).astype(int)]
    return np.select([x.isna(), x == x.min()], [np.nan, 0], quantiles.searchsorted(x, side="right"))


def rank_features_2d(X, y):
    """Return the features with the selected one first, and the most significant single or pair test."""
    halves = {name: group_by_quantiles(x, [0.5]) for name, x in X.items()}
    tests = {
        (name,): run_chi_square_test(group_by_quantiles(x, [0.25, 0.5, 0.75]), y) for name, x in X.items()
    }
    tests |= {(a, b): run_chi_square_test(100 * halves[a] + halves[b], y) for a, b in combinations(X, 2)}
    best_names = min(tests, key=lambda names: tests[names].pvalue)
    ranked = sorted(X, key=lambda name: tests[name,].pvalue)
    selected = min(best_names, key=ranked.index)
    return [selected, *(name for name in ranked if name != selected)], tests[best_names]


def split_univariate(X, y, class_weights, interactions=False):
    if interactions:
        ranked, _ = rank_features_2d(X, y)
        name, surrogate_name, uses_deviation = ranked[0], ranked[1], False
    else:
        name, uses_deviation = select_quest_feature(X, y)
        surrogate_name = min(X.drop(columns=name), key=lambda other: compute_main_effect_p_value(X[other], y))
    values, surrogate = convert_to_numeric(X[name], y), convert_to_numeric(X[surrogate_name], y)
    if uses_deviation:
        values = compute_absolute_deviations(values)

    predicted_classes = compute_lda_scores(surrogate, y, class_weights, surrogate).argmax(axis=1)
    imputed = compute_class_imputed_values(X[name], values, y)[predicted_classes]
    imputed[np.isnan(surrogate)] = compute_imputed_value(X[name], values)

    transform, is_present = fit_box_cox(values, y), ~np.isnan(values)
    queries = transform(np.where(is_present, values, imputed))
    branches = compute_lda_scores(transform(values), y, class_weights, queries).argmax(axis=1)
    if len(set(branches[is_present])) == 1:
        equalizing_weights = 1 / np.bincount(y[is_present], minlength=3).clip(1)
        branches = compute_lda_scores(transform(values), y, equalizing_weights, queries).argmax(axis=1)
    return branches


def test_reproduces_published_iris_tree(shared):
    model = CRUISEClassifier().fit(*load_reference_dataset("iris")).model_
    published = load_reference_result("published_cruise", "iris")["tree"]
    tree = model.trees[0]
    column = model.columns[tree.feature[0]]
    assert (len(tree), column.name) == (4, published["split_var"])
    truncated_thresholds = [int(100 * column.decode_key(key)) / 100 for key in tree.upper_bound[1:3]]
    assert truncated_thresholds == published["children"][1]["when"]["value"]


def test_reproduces_published_linear_iris_tree(shared):
    X, y = load_reference_dataset("iris")
    X = X[["Petal_Length", "Petal_Width"]]
    tree = CRUISEClassifier(linear_splits=True).fit(X, y).model_.trees[0]
    published = pd.DataFrame(load_reference_result("published_cruise_linear", "iris")["take_largest"])
    functions = tree.split_info[0].primary_test.functions
    intercepts = functions.intercepts - functions.coefficients @ functions.centers
    actual = np.column_stack([intercepts, functions.coefficients])
    assert len(tree) == 4
    # Only the differences between the functions matter, and the published numbers are rounded to integers.
    assert np.ptp(actual - published[["intercept", *X]].to_numpy(), axis=0).max() < 1


@parametrize_data_and_costs
@pytest.mark.parametrize(
    ("linear_splits", "reference_split"), [(False, split_univariate), (True, split_by_lda)]
)
def test_1d_and_linear_splits_match_reference_implementation(
    linear_splits, reference_split, n_rows, missing_fraction, cost_parameters
):
    model = make_unpruned(
        linear_splits=linear_splits,
        interactions=False,
        max_depth=2,
        min_samples_split=n_rows // 6,
        **cost_parameters,
    )
    assert_splits_match_reference(reference_split, model, *make_three_class_data(n_rows, missing_fraction))


@pytest.mark.parametrize("missing_fraction", [0.0, 0.15])
@pytest.mark.parametrize("is_categorical", [False, True])
def test_2d_splits_match_reference_implementation(is_categorical, missing_fraction):
    X, y = make_three_class_data(600, missing_fraction)
    X = X.drop(columns="category")  # If all features have one type, there is no random bias correction.
    if is_categorical:
        X = X.apply(lambda x: pd.qcut(x, 4, labels=list("abcd")).astype(object))
    model = make_unpruned(max_depth=2, min_samples_split=100)
    assert_splits_match_reference(partial(split_univariate, interactions=True), model, X, y)
    _, expected = rank_features_2d(X, y)
    assert model.model_.trees[0].split_info[0].statistic == pytest.approx(expected.statistic)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.1])
def test_2d_selection_finds_interaction_without_main_effects(missing_fraction):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(800, 6)))
    X, y = X.mask(rng.random(X.shape) < missing_fraction), (X[2] * X[4] > 0).to_numpy()
    tree = make_unpruned(max_depth=1).fit(X, y).model_.trees[0]
    _, expected = rank_features_2d(X, y)
    assert tree.feature[0] in (2, 4)
    assert tree.split_info[0].statistic == pytest.approx(expected.statistic)


@pytest.mark.parametrize("fraction_of_ones", [0.1, 0.9])
def test_2d_selection_tests_a_nearly_constant_numeric_feature(fraction_of_ones):
    X = pd.DataFrame(np.random.default_rng(0).random((300, 2)))
    X[1] = (X[1] < fraction_of_ones).astype(float)
    assert make_unpruned(max_depth=1).fit(X, X[1]).score(X, X[1]) == 1


@pytest.mark.parametrize("n_rows", [600, 3000])
def test_classes_that_differ_only_in_variance_are_split_on_absolute_deviation(n_rows):
    assert_splits_on_absolute_deviation(split_univariate, make_unpruned(interactions=False), n_rows)


@pytest.mark.parametrize("cost_parameters", [{}, WITH_PRIORS, WITH_COSTS])
def test_discriminant_leaf_uses_feature_pair_with_smallest_wilks_lambda(cost_parameters):
    X, y = make_three_class_data(600, missing_fraction=0.1)
    matrix = build_imputed_matrix(X, y)
    residuals = matrix - pd.DataFrame(matrix).groupby(y).transform("mean").to_numpy()

    def compute_wilks_lambda(pair):
        return np.linalg.det(np.cov(residuals[:, pair].T)) / np.linalg.det(np.cov(matrix[:, pair].T))

    best_columns = matrix[:, min(combinations(range(5), 2), key=compute_wilks_lambda)]
    prior_weights = cost_parameters.get("priors", np.bincount(y)) / np.bincount(y)
    expected = special.softmax(compute_lda_scores(best_columns, y, prior_weights, best_columns), axis=1)
    model = make_unpruned(leaf_model="discriminant", min_samples_split=1000, **cost_parameters).fit(X, y)
    assert model.predict_proba(X) == pytest.approx(expected, abs=1e-5)

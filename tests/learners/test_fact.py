"""Tests of FACT against the published iris tree and a brute-force reference implementation."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dasktree import CRUISEClassifier, FACTClassifier
from tests.helpers.discriminant_reference import (
    assert_splits_match_reference,
    assert_splits_on_absolute_deviation,
    compute_absolute_deviations,
    compute_class_imputed_values,
    compute_imputed_value,
    compute_lda_scores,
    convert_to_numeric,
    group_by_class,
    is_numeric,
    make_three_class_data,
    parametrize_data_and_costs,
    run_levene_test,
    split_by_lda,
)
from tests.helpers.reference_results import compare_trees, load_reference_dataset, load_reference_result

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# The defaults of FACTClassifier.
F_THRESHOLD = 4
MIN_SAMPLES_CLASS = 10

split_linear = partial(split_by_lda, min_variance_ratio=0.05)


def impute_class_means(values, y):
    return np.where(np.isnan(values), pd.Series(values).groupby(y).transform("mean"), values)


def find_nearest_centroids(X, y):
    """Return each row's nearest class, after standardizing each feature about its mean or mode."""
    distances = 0
    for _, x in X.items():
        values = convert_to_numeric(x, y)
        z = values - compute_imputed_value(x, values)
        z /= np.sqrt(np.nanmean(z**2))
        distances += (np.nan_to_num(z)[:, None] - pd.Series(z).groupby(y).mean().to_numpy()) ** 2
    return distances.argmin(axis=1)


def split_univariate(X, y, class_weights):
    columns = {name: convert_to_numeric(x, y) for name, x in X.items() if x.nunique() > 1}
    f_ratios = {
        name: stats.f_oneway(*group_by_class(impute_class_means(values, y), y)).statistic
        for name, values in columns.items()
    }
    levene_ratios = {name: run_levene_test(x, y).statistic for name, x in X.items() if is_numeric(x)}
    name = max(f_ratios, key=f_ratios.get)
    values = columns[name]
    if f_ratios[name] < F_THRESHOLD <= max(levene_ratios.values()):
        name = max(levene_ratios, key=levene_ratios.get)
        values = compute_absolute_deviations(columns[name])
    nearest_classes = find_nearest_centroids(X[list(columns)].drop(columns=name), y)
    imputed = np.where(
        np.isnan(values), compute_class_imputed_values(X[name], values, y)[nearest_classes], values
    )
    return compute_lda_scores(impute_class_means(values, y), y, class_weights, imputed).argmax(axis=1)


def split_with_stopping_rule(reference_split, costs, X, y, class_weights):
    """Keep the reference split only if it lowers the risk and at least two classes are large enough."""
    costs = 1 - np.eye(3) if costs is None else np.array(costs)

    def compute_risk(labels):
        return (np.bincount(labels, minlength=3) * class_weights / costs.sum(axis=1) @ costs).min()

    branches = reference_split(X, y, class_weights)
    lowers_risk = (
        sum(compute_risk(y[branches == branch]) for branch in np.unique(branches)) < compute_risk(y) - 1e-9
    )
    has_large_classes = (np.bincount(y) >= MIN_SAMPLES_CLASS).sum() > 1
    return branches if lowers_risk and has_large_classes else np.zeros_like(branches)


def test_reproduces_published_iris_tree(shared):
    model = FACTClassifier().fit(*load_reference_dataset("iris"))
    assert not compare_trees(model, load_reference_result("published_fact", "iris")["tree"], 1e-3).mismatches


@parametrize_data_and_costs
@pytest.mark.parametrize(
    ("linear_splits", "reference_split"), [(False, split_univariate), (True, split_linear)]
)
def test_splits_match_reference_implementation(
    linear_splits, reference_split, n_rows, missing_fraction, cost_parameters
):
    model = FACTClassifier(
        linear_splits=linear_splits, max_depth=2, min_samples_split=n_rows // 6, **cost_parameters
    )
    reference_split = partial(split_with_stopping_rule, reference_split, model.costs)
    assert_splits_match_reference(reference_split, model, *make_three_class_data(n_rows, missing_fraction))


def test_linear_splits_drop_principal_components_of_low_variance():
    X, y = make_three_class_data(600)
    # The class is predictable from a low-variance difference of two features, which CRUISE keeps.
    X["nearly_collinear"] = X.unequal_variance + 0.05 * X.skewed.rank(pct=True) + 0.05 * y
    model = FACTClassifier(linear_splits=True, max_depth=1)
    assert_splits_match_reference(split_linear, model, X, y)
    cruise = CRUISEClassifier(linear_splits=True, max_depth=1, pruning=None).fit(X, y)
    assert model.score(X, y) < 0.8 < cruise.score(X, y)


@pytest.mark.parametrize("n_rows", [600, 3000])
def test_classes_that_differ_only_in_variance_are_split_on_absolute_deviation(n_rows):
    assert_splits_on_absolute_deviation(split_univariate, FACTClassifier(), n_rows)

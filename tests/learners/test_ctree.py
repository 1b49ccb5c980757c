"""Tests of CTree against the results of R's partykit, and against a brute-force reference implementation.

As in the paper, `g` is the design matrix of a feature and `h` that of the target: the values themselves for a
numeric variable, and indicator columns for a nominal one.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dasktree import CTreeClassifier, CTreeRegressor
from tests.helpers.reference_results import (
    compare_trees,
    compute_node_row_masks,
    is_nominal,
    list_binary_partitions,
    load_reference_dataset,
    load_reference_result,
    make_mixed_dataset,
    to_numeric_codes,
)

CLASSIFICATION_DATASETS = [
    "house_votes",
    "iris",
    "kyphosis",
    "labor",
    "pima",
    "pima_binned",
    "stagec",
    "titanic",
]
REGRESSION_DATASETS = ["airquality", "cpu", "mtcars", "ozone_la", "trees"]


class FeatureResult(NamedTuple):
    p_value: float
    statistic: float
    name: str


def encode_one_hot(values):
    return (values[:, None] == np.unique(values)).astype(float)


def compute_quadratic_form(g, h):
    """Return Strasser and Weber's permutation statistic, and its degrees of freedom."""
    g, h = g - g.mean(axis=0), h - h.mean(axis=0)
    linear_statistic, covariance = (g.T @ h).ravel(), np.kron(g.T @ g, h.T @ h) / max(len(g) - 1, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_nonzero = eigenvalues > max(1e-9 * eigenvalues[-1], 1e-12)
    projections = linear_statistic @ eigenvectors[:, is_nonzero]
    return (projections**2 / eigenvalues[is_nonzero]).sum(), is_nonzero.sum()


def rank_features(X, h):
    """Return the results of the features that can be tested, most significant first."""
    results = []
    for name, column in X.items():
        values, is_present = to_numeric_codes(column.dropna()), column.notna().to_numpy()
        if len(np.unique(values)) > 1:
            g = encode_one_hot(values) if is_nominal(column) else values[:, None]
            statistic, dof = compute_quadratic_form(g, h[is_present])
            if dof:
                results.append(FeatureResult(stats.chi2.sf(statistic, dof), statistic, name))
    # Rounding to 9 significant digits makes equal p-values tie.
    return sorted(results, key=lambda result: float(f"{result.p_value:.9g}"))


def find_best_partition(column, h, min_rows):
    """Return 1 for the rows on the lowest value's side, 0 for the others and NaN if missing; or None."""
    values, is_present = to_numeric_codes(column), column.notna().to_numpy()
    partitions = list_binary_partitions(values, is_nominal(column))
    valid_masks = [mask for mask in partitions if min_rows <= mask.sum() <= is_present.sum() - min_rows]
    if not valid_masks:
        return None
    scores = [
        round(compute_quadratic_form(mask[is_present, None] * 1.0, h[is_present])[0], 9)
        for mask in valid_masks
    ]
    return np.where(is_present, valid_masks[np.argmax(scores)], np.nan)


def apply_surrogates(X, sides, max_surrogates):
    """Replace each NaN in `sides` with the side predicted by the first surrogate that applies to the row."""
    is_routed, result = ~np.isnan(sides), sides.copy()
    routed, h = X[is_routed], encode_one_hot(sides[is_routed])
    for _, _, name in rank_features(routed, h)[:max_surrogates]:
        surrogate_sides, values = find_best_partition(routed[name], h, 1), to_numeric_codes(X[name])
        first_values = values[is_routed][surrogate_sides == 1]
        second_values = values[is_routed][surrogate_sides == 0]
        if is_nominal(X[name]):
            predicted = np.select(
                [np.isin(values, first_values), np.isin(values, second_values)], [1, 0], np.nan
            )
        else:
            predicted = np.where(np.isnan(values), np.nan, values <= first_values.max())
        agrees = (surrogate_sides == sides[is_routed])[surrogate_sides == 1]
        result = np.where(np.isnan(result), predicted if agrees.mean() >= 0.5 else 1 - predicted, result)
    return result


def find_reference_split(X, h, max_surrogates):
    """Split with partykit's defaults. Return (feature, statistic, adjusted p, one child's rows), or None."""
    min_split_rows, max_tried_features, alpha = 20, 2, 0.05
    min_leaf_rows = max(7, 0.01 * len(X))
    ranked = rank_features(X, h) if len(X) >= min_split_rows else []
    for p_value, statistic, name in ranked[:max_tried_features]:
        adjusted_p = -math.expm1(len(ranked) * math.log1p(-min(p_value, 0.5)))
        sides = find_best_partition(X[name], h, min_leaf_rows) if adjusted_p < alpha else None
        if sides is not None:
            larger_side = np.nanmean(sides) > 0.5
            sides = apply_surrogates(X.drop(columns=name), sides, max_surrogates)
            return name, statistic, adjusted_p, np.nan_to_num(sides, nan=larger_side) == 1
    return None


def assert_matches_reference(model, X, h):
    tree, node_masks = model.model_.trees[0], compute_node_row_masks(model, X)
    assert len(tree) > 1
    assert tree.weight.tolist() == node_masks.sum(axis=1).tolist()
    for node, rows in enumerate(node_masks):
        expected = find_reference_split(X[rows], h[rows], model.max_surrogates)
        assert bool(expected) == bool(tree.n_children[node])
        if expected:
            name, statistic, p_value, expected_child = expected
            info, left_child = tree.split_info[node], node_masks[tree.first_child[node], rows]
            assert X.columns[tree.feature[node]] == name
            assert [info.statistic, info.log_p] == pytest.approx([statistic, math.log(p_value)])
            assert (left_child == expected_child).all() or (left_child != expected_child).all()


@pytest.mark.parametrize("name", CLASSIFICATION_DATASETS + REGRESSION_DATASETS)
def test_trees_statistics_and_p_values_match_partykit(shared, name):
    X, y = load_reference_dataset(name)
    reference = load_reference_result("ctree", name)
    estimator_type = CTreeClassifier if name in CLASSIFICATION_DATASETS else CTreeRegressor
    model = estimator_type(max_surrogates=3).fit(X, y)
    tree, comparison = model.model_.trees[0], compare_trees(model, reference["tree"])
    assert not comparison.mismatches
    for node, reference_node in comparison.paired_nodes:
        assert tree.weight[node] == reference_node["n"]
        if tree.n_children[node]:
            expected, info = reference_node["tests"][reference_node["split_var"]], tree.split_info[node]
            assert info.statistic == pytest.approx(expected["statistic"], rel=1e-9)
            assert info.log_p == pytest.approx(math.log(expected["p_adjusted"]), rel=1e-8)
    assert list(model.predict(X)) == pytest.approx(reference["predictions"])


@pytest.mark.parametrize("max_surrogates", [0, 2])
@pytest.mark.parametrize(("n_classes", "seed"), [(0, 0), (0, 1), (2, 2), (4, 3)])
def test_missing_values_and_surrogates_match_reference_implementation(n_classes, seed, max_surrogates):
    X, y = make_mixed_dataset(seed, n_classes=n_classes)
    model = (CTreeClassifier if n_classes else CTreeRegressor)(max_surrogates=max_surrogates).fit(X, y)
    assert_matches_reference(model, X, encode_one_hot(y.to_numpy()) if n_classes else y.to_numpy()[:, None])


def test_min_node_fraction_counts_rows_with_missing_values():
    x = np.append(np.arange(100.0), np.full(900, np.nan))
    model = CTreeRegressor(min_node_fraction=0.02, max_depth=1).fit(x[:, None], 1.0 * (x < 10))
    assert model.model_.trees[0].weight.tolist() == [1000, 20, 980]


@pytest.mark.parametrize("values", [[1.0, 2.0], ["a", "b"]])
def test_missing_values_go_to_second_child_if_children_have_equal_weight(values):
    X = pd.DataFrame({"x": [*values, None] * 20})
    for y in ([0.0, 9.0, 9.0] * 20, [9.0, 0.0, 0.0] * 20):
        assert CTreeRegressor().fit(X, y).predict(X) == pytest.approx(y)

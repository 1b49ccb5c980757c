"""Tests of CHAID against a reference implementation, PyPI's CHAID package and the published iris tree."""

import math
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from dasktree import CHAIDClassifier, CHAIDRegressor
from tests.helpers.reference_results import (
    compute_node_row_masks,
    get_children,
    is_nominal,
    load_reference_dataset,
    load_reference_result,
    make_mixed_dataset,
    to_numeric_codes,
)

MISSING_CODE = -1
ALPHA = 0.05


def compare_groups(values, y, groups):
    """Return the F or chi-square statistic, and its p-value. Each group is a list of feature values."""
    samples = [y[np.isin(values, group)] for group in groups]
    if y.dtype == float:
        n_rows, dof = sum(map(len, samples)), len(samples) - 1
        within = sum(len(sample) * sample.var() for sample in samples)
        statistic = (n_rows * np.concatenate(samples).var() - within) / dof / (within / (n_rows - dof - 1))
        return statistic, special.fdtrc(dof, n_rows - dof - 1, statistic)
    counts = np.array([np.bincount(sample, minlength=y.max() + 1) for sample in samples])
    counts = counts[:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic, dof = ((counts - expected) ** 2 / expected).sum(), (len(counts) - 1) * (counts.shape[1] - 1)
    return statistic, special.chdtrc(dof, statistic) if dof else 1.0


def list_mergeable_pairs(groups, nominal):
    """Return all pairs if nominal. Otherwise return adjacent pairs, and the missing values with any group."""
    if nominal:
        return list(combinations(groups, 2))
    pairs = list(pairwise(groups))
    if groups[0] == [MISSING_CODE]:
        pairs[1:1] = [(groups[0], group) for group in groups[2:]]
    return pairs


def merge_groups(values, y, nominal, min_rows):
    """Run Kass's merging procedure, and return the final groups."""

    def compute_p_value(pair):
        _, p_value = compare_groups(values, y, pair)
        return round(p_value, 13) or p_value  # Rounding makes equal p-values tie.

    groups = [[value] for value in np.unique(values)]
    while len(groups) > 1:
        pairs = list_mergeable_pairs(groups, nominal)
        best_pair = max(pairs, key=compute_p_value)
        if compute_p_value(best_pair) <= ALPHA or len(groups) == 2:
            smallest = min(groups, key=lambda group: np.isin(values, group).sum())
            if np.isin(values, smallest).sum() >= min_rows:
                break
            best_pair = max((pair for pair in pairs if smallest in pair), key=compute_p_value)
        first, second = best_pair
        kept, absorbed = (second, first) if first == [MISSING_CODE] and not nominal else (first, second)
        groups = [group + absorbed if group is kept else group for group in groups if group is not absorbed]
    return groups


def compute_bonferroni_multiplier(values, r, nominal):
    """Return the number of ways to merge the c distinct values into r groups."""
    c = len(np.unique(values))
    if nominal:
        return sum((-1) ** i * math.comb(r, i) * (r - i) ** c for i in range(r)) / math.factorial(r)
    if MISSING_CODE in values:
        return math.comb(c - 2, r - 2) + r * math.comb(c - 2, r - 1)
    return math.comb(c - 1, r - 1)


def find_reference_split(X, y, min_rows):
    """Return the best split's adjusted p-value, its statistic, and a row mask for each child."""
    candidates = [(1.0, 0.0, [])]
    for _, column in X.items():
        values, nominal = np.nan_to_num(to_numeric_codes(column), nan=MISSING_CODE), is_nominal(column)
        groups = merge_groups(values, y, nominal, min_rows)
        if len(groups) > 1:
            statistic, p_value = compare_groups(values, y, groups)
            adjusted_p = p_value * compute_bonferroni_multiplier(values, len(groups), nominal)
            candidates.append((adjusted_p, statistic, [np.isin(values, group).tolist() for group in groups]))
    return min(candidates, key=lambda candidate: candidate[0])


def iterate_package_splits(X, node):
    """Yield each split node of the CHAID package's tree, with its row index and its children's row masks."""
    if "children" not in node:
        return
    column, conditions = X[node["split_var"]], [child["when"] for child in node["children"]]
    masks = [
        column.isin(condition["value"]) | (column.isna() & ("or_missing" in condition))
        for condition in conditions
    ]
    yield node, X.index, [mask.tolist() for mask in masks]
    for child, mask in zip(node["children"], masks, strict=True):
        yield from iterate_package_splits(X[mask], child)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [["coarse"], ["grade"], ["kind"], ["coarse", "grade", "kind", "flag"]])
@pytest.mark.parametrize("missing_fraction", [0, 0.12])
@pytest.mark.parametrize(("n_classes", "seed"), [(0, 0), (0, 1), (2, 2), (4, 3)])
def test_every_node_matches_reference_implementation(n_classes, seed, missing_fraction, columns):
    X, y = make_mixed_dataset(seed, 600, n_classes, missing_fraction)
    X, y = X[columns], y.to_numpy()
    estimator_type = CHAIDClassifier if n_classes else CHAIDRegressor
    model = estimator_type(min_samples_split=40, min_samples_leaf=20, max_depth=None).fit(X, y)
    tree, node_masks = model.model_.trees[0], compute_node_row_masks(model, X)
    assert tree.weight.tolist() == node_masks.sum(axis=1).tolist()
    for node, rows in enumerate(node_masks):
        p_value, statistic, children = find_reference_split(X[rows], y[rows], min_rows=20)
        actual_children = node_masks[get_children(tree, node)][:, rows].tolist()
        assert sorted(actual_children) == (sorted(children) if p_value <= ALPHA else [])
        if tree.n_children[node]:
            info = tree.split_info[node]
            assert [info.statistic, info.log_p] == pytest.approx([statistic, math.log(p_value)], rel=1e-6)


@pytest.mark.parametrize("name", ["contact_lenses", "house_votes", "pima_binned", "titanic"])
def test_groups_and_statistics_match_the_chaid_package(shared, name):
    X, y = load_reference_dataset(name)
    reference = load_reference_result("chaid", name)
    min_rows = reference["settings"]["min_child_node_size"]
    model = CHAIDClassifier(bonferroni=False, max_depth=1, min_samples_split=2, min_samples_leaf=min_rows)
    for node, rows, children in iterate_package_splits(X, reference["tree"]):
        if (name, node["n"], node["split_var"]) == ("pima_binned", 112, "preg"):
            # The CHAID package stops merging at two categories that contain only one class.
            assert [min(child["counts"].values()) for child in node["children"][:2]] == [0, 0]
            continue
        column = X.loc[rows, [node["split_var"]]]
        info = model.fit(column, y[rows]).model_.trees[0].split_info[0]
        assert sorted(compute_node_row_masks(model, column)[1:].tolist()) == sorted(children)
        assert [info.statistic, info.log_p] == pytest.approx([node["chi2"], math.log(node["p_unadjusted"])])


def test_iris_has_published_thresholds_plus_one_that_is_too_significant_to_merge(shared):
    X, y = load_reference_dataset("iris")
    X = X[["Petal_Length", "Petal_Width"]]
    published = load_reference_result("published_chaid", "iris")["tree"]
    model = CHAIDClassifier(min_samples_split=20, min_samples_leaf=7).fit(X, y)
    tree, petal_width = model.model_.trees[0], model.model_.columns[1]
    assert tree.feature[0] == 1
    thresholds = [petal_width.decode_key(key) for key in tree.upper_bound[1:4]]
    assert thresholds == [*published["children"][1]["when"]["value"], 1.7]
    is_wide = X["Petal_Width"] > 1.3
    assert stats.chi2_contingency(pd.crosstab(X["Petal_Width"][is_wide] > 1.7, y[is_wide])).pvalue < 1e-9


def test_numeric_features_are_discretized_only_at_the_root():
    x = np.arange(1000.0)
    model = CHAIDRegressor(min_samples_split=2, min_samples_leaf=1, n_intervals=4).fit(x[:, None], x)
    assert model.predict(x[:, None]) == pytest.approx(x // 250 * 250 + 124.5)


def test_hundreds_of_categories_merge_into_their_true_groups():
    category = np.arange(6000) % 300
    X = pd.DataFrame({"category": category.astype(str)})
    model = CHAIDClassifier().fit(X, category % 2)
    assert model.model_.trees[0].n_children[0] <= 3  # One of the initial groups may contain both classes.
    assert model.score(X, category % 2) > 0.99

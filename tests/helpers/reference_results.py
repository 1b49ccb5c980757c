"""Stored results of reference programs such as rpart and Weka, and helpers to compare trees with them.

A stored tree is a nested dict. An internal node has "split_var" and "children", and each child has the
condition "when", with an operator "op" and a "value".
"""

import json
from copy import copy
from dataclasses import replace
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from tests.conftest import SHARED_DIRECTORY

REFERENCE_DIRECTORY = SHARED_DIRECTORY / "reference"


def load_reference_dataset(name, keep_ordinal=True):
    """Return (X, y). Weka has no ordinal type, so comparisons with it need `keep_ordinal=False`."""
    description = json.loads((REFERENCE_DIRECTORY / "datasets.json").read_text())[name]
    columns, target = description["columns"], description["target"]
    dtypes = {column: float if spec["type"] == "numeric" else str for column, spec in columns.items()}
    frame = pd.read_csv(
        REFERENCE_DIRECTORY / "data" / f"{name}.csv", dtype=dtypes, keep_default_na=False, na_values=[""]
    )
    for column, spec in columns.items():
        if spec["type"] == "ordinal" and keep_ordinal:
            frame[column] = pd.Categorical(frame[column], spec["levels"], ordered=True)
    return frame.drop(columns=target), frame[target]


def load_reference_result(algorithm, name):
    """Return the reference program's result on the dataset `name`."""
    return json.loads((REFERENCE_DIRECTORY / "expected" / f"{algorithm}__{name}.json").read_text())


def make_mixed_dataset(seed, n_rows=300, n_classes=3, missing_fraction=0.1):
    """Return (X, y) with two numeric, one ordinal and two nominal features. `n_classes=0` is regression."""
    rng = np.random.default_rng(seed)
    smooth, coarse = rng.normal(size=n_rows).round(1), rng.integers(0, 6, n_rows).astype(float)
    grade, kind, flag = (rng.integers(0, size, n_rows) for size in (5, 6, 2))
    X = pd.DataFrame(
        {
            "smooth": smooth + 0.0,  # Turns -0.0 into 0.0.
            "coarse": coarse,
            "grade": pd.Categorical.from_codes(grade, list("ABCDE"), ordered=True),
            "kind": pd.Categorical.from_codes(kind, list("uvwxyz")),
            "flag": pd.Categorical.from_codes(flag, ["no", "yes"]),
        }
    )
    is_missing = rng.random(X.shape) < missing_fraction
    # The target also depends on whether two of the features are missing.
    effects = np.column_stack([smooth, coarse > 2, grade / 2, kind % 3, flag, 2 * is_missing[:, 1:3]])
    scores = (effects - effects.mean(axis=0)) @ rng.normal(size=(7, n_classes or 1))
    scores += rng.normal(size=scores.shape)
    return X.mask(is_missing), pd.Series(scores.argmax(axis=1) if n_classes else scores[:, 0])


def to_numeric_codes(column):
    """Return a column's values, or its category codes, as floats with NaN for missing values."""
    if column.dtype != "category":
        return column.to_numpy(float)
    return np.where(column.isna(), np.nan, column.cat.codes)


def is_nominal(column):
    return column.dtype == "category" and not column.cat.ordered


def list_binary_partitions(values, nominal):
    """Return every binary split of the non-missing values, as the row mask of the side with the minimum."""
    distinct_values = np.unique(values[~np.isnan(values)])
    if not nominal:
        return [values <= threshold for threshold in distinct_values[:-1]]
    subsets = (
        subset
        for size in range(len(distinct_values) - 1)
        for subset in combinations(distinct_values[1:], size)
    )
    return [np.isin(values, [distinct_values[0], *subset]) for subset in subsets]


def compute_node_row_masks(model, X):
    """Return the (n_nodes, n_rows) mask of the rows that pass through each node in prediction."""
    # Replace each node's value with its index divided by n_nodes, so that a prediction identifies its leaf.
    tree, indexed_model = model.model_.trees[0], copy(model)
    nodes, values = np.arange(len(tree)), np.zeros(tree.value.shape)
    values[:, -1] = 1 - nodes / len(tree)
    values[:, 0] = nodes / len(tree)
    indexed_model.model_ = replace(model.model_, trees=(replace(tree, value=values),))
    outputs = indexed_model.predict_proba(X)[:, 0] if is_classifier(model) else indexed_model.predict(X)
    leaf_masks = nodes[:, None] == (outputs * len(tree)).round()
    return tree.sum_over_subtrees(leaf_masks.astype(int)) > 0


def get_children(tree, node):
    return np.arange(tree.n_children[node]) + tree.first_child[node]


class TreeComparison(NamedTuple):
    paired_nodes: list
    """(node index, reference node) for each node that the same conditions lead to in both trees."""
    mismatches: list
    """The paired nodes that are split differently, or in only one of the trees."""


def compare_trees(model, reference, tolerance=1e-9):
    """Traverse two trees of single-feature splits together. `tolerance` is relative, for thresholds."""
    tree = model.model_.trees[0]
    comparison = TreeComparison(paired_nodes=[], mismatches=[])
    stack = [(0, reference)]
    while stack:
        node, reference_node = pair = stack.pop()
        comparison.paired_nodes.append(pair)
        if tree.n_children[node] or reference_node.get("children"):
            child_pairs = _pair_children(model.model_, node, reference_node, tolerance)
            if child_pairs:
                stack += child_pairs
            else:
                comparison.mismatches.append(pair)
    return comparison


def _pair_children(model, node, reference_node, tolerance):
    """Return the pairs of corresponding children, or None if the two splits differ."""
    tree, reference_children = model.trees[0], reference_node.get("children", [])
    column = model.columns[tree.feature[node]]
    if tree.n_children[node] != len(reference_children) or column.name != reference_node.get("split_var"):
        return None
    children = get_children(tree, node).tolist()
    if not column.type.has_categories:
        reference_children = sorted(reference_children, key=_get_upper_bound)
        actual = [column.decode_key(tree.upper_bound[child]) for child in children]
        expected = [_get_upper_bound(child) for child in reference_children]
        is_equal = np.allclose(actual, expected, rtol=tolerance, atol=1e-12)
        return list(zip(children, reference_children, strict=True)) if is_equal else None

    actual_sets = _list_child_categories(tree, column, children)
    expected_sets = [_get_reference_categories(column, child) for child in reference_children]
    common_categories = set().union(*actual_sets) & set().union(*expected_sets)
    pairs = [
        (child, reference_child)
        for child, actual in zip(children, actual_sets, strict=True)
        for reference_child, expected in zip(reference_children, expected_sets, strict=True)
        if actual & common_categories == expected & common_categories
    ]
    return pairs if len(pairs) == len(children) else None


def _list_child_categories(tree, column, children):
    """Return the set of categories that each child of a nominal or ordinal split receives."""
    if not column.type.is_categorical:
        ends = [0, *(min(tree.upper_bound[child], len(column.categories)) + 1 for child in children)]
        return [set(column.categories[start:stop]) for start, stop in pairwise(ends)]
    node_categories = np.split(tree.categories, tree.n_categories.cumsum())
    category_sets = [{column.categories[index] for index in node_categories[child]} for child in children]
    if not category_sets[-1]:  # A last child without a list receives all other categories.
        category_sets[-1] = set(column.categories).difference(*category_sets)
    return category_sets


def _get_upper_bound(reference_node):
    operator, value = reference_node["when"]["op"], reference_node["when"].get("value")
    if operator in ("<", "<="):
        return value
    return np.max(value) if operator == "between" else np.inf


def _get_reference_categories(column, reference_node):
    condition = reference_node["when"]
    categories = set(condition.get("value", ()))
    return set(column.categories) - categories if condition["op"] == "not in" else categories

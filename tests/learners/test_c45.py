"""ID3 and C4.5, compared with Weka's results and with a recursive implementation of subtree raising."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dasktree import C45Classifier, ID3Classifier
from tests.helpers.reference_results import (
    REFERENCE_DIRECTORY,
    compare_trees,
    compute_node_row_masks,
    get_children,
    load_reference_dataset,
    load_reference_result,
    make_mixed_dataset,
    to_numeric_codes,
)

PARAMETERS_BY_VARIANT = {
    "c45": {},
    "c45_unpruned": {"pruning": None},
    "c45_no_raising": {"subtree_raising": False},
    "c45_reduced_error": {"pruning": "reduced_error"},
}
# Each case is "<variant>__<dataset>". Without the reference files, one placeholder is skipped.
J48_CASES = sorted(path.stem for path in (REFERENCE_DIRECTORY / "expected").glob("c45*")) or ["c45__iris"]


@pytest.mark.parametrize("case", J48_CASES)
def test_trees_counts_gains_and_predictions_match_j48(shared, case):
    variant, name = case.split("__")
    X, y = load_reference_dataset(name, keep_ordinal=False)
    reference = load_reference_result(variant, name)
    # Reduced-error pruning holds out fold 0, so assign Weka's pruning rows to it.
    folds = ~np.isin(np.arange(len(X)), reference["prune_rows"]) if "prune_rows" in reference else None
    model = C45Classifier(cv=folds, **PARAMETERS_BY_VARIANT[variant]).fit(X, y)
    tree, comparison = model.model_.trees[0], compare_trees(model, reference["tree"])
    assert not comparison.mismatches
    for node, reference_node in comparison.paired_nodes:
        counts = [reference_node["counts"][label] for label in model.classes_]
        assert tree.value[node] * tree.weight[node] == pytest.approx(counts, abs=1e-6)
        if tree.n_children[node]:
            assert tree.split_info[node].statistic == pytest.approx(reference_node["gain_ratio"])
            if variant != "c45":  # A raised split keeps the gain that it had on its original rows.
                assert tree.gain[node] / tree.weight[node] == pytest.approx(reference_node["gain"])
    assert list(model.predict(X)) == reference["predictions"]


@pytest.mark.parametrize(
    "name", ["contact_lenses", "pima_binned", "restaurant", "titanic", "weather_nominal"]
)
def test_trees_match_weka_id3_except_for_ties(shared, name):
    X, y = load_reference_dataset(name, keep_ordinal=False)
    reference = load_reference_result("id3", name)
    model = ID3Classifier(min_gain=0).fit(X, y)
    tree, row_masks = model.model_.trees[0], compute_node_row_masks(model, X)
    for node, reference_node in compare_trees(model, reference["tree"]).mismatches:
        counts = pd.crosstab(X[reference_node["split_var"]][row_masks[node]], y[row_masks[node]]).to_numpy()
        child_entropy = np.average(stats.entropy(counts, base=2, axis=1), weights=counts.sum(axis=1))
        assert tree.split_info[node].statistic == pytest.approx(
            stats.entropy(counts.sum(axis=0), base=2) - child_entropy
        )
    assert list(model.predict(X)) == reference["predictions"]


@pytest.mark.parametrize(
    ("name", "root_feature", "gain"),
    [
        ("contact_lenses", "tear", 0.549),
        ("weather_nominal", "outlook", 0.247),
        ("restaurant", "Patrons", 0.541),
    ],
)
def test_textbook_examples_have_the_published_root_split(shared, name, root_feature, gain):
    X, y = load_reference_dataset(name, keep_ordinal=False)
    model = ID3Classifier().fit(X, y)
    tree = model.model_.trees[0]
    assert X.columns[tree.feature[0]].startswith(root_feature)
    assert tree.split_info[0].statistic == pytest.approx(gain, abs=5e-4)
    assert model.score(X, y) == 1


def test_id3_learns_xor_unless_min_gain_is_set():
    X, y = pd.DataFrame({"a": list("xxyy"), "b": list("xyxy")}), [0, 1, 1, 0]
    assert [ID3Classifier(min_gain=gain).fit(X, y).score(X, y) for gain in (None, 0)] == [1, 0.5]


def test_empty_branch_predicts_like_its_parent():
    X = pd.DataFrame({"a": list("pppqqqqqq"), "b": list("xxyxxxyzz")})
    model = ID3Classifier().fit(X, [1, 1, 0, 2, 2, 2, 2, 2, 2])
    assert model.predict_proba(pd.DataFrame({"a": ["p"], "b": ["z"]}))[0] == pytest.approx([1 / 3, 2 / 3, 0])


def test_minimum_child_weight_is_capped_at_25_in_large_nodes():
    x = np.arange(1000.0)
    model = C45Classifier(min_samples_leaf=30, pruning=None, max_depth=1).fit(x[:, None], x < 26)
    assert model.model_.trees[0].weight.tolist() == [1000, 26, 974]


@dataclass
class ReferenceNode:
    """A tree node that routes a vector of row weights, dividing the rows that have a missing value."""

    branches: np.ndarray = None
    """The branch that each row of the whole dataset would take, or NaN if its value is missing."""
    children: list = field(default_factory=list)

    @classmethod
    def from_model(cls, model, X, node=0):
        tree = model.model_.trees[0]
        if not tree.n_children[node]:
            return cls()
        column, children = X.iloc[:, tree.feature[node]], get_children(tree, node)
        branches = to_numeric_codes(column)
        if column.dtype == float:
            threshold = model.model_.columns[tree.feature[node]].decode_key(tree.upper_bound[children[0]])
            branches = np.where(column.isna(), np.nan, branches > threshold)
        return cls(branches, [cls.from_model(model, X, child) for child in children])

    def split_weights(self, weights):
        """Return the (n_children, n_rows) weights that each child receives."""
        known_weights = np.array(
            [weights * (self.branches == branch) for branch in range(len(self.children))]
        )
        child_totals = known_weights.sum(axis=1) if known_weights.any() else np.ones(len(known_weights))
        return known_weights + np.outer(child_totals / child_totals.sum(), weights * np.isnan(self.branches))

    def route_to_leaves(self, weights):
        """Return the row weights that reach each leaf, in depth-first order."""
        if not self.children:
            return [weights]
        pairs = zip(self.children, self.split_weights(weights), strict=True)
        return [leaf for child, child_weights in pairs for leaf in child.route_to_leaves(child_weights)]


def compute_added_errors(node_weight, errors, z=0.6744897501960817):
    """Return the pessimistic correction to a leaf's errors. `z` is the quantile for the confidence 0.25."""
    if errors < 1:
        zero_error_term = node_weight * (1 - 0.25 ** (1 / node_weight))
        return zero_error_term + errors * (compute_added_errors(node_weight, 1) - zero_error_term)
    if errors + 0.5 >= node_weight:
        return max(node_weight - errors, 0)
    error_rate = (errors + 0.5) / node_weight
    deviation = math.sqrt(error_rate * (1 - error_rate) / node_weight + z * z / 4 / node_weight**2)
    return (
        node_weight * (error_rate + z * z / 2 / node_weight + z * deviation) / (1 + z * z / node_weight)
        - errors
    )


def estimate_errors(node, y, weights):
    """Return the total pessimistic errors of the subtree's leaves, for the row weights `weights`."""
    total = 0.0
    for leaf_weights in node.route_to_leaves(weights):
        if leaf_weights.sum() > 1e-6:
            counts = np.bincount(y, leaf_weights)
            errors = counts.sum() - counts.max()
            total += errors + compute_added_errors(counts.sum(), errors)
    return total


def prune_recursively(node, y, weights, raised_nodes):
    """Return the pruned subtree, and append each branch that is raised to `raised_nodes`."""
    if not node.children:
        return node
    weights_by_child = node.split_weights(weights)
    children = [
        prune_recursively(child, y, child_weights, raised_nodes)
        for child, child_weights in zip(node.children, weights_by_child, strict=True)
    ]
    subtree = ReferenceNode(node.branches, children)
    largest_branch = children[weights_by_child.sum(axis=1).round(6).argsort(kind="stable")[-1]]
    leaf_errors, subtree_errors, branch_errors = (
        estimate_errors(option, y, weights) for option in (ReferenceNode(), subtree, largest_branch)
    )
    # As in C4.5, the simpler tree is preferred within a margin of 0.1 errors.
    if leaf_errors <= min(subtree_errors, branch_errors) + 0.1:
        return ReferenceNode()
    if branch_errors <= subtree_errors + 0.1:
        raised_nodes.append(largest_branch)
        return prune_recursively(largest_branch, y, weights, raised_nodes)
    return subtree


def list_leaf_weights(tree, node=0):
    """Return the weight of each leaf, in depth-first order."""
    weights = [weight for child in get_children(tree, node) for weight in list_leaf_weights(tree, child)]
    return weights or [tree.weight[node]]


@pytest.mark.slow
@pytest.mark.parametrize("missing_fraction", [0, 0.08, 0.3])
def test_subtree_raising_matches_the_recursive_implementation(missing_fraction):
    raised_nodes = []
    for seed in range(6):
        X, y = make_mixed_dataset(seed, n_rows=500, n_classes=2 + seed % 3, missing_fraction=missing_fraction)
        X["grade"] = X["grade"].cat.as_unordered()
        weights = np.ones(len(X))
        unpruned = ReferenceNode.from_model(C45Classifier(pruning=None).fit(X, y), X)
        reference = prune_recursively(unpruned, y.to_numpy(), weights, raised_nodes)
        expected = [leaf_weights.sum() for leaf_weights in reference.route_to_leaves(weights)]
        actual = list_leaf_weights(C45Classifier().fit(X, y).model_.trees[0])
        assert actual == pytest.approx(expected, abs=1e-5)
    assert len(raised_nodes) > 3


def test_high_cardinality_is_relative_to_the_total_weight():
    X, y = make_mixed_dataset(seed=5, n_rows=16, n_classes=2, missing_fraction=0)
    rows = np.arange(len(X)).repeat(5)
    weighted = C45Classifier(pruning=None, frequency_weights=True).fit(X, y, sample_weight=np.full(len(X), 5))
    repeated = C45Classifier(pruning=None).fit(X.iloc[rows], y.iloc[rows])
    assert weighted.model_.trees[0].feature.tolist() == repeated.model_.trees[0].feature.tolist()

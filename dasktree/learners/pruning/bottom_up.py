"""Bottom-up pruning rules: error-based (C4.5), reduced-error, significance and minimum description length.

A node's *risk* is its total loss as a leaf. Each rule reads only statistics of the nodes, and returns a
boolean mask of the nodes that keep their split.
"""

from statistics import NormalDist

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.model.tree import Tree
from dasktree.stats.array_ops import safe_divide, sum_by_group
from dasktree.stats.significance import run_chi_square_test, run_f_test, run_pearson_test
from dasktree.utils.typing import Array

ERROR_MARGIN = 0.1 + 1e-6
"""Error-based pruning prefers the simpler tree unless it has this many more estimated errors, as in C4.5."""


def select_splits_by_cost(
    tree: Tree, leaf_costs: Array, margin: Array | float, split_penalties: Array | float = 0.0
) -> Array:
    """Keep each split whose pruned subtree costs less than the node as a leaf, by more than `margin`.

    A subtree's cost is the sum of `leaf_costs` over its leaves and of `split_penalties` over its splits.
    """
    best_costs, subtree_costs, parent = leaf_costs.copy(), np.zeros(len(tree)) + split_penalties, tree.parent
    split_mask, max_costs = tree.n_children > 0, leaf_costs - margin
    for nodes in reversed([slice(0, 1), *tree.depth_slices]):
        split_mask[nodes] &= subtree_costs[nodes] < max_costs[nodes]
        best_costs[nodes] = np.where(split_mask[nodes], subtree_costs[nodes], leaf_costs[nodes])
        if nodes.start:  # The root has no parent.
            np.add.at(subtree_costs, parent[nodes], best_costs[nodes])
    return split_mask


def compute_pessimistic_errors(class_counts: Array, confidence: float) -> Array:
    """Return C4.5's upper confidence limit on each leaf's errors, from (n_nodes, n_classes) class weights.

    The limit is Wilson's, with a continuity correction. For zero errors it is the exact binomial limit, and
    between zero and one error it is interpolated.
    """
    weight = class_counts.sum(axis=1)
    errors, z = weight - class_counts.max(axis=1), NormalDist().inv_cdf(1 - confidence)
    size = np.maximum(weight, 1e-300)

    def compute_added_errors(errors: Array | float) -> Array:
        rate = np.minimum((errors + 0.5) / size, 1)
        half_width = z * np.sqrt(size * rate * (1 - rate) + z * z / 4)
        max_rate = (size * rate + z * z / 2 + half_width) / (size + z * z)
        return np.where(errors + 0.5 >= size, np.maximum(size - errors, 0), max_rate * size - errors)

    zero_error_term = -size * array_math.expm1(array_math.log(confidence) / size)
    interpolated = zero_error_term + errors * (compute_added_errors(1.0) - zero_error_term)
    added_errors = np.where(errors < 1, interpolated, compute_added_errors(errors))
    return np.where(weight > 1e-6, errors + added_errors, 0.0)


def select_significant_splits(
    tree: Tree,
    class_counts: Array | None,
    weights: Array,
    risks: Array,
    significance: float,
    design_effects: Array | float = 1.0,
) -> Array:
    """Keep each split whose children differ at the level `significance`, and all of its ancestors.

    Classification uses Pearson's chi-square test on the (n_nodes, n_classes) `class_counts`. If that is None,
    an F test uses the nodes' squared errors, `risks`. The statistics are divided by `design_effects`, which
    corrects them for unequal sampling weights.
    """
    if class_counts is not None:
        statistic, dof, _ = run_pearson_test(np.append(tree.first_child, len(tree)), class_counts.T)
        log_p = run_chi_square_test(statistic / design_effects, dof).log_p
    else:
        child_values = np.stack([risks, weights > 0])[:, 1:]
        within_squares, n_groups = sum_by_group(tree.parent[1:], child_values, len(tree))
        between_squares = np.maximum(risks - within_squares, 0)
        log_p = run_f_test(between_squares / design_effects, within_squares, n_groups, weights).log_p
    is_significant = (log_p <= array_math.log(significance)) & (tree.n_children > 0)
    return tree.sum_over_subtrees(is_significant.astype(np.int64)) > 0


def select_splits_by_mdl(
    tree: Tree, class_counts: Array | None, weights: Array, risks: Array, metadata: DatasetMetadata
) -> Array:
    """Keep the splits that minimize the description length of the tree and the targets.

    For regression, `class_counts` is None and `risks` holds the nodes' squared errors.
    """
    if class_counts is None:
        leaf_lengths = _compute_regression_code_lengths(tree, weights, risks)
    else:
        leaf_lengths = _compute_class_code_lengths(class_counts)
    split_lengths = _compute_split_code_lengths(tree, metadata.n_bins, metadata.is_categorical)
    return select_splits_by_cost(tree, leaf_lengths, 0.0, split_lengths)


def _compute_class_code_lengths(class_counts: Array) -> Array:
    """Return the nats that encode each leaf's labels: the Krichevsky-Trofimov stochastic complexity."""
    prior_total = class_counts.shape[1] / 2
    log_normalizer = array_math.lgamma(class_counts.sum(axis=1) + prior_total) - array_math.lgamma(
        prior_total
    )
    return log_normalizer - (array_math.lgamma(class_counts + 0.5) - array_math.lgamma(0.5)).sum(axis=1)


def _compute_regression_code_lengths(tree: Tree, weights: Array, squared_errors: Array) -> Array:
    """Return the nats that encode each leaf's parameters and its normally distributed residuals.

    A leaf's variance is shrunk toward its parent's, which counts as two additional rows.
    """
    parent = np.maximum(tree.parent, 0)
    variance = (squared_errors + 2 * safe_divide(squared_errors, weights)[parent]) / (weights + 2)
    log_variance_ratio = array_math.log(np.maximum(safe_divide(variance, variance[:1]), 1e-30))
    residual_lengths = weights / 2 * log_variance_ratio + safe_divide(squared_errors, 2 * variance)
    return residual_lengths + array_math.log(np.maximum(weights, 1))


def _compute_split_code_lengths(tree: Tree, n_bins: Array, is_categorical: Array) -> Array:
    """Return the nats that encode each split: its feature, its test, and whether each child is a leaf."""
    is_categorical_split, n_children = is_categorical[tree.feature], np.maximum(tree.n_children, 1)
    # Exclude the bin of missing values and, for a categorical feature, the bin of pooled categories.
    n_values = n_bins[tree.feature] - 1 - is_categorical_split
    n_values = np.maximum(np.minimum(n_values, tree.weight), 2)
    # There are n_children ** n_values - n_children assignments of categories that use at least two children.
    log_n_assignments = n_values * array_math.log(n_children) + array_math.log1p(
        -array_math.exp((1.0 - n_values) * array_math.log(np.maximum(n_children, 2)))
    )
    categorical_lengths = np.where(n_children >= n_values, 0, log_n_assignments)
    threshold_lengths = (n_children - 1) * array_math.log(n_values - 1)
    test_lengths = np.where(is_categorical_split, categorical_lengths, threshold_lengths)
    return array_math.log(len(n_bins)) + test_lengths + tree.n_children * array_math.log(2)

"""M5 (Quinlan 1992) and M5' (Wang and Witten 1996): regression trees with linear models in the leaves.

The tree is grown with constant leaves, by maximizing the reduction in the target's standard deviation. Then
every node gets a linear model, subtrees whose estimated error is no lower than that of their root's model are
pruned, and each leaf's model is smoothed with those of its ancestors.

Categories are ranked once, by their mean target over all rows. M5 gives each category its own branch, whereas
M5' makes a binary split on the rank. The array `category_ranks` is indexed by global bin, which numbers the
bins of all features consecutively. An *entry* of a `BinStatistics` is one non-empty bin of one
(node, feature) *pair*, and bin 0 holds the missing values.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.engine.block_state import IN_BAG
from dasktree.engine.executor import Executor
from dasktree.engine.grower import GrownTree
from dasktree.engine.nodes import Splits
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.m5.node_models import compute_error_inflation, fit_node_models
from dasktree.learners.m5.sd_reduction import compute_sd_reductions
from dasktree.learners.pruning.node_risk import compute_node_losses, make_node_batch
from dasktree.learners.task import Task
from dasktree.model.tree import Tree
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide, take_per_row
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.moments import Moments, compute_standardized_target_sums, compute_target_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import attach_split_info, build_splits_from_bins
from dasktree.utils.typing import Array

_ROUNDING_TOLERANCE = 1e-7  # As a fraction of a standard deviation.


@dataclass(frozen=True, kw_only=True)
class M5Learner(FrequencyWeightedLearner):
    """Grows, prunes and smooths a model tree."""

    default_max_leaves: ClassVar = 2**11

    is_prime: bool
    """Whether to use M5' instead of M5."""
    min_deviation: float
    """A node is split only if its standard deviation exceeds this fraction of the root's."""
    pruning_factor: float
    smoothing: float

    @property
    def error_power(self) -> int:
        # M5 prunes on absolute errors. M5' prunes on squared errors, like Weka's implementation.
        return 2 if self.is_prime else 1

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        root = task.make_root_batch(executor)
        moments = compute_target_moments(root)
        min_variance = self.min_deviation**2 * safe_divide(moments.sum_squares, moments.weight).item()
        category_ranks = _rank_categories(root, moments)
        find_splits = partial(self._find_splits, category_ranks, min_variance, self.get_min_leaf_weight(task))
        return TreeComponents(
            self.make_splitter(task, find_splits, enforce_min_leaf_weight=False),
            custom_prune=partial(self._fit_models_and_prune, executor, task, category_ranks),
        )

    def _find_splits(
        self, category_ranks: Array, min_variance: float, min_leaf_weight: float, batch: NodeBatch
    ) -> Splits:
        metadata, moments = batch.metadata, compute_target_moments(batch)
        bin_stats, target_sums = _get_sorted_bins(batch, moments, category_ranks)
        is_multiway = metadata.is_categorical[bin_stats.features] & (not self.is_prime)
        reductions, last_left = compute_sd_reductions(
            bin_stats.pair_offsets, target_sums, is_multiway, min_leaf_weight
        )
        # (n_nodes, n_features), as fractions of the node's standard deviation.
        reductions = reductions.reshape(len(batch), -1) / batch.node_weights[:, None]
        if self.is_prime:
            reductions *= _compute_cardinality_discounts(metadata, batch.node_weights)
        features = argmax_with_tolerance(reductions)
        best_reductions = take_per_row(reductions, features)
        variance = safe_divide(moments.sum_squares, moments.weight)[:, 0, 0]
        nodes = np.flatnonzero((best_reductions > _ROUNDING_TOLERANCE) & (variance > min_variance))
        pairs = nodes * len(metadata.columns) + features[nodes]
        selected_bins, _ = bin_stats.select_pairs(pairs)
        splits = _build_splits(batch.take(nodes), selected_bins, last_left[pairs])
        return attach_split_info(splits, statistic=(best_reductions * np.sqrt(variance))[nodes])

    def _fit_models_and_prune(
        self, executor: Executor, task: Task, category_ranks: Array, grown: GrownTree
    ) -> Tree:
        tree = grown.tree
        # With a factor of zero, variables are eliminated by generalized cross-validation, which is close to
        # Weka's use of AIC.
        elimination_factor = 0.0 if self.is_prime else self.pruning_factor
        all_nodes = make_node_batch(executor, task.root_init.layout, [grown])
        models = fit_node_models(all_nodes, tree, category_ranks, elimination_factor)
        errors = models.residual_sum_squares
        if self.error_power != 2:  # Absolute errors need another pass.
            tree_with_models = replace(tree, leaf_models=models.to_leaf_models(np.arange(len(tree))))
            (losses,) = compute_node_losses(executor, task, [grown._replace(tree=tree_with_models)], IN_BAG)
            errors = losses.total
        tree, kept_nodes = tree.prune_splits(self._select_splits(tree, errors, models.n_parameters))
        leaves, leaf_models = np.flatnonzero(tree.n_children == 0), np.full(len(tree), None)
        leaf_models[leaves] = models.take(kept_nodes).smooth(tree, self.smoothing).to_leaf_models(leaves)
        return replace(tree, leaf_models=leaf_models)

    def _select_splits(self, tree: Tree, errors: Array, n_parameters: Array) -> Array:
        """Return which nodes keep their split: those whose subtree has less error than their model.

        The nodes are visited bottom-up. `errors` and `n_parameters` are the total training error and the size
        of each node's model. A subtree has the errors and parameters of its leaves, plus one parameter per
        split point.
        """
        split_mask, parent = tree.n_children > 0, tree.parent
        model_totals = np.column_stack([errors, n_parameters])
        subtree_totals = np.column_stack([np.zeros(len(tree)), tree.n_children - 1.0])
        max_errors = self._estimate_test_errors(tree.weight, model_totals)
        max_errors -= _ROUNDING_TOLERANCE * max_errors[0] + 1e-12 * np.abs(tree.value[:, 0])
        for nodes in reversed([slice(0, 1), *tree.depth_slices]):
            subtree_errors = self._estimate_test_errors(tree.weight[nodes], subtree_totals[nodes])
            split_mask[nodes] &= subtree_errors < max_errors[nodes]
            if nodes.start:  # The root has no parent.
                kept_totals = np.where(split_mask[nodes, None], subtree_totals[nodes], model_totals[nodes])
                np.add.at(subtree_totals, parent[nodes], kept_totals)
        return split_mask

    def _estimate_test_errors(self, weights: Array, totals: Array) -> Array:
        """Estimate the MAE or RMSE on unseen rows, from columns of total training error and model size."""
        errors, n_parameters = totals.T
        mean_errors = (errors / weights) ** (1 / self.error_power)
        return mean_errors * compute_error_inflation(weights, n_parameters, self.pruning_factor)


def _rank_categories(root: NodeBatch, moments: Moments) -> Array:
    """Return, for each global bin, its category's rank by mean target, or 0 for an ordered feature.

    Missing values form one more category. A category without rows gets the rank of the most frequent one.
    """
    metadata = root.metadata
    bin_stats = root.get_bin_statistics(root.broadcast_to_nodes(metadata.categorical_features))
    standardized_means = safe_divide(
        bin_stats.sums[0] / bin_stats.weights - moments.mean.item(),
        np.sqrt(moments.sum_squares / moments.weight),
    )
    order = np.lexsort((standardized_means.ravel().round(9), bin_stats.pair_indices))
    observed_ranks = np.empty(len(order), np.int64)
    observed_ranks[order] = np.arange(len(order)) - bin_stats.pair_offsets[bin_stats.pair_indices]
    default_ranks = np.zeros(len(metadata.columns), np.int64)
    default_ranks[bin_stats.features] = observed_ranks[bin_stats.find_modes()]
    ranks = default_ranks.repeat(metadata.n_bins)
    ranks[bin_stats.get_global_bins(metadata)] = observed_ranks
    return ranks


def _get_sorted_bins(
    batch: NodeBatch, moments: Moments, category_ranks: Array
) -> tuple[BinStatistics, Array]:
    """Return the non-empty bins of every node and feature in split order, with categories sorted by rank.

    The missing values of ordered features are left out. The second result has the shape (3, n_bins): each
    bin's weight, and the sum and the sum of squares of the target, standardized within the node.
    """
    metadata, bin_stats = batch.metadata, batch.get_bin_statistics(batch.all_features)
    is_category = metadata.is_categorical[bin_stats.features][bin_stats.pair_indices]
    order, categories = np.arange(len(is_category)), np.flatnonzero(is_category)
    ranks = category_ranks[bin_stats.get_global_bins(metadata)[categories]]
    order[categories] = categories[np.lexsort((ranks, bin_stats.pair_indices[categories]))]
    order = order[is_category | (bin_stats.bins > 0)]
    target_sums = compute_standardized_target_sums(batch, bin_stats, moments)
    return bin_stats.take(order), target_sums.take(order, axis=1)


def _compute_cardinality_discounts(metadata: DatasetMetadata, node_weights: Array) -> Array:
    """Return Wang and Witten's (n_nodes, n_features) factor beta, which penalizes many categories."""
    n_categories = metadata.n_bins - 2  # Excludes the bins of missing values and of pooled categories.
    return array_math.exp(-7 * (n_categories - 2).clip(0) * metadata.is_categorical / node_weights[:, None])


def _build_splits(batch: NodeBatch, bin_stats: BinStatistics, last_left: Array) -> Splits:
    """Split each node's sorted bins after the index `last_left`, or into one branch each if that is -1."""
    metadata, nodes = batch.metadata, bin_stats.pair_indices
    indices_in_node = np.arange(len(nodes)) - bin_stats.pair_offsets[nodes]
    branches = np.where(last_left[nodes] < 0, indices_in_node, indices_in_node > last_left[nodes])
    bin_order = np.lexsort((bin_stats.bins, nodes))
    splits = build_splits_from_bins(batch, bin_stats.take(bin_order), branches[bin_order])

    # A missing value of an ordered feature follows the node's mean of that feature.
    values = np.nan_to_num(metadata.bin_midpoints[bin_stats.get_global_bins(metadata)])
    weights = bin_stats.weights
    means = safe_divide(bin_stats.sum_by_pair(weights * values), bin_stats.sum_by_pair(weights))
    left_ends = bin_stats.pair_offsets[:-1] + last_left.clip(0)
    mean_goes_right = means > values[left_ends] / 2 + values[left_ends + 1] / 2
    is_categorical = metadata.is_categorical[bin_stats.features]
    return splits._replace(missing_branch=np.where(is_categorical, splits.missing_branch, mean_goes_right))

"""ID3 (Quinlan 1986) and C4.5 (Quinlan 1993, release 8, as in Weka's J48).

Both give a categorical feature one branch per category, and a numeric feature a binary threshold. ID3 selects
the feature by information gain, and C4.5 by gain ratio. A row with a missing value goes down every branch,
with its weight divided in proportion to the weights of the other rows.

An *entry* of a `BinStatistics` is one non-empty bin of one (node, feature) *pair*, and bin 0 holds the
missing values.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import COUNT, WEIGHT, make_label_layout
from dasktree.engine.grower import GrownTree
from dasktree.engine.nodes import Splits
from dasktree.engine.size_limits import DEFAULT_MAX_LEAVES
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.c45.information_gain import WEKA_TOLERANCE, SplitScores, score_splits
from dasktree.learners.c45.subtree_raising import prune_with_subtree_raising
from dasktree.learners.pruning.node_risk import make_node_batch
from dasktree.learners.pruning.pruner import PruningHooks, prune_grown_tree
from dasktree.learners.task import Task
from dasktree.model.node_types import ALL_BRANCHES
from dasktree.model.predictors.compiled_splits import compute_branch_fractions
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide, take_per_row
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.fractional_rows import FractionalHistogramSource
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import (
    THRESHOLD_MIDPOINT,
    THRESHOLD_OBSERVED_BELOW_MIDPOINT,
    attach_split_info,
    build_splits_from_bins,
)
from dasktree.utils.typing import Array

# Up to this many categories, each gets a branch even in a node that has no rows of that category.
_MAX_CATEGORIES_WITH_EMPTY_BRANCHES = 64
# C4.5's tolerance in comparing a gain with the average gain, and a subtree's errors with those of a leaf.
_C45_TOLERANCE = 1e-3
# A categorical feature has high cardinality if it has this many categories per unit of training weight.
_HIGH_CARDINALITY_RATIO = 0.3
_N_RESERVED_BINS = 2  # A categorical feature has one bin for missing values and one for pooled categories.


@dataclass(frozen=True, kw_only=True)
class Id3Learner(FrequencyWeightedLearner):
    """Splits each node on the feature with the highest information gain."""

    default_max_leaves: ClassVar = DEFAULT_MAX_LEAVES

    min_gain: float | None = None
    """The gain that a split must exceed. None allows a gain of zero, which is needed to learn XOR."""

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        root = task.make_root_batch(executor)
        has_missing = bool(root.get_missing_sums(root.all_features)[:, :, COUNT].any())
        splitter = self.make_splitter(task, partial(self._find_splits, task), enforce_min_leaf_weight=False)
        if not has_missing:
            return TreeComponents(splitter)
        # A row can be in several nodes with fractional weights, which needs its own kind of histogram pass.
        return TreeComponents(
            replace(splitter, layout=make_label_layout(root.n_labels, root.weight_unit)),
            allow_local_subtrees=False,
            make_histogram_source=FractionalHistogramSource,
        )

    def _find_splits(self, task: Task, batch: NodeBatch) -> Splits:
        scores = score_splits(batch, self.get_min_leaf_weight(task), uses_c45_rules=False)
        features = argmax_with_tolerance(scores.gain.round(12))
        gains = take_per_row(scores.gain, features)
        is_split = gains > (-np.inf if self.min_gain is None else self.min_gain + WEKA_TOLERANCE)
        return _build_splits(batch, scores, features, gains, is_split, THRESHOLD_MIDPOINT)


@dataclass(frozen=True, kw_only=True)
class C45Learner(Id3Learner):
    """Splits each node on the feature with the highest gain ratio, among those of at least average gain."""

    subtree_raising: bool

    def get_min_split_weight(self, task: Task) -> float:
        return max(super().get_min_split_weight(task), 2 * self.get_min_leaf_weight(task)) - WEKA_TOLERANCE

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        components = super().build_components(executor, task)
        if self.pruner.pruning != "reduced_error":
            components = components._replace(prepare_for_pruning=partial(_collapse_redundant_subtrees, task))
        if self.subtree_raising:
            hooks = PruningHooks(prune_by_errors=partial(self._prune_with_raising, executor, task))
            components = components._replace(pruning_hooks=hooks)
        return components

    def _find_splits(self, task: Task, batch: NodeBatch) -> Splits:
        metadata = batch.metadata
        scores = score_splits(batch, self.get_min_leaf_weight(task), uses_c45_rules=True)
        # High-cardinality features have inflated gains, so the average omits them unless there are no others.
        has_high_cardinality = metadata.is_categorical & (
            metadata.n_bins - _N_RESERVED_BINS >= _HIGH_CARDINALITY_RATIO * task.total_weight - WEKA_TOLERANCE
        )
        is_averaged = (scores.gain > -np.inf) & (~has_high_cardinality | has_high_cardinality.all())
        average_gain = safe_divide(np.where(is_averaged, scores.gain, 0).sum(axis=1), is_averaged.sum(axis=1))
        is_eligible = scores.gain >= average_gain[:, None] - _C45_TOLERANCE
        gain_ratios = safe_divide(np.where(is_eligible, scores.gain, 0), scores.split_information)
        features, best_ratios = np.zeros(len(batch), np.int64), np.zeros(len(batch))
        for feature, ratios in enumerate(gain_ratios.T):  # Not argmax: this breaks ties as Weka does.
            is_better = ratios > best_ratios + WEKA_TOLERANCE
            features[is_better], best_ratios[is_better] = feature, ratios[is_better]
        is_split = (best_ratios > 0) & is_averaged.any(axis=1)
        return _build_splits(
            batch, scores, features, best_ratios, is_split, THRESHOLD_OBSERVED_BELOW_MIDPOINT
        )

    def _prune_with_raising(self, executor: Executor, task: Task, grown: GrownTree) -> GrownTree:
        all_nodes = make_node_batch(executor, task.root_init.layout, [grown])
        pruned = prune_with_subtree_raising(all_nodes, grown, self.pruner.confidence)
        return pruned._replace(tree=task.set_node_values(pruned.tree, pruned.node_sums))


def _collapse_redundant_subtrees(task: Task, grown: GrownTree) -> GrownTree:
    """Replace each subtree by a leaf unless it makes fewer training errors than that leaf."""
    leaf_errors = task.cost_model.compute_risks(grown.node_sums)
    subtree_errors = grown.tree.sum_over_subtrees(leaf_errors * (grown.tree.n_children == 0))
    return prune_grown_tree(grown, subtree_errors < leaf_errors - _C45_TOLERANCE)


def _build_splits(
    batch: NodeBatch,
    scores: SplitScores,
    features: Array,
    statistics: Array,
    is_split: Array,
    threshold_rule: int,
) -> Splits:
    """Split the nodes where `is_split` is true on their `features`, sending missing values down all branches.

    `statistics` holds each node's gain or gain ratio, which is recorded for display.
    """
    gains = take_per_row(scores.gain, features)[is_split]
    last_left_bins = take_per_row(scores.last_left_bin, features)[is_split]
    batch, features = batch.take(is_split), features[is_split]
    bin_stats = _add_empty_categories(batch.metadata, batch.get_bin_statistics(features).non_missing)
    nodes = bin_stats.pair_indices  # Each node has one feature, so a pair's index is its node's.
    branches = np.where(
        batch.metadata.is_categorical[features][nodes],
        np.arange(len(nodes)) - bin_stats.pair_offsets[nodes],
        bin_stats.bins > last_left_bins[nodes],
    )
    splits = build_splits_from_bins(batch, bin_stats, branches, threshold_rule)
    missing_sums = batch.get_missing_sums(features[:, None])[:, 0].repeat(splits.n_children, axis=0)
    branch_fractions = compute_branch_fractions(splits.n_children, splits.child_sums[:, WEIGHT])
    splits = splits._replace(
        # The splitter would replace a gain of exactly zero with the decrease in Gini impurity.
        gain=np.maximum(gains, 1e-300) * batch.nodes.sums[:, WEIGHT],
        child_sums=splits.child_sums + missing_sums * branch_fractions[:, None],
        missing_branch=np.full(len(batch), ALL_BRANCHES),
    )
    return attach_split_info(splits, statistic=statistics[is_split])


def _add_empty_categories(metadata: DatasetMetadata, bin_stats: BinStatistics) -> BinStatistics:
    """Insert an entry of zeros for each category without rows in a node, so that it gets a branch."""
    features, stride = bin_stats.features, metadata.max_n_bins
    n_categories = metadata.n_bins[features] - _N_RESERVED_BINS
    n_categories *= metadata.is_categorical[features] & (n_categories <= _MAX_CATEGORIES_WITH_EMPTY_BRANCHES)
    if not n_categories.any():
        return bin_stats
    pairs, categories = np.nonzero(np.arange(_MAX_CATEGORIES_WITH_EMPTY_BRANCHES) < n_categories[:, None])
    # Each (pair, bin) is encoded as pair * stride + bin. Category c is in bin c + 1.
    existing_codes = bin_stats.pair_indices * stride + bin_stats.bins
    all_codes = np.union1d(existing_codes, pairs * stride + categories + 1)
    statistics = np.zeros((len(bin_stats.statistics), len(all_codes)))
    statistics[:, all_codes.searchsorted(existing_codes)] = bin_stats.statistics
    return BinStatistics(features, all_codes // stride, all_codes % stride, statistics)

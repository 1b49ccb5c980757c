"""The CHAID learner (Kass 1980), which grows multiway trees from significance tests.

Numeric features are discretized into intervals once, at the root. In each node, the similar categories or
intervals of every feature are merged, and the feature with the smallest adjusted p-value gets a child for
each remaining group. Classification needs only the histograms. Regression also reads the rows, for the
target's sums of squares.

An *entry* of a `BinStatistics` is one non-empty bin of one (node, feature) *pair*, and bin 0 holds the
missing values. A *global bin* numbers the bins of all features consecutively. Bins are combined into
*categories*, which include a numeric feature's intervals, and categories into the initial *groups* for
merging.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.executor import Executor
from dasktree.engine.nodes import Splits
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.chaid.category_merging import MAX_GROUPS, merge_categories
from dasktree.learners.task import Task
from dasktree.model.column_types import ColumnType
from dasktree.stats.array_ops import argmax_with_tolerance, sum_by_group
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.design_effects import compute_bin_group_effects
from dasktree.stats.discriminant import compute_category_scores
from dasktree.stats.moments import compute_standardized_target_sums, compute_target_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import THRESHOLD_LEFT_MAX, attach_split_info, build_splits_from_bins
from dasktree.utils.typing import Array


@dataclass(frozen=True, kw_only=True)
class ChaidLearner(FrequencyWeightedLearner):
    """Grows a CHAID tree. The fields are the parameters of `CHAIDClassifier` and `CHAIDRegressor`."""

    alpha_merge: float
    """Two groups merge while the p-value of their difference exceeds this."""
    alpha_split: float
    """A node is split if its best adjusted p-value is at most this."""
    n_intervals: int
    bonferroni: bool

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        root = task.make_root_batch(executor)
        root_bins = root.get_bin_statistics(root.all_features).non_missing
        bin_intervals = _discretize_features(executor.metadata, root_bins, self.n_intervals)
        return TreeComponents(self.make_splitter(task, partial(self._find_splits, task, bin_intervals)))

    def _find_splits(self, task: Task, bin_intervals: Array, batch: NodeBatch) -> Splits:
        metadata, n_features = batch.metadata, len(batch.metadata.columns)
        bin_stats = batch.get_bin_statistics(batch.all_features)
        categories, bin_to_category = bin_stats.merge_bins(bin_intervals[bin_stats.get_global_bins(metadata)])
        groups, category_to_group = _limit_group_count(batch, categories)
        if batch.is_classification:
            category_sums = categories.sums
        else:
            bin_sums = compute_standardized_target_sums(batch, bin_stats, compute_target_moments(batch))
            category_sums = sum_by_group(bin_to_category, bin_sums, len(categories.bins))
        group_sums = sum_by_group(category_to_group, category_sums, len(groups.bins))
        if task.needs_design_effects:
            # Correct the tests for the variance that unequal sampling weights add.
            group_sums = group_sums / compute_bin_group_effects(
                batch, bin_stats, category_to_group[bin_to_category]
            )

        group_branches, statistics, log_p = merge_categories(
            groups,
            group_sums,
            n_categories=categories.n_entries_per_pair * self.bonferroni,  # 0 disables the adjustment.
            is_nominal=metadata.is_categorical[categories.features],
            is_classification=batch.is_classification,
            alpha=self.alpha_merge,
            min_weight=self.get_min_leaf_weight(task),
        )

        best_pairs = np.arange(len(batch)) * n_features + argmax_with_tolerance(
            -log_p.reshape(-1, n_features)
        )
        nodes = np.flatnonzero(log_p[best_pairs] <= math.log(self.alpha_split))
        split_pairs = best_pairs[nodes]
        split_categories, entries = categories.select_pairs(split_pairs)
        branches = group_branches[category_to_group[entries]]
        splits = build_splits_from_bins(batch.take(nodes), split_categories, branches, THRESHOLD_LEFT_MAX)
        return attach_split_info(splits, statistic=statistics[split_pairs], log_p=log_p[split_pairs])


def _discretize_features(metadata: DatasetMetadata, root_bins: BinStatistics, n_intervals: int) -> Array:
    """Divide ordered features into intervals of nearly equal weight.

    Return, for each global bin, the last bin of its interval. A bin maps to itself if it holds missing values
    or if its feature is categorical or has few values.
    """
    bin_intervals = np.concatenate([np.arange(n_bins) for n_bins in metadata.n_bins])
    quantile_levels = np.arange(1, n_intervals + 1)[:, None] / n_intervals
    for feature in metadata.ordered_features:
        entries = root_bins.get_pair_slice(feature)
        nonempty_bins, cumulative_weights = root_bins.bins[entries], root_bins.weights[entries].cumsum()
        is_ordinal = metadata.columns[feature].type is ColumnType.ORDINAL
        if len(nonempty_bins) > (MAX_GROUPS - 1 if is_ordinal else n_intervals):
            distances = np.abs(cumulative_weights / cumulative_weights[-1] - quantile_levels)
            interval_ends = nonempty_bins[distances.round(12).argmin(axis=1)]
            value_bins = bin_intervals[metadata.get_bin_slice(feature)][1:]
            value_bins[:] = interval_ends[interval_ends.searchsorted(value_bins).clip(max=n_intervals - 1)]
    return bin_intervals


def _limit_group_count(batch: NodeBatch, categories: BinStatistics) -> tuple[BinStatistics, Array]:
    """Combine similar categories of any feature that has too many for pairwise tests.

    They are sorted by discriminant coordinate or mean target, and grouped at quantiles. Return the groups and
    the index of each category's group.
    """
    if categories.n_entries_per_pair.max(initial=0) <= MAX_GROUPS:
        return categories, np.arange(len(categories.bins))
    if batch.is_classification:
        scores = compute_category_scores(categories, categories.sums)
    else:
        scores = categories.sums[0] / categories.weights
    exceeds_limit = (categories.n_entries_per_pair > MAX_GROUPS)[categories.pair_indices]
    order = np.lexsort((scores * exceeds_limit, categories.bins > 0, categories.pair_indices))
    sorted_categories, category_to_group = categories.take(order), np.empty(len(order), np.int64)
    quantile_groups = sorted_categories.group_by_quantiles(MAX_GROUPS - 1)
    groups, sorted_to_group = sorted_categories.merge_bins(
        np.where(exceeds_limit, quantile_groups, sorted_categories.bins)
    )
    category_to_group[order] = sorted_to_group
    return groups, category_to_group

"""OneR (Holte 1993): a single multiway split on the feature that gives the fewest training errors.

Each branch predicts its majority class. A categorical feature has one branch per category, and missing values
have their own. A numeric feature is discretized either into quantile intervals, or by Holte's method, which
extends an interval until its majority class has a minimum weight.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.learners.base import TreeComponents, TreeLearner
from dasktree.learners.task import Task
from dasktree.stats.array_ops import argmax_with_tolerance
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.function_splitter import FunctionSplitter
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import build_empty_splits, build_splits_from_bins
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array


@dataclass(frozen=True, kw_only=True)
class OneRLearner(TreeLearner):
    """Learns a tree of depth one from the root's histogram."""

    min_samples_leaf: int | float
    n_intervals: int | None
    """The number of quantile intervals, or None for Holte's discretization."""

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        splitter = FunctionSplitter(
            partial(self._find_root_split, task.resolve_weight(self.min_samples_leaf)),
            task.root_init.layout,
            max_features=len(executor.metadata.columns),
            max_depth=1,
            min_split_weight=0,
            min_leaf_weight=0,
        )
        return TreeComponents(splitter)

    def _find_root_split(self, min_majority_weight: float, root: NodeBatch) -> Splits:
        bin_stats = root.get_bin_statistics(root.all_features)
        is_discrete = root.metadata.is_nominal | root.metadata.is_ordinal
        groups = bin_stats.bins  # Adjacent bins with the same group form one branch.
        if self.n_intervals:
            quantile_groups = bin_stats.group_by_quantiles(self.n_intervals)
            groups = np.where(is_discrete[bin_stats.pair_indices], groups, quantile_groups)
        else:
            groups = _merge_intervals(bin_stats, groups, is_discrete, min_majority_weight)
            # A second sweep merges the neighbors that now predict the same class.
            groups = _merge_intervals(bin_stats, groups, is_discrete, 0.0)

        group_statistics, group_indices = bin_stats.merge_bins(groups)
        correct_weights = group_statistics.sum_by_pair(group_statistics.sums.max(axis=0))
        best_feature = argmax_with_tolerance(correct_weights)
        feature_statistics, entries = bin_stats.select_pairs(np.array([best_feature]))
        branches = group_indices[entries] - group_indices[entries[0]]
        if not branches.any():
            return build_empty_splits(root)
        if feature_statistics.bins[0] == 0:  # Missing values are in the first bin, but take the last branch.
            branches = np.where(branches, branches - 1, branches.max())
        return build_splits_from_bins(root, feature_statistics, branches)


def _merge_intervals(
    bin_stats: BinStatistics, groups: Array, is_discrete: Array, min_majority_weight: float
) -> Array:
    """Run one sweep of Holte's discretization over the intervals `groups`. Return each bin's new group."""
    intervals, interval_indices = bin_stats.merge_bins(groups)
    merged_groups, buffer = intervals.bins.copy(), np.empty((len(intervals.sums), 1))
    _sweep_intervals(
        intervals.pair_offsets, intervals.sums, is_discrete, min_majority_weight, buffer, merged_groups
    )
    return merged_groups[interval_indices]


@kernel
def _sweep_intervals(
    pair_offsets: Array,
    counts: Array,
    is_discrete: Array,
    min_majority_weight: float,
    current_counts: Array,
    groups: Array,
) -> None:
    """Merge each numeric feature's intervals from left to right.

    The current interval absorbs the next one if they have the same majority class, or if its own majority
    class has less than `min_majority_weight`. Group 0, the missing values, absorbs nothing.

    pair_offsets : int64 (n_features + 1,), in. Each feature's range of intervals.
    counts : float64 (n_classes, n_intervals), in.
    is_discrete : bool (n_features,), in. These features are skipped.
    current_counts : float64 (n_classes, 1), overwritten.
    groups : int64 (n_intervals,), in and out. Merged intervals receive the same value.
    """
    for feature in range(len(is_discrete)):
        if is_discrete[feature]:
            continue
        for interval in range(pair_offsets[feature], pair_offsets[feature + 1]):
            majority = _find_majority_class(current_counts, 0)
            is_first = interval == pair_offsets[feature] or groups[interval - 1] == 0
            merges = not is_first and (
                majority == _find_majority_class(counts, interval)
                or current_counts[majority, 0] < min_majority_weight
            )
            groups[interval] = groups[interval - 1] if merges else groups[interval]
            for label in range(len(counts)):
                current_counts[label, 0] = counts[label, interval] + (
                    current_counts[label, 0] if merges else 0.0
                )


@helper
def _find_majority_class(counts: Array, interval: int) -> int:
    """Return the first class with the highest weight in counts[:, interval]."""
    best = 0
    for label in range(len(counts)):
        best = label if counts[label, interval] > counts[best, interval] * (1 + TIE_TOLERANCE) else best
    return best

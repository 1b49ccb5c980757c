"""GUIDE's two-level search for a split on an interacting pair of features (Loh 2009).

In an interaction such as XOR, no single split reduces the impurity. So the search evaluates trees of depth 2
that split on one feature and then on the other, in both orders, and keeps only the top split of the best
tree. One pass builds a two-way contingency table of the two features, and the search runs on that.

The `n_statistics` sums of a cell are its row count, its weight (`WEIGHT`) and, from `SUM` on, the weight of
each class. An *entry* is a non-empty bin, and bin 0 holds the missing values.
"""

from typing import NamedTuple, Self

import numpy as np

from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.nodes import Splits
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.contingency import BinGrouping
from dasktree.stats.linear_algebra import eigh, matmul
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk
from dasktree.stats.split_builders import build_splits_from_bins, merge_splits
from dasktree.utils.typing import Array

_MAX_GROUPS = 101  # Percentiles, and the missing values.
_MAX_EXHAUSTIVE_CATEGORIES = 7


class PairTables(NamedTuple):
    """A contingency table for each node, over the grouped values of two features, which are its two axes."""

    bin_statistics: BinStatistics
    """The non-empty bins. Those of one axis belong to the (node, feature) pair 2 * node + axis."""
    groups: Array
    """(n_entries,): each bin's group. An ordered feature's missing values, if it has any, are group 0."""
    sums: Array
    """(n_nodes, n_groups, n_groups or 1, n_statistics). A repeated feature has one group on axis 1."""

    @classmethod
    def from_features(cls, batch: NodeBatch, features: Array, n_groups: int) -> Self:
        """Group the (n_nodes, 2) `features` at quantiles, and sum the rows of each cell in one pass."""
        bin_stats, is_bivariate = batch.get_bin_statistics(features), features[:, 0] != features[:, 1]
        quantile_groups = bin_stats.group_by_quantiles(n_groups - 1, keep_few_bins_separate=True)
        groups = BinGrouping.from_ordered_groups(batch, bin_stats, quantile_groups).encode_groups(n_groups)
        n_second_groups = n_groups if is_bivariate.any() else 1
        # A row's flat cell index is the sum of the offsets of its two bins.
        nodes, axes = np.divmod(bin_stats.pair_indices, 2)
        strides = np.where(axes == 0, n_second_groups, is_bivariate[nodes])
        cell_offsets = np.zeros((len(features), 2, batch.metadata.n_bins[features].max(initial=1)), np.int32)
        cell_offsets[nodes, axes, bin_stats.bins] = groups * strides
        sums = batch.sum_statistics_by_group(
            n_groups * n_second_groups, _compute_cells, features, cell_offsets
        )
        return cls(bin_stats, groups, sums.reshape(len(features), n_groups, n_second_groups, sums.shape[2]))

    def get_entry_slice(self, node: int, axis: int) -> slice:
        """Return the entries of one of a node's two features."""
        return self.bin_statistics.get_pair_slice(2 * node + axis)


def _compute_cells(chunk: RowChunk, features: Array, cell_offsets: Array) -> Array:
    max_n_bins = cell_offsets.shape[2]
    node_offsets = chunk.node_indices * (2 * max_n_bins)  # Flat indices are faster than three index arrays.
    first, second = (
        cell_offsets.take(node_offsets + axis * max_n_bins + chunk.load_bins(features[:, axis]))
        for axis in range(2)
    )
    return (first + second).astype(np.int64)


def find_two_level_splits(batch: NodeBatch, features: Array, min_weight: float) -> Splits:
    """Return the top split of each node's best tree of depth 2 on its two `features`, (n_nodes, 2).

    Every leaf must have `min_weight`. A node without such a tree gets no split.
    """
    parts = []
    for node_slice, sub_batch in batch.iterate_sub_batches(_MAX_GROUPS**2 * batch.layout.n_statistics):
        tables = PairTables.from_features(sub_batch, features[node_slice], _MAX_GROUPS)
        branches, selected_pairs = np.zeros(len(tables.groups), np.int64), []
        for node, is_categorical in enumerate(batch.metadata.is_categorical[features[node_slice]]):
            n_first, n_second = (
                tables.groups[tables.get_entry_slice(node, axis)].max() + 1 for axis in range(2)
            )
            top_split = _find_top_split(tables.sums[node, :n_first, :n_second], is_categorical, min_weight)
            if top_split is None:
                continue
            axis, is_left_group = top_split
            entries = tables.get_entry_slice(node, axis)
            goes_right = ~is_left_group[tables.groups[entries]]
            # A child of only missing values must be the last child.
            isolates_missing = goes_right[tables.bin_statistics.bins[entries] > 0].all()
            branches[entries] = ~goes_right if isolates_missing else goes_right
            selected_pairs.append(2 * node + axis)
        pair_indices = np.array(selected_pairs, np.int64)
        bin_stats, selected_entries = tables.bin_statistics.select_pairs(pair_indices)
        parts.append(
            build_splits_from_bins(sub_batch.take(pair_indices // 2), bin_stats, branches[selected_entries])
        )
    return merge_splits(parts)


def _find_top_split(sums: Array, is_categorical: Array, min_weight: float) -> tuple[int, Array] | None:
    """Return the axis of the best top split and a mask of the groups that go left, or None if there is none.

    `sums` is one node's table, with shape (n_first_groups, n_second_groups, n_statistics).
    """
    # Each table has shape (n_statistics, groups of the top split, groups of the second split).
    tables = sums.transpose(2, 0, 1), sums.transpose(2, 1, 0)
    subsets = [_list_left_subsets(tables[axis], is_categorical[axis]) for axis in range(2)]
    scores = []
    for axis, table in enumerate(tables):
        top_subsets, second_subsets = subsets[axis], subsets[1 - axis]
        left_purities = _compute_best_purities(matmul(top_subsets, table), second_subsets, min_weight)
        right_purities = _compute_best_purities(matmul(1 - top_subsets, table), second_subsets, min_weight)
        scores.append(left_purities + right_purities)
    all_scores = np.concatenate(scores)
    if all_scores.max(initial=-np.inf) == -np.inf:
        return None
    best = int(argmax_with_tolerance(all_scores))
    if best < len(scores[0]):
        return 0, subsets[0][best] > 0
    return 1, subsets[1][best - len(scores[0])] > 0


def _compute_best_purities(children: Array, subsets: Array, min_weight: float) -> Array:
    """Return each child's purity after its best split, or unsplit if that is better.

    The result is -inf for a child whose weight is below `min_weight`. `children` has shape
    (n_statistics, n_children, n_groups), and `subsets` (n_candidates, n_groups).
    """
    unsplit, left, right = children.sum(axis=2), matmul(children, subsets.T), matmul(children, 1 - subsets.T)
    is_valid = np.minimum(left[WEIGHT], right[WEIGHT]) >= min_weight
    best_split = (is_valid * (_compute_purity(left) + _compute_purity(right))).max(axis=1, initial=0)
    return np.where(unsplit[WEIGHT] >= min_weight, np.maximum(best_split, _compute_purity(unsplit)), -np.inf)


def _compute_purity(sums: Array) -> Array:
    """Return weight * (1 - Gini impurity), given sums of shape (n_statistics, ...)."""
    return safe_divide((sums[SUM:] ** 2).sum(axis=0), sums[WEIGHT])


def _list_left_subsets(table: Array, is_categorical: bool) -> Array:
    """Return the candidate splits of a table's first feature, as (n_candidates, n_groups) with 1 for left."""
    n_groups = table.shape[1]
    if is_categorical and n_groups <= _MAX_EXHAUSTIVE_CATEGORIES:
        bitmasks = np.arange(1, 2 ** (n_groups - 1))[:, None]
        return (bitmasks >> np.arange(n_groups) & 1).astype(np.float64)
    ranks = _rank_categories(table) if is_categorical else np.arange(n_groups)
    return (ranks <= np.arange(n_groups - 1)[:, None]).astype(np.float64)


def _rank_categories(table: Array) -> Array:
    """Order categories along the main direction in which their classes differ, given the other feature.

    That is the leading singular vector of the residual class counts within the other feature's groups.
    """
    weights, class_weights = table[WEIGHT], table[SUM:]
    expected = weights * safe_divide(class_weights.sum(axis=1, keepdims=True), weights.sum(axis=0))
    residuals = safe_divide(class_weights - expected, np.sqrt(weights.sum(axis=1, keepdims=True)))
    residuals = residuals.swapaxes(0, 1).reshape(len(weights), -1)
    scores = eigh(matmul(residuals, residuals.T)[None])[1][0, :, -1]
    scores *= np.sign(scores[np.abs(scores).round(9).argmax()])
    return scores.round(9).argsort(kind="stable").argsort()

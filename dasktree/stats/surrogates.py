"""Surrogate splits, which route a row whose value for a binary split's primary feature is missing.

A surrogate is a split on another feature that predicts the child chosen by the primary split. To find one,
the rows are relabeled with that child, and an ordinary split search runs on the relabeled histograms. CART
and CTree differ in how they score the features, and share the rest, which is in this module.

An entry of a `BinStatistics` is one non-empty bin of a (node, feature) pair. A key is the order-preserving
int64 encoding of a value, or the code of a category.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import LEFT, TIE_TOLERANCE
from dasktree.model.column_types import ColumnType
from dasktree.model.node_types import ALL_BRANCHES, Surrogate, UnivariateTest
from dasktree.model.predictors.compiled_splits import compile_splits
from dasktree.model.sort_keys import MAX_KEY
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch, RowLabeler
from dasktree.stats.split_builders import (
    THRESHOLD_MIDPOINT,
    attach_split_info,
    compute_row_branches,
    compute_threshold_keys,
    get_node_indices,
)
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

THRESHOLD_MIDPOINT_EXCLUSIVE = -1
"""A threshold rule like THRESHOLD_MIDPOINT, but a dataset value equal to it goes right, as in rpart."""


def relabel_by_child(batch: NodeBatch, splits: Splits) -> NodeBatch:
    """Return a batch of the split nodes in which a row's class is its child, 0 or 1.

    Rows in which the split's feature is missing are excluded.
    """
    # The branch ALL_BRANCHES is negative, and a negative label excludes the row.
    splits = splits._replace(missing_branch=np.full(len(splits.node_id), ALL_BRANCHES))
    compute_labels = partial(compute_row_branches, compile_splits(splits, batch.metadata.is_categorical))
    labeler = RowLabeler(compute_labels, np.arange(len(splits.node_id)))
    return batch.take(get_node_indices(batch, splits)).relabel(2, labeler)


def choose_majority_side(weights: Array, tie_sides: Array) -> Array:
    """Return 0 or 1 for the larger of `weights[0]` and `weights[1]`, or `tie_sides` where they are equal."""
    left, right = weights
    return np.where(np.abs(left - right) <= TIE_TOLERANCE * left, tie_sides, right > left).astype(np.int64)


def attach_surrogates(
    batch: NodeBatch,
    splits: Splits,
    by_child: NodeBatch,
    scores: Array,
    max_surrogates: int,
    assign_sides: Callable[[NodeBatch, BinStatistics], Array],
    threshold_rule: int = THRESHOLD_MIDPOINT,
) -> Splits:
    """Give each split surrogates on its highest-scoring features, and send other rows to the larger child.

    `by_child` is the result of `relabel_by_child`. `scores` has shape (n_splits, n_features), with -inf for a
    feature that must not be used. `assign_sides(candidates, bin_stats)` returns LEFT or RIGHT for each entry,
    where `candidates` repeats a node of `by_child` once for each of its surrogates.
    """
    scores = scores.astype(np.float32)  # Scores that differ only by rounding error must tie.
    scores[np.arange(len(by_child)), splits.feature] = -np.inf
    ranked_features = (-scores).argsort(axis=1, kind="stable")[:, :max_surrogates]
    split_indices, ranks = np.nonzero(np.take_along_axis(scores, ranked_features, axis=1) > -np.inf)
    features, candidates = ranked_features[split_indices, ranks], by_child.take(split_indices)
    bin_stats = candidates.get_bin_statistics(features).non_missing
    sides = assign_sides(candidates, bin_stats).astype(np.int64)

    # A surrogate is reversed if its left side predicts the right child.
    child_weights = bin_stats.sums
    direct, opposite = bin_stats.sum_by_pair(np.where(sides == LEFT, child_weights, child_weights[::-1]))
    agreeing_weight, is_reversed = np.maximum(direct, opposite), (opposite > direct).astype(np.int64)
    total_weight = candidates.nodes.sums[:, WEIGHT]
    majority_weight = candidates.nodes.sums[:, SUM:].max(axis=1, initial=0)
    agreement = safe_divide(agreeing_weight, total_weight)
    adjusted_agreement = safe_divide(
        np.maximum(agreeing_weight - majority_weight, 0), total_weight - majority_weight
    )

    # The next value above the left side may belong to a row that `by_child` excludes.
    all_bins = batch.take(get_node_indices(batch, splits)[split_indices]).get_bin_statistics(features)
    thresholds = compute_thresholds_after(
        batch.metadata, bin_stats.take(sides == LEFT), all_bins, threshold_rule
    )

    surrogates: list[list[Surrogate]] = [[] for _ in splits.node_id]
    for pair, (split_index, feature) in enumerate(
        zip(split_indices.tolist(), features.tolist(), strict=True)
    ):
        if batch.metadata.is_categorical[feature]:
            entries = bin_stats.get_pair_slice(pair)
            # Category c is in bin c + 1.
            keys, branches = bin_stats.bins[entries] - 1, sides[entries]
        else:
            keys, branches = np.array([thresholds[pair], MAX_KEY]), np.arange(2)
        test = UnivariateTest(feature, keys, branches ^ is_reversed[pair])
        surrogates[split_index].append(
            Surrogate(test, float(agreement[pair]), float(adjusted_agreement[pair]))
        )
    larger_child = by_child.nodes.sums[:, SUM:].astype(np.float32).argmax(axis=1)
    splits = splits._replace(missing_branch=larger_child)
    return attach_split_info(splits, surrogates=list(map(tuple, surrogates)))


def compute_thresholds_after(
    metadata: DatasetMetadata, left_bins: BinStatistics, all_bins: BinStatistics, threshold_rule: int
) -> Array:
    """Return each pair's threshold key between its last bin in `left_bins` and the next one in `all_bins`.

    A categorical feature gets MAX_KEY.
    """
    n_pairs, is_ordered = len(left_bins.features), ~metadata.is_categorical[left_bins.features]
    last_left, first_right = np.zeros(n_pairs, np.int64), np.full(n_pairs, metadata.max_n_bins)
    np.maximum.at(last_left, left_bins.pair_indices, left_bins.bins)
    is_right = all_bins.bins > last_left[all_bins.pair_indices]
    np.minimum.at(first_right, all_bins.pair_indices[is_right], all_bins.bins[is_right])
    features = left_bins.features[is_ordered]
    last_left, first_right = last_left[is_ordered], first_right[is_ordered]

    if threshold_rule == THRESHOLD_MIDPOINT_EXCLUSIVE:
        keys = compute_threshold_keys(metadata, features, last_left, first_right, THRESHOLD_MIDPOINT)
        # rpart predicts an ordinal category at the midpoint as left, so those thresholds stay unchanged.
        is_ordinal = np.array([column.type is ColumnType.ORDINAL for column in metadata.columns])[features]
        first_right = np.where(is_ordinal, last_left, first_right)
        offsets, is_float = metadata.bin_offsets[features], metadata.is_float[features]
        _exclude_midpoints(
            offsets + last_left, offsets + first_right, is_float, metadata.bin_min, metadata.bin_max, keys
        )
    else:
        keys = compute_threshold_keys(metadata, features, last_left, first_right, threshold_rule)
    thresholds = np.full(n_pairs, MAX_KEY)
    thresholds[is_ordered] = keys
    return thresholds


@kernel
def _exclude_midpoints(
    left_bins: Array, right_bins: Array, is_float: Array, bin_min: Array, bin_max: Array, keys: Array
) -> None:
    """Lower by one each midpoint key that equals the minimum of a bin between its left and right bins.

    left_bins, right_bins : int64 (n_thresholds,), in. Global bins.
    is_float : bool (n_thresholds,), in.
    bin_min, bin_max : int64 (n_global_bins,), in. The smallest and largest sort key in each bin.
    keys : int64 (n_thresholds,), in and out.
    """
    for index in range(len(keys)):
        left, right = left_bins[index], right_bins[index]
        # An integer midpoint that was rounded down already lies below the true midpoint.
        is_exact = is_float[index] or keys[index] - bin_max[left] == bin_min[right] - keys[index]
        for middle_bin in range(left + 1, right):
            if is_exact and bin_min[middle_bin] == keys[index]:
                keys[index] -= 1

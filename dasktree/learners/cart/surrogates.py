"""CART's surrogate splits, which are ranked by their agreement with the primary split, as in rpart.

Agreement is the weight of the rows that a surrogate sends to the same child as the primary split. Finding the
surrogates of one depth takes one pass, which builds histograms whose two classes are the children.

In a batch named `by_child`, each row's class is the child that the primary split sends it to. An *entry* of a
`BinStatistics` is one non-empty bin of one (node, feature) *pair*, and bin 0 holds the missing values.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from dasktree.engine.criteria import THETA, Criterion, SplitLimits
from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT, make_label_layout
from dasktree.engine.histogram_pool import make_histogram_getter
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk
from dasktree.stats.surrogates import (
    THRESHOLD_MIDPOINT_EXCLUSIVE,
    attach_surrogates,
    choose_majority_side,
    relabel_by_child,
)
from dasktree.utils.typing import Array

_MIN_ROWS_PER_SIDE = 2


def is_left_mean_higher(left_sums: Array, right_sums: Array) -> Array:
    """Compare two children by their mean target or mean class index, which is how rpart orders them.

    Both arguments have shape (n_splits, n_statistics). Equal means give True.
    """
    n_outputs = left_sums.shape[1] - SUM
    class_indices = np.arange(n_outputs) if n_outputs > 1 else 1
    left_means, right_means = (
        safe_divide((sums[:, SUM:] * class_indices).sum(axis=1), sums[:, WEIGHT])
        for sums in (left_sums, right_sums)
    )
    return left_means >= right_means


def add_cart_surrogates(batch: NodeBatch, splits: Splits, max_surrogates: int, counts_rows: bool) -> Splits:
    """Attach the surrogates that agree best, if they agree more than always choosing the larger child.

    A surrogate must send at least two rows to each side. If `counts_rows` is false, weights are frequencies,
    so one row of weight 2 suffices.
    """
    by_child = unweighted = relabel_by_child(batch, splits)
    weight_range, weight_per_row = batch.metadata.weight_range, 1.0
    if weight_range is not None and counts_rows:
        by_child, unweighted = _add_row_counts(by_child)
    elif weight_range is not None:
        weight_per_row = min(weight_range[0], 1.0)
    # The gain under THETA is the weight that a split classifies correctly, beyond the majority class's.
    limits = SplitLimits(min_rows=_MIN_ROWS_PER_SIDE * weight_per_row * (1 - TIE_TOLERANCE))
    criterion = Criterion(THETA, limits, skips_missing=True)
    agreements, node_sums = _compute_agreements(by_child, unweighted, criterion), by_child.nodes.sums
    improvements = agreements - node_sums[:, SUM:].max(axis=1, keepdims=True)
    scores = np.where(improvements > TIE_TOLERANCE * node_sums[:, WEIGHT, None], agreements, -np.inf)
    tie_sides = ~is_left_mean_higher(splits.child_sums[::2], splits.child_sums[1::2])
    assign_sides = partial(_assign_sides, criterion, by_child.nodes.node_id, tie_sides)
    splits = attach_surrogates(
        batch, splits, by_child, scores, max_surrogates, assign_sides, THRESHOLD_MIDPOINT_EXCLUSIVE
    )
    return splits._replace(missing_branch=choose_majority_side(node_sums[:, SUM:].T, tie_sides))


def _add_row_counts(by_child: NodeBatch) -> tuple[NodeBatch, NodeBatch]:
    """Count rows in one more pass, because relabeled histograms hold only weights.

    Return a batch whose COUNT statistic is the true row count, and one in which every row has weight 1.
    """
    metadata, nodes = by_child.metadata, np.arange(len(by_child))
    ((_, view),) = by_child.iterate_histograms(nodes, np.zeros_like(nodes))
    row_counts = by_child.aggregate_rows(view.histograms.shape[1:], _accumulate_row_counts)

    # Append the two children's counts as channels 2 and 3, and decode COUNT from those.
    fields = by_child.layout.histogram_fields.copy()
    is_count = fields["statistic_index"] == COUNT
    fields["channel"][is_count] += 2
    fields["unit"][is_count] = 1.0
    layout = replace(by_child.layout, histogram_fields=fields)
    getter = make_histogram_getter(
        metadata, layout, np.concatenate([view.histograms, row_counts], axis=1), nodes
    )

    unweighted_layout = make_label_layout(2, 1.0)
    unweighted_getter = make_histogram_getter(metadata, unweighted_layout, row_counts, nodes)
    return (
        replace(by_child, layout=layout, histogram_getter=getter),
        replace(by_child, layout=unweighted_layout, histogram_getter=unweighted_getter),
    )


def _accumulate_row_counts(chunk: RowChunk, histograms: Array) -> None:
    chunk.add_to_histograms(chunk.weights >= 1, histograms)  # The weights are in fixed-point units.


def _compute_agreements(by_child: NodeBatch, unweighted: NodeBatch, criterion: Criterion) -> Array:
    """Return the (n_nodes, n_features) agreement of each feature's best surrogate, or 0 if none is valid."""
    is_categorical, features = by_child.metadata.is_categorical, by_child.all_features
    agreements = np.zeros(features.shape)

    # Each category goes to its majority child. Here rpart requires two rows that disagree, not two per side.
    categories = category_rows = by_child.get_bin_statistics(features[:, is_categorical]).non_missing
    if unweighted is not by_child:
        category_rows = unweighted.get_bin_statistics(features[:, is_categorical]).non_missing
    n_disagreeing = categories.sum_by_pair(np.choose(categories.sums.argmin(axis=0), category_rows.sums))
    by_pair = categories.sum_by_pair(categories.sums.max(axis=0)) * (
        n_disagreeing >= criterion.limits.min_rows
    )
    agreements[:, is_categorical] = by_pair.reshape(len(by_child), -1)

    ordered = features[:, ~is_categorical]
    gains = by_child.find_best_gains(criterion, ordered)
    non_missing_weights = by_child.nodes.sums[:, None, SUM:] - by_child.get_missing_sums(ordered)[:, :, SUM:]
    agreements[:, ~is_categorical] = (gains + non_missing_weights.max(axis=2)) * (gains > 0)
    return agreements


def _assign_sides(
    criterion: Criterion, node_ids: Array, tie_sides: Array, candidates: NodeBatch, bin_stats: BinStatistics
) -> Array:
    """Return each entry's side. `tie_sides` has the side that each of `node_ids` prefers in a tie.

    A category takes the child with most of its weight or, in a tie, the child with most weight overall.
    """
    is_ordered, pairs = ~candidates.metadata.is_categorical[bin_stats.features], bin_stats.pair_indices
    bin_sides = np.zeros((len(candidates), candidates.metadata.max_n_bins), np.int8)
    bin_sides[is_ordered] = candidates.take(is_ordered).find_best_bin_sides(
        criterion, bin_stats.features[is_ordered]
    )
    candidate_tie_sides = tie_sides[node_ids.searchsorted(candidates.nodes.node_id)]
    majority_sides = choose_majority_side(bin_stats.sum_by_pair(bin_stats.sums), candidate_tie_sides)
    category_sides = choose_majority_side(bin_stats.sums, majority_sides[pairs])
    return np.where(is_ordered[pairs], bin_sides[pairs, bin_stats.bins], category_sides)

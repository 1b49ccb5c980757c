"""Information gain and split information of each feature's best split, for ID3 and C4.5.

A nominal feature has one branch per category, and any other feature has a binary threshold. Both measures are
in bits per unit of the node's weight. Rows with a missing value add nothing to the gain, and count as one
more branch in the split information.

The kernels work with *weighted entropies*: for weights w[i] with the total W, W times their entropy is
xlogx(W) - sum(xlogx(w[i])), where xlogx(x) = x * log2(x).

An *entry* of a `BinStatistics` is one non-empty bin of one (node, feature) *pair*, and bin 0 holds the
missing values. A weight is *known* if the feature is not missing in its rows.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.scalar_math import log2
from dasktree.stats.node_batch import NodeBatch
from dasktree.utils.jit import helper, kernel, signed, unsigned
from dasktree.utils.typing import Array

WEKA_TOLERANCE = 1e-6
"""The absolute tolerance of Weka's J48 in comparing gains and weights. Using it reproduces J48's ties."""
# On each side of a threshold, C4.5 requires this fraction of the mean weight per class, up to the limit.
_MIN_SIDE_FRACTION = 0.1
_MIN_SIDE_WEIGHT_LIMIT = 25.0


class SplitScores(NamedTuple):
    """The best split of each node on each feature. Every field has the shape (n_nodes, n_features)."""

    gain: Array
    """The information gain, or -inf if the feature has no admissible split."""
    split_information: Array
    """The entropy of the branches' weights, which is the denominator of the gain ratio."""
    last_left_bin: Array
    """For an ordered feature, the highest bin of the left child."""


def score_splits(batch: NodeBatch, min_leaf_weight: float, uses_c45_rules: bool) -> SplitScores:
    """Score the best split of every node on every feature. Two children must have `min_leaf_weight`.

    `uses_c45_rules` adds C4.5's rules for thresholds: a minimum weight on each side that grows with the node,
    and a penalty of log2(number of admissible thresholds) bits.
    """
    bin_stats = batch.get_bin_statistics(batch.all_features)
    scores, buffer = np.empty((3, len(bin_stats.features))), np.empty((2, batch.n_labels))
    _score_pairs(
        bin_stats.pair_offsets,
        bin_stats.bins,
        bin_stats.sums,
        batch.metadata.is_nominal[bin_stats.features],
        min_leaf_weight,
        uses_c45_rules,
        _tabulate_xlogx(),
        buffer,
        scores,
    )
    gain, split_information, last_left_bin = scores.reshape(3, len(batch), len(batch.metadata.columns))
    return SplitScores(gain, split_information, last_left_bin.astype(np.int64))


@cache
def _tabulate_xlogx() -> Array:
    """Return x * log2(x) for the small integers, which are the most frequent weights."""
    counts = np.arange(4096.0)
    return counts * array_math.log2(np.maximum(counts, 1))


@helper
def _xlogx(weight: float, lookup: Array) -> float:
    """Return weight * log2(weight), from `lookup` if it has that entry."""
    if weight < len(lookup) and weight == signed(weight) and weight >= 0.0:
        return lookup[unsigned(signed(weight))]
    return weight * log2(weight) if weight > 0.0 else 0.0


@kernel
def _score_pairs(
    pair_offsets: Array,
    bins: Array,
    counts: Array,
    is_nominal: Array,
    min_leaf_weight: float,
    uses_c45_rules: bool,
    lookup: Array,
    buffer: Array,
    scores: Array,
) -> None:
    """Score the best split of each (node, feature) pair, from the class weights of its non-empty bins.

    pair_offsets : int64 (n_pairs + 1,), in. Each pair's range of entries in `bins` and `counts`.
    bins : integer (n_entries,), in. Ascending within a pair. Bin 0 holds the missing values.
    counts : float64 (n_classes, n_entries), in.
    is_nominal : bool (n_pairs,), in.
    lookup : float64, in. The result of `_tabulate_xlogx`.
    buffer : float64 (2, n_classes), overwritten.
    scores : float64 (3, n_pairs), out. The fields of `SplitScores`.
    """
    class_totals = buffer[0]
    for pair in range(len(is_nominal)):
        start, stop = pair_offsets[pair], pair_offsets[pair + 1]
        first = start + (start < stop and bins[start] == 0)  # The first entry that is not missing.
        known_weight = missing_weight = node_entropy = 0.0
        for label in range(len(counts)):
            class_totals[label] = counts[label, first:stop].sum()
            missing_weight += counts[label, start:first].sum()
            known_weight += class_totals[label]
            node_entropy -= _xlogx(class_totals[label], lookup)
        node_entropy += _xlogx(known_weight, lookup)
        node_weight, last_left = known_weight + missing_weight, first
        if is_nominal[pair]:
            child_entropy, size_terms = _score_multiway_split(counts, first, stop, min_leaf_weight, lookup)
            gain = max(node_entropy - child_entropy, 0.0) / node_weight if child_entropy < np.inf else -np.inf
        else:
            scaled_minimum = _MIN_SIDE_FRACTION * known_weight / len(counts)
            min_side_weight = (
                min(scaled_minimum, _MIN_SIDE_WEIGHT_LIMIT)
                if uses_c45_rules and scaled_minimum > min_leaf_weight + WEKA_TOLERANCE
                else min_leaf_weight
            )
            tolerance = node_weight * (WEKA_TOLERANCE if uses_c45_rules else 1e-12)
            child_entropy, size_terms, last_left, n_thresholds = _find_best_threshold(
                counts, first, stop, min_side_weight, tolerance, lookup, buffer
            )
            gain = (node_entropy - child_entropy) / node_weight if n_thresholds else -np.inf
            if uses_c45_rules and n_thresholds:
                gain -= log2(n_thresholds) / node_weight
                gain = gain if gain > WEKA_TOLERANCE else -np.inf
        scores[0, pair], scores[2, pair] = gain, bins[last_left] if last_left < stop else 0
        scores[1, pair] = (
            _xlogx(node_weight, lookup) - size_terms - _xlogx(missing_weight, lookup)
        ) / node_weight


@helper
def _score_multiway_split(
    counts: Array, first: int, stop: int, min_leaf_weight: float, lookup: Array
) -> tuple[float, float]:
    """Score the split that has one child for each entry in counts[:, first:stop].

    Return the children's total weighted entropy, and the sum of xlogx of their weights. The entropy is
    infinite unless at least two children have `min_leaf_weight`.
    """
    class_terms, size_terms, n_large_children = 0.0, 0.0, 0
    for entry in range(first, stop):
        child_weight = 0.0
        for label in range(len(counts)):
            child_weight += counts[label, entry]
            class_terms -= _xlogx(counts[label, entry], lookup)
        size_terms += _xlogx(child_weight, lookup)
        n_large_children += child_weight > min_leaf_weight - WEKA_TOLERANCE
    return class_terms + size_terms if n_large_children > 1 else np.inf, size_terms


@helper
def _find_best_threshold(
    counts: Array,
    first: int,
    stop: int,
    min_side_weight: float,
    tolerance: float,
    lookup: Array,
    buffer: Array,
) -> tuple[float, float, int, int]:
    """Find the binary split of counts[:, first:stop] with the lowest weighted entropy.

    Return that entropy, the sum of xlogx of the children's weights, the left child's last entry, and the
    number of admissible thresholds. buffer[0] must hold the class totals, and buffer[1] is overwritten.
    """
    class_totals, left_counts = buffer[0], buffer[1]
    left_counts[:] = 0.0
    best_entropy, best_size_terms, last_left, n_thresholds = np.inf, 0.0, first, 0
    left_weight, weight = 0.0, class_totals.sum()
    for entry in range(first, stop - 1):
        for label in range(len(counts)):
            left_counts[label] += counts[label, unsigned(entry)]
            left_weight += counts[label, unsigned(entry)]
        if min(left_weight, weight - left_weight) > min_side_weight - WEKA_TOLERANCE:
            entropy = size_terms = _xlogx(left_weight, lookup) + _xlogx(weight - left_weight, lookup)
            for label in range(len(counts)):
                right_count = class_totals[label] - left_counts[label]
                entropy -= _xlogx(left_counts[label], lookup) + _xlogx(right_count, lookup)
            n_thresholds += 1
            if entropy < best_entropy - tolerance:
                best_entropy, best_size_terms, last_left = entropy, size_terms, entry
    return best_entropy, best_size_terms, last_left, n_thresholds

"""Enumerates the conditions that can extend a rule, from the class weights in each feature's bins."""

from typing import NamedTuple

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.model.node_types import Condition
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.split_builders import compute_threshold_keys
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array


class CandidateConditions(NamedTuple):
    """All conditions that cover some, but not all, of a node's rows. A missing value satisfies none of them.

    Each non-empty bin yields up to two. For an ordered feature they are `x <= threshold` and `x > threshold`,
    with the threshold just after the bin. For a categorical feature, the only one is `x == category`.
    """

    bin_statistics: BinStatistics
    positive_weights: Array
    """(n_bins, 2): the weight of the covered rows of the positive class. Zero where there is no condition."""
    covered_weights: Array
    """(n_bins, 2): the weight of all covered rows. Zero where there is no condition."""

    @classmethod
    def from_bin_statistics(
        cls, metadata: DatasetMetadata, bin_stats: BinStatistics, positive_class: int
    ) -> CandidateConditions:
        """Enumerate the conditions from one node's statistics for all features."""
        node_weights = bin_stats.sum_by_pair(bin_stats.weights)
        bin_stats = bin_stats.non_missing
        features = bin_stats.pair_indices  # With a single node, a pair's index is its feature.
        is_category = metadata.is_categorical[features]
        # In the following arrays, the first axis selects the positive weight or the total weight.
        bin_weights = np.stack([bin_stats.sums[positive_class], bin_stats.weights])
        left_weights, right_weights = np.empty((2, *bin_weights.shape))
        _sum_both_sides(bin_stats.pair_offsets, bin_weights, left_weights, right_weights)
        has_threshold = right_weights[1] > 0
        weights = np.stack(
            [np.where(is_category, bin_weights, left_weights * has_threshold), right_weights * ~is_category],
            axis=2,
        )
        excludes_rows = weights[1] < node_weights[features, None] * (1 - 1e-12)
        is_valid = excludes_rows & ~mark_pooled_bins(metadata, bin_stats)[:, None]
        positive_weights, covered_weights = weights * is_valid
        return cls(bin_stats, positive_weights, covered_weights)

    def build_condition(self, metadata: DatasetMetadata, flat_index: int) -> Condition:
        """Return the condition at `flat_index` of the flattened (n_bins, 2) arrays."""
        entry, is_right_side = divmod(flat_index, 2)
        feature, bins = int(self.bin_statistics.pair_indices[entry]), self.bin_statistics.bins
        if metadata.is_categorical[feature]:
            return Condition(feature, categories=bins[entry : entry + 1] - 1)  # Category c is in bin c + 1.
        threshold = find_threshold_between(metadata, feature, bins[entry], bins[entry + 1])
        return Condition(feature, low=threshold) if is_right_side else Condition(feature, high=threshold)


def mark_pooled_bins(metadata: DatasetMetadata, bin_stats: BinStatistics) -> Array:
    """Mark each categorical feature's last bin, which pools rare categories that no condition can name."""
    features = bin_stats.features[bin_stats.pair_indices]
    return metadata.is_categorical[features] & (bin_stats.bins == metadata.n_bins[features] - 1)


def find_threshold_between(metadata: DatasetMetadata, feature: int, left_bin: int, right_bin: int) -> int:
    """Return a threshold midway between two bins of an ordered feature, as a sort key.

    The threshold never falls inside one of the bins in between. Those are empty in the current node, but a
    rule is also evaluated on other rows, for which only the bin is known.
    """
    (threshold,) = compute_threshold_keys(
        metadata, np.array([feature]), np.array([left_bin]), np.array([right_bin])
    ).tolist()
    feature_bins = metadata.get_bin_slice(feature)
    bin_min, bin_max = metadata.bin_min[feature_bins], metadata.bin_max[feature_bins]
    next_bin = left_bin + int(bin_max[left_bin:right_bin].searchsorted(threshold, side="right"))
    if left_bin < next_bin < right_bin and bin_min[next_bin] <= threshold:
        return find_threshold_between(metadata, feature, next_bin - 1, next_bin)
    return threshold


@kernel
def _sum_both_sides(pair_offsets: Array, values: Array, left_sums: Array, right_sums: Array) -> None:
    """Compute, within each feature, the sum of the values up to each entry and the sum of those after it.

    pair_offsets : int64 (n_features + 1,), in. Each feature's range of entries.
    values : float64 (n_statistics, n_entries), in.
    left_sums, right_sums : float64 (n_statistics, n_entries), out.
    """
    for statistic in range(len(values)):
        for pair in range(len(pair_offsets) - 1):
            left_sum = right_sum = 0.0
            for entry in range(pair_offsets[pair], pair_offsets[pair + 1]):
                mirrored = pair_offsets[pair + 1] - 1 - (entry - pair_offsets[pair])
                left_sum += values[statistic, entry]
                left_sums[statistic, entry], right_sums[statistic, mirrored] = left_sum, right_sum
                right_sum += values[statistic, mirrored]

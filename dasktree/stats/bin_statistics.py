"""The histograms of (node, feature) pairs in sparse form, and methods that group their bins.

Only non-empty bins are stored, one *entry* each, in a layout like a CSR matrix whose rows are the pairs. So
array code can process all nodes and features at once, whatever their bin counts.
A global bin is an index into the concatenated bins of all features.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.histogram_pool import HistogramView
from dasktree.engine.split_search import list_nonempty_bins
from dasktree.stats.array_ops import sum_by_group
from dasktree.utils.jit import kernel, signed, unsigned
from dasktree.utils.typing import Array

_QUANTILE_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class BinStatistics:
    """The non-empty bins of some (node, feature) pairs, sorted by pair and then by bin."""

    features: Array
    """(n_pairs,): each pair's feature."""
    pair_indices: Array
    """(n_entries,): each entry's pair."""
    bins: Array
    """(n_entries,): each entry's bin. Bin 0 holds the missing values, and category c is in bin c + 1."""
    statistics: Array
    """(n_statistics, n_entries): the row count, the weight, and then the class weights or the target sum."""

    @classmethod
    def from_histograms(
        cls,
        metadata: DatasetMetadata,
        features: Array,
        views: Iterable[tuple[Array | slice, HistogramView]],
        n_statistics: int,
    ) -> Self:
        """Decode the non-empty bins of `views`, each of which comes with the indices of its pairs."""
        parts = []
        for selection, view in views if len(features) else ():
            n_bins = metadata.n_bins[features[selection]]
            pairs = np.arange(len(features))[selection]
            entries = np.empty((2 + view.layout.n_channels, n_bins.sum() + 1), np.int64)
            n_entries = _gather_entries(view.histograms, view.slots, view.bin_offsets, n_bins, pairs, entries)
            statistics = np.ascontiguousarray(view.layout.decode(entries[2:, :n_entries].T).T)
            parts.append((entries[0, :n_entries], entries[1, :n_entries], statistics))
        if not parts:
            return cls(features, np.empty(0, np.int64), np.empty(0, np.int64), np.empty((n_statistics, 0)))
        if len(parts) == 1:
            return cls(features, *parts[0])
        combined = cls(features, *(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))
        if (np.diff(combined.pair_indices) < 0).any():
            return combined.take(combined.pair_indices.argsort(kind="stable"))
        return combined

    @property
    def weights(self) -> Array:
        """(n_entries,): each entry's weight."""
        return self.statistics[WEIGHT]

    @property
    def sums(self) -> Array:
        """(n_classes, n_entries): the weight of each class. In regression, (1, n_entries): the target sum."""
        return self.statistics[SUM:]

    @cached_property
    def pair_offsets(self) -> Array:
        """(n_pairs + 1,): the index of each pair's first entry, followed by n_entries."""
        return self.pair_indices.searchsorted(np.arange(len(self.features) + 1))

    @property
    def n_entries_per_pair(self) -> Array:
        """(n_pairs,): each pair's number of non-empty bins."""
        return np.diff(self.pair_offsets)

    @property
    def non_missing(self) -> Self:
        """The same pairs without the entries of missing values."""
        return self if self.bins.all() else self.take(np.flatnonzero(self.bins))

    def take(self, selection: Array) -> Self:
        """Keep the entries selected by a Boolean mask or by indices. All pairs remain, even empty ones."""
        entries = np.flatnonzero(selection) if selection.dtype == bool else selection
        statistics = self.statistics.take(entries, axis=1)
        return type(self)(self.features, self.pair_indices[entries], self.bins[entries], statistics)

    def select_pairs(self, pairs: Array) -> tuple[Self, Array]:
        """Keep only `pairs`, which must be ascending. Also return the indices of the entries kept."""
        new_indices = np.full(len(self.features), -1)
        new_indices[pairs] = np.arange(len(pairs))
        entries = np.flatnonzero(new_indices[self.pair_indices] >= 0)
        kept = self.take(entries)
        return replace(
            kept, features=self.features[pairs], pair_indices=new_indices[kept.pair_indices]
        ), entries

    def get_pair_slice(self, pair: int) -> slice:
        """Return the slice of one pair's entries."""
        return slice(self.pair_offsets[pair], self.pair_offsets[pair + 1])

    def get_global_bins(self, metadata: DatasetMetadata) -> Array:
        """Return each entry's index among the bins of all features."""
        return metadata.bin_offsets[self.features][self.pair_indices] + self.bins

    def get_midpoints(self, metadata: DatasetMetadata) -> Array:
        """Return the feature value at the midpoint of each entry's bin."""
        return metadata.bin_midpoints[self.get_global_bins(metadata)]

    def get_categorical_mask(self, metadata: DatasetMetadata) -> Array:
        """Return whether each entry's feature is categorical."""
        return metadata.is_categorical[self.features][self.pair_indices]

    def sum_by_pair(self, values: Array) -> Array:
        """Sum `values`, of shape (..., n_entries), by pair. The result has shape (..., n_pairs)."""
        return sum_by_group(self.pair_indices, values, len(self.features))

    def find_modes(self) -> Array:
        """Return the index of each pair's first entry of maximum weight.

        A pair without entries gets another pair's. If no pair has any, the result is empty.
        """
        # In float32, weights that differ only by rounding error tie.
        order = np.lexsort((-self.weights.astype(np.float32), self.pair_indices))
        return order[self.pair_offsets[:-1].clip(max=len(order) - 1)] if len(order) else order

    def merge_bins(self, groups: Array) -> tuple[Self, Array]:
        """Merge a pair's adjacent entries that have equal `groups` into one, whose bin is the group.

        Also return the index of the merged entry for each original entry.
        """
        starts_group = np.ones(len(groups), bool)
        starts_group[1:] = (groups[1:] != groups[:-1]) | (self.pair_indices[1:] != self.pair_indices[:-1])
        merged_indices, first_entries = starts_group.cumsum() - 1, np.flatnonzero(starts_group)
        statistics = sum_by_group(merged_indices, self.statistics, len(first_entries))
        merged = type(self)(
            self.features, self.pair_indices[first_entries], groups[first_entries], statistics
        )
        return merged, merged_indices

    def group_by_quantiles(self, n_groups: int, keep_few_bins_separate: bool = False) -> Array:
        """Return each entry's quantile interval within its pair, from 1 to `n_groups`, or 0 if missing.

        A value that equals a quantile is in the interval below it. With `keep_few_bins_separate`, a pair
        with at most `n_groups` non-missing entries gets a group for each.
        """
        groups = np.empty(len(self.bins), np.int64)
        _assign_quantile_groups(
            self.pair_offsets, self.bins, self.weights, n_groups, keep_few_bins_separate, groups
        )
        return groups

    def group_by_thresholds(self, metadata: DatasetMetadata, thresholds: Array) -> Array:
        """Return 1 plus the number of thresholds below each entry's bin midpoint, or 0 if it is missing.

        `thresholds` has shape (n_pairs, n_thresholds).
        """
        groups = np.empty(len(self.bins), np.int64)
        bin_offsets = metadata.bin_offsets[self.features]
        _assign_threshold_groups(
            self.pair_indices, bin_offsets, self.bins, metadata.bin_midpoints, thresholds, groups
        )
        return groups


def replace_bin_weights(bin_stats: BinStatistics, weights: Array) -> BinStatistics:
    """Return a copy with other entry weights, typically those before priors and costs were applied."""
    statistics = bin_stats.statistics.copy()
    statistics[WEIGHT] = weights
    return replace(bin_stats, statistics=statistics)


@kernel
def _gather_entries(
    histograms: Array, slots: Array, bin_offsets: Array, n_bins: Array, pairs: Array, entries: Array
) -> int:
    """Copy the non-empty bins of some pairs, and return their number.

    histograms : int64 (n_slots, n_channels, n_global_bins), in.
    slots, bin_offsets, n_bins, pairs : int64 (n_pairs,), in. Each pair's histogram, the index of its first
        bin there, its number of bins, and its pair index.
    entries : int64 (2 + n_channels, n_bins.sum() + 1), out. The rows are the pair, the bin and the channels.
    """
    n_entries = 0
    for pair in range(len(slots)):
        histogram, bins = histograms[slots[pair]], entries[1, n_entries:]
        n_nonempty = list_nonempty_bins(histogram, bin_offsets[pair], 0, n_bins[pair], bins)
        entries[0, n_entries : n_entries + n_nonempty] = pairs[pair]
        for channel in range(len(histogram)):
            source, destination = histogram[channel, bin_offsets[pair] :], entries[2 + channel, n_entries:]
            for index in range(n_nonempty):
                destination[index] = source[unsigned(bins[index])]
        n_entries += n_nonempty
    return n_entries


@kernel
def _assign_quantile_groups(
    pair_offsets: Array,
    bins: Array,
    weights: Array,
    n_groups: int,
    keep_few_bins_separate: bool,
    groups: Array,
) -> None:
    """Group each pair's entries by the fraction of the non-missing weight that lies below them.

    pair_offsets : int64 (n_pairs + 1,), in.
    bins : int64 (n_entries,), in.
    weights : float64 (n_entries,), in.
    groups : int64 (n_entries,), out.
    """
    for pair in range(len(pair_offsets) - 1):
        start, stop = pair_offsets[pair], pair_offsets[pair + 1]
        if start < stop and bins[start] == 0:
            groups[start] = 0
            start += 1
        total_weight = weight_below = 0.0
        for entry in range(start, stop):
            total_weight += weights[unsigned(entry)]
        is_separate = keep_few_bins_separate and stop - start <= n_groups
        scale = n_groups / total_weight
        for entry in range(start, stop):
            if is_separate:
                rank = entry - start
            else:
                rank = min(signed(weight_below * scale + _QUANTILE_TOLERANCE), n_groups - 1)
            groups[unsigned(entry)] = 1 + rank
            weight_below += weights[unsigned(entry)]


@kernel
def _assign_threshold_groups(
    pair_indices: Array, bin_offsets: Array, bins: Array, midpoints: Array, thresholds: Array, groups: Array
) -> None:
    """Group each entry by the number of its pair's thresholds that its midpoint exceeds.

    pair_indices, bins : int64 (n_entries,), in.
    bin_offsets : int64 (n_pairs,), in. The first global bin of each pair's feature.
    midpoints : float64 (n_global_bins,), in.
    thresholds : float64 (n_pairs, n_thresholds), in.
    groups : int64 (n_entries,), out.
    """
    for entry in range(len(pair_indices)):
        pair, group = unsigned(pair_indices[entry]), np.int64(bins[entry] > 0)
        for index in range(thresholds.shape[1]):
            group += midpoints[unsigned(bin_offsets[pair] + bins[entry])] > thresholds[pair, index]
        groups[entry] = group

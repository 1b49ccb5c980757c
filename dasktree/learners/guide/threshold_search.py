"""The threshold of a GUIDE regression split on an ordered feature (Loh 2002).

It is either the median or the threshold that minimizes the residual sum of squares (RSS) of the two
children's models. Evaluating a threshold takes a Gram matrix for each side, which is too large to collect for
every bin. So each pass tries evenly spaced thresholds, and the next pass tries closer ones around the best,
until they are adjacent bins.

An *entry* is a non-empty bin of a node's feature, and bin 0 holds the missing values. For each pass, the
entries are combined into *groups*: group 0 is bin 0, and the others are in value order. Arrays of *candidate*
splits have shape (n_nodes, 2, n_groups - 1). Candidate [node, m, g] sends the groups from 1 to g + 1 left,
and also the missing values if m is 1.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.nodes import Splits
from dasktree.learners.guide.node_models import NodeModelSpec
from dasktree.model.node_types import MAX_MAGNITUDE
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.cross_products import StandardizedFeatures
from dasktree.stats.least_squares import RegressionDesign
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import build_empty_splits, build_splits_from_bins, merge_splits
from dasktree.utils.typing import Array

# The number of thresholds that a pass tries on each side of the current one.
_MIN_THRESHOLDS_PER_SIDE = 8
_MAX_THRESHOLDS_PER_SIDE = 32
# Within those limits, the Gram matrices of one side have at most this many entries in total.
_MAX_GRAM_ENTRIES = 2**14
# Added to every RSS, so that perfect fits tie under a relative tolerance.
_RSS_OFFSET = 1e-3


class _Thresholds(NamedTuple):
    """The current split of each node."""

    n_left_bins: Array
    """The number of non-empty, non-missing bins that go left."""
    missing_branch: Array

    @classmethod
    def from_costs(cls, bin_stats: BinStatistics, groups: Array, costs: Array) -> Self:
        """Select each node's first candidate of minimum cost, given the group of each entry."""
        best = argmax_with_tolerance(-costs.reshape(len(costs), -1))
        missing_goes_left, best_index = np.divmod(best, costs.shape[2])
        goes_left = (groups > 0) & (groups <= best_index[bin_stats.pair_indices] + 1)
        return cls(np.bincount(bin_stats.pair_indices, goes_left).astype(np.int64), 1 - missing_goes_left)


@dataclass(frozen=True, eq=False)
class ThresholdSearch:
    """Finds splits on ordered features for children that have the models of `model_spec`."""

    model_spec: NodeModelSpec
    min_weight: float
    """The minimum weight of a child."""
    uses_median: bool

    def find_splits(self, batch: NodeBatch, design: RegressionDesign, features: Array) -> Splits:
        """Split each node on its feature. Every node must have a split with large enough children."""
        parts = [build_empty_splits(batch)]
        n_values_per_node = 8 * _choose_thresholds_per_side(design) * design.n_columns**2
        for node_slice, sub_batch in batch.iterate_sub_batches(n_values_per_node):
            bin_stats = sub_batch.get_bin_statistics(features[node_slice])
            thresholds = self._find_median_thresholds(bin_stats)
            if not self.uses_median:
                self._minimize_rss(sub_batch, design[node_slice], bin_stats, thresholds)
            nodes = bin_stats.pair_indices
            goes_right = _rank_bins(bin_stats) >= thresholds.n_left_bins[nodes]
            branches = np.where(bin_stats.bins > 0, goes_right, thresholds.missing_branch[nodes])
            parts.append(build_splits_from_bins(sub_batch, bin_stats, branches))
        return merge_splits(parts)

    def compute_mean_split_rss(self, batch: NodeBatch, design: RegressionDesign, features: Array) -> Array:
        """Return the children's total RSS if each node is split at its feature's mean. Missing goes left."""
        bin_stats = batch.get_bin_statistics(features)
        non_missing = bin_stats.non_missing
        midpoints = non_missing.get_midpoints(batch.metadata)
        weights = non_missing.weights * (np.abs(midpoints) < MAX_MAGNITUDE / 2)  # Ignore infinite values.
        means = safe_divide(non_missing.sum_by_pair(weights * midpoints), non_missing.sum_by_pair(weights))
        thresholds = means + 1e-12 * np.abs(means)  # A value that equals the mean goes left.
        goes_right = bin_stats.group_by_thresholds(batch.metadata, thresholds[:, None]) > 1
        grams_by_side = self._compute_group_grams(batch, design, bin_stats, goes_right).swapaxes(0, 1)
        return np.sum(
            [self.model_spec.solve_grams(grams).residual_sum_squares for grams in grams_by_side], axis=0
        )

    def _find_median_thresholds(self, bin_stats: BinStatistics) -> _Thresholds:
        """Split just above the median, or as near to it as the minimum child weight allows."""
        groups = _rank_bins(bin_stats) + 1
        is_valid, left_weights = self._mark_valid_candidates(bin_stats, groups)
        fractions = safe_divide(left_weights, left_weights[:, -1:])
        # Prefer the smallest left fraction from 0.5 up, then the largest below 0.5, and last the fraction 1.
        costs = np.where((fractions >= 0.5 - 1e-9) & (fractions < 1), fractions, 2 - fractions % 1)
        return _Thresholds.from_costs(bin_stats, groups, np.where(is_valid, costs[:, None], np.inf))

    def _minimize_rss(
        self, batch: NodeBatch, design: RegressionDesign, bin_stats: BinStatistics, thresholds: _Thresholds
    ) -> None:
        """Move `thresholds`, in place, to the minimum RSS that the coarse-to-fine search finds."""
        n_per_side = _choose_thresholds_per_side(design)
        n_bins = np.bincount(bin_stats.pair_indices, bin_stats.bins > 0).astype(np.int64)
        # The distance in bins, on each side of the current threshold, that remains to be searched.
        radii = np.maximum(thresholds.n_left_bins, n_bins - thresholds.n_left_bins)
        while radii.any():
            nodes = np.flatnonzero(radii)
            active, _ = bin_stats.select_pairs(nodes)
            spacings = -(-radii[nodes] // n_per_side)  # Division, rounded up.
            offsets = _rank_bins(active) - thresholds.n_left_bins[nodes][active.pair_indices]
            value_groups = (offsets // spacings[active.pair_indices] + n_per_side + 2).clip(
                1, 2 * n_per_side + 2
            )
            groups = np.where(active.bins > 0, value_groups, 0)
            is_valid, _ = self._mark_valid_candidates(active, groups)
            # Without missing values, sending them left would only repeat the other candidates.
            is_valid[:, 1] &= active.bins[active.pair_offsets[:-1], None] == 0
            grams = self._compute_group_grams(batch.take(nodes), design[nodes], active, groups)
            costs = self._compute_candidate_rss(design[nodes], active.features, grams, is_valid)
            best = _Thresholds.from_costs(active, groups, costs)
            thresholds.n_left_bins[nodes], thresholds.missing_branch[nodes] = best
            radii[nodes] = spacings - 1

    def _mark_valid_candidates(self, bin_stats: BinStatistics, groups: Array) -> tuple[Array, Array]:
        """Return which candidates are valid, and the (n_nodes, n_groups - 1) non-missing weight on the left.

        Both children must have the minimum weight, and the last left group must not be empty.
        """
        weights = np.zeros((len(bin_stats.features), groups.max() + 1))
        np.add.at(weights, (bin_stats.pair_indices, groups), bin_stats.weights)
        left, right = _sum_candidate_sides(weights)
        return (np.minimum(left, right) >= self.min_weight) & (weights[:, None, 1:] > 0), left[:, 0]

    def _compute_group_grams(
        self, batch: NodeBatch, design: RegressionDesign, bin_stats: BinStatistics, groups: Array
    ) -> Array:
        bin_groups = np.zeros((len(batch), batch.metadata.n_bins[bin_stats.features].max()), np.uint8)
        bin_groups[bin_stats.pair_indices, bin_stats.bins] = groups
        return design.compute_grams_by_group(
            batch, bin_stats.features, bin_groups, self.model_spec.block_size
        )

    def _compute_candidate_rss(
        self, design: RegressionDesign, features: Array, grams: Array, is_valid: Array
    ) -> Array:
        """Return the children's total RSS for each candidate, or infinity if it is not valid."""
        costs = np.where(is_valid, _RSS_OFFSET, np.inf)
        nodes, missing_goes_left, _ = np.nonzero(is_valid)
        missing_sums = grams[nodes, 0, -1]
        for is_left, side_grams in zip((True, False), _sum_candidate_sides(grams), strict=True):
            child_grams = side_grams[is_valid]
            with_missing = np.flatnonzero((missing_goes_left == is_left) & (missing_sums[:, -1] > 0))
            child_nodes = nodes[with_missing]
            child_grams[with_missing] += _compute_imputation_correction(
                design.regressors[child_nodes],
                features[child_nodes],
                child_grams[with_missing],
                missing_sums[with_missing],
            )
            costs[is_valid] += self.model_spec.solve_grams(child_grams).residual_sum_squares
        return costs


def _compute_imputation_correction(
    regressors: StandardizedFeatures, features: Array, grams: Array, missing_sums: Array
) -> Array:
    """Return what to add to children's Gram matrices to impute the split feature with the child's mean.

    In `grams`, its missing values are 0, the parent's mean. `missing_sums` has the column sums of the design
    matrix over those rows, and its last column is their weight w. Imputing the vector f adds
    f s' + s f' + w f f', where s is `missing_sums`.
    """
    is_split_feature, powers = regressors.features == features[:, None], regressors.powers
    feature_sums = (grams[:, :-2, -1] * (is_split_feature & (powers == 1))).sum(axis=1)
    means = safe_divide(feature_sums, grams[:, -1, -1] - missing_sums[:, -1])
    imputed = np.zeros(missing_sums.shape)
    imputed[:, :-2] = is_split_feature * array_math.power(means[:, None], powers)
    half = imputed[:, :, None] * (missing_sums + imputed * missing_sums[:, -1:] / 2)[:, None]
    return half + half.swapaxes(1, 2)


def _choose_thresholds_per_side(design: RegressionDesign) -> int:
    n_affordable = _MAX_GRAM_ENTRIES // design.n_columns**2
    return min(max(n_affordable, _MIN_THRESHOLDS_PER_SIDE), _MAX_THRESHOLDS_PER_SIDE)


def _rank_bins(bin_stats: BinStatistics) -> Array:
    """Return each entry's index among its node's non-missing entries, or -1 for the missing values."""
    first_entries = bin_stats.pair_offsets[bin_stats.pair_indices]
    return np.arange(len(first_entries)) - first_entries - (bin_stats.bins[first_entries] == 0)


def _sum_candidate_sides(group_sums: Array) -> tuple[Array, Array]:
    """Return the left and right sums of every candidate, given sums of shape (n_nodes, n_groups, ...)."""
    cumulative = group_sums[:, 1:].cumsum(axis=1)
    left = np.stack([cumulative, cumulative + group_sums[:, :1]], axis=1)
    return left, left[:, -1:, -1:] - left

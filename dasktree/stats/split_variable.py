"""The numeric variable on which FACT, QUEST and CRUISE split a node, once its feature has been selected.

The variable is the feature's value, its absolute deviation from the node mean, or the discriminant coordinate
of its category. This module computes the variable's moments and ranges, and converts thresholds on the
variable to splits on the feature. It uses the histograms where they are exact, and otherwise reads the rows.

An entry of a `BinStatistics` is one non-empty bin of a (node, feature) pair. A category's score is its
discriminant coordinate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dasktree.engine.nodes import Splits
from dasktree.model.node_types import MAX_MAGNITUDE, UnivariateTest
from dasktree.stats.bin_statistics import BinStatistics, replace_bin_weights
from dasktree.stats.discriminant import compute_category_scores, compute_lda_thresholds
from dasktree.stats.moments import Moments, compute_bin_moments, compute_moments_in_ranges, compute_ranges
from dasktree.stats.node_batch import NodeBatch, NodeRecord
from dasktree.stats.row_chunks import RowChunk
from dasktree.stats.split_builders import (
    build_splits_from_bins,
    build_splits_from_tests,
    build_splits_from_thresholds,
    compute_upper_bounds,
    convert_to_sort_keys,
    merge_splits,
)
from dasktree.utils.typing import Array

Transform = Callable[[Array, Array], Array]
"""Called as `transform(values, parameters)`, with the parameters of each value's node.

It maps values of shape (n,) to (n, n_functions).
"""


@dataclass(frozen=True, eq=False)
class SplitVariable:
    """One numeric variable for each node of a classification batch.

    Thresholds on it have shape (n_nodes, max_n_thresholds), and each row is ascending and padded with NaN.
    They divide the values into intervals, and a value that equals a threshold is in the lower one.
    """

    batch: NodeBatch
    features: Array
    """(n_nodes,): the feature from which the variable is derived."""
    centers: Array
    """(n_nodes,): the variable is |x - center|, unless the center is NaN."""
    bin_statistics: BinStatistics
    """The non-missing bins of each node's feature."""
    values: Array
    """(n_entries,): the variable's value at the midpoint of each of those bins."""
    is_approximate: bool = False
    """Whether to use `values` even for bins that contain several values, which avoids reading rows."""

    @classmethod
    def from_features(cls, batch: NodeBatch, features: Array, uses_deviation: Array | None = None) -> Self:
        """Define the variables. `uses_deviation` marks the nodes that split on the absolute deviation."""
        bin_stats = batch.get_bin_statistics(features).non_missing
        centers = np.full(len(batch), np.nan)
        if uses_deviation is not None and uses_deviation.any():
            means = cls.from_features(batch.take(uses_deviation), features[uses_deviation]).imputed_values
            centers[uses_deviation] = means
        values = _apply_centers(bin_stats.get_midpoints(batch.metadata), centers[bin_stats.pair_indices])
        category_entries = np.flatnonzero(bin_stats.get_categorical_mask(batch.metadata))
        if len(category_entries):
            counts = batch.remove_class_weights(bin_stats.sums[:, category_entries])
            values[category_entries] = compute_category_scores(bin_stats.take(category_entries), counts)
        return cls(batch, features, centers, bin_stats, values)

    @property
    def low(self) -> Array:
        """(n_nodes,): the minimum value."""
        return np.fmin.reduce(self._class_ranges[0], axis=1)

    @property
    def high(self) -> Array:
        """(n_nodes,): the maximum value."""
        return np.fmax.reduce(self._class_ranges[1], axis=1)

    @cached_property
    def moments(self) -> Moments:
        """The moments by class, with shape (n_nodes, n_classes, 1)."""
        return self.compute_transformed_moments(_apply_identity, self.centers)

    @cached_property
    def imputed_values(self) -> Array:
        """(n_nodes,): the replacement for a missing value, which is the mean or the mode's score."""
        return self._choose_mean_or_mode(self.moments.pool_labels().mean[:, 0, 0], self._counts.sum(axis=0))

    @property
    def class_imputed_values(self) -> Array:
        """(n_nodes, n_classes): the same within each class, or the node's where a class has no values."""
        class_means = self.moments.mean[:, :, 0].T
        by_class = [
            self._choose_mean_or_mode(means, counts)
            for means, counts in zip(class_means, self._counts, strict=True)
        ]
        has_values = self.moments.weight[:, :, 0] > 0
        return np.where(has_values, np.column_stack(by_class), self.imputed_values[:, None])

    def compute_transformed_moments(self, transform: Transform, parameters: Array) -> Moments:
        """Compute the (n_nodes, n_classes, n_functions) moments of increasing functions of the variable."""
        loader, needs_rows = self._make_loader(transform, parameters), self._needs_rows
        bin_values = loader.apply_transform(self.values, self.bin_statistics.pair_indices).T
        by_function = [
            compute_bin_moments(self.bin_statistics, self._counts, values) for values in bin_values
        ]
        moments: Array = np.concatenate(by_function, axis=3)
        if needs_rows.any():
            ranges = self._class_ranges[:, needs_rows]
            nodes = np.broadcast_to(np.flatnonzero(needs_rows)[:, None], ranges.shape)
            low, high = loader.apply_transform(ranges.ravel(), nodes.ravel()).reshape(*ranges.shape, -1)
            sub_batch = self.batch.take(needs_rows)
            moments[:, needs_rows] = compute_moments_in_ranges(
                sub_batch, _load_variable, loader[needs_rows], low, high
            )
        return Moments(*moments)

    def find_next_values(self, points: Array, signs: Array) -> Array:
        """Return each node's nearest value above its point (sign 1) or below it (sign -1), or NaN if none."""
        loader = self._make_loader(select_values_beyond, np.column_stack([points, signs]))
        class_minima, _ = self._compute_ranges(loader, is_requested=~np.isnan(points))
        return signs * np.fmin.reduce(class_minima, axis=1)

    def compute_lda_thresholds(self, moments: Moments) -> tuple[Array, Array]:
        """Return the LDA thresholds within the variable's range, and each class's interval or -1."""
        return compute_lda_thresholds(moments, self.batch.layout.class_weights, self.low, self.high)

    def compute_branches(self, thresholds: Array, values: Array) -> Array:
        """Return the branch of each of `values`, which has shape (n_nodes, n_values)."""
        intervals = (thresholds[:, None, :] < values[:, :, None]).sum(axis=2)
        return np.take_along_axis(self._compute_interval_branches(thresholds), intervals, axis=1)

    def build_tests(self, nodes: Array, thresholds: Array, interval_branches: Array) -> list[UnivariateTest]:
        """For each of `nodes`, build a test of the feature that gives `interval_branches[node, interval]`."""
        metadata, bin_stats = self.batch.metadata, self.bin_statistics
        upper_bounds = compute_upper_bounds(metadata, self.features, thresholds)
        entry_intervals = self._compute_entry_intervals(thresholds)
        threshold_counts = (~np.isnan(thresholds)).sum(axis=1).tolist()
        tests = []
        for node, feature in zip(nodes.tolist(), self.features[nodes].tolist(), strict=True):
            n_thresholds, center = threshold_counts[node], self.centers[node]
            branches = interval_branches[node, : n_thresholds + 1]
            if metadata.is_categorical[feature]:
                entries = bin_stats.get_pair_slice(node)
                # The key of a category is its code, which is its bin minus 1.
                keys, branches = bin_stats.bins[entries] - 1, branches[entry_intervals[entries]]
            elif np.isnan(center):
                keys = upper_bounds[node, : len(branches)]
            else:
                # A threshold on |x - center| becomes a threshold on each side of the center.
                distances = thresholds[node, :n_thresholds]
                below_center = np.nextafter(center - distances[::-1], -np.inf)
                edges = np.concatenate([below_center, center + distances, [np.nan]])
                keys = convert_to_sort_keys(metadata, np.array(feature), edges)
                branches = np.append(branches[:0:-1], branches)
            tests.append(UnivariateTest(feature, keys, branches))
        return tests

    def build_splits(self, thresholds: Array, keep_bins_intact: bool = False) -> Splits:
        """Build the splits of the nodes that have a threshold.

        With `keep_bins_intact`, all rows of a bin go to the child that contains the bin's midpoint.
        """
        batch, has_threshold = self.batch, ~np.isnan(thresholds).all(axis=1)
        interval_branches = self._compute_interval_branches(thresholds)
        uses_bins, uses_deviation = self._is_categorical | keep_bins_intact, ~np.isnan(self.centers)

        nodes = np.flatnonzero(has_threshold & ~uses_bins & ~uses_deviation)
        imputed_values = self.imputed_values
        parts = [
            build_splits_from_thresholds(
                batch.take(nodes), self.features[nodes], thresholds[nodes], imputed_values[nodes]
            )
        ]

        nodes = np.flatnonzero(has_threshold & uses_bins)
        if len(nodes):
            bin_stats, entries = self.bin_statistics.select_pairs(nodes)
            entry_intervals = self._compute_entry_intervals(thresholds)
            entry_branches = interval_branches[self.bin_statistics.pair_indices, entry_intervals]
            splits = build_splits_from_bins(batch.take(nodes), bin_stats, entry_branches[entries])
            missing_branch = self.compute_branches(thresholds, imputed_values[:, None])[nodes, 0]
            parts.append(splits._replace(missing_branch=missing_branch))

        nodes = np.flatnonzero(has_threshold & uses_deviation)
        if len(nodes):
            tests = self.build_tests(nodes, thresholds, interval_branches)
            parts.append(build_splits_from_tests(batch.take(nodes), tests))
        return merge_splits(parts)

    @cached_property
    def _counts(self) -> Array:
        """(n_classes, n_entries): the class counts of each bin, without class weights."""
        return self.batch.remove_class_weights(self.bin_statistics.sums)

    @property
    def _is_categorical(self) -> Array:
        return self.batch.metadata.is_categorical[self.features]

    @cached_property
    def _needs_rows(self) -> Array:
        """(n_nodes,): whether values must be read from the rows, because the bin midpoints do not suffice."""
        metadata = self.batch.metadata
        minima, maxima = metadata.feature_value_ranges
        is_bounded = np.maximum(-minima, maxima) < MAX_MAGNITUDE
        return ~(metadata.has_exact_midpoints | (is_bounded & self.is_approximate))[self.features]

    @cached_property
    def _class_ranges(self) -> Array:
        return self._compute_ranges(self._make_loader(_apply_identity, self.centers))

    def _make_loader(self, transform: Transform, parameters: Array) -> _VariableLoader:
        return _VariableLoader(self.features, self.centers, transform, parameters)

    def _compute_ranges(self, loader: _VariableLoader, is_requested: Array | bool = True) -> Array:
        """Return the minimum and maximum of one function of the variable, as (2, n_nodes, n_classes).

        Rows are read only for the nodes that are requested.
        """
        ranges = np.full((2, len(self.batch), self.batch.n_labels), np.nan)
        labels, entries = np.nonzero(self._counts)
        nodes = self.bin_statistics.pair_indices[entries]
        values = loader.apply_transform(self.values[entries], nodes)[:, 0]
        np.fmin.at(ranges[0], (nodes, labels), values)
        np.fmax.at(ranges[1], (nodes, labels), values)
        needs_rows = self._needs_rows & is_requested
        if needs_rows.any():
            exact_ranges = compute_ranges(self.batch.take(needs_rows), _load_variable, loader[needs_rows])
            ranges[:, needs_rows] = np.array(exact_ranges)[..., 0]
        return ranges

    def _choose_mean_or_mode(self, means: Array, counts: Array) -> Array:
        """Return `means`, but for a categorical feature the score of the category with the largest count."""
        entries = np.flatnonzero(self._is_categorical[self.bin_statistics.pair_indices])
        if not len(entries):
            return means
        modes = replace_bin_weights(self.bin_statistics, counts).take(entries).find_modes()
        return np.where(self._is_categorical, self.values[entries][modes], means)

    def _compute_entry_intervals(self, thresholds: Array) -> Array:
        return (thresholds[self.bin_statistics.pair_indices] < self.values[:, None]).sum(axis=1)

    def _compute_interval_branches(self, thresholds: Array) -> Array:
        """Return the (n_nodes, n_intervals) branches. An interval without categories shares a neighbor's."""
        starts_branch = np.tile(~self._is_categorical[:, None], thresholds.shape[1] + 1)
        starts_branch[self.bin_statistics.pair_indices, self._compute_entry_intervals(thresholds)] = True
        return np.maximum(starts_branch.cumsum(axis=1) - 1, 0)


def select_values_beyond(values: Array, parameters: Array) -> Array:
    """Return sign * value where that exceeds sign * point, and NaN elsewhere.

    This is a `Transform` with parameters (point, sign). Its minimum gives the nearest value beyond the point.
    """
    points, signs = parameters.T
    return np.where(signs * values > signs * points, signs * values, np.nan)[:, None]


@dataclass(frozen=True, eq=False)
class _VariableLoader(NodeRecord):
    """What a worker needs to compute transformed values of the variable from the rows."""

    features: Array
    centers: Array
    transform: Transform
    parameters: Array

    def apply_transform(self, values: Array, nodes: Array) -> Array:
        return self.transform(values, self.parameters.take(nodes, axis=0))


def _load_variable(chunk: RowChunk, loader: _VariableLoader) -> Array:
    values = chunk.load_values(loader.features[:, None])[0]
    if not np.isnan(loader.centers).all():
        values = _apply_centers(values, loader.centers[chunk.node_indices])
    return loader.apply_transform(values, chunk.node_indices).T


def _apply_centers(values: Array, centers: Array) -> Array:
    """Return |value - center|, or the value itself where the center is NaN."""
    return np.where(np.isnan(centers), values, np.abs(values - centers))


def _apply_identity(values: Array, _parameters: Array) -> Array:
    return values[:, None]

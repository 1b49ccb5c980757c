"""Weights, means and sums of squares of raw (unbinned) values, by node and label.

Values are scaled to [-1, 1] by their feature's global range and summed in fixed point, which takes one pass.
If a node's values turn out to be too close together for that precision, two more passes find their range in
the node and sum them again with two integers per sum. A feature with one bin per value needs no pass at all.

A row's label is its class, a value that a `RowLabeler` assigns to it, or 0 in regression. An entry of a
`BinStatistics` is one non-empty bin of a (node, feature) pair. `node_data` is an array or `NodeRecord` with
an item for each node.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dasktree.engine.fixed_point import COUNT, SUM
from dasktree.model.sort_keys import MISSING_KEY, float_to_key, keys_to_floats
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.power_sums import compute_power_sums, make_standardizers
from dasktree.stats.row_chunks import RowChunk
from dasktree.stats.significance import SignificanceResult, run_f_test
from dasktree.utils.jit import kernel, signed, unsigned
from dasktree.utils.typing import Array

ValueLoader = Callable[[RowChunk, Any], Array]
"""Called as `load(chunk, node_data)`. Returns values of shape (n_columns, n_rows), with NaN for missing."""

# A variance from the first pass is accepted if it is at least this fraction of the squared half-range,
_MIN_RELATIVE_VARIANCE = 2.0**-16
# and if it exceeds the fixed-point rounding error by this many bits.
_MIN_PRECISION_BITS = 26
_MIN_RELATIVE_TARGET_VARIANCE = 1e-9


class Moments(NamedTuple):
    """Moments of the non-missing values, as arrays of shape (n_nodes, n_labels, n_columns)."""

    weight: Array
    mean: Array
    sum_squares: Array
    """The weighted sum of squared deviations from the mean."""

    @property
    def variance(self) -> Array:
        """The sample variance, with divisor weight - 1."""
        return safe_divide(self.sum_squares, self.weight - 1)

    @property
    def between_sum_squares(self) -> Array:
        """(n_nodes, n_columns): the sum of squares between the labels, as in a one-way ANOVA."""
        return self._replace(sum_squares=np.zeros(self.mean.shape)).pool_labels().sum_squares[:, 0]

    @property
    def within_variance(self) -> Array:
        """(n_nodes, n_columns): the pooled variance within the labels."""
        dof = self.weight.sum(axis=1) - (self.weight > 0).sum(axis=1)
        return safe_divide(self.sum_squares.sum(axis=1), dof)

    def take(self, nodes: Array | slice) -> Self:
        """Select some nodes."""
        return type(self)(self.weight[nodes], self.mean[nodes], self.sum_squares[nodes])

    def select_columns(self, columns: Array) -> Self:
        """Select different columns for each node. `columns` has shape (n_nodes, n_selected)."""
        return type(self)._make(np.take_along_axis(array, columns[:, None], axis=2) for array in self)

    def pool_labels(self, is_included: Array | bool = True) -> Self:
        """Combine all labels, or those that are included, into one. The label axis remains, with length 1."""
        weight, sum_squares = self.weight * is_included, self.sum_squares * is_included
        total_weight = weight.sum(axis=1, keepdims=True)
        # Measure from one of the means, so that equal means contribute exactly 0 to the sum of squares.
        origin = np.take_along_axis(self.mean, weight.argmax(axis=1, keepdims=True), axis=1)
        offsets = (self.mean - origin) * (weight > 0)
        mean_offset = safe_divide((weight * offsets).sum(axis=1, keepdims=True), total_weight)
        total_squares = (sum_squares + weight * (offsets - mean_offset) ** 2).sum(axis=1, keepdims=True)
        return type(self)(total_weight, origin + mean_offset, total_squares)

    def run_anova(self) -> SignificanceResult:
        """Test whether the labels have equal means. The result has shape (n_nodes, n_columns)."""
        n_labels = (self.weight > 0).sum(axis=1)
        within = self.sum_squares.sum(axis=1)
        return run_f_test(self.between_sum_squares, within, n_labels, self.weight.sum(axis=1))


def compute_feature_moments(batch: NodeBatch, features: Array) -> Moments:
    """Compute the moments of `features`, which has shape (n_nodes, n_columns).

    A feature with one bin per value is read from the histograms, if the batch has them.
    """
    metadata = batch.metadata
    uses_bins = metadata.has_exact_midpoints[features].all(axis=0) & (batch.histogram_getter is not None)
    moments = np.empty((3, len(batch), batch.n_labels, features.shape[1]))
    if uses_bins.any():
        bin_stats = batch.get_bin_statistics(features[:, uses_bins]).non_missing
        if batch.is_classification:
            counts = batch.remove_class_weights(bin_stats.sums)
        else:
            counts = bin_stats.weights[None]
        by_pair = np.array(compute_bin_moments(bin_stats, counts, bin_stats.get_midpoints(metadata)))
        moments[..., uses_bins] = by_pair.reshape(3, len(batch), uses_bins.sum(), batch.n_labels).swapaxes(
            2, 3
        )
    if not uses_bins.all():
        moments[..., ~uses_bins] = _compute_moments_from_rows(batch, features[:, ~uses_bins])
    return Moments(*moments)


def _compute_moments_from_rows(batch: NodeBatch, features: Array) -> Moments:
    """Sum on the features' global scales, then recompute the moments that have too little precision."""
    shape = len(batch), batch.n_labels, features.shape[1]
    low, high = (
        np.broadcast_to(np.nan_to_num(bounds)[features][:, None], shape)
        for bounds in batch.metadata.feature_value_ranges
    )
    centers, scales = low / 2 + high / 2, high / 2 - low / 2
    power_sums = compute_power_sums(batch, features, centers, scales, allow_derived_sums=True)
    moments = _convert_power_sums(power_sums, centers, scales)

    # Each row is rounded by up to one weight unit.
    rounding_limit = 2.0**_MIN_PRECISION_BITS * batch.weight_unit * batch.nodes.sums[:, COUNT, None, None]
    min_sum_squares = np.maximum(_MIN_RELATIVE_VARIANCE * moments.weight, rounding_limit) * scales * scales
    is_imprecise = (moments.sum_squares < min_sum_squares) & (moments.weight > 0)
    nodes = np.flatnonzero(is_imprecise.any(axis=(1, 2)))
    columns = np.flatnonzero(is_imprecise.any(axis=(0, 1)))
    if len(nodes):
        node_features = features[np.ix_(nodes, columns)]
        precise = compute_moments(batch.take(nodes), RowChunk.load_values, node_features, len(columns))
        selection = np.ix_(nodes, np.arange(batch.n_labels), columns)
        for array, precise_array in zip(moments, precise, strict=True):
            array[selection] = np.where(is_imprecise[selection], precise_array, array[selection])
    return moments


def compute_bin_moments(bin_stats: BinStatistics, counts: Array, values: Array) -> Moments:
    """Compute moments of shape (n_pairs, n_labels, 1), where all rows of an entry share one value.

    `counts` has shape (n_labels, n_entries) and `values` (n_entries,).
    """
    pairs = bin_stats.pair_indices
    # Measure from one of each label's values, so that a constant label has a sum of squares of exactly 0.
    origins = np.zeros((len(counts), len(bin_stats.features)))
    for label_origins, label_counts in zip(origins, counts, strict=True):
        label_origins[pairs[label_counts > 0]] = values[label_counts > 0]
    weight = bin_stats.sum_by_pair(counts)
    mean = origins + safe_divide(bin_stats.sum_by_pair(counts * (values - origins[:, pairs])), weight)
    sum_squares = bin_stats.sum_by_pair(counts * (values - mean[:, pairs]) ** 2)
    return Moments(*(np.ascontiguousarray(array.T)[:, :, None] for array in (weight, mean, sum_squares)))


def compute_absolute_deviation_moments(batch: NodeBatch, features: Array, moments: Moments) -> Moments:
    """Compute the moments of |x - mean of x's label| for Levene's test, given the `moments` of x."""
    scales = np.sqrt(safe_divide(moments.sum_squares, moments.weight))
    power_sums = compute_power_sums(batch, features, moments.mean, scales, use_absolute_values=True)
    return _convert_power_sums(power_sums, 0.0, scales)


def load_targets(chunk: RowChunk, _node_data: Any = None) -> Array:
    """Load the numeric target as a single column. This is a `ValueLoader`."""
    return chunk.targets[None]


def compute_target_moments(batch: NodeBatch) -> Moments:
    """Compute the moments of the numeric target, with shape (n_nodes, 1, 1)."""
    return compute_moments(batch, load_targets, batch.nodes.node_id)


def compute_target_correlations(
    batch: NodeBatch, features: Array, moments: Moments, target_moments: Moments
) -> tuple[Array, Array]:
    """Return the target's sum of squares and its Pearson correlation with each feature.

    Both have the shape of `features`, (n_nodes, n_columns), and use only the rows that have the feature.
    `moments` are those of the features.
    """
    scales = np.sqrt(safe_divide(moments.sum_squares, moments.weight))
    node_weight, target_mean, target_squares = (array[:, 0] for array in target_moments)
    target_std = np.sqrt(safe_divide(target_squares, node_weight))
    standardizers = np.column_stack([target_mean, safe_divide(1.0, target_std)])
    power_sums = compute_power_sums(batch, features, moments.mean, scales, target_standardizers=standardizers)
    weight, sum_x, sum_xx, sum_xy, missing_sum_y, missing_sum_yy = power_sums[:, :, 0]
    # Over the whole node, the standardized target sums to 0 and its square sums to the weight.
    sum_y = -missing_sum_y
    sum_yy = node_weight * (target_std > 0) - missing_sum_yy
    centered_xx = sum_xx - safe_divide(sum_x * sum_x, weight)
    centered_yy = sum_yy - safe_divide(sum_y * sum_y, weight)
    centered_xy = sum_xy - safe_divide(sum_x * sum_y, weight)
    centered_yy *= centered_yy > _MIN_RELATIVE_TARGET_VARIANCE * node_weight
    correlations = safe_divide(centered_xy, np.sqrt(np.maximum(centered_xx * centered_yy, 0)))
    return centered_yy * target_std**2, correlations


def compute_standardized_target_sums(
    batch: NodeBatch, bin_stats: BinStatistics, target_moments: Moments
) -> Array:
    """Return the weighted sums of 1, y and y^2 as (3, n_entries), for the target y standardized by node.

    `bin_stats` must hold all features of all nodes. The squares take one pass.
    """
    weight, mean, sum_squares = (array[:, 0, 0] for array in target_moments)
    inverse_std = np.sqrt(safe_divide(weight, sum_squares))
    nodes = bin_stats.pair_indices // len(batch.metadata.columns)
    sums = (bin_stats.statistics[SUM] - bin_stats.weights * mean[nodes]) * inverse_std[nodes]
    squares = batch.aggregate_rows_by_bin(bin_stats, _accumulate_squared_targets, mean, inverse_std)
    return np.stack([bin_stats.weights, sums, squares * batch.weight_unit])


def _accumulate_squared_targets(chunk: RowChunk, histograms: Array, mean: Array, inverse_std: Array) -> None:
    standardized = (chunk.targets - mean[chunk.node_indices]) * inverse_std[chunk.node_indices]
    chunk.add_to_histograms(chunk.weights * standardized * standardized, histograms)


def compute_moments(batch: NodeBatch, load: ValueLoader, node_data: Any, n_columns: int = 1) -> Moments:
    """Compute the moments of any function of the rows, in two passes: for the ranges and for the sums."""
    low, high = compute_ranges(batch, load, node_data, n_columns)
    return compute_moments_in_ranges(batch, load, node_data, low, high)


def compute_ranges(
    batch: NodeBatch, load: ValueLoader, node_data: Any, n_columns: int = 1
) -> tuple[Array, Array]:
    """Return the minima and maxima of the loaded values, as (n_nodes, n_labels, n_columns). NaN if none."""
    shape, accumulate = (batch.n_labels, 2, n_columns), partial(_accumulate_ranges, load)
    keys = batch.aggregate_rows(
        shape, accumulate, node_data, values_per_row=n_columns, merge=np.maximum, identity=MISSING_KEY
    )
    return keys_to_floats(~keys[:, :, 0]), keys_to_floats(keys[:, :, 1])


def compute_moments_in_ranges(
    batch: NodeBatch, load: ValueLoader, node_data: Any, low: Array, high: Array
) -> Moments:
    """Compute moments in one pass, given bounds on the values of shape (n_nodes, n_labels, n_columns)."""
    centers, scales = np.nan_to_num(low / 2 + high / 2), np.nan_to_num(high / 2 - low / 2)
    n_columns = centers.shape[2]
    # The fractional parts of all rows, multiplied by this, cannot overflow an int64.
    fraction_scale = 2.0 ** (62 - batch.metadata.n_rows.bit_length())
    accumulate = partial(_accumulate_precise_sums, load, fraction_scale)
    shape, standardizers = (batch.n_labels, 2, 3 * n_columns), make_standardizers(centers, scales)
    parts = batch.aggregate_rows(shape, accumulate, node_data, standardizers, values_per_row=n_columns)
    sums = (parts[:, :, 0] + parts[:, :, 1] / fraction_scale).reshape(
        len(batch), batch.n_labels, 3, n_columns
    )
    return _convert_power_sums(np.moveaxis(sums, 2, 0) * batch.weight_unit, centers, scales)


def _convert_power_sums(power_sums: Array, centers: Array | float, scales: Array) -> Moments:
    """Convert the sums of 1, z and z^2 to the moments of x = center + z * scale."""
    weight, sum_z, sum_zz = power_sums
    mean_z = safe_divide(sum_z, weight)
    sum_squares = np.maximum(sum_zz - sum_z * mean_z, 0) * scales * scales
    return Moments(weight, centers + mean_z * scales, sum_squares)


def _accumulate_precise_sums(
    load: ValueLoader,
    fraction_scale: float,
    chunk: RowChunk,
    accumulator: Array,
    node_data: Any,
    standardizers: Array,
) -> None:
    values = np.ascontiguousarray(load(chunk, node_data))
    _add_precise_sums(
        chunk.node_indices,
        chunk.labels,
        chunk.weights,
        values,
        standardizers,
        fraction_scale,
        accumulator,
    )


@kernel
def _add_precise_sums(
    node_indices: Array,
    labels: Array,
    weights: Array,
    values: Array,
    standardizers: Array,
    fraction_scale: float,
    accumulator: Array,
) -> None:
    """Add the weighted 1, z and z^2 of each finite value, as an integer part and a scaled fractional part.

    node_indices, labels : int64 (n_rows,), in.
    weights : float64 (n_rows,), in.
    values : float64 (n_columns, n_rows), in.
    standardizers : float64 (n_nodes, n_labels, 2, n_columns), in. Centers and reciprocal scales.
    accumulator : int64 (n_nodes, n_labels, 2, 3 * n_columns), in and out. Axis 2 holds the two parts.
    """
    for column in range(len(values)):
        for index in range(len(node_indices)):
            node, label = unsigned(node_indices[index]), unsigned(labels[index])
            center = standardizers[node, label, 0, column]
            z = (values[column, index] - center) * standardizers[node, label, 1, column]
            weight, z = (weights[index], z) if abs(z) < np.inf else (0.0, 0.0)
            term = weight
            for power in range(3):
                position = unsigned(power * len(values) + column)
                accumulator[node, label, 0, position] += signed(term)
                accumulator[node, label, 1, position] += signed((term - np.trunc(term)) * fraction_scale)
                term *= z


def _accumulate_ranges(load: ValueLoader, chunk: RowChunk, accumulator: Array, node_data: Any) -> None:
    values = np.ascontiguousarray(load(chunk, node_data))
    _update_ranges(chunk.node_indices, chunk.labels, chunk.weights, values, accumulator)


@kernel
def _update_ranges(node_indices: Array, labels: Array, weights: Array, values: Array, ranges: Array) -> None:
    """Extend the ranges to include the non-missing values of the rows that have positive weight.

    node_indices, labels : int64 (n_rows,), in.
    weights : float64 (n_rows,), in.
    values : float64 (n_columns, n_rows), in.
    ranges : int64 (n_nodes, n_labels, 2, n_columns), in and out. Axis 2 holds the complement of the minimum's
        sort key and the maximum's sort key, so that both are merged by taking the maximum.
    """
    for column in range(len(values)):
        for index in range(len(node_indices)):
            value, node, label = values[column, index], unsigned(node_indices[index]), unsigned(labels[index])
            key, is_included = float_to_key(value), (value == value) & (weights[index] > 0.0)
            min_key, max_key = (~key, key) if is_included else (MISSING_KEY, MISSING_KEY)
            ranges[node, label, 0, column] = max(ranges[node, label, 0, column], min_key)
            ranges[node, label, 1, column] = max(ranges[node, label, 1, column], max_key)

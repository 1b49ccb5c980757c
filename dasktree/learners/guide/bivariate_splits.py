"""GUIDE's search for a linear split on two ordered features (Loh 2009).

For every pair of features, linear discriminant analysis (LDA) gives a direction. It is fitted without the
rows that are outliers in their class. The projection onto that direction is then grouped into intervals and
tested against the class like a single feature. All pairs together take three passes, with O(n_features^2)
operations per row.

A symmetric 2 x 2 matrix is stored as its three distinct entries along axis 0.
"""

import numpy as np

from dasktree.engine.generic_partition import STRIP_ROWS
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide
from dasktree.stats.cross_products import (
    StandardizedFeatures,
    compute_gram_matrices,
    load_values_with_constant,
)
from dasktree.stats.moments import Moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk, find_run_stop
from dasktree.stats.significance import SignificanceResult, apply_wilson_hilferty, run_pearson_test
from dasktree.utils.jit import kernel, signed, unsigned
from dasktree.utils.typing import Array

_SYMMETRIC_ENTRIES = (0, 0), (0, 1), (1, 1)
_N_INTERVALS = 4
_TOLERANCE = 1e-9


def find_best_bivariate_axes(
    batch: NodeBatch, features: Array, moments: Moments, interval_edges: Array, max_deviations: float
) -> tuple[StandardizedFeatures, Array, SignificanceResult]:
    """Find each node's pair of features whose discriminant direction is the most significant.

    `features` has shape (n_nodes, n_columns), and `moments` are theirs. LDA uses the rows within
    `max_deviations` standard deviations of their class mean in both features. The projection is scaled to
    variance 1, and grouped at the (n_nodes, 3) `interval_edges`.

    Return the pair, the (n_nodes, 3) coefficients followed by an intercept of 0, and the test.
    """
    standardized = StandardizedFeatures.from_moments(features, moments)
    pairs = np.column_stack(np.triu_indices(standardized.n_columns, 1))
    best_pairs = np.empty((len(batch), 2), np.int64)
    axes, best_tests = np.zeros((len(batch), 3)), np.empty((3, len(batch)))
    for node_slice, sub_batch in batch.iterate_sub_batches(16 * standardized.n_columns**2 * batch.n_labels):
        columns = standardized[node_slice]
        limits = _compute_trimming_limits(columns, moments.take(node_slice), max_deviations)
        total, between = _compute_trimmed_covariances(sub_batch, columns, pairs, limits)
        directions = _normalize_directions(sub_batch, columns, pairs, _compute_lda_directions(total, between))
        tests = _test_projections(sub_batch, columns, directions, interval_edges[node_slice])
        best = argmax_with_tolerance(tests.neg_log_p)
        best_pairs[node_slice] = pairs[best]
        axes[node_slice, :2] = directions[np.arange(len(sub_batch)), :, best]
        best_tests[:, node_slice] = tests.take_per_node(best)
    return standardized.select_columns(best_pairs), axes, SignificanceResult(*best_tests)


def _compute_trimming_limits(
    standardized: StandardizedFeatures, moments: Moments, max_deviations: float
) -> Array:
    """Return each class's mean and maximum distance from it, as (n_nodes, n_classes, 2, n_columns)."""
    centers, scales = standardized.centers[:, None], standardized.scales[:, None]
    max_distances = max_deviations * np.sqrt(moments.variance) * scales + _TOLERANCE
    return np.stack([(moments.mean - centers) * scales, max_distances], axis=2)


def _compute_trimmed_covariances(
    batch: NodeBatch, standardized: StandardizedFeatures, pairs: Array, limits: Array
) -> tuple[Array, Array]:
    """Return the total and between-class covariance of each pair, over the rows within both its limits.

    Each has shape (3, n_nodes, n_pairs). A different set of rows is kept for each pair, yet one Gram matrix
    serves all: each feature contributes z^2, 1 and z, all set to 0 where it is outside its limits.
    """
    n_columns, (first, second) = standardized.n_columns, pairs.T
    squares, indicators, values = 0, n_columns, 2 * n_columns  # The offsets of the three column blocks.
    column_ranges = np.column_stack([np.arange(3 * n_columns), np.full(3 * n_columns, 3 * n_columns)])
    column_ranges[:n_columns] = indicators, values  # The squares are only multiplied by the indicators.
    grams = compute_gram_matrices(
        batch,
        batch.n_labels,
        3 * n_columns,
        _load_trimmed_values,
        standardized,
        limits,
        column_ranges=column_ranges,
    )

    def get_sums(first_block: int, second_block: int) -> Array:
        """Return the (n_nodes, n_classes, n_pairs) sums of products between two blocks."""
        return grams[:, :, first_block + first, second_block + second]

    class_weights = get_sums(indicators, indicators)
    class_sums = get_sums(values, indicators), get_sums(indicators, values)
    class_products = [get_sums(squares, indicators), get_sums(values, values), get_sums(indicators, squares)]
    total_products = np.stack(class_products).sum(axis=2)
    between_products = np.stack(
        [safe_divide(class_sums[i] * class_sums[j], class_weights).sum(axis=1) for i, j in _SYMMETRIC_ENTRIES]
    )
    weight = class_weights.sum(axis=1)
    means = [safe_divide(sums.sum(axis=1), weight) for sums in class_sums]
    mean_products = np.stack([means[i] * means[j] for i, j in _SYMMETRIC_ENTRIES])
    total = safe_divide(total_products, weight) - mean_products
    between = safe_divide(between_products, weight) - mean_products
    return total, between


def _compute_lda_directions(total: Array, between: Array) -> Array:
    """Return the leading eigenvector of M = adjugate(total) @ between, with shape (2, n_nodes, n_pairs).

    The adjugate is the inverse up to scale. The result is 0 if `total` is singular or the class means are
    equal.
    """
    (t00, t01, t11), (b00, b01, b11) = total, between
    m00, m01 = t11 * b00 - t01 * b01, t11 * b01 - t01 * b11
    m10, m11 = t00 * b01 - t01 * b00, t00 * b11 - t01 * b01
    eigenvalue = (m00 + m11) / 2 + np.sqrt(np.maximum(((m00 - m11) / 2) ** 2 + m01 * m10, 0))
    # Either row of M - eigenvalue * I gives the eigenvector. Use the one that suffers less cancellation.
    uses_first_row = np.abs(eigenvalue - m00) > np.abs(eigenvalue - m11)
    directions = np.where(uses_first_row, [m01, eigenvalue - m00], [eigenvalue - m11, m10])
    is_nonsingular = (np.minimum(t00, t11) > _TOLERANCE) & (t00 * t11 - t01 * t01 > _TOLERANCE * t00 * t11)
    return directions * (is_nonsingular & (eigenvalue > _TOLERANCE * t00 * t11))


def _normalize_directions(
    batch: NodeBatch, standardized: StandardizedFeatures, pairs: Array, directions: Array
) -> Array:
    """Scale each direction to variance 1 over all rows, with a non-negative second coefficient.

    The result has shape (n_nodes, 2, n_pairs).
    """
    n_columns = standardized.n_columns + 1
    grams = compute_gram_matrices(
        batch, batch.n_labels, n_columns, load_values_with_constant, standardized
    ).sum(axis=1)
    terms = (
        directions[i] * directions[j] * grams[:, pairs[:, i], pairs[:, j]] for i in range(2) for j in range(2)
    )
    sum_squares, weight = sum(terms, np.zeros(1)), grams[:, -1:, -1]
    scales = np.sqrt(safe_divide(np.maximum(weight - 1, 0), sum_squares))
    return np.ascontiguousarray((directions * np.where(directions[1] < 0, -scales, scales)).swapaxes(0, 1))


def _test_projections(
    batch: NodeBatch, standardized: StandardizedFeatures, directions: Array, interval_edges: Array
) -> SignificanceResult:
    """Test the intervals of each projection against the class. The result has shape (n_nodes, n_pairs)."""
    shape = batch.n_labels, _N_INTERVALS * directions.shape[2]
    node_data = standardized, directions, interval_edges
    tables = batch.aggregate_rows(
        shape, _accumulate_interval_counts, *node_data, values_per_row=standardized.n_columns
    )
    counts = tables.swapaxes(0, 1).reshape(batch.n_labels, -1) * batch.weight_unit
    table_offsets = np.arange(0, counts.shape[1] + 1, _N_INTERVALS)
    return apply_wilson_hilferty(run_pearson_test(table_offsets, counts)).reshape(len(batch), -1)


def _load_trimmed_values(chunk: RowChunk, standardized: StandardizedFeatures, limits: Array) -> Array:
    values = standardized.load_values(chunk, np.nan, n_extra_columns=2 * standardized.n_columns)
    _expand_trimmed_values(np.array(limits), chunk.node_indices, chunk.labels, values)
    return values


@kernel
def _expand_trimmed_values(limits: Array, node_indices: Array, labels: Array, values: Array) -> None:
    """Replace each z with z^2, 1 and z, or with three zeros if it is missing or outside its class's limits.

    limits : float64 (n_nodes, n_classes, 2, n_columns), in. Class means and maximum distances.
    node_indices, labels : int64 (n_rows,), in.
    values : float64 (3 * n_columns, n_rows), in and out. On input, the first n_columns hold z.
    """
    n_columns = limits.shape[3]
    for column in range(n_columns):
        squares, indicators, kept_values = (
            values[column],
            values[n_columns + column],
            values[2 * n_columns + column],
        )
        for index in range(len(node_indices)):
            node, label = unsigned(node_indices[index]), unsigned(labels[index])
            is_kept = abs(squares[index] - limits[node, label, 0, column]) <= limits[node, label, 1, column]
            z = squares[index] if is_kept else 0.0
            squares[index], indicators[index], kept_values[index] = z * z, is_kept, z


def _accumulate_interval_counts(
    chunk: RowChunk,
    accumulator: Array,
    standardized: StandardizedFeatures,
    directions: Array,
    interval_edges: Array,
) -> None:
    values, buffer = standardized.load_values(chunk), np.empty((2, STRIP_ROWS), np.int64)
    directions, interval_edges = np.array(directions), np.array(interval_edges)
    _add_interval_counts(
        directions,
        interval_edges,
        chunk.node_indices,
        chunk.labels,
        chunk.weights,
        values,
        buffer,
        accumulator,
    )


@kernel
def _add_interval_counts(
    directions: Array,
    interval_edges: Array,
    node_indices: Array,
    labels: Array,
    weights: Array,
    values: Array,
    buffer: Array,
    accumulator: Array,
) -> None:
    """Add each row's weight to the interval that contains its projection, for every pair.

    directions : float64 (n_nodes, 2, n_pairs), in.
    interval_edges : float64 (n_nodes, 3), in.
    node_indices, labels : int64 (n_rows,), in.
    weights : float64 (n_rows,), in.
    values : float64 (n_columns, n_rows), in.
    buffer : int64 (2, STRIP_ROWS), overwritten.
    accumulator : int64 (n_nodes, n_classes, n_pairs * _N_INTERVALS), in and out.
    """
    start, intervals, integer_weights = 0, buffer[0], buffer[1]
    while start < len(node_indices):
        node, stop = node_indices[start], find_run_stop(node_indices, start, start + STRIP_ROWS)
        low, middle, high = interval_edges[node, 0], interval_edges[node, 1], interval_edges[node, 2]
        counts, strip_labels, pair = accumulator[node], labels[start:stop], 0
        for index in range(len(strip_labels)):
            integer_weights[index] = signed(weights[start + index])
        for first in range(len(values) - 1):
            for second in range(first + 1, len(values)):
                first_coefficient, second_coefficient = directions[node, 0, pair], directions[node, 1, pair]
                first_values, second_values = values[first, start:], values[second, start:]
                for index in range(len(strip_labels)):
                    x = first_coefficient * first_values[index] + second_coefficient * second_values[index]
                    intervals[index] = _N_INTERVALS * pair + (x > low) + (x > middle) + (x > high)
                for index in range(len(strip_labels)):
                    counts[unsigned(strip_labels[index]), unsigned(intervals[index])] += integer_weights[
                        index
                    ]
                pair += 1
        start = stop

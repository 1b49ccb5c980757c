"""Standardized features, and the weighted Gram matrices (sums of cross-products) of a node's rows.

Gram matrices are the sufficient statistics of least squares and of discriminant analysis. Computing them
takes one pass and O(n_columns^2) operations per row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.engine.generic_partition import STRIP_ROWS, load_numbers, prefetch_strip_part
from dasktree.model.node_types import LinearFunctions
from dasktree.model.predictors.compiled_tests import RowKeys
from dasktree.stats.array_ops import repeat_indices, safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.moments import Moments
from dasktree.stats.node_batch import NodeBatch, NodeRecord
from dasktree.stats.row_chunks import RowChunk, find_run_stop
from dasktree.stats.truncated_sums import find_max_magnitude, sum_truncated_products
from dasktree.utils.jit import inlined, kernel, signed, unsigned
from dasktree.utils.typing import Array

_TILE_ROWS = 256  # The values of this many rows stay in the cache while their products are summed.
_MIN_SUM_SQUARES = 1e-280


class FeatureLoader(NamedTuple):
    """What kernels need to load the z of `StandardizedFeatures`, which documents the arrays, from a block."""

    row_keys: RowKeys
    features: Array
    centers: Array
    scales: Array
    powers: Array
    category_scores: Array
    score_offsets: Array
    """int64 (n_features + 1,): each feature's first column in `category_scores`, followed by the total."""
    missing_value: float


@dataclass(frozen=True, eq=False)
class StandardizedFeatures(NodeRecord):
    """Defines z = ((x - center) * scale) ** power for each node and column.

    For a categorical feature, x is the category's score. The scales keep the mean square of each z over the
    node's rows at 1 or less, so that fixed-point sums cannot overflow. A constant column has scale 0.
    The first four arrays have shape (n_nodes, n_columns).
    """

    features: Array
    centers: Array
    scales: Array
    powers: Array
    category_scores: Array
    """(n_nodes, n_categorical_bins): the score of each bin of all categorical features, or NaN.

    It has no columns if no feature is categorical.
    """

    @classmethod
    def from_moments(cls, features: Array, moments: Moments) -> Self:
        """Standardize ordered `features`, of shape (n_nodes, n_columns), to mean 0 and variance 1."""
        weight, mean, sum_squares = (array[:, 0] for array in moments.pool_labels())
        scales = np.sqrt(safe_divide(weight, sum_squares * (sum_squares > _MIN_SUM_SQUARES)))
        powers, no_category_scores = np.ones(features.shape, np.int64), np.empty((len(mean), 0))
        return cls(np.array(features), mean, scales, powers, no_category_scores)

    @property
    def n_columns(self) -> int:
        return self.features.shape[1]

    def append_categorical(self, metadata: DatasetMetadata, categories: BinStatistics, scores: Array) -> Self:
        """Append a column for each categorical feature, centered at the score of its most frequent category.

        `categories` holds the non-missing bins of those features in every node, and `scores` one per bin.
        """
        if not len(categories.features):
            return self
        n_nodes, pairs = len(self.features), categories.pair_indices
        mode_scores = np.append(scores, 0.0)[categories.find_modes()]
        centers = np.where(categories.n_entries_per_pair > 0, mode_scores, 0.0)
        sum_squares = categories.sum_by_pair(categories.weights * (scores - centers[pairs]) ** 2)
        scales = np.sqrt(safe_divide(categories.sum_by_pair(categories.weights), sum_squares))

        offsets, nodes = _compute_category_offsets(metadata), pairs // (len(categories.features) // n_nodes)
        category_scores = np.full((n_nodes, offsets[-1]), np.nan)
        category_scores[nodes, offsets[categories.features[pairs]] + categories.bins] = scores

        def append_columns(existing: Array, by_pair: Array) -> Array:
            return np.hstack([existing, by_pair.reshape(n_nodes, -1)])

        return type(self)(
            features=append_columns(self.features, categories.features),
            centers=append_columns(self.centers, centers),
            scales=append_columns(self.scales, scales),
            powers=append_columns(self.powers, np.ones(len(scales), np.int64)),
            category_scores=category_scores,
        )

    def select_columns(self, columns: Array) -> Self:
        """Select different columns for each node. `columns` has shape (n_nodes, n_selected)."""
        select = partial(np.take_along_axis, indices=columns, axis=1)
        return replace(
            self,
            features=select(self.features),
            centers=select(self.centers),
            scales=select(self.scales),
            powers=select(self.powers),
        )

    def load_values(self, chunk: RowChunk, missing_value: float = 0.0, n_extra_columns: int = 0) -> Array:
        """Load z as (n_columns + n_extra_columns, n_rows). The next call overwrites the result.

        The default `missing_value` imputes the center. The extra columns are uninitialized.
        """
        shape = self.n_columns + n_extra_columns, len(chunk.rows)
        values = chunk.buffers.get_array("cross_products.values", shape, np.float64)
        _load_standardized_values(
            self.make_loader(chunk, missing_value), chunk.rows, chunk.node_indices, values
        )
        return values

    def make_loader(self, chunk: RowChunk, missing_value: float) -> FeatureLoader:
        """Return the argument with which `load_standardized_column` reads the block of `chunk`."""
        return FeatureLoader(
            chunk.get_value_keys(self.n_columns),
            np.array(self.features, order="C"),
            np.ascontiguousarray(self.centers),
            np.ascontiguousarray(self.scales),
            np.ascontiguousarray(self.powers),
            np.ascontiguousarray(self.category_scores),
            _compute_category_offsets(chunk.state.block.metadata),
            missing_value,
        )

    def build_linear_functions(
        self, metadata: DatasetMetadata, node: int, coefficients: Array, intercepts: Array
    ) -> tuple[LinearFunctions, Array]:
        """Convert linear functions of one node's z to functions of the raw features.

        `coefficients` has shape (n_functions, n_columns). Columns whose coefficients are all 0 are dropped,
        and the indices of the remaining columns are also returned.
        """
        powers = self.powers[node]
        coefficients = coefficients * array_math.power(self.scales[node], powers)
        used_columns = np.flatnonzero(coefficients.any(axis=0))
        features = self.features[node, used_columns]
        category_scores = {}
        if self.category_scores.shape[1]:
            offsets = _compute_category_offsets(metadata)
            for feature in features[metadata.is_categorical[features]].tolist():
                scores = self.category_scores[node, offsets[feature] + 1 : offsets[feature + 1]]
                categories = np.flatnonzero(~np.isnan(scores))
                category_scores[feature] = categories, scores[categories]
        functions = LinearFunctions(
            features,
            self.centers[node, used_columns],
            coefficients[:, used_columns],
            np.array(intercepts),
            powers[used_columns] if powers.max(initial=1) > 1 else None,
            category_scores,
        )
        return functions, used_columns


def _compute_category_offsets(metadata: DatasetMetadata) -> Array:
    """Return each feature's first column in `StandardizedFeatures.category_scores`, followed by the total."""
    return np.concatenate([[0], (metadata.n_bins * metadata.is_categorical).cumsum()])


@inlined
def load_standardized_column(loader: FeatureLoader, node: int, column: int, rows: Array, z: Array) -> None:
    """Load one column's z for some rows of `node`.

    rows : int64 (at least n_rows,), in.
    z : float64 (n_rows,), out.
    """
    feature, center, scale = (
        loader.features[node, column],
        loader.centers[node, column],
        loader.scales[node, column],
    )
    load_numbers(loader.row_keys, feature, rows, z)
    if loader.category_scores.shape[1] and loader.row_keys.column_layouts[feature]["is_categorical"]:
        scores = loader.category_scores[node, loader.score_offsets[feature] + 1 :]
        for index in range(len(z)):
            if z[index] == z[index]:
                z[index] = scores[unsigned(signed(z[index]))]
    for index in range(len(z)):
        value = (z[index] - center) * scale
        z[index] = value if value == value else loader.missing_value
    for index in range(len(z) if loader.powers[node, column] > 1 else 0):
        value = z[index]
        for _ in range(1, loader.powers[node, column]):
            z[index] *= value


@kernel
def _load_standardized_values(loader: FeatureLoader, rows: Array, node_indices: Array, values: Array) -> None:
    """Load each row's z for all columns.

    rows, node_indices : int64 (n_rows,), in.
    values : float64 (at least n_columns, n_rows), out.
    """
    start, n_columns = 0, loader.features.shape[1]
    while start < len(rows):
        stop = find_run_stop(node_indices, start, start + STRIP_ROWS)
        for column in range(n_columns):
            prefetch_strip_part(loader.row_keys, rows[stop : 2 * stop - start], column, n_columns)
            load_standardized_column(
                loader, node_indices[start], column, rows[start:], values[column, start:stop]
            )
        start = stop


def load_values_with_constant(chunk: RowChunk, standardized: StandardizedFeatures) -> Array:
    """Load the standardized features followed by a constant 1, as (n_columns + 1, n_rows)."""
    values = standardized.load_values(chunk, n_extra_columns=1)
    values[-1] = 1.0
    return values


def compute_gram_matrices(
    batch: NodeBatch,
    n_groups: int,
    n_columns: int,
    load_values: Callable[..., Array],
    *node_data: Any,
    compute_groups: Callable[..., Array] | None = None,
    column_ranges: Array | None = None,
) -> Array:
    """Compute X' W X for each node and group, with shape (n_nodes, n_groups, n_columns, n_columns).

    `load_values(chunk, *node_data)` returns X' with shape (n_columns, n_rows), and W holds the rows' weights.
    A row's group is its label, or the int64 result of `compute_groups(chunk, *node_data)`.

    To compute only some entries, pass `column_ranges` of shape (n_columns, 2): column i is multiplied by the
    columns from `column_ranges[i, 0]` to `column_ranges[i, 1] - 1`. The result is symmetric, and other
    entries are 0.
    """
    if column_ranges is None:  # The upper triangle.
        column_ranges = np.column_stack([np.arange(n_columns), np.full(n_columns, n_columns)])
    left_columns = repeat_indices(column_ranges[:, 1] - column_ranges[:, 0])
    right_columns = np.concatenate([np.arange(start, stop) for start, stop in column_ranges])
    accumulate = partial(_accumulate_products, load_values, compute_groups, column_ranges)
    sums = batch.aggregate_rows(
        (n_groups, len(left_columns)), accumulate, *node_data, values_per_row=n_columns
    )
    grams = np.zeros((len(batch), n_groups, n_columns, n_columns))
    grams[:, :, left_columns, right_columns] = grams[:, :, right_columns, left_columns] = (
        sums * batch.weight_unit
    )
    return grams


def _accumulate_products(
    load_values: Callable[..., Array],
    compute_groups: Callable[..., Array] | None,
    column_ranges: Array,
    chunk: RowChunk,
    accumulator: Array,
    *node_data: Any,
) -> None:
    if compute_groups is not None:
        chunk = replace(chunk, labels=compute_groups(chunk, *node_data))
    chunk = chunk.sort_by_label(accumulator.shape[1])
    values = load_values(chunk, *node_data)
    magnitudes, weighted = np.empty(len(values)), np.empty(_TILE_ROWS)
    _add_products(
        chunk.node_indices,
        chunk.labels,
        chunk.weights,
        values,
        column_ranges,
        magnitudes,
        weighted,
        accumulator,
    )


@kernel
def _add_products(
    node_indices: Array,
    groups: Array,
    weights: Array,
    values: Array,
    column_ranges: Array,
    magnitudes: Array,
    weighted: Array,
    accumulator: Array,
) -> None:
    """Add each row's weighted cross-products to its Gram matrix, as dot products over runs of rows.

    node_indices, groups : int64 (n_rows,), in. Each node's rows are sorted by group.
    weights : float64 (n_rows,), in.
    values : float64 (n_columns, n_rows), in.
    column_ranges : int64 (n_columns, 2), in.
    magnitudes : float64 (n_columns,), overwritten.
    weighted : float64 (_TILE_ROWS,), overwritten.
    accumulator : int64 (n_nodes, n_groups, n_products), in and out.
    """
    start = 0
    while start < len(weights):
        stop = find_run_stop(groups, start, find_run_stop(node_indices, start, start + _TILE_ROWS))
        run_weights, weighted_left = weights[start:stop], weighted[: stop - start]
        max_weight = find_max_magnitude(run_weights)
        for column in range(len(values)):
            magnitudes[column] = find_max_magnitude(values[column, start:stop])
        sums, product = accumulator[node_indices[start], groups[start]], 0
        for left in range(len(values)):
            left_values, max_left = values[left, start:], max_weight * magnitudes[left]
            for index in range(len(run_weights)):
                weighted_left[index] = run_weights[index] * left_values[index]
            for right in range(column_ranges[left, 0], column_ranges[left, 1]):
                max_product = max_left * magnitudes[right]
                sums[product] += sum_truncated_products(weighted_left, values[right, start:], max_product)
                product += 1
        start = stop

"""A chunk of training rows, with methods that load their values and add them to integer accumulators.

A custom statistic is an array function of a `RowChunk`, which `NodeBatch.aggregate_rows` calls for each chunk
on the workers. The kernels here do the random access, so a new statistic rarely needs a kernel itself.

Values are loaded as (n_columns, n_rows) arrays. The rows of a node are consecutive, so kernels can vectorize
over a *run* of rows that share their node's parameters.

A global bin is an index into the concatenated bins of all features. A word is an int64 that packs a row's
fixed-point statistics.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dasktree.data.blocks import TILE_WIDTH, view_as_quads
from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.fixed_point import compute_safe_unit
from dasktree.engine.generic_partition import (
    PREFETCH_DISTANCE,
    STRIP_ROWS,
    allocate_test_buffer,
    choose_branches,
    load_numbers,
    prefetch_row,
    prefetch_strip_part,
)
from dasktree.model.predictors.compiled_leaves import CompiledLeaves, evaluate_leaf
from dasktree.model.predictors.compiled_splits import CompiledSplits
from dasktree.model.predictors.compiled_tests import RowKeys, get_bin
from dasktree.utils.intrinsics import get_item_bits, prefetch
from dasktree.utils.jit import inlined, kernel, kernel_for, signed, unsigned
from dasktree.utils.typing import Array

_MAX_DECODED_BINS = 2**20
_MAX_FEATURES_READ_BY_COLUMN = 2
MANY_FEATURES = _MAX_FEATURES_READ_BY_COLUMN + 1
"""Pass this to `RowChunk.get_row_keys` if a kernel may read any number of features of each row."""


def compute_weight_unit(metadata: DatasetMetadata) -> float:
    """Return the fixed-point unit of row weights.

    It is a power of two, chosen so that any node weighs less than 2**61 units however its rows were sampled.
    """
    max_weight = 1.0 if metadata.weight_range is None else metadata.weight_range[1]
    return compute_safe_unit(math.frexp(metadata.n_rows * max_weight)[1], n_terms=1)


@dataclass(frozen=True, eq=False)
class RowChunk:
    """Rows of one block that belong to the nodes of a query, as parallel arrays of shape (n_rows,)."""

    state: BlockState
    buffers: BufferPool
    root_indices: Array
    """(n_nodes,): the root index of each node of the query."""
    rows: Array
    """Each row's index in the block."""
    node_indices: Array
    """Each row's node, as an index into the query's nodes and so into every per-node array."""
    weights: Array
    """Each row's weight, in units of `compute_weight_unit` and without class weights."""
    labels: Array
    """Each row's class index, or 0 in regression."""

    @property
    def targets(self) -> Array:
        """(n_rows,): the numeric target."""
        return self.state.block.get_numeric_targets(self.rows)

    def relabel(self, labels: Array) -> Self:
        """Return a copy with these labels. A negative label excludes its row by setting the weight to 0."""
        return replace(self, labels=np.maximum(labels, 0), weights=self.weights * (labels >= 0))

    def sort_by_label(self, n_labels: int) -> Self:
        """Return a copy in which each node's rows are sorted by label. The next call overwrites it."""
        if n_labels == 1:
            return self
        rows, labels = self.buffers.get_array("row_chunks.sorted_indices", (2, len(self.rows)))
        weights = self.buffers.get_array("row_chunks.sorted_weights", (len(self.rows),), np.float64)
        positions = np.empty(n_labels, np.int64)
        _sort_by_label(
            self.node_indices, self.rows, self.labels, self.weights, positions, rows, labels, weights
        )
        return replace(self, rows=rows, labels=labels, weights=weights)

    def get_row_keys(self, n_features: int) -> RowKeys:
        """Return the block's data in the memory layout that is faster for reading `n_features` per row."""
        return self.state.get_row_keys(by_column=n_features <= _MAX_FEATURES_READ_BY_COLUMN)

    def get_value_keys(self, n_features: int) -> RowKeys:
        """Like `get_row_keys`, for a kernel that reads no bins of the features that have raw values."""
        metadata = self.state.block.metadata
        return self.get_row_keys(min(n_features, len(metadata.columns) - len(metadata.raw_features)))

    def load_values(self, features: Array, n_extra_columns: int = 0) -> Array:
        """Load the values of each node's `features`, which has shape (n_nodes, n_columns).

        The result has shape (n_columns + n_extra_columns, n_rows), and the extra columns are uninitialized.
        A missing value is NaN and a category is its index. The next call overwrites the result.
        """
        n_columns = features.shape[1]
        shape = n_columns + n_extra_columns, len(self.rows)
        values = self.buffers.get_array("row_chunks.values", shape, np.float64)
        _load_values(self.get_value_keys(n_columns), np.array(features), self.rows, self.node_indices, values)
        return values

    def load_bins(self, features: Array) -> Array:
        """Return each row's bin in its node's feature. `features` has shape (n_nodes,)."""
        bins = np.empty(len(self.rows), np.int64)
        _load_bins(self.get_row_keys(1), np.array(features), self.rows, self.node_indices, bins)
        return bins

    def compute_branches(self, splits: CompiledSplits, split_indices: Array) -> Array:
        """Return the branch that each row takes at its node's split, `splits[split_indices[node]]`."""
        branches = np.empty(len(self.rows), np.int64)
        buffer = allocate_test_buffer(splits.tests)
        row_keys = self.get_row_keys(1)
        _compute_branches(splits, split_indices, row_keys, self.rows, self.node_indices, buffer, branches)
        return branches

    def predict_outputs(self, leaves: CompiledLeaves, leaf_indices: Array) -> Array:
        """Predict each row with its node's leaf, `leaves[leaf_indices[node]]`, as (n_rows, n_outputs)."""
        has_leaf_models = leaves.records["kind"].any()
        if not has_leaf_models:
            return leaves.values[leaf_indices].take(self.node_indices, axis=0)
        outputs = np.empty((len(self.rows), leaves.values.shape[1]))
        buffer = np.empty(max(leaves.tests.buffer_size, outputs.shape[1]))
        row_keys = self.get_value_keys(MANY_FEATURES)
        _predict_outputs(leaves, leaf_indices[self.node_indices], row_keys, self.rows, buffer, outputs)
        return outputs

    def load_statistics(self) -> tuple[Array, Array]:
        """Return each row's first histogram channel, and its (n_words, n_rows) packed statistics.

        Word i is added to the channel i after the first. The next call overwrites both results.
        """
        packed_statistics = self.state.packed_statistics.read()
        shape = packed_statistics.shape[1] + 1, len(self.rows)
        buffer = self.buffers.get_array("row_chunks.statistics", shape)
        first_channels, words = buffer[0], buffer[1:]
        _load_statistics(
            packed_statistics,
            self.state.layout.class_channels,
            self.root_indices,
            self.labels,
            self.rows,
            self.node_indices,
            first_channels,
            words,
        )
        return first_channels, words

    def add_statistics(self, groups: Array, accumulator: Array) -> None:
        """Add each row's packed statistics (count, weight and sums) to `accumulator[node, group, channel]`.

        `groups` has shape (n_rows,). A negative group skips its row.
        """
        _add_statistics(*self.load_statistics(), self.node_indices, groups, accumulator)

    def add_to_histograms(self, values: Array, histograms: Array) -> None:
        """Add each row's value, truncated, to `histograms[node, label, global_bin]` for every feature."""
        block = self.state.block
        n_features = len(block.metadata.columns)
        # Bundles are decoded for a few rows at a time, which bounds the memory.
        strip_rows = max(len(self.rows) if block.bundles.is_trivial else _MAX_DECODED_BINS // n_features, 1)
        for start in range(0, len(self.rows), strip_rows):
            strip = slice(start, start + strip_rows)
            tiles, rows = block.tiled_bins, self.rows[strip] + block.n_skipped_rows
            if not block.bundles.is_trivial:
                tiles, rows = block.copy_unbundled_tiles(self.rows[strip]), np.arange(len(rows))
            quads, bin_offsets = view_as_quads(tiles), block.metadata.bin_offsets
            node_indices, labels = self.node_indices[strip], self.labels[strip]
            _add_to_histograms(quads, bin_offsets, rows, node_indices, labels, values[strip], histograms)


def scatter_add(accumulator: Array, flat_indices: Array, values: Array) -> None:
    """Truncate `values` to integers, and add them to `accumulator.flat[flat_indices]`."""
    _scatter_add(flat_indices, values, accumulator.reshape(-1))


@inlined
def find_run_stop(indices: Array, start: int, max_stop: int) -> int:
    """Return the end of the run of equal int64 `indices` that begins at `start`, at most `max_stop`.

    Equal values must be consecutive between `start` and `max_stop`.
    """
    low, high = start + 1, min(max_stop, len(indices))
    if indices[high - 1] == indices[start]:
        return high
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indices[middle] == indices[start] else (low, middle)
    return low


@kernel
def _sort_by_label(
    node_indices: Array,
    rows: Array,
    labels: Array,
    weights: Array,
    positions: Array,
    sorted_rows: Array,
    sorted_labels: Array,
    sorted_weights: Array,
) -> None:
    """Apply a stable counting sort to each node's rows.

    node_indices, rows, labels : int64 (n_rows,), in.
    weights : float64 (n_rows,), in.
    positions : int64 (n_labels,), overwritten.
    sorted_rows, sorted_labels, sorted_weights : like `rows`, `labels` and `weights`, out.
    """
    start = 0
    while start < len(rows):
        stop = find_run_stop(node_indices, start, len(rows))
        positions[:] = 0
        for index in range(unsigned(start), unsigned(stop)):
            positions[unsigned(labels[index])] += 1
        next_position = start
        for label in range(len(positions)):
            positions[label], next_position = next_position, next_position + positions[label]
        for index in range(unsigned(start), unsigned(stop)):
            label = labels[index]
            position = unsigned(positions[unsigned(label)])
            positions[unsigned(label)] += 1
            sorted_rows[position], sorted_labels[position] = rows[index], label
            sorted_weights[position] = weights[index]
        start = stop


@kernel
def _load_values(row_keys: RowKeys, features: Array, rows: Array, node_indices: Array, values: Array) -> None:
    """Load each row's values of its node's features.

    features : int64 (n_nodes, n_columns), in.
    rows, node_indices : int64 (n_rows,), in.
    values : float64 (at least n_columns, n_rows), out.
    """
    start, n_columns = 0, features.shape[1]
    while start < len(rows):
        stop = find_run_stop(node_indices, start, start + STRIP_ROWS)
        for column in range(n_columns):
            prefetch_strip_part(row_keys, rows[stop : 2 * stop - start], column, n_columns)
            load_numbers(
                row_keys, features[node_indices[start], column], rows[start:], values[column, start:stop]
            )
        start = stop


@kernel
def _load_bins(row_keys: RowKeys, features: Array, rows: Array, node_indices: Array, bins: Array) -> None:
    """Load each row's bin of its node's feature.

    features : int64 (n_nodes,), in.
    rows, node_indices : int64 (n_rows,), in.
    bins : int64 (n_rows,), out.
    """
    for index in range(len(rows)):
        bins[index] = get_bin(row_keys, features[unsigned(node_indices[index])], rows[index])


@kernel
def _compute_branches(
    splits: CompiledSplits,
    split_indices: Array,
    row_keys: RowKeys,
    rows: Array,
    node_indices: Array,
    buffer: Array,
    branches: Array,
) -> None:
    """Apply each node's split to its rows, one run of consecutive rows of a node at a time.

    split_indices : int64 (n_nodes,), in.
    rows, node_indices : int64 (n_rows,), in.
    buffer : float64, from `allocate_test_buffer`, overwritten.
    branches : int64 (n_rows,), out.
    """
    start = 0
    while start < len(rows):
        stop, split_index = find_run_stop(node_indices, start, len(rows)), split_indices[node_indices[start]]
        choose_branches(splits, split_index, row_keys, rows[start:stop], buffer, branches[start:])
        start = stop


@kernel
def _predict_outputs(
    leaves: CompiledLeaves, leaf_indices: Array, row_keys: RowKeys, rows: Array, buffer: Array, outputs: Array
) -> None:
    """Evaluate each row's leaf model.

    leaf_indices, rows : int64 (n_rows,), in.
    buffer : float64 (at least n_outputs and leaves.tests.buffer_size,), overwritten.
    outputs : float64 (n_rows, n_outputs), out.
    """
    for index in range(len(rows)):
        prefetch_row(row_keys, rows[min(index + PREFETCH_DISTANCE, len(rows) - 1)])
        evaluate_leaf(leaves, leaf_indices[index], row_keys, rows[index], buffer)
        for output in range(outputs.shape[1]):
            outputs[index, output] = buffer[output]


@kernel
def _load_statistics(
    packed_statistics: Array,
    class_channels: Array,
    root_indices: Array,
    labels: Array,
    rows: Array,
    node_indices: Array,
    first_channels: Array,
    words: Array,
) -> None:
    """Copy each row's packed statistics, and find the channel of its first word.

    packed_statistics : int64 (n_roots, n_words, n_block_rows), in.
    class_channels : (n_classes,), in. Each class's first channel. Empty if all rows share their channels.
    root_indices : int64 (n_nodes,), in.
    labels, rows, node_indices : int64 (n_rows,), in.
    first_channels : int64 (n_rows,), out.
    words : int64 (n_words, n_rows), out.
    """
    for index in range(len(rows)):
        first_channels[index] = class_channels[unsigned(labels[index])] if len(class_channels) else 0
    for word in range(len(words)):
        for index in range(len(rows)):
            root = root_indices[unsigned(node_indices[index])]
            words[word, index] = packed_statistics[unsigned(root), word, unsigned(rows[index])]


@kernel
def _add_statistics(
    first_channels: Array, words: Array, node_indices: Array, groups: Array, accumulator: Array
) -> None:
    """Add each row's packed statistics to its group, unless that is negative.

    first_channels, node_indices, groups : int64 (n_rows,), in.
    words : int64 (n_words, n_rows), in.
    accumulator : int64 (n_nodes, n_groups, n_channels), in and out.
    """
    for word in range(len(words)):
        for index in range(len(node_indices)):
            node, channel = unsigned(node_indices[index]), unsigned(first_channels[index] + word)
            if groups[index] >= 0:
                accumulator[node, unsigned(groups[index]), channel] += words[word, index]


@kernel_for([np.uint32, np.uint64], "tiles")
def _add_to_histograms(
    tiles: Array,
    bin_offsets: Array,
    rows: Array,
    node_indices: Array,
    labels: Array,
    values: Array,
    histograms: Array,
) -> None:
    """Add each row's value to its bin of every feature.

    tiles : uint32 or uint64 (n_tiles, n_block_rows, n_quads), in. A tile holds the bins of up to TILE_WIDTH
        features in row-major order, and each quad packs four bins of 8 or 16 bits.
    bin_offsets : int64 (n_features + 1,), in. The first global bin of each feature.
    rows, node_indices, labels : int64 (n_rows,), in.
    values : float64 or bool (n_rows,), in.
    histograms : int64 (n_nodes, n_labels, n_global_bins), in and out.
    """
    bin_bits = get_item_bits(tiles) // 4
    bin_mask, n_features = unsigned((1 << bin_bits) - 1), len(bin_offsets) - 1
    for tile_index in range(len(tiles)):
        tile, offsets = tiles[tile_index], bin_offsets[tile_index * TILE_WIDTH :]
        n_columns = min(n_features - tile_index * TILE_WIDTH, TILE_WIDTH)
        for index in range(len(rows)):
            prefetch(tile, rows[min(index + 2 * PREFETCH_DISTANCE, len(rows) - 1)] * tile.shape[1])
            histogram = histograms[unsigned(node_indices[index]), unsigned(labels[index])]
            row_quads = tile[unsigned(rows[index])]
            value = signed(values[index])
            # These two loops have constant bounds, so that the compiler unrolls them.
            for quad_index in range(TILE_WIDTH // 4):
                if 4 * quad_index + 4 > n_columns:
                    break
                quad = row_quads[quad_index]
                for position in range(4):
                    bin_index = quad >> unsigned(bin_bits * position) & bin_mask
                    histogram[unsigned(offsets[4 * quad_index + position]) + bin_index] += value
            for column in range(n_columns - n_columns % 4, n_columns):
                bin_index = row_quads[column >> 2] >> unsigned(bin_bits * (column & 3)) & bin_mask
                histogram[unsigned(offsets[column]) + bin_index] += value


@kernel
def _scatter_add(indices: Array, values: Array, accumulator: Array) -> None:
    """Add truncated values to the entries of a flat accumulator.

    indices : int64 (n,), in.
    values : float64 (n,), in.
    accumulator : int64 (size,), in and out.
    """
    for index in range(len(indices)):
        accumulator[unsigned(indices[index])] += signed(values[index])

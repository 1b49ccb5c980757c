"""Partitioning of row indices from nodes to their children, for splits that depend on one feature's bin.

The rows of a node are a contiguous range of `BlockState.row_indices`, which a split reorders in place into
one range per child. The partition is stable, so later passes access memory in order. A split costs one
lookup per row in a table by bin. See `generic_partition` for splits of other kinds.

A sort key is the order-preserving int64 encoding of a value. A node has one range for each bag: its in-bag
(training) rows and its out-of-bag rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dasktree.data.blocks import MAX_PREFETCH_DISTANCE
from dasktree.data.bundles import MAX_CODES, FeatureBundles
from dasktree.data.metadata import BIN_DTYPES
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.nodes import Splits
from dasktree.utils.intrinsics import prefetch
from dasktree.utils.jit import helper, inlined, kernel_for, signed, unsigned
from dasktree.utils.typing import Array

_MAX_BINS = 2**16
_MIN_PREFETCH_STRIDE = 6  # If a node's rows are further apart on average, a cache line serves few of them.


def get_partition_buffer(buffers: BufferPool, n_rows: int) -> Array:
    """Return the uint32 temporary array that all partitioning kernels of a thread share."""
    return buffers.get_array("partition.right_rows", (n_rows,), np.uint32)


def get_acceptance_buffer(buffers: BufferPool) -> Array:
    """Return a uint8 temporary array with an entry for every possible bin."""
    return buffers.get_array("partition.is_accepted", (_MAX_BINS,), np.uint8)


@dataclass(frozen=True, eq=False)
class PartitionRows:
    """A state update that moves the rows of split nodes to their children, which take the next node IDs."""

    split_records: Array
    """int64 (n_splits, 5). The node ID, root index, feature, missing-value branch and number of children."""
    upper_bound: Array
    """For each child of a numeric split, the largest sort key that it accepts."""
    n_categories: Array
    """For each child, the number of its entries in `categories`."""
    categories: Array
    """The category codes that the children accept, concatenated. A split's last child lists none."""

    @classmethod
    def from_splits(cls, splits: Splits) -> Self:
        fields = (splits.node_id, splits.root_index, splits.feature, splits.missing_branch, splits.n_children)
        return cls(np.array(fields).T.copy(), splits.upper_bound, splits.n_categories, splits.categories)

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        block, metadata, first_child_id = state.block, state.block.metadata, state.node_ranges.shape[0]
        _partition_nodes(
            self.split_records,
            self.upper_bound,
            self.n_categories,
            self.categories,
            first_child_id,
            metadata.bin_offsets,
            metadata.bin_max,
            metadata.is_categorical,
            block.bundles,
            block.column_bins.reshape(len(block.column_bins), -1),
            block.column_bins.shape[2].bit_length() - 1,
            block.n_skipped_rows,
            get_acceptance_buffer(buffers),
            get_partition_buffer(buffers, len(block)),
            state.row_indices.edit(buffers),
            state.append_nodes(len(self.upper_bound), buffers),
        )


@kernel_for(BIN_DTYPES, "tiles")
def _partition_nodes(
    split_records: Array,
    upper_bound: Array,
    n_categories: Array,
    categories: Array,
    first_child_id: int,
    bin_offsets: Array,
    bin_max: Array,
    is_categorical: Array,
    bundles: FeatureBundles,
    tiles: Array,
    log2_width: int,
    n_skipped_rows: int,
    goes_left: Array,
    buffer: Array,
    row_indices: Array,
    node_ranges: Array,
) -> None:
    """Apply splits in order. Each child but the last takes its rows and leaves the rest to its next sibling.

    split_records, upper_bound, n_categories, categories : the fields of `PartitionRows`, in.
    bin_offsets, bin_max, is_categorical : the arrays of `DatasetMetadata`, in.
    tiles : uint8 or uint16 (n_tiles, n_stored_rows * 2**log2_width), in. Row-major bins of `2**log2_width`
        columns per tile. The rows of this block state follow the first `n_skipped_rows`.
    goes_left : the result of `get_acceptance_buffer`, overwritten.
    buffer : uint32 (n_rows,), overwritten.
    row_indices, node_ranges : the arrays of `BlockState`, in and out.
    """
    child = first_category = 0
    for record in split_records:
        source_id, root, feature = record[0], record[1], record[2]
        missing_branch, n_children = record[3], record[4]
        max_keys = bin_max[bin_offsets[feature] : bin_offsets[feature + 1]]
        column = bundles.feature_columns[feature]
        bins = tiles[column >> log2_width, (n_skipped_rows << log2_width) + column % (1 << log2_width) :]
        for branch in range(n_children - 1):
            listed = categories[first_category : first_category + n_categories[child]]
            accepts_missing, is_ordered = branch == missing_branch, not is_categorical[feature]
            mark_accepted_codes(
                bundles, feature, max_keys, is_ordered, upper_bound[child], listed, accepts_missing, goes_left
            )
            child_id = first_child_id + child
            for bag in range(2):
                start, stop = node_ranges[source_id, bag, 0], node_ranges[source_id, bag, 1]
                rows = row_indices[root, start:stop]
                middle = start + _partition_by_bin(bins, log2_width, goes_left, buffer, rows)
                node_ranges[child_id, bag, 0], node_ranges[child_id, bag, 1] = start, middle
                node_ranges[child_id + 1, bag, 0], node_ranges[child_id + 1, bag, 1] = middle, stop
            source_id = child_id + 1
            first_category += n_categories[child]
            child += 1
        child += 1


@helper
def mark_accepted_codes(
    bundles: FeatureBundles,
    feature: int,
    max_keys: Array,
    is_ordered: bool,
    upper_bound: int,
    categories: Array,
    accepts_missing: bool,
    is_accepted: Array,
) -> int:
    """Mark the values of the feature's column that one child accepts, and return the number of values.

    max_keys : int64 (n_bins,), in. The largest sort key of each of the feature's bins.
    categories : int64, in. The categories that the child lists.
    is_accepted : the result of `get_acceptance_buffer`, out.
    """
    is_bundled = bundles.feature_columns[feature] >= len(bundles.plain_features)
    by_bin = is_accepted[MAX_CODES * is_bundled :]
    for bin_index in range(len(max_keys)):
        by_bin[bin_index] = is_ordered & (max_keys[bin_index] <= upper_bound)
    for category in categories:
        by_bin[category + 1] = True
    by_bin[0] = accepts_missing  # Bin 0 holds the missing values.
    if not is_bundled:
        return len(max_keys)
    for code in range(MAX_CODES):
        is_accepted[code] = by_bin[bundles.bin_tables[feature, code]]
    return MAX_CODES


@helper
def _partition_by_bin(bins: Array, log2_width: int, goes_left: Array, buffer: Array, rows: Array) -> int:
    """Stably move the rows whose bin goes left to the front, and return their number.

    This is `partition_stably` fused with the bin lookup and prefetching, because it runs for every row at
    every level.

    bins : uint8 or uint16, in. The bin of `row` is at index `row << log2_width`.
    goes_left : uint8 (n_bins,), in.
    buffer : uint32 (at least n_rows,), overwritten.
    rows : uint32 (n_rows,), in and out. MAX_PREFETCH_DISTANCE entries after its end must be readable.
    """
    n_left, shift = unsigned(0), unsigned(log2_width & 63)
    if log2_width or _MIN_PREFETCH_STRIDE * len(rows) < len(bins):
        for row in rows[:MAX_PREFETCH_DISTANCE]:
            prefetch(bins, unsigned(row) << shift)
        for index in range(len(rows)):
            prefetch(bins, unsigned(rows[unsigned(index + MAX_PREFETCH_DISTANCE)]) << shift)
            row = rows[index]
            rows[n_left] = buffer[unsigned(index) - n_left] = row
            n_left += goes_left[bins[unsigned(row) << shift]]
    else:
        for index in range(len(rows)):
            row = rows[index]
            rows[n_left] = buffer[unsigned(index) - n_left] = row
            n_left += goes_left[bins[row]]
    right_rows = rows[n_left:]
    for index in range(len(right_rows)):
        right_rows[index] = buffer[index]
    return signed(n_left)


@inlined
def partition_stably(goes_right: Array, buffer: Array, rows: Array) -> int:
    """Stably partition rows between two children, and return the left child's row count.

    goes_right : integer (at least n_rows,), in. 0 or 1 for each entry of `rows`.
    buffer : integer (at least n_rows,), overwritten.
    rows : integer (n_rows,), in and out. The left child's rows end up first.
    """
    n_left = 0
    for index in range(len(rows)):
        # Write to both outputs and advance only one, which avoids an unpredictable branch.
        row = rows[index]
        rows[unsigned(n_left)] = buffer[unsigned(index - n_left)] = row
        n_left += 1 - goes_right[index]
    right_rows = rows[n_left:]
    for index in range(len(right_rows)):
        right_rows[index] = buffer[index]
    return n_left

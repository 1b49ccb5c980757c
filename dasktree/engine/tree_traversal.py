"""Routing all rows of a block through a finished tree, in one sequential read of their bins.

The tree becomes a transition table, which gives the next node for a node and a value of its feature's column.
Thresholds, categories, missing values and bundles then all cost the same three loads per row and level, with
no branch. A leaf leads to itself.
"""

import numpy as np

from dasktree.data.blocks import TILE_WIDTH, Block
from dasktree.data.bundles import MAX_CODES, FeatureBundles
from dasktree.data.metadata import BIN_DTYPES
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.partition import get_acceptance_buffer, mark_accepted_codes
from dasktree.model.tree import Tree
from dasktree.utils.arrays import CACHE_LINE_BYTES
from dasktree.utils.intrinsics import get_item_bits, prefetch
from dasktree.utils.jit import inlined, kernel, kernel_for, unsigned
from dasktree.utils.typing import Array

_MAX_NODES = 2**16  # The table's entries are uint16.
_MAX_TABLE_SIZE = 2**22
_MAX_ENTRIES_PER_ROW = 64  # Filling a larger table takes longer than partitioning the rows would.
_CHUNK_ROWS = 64
_GROUP_ROWS = 8  # The nodes of this many rows fit in registers.
_FourNodes = tuple[int, int, int, int]
_Table = tuple[Array, Array, int]
"""The `column_offsets`, `transitions` and `table_shift` of `_traverse_rows`."""


def _get_table_shift(block: Block) -> int:
    """Return the base-2 logarithm of the number of entries that the table has for each node."""
    return (max(block.metadata.max_n_bins, MAX_CODES) - 1).bit_length()


def is_traversable(tree: Tree, block: Block) -> bool:
    """Return whether the tree's transition table is small enough for `add_leaf_values`."""
    table_size = len(tree) << _get_table_shift(block)
    return len(tree) <= _MAX_NODES and table_size <= min(_MAX_TABLE_SIZE, _MAX_ENTRIES_PER_ROW * len(block))


def add_leaf_values(
    tree: Tree, block: Block, buffers: BufferPool, raw_predictions: Array, row_counts: Array
) -> None:
    """Add the tree's predictions to (n_outputs, n_rows) `raw_predictions`. No threshold may divide a bin.

    Unless `row_counts` is empty, this also adds each leaf's number of rows to it.
    """
    metadata, shift = block.metadata, _get_table_shift(block)
    transitions = buffers.get_array("traversal.transitions", (len(tree), 1 << shift), np.uint16)
    depth = _fill_transitions(
        tree.n_children,
        tree.feature,
        tree.missing_branch,
        tree.upper_bound,
        tree.n_categories,
        tree.categories,
        metadata.bin_offsets,
        metadata.bin_max,
        metadata.is_categorical,
        block.bundles,
        get_acceptance_buffer(buffers),
        transitions,
    )
    # With several tiles, a row's path reads more cache lines there than it does in the columns.
    tiles = block.tiled_bins if len(block.tiled_bins) == 1 else block.column_bins
    _, n_stored_rows, tile_width = tiles.shape
    tile_indices, tile_columns = np.divmod(block.bundles.feature_columns[tree.feature], tile_width)
    _traverse_rows(
        tiles.reshape(-1)[block.n_skipped_rows * tile_width :],
        tile_width,
        tile_indices * (n_stored_rows * tile_width) + tile_columns,
        transitions.reshape(-1),
        shift,
        depth,
        np.ascontiguousarray(tree.value.T),
        buffers.get_array("traversal.leaves", (_CHUNK_ROWS,), np.uint16),
        raw_predictions[tree.first_output :],
        row_counts,
    )


@kernel
def _fill_transitions(
    n_children: Array,
    features: Array,
    missing_branch: Array,
    upper_bound: Array,
    n_categories: Array,
    categories: Array,
    bin_offsets: Array,
    bin_max: Array,
    is_categorical: Array,
    bundles: FeatureBundles,
    is_accepted: Array,
    transitions: Array,
) -> int:
    """Fill a tree's transition table, and return its depth. The first six arguments are arrays of `Tree`.

    bin_offsets, bin_max, is_categorical : the arrays of `DatasetMetadata`, in.
    is_accepted : the result of `get_acceptance_buffer`, overwritten.
    transitions : uint16 (n_nodes, n_values), out.
    """
    first_child, level_stop, depth, first_category = 1, 1, 0, 0
    for node in range(len(n_children)):
        if node == level_stop:
            level_stop, depth = first_child, depth + 1
        last_child, feature = first_child + n_children[node] - 1, features[node]
        next_nodes = transitions[node]
        next_nodes[:] = last_child if n_children[node] else node
        for child in range(first_child, last_child):
            n_values = mark_accepted_codes(
                bundles,
                feature,
                bin_max[bin_offsets[feature] : bin_offsets[feature + 1]],
                not is_categorical[feature],
                upper_bound[child],
                categories[first_category : first_category + n_categories[child]],
                child - first_child == missing_branch[node],
                is_accepted,
            )
            for value in range(n_values):
                next_nodes[value] = min(next_nodes[value], child if is_accepted[value] else last_child)
            first_category += n_categories[child]
        first_child += n_children[node]
    return depth


@kernel_for(BIN_DTYPES, "bins")
def _traverse_rows(
    bins: Array,
    row_stride: int,
    column_offsets: Array,
    transitions: Array,
    table_shift: int,
    depth: int,
    values: Array,
    leaves: Array,
    raw_predictions: Array,
    row_counts: Array,
) -> None:
    """Find the leaves of a chunk of rows at a time, and add their values.

    bins : uint8 or uint16, in. A node tests `bins[column_offsets[node] + row * row_stride]`.
    transitions : uint16 (n_nodes << table_shift,), in.
    values : float64 (n_tree_outputs, n_nodes), in.
    leaves : uint16 (_CHUNK_ROWS,), overwritten.
    raw_predictions : float64 (at least n_tree_outputs, n_rows), in and out.
    row_counts : int64 (n_nodes,), in and out; or empty.
    """
    shift = unsigned(8 if get_item_bits(bins) == 8 else table_shift & 63)
    table = column_offsets, transitions, shift
    for start in range(0, raw_predictions.shape[1], _CHUNK_ROWS):
        chunk, chunk_leaves = bins[start * row_stride :], leaves[: raw_predictions.shape[1] - start]
        if row_stride == TILE_WIDTH:  # A constant stride frees the registers of the rows' offsets.
            _find_leaves(chunk, TILE_WIDTH, table, depth, chunk_leaves)
        else:
            _find_leaves(chunk, row_stride, table, depth, chunk_leaves)
        for output in range(len(values)):
            predictions, leaf_values = raw_predictions[output, start:], values[output]
            for row in range(len(chunk_leaves)):
                predictions[row] += leaf_values[chunk_leaves[row]]
        for row in range(len(chunk_leaves) if len(row_counts) else 0):
            row_counts[chunk_leaves[row]] += 1


@inlined
def _find_leaves(bins: Array, row_stride: int, table: _Table, depth: int, leaves: Array) -> None:
    """Move groups of rows down the tree together, so that their loads overlap."""
    line_size, root = 8 * CACHE_LINE_BYTES // get_item_bits(bins), unsigned(0)
    n_grouped = len(leaves) - len(leaves) % _GROUP_ROWS
    for start in range(0, n_grouped, _GROUP_ROWS):
        group = bins[unsigned(start * row_stride) :]
        for offset in range(0, _GROUP_ROWS * row_stride, line_size):
            prefetch(group, _CHUNK_ROWS * row_stride + offset)
        first_nodes = second_nodes = root, root, root, root
        for _ in range(depth):
            first_nodes = _get_next_nodes(group, 0, row_stride, table, first_nodes)
            second_nodes = _get_next_nodes(group, 4, row_stride, table, second_nodes)
        output = leaves[unsigned(start) :]
        output[0], output[1], output[2], output[3] = first_nodes
        output[4], output[5], output[6], output[7] = second_nodes
    for row in range(n_grouped, len(leaves)):
        node = root
        for _ in range(depth):
            node = _get_next_node(bins, row * row_stride, table, node)
        leaves[row] = node


@inlined
def _get_next_node(bins: Array, row_offset: int, table: _Table, node: int) -> int:
    column_offsets, transitions, shift = table
    value = unsigned(bins[unsigned(column_offsets[node] + row_offset)])
    return unsigned(transitions[(node << shift) + value])


@inlined
def _get_next_nodes(bins: Array, row: int, row_stride: int, table: _Table, nodes: _FourNodes) -> _FourNodes:
    """Advance four consecutive rows, from `row`, by one level."""
    return (
        _get_next_node(bins, row * row_stride, table, nodes[0]),
        _get_next_node(bins, (row + 1) * row_stride, table, nodes[1]),
        _get_next_node(bins, (row + 2) * row_stride, table, nodes[2]),
        _get_next_node(bins, (row + 3) * row_stride, table, nodes[3]),
    )

"""Histogram construction for tiles whose features have one dominant bin, such as zeros, nulls or indicators.

For such a sparse feature, only the rows outside its most frequent bin are added. That bin is then derived
as the total minus the other bins, as in LightGBM. The sums are exact, so the choice between this kernel and
the one in `dense_histogram` affects only the speed.

A tile is the row-major bins of TILE_WIDTH columns, and a quad is four adjacent bins in one integer. A word
is an int64 that packs a row's fixed-point statistics.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dasktree.data.blocks import MAX_PREFETCH_DISTANCE, TILE_WIDTH, Block, view_as_quads
from dasktree.data.metadata import DENSE_BIN_COUNT
from dasktree.utils.intrinsics import count_trailing_zeros, prefetch
from dasktree.utils.jit import helper, signed, unsigned
from dasktree.utils.typing import Array

_CHUNK_ROWS = 128  # This many rows stay in the L1 cache until all their bins have been added.
_N_TOTAL_REPLICAS = 8  # Consecutive rows add to different copies of a total, to avoid store-to-load stalls.
# For each class, the workspace has the sum added so far to each column, followed by the copies of the total.
_SUBTOTALS_PER_CLASS = TILE_WIDTH + _N_TOTAL_REPLICAS

_MIN_BLOCK_ROWS = 2**11
_SAMPLE_POSITIONS = np.random.default_rng(0).random(127)
# The cost of the sparse kernel in CPU cycles: per row of a tile, per dense column, and per infrequent bin.
_ROW_CYCLES, _DENSE_COLUMN_CYCLES, _INFREQUENT_BIN_CYCLES = 4.0, 1.6, 3.2
# In the dense kernel, the most frequent bins of features with DENSE_BIN_COUNT bins map to the same cache
# sets. Beyond this many such features the sets overflow, at this cost for each.
_MAX_ALIASED_COLUMNS, _CACHE_CONFLICT_CYCLES = 20, 6.0


class MostFrequentBins(NamedTuple):
    """The most frequent bin of each feature in a block, and the features for which it is skipped."""

    quads: Array
    """uint32 or uint64 (n_tiles, TILE_WIDTH // 4). The most frequent bins, packed four to an element."""
    sparse_masks: Array
    """int64 (n_tiles,). One bit for each sparse column of a tile. Zero selects the dense kernel."""

    @classmethod
    def from_block(cls, block: Block) -> MostFrequentBins:
        """Estimate the most frequent bins from a sample of rows, and select the cheaper kernel per tile."""
        n_tiles, _, tile_width = block.tiled_bins.shape
        if tile_width < TILE_WIDTH or len(block) < _MIN_BLOCK_ROWS:
            return cls(np.empty((0, 0), view_as_quads(block.tiled_bins).dtype), np.zeros(n_tiles, np.int64))
        sample_rows = block.n_skipped_rows + (_SAMPLE_POSITIONS * len(block)).astype(np.int64)
        sample = block.tiled_bins.take(sample_rows, axis=1)
        # A bin that holds more than half of the sample is its median.
        median_bins = np.ascontiguousarray(np.sort(sample, axis=1, kind="stable")[:, len(sample_rows) // 2])
        n_bins = np.zeros(median_bins.shape, np.int64)
        n_bins.flat[: block.bundles.n_columns] = np.diff(block.bundles.code_offsets)
        is_feature = n_bins > 0  # The last tile is padded.
        infrequent_fraction = (sample != median_bins[:, None]).mean(axis=1)
        is_sparse = is_feature & (infrequent_fraction < 0.5)

        column_costs = np.where(is_sparse, _INFREQUENT_BIN_CYCLES * infrequent_fraction, _DENSE_COLUMN_CYCLES)
        sparse_cost = _ROW_CYCLES + (column_costs * is_feature).sum(axis=1)
        n_aliased = (is_sparse & (n_bins == DENSE_BIN_COUNT)).sum(axis=1)
        n_conflicts = np.maximum(n_aliased - _MAX_ALIASED_COLUMNS, 0)
        dense_cost = is_feature.sum(axis=1) + _CACHE_CONFLICT_CYCLES * n_conflicts
        sparse_masks = (is_sparse << np.arange(TILE_WIDTH)).sum(axis=1)
        return cls(view_as_quads(median_bins), sparse_masks * (sparse_cost < dense_cost))


def get_workspace_size(n_classes: int) -> int:
    """Return the length of the workspace that `add_sparse_rows` needs."""
    return _CHUNK_ROWS + 2 * TILE_WIDTH + _SUBTOTALS_PER_CLASS * max(n_classes, 1)


@intrinsic
def _compare_bins(typing_context: Any, quads: Any, index: Any, other_quads: Any) -> Any:
    """Return a bit mask of the TILE_WIDTH bins from `quads[index]` that differ from `other_quads`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(quads.dtype.bitwidth // 4), TILE_WIDTH)
        left_address = builder.gep(context.make_array(quads)(context, builder, args[0]).data, [args[1]])
        right_address = context.make_array(other_quads)(context, builder, args[2]).data
        left, right = (
            builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)
            for address in (left_address, right_address)
        )
        differs = builder.icmp_unsigned("!=", left, right)
        return builder.zext(builder.bitcast(differs, ir.IntType(TILE_WIDTH)), ir.IntType(64))

    return numba.int64(quads, index, other_quads), codegen


@intrinsic
def _load_bin(typing_context: Any, quads: Any, index: Any) -> Any:
    """Return one bin from an array of quads. `index` counts bins, not quads."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(quads)(context, builder, args[0]).data
        bins = builder.bitcast(data, ir.IntType(quads.dtype.bitwidth // 4).as_pointer())
        return builder.zext(builder.load(builder.gep(bins, [args[1]])), ir.IntType(64))

    return numba.int64(quads, index), codegen


@helper
def add_sparse_rows(
    rows: Array,
    quads: Array,
    most_frequent_quads: Array,
    sparse_mask: int,
    bin_offsets: Array,
    words: Array,
    labels: Array,
    class_offsets: Array,
    workspace: Array,
    sums: Array,
) -> None:
    """Add the word of each of `rows` to `sums` at each column's offset plus its bin.

    rows : uint32 (n_rows,), in. MAX_PREFETCH_DISTANCE entries after its end must be readable.
    quads : uint32 or uint64, in. The row-major bins of a full-width tile, packed four to an element.
    most_frequent_quads, sparse_mask : the tile's entries of `MostFrequentBins`, in.
    bin_offsets : int64 (n_columns + 1,), in. The columns' offsets, plus the constant `bin_offsets[0]`.
    words : int64 (n_block_rows,), in.
    labels : uint16 (n_block_rows,), in. The class indices, or empty if they do not select the channel.
    class_offsets : int64 (n_classes,), in. Where each class's channel starts in `sums`.
    workspace : int64 (get_workspace_size(n_classes),), overwritten. It must be zero before the first call.
    sums : int64, in and out. The flat histogram.
    """
    pending, dense_columns = workspace[:_CHUNK_ROWS], workspace[_CHUNK_ROWS:]
    offsets, subtotals = workspace[_CHUNK_ROWS + TILE_WIDTH :], workspace[_CHUNK_ROWS + 2 * TILE_WIDTH :]
    n_columns, has_labels, n_dense = len(bin_offsets) - 1, len(labels) > 0, 0
    sparse_mask &= (1 << n_columns) - 1
    for column in range(n_columns):
        dense_columns[n_dense], offsets[column] = column, bin_offsets[column] - bin_offsets[0]
        n_dense += ~sparse_mask >> column & 1

    for start in range(0, len(rows), _CHUNK_ROWS):
        # Add the dense columns, and queue each row with a bit mask of its infrequent bins.
        n_pending = 0
        for index in range(start, min(start + _CHUNK_ROWS, len(rows))):
            future_row = unsigned(rows[unsigned(index + MAX_PREFETCH_DISTANCE // 2)])
            row = signed(rows[unsigned(index)])
            prefetch(quads, future_row * unsigned(TILE_WIDTH // 4))
            prefetch(words, future_row)
            word, label = words[unsigned(row)], signed(labels[unsigned(row)]) if has_labels else 0
            channel = sums[unsigned(class_offsets[unsigned(label)] if has_labels else 0) :]
            for column in dense_columns[:n_dense]:
                bin_index = offsets[unsigned(column)] + _load_bin(quads, row * TILE_WIDTH + column)
                channel[unsigned(bin_index)] += word
            replica = index & (_N_TOTAL_REPLICAS - 1)
            subtotals[unsigned(label * _SUBTOTALS_PER_CLASS + TILE_WIDTH + replica)] += word
            infrequent_mask = _compare_bins(quads, row * (TILE_WIDTH // 4), most_frequent_quads) & sparse_mask
            pending[unsigned(n_pending)] = row << TILE_WIDTH | infrequent_mask
            n_pending += infrequent_mask != 0
        # Each sweep adds one infrequent bin of every queued row, which needs no unpredictable branch.
        while n_pending:
            n_remaining = 0
            for entry in pending[:n_pending]:
                row, column = entry >> TILE_WIDTH, signed(count_trailing_zeros(unsigned(entry)))
                word, label = words[unsigned(row)], signed(labels[unsigned(row)]) if has_labels else 0
                bin_index = offsets[unsigned(column)] + _load_bin(quads, row * TILE_WIDTH + column)
                sums[unsigned(bin_index + (class_offsets[unsigned(label)] if has_labels else 0))] += word
                subtotals[unsigned(label * _SUBTOTALS_PER_CLASS + column)] += word
                pending[unsigned(n_remaining)] = remaining_entry = entry & (entry - 1)
                n_remaining += remaining_entry & sparse_mask != 0
            n_pending = n_remaining

    # Derive each sparse column's most frequent bin, and reset the subtotals for the next call.
    for label in range(max(len(class_offsets), 1)):
        class_subtotals = subtotals[label * _SUBTOTALS_PER_CLASS :][:_SUBTOTALS_PER_CLASS]
        channel = sums[class_offsets[label] if has_labels else 0 :]
        total = 0
        for partial_total in class_subtotals[TILE_WIDTH:]:
            total += partial_total
        for column in range(n_columns):
            bin_index = offsets[column] + _load_bin(most_frequent_quads, column)
            channel[bin_index] += (total - class_subtotals[column]) * (sparse_mask >> column & 1)
        class_subtotals[:] = 0

"""Histogram construction: for each node, the sum of its rows' packed statistics by feature and bin.

Most of the training time is spent here. A pass costs one int64 addition per in-bag row, column and word.

Bins are stored row-major in tiles of up to TILE_WIDTH columns. The kernel processes one node and one tile at
a time, so that the tile's histograms stay in the CPU cache. The loops over a tile's rows are in
`dense_histogram` and `sparse_histogram`. If a block has bundles (see `data.bundles`), its rows are summed by
code, and those sums are then converted to sums by bin.

A word is an int64 that packs a row's fixed-point statistics, and a channel is the array of one word's sums by
bin (see `fixed_point`). A quad is four adjacent columns of a row, which are read with one load.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktree.data.blocks import TILE_WIDTH, view_as_quads
from dasktree.data.bundles import FeatureBundles, add_code_sums_to_bins, decode_bin
from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.dense_histogram import add_dense_rows
from dasktree.engine.executor import SumQuery
from dasktree.engine.fixed_point import FLUSH_INTERVAL, flush_accumulators
from dasktree.engine.shared_sums import SharedSums, acquire_slice, release_slice
from dasktree.engine.sparse_histogram import add_sparse_rows, get_workspace_size
from dasktree.utils.intrinsics import get_item_bits
from dasktree.utils.jit import helper, inlined, kernel_for, signed, unsigned
from dasktree.utils.typing import Array

_MAX_CODE_SUMS = 2**22  # The limit on the elements of one tile's histogram by code.


@dataclass(frozen=True, eq=False)
class HistogramQuery(SumQuery):
    """Builds an int64 (n_channels, n_bins) histogram for each node, over a contiguous range of features."""

    node_ids: Array
    root_indices: Array
    n_channels: int
    first_feature: int
    """The start of the feature range, which must be a multiple of 4."""
    n_bins: int
    """The total number of bins of the features in the range."""
    n_compact: int = 0
    """The number of nodes, at the end of `node_ids`, in which no bin can overflow a quantized word. Their
    histograms have a single channel of unflushed words."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(n_nodes, n_channels, n_bins), or (total number of channels, n_bins) if some nodes are compact."""
        if not self.n_compact:
            return len(self.node_ids), self.n_channels, self.n_bins
        return (len(self.node_ids) - self.n_compact) * self.n_channels + self.n_compact, self.n_bins

    @property
    def slice_offsets(self) -> Array:
        """Where each node's histogram starts in the flat result, followed by its size."""
        nodes, n_full = np.arange(len(self.node_ids) + 1), len(self.node_ids) - self.n_compact
        return (nodes + np.minimum(nodes, n_full) * (self.n_channels - 1)) * self.n_bins

    def split_result(self, result: Array) -> tuple[Array, Array]:
        """Return views of the full and the compact histograms, each as (n_nodes, n_channels, n_bins)."""
        n_full, channels = len(self.node_ids) - self.n_compact, result.reshape(-1, self.n_bins)
        full = channels[: n_full * self.n_channels].reshape(n_full, self.n_channels, self.n_bins)
        compact = channels[n_full * self.n_channels :].reshape(self.n_compact, 1, self.n_bins)
        return full, compact

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: SharedSums) -> None:
        block, layout = state.block, state.layout
        all_offsets = block.metadata.bin_offsets
        first_bin = all_offsets[self.first_feature]
        stop_feature = all_offsets.searchsorted(first_bin + self.n_bins)
        bin_offsets = all_offsets[self.first_feature : stop_feature + 1] - first_bin
        quads = view_as_quads(block.tiled_bins)
        n_workspace = get_workspace_size(len(layout.class_channels))
        n_quantized = self.n_bins if layout.is_quantized else 0
        zeros = buffers.get_array("histogram.zeros", (n_workspace + n_quantized,))
        zeros.fill(0)
        arrays = _HistogramArrays(
            row_ranges=state.node_ranges.read()[self.node_ids, IN_BAG],
            root_indices=self.root_indices,
            row_indices=state.row_indices.read(),
            packed_statistics=state.packed_statistics.read(),
            labels=state.channel_labels,
            class_offsets=layout.class_channels * self.n_bins,
            row_fields=layout.row_fields,
            histogram_fields=layout.histogram_fields,
            sparse_masks=state.most_frequent_bins.sparse_masks,
            quads_per_row=quads.shape[2],
            n_skipped_rows=block.n_skipped_rows,
            first_feature=self.first_feature,
            bin_offsets=bin_offsets,
            n_full=len(self.node_ids) - self.n_compact,
            workspace=zeros[:n_workspace],
            quantized_sums=zeros[n_workspace:],
            result=accumulator,
        )
        code_arrays = None if block.bundles.is_trivial else self._make_code_arrays(state, buffers)
        _build_histograms(quads.reshape(len(quads), -1), state.most_frequent_bins.quads, arrays, code_arrays)

    def _make_code_arrays(self, state: BlockState, buffers: BufferPool) -> _CodeArrays:
        layout, bundles = state.layout, state.block.bundles
        n_channels = 1 if layout.is_quantized else self.n_channels
        n_tile_codes = bundles.count_tile_codes(TILE_WIDTH)
        if n_channels * n_tile_codes > _MAX_CODE_SUMS:
            n_tile_codes = 0
        sums = buffers.get_array("histogram.code_sums", (n_channels, n_tile_codes))
        sums.fill(0)
        return _CodeArrays(
            bundles=bundles,
            global_bin_offsets=state.block.metadata.bin_offsets,
            class_offsets=layout.class_channels * n_tile_codes,
            prefixes=buffers.get_array("histogram.prefixes", (len(bundles.summed_codes) + 1,)),
            sums=sums,
            flat_sums=sums.reshape(-1),
        )


class _HistogramArrays(NamedTuple):
    """The kernel's arguments, other than those whose dtype depends on the bins."""

    row_ranges: Array
    """uint32 (n_nodes, 2). The start and stop of each node's rows in `row_indices`."""
    root_indices: Array
    row_indices: Array
    packed_statistics: Array
    labels: Array
    """uint16 (n_rows,). The class indices, or empty if they do not select the channel."""
    class_offsets: Array
    """int64 (n_classes,). Where each class's first channel starts in a flat histogram."""
    row_fields: Array
    histogram_fields: Array
    sparse_masks: Array
    quads_per_row: int
    n_skipped_rows: int
    """The number of rows of the tiles that precede those of the block state."""
    first_feature: int
    bin_offsets: Array
    """int64 (n_features + 1,). Where each feature, from `first_feature`, starts in a channel."""
    n_full: int
    """The number of leading nodes that are not compact."""
    workspace: Array
    """int64 (get_workspace_size(n_classes),), overwritten. It must be zero on entry."""
    quantized_sums: Array
    """int64 (n_bins,), zero on entry and on exit. Empty if the layout is exact."""
    result: SharedSums


class _CodeArrays(NamedTuple):
    """The further arguments for a block with bundles."""

    bundles: FeatureBundles
    global_bin_offsets: Array
    """int64 (n_all_features + 1,)."""
    class_offsets: Array
    """int64 (n_classes,). Where each class's first channel starts in `flat_sums`."""
    prefixes: Array
    """int64 (len(bundles.summed_codes) + 1,), overwritten."""
    sums: Array
    """int64 (n_channels, n_tile_codes), zero on entry and on exit. One tile's histogram by code. It has one
    channel if the layout is quantized, and no columns if it would be too large."""
    flat_sums: Array
    """A one-dimensional view of `sums`."""


@kernel_for([np.uint32, np.uint64], "tiles", "most_frequent_quads")
def _build_histograms(
    tiles: Array, most_frequent_quads: Array, arrays: _HistogramArrays, codes: _CodeArrays | None
) -> None:
    """Add the rows of a block to the histograms of several nodes.

    tiles : uint32 or uint64 (n_tiles, n_stored_rows * quads_per_row), in. Quads of 8-bit or 16-bit bins.
    most_frequent_quads : the array of `MostFrequentBins`, in.
    codes : None if the block has no bundles. Numba compiles each case separately.
    """
    for position in range(len(arrays.row_ranges)):
        node = (arrays.result.first_slice + position) % len(arrays.row_ranges)
        root, row_range = arrays.root_indices[node], arrays.row_ranges[node]
        rows = arrays.row_indices[root, row_range[0] : row_range[1]]
        if not len(rows):
            continue
        replica = acquire_slice(arrays.result, node)
        histogram = arrays.result.replicas[replica, arrays.result.slice_offsets[node] :]
        needs_flush = len(arrays.quantized_sums) > 0 and node < arrays.n_full
        if codes is None:
            _add_plain_node(tiles, most_frequent_quads, arrays, root, rows, needs_flush, histogram)
        else:
            _add_bundled_node(tiles, most_frequent_quads, arrays, codes, root, rows, needs_flush, histogram)
        release_slice(arrays.result, node, replica)


@inlined
def _add_plain_node(
    tiles: Array,
    most_frequent_quads: Array,
    arrays: _HistogramArrays,
    root: int,
    rows: Array,
    needs_flush: bool,
    histogram: Array,
) -> None:
    """Add a node's rows to its flat histogram, one tile at a time."""
    tile_width, n_bins = 4 * arrays.quads_per_row, arrays.bin_offsets[-1]
    sums, feature = arrays.quantized_sums if needs_flush else histogram, 0
    while feature < len(arrays.bin_offsets) - 1:
        tile, first_column = divmod(arrays.first_feature + feature, tile_width)
        offsets = arrays.bin_offsets[feature : feature + tile_width - first_column + 1]
        for start in range(0, len(rows), FLUSH_INTERVAL):
            tile_rows = tile, first_column, root, rows[start : start + FLUSH_INTERVAL]
            output = offsets, arrays.class_offsets, n_bins, sums[offsets[0] :]
            _add_tile_rows(tiles, most_frequent_quads, arrays, *tile_rows, *output)
            if needs_flush:
                fields = arrays.row_fields, arrays.histogram_fields
                flush_accumulators(*fields, offsets[0], offsets[-1], sums, histogram)
        feature += tile_width - first_column


@inlined
def _add_bundled_node(
    tiles: Array,
    most_frequent_quads: Array,
    arrays: _HistogramArrays,
    codes: _CodeArrays,
    root: int,
    rows: Array,
    needs_flush: bool,
    histogram: Array,
) -> None:
    """Add a node's rows to its flat histogram, by summing each tile's codes and converting them to bins."""
    bundles, n_bins = codes.bundles, arrays.bin_offsets[-1]
    first_bin = codes.global_bin_offsets[arrays.first_feature]
    conversion_cost = len(codes.sums) * (len(bundles.summed_codes) + bundles.code_offsets[-1] // 2)
    sums = arrays.quantized_sums if needs_flush else histogram
    # Equal chunks avoid a last one that is too small to amortize its conversion.
    n_chunks = -(-len(rows) // FLUSH_INTERVAL)
    for chunk_index in range(n_chunks):
        chunk = rows[len(rows) * chunk_index // n_chunks : len(rows) * (chunk_index + 1) // n_chunks]
        decoding_cost = 2 * len(chunk) * len(arrays.bin_offsets) * arrays.packed_statistics.shape[1]
        if decoding_cost < conversion_cost + len(chunk) * len(bundles.code_offsets) or not codes.sums.size:
            _add_decoded_rows(tiles, arrays, bundles, root, chunk, sums)
        else:
            for tile in range(len(tiles)):
                offsets = bundles.code_offsets[tile * TILE_WIDTH : (tile + 1) * TILE_WIDTH + 1]
                output = offsets, codes.class_offsets, codes.sums.shape[1], codes.flat_sums
                _add_tile_rows(tiles, most_frequent_quads, arrays, tile, 0, root, chunk, *output)
                for channel in range(len(codes.sums)):
                    add_code_sums_to_bins(
                        bundles,
                        codes.global_bin_offsets,
                        tile,
                        TILE_WIDTH,
                        first_bin,
                        codes.prefixes,
                        codes.sums[channel],
                        sums[channel * n_bins : (channel + 1) * n_bins],
                    )
        if needs_flush:
            flush_accumulators(arrays.row_fields, arrays.histogram_fields, 0, n_bins, sums, histogram)


@inlined
def _add_tile_rows(
    tiles: Array,
    most_frequent_quads: Array,
    arrays: _HistogramArrays,
    tile: int,
    first_column: int,
    root: int,
    rows: Array,
    offsets: Array,
    class_offsets: Array,
    channel_size: int,
    sums: Array,
) -> None:
    """Add `rows` to the flat histogram `sums`, for the columns of a tile from `first_column`.

    rows : uint32 (n_rows,), in. MAX_PREFETCH_DISTANCE entries after its end must be readable.
    offsets : int64 (n_columns + 1,), in. Where each column starts in a channel, up to a constant. The first
        starts at `sums[0]`.
    """
    quads = tiles[tile, arrays.n_skipped_rows * arrays.quads_per_row + first_column // 4 :]
    for word_index in range(arrays.packed_statistics.shape[1]):
        words, channel = arrays.packed_statistics[root, word_index], sums[word_index * channel_size :]
        args = offsets, words, arrays.labels, class_offsets, arrays.workspace, channel
        if arrays.sparse_masks[tile] and not first_column:
            add_sparse_rows(rows, quads, most_frequent_quads[tile], arrays.sparse_masks[tile], *args)
        else:
            add_dense_rows(rows, quads, unsigned(arrays.quads_per_row), *args)


@helper
def _add_decoded_rows(
    tiles: Array, arrays: _HistogramArrays, bundles: FeatureBundles, root: int, rows: Array, sums: Array
) -> None:
    """Add `rows` to the flat histogram `sums` feature by feature, which is faster for a few rows."""
    code_bits, n_bins = get_item_bits(tiles) // 4, arrays.bin_offsets[-1]
    for index in range(len(arrays.bin_offsets) - 1):
        feature = arrays.first_feature + index
        tile, column = divmod(bundles.feature_columns[feature], TILE_WIDTH)
        quads = tiles[tile, arrays.n_skipped_rows * arrays.quads_per_row + column // 4 :]
        for word_index in range(arrays.packed_statistics.shape[1]):
            words = arrays.packed_statistics[root, word_index]
            channel = sums[word_index * n_bins + arrays.bin_offsets[index] :]
            for row in rows:
                quad = signed(quads[unsigned(row * arrays.quads_per_row)])
                code = quad >> code_bits * (column & 3) & (1 << code_bits) - 1
                class_offset = arrays.class_offsets[arrays.labels[row]] if len(arrays.labels) else 0
                channel[unsigned(class_offset + decode_bin(bundles, feature, code))] += words[row]

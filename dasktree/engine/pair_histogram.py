"""Histograms of only the (node, feature) pairs that a splitter requests, with no cache or subtraction.

A histogram over all features costs time proportional to the total number of bins, however few rows the node
has. For small nodes that sample their features, it is cheaper to build each requested pair on demand.

A word is an int64 that packs a row's fixed-point statistics, and a channel is the array of one word's sums by
bin (see `fixed_point`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dasktree.data.metadata import BIN_DTYPES
from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, SumQuery
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.histogram_pool import HistogramBatches, HistogramGetter, HistogramView
from dasktree.engine.nodes import Nodes, Splits
from dasktree.utils.intrinsics import prefetch
from dasktree.utils.jit import kernel_for, signed, unsigned
from dasktree.utils.typing import Array

_CHUNK_ROWS = 512  # This many rows stay in the L1 cache while all of a node's features are added.
_MAX_RESULT_SIZE = 2**18  # The number of int64 elements in one query result.
_MAX_BATCH_PAIRS = 2**18  # The number of (node, feature) pairs of the nodes that are searched together.


@dataclass(frozen=True, eq=False)
class PairHistogramQuery(SumQuery):
    """Builds the histograms of (node, feature) pairs, concatenated along the bin axis.

    The arrays have one entry per pair, and the pairs of a node must be adjacent.
    """

    node_ids: Array
    root_indices: Array
    features: Array
    bin_offsets: Array
    shape: tuple[int, ...]
    """(1, n_channels, total number of bins)."""

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        block = state.block
        _build_pair_histograms(
            self.node_ids,
            self.root_indices,
            self.features,
            self.bin_offsets,
            state.node_ranges.read(),
            state.row_indices.read(),
            block.tiled_bins.reshape(len(block.tiled_bins), -1),
            block.tiled_bins.shape[2],
            block.n_skipped_rows,
            state.packed_statistics.read(),
            state.channel_labels,
            state.layout.class_channels,
            buffers.get_array("pair_histogram.workspace", (3, _CHUNK_ROWS)),
            self.shape[2],
            accumulator.reshape(-1),
        )


@kernel_for(BIN_DTYPES, "tiles")
def _build_pair_histograms(
    node_ids: Array,
    root_indices: Array,
    features: Array,
    bin_offsets: Array,
    node_ranges: Array,
    row_indices: Array,
    tiles: Array,
    tile_width: int,
    n_skipped_rows: int,
    packed_statistics: Array,
    labels: Array,
    class_channels: Array,
    workspace: Array,
    n_bins: int,
    sums: Array,
) -> None:
    """Add one block's in-bag rows to the histogram of each pair.

    node_ids, root_indices, features, bin_offsets : int64 (n_pairs,), in.
    node_ranges, row_indices, packed_statistics : the arrays of `BlockState`, in.
    tiles : uint8 or uint16 (n_tiles, n_stored_rows * tile_width), in. Row-major bins. The rows of this block
        state follow the first `n_skipped_rows`.
    labels : uint16 (n_rows,), in. The class indices, or empty if they do not select the channel.
    class_channels : int64 (n_classes,), in.
    workspace : int64 (3, _CHUNK_ROWS), overwritten.
    sums : int64 (n_channels * n_bins,), in and out.
    """
    row_offsets, channel_offsets, chunk_words = workspace[0], workspace[1], workspace[2]
    first_pair = 0
    while first_pair < len(node_ids):
        node_id, root, stop_pair = node_ids[first_pair], root_indices[first_pair], first_pair + 1
        while stop_pair < len(node_ids) and node_ids[stop_pair] == node_id:
            stop_pair += 1
        stop = signed(node_ranges[node_id, IN_BAG, 1])
        for start in range(signed(node_ranges[node_id, IN_BAG, 0]), stop, _CHUNK_ROWS):
            rows = row_indices[root, start : min(start + _CHUNK_ROWS, stop)]
            for word_index in range(packed_statistics.shape[1]):
                words = packed_statistics[root, word_index]
                for index in range(len(rows)):
                    row = rows[index]
                    row_offsets[index], chunk_words[index] = (row + n_skipped_rows) * tile_width, words[row]
                    prefetch(tiles[features[first_pair] // tile_width], row_offsets[index])
                    channel = word_index + (class_channels[labels[row]] if len(labels) else 0)
                    channel_offsets[index] = channel * n_bins
                for pair in range(first_pair, stop_pair):
                    bins = tiles[features[pair] // tile_width, features[pair] % tile_width :]
                    histogram = sums[bin_offsets[pair] :]
                    for index in range(len(rows)):
                        bin_index = unsigned(bins[unsigned(row_offsets[index])])
                        histogram[unsigned(channel_offsets[index]) + bin_index] += chunk_words[index]
        first_pair = stop_pair


class PairHistogramSource:
    """A `HistogramSource` that builds the histogram of each pair when it is requested."""

    def __init__(
        self, executor: Executor, layout: FixedPointLayout, splits_by_depth: Sequence[Splits]
    ) -> None:
        self._executor, self._layout = executor, layout

    def iterate_batches(self, frontier: Nodes, splittable: Array) -> Iterator[tuple[Array, HistogramGetter]]:
        metadata, node_indices = self._executor.metadata, np.flatnonzero(splittable)
        # For each node, the splitter stores an 8-byte gain per feature and one byte per bin.
        batch_size = max(_MAX_BATCH_PAIRS // max(len(metadata.columns), metadata.max_n_bins // 8), 1)
        for start in range(0, len(node_indices), batch_size):
            batch = node_indices[start : start + batch_size]
            yield batch, partial(self._build_histograms, frontier.node_id[batch], frontier.root_index[batch])

    def _build_histograms(
        self, node_ids: Array, root_indices: Array, node_indices: Array, features: Array
    ) -> HistogramBatches:
        """Implement `HistogramGetter` for the nodes `node_ids`."""
        metadata, n_channels = self._executor.metadata, self._layout.n_channels
        pairs_per_query = max(_MAX_RESULT_SIZE // (n_channels * metadata.max_n_bins), 1)
        for start in range(0, len(node_indices), pairs_per_query):
            pairs = slice(start, start + pairs_per_query)
            nodes, n_bins = node_indices[pairs], metadata.n_bins[features[pairs]]
            bin_offsets = n_bins.cumsum() - n_bins
            shape = 1, n_channels, int(bin_offsets[-1] + n_bins[-1])
            query = PairHistogramQuery(
                node_ids[nodes], root_indices[nodes], features[pairs], bin_offsets, shape
            )
            histograms = self._executor.run_query(query)
            yield pairs, HistogramView(self._layout, histograms, np.zeros_like(n_bins), bin_offsets)

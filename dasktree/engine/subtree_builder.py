"""The task that gathers the rows of some small nodes and grows their subtrees on one thread.

To gather rows is to copy them from all blocks to one thread, so no histogram is transferred. Unconstrained
greedy splits are found by `subtree_kernel`. For any other splitter, the gathered rows become a small
in-memory dataset on which the subtrees grow level by level.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from dasktree.data.blocks import StoredBlock
from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import RowArrays
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.level_builder import LevelBuilder
from dasktree.engine.local_executor import LocalExecutor
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.pair_histogram import PairHistogramSource
from dasktree.engine.sparse_node_sums import compress_splits
from dasktree.engine.split_selection import CONSTANT_TARGET
from dasktree.engine.splitter import BestSplitter, Splitter
from dasktree.engine.subtree_kernel import GatheredRows, build_subtrees
from dasktree.model.tree import get_segment_indices
from dasktree.utils.jit import kernel
from dasktree.utils.resources import Resources
from dasktree.utils.typing import Array


@dataclass(frozen=True, eq=False)
class _SubtreeRows:
    """The gathered rows of a task. As a state update, it creates the task's nodes from them."""

    layout: FixedPointLayout
    tiles: Array
    """uint8 or uint16 (n_tiles, n_rows, tile_width). The bins."""
    targets: Array
    packed_statistics: Array
    """int64 (n_words, n_rows)."""
    row_indices: Array
    """int64 (n_rows,). Grouped by node."""
    row_counts: Array
    """int64 (n_nodes,)."""

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        def list_rows(row_indices: Array) -> tuple[int, int]:
            row_indices[0] = self.row_indices
            return len(state), len(state)

        state.layout = self.layout
        state.packed_statistics.allocate((1, *self.packed_statistics.shape), buffers)[0] = (
            self.packed_statistics
        )
        state.reset_roots(1, list_rows, buffers)
        state.divide_root(self.row_counts, buffers)


@dataclass(frozen=True, eq=False)
class SubtreeTask:
    """A `GatherTask` that grows up to `max_levels` levels below each of `nodes`."""

    nodes: Nodes
    splitter: Splitter
    layout: FixedPointLayout
    max_levels: float

    def gather_rows(self, state: BlockState) -> RowArrays:
        """Return the row count of each node, and the packed statistics, bins and targets of those rows."""
        block, packed_statistics = state.block, state.packed_statistics.read()
        row_ranges = state.node_ranges.read()[self.nodes.node_id, IN_BAG]
        row_counts = (row_ranges[:, 1] - row_ranges[:, 0]).astype(np.int64)
        rows = np.empty(row_counts.sum(), np.int64)
        words = np.empty((packed_statistics.shape[1], len(rows)), np.int64)
        _copy_node_rows(
            row_ranges, self.nodes.root_index, state.row_indices.read(), packed_statistics, rows, words
        )
        # Each block has different bundles, so they are decoded before the blocks' rows are combined.
        return row_counts, words, block.copy_unbundled_tiles(rows), block.target.take(rows)

    def run(
        self, metadata: DatasetMetadata, block_rows: Sequence[RowArrays], buffers: BufferPool
    ) -> tuple[Array, Splits]:
        """Return the sums of `nodes`, and all splits in breadth-first order, with node IDs from zero."""
        rows = self._concatenate_blocks(block_rows)
        if (fused_splitter := self.splitter.fused_splitter) is not None:
            node_sums, splits = self._grow_in_kernel(metadata, fused_splitter, rows, buffers)
            return node_sums, compress_splits(splits)
        return self.nodes.sums, self._grow_by_level(metadata, rows)

    def _concatenate_blocks(self, block_rows: Sequence[RowArrays]) -> _SubtreeRows:
        row_counts, words, tiles, targets = zip(*block_rows, strict=True)
        # The rows are stored in one segment per (block, node). List the segments by node instead.
        segment_sizes = np.array(row_counts)
        segments_by_node = np.arange(segment_sizes.size).reshape(segment_sizes.shape).T.ravel()
        return _SubtreeRows(
            layout=self.layout,
            tiles=_concatenate_tiles(tiles),
            targets=np.concatenate(targets),
            packed_statistics=np.concatenate(words, axis=1),
            row_indices=get_segment_indices(segment_sizes.ravel(), segments_by_node),
            row_counts=segment_sizes.sum(axis=0),
        )

    def _grow_in_kernel(
        self, metadata: DatasetMetadata, splitter: BestSplitter, rows: _SubtreeRows, buffers: BufferPool
    ) -> tuple[Array, Splits]:
        tiles, class_channels = rows.tiles, self.layout.class_channels
        _, n_rows, tile_width = tiles.shape
        tile_indices, tile_columns = np.divmod(np.arange(len(metadata.columns)), tile_width)
        targets = rows.targets if splitter.stopping_rule == CONSTANT_TARGET else rows.targets[:0]
        kernel_rows = GatheredRows(
            bin_bytes=cast(Array, tiles.base),
            feature_offsets=(tile_indices * (n_rows * tile_width) + tile_columns) * tiles.itemsize,
            row_stride=tile_width * tiles.itemsize,
            bin_mask=256**tiles.itemsize - 1,
            packed_statistics=rows.packed_statistics,
            first_channels=class_channels[rows.targets] if len(class_channels) else class_channels,
            targets=targets.astype(np.float64, copy=False),
            row_indices=rows.row_indices,
        )
        nodes = self.nodes
        if not nodes.depth:  # Roots have had no histogram, so their sums are still unknown.
            nodes = nodes._replace(sums=kernel_rows.compute_node_sums(self.layout, rows.row_counts))
        splits = build_subtrees(
            metadata, splitter, self.layout, kernel_rows, nodes, rows.row_counts, self.max_levels, buffers
        )
        return nodes.sums, splits

    def _grow_by_level(self, metadata: DatasetMetadata, rows: _SubtreeRows) -> Splits:
        if metadata.stores_raw_values:  # Only the bins were gathered.
            metadata = replace(metadata, stores_raw_values=False)
        block = StoredBlock(
            metadata, (), first_row=0, tiled_bins=rows.tiles, column_bins=None, target=rows.targets
        )
        n_nodes = len(self.nodes.node_id)
        nodes = self.nodes._replace(node_id=np.arange(n_nodes), root_index=np.zeros(n_nodes, np.int64))
        with LocalExecutor(metadata, [block], Resources(memory_limit=math.inf, n_threads=1)) as executor:
            executor.apply_update(rows)
            levels = LevelBuilder(executor, self.splitter, self.layout, PairHistogramSource, nodes)
            while (
                len(levels.splits_by_depth) < self.max_levels
                and (splittable := levels.mark_splittable()).any()
            ):
                levels.add_level(Splits.concatenate(levels.find_splits(splittable)))
        return Splits.concatenate(levels.splits_by_depth)


def _concatenate_tiles(block_tiles: Sequence[Array]) -> Array:
    """Concatenate tiles along the row axis. The result's `base` is its bytes, padded for 8-byte loads."""
    (n_tiles, _, tile_width), dtype = block_tiles[0].shape, block_tiles[0].dtype
    shape = n_tiles, sum(tiles.shape[1] for tiles in block_tiles), tile_width
    padded_bytes = np.empty(math.prod(shape) * dtype.itemsize + 8, np.uint8)
    return np.concatenate(block_tiles, axis=1, out=np.ndarray(shape, dtype, padded_bytes))


@kernel
def _copy_node_rows(
    row_ranges: Array,
    root_indices: Array,
    row_indices: Array,
    packed_statistics: Array,
    copied_rows: Array,
    copied_words: Array,
) -> None:
    """Concatenate the row indices and the packed statistics of several nodes.

    row_ranges : uint32 (n_nodes, 2), in. The start and stop of each node's rows in `row_indices`.
    root_indices : int64 (n_nodes,), in.
    row_indices, packed_statistics : the arrays of `BlockState`, in.
    copied_rows : int64 (n_copied,), out.
    copied_words : int64 (n_words, n_copied), out.
    """
    start = 0
    for node in range(len(row_ranges)):
        rows = row_indices[root_indices[node], row_ranges[node, 0] : row_ranges[node, 1]]
        target_rows = copied_rows[start:]
        for index in range(len(rows)):
            target_rows[index] = rows[index]
        for word in range(len(copied_words)):
            source, target = packed_statistics[root_indices[node], word], copied_words[word, start:]
            for index in range(len(rows)):
                target[index] = source[rows[index]]
        start += len(rows)

"""A query that applies an array function to the rows of some nodes, one chunk at a time.

Each block keeps its row indices grouped by node, so a node's rows are one contiguous range. The query copies
those ranges into chunks of bounded size, which keeps a worker's memory independent of the size of the nodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.fixed_point import WEIGHT
from dasktree.stats.row_chunks import RowChunk, compute_weight_unit
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

# These are not powers of two, which would map the columns of a chunk to the same cache sets.
_VALUES_PER_CHUNK = 250_000
_MIN_CHUNK_ROWS = 72
_MAX_CHUNK_ROWS = 33_000


class NodeRanges(NamedTuple):
    """Identifies the rows of some nodes."""

    node_ids: Array
    """(n_nodes,)."""
    root_indices: Array
    """(n_nodes,): the index of each node's tree among those that grow together."""
    bag: int = IN_BAG
    """Selects either the training rows (IN_BAG) or the held-out rows (OUT_OF_BAG)."""
    excluded_nodes: Array | None = None
    """(n_nodes, 2): the IDs of the first and last of consecutive descendants whose rows to skip, or -1."""

    def iterate_chunks(
        self, state: BlockState, buffers: BufferPool, values_per_row: int
    ) -> Iterator[RowChunk]:
        """Yield the nodes' rows in one block. Each chunk is valid until the next one is yielded.

        `values_per_row` is about how many values the caller loads per row. It only sets the chunk size.
        """
        ranges, range_nodes = self._get_ranges(state)
        chunk_size = min(max(_VALUES_PER_CHUNK // values_per_row, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
        rows, node_indices, labels = buffers.get_array("row_aggregation.indices", (3, chunk_size))
        weights = buffers.get_array("row_aggregation.weights", (chunk_size,), np.float64)
        row_indices, packed_statistics = state.row_indices.read(), state.packed_statistics.read()
        row_fields = state.layout.row_fields
        weight_fields = row_fields[row_fields["statistic_index"] == WEIGHT]
        block_labels = state.block.target if len(state.layout.class_weights) else np.empty(0, np.uint16)
        weight_scale = 1 / compute_weight_unit(state.block.metadata)
        next_range = 0
        while next_range < len(ranges):
            next_range, n_rows = _fill_chunk(
                row_indices,
                packed_statistics,
                weight_fields,
                block_labels,
                weight_scale,
                self.root_indices,
                range_nodes,
                next_range,
                ranges,
                rows,
                node_indices,
                labels,
                weights,
            )
            if n_rows:
                yield RowChunk(
                    state,
                    buffers,
                    self.root_indices,
                    rows[:n_rows],
                    node_indices[:n_rows],
                    weights[:n_rows],
                    labels[:n_rows],
                )

    def _get_ranges(self, state: BlockState) -> tuple[Array, Array]:
        """Return the (n_ranges, 2) starts and stops in the block's row indices, and each range's node."""
        all_ranges = state.node_ranges.read()[:, self.bag]
        ranges, range_nodes = all_ranges[self.node_ids].astype(np.int64), np.arange(len(self.node_ids))
        if self.excluded_nodes is None:
            return ranges, range_nodes
        # Each node gets two ranges, before and after the excluded rows. The second is empty if none is.
        excluded = np.where(self.excluded_nodes < 0, ranges[:, 1:], all_ranges[self.excluded_nodes, [0, 1]])
        return np.column_stack([ranges[:, 0], excluded, ranges[:, 1]]).reshape(-1, 2), range_nodes.repeat(2)


@dataclass(frozen=True, eq=False)
class RowChunkQuery:
    """An executor query that calls `accumulate_chunk(chunk, accumulator)` on every chunk of some rows."""

    node_ranges: NodeRanges
    accumulate_chunk: Callable[[RowChunk, Array], None]
    shape: tuple[int, ...]
    """The shape of the int64 accumulator."""
    values_per_row: int = 1
    """About how many values `accumulate_chunk` loads per row, which sets the chunk size."""
    merge: np.ufunc = np.add
    """Combines the accumulators of different threads and workers."""
    identity: int = 0
    """The accumulator's initial value, which must be the identity of `merge`."""
    slice_offsets = None

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        """Add one block's rows to the accumulator."""
        for chunk in self.node_ranges.iterate_chunks(state, buffers, self.values_per_row):
            self.accumulate_chunk(chunk, accumulator)


@kernel
def _fill_chunk(
    row_indices: Array,
    packed_statistics: Array,
    weight_fields: Array,
    block_labels: Array,
    weight_scale: float,
    root_indices: Array,
    range_nodes: Array,
    next_range: int,
    ranges: Array,
    rows: Array,
    node_indices: Array,
    labels: Array,
    weights: Array,
) -> tuple[int, int]:
    """Copy rows from `ranges[next_range:]` until the chunk is full. Return the next range and the row count.

    row_indices : uint32 (n_roots, n_block_rows), in. Each root's rows, grouped by node.
    packed_statistics : int64 (n_roots, n_words, n_block_rows), in.
    weight_fields : records (n_fields,), in. The bit fields of `packed_statistics` that sum to a row's weight.
        Empty if every weight is 1.
    block_labels : uint16 (n_block_rows,), in. The class indices. Empty in regression.
    weight_scale : the reciprocal of the weight unit.
    root_indices : int64 (n_nodes,), in.
    range_nodes : int64 (n_ranges,), in. Each range's node index.
    ranges : int64 (n_ranges, 2), in and out. Each start advances past the rows that were copied.
    rows, node_indices, labels : int64 (chunk_size,), out.
    weights : float64 (chunk_size,), out.
    """
    n_rows = 0
    while next_range < len(ranges) and n_rows < len(rows):
        n_copied = min(ranges[next_range, 1] - ranges[next_range, 0], len(rows) - n_rows)
        root = root_indices[range_nodes[next_range]]
        source = row_indices[root, ranges[next_range, 0] :]
        new_rows, new_weights = rows[n_rows:], weights[n_rows:]
        for index in range(n_copied):
            new_rows[index] = source[index]
            new_weights[index] = 0.0 if len(weight_fields) else weight_scale
        node_indices[n_rows : n_rows + n_copied] = range_nodes[next_range]
        for field in weight_fields:
            words, unit = packed_statistics[root, field["channel"]], field["unit"] * weight_scale
            for index in range(n_copied):
                new_weights[index] += (words[source[index]] >> (field["shift"] & 63) & field["mask"]) * unit
        n_rows += n_copied
        ranges[next_range, 0] += n_copied
        next_range += ranges[next_range, 0] == ranges[next_range, 1]
    for index in range(n_rows):
        labels[index] = block_labels[unsigned(rows[index])] if len(block_labels) else 0
    return next_range, n_rows

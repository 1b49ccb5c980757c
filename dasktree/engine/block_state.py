"""The mutable per-row state that one fit keeps for one block of binned rows, in memory or spilled to disk."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dasktree.data.blocks import MAX_PREFETCH_DISTANCE, Block, StoredBlock
from dasktree.data.spill import STATE_SPILL_THRESHOLD, FileExtent, SpillStore, load_pages
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.sparse_histogram import MostFrequentBins
from dasktree.model.predictors.compiled_tests import COLUMN_LAYOUT_DTYPE, RowKeys
from dasktree.utils.arrays import allocate_aligned
from dasktree.utils.typing import Array

IN_BAG, OUT_OF_BAG = range(2)
"""The two groups of a node's rows. Both follow the splits, but only in-bag rows enter histograms."""
STATE_BYTES_PER_ROW_AND_TREE = 20
"""The size of a float64 raw prediction, an int64 word of packed statistics and a uint32 row index."""
_NO_LABELS = np.empty(0, np.uint16)


class StoragePolicy(NamedTuple):
    """How the arrays of a block state are allocated."""

    spill_threshold: float = STATE_SPILL_THRESHOLD
    """The fraction of the memory limit above which they are stored on disk."""
    headroom: float = 0.0
    """The fraction by which an array can grow without new storage."""


_DEFAULT_POLICY = StoragePolicy()


class SpillableArray:
    """A resizable array that is stored on disk if it does not fit in memory.

    A spilled array is memory-mapped for reading. For writing it is copied to a buffer of the calling
    thread, and `release` writes it back.
    """

    def __init__(self, name: str, dtype: Any, spill_store: SpillStore, policy: StoragePolicy) -> None:
        self.name, self._policy = name, policy
        self.shape: tuple[int, ...] = ()
        self._dtype = np.dtype(dtype)
        self._spill_store = spill_store
        self._storage: Array | FileExtent | None = None
        self._capacity_bytes = 0
        self._array: Array | None = None
        self._was_read = self._was_edited = False

    @property
    def is_spilled(self) -> bool:
        return isinstance(self._storage, FileExtent)

    def allocate(self, shape: tuple[int, ...], buffers: BufferPool) -> Array:
        """Discard the contents, and return an uninitialized, writable array of the given shape."""
        n_bytes = math.prod(shape) * self._dtype.itemsize
        if n_bytes > self._capacity_bytes:
            n_bytes = max(int(n_bytes * (1 + self._policy.headroom)), 2 * self._capacity_bytes)
            self._capacity_bytes = n_bytes
            if self._spill_store.resources.has_memory_for(n_bytes, self._policy.spill_threshold):
                self._storage = allocate_aligned((n_bytes,), np.uint8)
            else:
                self._storage = self._spill_store.reserve_extent(n_bytes)
        self.shape, self._was_edited = shape, True
        if isinstance(self._storage, np.ndarray):
            self._array = np.ndarray(shape, self._dtype, self._storage)
        else:
            self._array = buffers.get_array(self.name, shape, self._dtype)
        return self._array

    def discard(self) -> None:
        """Free the storage. The array must be allocated again before its next use."""
        self._storage = self._array = None
        self._capacity_bytes = 0

    def read(self) -> Array:
        """Return the contents, which the caller must not modify."""
        self._was_read |= not self._was_edited
        return self._get_array()

    def edit(self, buffers: BufferPool) -> Array:
        """Return the contents as a writable array."""
        if isinstance(self._storage, FileExtent) and not self._was_edited:
            self._was_read = True
            self._storage.read_into(self.allocate(self.shape, buffers))
        return self._get_array()

    def load(self) -> None:
        """Read a spilled array into the page cache."""
        if self.is_spilled and 0 not in self.shape:
            load_pages(self._get_array())

    def release(self) -> bool:
        """Write back and unmap a spilled array. Return whether its previous contents were read."""
        if isinstance(self._storage, FileExtent):
            array, self._array = self._array, None
            if self._was_edited and array is not None:
                self._storage.write(array)
        was_read, self._was_read, self._was_edited = self._was_read, False, False
        return was_read

    def _get_array(self) -> Array:
        if self._array is None:
            assert isinstance(self._storage, FileExtent)
            self._array = self._storage.map_array(self.shape, self._dtype)
        return self._array


class BlockState:
    """The training state of a range of rows in one block.

    It is a function of the block and the applied updates, so any worker can rebuild it. Trees that grow
    together are distinguished by their root index, and share one sequence of node IDs that starts with the
    roots. Row indices are relative to the start of the range.
    """

    layout: FixedPointLayout
    """The encoding of `packed_statistics`."""

    def __init__(
        self,
        stored_block: StoredBlock,
        rows: slice,
        spill_store: SpillStore,
        name: str = "state",
        policy: StoragePolicy = _DEFAULT_POLICY,
    ) -> None:
        self.stored_block, self.spill_store = stored_block, spill_store
        self._rows, self._name, self._policy = rows, name, policy
        self._arrays: list[SpillableArray] = []
        self._block: Block | None = None
        self._row_keys: dict[bool, RowKeys] = {}
        self._was_block_used = False
        self._weight_divisor = 1.0
        self.n_applied_updates = 0
        self.raw_predictions = self._add_array("raw_predictions", np.float64)
        """(n_outputs, n_rows). The output of the model so far, before the inverse link function."""
        self.packed_statistics = self._add_array("packed_statistics", np.int64)
        """(n_roots, n_words, n_rows). The fixed-point values that each row adds to a histogram bin."""
        self.row_indices = self._add_array("row_indices", np.uint32)
        """(n_roots, n_rows + MAX_PREFETCH_DISTANCE). Row indices, grouped by node. The padding lets kernels
        prefetch without a bounds check."""
        self.node_ranges = self._add_array("node_ranges", np.uint32)
        """(n_nodes, 2, 2). `[node_id, bag]` is the start and stop of the node's IN_BAG or OUT_OF_BAG rows
        in `row_indices[root_index]`."""
        self.leaf_counts = self._add_array("leaf_counts", np.int64)
        """The number of rows that end in each node of the last trees that `AddTreePredictions` counted."""
        self.validation_rows = self._add_array("validation_rows", np.uint32)
        """The indices of the rows that are held out for early stopping."""
        self.samples: dict[str, BlockState] = {}
        """The states of copies of some of the rows, by name (see `compact_sample`)."""

    def __len__(self) -> int:
        return self._rows.stop - self._rows.start

    @property
    def block(self) -> Block:
        """The bins, targets and weights of the rows."""
        self._was_block_used = True
        if self._block is None:
            self._block = self._open_block(use_column_bins=True)
        return self._block

    @cached_property
    def most_frequent_bins(self) -> MostFrequentBins:
        return MostFrequentBins.from_block(self.block)

    @property
    def channel_labels(self) -> Array:
        """The rows' class indices if those select the histogram channel, and otherwise an empty array."""
        return self.block.target if len(self.layout.class_channels) else _NO_LABELS

    @property
    def is_spilled(self) -> bool:
        """Whether the bins, or anything that this fit has stored, are on disk."""
        return self.stored_block.is_spilled or self.spill_store.has_reserved_extents

    def set_weight_divisor(self, divisor: float) -> None:
        """Divide the stored sample weights by `divisor` whenever the block is opened."""
        self._weight_divisor, self._block = divisor, None

    def reset_roots(
        self, n_roots: int, list_rows: Callable[[Array], tuple[Array | int, Array | int]], buffers: BufferPool
    ) -> None:
        """Discard all nodes, and create `n_roots` roots whose rows `list_rows` selects.

        `list_rows` receives an uninitialized uint32 (n_roots, n_rows) array. For each root it writes the
        indices of the in-bag rows, followed by those of the out-of-bag rows. It returns the number of in-bag
        rows and the total number of rows written, each as one integer or as an array by root.
        """
        row_indices = self.row_indices.allocate((n_roots, len(self) + MAX_PREFETCH_DISTANCE), buffers)
        n_in_bag, n_listed = list_rows(row_indices[:, : len(self)])
        node_ranges = self.node_ranges.allocate((n_roots, 2, 2), buffers)
        node_ranges[:, IN_BAG, 0] = 0
        node_ranges[:, IN_BAG, 1] = node_ranges[:, OUT_OF_BAG, 0] = n_in_bag
        node_ranges[:, OUT_OF_BAG, 1] = n_listed

    def discard_roots(self) -> None:
        """Free the statistics and row indices of the current trees."""
        self.packed_statistics.discard()
        self.row_indices.discard()

    def divide_root(self, row_counts: Array, buffers: BufferPool) -> None:
        """Replace the only root by nodes 0, 1, ..., which take consecutive ranges of its in-bag rows."""
        node_ranges = self.node_ranges.allocate((len(row_counts), 2, 2), buffers)
        stops = row_counts.cumsum()
        node_ranges[:, IN_BAG, 0], node_ranges[:, IN_BAG, 1] = stops - row_counts, stops
        node_ranges[:, OUT_OF_BAG] = 0

    def append_nodes(self, n_nodes: int, buffers: BufferPool) -> Array:
        """Extend `node_ranges` by `n_nodes` uninitialized entries, and return it as a writable array."""
        existing_ranges = self.node_ranges.read().copy()
        node_ranges = self.node_ranges.allocate((len(existing_ranges) + n_nodes, 2, 2), buffers)
        node_ranges[: len(existing_ranges)] = existing_ranges
        return node_ranges

    def get_row_keys(self, by_column: bool) -> RowKeys:
        """Return the block's bins and raw sort keys, in the form that compiled split tests read.

        `by_column` selects the column-major bins, which are faster if only a few features are read.
        """
        if by_column not in self._row_keys:
            self._row_keys[by_column] = self._build_row_keys(by_column)
        return self._row_keys[by_column]

    def load(self, array_names: Collection[str]) -> None:
        """Read those of the spilled arrays that have these names into the page cache."""
        if self._name in array_names:
            self._load_bins()
        for array in self._arrays:
            if array.name in array_names:
                array.load()
        for sample in self.samples.values():
            sample.load(array_names)

    def release(self) -> list[str]:
        """Write back and unmap all spilled data. Return the names of the arrays that were read.

        The state's own name stands for its bins.
        """
        if not self.is_spilled:
            return []
        names = [name for sample in self.samples.values() for name in sample.release()]
        if self._was_block_used:
            names.append(self._name)
        names += [array.name for array in self._arrays if array.is_spilled and array.release()]
        self._block, self._row_keys, self._was_block_used = None, {}, False
        return names

    def _add_array(self, name: str, dtype: Any) -> SpillableArray:
        self._arrays.append(SpillableArray(f"{self._name}.{name}", dtype, self.spill_store, self._policy))
        return self._arrays[-1]

    def _load_bins(self) -> None:
        if self.stored_block.is_spilled:
            self._block = self._open_block(use_column_bins=False)
            self._block.load_bins()

    def _open_block(self, use_column_bins: bool) -> Block:
        block, divisor = self.stored_block.open_rows(self._rows, use_column_bins), self._weight_divisor
        if divisor == 1 or block.weight is None or block.metadata.weight_range is None:
            return block
        min_weight, max_weight = block.metadata.weight_range
        metadata = replace(block.metadata, weight_range=(min_weight / divisor, max_weight / divisor))
        return replace(block, metadata=metadata, weight=block.weight / divisor)

    def _build_row_keys(self, by_column: bool) -> RowKeys:
        block, metadata = self.block, self.block.metadata
        tiles = block.column_bins if by_column else block.tiled_bins
        _, n_stored_rows, tile_width = tiles.shape
        tile_indices, tile_columns = np.divmod(block.bundles.feature_columns, tile_width)
        first_elements = (tile_indices * n_stored_rows + block.n_skipped_rows) * tile_width + tile_columns
        # COLUMN_LAYOUT_DTYPE documents these fields.
        layouts = np.zeros(len(metadata.columns), COLUMN_LAYOUT_DTYPE)
        layouts["bin_offset"] = first_elements * tiles.itemsize
        layouts["first_bin"] = metadata.bin_offsets[:-1]
        layouts["n_bins"] = metadata.n_bins
        layouts["key_offset"] = -1
        layouts["key_offset"][metadata.raw_features] = np.arange(len(metadata.raw_features))
        layouts["is_float"] = metadata.is_float
        layouts["is_categorical"] = metadata.is_categorical
        layouts["is_bundled"] = block.bundles.feature_columns >= len(block.bundles.plain_features)
        return RowKeys(
            column_layouts=layouts,
            keys=np.empty(0, np.int64) if block.raw_keys is None else block.raw_keys.reshape(-1),
            key_stride=len(metadata.raw_features),
            bin_bytes=tiles.reshape(-1).view(np.uint8),
            bin_stride=tile_width * tiles.itemsize,
            has_wide_bins=tiles.itemsize - 1,
            bin_max=np.require(metadata.bin_max, requirements=["ALIGNED", "WRITEABLE"]),
            bin_tables=block.bundles.bin_tables,
        )

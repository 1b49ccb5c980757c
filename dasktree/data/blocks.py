"""Blocks, which hold the bins, targets and weights of a range of consecutive rows.

A block stores its bins in columns, each of which holds one feature or a bundle of them (see `bundles`), and
in up to two layouts. In the tiled layout, the columns are divided into tiles of up to `TILE_WIDTH`, and a
row's values are adjacent within each tile, which suits building histograms. The optional column-major copy
suits partitioning rows by one feature.

`BlockBuilder` fills a block one feature at a time and produces a `StoredBlock`, whose arrays may be spilled
to disk. `StoredBlock.open_rows` returns a `Block` of plain arrays for kernels.

A global row index numbers the training rows of all partitions consecutively. A raw feature is one whose exact
values are stored as well as its bins, as sort keys (the order-preserving int64 encoding of values).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktree.data.bundles import FeatureBundles, bundle_features, decode_tiles
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.spill import (
    BINS_SPILL_THRESHOLD,
    SpilledArray,
    SpillStore,
    StoredArray,
    load_pages,
    open_array,
)
from dasktree.utils.arrays import allocate_aligned, copy_transposed
from dasktree.utils.typing import Array

TILE_WIDTH = 32
"""The number of columns whose histograms are built together. About that many fit in the innermost caches."""
MAX_PREFETCH_DISTANCE = 256
"""The most rows that a kernel prefetches ahead. Arrays of row indices have this many entries of padding."""
CONSECUTIVE_ROWS = np.empty(0, np.uint32)


class PartitionChecksum(NamedTuple):
    """Identifies the row order in which a partition was read when a block was built."""

    partition_index: int
    location: str
    """The partition's name in error messages."""
    checksum: int
    """A checksum of the rows together with their global indices."""


def get_tile_shape(n_rows: int, n_columns: int) -> tuple[int, int, int]:
    """Return (n_tiles, n_rows, width). The width is a power of two from 4 up, and the last tile is padded."""
    width = min(max(1 << (n_columns - 1).bit_length(), 4), TILE_WIDTH)
    return -(-n_columns // width), n_rows, width


def view_as_quads(bins: Array) -> Array:
    """Return a view of uint8 or uint16 `bins` in which each element packs four adjacent ones."""
    return bins.view(np.uint32 if bins.itemsize == 1 else np.uint64)


@dataclass(frozen=True, eq=False)
class Block:
    """A range of a stored block's rows, as arrays that kernels can read.

    The two bin arrays cover the entire stored block, so that they stay contiguous. The other arrays cover
    only this range.
    """

    metadata: DatasetMetadata
    checksums: Sequence[PartitionChecksum]
    first_row: int
    """The global index of the range's first row."""
    bundles: FeatureBundles
    tiled_bins: Array
    """`metadata.bin_dtype` (n_tiles, n_stored_rows, tile width). An unbinned dataset has tiles of width 1."""
    column_bins: Array
    """Shape (n_columns, n_stored_rows, 1); or `tiled_bins` again, if that avoids reading the disk twice."""
    n_skipped_rows: int
    """The index of the range's first row in the two bin arrays."""
    target: Array
    """uint16 class indices if the target has classes, and otherwise float64 values."""
    weight: Array | None
    offset: Array | None
    """float64 terms that are added to the raw predictions, like XGBoost's base margin."""
    raw_keys: Array | None
    """int64 (n_rows, len(metadata.raw_features)), or None if there are no raw features."""
    source_rows: Array
    """uint32. A sample's global row indices minus `first_row`. Empty if the rows are consecutive."""

    def __len__(self) -> int:
        return len(self.target)

    def get_bins(self, feature: int) -> Array:
        """Return one feature's bins for the rows of this range. The result must not be modified."""
        tile, index_in_tile = divmod(self.bundles.feature_columns[feature], self.column_bins.shape[2])
        codes = self.column_bins[tile, self.n_skipped_rows : self.n_skipped_rows + len(self), index_in_tile]
        if self.bundles.is_plain(feature):
            return codes
        return self.bundles.bin_tables[feature].astype(codes.dtype).take(codes)

    def copy_unbundled_tiles(self, rows: Array) -> Array:
        """Return the (n_tiles, len(rows), width) bins of some rows, with one column for each feature."""
        code_tiles = self.tiled_bins.take(rows + self.n_skipped_rows, axis=1)
        if self.bundles.is_trivial:
            return code_tiles
        bin_tiles = np.zeros(get_tile_shape(len(rows), len(self.metadata.columns)), code_tiles.dtype)
        decode_tiles(self.bundles, code_tiles, bin_tiles)
        return bin_tiles

    def get_numeric_targets(self, rows: slice | Array) -> Array:
        """Return the float64 targets of `rows`, even if they are stored as class indices."""
        classes = self.metadata.target.classes
        stored = self.target[rows] if isinstance(rows, slice) else self.target.take(rows)
        return stored if classes is None else classes.astype(np.float64).take(stored)

    def load_bins(self) -> None:
        """Read this range's tiled bins from disk into the page cache."""
        for tile in self.tiled_bins:
            load_pages(tile[self.n_skipped_rows : self.n_skipped_rows + len(self)])


@dataclass(frozen=True, eq=False)
class StoredBlock:
    """A complete block, in memory or on disk. `Block` describes the arrays."""

    metadata: DatasetMetadata
    checksums: Sequence[PartitionChecksum]
    """One for each partition that was read by the task that built this block."""
    first_row: int
    tiled_bins: StoredArray
    column_bins: StoredArray | None
    """Shape (n_columns, n_rows), or None if this optional copy was not made."""
    target: StoredArray
    weight: StoredArray | None = None
    offset: StoredArray | None = None
    raw_keys: StoredArray | None = None
    bundle_arrays: Sequence[StoredArray] = ()
    """The fields of `FeatureBundles`, or nothing if every feature has its own column."""

    def __len__(self) -> int:
        return self.target.shape[0]

    @property
    def is_spilled(self) -> bool:
        return isinstance(self.tiled_bins, SpilledArray)

    def open_bundles(self) -> FeatureBundles:
        if not self.bundle_arrays:
            return FeatureBundles.make_trivial(self.metadata)
        return FeatureBundles._make(map(open_array, self.bundle_arrays))

    def open_rows(self, rows: slice, use_column_bins: bool) -> Block:
        """Return a `Block` for `rows`, memory-mapping any spilled arrays."""

        def open_optional(array: StoredArray | None) -> Array | None:
            return None if array is None else open_array(array)[rows]

        tiled_bins = column_bins = open_array(self.tiled_bins)
        if use_column_bins and self.column_bins is not None:
            column_bins = open_array(self.column_bins)[:, :, None]
        return Block(
            metadata=self.metadata,
            checksums=self.checksums,
            first_row=self.first_row + rows.start,
            bundles=self.open_bundles(),
            tiled_bins=tiled_bins,
            column_bins=column_bins,
            n_skipped_rows=rows.start,
            target=open_array(self.target)[rows],
            weight=open_optional(self.weight),
            offset=open_optional(self.offset),
            raw_keys=open_optional(self.raw_keys),
            source_rows=CONSECUTIVE_ROWS,
        )


class BlockBuilder:
    """Collects the global rows in `range(start, stop)`, one feature at a time.

    The bins are buffered in memory, or in `buffer_store` if it is not None. The caller fills `target`.
    """

    def __init__(
        self, metadata: DatasetMetadata, start: int, stop: int, buffer_store: SpillStore | None
    ) -> None:
        n_rows = stop - start
        self.start, self.stop, self._metadata = start, stop, metadata
        self.n_bytes = n_rows * metadata.row_bytes
        self._bins = _allocate_buffer((len(metadata.columns), n_rows), metadata.bin_dtype, buffer_store)
        self._raw_columns = {feature: index for index, feature in enumerate(metadata.raw_features.tolist())}
        self._raw_keys: StoredArray | None = None
        if self._raw_columns:
            self._raw_keys = _allocate_buffer((len(self._raw_columns), n_rows), np.int64, buffer_store)
        self.target = np.empty(n_rows, np.float64 if metadata.target.classes is None else np.uint16)
        self.weight = None if metadata.weight_range is None else np.empty(n_rows)
        self.offset = np.empty(n_rows) if metadata.has_offset else None

    def write_bins(self, feature: int, start: int, bins: Array, raw_keys: Array | None) -> None:
        """Write one feature's bins, and its keys if it is a raw feature, from the block's row `start` on."""
        _write_column(self._bins, feature, start, bins)
        if self._raw_keys is not None and raw_keys is not None:
            _write_column(self._raw_keys, self._raw_columns[feature], start, raw_keys)

    def write_weight_and_offset(
        self, block_rows: slice, weight: Array | None, offset: Array | None, source_rows: Array | slice
    ) -> None:
        """Copy `source_rows` of `weight` and `offset` to `block_rows`, if the dataset has them."""
        for destination, source in ((self.weight, weight), (self.offset, offset)):
            if destination is not None and source is not None:
                destination[block_rows] = source[source_rows]

    def build_block(self, checksums: Sequence[PartitionChecksum], spill_store: SpillStore) -> StoredBlock:
        """Return the finished block, which is written to `spill_store` if the process is short of memory."""
        metadata, column_bins = self._metadata, open_array(self._bins)
        bundle_arrays: Sequence[Array] = ()
        if metadata.is_unbinned:
            tiled_bins = column_bins[:, :, None]
        else:
            if bundled := bundle_features(metadata, column_bins, TILE_WIDTH):
                bundle_arrays, column_bins = bundled
            tile_shape = get_tile_shape(len(self.target), len(column_bins))
            tiled_bins = allocate_aligned(tile_shape, metadata.bin_dtype)
            tiled_bins[-1] = 0  # The last tile may be padded.
            for first_column, tile in zip(range(0, len(column_bins), TILE_WIDTH), tiled_bins, strict=True):
                copy_transposed(column_bins[first_column : first_column + TILE_WIDTH], tile)
        is_buffer_spilled = isinstance(self._bins, SpilledArray)
        in_memory = not is_buffer_spilled and spill_store.resources.has_memory_for(0, BINS_SPILL_THRESHOLD)
        store: Callable[[Array], StoredArray] = np.asarray if in_memory else spill_store.spill_array
        # The column-major copy saves a third of a pass's time, unless it evicts bins from the page cache.
        keeps_copy = (in_memory or spill_store.fits_page_cache) and not metadata.is_unbinned
        raw_keys = None if self._raw_keys is None else np.ascontiguousarray(open_array(self._raw_keys).T)
        return StoredBlock(
            metadata=metadata,
            checksums=checksums,
            first_row=self.start,
            column_bins=store(column_bins) if keeps_copy else None,
            weight=None if self.weight is None else store(self.weight),
            offset=None if self.offset is None else store(self.offset),
            raw_keys=None if raw_keys is None else store(raw_keys),
            bundle_arrays=[store(array) if array.size else array for array in bundle_arrays],
            tiled_bins=store(tiled_bins),
            target=store(self.target),
        )


def _allocate_buffer(shape: tuple[int, int], dtype: type, spill_store: SpillStore | None) -> StoredArray:
    if spill_store is None:
        return np.empty(shape, dtype)
    extent = spill_store.reserve_extent(shape[0] * shape[1] * np.dtype(dtype).itemsize)
    return SpilledArray(extent, shape, dtype)


def _write_column(buffer: StoredArray, column: int, start: int, values: Array) -> None:
    if isinstance(buffer, SpilledArray):
        values = values.astype(buffer.dtype)
        buffer.extent.write(values, (column * buffer.shape[1] + start) * values.itemsize)
    else:
        buffer[column, start : start + len(values)] = values

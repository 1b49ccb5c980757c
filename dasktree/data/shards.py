"""The second read of a source: divides the rows among threads, and bins them into blocks.

Each thread of each worker is assigned an equal range of consecutive rows, which is divided into shards. One
Dask task bins a shard, from entire partitions where possible. The shard is also the unit that is moved
between workers, or rebuilt after a worker is lost. A shard consists of blocks, each of which is stored, and
spilled if necessary, as soon as it is full.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dasktree.data.blocks import BlockBuilder, PartitionChecksum, StoredBlock
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.small_integers import encode_small_integers
from dasktree.data.spill import SpillStore
from dasktree.data.training_rows import ORDERED, UNORDERED, ColumnRoles, read_labeled_batches
from dasktree.io.base import Partition, PartitionGraph, TaskGraph
from dasktree.io.graph import add_tasks, add_values
from dasktree.io.source_errors import SourceChangedError
from dasktree.model.bin_lookup import find_bins
from dasktree.model.column_values import ColumnValues
from dasktree.utils.resources import Resources
from dasktree.utils.typing import Array

# Each node's histogram is loaded into cache once per block, so larger blocks are faster.
_MIN_BLOCK_ROWS = 2**10
_MAX_BLOCK_ROWS = 2**20
_MAX_BLOCK_BYTES = 2**25
_MIN_VALUES_PER_THREAD = 2**17  # Less work than this does not justify another thread.
_ROW_STATE_BYTES = 32  # A row's target, and its state while one tree is growing.
_ROW_TARGET_BYTES = 16  # A row's target and weight.

# The imbalance that is accepted to avoid splitting a partition, as a fraction of a thread's or shard's rows.
_THREAD_TOLERANCE = 0.03
_SHARD_TOLERANCE = 0.25

# For rebalancing, a thread that has enough rows gets 2 to 4 shards, so that it can give some to a new worker.
_MIN_REBALANCED_ROWS = 2**16
_REBALANCED_SHARD_ROWS = 2**18

_MIN_FEATURES_TO_TRIM_HEAP = 2000


@dataclass(frozen=True)
class Shard:
    """A range of consecutive rows that one task bins."""

    thread_index: int
    """The thread that it is planned for, among all threads of all workers."""
    partition_indices: tuple[int, ...]
    """The partitions that hold its rows. The first and the last may be shared with adjacent shards."""
    block_offsets: tuple[int, ...]
    """The global index of each block's first row, followed by the end of the last block."""

    @property
    def n_rows(self) -> int:
        return self.block_offsets[-1] - self.block_offsets[0]


def plan_shards(
    metadata: DatasetMetadata, n_total_threads: int, resources: Resources, allow_rebalancing: bool
) -> list[Shard]:
    """Divide the rows into shards and blocks. The plan affects speed and memory, never the model.

    `resources` are those of the process with the least memory per thread.
    """
    n_threads = max(
        min(n_total_threads, metadata.n_rows * len(metadata.columns) // _MIN_VALUES_PER_THREAD), 1
    )
    # A thread works on one block while the next is being read from disk.
    budget_rows = resources.thread_budget_bytes / 2 / (metadata.row_bytes + _ROW_STATE_BYTES)
    max_rows = min(budget_rows, _MAX_BLOCK_BYTES / metadata.row_bytes, _MAX_BLOCK_ROWS)
    block_rows = int(max(max_rows, _MIN_BLOCK_ROWS))
    # A partition that two shards share is kept entirely in memory.
    max_shared_rows = resources.thread_budget_bytes / (metadata.row_bytes + _ROW_TARGET_BYTES)
    split_range = partial(_split_row_range, metadata.partition_offsets)
    thread_offsets = split_range(0, metadata.n_rows, n_threads, _THREAD_TOLERANCE, max_shared_rows)
    shards = []
    for thread_index, (start, stop) in enumerate(pairwise(thread_offsets)):
        n_rows, min_shards = stop - start, 1
        if allow_rebalancing and n_rows >= _MIN_REBALANCED_ROWS:
            min_shards = min(max(n_rows // _REBALANCED_SHARD_ROWS, 2), 4)
        # Aim for one block per shard, at partition boundaries. Split partitions only to reach `min_shards`.
        shard_offsets = split_range(start, stop, max(-(-n_rows // block_rows), min_shards), 0, 0)
        if len(shard_offsets) - 1 < min_shards:
            shard_offsets = split_range(start, stop, min_shards, _SHARD_TOLERANCE, max_shared_rows)
        shards += [_make_shard(metadata, thread_index, *rows, block_rows) for rows in pairwise(shard_offsets)]
    return shards


def _make_shard(
    metadata: DatasetMetadata, thread_index: int, start: int, stop: int, block_rows: int
) -> Shard:
    first, last = np.searchsorted(metadata.partition_offsets, [start, stop - 1], side="right") - 1
    partitions = tuple(index for index in range(first, last + 1) if metadata.partition_row_counts[index])
    n_blocks = max(round((stop - start) / block_rows), 1)
    block_offsets = tuple(start + (stop - start) * index // n_blocks for index in range(n_blocks + 1))
    return Shard(thread_index, partitions, block_offsets)


def _split_row_range(
    partition_offsets: Array, start: int, stop: int, n_parts: int, tolerance: float, max_shared_rows: float
) -> list[int]:
    """Return the boundaries that divide `range(start, stop)` into at most `n_parts` nearly equal parts.

    A boundary moves to the nearest partition boundary if that is within `tolerance` times a part's size, or
    if the partition that it would split has more than `max_shared_rows` rows.
    """
    boundaries = {start, stop}
    for index in range(1, n_parts):
        ideal = start + (stop - start) * index // n_parts
        next_partition = np.searchsorted(partition_offsets, ideal, side="right")
        low, high = partition_offsets[next_partition - 1 : next_partition + 1].tolist()
        nearest = low if ideal - low <= high - ideal else high
        is_near = abs(nearest - ideal) <= tolerance * (stop - start) / n_parts
        boundaries.add(min(max(nearest, start), stop) if is_near or high - low > max_shared_rows else ideal)
    return sorted(boundaries)


class BinnedBatch(NamedTuple):
    """The binned rows of one batch."""

    first_row: int
    """The global index of its first row."""
    columns: Iterable[tuple[Array, Array | None]]
    """Each feature's bins, and its sort keys if it is in `raw_features`. They may be computed lazily."""
    target: Array
    weight: Array | None
    offset: Array | None


class BinnedPartition(NamedTuple):
    """The binned batches of one partition."""

    batches: Iterable[BinnedBatch]
    checksums: list[PartitionChecksum]
    """Receives its single entry when `batches` has been exhausted."""


def _bin_partition_lazily(
    roles: ColumnRoles, index: int, metadata: DatasetMetadata, partition: Partition
) -> BinnedPartition:
    """Bin partition number `index` during iteration, and verify at the end that it has the scanned rows."""
    checksums: list[PartitionChecksum] = []

    def iter_batches() -> Iterator[BinnedBatch]:
        first_row, expected_stop = metadata.partition_offsets[index : index + 2].tolist()
        checksum_totals = np.zeros(2, np.int64)
        for rows in read_labeled_batches(partition, roles):
            columns = _bin_columns(metadata, rows.features)
            target = metadata.target.encode_values(rows.target)
            yield BinnedBatch(first_row, columns, target, rows.weight, rows.offset)
            checksum_totals += rows.hashes.compute_checksums(first_row)
            first_row += rows.n_rows
        if first_row != expected_stop or checksum_totals[UNORDERED] != metadata.content_checksums[index]:
            raise SourceChangedError(f"the rows of {partition.location} are not those that were first read")
        checksums.append(PartitionChecksum(index, partition.location, int(checksum_totals[ORDERED])))

    return BinnedPartition(iter_batches(), checksums)


def _bin_columns(
    metadata: DatasetMetadata, source_columns: Iterator[ColumnValues]
) -> Iterator[tuple[Array, Array | None]]:
    """Yield each feature's bins and raw keys, reading one source column at a time."""
    source_name = None
    for feature, column in enumerate(metadata.columns):
        if column.source_name != source_name:  # A timestamp and its parts are adjacent, and share one read.
            source_name, values = column.source_name, next(source_columns)
        to_bins = partial(find_bins, metadata.bin_max[metadata.get_bin_slice(feature)])
        if metadata.stores_raw_values and not metadata.is_exact[feature]:
            keys = column.compute_keys(values)
            yield to_bins(keys), keys
        elif metadata.is_unbinned:
            yield column.compute_keys(values), None
        elif column.type.is_float and (encoded := encode_small_integers(values)):
            yield encoded.expand_to_rows(column.compute_keys(encoded.dictionary, to_bins)), None
        else:
            yield column.compute_keys(values, to_bins), None


def bin_shared_partition(
    roles: ColumnRoles, index: int, metadata: DatasetMetadata, partition: Partition
) -> BinnedPartition:
    """Bin an entire partition in memory, so that several shards can use it without reading it again."""
    lazy_batches, checksums = _bin_partition_lazily(roles, index, metadata, partition)
    batches = [
        batch._replace(columns=[(bins.astype(metadata.bin_dtype), keys) for bins, keys in batch.columns])
        for batch in lazy_batches
    ]
    return BinnedPartition(batches, checksums)


def build_shard(
    roles: ColumnRoles,
    shard: Shard,
    spill_store: SpillStore,
    metadata: DatasetMetadata,
    *partitions: Partition | BinnedPartition,
) -> list[StoredBlock]:
    """Return the blocks of `shard`. `partitions` correspond to `shard.partition_indices`."""
    checksums: list[PartitionChecksum] = []  # All blocks share this list, which is complete only at the end.
    blocks: list[StoredBlock] = []
    pending_ranges, builders = deque(pairwise(shard.block_offsets)), deque[BlockBuilder]()
    buffer_store = SpillStore(spill_store.resources)  # Its files are freed as soon as the shard is built.
    _trim_heap(metadata)
    for index, partition in zip(shard.partition_indices, partitions, strict=True):
        if not isinstance(partition, BinnedPartition):
            partition = _bin_partition_lazily(roles, index, metadata, partition)
        for batch in partition.batches:
            batch_stop = batch.first_row + len(batch.target)
            # A batch arrives one column at a time, so all the blocks that it overlaps are built at once.
            # Those beyond the memory budget are buffered on disk.
            while pending_ranges and pending_ranges[0][0] < batch_stop:
                start, stop = pending_ranges.popleft()
                n_bytes = sum(builder.n_bytes for builder in builders) + (stop - start) * metadata.row_bytes
                exceeds_budget = bool(builders) and n_bytes > spill_store.resources.thread_budget_bytes
                builders.append(BlockBuilder(metadata, start, stop, buffer_store if exceeds_budget else None))
            _write_batch(builders, batch)
            while builders and builders[0].stop <= batch_stop:
                blocks.append(builders.popleft().build_block(checksums, spill_store))
        checksums += partition.checksums
    pa.default_memory_pool().release_unused()  # Otherwise the readers' buffers stay for the entire fit.
    _trim_heap(metadata)
    return blocks


def _trim_heap(metadata: DatasetMetadata) -> None:
    """Release what malloc retains of a wide dataset's many small column summaries and Parquet footers."""
    if len(metadata.columns) > _MIN_FEATURES_TO_TRIM_HEAP:
        pa.system_memory_pool().release_unused()


def _write_batch(builders: Iterable[BlockBuilder], batch: BinnedBatch) -> None:
    """Copy to each builder the rows of `batch` that lie in its range."""
    overlaps = []
    for builder in builders:
        start = max(batch.first_row, builder.start)
        stop = min(batch.first_row + len(batch.target), builder.stop)
        batch_rows = slice(start - batch.first_row, stop - batch.first_row)
        overlaps.append((builder, batch_rows, slice(start - builder.start, stop - builder.start)))
    for feature, (bins, keys) in enumerate(batch.columns):
        for builder, batch_rows, block_rows in overlaps:
            raw_keys = None if keys is None else keys[batch_rows]
            builder.write_bins(feature, block_rows.start, bins[batch_rows], raw_keys)
    for builder, batch_rows, block_rows in overlaps:
        builder.target[block_rows] = batch.target[batch_rows]
        builder.write_weight_and_offset(block_rows, batch.weight, batch.offset, batch_rows)


ShardSink = Callable[..., Any]
"""The function of a bin task. `sink(build, *inputs)` calls `build(spill_store, *inputs)` to get a shard's
blocks, and either returns them or stores them on its worker."""


class BinGraph(NamedTuple):
    """The Dask graph that bins all shards."""

    graph: TaskGraph
    keys: list[Any]
    """The key of each shard's task."""
    thread_indices: dict[Any, int]
    """The thread on whose worker each task should run, by task key."""


def build_bin_graph(
    partitions: PartitionGraph,
    roles: ColumnRoles,
    metadata: DatasetMetadata,
    shards: list[Shard],
    sink: ShardSink,
) -> BinGraph:
    """Return a graph with one task per shard, and one for each partition that shards share."""
    graph = dict(partitions.graph)
    (metadata_key,) = add_values(graph, "metadata", [metadata])
    input_keys = dict(enumerate(partitions.keys))
    thread_by_shared_partition = {
        later.partition_indices[0]: earlier.thread_index
        for earlier, later in pairwise(shards)
        if earlier.partition_indices[-1] == later.partition_indices[0]
    }
    shared_calls = [
        (partial(bin_shared_partition, roles, index), [metadata_key, input_keys[index]])
        for index in thread_by_shared_partition
    ]
    input_keys.update(zip(thread_by_shared_partition, add_tasks(graph, "share", shared_calls), strict=True))
    shard_calls = [
        (
            partial(sink, partial(build_shard, roles, shard)),
            [metadata_key, *(input_keys[index] for index in shard.partition_indices)],
        )
        for shard in shards
    ]
    keys = add_tasks(graph, "bin", shard_calls)  # The scheduler plugin recognizes these tasks by this name.
    thread_indices = {input_keys[index]: thread for index, thread in thread_by_shared_partition.items()}
    thread_indices |= {key: shard.thread_index for key, shard in zip(keys, shards, strict=True)}
    return BinGraph(graph, keys, thread_indices)

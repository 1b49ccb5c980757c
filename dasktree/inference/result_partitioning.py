"""Splits partitions into row ranges whose prediction results fit in a thread's memory budget.

A task of `predict`, `predict_proba` or `predict_frame` holds the result for its entire partition. That can be
far larger than the stored rows, if there are many classes, or `keep` copies strings that compress well. A
preliminary pass then measures each partition. Every row range reads its entire partition and discards the
other rows, so the source must return its rows in the same order on every read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import pyarrow as pa

from dasktree.io.base import GraphRunner, Partition, PartitionGraph, PartitionWrapper
from dasktree.io.batches import BatchIterator, get_column
from dasktree.io.graph import add_tasks
from dasktree.io.source_errors import SourceChangedError
from dasktree.model.column_values import decode_dictionary

MAX_UNSPLIT_ROW_BYTES = 128
"""A result with at most this many bytes per row is about as large as its partition, and is not measured."""
MIN_RESULT_BYTES = 2**24
"""The lower bound on the size limit of a task's result."""


@dataclass(frozen=True)
class ResultSize:
    """What determines the size of one row's result."""

    fixed_bytes: int
    """The size of the predictions, and of the kept columns of fixed width."""
    variable_columns: Sequence[str] = ()
    """The kept columns of variable width, such as strings and lists, which must be read to be measured."""


def split_for_results(
    partitions: PartitionGraph, result_size: ResultSize, any_column: str, runner: GraphRunner
) -> PartitionGraph:
    """Return the same rows in partitions whose results fit in a thread's memory budget.

    `any_column` is read to count the rows if there is no column to measure.
    """
    if result_size.fixed_bytes <= MAX_UNSPLIT_ROW_BYTES and not result_size.variable_columns:
        return partitions
    # Half of the budget, since a worker also holds earlier results that wait for the user's next task.
    max_bytes = max(runner.get_resources().thread_budget_bytes / 2, MIN_RESULT_BYTES)
    find_offsets = partial(_find_range_offsets, result_size, any_column, max_bytes)
    graph = dict(partitions.graph)
    offset_keys = add_tasks(graph, "count", [(find_offsets, [key]) for key in partitions.keys])
    offsets_by_partition = runner.compute(graph, offset_keys)
    if all(len(offsets) == 2 for offsets in offsets_by_partition):
        return partitions
    calls = [
        (partial(_RowRangePartition, start, stop, offsets[-1]), [key])
        for key, offsets in zip(partitions.keys, offsets_by_partition, strict=True)
        for start, stop in pairwise(offsets)
    ]
    graph = dict(partitions.graph)
    return PartitionGraph(graph, add_tasks(graph, "rows", calls))


def _find_range_offsets(
    result_size: ResultSize, any_column: str, max_bytes: float, partition: Partition
) -> list[int]:
    """Return the first row of each range, followed by the partition's row count.

    The rows of one batch are assumed to be of equal size. The batch size limit bounds the resulting error.
    """
    offsets, n_rows, range_bytes = [0], 0, 0.0
    for _, batch in partition.iter_batches(result_size.variable_columns or [any_column]):
        columns = (decode_dictionary(get_column(batch, name)) for name in result_size.variable_columns)
        row_bytes = result_size.fixed_bytes + sum(column.nbytes for column in columns) / max(len(batch), 1)
        batch_stop = n_rows + len(batch)
        while range_bytes + (batch_stop - n_rows) * row_bytes > max_bytes:
            min_rows = 1 if n_rows == offsets[-1] else 0  # No range is empty, however large a row is.
            range_stop = n_rows + max(int((max_bytes - range_bytes) / row_bytes), min_rows)
            if range_stop >= batch_stop:
                break
            offsets.append(range_stop)
            n_rows, range_bytes = range_stop, 0.0
        range_bytes += (batch_stop - n_rows) * row_bytes
        n_rows = batch_stop
    pa.default_memory_pool().release_unused()
    return [*offsets, n_rows]


@dataclass(frozen=True, eq=False)
class _RowRangePartition(PartitionWrapper):
    """The rows of `base` in `range(start, stop)`."""

    start: int
    stop: int
    n_base_rows: int
    base: Partition

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        first_row = 0
        # Read to the end, where `base` verifies that its files are unchanged.
        for location, batch in self.base.iter_batches(columns):
            start, stop = max(self.start - first_row, 0), min(self.stop - first_row, len(batch))
            if start < stop:
                yield location, pa.table({name: get_column(batch, name)[start:stop] for name in columns})
            first_row += len(batch)
        # Arrow's allocator retains the discarded batches, and Dask pauses a worker by its resident memory.
        pa.default_memory_pool().release_unused()
        if first_row != self.n_base_rows:
            raise SourceChangedError(f"{self.location} has {first_row:,} rows, but had {self.n_base_rows:,}")

"""Reads the rows of a dataset view from the original source, when their bins are not enough.

A view is a selection of a `Dataset`'s rows, such as one part of a train/test split. Prediction and evaluation
on a view need exact values, and so do filters and splits on columns that were not binned exactly. A view
identifies its rows only by index, so every such read verifies that the source still has the rows that were
binned, in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from dasktree.data.metadata import DatasetMetadata
from dasktree.data.quantile_sketch import QuantileSketch
from dasktree.data.subsets import RowSet, get_selected_indices
from dasktree.data.training_rows import ORDERED, ColumnRoles, read_labeled_batches
from dasktree.io.base import GraphRunner, Partition, PartitionGraph, PartitionWrapper, Source
from dasktree.io.batches import BatchIterator, FilteredBatch, get_column
from dasktree.io.derived_sources import DerivedSource
from dasktree.io.expressions import Expression
from dasktree.io.files.revisions import verify_revisions
from dasktree.io.graph import add_map_reduce, add_tasks, wrap_partitions
from dasktree.io.source_errors import SourceChangedError
from dasktree.model.column_types import ColumnType
from dasktree.model.column_values import ColumnValues, decode_dictionary, is_all_missing
from dasktree.utils.random import random_uniform_array
from dasktree.utils.typing import Array

SplitKeyReader = Callable[[Partition], Iterator[Array]]
"""Yields, one batch at a time, each row's split key: the number that orders it for `Dataset.split`."""
_SPLIT_SKETCH_CAPACITY = 2**14


def detect_rewrites(source: Source) -> Source:
    """Return a source with the same rows, which raises if a file has changed since `source` was opened."""
    return _VerifiedSource(source) if _has_file_revisions(source) else source


def _has_file_revisions(source: Source) -> bool:
    """Return whether `source` reads files, whose size and modification time or ETag reveal a change."""
    return source.has_stable_order and not source.is_process_local


class _VerifiedSource(DerivedSource):
    """Raises SourceChangedError during a read if a file of `base` has changed."""

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        return verify_revisions(self.base.build_partitions(columns, runner))


class SubsetSource(DerivedSource):
    """The binned rows of `base` that are in `rows`, or all of them if `rows` is None.

    `checksums` holds each partition's order-dependent checksum from binning. `runner` must be the one that
    binned the data, because the partitioning depends on its thread count.
    """

    def __init__(
        self,
        base: Source,
        roles: ColumnRoles,
        metadata: DatasetMetadata,
        checksums: Array,
        rows: RowSet | None,
        runner: GraphRunner,
    ) -> None:
        super().__init__(base)
        self._metadata, self._checksums, self._rows, self._runner = metadata, checksums, rows, runner
        # File revisions reveal a change to the features, so they need not be read for the checksum.
        self._roles = replace(roles, features=()) if _has_file_revisions(base) else roles

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        metadata = self._metadata
        base_columns = list(dict.fromkeys([*self._roles.columns, *columns]))
        partitions = self.base.build_partitions(base_columns, self._runner)
        n_expected = len(metadata.partition_row_counts)
        if len(partitions.keys) != n_expected:
            raise SourceChangedError(f"it has {len(partitions.keys):,} partitions, but had {n_expected:,}")
        wrappers = []
        for index, n_rows in enumerate(metadata.partition_row_counts):
            start = int(metadata.partition_offsets[index])
            packed_mask = None
            if self._rows is not None:
                packed_mask = np.packbits(self._rows.get_mask(start, start + n_rows))
            if _has_file_revisions(self.base):
                first_row, checksum = 0, metadata.target_checksums[index]
            else:
                first_row, checksum = start, int(self._checksums[index])
            wrappers.append(partial(_SubsetPartition, self._roles, n_rows, packed_mask, first_row, checksum))
        return verify_revisions(wrap_partitions(partitions, wrappers))

    def split_rows(
        self, columns: Sequence[str], read_keys: SplitKeyReader, thresholds: Sequence[float]
    ) -> list[RowSet]:
        """Divide the rows by key into `len(thresholds) + 1` sets. A threshold is the maximum key of its set.

        `columns` are those that `read_keys` reads.
        """
        graph, partition_task_keys = self.build_partitions(columns, self._runner)
        calls = [(partial(_split_partition, read_keys, thresholds), [key]) for key in partition_task_keys]
        parts = [RowSet.create_empty(self._metadata.n_rows) for _ in range(len(thresholds) + 1)]
        for index, packed_masks in enumerate(self._runner.compute(graph, add_tasks(graph, "split", calls))):
            start, stop = self._metadata.partition_offsets[index : index + 2]
            selected, mask = get_selected_indices(self._rows, start, stop), np.zeros(stop - start, bool)
            for part, packed_mask in zip(parts, packed_masks, strict=True):
                mask[selected] = np.unpackbits(packed_mask, count=len(selected))
                part.add_rows(start, mask)
        return parts

    def find_split_thresholds(
        self, columns: Sequence[str], read_keys: SplitKeyReader, cumulative_fractions: Sequence[float]
    ) -> list[float] | None:
        """Return approximate quantiles of the keys that leave no part empty, or None if too few differ."""
        graph, partition_task_keys = self.build_partitions(columns, self._runner)
        build_sketch = partial(_sketch_partition, read_keys)
        task_key = add_map_reduce(graph, "sketch", partition_task_keys, build_sketch, _merge_sketches)
        (sketch,) = self._runner.compute(graph, [task_key])
        bucket_fractions = sketch.bucket_counts.cumsum() / sketch.bucket_counts.sum()
        n_buckets, n_thresholds = len(bucket_fractions), len(cumulative_fractions)
        if n_buckets <= n_thresholds:
            return None
        buckets, previous = [], -1
        for index, fraction in enumerate(cumulative_fractions):
            nearest = np.abs(bucket_fractions - fraction).argmin()
            # Leave at least one bucket for this part and for each later one.
            previous = nearest.clip(previous + 1, n_buckets - 1 - (n_thresholds - index))
            buckets.append(previous)
        return sketch.bucket_max[buckets].tolist()


@dataclass(frozen=True, eq=False)
class _SubsetPartition(PartitionWrapper):
    """The selected training rows of `base`. Reading raises if they differ from those that were binned."""

    roles: ColumnRoles = field(repr=False)
    n_rows: int
    """The number of training rows of `base`, selected or not."""
    packed_mask: Array | None = field(repr=False)
    """One bit for each training row, or None if all are selected."""
    first_row: int
    checksum: int
    """The expected order-dependent checksum of the columns in `roles`, with rows counted from `first_row`."""
    base: Partition

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        mask = None
        if self.packed_mask is not None:
            mask = np.unpackbits(self.packed_mask, count=self.n_rows).view(bool)
        if not (self.n_rows if mask is None else mask.any()):
            return
        n_read, checksum_totals = 0, np.zeros(2, np.int64)
        for rows in read_labeled_batches(self.base, self.roles, by_column=False, extra_columns=columns):
            rows.hash_remaining_features()
            checksum_totals += rows.hashes.compute_checksums(self.first_row + n_read)
            start, n_read = n_read, n_read + rows.n_rows
            if n_read > self.n_rows:
                break
            batch = rows.batch if mask is None else FilteredBatch(rows.batch, pa.array(mask[start:n_read]))
            if len(batch):
                yield rows.location, batch
        if n_read != self.n_rows or checksum_totals[ORDERED] != self.checksum:
            raise SourceChangedError(
                f"{self.location} no longer has the rows that were binned, in the same order"
            )


def _split_partition(
    read_keys: SplitKeyReader, thresholds: Sequence[float], partition: Partition
) -> list[Array]:
    """Return a packed mask of the partition's rows for each part."""
    by_batch = [np.searchsorted(thresholds, keys).astype(np.uint16) for keys in read_keys(partition)]
    part_indices = np.concatenate([np.empty(0, np.uint16), *by_batch])
    return [np.packbits(part_indices == part) for part in range(len(thresholds) + 1)]


def _sketch_partition(read_keys: SplitKeyReader, partition: Partition) -> QuantileSketch:
    return reduce(QuantileSketch.add_values, read_keys(partition), QuantileSketch(_SPLIT_SKETCH_CAPACITY))


def _merge_sketches(*sketches: QuantileSketch) -> QuantileSketch:
    return reduce(QuantileSketch.merge, sketches)


def evaluate_condition(condition: Expression, partition: Partition) -> Iterator[Array]:
    """Yield, for each batch, a boolean array of the rows that satisfy `condition`."""
    for location, batch in partition.iter_batches(condition.columns):
        inputs = {name: get_column(batch, name) for name in condition.columns}
        yield condition.evaluate_mask(inputs, location).to_numpy(zero_copy_only=False)


def read_time_keys(name: str, partition: Partition) -> Iterator[Array]:
    """Yield the values of the time column `name` as float64 split keys."""
    for location, batch in partition.iter_batches([name]):
        values = ColumnValues(decode_dictionary(get_column(batch, name)), name)
        if values.column_type is ColumnType.STRING and not is_all_missing(values.array):
            raise TypeError(
                f"Cannot split by time={name!r}: the column contains strings, not times or numbers. Convert "
                "it with an SQL expression, as in time='day::date'."
            )
        keys = None if values.array.null_count else values.numeric.values.astype(np.float64)
        if keys is None or np.isnan(keys).any():
            raise ValueError(
                f"Cannot split by time={name!r}: the column has null values in {location}. Filter them first "
                f"with where('{name} IS NOT NULL')."
            )
        yield keys


def read_group_keys(name: str, seed: int, partition: Partition) -> Iterator[Array]:
    """Yield a pseudorandom split key for each row, which depends only on `seed` and its value of `name`."""
    for _, batch in partition.iter_batches([name]):
        groups = ColumnValues(get_column(batch, name), name).categorical
        # The keys are in [1, 2), where floats have one exponent, and so the sketch's buckets have one width.
        yield groups.expand_to_rows(1 + random_uniform_array(seed, groups.hashes.view(np.int64)))

"""Reading the exact values of selected rows, for a learner that trains on a small sample without bins.

This takes two passes: a scan that counts the rows and infers the columns, and a read of the partitions that
contain a selected row. Only the selected rows are sent to the client.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dasktree.data.scan_graph import scan_source
from dasktree.data.training_rows import ColumnRoles, read_labeled_batches
from dasktree.dataset.backends import select_backend
from dasktree.dataset.dataset import Dataset, get_binned_data
from dasktree.dataset.inputs import assign_column_roles, make_file_options, open_labeled_source
from dasktree.io.base import NO_TARGET, Partition
from dasktree.io.batches import get_column
from dasktree.io.graph import add_tasks
from dasktree.io.source_errors import SourceChangedError
from dasktree.model.column_values import ColumnValues
from dasktree.model.schema import Column, get_source_names
from dasktree.utils.typing import Array


class RowSampler:
    """Scans data that needs no target, and then reads rows of it by index.

    The features are those of a `Dataset`, or all columns of any other data.
    """

    def __init__(self, data: Any, n_jobs: int | None) -> None:
        binned = get_binned_data(data) if isinstance(data, Dataset) else None
        if binned is not None:
            source = binned.source
            features = tuple(get_source_names(binned.metadata.columns))
            self._roles = ColumnRoles(features, NO_TARGET, categorical=binned.roles.categorical)
        else:
            labeled_source = open_labeled_source(data, target=None, weight=None, options=make_file_options())
            source = labeled_source.source
            self._roles = assign_column_roles(
                labeled_source, columns=None, drop=None, categorical=None, time_parts=False
            )
        self._backend = select_backend(source, n_jobs)
        self._partitions = source.build_partitions(self._roles.columns, self._backend)
        scanned = scan_source(self._backend, self._partitions, self._roles, max_bins=None)
        self._partition_offsets = scanned.partition_offsets

        self.n_rows = scanned.n_rows
        self.has_column_names = source.has_column_names
        if binned is not None:
            self.columns = binned.metadata.columns
            self.data_summary = binned.compute_data_summary()
        else:
            metadata = scanned.with_formats(source.get_column_formats(self._roles.columns, self._backend))
            self.columns = metadata.columns
            self.data_summary = metadata.data_summary

    def read_sort_keys(self, row_indices: Array) -> Array:
        """Return the values of the rows at the sorted `row_indices`, as order-preserving int64 keys.

        The result has the shape (n_columns, len(row_indices)).
        """
        offsets = self._partition_offsets
        indices_by_partition = np.split(row_indices, row_indices.searchsorted(offsets[1:-1]))
        calls = [
            (partial(_read_partition_keys, self._roles, self.columns, indices - start, stop - start), [key])
            for indices, (start, stop), key in zip(
                indices_by_partition, pairwise(offsets), self._partitions.keys, strict=True
            )
            if len(indices)
        ]
        task_keys = add_tasks(self._partitions.graph, "sample", calls)
        return np.concatenate(self._backend.compute(self._partitions.graph, task_keys), axis=1)


def _read_partition_keys(
    roles: ColumnRoles,
    columns: Sequence[Column],
    row_indices: Array,
    expected_n_rows: int,
    partition: Partition,
) -> Array:
    """Return the sort keys of the rows at `row_indices`, which are relative to the partition's first row."""
    keys_by_batch = []
    n_rows_read = 0
    for labeled_batch in read_labeled_batches(partition, roles, by_column=False):
        start, stop = row_indices.searchsorted([n_rows_read, n_rows_read + labeled_batch.n_rows])
        batch_indices = row_indices[start:stop] - n_rows_read
        n_rows_read += labeled_batch.n_rows
        batch_keys = []
        for column in columns:
            values = get_column(labeled_batch.batch, column.source_name).take(batch_indices)
            batch_keys.append(column.compute_keys(ColumnValues(values, column.source_name)))
        keys_by_batch.append(batch_keys)
    if n_rows_read != expected_n_rows:
        raise SourceChangedError(
            f"{partition.location} has {n_rows_read:,} rows, but had {expected_n_rows:,} when first read"
        )
    return np.concatenate(keys_by_batch, axis=1)

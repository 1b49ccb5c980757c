"""The source for Dask frames and arrays.

Each Dask partition of X is paired with the same partition of every extra column (the target and weights).
The graphs are never optimized, since Dask's optimizer regroups the files of `read_parquet` according to the
selected columns. That would partition X and y differently, and make partitions depend on the columns read.

INT96 is Parquet's legacy timestamp type, which overflows in `read_parquet` (see `io.parquet.int96`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd
import pyarrow as pa

from dasktree.compat.dask import (
    find_origin_scan,
    find_parquet_scans,
    get_example_frame,
    is_from_array,
    split_independent_graphs,
)
from dasktree.io.base import COALESCE_THRESHOLD, GraphRunner, PartitionGraph, Source, TaskGraph
from dasktree.io.batches import BatchIterator, coalesce_batches
from dasktree.io.graph import add_tasks, add_values, make_partition_graph
from dasktree.io.in_memory import FramePartition, get_column_names, require_same_length, slice_rows
from dasktree.io.parquet import int96
from dasktree.io.row_alignment import (
    PAIRING_REMEDY,
    RowOrder,
    align_rows,
    find_row_order,
    require_positional_order,
)
from dasktree.model.column_format import ColumnFormat

_TARGET_PARTITIONS_PER_THREAD = 64
"""If there are many more Dask partitions than this, consecutive ones are grouped to reduce the task count."""


def is_dask_frame(collection: Any) -> bool:
    """Return whether `collection` is a Dask frame or series."""
    return hasattr(collection, "divisions")


class DaskSource(Source):
    """A Dask frame or 2-D Dask array, with extra columns that are Dask collections or in memory."""

    has_stable_order = False

    def __init__(self, collection: Any, extra_columns: Mapping[str, Any]) -> None:
        if collection.ndim != 2:
            raise ValueError(f"X must have rows and columns, but it has {collection.ndim} dimension(s).")
        self.has_column_names = is_dask_frame(collection)
        # Each chunk of an array must have all columns.
        self.collection = collection if self.has_column_names else collection.rechunk({1: -1})
        self.columns = get_column_names(collection, self.location)
        self._extra_columns = extra_columns
        self._checked_columns: set[str] = set()

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        self.require_valid_timestamps(columns)
        graph: TaskGraph = {}
        can_project = self.has_column_names and not self._extra_columns
        keys = [_add_collection(graph, self._select_columns(columns) if can_project else self.collection)]
        keys += [self._add_extra_column(graph, name, values) for name, values in self._extra_columns.items()]
        calls = [
            (partial(_make_partition, f"partition {index}", tuple(self._extra_columns)), input_keys)
            for index, input_keys in enumerate(zip(*keys, strict=True))
        ]
        return _defer_partitions(
            PartitionGraph(graph, add_tasks(graph, "partition", calls)), runner.n_threads
        )

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        if self.has_column_names:
            example = get_example_frame(self.collection)
        else:
            example = np.zeros((1, len(self.columns)), self.collection.dtype)
        ((_, batch),) = FramePartition(self.location, example, {}).iter_batches(columns)
        return {name: batch[name].type for name in columns}

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        """Mark the columns that come unmodified from INT96 timestamps in `read_parquet`."""
        formats = {}
        for name in self._find_parquet_timestamps().intersection(columns, self.columns):
            scan = find_origin_scan(self.collection, name)
            if scan and int96.sample_int96_columns(scan.list_fragments(), [name]):
                formats[name] = ColumnFormat(is_int96=True)
        return formats

    def require_valid_timestamps(self, columns: Sequence[str]) -> None:
        """Raise ValueError if `columns` depend on INT96 timestamps that `read_parquet` would misread.

        An opaque operation, such as `query` or `map_partitions`, is assumed to depend on all its columns.
        """
        unchecked = set(columns).intersection(self.columns) - self._checked_columns
        if unchecked and self._find_parquet_timestamps():
            for scan in find_parquet_scans(self._select_columns(list(unchecked))):
                if names := int96.select_timestamp_columns(scan.schema, scan.used_columns):
                    int96.require_no_overflow(scan.list_fragments(), names, "dask.dataframe.read_parquet")
        self._checked_columns |= unchecked

    def _find_parquet_timestamps(self) -> set[str]:
        """Return the timestamp columns of all Parquet files behind the collection, without reading any."""
        scans = find_parquet_scans(self.collection) if self.has_column_names else []
        return {column.name for scan in scans for column in scan.schema if pa.types.is_timestamp(column.type)}

    def _select_columns(self, columns: Sequence[str]) -> Any:
        """Return the frame with a projection pushed down to its readers."""
        frame, names = self.collection, set(columns)
        return frame[[label for label in frame.columns if str(label) in names]].simplify()

    def _add_extra_column(self, graph: TaskGraph, name: str, values: Any) -> list[Any]:
        """Add an extra column to `graph`, and return a key for each partition of X."""
        if not dask.is_dask_collection(values):
            return add_values(graph, "extra", self._split_in_memory_column(name, values))
        if is_dask_frame(values) != self.has_column_names:
            # Only one side has an index, so `_make_partition` cannot detect mismatched rows.
            frame, array = (self.collection, values) if self.has_column_names else (values, self.collection)
            order = find_row_order(frame)
            # An array that does not come from memory may be derived from the frame, and sorted with it.
            if order is RowOrder.NONDETERMINISTIC or is_from_array(array):
                require_positional_order(order, name.strip("<>"))
        if _has_known_chunks(values) and _has_known_chunks(self.collection):
            require_same_length(len(self.collection), len(values), name, self.location)
            values = values.rechunk({0: self.collection.chunks[0]})
        if values.npartitions != self.collection.npartitions:
            raise ValueError(
                f"X has {self.collection.npartitions} partitions but {name.strip('<>')} has "
                f"{values.npartitions}.{PAIRING_REMEDY}"
            )
        return _add_collection(graph, values)

    def _split_in_memory_column(self, name: str, values: Any) -> list[Any]:
        """Return the slice of `values` for each partition of X. This may compute X to count its rows."""
        collection, index, order = self.collection, None, find_row_order(self.collection)
        if not self.has_column_names:
            sized = collection if _has_known_chunks(collection) else collection.copy().compute_chunk_sizes()
            lengths = sized.chunks[0]
        else:
            has_index = isinstance(values, pd.Series)
            get_index = attrgetter("index") if has_index else lambda rows: range(len(rows))
            indexes = dask.compute(*map(dask.delayed(get_index), collection.to_delayed(optimize_graph=False)))
            lengths = list(map(len, indexes))
            index = indexes[0].append(list(indexes[1:])) if has_index else None
        require_same_length(sum(lengths), len(values), name, self.location)
        values = align_rows(values, index, order, name.strip("<>"))
        slices = [slice_rows(values, start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]
        if order is RowOrder.NONDETERMINISTIC and index is not None:
            return [_IndexedValues(rows) for rows in slices]
        return [np.asarray(rows) for rows in slices]


class _IndexedValues(NamedTuple):
    """Values to look up by index, since their partition's row order differs between computations."""

    series: pd.Series


@dataclass(frozen=True, eq=False)
class DeferredPartition:
    """Dask partitions that are computed inside the task that reads them, and freed one after another."""

    location: str
    graphs: Sequence[tuple[TaskGraph, Any]] = field(repr=False)
    """For each Dask partition, its subgraph and the key that evaluates to a `FramePartition`."""

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        batches = (
            item
            for graph, key in self.graphs
            for item in dask.get(graph, key).iter_batches(columns, by_column)
        )
        return coalesce_batches(batches, len(columns)) if len(self.graphs) > COALESCE_THRESHOLD else batches


def _defer_partitions(partitions: PartitionGraph, n_threads: int) -> PartitionGraph:
    """Convert independent partitions to `DeferredPartition`s, which neither accumulate nor cross the network.

    If partitions share tasks, as after a shuffle, or are persisted, Dask's scheduler must compute them.
    """
    subgraphs = split_independent_graphs(partitions.graph, partitions.keys)
    if subgraphs is None:
        return partitions
    graphs = list(zip(subgraphs, partitions.keys, strict=True))
    group_size = max(len(graphs) // (_TARGET_PARTITIONS_PER_THREAD * n_threads), 1)
    deferred = []
    for start in range(0, len(graphs), group_size):
        group = graphs[start : start + group_size]
        location = (
            f"partitions {start} to {start + len(group) - 1}" if len(group) > 1 else f"partition {start}"
        )
        deferred.append(DeferredPartition(location, group))
    return make_partition_graph("partition", deferred)


def _has_known_chunks(collection: Any) -> bool:
    """Return whether `collection` is a Dask array whose chunks have known row counts."""
    return not is_dask_frame(collection) and not np.isnan(collection.shape[0])


def _add_collection(graph: TaskGraph, collection: Any) -> list[Any]:
    """Add the tasks of a Dask collection to `graph`, and return the keys of its partitions."""
    partitions = collection.to_delayed(optimize_graph=False)
    partitions = partitions if is_dask_frame(collection) else list(partitions.flat)
    graph.update(partitions[0].dask)
    return [partition.key for partition in partitions]


def _make_partition(location: str, names: Sequence[str], frame: Any, *columns: Any) -> FramePartition:
    """Combine a computed partition of X with its extra columns, after checking that their rows match."""
    extra_columns = {}
    for name, values in zip(names, columns, strict=True):
        if isinstance(values, _IndexedValues):
            values = values.series.loc[frame.index]
        require_same_length(len(frame), len(values), name, location, PAIRING_REMEDY)
        if hasattr(frame, "index") and hasattr(values, "index") and not frame.index.equals(values.index):
            raise ValueError(
                f"X and {name.strip('<>')} have different indexes in {location}.{PAIRING_REMEDY}"
            )
        extra_columns[name] = getattr(values, "iloc", values)[:, 0] if values.ndim == 2 else values
    return FramePartition(location, frame, extra_columns)

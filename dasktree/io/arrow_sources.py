"""Sources for `pyarrow.dataset` datasets and Polars lazy frames, which their libraries read in batches.

The files of an Arrow dataset are distributed among the workers. A filtered or in-memory dataset, and a lazy
frame, can be read only as one stream, in the client process.

INT96 is Parquet's legacy timestamp type, which overflows in Arrow's default unit (see `io.parquet.int96`).
A `location` describes rows in error messages. These partitions ignore `by_column`, which is only a hint.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from dasktree.io.base import GraphRunner, PartitionGraph, Source, get_data_columns, parse_pandas_metadata
from dasktree.io.batches import (
    SAMPLE_ROWS,
    BatchIterator,
    coalesce_batches,
    estimate_read_row_count,
    get_read_row_count,
    is_string_type,
    split_by_bytes,
)
from dasktree.io.files.path_patterns import fetch_details
from dasktree.io.files.revisions import ListedFiles, Revision
from dasktree.io.files.storage import map_requests, wrap_read_errors
from dasktree.io.graph import make_partition_graph
from dasktree.io.parquet import int96
from dasktree.model.column_format import ColumnFormat
from dasktree.utils.urls import redact_secrets

_TARGET_PARTITIONS_PER_THREAD = 16

_TableReader = Callable[[Sequence[str]], Iterable[pa.Table]]
"""A function that reads the named columns of all rows, as tables of bounded size."""


def open_arrow_dataset(dataset: Any) -> Source:
    """Return the source for a `pyarrow.dataset.Dataset`."""
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # Arrow does not expose the fragments of a filtered dataset.
        fragments = []
    if fragments and all(hasattr(fragment, "path") for fragment in fragments):
        return _FragmentSource(dataset.schema, fragments)
    return _DatasetStreamSource(dataset)


def open_lazy_frame(frame: Any) -> Source:
    """Return the source for a `polars.LazyFrame`."""
    import polars

    names = frame.collect_schema().names()
    schema = pa.table(frame.clear().collect()).schema

    def read_tables(columns: Sequence[str]) -> Iterator[pa.Table]:
        # Select by position, since Polars interprets names such as "*" and "^a$" as patterns.
        selected = frame.select(polars.nth(names.index(name)) for name in columns)
        n_rows = _choose_batch_rows(schema, columns, lambda: pa.table(selected.head(SAMPLE_ROWS).collect()))
        for batch in selected.collect_batches(chunk_size=n_rows):
            yield from split_by_bytes(pa.table(batch))

    return _StreamSource(schema, read_tables)


def _choose_batch_rows(schema: pa.Schema, columns: Sequence[str], read_sample: Callable[[], pa.Table]) -> int:
    """Return the row count of a batch. A sample is read only to estimate the length of strings."""
    has_strings = any(is_string_type(schema.field(name).type) for name in columns)
    return estimate_read_row_count(read_sample()) if has_strings else get_read_row_count(len(columns))


def _scan_tables(scannable: Any, schema: pa.Schema, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the rows of an Arrow dataset or fragment, as tables of bounded size."""
    options = {"columns": list(columns), "batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}
    if hasattr(type(scannable), "physical_schema"):  # A fragment does not know its dataset's schema.
        options["schema"] = schema
    n_rows = _choose_batch_rows(
        schema, columns, lambda: scannable.scanner(batch_size=SAMPLE_ROWS, **options).head(SAMPLE_ROWS)
    )
    for batch in scannable.scanner(batch_size=n_rows, **options).to_batches():
        yield from split_by_bytes(pa.table(batch))


class _SchemaSource(Source):
    """Base class for sources that have an Arrow schema before they are read."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self.columns = get_data_columns(schema, self.location)
        self.excluded_by_default, self.categorical_columns = parse_pandas_metadata(schema)

    def _list_fragments(self) -> Sequence[Any]:
        """Return the Arrow fragments of the underlying files, if they are known."""
        return ()

    def _find_int96_columns(self, columns: Sequence[str]) -> set[str]:
        timestamp_names = int96.select_timestamp_columns(self._schema, set(columns))
        return (
            int96.sample_int96_columns(self._list_fragments(), timestamp_names) if timestamp_names else set()
        )

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        return {
            name: ColumnFormat(is_int96=True)
            for name in self._find_int96_columns(columns)
            if self._schema.field(name).type.tz is None  # The user's schema may have added a time zone.
        }

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        return {name: self._schema.field(name).type for name in columns}


@dataclass(frozen=True, eq=False)
class _StreamPartition:
    """All rows of a stream."""

    read_tables: _TableReader
    location: str = Source.location

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        return coalesce_batches(((self.location, table) for table in self.read_tables(columns)), len(columns))


class _StreamSource(_SchemaSource):
    """A source with a single partition, which only this process can read."""

    is_process_local = True
    has_stable_order = False

    def __init__(self, schema: pa.Schema, read_tables: _TableReader) -> None:
        super().__init__(schema)
        self._partition = _StreamPartition(read_tables)

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        return make_partition_graph("stream", [self._partition])


class _DatasetStreamSource(_StreamSource):
    """A filtered or in-memory Arrow dataset. Its reader options cannot be changed."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.schema, partial(_scan_tables, dataset, dataset.schema))
        self._dataset = dataset
        self._checked_columns: set[str] = set()

    def _list_fragments(self) -> Sequence[Any]:
        dataset = self._dataset
        return [
            dataset.format.make_fragment(path, dataset.filesystem) for path in getattr(dataset, "files", ())
        ]

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        if names := int96.select_timestamp_columns(self._schema, set(columns) - self._checked_columns):
            int96.require_no_overflow(self._list_fragments(), names, "a filtered pyarrow dataset")
            self._checked_columns.update(names)
        return super().build_partitions(columns, runner)


@dataclass(frozen=True, eq=False)
class _FragmentPartition:
    """Consecutive files of an Arrow dataset."""

    fragments: Sequence[Any] = field(repr=False)
    schema: pa.Schema = field(repr=False)
    listed_files: ListedFiles
    """The files' sizes and modification times, with which `verify_revisions` detects a rewrite."""

    @property
    def location(self) -> str:
        return redact_secrets(f"the files from {self.fragments[0].path} to {self.fragments[-1].path}")

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        return coalesce_batches(self._iter_file_batches(columns), len(columns))

    def _iter_file_batches(self, columns: Sequence[str]) -> BatchIterator:
        timestamp_names = int96.select_timestamp_columns(self.schema, set(columns))
        for fragment in self.fragments:
            location, schema = redact_secrets(fragment.path), self.schema
            int96_names = int96.find_fragment_int96_columns(fragment, timestamp_names)
            with wrap_read_errors(fragment.path):
                if int96_names:
                    schema = int96.to_microsecond_schema(schema, int96_names)
                    fragment = int96.reopen_in_microseconds(fragment)
                # Scan by row group, or Arrow would fetch all row groups of a Parquet file at once.
                is_parquet = hasattr(fragment, "split_by_row_group")
                for part in fragment.split_by_row_group() if is_parquet else [fragment]:
                    for table in _scan_tables(part, schema, columns):
                        for name in int96_names:
                            int96.require_supported_years(table[name], name)
                        yield location, table


class _FragmentSource(_SchemaSource):
    """An Arrow dataset whose files the workers read."""

    def __init__(self, schema: pa.Schema, fragments: Sequence[Any]) -> None:
        super().__init__(schema)
        self._fragments = fragments
        arrow_filesystem = fragments[0].filesystem  # None if the fragment is a buffer in memory.
        is_local = arrow_filesystem is None or arrow_filesystem.type_name == "local"
        self._filesystem = LocalFileSystem() if is_local else ArrowFSWrapper(arrow_filesystem)
        paths = list(dict.fromkeys(fragment.path for fragment in fragments))
        all_details = map_requests(self._filesystem, partial(fetch_details, self._filesystem), paths)
        self._revisions = {
            path: Revision.from_details(details)
            for path, details in zip(paths, all_details, strict=True)
            if details
        }

    def _list_fragments(self) -> Sequence[Any]:
        return self._fragments

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        schema = int96.to_microsecond_schema(self._schema, self._find_int96_columns(columns))
        return {name: schema.field(name).type for name in columns}

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        n_files = len(self._fragments)
        group_size = max(n_files // (_TARGET_PARTITIONS_PER_THREAD * runner.n_threads), 1)
        groups = [self._fragments[start : start + group_size] for start in range(0, n_files, group_size)]
        return make_partition_graph("files", list(map(self._create_partition, groups)))

    def _create_partition(self, fragments: Sequence[Any]) -> _FragmentPartition:
        paths = {fragment.path for fragment in fragments} & self._revisions.keys()
        listed_files = ListedFiles(self._filesystem, {path: self._revisions[path] for path in paths})
        return _FragmentPartition(fragments, self._schema, listed_files)

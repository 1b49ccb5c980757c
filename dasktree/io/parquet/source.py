"""The source for Parquet files, which reads their footers and divides large files into fragments."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from dasktree.io.base import GraphRunner, PartitionGraph, get_data_columns, parse_pandas_metadata
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.source import FileReader, FileSource, group_by_size
from dasktree.io.files.storage import SMALL_FILE_BYTES, open_file, wrap_read_errors
from dasktree.io.filters import PushdownPredicate
from dasktree.io.parquet.int96 import find_int96_columns
from dasktree.io.parquet.reader import ParquetReader
from dasktree.io.parquet.row_groups import (
    AS_PARQUET,
    READER_OPTIONS,
    get_decoder_limit,
    get_max_decoder_bytes,
)
from dasktree.model.column_format import ColumnFormat
from dasktree.model.column_values import decode_dictionary

_MAX_FOOTER_THREADS = 16
_MAX_CONCURRENT_FOOTER_COLUMNS = 2**15
"""Limits the memory of the footers that are read concurrently. A footer takes about 2.5 kB per column."""
_IMBALANCE_TOLERANCE = 0.1
"""The fraction by which a row group may exceed one thread's share of the data without being divided."""
_MAX_RANGES = 8
"""Each range of a row group also reads and decodes the preceding rows, and this limits that overhead."""
MIN_RANGE_ROWS = 2**16
"""Fewer rows would not amortize decoding each column's dictionary page, and part of a data page, again."""


class ParquetSource(FileSource):
    """Parquet files, whose schemas may differ in column order and in compatible types."""

    _int96_columns: frozenset[str] = frozenset()

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        target_bytes = self._get_target_partition_bytes(runner)
        if any(_should_split(file, target_bytes) for file in self._fragments):
            thread_bytes = sum(file.size for file in self._fragments) / runner.n_threads
            max_decoder_bytes = get_max_decoder_bytes(runner)
            parts_by_file = self._map_files(
                partial(self._split_file, target_bytes, thread_bytes, max_decoder_bytes)
            )
            sized_fragments = [part for parts in parts_by_file for part in parts]
        else:
            sized_fragments = [(file, file.size) for file in self._fragments]
        reader = self._create_reader(len(columns), runner)
        return self._group_into_partitions(sized_fragments, target_bytes, lambda fragments: reader)

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        return {name: ColumnFormat(is_int96=True) for name in columns if name in self._int96_columns}

    def _read_footer(self, fragment: FileFragment) -> pq.ParquetFile:
        """Return the file's schema and metadata. The file itself is closed."""
        with (
            wrap_read_errors(fragment.path, AS_PARQUET),
            open_file(self._filesystem, fragment.path, fragment.size) as file,
        ):
            return pq.ParquetFile(file, **READER_OPTIONS)

    def _read_column_names(self, fragment: FileFragment, even_if_empty: bool = False) -> list[str]:
        """Return the file's column names, and record its INT96, index and categorical columns."""
        footer = self._read_footer(fragment)
        if not (footer.metadata.num_rows or even_if_empty):
            return []
        schema = footer.schema_arrow
        self._int96_columns |= find_int96_columns(footer.metadata)
        index_names, categorical_names = parse_pandas_metadata(schema)
        self.excluded_by_default = [*self.excluded_by_default, *index_names]
        self.categorical_columns = [*self.categorical_columns, *categorical_names]
        return get_data_columns(schema, fragment.location)

    def _read_file_schemas(self, columns: Sequence[str], runner: GraphRunner) -> list[pa.Schema]:
        def read_decoded_schema(fragment: FileFragment) -> pa.Schema:
            footer = self._read_footer(fragment)
            fields = [
                field for field in footer.schema_arrow if field.name in columns and footer.metadata.num_rows
            ]
            return pa.schema(
                {field.name: decode_dictionary(pa.array([], field.type)).type for field in fields}
            )

        return self._map_files(read_decoded_schema)

    def _map_files[Result](self, function: Callable[[FileFragment], Result]) -> list[Result]:
        """Apply a function that reads a footer to all files, concurrently."""
        n_threads = max(min(_MAX_FOOTER_THREADS, _MAX_CONCURRENT_FOOTER_COLUMNS // len(self.columns)), 1)
        with ThreadPoolExecutor(n_threads, thread_name_prefix="dasktree-fetcher") as pool:
            return list(pool.map(function, self._fragments))

    def _create_reader(self, n_columns: int, runner: GraphRunner) -> FileReader:
        """Return the reader for all partitions. Table formats override this to wrap it."""
        return self._create_parquet_reader(n_columns, runner)

    def _create_parquet_reader(self, n_columns: int, runner: GraphRunner) -> ParquetReader:
        condition = self._options.condition
        predicate = PushdownPredicate(condition, self._partition_types) if condition else None
        return ParquetReader(self._filesystem, predicate, get_decoder_limit(n_columns, runner))

    def _split_file(
        self, target_bytes: int, thread_bytes: float, max_decoder_bytes: float, file: FileFragment
    ) -> list[tuple[FileFragment, int]]:
        """Return fragments of about `target_bytes`, each with its size as estimated from its row count.

        A row group is divided only if it exceeds `thread_bytes`, one thread's share of all files. Some
        writers store a column as one page, which each range's task would decompress, so the whole row group
        must also fit in `max_decoder_bytes`.
        """
        if not _should_split(file, target_bytes):
            return [(file, file.size)]
        metadata = self._read_footer(file).metadata
        row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        sizes = [file.size * n_rows // max(metadata.num_rows, 1) for n_rows in row_counts]
        parts = []
        for indices in group_by_size(sizes, target_bytes):
            fragment, size = replace(file, row_groups=indices), sum(sizes[index] for index in indices)
            n_rows, n_threads = row_counts[indices[0]], math.ceil(size / thread_bytes - _IMBALANCE_TOLERANCE)
            n_ranges = min(n_threads, round(size / target_bytes), n_rows // MIN_RANGE_ROWS, _MAX_RANGES)
            if (
                len(indices) > 1
                or n_ranges <= 1
                or metadata.row_group(indices[0]).total_byte_size > max_decoder_bytes
            ):
                parts.append((fragment, size))
                continue
            offsets = [n_rows * index // n_ranges for index in range(n_ranges + 1)]
            parts += [
                (replace(fragment, row_range=range(*rows)), size // n_ranges) for rows in pairwise(offsets)
            ]
        return parts or [(file, file.size)]


def _should_split(file: FileFragment, target_bytes: int) -> bool:
    # Each fragment of a small remote file would download all of it.
    return file.size >= 1.5 * target_bytes and file.size > SMALL_FILE_BYTES

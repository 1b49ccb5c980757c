"""Decodes Parquet row groups with bounded memory, whatever their size, width or string lengths.

`RowGroupReader` chooses among three strategies:

- Small local row groups are read in one call.
- If the caller accesses one column at a time, entire columns are loaded lazily, a few at a time.
- Otherwise the pages of all columns are streamed together. If even one page per column exceeds the limit,
  each range of rows is assembled from subsets of the columns, at the cost of decoding pages repeatedly.

It can also read only a range of one row group's rows. Arrow cannot seek to a row, so the preceding rows are
decoded and discarded. The strategy is still chosen by the size of the entire row group.

A `footer` here is a `pq.ParquetFile`, which holds a file's parsed metadata.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dasktree.io.base import GraphRunner, get_data_columns
from dasktree.io.batches import (
    MAX_BATCH_BYTES,
    SAMPLE_ROWS,
    SKEW_FACTOR,
    Batch,
    coalesce_batches,
    get_max_string_bytes,
    get_read_row_count,
    is_string_type,
    split_by_bytes,
)
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.source import MAX_PARTITION_BYTES, ExpectedColumns
from dasktree.io.files.storage import wrap_read_errors
from dasktree.io.parquet.int96 import INT96_UNIT, find_int96_columns, require_supported_years

AS_PARQUET = "as Parquet"
"""The qualifier for `wrap_read_errors`."""
READER_OPTIONS = {"coerce_int96_timestamp_unit": INT96_UNIT, "page_checksum_verification": True}
"""The arguments of every `pq.ParquetFile` for a data file."""

_BYTES_PER_VALUE = 8
_MAX_COLUMN_BYTES = 2**24
"""The largest decoded column that is loaded in one call."""
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 2**22, 2**25
"""The target size of the columns that one call loads. A remote read is larger to amortize its latency."""
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 2**16, 2**20
"""The read buffer of each streamed column."""
_MAX_SINGLE_READ_ROWS = 2**12
_DECODER_BYTES_PER_COLUMN = 2**21
"""A dictionary page and a data page, at the size limits that writers use by default."""
_MIN_DECODER_LIMIT = 2**27
_LENGTH_PREFIX_BYTES = 4
"""The overhead of each PLAIN-encoded string."""
_DELTA_ENCODINGS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
"""The string encodings that Arrow cannot read as a dictionary."""


def get_decoder_limit(n_columns: int, runner: GraphRunner) -> float:
    """Return `max_decoder_bytes` for streaming `n_columns` columns. Few columns need no limit."""
    if n_columns * _DECODER_BYTES_PER_COLUMN <= _MIN_DECODER_LIMIT:
        return math.inf
    return get_max_decoder_bytes(runner)


def get_max_decoder_bytes(runner: GraphRunner) -> float:
    """Return the memory that one task may use for decompressed pages."""
    return max(3 * runner.get_resources().thread_budget_bytes, _MIN_DECODER_LIMIT)


def _get_physical_schema(footer: pq.ParquetFile) -> pq.ParquetSchema:
    # `metadata.schema` creates a reference cycle, which keeps the footer until a full garbage collection.
    return pq.ParquetSchema(footer.metadata)


class ColumnSelection:
    """The columns to read and their properties, which are the same for all files with one schema."""

    def __init__(self, footer: pq.ParquetFile, fragment: FileFragment, expected: ExpectedColumns) -> None:
        self._schema, self._physical_schema = footer.schema_arrow, _get_physical_schema(footer)
        expected.validate(get_data_columns(self._schema, fragment.location), fragment)
        # If no column is required, read one to get the row count.
        self.names = list(expected.required) or self._schema.names[:1]
        self.types = dict(zip(self._schema.names, self._schema.types, strict=True))
        self.string_names = [name for name in self.names if is_string_type(self.types[name])]
        self._ordered_names = [name for name in self.names if getattr(self.types[name], "ordered", False)]
        timestamps = [name for name in self.names if pa.types.is_timestamp(self.types[name])]
        self._int96_names = sorted(find_int96_columns(footer.metadata) & {*timestamps}) if timestamps else []

    @cached_property
    def leaf_indices(self) -> dict[str, int]:
        """The index of each column among a row group's column chunks."""
        return {
            self._physical_schema.column(index).path: index for index in range(len(self._physical_schema))
        }

    def matches_schema(self, footer: pq.ParquetFile) -> bool:
        return self._physical_schema.equals(_get_physical_schema(footer)) and self._schema.equals(
            footer.schema_arrow
        )

    def get_value_ranges(self, name: str, row_groups: Sequence[Any]) -> list[pa.Array]:
        """Return the minimums and the maximums of a column in `row_groups`. Null or NaN means unknown."""
        arrow_type = self.types.get(name)
        if name in self.leaf_indices and arrow_type is not None and not pa.types.is_dictionary(arrow_type):
            # Some statistics cannot be converted to Python objects.
            with suppress(pa.ArrowException, ValueError, OverflowError):
                all_statistics = [group.column(self.leaf_indices[name]).statistics for group in row_groups]
                ranges = [
                    (statistics.min, statistics.max)
                    if statistics is not None and statistics.has_min_max
                    else (None, None)
                    for statistics in all_statistics
                ]
                return [pa.array(bounds, arrow_type) for bounds in zip(*ranges, strict=True)]
        return [pa.nulls(len(row_groups))] * 2

    def normalize_table(self, row_groups: Sequence[Any], table: pa.Table) -> pa.Table:
        """Validate legacy INT96 timestamps, and decode ordered categoricals whose order was not stored."""
        for name in self._int96_names:
            if name in table.schema.names:
                require_supported_years(table[name], name)
        for name in self._ordered_names:
            # Without a dictionary page, Arrow would present the order of appearance as the category order.
            if name in table.schema.names and not all(
                group.column(self.leaf_indices[name]).has_dictionary_page for group in row_groups
            ):
                decoded = table[name].cast(self.types[name].value_type)
                table = table.set_column(table.schema.get_field_index(name), name, decoded)
        return table


class _StringPlan(NamedTuple):
    """How to read the string columns of some row groups."""

    dictionary_names: list[str]
    """The columns to read as dictionaries, besides those that the file's schema declares as such."""
    bytes_by_name: dict[str, float]
    """The estimated memory for each string column."""


class RowGroupReader:
    """Reads the selected columns from consecutive row groups of one open file."""

    def __init__(
        self,
        file: Any,
        footer: pq.ParquetFile,
        selection: ColumnSelection,
        row_groups: dict[int, Any],
        row_range: range | None = None,
    ) -> None:
        """`row_groups` has the metadata of each row group by its index in the file."""
        self._footer, self._selection = footer, selection
        self._indices, self._row_groups = list(row_groups), list(row_groups.values())
        self._is_remote = not isinstance(file, pa.NativeFile)
        self._n_rows = sum(group.num_rows for group in self._row_groups)
        self._rows = row_range or range(self._n_rows)
        self._is_partial = row_range is not None
        self._open_reader = partial(pq.ParquetFile, file, metadata=footer.metadata, **READER_OPTIONS)
        self._encoded_bytes = {
            name: sum(chunk.total_uncompressed_size for chunk in self._get_column_chunks(name))
            for name in selection.string_names
        }

    def iter_batches(self, path: str, by_column: bool, max_decoder_bytes: float) -> Iterator[Batch]:
        """Yield all rows by the cheapest strategy that bounds memory. `path` is for error messages."""
        if self._fits_single_read:
            yield self._read_columns(self._selection.names, self._footer)
        elif by_column and self._max_column_bytes <= _MAX_COLUMN_BYTES:
            yield self._create_lazy_batch(path)
        else:
            for table in self._stream_tables(max_decoder_bytes):
                yield from split_by_bytes(table)

    def _get_column_chunks(self, name: str) -> list[Any]:
        return [group.column(self._selection.leaf_indices[name]) for group in self._row_groups]

    @property
    def _fits_single_read(self) -> bool:
        """Whether all columns fit in one batch, even if each row repeats all the encoded strings."""
        return (
            self._n_rows <= _MAX_SINGLE_READ_ROWS
            and not self._is_partial
            and not self._is_remote
            and self._n_rows * len(self._selection.names) <= _LOCAL_READ_BYTES // _BYTES_PER_VALUE
            and self._n_rows * sum(self._encoded_bytes.values()) <= MAX_BATCH_BYTES
        )

    @property
    def _max_column_bytes(self) -> float:
        return max([_BYTES_PER_VALUE * self._n_rows, *self._string_plan.bytes_by_name.values()])

    @cached_property
    def _string_plan(self) -> _StringPlan:
        plan = _StringPlan([], {})
        for name, encoded_bytes in self._encoded_bytes.items():
            plan.bytes_by_name[name] = encoded_bytes
            if pa.types.is_dictionary(self._selection.types[name]):
                continue
            is_delta = any(
                _DELTA_ENCODINGS.intersection(chunk.encodings) for chunk in self._get_column_chunks(name)
            )
            can_read_dictionary = encoded_bytes < _MAX_COLUMN_BYTES and not is_delta
            # A column that is smaller than its length prefixes must be dictionary-encoded.
            if can_read_dictionary and encoded_bytes < _LENGTH_PREFIX_BYTES * self._n_rows:
                plan.dictionary_names.append(name)
                continue
            # Arrow is slow to build a dictionary from PLAIN strings, and keeps it until the row group ends.
            # So request one only if the decoded column would be too large.
            decoded_bytes = self._estimate_decoded_bytes(name, is_delta)
            if can_read_dictionary and decoded_bytes > _MAX_COLUMN_BYTES:
                plan.dictionary_names.append(name)
            else:
                plan.bytes_by_name[name] = decoded_bytes
        return plan

    def _estimate_decoded_bytes(self, name: str, is_delta: bool) -> float:
        """Return a high estimate of a string column's decoded size.

        The footer has only encoded sizes, in which a repeated string counts once. If the worst case is too
        large, the longest string is estimated from a sample.
        """
        total_bytes = 0
        chunks = self._get_column_chunks(name)
        for index, group, chunk in zip(self._indices, self._row_groups, chunks, strict=True):
            encoded_bytes = chunk.total_uncompressed_size
            total_bytes += encoded_bytes * (SKEW_FACTOR if encoded_bytes > _MAX_COLUMN_BYTES else 1)
            if self._n_rows * encoded_bytes <= _MAX_COLUMN_BYTES:
                total_bytes += group.num_rows * encoded_bytes
            elif is_delta or chunk.has_dictionary_page:
                # The first batch of a dictionary-encoded chunk comes with its entire dictionary page.
                reader = self._decoding_sampler if is_delta else self._dictionary_sampler
                batches = reader.iter_batches(
                    SAMPLE_ROWS if is_delta else 1, [index], [name], use_threads=False
                )
                total_bytes += group.num_rows * get_max_string_bytes(next(batches).column(0))
        return total_bytes

    @cached_property
    def _decoding_sampler(self) -> pq.ParquetFile:
        return self._open_streaming_reader([])

    @cached_property
    def _dictionary_sampler(self) -> pq.ParquetFile:
        return self._open_streaming_reader(self._selection.string_names)

    def _read_columns(self, names: Sequence[str], reader: pq.ParquetFile) -> pa.Table:
        table = reader.read_row_groups(self._indices, names, use_threads=False)
        return self._selection.normalize_table(self._row_groups, table)

    def _read_range_columns(self, names: Sequence[str], reader: pq.ParquetFile) -> pa.Table:
        return pa.concat_tables(self._iter_tables(reader, names, self._rows, len(self._rows)))

    def _create_lazy_batch(self, path: str) -> Batch:
        dictionary_names, reader = self._string_plan.dictionary_names, self._footer
        if self._is_partial:
            reader = self._open_streaming_reader(dictionary_names, pre_buffer=self._is_remote)
        elif dictionary_names or self._is_remote:
            reader = self._open_reader(read_dictionary=dictionary_names, pre_buffer=self._is_remote)
        read_bytes = _REMOTE_READ_BYTES if self._is_remote else _LOCAL_READ_BYTES
        columns_per_read = max(int(read_bytes // self._max_column_bytes), 1)
        read = self._read_range_columns if self._is_partial else self._read_columns
        read_columns = partial(read, reader=reader)
        return _LazyBatch(path, read_columns, self._selection.names, columns_per_read, len(self._rows))

    def _open_streaming_reader(
        self, dictionary_names: Sequence[str], pre_buffer: bool = False
    ) -> pq.ParquetFile:
        """Return a reader with fixed-size buffers, whose memory does not depend on the row group's size."""
        buffer_size = _REMOTE_BUFFER_BYTES if self._is_remote else _LOCAL_BUFFER_BYTES
        return self._open_reader(
            read_dictionary=dictionary_names, pre_buffer=pre_buffer, buffer_size=buffer_size
        )

    def _stream_tables(self, max_decoder_bytes: float) -> Iterator[pa.Table]:
        names, plan = self._selection.names, self._string_plan
        pre_buffer = self._is_remote and self._max_column_bytes * len(names) <= MAX_PARTITION_BYTES
        reader = self._open_streaming_reader(plan.dictionary_names, pre_buffer)
        string_bytes_per_row = sum(plan.bytes_by_name.values()) / self._n_rows
        batch_rows = get_read_row_count(len(names), string_bytes_per_row)
        max_columns = max(max_decoder_bytes / min(self._max_column_bytes, _DECODER_BYTES_PER_COLUMN), 1)
        if len(names) <= max_columns:
            batches = (("", table) for table in self._iter_tables(reader, names, self._rows, batch_rows))
            yield from (table for _, table in coalesce_batches(batches, len(names)))
            return
        # Each range of rows decodes each subset of columns from the start.
        # The decoders get an eighth of the limit, and the decoded range gets half.
        subsets = list(batched(names, max(int(max_columns / 8), 1), strict=False))
        row_bytes = _BYTES_PER_VALUE * len(names) + string_bytes_per_row
        range_rows = max(int(max_decoder_bytes / 2 / row_bytes), 1)
        for start in range(0, len(self._rows), range_rows):
            rows = self._rows[start : start + range_rows]
            table = _join_columns(
                [pa.concat_tables(self._iter_tables(reader, subset, rows, range_rows)) for subset in subsets]
            )
            yield from (table.slice(offset, batch_rows) for offset in range(0, len(table), batch_rows))
            del table  # Free this range before decoding the next.

    def _iter_tables(
        self, reader: pq.ParquetFile, names: Sequence[str], rows: range, batch_rows: int
    ) -> Iterator[pa.Table]:
        """Yield `rows` of the columns `names`, in tables of at most `batch_rows` rows."""
        batches = reader.iter_batches(batch_rows, self._indices, names, use_threads=False)
        for table in _slice_batches(batches, rows.start, len(rows)):
            yield self._selection.normalize_table(self._row_groups, table)


def _slice_batches(batches: Iterator[pa.RecordBatch], start: int, n_rows: int) -> Iterator[pa.Table]:
    """Yield `n_rows` rows from row `start` of consecutive `batches`.

    The batches may have any length, since Arrow ends a batch early at a new dictionary, for example.
    """
    for batch in batches:
        if start < len(batch):
            yield pa.Table.from_batches([batch.slice(max(start, 0), n_rows + min(start, 0))])
        start -= len(batch)
        if start + n_rows <= 0:
            break


def _join_columns(tables: Sequence[pa.Table]) -> pa.Table:
    columns = [column for table in tables for column in table.columns]
    return pa.table(columns, [name for table in tables for name in table.column_names])


@dataclass(eq=False)
class _LazyBatch:
    """Entire row groups, of which only a few adjacent columns are in memory at a time."""

    path: str = field(repr=False)
    read_columns: Callable[[Sequence[str]], pa.Table]
    names: list[str]
    """The columns in the order in which they will be accessed."""
    columns_per_read: int
    n_rows: int
    _prefetched: dict[str, pa.ChunkedArray] = field(default_factory=dict)

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        if name not in self._prefetched:
            self._prefetched = {}  # Free these columns before reading the next.
            start = self.names.index(name)
            with wrap_read_errors(self.path, AS_PARQUET):
                table = self.read_columns(self.names[start : start + self.columns_per_read])
            self._prefetched = dict(zip(table.column_names, table.columns, strict=True))
        return self._prefetched.pop(name)

    def __len__(self) -> int:
        return self.n_rows

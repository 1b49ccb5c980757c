"""Batches of rows in Arrow format, and the limits that bound their memory.

Row counts alone do not bound memory, since strings can have any length and a dictionary-encoded column can
grow greatly when it is decoded. Readers therefore also estimate the decoded size of strings.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasktree.model.column_values import merge_category_orders
from dasktree.utils.typing import Array

MAX_BATCH_BYTES = 2**26
MAX_STRING_BYTES = 2**24
"""The limit for the strings of one batch. It is lower because decoding, filtering and writing copy them."""
SKEW_FACTOR = 8
"""The factor by which the strings of one batch may exceed an estimate of their mean length."""
SAMPLE_ROWS = 64
"""The number of rows that a reader samples to estimate the length of strings."""

_TARGET_BATCH_VALUES = 2**22
_MIN_BATCH_ROWS = 2**13  # Fewer rows would not amortize the per-column call overhead.
_MAX_BATCH_ROWS = 2**17
_BYTES_PER_VALUE = 8
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
"""Many of Arrow's compute functions do not support view types."""
_VIEW_TYPE_IDS = {view_type.id for view_type in _VIEW_REPLACEMENTS}
_STRING_TYPE_IDS = {pa.string().id, pa.large_string().id, pa.binary().id, pa.large_binary().id}


class Batch(Protocol):
    """Consecutive rows: an Arrow table, or an object that loads or computes each column on access."""

    def __getitem__(self, name: str, /) -> pa.Array | pa.ChunkedArray: ...

    def __len__(self) -> int: ...


BatchIterator = Iterator[tuple[str, Batch]]
"""Yields (location, batch) pairs. The location, such as a file name, is for error messages."""


def get_max_batch_rows(n_columns: int) -> int:
    """Return the row count that gives a batch about four million values, within fixed limits."""
    return min(max(_TARGET_BATCH_VALUES // max(n_columns, 1), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def get_read_row_count(n_columns: int, string_bytes_per_row: float = 0) -> int:
    """Return the number of rows to read at once: `get_max_batch_rows`, reduced to fit the byte limits."""
    max_rows_by_bytes = min(
        MAX_BATCH_BYTES / _BYTES_PER_VALUE / max(n_columns, 1),
        MAX_STRING_BYTES / max(string_bytes_per_row, 1),
    )
    return max(min(get_max_batch_rows(n_columns), int(max_rows_by_bytes)), 1)


def estimate_read_row_count(sample: pa.Table) -> int:
    """Return `get_read_row_count` for rows like those of `sample`, with a margin for longer strings later."""
    return get_read_row_count(
        sample.num_columns, SKEW_FACTOR * _count_string_bytes(sample) / max(len(sample), 1)
    )


def is_string_type(arrow_type: pa.DataType) -> bool:
    """Return whether the values are variable-length strings or bytes, dictionary-encoded or not."""
    value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return value_type.id in _STRING_TYPE_IDS or value_type.id in _VIEW_TYPE_IDS


def get_max_string_bytes(array: pa.Array) -> int:
    """Return the length of the longest value, or of the longest entry of the array's dictionary."""
    values = array.dictionary if pa.types.is_dictionary(array.type) else array
    return pc.max(pc.binary_length(_normalize_type(values))).as_py() or 0


def find_row_ranges(columns: Sequence[pa.Array | pa.ChunkedArray], n_rows: int) -> list[tuple[int, int]]:
    """Return consecutive (start, stop) row ranges whose strings each decode to about MAX_STRING_BYTES."""
    string_columns = [
        getattr(column, "chunks", [column]) for column in columns if is_string_type(column.type)
    ]
    max_bytes = sum(_get_max_decoded_bytes(chunk) for chunks in string_columns for chunk in chunks)
    if max_bytes <= MAX_STRING_BYTES:
        return [(0, n_rows)]
    row_bytes = sum(
        np.concatenate([_get_string_lengths(chunk) for chunk in chunks]) for chunks in string_columns
    )
    range_indices = (np.cumsum(row_bytes) - row_bytes) // MAX_STRING_BYTES
    return list(pairwise([0, *(np.flatnonzero(np.diff(range_indices)) + 1).tolist(), n_rows]))


def split_by_bytes(table: pa.Table) -> list[pa.Table]:
    """Return zero-copy slices of `table` whose strings each decode to about MAX_STRING_BYTES."""
    ranges = find_row_ranges(table.columns, len(table))
    return [table] if len(ranges) == 1 else [table.slice(start, stop - start) for start, stop in ranges]


def _get_max_decoded_bytes(array: pa.Array) -> int:
    return len(array) * get_max_string_bytes(array) if pa.types.is_dictionary(array.type) else array.nbytes


def _get_string_lengths(array: pa.Array) -> Array:
    if pa.types.is_dictionary(array.type):
        lengths = pc.binary_length(_normalize_type(array.dictionary)).take(array.indices)
    else:
        lengths = pc.binary_length(_normalize_type(array))
    return lengths.fill_null(0).to_numpy().astype(np.int64)


def _count_string_bytes(table: pa.Table) -> int:
    """Return an upper bound on the size of the table's strings, in both encoded and decoded form."""
    indices = [index for index, arrow_type in enumerate(table.schema.types) if is_string_type(arrow_type)]
    chunks = (chunk for index in indices for chunk in table.column(index).chunks)
    return sum(max(chunk.nbytes, _get_max_decoded_bytes(chunk)) for chunk in chunks)


def get_column(batch: Batch, name: str) -> pa.Array:
    """Return a column as one contiguous array, in a type that all of Arrow's compute functions accept."""
    values = batch[name]
    if not isinstance(values, pa.ChunkedArray):
        return _normalize_type(values)
    chunks = [_normalize_type(chunk) for chunk in values.chunks or [pa.array([], values.type)]]
    if len(chunks) > 1 and getattr(values.type, "ordered", False):
        chunks = _prepend_merged_dictionary(chunks, name)
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _normalize_type(array: pa.Array) -> pa.Array:
    """Replace view types by offset-based types, and dictionary indices by int32."""
    arrow_type = array.type
    if pa.types.is_dictionary(arrow_type):
        if arrow_type.index_type == pa.int32() and arrow_type.value_type.id not in _VIEW_TYPE_IDS:
            return array
        indices = array.indices.cast(pa.int32())  # Narrower indices overflow when dictionaries are merged.
        return pa.DictionaryArray.from_arrays(
            indices, _normalize_type(array.dictionary), ordered=arrow_type.ordered, safe=False
        )
    return array.cast(_VIEW_REPLACEMENTS[arrow_type]) if arrow_type.id in _VIEW_TYPE_IDS else array


def _prepend_merged_dictionary(chunks: list[pa.Array], name: str) -> list[pa.Array]:
    """Return the chunks of an ordered categorical in a form whose concatenation preserves the order.

    Arrow merges different dictionaries in order of first appearance, so an empty first chunk that has all
    categories determines the result.
    """
    if all(chunk.dictionary.equals(chunks[0].dictionary) for chunk in chunks):
        return chunks
    order = merge_category_orders({tuple(chunk.dictionary.drop_null().to_pylist()) for chunk in chunks}, name)
    categories = pa.array(order, chunks[0].dictionary.type)
    return [pa.DictionaryArray.from_arrays(chunks[0].indices[:0], categories, ordered=True), *chunks]


class FilteredBatch:
    """The rows of a batch that a mask selects. Each column is filtered on access."""

    def __init__(self, batch: Batch, mask: pa.BooleanArray) -> None:
        self._batch, self._mask = batch, mask

    def __getitem__(self, name: str) -> pa.Array:
        return get_column(self._batch, name).filter(self._mask)

    def __len__(self) -> int:
        return self._mask.true_count


class _ExtendedBatch:
    """A lazily loaded batch with some columns added or replaced."""

    def __init__(self, batch: Batch, columns: Mapping[str, pa.Array]) -> None:
        self._batch, self._columns = batch, columns

    def __getitem__(self, name: str) -> pa.Array | pa.ChunkedArray:
        return self._columns[name] if name in self._columns else self._batch[name]

    def __len__(self) -> int:
        return len(self._batch)


def add_columns(batch: Batch, columns: Mapping[str, pa.Array]) -> Batch:
    """Return `batch` with `columns` added. They replace existing columns of the same name."""
    if not columns:
        return batch
    if isinstance(batch, pa.Table):
        return pa.table(dict(zip(batch.column_names, batch.columns, strict=True)) | dict(columns))
    return _ExtendedBatch(batch, columns)


def coalesce_batches(batches: Iterable[tuple[str, Batch]], n_columns: int) -> BatchIterator:
    """Concatenate consecutive small tables of equal schema, since each batch has a per-column overhead."""
    max_rows = get_read_row_count(n_columns)
    pending: list[tuple[str, pa.Table]] = []
    pending_rows = pending_string_bytes = 0
    for location, batch in batches:
        is_small = isinstance(batch, pa.Table) and 2 * len(batch) <= max_rows
        string_bytes = _count_string_bytes(batch) if is_small else 0
        fits = (
            pending_rows + len(batch) <= max_rows and pending_string_bytes + string_bytes <= MAX_STRING_BYTES
        )
        if pending and not (is_small and fits and _has_same_schema(batch, pending[0][1])):
            yield _concatenate_tables(pending)
            pending, pending_rows, pending_string_bytes = [], 0, 0
        if is_small:
            pending.append((location, batch))
            pending_rows += len(batch)
            pending_string_bytes += string_bytes
        else:
            yield location, batch
    if pending:
        yield _concatenate_tables(pending)


def _concatenate_tables(batches: Sequence[tuple[str, pa.Table]]) -> tuple[str, pa.Table]:
    first_location, last_location = batches[0][0], batches[-1][0]
    location = first_location if first_location == last_location else f"{first_location} to {last_location}"
    return location, pa.concat_tables([table for _, table in batches])


def _has_same_schema(table: pa.Table, other: pa.Table) -> bool:
    return table.schema.equals(other.schema)

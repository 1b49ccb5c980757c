"""Reads the data files of a table snapshot according to the table's schema.

A file may predate changes to that schema. Its columns are therefore matched by field id or physical name,
converted to the current types, and filled with defaults where absent. Deleted rows are dropped.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dasktree.io.batches import Batch, get_column
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.source import ExpectedColumns, repeat_value
from dasktree.io.files.storage import prefetch_files, wrap_read_errors
from dasktree.io.filters import PushdownPredicate
from dasktree.io.parquet.reader import ParquetReader
from dasktree.io.parquet.row_groups import AS_PARQUET, READER_OPTIONS
from dasktree.io.table_formats.deletes import DeletedRows, DeleteReference
from dasktree.model.column_values import decode_dictionary

# Keys in the metadata of an Arrow field.
PARQUET_FIELD_ID = b"PARQUET:field_id"
DELTA_PHYSICAL_NAME = b"delta.columnMapping.physicalName"

_STRING_TYPES = (pa.string(), pa.large_string())


@dataclass(frozen=True)
class DataFile(FileFragment):
    """A live Parquet file of a table, with references to its row-level deletes."""

    deletes: tuple[DeleteReference, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class ColumnMapping:
    """Maps the fields of a table's schema, at any nesting depth, to the fields of a data file."""

    id_key: bytes | None = None
    """The metadata key under which a table field has its Parquet field id. None matches by name."""
    names_by_id: Mapping[bytes, Sequence[str]] = field(default_factory=dict)
    """Iceberg's name mapping, for files that were imported without field ids."""
    defaults_by_id: Mapping[bytes, pa.Scalar] = field(default_factory=dict)
    """The value of each field in files that were written before the field was added."""

    def match_fields(
        self, table_fields: Sequence[pa.Field], file_fields: Sequence[pa.Field]
    ) -> list[int | None]:
        """Return the index in `file_fields` of each of `table_fields`, or None where the file lacks it."""
        by_id = {_get_metadata(column, PARQUET_FIELD_ID): index for index, column in enumerate(file_fields)}
        if self.id_key and any(by_id):
            return [by_id.get(_get_metadata(column, self.id_key)) for column in table_fields]
        if self.id_key == PARQUET_FIELD_ID and not self.names_by_id:
            # `wrap_read_errors` adds the file's path.
            raise pa.ArrowInvalid("it has no field ids, and the Iceberg table has no name mapping")
        # Spark's names are case-insensitive. An exact match takes precedence.
        by_name = {column.name.lower(): index for index, column in enumerate(file_fields)}
        by_name |= {column.name: index for index, column in enumerate(file_fields)}
        return [
            next((by_name[name] for name in self._list_stored_names(column) if name in by_name), None)
            for column in table_fields
        ]

    def _list_stored_names(self, column: pa.Field) -> Sequence[str]:
        """Return the names that a table field may have in a file, in order of preference."""
        if self.names_by_id:
            return self.names_by_id.get(_get_metadata(column, self.id_key), ())
        name = _get_metadata(column, DELTA_PHYSICAL_NAME).decode() or column.name
        return [name, name.lower()]

    def get_default(self, column: pa.Field) -> pa.Scalar:
        """Return the value of a table field in a file that lacks it."""
        return self.defaults_by_id.get(_get_metadata(column, self.id_key), pa.scalar(None, column.type))

    def convert_array(self, array: pa.Array, table_type: pa.DataType) -> pa.Array:
        """Convert a file's `array` to `table_type`, matching the fields of nested types recursively."""
        if not pa.types.is_nested(table_type):
            # Nanoseconds are truncated, as in the table formats' reference readers.
            return decode_dictionary(array).cast(table_type, safe=not pa.types.is_timestamp(table_type))
        is_null = array.is_null()
        if pa.types.is_struct(table_type):
            indices = self.match_fields(table_type.fields, array.type.fields)
            children = [
                pa.repeat(self.get_default(child), len(array))
                if index is None
                else self.convert_array(array.field(index), child.type)
                for child, index in zip(table_type, indices, strict=True)
            ]
            return pa.StructArray.from_arrays(children, fields=table_type.fields, mask=is_null)
        offsets = pa.array(array.offsets.to_numpy())  # Arrow rejects a mask if the offsets are a slice.
        if pa.types.is_map(table_type):
            keys = self.convert_array(array.keys, table_type.key_type)
            items = self.convert_array(array.items, table_type.item_type)
            return pa.MapArray.from_arrays(offsets, keys, items, table_type, mask=is_null)
        values = self.convert_array(array.values, table_type.value_type)
        return pa.LargeListArray.from_arrays(offsets, values, mask=is_null).cast(table_type)


def _get_metadata(column: pa.Field, key: bytes | None) -> bytes:
    return (column.metadata or {}).get(key, b"")


@dataclass(frozen=True, eq=False)
class SnapshotReader:
    """The `FileReader` for the `DataFile`s of a snapshot."""

    parquet_reader: ParquetReader
    schema: pa.Schema = field(repr=False)
    column_mapping: ColumnMapping = field(repr=False)
    extra_name: str
    """The package extra ("delta" or "iceberg") that a worker needs in order to apply deletes."""

    def read_batches(
        self, fragments: Sequence[Any], expected: ExpectedColumns, by_column: bool
    ) -> Iterator[tuple[FileFragment, Batch]]:
        columns = [self.schema.field(name) for name in expected.required]
        files = [(fragment.path, fragment.size) for fragment in fragments]
        with closing(prefetch_files(self.parquet_reader.filesystem, files)) as openers:
            for fragment, opener in zip(fragments, openers, strict=True):
                with wrap_read_errors(fragment.path, AS_PARQUET), opener() as file:
                    for batch in self._read_file(file, fragment, columns, by_column):
                        yield fragment, batch

    def _read_file(
        self, file: Any, fragment: DataFile, columns: list[pa.Field], by_column: bool
    ) -> Iterator[Batch]:
        footer = pq.ParquetFile(file, pre_buffer=False, **READER_OPTIONS)
        file_fields = list(footer.schema_arrow)
        matches = zip(columns, self.column_mapping.match_fields(columns, file_fields), strict=True)
        stored_fields = {column.name: file_fields[index] for column, index in matches if index is not None}
        stored_names = {name: stored_field.name for name, stored_field in stored_fields.items()}
        constants = {
            column.name: fragment.partition_values.get(column.name, self.column_mapping.get_default(column))
            for column in columns
            if column.name not in stored_names
        }
        if fragment.deletes:  # Deletes refer to row positions, so no row group may be skipped.
            predicate = None
            deleted_rows = DeletedRows(self.parquet_reader.filesystem, fragment.deletes, self.extra_name)
        else:
            predicate, deleted_rows = self._adapt_predicate(stored_fields), None
        first_row_group = fragment.row_groups[0] if fragment.row_groups else 0
        position = sum(footer.metadata.row_group(index).num_rows for index in range(first_row_group))
        position += fragment.row_range.start if fragment.row_range else 0
        reader = replace(self.parquet_reader, predicate=predicate)
        expected = ExpectedColumns(list(stored_names.values()), None)
        for batch in reader.read_open_file(file, footer, fragment, expected, by_column):
            live_mask = pa.array(deleted_rows.get_live_mask(position, len(batch))) if deleted_rows else None
            position += len(batch)
            converted = _ConvertedBatch(self, fragment.path, batch, stored_names, constants, live_mask)
            if not len(converted):
                continue
            if isinstance(batch, pa.Table) and columns:  # Only tables can be coalesced.
                yield pa.table({column.name: converted[column.name] for column in columns})
            else:
                yield converted

    def _adapt_predicate(self, stored_fields: Mapping[str, pa.Field]) -> PushdownPredicate | None:
        """Return the predicate in terms of one file's fields, which `stored_fields` has by table column."""
        if not (predicate := self.parquet_reader.predicate):
            return None
        # Ignore the statistics of a widened column, which would be compared in the narrower type.
        stored_names = {
            name: stored_fields[name].name
            for name in predicate.range_columns & stored_fields.keys()
            if _has_table_type(stored_fields[name].type, self.schema.field(name).type)
        }
        return predicate.rename_ranges(stored_names)


def _has_table_type(stored_type: pa.DataType, table_type: pa.DataType) -> bool:
    """Return whether values of `stored_type` need no conversion. Strings may stay dictionary-encoded."""
    if pa.types.is_dictionary(stored_type) and not stored_type.ordered:
        return stored_type.value_type in _STRING_TYPES and table_type in _STRING_TYPES
    if stored_type in _STRING_TYPES:
        return table_type in _STRING_TYPES
    return stored_type == table_type and not pa.types.is_nested(table_type)


@dataclass(frozen=True, eq=False)
class _ConvertedBatch:
    """A file's batch in the table's schema. Columns are converted on access, as `batch` may be lazy."""

    reader: SnapshotReader
    path: str = field(repr=False)
    batch: Batch
    stored_names: Mapping[str, str]
    """The name in `batch` of each table column that the file has."""
    constants: Mapping[str, pa.Scalar]
    """The partition value or default of each table column that the file lacks."""
    live_mask: pa.BooleanArray | None
    """False for deleted rows. None if the file has no deletes."""

    def __getitem__(self, name: str) -> pa.Array:
        if name in self.constants:
            return repeat_value(self.constants[name], len(self))
        array = get_column(self.batch, self.stored_names[name])
        table_type = self.reader.schema.field(name).type
        if self.live_mask is not None:
            array = array.filter(self.live_mask)
        if _has_table_type(array.type, table_type):
            return array
        with wrap_read_errors(self.path, f"with column {name!r} as {table_type}"):
            return self.reader.column_mapping.convert_array(array, table_type)

    def __len__(self) -> int:
        return len(self.batch) if self.live_mask is None else self.live_mask.true_count

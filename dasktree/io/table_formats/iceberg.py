"""Resolves a snapshot of an Iceberg table to its live files and their deletes.

Importing this module requires pyiceberg, which parses the manifests. `metadata` is its `TableMetadata`.
As in Iceberg's specification, a `location` here is an absolute URL. A `path` is its fsspec equivalent.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from dasktree.compat.fsspec import strip_protocol
from dasktree.io.files.source import TableVersion
from dasktree.io.files.storage import read_bytes
from dasktree.io.files.table_detection import TableRoot
from dasktree.io.table_formats.deletes import DeleteReference, PositionDeletes, PuffinVectors
from dasktree.io.table_formats.reader import PARQUET_FIELD_ID, ColumnMapping, DataFile
from dasktree.io.table_formats.source import TableSnapshot
from dasktree.utils.extras import require_extra

with require_extra("iceberg"):
    from pyiceberg.conversions import from_bytes
    from pyiceberg.exceptions import ValidationError
    from pyiceberg.io import FileIO, InputFile
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.manifest import FileFormat
    from pyiceberg.table import DataScan
    from pyiceberg.table.metadata import TableMetadataUtil
    from pyiceberg.transforms import IdentityTransform

_N_SNAPSHOT_IDS_IN_ERROR = 5
_DELETE_CLASSES: dict[Any, Callable[..., DeleteReference]] = {
    FileFormat.PARQUET: PositionDeletes,
    FileFormat.PUFFIN: PuffinVectors,
}


class _InMemoryInputFile(InputFile):
    """A manifest that has already been downloaded."""

    def __init__(self, location: str, content: bytes) -> None:
        super().__init__(location)
        self._content = content

    def __len__(self) -> int:
        return len(self._content)

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._content)


class _ReadOnlyFileIO(FileIO):
    """Reads manifests through fsspec, so that they use the same credentials, retries and errors as data."""

    def __init__(self, filesystem: Any, root: TableRoot, metadata: Any) -> None:
        super().__init__()
        self._filesystem, self._root = filesystem, root
        self._recorded_root = metadata.location.rstrip("/")
        self._is_relocatable = "write.metadata.path" not in metadata.properties

    def resolve_path(self, location: str) -> str:
        """Return the path for an absolute location, rebased on the actual root if the table was moved."""
        if self._is_relocatable and location.startswith(f"{self._recorded_root}/"):
            return self._root.path + location.removeprefix(self._recorded_root)
        return strip_protocol(self._filesystem, location)

    def new_input(self, location: str) -> InputFile:
        return _InMemoryInputFile(location, read_bytes(self._filesystem, self.resolve_path(location)))

    def new_output(self, location: str) -> Any:
        raise PermissionError(f"Cannot write {location}: the table is open for reading only.")

    def delete(self, location: Any) -> None:
        raise PermissionError(f"Cannot delete {location}: the table is open for reading only.")


def parse_metadata(document: dict[str, Any], root: TableRoot) -> Any:
    """Validate the JSON of a metadata file, and return it as pyiceberg's `TableMetadata`."""
    try:
        return TableMetadataUtil.parse_obj(document)
    except (ValidationError, ValueError) as error:
        raise ValueError(f"Cannot read the metadata of {root}: {error}") from None


def load_iceberg_snapshot(
    filesystem: Any, root: TableRoot, metadata: Any, version: TableVersion | None
) -> TableSnapshot:
    """Return the snapshot of `version`, or the current one if it is None."""
    version = _resolve_version(metadata, root, version)
    schema = metadata.schema_by_id(version.schema_id)
    file_io = _ReadOnlyFileIO(filesystem, root, metadata)
    try:
        scan_tasks = list(DataScan(metadata, file_io, snapshot_id=version.version).plan_files())
        arrow_schema = schema_to_pyarrow(schema)
    except (ValueError, NotImplementedError) as error:  # For example, the table has equality deletes.
        raise ValueError(f"Cannot read {root}: {error}") from None
    fields_by_id = {column.field_id: arrow_schema.field(column.name) for column in schema.fields}
    partition_specs = metadata.specs()
    files = []
    for task in scan_tasks:
        _require_supported_file(task.file, [FileFormat.PARQUET], root)
        path = file_io.resolve_path(task.file.file_path)
        partition_values = _get_partition_values(task.file, partition_specs[task.file.spec_id], fields_by_id)
        deletes = _list_deletes(task, file_io, root)
        files.append(DataFile(path, task.file.file_size_in_bytes, partition_values, deletes=deletes))
    get_bounds = partial(_get_bounds, [task.file for task in scan_tasks], schema, arrow_schema)
    column_mapping = _create_column_mapping(metadata, schema)
    return TableSnapshot(filesystem, root, version, arrow_schema, column_mapping, files, get_bounds)


def _resolve_version(metadata: Any, root: TableRoot, version: TableVersion | None) -> TableVersion:
    """Return `version` with an existing snapshot id and schema id, or raise ValueError."""
    if version is None:
        if metadata.current_snapshot() is None:
            raise ValueError(f"There are no rows in {root}: it has no snapshot.")
        return TableVersion(metadata.current_snapshot_id, metadata.current_schema_id)
    if (snapshot := metadata.snapshot_by_id(version.version)) is None:
        latest_ids = [other.snapshot_id for other in metadata.snapshots[-_N_SNAPSHOT_IDS_IN_ERROR:]]
        raise ValueError(
            f"There is no version {version.version} of {root}. Its latest snapshot ids are {latest_ids}."
        )
    schema_ids = (version.schema_id, snapshot.schema_id, metadata.current_schema_id)
    return version._replace(
        schema_id=next(schema_id for schema_id in schema_ids if metadata.schema_by_id(schema_id) is not None)
    )


def _require_supported_file(file: Any, formats: Sequence[Any], root: TableRoot) -> None:
    if file.file_format not in formats or file.key_metadata:
        feature = "encrypted" if file.key_metadata else file.file_format.name
        raise ValueError(
            f"Cannot read {root}: {feature} files are not supported. Rewrite the table as plain Parquet."
        )


def _list_deletes(scan_task: Any, file_io: _ReadOnlyFileIO, root: TableRoot) -> tuple[DeleteReference, ...]:
    deletes = []
    for file in scan_task.delete_files:
        _require_supported_file(file, list(_DELETE_CLASSES), root)
        path = file_io.resolve_path(file.file_path)
        deletes.append(
            _DELETE_CLASSES[file.file_format](path, file.file_size_in_bytes, scan_task.file.file_path)
        )
    return tuple(deletes)


def _get_partition_values(file: Any, spec: Any, fields_by_id: Mapping[int, pa.Field]) -> dict[str, pa.Scalar]:
    """Return the file's value of each column that `spec` partitions by with the identity transform."""
    values = {}
    for index, partition_field in enumerate(spec.fields):
        column = fields_by_id.get(partition_field.source_id)
        is_identity = isinstance(partition_field.transform, IdentityTransform)
        if is_identity and column is not None and not isinstance(column.type, pa.BaseExtensionType):
            values[column.name] = pa.scalar(file.partition[index], column.type)
    return values


def _get_bounds(files: Sequence[Any], schema: Any, arrow_schema: pa.Schema, name: str) -> list[pa.Array]:
    """Return the lower bounds and the upper bounds of column `name` in `files`, with nulls where unknown.

    These also let a filter skip the partitions of a transform such as day(timestamp).
    """
    column, arrow_type = schema.find_field(name), arrow_schema.field(name).type
    if pa.types.is_nested(arrow_type) or isinstance(arrow_type, pa.BaseExtensionType):
        return [pa.nulls(len(files))] * 2
    is_fixed_width = pa.types.is_primitive(arrow_type) and not pa.types.is_null(arrow_type)
    has_64_bits = is_fixed_width and arrow_type.bit_width == 64

    def decode_bound(bounds: Mapping[int, bytes] | None) -> Any:
        encoded = (bounds or {}).get(column.field_id)
        # A bound that was written before the column was widened to 64 bits has only four bytes.
        if encoded is None or (has_64_bits and len(encoded) == 4):
            return None
        return from_bytes(column.field_type, encoded)

    return [
        pa.array([decode_bound(file.lower_bounds) for file in files], arrow_type),
        pa.array([decode_bound(file.upper_bounds) for file in files], arrow_type),
    ]


def _create_column_mapping(metadata: Any, schema: Any) -> ColumnMapping:
    names_by_id, pending_fields = {}, list(metadata.name_mapping() or ())
    while pending_fields:
        mapped_field = pending_fields.pop()
        names_by_id[str(mapped_field.field_id).encode()] = mapped_field.names
        pending_fields += mapped_field.fields
    columns = map(schema.find_field, schema.field_ids)
    defaults_by_id = {
        str(column.field_id).encode(): pa.scalar(column.initial_default, schema_to_pyarrow(column.field_type))
        for column in columns
        if column.initial_default is not None
    }
    return ColumnMapping(PARQUET_FIELD_ID, names_by_id, defaults_by_id)

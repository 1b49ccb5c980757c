"""Opens a Delta Lake or Iceberg table from a path, a metadata file, or its library's table object.

The `iceberg` module is imported inside the functions, since it needs the optional pyiceberg package.
"""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlparse

from dasktree.compat.fsspec import strip_protocol
from dasktree.io.files.path_patterns import PathPattern
from dasktree.io.files.source import FileOptions
from dasktree.io.files.table_detection import ICEBERG_METADATA_FILE, TableFormat, TableRoot, find_table
from dasktree.io.table_formats.delta import get_loaded_snapshot, load_delta_snapshot, wrap_delta_errors
from dasktree.io.table_formats.iceberg_metadata import read_current_metadata, read_metadata_file
from dasktree.io.table_formats.source import SnapshotSource, TableSnapshot
from dasktree.utils.filesystem import resolve_url

_S3FS_OPTION_NAMES = {
    "access_key_id": "key",
    "secret_access_key": "secret",
    "session_token": "token",
    "endpoint": "endpoint_url",
    "endpoint_url": "endpoint_url",
}
"""Maps the S3 options of deltalake and pyiceberg, without their prefixes, to those of s3fs."""


def get_table_url(data: Any) -> str | None:
    """Return the location of a `DeltaTable` or a pyiceberg `Table`, or None. Neither library is imported."""
    if hasattr(type(data), "get_add_actions"):
        return unquote(data.table_uri)
    return data.location() if hasattr(type(data), "current_snapshot") else None


def open_table_object(table: Any, url: str, options: FileOptions) -> SnapshotSource:
    """Open the snapshot that `table` has loaded, unless `options` select another version.

    Without `storage_options`, a table on S3 is read with the table object's credentials.
    """
    is_delta, version = hasattr(table, "get_add_actions"), options.table_version
    storage_options = options.storage_options
    if storage_options is None and urlparse(url).scheme in ("s3", "s3a"):
        storage_options = _convert_s3_options(
            (table._storage_options or {}) if is_delta else table.io.properties
        )
    filesystem, path = resolve_url(url, storage_options)
    filesystem.invalidate_cache()
    root = TableRoot(TableFormat.DELTA if is_delta else TableFormat.ICEBERG, path.rstrip("/"))
    if not is_delta:
        from dasktree.io.table_formats.iceberg import load_iceberg_snapshot

        snapshot = load_iceberg_snapshot(filesystem, root, table.metadata, version)
    elif version is None:
        with wrap_delta_errors(root):
            snapshot = get_loaded_snapshot(filesystem, root, table)
    else:
        snapshot = load_delta_snapshot(filesystem, root, version)
    return SnapshotSource(snapshot, [], options)


def _convert_s3_options(properties: dict[str, str]) -> dict[str, Any]:
    options = {
        re.sub(r"^(aws_|s3\.|client\.)", "", key.lower()).replace("-", "_"): value
        for key, value in properties.items()
    }
    return {_S3FS_OPTION_NAMES[name]: value for name, value in options.items() if name in _S3FS_OPTION_NAMES}


def open_table_paths(
    filesystem: Any, patterns: Sequence[PathPattern], options: FileOptions
) -> SnapshotSource | None:
    """Open the table that `patterns` name or point into. Return None if they are not part of a table."""
    path = patterns[0].root
    if len(patterns) == 1 and ICEBERG_METADATA_FILE.fullmatch(path):
        root = TableRoot(TableFormat.ICEBERG, path.rpartition("/")[0].removesuffix("/metadata"))
        return SnapshotSource(_load_iceberg(filesystem, root, path, options), [], options)
    if (result := find_table(filesystem, patterns)) is None:
        return None
    root, patterns = result
    if root.format is TableFormat.DELTA:
        return SnapshotSource(load_delta_snapshot(filesystem, root, options.table_version), patterns, options)
    return SnapshotSource(_load_iceberg(filesystem, root, None, options), patterns, options)


def _load_iceberg(
    filesystem: Any, root: TableRoot, metadata_path: str | None, options: FileOptions
) -> TableSnapshot:
    """Load a snapshot from `metadata_path`, or if that is None from the table's current metadata file."""
    from dasktree.io.table_formats.iceberg import load_iceberg_snapshot, parse_metadata

    version = options.table_version
    if metadata_path is None:
        document = read_current_metadata(filesystem, root, version.version if version else None)
    else:
        document = read_metadata_file(filesystem, metadata_path)
    metadata = parse_metadata(document, root)
    # If the metadata file is stored outside its table, the root cannot be derived from its path.
    if metadata_path and not metadata_path.startswith(f"{root.log_directory}/"):
        root = root._replace(path=strip_protocol(filesystem, metadata.location))
    return load_iceberg_snapshot(filesystem, root, metadata, version)

"""Resolves a version of a Delta Lake table to its live files.

The `deltalake` package replays the log, from a temporary local copy of the necessary log files.
"""

import base64
import json
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from dasktree.compat.fsspec import strip_protocol
from dasktree.io.files.path_patterns import list_directory
from dasktree.io.files.source import TableVersion
from dasktree.io.files.storage import map_requests, read_bytes
from dasktree.io.files.table_detection import TableRoot
from dasktree.io.table_formats.deletes import DeleteReference, InlineVector, StoredVector
from dasktree.io.table_formats.reader import ColumnMapping, DataFile
from dasktree.io.table_formats.source import TableSnapshot
from dasktree.utils.extras import require_extra

_SUPPORTED_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNanos",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantShredding-preview",
    "variantType",
    "variantType-preview",
}
_COMMIT_FILE = re.compile(r"(?P<version>\d{20})\.json")
_CHECKPOINT_FILE = re.compile(
    r"(?P<version>\d{20})\.checkpoint(?:\.\d{10}\.(?P<n_parts>\d{10})|\.[-\w]+)?\.(?:parquet|json)"
)
_Z85_UUID_LENGTH = 20  # The characters of a UUID in Z85, the Base85 variant that the log uses.


def load_delta_snapshot(filesystem: Any, root: TableRoot, version: TableVersion | None) -> TableSnapshot:
    """Return the snapshot of `version`, or the latest if it is None."""
    with require_extra("delta"):
        from deltalake import DeltaTable

    names = [entry["name"].rpartition("/")[2] for entry in list_directory(filesystem, root.log_directory)]
    version_number, segment = _find_log_segment(names, root, version)
    with tempfile.TemporaryDirectory(prefix="dasktree-") as directory, wrap_delta_errors(root):
        _copy_log_segment(filesystem, root, segment, Path(directory, root.format.value))
        return get_loaded_snapshot(filesystem, root, DeltaTable(directory, version_number))


def _find_log_segment(
    names: Sequence[str], root: TableRoot, version: TableVersion | None
) -> tuple[int, list[str]]:
    """Return the version's number, and the log files among `names` that define it.

    These are the last complete checkpoint up to that version, and the commits from there on.
    """
    commits = {int(match["version"]): match[0] for match in filter(None, map(_COMMIT_FILE.fullmatch, names))}
    parts = list(filter(None, map(_CHECKPOINT_FILE.fullmatch, names)))
    part_counts = Counter(match.groups() for match in parts)
    complete_parts = [match for match in parts if part_counts[match.groups()] >= int(match["n_parts"] or 1)]
    checkpoints = {int(match["version"]) for match in complete_parts}
    if not (commits or checkpoints):
        raise ValueError(f"Cannot read {root}: its _delta_log has no commit.")
    earliest = 0 if 0 in commits else min(checkpoints, default=0)
    latest = max(commits.keys() | checkpoints)
    number = latest if version is None else version.version
    if not earliest <= number <= latest:
        raise ValueError(f"There is no version {number} of {root}. Its versions are {earliest} to {latest}.")
    start = max((checkpoint for checkpoint in checkpoints if checkpoint <= number), default=-1)
    for commit in range(start + 1, number + 1):
        if commit not in commits:
            raise ValueError(f"Cannot read version {number} of {root}: its _delta_log lacks commit {commit}.")
    checkpoint_names = [match[0] for match in complete_parts if int(match["version"]) == start]
    return number, checkpoint_names + [name for commit, name in commits.items() if start <= commit <= number]


def _copy_log_segment(filesystem: Any, root: TableRoot, names: Sequence[str], destination: Path) -> None:
    """Copy log files through fsspec, so that they use the same credentials, retries and errors as the data.

    deltalake's storage client takes different options, and supports fewer file systems.
    """

    def copy_file(name: str) -> None:
        (destination / name).write_bytes(read_bytes(filesystem, f"{root.log_directory}/{name}"))

    (destination / "_sidecars").mkdir(parents=True)
    map_requests(filesystem, copy_file, names)
    checkpoints = [destination / name for name in names if _CHECKPOINT_FILE.fullmatch(name)]
    sidecars = {
        f"_sidecars/{Path(unquote(path)).name}" for file in checkpoints for path in _list_sidecars(file)
    }
    map_requests(filesystem, copy_file, list(sidecars))


def _list_sidecars(checkpoint: Path) -> list[str]:
    """Return the paths of the files to which a V2 checkpoint delegates its file actions."""
    if checkpoint.suffix == ".json":
        actions = map(json.loads, filter(None, checkpoint.read_bytes().splitlines()))
        return [action["sidecar"]["path"] for action in actions if action.get("sidecar")]
    with pq.ParquetFile(checkpoint) as file:
        table = file.read(["sidecar.path"]).flatten()
    return [path for column in table.columns for path in column.drop_null().to_pylist()]


@contextmanager
def wrap_delta_errors(root: TableRoot) -> Iterator[None]:
    """Convert an error in decoding the log to a ValueError that names the table."""
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, pa.ArrowException, json.JSONDecodeError) as error:
        raise ValueError(f"Cannot read {root}: {error}") from None


def get_loaded_snapshot(filesystem: Any, root: TableRoot, table: Any) -> TableSnapshot:
    """Return the snapshot that a `deltalake.DeltaTable` has loaded."""
    protocol, metadata = table.protocol(), table.metadata()
    if unsupported := sorted(set(protocol.reader_features or ()) - _SUPPORTED_READER_FEATURES):
        raise ValueError(f"Cannot read {root}: its reader features {unsupported} are not supported.")
    schema = pa.schema(table.schema().to_arrow())
    actions = pa.table(table.get_add_actions())
    # Sort the files, since their order in the log changes when a checkpoint is written.
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    partition_columns = {
        name: actions["partition"].combine_chunks().field(name).cast(schema.field(name).type)
        for name in (metadata.partition_columns if len(actions) else ())
    }
    needed_fields = [
        name for name in ("path", "size_bytes", "deletion_vector") if name in actions.schema.names
    ]
    files = []
    for index, action in enumerate(actions.select(needed_fields).to_pylist()):
        path = _resolve_path(filesystem, root, action["path"])
        partition_values = {name: values[index] for name, values in partition_columns.items()}
        descriptor = action.get("deletion_vector")
        deletes = (_parse_vector_descriptor(filesystem, root, descriptor),) if descriptor else ()
        files.append(DataFile(path, action["size_bytes"], partition_values, deletes=deletes))
    maps_by_id = metadata.configuration.get("delta.columnMapping.mode") == "id"
    mapping = ColumnMapping(b"delta.columnMapping.id" if maps_by_id else None)
    return TableSnapshot(filesystem, root, TableVersion(table.version()), schema, mapping, files)


def _resolve_path(filesystem: Any, root: TableRoot, uri: str) -> str:
    """Return the path for a URI in the log. A shallow clone has absolute URIs of another table's files."""
    is_absolute = re.match(r"/|[a-z][a-z\d+.-]*:/", uri)
    return strip_protocol(filesystem, unquote(uri)) if is_absolute else f"{root.path}/{unquote(uri)}"


def _parse_vector_descriptor(filesystem: Any, root: TableRoot, descriptor: dict[str, Any]) -> DeleteReference:
    """Locate a deletion vector. Its storage type is "i" (inline), "u" (by UUID) or "p" (absolute path)."""
    location, size = descriptor["pathOrInlineDv"], descriptor["sizeInBytes"]
    if descriptor["storageType"] == "i":
        return InlineVector(base64.z85decode(location)[:size])
    if descriptor["storageType"] == "u":
        directory = location[:-_Z85_UUID_LENGTH]
        file_id = uuid.UUID(bytes=base64.z85decode(location[-_Z85_UUID_LENGTH:]))
        location = f"{directory}/deletion_vector_{file_id}.bin".lstrip("/")
    # By default, the vector follows the file's one-byte format version.
    return StoredVector(_resolve_path(filesystem, root, location), descriptor["offset"] or 1, size)

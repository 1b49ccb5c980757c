"""Finds the current metadata file of an Iceberg table from its directory, without access to its catalog.

Each commit attempt writes a numbered metadata file, and in general only the catalog records which attempt
succeeded. The highest-numbered file is used if it is unambiguous, with a warning if it is unconfirmed.
"""

import gzip
import json
import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from dasktree.io.files.path_patterns import FileDetails, list_directory
from dasktree.io.files.storage import read_bytes
from dasktree.io.files.table_detection import ICEBERG_METADATA_FILE, TableRoot
from dasktree.utils.urls import redact_secrets

_logger = logging.getLogger(__name__)
_VERSION_HINT = "version-hint.text"
_GZIP_MAGIC = b"\x1f\x8b"
_REMEDY = "Pass the catalog's table, as in catalog.load_table(name), or the path of its metadata.json file."


def read_metadata_file(filesystem: Any, path: str) -> dict[str, Any]:
    """Return the JSON document in a metadata file, which may be gzip-compressed."""
    content = read_bytes(filesystem, path)
    try:
        return json.loads(gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content)
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"Cannot read {redact_secrets(path)} as Iceberg metadata: {error}") from None


def read_current_metadata(filesystem: Any, root: TableRoot, snapshot_id: int | None) -> dict[str, Any]:
    """Return the metadata of the latest commit, or raise ValueError if that is ambiguous.

    With a `snapshot_id`, any highest-numbered file that has the snapshot is sufficient.
    """
    entries = {
        entry["name"].rpartition("/")[2]: entry for entry in list_directory(filesystem, root.log_directory)
    }
    matches = (re.match(r"v?(\d+)[-.]", name) for name in entries if ICEBERG_METADATA_FILE.fullmatch(name))
    numbers_by_name = {match.string: int(match[1]) for match in matches if match}
    last_number = max(numbers_by_name.values(), default=None)
    candidates = sorted(name for name, number in numbers_by_name.items() if number == last_number)
    if not candidates:
        raise ValueError(f"No metadata file of {root} has a version number. {_REMEDY}")
    if snapshot_id is not None:
        documents = [read_metadata_file(filesystem, entries[name]["name"]) for name in candidates]
        return max(documents, key=lambda document: _has_snapshot(document, snapshot_id))
    # A Hadoop table commits by renaming to vN.metadata.json, so the last is current even if the hint lags.
    is_confirmed = all(name.startswith("v") for name in candidates)
    if not is_confirmed and _VERSION_HINT in entries:
        hint = read_bytes(filesystem, entries[_VERSION_HINT]["name"]).decode().strip()
        is_last_number = hint.isdigit() and int(hint) == last_number
        hinted_names = [name for name in candidates if name.startswith(hint) or is_last_number]
        if not hinted_names:
            raise ValueError(
                f"The {_VERSION_HINT} of {root} says {hint!r}, but {candidates[0]} is later. {_REMEDY}"
            )
        candidates, is_confirmed = hinted_names, True
    if len(candidates) > 1:
        raise ValueError(
            f"The metadata files {' and '.join(candidates)} of {root} are concurrent commits, and only the "
            f"catalog records which succeeded. {_REMEDY}"
        )
    document = read_metadata_file(filesystem, entries[candidates[0]]["name"])
    if not is_confirmed:
        _require_no_newer_table(filesystem, root, document, entries, numbers_by_name)
        _warn_unconfirmed_commit(str(root), candidates[0])
    return document


def _has_snapshot(document: Mapping[str, Any], snapshot_id: int) -> bool:
    return any(snapshot["snapshot-id"] == snapshot_id for snapshot in document.get("snapshots") or ())


def _require_no_newer_table(
    filesystem: Any,
    root: TableRoot,
    document: Mapping[str, Any],
    entries: Mapping[str, FileDetails],
    numbers_by_name: Mapping[str, int],
) -> None:
    """Raise ValueError if `document` belongs to a dropped table whose directory a new table reuses.

    The new table starts at number 0, so the old table's files may still have the highest number.
    """
    last_modified_name = max(
        numbers_by_name, key=lambda name: entries[name].get("mtime") or entries[name].get("LastModified") or 0
    )
    for name in {last_modified_name, *(name for name, number in numbers_by_name.items() if number == 0)}:
        other = read_metadata_file(filesystem, entries[name]["name"])
        is_later = other["last-updated-ms"] >= document["last-updated-ms"]
        if is_later and other.get("table-uuid") != document.get("table-uuid"):
            raise ValueError(
                f"The directory of {root} also contains {name}, which belongs to a table that was created "
                f"later. {_REMEDY}"
            )


@cache  # Warn once per file.
def _warn_unconfirmed_commit(table_description: str, file_name: str) -> None:
    _logger.warning(
        "Reading %s from its last metadata file, %s. Only the catalog can confirm that it was committed. %s",
        table_description,
        file_name,
        _REMEDY,
    )

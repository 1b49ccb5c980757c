"""Detects directories that are Delta Lake, Iceberg or Hudi tables, or that use another commit protocol.

In such a directory a log determines which files are live, so reading all its Parquet files would include
deleted and uncommitted rows. `find_table` looks for a log at or above a path, and `reject_nested_tables`
for one below it.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from dasktree.io.files.path_patterns import (
    FileDetails,
    PathPattern,
    fetch_details,
    get_ancestors,
    is_hidden,
    list_directory,
)
from dasktree.io.files.storage import get_protocols, is_local, map_requests
from dasktree.utils.urls import redact_secrets

ICEBERG_METADATA_FILE = re.compile(r".*\.metadata\.json(?:\.gz)?")
_LOG_PATH_PATTERN = re.compile(
    r"(.*?)/(\.hoodie|_delta_log|_spark_metadata|_(?:committed|started)_[^/]*$|metadata(?=/?$|/[^/]*$))(?:/|$)"
)
"""Matches a path that may be part of a log. The groups are the table's directory and the log's name."""


class TableFormat(Enum):
    """A table format. The value is the name of the subdirectory that holds its log.

    If a table has logs in several formats, the member that is defined first is authoritative.
    """

    HUDI = ".hoodie"
    DELTA = "_delta_log"
    ICEBERG = "metadata"

    @property
    def label(self) -> str:
        return {"HUDI": "Hudi", "DELTA": "Delta Lake", "ICEBERG": "Iceberg"}[self.name]


class TableRoot(NamedTuple):
    """The top directory of a table. `str` gives a description for error messages."""

    format: TableFormat
    path: str

    @property
    def log_directory(self) -> str:
        return f"{self.path}/{self.format.value}"

    def __str__(self) -> str:
        return f"the {self.format.label} table at {redact_secrets(self.path)}"


def find_table(
    filesystem: Any, patterns: Sequence[PathPattern]
) -> tuple[TableRoot, list[PathPattern]] | None:
    """Return the table that contains `patterns`, and the patterns as paths under its root, or None."""
    if "http" in get_protocols(filesystem):  # HTTP has no directories to probe.
        return None
    if not is_local(filesystem):
        return _find_enclosing_table(filesystem, patterns)
    # A symbolic link may lead out of a table or into one, so try the paths as written and then resolved.
    normalized = [replace(pattern, root=os.path.normpath(pattern.root or "/")) for pattern in patterns]
    return _find_enclosing_table(filesystem, normalized) or _find_enclosing_table(
        filesystem, [_resolve_links(pattern) for pattern in patterns]
    )


def _find_enclosing_table(
    filesystem: Any, patterns: Sequence[PathPattern]
) -> tuple[TableRoot, list[PathPattern]] | None:
    candidates_by_pattern = []
    for pattern in patterns:
        candidates = _list_candidate_roots(pattern)
        # In a list of paths, assume that one with an extension is a file. Probing costs several requests.
        is_listed_file = len(patterns) > 1 and "." in pattern.root.rpartition("/")[2]
        candidates_by_pattern.append(candidates[1:] if is_listed_file else candidates)
    formats = _detect_formats(filesystem, {path for paths in candidates_by_pattern for path in paths})
    roots = [
        next((TableRoot(formats[path], path) for path in paths if path in formats), None)
        for paths in candidates_by_pattern
    ]
    if not (table := next(filter(None, roots), None)):
        return None
    _require_supported_format(table)
    for pattern, root in zip(patterns, roots, strict=True):
        if root != table:
            raise ValueError(
                f"The paths include {table} and also {redact_secrets(pattern)}, which is outside it. Pass "
                "one table, without other paths."
            )
    return table, list(patterns)


def _resolve_links(pattern: PathPattern) -> PathPattern:
    return replace(pattern, root=os.path.realpath(pattern.root or "/"))


def _list_candidate_roots(pattern: PathPattern) -> list[str]:
    """Return the directories that could be the root of a table that contains `pattern`, nearest first."""
    roots = []
    for path in [pattern.root, *get_ancestors(pattern.root)]:
        name = path.rpartition("/")[2]
        roots.append(path)
        if is_hidden(name) and name not in TableFormat:  # A table ignores its hidden subdirectories.
            break
    return roots


def _detect_formats(filesystem: Any, directories: Collection[str]) -> dict[str, TableFormat]:
    """Return the authoritative format of each of `directories` that has a log."""
    # Probe the deepest first, so that a storage error names a path under the one that the user passed.
    paths = sorted(directories, reverse=True)
    probes = [TableRoot(table_format, path) for path in paths for table_format in reversed(TableFormat)]
    results = map_requests(filesystem, partial(_has_log, filesystem), probes)
    return {probe.path: probe.format for probe, has_log in zip(probes, results, strict=True) if has_log}


def _has_log(filesystem: Any, root: TableRoot) -> bool:
    try:
        return bool(fetch_details(filesystem, root.log_directory)) and _is_table_log(filesystem, root)
    except PermissionError, ValueError, NotImplementedError:
        # The credentials, or the file system itself, may not allow access above the data. A log that is
        # listed together with the data is still found by `reject_nested_tables`.
        return False


def _is_table_log(filesystem: Any, root: TableRoot) -> bool:
    """Return whether the existing `root.log_directory` is a log. Other data may have `metadata` too."""
    return root.format is not TableFormat.ICEBERG or any(
        ICEBERG_METADATA_FILE.fullmatch(entry["name"])
        for entry in list_directory(filesystem, root.log_directory)
    )


def _require_supported_format(table: TableRoot) -> None:
    if table.format is TableFormat.HUDI:
        raise ValueError(
            f"Cannot read {table}: Hudi is not supported, and its files include deleted and superseded rows. "
            "Export the table to Parquet, Delta Lake or Iceberg."
        )


def reject_nested_tables(
    filesystem: Any, files: Sequence[FileDetails], entries: Sequence[FileDetails]
) -> None:
    """Raise ValueError if any of the data `files` belongs to a table, directly or through a symbolic link.

    `entries` has everything that was listed to find `files`, including hidden files and directories.
    """
    paths = {file["name"] for file in files}
    directories = {path.rpartition("/")[0] for path in paths}
    directories |= {ancestor for directory in directories for ancestor in get_ancestors(directory)}
    matches = filter(None, (_LOG_PATH_PATTERN.match(entry["name"]) for entry in entries))
    for directory, log_name in sorted({match.groups() for match in matches if match[1] in directories}):
        if log_name not in TableFormat:
            writer = "Spark Structured Streaming" if log_name == "_spark_metadata" else "Databricks"
            raise ValueError(
                f"{redact_secrets(directory)} contains {log_name}, so it uses the commit protocol of "
                f"{writer}, which is not supported: it may have uncommitted or replaced files. Convert it to "
                "Delta Lake, or pass a list of the committed files."
            )
        root = TableRoot(TableFormat(log_name), directory)
        if _is_table_log(filesystem, root):
            _reject_table(root)
    if is_local(filesystem):
        paths |= directories
        links = (
            PathPattern(entry["name"]) for entry in entries if entry["islink"] and entry["name"] in paths
        )
        candidates = {path for link in links for path in _list_candidate_roots(_resolve_links(link))}
        for path, table_format in _detect_formats(filesystem, candidates).items():
            _reject_table(TableRoot(table_format, path))


def _reject_table(root: TableRoot) -> None:
    _require_supported_format(root)
    raise ValueError(
        f"The path includes files of {root}, which may have deleted rows. Pass the table's root directory, "
        f"with permission to list its {root.format.value}, or a glob that excludes it."
    )

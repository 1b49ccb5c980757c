"""Finds the data files that a file path, directory or glob refers to.

fsspec's `walk` and `glob` silently skip a directory that they cannot list, which would drop rows. The
functions here raise the error instead.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from glob import has_magic
from itertools import takewhile
from typing import Any, Self

from fsspec.utils import glob_translate

from dasktree.io.files.storage import get_protocols, is_local, map_requests, wrap_read_errors
from dasktree.utils.retries import call_with_retries

FileDetails = dict[str, Any]
"""The result of fsspec's `info`, with at least the keys "name", "size" and "type"."""
_OBJECT_STORE_PROTOCOLS = {"s3", "gs", "abfs"}
"""Their `find` is one paginated request for all keys under a prefix, so it cannot skip an error."""


@dataclass(frozen=True)
class PathPattern:
    """A file path, a directory or a glob, without a protocol."""

    root: str
    """The leading path segments that have no wildcard."""
    segments: tuple[str, ...] = ()
    """The remaining segments, from the first that has a wildcard."""

    @classmethod
    def parse(cls, filesystem: Any, path: str) -> Self:
        """Split `path` at its first wildcard. A path that exists is literal, even with such characters."""
        with suppress(PermissionError):  # With some restricted credentials, S3 denies a missing key.
            if not has_magic(path) or fetch_details(filesystem, path):
                return cls(path)
        root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        return cls(root, tuple(path[len(root) :].strip("/").split("/")))

    def __str__(self) -> str:
        return "/".join([self.root, *self.segments])

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        """Matches the relative paths that the glob matches, and all paths under them."""
        glob = "/".join(self.segments)
        return re.compile(f"{glob_translate(glob)}|{glob_translate(f'{glob}/**')}" if glob else "")

    @cached_property
    def _leading_regexes(self) -> list[re.Pattern[str]]:
        """One regex for each segment before the first `**`."""
        leading_segments = takewhile(lambda segment: segment != "**", self.segments)
        return [re.compile(glob_translate(segment)) for segment in leading_segments]

    def get_relative_path(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip("/")

    def matches(self, path: str) -> bool:
        """Return whether the pattern matches `path` or one of its ancestor directories."""
        is_under_root = not self.root or f"{path}/".startswith(f"{self.root.rstrip('/')}/")
        return is_under_root and bool(self._regex.match(self.get_relative_path(path)))

    def may_contain_match(self, path: str) -> bool:
        """Return whether `path` is not hidden, and it or a path under it may match."""
        relative_path = self.get_relative_path(path)
        pairs = zip(self._leading_regexes, relative_path.split("/"), strict=False)
        return not is_hidden(relative_path) and all(regex.match(name) for regex, name in pairs)

    def matches_all_subdirectories(self, depth: int) -> bool:
        """Return whether any subdirectory may match, starting `depth` levels below the root."""
        return depth >= len(self.segments) or "**" in self.segments[: depth + 1]


def fetch_details(filesystem: Any, path: str) -> FileDetails | None:
    """Return the details of `path`, or None if it does not exist.

    Other errors are raised, whereas fsspec's `exists` would return False for them.
    """
    with wrap_read_errors(path):
        try:
            return call_with_retries(partial(filesystem.info, path))
        except FileNotFoundError, NotADirectoryError:
            return None


def list_directory(filesystem: Any, directory: str, recursive: bool = False) -> list[FileDetails]:
    """Return the entries of `directory`, or with `recursive` its files at any depth."""

    def request_entries() -> list[FileDetails]:
        if recursive:
            return list(filesystem.find(directory, detail=True).values())
        return filesystem.ls(directory or filesystem.root_marker, detail=True)

    with wrap_read_errors(directory):
        entries = call_with_retries(request_entries)
        return [entry for entry in entries if entry["name"].rstrip("/") != directory.rstrip("/")]


def is_hidden(relative_path: str) -> bool:
    """Return whether a path is not data, such as `_SUCCESS`, a checksum file or a directory marker.

    A Hive partition directory such as `_month=1` is not hidden.
    """
    has_hidden_segment = any(
        name.startswith((".", "_")) and "=" not in name for name in relative_path.split("/")
    )
    return has_hidden_segment or relative_path.endswith(("/", "_$folder$"))


def get_ancestors(path: str) -> list[str]:
    """Return the directories above `path`, nearest first, without the file system's root."""
    return [path[: match.start()] for match in re.finditer(r"(?<=[^/])/", path)][::-1]


def walk_pattern(filesystem: Any, pattern: PathPattern) -> tuple[list[FileDetails], list[FileDetails]]:
    """Return the data files that match `pattern`, and all entries that were listed to find them."""
    root = fetch_details(filesystem, pattern.root or filesystem.root_marker)
    if root is None:
        return [], []
    may_be_directory_marker = root["size"] == 0 and _is_object_store(filesystem)
    is_file = root["type"] != "directory" and not pattern.segments
    entries = [] if is_file and not may_be_directory_marker else list(_iter_entries(filesystem, pattern))
    if is_file and not entries:
        return [root | {"name": pattern.root}], []
    files = [
        entry
        for entry in entries
        if entry["type"] != "directory"
        and pattern.matches(entry["name"])
        and not is_hidden(pattern.get_relative_path(entry["name"]))
    ]
    if not is_local(filesystem):
        files = _drop_directory_markers(files)
    return files, entries


def _is_object_store(filesystem: Any) -> bool:
    return not get_protocols(filesystem).isdisjoint(_OBJECT_STORE_PROTOCOLS)


def _iter_entries(filesystem: Any, pattern: PathPattern) -> Iterator[FileDetails]:
    """List the root breadth-first, following links and entering only directories that may contain a match."""
    directories, depth = [pattern.root], 0
    visited: dict[str, str] = {}
    while directories:
        if is_local(filesystem):
            for directory in directories:
                _record_visit(directory, visited)
        recursive = _is_object_store(filesystem) and pattern.matches_all_subdirectories(depth)
        listings = map_requests(
            filesystem, partial(list_directory, filesystem, recursive=recursive), directories
        )
        directories, depth = [], depth + 1
        for entry in (entry for listing in listings for entry in listing):
            path = entry["name"].rstrip("/")
            if (entry.get("islink") or entry["type"] == "directory") and pattern.may_contain_match(path):
                entry = _follow_link(filesystem, path) if entry.get("islink") else entry
                if entry["type"] == "directory" and not recursive:
                    directories.append(path)
            yield entry


def _record_visit(directory: str, visited: dict[str, str]) -> None:
    """Add a local directory to `visited` under its real path, or raise ValueError if it is there already."""
    first_path = visited.setdefault(os.path.realpath(directory), directory)
    if first_path != directory:
        raise ValueError(
            f"{directory} and {first_path} are the same directory, through a symbolic link, so its rows "
            "would be read repeatedly. Remove the link, or pass a glob that excludes it."
        )


def _follow_link(filesystem: Any, path: str) -> FileDetails:
    if (details := fetch_details(filesystem, path)) is None:
        raise ValueError(f"{path} is a symbolic link to a missing file. Restore its target, or remove it.")
    return details


def _drop_directory_markers(files: list[FileDetails]) -> list[FileDetails]:
    """Drop the empty objects that represent directories: those with no extension, or with keys under them."""
    empty_paths = {file["name"] for file in files if file["size"] == 0}
    if not empty_paths:
        return files
    markers = {path for path in empty_paths if "." not in path.rpartition("/")[2]}
    markers |= empty_paths & {parent for file in files for parent in get_ancestors(file["name"])}
    return [file for file in files if file["name"] not in markers]

"""Detects that a file was rewritten after it was listed, for reads that have no row checksums to compare."""

import datetime
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from dasktree.io.base import Partition, PartitionGraph, PartitionWrapper
from dasktree.io.batches import BatchIterator
from dasktree.io.files.storage import is_local, map_requests, wrap_read_errors
from dasktree.io.graph import wrap_partitions
from dasktree.io.source_errors import SourceChangedError
from dasktree.utils.retries import call_with_retries
from dasktree.utils.urls import redact_secrets

_TAG_KEYS = ("ETag", "etag", "mtime", "created")
"""The keys of fsspec's file details that change when a file is rewritten, in order of preference."""


@dataclass(frozen=True, slots=True)
class Revision:
    """Identifies one version of a file's content."""

    size: int | None
    tag: str | float | None
    """The ETag or the modification time. None if the file system reports neither."""
    host: str
    """The machine that listed the file."""
    listing_time: float
    """When the file was listed, in seconds since 1970."""

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> Self:
        """Create the revision from the result of fsspec's `info` or `ls`."""
        return cls(details["size"], _get_tag(details), socket.gethostname(), time.time())

    def matches(self, filesystem: Any, path: str) -> bool:
        """Return whether `path` still exists and has this revision."""
        filesystem.invalidate_cache(path)
        try:
            with wrap_read_errors(path):
                details = call_with_retries(partial(filesystem.info, path))
        except FileNotFoundError:
            return False
        if self.size not in (None, details["size"]):
            return False
        # Each host may have a separate copy of a local file, with a different modification time. Such a copy
        # is accepted if it predates the listing.
        is_replica = is_local(filesystem) and self.host != socket.gethostname()
        return self.tag in (None, _get_tag(details)) or (
            is_replica and details["created"] < self.listing_time
        )


def _get_tag(details: Mapping[str, Any]) -> str | float | None:
    """Return the tag in a normalized form, since `ls` and `info` format it differently on some systems."""
    tag = next((details[key] for key in _TAG_KEYS if details.get(key)), None)
    if isinstance(tag, datetime.datetime):
        return tag.timestamp()
    return tag.strip('"') if isinstance(tag, str) else tag


@dataclass(frozen=True)
class ListedFiles:
    """The files of one partition, with their revisions at the time of listing."""

    filesystem: Any = field(repr=False)
    revisions: Mapping[str, Revision] = field(repr=False)
    """The revision of each path."""

    def require_unchanged(self) -> None:
        """Raise SourceChangedError if a file was rewritten or deleted."""
        paths = list(self.revisions)
        matches = map_requests(
            self.filesystem, lambda path: self.revisions[path].matches(self.filesystem, path), paths
        )
        for path, is_match in zip(paths, matches, strict=True):
            if not is_match:
                raise SourceChangedError(
                    f"{redact_secrets(path)} was rewritten or deleted after it was listed"
                )


def verify_revisions(partitions: PartitionGraph) -> PartitionGraph:
    """Wrap file partitions so that reading one raises SourceChangedError if a file has changed.

    Partitions that have no files, or that are already verified, are returned unchanged.
    """
    files = [_find_listed_files(getattr(partitions.graph.get(key), "value", None)) for key in partitions.keys]
    wrappers = [partial(_VerifiedPartition, listed_files) for listed_files in files if listed_files]
    return wrap_partitions(partitions, wrappers) if len(wrappers) == len(files) else partitions


def _find_listed_files(partition: Any) -> ListedFiles | None:
    """Return the files of the innermost partition, or None if there are none or a wrapper verifies them."""
    while hasattr(partition, "base") and not isinstance(partition, _VerifiedPartition):
        partition = partition.base
    return getattr(partition, "listed_files", None)


@dataclass(frozen=True, eq=False)
class _VerifiedPartition(PartitionWrapper):
    """Checks the revisions of `files` after reading `base`, which also detects a rewrite during the read."""

    files: ListedFiles
    base: Partition

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        try:
            yield from self.base.iter_batches(columns, by_column)
        except SourceChangedError:
            raise
        except ValueError, TypeError, FileNotFoundError:
            self.files.require_unchanged()  # If a rewrite caused the error, report the rewrite.
            raise
        self.files.require_unchanged()

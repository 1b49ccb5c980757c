"""Selects a process's spill directory and its size limit from Dask's configuration."""

import math
import os
import tempfile
from pathlib import Path

import dask
import psutil

from dasktree.utils.resources import SpillDirectory

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
_FALLBACK_DIRECTORY = "/var/tmp"  # It is on disk even on systems whose /tmp is a tmpfs.


def select_spill_directory(configured_path: str | None) -> SpillDirectory:
    """Return `configured_path`, such as a worker's local directory, or else the temporary directory.

    Spilling to a tmpfs frees no memory. So if the path is only a default and is on a tmpfs, use /var/tmp.
    """
    path = configured_path or tempfile.gettempdir()
    is_default = not dask.config.get("temporary-directory", None) and (
        not configured_path or path.startswith(os.path.join(tempfile.gettempdir(), "dask-scratch-space"))
    )
    if is_default and _is_in_memory(path) and os.access(_FALLBACK_DIRECTORY, os.W_OK):
        path = _FALLBACK_DIRECTORY
    limit = dask.config.get("dasktree.spill-limit", None)
    max_bytes = math.inf if limit is None else dask.utils.parse_bytes(limit)
    return SpillDirectory(path, _is_in_memory(path), max_bytes)


def _is_in_memory(path: str) -> bool:
    """Return whether `path` is on a file system that stores its files in memory."""
    resolved = Path(path).resolve()
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    mount_point = next((parent for parent in (resolved, *resolved.parents) if parent in types), resolved)
    return types.get(mount_point) in _MEMORY_FILE_SYSTEMS

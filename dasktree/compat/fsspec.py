"""Every use of fsspec's private path methods, which have no public equivalents."""

from typing import Any


def strip_protocol(filesystem: Any, url: str) -> str:
    """Return the normalized path of `url` within `filesystem`, without its scheme."""
    return filesystem._strip_protocol(url)


def get_parent_path(filesystem: Any, path: str) -> str:
    """Return the directory that contains `path`."""
    return filesystem._parent(path)

"""Temporary arrays that are reused across passes.

Newly allocated memory costs a page fault for every 4 kB, which a fit would otherwise pay on every pass.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dasktree.utils.typing import Array


class BufferPool:
    """A set of named buffers that grow on demand and never shrink. Only one thread may use each name."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}
        self._workspaces: dict[str, tuple[tuple[int, ...], Any]] = {}

    def get_array(self, name: str, shape: tuple[int, ...], dtype: Any = np.int64) -> Array:
        """Return an uninitialized array, which is valid until `name` is requested again."""
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < n_bytes:
            self._buffers[name] = np.empty(n_bytes, np.uint8)
        return np.ndarray(shape, dtype, self._buffers[name])

    def get_workspace[Workspace](
        self, name: str, allocate: Callable[..., Workspace], *sizes: int
    ) -> Workspace:
        """Return `allocate(*sizes)`, reusing the last result for `name` if the sizes are unchanged."""
        if name not in self._workspaces or self._workspaces[name][0] != sizes:
            self._workspaces[name] = sizes, allocate(*sizes)
        return self._workspaces[name][1]

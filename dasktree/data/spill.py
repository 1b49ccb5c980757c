"""Spills arrays to local disk when the process is short of memory, and maps them back for reading.

The decision to spill is based on the process's resident memory, so that libraries, concurrent fits and other
users' data all count. Spill files are unlinked temporary files. Their space is freed with their last array,
or when the process ends, even if it is killed.
"""

import math
import mmap
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dasktree.utils.resources import Resources, SpillDirectory
from dasktree.utils.typing import Array

# The fractions of the memory limit above which new arrays are spilled. Row state, such as gradients and row
# indices, stays in memory longer than bins, because it would be written as well as read. Dask spills at 0.7
# and pauses a worker at 0.8, which leaves memory for the temporary arrays of training.
BINS_SPILL_THRESHOLD = 0.45
STATE_SPILL_THRESHOLD = 0.5
SAMPLE_SPILL_THRESHOLD = 0.65  # A boosting round's sample is read at every depth, and the other rows once.

_HUGE_PAGE_BYTES = 2**21  # An array that is aligned to this is mapped with one fault per 2 MB, not per 64 kB.
_MIN_FULL_FILE_BYTES = 2**28  # A store starts a new file only when its current one exceeds this size.
_open_files: weakref.WeakSet[_SpillFile] = weakref.WeakSet()
_reservation_lock = threading.Lock()  # The spill limit applies to all files of the process together.


class _SpillFile:
    """An unlinked temporary file with thread-safe positional I/O. `size` is the number of reserved bytes."""

    def __init__(self, directory: SpillDirectory) -> None:
        self.directory, self.size, self._position_lock = directory, 0, threading.Lock()
        with directory.wrap_errors():
            os.makedirs(directory.path, exist_ok=True)
            self._file = tempfile.TemporaryFile(prefix="dasktree-", dir=directory.path, buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        weakref.finalize(self, self._file.close)
        _open_files.add(self)

    def write(self, content: memoryview, position: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.descriptor, content, position)
        with self._position_lock:  # Windows has no positional I/O.
            self._file.seek(position)
            return self._file.write(content)

    def read_into(self, buffer: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [buffer], position)
        with self._position_lock:
            self._file.seek(position)
            return self._file.readinto(buffer)


@dataclass(frozen=True, eq=False)
class FileExtent:
    """A reserved byte range of a spill file, which it keeps open."""

    file: _SpillFile
    start: int

    def write(self, array: Array, offset: int = 0) -> None:
        """Write `array` at byte `offset` of the extent.

        Writing through a memory map would be several times slower, and a full disk would raise SIGBUS.
        """
        content, position = array.reshape(-1).view(np.uint8).data, self.start + offset
        with self.file.directory.wrap_errors():
            while len(content):
                n_written = self.file.write(content, position)
                content, position = content[n_written:], position + n_written

    def read_into(self, array: Array) -> None:
        """Fill the contiguous `array` from the start of the extent."""
        buffer, position = array.reshape(-1).view(np.uint8).data, self.start
        while len(buffer):
            n_read = self.file.read_into(buffer, position)
            if not n_read:
                raise OSError(f"A spill file in {self.file.directory.path} was truncated.")
            buffer, position = buffer[n_read:], position + n_read

    def map_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Map the extent for reading. The pages that are read count as resident until the array is freed."""
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if not n_bytes:  # To mmap, a length of zero means the rest of the file.
            return np.empty(shape, dtype)
        # A copy-on-write mapping is writable, so Numba need not compile kernels again for read-only arrays.
        mapping = mmap.mmap(self.file.descriptor, n_bytes, access=mmap.ACCESS_COPY, offset=self.start)
        return np.ndarray(shape, dtype, mapping)


class SpilledArray(NamedTuple):
    """A C-contiguous array in a spill file."""

    extent: FileExtent
    shape: tuple[int, ...]
    dtype: Any


StoredArray = Array | SpilledArray


def open_array(array: StoredArray) -> Array:
    """Return an in-memory array unchanged, or a memory map of a spilled one."""
    return array.extent.map_array(array.shape, array.dtype) if isinstance(array, SpilledArray) else array


def load_pages(array: Array) -> None:
    """Read one value from each page of a mapped array, to load it from disk without holding the GIL."""
    array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize].max()


def count_major_page_faults() -> int:
    """Return how many times this process has accessed a mapped page that was not in the page cache."""
    try:
        import resource
    except ImportError:  # Windows has no such counter, so blocks are never read ahead there.
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


class SpillStore:
    """Allocates disk space for arrays that have about the same lifetime.

    The arrays share a few files, and a file's space is freed only when all its extents have been.
    """

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._current_file: weakref.ref[_SpillFile] | None = None
        self._reserved_bytes = 0
        self._directory = resources.spill_directory or SpillDirectory(tempfile.gettempdir())

    @property
    def has_reserved_extents(self) -> bool:
        return self._reserved_bytes > 0

    @property
    def fits_page_cache(self) -> bool:
        """Whether the store is likely to stay in the page cache, with as much again left for row state.

        Optional copies are written only while this holds. It is false for a tmpfs, and beyond a quarter of
        the spill limit, so that they cannot exhaust a limit.
        """
        if self._directory.is_in_memory or 4 * self._reserved_bytes > self._directory.max_bytes:
            return False
        return 2 * self._reserved_bytes < self.resources.machine_memory_bytes - self.resources.memory_limit

    def reserve_extent(self, n_bytes: int) -> FileExtent:
        """Reserve `n_bytes`, or raise SpillError if that would exceed the spill directory's limit."""
        with _reservation_lock:
            spilled_bytes = sum(file.size for file in _open_files)
            self._directory.require_space(spilled_bytes + n_bytes, self.resources.memory_limit)
            file = self._current_file() if self._current_file else None
            # Files grow with the store, so that few descriptors are open however much is spilled.
            if file is None or file.size > max(self._reserved_bytes // 8, _MIN_FULL_FILE_BYTES):
                file = _SpillFile(self._directory)
                self._current_file = weakref.ref(file)
            size_alignment = 1 << (n_bytes.bit_length() - 1)
            alignment = min(max(size_alignment, mmap.ALLOCATIONGRANULARITY), _HUGE_PAGE_BYTES)
            start = file.size + -file.size % alignment
            file.size = start + n_bytes
            self._reserved_bytes += n_bytes
            return FileExtent(file, start)

    def spill_array(self, array: Array) -> SpilledArray:
        """Write `array` to a new extent."""
        extent = self.reserve_extent(array.nbytes)
        extent.write(array)
        return SpilledArray(extent, array.shape, array.dtype)

"""The memory, threads and spill directory of a process, and error handling for a full spill directory."""

import errno
import gc
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

_MAX_MEMORY_FRACTION = 0.8  # Dask pauses a worker at this fraction of its memory limit.
_THREAD_BUDGET_DIVISOR = 16  # The working data of all threads together may use 1/16 of the memory limit.


class SpillError(OSError):
    """The spill directory is full or unusable."""


class SpillDirectory(NamedTuple):
    """The directory to which a process spills the arrays that do not fit in memory."""

    path: str
    is_in_memory: bool = False
    """Whether it is on a tmpfs, whose files count toward the memory limit."""
    max_bytes: float = math.inf
    """The `dasktree.spill-limit` setting, which applies to all spill files of the process."""

    def require_space(self, spilled_bytes: int, memory_limit: float) -> None:
        """Raise SpillError unless the process may have `spilled_bytes` of spill files in total."""
        with self.wrap_errors():
            if spilled_bytes > self.max_bytes:
                limit = f"{self.max_bytes:,.0f} bytes"
                raise OSError(errno.ENOSPC, f"that would exceed the dasktree.spill-limit of {limit}")
            if self.is_in_memory and (
                psutil.Process().memory_info().rss + spilled_bytes > _MAX_MEMORY_FRACTION * memory_limit
            ):
                raise OSError(errno.ENOSPC, "it is a tmpfs, whose files count toward the memory limit")

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Convert an OSError to a SpillError that names the directory and the remedies."""
        try:
            yield
        except OSError as error:
            raise SpillError(
                error.errno,
                f"The data does not fit in memory, and writing the rest to {self.path} failed: "
                f"{error.strerror}. Free some space there, add workers, or choose another disk with the "
                "workers' local_directory or Dask's temporary-directory setting.",
            ) from None


def clear_error_frames(error: BaseException | None) -> None:
    """Clear the locals of a traceback's finished frames, which would keep arrays and spill files alive."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clear the callers too, because a thread pool's frames hold its task's arguments.
            for caller, _ in traceback.walk_stack(frame):
                with suppress(RuntimeError):  # The frame is still executing.
                    caller.clear()
        error = error.__context__


@contextmanager
def release_files_on_spill_error() -> Iterator[None]:
    """Free a failed function's spill files at once, even if the caller keeps the SpillError.

    Use it as a decorator rather than in a `with` statement, so that the function's frame has finished too.
    """
    try:
        yield
    except SpillError as error:
        clear_error_frames(error)
        gc.collect()  # Other threads' errors form reference cycles with their futures.
        raise


class Resources(NamedTuple):
    """The memory, threads and disk that are available to one process."""

    memory_limit: float
    """In bytes. It may be infinite."""
    n_threads: int
    spill_directory: SpillDirectory | None = None
    machine_memory_bytes: float = 0
    """The machine's memory that is allotted to the process. The excess over `memory_limit` is page cache."""

    def has_memory_for(self, n_bytes: int, max_fraction: float) -> bool:
        """Return whether resident memory plus `n_bytes` is within `max_fraction` of the limit."""
        limit = max_fraction * self.memory_limit
        return limit == math.inf or psutil.Process().memory_info().rss + n_bytes <= limit

    @property
    def thread_budget_bytes(self) -> float:
        """The limit on one thread's working data, such as a block of rows or a task's result."""
        return self.memory_limit / self.n_threads / _THREAD_BUDGET_DIVISOR

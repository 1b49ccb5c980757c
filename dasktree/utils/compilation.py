"""Tracks whether this process is compiling a kernel, so that the user can be told why a first run is slow.

This module does not import Numba, because the command and the scheduler's event loop import it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[], None]] = []
_compilation_depth = 0  # Numba's global compiler lock serializes the updates.


def is_compiling() -> bool:
    """Return whether a thread of this process is compiling a kernel, or waiting for a process that is."""
    return _compilation_depth > 0


@contextmanager
def track_compilation() -> Iterator[None]:
    """Notify the listeners, and make `is_compiling` return True in this context."""
    global _compilation_depth
    _compilation_depth += 1
    try:
        notify_compilation_listeners()
        yield
    finally:
        _compilation_depth -= 1


def notify_compilation_listeners() -> None:
    """Report that a kernel is being compiled, in this process or on the cluster that it waits for."""
    for listener in tuple(_listeners):
        listener()


@contextmanager
def listen_for_compilation(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` on each notification in this context. The call may come from any thread."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)

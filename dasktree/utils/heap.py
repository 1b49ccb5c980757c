"""Returning freed heap memory to the operating system."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """Call glibc's `malloc_trim`, or do nothing on other platforms.

    glibc retains freed blocks that lie below a live block. Without trimming, a process that converts a large
    model from one representation to another would use enough resident memory for both.
    """
    if _malloc_trim:
        _malloc_trim(0)

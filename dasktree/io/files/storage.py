"""Reads bytes from any fsspec file system, retrying transient errors and naming the file in others."""

import io
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from dasktree.utils.retries import StorageUnavailableError, call_with_retries
from dasktree.utils.urls import redact_errors, redact_secrets

SMALL_FILE_BYTES = 2**21
"""Up to this size, one request for the entire file is cheaper than several range requests."""
_N_PREFETCHED_FILES = 8
_MAX_CONCURRENT_REQUESTS = 16


def is_local(filesystem: Any) -> bool:
    """Return whether `filesystem` is the local disk, whose paths other libraries can open directly."""
    return type(filesystem) is LocalFileSystem


def get_protocols(filesystem: Any) -> set[str]:
    """Return the URL schemes of `filesystem`, or of the file system that it caches."""
    protocols = (filesystem.fs if isinstance(filesystem, CachingFileSystem) else filesystem).protocol
    return {protocols} if isinstance(protocols, str) else set(protocols)


def map_requests[Item, Result](
    filesystem: Any, request: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `request(item)` for each item. Requests to a remote `filesystem` run concurrently."""
    if is_local(filesystem) or len(items) <= 1:
        return list(map(request, items))
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, thread_name_prefix="dasktree-fetcher") as pool:
        return list(pool.map(request, items))


@contextmanager
def wrap_read_errors(path: str, qualifier: str = "") -> Iterator[None]:
    """Add `path` to storage and Arrow errors, and redact secrets from them.

    `qualifier`, such as "as Parquet", follows the path in the message. Errors that suggest a damaged file
    become ValueError.
    """
    with redact_errors():
        try:
            yield
        except PermissionError as error:
            raise PermissionError(
                f"Access to {path} was denied ({error}). Check its permissions and the credentials, on the "
                "client and on every worker."
            ) from None
        except StorageUnavailableError as error:
            # Redact the message here, because `redact_errors` would replace the exception's type.
            raise StorageUnavailableError(redact_secrets(f"Cannot read {path} now: {error}")) from None
        except FileNotFoundError, MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"Cannot read {path} {qualifier}".rstrip() + f": {error}") from None


class _RangeRequestFile(io.RawIOBase):
    """An unbuffered remote file that makes one request per read. Arrow reads only the ranges it needs."""

    def __init__(self, filesystem: Any, path: str, size: int) -> None:
        self._fetch_range = partial(filesystem.cat_file, path)
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = origin + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        content = (
            call_with_retries(partial(self._fetch_range, start=start, end=stop)) if start < stop else b""
        )
        self._position += len(content)
        return content


def open_file(filesystem: Any, path: str, size: int) -> Any:
    """Return a seekable binary file for `path`, which has `size` bytes. A small remote file is downloaded."""
    if is_local(filesystem):
        return pa.OSFile(path)  # Arrow reads its native file type without holding the GIL.
    if size > SMALL_FILE_BYTES:
        return _RangeRequestFile(filesystem, path, size)
    # An explicit range saves the request in which s3fs would first look up the size.
    byte_range = {"start": 0, "end": size} if size else {}
    return pa.BufferReader(call_with_retries(partial(filesystem.cat_file, path, **byte_range)))


def read_bytes(filesystem: Any, path: str, start: int | None = None, end: int | None = None) -> bytes:
    """Return bytes `start` to `end` of a file, or all of it."""
    with wrap_read_errors(path):
        return call_with_retries(partial(filesystem.cat_file, path, start=start, end=end))


def prefetch_files(filesystem: Any, files: Sequence[tuple[str, int]]) -> Generator[Callable[[], Any]]:
    """Yield, for each (path, size) pair, a function that returns the open file or raises its error.

    Background threads open the next few remote files while the caller reads the current one. The caller must
    close the generator, or an exception's traceback could keep those threads alive.
    """
    openers = [partial(open_file, filesystem, path, size) for path, size in files]
    if is_local(filesystem) or len(openers) == 1:
        yield from openers
        return
    with ThreadPoolExecutor(_N_PREFETCHED_FILES, thread_name_prefix="dasktree-fetcher") as pool:
        pending = deque[Future[Any]]()
        for opener in openers:
            pending.append(pool.submit(opener))
            if len(pending) > _N_PREFETCHED_FILES:
                yield pending.popleft().result
        while pending:
            yield pending.popleft().result

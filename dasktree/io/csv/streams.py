"""Streams a remote or compressed CSV file to DuckDB, with retries and checksum verification."""

import bz2
import datetime
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from typing import Any

from fsspec import AbstractFileSystem

from dasktree.io.files.listing import FileFragment
from dasktree.io.files.storage import open_file, wrap_read_errors

_READ_BYTES = 2**22
_SAMPLE_BYTES = 2**24  # The decompressed prefix from which the dialect and the header are detected.


def _open_zip_member(stream: Any) -> Any:
    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise OSError(f"the zip archive must contain exactly one file, but has {len(names)}")
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "zst": zstd.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zip": _open_zip_member,
}
"""The function that opens each file extension. These verify checksums, unlike DuckDB's gzip reader."""


def _get_extension(file: FileFragment) -> str:
    return file.location.rpartition(".")[2].lower()


def is_compressed(file: FileFragment) -> bool:
    return _get_extension(file) in DECOMPRESSORS


def count_content_bytes(filesystem: Any, file: FileFragment, scan_all_rows: bool) -> int:
    """Return the file's size after decompression, which DuckDB must know before it reads.

    Without `scan_all_rows`, decompression stops at a line end after about 16 MB, and that size is returned.
    """
    if not (is_compressed(file) and file.size):
        return file.size
    n_bytes = 0
    with wrap_read_errors(file.path, qualifier="as CSV"), ExitStack() as stack:
        # Only DuckDB uses `size`, so this stream has the entire content.
        stream = StreamFileSystem(filesystem, file, size=0, exit_stack=stack).open("file")
        while content := stream.read(_READ_BYTES):
            if not scan_all_rows and n_bytes >= _SAMPLE_BYTES and b"\n" in content:
                return n_bytes + content.rindex(b"\n") + 1
            n_bytes += len(content)
    return n_bytes


class StreamFileSystem(AbstractFileSystem):
    """An fsspec file system for DuckDB in which any path is the first `size` decompressed bytes of `file`."""

    protocol = "dasktree"
    cachable = False

    def __init__(self, filesystem: Any, file: FileFragment, size: int, exit_stack: ExitStack) -> None:
        """`exit_stack` closes the underlying files."""
        super().__init__()
        self._filesystem, self._file, self._size, self._exit_stack = filesystem, file, size, exit_stack
        self.first_error: Exception | None = None
        """The first exception that a read raised. DuckDB would preserve only its message."""

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._size}

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(0, datetime.UTC)

    def _open(self, path: str, *_: Any, **__: Any) -> Any:
        file = self._file
        with self.record_error():
            stream = self._exit_stack.enter_context(open_file(self._filesystem, file.path, file.size))
            if decompress := DECOMPRESSORS.get(_get_extension(file)):
                stream = decompress(io.BufferedReader(_ErrorRecordingStream(stream, self), _READ_BYTES))
            return _ErrorRecordingStream(stream, self)

    @contextmanager
    def record_error(self) -> Iterator[None]:
        """Convert decompression errors to OSError, and store any exception in `first_error`."""
        try:
            try:
                yield
            except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile) as error:
                raise OSError(f"its {_get_extension(self._file)} compression is damaged ({error})") from None
        except Exception as error:
            self.first_error = self.first_error or error
            raise


class _ErrorRecordingStream(io.RawIOBase):
    """Wraps a binary stream, and reports its exceptions to a `StreamFileSystem`."""

    def __init__(self, stream: Any, stream_filesystem: StreamFileSystem) -> None:
        self._stream, self._stream_filesystem = stream, stream_filesystem

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._stream_filesystem.record_error():
            return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._stream_filesystem.record_error():
            content = self._stream.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

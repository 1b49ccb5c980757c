"""Resolving URLs to fsspec file systems, replacing files atomically, and reading them concurrently."""

import io
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dasktree.compat.fsspec import get_parent_path, strip_protocol
from dasktree.utils.extras import require_extra
from dasktree.utils.retries import StorageUnavailableError
from dasktree.utils.urls import redact_errors

_UPLOAD_PART_BYTES = 2**24  # By default s3fs buffers 50 MB, and copies that buffer twice.
_MAX_READ_ATTEMPTS = 5


@redact_errors()
def resolve_url(url: str, storage_options: dict[str, Any] | None = None) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path within it. All URLs are resolved here."""
    try:
        return fsspec.url_to_fs(url, **(storage_options or {}))
    except ImportError as error:
        if isinstance(cause := error.__cause__, ModuleNotFoundError) and cause.name == "s3fs":
            with require_extra("s3"):
                raise cause from None
        raise


@redact_errors()
def write_file(
    url: str, content: bytes | Iterable[bytes], storage_options: dict[str, Any] | None = None
) -> None:
    """Replace the file atomically with `content`, which may be a lazy sequence of chunks.

    After any error, including one that `content` raises, the old file is intact and no other file remains.
    """
    filesystem, path = resolve_url(url, storage_options)
    with wrap_write_errors(path), _open_atomic(filesystem, path, url) as file:
        for chunk in [content] if isinstance(content, bytes) else content:
            file.write(chunk)


@contextmanager
def wrap_write_errors(path: str) -> Iterator[None]:
    """Add `path` to any OSError, since a failed `write` names no file. The type and `errno` are kept."""
    try:
        yield
    except OSError as error:
        if error.errno and error.strerror:
            error.filename = path
            del error.filename2
        raise


@contextmanager
def open_upload(filesystem: Any, path: str) -> Iterator[BinaryIO]:
    """Open an object in an object store for writing, and abort the upload if the block raises."""
    file = filesystem.open(path, "wb", block_size=_UPLOAD_PART_BYTES)
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # Otherwise its finalizer would commit the incomplete object.
        with suppress(Exception):
            file.discard()
        raise


def _open_atomic(filesystem: Any, path: str, url: str) -> AbstractContextManager[BinaryIO]:
    """Open a file whose content becomes visible at `path` only when the context exits without an error."""
    if filesystem.async_impl:  # An object store publishes an object only when its upload is complete.
        return open_upload(filesystem, path)
    if url.endswith("/") or filesystem.isdir(path):
        raise IsADirectoryError(f"Cannot write {path}: it is a directory. Pass the path of a file.")
    if filesystem.exists(path) and not filesystem.isfile(path):
        raise OSError(f"Cannot write {path}: it is a device or a pipe. Pass the path of a regular file.")
    return _open_temporary(filesystem, resolve_path(filesystem, path))


def resolve_path(filesystem: Any, path: str) -> str:
    """Return `path` with its symbolic links and `..` resolved, on a file system that has them."""
    if isinstance(filesystem, LocalFileSystem):
        return strip_protocol(filesystem, os.path.realpath(path))
    return path.rstrip("/")


@contextmanager
def _open_temporary(filesystem: Any, path: str) -> Iterator[BinaryIO]:
    """Open a hidden file that is renamed to `path` once it is complete."""
    directory = get_parent_path(filesystem, path)
    filesystem.makedirs(directory, exist_ok=True)
    temporary_path = f"{directory}/.{uuid.uuid4().hex}.partial"
    try:
        if isinstance(filesystem, LocalFileSystem):
            with _open_with_permissions(temporary_path, path) as file:
                yield file
                file.flush()
                # Without this, a power failure could leave an empty file under the final name.
                os.fsync(file.fileno())
            os.replace(temporary_path, path)
        else:
            with filesystem.open(temporary_path, "wb") as file:
                yield file
            filesystem.mv(temporary_path, path)
    except BaseException:
        with suppress(OSError):
            filesystem.rm_file(temporary_path)
        raise


@contextmanager
def _open_with_permissions(path: str, template_path: str) -> Iterator[BinaryIO]:
    """Create `path` with the mode, group and owner of `template_path`, as far as this user may set them."""
    template = os.stat(template_path) if os.path.exists(template_path) else None
    initial_mode = 0o600 if template else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, initial_mode)) as file:
        if template:
            with suppress(OSError, AttributeError):  # Windows has no `chown`.
                os.chown(path, -1, template.st_gid)
                os.chown(path, template.st_uid, -1)
            with suppress(PermissionError):  # Some mounts have a fixed mode.
                os.chmod(path, stat.S_IMODE(template.st_mode))
        yield file


def read_prefix(filesystem: Any, path: str, n_bytes: int) -> bytes:
    """Return the first `n_bytes` of a file, in one request, so that replacing the file cannot interfere.

    `filesystem.head` and an unbounded `cat_file` both make several requests on S3.
    """
    return filesystem.cat_file(path, start=0, end=n_bytes)


def read_with_restarts[Result](
    filesystem: Any, path: str, parse: Callable[[BinaryIO], Result], request_bytes: int
) -> Result:
    """Return `parse(file)` for a file that another process may be replacing atomically.

    A file of up to `request_bytes` is fetched in one request. A larger one is streamed, which on an object
    store takes several. If the file is replaced between them, S3 fails the next request, and other stores
    may return a mixture of versions, for which `parse` must raise ValueError. The read then restarts.

    Raises StorageUnavailableError if the file is replaced during each of _MAX_READ_ATTEMPTS attempts.
    """
    file_info = _get_current_info(filesystem, path)
    for _ in range(_MAX_READ_ATTEMPTS):
        try:
            with _open_for_reading(filesystem, path, file_info["size"], request_bytes) as file:
                return parse(file)
        except OSError, ValueError:
            previous_info, file_info = file_info, _get_current_info(filesystem, path)
            if file_info == previous_info:
                raise
    raise StorageUnavailableError(
        f"{path} was replaced during each of {_MAX_READ_ATTEMPTS} attempts to read it. Try again later, or "
        "increase the checkpoint interval of the fit that writes it."
    )


def _get_current_info(filesystem: Any, path: str) -> dict[str, Any]:
    """Return a file's size and its ETag or modification time, bypassing fsspec's listing cache."""
    filesystem.invalidate_cache()
    return dict(filesystem.info(path))


def _open_for_reading(filesystem: Any, path: str, size: int | None, request_bytes: int) -> BinaryIO:
    if size and size <= request_bytes:
        # The extra byte reveals whether a larger file has replaced the one that had `size`.
        content = read_prefix(filesystem, path, request_bytes + 1)
        if len(content) <= request_bytes:
            return io.BytesIO(content)
    # With block_size=0, fsspec does no buffering, and can stream from a server without range requests.
    return filesystem.open(path, "rb", block_size=0)

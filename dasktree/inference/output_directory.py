"""The commit protocol of a directory of predictions, which is the same on a local disk and an object store.

A run is one call of `write_predictions`. `dasktree.inference.output_files` defines the files' names.

1. A run creates its lease, and fences all earlier runs by deleting their leases and staged files. A killed
   run cannot be distinguished from a slow one, so the latest run always wins, and a retry never waits.
2. Workers write staged files, which readers skip.
3. The run creates its marker, which makes readers fail, and renames or copies each staged file to a part,
   which is a final output file. A fenced run cannot add a part, because its staged files are gone.
4. Once the parts are complete, it deletes all other parts and then the markers.

After a failure, step 4 restores whichever output is complete. A run deletes only its own files and those of
the runs that it fenced, and no name is reused, so a suspended run that resumes cannot damage a later one.
"""

import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO

from dasktree.inference.output_files import (
    UNVERSIONED,
    FileKind,
    OutputFile,
    RunId,
    create_run_id,
    get_complete_runs,
    get_finished_runs,
    get_runs,
    is_unversioned_prediction_file,
    parse_file_name,
    select_current_run,
)
from dasktree.utils.filesystem import open_upload, wrap_write_errors
from dasktree.utils.retries import call_with_retries
from dasktree.utils.urls import redact_secrets

_logger = logging.getLogger(__name__)
_MAX_CONCURRENT_REQUESTS = 16
_COPY_TIMEOUT = 600.0  # Seconds.
_COPY_POLL_INTERVAL = 0.2  # Seconds.
_MARKER_CONTENT = b"These predictions are being written, or their job was killed. This file is not Parquet."


class OutputConflictError(FileExistsError, ValueError):
    """The output directory has files that must not be replaced, is part of the input, or has a later run."""


@dataclass(frozen=True)
class Lease:
    """A run's permission to write staged files, valid while its lease file exists. Workers receive it."""

    filesystem: Any = field(repr=False)
    directory: str = field(repr=False)
    run: RunId

    def get_path(self, kind: FileKind, **fields: Any) -> str:
        return f"{self.directory}/{kind.value.format(run=self.run, **fields)}"

    def is_active(self) -> bool:
        with suppress(FileNotFoundError):  # `exists` would report any error as absence.
            return bool(_request_uncached(self.filesystem, "info", self.get_path(FileKind.LEASE)))
        return False

    def require_active(self) -> None:
        if not self.is_active():
            raise FileNotFoundError(
                f"The lease {self.get_path(FileKind.LEASE)} is not visible. The client and all workers must "
                "reach the same output directory: use a shared disk or an object store."
            )

    @contextmanager
    def open_staged_file(self) -> Iterator[tuple[str, BinaryIO]]:
        """Yield a new path and its file. Two attempts at one task may run concurrently, so paths are unique.

        A task can outlive its run. The run deletes its lease before its files, and the task checks the lease
        after it writes, so one of them deletes this file.
        """
        self.require_active()
        filesystem, path = self.filesystem, self.get_path(FileKind.STAGED, attempt=uuid.uuid4().hex)
        try:
            with wrap_write_errors(self.directory), _open_for_writing(filesystem, path) as file:
                yield path, file
            self.require_active()
        except BaseException:
            with suppress(OSError):
                filesystem.rm_file(path)
            raise


class OutputDirectory:
    """The client's side of one run. The constructor only validates; `open_transaction` starts writing."""

    def __init__(self, filesystem: Any, path: str, overwrite: bool) -> None:
        self._filesystem, self._path, self._overwrite = filesystem, path, overwrite
        self._label = redact_secrets(path)
        if call_with_retries(partial(filesystem.isfile, path)):
            raise OutputConflictError(f"{self._label} already exists, and is a file. Pass a directory.")
        files = self._list_files()
        self._require_replaceable(files)
        self.lease = Lease(filesystem, path, create_run_id(files))
        self._owned_runs = {self.lease.run}
        """The runs whose files this one may delete: itself, and those that it has fenced."""

    def _list_files(self) -> list[OutputFile]:
        with suppress(FileNotFoundError):
            return [
                parse_file_name(name, entry["size"] or 0)
                for entry in _request_uncached(self._filesystem, "ls", f"{self._path}/", detail=True)
                if (name := entry["name"].rstrip("/").removeprefix(self._path).lstrip("/"))
            ]
        return []

    def _require_replaceable(self, files: Sequence[OutputFile], aborted: Collection[RunId] = ()) -> None:
        """Raise if `files` include one that no run wrote, or finished output without `overwrite`."""
        if not self._overwrite and get_finished_runs(files).difference(aborted):
            raise OutputConflictError(
                f"{self._label} already exists. Choose another directory, or pass overwrite=True "
                "(--overwrite on the command line)."
            )
        for file in files:
            is_unversioned = file.kind is FileKind.PART and file.run == UNVERSIONED
            check = partial(is_unversioned_prediction_file, self._filesystem, f"{self._path}/{file.name}")
            if file.kind is None or (is_unversioned and not call_with_retries(check)):
                raise OutputConflictError(
                    f"{self._label} already exists and will not be overwritten, since it has {file.name}, "
                    "which is not a file of predictions. Choose another directory."
                )

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Hold the lease, and clean up on exit. Without a call of `commit`, the earlier output remains."""
        is_new = not self._filesystem.async_impl and not self._filesystem.exists(self._path)
        try:
            self._acquire_lease()
            try:
                yield
            except FileNotFoundError:
                if self.lease.is_active():
                    raise
                raise self._make_superseded_error() from None
        finally:
            self._clean_up()
            if is_new:
                with suppress(OSError):  # It is empty only after a failure.
                    self._filesystem.rmdir(self._path)

    def _acquire_lease(self) -> None:
        """Create this run's lease, then abort and fence all earlier runs."""
        run = self.lease.run
        if not self._filesystem.async_impl:  # On an object store, this would create a bucket.
            self._filesystem.makedirs(self._path, exist_ok=True)
        self._create_file(FileKind.LEASE, b"")
        files = self._list_files()
        if any(file.run > run for file in files):
            raise self._make_superseded_error()
        aborted = {other for other in get_runs(files, FileKind.LEASE) - {run} if self._claim_outcome(other)}
        earlier_runs = {file.run for file in files}
        if aborted:  # List again: a run whose lease has disappeared had already ended, so was not aborted.
            files = self._list_files()
            aborted &= get_runs(files, FileKind.LEASE)
        self._require_replaceable([file for file in files if file.run in earlier_runs], aborted)
        self._owned_runs |= earlier_runs
        self._fence_runs(files, earlier_runs - {run})
        if not get_complete_runs(files):  # Readers would otherwise see an empty table.
            self._create_file(FileKind.MARKER, _MARKER_CONTENT)

    def commit(self, staged_paths: Sequence[str]) -> None:
        """Replace the earlier output with these staged files, in their order."""
        lease, count = self.lease, len(staged_paths)
        lease.require_active()
        self._create_file(FileKind.MARKER, _MARKER_CONTENT)
        # `async_impl` marks an object store, which has no rename.
        move = self._filesystem.cp_file if self._filesystem.async_impl else self._filesystem.mv
        digits = len(str(count - 1))  # With zero padding, lexicographic order is row order.
        with wrap_write_errors(self._path):
            _run_requests(
                partial(move, path, lease.get_path(FileKind.PART, index=f"{index:0{digits}}", count=count))
                for index, path in enumerate(staged_paths)
            )
        self._delete_obsolete_files(self._wait_for_copies())
        if not self._claim_outcome(lease.run):
            self._owned_runs.clear()  # The lease must remain, to show the later run that it aborted this one.
            raise self._make_superseded_error()
        lease.require_active()

    def _wait_for_copies(self) -> list[OutputFile]:
        """Return a listing in which this run's parts are complete. Azure copies asynchronously."""
        deadline = time.monotonic() + _COPY_TIMEOUT
        while self.lease.run not in get_complete_runs(files := self._list_files()):
            self.lease.require_active()
            if time.monotonic() > deadline:
                raise TimeoutError(f"The copies to {self._label} did not end in {_COPY_TIMEOUT:.0f} seconds.")
            time.sleep(_COPY_POLL_INTERVAL)
        return files

    def _claim_outcome(self, run: RunId) -> bool:
        """Try to create `run`'s outcome file, and return whether this run was the first to do so.

        A run claims its own outcome to succeed, and a later run claims it to abort that run.
        """
        path, content = replace(self.lease, run=run).get_path(FileKind.OUTCOME), str(self.lease.run).encode()

        def create_exclusively() -> bool:
            try:
                with self._filesystem.open(path, "xb") as file:
                    file.write(content)
            except OSError:
                # Stores report a conflict with various errors, also for a retry whose first attempt arrived.
                with suppress(FileNotFoundError):
                    return self._filesystem.cat_file(path) == content
                raise
            return True

        with wrap_write_errors(self._path):
            return call_with_retries(create_exclusively)

    def _create_file(self, kind: FileKind, content: bytes) -> None:
        with wrap_write_errors(self._path):
            call_with_retries(partial(self._filesystem.pipe_file, self.lease.get_path(kind), content))

    def _fence_runs(self, files: list[OutputFile], runs: Collection[RunId]) -> list[OutputFile]:
        """Stop `runs` from adding files, and return a listing that has all their parts."""
        for kind in (FileKind.LEASE, FileKind.STAGED):
            if selected := [file for file in files if file.kind is kind and file.run in runs]:
                self._delete_files(selected)
                files = self._list_files()
        active_runs = get_runs(files, FileKind.LEASE)
        self._delete_files(
            file for file in files if file.kind is FileKind.OUTCOME and file.run not in active_runs
        )
        return files

    def _delete_obsolete_files(self, files: Sequence[OutputFile]) -> None:
        """Delete the parts of all but the current output, and only then the markers."""
        current_run = select_current_run(files)
        owned = [file for file in files if file.run in self._owned_runs]
        self._delete_files(file for file in owned if file.kind is FileKind.PART and file.run != current_run)
        self._delete_files(file for file in owned if file.kind is FileKind.MARKER)

    def _delete_files(self, files: Iterable[OutputFile]) -> None:
        def delete_file(name: str) -> None:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(f"{self._path}/{name}")

        _run_requests(partial(delete_file, file.name) for file in files)

    def _clean_up(self) -> None:
        """Delete temporary files. A failure is only logged, so that it cannot mask the run's outcome."""
        try:
            self._delete_obsolete_files(self._fence_runs(self._list_files(), self._owned_runs))
        except Exception as error:
            _logger.warning(
                "Temporary files remain in %s until its next write: %s", self._label, redact_secrets(error)
            )

    def _make_superseded_error(self) -> OutputConflictError:
        return OutputConflictError(
            f"Another run has started to write to {self._label}, or has deleted it, so this run's "
            "predictions were discarded. Use a separate directory for each run."
        )


def _open_for_writing(filesystem: Any, path: str) -> Any:
    """Open a file. On an object store, use an upload that is aborted if the writer fails."""
    return open_upload(filesystem, path) if filesystem.async_impl else filesystem.open(path, "wb")


def _request_uncached(filesystem: Any, method: str, path: str, **options: Any) -> Any:
    """Call a file system method with retries, bypassing fsspec's listing cache.

    An object store also needs `refresh`, because another thread may refill the cache after it is invalidated.
    """
    filesystem.invalidate_cache()
    refresh = {"refresh": True} if filesystem.async_impl else {}
    return call_with_retries(partial(getattr(filesystem, method), path, **options, **refresh))


def _run_requests(requests: Iterable[Callable[[], Any]]) -> None:
    """Run `requests` concurrently, with retries. All of them have ended when this returns or raises."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(call_with_retries, requests))

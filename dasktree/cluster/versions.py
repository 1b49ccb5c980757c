"""Checking that the client, the scheduler and all workers run the same dasktree code.

With different code, their results could silently differ. Processes are compared by a build ID, which consists
of the version and a digest of the source files.
"""

import asyncio
import hashlib
import pkgutil
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

from distributed import Scheduler
from distributed.core import clean_exception, rpc
from distributed.protocol.pickle import dumps

import dasktree

_CHECK_TIMEOUT = 3.0  # In seconds. A slower worker's mismatch is reported by a later poll.


def _iter_module_sources(package: Traversable, prefix: str = "") -> Iterator[bytes]:
    """Yield each module's path and source. Editors' backup files and other unimportable names are skipped."""
    for entry in sorted(package.iterdir(), key=lambda entry: entry.name):
        if entry.name.isidentifier() and entry.is_dir():
            yield from _iter_module_sources(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith(".py") and entry.name.removesuffix(".py").isidentifier():
            yield f"{prefix}{entry.name}".encode()
            yield entry.read_bytes().replace(b"\r\n", b"\n")


def compute_source_digest(package: Traversable) -> str:
    """Return a digest that is independent of the install location and of line endings."""
    return hashlib.sha256(b"\0".join(_iter_module_sources(package))).hexdigest()[:12]


BUILD_ID = f"{dasktree.__version__} (source digest {compute_source_digest(resources.files(dasktree))})"
BUILD_ID_QUERY = (pkgutil.resolve_name, f"{__name__}:BUILD_ID")
"""A function and argument that return a process's BUILD_ID. They can be unpickled without dasktree."""


def describe_mismatch(reply: object, process_name: str) -> str | None:
    """Return an error message unless `reply`, the result or exception of BUILD_ID_QUERY, is BUILD_ID."""
    if reply == BUILD_ID:
        return None
    if isinstance(reply, ImportError):
        found = f"none that can be imported ({reply})"
    else:
        found = "an older version" if isinstance(reply, AttributeError) else str(reply)
    return (
        f"The client and {process_name} must have the same dasktree, but the client has {BUILD_ID} and "
        f"{process_name} has {found}. Install the same code on the scheduler and every worker, and restart "
        "them."
    )


class WorkerCodeCheck:
    """Compares each worker's BUILD_ID with the scheduler's, which the client has compared with its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._queries: dict[str, asyncio.Task[None]] = {}
        self._mismatches: dict[str, str] = {}
        """Error messages by address. They outlive their workers, which may crash while unpickling a task."""

    def get_mismatch(self) -> str | None:
        """Return the error message of a known mismatch, if any, and start checking new workers."""
        self.query_new_workers()
        return next(iter(self._mismatches.values()), None)

    def query_new_workers(self) -> list[asyncio.Task[None]]:
        """Start querying the workers that have not been queried, and return those queries."""
        addresses = self._scheduler.workers.keys() - self._queries.keys()
        self._queries |= {address: asyncio.create_task(self._query_worker(address)) for address in addresses}
        return [self._queries[address] for address in addresses]

    def forget_worker(self, address: str) -> None:
        self._queries.pop(address, None)

    async def check_current_workers(self) -> str | None:
        """Return a mismatch among the current workers, after checking again those that had one."""
        for address in list(self._mismatches):
            self.forget_worker(address)
            if address not in self._scheduler.workers:
                del self._mismatches[address]
        if pending := self.query_new_workers():
            await asyncio.wait(pending, timeout=_CHECK_TIMEOUT)
        return self.get_mismatch()

    async def _query_worker(self, address: str) -> None:
        function, *arguments = BUILD_ID_QUERY
        try:
            # The scheduler's own connection pool does not deserialize replies.
            async with rpc(address, connection_args=self._scheduler.connection_args) as worker:
                response = await worker.run(function=dumps(function), args=dumps(arguments))
        except OSError:
            self.forget_worker(address)  # The next poll queries it again.
            return
        reply = response["result"] if response["status"] == "OK" else clean_exception(**response)[1]
        if mismatch := describe_mismatch(reply, f"worker {address}"):
            self._mismatches[address] = mismatch
        else:
            self._mismatches.pop(address, None)

"""Deriving a memory and thread budget (`Resources`) from the settings of Dask workers."""

from collections.abc import Iterable

from dask.system import CPU_COUNT
from distributed import Worker
from distributed.system import MEMORY_LIMIT

from dasktree.data.spill_settings import select_spill_directory
from dasktree.utils.resources import Resources


def get_worker_resources(worker: Worker) -> Resources:
    """Return the resources of a worker in this process, including its spill directory."""
    return _make_resources(worker.memory_manager.memory_limit, worker.state.nthreads, worker.local_directory)


def get_min_resources(memory_and_thread_limits: Iterable[tuple[int | None, int]]) -> Resources:
    """Return the resources with the least memory per thread, among (memory limit, thread count) pairs."""
    candidates = (
        _make_resources(memory_limit, n_threads) for memory_limit, n_threads in memory_and_thread_limits
    )
    return min(
        candidates, key=lambda resources: resources.thread_budget_bytes, default=_make_resources(None, 1)
    )


def _make_resources(
    memory_limit: int | None, n_threads: int, local_directory: str | None = None
) -> Resources:
    # A worker without a limit gets the fraction of this machine's memory that Dask's default would give it.
    default_limit = MEMORY_LIMIT * min(n_threads / CPU_COUNT, 1)
    spill_directory = select_spill_directory(local_directory) if local_directory else None
    return Resources(memory_limit or default_limit, n_threads, spill_directory, default_limit)

"""The first-use costs of a cluster's processes: importing modules ahead of time, and reporting compilation.

The scheduler's event loop imports this module, so it must not import Numba.
"""

import asyncio
import importlib

from distributed import Scheduler, Worker

from dasktree.utils.compilation import is_compiling
from dasktree.utils.imports import skip_garbage_collection

_SCHEDULER_MODULES = ("dasktree.cluster.client", "dasktree.io.factory")
_WORKER_MODULES = ("dasktree.data.scan_graph", "dasktree.data.shards", "dasktree.cluster.worker_plugin")
_COMPILATION_METRIC = "dasktree_compiling"


async def import_scheduler_modules() -> None:
    """Import Numba and the task functions in a thread, so that the first graph does not block the loop."""
    for module in _SCHEDULER_MODULES:
        await asyncio.to_thread(importlib.import_module, module)


def import_worker_modules() -> None:
    """Import the task functions, so that a worker that gets no task of the first graph delays no later one.

    This runs on the event loop, where Dask unpickles tasks. In another thread, it could deadlock with the
    imports of that unpickling.
    """
    with skip_garbage_collection():
        for module in _WORKER_MODULES:
            importlib.import_module(module)


def add_compilation_metric(dask_worker: Worker) -> None:
    """Make the worker's heartbeats report whether it is compiling a kernel."""
    dask_worker.metrics[_COMPILATION_METRIC] = lambda _: int(is_compiling())


def is_cluster_compiling(scheduler: Scheduler) -> bool:
    """Return whether the scheduler is compiling a kernel, or a worker was at its last heartbeat."""
    workers = scheduler.workers.values()
    return is_compiling() or any(worker.metrics.get(_COMPILATION_METRIC) for worker in workers)

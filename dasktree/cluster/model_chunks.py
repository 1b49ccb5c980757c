"""Distributing the chunks of a large model, which every worker needs but may not be able to hold in memory.

A chunk is a group of compiled trees. It is an argument of a task in the graph, so the scheduler keeps it for
as long as a dependent task exists. The task's result is only a loader. On first use, the loader fetches the
chunk from the scheduler, and caches it in memory or on the worker's disk.
"""

import operator
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from distributed import Scheduler, Worker, get_worker
from distributed.protocol.pickle import dumps
from distributed.utils import sync
from distributed.worker import WORKER_ANY_RUNNING

from dasktree.cluster.resources import get_worker_resources
from dasktree.data.spill import BINS_SPILL_THRESHOLD, SpilledArray, SpillStore, open_array


def create_chunk_loader(value: Any, *_: Any) -> Callable[[], Any]:
    """Return a function that loads `value`. As a Dask task, extra arguments only add dependencies."""
    try:
        worker = get_worker()
    except ValueError:  # The graph runs on Dask's threaded or multiprocessing scheduler.
        return partial(operator.getitem, [value], 0)  # Unlike a lambda, this can be pickled.
    task_key = worker.get_current_task()
    # Otherwise the worker would keep `value` in memory for as long as the key exists.
    worker.state.tasks[task_key].run_spec = None
    return _ChunkLoader(task_key)


class _ChunkLoader:
    """Fetches and caches the first argument of a task. Pickling it drops the cache."""

    def __init__(self, task_key: Any) -> None:
        self._task_key, self._lock = task_key, threading.Lock()
        self._cached: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChunkLoader, (self._task_key,)

    def __call__(self) -> Any:
        with self._lock:
            if self._cached is None:
                self._cached = self._fetch_value()
        if isinstance(self._cached, SpilledArray):
            return pickle.loads(open_array(self._cached).data)
        return self._cached

    def _fetch_value(self) -> Any:
        # `get_worker` fails in the threads that a task starts.
        workers = [worker for worker in Worker._instances if worker.status in WORKER_ANY_RUNNING]
        arguments = {"function": dumps(_pickle_task_value), "args": dumps((self._task_key,))}
        for worker in workers:
            response = sync(worker.loop, worker.scheduler.run_function, **arguments)
            if response["status"] == "OK":
                return _store_value(response["result"], worker)
        raise RuntimeError(
            f"The scheduler no longer has task {self._task_key}, which contains a chunk of the model."
        )


def _store_value(pickled: bytes, worker: Worker) -> Any:
    """Return the unpickled value if the worker has memory for it, and otherwise a `SpilledArray`."""
    resources = get_worker_resources(worker)
    if resources.has_memory_for(len(pickled), BINS_SPILL_THRESHOLD):
        return pickle.loads(pickled)
    return SpillStore(resources).spill_array(np.frombuffer(pickled, np.uint8))


def _pickle_task_value(task_key: Any, dask_scheduler: Scheduler) -> bytes:
    """Return the pickled first argument of a task. This runs on the scheduler."""
    return pickle.dumps(dask_scheduler.tasks[task_key].run_spec.args[0], protocol=5)

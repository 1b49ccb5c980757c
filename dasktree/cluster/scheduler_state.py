"""Every write to the internal state of distributed's scheduler.

distributed has no public API for these operations, so a new release can break them. Other modules only read
the scheduler's state. All functions must be called on the scheduler's event loop.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from distributed import Scheduler, Worker
from distributed.metrics import time
from distributed.protocol.pickle import dumps
from distributed.scheduler import TaskState
from distributed.stealing import fast_tasks

# For each task state, the transition that makes the scheduler choose a worker for the task again.
_RESCHEDULING_TRANSITIONS = {"memory": "released", "processing": "released", "no-worker": "processing"}


def register_handlers(scheduler: Scheduler, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Add RPC handlers, as distributed's own shuffle plugin does."""
    scheduler.handlers.update(handlers)


def disable_work_stealing(task_prefix: str) -> None:
    """Exempt the tasks with this key prefix from work stealing, for the lifetime of the process.

    Work stealing ignores loose worker restrictions, and this process-wide set is its only exemption. The
    entry is never removed, because another scheduler in the process may still rely on it, and it cannot
    affect tasks with any other prefix.
    """
    fast_tasks.add(task_prefix)


def reset_idle_timer(scheduler: Scheduler) -> None:
    """Postpone the scheduler's `idle_timeout`, which counts only tasks as activity."""
    scheduler.idle_since = None


def reschedule_task(scheduler: Scheduler, task: TaskState, addresses: Iterable[str]) -> None:
    """Run `task` on one of the workers at `addresses`, again if it has already started or finished.

    The restriction is loose, so the task can still run elsewhere if those workers are lost.
    """
    task.worker_restrictions, task.loose_restrictions = set(addresses), True
    if next_state := _RESCHEDULING_TRANSITIONS.get(task.state):
        scheduler.transitions({task.key: next_state}, stimulus_id=_make_stimulus_id())


def set_death_count(task: TaskState, count: int) -> None:
    """Set the number of worker deaths attributed to `task`, which Dask limits to `allowed-failures`."""
    task.suspicious = count


def remove_replicas(scheduler: Scheduler, address: str, task_keys: list[Any]) -> None:
    """Forget a worker's copies of task results that other workers also have."""
    scheduler.request_remove_replicas(address, task_keys, stimulus_id=_make_stimulus_id())


def disconnect_worker(scheduler: Scheduler, address: str, peers: Sequence[str]) -> asyncio.Future[Any]:
    """Close the RPC connections to a worker from the scheduler and from `peers`, which aborts transfers."""
    scheduler.rpc.remove(address)
    return run_on_workers(scheduler, peers, _close_connections, address)


def run_on_workers(
    scheduler: Scheduler, addresses: Sequence[str], function: Callable[..., Any], *arguments: Any
) -> asyncio.Future[Any]:
    """Start calling `function` on workers, and ignore errors. The caller must keep the future alive."""
    message = {"op": "run", "function": dumps(function), "args": dumps(arguments)}
    return asyncio.ensure_future(scheduler.broadcast(msg=message, workers=addresses, on_error="ignore"))


def _close_connections(address: str, dask_worker: Worker) -> None:
    dask_worker.rpc.remove(address)


def _make_stimulus_id() -> str:
    return f"dasktree-reschedule-{time()}"

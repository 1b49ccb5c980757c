"""Tracking the liveness and speed of workers, and moving tasks away from those that cannot make progress.

All jobs (fits) on a scheduler share one monitor, so they agree on which workers should store shards, the
binned rows that bin tasks produce. Jobs read shards in passes, which are RPC calls and not Dask tasks.
Dask's `TaskState.suspicious` counts the workers that died while they were processing a task.
"""

import asyncio
import math
import statistics
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from distributed import Scheduler
from distributed.core import Status
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from dasktree.cluster import scheduler_state

HEARTBEAT_TIMEOUT = 20.0
"""Seconds without a heartbeat, after which a worker's shards are rebuilt on other workers."""
BUSY_TIMEOUT = 3.0
"""Seconds for which a worker may be paused, or saturated by other tasks, before dasktree's tasks move."""
BIN_TASK_PREFIX = "dasktree-bin"
"""The key prefix of the tasks that build shards."""
_MAX_VISITED_DEPENDENTS = 100  # This bounds the search from a user's task for a dependent dasktree task.
_SIMULTANEOUS_DEATH_WINDOW = 1.0  # Worker deaths within this many seconds count as one.
_SLOWDOWN_THRESHOLD = 3.0  # A worker is slow if it takes this many times as long as the median worker.
_PENALTY_DURATION = 600.0  # After this many seconds, a slow or stalled worker counts as normal again.


class _SpeedPenalty(NamedTuple):
    relative_speed: float
    """The worker's throughput as a fraction of the median, or 0 if it has stalled."""
    expiry_time: float


class WorkerMonitor:
    """Decides which workers are responsive, and how much work each should receive."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._penalties: dict[str, _SpeedPenalty] = {}
        self._paused_since: dict[str, float] = {}
        self._death_window_start = 0.0
        self._death_counts: dict[Any, int] = {}
        """Each task's nonzero `suspicious` count, as of the previous worker loss."""
        self._keys_counted_in_window: set[Any] = set()
        """The tasks whose `suspicious` count has increased since `_death_window_start`."""
        self._pending_disconnections: set[asyncio.Future[Any]] = set()

    def is_responsive(self, address: str) -> bool:
        """Return whether a worker can run passes. A paused worker can, although it starts no tasks."""
        worker = self.scheduler.workers.get(address)
        if worker is None or worker.status not in (Status.running, Status.paused):
            return False
        return time() - worker.last_seen < HEARTBEAT_TIMEOUT and self._get_relative_speed(address) > 0

    def get_worker_capacities(self) -> dict[str, float]:
        """Return the capacity (threads times relative speed) of each worker that should receive tasks."""
        responsive = [
            worker for worker in self.scheduler.workers.values() if self.is_responsive(worker.address)
        ]
        self._paused_since = {
            worker.address: self._paused_since.get(worker.address, time())
            for worker in responsive
            # If a dasktree task caused the pause, moving it would only pause the next worker.
            if worker.status is Status.paused and not any(map(_is_dasktree_task, worker.executing))
        }
        running = [
            worker
            for worker in responsive
            if time() - self._paused_since.get(worker.address, math.inf) < BUSY_TIMEOUT
        ]
        unsaturated = [worker for worker in running if not _is_saturated(worker)]
        return {
            worker.address: worker.nthreads * self._get_relative_speed(worker.address)
            for worker in unsaturated or running
        }

    def _get_relative_speed(self, address: str) -> float:
        penalty = self._penalties.get(address)
        return penalty.relative_speed if penalty and time() < penalty.expiry_time else 1.0

    def record_stall(self, address: str) -> None:
        """Treat a worker whose pass makes no progress as unresponsive, for _PENALTY_DURATION."""
        self._penalties[address] = _SpeedPenalty(0.0, time() + _PENALTY_DURATION)

    def record_pass_times(
        self, seconds_by_worker: Mapping[str, float], row_counts: Mapping[str, int]
    ) -> None:
        """Penalize slow workers, given each worker's row count and its total time over a series of passes."""
        workers = self.scheduler.workers
        if len(seconds_by_worker) < 2 or not all(address in workers for address in seconds_by_worker):
            return
        throughputs = {
            address: row_counts[address] / workers[address].nthreads / max(seconds_by_worker[address], 1e-6)
            for address in seconds_by_worker
        }
        median_seconds = statistics.median_low(seconds_by_worker.values())
        median_throughput = statistics.median_high(throughputs.values())
        for address, throughput in throughputs.items():
            is_straggler = seconds_by_worker[address] > _SLOWDOWN_THRESHOLD * median_seconds
            if is_straggler and _SLOWDOWN_THRESHOLD * throughput < median_throughput:
                expiry_time = time() + _PENALTY_DURATION
                self._penalties[address] = _SpeedPenalty(throughput / median_throughput, expiry_time)

    def record_worker_loss(self, address: str) -> None:
        """Count simultaneous worker deaths as one against each task that dasktree needs.

        When many workers die at once, Dask moves a task from one to the next and counts a death each time,
        until the task fails. The first death always counts, so a task that kills its workers still fails.
        """
        self._penalties.pop(address, None)
        if time() > self._death_window_start + _SIMULTANEOUS_DEATH_WINDOW:
            self._death_window_start, self._keys_counted_in_window = time(), set()
        suspicious_tasks = [task for task in self.scheduler.tasks.values() if task.suspicious]
        unrelated_tasks = set[TaskState]()
        for task in suspicious_tasks:
            if task.suspicious > self._death_counts.get(task.key, 0):
                if task.key in self._keys_counted_in_window and _is_needed_by_dasktree(task, unrelated_tasks):
                    scheduler_state.set_death_count(task, task.suspicious - 1)
                self._keys_counted_in_window.add(task.key)
        self._death_counts = {task.key: task.suspicious for task in suspicious_tasks}

    def reset_death_count(self, task: TaskState) -> None:
        """Set the task's `suspicious` count to zero."""
        scheduler_state.set_death_count(task, 0)
        self._death_counts.pop(task.key, None)

    def reschedule_stuck_tasks(self) -> None:
        """Move dasktree's tasks and their dependencies off paused, saturated and unresponsive workers.

        Dask would leave them there indefinitely. Bin tasks that have a worker are left to `ShardPlacement`.
        """
        available, unrelated_tasks = self.get_worker_capacities(), set[TaskState]()
        if not available:
            return
        # Dask gives a new worker only those unrunnable tasks whose restrictions name it, even if loose.
        for task in list(self.scheduler.unrunnable):
            is_loosely_restricted = task.state == "no-worker" and task.loose_restrictions
            if is_loosely_restricted and _is_needed_by_dasktree(task, unrelated_tasks):
                scheduler_state.reschedule_task(self.scheduler, task, available)
        unavailable = [
            worker for worker in self.scheduler.workers.values() if worker.address not in available
        ]
        for worker in unavailable:
            stuck_tasks = list(worker.processing)
            if self.is_responsive(worker.address):
                stuck_tasks = [task for task in stuck_tasks if task not in worker.executing]
            else:
                self._abandon_results(worker, available, unrelated_tasks)
            for task in stuck_tasks:
                if _should_move(task, unrelated_tasks):
                    scheduler_state.reschedule_task(self.scheduler, task, available)

    def _abandon_results(
        self, worker: WorkerState, available: Iterable[str], unrelated_tasks: set[TaskState]
    ) -> None:
        """Recompute the results of an unresponsive worker, or use their replicas, and abort their transfers.

        A transfer has no timeout, and a worker does not compute a key while it is still fetching it.
        """
        tasks = [task for task in worker.has_what if _should_move(task, unrelated_tasks)]
        if not tasks:
            return
        replicated_keys = [task.key for task in tasks if not self._is_unreachable(task)]
        scheduler_state.remove_replicas(self.scheduler, worker.address, replicated_keys)
        for task in filter(self._is_unreachable, tasks):
            scheduler_state.reschedule_task(self.scheduler, task, available)
        peers = list(filter(self.is_responsive, self.scheduler.workers))
        disconnection = scheduler_state.disconnect_worker(self.scheduler, worker.address, peers)
        self._pending_disconnections.add(disconnection)
        disconnection.add_done_callback(self._pending_disconnections.discard)

    def _is_unreachable(self, task: TaskState) -> bool:
        """Return whether no responsive worker has the task's result."""
        return not any(self.is_responsive(worker.address) for worker in task.who_has)


def _is_dasktree_task(task: TaskState) -> bool:
    return task.prefix.name.startswith("dasktree")


def _should_move(task: TaskState, unrelated_tasks: set[TaskState]) -> bool:
    """Return whether to reschedule a task of an unavailable worker. `ShardPlacement` moves bin tasks."""
    return (
        task.prefix.name != BIN_TASK_PREFIX
        and _can_recompute_elsewhere(task)
        and _is_needed_by_dasktree(task, unrelated_tasks)
    )


def _can_recompute_elsewhere(task: TaskState) -> bool:
    is_pinned = (task.worker_restrictions or task.host_restrictions) and not task.loose_restrictions
    return bool(task.run_spec) and not (is_pinned or task.actor or task.has_lost_dependencies)


def _is_needed_by_dasktree(task: TaskState, unrelated_tasks: set[TaskState]) -> bool:
    """Return whether `task` or a transitive dependent of it is a dasktree task.

    `unrelated_tasks` caches negative results between calls, and is updated.
    """
    visited, stack = set[TaskState](), [task]
    while stack and len(visited) < _MAX_VISITED_DEPENDENTS:
        current = stack.pop()
        if _is_dasktree_task(current):
            return True
        if current not in visited and current not in unrelated_tasks:
            visited.add(current)
            stack += islice(current.dependents, _MAX_VISITED_DEPENDENTS)
    unrelated_tasks |= visited
    return False


def _is_saturated(worker: WorkerState) -> bool:
    """Return whether all of a worker's threads have been running other tasks for over BUSY_TIMEOUT."""
    n_blocked_threads = sum(
        seconds > BUSY_TIMEOUT and not _is_dasktree_task(task)
        for task, seconds in worker.executing.items()
        if task not in worker.long_running  # A seceded task does not occupy a thread.
    )
    return n_blocked_threads >= worker.nthreads

"""Assigning shards to workers, and rebalancing them.

A shard is the binned rows that one bin task produced. It is located on the worker that has the task's result,
and is moved by running the task again on another worker. The scheduler's task state is the only record of the
placement, so jobs that share a dataset agree on it without communicating.
"""

from collections.abc import Iterator, Mapping, Sequence

from distributed.scheduler import TaskState

from dasktree.cluster.scheduler_state import reschedule_task
from dasktree.cluster.tree_reduce import ShardAssignment
from dasktree.cluster.worker_monitor import WorkerMonitor

# A shard moves only if its new worker's load is then below this fraction of its old worker's current load.
_MAX_LOAD_RATIO = 0.8


class ShardPlacement:
    """The placement of one dataset's shards, whose bin tasks have the keys (task_name, shard index)."""

    def __init__(self, monitor: WorkerMonitor, task_name: str, row_counts: Sequence[int]) -> None:
        self._monitor, self._scheduler = monitor, monitor.scheduler
        self._task_keys = [(task_name, shard) for shard in range(len(row_counts))]
        self.row_counts = row_counts

    def rebalance(self) -> list[ShardAssignment] | None:
        """Start rebuilding lost and misplaced shards. Return each worker's shards if all are ready."""
        tasks = [self._scheduler.tasks.get(key) for key in self._task_keys]
        if any(task is None or task.state == "erred" for task in tasks):
            return None  # The client has not submitted the tasks yet, or is about to report their error.
        # This comes first, or a worker could start to fetch a bin task's input from an unresponsive one.
        self._monitor.reschedule_stuck_tasks()
        capacities = self._monitor.get_worker_capacities()
        responsive = set(filter(self._monitor.is_responsive, self._scheduler.workers))
        owners = [_find_owner(task, responsive, capacities) for task in tasks]
        for shard, address in plan_moves(owners, self.row_counts, capacities):
            owners[shard] = None
            reschedule_task(self._scheduler, tasks[shard], [address])
        ready_shards: dict[str, list[int]] = {}
        for shard, (task, owner) in enumerate(zip(tasks, owners, strict=True)):
            if owner is not None and task.state == "memory":
                ready_shards.setdefault(owner, []).append(shard)
        if sum(map(len, ready_shards.values())) < len(tasks):
            return None
        self._reset_death_counts(tasks)
        return list(ready_shards.items())

    def rebuild_missing_shards(self, missing: ShardAssignment) -> None:
        """Rebuild shards whose task result is on a worker that does not have their blocks.

        This happens when a retiring worker's results are replicated, since blocks are not part of a result.
        """
        address, shards = missing
        for shard in shards:
            task = self._scheduler.tasks.get(self._task_keys[shard])
            if task and any(worker.address == address for worker in task.who_has or ()):
                reschedule_task(self._scheduler, task, [address])

    def _reset_death_counts(self, finished_tasks: list[TaskState]) -> None:
        """Reset the worker death counts of finished tasks and all their dependencies, including the user's.

        By default Dask fails a task after four deaths, however far apart, but these tasks do finish.
        """
        visited, stack = set(finished_tasks), list(finished_tasks)
        while stack:
            task = stack.pop()
            self._monitor.reset_death_count(task)
            unvisited = task.dependencies - visited
            stack += unvisited
            visited |= unvisited


def _find_owner(task: TaskState, responsive: set[str], capacities: Mapping[str, float]) -> str | None:
    """Return the usable worker that has the bin task's result or is about to compute it, if there is one."""
    preferred = list(task.worker_restrictions or ())
    if task.state == "memory":
        addresses = [worker.address for worker in task.who_has if worker.address in responsive]
        return max(addresses, key=lambda address: address in preferred, default=None)
    candidates = [task.processing_on.address] if task.processing_on else preferred
    return next((address for address in candidates if address in capacities), None)


def plan_moves(
    owners: Sequence[str | None], row_counts: Sequence[int], capacities: Mapping[str, float]
) -> Iterator[tuple[int, str]]:
    """Yield (shard, new worker) for each shard without an owner, then for moves that balance the load.

    A worker's load is its row count divided by its capacity. Each shard goes greedily to the worker whose
    resulting load is lowest.
    """
    if not capacities:
        return
    shards_by_worker: dict[str, list[int]] = {address: [] for address in capacities}
    for shard, owner in enumerate(owners):
        if owner in shards_by_worker:
            shards_by_worker[owner].append(shard)
    loads = {
        address: sum(row_counts[shard] for shard in shards) / capacities[address]
        for address, shards in shards_by_worker.items()
    }

    def select_destination(shard: int) -> tuple[float, str]:
        """Return the lowest resulting load, and the worker that would have it."""
        return min((loads[address] + row_counts[shard] / capacities[address], address) for address in loads)

    for shard, owner in enumerate(owners):
        if owner is None:
            new_load, destination = select_destination(shard)
            loads[destination] = new_load
            yield shard, destination
    while shards_by_worker[busiest := max(loads, key=loads.__getitem__)]:
        shard = shards_by_worker[busiest].pop()
        new_load, destination = select_destination(shard)
        if new_load >= _MAX_LOAD_RATIO * loads[busiest]:
            return
        loads[destination] = new_load
        loads[busiest] -= row_counts[shard] / capacities[busiest]
        yield shard, destination

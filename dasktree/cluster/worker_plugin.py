"""The worker plugin, which stores shards and runs passes over them.

A shard is the blocks of binned rows that one bin task produced. A pass applies a job's new state updates to
the blocks, and runs a query over them. The journal is the list of all state updates so far.

All of the plugin's state is a cache. A shard can be rebuilt by its bin task, and a job's per-row state by
replaying the journal. If a worker cannot serve a request, it returns an empty `Reply`, and the scheduler
retries with the entire journal.
"""

import asyncio
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from distributed import Worker, WorkerPlugin, get_worker
from distributed.protocol import ToPickle
from distributed.protocol.pickle import dumps
from distributed.utils import sync

from dasktree.cluster.compression import EncodedResult, compress_result, merge_results
from dasktree.cluster.job import wait_until_done
from dasktree.cluster.resources import get_worker_resources
from dasktree.cluster.tree_reduce import Reply, Request, ShardAssignment, concatenate_replies, send_request
from dasktree.data.blocks import StoredBlock
from dasktree.data.spill import SpillStore
from dasktree.engine.executor import Query, RowArrays
from dasktree.engine.local_executor import GatherRows, LocalExecutor
from dasktree.utils.resources import clear_error_frames
from dasktree.utils.typing import Array

PLUGIN_NAME = "dasktree"
STALL_TIMEOUT = 120
"""Seconds spent on one operation on one block, as on a hung disk, after which a worker reports a stall."""
# If the previous pass took under _FAST_PASS_SECONDS, a pass without costly state updates runs directly on
# the event loop. Switching to the job's thread and back would add 10% to its time.
_FAST_PASS_SECONDS = 0.04


def build_and_store_shard(build_blocks: Callable[..., list[StoredBlock]], *inputs: Any) -> None:
    """Run a bin task. Its blocks are stored in the plugin, not in its result, so Dask cannot spill them."""
    try:
        _build_and_store_shard(build_blocks, inputs)
    except BaseException as error:
        # The blocks are locals of a separate function, because a running frame cannot be cleared.
        clear_error_frames(error)
        raise


def _build_and_store_shard(build_blocks: Callable[..., list[StoredBlock]], inputs: Sequence[Any]) -> None:
    worker = get_worker()
    task_key = worker.get_current_task()
    spill_store = sync(worker.loop, _get_spill_store, worker, task_key[0])
    shard = _Shard(spill_store, build_blocks(spill_store, *inputs))
    sync(worker.loop, worker.plugins[PLUGIN_NAME].store_shard, task_key, shard)


async def _get_spill_store(worker: Worker, task_name: str) -> SpillStore:
    """Return the spill store of a dataset, and install the plugin first if the worker lacks it."""
    if PLUGIN_NAME not in worker.plugins:
        await worker.plugin_add(ShardWorkerPlugin(), PLUGIN_NAME, catch_errors=False)
    plugin = worker.plugins[PLUGIN_NAME]
    return plugin.spill_stores.setdefault(task_name, SpillStore(plugin.resources))


class _Shard(NamedTuple):
    spill_store: SpillStore
    """The store that the blocks may have spilled to. This reference keeps it open."""
    blocks: list[StoredBlock]


class _PrefetchedResult(NamedTuple):
    attempt_id: int
    result: Array
    """It is valid until the executor's next pass."""
    start_time: float
    stop_time: float


class ShardWorkerPlugin(WorkerPlugin):
    """Stores each shard until Dask releases the result of its bin task, and dispatches requests to jobs."""

    def setup(self, worker: Worker) -> None:
        self.worker = worker
        self.resources = get_worker_resources(worker)
        self.spill_stores: WeakValueDictionary[str, SpillStore] = WeakValueDictionary()
        """The store of each dataset, by the name of its bin tasks."""
        self.shards: dict[Any, _Shard] = {}
        """The shards by task key, which is (task name, shard index)."""
        self.jobs: dict[str, _WorkerJobState] = {}
        self.disk_lock = threading.Lock()
        """Serializes passes over spilled data, so that memory use does not grow with the number of jobs."""
        self.heartbeat_count = 0
        """It increases whenever any job makes progress, and is unrelated to Dask's worker heartbeats."""
        self._ended_job_ids: deque[str] = deque(maxlen=256)  # A request can arrive after its job has ended.
        worker.handlers.update(
            dasktree_run_pass=self._run_pass,
            dasktree_pop_gathered_rows=self._pop_gathered_rows,
            dasktree_end_job=self._end_job,
        )

    async def store_shard(self, task_key: Any, shard: _Shard) -> None:
        """Store a shard. This is a coroutine so that only the event loop's thread modifies `shards`."""
        self.shards[task_key] = shard

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        """Free a shard when Dask releases its task, and close a dataset's jobs with its last shard."""
        if finish in ("released", "forgotten") and key in self.shards:
            del self.shards[key]
            task_name = key[0]
            if not any(name == task_name for name, _ in self.shards):
                for job_id in [job_id for job_id, job in self.jobs.items() if job.task_name == task_name]:
                    self.jobs.pop(job_id).close()

    def teardown(self, worker: Worker) -> None:
        self.shards.clear()
        for job_id in list(self.jobs):
            self._end_job(job_id)

    def _end_job(self, job_id: str) -> None:
        self._ended_job_ids.append(job_id)
        if job_id in self.jobs:
            self.jobs.pop(job_id).close()

    def _pop_gathered_rows(self, job_id: str, attempt_id: int, task_indices: Sequence[int]) -> Any:
        job = self.jobs.get(job_id)
        return ToPickle(job.pop_gathered_rows(attempt_id, task_indices) if job else None)

    async def _run_pass(
        self, request: Sequence[Any], assignments: Sequence[ShardAssignment]
    ) -> dict[str, Any]:
        """Handle a request for this worker, which is the first in `assignments`, and for the others in it."""
        reply = await self._dispatch_request(Request(*request), assignments)
        return reply._replace(results=[ToPickle(result) for result in reply.results])._asdict()

    async def _dispatch_request(self, request: Request, assignments: Sequence[ShardAssignment]) -> Reply:
        (address, shard_indices), *downstream = assignments
        if missing := [index for index in shard_indices if (request.task_name, index) not in self.shards]:
            return Reply(missing_shards=[(address, missing)])
        blocks = [block for index in shard_indices for block in self.shards[request.task_name, index].blocks]
        if request.job_id not in self.jobs:
            if request.first_update > 0 or request.job_id in self._ended_job_ids:
                return Reply()
            self.jobs[request.job_id] = _WorkerJobState(self, request.task_name, blocks)
        return await self.jobs[request.job_id].handle_request(request, address, blocks, downstream)


class _WorkerJobState:
    """One job's state on this worker. Its attempts run one at a time, and a new one cancels the previous."""

    _query: Query
    """The query of attempt `_query_attempt_id`."""

    def __init__(self, plugin: ShardWorkerPlugin, task_name: str, blocks: list[StoredBlock]) -> None:
        self.task_name, self._plugin = task_name, plugin
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="dasktree")
        self._executor = LocalExecutor(blocks[0].metadata, blocks, plugin.resources)
        self._current_attempt_id: float = 0
        """Attempts with a lower ID are canceled. It is infinite after `close`."""
        self._query_attempt_id = 0
        self._next_query: Query | None = None
        """The query to prefetch after `_query`."""
        self._prefetched: _PrefetchedResult | None = None
        self._last_pass_was_fast = False
        # An event loop in another thread may be shared with the scheduler and other workers.
        self._has_dedicated_loop = threading.current_thread() is threading.main_thread()
        self._downstream_task: asyncio.Task[list[Reply]] | None = None

    async def handle_request(
        self, request: Request, address: str, blocks: list[StoredBlock], downstream: Sequence[ShardAssignment]
    ) -> Reply:
        """Run `request` on `blocks` and on the `downstream` workers. `address` is this worker's."""
        if request.attempt_id < self._current_attempt_id:
            return Reply()
        self._cancel_attempts_before(request.attempt_id)
        last_pass_was_fast, self._last_pass_was_fast = self._last_pass_was_fast, False
        if request.receivers:
            local_reply, downstream_replies = await asyncio.gather(
                self._run_gather_tasks(request, address),
                send_request(self._plugin.worker.rpc, request, downstream),
            )
            return concatenate_replies([local_reply, *downstream_replies])._replace(timings=())
        start_time = time.monotonic()
        if downstream:
            reply = await self._run_and_reduce(request, blocks, downstream)
        else:
            # `first_update > 0` implies that the previous attempt succeeded, and `last_pass_was_fast`
            # that it started no prefetch. So the job's thread is idle.
            on_event_loop = last_pass_was_fast and request.first_update > 0 and not request.has_costly_updates
            reply = await self._execute(
                request, lambda: self._run_and_compress(request, blocks), on_event_loop
            )
        if not reply.results or request.attempt_id != self._current_attempt_id:
            return reply
        if self._prefetched and self._prefetched.attempt_id == request.attempt_id:
            # Count the work before the request too, or else a slightly slower worker would seem far slower.
            seconds = min(self._prefetched.stop_time, start_time) - self._prefetched.start_time
            reply = reply._replace(timings=[*reply.timings, (address, max(seconds, 0.0))])
        self._prefetched = None
        if self._next_query is not None:
            self._thread.submit(self._prefetch, request.attempt_id + 1, self._next_query)
        elif self._has_dedicated_loop and not downstream:
            is_fast = time.monotonic() - start_time < _FAST_PASS_SECONDS
            self._last_pass_was_fast = is_fast and not self._executor.has_spilled
        return reply

    async def _run_and_reduce(
        self, request: Request, blocks: list[StoredBlock], downstream: Sequence[ShardAssignment]
    ) -> Reply:
        """Run the query here and on the `downstream` workers concurrently, and merge the results."""
        downstream_task = asyncio.create_task(send_request(self._plugin.worker.rpc, request, downstream))
        self._downstream_task = downstream_task
        local_reply = await self._execute(request, lambda: self._run_query(request, blocks))
        wait_start_time = time.monotonic()
        await asyncio.wait([downstream_task])
        if downstream_task.cancelled():
            return Reply()
        self._downstream_task = None  # Otherwise it would keep the downstream results in memory.
        # This negative timing cancels the wait out of the round-trip time that the caller measures.
        wait_timing = self._plugin.worker.address, wait_start_time - time.monotonic()
        reply = concatenate_replies([local_reply._replace(timings=[wait_timing]), *downstream_task.result()])
        if not reply.results:
            return reply
        merged_reply = await self._execute(
            request, lambda: self._compress(merge_results(self._query, reply.results, self._executor.buffers))
        )
        return merged_reply._replace(timings=reply.timings)

    def pop_gathered_rows(self, attempt_id: int, task_indices: Sequence[int]) -> list[list[RowArrays]] | None:
        """Remove and return the rows that an attempt gathered for each task, or None if they are gone."""
        if attempt_id != self._query_attempt_id or not isinstance(self._query, GatherRows):
            return None
        rows_by_task = [self._query.rows_by_task[index] for index in task_indices]
        for index in task_indices:
            self._query.rows_by_task[index] = []
        return rows_by_task

    async def _run_gather_tasks(self, request: Request, address: str) -> Reply:
        """Fetch the rows of this worker's gather tasks, and reply with a dictionary of results by task."""
        query, gather_attempt_id = self._query, request.attempt_id - 1
        task_indices = [index for index, receiver in enumerate(request.receivers) if receiver == address]
        remote_calls = [
            self._plugin.worker.rpc(sender).dasktree_pop_gathered_rows(
                job_id=request.job_id, attempt_id=gather_attempt_id, task_indices=task_indices
            )
            for sender in request.senders
            if sender != address and task_indices
        ]
        responses = [
            self.pop_gathered_rows(gather_attempt_id, task_indices),
            *await asyncio.gather(*remote_calls, return_exceptions=True),
        ]
        rows_by_sender = [response for response in responses if isinstance(response, list)]
        if len(rows_by_sender) < len(responses) or not isinstance(query, GatherRows):
            return Reply()
        rows_by_task = [list(chain.from_iterable(rows)) for rows in zip(*rows_by_sender, strict=True)]
        tasks = [query.tasks[index] for index in task_indices]

        def run_tasks() -> dict[int, Any]:
            results = self._executor.run_on_gathered_rows(tasks, rows_by_task)
            return dict(zip(task_indices, results, strict=True))

        return await self._execute(request, run_tasks)

    def _cancel_attempts_before(self, attempt_id: float) -> None:
        self._current_attempt_id = attempt_id
        if self._downstream_task:
            self._downstream_task.cancel()

    async def _execute(
        self, request: Request, function: Callable[[], Any], on_event_loop: bool = False
    ) -> Reply:
        """Call `function` in the job's thread or on the event loop, and report its result, error or stall."""

        def call_function() -> Reply:
            try:
                self._record_heartbeat(request.attempt_id)
                return Reply([function()])
            except Exception as error:
                clear_error_frames(error)
                return Reply() if isinstance(error, CancelledError) else Reply(error=dumps(error))

        if request.attempt_id < self._current_attempt_id:
            return Reply()
        if on_event_loop:
            return call_function()
        future = asyncio.get_running_loop().run_in_executor(self._thread, call_function)
        stalled_seconds, heartbeat_count = 0, self._plugin.heartbeat_count
        while not await wait_until_done(future, timeout=1):
            stalled_seconds = stalled_seconds + 1 if heartbeat_count == self._plugin.heartbeat_count else 0
            heartbeat_count = self._plugin.heartbeat_count
            if stalled_seconds >= STALL_TIMEOUT:
                return Reply(stalled_workers=[self._plugin.worker.address])
        return future.result()

    def _record_heartbeat(self, attempt_id: int) -> None:
        """Record progress, and raise CancelledError if a later attempt has superseded this one."""
        self._plugin.heartbeat_count += 1
        if attempt_id < self._current_attempt_id:
            raise CancelledError

    def _run_query(self, request: Request, blocks: list[StoredBlock]) -> Array:
        """Append the request's new state updates to the journal, and run its query on `blocks`."""
        n_duplicate_updates = len(self._executor.journal) - request.first_update
        if n_duplicate_updates < 0:
            raise CancelledError  # The journal has a gap. The next attempt sends all of it.
        updates, self._query, self._next_query = pickle.loads(request.payload)
        self._query_attempt_id = request.attempt_id
        if self._prefetched and self._prefetched.attempt_id == request.attempt_id:
            return self._prefetched.result
        for update in updates[n_duplicate_updates:]:
            self._executor.apply_update(update)
        self._executor.set_blocks(blocks)
        return self._run_pass(request.attempt_id, self._query)

    def _run_pass(self, attempt_id: int, query: Query) -> Array:
        with self._plugin.disk_lock if self._executor.has_spilled else nullcontext():
            return self._executor.run_query(query, lambda: self._record_heartbeat(attempt_id))

    def _prefetch(self, attempt_id: int, query: Query) -> None:
        """Run an attempt before its request arrives. If this fails, the request runs it again."""
        start_time = time.monotonic()
        result = self._run_pass(attempt_id, query)
        self._prefetched = _PrefetchedResult(attempt_id, result, start_time, time.monotonic())

    def _run_and_compress(self, request: Request, blocks: list[StoredBlock]) -> EncodedResult:
        result = self._run_query(request, blocks)
        compressed = self._compress(result)
        if compressed is result and self._next_query is not None:
            # Copy the result, because the prefetch overwrites it while the reply is being sent.
            return merge_results(self._query, [result], self._executor.buffers)
        return compressed

    def _compress(self, result: Array) -> EncodedResult:
        return compress_result(self._query, result, self._executor.buffers)

    def close(self) -> None:
        """Cancel all attempts, and free the job's state once its thread is idle."""
        self._cancel_attempts_before(math.inf)
        self._thread.submit(self._executor.close)
        self._thread.shutdown(wait=False)

"""The executor for the blocks that one process holds.

A local fit uses it directly, and each cluster worker wraps one. The blocks are divided among the threads by
row count. The threads share one accumulator for histograms, and otherwise each fills its own.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import batched, chain, pairwise, zip_longest
from typing import Any, NamedTuple, Self

from dasktree.data.blocks import StoredBlock
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.spill import SpillStore, count_major_page_faults
from dasktree.data.subsets import Subset
from dasktree.engine.block_state import STATE_BYTES_PER_ROW_AND_TREE, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import (
    DivideWeights,
    Executor,
    GatherTask,
    Query,
    ReserveTrees,
    RowArrays,
    SelectSubset,
    StateUpdate,
    SumQuery,
)
from dasktree.engine.histogram_budget import compute_histogram_budget
from dasktree.engine.shared_sums import SharedSums
from dasktree.utils.resources import Resources
from dasktree.utils.threadpool import ThreadPool
from dasktree.utils.typing import Array

_MIN_ROWS_PER_STATE = 2**8


class GatherRows(SumQuery):
    """A query that copies each task's rows into `rows_by_task`. Its result array is unused."""

    shape = (1,)

    def __init__(self, tasks: Sequence[GatherTask]) -> None:
        self.tasks = tasks
        self.rows_by_task: list[list[RowArrays]] = [[] for _ in tasks]

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        for task, block_rows in zip(self.tasks, self.rows_by_task, strict=True):
            block_rows.append(task.gather_rows(state))


class _ThreadAssignment(NamedTuple):
    """The block states that one thread processes in every pass, and that thread's buffers."""

    states: list[BlockState]
    buffers: BufferPool


class LocalExecutor:
    """An `Executor` whose threads each process their blocks in order.

    While a thread processes one block, a reader thread loads its next block if that is on disk.
    """

    def __init__(
        self, metadata: DatasetMetadata, blocks: Sequence[StoredBlock], resources: Resources
    ) -> None:
        n_threads = resources.n_threads
        self.metadata = metadata
        self.eval_executors: Sequence[Executor] = ()
        self.thread_pool = ThreadPool(n_threads)
        self.buffers = BufferPool()
        self.budget = compute_histogram_budget(metadata, n_threads, resources, resources.memory_limit)
        self.journal: list[StateUpdate] = []
        self._blocks = list(blocks)
        self._thread_buffers = [BufferPool() for _ in range(n_threads)]
        self._n_roots = 1
        self._states: dict[StoredBlock, list[BlockState]] = {}
        self._assignments: list[_ThreadAssignment] | None = None
        """None if the next pass must assign the blocks to threads again."""
        self._subset: Subset | None = None
        self._subset_blocks: dict[StoredBlock, StoredBlock | None] = {}
        """For each block, a copy of its rows in the subset, or None if it has no such rows."""
        self._spill_store = SpillStore(resources)
        self._readers = ThreadPoolExecutor(n_threads, thread_name_prefix="dasktree-reader")
        self._page_fault_counts = deque[int](maxlen=4 * n_threads)
        self._read_ahead_names: list[str] = []
        """The names of the state arrays that the last block read, which the next is likely to read too."""

    @property
    def has_spilled(self) -> bool:
        """Whether any block or block state is on disk."""
        has_spilled_state = any(states[-1].is_spilled for states in self._states.values())
        return has_spilled_state or any(block.is_spilled for block in self._blocks)

    def set_blocks(self, blocks: Sequence[StoredBlock]) -> None:
        """Use exactly `blocks` in later passes. Blocks that were already in use keep their state."""
        if list(blocks) != self._blocks:
            self._blocks, self._assignments = list(blocks), None

    def apply_update(self, update: StateUpdate) -> None:
        """Append `update` to the journal, and apply its effect on the executor itself."""
        self.journal.append(update)
        if isinstance(update, ReserveTrees) and update.n_roots > self._n_roots:
            self._states, self._assignments, self._n_roots = {}, None, update.n_roots
        if isinstance(update, SelectSubset):
            self.metadata, self._subset, self._assignments = update.subset.metadata, update.subset, None
        if isinstance(update, DivideWeights):
            self.metadata = replace(self.metadata, weight_range=update.weight_range)

    def run_query(self, query: Query, heartbeat: Callable[[], None] = lambda: None) -> Array:
        """Run one pass and return the result of `query`. A failed pass can be retried.

        `heartbeat` is called frequently, and may raise CancelledError to abort the pass.
        """
        self._assignments = self._assignments or self._assign_blocks_to_threads(heartbeat)
        if (slice_offsets := query.slice_offsets) is not None:
            handles = SharedSums.create_handles(
                slice_offsets, len(self._assignments), self._thread_buffers[0]
            )
            self._run_threads(query, heartbeat, handles)
            return handles[0].merge_replicas(self.thread_pool).reshape(query.shape)
        accumulators = [
            buffers.get_array("executor.accumulator", query.shape) for _, buffers in self._assignments
        ]
        self._run_threads(query, heartbeat, accumulators)
        total, *addends = (accumulator.reshape(-1) for accumulator in accumulators)

        def merge_range(start: int, stop: int) -> None:
            for addend in addends:
                query.merge(total[start:stop], addend[start:stop], out=total[start:stop])

        self.thread_pool.map_ranges(merge_range, total.size, total.size * len(addends))
        return accumulators[0]

    def prefetch_query(self, query: Query) -> None:
        """Do nothing, because the same threads run the queries and use their results."""

    def run_gather_tasks(self, tasks: Sequence[GatherTask]) -> list[Any]:
        """Gather the rows of all tasks in one pass, and return each task's result."""
        query = GatherRows(tasks)
        self.run_query(query)
        return self.run_on_gathered_rows(tasks, query.rows_by_task)

    def run_on_gathered_rows(
        self, tasks: Sequence[GatherTask], rows_by_task: Sequence[Sequence[RowArrays]]
    ) -> list[Any]:
        """Run the tasks in parallel on rows that have already been gathered, and return their results."""
        pending_indices = iter(range(len(tasks)))  # The threads share this iterator as a work queue.
        results = [None] * len(tasks)

        def run_pending_tasks(buffers: BufferPool) -> None:
            for index in pending_indices:
                results[index] = tasks[index].run(self.metadata, rows_by_task[index], buffers)

        self.thread_pool.map(run_pending_tasks, self._thread_buffers[: max(len(tasks), 1)])
        return results

    def _run_threads(self, query: Query, heartbeat: Callable[[], None], accumulators: Sequence[Any]) -> None:
        """Run `query` on each thread's blocks, with that thread's accumulator."""
        assignments = self._assignments
        assert assignments is not None
        if len(assignments) == 1:
            self._accumulate_blocks(query, heartbeat, assignments[0], accumulators[0])
            return
        aborted = threading.Event()

        def check_cancelled() -> None:
            if aborted.is_set():
                raise CancelledError
            heartbeat()

        def run_thread(index: int) -> None:
            try:
                self._accumulate_blocks(query, check_cancelled, assignments[index], accumulators[index])
            except BaseException:
                if not aborted.is_set():  # The thread that failed first raises the original error.
                    aborted.set()
                    raise

        try:
            self.thread_pool.map(run_thread, range(len(assignments)))
        finally:
            aborted.set()  # This also stops the other threads after a KeyboardInterrupt.

    def _assign_blocks_to_threads(self, heartbeat: Callable[[], None]) -> list[_ThreadAssignment]:
        """Give each thread a contiguous sequence of block states, with about equal row counts."""
        blocks = self._copy_subset_blocks(self._subset, heartbeat) if self._subset else self._blocks
        self._states = {block: self._states.get(block) or self._create_states(block) for block in blocks}
        n_threads, n_rows = len(self._thread_buffers), sum(map(len, blocks))
        states_by_thread: list[list[BlockState]] = [[] for _ in range(n_threads)]
        n_preceding_rows = 0
        for state in chain.from_iterable(self._states.values()):
            # The position of a state's middle row determines its thread.
            thread_index = (2 * n_preceding_rows + len(state)) * n_threads // (2 * n_rows)
            states_by_thread[thread_index].append(state)
            n_preceding_rows += len(state)
        # Without any blocks, one thread must still return the identity.
        states_by_thread = [states for states in states_by_thread if states] or [[]]
        return list(map(_ThreadAssignment, states_by_thread, self._thread_buffers, strict=False))

    def _copy_subset_blocks(self, subset: Subset, heartbeat: Callable[[], None]) -> list[StoredBlock]:
        """Return the blocks of the rows in `subset`, copying those that have not been copied yet."""
        self._subset_blocks = {
            block: copy for block, copy in self._subset_blocks.items() if block in self._blocks
        }
        new_blocks = [block for block in self._blocks if block not in self._subset_blocks]
        for batch in batched(new_blocks, self.thread_pool.n_threads, strict=False):
            heartbeat()
            copies = self.thread_pool.map(lambda block: subset.copy_block(block, self._spill_store), batch)
            self._subset_blocks.update(zip(batch, copies, strict=True))
        return [copy for block in self._blocks if (copy := self._subset_blocks[block]) is not None]

    def _create_states(self, block: StoredBlock) -> list[BlockState]:
        """Divide a block into row ranges whose state fits in a third of a thread's memory budget."""
        max_state_bytes = self._spill_store.resources.thread_budget_bytes / 3
        max_rows = max(max_state_bytes / (self._n_roots * STATE_BYTES_PER_ROW_AND_TREE), _MIN_ROWS_PER_STATE)
        n_states = int(len(block) / max_rows) + 1
        boundaries = [len(block) * index // n_states for index in range(n_states + 1)]
        return [
            BlockState(block, slice(start, stop), self._spill_store) for start, stop in pairwise(boundaries)
        ]

    def _accumulate_blocks(
        self,
        query: Query,
        check_cancelled: Callable[[], None],
        assignment: _ThreadAssignment,
        accumulator: Any,
    ) -> None:
        """Run `query` on the blocks of one thread."""
        states, buffers = assignment
        if not isinstance(accumulator, SharedSums):
            accumulator.fill(query.identity)
        for state, next_state in zip_longest(states, states[1:]):
            read_ahead = None
            if next_state is not None and next_state.is_spilled and self._detect_page_faults():
                read_ahead = self._readers.submit(next_state.load, self._read_ahead_names)
            try:
                self._accumulate_block(state, query, check_cancelled, buffers, accumulator)
            except CancelledError:
                raise
            except BaseException:
                state.n_applied_updates = 0  # The state may be partly written, so replay the whole journal.
                raise
            finally:
                if read_ahead is not None:
                    wait([read_ahead])

    def _accumulate_block(
        self,
        state: BlockState,
        query: Query,
        check_cancelled: Callable[[], None],
        buffers: BufferPool,
        accumulator: Any,
    ) -> None:
        """Apply the pending journal entries to one block state, and then run `query` on it."""
        try:
            for update in self.journal[state.n_applied_updates :]:
                check_cancelled()
                update.apply(state, buffers)
                state.n_applied_updates += 1
            check_cancelled()
            query.accumulate(state, buffers, accumulator)
        finally:
            self._read_ahead_names = state.release()

    def _detect_page_faults(self) -> bool:
        """Return whether the last few blocks waited for the disk.

        If they did not, the data is in the page cache, and reading ahead would only add overhead.
        """
        self._page_fault_counts.append(count_major_page_faults())
        return self._page_fault_counts[0] != self._page_fault_counts[-1]

    def close(self) -> None:
        """Stop the threads and free all state immediately, even if a traceback still references `self`."""
        self.thread_pool.close()
        self._readers.shutdown()
        for assignment in self._assignments or []:
            assignment.states.clear()
        self._blocks, self._subset_blocks, self._states, self._assignments = [], {}, {}, None
        self._thread_buffers, self.buffers = [], BufferPool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

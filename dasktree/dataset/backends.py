"""Backends, which run Dask graphs and training jobs on a Dask cluster or on the threads of this process.

`LocalBackend` is defined here. Its counterpart, `dasktree.cluster.client.ClusterBackend`, is imported only
when a Dask client may exist.
"""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol, cast

import dask
import dask.threaded
import psutil
from dask.system import CPU_COUNT

from dasktree.data.blocks import StoredBlock
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.shards import build_bin_graph, plan_shards
from dasktree.data.spill import SpillStore
from dasktree.data.spill_settings import select_spill_directory
from dasktree.data.training_rows import ColumnRoles
from dasktree.engine.block_state import STATE_BYTES_PER_ROW_AND_TREE
from dasktree.engine.executor import BinnedBlocks, ExecutorFunction, ExecutorInput, ProgressCallback
from dasktree.engine.local_executor import LocalExecutor
from dasktree.io.base import GraphRunner, PartitionGraph, Source, TaskGraph
from dasktree.utils.resources import Resources, release_files_on_spill_error

_SMALL_DATASET_BYTES = 2**25
"""Bins and row state below this size stay in memory, without the cost of detecting the memory limit."""


class Backend(GraphRunner, Protocol):
    """Computes Dask graphs, stores binned blocks, and runs functions that make passes over them."""

    def bin_partitions(
        self, partitions: PartitionGraph, roles: ColumnRoles, metadata: DatasetMetadata, /
    ) -> BinnedBlocks:
        """Read the partitions, bin them with the edges in `metadata`, and return a handle to the blocks."""

    def run[Result](
        self,
        function: ExecutorFunction[Result],
        inputs: Sequence[ExecutorInput],
        on_progress: ProgressCallback,
        n_threads: int,
    ) -> Result:
        """Return `function(executor, on_progress)` for an executor over `inputs[0]`.

        The remaining inputs are evaluation sets, and become that executor's `eval_executors`.
        """


def resolve_thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count. As in scikit-learn, -1 means all cores and -2 all but one.

    None means Dask's `num_workers` setting, or all cores if that is not set.
    """
    if not n_jobs:
        return dask.config.get("num_workers", None) or CPU_COUNT
    return n_jobs if n_jobs > 0 else max(CPU_COUNT + 1 + n_jobs, 1)


def select_backend(source: Source, n_jobs: int | None) -> Backend:
    """Return the current Dask cluster if there is one that can read `source`, and otherwise local threads."""
    # No client can exist until `distributed` has been imported.
    if not source.is_process_local and "distributed" in sys.modules:
        from dasktree.cluster.client import ClusterBackend, get_current_client

        if client := get_current_client():
            return ClusterBackend(client)
    return LocalBackend(resolve_thread_count(n_jobs))


@dataclass
class LocalBlocks:
    """The `BinnedBlocks` of a `LocalBackend`. Dropping the blocks frees their memory and spill files."""

    blocks: list[StoredBlock]

    def close(self) -> None:
        self.blocks = []


class LocalBackend:
    """A `Backend` that uses `n_threads` threads of this process."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    def get_resources(self) -> Resources:
        return _detect_process_resources(self.n_threads)

    def compute(self, graph: TaskGraph, keys: list[Any]) -> list[Any]:
        with ThreadPoolExecutor(self.n_threads, thread_name_prefix="dasktree") as pool:
            return list(dask.threaded.get(graph, keys, pool=pool))

    @release_files_on_spill_error()
    def bin_partitions(
        self, partitions: PartitionGraph, roles: ColumnRoles, metadata: DatasetMetadata
    ) -> BinnedBlocks:
        spill_store = SpillStore(_get_training_resources(metadata, self.n_threads))

        # A cluster backend stores the blocks on a worker at this point. Here they are the task's result.
        def return_blocks(build: Callable[..., list[StoredBlock]], *inputs: Any) -> list[StoredBlock]:
            return build(spill_store, *inputs)

        shards = plan_shards(metadata, self.n_threads, spill_store.resources, allow_rebalancing=False)
        graph, task_keys, _ = build_bin_graph(partitions, roles, metadata, shards, return_blocks)
        return LocalBlocks([block for blocks in self.compute(graph, task_keys) for block in blocks])

    @release_files_on_spill_error()
    def run[Result](
        self,
        function: ExecutorFunction[Result],
        inputs: Sequence[ExecutorInput],
        on_progress: ProgressCallback,
        n_threads: int,
    ) -> Result:
        with ExitStack() as stack:
            executor, *eval_executors = (
                stack.enter_context(_create_executor(executor_input, n_threads)) for executor_input in inputs
            )
            executor.eval_executors = eval_executors
            return function(executor, on_progress)


def _create_executor(executor_input: ExecutorInput, n_threads: int) -> LocalExecutor:
    metadata = executor_input.metadata
    blocks = cast(LocalBlocks, executor_input.blocks).blocks
    executor = LocalExecutor(metadata, blocks, _get_training_resources(metadata, n_threads))
    for update in executor_input.updates:
        executor.apply_update(update)
    return executor


def estimate_training_bytes(metadata: DatasetMetadata) -> int:
    """Return the size of the bins, and of the row state for one tree per class."""
    n_outputs = 1 if metadata.target.classes is None else len(metadata.target.classes)
    return metadata.n_rows * (metadata.row_bytes + n_outputs * STATE_BYTES_PER_ROW_AND_TREE)


def _get_training_resources(metadata: DatasetMetadata, n_threads: int) -> Resources:
    """Return this process's resources, or unlimited memory if the data is small and no limit is set."""
    configured_limit = dask.config.get("dasktree.memory-limit", None)
    if not configured_limit and estimate_training_bytes(metadata) < _SMALL_DATASET_BYTES:
        return Resources(math.inf, n_threads)
    return _detect_process_resources(n_threads)


def _detect_process_resources(n_threads: int) -> Resources:
    """Return resources whose limit is `dasktree.memory-limit`, or else the memory that is available."""
    from distributed.system import MEMORY_LIMIT  # It accounts for container limits.

    configured_limit = dask.config.get("dasktree.memory-limit", None)
    usable_bytes = min(MEMORY_LIMIT, psutil.Process().memory_info().rss + psutil.virtual_memory().available)
    memory_limit = dask.utils.parse_bytes(configured_limit) if configured_limit else usable_bytes
    spill_directory = select_spill_directory(dask.config.get("temporary-directory", None))
    return Resources(memory_limit, n_threads, spill_directory, usable_bytes)

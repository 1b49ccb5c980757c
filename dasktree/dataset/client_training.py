"""Copies a small dataset from a cluster to the client, so that boosting can run on the client's threads.

Boosting makes thousands of passes in sequence. On a small dataset, a round trip to the workers takes longer
than the pass itself, however many workers there are. The model does not depend on where the passes run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from dasktree.data.blocks import StoredBlock
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.spill import SpilledArray, open_array
from dasktree.dataset.backends import Backend, LocalBackend, LocalBlocks, estimate_training_bytes
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, ExecutorFunction, ExecutorInput, ProgressCallback
from dasktree.utils.arrays import allocate_aligned

if TYPE_CHECKING:
    from dasktree.cluster.client import ClusterBackend

_DEFAULT_LIMIT = "4MB"


def fits_client_limit(datasets: Sequence[DatasetMetadata]) -> bool:
    """Return whether the bins and row state of all `datasets` fit in `dasktree.client-training-limit`."""
    limit = dask.utils.parse_bytes(dask.config.get("dasktree.client-training-limit", _DEFAULT_LIMIT))
    return sum(map(estimate_training_bytes, datasets)) <= limit


def run_on_client[Result](
    backend: ClusterBackend,
    function: ExecutorFunction[Result],
    inputs: Sequence[ExecutorInput],
    on_progress: ProgressCallback,
    n_threads: int,
) -> Result:
    """Return the same as `backend.run`, from a copy of the blocks."""
    local_inputs = _download_inputs(backend, inputs)
    with backend.forward_progress(on_progress) as report_progress:
        return LocalBackend(n_threads).run(function, local_inputs, report_progress, n_threads)


def _download_inputs(backend: Backend, inputs: Sequence[ExecutorInput]) -> list[ExecutorInput]:
    """Return equivalent inputs for a `LocalBackend`.

    The workers apply the initial updates, so the copies have verified checksums and only a view's rows.
    """
    downloads = backend.run(_gather_blocks, inputs, lambda progress: None, n_threads=1)
    # Unpickled arrays may be read-only or unaligned, so they are copied again.
    return [
        ExecutorInput(LocalBlocks(list(map(_copy_block, blocks))), executor_input.metadata, [])
        for executor_input, blocks in zip(inputs, downloads, strict=True)
    ]


def _gather_blocks(executor: Executor, on_progress: ProgressCallback) -> list[list[StoredBlock]]:
    """Return the blocks of the training data and of each evaluation set."""
    executors = executor, *executor.eval_executors
    return [dataset_executor.run_gather_tasks([_CopyBlocksTask()])[0] for dataset_executor in executors]


class _CopyBlocksTask:
    """A `GatherTask` whose result is a copy of every block, in row order."""

    def gather_rows(self, state: BlockState) -> tuple[Any, ...]:
        # A block may have several states, each for a range of its rows.
        return () if state.block.n_skipped_rows else (_copy_block(state.stored_block),)

    def run(self, metadata: DatasetMetadata, block_rows: Sequence[Any], buffers: BufferPool) -> Any:
        return sorted((block for blocks in block_rows for block in blocks), key=lambda block: block.first_row)


def _copy_block(block: StoredBlock) -> StoredBlock:
    """Return a copy whose arrays are in memory, and start on a cache line."""
    arrays = {
        name: _copy_array(value)
        for name, value in vars(block).items()
        if isinstance(value, np.ndarray | SpilledArray)
    }
    return replace(block, bundle_arrays=list(map(_copy_array, block.bundle_arrays)), **arrays)


def _copy_array(stored: Any) -> Any:
    copy = allocate_aligned(stored.shape, stored.dtype)
    copy[...] = open_array(stored)
    return copy

"""Compact copies of a sample of the rows, on which a tree grows at a cost in proportion to the sample.

Each block state can hold named samples, which are block states themselves. A `SampleExecutor` redirects
updates and queries to one of them, so the grower needs no support for samples. Its passes do not touch the
other rows, which may be on disk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dasktree.data.blocks import Block
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.spill import SAMPLE_SPILL_THRESHOLD
from dasktree.engine.block_state import BlockState, StoragePolicy
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, GatherTask, Query, RowArrays, StateUpdate
from dasktree.engine.histogram_budget import HistogramBudget
from dasktree.utils.arrays import copy_transposed
from dasktree.utils.intrinsics import SQUARE_SIZE
from dasktree.utils.typing import Array

_POLICY = StoragePolicy(SAMPLE_SPILL_THRESHOLD, headroom=1 / 16)  # A sample's size varies between draws.


class RowSelector(Protocol):
    """Draws a sample. Whether it contains a row may depend only on that row and its global index."""

    def select_rows(self, state: BlockState, buffers: BufferPool) -> tuple[Array, Array | None]:
        """Return the ascending int64 indices of the sampled rows, and factors for their weights or None."""


class _SampleState(BlockState):
    """The state of some rows of another block state, with its own copy of their bins and raw predictions."""

    def __init__(self, source: BlockState, name: str) -> None:
        super().__init__(source.stored_block, slice(0, 0), source.spill_store, name, _POLICY)
        block = source.block
        self.most_frequent_bins = source.most_frequent_bins
        self._metadata, self._first_row = block.metadata, block.first_row
        self._has_weights = self._has_columns = False
        self._tiles = self._add_array("tiles", block.tiled_bins.dtype)
        self._columns = self._add_array("columns", block.tiled_bins.dtype)
        self._target = self._add_array("target", block.target.dtype)
        self._weight = self._add_array("weight", np.float64)
        self._source_rows = self._add_array("source_rows", np.uint32)

    def copy_rows(
        self, source: BlockState, rows: Array, weight_factors: Array | None, buffers: BufferPool
    ) -> None:
        """Replace the contents by `rows` of `source`."""
        self._rows, self._block, self._row_keys = slice(0, len(rows)), None, {}
        block, raw_predictions = source.block, source.raw_predictions.read()
        n_tiles, _, tile_width = block.tiled_bins.shape
        tile_copies = self._tiles.allocate((n_tiles, len(rows), tile_width), buffers)
        raw_copies = self.raw_predictions.allocate((len(raw_predictions), len(rows)), buffers)
        copies = [
            *zip(block.tiled_bins[:, block.n_skipped_rows :], tile_copies, strict=True),
            *zip(raw_predictions, raw_copies, strict=True),
            (block.target, self._target.allocate(rows.shape, buffers)),
        ]
        for array, copy in copies:
            array.take(rows, axis=0, out=copy, mode="clip")  # The default mode would buffer the output.
        # A column-major copy is faster only for one tile of wide rows, and only in memory.
        self._has_columns = n_tiles == 1 and tile_width >= SQUARE_SIZE and not self.stored_block.is_spilled
        if self._has_columns:
            shape = max(block.bundles.n_columns, SQUARE_SIZE), len(rows)
            copy_transposed(tile_copies[0], self._columns.allocate(shape, buffers))
        self._source_rows.allocate(rows.shape, buffers)[:] = rows
        self._has_weights = block.weight is not None or weight_factors is not None
        if self._has_weights:
            weights = self._weight.allocate(rows.shape, buffers)
            weights[:] = 1.0 if weight_factors is None else weight_factors
            if block.weight is not None:
                weights *= block.weight.take(rows)

    def _load_bins(self) -> None:
        """Do nothing, because the tiles are one of the state's arrays."""

    def _open_block(self, use_column_bins: bool) -> Block:
        tiles = self._tiles.read()
        return Block(
            metadata=self._metadata,
            checksums=(),
            first_row=self._first_row,
            bundles=self.stored_block.open_bundles(),
            tiled_bins=tiles,
            column_bins=self._columns.read()[:, :, None] if self._has_columns else tiles,
            n_skipped_rows=0,
            target=self._target.read(),
            weight=self._weight.read() if self._has_weights else None,
            offset=None,
            raw_keys=None,
            source_rows=self._source_rows.read(),
        )


@dataclass(frozen=True, eq=False)
class DrawSample:
    """A state update that replaces the sample `name` by a copy of the rows that `selector` draws."""

    name: str
    selector: RowSelector

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        state.discard_roots()  # Trees grow only on the sample.
        sample = state.samples.get(self.name)
        if not isinstance(sample, _SampleState):
            sample = state.samples[self.name] = _SampleState(state, self.name)
        sample.copy_rows(state, *self.selector.select_rows(state, buffers), buffers)


class SampleExecutor:
    """An `Executor` for the sample `name` of another executor's rows.

    `metadata` describes all rows, so its row count is an upper bound. Its weight range must cover the sample.
    """

    eval_executors: Sequence[Executor] = ()

    def __init__(self, executor: Executor, name: str, metadata: DatasetMetadata) -> None:
        self.metadata, self.thread_pool, self.buffers = metadata, executor.thread_pool, executor.buffers
        self._executor, self._name = executor, name

    @property
    def budget(self) -> HistogramBudget:
        return self._executor.budget

    def apply_update(self, update: StateUpdate) -> None:
        self._executor.apply_update(_SampleUpdate(self._name, update))

    def run_query(self, query: Query) -> Array:
        return self._executor.run_query(_SampleQuery(self._name, query))

    def prefetch_query(self, query: Query) -> None:
        self._executor.prefetch_query(_SampleQuery(self._name, query))

    def run_gather_tasks(self, tasks: Sequence[GatherTask]) -> list[Any]:
        return self._executor.run_gather_tasks([_SampleGatherTask(self._name, task) for task in tasks])


@dataclass(frozen=True, eq=False)
class _SampleUpdate:
    name: str
    update: StateUpdate

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        self.update.apply(state.samples[self.name], buffers)


@dataclass(frozen=True)
class _SampleQuery:
    name: str
    query: Query

    @property
    def merge(self) -> np.ufunc:
        return self.query.merge

    @property
    def identity(self) -> int:
        return self.query.identity

    @property
    def shape(self) -> tuple[int, ...]:
        return self.query.shape

    @property
    def slice_offsets(self) -> Array | None:
        return self.query.slice_offsets

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Any) -> None:
        self.query.accumulate(state.samples[self.name], buffers, accumulator)


@dataclass(frozen=True, eq=False)
class _SampleGatherTask:
    name: str
    task: GatherTask

    def gather_rows(self, state: BlockState) -> RowArrays:
        return self.task.gather_rows(state.samples[self.name])

    def run(self, metadata: DatasetMetadata, block_rows: Sequence[RowArrays], buffers: BufferPool) -> Any:
        return self.task.run(metadata, block_rows, buffers)

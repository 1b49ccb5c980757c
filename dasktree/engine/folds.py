"""Initialization of cross-validation trees, which grow together while each holds out one fold of the rows.

Out-of-bag rows follow a tree's splits but do not enter its histograms, so they can be used to evaluate it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktree.engine.block_state import IN_BAG, OUT_OF_BAG, BlockState
from dasktree.engine.bootstrap import InitBootstrapRoots
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.partition import get_partition_buffer, partition_stably
from dasktree.utils.jit import kernel
from dasktree.utils.random import random_uniform_array
from dasktree.utils.typing import Array

NO_FOLD = -1


class Folds(NamedTuple):
    """An assignment of rows to folds by global row index."""

    n_folds: int
    seed: int = 0
    row_folds: Array | None = None
    """The fold of each row. If None, each group of `n_folds` consecutive rows is assigned to the folds in
    cyclic order, starting from a random fold."""

    def assign_rows(self, first_row: int, n_rows: int) -> Array:
        """Return the int16 fold of each of `n_rows` rows, from global index `first_row`."""
        if self.row_folds is not None:
            return self.row_folds[first_row : first_row + n_rows].astype(np.int16)
        groups = np.arange(first_row // self.n_folds, (first_row + n_rows - 1) // self.n_folds + 1)
        first_folds = (random_uniform_array(self.seed, groups) * self.n_folds).astype(np.int16)
        folds = (first_folds[:, None] + np.arange(self.n_folds, dtype=np.int16)) % self.n_folds
        return folds.reshape(-1)[first_row % self.n_folds :][:n_rows]


@dataclass(frozen=True, eq=False)
class InitFoldRoots:
    """Starts the trees of `bootstrap_init`, and makes each tree's held-out fold its out-of-bag rows."""

    bootstrap_init: InitBootstrapRoots
    folds: Folds
    held_out_folds: Array
    """The fold that each root holds out, or NO_FOLD."""

    @property
    def n_roots(self) -> int:
        return self.bootstrap_init.n_roots

    @property
    def layout(self) -> FixedPointLayout:
        return self.bootstrap_init.layout

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        self.bootstrap_init.apply(state, buffers)
        _hold_out_folds(
            self.folds.assign_rows(state.block.first_row, len(state)),
            self.held_out_folds,
            buffers.get_array("folds.is_held_out", (len(state),), np.uint8),
            get_partition_buffer(buffers, len(state)),
            state.row_indices.edit(buffers),
            state.node_ranges.edit(buffers),
        )


@kernel
def _hold_out_folds(
    row_folds: Array,
    held_out_folds: Array,
    is_held_out: Array,
    buffer: Array,
    row_indices: Array,
    node_ranges: Array,
) -> None:
    """Divide each root's in-bag rows into training rows and held-out rows, which replace its out-of-bag rows.

    row_folds : int16 (n_rows,), in.
    held_out_folds : int64 (n_roots,), in.
    is_held_out : uint8 (n_rows,), overwritten.
    buffer : uint32 (n_rows,), overwritten.
    row_indices, node_ranges : the arrays of `BlockState`, in and out.
    """
    for root in range(len(held_out_folds)):
        rows = row_indices[root, : node_ranges[root, IN_BAG, 1]]
        for index in range(len(rows)):
            is_held_out[index] = row_folds[rows[index]] == held_out_folds[root]
        n_training = partition_stably(is_held_out, buffer, rows)
        node_ranges[root, IN_BAG, 1] = node_ranges[root, OUT_OF_BAG, 0] = n_training
        node_ranges[root, OUT_OF_BAG, 1] = len(rows)

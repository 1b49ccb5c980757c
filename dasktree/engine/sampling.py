"""Initialization of new trees: encoding the row statistics, and assigning a sample of the rows to the roots.

Whether a row is sampled depends only on a seed and its global index, so samples are independent of the
partitioning. All rows follow a tree's splits, but only its in-bag rows enter the histograms.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import StateUpdate
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.random import random_uniform
from dasktree.utils.typing import Array


class RowStatistic(Protocol):
    """Computes the values that each row adds to a histogram bin."""

    @property
    def n_roots(self) -> int:
        """The number of trees that grow together, each with separate statistics."""

    def write_packed(
        self, state: BlockState, seed: int, buffers: BufferPool, packed_statistics: Array
    ) -> None:
        """Fill int64 (n_roots, n_words, n_rows) `packed_statistics`, encoded according to `state.layout`.

        `seed` is used for stochastic rounding.
        """


class RootInitializer(StateUpdate, Protocol):
    """A state update that starts `n_roots` new trees."""

    @property
    def n_roots(self) -> int: ...

    @property
    def layout(self) -> FixedPointLayout: ...


class RowSample(NamedTuple):
    """A Bernoulli sample, which contains each row independently with `probability`."""

    probability: float
    seed: int = 0


ALL_ROWS, NO_ROWS = RowSample(1.0), RowSample(0.0)


class UniformSelector(NamedTuple):
    """A `RowSelector` for the rows that are in `sample` and not in `validation_sample`."""

    sample: RowSample
    validation_sample: RowSample

    def select_rows(self, state: BlockState, buffers: BufferPool) -> tuple[Array, None]:
        (probability, seed), rows = self.sample, buffers.get_array("sampling.rows", (len(state),))
        first_row = state.block.first_row
        n_drawn = list_drawn_rows(np.full(1, probability), seed, *self.validation_sample, first_row, rows)
        return rows[:n_drawn], None


@dataclass(frozen=True)
class ListValidationRows:
    """A state update that stores the indices of the rows in `sample`, so that no metric draws them again."""

    sample: RowSample

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        rows, _ = UniformSelector(self.sample, NO_ROWS).select_rows(state, buffers)
        state.validation_rows.allocate(rows.shape, buffers)[:] = rows


@kernel
def list_drawn_rows(
    probabilities: Array,
    seed: int,
    validation_probability: float,
    validation_seed: int,
    first_row: int,
    rows: Array,
) -> int:
    """Draw each row with its probability, except those in the validation sample. Return the number drawn.

    probabilities : float64 (n_rows,), or (1,) if all are equal, in.
    rows : int64 (n_rows,), out. The local indices of the drawn rows. Row 0 has global index `first_row`.
    """
    n_drawn, index_mask = 0, -1 if len(probabilities) > 1 else 0
    for row in range(len(rows)):
        rows[unsigned(n_drawn)] = row
        n_drawn += random_uniform(seed, first_row + row) < probabilities[unsigned(row & index_mask)]
    if validation_probability == 0.0:
        return n_drawn
    n_kept = 0
    for row in rows[:n_drawn]:
        rows[unsigned(n_kept)] = row
        n_kept += random_uniform(validation_seed, first_row + row) >= validation_probability
    return n_kept


@dataclass(frozen=True, eq=False)
class InitRoots:
    """Starts new trees whose in-bag rows are those in `sample` and not in `validation_sample`."""

    statistic: RowStatistic
    layout: FixedPointLayout
    sample: RowSample = ALL_ROWS
    validation_sample: RowSample = NO_ROWS
    rounding_seed: int = 0

    @property
    def n_roots(self) -> int:
        return self.statistic.n_roots

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        state.layout = self.layout
        shape = self.n_roots, self.layout.n_words, len(state)
        packed_statistics = state.packed_statistics.allocate(shape, buffers)
        self.statistic.write_packed(state, self.rounding_seed, buffers, packed_statistics)
        assign_rows_to_roots(state, buffers, self.n_roots, self.sample, self.validation_sample)


class DiscardRoots:
    """A state update that frees the memory of the current trees' rows."""

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        state.discard_roots()


def assign_rows_to_roots(
    state: BlockState,
    buffers: BufferPool,
    n_roots: int,
    sample: RowSample = ALL_ROWS,
    validation_sample: RowSample = NO_ROWS,
) -> None:
    """Reset `state` to `n_roots` roots that each contain all rows.

    The rows in `sample` and not in `validation_sample` are in-bag, and the others are out-of-bag.
    """

    def list_rows(row_indices: Array) -> tuple[int, int]:
        n_in_bag = _list_sampled_rows(*sample, *validation_sample, state.block.first_row, row_indices[0])
        row_indices[1:] = row_indices[0]
        return n_in_bag, len(state)

    state.reset_roots(n_roots, list_rows, buffers)


@kernel
def _list_sampled_rows(
    probability: float,
    seed: int,
    validation_probability: float,
    validation_seed: int,
    first_row: int,
    row_indices: Array,
) -> int:
    """List the in-bag rows from the front and the others from the back, and return the in-bag count.

    row_indices : uint32 (n_rows,), out.
    """
    n_rows = len(row_indices)
    if probability == 1.0 and validation_probability == 0.0:
        for row in range(n_rows):
            row_indices[row] = row
        return n_rows
    n_in_bag = 0
    for row in range(n_rows):
        # Write to both ends and advance only one, which avoids an unpredictable branch.
        row_indices[unsigned(n_in_bag)] = row_indices[unsigned(n_rows - 1 - row + n_in_bag)] = row
        is_sampled = random_uniform(seed, first_row + row) < probability
        is_training = random_uniform(validation_seed, first_row + row) >= validation_probability
        n_in_bag += is_sampled & is_training
    return n_in_bag

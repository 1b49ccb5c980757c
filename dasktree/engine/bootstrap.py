"""Initialization of several trees at once, each on a separate bootstrap sample of the rows.

The rows are divided into fixed chunks by global index. A multinomial distribution divides a tree's draws
among the chunks, and each chunk's draws are uniform within it, so together they form an exact bootstrap
sample. A block reproduces the draws of only the chunks that overlap it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.fixed_point import COUNT, FixedPointLayout
from dasktree.engine.sampling import InitRoots, assign_rows_to_roots
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.random import random_uniform
from dasktree.utils.typing import Array

_CHUNK_ROWS = 2**16
_CHUNK_STREAM_BITS = 24  # Each chunk uses a separate range of 2**24 indices in the seed's random stream.


@dataclass(frozen=True, eq=False)
class InitBootstrapRoots:
    """Starts one tree per seed, with each row's weight multiplied by the number of times it was drawn."""

    base_init: InitRoots
    """The initializer of a single tree on all rows, which supplies the statistic and the layout."""
    seeds: Array
    draw_counts: Array | None
    """int32 (n_roots, n_chunks). The number of draws in each chunk. If None, every tree has each row once."""
    keeps_out_of_bag: bool = False
    """Whether the rows that were not drawn follow the splits as out-of-bag rows."""

    @classmethod
    def from_seeds(
        cls,
        base_init: InitRoots,
        seeds: Sequence[int],
        n_rows: int,
        n_draws: int | None,
        keeps_out_of_bag: bool,
    ) -> Self:
        """Draw `n_draws` of `n_rows` rows with replacement for each seed, or use all rows if it is None."""
        if n_draws is None:
            return cls(base_init, np.array(seeds), None)
        chunk_fractions = np.diff([*range(0, n_rows, _CHUNK_ROWS), n_rows]) / n_rows
        draw_counts = [
            np.random.default_rng(seed % 2**64).multinomial(n_draws, chunk_fractions) for seed in seeds
        ]
        return cls(base_init, np.array(seeds), np.array(draw_counts, np.int32), keeps_out_of_bag)

    @property
    def n_roots(self) -> int:
        return len(self.seeds)

    @property
    def layout(self) -> FixedPointLayout:
        return self.base_init.layout

    def repeat_bags(self, n_repeats: int) -> Self:
        """Return an initializer in which each sample is used by `n_repeats` consecutive trees."""
        draw_counts = None if self.draw_counts is None else self.draw_counts.repeat(n_repeats, axis=0)
        return replace(self, seeds=self.seeds.repeat(n_repeats), draw_counts=draw_counts)

    def count_row_draws(self, root: int, first_row: int, n_total_rows: int, row_counts: Array) -> None:
        """Fill `row_counts` with how often tree `root` drew each row, from global index `first_row`."""
        assert self.draw_counts is not None
        row_counts.fill(0)
        _count_row_draws(self.seeds[root], self.draw_counts[root], n_total_rows, first_row, row_counts)

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        state.layout = self.layout
        tree_shape = self.layout.n_words, len(state)
        base_statistics = buffers.get_array("bootstrap.base_statistics", (1, *tree_shape))
        self.base_init.statistic.write_packed(state, 0, buffers, base_statistics)
        packed_statistics = state.packed_statistics.allocate((self.n_roots, *tree_shape), buffers)
        if self.draw_counts is None:
            packed_statistics[:] = base_statistics
            assign_rows_to_roots(state, buffers, self.n_roots)
            return
        fields = self.layout.row_fields
        count_word_index = int(fields["channel"][fields["statistic_index"] == COUNT][0])
        row_counts = buffers.get_array("bootstrap.row_counts", (len(state),), np.uint8)

        def list_rows(row_indices: Array) -> tuple[Array, Array | int]:
            n_in_bag = np.empty(self.n_roots, np.int64)
            for root in range(self.n_roots):
                self.count_row_draws(root, state.block.first_row, state.block.metadata.n_rows, row_counts)
                n_in_bag[root] = _apply_row_counts(
                    row_counts,
                    count_word_index,
                    base_statistics[0],
                    packed_statistics[root],
                    row_indices[root],
                )
            return n_in_bag, len(state) if self.keeps_out_of_bag else n_in_bag

        state.reset_roots(self.n_roots, list_rows, buffers)


@kernel
def _count_row_draws(
    seed: int, draw_counts: Array, n_total_rows: int, first_row: int, row_counts: Array
) -> None:
    """Repeat the draws of the chunks that overlap a range of rows, and count those that fall in the range.

    draw_counts : int32 (n_chunks,), in.
    row_counts : uint8 (n_rows,), in and out. The range starts at global index `first_row`.
    """
    for chunk in range(first_row // _CHUNK_ROWS, (first_row + len(row_counts) - 1) // _CHUNK_ROWS + 1):
        chunk_size = min(_CHUNK_ROWS, n_total_rows - chunk * _CHUNK_ROWS)
        chunk_start = chunk * _CHUNK_ROWS - first_row
        for draw_index in range(draw_counts[chunk]):
            uniform = random_uniform(seed, (chunk << _CHUNK_STREAM_BITS) + draw_index)
            row = unsigned(chunk_start + np.int64(uniform * chunk_size))
            if row < unsigned(len(row_counts)):  # A negative index wraps around, so this checks both ends.
                row_counts[row] += 1


@kernel
def _apply_row_counts(
    row_counts: Array,
    count_word_index: int,
    base_statistics: Array,
    packed_statistics: Array,
    row_indices: Array,
) -> int:
    """Multiply the statistics by the draw counts, list the drawn rows first, and return their number.

    The COUNT field, in the low bits of word `count_word_index`, remains 1. There are no more draws than
    rows, so the products cannot overflow their fields.

    row_counts : uint8 (n_rows,), in.
    base_statistics : int64 (n_words, n_rows), in.
    packed_statistics : int64 (n_words, n_rows), out.
    row_indices : uint32 (n_rows,), out.
    """
    for word in range(len(base_statistics)):
        count = np.int64(word == count_word_index)  # The value of the COUNT field in this word.
        for row in range(len(row_counts)):
            packed_statistics[word, row] = (base_statistics[word, row] - count) * row_counts[row] + count
    n_in_bag = 0
    for row in range(len(row_counts)):
        # Write to both ends and advance only one, which avoids an unpredictable branch.
        row_indices[unsigned(n_in_bag)] = row_indices[unsigned(len(row_counts) - 1 - row + n_in_bag)] = row
        n_in_bag += row_counts[row] > 0
    return n_in_bag

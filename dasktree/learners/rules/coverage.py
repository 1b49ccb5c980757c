"""Tracks which rows the rules cover, and computes statistics of the rows that satisfy some conditions.

This reuses the engine's state for growing a tree. A row's raw prediction holds the number of marked rules
that cover it. Filtering by a condition splits a node, so each prefix of a rule has a node, and the engine's
histograms of that node score the next condition. In-bag rows are the growing set, and out-of-bag rows the
pruning set.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM
from dasktree.engine.partition import PartitionRows, get_partition_buffer
from dasktree.engine.raw_predictions import AddLeafValues, InitRawPredictions
from dasktree.engine.sampling import ALL_ROWS, InitRoots, RowSample, assign_rows_to_roots
from dasktree.model.node_types import Condition
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch, iterate_with_histograms, make_detached_nodes
from dasktree.stats.row_chunks import RowChunk
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.random import random_uniform
from dasktree.utils.typing import Array

Rule = tuple[Condition, ...]

ROOT = 0
"""The node that holds all the rows after `RuleCoverage.reset_uncovered`."""


class RuleCoverage:
    """The coverage state of the rows. Initially no row is covered, and `ROOT` holds all rows."""

    def __init__(self, executor: Executor, root_init: InitRoots) -> None:
        self._executor, self._layout, self._n_nodes = executor, root_init.layout, 1
        executor.apply_update(root_init)
        self.unmark_all()

    def unmark_all(self) -> None:
        """Make every row uncovered."""
        self._executor.apply_update(InitRawPredictions(np.zeros(1)))

    def mark_covered(self, rule: Rule) -> None:
        """Mark all rows that satisfy `rule`. This invalidates all nodes until `reset_uncovered`."""
        self._add_to_cover_counts(rule, 1.0)

    def unmark_covered(self, rule: Rule) -> None:
        """Undo `mark_covered(rule)`. A row stays covered if it satisfies another marked rule."""
        self._add_to_cover_counts(rule, -1.0)

    def reset_uncovered(self, growing_set: RowSample = ALL_ROWS) -> None:
        """Discard all nodes, and put the uncovered rows in `ROOT`: in the bag if in `growing_set`."""
        self._executor.apply_update(_InitUncoveredRoot(growing_set))
        self._n_nodes = 1

    def filter_rows(self, node: int, conditions: Sequence[Condition]) -> list[int]:
        """Return `node`, followed by a new node for its rows that satisfy each prefix of `conditions`.

        Filtering the same node again invalidates the nodes that were derived from it before.
        """
        nodes = [node]
        for condition in conditions:
            update, matching_child = _make_partition_update(nodes[-1], condition)
            self._executor.apply_update(update)
            nodes.append(self._n_nodes + matching_child)  # Children get the next unused node ids.
            self._n_nodes += len(update.upper_bound)
        return nodes

    def compute_sums(self, nodes: Sequence[int], bag: int = IN_BAG) -> Array:
        """Return each node's row count, weight and class weights, over its in-bag or out-of-bag rows."""
        return self._make_batch(nodes, bag).sum_statistics_by_group(1, _assign_single_group)[:, 0]

    def compute_bin_statistics(self, node: int) -> BinStatistics:
        """Return the statistics of the node's in-bag rows in the non-empty bins of every feature."""
        ((_, batch),) = iterate_with_histograms(self._make_batch([node]))
        return batch.get_bin_statistics(batch.all_features)

    def _add_to_cover_counts(self, rule: Rule, increment: float) -> None:
        self._executor.apply_update(_InitRootWithAllRows())
        self._n_nodes = 1
        matching_node, zero = self.filter_rows(ROOT, rule)[-1], np.zeros(1, np.int64)
        update = AddLeafValues(
            np.array([matching_node]),
            root_indices=zero,
            first_outputs=zero,
            values=np.full((1, 1), increment),
        )
        self._executor.apply_update(update)

    def _make_batch(self, nodes: Sequence[int], bag: int = IN_BAG) -> NodeBatch:
        node_ids, unknown_sums = np.array(nodes), np.zeros((len(nodes), SUM))
        detached_nodes = make_detached_nodes(node_ids, np.zeros_like(node_ids), unknown_sums)
        return NodeBatch(self._executor, self._layout, detached_nodes, bag=bag)


def _assign_single_group(chunk: RowChunk) -> Array:
    return np.zeros(len(chunk.rows), np.int64)


def _make_partition_update(node: int, condition: Condition) -> tuple[PartitionRows, int]:
    """Return the update that splits `node` by `condition`, and the index of the child that satisfies it."""
    categories = np.empty(0, np.int64)
    if condition.categories is not None:  # The first child receives the listed categories.
        categories = condition.categories
        upper_bounds, matching_child = [MAX_KEY, MAX_KEY], int(condition.is_negated)
    elif condition.low == MISSING_KEY:  # x <= high
        upper_bounds, matching_child = [condition.high, MAX_KEY], 0
    elif condition.high == MAX_KEY:  # low < x
        upper_bounds, matching_child = [condition.low, MAX_KEY], 1
    else:  # low < x <= high
        upper_bounds, matching_child = [condition.low, condition.high, MAX_KEY], 1
    missing_branch = matching_child if condition.accepts_missing else 1 - matching_child
    root_index, n_children = 0, len(upper_bounds)
    split_records = np.array([[node, root_index, condition.feature, missing_branch, n_children]])
    n_categories = np.zeros(n_children, np.int64)
    n_categories[0] = len(categories)
    return PartitionRows(split_records, np.array(upper_bounds), n_categories, categories), matching_child


@dataclass(frozen=True)
class _InitRootWithAllRows:
    """An update that puts every row in the root, whether it is covered or not."""

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        assign_rows_to_roots(state, buffers, 1)


@dataclass(frozen=True)
class _InitUncoveredRoot:
    """An update that puts the uncovered rows in the root. Those outside `growing_set` are out of bag."""

    growing_set: RowSample

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        def list_rows(row_indices: Array) -> tuple[int, int]:
            return _list_uncovered_rows(
                self.growing_set.probability,
                self.growing_set.seed,
                state.block.first_row,
                state.raw_predictions.read()[0],
                get_partition_buffer(buffers, len(state) + 1),
                row_indices[ROOT],
            )

        state.reset_roots(1, list_rows, buffers)


@kernel
def _list_uncovered_rows(
    probability: float, seed: int, first_row: int, cover_counts: Array, buffer: Array, row_indices: Array
) -> tuple[int, int]:
    """List a block's uncovered rows, and return the number of those in the bag and their total number.

    A row is in the bag with `probability`, depending only on `seed` and its global index.

    cover_counts : float64 (n_rows,), in. Zero for an uncovered row.
    buffer : uint32 (n_rows + 1,), overwritten.
    row_indices : uint32 (at least n_rows,), out. The in-bag rows, then the out-of-bag rows.
    """
    n_in_bag = n_out_of_bag = 0
    for row in range(len(cover_counts)):
        # Write to both outputs and advance at most one, which avoids an unpredictable branch.
        row_indices[unsigned(n_in_bag)] = buffer[unsigned(n_out_of_bag)] = row
        is_uncovered = cover_counts[row] == 0.0
        is_drawn = probability == 1.0 or random_uniform(seed, first_row + row) < probability
        n_in_bag += is_uncovered & is_drawn
        n_out_of_bag += is_uncovered & ~is_drawn
    for index in range(n_out_of_bag):
        row_indices[unsigned(n_in_bag + index)] = buffer[index]
    return n_in_bag, n_in_bag + n_out_of_bag

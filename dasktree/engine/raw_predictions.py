"""State updates that keep each row's raw prediction equal to the output of the ensemble so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import SumQuery
from dasktree.engine.grower import GrownTree
from dasktree.engine.nodes import Splits
from dasktree.engine.partition import PartitionRows
from dasktree.engine.sampling import assign_rows_to_roots
from dasktree.engine.tree_traversal import add_leaf_values, is_traversable
from dasktree.model.predictors.flat import compile_flat_predictor
from dasktree.model.tree import Tree
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array


@dataclass(frozen=True, eq=False)
class InitRawPredictions:
    """Sets the raw predictions to the (n_outputs,) `baseline`, plus each row's offset if there is one."""

    baseline: Array

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        raw_predictions = state.raw_predictions.allocate((len(self.baseline), len(state)), buffers)
        raw_predictions[:] = self.baseline[:, None]
        if state.block.offset is not None:
            raw_predictions += state.block.offset


@dataclass(frozen=True, eq=False)
class AddLeafValues:
    """Adds the values of leaves to the raw predictions of their rows, which must already be partitioned."""

    node_ids: Array
    root_indices: Array
    first_outputs: Array
    """For each leaf, the output to which its first value is added."""
    values: Array
    """float64 (n_leaves, n_values)."""
    first_bag: int = IN_BAG
    """IN_BAG to update all rows of a leaf, or OUT_OF_BAG to update only its out-of-bag rows."""

    @classmethod
    def from_trees(cls, grown_trees: Sequence[GrownTree], first_bag: int = IN_BAG) -> Self:
        """Return the update for all leaves of `grown_trees`, which are in order of root index."""
        node_ids, root_indices, first_outputs, values = [], [], [], []
        for root_index, grown in enumerate(grown_trees):
            leaves = np.flatnonzero(grown.tree.n_children == 0)
            node_ids.append(grown.node_ids[leaves])
            root_indices.append(np.full(len(leaves), root_index))
            first_outputs.append(np.full(len(leaves), grown.tree.first_output))
            values.append(grown.tree.value[leaves])
        return cls(
            np.concatenate(node_ids),
            np.concatenate(root_indices),
            np.concatenate(first_outputs),
            np.concatenate(values),
            first_bag,
        )

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        _add_values_to_rows(
            np.ascontiguousarray(state.node_ranges.read()[self.node_ids, self.first_bag :]),
            self.root_indices,
            self.first_outputs,
            self.values,
            state.row_indices.read(),
            state.raw_predictions.edit(buffers),
        )


@kernel
def _add_values_to_rows(
    row_ranges: Array,
    root_indices: Array,
    first_outputs: Array,
    values: Array,
    row_indices: Array,
    raw_predictions: Array,
) -> None:
    """Add each leaf's values to the raw predictions of its rows.

    row_ranges : uint32 (n_leaves, n_bags, 2), in. The starts and stops of the rows in `row_indices`.
    root_indices, first_outputs, values : the fields of `AddLeafValues`, in.
    row_indices : the array of `BlockState`, in.
    raw_predictions : float64 (n_outputs, n_rows), in and out.
    """
    for output in range(values.shape[1]):  # One output's predictions at a time stay in the CPU cache.
        for leaf in range(len(row_ranges)):
            predictions, value = raw_predictions[first_outputs[leaf] + output], values[leaf, output]
            for row_range in row_ranges[leaf]:
                for row in row_indices[root_indices[leaf], row_range[0] : row_range[1]]:
                    predictions[row] += value


def partition_by_trees(trees: Sequence[Tree], state: BlockState, buffers: BufferPool) -> list[GrownTree]:
    """Move the rows of root i to the leaves of `trees[i]`, and return the trees with their new node IDs.

    No threshold may lie inside a bin. The `node_sums` of the results are only placeholders.
    """
    grown_trees = []
    for root_index, tree in enumerate(trees):
        node_ids = np.arange(len(tree)) + state.node_ranges.shape[0] - 1
        node_ids[0] = root_index
        splits = Splits.from_tree(tree, tree.value)
        splits = splits._replace(node_id=node_ids[splits.node_id], root_index=splits.root_index + root_index)
        PartitionRows.from_splits(splits).apply(state, buffers)
        grown_trees.append(GrownTree(tree, node_ids, tree.value))
    return grown_trees


@dataclass(frozen=True, eq=False)
class AddTreePredictions:
    """Adds the predictions of finished trees to rows that have not followed their splits.

    If the rows are binned, no threshold may divide a bin.
    """

    trees: Sequence[Tree]
    counts_rows: bool = False
    """Whether to record the number of rows in each leaf for `LeafCountQuery`. The rows must be binned."""

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        block, columns = state.block, state.block.metadata.columns
        if block.metadata.is_unbinned:  # The tiles hold exact sort keys, one feature per tile.
            predictor = compile_flat_predictor(self.trees, columns, np.arange(len(columns)))
            raw_predictions = state.raw_predictions.edit(buffers)
            predictor.add_leaf_values(block.tiled_bins[:, :, 0], raw_predictions, block.n_skipped_rows)
            return
        n_counts = sum(map(len, self.trees)) if self.counts_rows else 0
        remaining_counts = state.leaf_counts.allocate((n_counts,), buffers)
        remaining_counts.fill(0)
        for tree in self.trees:
            leaf_counts, remaining_counts = remaining_counts[: len(tree)], remaining_counts[len(tree) :]
            if is_traversable(tree, block):
                add_leaf_values(tree, block, buffers, state.raw_predictions.edit(buffers), leaf_counts)
                continue
            assign_rows_to_roots(state, buffers, n_roots=1)
            AddLeafValues.from_trees(partition_by_trees([tree], state, buffers)).apply(state, buffers)
            if self.counts_rows:
                starts, stops = state.node_ranges.read()[:, IN_BAG].T
                leaf_counts[:] = (stops - starts) * (tree.n_children == 0)


@dataclass(frozen=True)
class LeafCountQuery(SumQuery):
    """Returns the row counts that `AddTreePredictions` recorded, by tree and node. Only leaves have any."""

    shape: tuple[int, ...]

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        accumulator += state.leaf_counts.read()

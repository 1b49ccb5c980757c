"""The generic predictor, which routes one row at a time through trees of any type.

It supports oblique splits, rules, surrogates, fractional rows and leaf models. Trees without those use the
faster predictors in `flat` and `bit_sliced`.
"""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from dasktree.model.predictors.compiled_leaves import CompiledLeaves, compile_leaves, evaluate_leaf
from dasktree.model.predictors.compiled_splits import (
    NO_NODE,
    ChildLinks,
    CompiledSplits,
    are_simple_splits,
    compile_splits,
    compute_branch_fractions,
    find_leaves,
)
from dasktree.model.predictors.compiled_tests import COLUMN_LAYOUT_DTYPE, RowKeys
from dasktree.model.schema import Column
from dasktree.model.tree import Tree, TreeSplitArrays, count_array_bytes
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array


def is_simple_tree(tree: Tree) -> bool:
    """Return whether `tree` has only constant leaves and simple axis-aligned splits, as `flat` requires."""
    if tree.leaf_models is not None:
        return False
    # Only a tree with `split_info` can have extra tests or ALL_BRANCHES.
    return tree.split_info is None or are_simple_splits(TreeSplitArrays.from_trees([tree]))


class GenericPredictor(NamedTuple):
    """Trees of any type in compiled form. Leaves are numbered among the concatenated nodes of all trees.

    The `keys` arguments are int64 arrays of shape (n_used_features, at least n_rows).
    """

    splits: CompiledSplits
    links: ChildLinks
    leaves: CompiledLeaves
    roots: Array
    """The link (see `ChildLinks`) to each tree's root."""
    first_outputs: Array
    """Each tree's `first_output`."""
    column_layouts: Array
    """One record per feature, whose key offset is the feature's index among the used features."""

    def make_row_keys(self, keys: Array) -> RowKeys:
        """Wrap `keys` for the kernels."""
        column_layouts = self.column_layouts.copy()
        column_layouts["key_offset"] *= keys.shape[1]
        no_bins, no_bin_max = np.empty(0, np.uint8), np.empty(0, np.int64)
        return RowKeys(column_layouts, keys.reshape(-1), 1, no_bins, 0, 0, no_bin_max, no_bins.reshape(0, 0))

    def _allocate_buffers(self) -> tuple[Array, Array, Array]:
        """Return the kernels' `buffer`, `row_leaves` and `fractions`."""
        n_outputs = self.leaves.values.shape[1]
        buffer = np.empty(max(self.splits.tests.buffer_size, self.leaves.tests.buffer_size, n_outputs))
        capacity = len(self.links.next_node) + len(self.links.undecided_leaf) + 1
        return buffer, np.empty(capacity, np.int64), np.empty(capacity)

    @property
    def nbytes(self) -> int:
        return count_array_bytes(
            chain(self, self.splits, self.splits.tests, self.links, self.leaves, self.leaves.tests)
        )

    def add_leaf_values(self, keys: Array, outputs: Array, leaf_keys: Array | None = None) -> None:
        """Add each tree's predictions to the (n_outputs, n_rows) `outputs`.

        If `leaf_keys` is given, the leaf models read it, and only the splits read `keys`.
        """
        split_row_keys = self.make_row_keys(keys)
        leaf_row_keys = split_row_keys if leaf_keys is None else self.make_row_keys(leaf_keys)
        _add_leaf_values(
            self.splits,
            self.links,
            self.leaves,
            self.roots,
            self.first_outputs,
            split_row_keys,
            leaf_row_keys,
            *self._allocate_buffers(),
            outputs,
        )

    def accumulate_by_leaf(self, keys: Array, sum_indices: Array, values: Array, leaf_sums: Array) -> None:
        """Add values[row, k] to leaf_sums[leaf, sum_indices[row, k]] for each leaf that each row reaches.

        A row that is divided among several leaves contributes the corresponding fraction to each.
        """
        _accumulate_by_leaf(
            self.splits,
            self.links,
            self.roots,
            self.make_row_keys(keys),
            *self._allocate_buffers(),
            sum_indices,
            values,
            leaf_sums,
        )


def compile_tree_splits(
    trees: Sequence[Tree], is_categorical: Array
) -> tuple[CompiledSplits, ChildLinks, Array]:
    """Return the trees' splits, the links between them, and the link to each root.

    Leaves are numbered among the concatenated nodes of all trees.
    """
    splits = TreeSplitArrays.from_trees(trees)
    is_split = np.concatenate([tree.n_children > 0 for tree in trees])
    node_links = np.where(is_split, is_split.cumsum() - 1, ~np.arange(len(is_split)))
    roots = np.cumsum([0, *map(len, trees[:-1])])
    child_weights = np.concatenate([tree.weight[1:] for tree in trees])
    links = ChildLinks(
        next_node=np.delete(node_links, roots),
        branch_fractions=compute_branch_fractions(splits.n_children, child_weights),
        undecided_leaf=np.full(len(splits.feature), NO_NODE),
    )
    return compile_splits(splits, is_categorical), links, node_links[roots]


def compile_generic_predictor(
    trees: Sequence[Tree], columns: Sequence[Column]
) -> tuple[GenericPredictor, list[int]]:
    """Return the predictor, and the sorted indices of the features that it reads."""
    column_layouts = np.zeros(len(columns), COLUMN_LAYOUT_DTYPE)
    column_layouts["is_float"] = [column.type.is_float for column in columns]
    column_layouts["is_categorical"] = [column.type.is_categorical for column in columns]
    splits, links, roots = compile_tree_splits(trees, column_layouts["is_categorical"])
    leaf_models = chain.from_iterable(
        repeat(None, len(tree)) if tree.leaf_models is None else tree.leaf_models for tree in trees
    )
    leaves = compile_leaves(np.concatenate([tree.value for tree in trees]), leaf_models)
    used_features = np.unique(np.concatenate([splits.tests.features, leaves.features]))
    column_layouts["key_offset"][used_features] = np.arange(len(used_features))
    first_outputs = np.array([tree.first_output for tree in trees])
    predictor = GenericPredictor(splits, links, leaves, roots, first_outputs, column_layouts)
    return predictor, used_features.tolist()


@kernel
def _add_leaf_values(
    splits: CompiledSplits,
    links: ChildLinks,
    leaves: CompiledLeaves,
    roots: Array,
    first_outputs: Array,
    split_row_keys: RowKeys,
    leaf_row_keys: RowKeys,
    buffer: Array,
    row_leaves: Array,
    fractions: Array,
    outputs: Array,
) -> None:
    """Add each tree's prediction for each row to `outputs`.

    roots, first_outputs : int64 (n_trees,), in.
    buffer, row_leaves, fractions : from `GenericPredictor._allocate_buffers`, overwritten.
    outputs : float64 (n_outputs, n_rows), in and out.
    """
    for tree in range(len(roots)):
        for row in range(outputs.shape[1]):
            n_leaves = find_leaves(
                splits, links, roots[tree], split_row_keys, row, buffer, 0, row_leaves, fractions
            )
            for index in range(n_leaves):
                evaluate_leaf(leaves, row_leaves[index], leaf_row_keys, row, buffer)
                for output in range(leaves.values.shape[1]):
                    outputs[first_outputs[tree] + output, row] += fractions[index] * buffer[output]


@kernel
def _accumulate_by_leaf(
    splits: CompiledSplits,
    links: ChildLinks,
    roots: Array,
    row_keys: RowKeys,
    buffer: Array,
    row_leaves: Array,
    fractions: Array,
    sum_indices: Array,
    values: Array,
    leaf_sums: Array,
) -> None:
    """Add each row's values to the sums of the leaves that it reaches.

    roots : int64 (n_trees,), in.
    buffer, row_leaves, fractions : from `GenericPredictor._allocate_buffers`, overwritten.
    sum_indices : int64 (n_rows, n_values), in. The column of `leaf_sums` for each value.
    values : float64 (n_rows, n_values), in.
    leaf_sums : float64 (n_nodes, n_sums), in and out.
    """
    for root in roots:
        for row in range(len(values)):
            n_leaves = find_leaves(splits, links, root, row_keys, row, buffer, 0, row_leaves, fractions)
            for index in range(n_leaves):
                for column in range(values.shape[1]):
                    contribution = fractions[index] * values[row, column]
                    leaf_sums[row_leaves[index], sum_indices[row, column]] += contribution

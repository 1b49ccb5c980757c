"""Conversion of trees to ONNX's TreeEnsemble operator.

That operator has binary splits on one column, and one number per leaf. Other trees are expressed through it:

- If leaves have several outputs or a model, the operator returns the leaf's index, and ordinary operators
  look up or compute the outputs.
- If a split has a chain of tests (a rule, a linear test or surrogates), an earlier TreeEnsemble computes the
  branch for every row. That is appended to the matrix as a column, which the split then tests.
- If splits divide rows fractionally, the rows' fractions are propagated one depth at a time.
"""

from collections.abc import Sequence

import numpy as np

from dasktree.export.binary_trees import (
    BinaryTreeBuilder,
    MultiwayTest,
    NodeRef,
    has_fractional_splits,
    make_export_error,
)
from dasktree.export.onnx_equations import EquationConverter
from dasktree.export.onnx_graph import FORMAT_NAME, INT64, GraphBuilder, Tensor
from dasktree.model.node_types import ALL_BRANCHES, LinearLeaf, LinearTest, SplineLeaf, has_extra_tests
from dasktree.model.predictors.compiled_splits import CompiledSplits, compute_branch_fractions
from dasktree.model.predictors.compiled_tests import UNDECIDED, expand_test
from dasktree.model.schema import Column
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6  # Node modes of TreeEnsemble.
_SENTINEL_CATEGORY = -1
"""No row has this category. It is added to every category set, because onnxruntime would otherwise merge two
sets whose subtrees differ only in the branch for NaN."""


def is_native_tree(tree: Tree) -> bool:
    """Return whether a single TreeEnsemble operator can represent `tree`."""
    return (
        tree.leaf_models is None
        and not has_extra_tests(tree.split_info)
        and not has_fractional_splits(tree)
        and tree.value.shape[1] == 1
    )


class TreeConverter:
    """Adds nodes to `graph` that evaluate trees on `matrix`, which has a column for each of `columns`."""

    def __init__(self, graph: GraphBuilder, matrix: Tensor, columns: Sequence[Column]) -> None:
        self._graph, self._matrix, self._columns = graph, matrix, columns
        self._builder = BinaryTreeBuilder(columns, FORMAT_NAME)
        self._equations = EquationConverter(graph, matrix, columns)

    def convert_native_trees(self, trees: Sequence[Tree], n_outputs: int) -> Tensor:
        """Return the sum of `trees`, of shape (n_rows, 1, n_outputs). All must satisfy `is_native_tree`."""
        builder, roots, leaf_values, leaf_outputs = self._builder, [], [], []
        for tree in trees:
            first_leaf = len(builder.leaf_payloads)
            tests = MultiwayTest.from_compiled_tests(builder.compile_tree_splits(tree).tests)
            root, values = builder.add_tree(tree, tests)
            roots.append(root)
            leaf_values.append(values[builder.leaf_payloads[first_leaf:], 0])
            leaf_outputs += [int(tree.first_output)] * len(leaf_values[-1])
        sums = self._emit_tree_ensemble(
            self._matrix, roots, np.concatenate(leaf_values), leaf_outputs, n_outputs
        )
        return self._graph.add_node("Unsqueeze", sums, [1])

    def convert_tree(self, tree: Tree) -> Tensor:
        """Return the outputs of any one tree, of shape (n_rows, 1, n_outputs)."""
        leaf_models = [] if tree.leaf_models is None else tree.leaf_models.tolist()
        if len(leaf_models) == 1 and isinstance(leaf_models[0], SplineLeaf):
            return self._equations.convert_spline(leaf_models[0])
        if any(isinstance(leaf_model, SplineLeaf) for leaf_model in leaf_models):
            raise make_export_error(FORMAT_NAME, "it combines splits with spline leaves")
        if has_fractional_splits(tree):
            if any(leaf_models):
                raise make_export_error(FORMAT_NAME, "it combines fractional rows with leaf models")
            return self._convert_fractional_tree(tree)
        value_indices, values = self._find_leaves(tree)
        linear_leaves = {node: leaf for node, leaf in enumerate(leaf_models) if isinstance(leaf, LinearLeaf)}
        if linear_leaves:
            return self._equations.convert_linear_leaves(linear_leaves, values, value_indices)
        return self._graph.add_node("Gather", values, value_indices)

    def _find_leaves(self, tree: Tree) -> tuple[Tensor, Array]:
        """Return each row's index, int64 (n_rows, 1), into a table of leaf values, and that table."""
        splits, matrix = self._builder.compile_tree_splits(tree), self._matrix
        n_children = tree.n_children[tree.n_children > 0]
        tests = MultiwayTest.from_compiled_tests(splits.tests)[: len(n_children)]
        if has_extra_tests(tree.split_info):
            chained_splits = np.flatnonzero(splits.tests.records["next"][splits.first_test] >= 0)
            branch_columns = self._compute_branches(tree, splits, chained_splits)
            matrix = self._graph.add_node("Concat", matrix, branch_columns, axis=1)
            for feature, split in enumerate(chained_splits.tolist(), len(self._columns)):
                tests[split] = MultiwayTest.from_branch_column(feature, range(n_children[split]))
        root, values = self._builder.add_tree(tree, tests)
        payloads = np.array(self._builder.leaf_payloads, float)
        value_indices = self._emit_tree_ensemble(matrix, [root], payloads, [0] * len(payloads), n_outputs=1)
        return self._graph.add_node("Cast", value_indices, to=INT64), values

    def _compute_branches(self, tree: Tree, splits: CompiledSplits, split_indices: Array) -> Tensor:
        """Return the branch, or ALL_BRANCHES, that each row would take at each of `split_indices`.

        The result has shape (n_rows, len(split_indices)). Each split's chain of tests becomes one binary
        tree, in which a test that cannot decide leads to the next, and the last to the split's missing
        branch.
        """
        builder, matrix, records = self._builder, self._matrix, splits.tests.records
        tests = MultiwayTest.from_compiled_tests(splits.tests)
        if linear_tests := _collect_linear_tests(tree):
            # Append each linear test's branch to the matrix, and replace its placeholder in `tests`.
            linear_branches = self._equations.convert_linear_tests(linear_tests)
            matrix = self._graph.add_node("Concat", matrix, linear_branches, axis=1)
            for linear_index, test_index in enumerate(np.flatnonzero(records["feature"] < 0).tolist()):
                branches = np.unique(linear_tests[linear_index].branches).astype(int).tolist()
                tests[test_index] = MultiwayTest.from_branch_column(
                    len(self._columns) + linear_index, branches
                )

        next_test, roots, leaf_outputs = records["next"].tolist(), [], list[int]()
        for output, split in enumerate(split_indices):
            chain = [splits.first_test[split]]
            while next_test[chain[-1]] >= 0:
                chain.append(next_test[chain[-1]])
            node = builder.add_leaf(splits.missing_branch[split])
            for test_index in reversed(chain):
                node = self._add_test_with_fallback(tests[test_index], fallback=node)
            roots.append(builder.ensure_root_split(node))
            leaf_outputs += [output] * (len(builder.leaf_payloads) - len(leaf_outputs))
        leaf_branches = np.array(builder.leaf_payloads, float)
        return self._emit_tree_ensemble(matrix, roots, leaf_branches, leaf_outputs, n_outputs=len(roots))

    def _add_test_with_fallback(self, test: MultiwayTest, fallback: NodeRef) -> NodeRef:
        """Add a test whose leaves hold its branch indices, and which continues at `fallback` if undecided."""
        builder = self._builder
        return builder.add_test(
            test, lambda branch: fallback if branch == UNDECIDED else builder.add_leaf(branch)
        )

    def _convert_fractional_tree(self, tree: Tree) -> Tensor:
        """Return the sum of the leaves' values, each weighted by the fraction of the row that reaches it."""
        op, is_split, parent = self._graph.add_node, tree.n_children > 0, tree.parent
        splits = self._builder.compile_tree_splits(tree)
        row_branches = self._compute_branches(tree, splits, np.arange(np.count_nonzero(is_split)))
        split_index = is_split.cumsum() - 1
        branch_index = (np.arange(len(tree)) - tree.first_child[parent]).astype(float)
        branch_fraction = np.append(1.0, compute_branch_fractions(tree.n_children[is_split], tree.weight[1:]))
        leaf_values = tree.value * ~is_split[:, None]

        # `fractions` has shape (n_rows, number of nodes at the current depth).
        parent_fractions: Tensor | None = None
        outputs: Tensor | None = None
        first_parent = 0
        for nodes in tree.depth_slices:
            branches = op("Gather", row_branches, split_index[parent[nodes]], axis=1)
            if_divided = op("Where", op("Equal", branches, float(ALL_BRANCHES)), branch_fraction[nodes], 0.0)
            fractions = op("Where", op("Equal", branches, branch_index[nodes]), 1.0, if_divided)
            if parent_fractions:
                fractions = op(
                    "Mul", op("Gather", parent_fractions, parent[nodes] - first_parent, axis=1), fractions
                )
            depth_outputs = op("MatMul", fractions, leaf_values[nodes])
            outputs = op("Add", outputs, depth_outputs) if outputs else depth_outputs
            parent_fractions, first_parent = fractions, nodes.start
        return op("Unsqueeze", outputs, [1])

    def _emit_tree_ensemble(
        self,
        matrix: Tensor,
        roots: list[NodeRef],
        leaf_values: Array,
        leaf_outputs: list[int],
        n_outputs: int,
    ) -> Tensor:
        """Add a TreeEnsemble for the builder's trees, and clear the builder.

        Leaf i adds `leaf_values[i]` to the column `leaf_outputs[i]` of the (n_rows, n_outputs) result.
        """
        splits = self._builder.build_splits()
        self._builder.clear()
        modes = [_BRANCH_LEQ if categories is None else _BRANCH_MEMBER for categories in splits.categories]
        membership_values = []  # All category sets, each terminated by NaN.
        for categories in splits.categories:
            if categories is not None:
                membership_values += [*categories, _SENTINEL_CATEGORY, np.nan]
        optional_attributes = {"membership_values": np.array(membership_values)} if membership_values else {}
        return self._graph.add_node(
            "TreeEnsemble",
            matrix,
            n_targets=n_outputs,
            tree_roots=roots,
            nodes_featureids=splits.feature.tolist(),
            nodes_modes=np.array(modes, np.uint8),
            nodes_splits=splits.threshold,
            nodes_missing_value_tracks_true=splits.missing_goes_left.astype(int).tolist(),
            # Decode each NodeRef into a leaf flag and a nonnegative index.
            nodes_trueleafs=(splits.left < 0).astype(int).tolist(),
            nodes_truenodeids=np.maximum(splits.left, ~splits.left).tolist(),
            nodes_falseleafs=(splits.right < 0).astype(int).tolist(),
            nodes_falsenodeids=np.maximum(splits.right, ~splits.right).tolist(),
            leaf_targetids=leaf_outputs,
            leaf_weights=leaf_values,
            **optional_attributes,
        )


def _collect_linear_tests(tree: Tree) -> list[LinearTest]:
    """Return the tree's primary and surrogate linear tests, in the order of their compiled records."""
    linear_tests = []
    for info in filter(None, [] if tree.split_info is None else tree.split_info[tree.n_children > 0]):
        for test in filter(None, [info.primary_test, *(surrogate.test for surrogate in info.surrogates)]):
            linear_tests += [part for part in expand_test(test) if isinstance(part, LinearTest)]
    return linear_tests

"""Exact path-dependent TreeSHAP, in time proportional to n_rows * n_nodes * depth / 2.

Consider the path from the root to one leaf. For each input column, the path's splits on that column let a
fraction of the row through: `one_fraction` if the column is in the coalition (usually 0 or 1), and
`zero_fraction`, the fraction of the cover (the training weight), if it is not. Define the column's blend as

    blend(t) = t * one_fraction + (1 - t) * zero_fraction.

The leaf's contribution to the column's SHAP value is then

    leaf_value * (one_fraction - zero_fraction) * integral from 0 to 1 of the other columns' blends' product.

The integrand is a polynomial whose degree is less than the number of columns on the path, so Gauss-Legendre
quadrature with half as many points is exact. Its sums over subtrees give the contributions of all branches in
a single depth-first traversal (after Yu et al., 2022). Rows are processed in batches, in the innermost loops,
so that those loops vectorize.
"""

from typing import NamedTuple

import numpy as np

from dasktree.model.node_types import ALL_BRANCHES
from dasktree.model.predictors.compiled_splits import CompiledSplits, select_branch
from dasktree.model.predictors.compiled_tests import RowKeys
from dasktree.model.predictors.generic import GenericPredictor
from dasktree.model.sort_keys import MISSING_KEY
from dasktree.utils.jit import inlined, kernel, signed
from dasktree.utils.typing import Array

_MIN_ZERO_FRACTION = 1e-100  # For a branch without training rows, so that no blend is zero.
_MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 128
_TARGET_WORKSPACE_SIZE = 2**18  # The number of elements in `_PathStack.sums`.


class _PathStack(NamedTuple):
    """The traversal's state for each edge from the root to the current node.

    The first axis of every array is the depth of the edge's child. Entry 0 is a sentinel for the root, whose
    fractions, blends and products are all 1.
    """

    split: Array
    """int64 (n_depths,): the split at which the edge starts."""
    child: Array
    """int64 (n_depths,): the edge's index among the children of all splits."""
    previous_depth: Array
    """int64 (n_depths,): the depth of the closest edge above that tests the same input column, or 0."""
    zero_fraction: Array
    """float64 (n_depths,): the product over this edge and the edges above that test the same column."""
    one_fraction: Array
    """float64 (n_depths, batch_size): likewise."""
    row_branches: Array
    """int64 (n_depths, batch_size): the branch that each row takes at `split`, or ALL_BRANCHES."""
    inverse_blends: Array
    """float64 (n_depths, n_points, batch_size): 1 / blend(t) of the edge's column at each point t."""
    products: Array
    """float64 (n_depths, n_points, batch_size): the product of the blends of all columns so far."""
    sums: Array
    """float64 (n_depths, n_outputs, n_points, batch_size): the sum, over the leaves below the edge that have
    been visited, of the leaf's value times its `products`."""


def add_tree_shap(
    predictor: GenericPredictor,
    *,
    upper_bounds: Array,
    split_inputs: Array,
    tree_depths: Array,
    n_used_inputs: int,
    keys: Array,
    shap_values: Array,
) -> None:
    """Add the SHAP values of all trees of `predictor` to `shap_values`.

    The predictor's branch fractions must be fractions of the training cover. `keys` holds the rows' sort
    keys, as from `Ensemble.compute_keys`, and `n_used_inputs` is the number of input columns that the trees
    read. `_add_shap_values` describes the other arrays.
    """
    n_points_by_tree = (np.minimum(tree_depths, n_used_inputs) + 1) // 2
    max_points = max(int(n_points_by_tree.max()), 1)
    quadratures = np.zeros((max_points + 1, 2, max_points))
    for n_points in set(n_points_by_tree.tolist()) - {0}:
        points, weights = np.polynomial.legendre.leggauss(n_points)
        quadratures[n_points, :, :n_points] = (points + 1) / 2, weights / 2  # Map [-1, 1] to [0, 1].

    n_depths, n_outputs = int(tree_depths.max()) + 1, predictor.leaves.values.shape[1]
    batch_size = _TARGET_WORKSPACE_SIZE // (n_depths * n_outputs * max_points)
    batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    path = _PathStack(
        split=np.zeros(n_depths, np.int64),
        child=np.zeros(n_depths, np.int64),
        previous_depth=np.zeros(n_depths, np.int64),
        zero_fraction=np.ones(n_depths),
        one_fraction=np.ones((n_depths, batch_size)),
        row_branches=np.zeros((n_depths, batch_size), np.int64),
        inverse_blends=np.ones((n_depths, max_points, batch_size)),
        products=np.ones((n_depths, max_points, batch_size)),
        sums=np.zeros((n_depths, n_outputs, max_points, batch_size)),
    )
    _add_shap_values(
        predictor.splits,
        predictor.links.next_node,
        predictor.links.branch_fractions,
        predictor.roots,
        predictor.first_outputs,
        predictor.leaves.values,
        upper_bounds,
        split_inputs,
        n_points_by_tree,
        quadratures,
        predictor.make_row_keys(keys),
        np.empty(predictor.splits.tests.buffer_size),
        path,
        shap_values,
    )


@kernel
def _add_shap_values(
    splits: CompiledSplits,
    next_node: Array,
    cover_fractions: Array,
    roots: Array,
    first_outputs: Array,
    leaf_values: Array,
    upper_bounds: Array,
    split_inputs: Array,
    n_points: Array,
    quadratures: Array,
    row_keys: RowKeys,
    buffer: Array,
    path: _PathStack,
    shap_values: Array,
) -> None:
    """Traverse each tree depth first for each batch of rows, and accumulate the SHAP values.

    A node is encoded as a split's index if it is nonnegative, and otherwise as ~leaf_index.

    next_node : int64 (n_children,), in. The node of each child of every split.
    cover_fractions : float64 (n_children,), in. Each child's fraction of its parent's training cover.
    roots : int64 (n_trees,), in. Each tree's root node.
    first_outputs : int64 (n_trees,), in. The model output that the tree's first leaf value adds to.
    leaf_values : float64 (n_leaves, n_tree_outputs), in.
    upper_bounds : int64 (n_children,), in. The largest sort key that each child accepts.
    split_inputs : int64 (at least n_splits,), in. The input column that each split reads.
    n_points : int64 (n_trees,), in. The number of quadrature points for each tree.
    quadratures : float64 (max_points + 1, 2, max_points), in. Entry n holds n points and their weights.
    buffer : float64 (splits.tests.buffer_size,), overwritten. So is `path`, below depth 0.
    shap_values : float64 (n_inputs, n_outputs, n_rows), in and out.
    """
    first_child = splits.first_child
    for start in range(0, shap_values.shape[2], path.one_fraction.shape[1]):
        n_rows = min(path.one_fraction.shape[1], shap_values.shape[2] - start)
        for tree in range(len(roots)):
            points, weights = quadratures[n_points[tree], 0, : n_points[tree]], quadratures[n_points[tree], 1]
            depth, node = 0, roots[tree]
            while node >= 0:
                # Push the split `node`, starting at its first child.
                depth += 1
                path.split[depth], path.child[depth], previous_depth = node, first_child[node], depth - 1
                while previous_depth and split_inputs[path.split[previous_depth]] != split_inputs[node]:
                    previous_depth -= 1
                path.previous_depth[depth] = previous_depth
                _find_branches(
                    splits, node, upper_bounds, row_keys, start, buffer, path.row_branches[depth, :n_rows]
                )
                # Visit leaves and pop finished splits until the next split is found or the tree ends.
                node = -1
                while depth and node < 0:
                    split, child = path.split[depth], path.child[depth]
                    if child == first_child[split + 1]:
                        depth -= 1
                    else:
                        node = next_node[child]
                        _enter_edge(
                            path, depth, child - first_child[split], cover_fractions[child], points, n_rows
                        )
                        _initialize_sums(
                            path, depth, leaf_values[~node if node < 0 else 0], node < 0, len(points), n_rows
                        )
                    if depth and node < 0:
                        column_values = shap_values[split_inputs[path.split[depth]]]
                        _leave_edge(
                            path,
                            depth,
                            weights[: len(points)],
                            first_outputs[tree],
                            start,
                            n_rows,
                            column_values,
                        )
                        path.child[depth] += 1


@inlined
def _find_branches(
    splits: CompiledSplits,
    split: int,
    upper_bounds: Array,
    row_keys: RowKeys,
    start: int,
    buffer: Array,
    row_branches: Array,
) -> None:
    """Write the branch that each row from `start` on takes at `split` to `row_branches`, int64 (n_rows,)."""
    test, first_child = splits.tests.records[split], splits.first_child[split]
    layout = row_keys.column_layouts[test["feature"]]
    has_single_test = splits.first_test[split] == split and test["next"] < 0
    if has_single_test and splits.first_child[split + 1] - first_child == 2 and not layout["is_categorical"]:
        # The common case of a binary threshold split has a separate loop, which vectorizes.
        keys = row_keys.keys[layout["key_offset"] + start :]
        threshold = upper_bounds[first_child]
        missing_branch = splits.missing_branch[split]
        for row in range(len(row_branches)):
            row_branches[row] = missing_branch if keys[row] == MISSING_KEY else signed(keys[row] > threshold)
    else:
        for row in range(len(row_branches)):
            row_branches[row] = select_branch(splits, split, row_keys, start + row, buffer)


@inlined
def _enter_edge(
    path: _PathStack, depth: int, branch: int, cover_fraction: float, points: Array, n_rows: int
) -> None:
    """Write the fractions, inverse blends and products at `depth`, for the edge to the child `branch`."""
    previous_depth = path.previous_depth[depth]
    zero_fraction = max(path.zero_fraction[previous_depth] * cover_fraction, _MIN_ZERO_FRACTION)
    path.zero_fraction[depth] = zero_fraction
    one_fraction, previous_one_fraction = path.one_fraction[depth], path.one_fraction[previous_depth]
    row_branches = path.row_branches[depth]
    for row in range(n_rows):
        one_fraction[row] = previous_one_fraction[row] * (
            cover_fraction if row_branches[row] == ALL_BRANCHES else 1.0 * (row_branches[row] == branch)
        )
    for point in range(len(points)):
        inverse, previous_inverse = (
            path.inverse_blends[depth, point],
            path.inverse_blends[previous_depth, point],
        )
        product, parent_product = path.products[depth, point], path.products[depth - 1, point]
        t = points[point]
        for row in range(n_rows):
            # The column's new blend replaces its previous one in the product.
            blend = t * one_fraction[row] + (1 - t) * zero_fraction
            inverse[row], product[row] = 1 / blend, parent_product[row] * (blend * previous_inverse[row])


@inlined
def _initialize_sums(
    path: _PathStack, depth: int, leaf_value: Array, is_leaf: bool, n_points: int, n_rows: int
) -> None:
    """Set `path.sums[depth]` to the term of a leaf, or to zero for a split, whose leaves are added later."""
    for output in range(len(leaf_value)):
        value = leaf_value[output] if is_leaf else 0.0
        for point in range(n_points):
            sums, product = path.sums[depth, output, point], path.products[depth, point]
            for row in range(n_rows):
                sums[row] = value * product[row]


@inlined
def _leave_edge(
    path: _PathStack,
    depth: int,
    weights: Array,
    first_output: int,
    start: int,
    n_rows: int,
    column_values: Array,
) -> None:
    """Add the contribution of the finished subtree at `depth` to its column, and its sums to the parent's.

    If an edge above tests the same column, it will later add a contribution for these leaves too, computed
    from fractions that this edge has superseded. That amount is subtracted here in advance.

    weights : float64 (n_points,), in. The quadrature weights.
    column_values : float64 (n_outputs, all rows), in and out. The SHAP values of the edge's input column.
    """
    previous_depth = path.previous_depth[depth]
    one_fraction, zero_fraction = path.one_fraction[depth], path.zero_fraction[depth]
    previous_one, previous_zero = path.one_fraction[previous_depth], path.zero_fraction[previous_depth]
    for output in range(path.sums.shape[1]):
        shap_values = column_values[first_output + output, start:]
        for point in range(len(weights)):
            inverse, previous_inverse = (
                path.inverse_blends[depth, point],
                path.inverse_blends[previous_depth, point],
            )
            sums = path.sums[depth, output, point]
            parent_sums = path.sums[depth - 1, output, point]
            weight = weights[point]
            for row in range(n_rows):
                factor = (one_fraction[row] - zero_fraction) * inverse[row]
                previous_factor = (previous_one[row] - previous_zero) * previous_inverse[row]
                shap_values[row] += weight * sums[row] * (factor - previous_factor)
                parent_sums[row] += sums[row]

"""Cost-complexity pruning (Breiman et al. 1984).

For a complexity parameter alpha, the optimal subtree minimizes risk + alpha * n_leaves, where the risk is the
total training loss. These subtrees are nested, so one number per node describes all of them: the alpha from
which its split is pruned. This module computes that pruning path, and selects a subtree from it by
cross-validation. It needs no pass over the data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dasktree.model.tree import Tree
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

PRUNING_TOLERANCE = 1e-9
"""Alphas or losses whose relative difference is below this value are treated as equal."""
_ROUNDING_TOLERANCE = 1e-12  # The relative rounding error of a risk or a standard error.


class PruningPath(NamedTuple):
    """The nested sequence of a tree's optimal subtrees."""

    tree: Tree
    risks: Array
    """Each node's risk as a leaf."""
    alphas: Array
    """The smallest alpha at which each node is a leaf or has been removed. It is -inf for the leaves."""

    def get_split_mask(self, alpha: float) -> Array:
        """Return which nodes keep their split in the optimal subtree for `alpha`."""
        return self.alphas > alpha * (1 + PRUNING_TOLERANCE)

    def sum_over_leaves(self, node_values: Array, alphas: Array) -> Array:
        """Return, for each of `alphas`, the sum of `node_values` over the leaves of its optimal subtree."""
        order = self.alphas.argsort(kind="stable")
        # Accumulate from the leaves upward. An outlier can make the root's value so large that subtracting
        # from it would cancel all the other values.
        increases = np.append(0, self._subtract_children(node_values)[order].cumsum())
        n_pruned = self.alphas[order].searchsorted(alphas * (1 + PRUNING_TOLERANCE), side="right")
        return node_values[self.tree.n_children == 0].sum() + increases[n_pruned]

    def list_breakpoints(self, min_alpha: float) -> Array:
        """Return the smallest alpha of each optimal subtree, in descending order, ending at `min_alpha`."""
        alphas = np.append(np.sort(self.alphas[self.get_split_mask(min_alpha)])[::-1], min_alpha)
        return alphas[np.append(True, alphas[:-1] > alphas[1:] * (1 + PRUNING_TOLERANCE))]

    def list_collapses(self) -> tuple[Array, Array]:
        """Return the alpha and the total leaf risk for the full tree, and after each branch is collapsed.

        As in scikit-learn, branches that collapse at the same alpha get separate entries.
        """
        tree, parent = self.tree, self.tree.parent
        collapses_before_parent = np.append(
            True, self.alphas[1:] * (1 + PRUNING_TOLERANCE) < self.alphas[parent[1:]]
        )
        is_branch_root = (tree.n_children > 0) & collapses_before_parent
        branch_root = np.arange(len(tree))  # The node whose collapse also removes each node's split.
        for nodes in tree.depth_slices:
            branch_root[nodes] = np.where(
                is_branch_root[nodes], branch_root[nodes], branch_root[parent[nodes]]
            )
        collapse_order = np.flatnonzero(is_branch_root)[self.alphas[is_branch_root].argsort(kind="stable")]
        increases = np.bincount(branch_root, self._subtract_children(self.risks), len(tree))[collapse_order]
        full_tree_risk = self.risks[tree.n_children == 0].sum()
        alphas = np.append(0.0, self.alphas[collapse_order].clip(min=0))
        return alphas, np.append(full_tree_risk, increases).cumsum()

    def _subtract_children(self, node_values: Array) -> Array:
        """Return each internal node's value minus the sum of its children's values, and 0 for a leaf."""
        tree = self.tree
        child_totals = np.bincount(tree.parent[1:], node_values[1:], len(tree))
        return (node_values - child_totals) * (tree.n_children > 0)


def compute_pruning_path(tree: Tree, risks: Array) -> PruningPath:
    """Compute the exact pruning path, which weakest-link pruning would produce."""
    alphas, stack = np.full(len(tree), -np.inf), np.empty(len(tree), np.int64)
    _compute_alphas(tree.first_child, tree.n_children, np.array(risks), stack, alphas)
    return make_nested_path(tree, risks, alphas)


def make_nested_path(tree: Tree, risks: Array, alphas: Array) -> PruningPath:
    """Build a path from per-node `alphas`, which are capped in place so that none exceeds its parent's."""
    alphas[np.abs(alphas) <= _ROUNDING_TOLERANCE * risks] = 0.0
    parent = tree.parent
    for nodes in tree.depth_slices:
        alphas[nodes] = np.minimum(alphas[nodes], alphas[parent[nodes]])
    return PruningPath(tree, risks, alphas)


@kernel
def _compute_alphas(first_child: Array, n_children: Array, risks: Array, stack: Array, alphas: Array) -> None:
    """Compute, bottom-up, the alpha at which each node's split stops being optimal within its subtree.

    That alpha is the risk that the subtree saves per additional leaf. Removing the descendant splits with a
    lower alpha raises it, so it is recomputed until it stops increasing.

    first_child, n_children : int64 (n_nodes,), in. Children have higher indices than their parents.
    risks : float64 (n_nodes,), in.
    stack : int64 (n_nodes,), overwritten.
    alphas : float64 (n_nodes,), in and out. It must be filled with -inf, which the leaves keep.
    """
    for node in range(len(risks) - 1, -1, -1):
        while n_children[node]:
            stack[0], stack_size, subtree_risk, n_leaves = node, 1, 0.0, 0
            while stack_size:
                stack_size -= 1
                current = stack[stack_size]
                if current == node or alphas[current] > alphas[node]:
                    for child in range(first_child[current], first_child[current] + n_children[current]):
                        stack[stack_size], stack_size = child, stack_size + 1
                else:
                    subtree_risk, n_leaves = subtree_risk + risks[current], n_leaves + 1
            alpha = (risks[node] - subtree_risk) / (n_leaves - 1)
            if not alpha > alphas[node]:
                break
            alphas[node] = alpha


class FoldPath(NamedTuple):
    """The pruning path of a tree that was grown without one fold, and each node's loss on that fold."""

    path: PruningPath
    training_fraction: float
    """The fraction of the total weight that the tree was grown on. Alphas are scaled by it."""
    losses: Array
    squared_losses: Array


def cross_validate_path(alphas: Array, folds: Sequence[FoldPath], total_weight: float) -> tuple[Array, Array]:
    """Return the total held-out loss of the subtree at each breakpoint in `alphas`, and its standard error.

    A subtree is optimal over an interval of alphas, and the folds are evaluated at its geometric mean. The
    first interval is unbounded, and ten times its lower end represents it.
    """
    midpoints = np.append(10 * alphas[0], np.sqrt(alphas[1:]) * np.sqrt(alphas[:-1]))
    fold_losses, fold_squares = [], []
    for fold in folds:
        fold_alphas = midpoints * fold.training_fraction
        fold_losses.append(fold.path.sum_over_leaves(fold.losses, fold_alphas))
        fold_squares.append(fold.path.sum_over_leaves(fold.squared_losses, fold_alphas))
    losses, sum_squares = np.sum(fold_losses, axis=0), np.sum(fold_squares, axis=0)
    return losses, np.sqrt(np.maximum(sum_squares - losses * (losses / total_weight), 0))


def select_by_standard_error(losses: Array, standard_errors: Array, se_rule: float) -> int:
    """Return the index of the first (smallest) subtree within `se_rule` standard errors of the best loss."""
    tolerance = PRUNING_TOLERANCE * abs(losses.min()) + _ROUNDING_TOLERANCE * standard_errors.min()
    best = (losses <= losses.min() + tolerance).argmax()
    return int((losses <= losses[best] + se_rule * standard_errors[best] + tolerance).argmax())

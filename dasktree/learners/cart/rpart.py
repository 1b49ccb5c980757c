"""The ways in which CART follows R's rpart package instead of scikit-learn.

`max_surrogates` and `cp` are rpart's parameters. Setting them also selects rpart's conventions, so that the
trees and cp tables equal rpart's. `RpartCompatibility.from_parameters` decides which conventions apply.

A node's *risk* is the total loss of its rows as a leaf. Its *alpha* is the cost per leaf from which
cost-complexity pruning removes its split, and `cp` is an alpha relative to the root's risk.
"""

from typing import NamedTuple

import numpy as np

from dasktree.engine.criteria import CategoricalSplitOptions
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.grower import GrownTree
from dasktree.learners.cart.surrogates import is_left_mean_higher
from dasktree.learners.pruning.cost_complexity import PRUNING_TOLERANCE, PruningPath, make_nested_path
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.node_batch import NodeBatch
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

# Two categories have only one split, so this limit disables the exhaustive search.
_ALWAYS_SORT_CATEGORIES = CategoricalSplitOptions(max_exhaustive_categories=2, sorts_ties_by_code=True)


class RpartCompatibility(NamedTuple):
    """Which of rpart's conventions a fit follows. By default it follows none."""

    skips_missing: bool = False
    """Score a feature only on its non-missing values, instead of finding the best side for missing ones."""
    categorical_options: CategoricalSplitOptions = CategoricalSplitOptions()
    """For regression or two classes, rpart tries only prefixes of the categories sorted by mean target.

    The result differs from that of trying all subsets when the best subset is too small for a leaf.
    """
    requires_positive_gain: bool = False
    """Reject a split with zero gain, which scikit-learn makes in any impure node."""
    uses_exclusive_thresholds: bool = False
    """Test `x < midpoint` instead of `x <= midpoint`."""
    estimates_pruning_path: bool = False
    """Use `estimate_pruning_path` instead of exact weakest-link pruning."""

    @classmethod
    def from_parameters(
        cls, max_surrogates: int | None, cp: float | None, n_outputs: int
    ) -> RpartCompatibility:
        """Derive the conventions. `n_outputs` is the number of classes, or 1 for regression."""
        splits_like_rpart = max_surrogates is not None  # This includes max_surrogates=0.
        sorts_categories = splits_like_rpart and n_outputs <= 2
        return cls(
            skips_missing=splits_like_rpart,
            categorical_options=_ALWAYS_SORT_CATEGORIES if sorts_categories else CategoricalSplitOptions(),
            requires_positive_gain=splits_like_rpart,
            uses_exclusive_thresholds=splits_like_rpart,
            estimates_pruning_path=splits_like_rpart or cp is not None,
        )


def compute_gain_tolerances(batch: NodeBatch) -> Array:
    """Return, for each node, the largest gain that rounding can produce when the true gain is zero."""
    # In regression, the column SUM holds the target sum, so the bound is relative to weight * mean ** 2.
    sums, weights = batch.nodes.sums[:, SUM], batch.nodes.sums[:, WEIGHT]
    return 2.0**-48 * weights if batch.is_classification else 2.0**-96 * sums * safe_divide(sums, weights)


def estimate_pruning_path(grown: GrownTree, risks: Array, min_alpha: float) -> PruningPath:
    """Compute rpart's approximation to the pruning path of a binary tree, for alphas above `min_alpha`.

    rpart estimates each node's alpha in a single depth-first traversal. The result depends on the order of
    the children, and rpart visits the child with the lower mean target (or mean class index) first.
    """
    tree = grown.tree
    visits_right_first = tree.n_children > 0
    # In breadth-first order, the left children have the odd indices, and the right children the even ones.
    visits_right_first[visits_right_first.nonzero()] = is_left_mean_higher(
        grown.node_sums[1::2], grown.node_sums[2::2]
    )
    children = tree.first_child[:, None] + np.column_stack([visits_right_first, ~visits_right_first])
    children[tree.n_children == 0] = -1
    alphas, max_alphas = np.full(len(tree), -np.inf), np.array(risks)
    risk_reductions, n_splits = np.zeros((2, len(tree)))
    _estimate_alphas(
        tree.parent,
        children,
        np.array(risks),
        float(min_alpha),
        max_alphas,
        risk_reductions,
        n_splits,
        alphas,
    )
    return make_nested_path(tree, risks, alphas)


@kernel
def _estimate_alphas(
    parent: Array,
    children: Array,
    risks: Array,
    min_alpha: float,
    max_alphas: Array,
    risk_reductions: Array,
    n_splits: Array,
    alphas: Array,
) -> None:
    """Estimate each node's alpha depth-first, skipping subtrees whose alphas cannot exceed `min_alpha`.

    parent : int64 (n_nodes,), in. -1 for the root.
    children : int64 (n_nodes, 2), in. The children in visiting order, or -1 for a leaf.
    risks : float64 (n_nodes,), in.
    max_alphas : float64 (n_nodes,), in and out. An upper bound on each node's alpha, which starts as its risk
        and decreases by `min_alpha` with each depth.
    risk_reductions, n_splits : float64 (n_nodes,), out, zero on entry. The risk that each node's pruned
        subtree saves, and its number of splits.
    alphas : float64 (n_nodes,), out, -inf on entry.
    """
    node, previous = 0, -1
    while node >= 0:
        first, second, next_node = children[node, 0], children[node, 1], parent[node]
        if previous == parent[node]:  # Entering the node.
            if first >= 0 and max_alphas[node] > min_alpha * (1 + PRUNING_TOLERANCE):
                max_alphas[first], next_node = min(max_alphas[node] - min_alpha, risks[first]), first
        elif previous == first:  # Returning from the first child, whose result tightens the bound.
            reduction = risks[node] - risks[first]
            bound = min(
                max(reduction, (reduction + risk_reductions[first]) / (n_splits[first] + 1)), max_alphas[node]
            )
            max_alphas[second], next_node = min(bound - min_alpha, risks[second]), second
        else:  # Returning from the second child.
            subtree_reduction, subtree_splits = _combine_subtrees(
                risks[node], first, second, risks, risk_reductions, n_splits, alphas
            )
            alphas[node] = subtree_reduction / subtree_splits
            if alphas[node] > min_alpha * (1 + PRUNING_TOLERANCE):
                risk_reductions[node], n_splits[node] = subtree_reduction, subtree_splits
        node, previous = next_node, node


@helper
def _combine_subtrees(
    risk: float, first: int, second: int, risks: Array, risk_reductions: Array, n_splits: Array, alphas: Array
) -> tuple[float, float]:
    """Return the risk reduction and the number of splits of a node with the children `first` and `second`.

    Each child's pruned subtree is either kept or collapsed as a whole, which makes the result approximate.
    The arrays are those of `_estimate_alphas`, and are only read.
    """
    reduction = risk - risks[first] - risks[second] + risk_reductions[first] + risk_reductions[second]
    count = 1 + n_splits[first] + n_splits[second]
    for child in (first, second) if alphas[first] < alphas[second] else (second, first):
        if reduction / count > alphas[child] * (1 + PRUNING_TOLERANCE):
            reduction, count = reduction - risk_reductions[child], count - n_splits[child]
    return reduction, count

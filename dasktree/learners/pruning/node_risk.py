"""Computes each node's *risk*, the total loss that it would have as a leaf, on training or held-out rows.

The functions take several trees, and process all their nodes in the same passes. The rows must still be
partitioned as growth left them.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dasktree.engine.block_state import IN_BAG
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.grower import GrownTree
from dasktree.learners.task import CostModel, Task
from dasktree.model.ensemble import select_classes
from dasktree.model.predictors.compiled_leaves import CompiledLeaves, compile_leaves
from dasktree.model.predictors.generic import compile_tree_splits
from dasktree.stats.fractional_rows import accumulate_class_weights, make_fractional_query
from dasktree.stats.moments import compute_moments, compute_target_moments
from dasktree.stats.node_batch import NodeBatch, make_detached_nodes
from dasktree.stats.row_aggregation import NodeRanges
from dasktree.stats.row_chunks import RowChunk, compute_weight_unit, scatter_add
from dasktree.stats.split_builders import compute_impurity_gains
from dasktree.utils.typing import Array

_VALUES_PER_NODE = 2**8  # The assumed size of a node's result, which limits the number of nodes per pass.


class NodeLosses(NamedTuple):
    """Weighted sums over the rows of each node of one tree. Every field has the shape (n_nodes,)."""

    total: Array
    """The sum of the rows' losses."""
    sum_squares: Array
    """The sum of the squares of the rows' losses, for standard errors."""
    weight: Array

    def take(self, nodes: Array) -> NodeLosses:
        return NodeLosses(self.total[nodes], self.sum_squares[nodes], self.weight[nodes])


def make_node_batch(
    executor: Executor, layout: FixedPointLayout, grown_trees: Sequence[GrownTree], bag: int = IN_BAG
) -> NodeBatch:
    """Return a batch of all nodes of the trees, tree by tree. `bag` selects in-bag or out-of-bag rows."""
    node_ids = np.concatenate([grown.node_ids for grown in grown_trees])
    node_sums = np.concatenate([grown.node_sums for grown in grown_trees])
    root_ids = np.repeat(
        [grown.node_ids[0] for grown in grown_trees], [len(grown.tree) for grown in grown_trees]
    )
    parent_ids = np.full(node_ids.max() + 1, -1)
    for grown in grown_trees:
        parent_ids[grown.node_ids[1:]] = grown.node_ids[grown.tree.parent[1:]]
    nodes = make_detached_nodes(node_ids, root_ids, node_sums)
    return NodeBatch(executor, layout, nodes, bag=bag, parent_ids=parent_ids if bag == IN_BAG else None)


def split_by_tree(node_values: Array, grown_trees: Sequence[GrownTree]) -> list[Array]:
    """Split an array in the node order of `make_node_batch` into one array per tree."""
    return np.split(node_values, np.cumsum([len(grown.tree) for grown in grown_trees[:-1]], dtype=np.int64))


def compute_batch_risks(task: Task, batch: NodeBatch) -> Array:
    """Return the training risk of each node of the batch as a constant leaf. Regression needs a pass."""
    if batch.is_classification:
        return task.cost_model.compute_risks(batch.nodes.sums)
    return compute_target_moments(batch).sum_squares[:, 0, 0]


def compute_training_risks(executor: Executor, task: Task, grown_trees: Sequence[GrownTree]) -> list[Array]:
    """Return the training risk of every node, as one array per tree."""
    if grown_trees[0].tree.leaf_models is not None:
        return [losses.total for losses in compute_node_losses(executor, task, grown_trees, IN_BAG)]
    if task.empty_model.classes is None:
        return _compute_squared_errors(executor, task.root_init.layout, grown_trees)
    return [task.cost_model.compute_risks(grown.node_sums) for grown in grown_trees]


def _compute_squared_errors(
    executor: Executor, layout: FixedPointLayout, grown_trees: Sequence[GrownTree]
) -> list[Array]:
    """Return every node's sum of squared deviations from its mean.

    Only the leaves need a pass. An internal node's sum is that of its children plus the gain of its split.
    """
    is_leaf = np.concatenate([grown.tree.n_children == 0 for grown in grown_trees])
    terms = np.concatenate(
        [compute_impurity_gains(grown.tree.n_children, grown.node_sums[1:]) for grown in grown_trees]
    )
    leaves = make_node_batch(executor, layout, grown_trees).take(is_leaf)
    terms[is_leaf] = compute_target_moments(leaves).sum_squares[:, 0, 0]
    return [
        grown.tree.sum_over_subtrees(tree_terms)
        for grown, tree_terms in zip(grown_trees, split_by_tree(terms, grown_trees), strict=True)
    ]


def compute_node_losses(
    executor: Executor, task: Task, grown_trees: Sequence[GrownTree], bag: int
) -> list[NodeLosses]:
    """Evaluate every node's value or leaf model on its rows. `bag` selects in-bag or out-of-bag rows."""
    trees, cost_model = [grown.tree for grown in grown_trees], task.cost_model
    all_nodes = make_node_batch(executor, task.root_init.layout, grown_trees, bag)
    values = np.concatenate([tree.value for tree in trees])
    if all_nodes.is_classification and trees[0].leaf_models is None:
        # All rows of a node get the same prediction, so the weight of each class determines the loss.
        predicted_classes = select_classes(values, cost_model.costs)
        costs = cost_model.prior_weights * cost_model.get_prediction_costs(predicted_classes)
        sums = _sum_costs(_count_classes(executor, grown_trees, bag), costs)
    else:
        models = np.concatenate(
            [np.full(len(tree), None) if tree.leaf_models is None else tree.leaf_models for tree in trees]
        )
        sums = np.concatenate(
            [
                _evaluate_leaves(batch, cost_model, compile_leaves(values[nodes], models[nodes].tolist()))
                for nodes, batch in all_nodes.iterate_sub_batches(_VALUES_PER_NODE)
            ]
        )
    return [NodeLosses(*tree_sums.T) for tree_sums in split_by_tree(sums, grown_trees)]


def _sum_costs(weights: Array, costs: Array) -> Array:
    """Return the fields of `NodeLosses` as columns, from the (n_nodes, n_outcomes) weights and costs."""
    return np.column_stack([(weights * costs**power).sum(axis=1) for power in (1, 2, 0)])


def _count_classes(executor: Executor, grown_trees: Sequence[GrownTree], bag: int) -> Array:
    """Return the (n_nodes, n_classes) weight of each class.

    The rows are sent down from the roots again, because C4.5 divides a row with a missing value among all
    branches, which the row partition cannot represent.
    """
    trees = [grown.tree for grown in grown_trees]
    root_ids = np.array([grown.node_ids[0] for grown in grown_trees])
    splits, child_links, entry_points = compile_tree_splits(trees, executor.metadata.is_categorical)
    shape = sum(map(len, trees)), trees[0].value.shape[1]
    query = make_fractional_query(
        NodeRanges(root_ids, root_ids, bag),
        entry_points,
        splits,
        child_links,
        accumulate_class_weights,
        shape,
    )
    leaf_counts = executor.run_query(query) * compute_weight_unit(executor.metadata)
    return np.concatenate(
        [
            tree.sum_over_subtrees(tree_counts)
            for tree, tree_counts in zip(trees, split_by_tree(leaf_counts, grown_trees), strict=True)
        ]
    )


def _evaluate_leaves(batch: NodeBatch, cost_model: CostModel, leaves: CompiledLeaves) -> Array:
    """Predict each node's rows with its entry of `leaves`; return the fields of `NodeLosses` as columns."""
    leaf_indices = np.arange(len(batch))
    if not batch.is_classification:
        moments = compute_moments(
            batch, partial(_compute_row_errors, leaves, cost_model.error_power), leaf_indices
        )
        weight, mean, centered_squares = (values[:, 0, 0] for values in moments)
        return np.column_stack([weight * mean, centered_squares + weight * mean * mean, weight])
    confusion = batch.aggregate_rows(
        (batch.n_labels, batch.n_labels),
        partial(_accumulate_confusion, leaves, cost_model.costs),
        leaf_indices,
    )
    costs = cost_model.prior_weights * cost_model.get_prediction_costs(np.arange(batch.n_labels))
    return _sum_costs(confusion.reshape(len(batch), -1) * batch.weight_unit, costs.ravel())


def _compute_row_errors(leaves: CompiledLeaves, power: int, chunk: RowChunk, leaf_indices: Array) -> Array:
    errors = np.abs(chunk.targets - chunk.predict_outputs(leaves, leaf_indices).T)
    return errors * errors if power == 2 else errors


def _accumulate_confusion(
    leaves: CompiledLeaves, costs: Array | None, chunk: RowChunk, confusion: Array, leaf_indices: Array
) -> None:
    """Add the rows' weights to confusion[node, predicted class, true class]."""
    predicted_classes = select_classes(chunk.predict_outputs(leaves, leaf_indices), costs)
    n_classes = confusion.shape[1]
    flat_indices = (chunk.node_indices * n_classes + predicted_classes) * n_classes + chunk.labels
    scatter_add(confusion, flat_indices, chunk.weights)

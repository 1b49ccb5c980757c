"""C4.5's error-based pruning with subtree raising.

Working bottom-up, C4.5 compares the estimated errors of three options for each internal node: a leaf, the
current subtree, and the subtree of the largest child, *raised* to receive all of the node's rows. A raised
subtree is then pruned again. Only the third option needs the data, so this module evaluates it for many nodes
at once: each round handles every node whose children are *final* (fully pruned), in one pass, or several with
missing values. Such a node is a *candidate* if its largest child is not a leaf.

Nodes are never moved. Instead, a node of the grown tree has two roles:

- As a *position*, it stands for the rows that its parent sends to it.
- As a *source*, it provides a split and its children. `sources[position]` is the node whose split is applied
  at that position. It starts as the position itself, and raising replaces it with a descendant.

The rows stay partitioned as growth left them, so each node has a contiguous *range* of row indices. The rows
in a source's own range would follow the same path as before, so their class weights are reused. Only the
*rerouted* rows are sent down the tree again: those from the branches that raising removed, and those that are
divided among branches because of a missing value.

Arrays of `counts` hold each class's total weight, which can be fractional.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT
from dasktree.engine.grower import GrownTree
from dasktree.learners.pruning.bottom_up import ERROR_MARGIN, compute_pessimistic_errors
from dasktree.model.predictors.compiled_splits import (
    NO_NODE,
    ChildLinks,
    CompiledSplits,
    compile_splits,
    compute_branch_fractions,
)
from dasktree.model.tree import TreeSplitArrays
from dasktree.stats.array_ops import sum_by_group
from dasktree.stats.fractional_rows import accumulate_class_weights, make_fractional_query
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_aggregation import NodeRanges
from dasktree.utils.typing import Array

_FRACTION_TOLERANCE = 1e-7  # A branch fraction that changes by less than this has converged.
# An upper bound on the change in estimated errors per unit of weight that is sent to the wrong child.
_MAX_ERRORS_PER_MISROUTED_ROW = 2.0


def prune_with_subtree_raising(all_nodes: NodeBatch, grown: GrownTree, confidence: float) -> GrownTree:
    """Prune `grown`, whose nodes are in the batch `all_nodes`. The caller must recompute the node values."""
    return _SubtreeRaiser(all_nodes, grown, confidence).prune()


class _TrialTree(NamedTuple):
    """The part of the tree that one round examines, with the candidate subtrees raised.

    Each array has one entry per node of that part, in breadth-first order from the root.
    """

    positions: Array
    is_internal: Array
    """Whether the node's children are included."""
    candidates: Array
    """The candidate position at or above the node, or -1 if there is none."""
    parent: Array
    """The index of the node's parent in these arrays."""
    depth_offsets: list[int]
    """The index of the first node at each depth, followed by the number of nodes."""

    def sum_over_subtrees(self, values: Array) -> Array:
        """Add each node's descendants' values to its own, in place, and return `values`."""
        for start, stop in reversed(list(pairwise(self.depth_offsets[1:]))):
            np.add.at(values, self.parent[start:stop], values[start:stop])
        return values


class _SubtreeRaiser:
    """The state of pruning one tree."""

    def __init__(self, all_nodes: NodeBatch, grown: GrownTree, confidence: float) -> None:
        self._batch, self._grown, self._confidence = all_nodes, grown, confidence
        tree = grown.tree

        # Indexed by source.
        self._range_counts = (
            all_nodes.aggregate_rows((all_nodes.n_labels,), accumulate_class_weights) * all_nodes.weight_unit
        )
        """The (n_nodes, n_classes) class weights of the rows in each node's range."""
        range_weights = self._range_counts.sum(axis=1)
        child_weights = sum_by_group(tree.parent[1:], range_weights[1:], len(tree))
        self._has_divided_rows = range_weights - child_weights > 1e-13 * range_weights
        """Whether the range has rows whose split feature is missing, and so are in no child's range."""
        self._first_child, self._n_children = tree.first_child, tree.n_children.copy()

        # Indexed by position.
        self._sources = np.arange(len(tree))
        self._class_counts = grown.node_sums[:, SUM:].copy()
        self._errors = compute_pessimistic_errors(self._class_counts, confidence)
        """The estimated errors of each position's subtree. They are final once it is no longer pending."""
        self._is_pending = tree.n_children > 0

    def prune(self) -> GrownTree:
        """Run rounds until the root is final, and assemble the resulting tree."""
        while self._is_pending[0]:
            self._run_round()
        result = self._build_trial_tree(self._sources, candidates=np.zeros(1, np.int64))
        positions = result.positions
        class_counts, node_sums = self._class_counts[positions], self._grown.node_sums[positions]
        node_sums[:, SUM:] = class_counts
        node_sums[:, WEIGHT] = node_sums[:, COUNT] = class_counts.sum(axis=1)
        tree = self._grown.tree.take_nodes(positions, self._sources[positions], result.is_internal)
        return GrownTree(
            replace(tree, weight=node_sums[:, WEIGHT]), self._grown.node_ids[positions], node_sums
        )

    def _list_children(self, sources: Array) -> Array:
        """Return the child positions of all `sources`, concatenated."""
        counts = self._n_children[sources]
        offsets = counts.cumsum() - counts
        return (self._first_child[sources] - offsets).repeat(counts) + np.arange(counts.sum())

    def _find_ready_positions(self) -> tuple[Array, Array, Array]:
        """Find the pending positions whose children are all final.

        Return them, the estimated errors of their subtrees, and the source of each one's largest child.
        """
        pending = np.flatnonzero(self._is_pending)
        n_children = self._n_children[self._sources[pending]]
        children = self._list_children(self._sources[pending])
        parents = np.arange(len(pending)).repeat(n_children)
        is_ready = sum_by_group(parents, self._is_pending[children], len(pending)) == 0
        subtree_errors = sum_by_group(parents, self._errors[children], len(pending))
        by_weight = np.lexsort((self._class_counts[children].sum(axis=1).round(6), parents))
        largest_children = children[by_weight[n_children.cumsum() - 1]]  # The last one wins a tie.
        return pending[is_ready], subtree_errors[is_ready], self._sources[largest_children[is_ready]]

    def _run_round(self) -> None:
        """Decide between a leaf, the subtree and the raised largest branch at every ready position."""
        ready, subtree_errors, largest_sources = self._find_ready_positions()
        leaf_errors = compute_pessimistic_errors(self._class_counts[ready], self._confidence)

        # Estimate the errors with the largest branch raised. Raising a leaf would just be the first option.
        is_candidate = self._n_children[largest_sources] > 0
        trial_sources = self._sources.copy()
        trial_sources[ready[is_candidate]] = largest_sources[is_candidate]
        trial = self._build_trial_tree(trial_sources, ready[is_candidate])
        max_errors, raised_errors = np.full((2, len(trial_sources)), np.inf)
        max_errors[ready] = subtree_errors + ERROR_MARGIN
        if is_candidate.any():
            trial_counts = self._count_trial_classes(trial, trial_sources, max_errors)
        else:
            trial_counts = self._class_counts[trial.positions]
        trial_errors = self._estimate_subtree_errors(trial, trial_counts)
        is_trial_root = trial.candidates == trial.positions
        raised_errors[trial.positions] = np.where(is_trial_root, trial_errors, np.inf)

        becomes_leaf = leaf_errors <= np.minimum(subtree_errors, raised_errors[ready]) + ERROR_MARGIN
        raised = ready[~becomes_leaf & (raised_errors[ready] <= max_errors[ready])]
        self._is_pending[ready] = False
        self._errors[ready] = np.where(becomes_leaf, leaf_errors, subtree_errors)
        self._n_children[self._sources[ready[becomes_leaf]]] = 0
        self._sources[raised] = trial_sources[raised]

        # A raised subtree is pruned again, except for the parts of it that received no new rows.
        is_raised = np.isin(trial.candidates, raised)
        count_changes = np.abs(trial_counts - self._class_counts[trial.positions]).max(axis=1)
        has_new_rows = is_raised & (count_changes > 1e-6)
        needs_pruning = (trial.sum_over_subtrees(has_new_rows.astype(np.int64)) > 0) | is_trial_root
        positions = trial.positions[is_raised]
        self._class_counts[positions] = trial_counts[is_raised]
        self._errors[positions] = trial_errors[is_raised]
        self._is_pending[positions] = (trial.is_internal & needs_pruning)[is_raised]

    def _build_trial_tree(self, sources: Array, candidates: Array) -> _TrialTree:
        """Collect the `candidates`, their subtrees under `sources`, and the paths from the root to them."""
        is_candidate = np.zeros(len(sources), bool)
        is_candidate[candidates] = True
        pending = np.flatnonzero(self._is_pending)
        parent_positions = np.full(len(sources), -1)
        parent_positions[self._list_children(self._sources[pending])] = pending.repeat(
            self._n_children[self._sources[pending]]
        )
        leads_to_candidate, ancestors = is_candidate.copy(), candidates
        while len(ancestors):
            ancestors = np.unique(parent_positions[ancestors[ancestors > 0]])
            leads_to_candidate[ancestors] = True

        fields_by_depth, depth_offsets = [], [0]
        positions, enclosing_candidates, parent = np.zeros(1, np.int64), np.full(1, -1), np.full(1, -1)
        while len(positions):
            enclosing_candidates = np.where(is_candidate[positions], positions, enclosing_candidates)
            is_expanded = (enclosing_candidates >= 0) | leads_to_candidate[positions]
            n_children = self._n_children[sources[positions]] * is_expanded
            fields_by_depth.append((positions, n_children > 0, enclosing_candidates, parent))
            parent = (depth_offsets[-1] + np.arange(len(positions))).repeat(n_children)
            depth_offsets.append(depth_offsets[-1] + len(positions))
            enclosing_candidates = enclosing_candidates.repeat(n_children)
            positions = self._list_children(sources[positions[n_children > 0]])
        positions, is_internal, enclosing_candidates, parent = map(
            np.concatenate, zip(*fields_by_depth, strict=True)
        )
        return _TrialTree(positions, is_internal, enclosing_candidates, parent, depth_offsets)

    def _estimate_subtree_errors(self, trial: _TrialTree, class_counts: Array) -> Array:
        """Return, for each node of `trial`, the sum of the pessimistic errors of the leaves below it."""
        leaf_errors = compute_pessimistic_errors(class_counts, self._confidence) * ~trial.is_internal
        return trial.sum_over_subtrees(leaf_errors)

    def _count_trial_classes(self, trial: _TrialTree, trial_sources: Array, max_errors: Array) -> Array:
        """Return the (n_trial_nodes, n_classes) class weights that result from raising the candidates.

        A row with a missing value is divided among the branches in proportion to the other rows, and raising
        changes those proportions. A split's fractions depend only on the fractions above it, so repeated
        passes make them converge from the top down.

        Each candidate stops independently, so that its result does not depend on the other candidates in the
        round: when its fractions have converged, or when its errors are certain to exceed its `max_errors`.
        """
        positions, is_internal, parent = trial.positions, trial.is_internal, trial.parent[1:]
        sources, class_counts = trial_sources[positions], self._class_counts[positions]
        is_active = trial.candidates >= 0
        split_arrays = TreeSplitArrays.from_trees(
            [replace(self._grown.tree, split_info=None)], [sources[is_internal]]
        )
        splits = compile_splits(split_arrays, self._batch.metadata.is_categorical)
        fractions = compute_branch_fractions(split_arrays.n_children, class_counts[1:].sum(axis=1))
        while is_active.any():
            rerouted = self._count_rerouted_rows(trial, sources, is_active, splits, fractions)
            leaf_counts = (rerouted + self._range_counts[sources]) * ~is_internal[:, None]
            class_counts[is_active] = trial.sum_over_subtrees(leaf_counts)[is_active]

            # For each node but the root: the weight that its parent divided, and the node's remaining weight.
            divided_weights = rerouted.sum(axis=1)[parent]
            known_weights = np.maximum(class_counts[1:].sum(axis=1) - fractions * divided_weights, 0)
            # If the children have only rounding error left, treat them as having no known rows.
            known_weights *= (
                sum_by_group(parent, known_weights, len(positions))[parent] > 1e-9 * divided_weights
            )
            new_fractions = np.where(
                is_active[parent], compute_branch_fractions(split_arrays.n_children, known_weights), fractions
            )
            changes, fractions = np.abs(new_fractions - fractions), new_fractions

            misrouted_weights = trial.sum_over_subtrees(
                np.append(0.0, changes * divided_weights * (changes > _FRACTION_TOLERANCE))
            )
            min_errors = (
                self._estimate_subtree_errors(trial, class_counts)
                - _MAX_ERRORS_PER_MISROUTED_ROW * misrouted_weights
            )
            is_undecided = (misrouted_weights > 0) & (min_errors <= max_errors[positions])
            is_active &= np.isin(trial.candidates, positions[is_undecided])
        return class_counts

    def _count_rerouted_rows(
        self, trial: _TrialTree, sources: Array, is_active: Array, splits: CompiledSplits, fractions: Array
    ) -> Array:
        """Send the rerouted rows down the trial tree, in one pass, and return (n_trial_nodes, n_classes).

        An active leaf's entry holds the class weights that reach it, and an active internal node's entry the
        class weights that it divides among its branches.
        """
        positions, is_internal, node_ids = trial.positions, trial.is_internal, self._grown.node_ids
        leads_to_active = trial.sum_over_subtrees(is_active.astype(np.int64)) > 0
        # A destination is the index of a split in `splits`, the bitwise complement of the index of a result
        # row (a negative number), or NO_NODE to discard the row.
        result_rows = np.where(is_active, ~np.arange(len(positions)), NO_NODE)
        destinations = np.where(is_internal & leads_to_active, is_internal.cumsum() - 1, result_rows)

        # A position reroutes the rows of its range that are outside the ranges of its source's children.
        first_excluded = np.where(is_internal, self._first_child[sources], sources)
        last_excluded = first_excluded + (self._n_children[sources] - 1) * is_internal
        excluded_nodes = node_ids[np.column_stack([first_excluded, last_excluded])]
        reroutes = leads_to_active & (
            (sources != positions) | (is_internal & self._has_divided_rows[sources])
        )
        ranges = NodeRanges(
            node_ids[positions[reroutes]],
            np.full(reroutes.sum(), node_ids[0]),
            excluded_nodes=excluded_nodes[reroutes],
        )
        query = make_fractional_query(
            ranges,
            destinations[reroutes],
            splits,
            ChildLinks(destinations[1:], fractions, result_rows[is_internal]),
            accumulate_class_weights,
            (len(positions), self._batch.n_labels),
        )
        return self._batch.executor.run_query(query) * self._batch.weight_unit

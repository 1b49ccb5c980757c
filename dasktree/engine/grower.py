"""The main loop of tree growing, which is shared by all algorithms.

Trees grow level by level, and several can grow together. Splitting the frontier, the deepest level, costs one
pass over the data, or one pass per batch of nodes if their histograms exceed the budget of a pass. Small
nodes are offloaded: single threads copy their rows and compute their subtrees in advance, with no further
passes (see `subtree_scheduler`).

The algorithm is supplied by a `GrowerConfig`: what is summed, how splits are chosen, how many leaves are
allowed, and what a node predicts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT, FixedPointLayout
from dasktree.engine.histogram_pool import HistogramPool, HistogramSource, HistogramSourceFactory
from dasktree.engine.level_builder import LevelBuilder
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.sampling import RootInitializer
from dasktree.engine.size_limits import LeafBudget, check_learner_memory, check_model_size
from dasktree.engine.splitter import Splitter
from dasktree.engine.subtree_scheduler import SubtreeScheduler
from dasktree.model.sort_keys import MAX_KEY
from dasktree.model.tree import Tree, get_segment_indices
from dasktree.utils.typing import Array

_NO_TREE = -1  # The root index of a node whose parent's split was removed by the leaf budget.


def make_histogram_pool(
    executor: Executor, layout: FixedPointLayout, splits_by_depth: Sequence[Splits]
) -> HistogramSource:
    """Create the default histogram source."""
    return HistogramPool(executor, layout)


@dataclass(frozen=True)
class GrowerConfig:
    """The components and options of a tree algorithm."""

    root_init: RootInitializer
    """Determines the number of trees, and the rows and statistics of each."""
    splitter: Splitter
    leaf_budget: LeafBudget
    compute_values: Callable[[Array], Array]
    """Maps (n_nodes, n_statistics) sums to (n_nodes, n_outputs) predictions."""
    first_tree_index: int = 0
    """The index of the first tree in its ensemble, which seeds the trees' random choices."""
    needs_leaf_rows: bool = True
    """Whether later updates or queries need the rows partitioned into the leaves."""
    allow_local_subtrees: bool = True
    """Whether the splitter gives the same splits from only a node's gathered bins, statistics and targets."""
    make_histogram_source: HistogramSourceFactory = make_histogram_pool
    """Creates the object that builds the nodes' histograms."""
    n_planned_trees: int = 0
    """The total number of similar trees in the ensemble, so that an oversized model fails early."""


class GrownTree(NamedTuple):
    """A tree, with the per-node data that pruning and later passes need."""

    tree: Tree
    node_ids: Array
    """The ID by which state updates and queries refer to each node of the tree."""
    node_sums: Array
    """float64 (n_nodes, n_statistics). The row count, the weight, and from index SUM one sum per output."""


DepthCallback = Callable[[int, Callable[[], list[GrownTree]]], None]
"""Called after each level with the depth and a function that returns the unpruned trees at that point."""


class TreeGrower:
    """Grows one tree for each root of `config.root_init`. An instance can only be used once."""

    def __init__(
        self, executor: Executor, config: GrowerConfig, on_depth: DepthCallback | None = None
    ) -> None:
        self._executor, self._config, self._on_depth = executor, config, on_depth
        self._n_roots, layout = config.root_init.n_roots, config.root_init.layout
        tree_indices = config.first_tree_index + np.arange(self._n_roots)
        self._roots = Nodes.make_roots(tree_indices, layout.n_statistics)
        self._levels = LevelBuilder(
            executor, config.splitter, layout, config.make_histogram_source, self._roots
        )
        # A bound method here would create a reference cycle, and delay freeing the trees' arrays.
        self._check_size = partial(_check_size, executor, config)
        max_total_leaves = self._n_roots * config.leaf_budget.max_leaves
        self._subtrees = SubtreeScheduler(
            executor, config.splitter, layout, max_total_leaves, self._check_size
        )

    def grow(self, partial_tree: tuple[Tree, Array] | None = None) -> list[GrownTree]:
        """Grow the trees until no node can be split.

        `partial_tree` is an unpruned tree and its node sums, from which a single tree resumes.
        """
        self._executor.apply_update(self._config.root_init)
        # The sums of new roots are unknown until the first pass, so all of them are searched.
        splittable = self._restore_levels(*partial_tree) if partial_tree else np.ones(self._n_roots, bool)
        while splittable.any():
            needs_histograms = self._offload_small_nodes(splittable)
            if not needs_histograms.any() and self._add_complete_subtrees():
                break
            splits = self._apply_leaf_budget(self._find_splits(needs_histograms))
            self._add_level(splits)
            self._report_depth()
            splittable = self._levels.mark_splittable()
        if self._config.needs_leaf_rows:
            self._levels.partition_rows()
        return assemble_trees(
            self._roots, self._levels.splits_by_depth, self._config.compute_values, self._config.leaf_budget
        )

    def _restore_levels(self, tree: Tree, node_sums: Array) -> Array:
        """Repeat the splits of `tree`, and return a mask of the splittable nodes in its last level."""
        self._roots.sums[:] = node_sums[:1]
        splits, node_depths = Splits.from_tree(tree, node_sums), tree.depth
        for depth in range(node_depths[-1]):
            self._add_level(splits.take(np.flatnonzero(node_depths[splits.node_id] == depth)))
        return self._levels.mark_splittable()

    def _offload_small_nodes(self, splittable: Array) -> Array:
        """Compute the subtrees of small nodes, and return a mask of the nodes that still need histograms."""
        frontier = self._levels.frontier
        remaining = splittable & ~self._subtrees.mark_computed_nodes(frontier)
        if self._config.allow_local_subtrees and remaining.any():
            self._levels.partition_rows()
            remaining &= ~self._subtrees.offload_small_nodes(frontier, remaining)
        return remaining

    def _add_complete_subtrees(self) -> bool:
        """Add all remaining levels at once, unless a limit or callback prevents it. Return True if added."""
        if self._on_depth:
            return False
        splits = self._subtrees.get_complete_splits(self._levels.frontier)
        if splits is None or self._count_nodes_after(splits) >= self._config.leaf_budget.max_leaves:
            return False
        self._check_size(self._count_nodes_after(splits))
        self._levels.add_final_splits(splits)
        return True

    def _find_splits(self, needs_histograms: Array) -> Splits:
        """Return the splits of the frontier, from histograms and from offloaded subtrees, by node ID."""
        parts = self._levels.find_splits(needs_histograms) if needs_histograms.any() else []
        parts += self._subtrees.get_frontier_splits(self._levels.frontier)
        splits = Splits.concatenate(parts)
        return splits.take(splits.node_id.argsort(kind="stable")) if len(parts) > 1 else splits

    def _apply_leaf_budget(self, splits: Splits) -> Splits:
        is_allowed = self._config.leaf_budget.select_splits(
            self._n_roots, self._levels.splits_by_depth, splits
        )
        return splits if is_allowed.all() else splits.take(np.flatnonzero(is_allowed))

    def _add_level(self, splits: Splits) -> None:
        self._check_size(self._count_nodes_after(splits))
        self._subtrees.advance_frontier(self._levels.frontier, splits)
        self._levels.add_level(splits)

    def _report_depth(self) -> None:
        if self._on_depth:
            splits_by_depth = tuple(self._levels.splits_by_depth)
            get_trees = partial(assemble_trees, self._roots, splits_by_depth, self._config.compute_values)
            self._on_depth(self._levels.frontier.depth, get_trees)

    def _count_nodes_after(self, splits: Splits) -> int:
        """Return the number of nodes in all trees after applying `splits`, not counting the first root."""
        # Node IDs are consecutive from zero, and `upper_bound` has one entry per child.
        return int(self._levels.frontier.node_id[-1]) + len(splits.upper_bound)


def _check_size(executor: Executor, config: GrowerConfig, n_nodes: int) -> None:
    """Raise ValueError if trees with `n_nodes` nodes in total exceed the model size or memory limits."""
    n_trees, n_outputs = config.root_init.n_roots, config.root_init.layout.n_statistics - SUM
    n_planned_trees = max(config.n_planned_trees, n_trees)
    check_model_size(n_planned_trees, n_nodes / n_trees * n_planned_trees, n_outputs)
    check_learner_memory(n_nodes, n_outputs, executor.budget.learner_memory_limit)


def assemble_trees(
    roots: Nodes,
    splits_by_depth: Sequence[Splits],
    compute_values: Callable[[Array], Array],
    leaf_budget: LeafBudget | None = None,
) -> list[GrownTree]:
    """Convert the interleaved splits of all roots to one tree per root, without those over `leaf_budget`."""
    n_roots, splits = len(roots.node_id), Splits.concatenate(splits_by_depth)
    is_kept = (
        leaf_budget.finalize_splits(n_roots, splits) if leaf_budget else np.ones(len(splits.node_id), bool)
    )
    kept_node_ids = splits.node_id[is_kept]

    # All the following arrays are indexed by node ID.
    child_roots = np.where(is_kept, splits.root_index, _NO_TREE).repeat(splits.n_children)
    root_indices = np.concatenate([roots.root_index, child_roots])
    node_sums = np.concatenate([roots.sums, splits.child_sums])
    upper_bound = np.concatenate([np.full(n_roots, MAX_KEY), splits.upper_bound])
    n_categories = np.concatenate([np.zeros(n_roots, np.int64), splits.n_categories])

    def scatter_to_nodes(split_values: Array, leaf_value: int | None) -> Array:
        node_values = np.full(len(root_indices), leaf_value, split_values.dtype)
        node_values[kept_node_ids] = split_values[is_kept]
        return node_values

    n_children, feature = scatter_to_nodes(splits.n_children, 0), scatter_to_nodes(splits.feature, -1)
    missing_branch, gain = scatter_to_nodes(splits.missing_branch, 0), scatter_to_nodes(splits.gain, 0)
    split_info = None if splits.split_info is None else scatter_to_nodes(splits.split_info, None)

    grown_trees = []
    for root_index in range(n_roots):
        (node_ids,) = (root_indices == root_index).nonzero()
        tree_sums = np.asarray(node_sums[node_ids])
        categories = splits.categories
        if len(categories):
            categories = categories[get_segment_indices(n_categories, node_ids)]
        tree = Tree(
            n_children=n_children[node_ids],
            feature=feature[node_ids],
            missing_branch=missing_branch[node_ids],
            upper_bound=upper_bound[node_ids],
            n_categories=n_categories[node_ids],
            categories=categories,
            value=compute_values(tree_sums),
            n_samples=tree_sums[:, COUNT].round().astype(np.int64),
            weight=tree_sums[:, WEIGHT].copy(),
            gain=gain[node_ids],
            split_info=None if split_info is None else split_info[node_ids],
        )
        grown_trees.append(GrownTree(tree, node_ids, tree_sums))
    return grown_trees

"""Base classes of the learners that grow one tree, and the steps that they share.

A method subclasses `TreeLearner` and implements `build_components`, which returns its splitter and any other
parts that differ from the defaults. The base class does the rest: it builds the task, grows the tree together
with one tree per cross-validation fold, fits leaf models, prunes, reports progress and resumes from a
checkpoint.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from dasktree.engine.bootstrap import InitBootstrapRoots
from dasktree.engine.executor import Executor, Progress, ProgressCallback, ReserveTrees, Snapshot
from dasktree.engine.grower import (
    DepthCallback,
    GrowerConfig,
    GrownTree,
    TreeGrower,
    make_histogram_pool,
)
from dasktree.engine.histogram_pool import HistogramSourceFactory
from dasktree.engine.nodes import Splits
from dasktree.engine.sampling import RootInitializer
from dasktree.engine.size_limits import DEFAULT_MAX_LEAVES, BestFirstBudget, LevelWiseBudget, make_leaf_budget
from dasktree.engine.splitter import Splitter
from dasktree.learners.pruning.node_risk import make_node_batch, split_by_tree
from dasktree.learners.pruning.pruner import PrunedTree, Pruner, PruningHooks
from dasktree.learners.task import BaseLearner, Task
from dasktree.learners.weights import restore_weight_units
from dasktree.model.ensemble import Ensemble
from dasktree.model.fit_metadata import FitMetadata
from dasktree.model.tree import Tree
from dasktree.stats.function_splitter import FunctionSplitter
from dasktree.stats.node_batch import NodeBatch
from dasktree.utils.typing import Array

LeafModelFitter = Callable[[NodeBatch], tuple[Array, Array | None]]
"""Fits a model in every node of a batch, since pruning may turn any node into a leaf.

It returns an object array of leaf models (None for a constant), and each node's training risk if that is
known without another pass.
"""


class TreeComponents(NamedTuple):
    """The parts of tree learning that differ between methods."""

    splitter: Splitter
    allow_local_subtrees: bool = True
    """Whether one worker can finish a small node's subtree from its rows' bins and statistics alone.

    It must be false if the splitter reads raw feature values.
    """
    make_histogram_source: HistogramSourceFactory = make_histogram_pool
    prepare_for_pruning: Callable[[GrownTree], GrownTree] = lambda grown: grown
    """Applied to every grown tree, including those of the folds, even if no pruning is requested."""
    fit_leaf_models: LeafModelFitter | None = None
    pruning_hooks: PruningHooks = PruningHooks()
    custom_prune: Callable[[GrownTree], Tree] | None = None
    """Replaces the three components above, and the learner's `pruner`."""
    finalize_tree: Callable[[Tree], Tree] = lambda tree: tree
    """Applied last, to the pruned tree and to snapshots."""


class FittedTree(NamedTuple):
    """A finished tree, with what the model records about its training."""

    tree: Tree
    fit_metadata: FitMetadata
    is_truncated: bool
    """Whether growth stopped at the default leaf limit, and the pruned tree still extends to that depth."""


@dataclass(frozen=True, kw_only=True)
class BaseTreeLearner(BaseLearner):
    """The seed and the size limits, which single trees and forests have in common."""

    default_max_leaves: ClassVar = DEFAULT_MAX_LEAVES
    """The leaf limit when `max_leaf_nodes` is None. The estimator warns if a tree reaches it."""

    random_state: int
    max_depth: int | None = None
    max_leaf_nodes: int | None = None

    def make_leaf_budget(self, reached_limit: bool = False) -> LevelWiseBudget | BestFirstBudget:
        """Create the leaf limit. `reached_limit` carries over the flag of a model that is being resumed."""
        return make_leaf_budget(self.max_leaf_nodes, reached_limit, self.default_max_leaves)


@dataclass(frozen=True, kw_only=True)
class TreeLearner(BaseTreeLearner, ABC):
    """Base class of the methods that grow one tree and then prune it."""

    pruner: Pruner = field(default_factory=Pruner)

    @abstractmethod
    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        """Return the method's splitter and other components. This may run passes over the data."""

    def __call__(
        self, start: Snapshot | None, executor: Executor, report_progress: ProgressCallback
    ) -> Ensemble:
        """Fit a model of one tree, resuming from the snapshot `start` if there is one."""
        task = self.make_task(executor, start=start)
        partial_tree = None
        if start:
            if start.node_sums is None:  # Only an unfinished tree is saved with its node sums.
                return start.model
            partial_tree = start.model.trees[0], start.node_sums
        components = self.build_components(executor, task)
        leaf_budget = self.make_leaf_budget(bool(start and start.model.reached_leaf_limit))

        def make_snapshot(get_trees: Callable[[], list[GrownTree]], reached_limit: bool) -> Snapshot | None:
            if self.pruner.uses_held_out_rows:  # Growth with folds cannot be resumed.
                return None
            (grown,) = get_trees()
            tree = components.finalize_tree(task.set_node_values(grown.tree, grown.node_sums))
            model = replace(task.empty_model, trees=(tree,), reached_leaf_limit=reached_limit)
            return Snapshot(model, grown.node_sums)

        def report_depth(depth: int, get_trees: Callable[[], list[GrownTree]]) -> None:
            get_snapshot = partial(make_snapshot, get_trees, leaf_budget.reached_limit)
            report_progress(Progress(depth, self.max_depth, get_snapshot))

        all_rows = InitBootstrapRoots(task.root_init, seeds=np.zeros(1, np.int64), draw_counts=None)
        (fitted,) = self.fit_trees(
            executor,
            task,
            components,
            leaf_budget,
            all_rows,
            on_depth=report_depth,
            partial_tree=partial_tree,
        )
        return replace(
            task.empty_model,
            trees=(fitted.tree,),
            reached_leaf_limit=fitted.is_truncated,
            fit_metadata=task.empty_model.fit_metadata | fitted.fit_metadata,
        )

    def fit_trees(
        self,
        executor: Executor,
        task: Task,
        components: TreeComponents,
        leaf_budget: LevelWiseBudget | BestFirstBudget,
        bags: InitBootstrapRoots,
        *,
        first_tree_index: int = 0,
        on_depth: DepthCallback | None = None,
        partial_tree: tuple[Tree, Array] | None = None,
    ) -> list[FittedTree]:
        """Grow and prune one tree per bag. All the trees, and those of their folds, share the same passes.

        A bag is a bootstrap sample or, for a single tree, all rows. `first_tree_index` is the first bag's
        index in the ensemble, which seeds its random choices. `partial_tree` is an unpruned tree to continue
        growing, with its node sums.
        """
        pruner = self.pruner
        uses_all_rows = bags.draw_counts is None and not pruner.uses_held_out_rows
        splitter = components.splitter
        if not components.fit_leaf_models:  # The risks of leaf models are unknown during growth.
            splitter = pruner.add_pre_pruning(executor, task, splitter, uses_all_rows)
        root_init: RootInitializer = task.root_init if uses_all_rows else bags
        if pruner.uses_held_out_rows:
            root_init = pruner.make_fold_init(bags, executor.metadata.n_rows, self.random_state)
        executor.apply_update(ReserveTrees(root_init.n_roots))
        config = GrowerConfig(
            root_init=root_init,
            splitter=splitter,
            leaf_budget=leaf_budget,
            compute_values=task.compute_leaf_values,
            first_tree_index=first_tree_index * pruner.n_trees_per_bag,
            needs_leaf_rows=bool(pruner.is_enabled or components.fit_leaf_models or components.custom_prune),
            allow_local_subtrees=components.allow_local_subtrees,
            make_histogram_source=components.make_histogram_source,
        )
        grown_trees = [
            grown._replace(tree=task.set_node_values(grown.tree, grown.node_sums))
            for grown in TreeGrower(executor, config, on_depth).grow(partial_tree)
        ]
        pruned_trees = self._prune_trees(executor, task, components, grown_trees)

        fitted_trees = []
        for grown, pruned in zip(grown_trees[:: pruner.n_trees_per_bag], pruned_trees, strict=True):
            # Nodes are in breadth-first order, so the last one is the deepest.
            is_truncated = leaf_budget.reached_limit and pruned.tree.depth[-1] >= grown.tree.depth[-1] - 1
            tree = restore_weight_units(components.finalize_tree(pruned.tree), task.weight_divisor)
            fitted_trees.append(FittedTree(tree, pruned.fit_metadata, bool(is_truncated)))
        return fitted_trees

    def _prune_trees(
        self, executor: Executor, task: Task, components: TreeComponents, grown_trees: list[GrownTree]
    ) -> list[PrunedTree]:
        """Fit any leaf models, and return one pruned tree per bag."""
        if components.custom_prune:
            return [PrunedTree(components.custom_prune(grown), FitMetadata()) for grown in grown_trees]
        grown_trees = [components.prepare_for_pruning(grown) for grown in grown_trees]
        risks = None
        if components.fit_leaf_models:
            all_nodes = make_node_batch(executor, task.root_init.layout, grown_trees)
            models, model_risks = components.fit_leaf_models(all_nodes)
            risks = None if model_risks is None else split_by_tree(model_risks, grown_trees)
            grown_trees = [
                grown._replace(tree=replace(grown.tree, leaf_models=tree_models))
                for grown, tree_models in zip(grown_trees, split_by_tree(models, grown_trees), strict=True)
            ]
        return self.pruner.prune_trees(executor, task, components.pruning_hooks, grown_trees, risks)


@dataclass(frozen=True, kw_only=True)
class FrequencyWeightedLearner(TreeLearner):
    """Base class of the methods whose minimum node sizes are weights rather than row counts.

    A frequency weight of k then has exactly the same effect as repeating the row k times.
    """

    default_max_leaves: ClassVar = 2**12

    min_samples_split: int | float
    min_samples_leaf: int | float

    def get_min_split_weight(self, task: Task) -> float:
        """Return the weight that a node needs in order to be split."""
        return task.resolve_weight(self.min_samples_split)

    def get_min_leaf_weight(self, task: Task) -> float:
        """Return the weight that each child of a split needs."""
        # Priors and costs may reduce the weight of a class, whose rows must still suffice for a leaf.
        min_class_weight = task.root_init.layout.class_weights.min(initial=1.0)
        return task.resolve_weight(self.min_samples_leaf) * min_class_weight

    def make_splitter(
        self, task: Task, find_splits: Callable[[NodeBatch], Splits], enforce_min_leaf_weight: bool = True
    ) -> FunctionSplitter:
        """Wrap `find_splits` in a splitter that applies the limits on depth and node weight.

        Pass `enforce_min_leaf_weight=False` if `find_splits` has its own rule for the size of the children.
        """
        return FunctionSplitter(
            find_splits,
            task.root_init.layout,
            max_features=len(task.empty_model.columns),
            max_depth=self.max_depth or np.inf,
            min_split_weight=self.get_min_split_weight(task),
            min_leaf_weight=self.get_min_leaf_weight(task) if enforce_min_leaf_weight else 0.0,
        )

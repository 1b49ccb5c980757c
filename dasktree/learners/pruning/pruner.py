"""The pruning parameters of a tree learner, and the sequence of steps that applies them.

Up to three steps run on each tree, in this order:

1. `ccp_alpha` prunes by cost-complexity on the impurity, as in scikit-learn.
2. `cp` and pruning="cost_complexity" prune by cost-complexity on the risk, as in rpart. The latter selects
   the subtree by cross-validation.
3. Any other value of `pruning` selects a bottom-up rule.

The trees of the cross-validation folds grow in the same passes as the main tree. Each keeps its fold as
out-of-bag rows, which follow the splits, so one more pass yields the held-out loss of every node.

A node's *risk* is the total loss of its rows as a leaf. A *bag* is the set of rows that one pruned tree is
fitted to: a bootstrap sample in bagging, and otherwise all rows. Its *main tree* is the one that the model
keeps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dasktree.engine.block_state import OUT_OF_BAG
from dasktree.engine.bootstrap import InitBootstrapRoots
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.folds import NO_FOLD, Folds, InitFoldRoots
from dasktree.engine.grower import GrownTree
from dasktree.engine.splitter import Splitter
from dasktree.learners.parameters import derive_seeds
from dasktree.learners.pruning import bottom_up
from dasktree.learners.pruning.cost_complexity import (
    PRUNING_TOLERANCE,
    FoldPath,
    PruningPath,
    compute_pruning_path,
    cross_validate_path,
    select_by_standard_error,
)
from dasktree.learners.pruning.node_risk import (
    NodeLosses,
    compute_batch_risks,
    compute_node_losses,
    compute_training_risks,
    make_node_batch,
)
from dasktree.learners.pruning.pre_pruning import PrePruningSplitter
from dasktree.learners.task import Task
from dasktree.model.fit_metadata import FitMetadata
from dasktree.model.tree import Tree
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.design_effects import compute_split_effects
from dasktree.utils.typing import Array

# The keys are the pruning methods that need held-out rows.
_DEFAULT_N_FOLDS = {"cost_complexity": 10, "reduced_error": 3}
_FOLDS_SEED_PURPOSE = "folds"
# The assumed lower bound on the fraction of the total risk or weight in a bag or a fold's training set.
_MIN_SAMPLE_FRACTION = 0.25


def compute_gini_impurities(node_sums: Array) -> Array:
    """Return each node's Gini impurity times its weight."""
    return node_sums[:, WEIGHT] - safe_divide((node_sums[:, SUM:] ** 2).sum(axis=1), node_sums[:, WEIGHT])


def prune_grown_tree(grown: GrownTree, split_mask: Array) -> GrownTree:
    """Turn the nodes where `split_mask` is false into leaves, and remove their descendants."""
    tree, kept_nodes = grown.tree.prune_splits(split_mask)
    return GrownTree(tree, grown.node_ids[kept_nodes], grown.node_sums[kept_nodes])


class PruningHooks(NamedTuple):
    """The steps of pruning that a method can replace."""

    compute_impurities: Callable[[Array], Array] = compute_gini_impurities
    """Maps the node sums of a classification tree to impurity times weight, for `ccp_alpha`."""
    estimate_path: Callable[[GrownTree, Array, float], PruningPath] | None = None
    """Replaces the exact pruning path for `cp` and cross-validation.

    Its arguments are the tree, the nodes' risks, and the smallest alpha that the path must cover.
    """
    prune_by_errors: Callable[[GrownTree], GrownTree] | None = None
    """Replaces the default rule for pruning="error_based"."""


class PrunedTree(NamedTuple):
    """A pruned tree, and the `ccp_path` and `cp_table` that pruning recorded."""

    tree: Tree
    fit_metadata: FitMetadata


@dataclass(frozen=True, kw_only=True)
class Pruner:
    """The estimators' pruning parameters, under their public names. The defaults disable pruning."""

    pruning: str | None = None
    ccp_alpha: float = 0.0
    cp: float | None = None
    cv: int | Array | None = None
    """The number of folds, or each row's fold. A row with a negative fold is never held out."""
    se_rule: float = 1.0
    confidence: float = 0.25
    significance: float = 0.05
    records_ccp_path: bool = False
    """Whether to record the result of `cost_complexity_pruning_path` in the fit metadata."""

    @property
    def is_enabled(self) -> bool:
        """Whether any pruning step runs."""
        return bool(self.pruning or self.ccp_alpha or self.records_ccp_path) or self.cp is not None

    @property
    def uses_held_out_rows(self) -> bool:
        """Whether the pruning method evaluates the tree on rows that it was not grown on."""
        return self.pruning in _DEFAULT_N_FOLDS

    @property
    def n_trees_per_bag(self) -> int:
        """The number of trees that are grown to produce one: the main tree, and any trees of the folds."""
        return len(self._held_out_folds)

    @property
    def _n_folds(self) -> int:
        if isinstance(self.cv, np.ndarray):
            return int(self.cv.max()) + 1
        return self.cv or _DEFAULT_N_FOLDS[str(self.pruning)]

    @property
    def _held_out_folds(self) -> Array:
        """The fold that each of a bag's trees holds out, starting with the main tree."""
        if self.pruning == "cost_complexity":
            return np.append(NO_FOLD, np.arange(self._n_folds))
        return np.array([0 if self.uses_held_out_rows else NO_FOLD])

    def make_fold_init(self, bags: InitBootstrapRoots, n_rows: int, random_state: int) -> InitFoldRoots:
        """Create the executor update that starts `n_trees_per_bag` roots per bag, each without its fold."""
        row_folds = self.cv if isinstance(self.cv, np.ndarray) else None
        if row_folds is not None and len(row_folds) != n_rows:
            raise ValueError(
                f"cv specifies the folds of {len(row_folds):,} rows, but there are {n_rows:,} rows with a "
                "target and a nonzero weight. Pass one fold per such row, or a number of folds."
            )
        (seed,) = derive_seeds(random_state, 0, 1, _FOLDS_SEED_PURPOSE)
        return InitFoldRoots(
            bags.repeat_bags(self.n_trees_per_bag),
            Folds(self._n_folds, seed, row_folds),
            np.tile(self._held_out_folds, bags.n_roots),
        )

    def add_pre_pruning(
        self, executor: Executor, task: Task, splitter: Splitter, uses_all_rows: bool
    ) -> Splitter:
        """Wrap `splitter` so that it does not grow subtrees that `cp` is certain to remove.

        Unless the tree `uses_all_rows`, its root's risk is not known yet, and a lower bound replaces it.
        """
        if not self.cp or self.ccp_alpha or self.records_ccp_path:
            return splitter
        root = task.make_root_batch(executor)
        root_risk = compute_batch_risks(task, root)[0] * task.total_weight / root.nodes.sums[0, WEIGHT]
        fraction = 1.0 if uses_all_rows else _MIN_SAMPLE_FRACTION
        if self.uses_held_out_rows and isinstance(self.cv, np.ndarray):
            max_fold_fraction = np.bincount(self.cv[self.cv >= 0]).max() / len(self.cv)
            # Explicit folds can be uneven. Assume that the smallest training set has at least half the risk
            # that its size suggests.
            fraction = min(fraction, (1 - max_fold_fraction) / 2)
        return PrePruningSplitter(splitter, task, alpha=self.cp * root_risk * fraction)

    def prune_trees(
        self,
        executor: Executor,
        task: Task,
        hooks: PruningHooks,
        grown_trees: Sequence[GrownTree],
        risks: Sequence[Array] | None = None,
    ) -> list[PrunedTree]:
        """Return one pruned tree for each consecutive group of `n_trees_per_bag` grown trees.

        `risks` holds the training risks of each tree's nodes, if the caller already has them.
        """
        if not self.is_enabled:
            return [PrunedTree(_drop_internal_models(grown.tree), FitMetadata()) for grown in grown_trees]
        if risks is None:
            risks = compute_training_risks(executor, task, grown_trees)
        held_out_losses: Sequence[NodeLosses | None] = [None] * len(grown_trees)
        if self.uses_held_out_rows:
            held_out_losses = compute_node_losses(executor, task, grown_trees, OUT_OF_BAG)
        trees = list(map(_ScoredTree, grown_trees, risks, held_out_losses, strict=True))
        steps, group_size = _PruningSteps(self, executor, task, hooks), self.n_trees_per_bag
        return [steps.prune(trees[start : start + group_size]) for start in range(0, len(trees), group_size)]


class _ScoredTree(NamedTuple):
    """A grown tree with each node's training risk and, if it holds out a fold, its loss on that fold."""

    grown: GrownTree
    risks: Array
    held_out_losses: NodeLosses | None

    def prune(self, split_mask: Array) -> Self:
        _, kept_nodes = self.grown.tree.prune_splits(split_mask)
        losses = None if self.held_out_losses is None else self.held_out_losses.take(kept_nodes)
        return type(self)(prune_grown_tree(self.grown, split_mask), self.risks[kept_nodes], losses)

    def require_held_out_losses(self) -> NodeLosses:
        assert self.held_out_losses is not None
        return self.held_out_losses


@dataclass(frozen=True, eq=False)
class _PruningSteps:
    """Applies a pruner's parameters to the trees of one fit."""

    parameters: Pruner
    executor: Executor
    task: Task
    hooks: PruningHooks

    def prune(self, trees: Sequence[_ScoredTree]) -> PrunedTree:
        """Prune the first of `trees`. Any others are the trees of its cross-validation folds."""
        parameters = self.parameters
        ccp_path = cp_table = None
        if parameters.records_ccp_path:
            alphas, impurities = self._compute_impurity_path(trees[0]).list_collapses()
            ccp_path = {"ccp_alphas": alphas.tolist(), "impurities": impurities.tolist()}
        if parameters.ccp_alpha:
            trees = [
                tree.prune(self._compute_impurity_path(tree).get_split_mask(parameters.ccp_alpha))
                for tree in trees
            ]
        main_tree, *fold_trees = trees
        if parameters.cp is not None or parameters.pruning == "cost_complexity":
            split_mask, cp_table = self._select_subtree(main_tree, fold_trees)
            main_tree = main_tree.prune(split_mask)
        fit_metadata = FitMetadata(ccp_path=ccp_path, cp_table=cp_table)
        return PrunedTree(_drop_internal_models(self._prune_bottom_up(main_tree).tree), fit_metadata)

    def _compute_impurity_path(self, scored: _ScoredTree) -> PruningPath:
        """Compute scikit-learn's pruning path, whose risk is the impurity times the fraction of weight."""
        node_sums = scored.grown.node_sums
        is_regression = self.task.empty_model.classes is None
        impurities = scored.risks if is_regression else self.hooks.compute_impurities(node_sums)
        return compute_pruning_path(scored.grown.tree, safe_divide(impurities, node_sums[0, WEIGHT]))

    def _compute_risk_path(self, scored: _ScoredTree, min_alpha: float) -> PruningPath:
        if self.hooks.estimate_path:
            return self.hooks.estimate_path(scored.grown, scored.risks, min_alpha)
        return compute_pruning_path(scored.grown.tree, scored.risks)

    def _select_subtree(
        self, main_tree: _ScoredTree, fold_trees: Sequence[_ScoredTree]
    ) -> tuple[Array, dict[str, list[float]]]:
        """Select a subtree by cross-validation or, without folds, the largest one that `cp` allows.

        Return its split mask and the columns of `cp_table_`, whose errors are relative to the root's risk.
        """
        root_risk = main_tree.risks[0]
        min_alpha, scale = (self.parameters.cp or 0.0) * root_risk, root_risk or 1.0
        path = self._compute_risk_path(main_tree, min_alpha)
        alphas = path.list_breakpoints(min_alpha)
        # If even the root's split is pruned at `min_alpha`, the table shows the lower alpha of that split.
        root_alpha = path.alphas[0]
        reported_alphas = np.minimum(alphas, max(root_alpha, 0)) if np.isfinite(root_alpha) else alphas
        columns = {
            "cp": reported_alphas / scale,
            "n_leaves": path.sum_over_leaves(np.ones(len(path.tree)), alphas).astype(np.int64),
            "error": path.sum_over_leaves(main_tree.risks, alphas) / scale,
        }
        selected = len(alphas) - 1
        if fold_trees:
            losses, standard_errors = self._cross_validate(alphas, fold_trees)
            columns |= {"cv_error": losses / scale, "cv_std": standard_errors / scale}
            selected = select_by_standard_error(losses, standard_errors, self.parameters.se_rule)
        columns["chosen"] = np.arange(len(alphas)) == selected
        cp_table = {name: np.nan_to_num(values).tolist() for name, values in columns.items()}
        return path.get_split_mask(alphas[selected]), cp_table

    def _cross_validate(self, alphas: Array, fold_trees: Sequence[_ScoredTree]) -> tuple[Array, Array]:
        """Return the held-out loss at each of `alphas`, and its standard error."""
        total_weight = sum(tree.require_held_out_losses().weight[0] for tree in fold_trees)
        fold_paths = []
        for tree in fold_trees:
            losses = tree.require_held_out_losses()
            training_fraction = 1 - losses.weight[0] / total_weight
            path = self._compute_risk_path(tree, alphas[-1] * training_fraction)
            fold_paths.append(FoldPath(path, training_fraction, losses.total, losses.sum_squares))
        return cross_validate_path(alphas, fold_paths, total_weight)

    def _prune_bottom_up(self, scored: _ScoredTree) -> GrownTree:
        """Apply the bottom-up rule that `pruning` names, if it names one."""
        grown, parameters, task = scored.grown, self.parameters, self.task
        tree, weights = grown.tree, grown.node_sums[:, WEIGHT]
        is_regression = task.empty_model.classes is None
        class_counts = None if is_regression else task.cost_model.get_class_counts(grown.node_sums)
        match parameters.pruning:
            case "error_based" if self.hooks.prune_by_errors:
                return self.hooks.prune_by_errors(grown)
            case "error_based":
                assert class_counts is not None
                errors = bottom_up.compute_pessimistic_errors(class_counts, parameters.confidence)
                split_mask = bottom_up.select_splits_by_cost(tree, errors, bottom_up.ERROR_MARGIN)
            case "reduced_error":
                errors = scored.require_held_out_losses().total
                split_mask = bottom_up.select_splits_by_cost(tree, errors, PRUNING_TOLERANCE * errors)
            case "significance":
                design_effects: Array | float = 1.0
                if task.needs_design_effects:
                    all_nodes = make_node_batch(self.executor, task.root_init.layout, [grown])
                    design_effects = compute_split_effects(all_nodes, tree)
                split_mask = bottom_up.select_significant_splits(
                    tree, class_counts, weights, scored.risks, parameters.significance, design_effects
                )
            case "mdl":
                split_mask = bottom_up.select_splits_by_mdl(
                    tree, class_counts, weights, scored.risks, self.executor.metadata
                )
            case _:
                return grown
        return prune_grown_tree(grown, split_mask)


def _drop_internal_models(tree: Tree) -> Tree:
    """Remove the leaf models of the nodes that remain internal after pruning."""
    if tree.leaf_models is None:
        return tree
    return replace(tree, leaf_models=np.where(tree.n_children, np.array(None), tree.leaf_models))

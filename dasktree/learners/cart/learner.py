"""CART (Breiman et al. 1984): a tree of binary splits, each with the largest decrease in impurity.

By default the engine's compiled split search does all the work. Surrogate splits and linear splits start from
the result of that search, and refine it with further passes.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.engine.criteria import ENTROPY, TWOING, VARIANCE, Criterion, SplitLimits
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.split_search import LEFT, TIE_TOLERANCE
from dasktree.engine.split_selection import CONSTANT_TARGET, PURE_NODE
from dasktree.engine.splitter import BestSplitter
from dasktree.learners.base import BaseTreeLearner, TreeComponents, TreeLearner
from dasktree.learners.cart.linear_splits import add_linear_splits
from dasktree.learners.cart.rpart import RpartCompatibility, compute_gain_tolerances, estimate_pruning_path
from dasktree.learners.cart.surrogates import add_cart_surrogates
from dasktree.learners.parameters import (
    MaxFeatures,
    MonotonicConstraints,
    build_constraints,
    derive_seeds,
    resolve_feature_count,
    resolve_row_count,
)
from dasktree.learners.pruning.pruner import PruningHooks, compute_gini_impurities
from dasktree.learners.task import Task
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.function_splitter import FunctionSplitter
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import build_splits_from_bins
from dasktree.stats.surrogates import THRESHOLD_MIDPOINT_EXCLUSIVE, compute_thresholds_after
from dasktree.utils.typing import Array

_CRITERIA = {
    "squared_error": VARIANCE,
    "gini": VARIANCE,  # Gini impurity is the total variance of the class indicators.
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "twoing": TWOING,
}


@dataclass(frozen=True, kw_only=True)
class BaseCartLearner(BaseTreeLearner):
    """The parameters of CART's split search, which single trees and forests have in common."""

    criterion: str
    min_samples_split: int | float
    min_samples_leaf: int | float
    min_weight_fraction_leaf: float
    max_features: MaxFeatures
    min_impurity_decrease: float
    monotonic_cst: MonotonicConstraints

    def make_best_splitter(
        self, metadata: DatasetMetadata, task: Task, rpart: RpartCompatibility
    ) -> BestSplitter:
        """Create the splitter that finds the best binary split on a single feature."""
        n_features = len(metadata.columns)
        limits = SplitLimits(
            min_rows=resolve_row_count(self.min_samples_leaf, metadata.n_rows),
            min_weight=float(self.min_weight_fraction_leaf * task.total_weight),
        )
        criterion = Criterion(
            _CRITERIA[self.criterion],
            limits,
            skips_missing=rpart.skips_missing,
            categorical=rpart.categorical_options,
        )
        return BestSplitter(
            criterion,
            stopping_rule=PURE_NODE if self.is_classification else CONSTANT_TARGET,
            features=np.arange(n_features),
            max_features=resolve_feature_count(self.max_features, n_features),
            seed=derive_seeds(self.random_state, 0, 1)[0],
            max_depth=self.max_depth or np.inf,
            min_samples_split=resolve_row_count(self.min_samples_split, metadata.n_rows),
            min_gain=self.min_impurity_decrease * task.total_weight * (1 - TIE_TOLERANCE),
            constraints=build_constraints(metadata, len(task.empty_model.baseline), self.monotonic_cst),
        )


@dataclass(frozen=True, kw_only=True)
class CartLearner(BaseCartLearner, TreeLearner):
    """Grows and prunes one CART tree."""

    max_surrogates: int | None = None
    linear_splits: bool = False

    @property
    def uses_sample_size(self) -> bool:
        # The size limits count rows, and `cp`, `ccp_alpha` and reduced-error pruning compare only ratios.
        return self.pruner.pruning not in (None, "reduced_error")

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        rpart = RpartCompatibility.from_parameters(
            self.max_surrogates, self.pruner.cp, n_outputs=len(task.empty_model.baseline)
        )
        best_splitter = self.make_best_splitter(executor.metadata, task, rpart)
        uses_entropy = _CRITERIA[self.criterion] == ENTROPY
        pruning_hooks = PruningHooks(
            compute_impurities=_compute_entropies if uses_entropy else compute_gini_impurities,
            estimate_path=estimate_pruning_path if rpart.estimates_pruning_path else None,
        )
        if self.max_surrogates is None and not self.linear_splits:
            return TreeComponents(
                best_splitter,
                pruning_hooks=pruning_hooks,
                finalize_tree=best_splitter.constraints.clip_leaf_values,
            )
        if best_splitter.constraints.monotonic_directions is not None:
            raise ValueError(
                "monotonic_cst cannot be enforced with surrogate or linear splits; got "
                f"max_surrogates={self.max_surrogates} and linear_splits={self.linear_splits}. "
                "Remove monotonic_cst, or set max_surrogates=None and linear_splits=False."
            )
        splitter = _RefiningSplitter(
            partial(self._find_refined_splits, best_splitter, rpart),
            task.root_init.layout,
            max_features=best_splitter.max_features,
            max_depth=best_splitter.max_depth,
            min_split_weight=0,
            min_leaf_weight=0,
            best_splitter=best_splitter,
        )
        return TreeComponents(
            splitter, allow_local_subtrees=not self.linear_splits, pruning_hooks=pruning_hooks
        )

    def _find_refined_splits(
        self, best_splitter: BestSplitter, rpart: RpartCompatibility, batch: NodeBatch
    ) -> Splits:
        """Find each node's best single-feature split, then add surrogates and try a linear split."""
        nodes, features, gains, bin_sides, _ = best_splitter.find_bin_sides(
            batch.executor, batch.nodes, batch.iterate_histograms
        )
        if rpart.requires_positive_gain:
            has_gain = gains > compute_gain_tolerances(batch)[nodes]
            nodes, features = nodes[has_gain], features[has_gain]
            gains, bin_sides = gains[has_gain], bin_sides[has_gain]
        batch = batch.take(nodes)
        bin_stats = batch.get_bin_statistics(features)
        branches = bin_sides[bin_stats.pair_indices, bin_stats.bins]
        splits = build_splits_from_bins(batch, bin_stats, branches)._replace(gain=gains)
        if rpart.uses_exclusive_thresholds:
            left_bins = bin_stats.take(branches == LEFT)
            # Each split has two children, and the left one's upper bound is the threshold.
            splits.upper_bound[::2] = compute_thresholds_after(
                batch.metadata, left_bins, bin_stats, THRESHOLD_MIDPOINT_EXCLUSIVE
            )
        if self.max_surrogates and len(nodes):
            counts_rows = best_splitter.criterion.limits.min_rows > 1
            splits = add_cart_surrogates(batch, splits, self.max_surrogates, counts_rows)
        return add_linear_splits(batch, best_splitter.criterion, splits) if self.linear_splits else splits


@dataclass(frozen=True, eq=False)
class _RefiningSplitter(FunctionSplitter):
    """A splitter whose function refines the splits of `best_splitter`, and which stops where that does."""

    best_splitter: BestSplitter

    def mark_splittable(self, nodes: Nodes) -> Array:
        return self.best_splitter.mark_splittable(nodes)


def _compute_entropies(node_sums: Array) -> Array:
    """Return each node's entropy in bits times its weight."""
    class_counts = node_sums[:, SUM:]
    inverse_probabilities = np.maximum(safe_divide(node_sums[:, WEIGHT, None], class_counts), 1)
    return (class_counts * array_math.log2(inverse_probabilities)).sum(axis=1)

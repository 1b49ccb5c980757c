"""Adapts a function from a `NodeBatch` to `Splits` to the splitter interface that the grower expects."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM, WEIGHT, FixedPointLayout
from dasktree.engine.histogram_pool import HistogramGetter
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.stats.array_ops import repeat_indices, sum_by_group
from dasktree.stats.node_batch import NodeBatch, ParentSumCache, estimate_bin_statistics_size
from dasktree.stats.split_builders import build_empty_splits, complete_child_sums, compute_impurity_gains
from dasktree.utils.typing import Array


@dataclass(frozen=True, eq=False)
class FunctionSplitter:
    """A splitter that delegates to `choose_splits`, and applies the stopping rules that all methods share."""

    choose_splits: Callable[[NodeBatch], Splits]
    """Returns at most one split per node, in node order.

    Child sums may be incomplete, and are then computed in a pass. A gain of 0 is replaced by the decrease
    in impurity.
    """
    layout: FixedPointLayout
    max_features: int
    """The number of features that are searched in each node."""
    max_depth: float
    min_split_weight: float
    """A node with less weight is not split."""
    min_leaf_weight: float
    """A split is rejected if one of its non-empty children has less weight."""
    parent_sum_cache: ParentSumCache = field(default_factory=ParentSumCache, kw_only=True)

    @property
    def fused_splitter(self) -> None:
        """None, because the subtree kernel cannot call a Python function."""

    def make_children(self, frontier: Nodes, splits: Splits) -> Nodes:
        """Return the nodes of the next depth."""
        return frontier.make_children(splits)

    def mark_splittable(self, nodes: Nodes) -> Array:
        """Return whether each node is within the weight and depth limits and, in classification, impure."""
        weights = nodes.sums[:, WEIGHT]
        splittable = (weights >= self.min_split_weight * (1 - TIE_TOLERANCE)) & (nodes.depth < self.max_depth)
        if len(self.layout.class_weights):
            splittable &= nodes.sums[:, SUM:].max(axis=1) < weights * (1 - TIE_TOLERANCE)
        return splittable

    def find_splits(self, executor: Executor, nodes: Nodes, get_histograms: HistogramGetter) -> Splits:
        """Choose splits for the splittable nodes, and keep those whose children are valid."""
        self.parent_sum_cache.advance_to_depth(nodes.depth)
        batch = NodeBatch(
            executor, self.layout, nodes, get_histograms, parent_sum_cache=self.parent_sum_cache
        )
        batch = batch.take(self.mark_splittable(nodes))
        parts = [
            complete_child_sums(sub_batch, self.choose_splits(sub_batch))
            for _, sub_batch in batch.iterate_sub_batches(estimate_bin_statistics_size(batch))
        ]
        splits = Splits.concatenate(parts or [build_empty_splits(batch)])
        impurity_gains = compute_impurity_gains(splits.n_children, splits.child_sums)
        splits = splits._replace(gain=np.where(splits.gain > 0, splits.gain, impurity_gains))
        return splits.take(np.flatnonzero(self._mark_valid(splits)))

    def _mark_valid(self, splits: Splits) -> Array:
        """Return whether each split has at least two non-empty children, none below `min_leaf_weight`."""
        weights = splits.child_sums[:, WEIGHT]
        is_nonempty = weights > 0
        is_undersized = is_nonempty & (weights < self.min_leaf_weight * (1 - TIE_TOLERANCE))
        n_nonempty, n_undersized = sum_by_group(
            repeat_indices(splits.n_children), np.stack([is_nonempty, is_undersized]), len(splits.node_id)
        )
        return (n_nonempty > 1) & (n_undersized == 0)

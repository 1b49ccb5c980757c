"""Stops growth at the nodes that cost-complexity pruning would turn into leaves anyway."""

from dataclasses import dataclass

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.histogram_pool import HistogramGetter
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.splitter import Splitter
from dasktree.learners.pruning.node_risk import compute_batch_risks
from dasktree.learners.task import Task
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import get_node_indices
from dasktree.utils.typing import Array


@dataclass(frozen=True, eq=False)
class PrePruningSplitter:
    """Wraps a splitter, and rejects the split of every node whose risk is at most `alpha`.

    A node's risk is its total loss as a leaf. A subtree cannot save more than its root's risk, and each
    further leaf costs `alpha`. Such a subtree is therefore always pruned, and skipping it saves time without
    changing the model.
    """

    splitter: Splitter
    task: Task
    alpha: float

    @property
    def max_depth(self) -> float:
        return self.splitter.max_depth

    @property
    def max_features(self) -> int:
        return self.splitter.max_features

    @property
    def fused_splitter(self) -> None:
        """None, because the subtree kernel does not compute risks."""

    def make_children(self, frontier: Nodes, splits: Splits) -> Nodes:
        return self.splitter.make_children(frontier, splits)

    def mark_splittable(self, nodes: Nodes) -> Array:
        is_splittable = self.splitter.mark_splittable(nodes)
        if self.task.empty_model.classes is None:  # The squared error needs a pass: see `find_splits`.
            return is_splittable
        return is_splittable & (self.task.cost_model.compute_risks(nodes.sums) > self.alpha)

    def find_splits(self, executor: Executor, nodes: Nodes, get_histograms: HistogramGetter) -> Splits:
        splits = self.splitter.find_splits(executor, nodes, get_histograms)
        batch = NodeBatch(executor, self.task.root_init.layout, nodes)
        risks = compute_batch_risks(self.task, batch.take(get_node_indices(batch, splits)))
        return splits.take(np.flatnonzero(risks > self.alpha))

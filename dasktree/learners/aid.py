"""AID (Morgan and Sonquist 1963) and THAID (Messenger and Mandell 1972).

Both make the best binary split of each node until its gain falls below a fixed threshold. AID's gain is the
decrease in squared error. THAID's is either theta, the increase in the weight of correctly classified rows,
or delta, the weighted L1 distance between the children's class proportions and the node's.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dasktree.engine.criteria import DELTA, THETA, VARIANCE, Criterion, SplitLimits
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import WEIGHT
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.task import Task
from dasktree.stats.array_ops import argmax_with_tolerance, take_per_row
from dasktree.stats.moments import compute_target_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import build_best_splits

_CRITERIA = {"squared_error": VARIANCE, "theta": THETA, "delta": DELTA}
_ROUNDING_TOLERANCE = 1e-13  # A smaller relative gain may be pure rounding error.


@dataclass(frozen=True, kw_only=True)
class AidLearner(FrequencyWeightedLearner):
    """Grows an AID regression tree or a THAID classification tree."""

    criterion: str = "squared_error"
    min_gain_fraction: float
    """The minimum gain, as a fraction of the root's squared error (AID) or of its weight (THAID)."""

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        gain_scale = task.total_weight
        if not self.is_classification:
            root = task.make_root_batch(executor)
            variance = compute_target_moments(root).sum_squares.item() / root.nodes.sums[0, WEIGHT]
            gain_scale *= variance or np.inf  # A constant target is never split.
        criterion = Criterion(
            _CRITERIA[self.criterion], SplitLimits(min_weight=self.get_min_leaf_weight(task))
        )
        min_gain = max(self.min_gain_fraction * (1 - TIE_TOLERANCE), _ROUNDING_TOLERANCE) * gain_scale
        return TreeComponents(self.make_splitter(task, partial(_find_splits, criterion, min_gain)))


def _find_splits(criterion: Criterion, min_gain: float, batch: NodeBatch) -> Splits:
    gains = batch.find_best_gains(criterion, batch.all_features)  # (n_nodes, n_features)
    best_features = argmax_with_tolerance(gains)
    best_gains = take_per_row(gains, best_features)
    is_split = best_gains >= min_gain
    splits = build_best_splits(batch.take(is_split), criterion, best_features[is_split])
    return splits._replace(gain=best_gains[is_split])

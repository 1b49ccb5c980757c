"""The out-of-bag score of a forest, which predicts each row with only the trees that did not draw it.

The votes accumulate in each block's raw predictions, whose shape is (n_outputs + 1, n_rows). The first
n_outputs entries of a row are the sums of the trees' leaf values, and the last is the number of those trees.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dasktree.engine.block_state import OUT_OF_BAG, BlockState
from dasktree.engine.bootstrap import InitBootstrapRoots
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.exact_sums import sum_exactly
from dasktree.engine.executor import Executor
from dasktree.engine.grower import GrownTree
from dasktree.engine.metrics import iterate_weighted_chunks
from dasktree.engine.raw_predictions import AddLeafValues, partition_by_trees
from dasktree.model.ensemble import Ensemble
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array


def make_vote_update(grown_trees: Sequence[GrownTree]) -> AddLeafValues:
    """Create the update that adds each tree's leaf values, and a count of one, to its out-of-bag rows."""
    update = AddLeafValues.from_trees(grown_trees, OUT_OF_BAG)
    return replace(update, values=np.column_stack([update.values, np.ones(len(update.values))]))


@dataclass(frozen=True, eq=False)
class AddExistingTreeVotes:
    """An update that adds the votes of a tree from a warm start or a checkpoint, by drawing its bag again."""

    bag: InitBootstrapRoots
    tree: Tree

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        self.bag.apply(state, buffers)
        make_vote_update(partition_by_trees([self.tree], state, buffers)).apply(state, buffers)


def compute_out_of_bag_score(executor: Executor, model: Ensemble) -> float:
    """Return the accuracy or R² over the rows that have at least one vote."""
    center = float(model.baseline_prediction[0, 0]) if model.classes is None else None
    weight, error, sum_deviations, sum_squares = sum_exactly(executor, _OutOfBagErrorTerms(center), 4)
    if not weight:
        raise ValueError(
            f"Cannot compute oob_score: each of the {len(model.trees)} trees drew every row, so no row is "
            "out of bag. Increase n_estimators."
        )
    max_error = weight if center is None else sum_squares - sum_deviations * sum_deviations / weight
    return 1 - error / max_error if max_error > 0 else float(error == 0)


@dataclass(frozen=True)
class _OutOfBagErrorTerms:
    """Yields the per-row terms of four weighted sums over the rows that have a vote.

    The sums are the weight, the error, and the first two moments of the target about `center`.
    """

    center: float | None
    """A value near the mean target, which avoids cancellation. For classification it is None."""

    def __call__(self, state: BlockState, buffers: BufferPool) -> Iterator[Sequence[Array]]:
        for rows, weights in iterate_weighted_chunks(state):
            votes = state.raw_predictions.read()[:, rows]
            value_sums, n_votes = votes[:-1], votes[-1]
            weights = weights * (n_votes > 0)
            if self.center is None:
                is_misclassified = value_sums.argmax(axis=0) != state.block.target[rows]
                yield weights, weights * is_misclassified, weights[:0], weights[:0]
                continue
            targets = state.block.get_numeric_targets(rows)
            errors, deviations = targets - value_sums[0] / np.maximum(n_votes, 1), targets - self.center
            yield weights, weights * errors * errors, weights * deviations, weights * deviations * deviations

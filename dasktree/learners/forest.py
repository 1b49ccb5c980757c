"""Ensembles that average independent trees.

These are random forests (Breiman 2001), extremely randomized trees (Geurts et al. 2006), and bagging
(Breiman 1996) of any single-tree method. A bootstrap sample, or bag, copies no data: it is a draw count for
each row, derived from the tree's seed. Several trees grow at once and share their passes over the data. That
number affects only time and memory, never the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dasktree.engine.bootstrap import InitBootstrapRoots
from dasktree.engine.executor import Executor, Progress, ProgressCallback, ReserveTrees, Snapshot
from dasktree.engine.grower import GrowerConfig, TreeGrower
from dasktree.engine.raw_predictions import InitRawPredictions
from dasktree.engine.sampling import InitRoots
from dasktree.engine.size_limits import check_projected_model_size
from dasktree.learners.base import BaseTreeLearner, TreeLearner
from dasktree.learners.cart.learner import BaseCartLearner
from dasktree.learners.cart.rpart import RpartCompatibility
from dasktree.learners.out_of_bag import AddExistingTreeVotes, compute_out_of_bag_score, make_vote_update
from dasktree.learners.parameters import derive_seeds
from dasktree.model.ensemble import Ensemble, ModelKind
from dasktree.model.links import Link

_BAG_SEED_PURPOSE = "bag"
_TARGET_ROWS_PER_THREAD = 2**21  # Summed over all the trees that grow at once.
_MIN_CONCURRENT_TREES = 4
_MAX_CONCURRENT_TREES = 64
# The total size of the trees that grow at once. Growing them takes about six times as much memory.
_MAX_BATCH_BYTES = 48e6
_N_NODE_FIELDS = 8  # A node's 8-byte fields, besides its value for each output.


@dataclass(frozen=True, kw_only=True)
class ForestLearner(BaseCartLearner):
    """Grows a forest of unpruned CART trees."""

    n_estimators: int
    bootstrap: bool
    max_samples: int | float | None
    oob_score: bool
    random_cuts: bool
    """Whether to try only one random threshold per feature, as in extremely randomized trees."""

    @property
    def uses_sample_size(self) -> bool:
        return False  # The size limits count rows, and there is no test or pruning.

    def __call__(
        self, start: Snapshot | None, executor: Executor, report_progress: ProgressCallback
    ) -> Ensemble:
        """Add trees to the model of the snapshot `start`, or to an empty one, up to `n_estimators`."""
        n_rows = executor.metadata.n_rows
        n_draws = _resolve_draw_count(self.max_samples, n_rows) if self.bootstrap else None
        task = self.make_task(
            executor, with_replacement=self.bootstrap, sample_fraction=(n_draws or n_rows) / n_rows
        )
        splitter = self.make_best_splitter(executor.metadata, task, RpartCompatibility())
        splitter = replace(splitter, random_cuts=self.random_cuts)
        if start:
            model = replace(start.model, fit_metadata=task.empty_model.fit_metadata)
        else:
            model = replace(task.empty_model, kind=ModelKind.FOREST, link=Link.MEAN)
        leaf_budget = self.make_leaf_budget(model.reached_leaf_limit)
        n_concurrent_trees, n_outputs = _choose_concurrent_tree_count(executor), len(model.baseline)
        executor.apply_update(ReserveTrees(max(n_concurrent_trees, n_outputs if self.oob_score else 0)))
        make_bags = partial(
            make_bootstrap_init, task.root_init, self.random_state, n_rows, n_draws, self.oob_score
        )
        if self.oob_score:
            # Each row accumulates a sum of out-of-bag votes per output, and their number.
            executor.apply_update(InitRawPredictions(np.zeros(n_outputs + 1)))
            for index, tree in enumerate(model.trees):
                executor.apply_update(AddExistingTreeVotes(make_bags([index]), tree))

        check_projected_model_size(self.n_estimators, model.trees)
        while len(model.trees) < self.n_estimators:
            indices = _select_next_trees(self, model, n_rows, n_concurrent_trees, self.n_estimators)
            config = GrowerConfig(
                root_init=make_bags(indices),
                splitter=splitter,
                leaf_budget=leaf_budget,
                compute_values=task.compute_leaf_values,
                first_tree_index=indices.start,
                needs_leaf_rows=self.oob_score,
                n_planned_trees=self.n_estimators,
            )
            grown_trees = [
                grown._replace(tree=splitter.constraints.clip_leaf_values(grown.tree))
                for grown in TreeGrower(executor, config).grow()
            ]
            if self.oob_score:
                executor.apply_update(make_vote_update(grown_trees))
            model = replace(
                model,
                trees=(*model.trees, *(grown.tree for grown in grown_trees)),
                reached_leaf_limit=leaf_budget.reached_limit,
            )
            check_projected_model_size(self.n_estimators, model.trees)
            report_progress(Progress(len(model.trees), self.n_estimators, partial(Snapshot, model)))

        if self.oob_score:
            score = compute_out_of_bag_score(executor, model)
            model = replace(model, fit_metadata=replace(model.fit_metadata, oob_score=score))
        return model


@dataclass(frozen=True)
class BaggingLearner:
    """Fits `tree_learner`, including its pruning, to each of `n_estimators` bootstrap samples."""

    tree_learner: TreeLearner
    n_estimators: int
    max_samples: int | float | None

    def __call__(
        self, start: Snapshot | None, executor: Executor, report_progress: ProgressCallback
    ) -> Ensemble:
        """Add trees to the model of the snapshot `start`, or to an empty one, up to `n_estimators`."""
        learner, n_rows = self.tree_learner, executor.metadata.n_rows
        n_draws = _resolve_draw_count(self.max_samples, n_rows)
        task = learner.make_task(
            executor, with_replacement=True, sample_fraction=n_draws / n_rows, start=start
        )
        components = learner.build_components(executor, task)
        model = start.model if start else replace(task.empty_model, kind=ModelKind.FOREST, link=Link.MEAN)
        n_concurrent_bags = max(_choose_concurrent_tree_count(executor) // learner.pruner.n_trees_per_bag, 1)
        while len(model.trees) < self.n_estimators:
            check_projected_model_size(self.n_estimators, model.trees)
            indices = _select_next_trees(learner, model, n_rows, n_concurrent_bags, self.n_estimators)
            bags = make_bootstrap_init(
                task.root_init,
                learner.random_state,
                n_rows,
                n_draws,
                keeps_out_of_bag=False,
                tree_indices=indices,
            )
            fitted_trees = learner.fit_trees(
                executor, task, components, learner.make_leaf_budget(), bags, first_tree_index=indices.start
            )
            is_truncated = any(fitted.is_truncated for fitted in fitted_trees)
            model = replace(
                model,
                trees=(*model.trees, *(fitted.tree for fitted in fitted_trees)),
                reached_leaf_limit=model.reached_leaf_limit or is_truncated,
            )
            report_progress(Progress(len(model.trees), self.n_estimators, partial(Snapshot, model)))
        return model


def make_bootstrap_init(
    root_init: InitRoots,
    random_state: int,
    n_rows: int,
    n_draws: int | None,
    keeps_out_of_bag: bool,
    tree_indices: Sequence[int],
) -> InitBootstrapRoots:
    """Create the update that draws these trees' bags. If `n_draws` is None, each bag has every row once."""
    seeds = [derive_seeds(random_state, index, 1, _BAG_SEED_PURPOSE)[0] for index in tree_indices]
    return InitBootstrapRoots.from_seeds(root_init, seeds, n_rows, n_draws, keeps_out_of_bag)


def _resolve_draw_count(max_samples: int | float | None, n_rows: int) -> int:
    """Convert `max_samples` to the number of draws per bag."""
    if isinstance(max_samples, float):
        return max(round(max_samples * n_rows), 1)
    if (max_samples or 0) > n_rows:
        raise ValueError(
            f"max_samples={max_samples:,} is more than the {n_rows:,} rows of the training data. "
            "Decrease it, or pass a fraction."
        )
    return max_samples or n_rows


def _choose_concurrent_tree_count(executor: Executor) -> int:
    """Return how many trees should share passes, so that each pass gives every thread enough rows."""
    n_trees = _TARGET_ROWS_PER_THREAD * executor.budget.n_total_threads // executor.metadata.n_rows
    return min(max(n_trees, _MIN_CONCURRENT_TREES), _MAX_CONCURRENT_TREES)


def _select_next_trees(
    learner: BaseTreeLearner, model: Ensemble, n_rows: int, max_batch_size: int, n_estimators: int
) -> range:
    """Return the indices of the trees to grow next, at least one, within `_MAX_BATCH_BYTES`.

    A tree's size is estimated from the model's last tree or, before the first batch, from the size limits.
    """
    if model.trees:
        tree_bytes = model.trees[-1].nbytes
    else:
        max_leaves = min(learner.make_leaf_budget().max_leaves, n_rows, 2 ** min(learner.max_depth or 63, 63))
        tree_bytes = 2 * max_leaves * 8 * (_N_NODE_FIELDS + len(model.baseline))
    batch_size = min(max_batch_size, max(int(_MAX_BATCH_BYTES / tree_bytes), 1))
    return range(len(model.trees), min(len(model.trees) + batch_size, n_estimators))

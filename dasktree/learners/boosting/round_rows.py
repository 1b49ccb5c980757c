"""Selects the rows that each boosting round trains on, and adds the round's trees to all rows.

If a round uses most of the rows, or the dataset is small, all rows follow the splits and the unsampled ones
stay out of the histograms. Otherwise the trees grow on a compact copy of the sample. One pass per round then
visits the other rows: it applies the finished trees, and draws and copies the next sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dasktree.engine.compact_sample import DrawSample, RowSelector, SampleExecutor
from dasktree.engine.executor import Executor
from dasktree.engine.grower import GrownTree
from dasktree.engine.raw_predictions import AddLeafValues, AddTreePredictions, LeafCountQuery
from dasktree.engine.sampling import InitRoots, RowSample, UniformSelector
from dasktree.learners.boosting.gradient_sampling import MIN_RELATIVE_PROBABILITY, make_gradient_selector
from dasktree.learners.boosting.objectives import Objective, RoundSetup
from dasktree.learners.parameters import derive_seeds
from dasktree.model.tree import Tree

_MAX_COPIED_FRACTION = 0.5
_MIN_ROWS_TO_COPY = 2**16  # With fewer rows, a round's time is mostly overhead.
_CALIBRATION_ROWS = 2**15
_SAMPLE, _CALIBRATION = "sample", "calibration"


class RoundSeeds(NamedTuple):
    """The seeds of one round's random choices."""

    sample: int
    rounding: int
    tree_features: int
    node_features: int


@dataclass(eq=False, repr=False)
class RoundRows:
    """The rows of each round, if a round needs no copy of them. It is the base class of the other cases."""

    _all_rows: Executor
    _objective: Objective
    _subsample: float
    _validation_sample: RowSample
    _seed: int
    seeds: RoundSeeds = field(init=False)
    """The seeds of the round whose rows are selected."""

    def __post_init__(self) -> None:
        self.executor = self._all_rows
        """The executor on which the trees grow."""
        self.needs_leaf_rows = True
        """Whether the rows of `executor` must be partitioned into the leaves."""

    def select_rows(self, round_index: int) -> None:
        """Select the rows of a round. The raw predictions must include all earlier rounds."""
        self._sample = self._start_round(round_index)

    def prepare_round(self) -> tuple[RoundSetup, InitRoots]:
        """Return the setup of the round whose rows are selected, and the update that starts its trees."""
        setup = self._objective.prepare_round(self.executor)
        return setup, InitRoots(
            setup.gradients, setup.layout, self._sample, self._validation_sample, self.seeds.rounding
        )

    def finish_round(self, round_index: int, grown_trees: Sequence[GrownTree]) -> tuple[Tree, ...]:
        """Add the trees to the raw predictions, select the next round's rows, and return the trees."""
        self._all_rows.apply_update(AddLeafValues.from_trees(grown_trees))
        self.select_rows(round_index + 1)
        return tuple(grown.tree for grown in grown_trees)

    def correct_row_counts(self, trees: tuple[Tree, ...]) -> tuple[Tree, ...]:
        """Return the last round's trees with row counts that are representative of the data."""
        return trees

    def _start_round(self, round_index: int) -> RowSample:
        self.seeds = RoundSeeds(*derive_seeds(self._seed, round_index, len(RoundSeeds._fields)))
        return RowSample(self._subsample, self.seeds.sample)


class _UniformCopy(RoundRows):
    """Each round trains on a copy of a uniform sample."""

    def __post_init__(self) -> None:
        self.executor = SampleExecutor(self._all_rows, _SAMPLE, self._all_rows.metadata)
        self.needs_leaf_rows = self._objective.needs_leaf_rows

    def select_rows(self, round_index: int) -> None:
        selector = UniformSelector(self._start_round(round_index), self._validation_sample)
        self._all_rows.apply_update(DrawSample(_SAMPLE, selector))

    def prepare_round(self) -> tuple[RoundSetup, InitRoots]:
        fraction = self._subsample * (1 - self._validation_sample.probability)
        setup = self._objective.prepare_round(self.executor, fraction)
        return setup, InitRoots(setup.gradients, setup.layout, rounding_seed=self.seeds.rounding)

    def finish_round(self, round_index: int, grown_trees: Sequence[GrownTree]) -> tuple[Tree, ...]:
        trees = tuple(grown.tree for grown in grown_trees)
        self._all_rows.apply_update(AddTreePredictions(trees))
        self.select_rows(round_index + 1)
        return trees


class _GradientBasedCopy(RoundRows):
    """Each round trains on a copy of a reweighted sample that favors the rows with large gradients."""

    def __post_init__(self) -> None:
        metadata = self._all_rows.metadata
        min_weight, max_weight = metadata.weight_range or (1.0, 1.0)
        weight_range = min_weight, max_weight / (MIN_RELATIVE_PROBABILITY * self._subsample)
        self.executor = SampleExecutor(self._all_rows, _SAMPLE, replace(metadata, weight_range=weight_range))
        self.needs_leaf_rows = self._objective.needs_leaf_rows
        self._calibration_rows = SampleExecutor(self._all_rows, _CALIBRATION, metadata)

    def select_rows(self, round_index: int) -> None:
        (seed,) = derive_seeds(self._seed, 0, 1, _CALIBRATION)
        calibration_sample = RowSample(
            min(_CALIBRATION_ROWS / self._calibration_rows.metadata.n_rows, 1.0), seed
        )
        self._all_rows.apply_update(
            DrawSample(_CALIBRATION, UniformSelector(calibration_sample, self._validation_sample))
        )
        self._all_rows.apply_update(DrawSample(_SAMPLE, self._make_selector(round_index)))

    def prepare_round(self) -> tuple[RoundSetup, InitRoots]:
        setup = self._objective.prepare_measured_round(self.executor)
        return setup, InitRoots(setup.gradients, setup.layout, rounding_seed=self.seeds.rounding)

    def finish_round(self, round_index: int, grown_trees: Sequence[GrownTree]) -> tuple[Tree, ...]:
        trees = tuple(grown.tree for grown in grown_trees)
        # The calibration sample goes first, so that one pass over all rows can update and sample them.
        self._calibration_rows.apply_update(AddTreePredictions(trees))
        selector = self._make_selector(round_index + 1)
        self._all_rows.apply_update(AddTreePredictions(trees, counts_rows=True))
        self._all_rows.apply_update(DrawSample(_SAMPLE, selector))
        return trees

    def correct_row_counts(self, trees: tuple[Tree, ...]) -> tuple[Tree, ...]:
        # The sample's row counts overstate the difficult rows, which would bias SHAP values.
        tree_sizes = np.array([len(tree) for tree in trees])
        leaf_counts = self._all_rows.run_query(LeafCountQuery((int(tree_sizes.sum()),)))
        return tuple(
            replace(tree, n_samples=tree.sum_over_subtrees(counts))
            for tree, counts in zip(trees, np.split(leaf_counts, tree_sizes.cumsum()[:-1]), strict=True)
        )

    def _make_selector(self, round_index: int) -> RowSelector:
        gradients = self._objective.make_gradients(self._calibration_rows)
        sample = self._start_round(round_index)
        return make_gradient_selector(self._calibration_rows, gradients, sample, self._validation_sample)


def make_round_rows(
    executor: Executor,
    objective: Objective,
    sampling_method: str,
    subsample: float,
    validation_sample: RowSample,
    seed: int,
) -> RoundRows:
    """Return the `RoundRows` for these parameters. The choice never depends on the memory or the cluster."""
    arguments = executor, objective, subsample, validation_sample, seed
    if sampling_method == "gradient_based" and subsample < 1:
        return _GradientBasedCopy(*arguments)
    if subsample <= _MAX_COPIED_FRACTION and executor.metadata.n_rows >= _MIN_ROWS_TO_COPY:
        return _UniformCopy(*arguments)
    return RoundRows(*arguments)

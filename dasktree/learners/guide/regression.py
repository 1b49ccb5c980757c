"""GUIDE regression trees (Loh 2002), whose leaves are constant, linear or polynomial models.

A model is fitted in each node, and the rows are labeled by the sign of their residual. A pattern in the signs
shows where the model lacks fit, so the split feature is selected by chi-square tests of the sign against each
feature (curvature tests) and each pair of features (interaction tests). The regressors are uncorrelated with
the residuals and would be selected too rarely, so a bootstrap bias correction scales up their scores.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.criteria import VARIANCE, Criterion, SplitLimits
from dasktree.engine.executor import Executor
from dasktree.engine.nodes import Splits
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.guide.node_models import NodeModelSpec, compute_residual_signs
from dasktree.learners.guide.threshold_search import ThresholdSearch
from dasktree.learners.parameters import build_feature_mask, derive_seeds
from dasktree.learners.task import Task
from dasktree.model.node_types import MAX_MAGNITUDE
from dasktree.stats.array_ops import take_per_row
from dasktree.stats.bias_correction import NULL_SAMPLE_SEED_PURPOSE, estimate_bias_correction
from dasktree.stats.contingency import check_pair_test_limit
from dasktree.stats.least_squares import RegressionDesign
from dasktree.stats.node_batch import NodeBatch, RowLabeler
from dasktree.stats.split_builders import (
    attach_split_info,
    build_splits_from_bins,
    get_node_indices,
    merge_splits,
)
from dasktree.stats.variable_selection import CandidateTests, select_splittable_features
from dasktree.utils.typing import Array

_RSS_TOLERANCE = 1e-9  # As a fraction of the node's weight, since the target has unit variance.


@dataclass(frozen=True, kw_only=True)
class GuideRegressionLearner(FrequencyWeightedLearner):
    """Grows a GUIDE regression tree. The fields are parameters of `GUIDERegressor`."""

    leaf_model: str
    degree: int
    criterion: str
    split_point: str | None
    interactions: bool
    fit_only: Iterable[Any] | None
    """Features that are used in the node models but never split on."""
    split_only: Iterable[Any] | None
    """Features that are split on but never used in the node models."""

    @property
    def error_power(self) -> int:
        """The exponent of the error that pruning minimizes: absolute for robust fits, otherwise squared."""
        return 1 if self.criterion == "least_median" else 2

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        if self.interactions:
            check_pair_test_limit(len(executor.metadata.columns), "set interactions=False")
        finder = self._make_split_finder(executor.metadata, task)
        (seed,) = derive_seeds(self.random_state, 0, 1, NULL_SAMPLE_SEED_PURPOSE)
        correction = estimate_bias_correction(
            task.make_root_batch(executor),
            seed,
            is_corrected=finder.is_regressor,
            run_tests=finder.run_tests,
            is_candidate=finder.may_split,
            prefer_uncorrected=True,
        )
        splitter = self.make_splitter(task, partial(finder.find_splits, correction))
        min_split_weight = max(splitter.min_split_weight, 2 * finder.criterion.limits.min_weight)
        model_spec = finder.model_spec
        has_leaf_models = model_spec.max_terms > 0 or model_spec.is_robust
        return TreeComponents(
            replace(splitter, min_split_weight=min_split_weight),
            allow_local_subtrees=False,
            fit_leaf_models=model_spec.fit_leaf_models if has_leaf_models else None,
        )

    def _make_split_finder(self, metadata: DatasetMetadata, task: Task) -> _SplitFinder:
        is_fit_only = build_feature_mask(metadata, self.fit_only, "fit_only")
        invalid_features = np.flatnonzero(is_fit_only & metadata.is_categorical)
        if len(invalid_features):
            names = [metadata.columns[feature].name for feature in invalid_features]
            raise ValueError(
                f"fit_only must not contain categorical features, which GUIDE uses only to split; "
                f"got {names}. Remove them from fit_only."
            )
        may_fit = ~metadata.is_categorical & ~build_feature_mask(metadata, self.split_only, "split_only")
        is_regressor, is_robust = may_fit & (self.leaf_model != "constant"), self.criterion == "least_median"
        regressors = metadata.ordered_features[is_regressor[metadata.ordered_features]]
        model_spec = NodeModelSpec(regressors, self.leaf_model, self.degree, is_robust)
        min_weight = self.get_min_leaf_weight(task)
        if model_spec.max_terms:  # Require two rows per parameter.
            min_weight = max(min_weight, task.resolve_weight(2 * (model_spec.max_terms + 1)))
        return _SplitFinder(
            model_spec,
            Criterion(VARIANCE, SplitLimits(min_weight=min_weight)),
            is_regressor,
            may_split=~is_fit_only,
            test_interactions=self.interactions,
            uses_median=is_robust if self.split_point is None else self.split_point == "median",
        )


@dataclass(frozen=True, eq=False)
class _SplitFinder:
    """Selects each node's split feature and finds its split."""

    model_spec: NodeModelSpec
    criterion: Criterion
    is_regressor: Array
    """(n_features,): whether the feature is used in the node models."""
    may_split: Array
    """(n_features,): whether the feature may be split on."""
    test_interactions: bool
    uses_median: bool

    @property
    def _threshold_search(self) -> ThresholdSearch:
        return ThresholdSearch(self.model_spec, self.criterion.limits.min_weight, self.uses_median)

    def run_tests(self, batch: NodeBatch) -> CandidateTests:
        """Fit the node models, and run the curvature and interaction tests on their residuals."""
        return self._test_signs(self._relabel_by_sign(batch, self.model_spec.build_design(batch)))

    def find_splits(self, correction: float, batch: NodeBatch) -> Splits:
        """Split the nodes. `correction` multiplies the normal scores of the regressors."""
        design = self.model_spec.build_design(batch)
        by_sign = self._relabel_by_sign(batch, design)
        candidates = self._test_signs(by_sign)
        best_tests, selected, scores = candidates.select_best(
            self.is_regressor, correction, prefer_uncorrected=True
        )
        self._resolve_ordered_pairs(batch, design, candidates.feature_pairs[:, best_tests], selected)

        # Rank the selected feature first. The others are fallbacks in case it has no valid split.
        tested_nodes = np.flatnonzero(take_per_row(candidates.tests.dof, best_tests))
        scores[tested_nodes, selected[tested_nodes]] = MAX_MAGNITUDE
        nodes, features = select_splittable_features(batch, self.criterion, scores)
        is_categorical = batch.metadata.is_categorical[features]
        ordered_nodes, categorical_nodes = nodes[~is_categorical], nodes[is_categorical]
        ordered_splits = self._split_ordered(
            batch.take(ordered_nodes), design[ordered_nodes], features[~is_categorical]
        )
        # Categories are partitioned to minimize the variance of the residual signs.
        categorical_splits = _search_histogram_splits(
            batch.take(categorical_nodes),
            by_sign.take(categorical_nodes),
            self.criterion,
            features[is_categorical],
        )
        splits = merge_splits([ordered_splits, categorical_splits])

        # A fallback feature reports its curvature test, whose index is the feature's.
        split_nodes = get_node_indices(batch, splits)
        reported_tests = np.where(
            splits.feature == selected[split_nodes], best_tests[split_nodes], splits.feature
        )
        statistic, _, log_p = (array[split_nodes, reported_tests] for array in candidates.tests)
        return attach_split_info(splits, statistic=statistic, log_p=log_p)

    def _relabel_by_sign(self, batch: NodeBatch, design: RegressionDesign) -> NodeBatch:
        return batch.relabel(2, RowLabeler(compute_residual_signs, self.model_spec.fit_models(batch, design)))

    def _test_signs(self, by_sign: NodeBatch) -> CandidateTests:
        """Run the tests, and discard those that involve a feature that may not be split on."""
        candidates = CandidateTests.from_batch(by_sign, self.test_interactions)
        candidates.tests.dof[:, ~self.may_split[candidates.feature_pairs].all(axis=0)] = 0
        return candidates

    def _resolve_ordered_pairs(
        self, batch: NodeBatch, design: RegressionDesign, best_pairs: Array, selected: Array
    ) -> None:
        """Where the best test is of two regressors, select the one whose split at its mean fits better.

        The fit is measured by the residual sum of squares (RSS). With constant models, this applies to any
        two ordered features. `best_pairs` has shape (2, n_nodes), and `selected` is updated in place.
        """
        is_eligible = self.is_regressor if self.model_spec.max_terms else ~batch.metadata.is_categorical
        nodes = np.flatnonzero((best_pairs[0] != best_pairs[1]) & is_eligible[best_pairs].all(axis=0))
        if not len(nodes):
            return
        batch, design, (first, second) = batch.take(nodes), design[nodes], best_pairs[:, nodes]
        first_rss = self._threshold_search.compute_mean_split_rss(batch, design, first)
        second_rss = self._threshold_search.compute_mean_split_rss(batch, design, second)
        selected[nodes] = np.where(
            second_rss < first_rss - _RSS_TOLERANCE * batch.node_weights, second, first
        )

    def _split_ordered(self, batch: NodeBatch, design: RegressionDesign, features: Array) -> Splits:
        if self.uses_median or self.model_spec.max_terms:
            return self._threshold_search.find_splits(batch, design, features)
        # The histograms suffice to minimize the RSS of constant models.
        return _search_histogram_splits(batch, batch, self.criterion, features)


def _search_histogram_splits(
    batch: NodeBatch, scoring_batch: NodeBatch, criterion: Criterion, features: Array
) -> Splits:
    """Split the nodes of `batch` where `criterion` is best on the histograms of `scoring_batch`.

    Both batches have the same nodes. A node without a valid split is omitted.
    """
    is_splittable = scoring_batch.find_best_gains(criterion, features) >= 0
    batch, scoring_batch = batch.take(is_splittable), scoring_batch.take(is_splittable)
    bin_stats = batch.get_bin_statistics(features[is_splittable])
    return build_splits_from_bins(batch, bin_stats, scoring_batch.find_best_entry_sides(criterion, bin_stats))

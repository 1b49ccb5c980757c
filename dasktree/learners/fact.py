"""FACT (Loh and Vanichsetakul 1988): classification trees that split by linear discriminant analysis (LDA).

Categorical features are converted to discriminant coordinates. The feature with the largest ANOVA F ratio is
split by LDA into at most one child per class. If no ratio reaches `f_threshold`, Levene's test may select a
split on the absolute deviation from the mean instead. With `linear_splits`, LDA uses all features at once.
A split is kept only if it lowers the misclassification cost on the training rows.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.task import Task
from dasktree.model.node_types import LinearTest, Surrogate
from dasktree.stats.array_ops import argmax_with_tolerance, repeat_indices, sum_by_group
from dasktree.stats.discriminant import build_lda_splits
from dasktree.stats.moments import Moments, compute_bin_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.significance import SignificanceResult, combine_feature_tests
from dasktree.stats.split_builders import (
    attach_split_info,
    build_empty_splits,
    complete_child_sums,
    get_node_indices,
)
from dasktree.stats.split_variable import SplitVariable
from dasktree.stats.variable_selection import ClassProfile, FeatureSelection
from dasktree.utils.typing import Array

# Linear splits drop the principal components whose variance is below this fraction of the largest.
_MIN_COMPONENT_VARIANCE_RATIO = 0.05


@dataclass(frozen=True, kw_only=True)
class FactLearner(FrequencyWeightedLearner):
    """Grows a FACT tree. The fields are parameters of `FACTClassifier`."""

    linear_splits: bool
    min_samples_class: int | float
    """A node is split only if at least two classes have this many rows."""
    f_threshold: float
    """The F ratio that counts as significant."""

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        splitter = self.make_splitter(task, partial(self._find_splits, task))
        return TreeComponents(splitter, allow_local_subtrees=False)

    def _find_splits(self, task: Task, batch: NodeBatch) -> Splits:
        n_large_classes = (batch.class_counts >= task.resolve_weight(self.min_samples_class)).sum(axis=1)
        batch = batch.take(n_large_classes > 1)
        if not len(batch):
            return build_empty_splits(batch)
        profile = ClassProfile.from_batch(batch)
        if self.linear_splits:
            splits = build_lda_splits(batch, profile.standardize_features(), _MIN_COMPONENT_VARIANCE_RATIO)
        else:
            splits = complete_child_sums(batch, self._find_univariate_splits(profile))
        node_risks = task.cost_model.compute_risks(batch.nodes.sums[get_node_indices(batch, splits)])
        child_risks = task.cost_model.compute_risks(splits.child_sums)
        split_risks = sum_by_group(repeat_indices(splits.n_children), child_risks, len(node_risks))
        return splits.take(np.flatnonzero(split_risks < node_risks * (1 - TIE_TOLERANCE)))

    def _find_univariate_splits(self, profile: ClassProfile) -> Splits:
        batch, moments = profile.batch, _compute_coordinate_moments(profile)
        selection = self._select_features(profile, _impute_class_means(batch, moments).run_anova())
        variable = SplitVariable.from_features(batch, selection.features, selection.uses_deviation)
        thresholds, _ = variable.compute_lda_thresholds(_impute_class_means(batch, variable.moments))
        splits = variable.build_splits(thresholds)
        nodes = get_node_indices(batch, splits)
        surrogates = _build_centroid_surrogates(profile, moments, variable, thresholds, nodes)
        selection = selection.take(nodes)
        return attach_split_info(
            splits, statistic=selection.statistic, log_p=selection.log_p, surrogates=surrogates
        )

    def _select_features(self, profile: ClassProfile, f_tests: SignificanceResult) -> FeatureSelection:
        """Select by F ratio. `f_tests` has the ordered features first, and then the categorical ones."""
        metadata = profile.batch.metadata
        features = np.concatenate([metadata.ordered_features, metadata.categorical_features])
        tests = combine_feature_tests(len(features), (features, f_tests))
        best_features = argmax_with_tolerance(np.where(tests.dof > 0, tests.statistic, -np.inf))
        selection = FeatureSelection.from_tests(tests, best_features)
        nodes = np.flatnonzero(selection.statistic < self.f_threshold)
        if len(nodes):
            levene_tests = profile.run_levene_tests(nodes)
            is_significant = levene_tests.statistic.max(axis=1) >= self.f_threshold
            selection.override_with_levene(nodes, levene_tests, is_significant)
        return selection


def _compute_coordinate_moments(profile: ClassProfile) -> Moments:
    """Return the moments of the ordered features, followed by those of the discriminant coordinates."""
    batch = profile.batch
    by_pair = np.array(
        compute_bin_moments(profile.categories, profile.category_counts, profile.category_scores)
    )
    categorical_moments = by_pair.reshape(3, len(batch), -1, batch.n_labels).swapaxes(2, 3)
    return Moments(*np.ascontiguousarray(np.concatenate([profile.moments, categorical_moments], axis=3)))


def _impute_class_means(batch: NodeBatch, moments: Moments) -> Moments:
    """Return the moments after replacing missing values with their class mean, which changes only weights."""
    return moments._replace(weight=batch.class_counts[:, :, None] * (moments.weight > 0))


def _build_centroid_surrogates(
    profile: ClassProfile, moments: Moments, variable: SplitVariable, thresholds: Array, nodes: Array
) -> list[tuple[Surrogate, ...]]:
    """For each of `nodes`, build the surrogate that routes the rows whose split feature is missing.

    Such a row is assigned to the class whose centroid is nearest in the other standardized features, and
    takes the branch of that class's mean or mode. The nearest centroid c maximizes c'z - c'c / 2, a linear
    test.
    """
    standardized = profile.standardize_features()
    scales = standardized.scales * (standardized.features != variable.features[:, None])
    centroids = (moments.mean - standardized.centers[:, None]) * scales[:, None] * (moments.weight > 0)
    intercepts = -(centroids * centroids).sum(axis=2) / 2
    class_branches = variable.compute_branches(thresholds, variable.class_imputed_values)
    has_class = variable.moments.weight[:, :, 0] > 0
    surrogates: list[tuple[Surrogate, ...]] = []
    for node in nodes.tolist():
        classes = has_class[node]
        functions, used_columns = standardized.build_linear_functions(
            profile.batch.metadata, node, centroids[node, classes], intercepts[node, classes]
        )
        test = LinearTest(functions, class_branches[node, classes])
        surrogates.append((Surrogate(test),) if len(used_columns) else ())
    return surrogates

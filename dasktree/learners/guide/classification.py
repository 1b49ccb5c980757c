"""GUIDE classification trees (Loh 2009).

Each node is split by the first of these steps that applies, where K is the number of non-constant features:

1. A feature whose chi-square test of the class (its main effect) is significant at alpha / K.
2. A pair of features whose interaction is significant at alpha / (K (K - 1)), by a search two levels deep.
3. With `linear_splits`, a significant linear combination of two ordered features.
4. The feature with the most significant main effect, although it is not significant.

Ordered features are grouped into intervals for the tests, and all statistics are converted to one degree of
freedom. Thresholds minimize the Gini impurity. `linear_splits="first"` tries a linear split before step 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dasktree.engine.criteria import VARIANCE, Criterion, SplitLimits
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM
from dasktree.engine.nodes import Splits
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.guide.bivariate_splits import find_best_bivariate_axes
from dasktree.learners.guide.interaction_splits import find_two_level_splits
from dasktree.learners.guide.nonparametric_leaves import fit_nonparametric_leaves
from dasktree.learners.task import Task
from dasktree.stats.array_ops import argmax_with_tolerance
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.contingency import BinGrouping, check_pair_test_limit, run_pair_tests
from dasktree.stats.moments import Moments, compute_feature_moments
from dasktree.stats.node_batch import NodeBatch, iterate_with_histograms
from dasktree.stats.oblique_splits import build_linear_tests, find_best_thresholds
from dasktree.stats.significance import SignificanceResult, apply_wilson_hilferty
from dasktree.stats.split_builders import (
    attach_split_info,
    build_best_splits,
    build_empty_splits,
    build_splits_from_tests,
    get_node_indices,
    merge_splits,
)
from dasktree.stats.variable_selection import select_splittable_features
from dasktree.utils.typing import Array

# A node needs this many rows per class for an ordered feature to be tested with one more interval.
_MIN_ROWS_PER_CLASS_FOR_QUARTERS = 20  # In a main effect test.
_MIN_ROWS_PER_CLASS_FOR_THIRDS = 45  # In an interaction test.

# Interval edges, in standard deviations from the mean and padded with infinity. They would divide a uniform
# distribution equally.
_SQRT_3 = math.sqrt(3)
_HALVES = [0, np.inf, np.inf]
_THIRDS = [-_SQRT_3 / 3, _SQRT_3 / 3, np.inf]
_QUARTERS = [-_SQRT_3 / 2, 0, _SQRT_3 / 2]

# A linear split is fitted to the rows within this many standard deviations of their class mean.
_MAX_DEVIATIONS = 2.0
# No rule is published for linear_splits="first". This value reproduces the iris tree of Loh (2014).
_MAX_DEVIATIONS_IF_FIRST = 2.5
_ROUNDING_TOLERANCE = 1e-9


class _NodeTests(NamedTuple):
    """The results of steps 1 and 2 for each node."""

    moments: Moments
    """The moments of the ordered features."""
    main_effects: SignificanceResult
    """(n_nodes, n_features)."""
    has_main_effect: Array
    """(n_nodes,): whether some main effect is significant."""
    interaction_pairs: Array
    """(n_nodes, 2): the features of a significant interaction in a node without a main effect, or -1."""
    interaction: SignificanceResult
    """(n_nodes,): the test of that pair."""


# Called as `strategy(batch, criterion, tests, is_pending)`. Splits some of the nodes that are still pending.
_SplitStrategy = Callable[[NodeBatch, Criterion, _NodeTests, Array], Splits]


@dataclass(frozen=True, kw_only=True)
class GuideClassificationLearner(FrequencyWeightedLearner):
    """Grows a GUIDE classification tree. The fields are parameters of `GUIDEClassifier`."""

    alpha: float
    """The significance level, before the Bonferroni adjustment."""
    interactions: bool
    linear_splits: bool | str
    leaf_model: str

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        has_leaf_models = self.leaf_model != "constant"
        if self.linear_splits and has_leaf_models:
            raise ValueError(
                f"leaf_model={self.leaf_model!r} cannot be combined with "
                f"linear_splits={self.linear_splits!r}. Set leaf_model='constant' or linear_splits=False."
            )
        if self.interactions or self.linear_splits:
            n_features = len(executor.metadata.columns)
            check_pair_test_limit(n_features, "set interactions=False and linear_splits=False")
        # The variance of the class indicators is the Gini impurity.
        criterion = Criterion(VARIANCE, SplitLimits(min_weight=self.get_min_leaf_weight(task)))
        return TreeComponents(
            self.make_splitter(task, partial(self._find_splits, criterion)),
            allow_local_subtrees=False,
            fit_leaf_models=self._fit_leaf_models if has_leaf_models else None,
        )

    def _find_splits(self, criterion: Criterion, batch: NodeBatch) -> Splits:
        """Apply each strategy to the nodes that the earlier ones did not split.

        Steps 1 and 4 are both the last strategy, since steps 2 and 3 skip the nodes that have a main effect.
        """
        strategies: list[_SplitStrategy] = []
        if self.linear_splits == "first":
            strategies.append(partial(self._split_on_linear_combinations, is_first=True))
        strategies.append(_split_on_interactions)
        if self.linear_splits:
            strategies.append(partial(self._split_on_linear_combinations, is_first=False))
        strategies.append(_split_on_main_effects)

        tests, is_pending, parts = self._run_tests(batch), np.ones(len(batch), bool), []
        for strategy in strategies:
            splits = strategy(batch, criterion, tests, is_pending)
            is_pending[get_node_indices(batch, splits)] = False
            parts.append(splits)
        return merge_splits(parts)

    def _run_tests(self, batch: NodeBatch) -> _NodeTests:
        bin_stats = batch.get_bin_statistics(batch.all_features)
        moments = compute_feature_moments(batch, batch.ordered_features)
        grouping = _group_bins(batch, bin_stats, moments, _choose_main_effect_edges(batch))
        main_effects = apply_wilson_hilferty(grouping.run_pearson_tests(batch))
        n_varying = (bin_stats.n_entries_per_pair > 1).reshape(len(batch), -1).sum(axis=1)
        has_main_effect = main_effects.log_p.min(axis=1) < np.log(self.alpha / np.maximum(n_varying, 1))

        interaction_pairs, interaction = np.full((len(batch), 2), -1), np.zeros((3, len(batch)))
        nodes = np.flatnonzero(~has_main_effect & (n_varying > 1))
        if self.interactions and len(nodes):
            best_pairs, pair_tests = _find_best_interactions(batch.take(nodes), moments.take(nodes))
            is_significant = self._is_significant_pair(pair_tests, n_varying[nodes])
            interaction_pairs[nodes[is_significant]] = best_pairs[is_significant]
            interaction[:, nodes] = pair_tests
        return _NodeTests(
            moments, main_effects, has_main_effect, interaction_pairs, SignificanceResult(*interaction)
        )

    def _is_significant_pair(self, tests: SignificanceResult, n_features: Array) -> Array:
        return tests.log_p < np.log(self.alpha / (n_features * (n_features - 1)))

    def _split_on_linear_combinations(
        self, batch: NodeBatch, criterion: Criterion, tests: _NodeTests, is_pending: Array, *, is_first: bool
    ) -> Splits:
        """Split on a significant combination of two ordered features.

        As the first strategy, this tries only the two features with the most significant main effects.
        Otherwise it tries all pairs, in the nodes that have no significant main effect.
        """
        ordered_features = batch.metadata.ordered_features
        is_varying = tests.moments.pool_labels().sum_squares[:, 0] > 0
        n_varying = is_varying.sum(axis=1)
        nodes = np.flatnonzero(is_pending & (is_first | ~tests.has_main_effect) & (n_varying > 1))
        if not len(nodes):
            return build_empty_splits(batch)
        batch = batch.take(nodes)
        scores = np.where(is_varying, tests.main_effects.neg_log_p[:, ordered_features], -np.inf)[nodes]
        ranked_columns = (-scores).argsort(axis=1, kind="stable")
        columns = np.sort(ranked_columns[:, :2] if is_first else ranked_columns, axis=1)
        standardized, axes, pair_tests = find_best_bivariate_axes(
            batch,
            ordered_features[columns],
            tests.moments.take(nodes).select_columns(columns),
            _choose_main_effect_edges(batch),
            _MAX_DEVIATIONS_IF_FIRST if is_first else _MAX_DEVIATIONS,
        )

        significant = np.flatnonzero(self._is_significant_pair(pair_tests, n_varying[nodes]))
        gains, thresholds = find_best_thresholds(
            batch.take(significant), criterion, standardized[significant], axes[significant]
        )
        axes[significant, -1] -= thresholds
        accepted = significant[gains > 0]
        linear_tests, gain_fractions = build_linear_tests(batch, standardized, accepted, axes)
        splits = build_splits_from_tests(batch.take(accepted), linear_tests, gain_fractions)
        return attach_split_info(
            splits, statistic=pair_tests.statistic[accepted], log_p=pair_tests.log_p[accepted]
        )

    def _fit_leaf_models(self, batch: NodeBatch) -> tuple[Array, None]:
        """Fit a model in each impure node, on the feature or the pair that the tests select there.

        Return a model or None for each node, and None for the training risks, which need another pass.
        """
        models, impure_nodes = np.full(len(batch), None), np.flatnonzero(batch.is_impure)
        for indices, sub_batch in iterate_with_histograms(batch.take(impure_nodes)):
            tests = self._run_tests(sub_batch)
            best_features = argmax_with_tolerance(tests.main_effects.neg_log_p)
            pairs = np.where(tests.interaction_pairs < 0, best_features[:, None], tests.interaction_pairs)
            nodes = np.flatnonzero(tests.main_effects.dof.any(axis=1))
            models[impure_nodes[indices[nodes]]] = fit_nonparametric_leaves(
                sub_batch.take(nodes), pairs[nodes], use_kernel=self.leaf_model == "kernel"
            )
        return models, None


def _split_on_interactions(
    batch: NodeBatch, criterion: Criterion, tests: _NodeTests, is_pending: Array
) -> Splits:
    nodes = np.flatnonzero(is_pending & (tests.interaction_pairs[:, 0] >= 0))
    if not len(nodes):
        return build_empty_splits(batch)
    splits = find_two_level_splits(
        batch.take(nodes), tests.interaction_pairs[nodes], criterion.limits.min_weight
    )
    statistic, _, log_p = (array[get_node_indices(batch, splits)] for array in tests.interaction)
    return attach_split_info(splits, statistic=statistic, log_p=log_p)


def _split_on_main_effects(
    batch: NodeBatch, criterion: Criterion, tests: _NodeTests, is_pending: Array
) -> Splits:
    scores = np.where(is_pending[:, None], tests.main_effects.neg_log_p, -np.inf)
    nodes, features = select_splittable_features(batch, criterion, scores)
    splits = build_best_splits(batch.take(nodes), criterion, features)
    statistic, _, log_p = (array[nodes, features] for array in tests.main_effects)
    return attach_split_info(splits, statistic=statistic, log_p=log_p)


def _find_best_interactions(batch: NodeBatch, moments: Moments) -> tuple[Array, SignificanceResult]:
    """Return each node's most significant pair of features, with shape (n_nodes, 2), and its test."""
    edges = np.where(_has_rows_per_class(batch, _MIN_ROWS_PER_CLASS_FOR_THIRDS)[:, None], _THIRDS, _HALVES)
    grouping = _group_bins(batch, batch.get_bin_statistics(batch.all_features), moments, edges)
    tests = apply_wilson_hilferty(run_pair_tests(batch, grouping))
    best = argmax_with_tolerance(tests.neg_log_p)
    pairs = np.column_stack(np.triu_indices(len(batch.metadata.columns), 1))
    return pairs[best], tests.take_per_node(best)


def _choose_main_effect_edges(batch: NodeBatch) -> Array:
    """Return the (n_nodes, 3) interval edges of the main effect tests."""
    return np.where(_has_rows_per_class(batch, _MIN_ROWS_PER_CLASS_FOR_QUARTERS)[:, None], _QUARTERS, _THIRDS)


def _has_rows_per_class(batch: NodeBatch, min_rows: int) -> Array:
    """Return whether each node averages at least `min_rows` over the classes that it contains."""
    n_classes = np.count_nonzero(batch.nodes.sums[:, SUM:], axis=1)
    return batch.node_weights * (1 + _ROUNDING_TOLERANCE) >= min_rows * n_classes


def _group_bins(batch: NodeBatch, bin_stats: BinStatistics, moments: Moments, edges: Array) -> BinGrouping:
    """Group each ordered feature at mean + edge * std, for the (n_nodes, 3) `edges`.

    All rows of a bin go where its midpoint does, and a value on an edge goes below it.
    """
    metadata, pooled = batch.metadata, moments.pool_labels()
    means, stds = pooled.mean[:, 0, :, None], np.sqrt(pooled.variance[:, 0, :, None])
    thresholds = np.full((len(batch), len(metadata.columns), 3), np.inf)
    # A standard deviation of 0 times an infinite edge is NaN, which no value exceeds either.
    with np.errstate(invalid="ignore"):
        thresholds[:, metadata.ordered_features] = means + stds * (edges[:, None] + _ROUNDING_TOLERANCE)
    groups = bin_stats.group_by_thresholds(metadata, thresholds.reshape(-1, 3))
    return BinGrouping.from_ordered_groups(batch, bin_stats, groups)

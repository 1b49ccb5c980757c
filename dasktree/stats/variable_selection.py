"""Selection of each node's split feature by significance tests, before any threshold is searched.

An exhaustive search favors features that allow many splits. Testing first avoids that selection bias.
`ClassProfile` implements the ANOVA and Levene tests of FACT, QUEST and CRUISE 1D. `CandidateTests` implements
the chi-square tests of features and pairs of CRUISE 2D and GUIDE regression.

An ordered feature is any feature that is not categorical. An entry of a `BinStatistics` is one non-empty bin
of a (node, feature) pair. A pass is one scan of the nodes' rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dasktree.engine.criteria import Criterion
from dasktree.stats.array_ops import argmax_with_tolerance, take_per_row
from dasktree.stats.bin_statistics import BinStatistics, replace_bin_weights
from dasktree.stats.contingency import BinGrouping, run_pair_tests
from dasktree.stats.cross_products import StandardizedFeatures
from dasktree.stats.discriminant import compute_category_scores
from dasktree.stats.moments import Moments, compute_absolute_deviation_moments, compute_feature_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.significance import SignificanceResult, combine_feature_tests, run_pearson_test
from dasktree.utils.typing import Array


def select_splittable_features(
    batch: NodeBatch, criterion: Criterion, scores: Array, max_candidates: float = math.inf
) -> tuple[Array, Array]:
    """Select each node's highest-scoring feature that has a valid split under `criterion`.

    `scores` has shape (n_nodes, n_features). Only the `max_candidates` highest finite scores are considered.
    Return the indices of the nodes that have such a feature, and those features.
    """
    features = argmax_with_tolerance(scores)
    has_feature = take_per_row(scores, features) > -np.inf
    nodes = np.flatnonzero(has_feature)
    retry_nodes = nodes[batch.take(nodes).find_best_gains(criterion, features[nodes]) < 0]
    if len(retry_nodes):
        retry_batch, retry_scores = batch.take(retry_nodes), scores[retry_nodes]
        ranks = (-retry_scores).argsort(axis=1, kind="stable").argsort(axis=1)
        is_splittable = retry_batch.find_best_gains(criterion, retry_batch.all_features) >= 0
        retry_scores = np.where(is_splittable & (ranks < max_candidates), retry_scores, -np.inf)
        features[retry_nodes] = argmax_with_tolerance(retry_scores)
        has_feature[retry_nodes] = retry_scores.max(axis=1) > -np.inf
    return np.flatnonzero(has_feature), features[has_feature]


class FeatureSelection(NamedTuple):
    """The selected feature of each node, and the test that selected it."""

    features: Array
    uses_deviation: Array
    """Whether the classes differ in the absolute deviation from the mean, rather than in the value itself."""
    statistic: Array
    log_p: Array
    feature_scores: Array
    """(n_nodes, n_features): the significance of each feature's main effect. Higher is more significant."""

    @classmethod
    def from_tests(cls, tests: SignificanceResult, features: Array) -> Self:
        """Select `features`, given the (n_nodes, n_features) tests."""
        selected = tests.take_per_node(features)
        return cls(
            features, np.zeros(len(features), bool), selected.statistic, selected.log_p, tests.neg_log_p
        )

    def take(self, nodes: Array) -> Self:
        """Select some nodes."""
        return type(self)._make(array[nodes] for array in self)

    def override_with_levene(self, nodes: Array, tests: SignificanceResult, is_significant: Array) -> None:
        """Switch, in place, to the feature with the best Levene test wherever `is_significant`.

        `tests` and `is_significant` have a row for each of `nodes`.
        """
        best = self.from_tests(tests, argmax_with_tolerance(tests.neg_log_p)).take(is_significant)
        nodes = nodes[is_significant]
        self.features[nodes] = best.features
        self.uses_deviation[nodes] = True
        self.statistic[nodes] = best.statistic
        self.log_p[nodes] = best.log_p


class ClassProfile(NamedTuple):
    """The distribution of every feature's non-missing values within each node and class."""

    batch: NodeBatch
    moments: Moments
    """The moments of the ordered features."""
    categories: BinStatistics
    """The non-missing bins of the categorical features."""

    @classmethod
    def from_batch(cls, batch: NodeBatch) -> Self:
        """Compute the profile, which takes a pass unless the histograms determine all moments."""
        moments = compute_feature_moments(batch, batch.ordered_features)
        return cls(batch, moments, batch.get_bin_statistics(batch.categorical_features).non_missing)

    @property
    def category_counts(self) -> Array:
        """(n_classes, n_entries): the class counts of each category, without class weights."""
        return self.batch.remove_class_weights(self.categories.sums)

    @property
    def category_scores(self) -> Array:
        """(n_entries,): the discriminant coordinate of each category."""
        return compute_category_scores(self.categories, self.category_counts)

    def run_main_effect_tests(self) -> SignificanceResult:
        """Run an ANOVA F test for each ordered feature, and Pearson's test for each categorical feature."""
        metadata = self.batch.metadata
        pearson_tests = run_pearson_test(self.categories.pair_offsets, self.category_counts)
        return combine_feature_tests(
            len(metadata.columns),
            (metadata.ordered_features, self.moments.run_anova()),
            (metadata.categorical_features, pearson_tests.reshape(len(self.batch), -1)),
        )

    def run_levene_tests(self, nodes: Array) -> SignificanceResult:
        """Run Levene's test, an ANOVA of |x - class mean|, for each ordered feature of `nodes`.

        The result has shape (len(nodes), n_features). It takes one pass.
        """
        batch, metadata = self.batch.take(nodes), self.batch.metadata
        deviations = compute_absolute_deviation_moments(
            batch, batch.ordered_features, self.moments.take(nodes)
        )
        return combine_feature_tests(
            len(metadata.columns), (metadata.ordered_features, deviations.run_anova())
        )

    def select_features(self, alpha: float) -> FeatureSelection:
        """Select features by the rule of QUEST (Loh and Shih 1997), for K features of which K1 are ordered.

        The most significant main effect wins, unless its p-value is at least alpha / K and some Levene test
        has a p-value below alpha / (K + K1).
        """
        n_features, n_ordered = len(self.batch.metadata.columns), len(self.batch.metadata.ordered_features)
        tests = self.run_main_effect_tests()
        selection = FeatureSelection.from_tests(tests, argmax_with_tolerance(tests.neg_log_p))
        nodes = np.flatnonzero(selection.log_p >= math.log(alpha / n_features))
        if n_ordered and len(nodes):
            levene_tests = self.run_levene_tests(nodes)
            is_significant = levene_tests.log_p.min(axis=1) < math.log(alpha / (n_features + n_ordered))
            selection.override_with_levene(nodes, levene_tests, is_significant)
        return selection

    def standardize_features(self) -> StandardizedFeatures:
        """Standardize the ordered features, followed by the discriminant coordinates of the others."""
        ordered = StandardizedFeatures.from_moments(self.batch.ordered_features, self.moments)
        categories = _restore_sample_weights(self.batch, self.categories)
        return ordered.append_categorical(self.batch.metadata, categories, self.category_scores)


@dataclass(frozen=True, eq=False)
class CandidateTests:
    """Chi-square tests of the label against each feature, followed by those against each pair of features.

    An ordered feature is grouped at its quartiles when tested alone, and at its median in a pair.
    """

    tests: SignificanceResult
    """(n_nodes, n_tests). Test i is that of feature i, for i below n_features."""
    feature_pairs: Array
    """(2, n_tests): the features of each test. A single feature appears twice."""

    @classmethod
    def from_batch(cls, batch: NodeBatch, test_pairs: bool = True) -> Self:
        """Test as GUIDE does: missing values form a group, and a value equal to a quartile is below it."""
        bin_stats = batch.get_bin_statistics(batch.all_features)
        return cls._from_quartiles(
            batch, bin_stats, bin_stats.group_by_quantiles(4), test_pairs, skip_missing=False
        )

    @classmethod
    def from_available_cases(cls, batch: NodeBatch) -> Self:
        """Test as CRUISE does: missing values are left out, and a value equal to a quartile is above it."""
        bin_stats = batch.get_bin_statistics(batch.all_features).non_missing
        quartiles = _group_by_quartiles_inclusive(_restore_sample_weights(batch, bin_stats))
        return cls._from_quartiles(batch, bin_stats, quartiles, test_pairs=True, skip_missing=True)

    @classmethod
    def _from_quartiles(
        cls,
        batch: NodeBatch,
        bin_stats: BinStatistics,
        quartiles: Array,
        test_pairs: bool,
        skip_missing: bool,
    ) -> Self:
        features = np.arange(len(batch.metadata.columns))
        single_tests = BinGrouping.from_ordered_groups(batch, bin_stats, quartiles).run_pearson_tests(batch)
        if not test_pairs:
            return cls(single_tests, np.stack([features, features]))
        # Quartile groups 1 and 2 become 1, groups 3 and 4 become 2, and missing values remain 0.
        halves = BinGrouping.from_ordered_groups(batch, bin_stats, (quartiles + 1) // 2)
        pair_tests = run_pair_tests(batch, halves, skip_missing)
        feature_pairs = np.column_stack([[features, features], np.triu_indices(len(features), 1)])
        return cls(SignificanceResult(*np.concatenate([single_tests, pair_tests], axis=2)), feature_pairs)

    @cached_property
    def _normal_scores(self) -> Array:
        """The z with P(|Z| > z) = p for each test, or -inf where no test was possible."""
        from scipy.special import ndtri_exp  # SciPy is slow to import, and few learners need it.

        return np.where(self.tests.dof > 0, np.abs(ndtri_exp(self.tests.log_p - math.log(2))), -np.inf)

    def select_best(
        self, is_corrected: Array, correction: float, prefer_uncorrected: bool
    ) -> tuple[Array, Array, Array]:
        """Return each node's best test, its selected feature, and the (n_nodes, n_features) feature scores.

        Tests are compared by their normal scores. The score of a test that involves only features marked in
        `is_corrected` is multiplied by the bias `correction`. If a pair wins, its member with the higher
        single score is selected. With `prefer_uncorrected`, a pair that has exactly one uncorrected member
        selects that member instead.
        """
        scores = self._normal_scores * np.where(is_corrected[self.feature_pairs].all(axis=0), correction, 1.0)
        best_tests = argmax_with_tolerance(scores)
        first, second = self.feature_pairs[:, best_tests]
        selects_second = take_per_row(scores, second) > take_per_row(scores, first)
        if prefer_uncorrected:
            is_mixed_pair = is_corrected[first] != is_corrected[second]
            selects_second = np.where(is_mixed_pair, is_corrected[first], selects_second)
        return best_tests, np.where(selects_second, second, first), scores[:, : len(is_corrected)]


def _restore_sample_weights(batch: NodeBatch, bin_stats: BinStatistics) -> BinStatistics:
    """Return `bin_stats` with entry weights that do not include the class weights."""
    # Unlike sum, cumsum always adds in index order.
    return replace_bin_weights(bin_stats, batch.remove_class_weights(bin_stats.sums).cumsum(axis=0)[-1])


def _group_by_quartiles_inclusive(bin_stats: BinStatistics) -> Array:
    """Group non-missing entries like `group_by_quantiles(4)`, but put a value equal to a quartile above it.

    The minimum always stays in group 1. Otherwise a feature that mostly equals it would have only one group.
    """
    is_first = np.diff(bin_stats.pair_indices, prepend=-1) != 0
    is_last = np.diff(bin_stats.pair_indices, append=-1) != 0
    next_entry_groups = np.roll(bin_stats.group_by_quantiles(4), -1)
    return np.select([is_first, is_last], [1, 4], next_entry_groups)

"""Conditional inference trees (Hothorn, Hornik and Zeileis 2006), with the details of R's partykit.

Each feature is tested for independence from the target by the quadratic form of a permutation statistic,
which is asymptotically chi-square. For n rows it has the closed form (n - 1) times the fraction of variance
explained, or (n - 1) / n times Pearson's statistic if both variables are nominal. The most significant
feature gets the binary split that maximizes the same statistic. Growth stops when no adjusted p-value is
below alpha. Each test omits the rows where its feature is missing.

An *entry* of a `BinStatistics` is one non-empty bin of one (node, feature) *pair*, and bin 0 holds the
missing values.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.criteria import PEARSON, VARIANCE, CategoricalSplitOptions, Criterion, SplitLimits
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import WEIGHT
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import MAX_EXHAUSTIVE_MULTICLASS, TIE_TOLERANCE
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.task import Task
from dasktree.model.node_types import Surrogate
from dasktree.stats.array_ops import repeat_indices, safe_divide
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.design_effects import compute_feature_effects
from dasktree.stats.moments import (
    compute_feature_moments,
    compute_target_correlations,
    compute_target_moments,
)
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.significance import (
    SignificanceResult,
    combine_feature_tests,
    run_chi_square_test,
    run_pearson_test,
)
from dasktree.stats.split_builders import (
    THRESHOLD_LEFT_MAX,
    attach_split_info,
    build_best_splits,
    get_node_indices,
    merge_splits,
)
from dasktree.stats.surrogates import attach_surrogates, choose_majority_side, relabel_by_child
from dasktree.stats.variable_selection import select_splittable_features
from dasktree.utils.typing import Array

# A node stays a leaf if none of this many most significant features has a valid split.
_MAX_CANDIDATE_FEATURES = 2
_CATEGORICAL_OPTIONS = CategoricalSplitOptions(max_exhaustive_categories=MAX_EXHAUSTIVE_MULTICLASS)
_SURROGATE_CRITERION = Criterion(PEARSON, SplitLimits(), skips_missing=True, categorical=_CATEGORICAL_OPTIONS)
# Below this log p-value, 1 - (1 - p)^k equals k * p to machine precision.
_SMALL_LOG_P = -50


@dataclass(frozen=True, kw_only=True)
class CTreeLearner(FrequencyWeightedLearner):
    """Grows a conditional inference tree. The fields are parameters of the two CTree estimators."""

    alpha: float
    """A node is split only if a feature's adjusted p-value is below this."""
    min_node_fraction: float
    """The minimum fraction of a node's weight in each child (partykit's minprob)."""
    max_surrogates: int

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        limits = SplitLimits(
            min_weight=self.get_min_leaf_weight(task),
            min_weight_fraction=self.min_node_fraction * (1 - TIE_TOLERANCE),
        )
        kind = PEARSON if self.is_classification else VARIANCE
        criterion = Criterion(kind, limits, skips_missing=True, categorical=_CATEGORICAL_OPTIONS)
        splitter = self.make_splitter(task, partial(self._find_splits, task, criterion))
        return TreeComponents(splitter, allow_local_subtrees=False)

    def _find_splits(self, task: Task, criterion: Criterion, batch: NodeBatch) -> Splits:
        tests = _run_classification_tests(batch) if batch.is_classification else _run_regression_tests(batch)
        if task.needs_design_effects:
            tests = run_chi_square_test(tests.statistic / compute_feature_effects(batch), tests.dof)
        adjusted_log_p = _adjust_log_p_values(tests)
        scores = np.where(adjusted_log_p < array_math.log(self.alpha), tests.neg_log_p, -np.inf)
        splits = _search_splits_with_min_fraction(batch, criterion, scores)
        child_weights = splits.child_sums[:, WEIGHT].reshape(-1, 2).T
        missing_branch = choose_majority_side(
            child_weights, tie_sides=1 - _find_first_children(batch, splits)
        )
        if self.max_surrogates and len(splits.node_id):
            splits = self._add_surrogates(batch, splits)
        splits = splits._replace(missing_branch=missing_branch)
        selected = get_node_indices(batch, splits), splits.feature
        return attach_split_info(splits, statistic=tests.statistic[selected], log_p=adjusted_log_p[selected])

    def _add_surrogates(self, batch: NodeBatch, splits: Splits) -> Splits:
        """Find surrogates by the same tests and split search as the primary splits."""
        # The same nodes, with each row's child as its class.
        by_child = relabel_by_child(batch, splits)
        is_splittable = by_child.find_best_gains(_SURROGATE_CRITERION, by_child.all_features) > 0
        scores = np.where(is_splittable, _run_classification_tests(by_child).neg_log_p, -np.inf)
        splits = attach_surrogates(
            batch, splits, by_child, scores, self.max_surrogates, _assign_surrogate_sides, THRESHOLD_LEFT_MAX
        )
        return _orient_surrogates(by_child, splits)


def _run_classification_tests(batch: NodeBatch) -> SignificanceResult:
    """Test each feature against the class. The result has shape (n_nodes, n_features)."""
    metadata = batch.metadata
    moments = compute_feature_moments(batch, batch.ordered_features)
    weight, _, total_squares = (array[:, 0] for array in moments.pool_labels())
    n_classes = (moments.weight > 0).sum(axis=1)
    explained_fractions = safe_divide(moments.between_sum_squares, total_squares)
    ordered_tests = run_chi_square_test(
        (weight - 1) * explained_fractions, (n_classes - 1) * (total_squares > 0)
    )

    categories = batch.get_bin_statistics(batch.categorical_features).non_missing
    pearson = run_pearson_test(categories.pair_offsets, categories.sums)
    pair_weights = categories.sum_by_pair(categories.weights)
    nominal_tests = run_chi_square_test(
        pearson.statistic * safe_divide(pair_weights - 1, pair_weights), pearson.dof
    )
    return combine_feature_tests(
        len(metadata.columns),
        (metadata.ordered_features, ordered_tests),
        (metadata.categorical_features, nominal_tests.reshape(len(batch), -1)),
    )


def _run_regression_tests(batch: NodeBatch) -> SignificanceResult:
    """Test each feature against a numeric target. The result has shape (n_nodes, n_features).

    The explained fraction is r^2 for an ordered feature, and SS_between / SS_total for a categorical one.
    """
    metadata, n_ordered = batch.metadata, len(batch.metadata.ordered_features)
    feature_order = np.concatenate([metadata.ordered_features, metadata.categorical_features])
    features = batch.broadcast_to_nodes(feature_order)
    moments = compute_feature_moments(batch, features)
    total_squares, correlations = compute_target_correlations(
        batch, features, moments, compute_target_moments(batch)
    )

    categories = batch.get_bin_statistics(batch.categorical_features).non_missing
    target_sums, weights = categories.sums[0], categories.weights
    means = safe_divide(categories.sum_by_pair(target_sums), categories.sum_by_pair(weights))
    between_squares = categories.sum_by_pair(
        weights * (target_sums / weights - means[categories.pair_indices]) ** 2
    )
    category_fractions = safe_divide(between_squares.reshape(len(batch), -1), total_squares[:, n_ordered:])
    category_dof = categories.n_entries_per_pair.reshape(len(batch), -1) - 1

    explained_fractions = np.column_stack([correlations[:, :n_ordered] ** 2, category_fractions])
    dof = np.column_stack([moments.sum_squares[:, 0, :n_ordered] > 0, category_dof]) * (total_squares > 0)
    tests = run_chi_square_test((moments.weight[:, 0] - 1) * explained_fractions, dof)
    return combine_feature_tests(len(feature_order), (feature_order, tests))


def _adjust_log_p_values(tests: SignificanceResult) -> Array:
    """Return log(1 - (1 - p)^k) for a node with k tests, which is partykit's "Bonferroni" adjustment."""
    n_tests = np.maximum((tests.dof > 0).sum(axis=1, keepdims=True), 1)
    with np.errstate(divide="ignore"):
        exact = array_math.log(-array_math.expm1(n_tests * array_math.log1p(-array_math.exp(tests.log_p))))
    return np.where(tests.log_p < _SMALL_LOG_P, tests.log_p + array_math.log(n_tests), exact)


def _search_splits(batch: NodeBatch, criterion: Criterion, scores: Array) -> Splits:
    """Split on the best-scoring feature that has a valid split. The child sums omit its missing values."""
    nodes, features = select_splittable_features(batch, criterion, scores, _MAX_CANDIDATE_FEATURES)
    return build_best_splits(batch.take(nodes), criterion, features, THRESHOLD_LEFT_MAX)


def _search_splits_with_min_fraction(batch: NodeBatch, criterion: Criterion, scores: Array) -> Splits:
    """Search for splits whose children have the minimum fraction of the node's total weight.

    The split search applies that fraction to the non-missing weight only. Where this admits too small a
    child, the node is searched again with the fraction converted to an absolute weight.
    """
    splits = _search_splits(batch, criterion, scores)
    nodes = get_node_indices(batch, splits)
    min_weights = criterion.limits.min_weight_fraction * batch.nodes.sums[:, WEIGHT]
    has_small_child = splits.child_sums[:, WEIGHT].reshape(-1, 2).min(axis=1) < min_weights[nodes]
    if not has_small_child.any():
        return splits
    parts = [splits.take(np.flatnonzero(~has_small_child))]
    for node in nodes[has_small_child].tolist():
        stricter = criterion._replace(limits=criterion.limits._replace(min_weight=min_weights[node].item()))
        parts.append(_search_splits(batch.take(np.array([node])), stricter, scores[[node]]))
    return merge_splits(parts)


def _find_first_children(batch: NodeBatch, splits: Splits) -> Array:
    """Return the branch that has the lowest value or the first category. partykit breaks ties by it."""
    is_categorical = batch.metadata.is_categorical[splits.feature]
    category_offsets = (splits.n_categories.cumsum() - splits.n_categories).reshape(-1, 2)
    branches = np.zeros(len(splits.node_id), np.int64)
    branches[is_categorical] = splits.categories[category_offsets[is_categorical]].argmin(axis=1)
    return branches


def _assign_surrogate_sides(candidates: NodeBatch, bin_stats: BinStatistics) -> Array:
    """Return the side, 0 or 1, of each entry under the best surrogate split on its feature."""
    return candidates.find_best_entry_sides(_SURROGATE_CRITERION, bin_stats)


def _orient_surrogates(by_child: NodeBatch, splits: Splits) -> Splits:
    """Send the side that has a surrogate's first bin to the child that has most of that side's rows.

    This is partykit's rule. It can reverse the orientation that has the higher agreement.
    """
    assert splits.split_info is not None
    surrogates = [surrogate for info in splits.split_info for surrogate in info.surrogates]
    split_indices = repeat_indices(np.array([len(info.surrogates) for info in splits.split_info]))
    candidates = by_child.take(split_indices)
    features = np.array([surrogate.test.feature for surrogate in surrogates], np.int64)
    bin_stats = candidates.get_bin_statistics(features).non_missing
    sides = _assign_surrogate_sides(candidates, bin_stats)
    is_on_first_side = sides == sides[bin_stats.pair_offsets[bin_stats.pair_indices]]
    first_side_weights = bin_stats.sum_by_pair(bin_stats.sums * is_on_first_side)
    first_side_children = choose_majority_side(
        first_side_weights, _find_first_children(by_child, splits)[split_indices]
    )
    non_missing_fractions = bin_stats.sum_by_pair(bin_stats.weights) / candidates.nodes.sums[:, WEIGHT]

    oriented: list[list[Surrogate]] = [[] for _ in splits.node_id]
    for index, surrogate in enumerate(surrogates):
        if surrogate.test.branches[0] != first_side_children[index]:
            reversed_test = replace(surrogate.test, branches=1 - surrogate.test.branches)
            surrogate = Surrogate(reversed_test, float(non_missing_fractions[index]) - surrogate.agreement)
        oriented[split_indices[index]].append(surrogate)
    return attach_split_info(splits, surrogates=list(map(tuple, oriented)))

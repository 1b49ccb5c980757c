"""QUEST (Loh and Shih 1997): binary classification trees with unbiased variable selection.

The split feature is selected by ANOVA, chi-square and Levene tests. The classes are then clustered into two
superclasses, and quadratic discriminant analysis (QDA) gives the threshold. With `split_point="exhaustive"`,
the threshold maximizes the likelihood ratio instead. With `linear_splits`, the variable that is split is the
leading canonical variate of all features.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.criteria import ENTROPY, Criterion, SplitLimits
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import COUNT
from dasktree.engine.nodes import Splits
from dasktree.engine.scalar_math import log
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.task import Task
from dasktree.model.predictors.compiled_splits import CompiledSplits, compile_splits
from dasktree.stats.array_ops import safe_divide, take_per_row
from dasktree.stats.cross_products import StandardizedFeatures
from dasktree.stats.discriminant import ClassScatter
from dasktree.stats.least_squares import compute_residuals
from dasktree.stats.moments import Moments, compute_ranges
from dasktree.stats.node_batch import NodeBatch, NodeRecord
from dasktree.stats.oblique_splits import build_linear_tests, find_best_thresholds
from dasktree.stats.row_chunks import RowChunk
from dasktree.stats.split_builders import (
    attach_split_info,
    build_splits_from_tests,
    get_node_indices,
    merge_splits,
)
from dasktree.stats.split_variable import SplitVariable, select_values_beyond
from dasktree.stats.variable_selection import ClassProfile
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

# A row's projection may differ from the mean of a constant superclass by this much rounding error.
_PROJECTION_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class QuestLearner(FrequencyWeightedLearner):
    """Grows a QUEST tree. The fields are parameters of `QUESTClassifier`."""

    alpha: float
    """The significance level of the variable selection."""
    split_point: str
    linear_splits: bool

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        find_splits = self._find_linear_splits if self.linear_splits else self._find_univariate_splits
        return TreeComponents(
            self.make_splitter(task, partial(find_splits, task)), allow_local_subtrees=False
        )

    def _find_univariate_splits(self, task: Task, batch: NodeBatch) -> Splits:
        selection = ClassProfile.from_batch(batch).select_features(self.alpha)
        variable = SplitVariable.from_features(batch, selection.features)
        is_exhaustive = self.split_point == "exhaustive"
        if is_exhaustive:
            # Besides the minimum leaf weight, the larger child needs the minimum weight for a split.
            thresholds = _search_thresholds(
                variable, self.get_min_leaf_weight(task), self.get_min_split_weight(task)
            )
        else:
            thresholds = _compute_qda_thresholds(variable)
        splits = variable.build_splits(thresholds[:, None], keep_bins_intact=is_exhaustive)
        nodes = get_node_indices(batch, splits)
        splits = attach_split_info(splits, statistic=selection.statistic[nodes], log_p=selection.log_p[nodes])
        class_branches = variable.compute_branches(thresholds[:, None], variable.class_imputed_values)
        return _impute_missing_by_class(batch.take(nodes), splits, class_branches[nodes])

    def _find_linear_splits(self, task: Task, batch: NodeBatch) -> Splits:
        standardized = ClassProfile.from_batch(batch).standardize_features()
        scatter = ClassScatter.from_batch(batch, standardized)
        axes = _orient_axes(scatter, scatter.compute_canonical_axes() * (standardized.scales > 0))
        moments, is_splittable = scatter.project(axes), axes.any(axis=1)
        if self.split_point == "exhaustive":
            criterion = Criterion(ENTROPY, SplitLimits(min_weight=self.get_min_leaf_weight(task)))
            axes_with_intercept = np.column_stack([axes, np.zeros(len(axes))])
            gains, thresholds = find_best_thresholds(batch, criterion, standardized, axes_with_intercept)
            is_splittable &= gains >= 0
        else:
            superclasses = _Superclasses.from_moments(moments, batch.layout.class_weights)
            projection = _Projection(standardized, axes)
            low, high = projection.compute_range(batch)
            thresholds = superclasses.compute_thresholds(
                low, high, partial(projection.find_next_values, batch)
            )
        nodes, anova = np.flatnonzero(is_splittable), moments.run_anova()
        tests, gain_fractions = build_linear_tests(
            batch, standardized, nodes, np.column_stack([axes, -thresholds])
        )
        splits = build_splits_from_tests(batch.take(nodes), tests, gain_fractions)
        return attach_split_info(splits, statistic=anova.statistic[nodes, 0], log_p=anova.log_p[nodes, 0])


def _compute_qda_thresholds(variable: SplitVariable) -> Array:
    """Return each node's threshold, or NaN if the variable is constant."""
    superclasses = _Superclasses.from_moments(variable.moments, variable.batch.layout.class_weights)
    thresholds = superclasses.compute_thresholds(variable.low, variable.high, variable.find_next_values)
    return np.where(variable.low < variable.high, thresholds, np.nan)


class _Superclasses(NamedTuple):
    """Two clusters of classes. Each array has shape (2, n_nodes), with the lower mean first."""

    mean: Array
    variance: Array
    prior: Array
    """The total weight including class weights, which is proportional to the prior probability."""

    @classmethod
    def from_moments(cls, moments: Moments, class_weights: Array) -> Self:
        """Cluster the classes, given the (n_nodes, n_classes, 1) moments of the split variable."""
        is_lower = _cluster_class_means(moments.weight[:, :, 0], moments.mean[:, :, 0])[:, :, None]
        superclasses = []
        for is_member in (is_lower, ~is_lower):
            pooled = moments.pool_labels(is_member)
            class_priors = moments.weight * class_weights[:, None] * is_member
            superclasses.append(
                (pooled.mean[:, 0, 0], pooled.variance[:, 0, 0], class_priors[:, :, 0].sum(axis=1))
            )
        return cls(*np.stack(superclasses, axis=1))

    def compute_thresholds(
        self, low: Array, high: Array, find_next_values: Callable[[Array, Array], Array]
    ) -> Array:
        """Return the QDA boundary if it lies in [low, high), and otherwise the midpoint of the two means.

        `low` and `high` are each node's minimum and maximum value. A superclass with a single value is
        instead split off midway to the next value toward the other one. `find_next_values(points, signs)`
        returns the nearest value above (sign 1) or below (-1) each point.
        """
        is_constant, boundaries = self.variance == 0, self._compute_boundaries()
        constants = np.select(list(is_constant), list(self.mean), np.nan)
        signs = np.where(is_constant[0], 1.0, -1.0)
        constant_thresholds = constants / 2 + find_next_values(constants, signs) / 2
        uses_boundary = (low <= boundaries) & (boundaries < high) & ~is_constant.any(axis=0)
        return np.select(
            [uses_boundary, ~np.isnan(constant_thresholds)],
            [boundaries, constant_thresholds],
            self.mean.mean(axis=0),
        )

    def _compute_boundaries(self) -> Array:
        """Return the point nearer the lower mean where prior times normal density is equal, or NaN if none.

        Measure t and the distance d between the means in standard deviations of the lower superclass, and let
        r be the variance ratio. Then (1 - r) t^2 - 2 d t + c = 0, where c = d^2 + r * log(odds^2 * r).
        """
        lower_mean, upper_mean = self.mean
        with np.errstate(all="ignore"):
            std, variance_ratio = np.sqrt(self.variance[0]), self.variance[1] / self.variance[0]
            distance, odds = (upper_mean - lower_mean) / std, self.prior[0] / self.prior[1]
            constant = distance * distance + variance_ratio * array_math.log(odds * odds * variance_ratio)
            root = constant / (distance + np.sqrt(distance * distance - (1 - variance_ratio) * constant))
            return lower_mean + root * std


def _cluster_class_means(weight: Array, mean: Array) -> Array:
    """Run unweighted 2-means on the (n_nodes, n_classes) class means, and mark the lower cluster.

    If all means are equal, that cluster is the class with the largest weight alone.
    """
    is_present, n_classes = weight > 0, mean.shape[1]
    present_means = np.where(is_present, mean, np.nan)
    low_center = np.fmin.reduce(present_means, axis=1, keepdims=True)
    high_center = np.fmax.reduce(present_means, axis=1, keepdims=True)
    means_differ = low_center < high_center
    # Until convergence the boundary moves in one direction, past at least one class per iteration.
    for _ in range(n_classes):
        is_lower = (present_means <= low_center / 2 + high_center / 2) & (present_means < high_center)
        low_center, high_center = (
            safe_divide((mean * is_member).sum(axis=1), is_member.sum(axis=1))[:, None]
            for is_member in (is_lower, is_present & ~is_lower)
        )
    return np.where(means_differ, is_lower, np.arange(n_classes) == weight.argmax(axis=1)[:, None])


def _orient_axes(scatter: ClassScatter, axes: Array) -> Array:
    """Flip each axis so that the first class present has a mean at or below the overall mean.

    The direction matters because it determines which root of the QDA equation becomes the threshold.
    """
    moments = scatter.project(axes)
    first_class_means = take_per_row(moments.mean, (scatter.weight > 0).argmax(axis=1))
    return np.where(first_class_means > moments.pool_labels().mean[:, 0], -axes, axes)


@dataclass(frozen=True, eq=False)
class _Projection(NodeRecord):
    """A linear combination of standardized features for each node, with variance 1 and no intercept."""

    standardized: StandardizedFeatures
    axes: Array
    """(n_nodes, n_columns): the coefficients."""

    def compute_range(self, batch: NodeBatch) -> tuple[Array, Array]:
        """Return each node's minimum and maximum, in one pass over the rows."""
        low, high = compute_ranges(batch, _load_projection, self)
        return np.fmin.reduce(low, axis=1)[:, 0], np.fmax.reduce(high, axis=1)[:, 0]

    def find_next_values(self, batch: NodeBatch, points: Array, signs: Array) -> Array:
        """Return each node's nearest value above its point (sign 1) or below it (sign -1), or NaN if none."""
        nodes = np.flatnonzero(~np.isnan(points))
        search = _ProjectionSearch(self, np.column_stack([points + signs * _PROJECTION_TOLERANCE, signs]))
        class_minima, _ = compute_ranges(batch.take(nodes), _load_values_beyond, search[nodes])
        signed_values = np.full(len(batch), np.nan)
        signed_values[nodes] = np.fmin.reduce(class_minima, axis=1)[:, 0]
        return signs * signed_values


@dataclass(frozen=True, eq=False)
class _ProjectionSearch(NodeRecord):
    """The per-node data of the pass that finds the nearest projected value beyond a point."""

    projection: _Projection
    points_and_signs: Array
    """(n_nodes, 2): the point, and the direction of the search, 1 for above or -1 for below."""


def _load_projection(chunk: RowChunk, projection: _Projection) -> Array:
    # The projection is the residual of a target of 0 under the negated coefficients.
    values = projection.standardized.load_values(chunk, n_extra_columns=1)
    values[-1] = 0.0
    parameters = np.column_stack([-projection.axes, np.zeros(len(projection.axes))])
    return compute_residuals(values, chunk.node_indices, parameters)[None]


def _load_values_beyond(chunk: RowChunk, search: _ProjectionSearch) -> Array:
    values, nodes = search.projection.standardized.load_values(chunk), chunk.node_indices
    terms = np.multiply(
        values.T, search.projection.axes[nodes], order="C"
    )  # The layout determines the rounding.
    return select_values_beyond(terms.sum(axis=1), search.points_and_signs[nodes]).T


def _search_thresholds(variable: SplitVariable, min_smaller_weight: float, min_larger_weight: float) -> Array:
    """Return each node's threshold of maximum likelihood ratio, or NaN if none is valid.

    The smaller and the larger child must each have their minimum weight.
    """
    bin_stats = variable.bin_statistics
    order = np.lexsort((variable.values, bin_stats.pair_indices))
    class_counts = np.ascontiguousarray(bin_stats.sums.T[order])
    buffer, thresholds = np.empty((2, variable.batch.n_labels)), np.full(len(variable.batch), np.nan)
    _find_min_entropy_thresholds(
        bin_stats.pair_offsets,
        variable.values[order],
        class_counts,
        min_smaller_weight,
        min_larger_weight,
        buffer,
        thresholds,
    )
    return thresholds


@kernel
def _find_min_entropy_thresholds(
    node_offsets: Array,
    values: Array,
    class_counts: Array,
    min_smaller_weight: float,
    min_larger_weight: float,
    buffer: Array,
    thresholds: Array,
) -> None:
    """Scan each node's sorted values for the first split that minimizes the children's total entropy.

    node_offsets : int64 (n_nodes + 1,), in. Each node's first entry. An entry is a non-empty bin.
    values : float64 (n_entries,), in. Ascending within each node.
    class_counts : float64 (n_entries, n_classes), in. The total weight of each class.
    buffer : float64 (2, n_classes), overwritten.
    thresholds : float64 (n_nodes,), out. Unchanged if the node has no valid split.
    """
    left, right = buffer[0], buffer[1]
    for node in range(len(thresholds)):
        buffer[:] = 0.0
        for entry in range(node_offsets[node], node_offsets[node + 1]):
            for label in range(len(right)):
                right[label] += class_counts[entry, label]
        min_entropy, tolerance = np.inf, TIE_TOLERANCE * _compute_weighted_entropy(right)[1]
        for entry in range(node_offsets[node], node_offsets[node + 1] - 1):
            for label in range(len(right)):
                left[label] += class_counts[entry, label]
                right[label] -= class_counts[entry, label]
            left_weight, left_entropy = _compute_weighted_entropy(left)
            right_weight, right_entropy = _compute_weighted_entropy(right)
            smaller, larger = min(left_weight, right_weight), max(left_weight, right_weight)
            value, next_value, entropy = values[entry], values[entry + 1], left_entropy + right_entropy
            is_valid = smaller >= min_smaller_weight and larger >= min_larger_weight and value < next_value
            if is_valid and entropy < min_entropy - tolerance:
                min_entropy, midpoint = entropy, value / 2 + next_value / 2
                thresholds[node] = midpoint if midpoint < next_value else value


@helper
def _compute_weighted_entropy(class_counts: Array) -> tuple[float, float]:
    """Return the total weight, and the entropy of the classes in nats multiplied by it."""
    total = entropy = 0.0
    for weight in class_counts:
        if weight > 0.0:
            total += weight
            entropy -= weight * log(weight)
    return total, entropy + total * log(total) if total > 0.0 else 0.0


def _impute_missing_by_class(batch: NodeBatch, splits: Splits, class_branches: Array) -> Splits:
    """Send each training row whose split feature is missing to `class_branches[split, class]`.

    That is the branch of the class's mean or mode. Recomputing the child sums takes one pass.
    """
    has_missing = batch.get_missing_sums(splits.feature)[:, COUNT] > 0
    if not has_missing.any():
        return splits
    affected, class_branches = splits.take(np.flatnonzero(has_missing)), class_branches[has_missing]
    compute_branches = partial(
        _compute_training_branches, compile_splits(affected, batch.metadata.is_categorical)
    )
    branch_sums = batch.take(has_missing).sum_statistics_by_group(
        2, compute_branches, np.arange(len(class_branches)), affected.feature, class_branches
    )
    affected = affected._replace(child_sums=branch_sums[np.arange(2) < affected.n_children[:, None]])
    affected = attach_split_info(affected, missing_branch_by_class=list(class_branches))
    return merge_splits([splits.take(np.flatnonzero(~has_missing)), affected])


def _compute_training_branches(
    splits: CompiledSplits, chunk: RowChunk, split_indices: Array, features: Array, class_branches: Array
) -> Array:
    is_missing = chunk.load_bins(features) == 0  # Bin 0 holds the missing values.
    imputed_branches = class_branches[chunk.node_indices, chunk.labels]
    return np.where(is_missing, imputed_branches, chunk.compute_branches(splits, split_indices))

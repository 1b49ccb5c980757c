"""CRUISE (Kim and Loh 2001, 2003): classification trees with unbiased selection and up to a child per class.

The 2D method (`interactions=True`) selects the split feature by chi-square tests of each feature and each
pair, and the 1D method selects it as QUEST does. The feature is Box-Cox transformed and split by linear
discriminant analysis (LDA). If it is missing, the row is routed by the class that the second-best feature
predicts. Optionally, splits use LDA on all features, and leaves hold LDA models of two features.

Arrays of `thresholds` have the shape (n_nodes, n_classes - 1). Each row is ascending and padded with NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.executor import Executor
from dasktree.engine.nodes import Splits
from dasktree.learners.base import FrequencyWeightedLearner, TreeComponents
from dasktree.learners.parameters import derive_seeds
from dasktree.learners.task import Task
from dasktree.model.node_types import LinearLeaf, Surrogate
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide, take_per_row
from dasktree.stats.bias_correction import NULL_SAMPLE_SEED_PURPOSE, estimate_bias_correction
from dasktree.stats.contingency import check_pair_test_limit
from dasktree.stats.discriminant import (
    NEGLIGIBLE_VARIANCE,
    ClassScatter,
    build_lda_splits,
    compute_lda_thresholds,
)
from dasktree.stats.moments import Moments
from dasktree.stats.node_batch import NodeBatch, iterate_with_histograms
from dasktree.stats.split_builders import attach_split_info, get_node_indices
from dasktree.stats.split_variable import SplitVariable
from dasktree.stats.variable_selection import CandidateTests, ClassProfile, FeatureSelection
from dasktree.utils.exp_log import clipped_log_array
from dasktree.utils.typing import Array

_BOX_COX_POWERS = np.linspace(-2, 2, 9)
_LOG_INDEX = 4  # The index of power 0.
_IDENTITY_INDEX = 6  # The index of power 1.
# If the range is below this fraction of the values, every power is nearly linear, so none is applied.
_MIN_RELATIVE_RANGE = 1e-6
_MIN_BOX_COX_INPUT = 1e-60  # Keeps the negative powers, and their squares, finite.
_POWER_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class CruiseLearner(FrequencyWeightedLearner):
    """Grows a CRUISE tree. The fields are parameters of `CRUISEClassifier`."""

    interactions: bool
    alpha: float
    """The significance level of the 1D variable selection."""
    linear_splits: bool
    leaf_model: str

    def build_components(self, executor: Executor, task: Task) -> TreeComponents:
        find_splits: Callable[[NodeBatch], Splits] = _find_linear_splits
        if not self.linear_splits:
            find_splits = partial(self._find_univariate_splits, self._estimate_correction(executor, task))
        fit_leaf_models = (
            partial(_fit_discriminant_leaves, task) if self.leaf_model == "discriminant" else None
        )
        splitter = self.make_splitter(task, find_splits)
        return TreeComponents(splitter, allow_local_subtrees=False, fit_leaf_models=fit_leaf_models)

    def _estimate_correction(self, executor: Executor, task: Task) -> float:
        """Return the bootstrap factor on the ordered features' scores that removes the 2D selection bias."""
        if not self.interactions:
            return 1.0
        check_pair_test_limit(len(executor.metadata.columns), "set interactions=False")
        (seed,) = derive_seeds(self.random_state, 0, 1, NULL_SAMPLE_SEED_PURPOSE)
        root, is_ordered = task.make_root_batch(executor), ~executor.metadata.is_categorical
        return estimate_bias_correction(root, seed, is_ordered, CandidateTests.from_available_cases)

    def _find_univariate_splits(self, correction: float, batch: NodeBatch) -> Splits:
        if self.interactions:
            selection = _select_features_2d(batch, correction)
        else:
            selection = ClassProfile.from_batch(batch).select_features(self.alpha)
        variable = SplitVariable.from_features(batch, selection.features, selection.uses_deviation)
        thresholds = _compute_box_cox_thresholds(variable)
        splits = variable.build_splits(thresholds)
        nodes = get_node_indices(batch, splits)
        selection = selection.take(nodes)
        class_branches = variable.compute_branches(thresholds, variable.class_imputed_values)[nodes]
        surrogates = _build_surrogates(batch.take(nodes), selection, class_branches)
        return attach_split_info(
            splits, statistic=selection.statistic, log_p=selection.log_p, surrogates=surrogates
        )


def _find_linear_splits(batch: NodeBatch) -> Splits:
    return build_lda_splits(batch, ClassProfile.from_batch(batch).standardize_features(), NEGLIGIBLE_VARIANCE)


def _select_features_2d(batch: NodeBatch, correction: float) -> FeatureSelection:
    """Select the feature of the most significant test or, for a pair, its more significant member."""
    candidates, is_ordered = CandidateTests.from_available_cases(batch), ~batch.metadata.is_categorical
    best_tests, features, scores = candidates.select_best(is_ordered, correction, prefer_uncorrected=False)
    best = candidates.tests.take_per_node(best_tests)
    return FeatureSelection(features, np.zeros(len(batch), bool), best.statistic, best.log_p, scores)


def _compute_box_cox_thresholds(variable: SplitVariable) -> Array:
    """Compute LDA thresholds under the most likely Box-Cox transformation, and map them back.

    One pass computes the moments for all powers.
    """
    rescaling = _compute_positive_rescaling(variable)
    moments = variable.compute_transformed_moments(_apply_box_cox, rescaling)
    best = _select_box_cox_powers(moments)
    low, high = (
        take_per_row(_apply_box_cox(bound, rescaling), best) for bound in (variable.low, variable.high)
    )
    transformed = _compute_thresholds(variable.batch, moments.select_columns(best[:, None]), low, high)

    power = _BOX_COX_POWERS[best, None]
    origin, offset, scale = rescaling.T[:, :, None]
    with np.errstate(all="ignore"):
        log_x = np.where(power == 0, transformed, array_math.log(power * transformed) / power)
        thresholds = array_math.exp(log_x) * scale - offset + origin

    has_variance = variable.moments.sum_squares.any(axis=(1, 2))
    has_wide_range = variable.high - variable.low > _MIN_RELATIVE_RANGE * scale[:, 0]
    is_transformed = (best != _IDENTITY_INDEX) & has_variance & has_wide_range
    untransformed = _compute_thresholds(variable.batch, variable.moments, variable.low, variable.high)
    return np.where(is_transformed[:, None], thresholds, untransformed)


def _compute_thresholds(batch: NodeBatch, moments: Moments, low: Array, high: Array) -> Array:
    """Compute LDA thresholds, with equal priors in the nodes where one class would win everywhere."""
    thresholds, _ = compute_lda_thresholds(moments, batch.layout.class_weights, low, high)
    has_no_threshold = np.isnan(thresholds[:, 0])
    if has_no_threshold.any():
        equalizing_weights = safe_divide(1.0, moments.weight[:, :, 0])
        equal_prior_thresholds, _ = compute_lda_thresholds(moments, equalizing_weights, low, high)
        thresholds[has_no_threshold] = equal_prior_thresholds[has_no_threshold]
    return thresholds


def _compute_positive_rescaling(variable: SplitVariable) -> Array:
    """Return each node's (origin, offset, scale), such that (x - origin + offset) / scale lies in (0, 1].

    Positive values are not shifted. Otherwise the minimum is shifted to its distance from the next value.
    """
    is_positive, origin = variable.low > 0, np.fmin(variable.low, 0)
    second_lowest = variable.find_next_values(np.where(is_positive, np.nan, origin), np.ones(len(origin)))
    offset = np.where(is_positive, 0.0, np.nan_to_num(second_lowest - origin, nan=1.0))
    return np.column_stack([origin, offset, np.nan_to_num(variable.high - origin + offset, nan=1.0)])


def _apply_box_cox(values: Array, rescaling: Array) -> Array:
    """Return x^power / power, or log(x) for power 0, with shape (n_values, n_powers).

    The usual constant term of the transformation is omitted, since it does not affect LDA. The powers are
    built from square roots, which unlike `pow` are the same on every machine.
    """
    origin, offset, scale = rescaling.T
    x = (np.minimum(values - origin + offset, scale).clip(min=0) / scale).clip(min=_MIN_BOX_COX_INPUT)
    sqrt_x, log_x = np.sqrt(x), np.where(np.isnan(x), np.nan, clipped_log_array(x))
    positive_powers = [sqrt_x, x, x * sqrt_x, x * x]
    negative_powers = [1 / column for column in reversed(positive_powers)]
    divisors = np.where(_BOX_COX_POWERS == 0, 1, _BOX_COX_POWERS)
    return np.column_stack([*negative_powers, log_x, *positive_powers]) / divisors


def _select_box_cox_powers(moments: Moments) -> Array:
    """Return the index of each node's power of maximum likelihood. Ties go to the power nearest 1.

    That power minimizes log(within-class sum of squares) - 2 * (power - 1) * mean(log x).
    """
    mean_log = moments.pool_labels().mean[:, :, _LOG_INDEX]
    log_within_squares = array_math.log(np.maximum(moments.sum_squares.sum(axis=1), 1e-300))
    losses = log_within_squares - 2 * (_BOX_COX_POWERS - 1) * mean_log
    return (losses + _POWER_TIE_TOLERANCE * np.abs(_BOX_COX_POWERS - 1)).argmin(axis=1)


def _build_surrogates(
    batch: NodeBatch, selection: FeatureSelection, class_branches: Array
) -> list[tuple[Surrogate, ...]]:
    """Build each node's surrogate, which predicts a class by LDA on the second most significant feature.

    The row then takes `class_branches[node, class]`, the branch of that class's mean or mode.
    """
    scores = selection.feature_scores.copy()
    scores[np.arange(len(batch)), selection.features] = -np.inf
    nodes = np.flatnonzero(scores.max(axis=1) > -np.inf)
    variable = SplitVariable.from_features(batch.take(nodes), argmax_with_tolerance(scores[nodes]))
    variable = replace(variable, is_approximate=True)
    thresholds, class_intervals = variable.compute_lda_thresholds(variable.moments)
    # `class_intervals` maps each class to the interval where it is predicted, or to -1. Invert that mapping.
    interval_classes = (class_intervals[:, None, :] == np.arange(batch.n_labels)[:, None]).argmax(axis=2)
    interval_branches = np.take_along_axis(class_branches[nodes], interval_classes, axis=1)
    usable = np.flatnonzero(class_intervals.max(axis=1) >= 0)
    surrogates: list[tuple[Surrogate, ...]] = [()] * len(batch)
    for node, test in zip(
        nodes[usable], variable.build_tests(usable, thresholds, interval_branches), strict=True
    ):
        surrogates[node] = (Surrogate(test),)
    return surrogates


def _fit_discriminant_leaves(task: Task, batch: NodeBatch) -> tuple[Array, None]:
    """Fit LDA to the best two features of each impure node.

    Return a `LinearLeaf` or None for each node, and None for the training risks, which need another pass. The
    models use the priors but not the misclassification costs, which apply when a class is chosen.
    """
    models, impure_nodes = np.full(len(batch), None), np.flatnonzero(batch.is_impure)
    for indices, sub_batch in iterate_with_histograms(batch.take(impure_nodes)):
        standardized = ClassProfile.from_batch(sub_batch).standardize_features()
        scatter = ClassScatter.from_batch(sub_batch, standardized)
        is_used = _select_column_pairs(scatter, is_varying=standardized.scales > 0)
        scatter = scatter.mask_columns(is_used)
        coefficients, intercepts = scatter.compute_discriminant_functions(task.cost_model.prior_weights)
        coefficients *= is_used[:, None]
        for node in np.flatnonzero(is_used.any(axis=1)).tolist():
            functions, _ = standardized.build_linear_functions(
                batch.metadata, node, coefficients[node], intercepts[node]
            )
            models[impure_nodes[indices[node]]] = LinearLeaf(functions)
    return models, None


def _select_column_pairs(scatter: ClassScatter, is_varying: Array) -> Array:
    """Mark each node's two columns with the smallest Wilks' lambda, det(within) / det(total).

    A single column is marked if no second one improves on it. The result has shape (n_nodes, n_columns).
    """
    columns = np.arange(is_varying.shape[1])
    first, second = np.triu_indices(len(columns))
    within = scatter.within.sum(axis=1)
    total = within + scatter.between
    total_determinants = _compute_determinants(total, first, second)
    diagonal_products = total[:, first, first] * np.where(first == second, 1, total[:, second, second])
    is_nonsingular = total_determinants > NEGLIGIBLE_VARIANCE * diagonal_products
    is_usable = is_varying[:, first] & is_varying[:, second] & is_nonsingular
    wilks_lambdas = safe_divide(_compute_determinants(within, first, second), total_determinants)
    best = argmax_with_tolerance(np.where(is_usable, 1 - wilks_lambdas, -np.inf))
    is_selected = (columns == first[best, None]) | (columns == second[best, None])
    return is_selected & is_usable.any(axis=1)[:, None]


def _compute_determinants(scatter: Array, first: Array, second: Array) -> Array:
    """Return the determinant of each pair's 2 x 2 submatrix, or the diagonal entry if both are one column."""
    determinants = scatter[:, first, first] * scatter[:, second, second] - scatter[:, first, second] ** 2
    return np.where(first == second, scatter[:, first, first], determinants)

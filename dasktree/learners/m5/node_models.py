"""The linear models that M5 fits in every node of a grown tree.

A node's model may use only the variables that are tested at or below that node, and backward elimination
drops those that do not lower the estimated error. A variable is either an ordered feature, or the indicator
that a category's rank (by mean target) exceeds a threshold. The models are solved from each node's Gram
matrix, so the number of passes does not depend on the elimination.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.model.node_types import LinearFunctions, LinearLeaf, to_object_array
from dasktree.model.tree import Tree
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.cross_products import StandardizedFeatures, compute_gram_matrices
from dasktree.stats.least_squares import RegressionDesign, fit_backward_elimination
from dasktree.stats.moments import compute_feature_moments, compute_ranges, load_targets
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk
from dasktree.utils.typing import Array

_MAX_VARIABLES = 64  # In the whole tree. It bounds the size of the Gram matrices.
_EXACT_FIT_TOLERANCE = 1e-12  # The fraction of the variance that rounding may leave in an exact fit.
_SATURATED_INFLATION = 10.0  # For a model with at least as many parameters as rows.


def compute_error_inflation(weights: Array, n_parameters: Array, factor: float) -> Array:
    """Return (n + factor * p) / (n - p), which converts a training error to an estimate of the test error."""
    dof = weights - n_parameters
    saturated = _SATURATED_INFLATION if factor else 1.0
    return np.where(dof > 1e-9, safe_divide(weights + factor * n_parameters, dof), saturated)


class Variables(NamedTuple):
    """The candidate regressors of a tree: first the ordered features, then the category indicators."""

    features: Array
    rank_thresholds: Array
    """An indicator is 1 for the categories whose rank exceeds this. It is -1 for an ordered feature."""
    category_ranks: Array
    """Each category's rank, indexed by global bin, which numbers all features' bins consecutively."""


class _CategoryEncoding(NamedTuple):
    """The indicator variables of one categorical feature."""

    feature: int
    variables: Array
    """(n_indicators,): their indices in `Variables`."""
    indicators: Array
    """bool (n_bins, n_indicators): their values for each bin of the feature."""


@dataclass(frozen=True, eq=False)
class NodeModels:
    """One model per node, which predicts intercept + sum(coefficient * (variable - center))."""

    metadata: DatasetMetadata
    variables: Variables
    centers: Array
    """(n_nodes, n_variables): the node's mean of an ordered feature, or 0 for an indicator."""
    coefficients: Array
    """(n_nodes, n_variables), zero for the variables that a model does not use."""
    intercepts: Array
    residual_sum_squares: Array
    """The training error of each model before smoothing."""
    prediction_range: tuple[float, float]
    """The interval to which predictions are clipped."""

    @property
    def n_parameters(self) -> Array:
        return np.count_nonzero(self.coefficients, axis=1) + 1

    def take(self, nodes: Array) -> Self:
        return replace(
            self,
            centers=self.centers[nodes],
            coefficients=self.coefficients[nodes],
            intercepts=self.intercepts[nodes],
            residual_sum_squares=self.residual_sum_squares[nodes],
        )

    def smooth(self, tree: Tree, smoothing: float) -> Self:
        """Blend each node's model with the models of its ancestors.

        M5 passes a prediction p from the leaf to the root, replacing it at each step with
        (n * p + smoothing * q) / (n + smoothing), where q is the parent's prediction and n the child's
        weight. That is linear, so it can be folded into the coefficients.
        """
        node_fractions, parent = np.ones(len(tree)), tree.parent  # The weight of each node's own model.
        # The weighted sum of the ancestors' models, expressed about each node's centers.
        ancestor_slopes, ancestor_intercepts = np.zeros(self.coefficients.shape), np.zeros(len(tree))
        for nodes in tree.depth_slices:
            parents = parent[nodes]
            parent_fractions = node_fractions[parents] * smoothing / (tree.weight[nodes] + smoothing)
            node_fractions[nodes] = node_fractions[parents] - parent_fractions
            ancestor_slopes[nodes] = (
                ancestor_slopes[parents] + parent_fractions[:, None] * self.coefficients[parents]
            )
            recentering = (ancestor_slopes[nodes] * (self.centers[nodes] - self.centers[parents])).sum(axis=1)
            ancestor_intercepts[nodes] = (
                ancestor_intercepts[parents] + parent_fractions * self.intercepts[parents] + recentering
            )
        return replace(
            self,
            coefficients=ancestor_slopes + node_fractions[:, None] * self.coefficients,
            intercepts=ancestor_intercepts + node_fractions * self.intercepts,
        )

    def to_leaf_models(self, nodes: Array) -> Array:
        """Return an object array with a `LinearLeaf` for each of `nodes`."""
        features, thresholds, ranks = self.variables
        encodings = []
        for feature in np.unique(features[thresholds >= 0]).tolist():
            variables = np.flatnonzero(features == feature)
            indicators = ranks[self.metadata.get_bin_slice(feature), None] > thresholds[variables]
            encodings.append(_CategoryEncoding(feature, variables, indicators))
        return to_object_array(
            LinearLeaf(self._to_linear_function(node, encodings), *self.prediction_range)
            for node in nodes.tolist()
        )

    def _to_linear_function(self, node: int, encodings: list[_CategoryEncoding]) -> LinearFunctions:
        """Convert a node's model, combining each feature's indicators into one score per category."""
        (features, thresholds, _), coefficients = self.variables, self.coefficients[node]
        ordered_variables = coefficients[thresholds < 0].nonzero()[0]  # They precede the indicators.
        category_scores, missing_scores = {}, []
        for feature, variables, indicators in encodings:
            if np.count_nonzero(feature_coefficients := coefficients[variables]):
                bin_scores = (indicators * feature_coefficients).sum(axis=1)
                category_scores[feature] = np.arange(len(bin_scores) - 1), bin_scores[1:]
                missing_scores.append(bin_scores[0])
        categorical_features = np.array(list(category_scores), np.int64)
        # A missing value is replaced by its center, so a categorical feature's center is that score.
        return LinearFunctions(
            np.concatenate([features[ordered_variables], categorical_features]),
            np.concatenate([self.centers[node, ordered_variables], missing_scores]),
            np.concatenate([coefficients[ordered_variables], np.ones(len(categorical_features))])[None],
            np.array([self.intercepts[node] + sum(missing_scores)]),
            category_scores=category_scores,
        )


def fit_node_models(
    all_nodes: NodeBatch, tree: Tree, category_ranks: Array, elimination_factor: float
) -> NodeModels:
    """Fit a linear model in every node of `tree`, whose nodes are in the batch `all_nodes`.

    `elimination_factor` is the factor of `compute_error_inflation` with which variables are eliminated.
    """
    variables, is_allowed = _select_variables(all_nodes.metadata, tree, category_ranks)
    ordered_features = variables.features[variables.rank_thresholds < 0]
    n_ordered, n_variables = len(ordered_features), is_allowed.shape[1]
    gram_size = n_variables + 2  # With the constant and the target.
    centers, coefficients = np.zeros((2, *is_allowed.shape))
    intercepts, residual_sum_squares = np.zeros((2, len(tree)))
    for nodes, batch in all_nodes.iterate_sub_batches(8 * gram_size**2):
        node_features = batch.broadcast_to_nodes(ordered_features)
        moments = compute_feature_moments(batch, node_features)
        centers[nodes, :n_ordered] = np.where(moments.weight > 0, moments.mean, np.nan)[:, 0]
        design = RegressionDesign.from_batch(batch, StandardizedFeatures.from_moments(node_features, moments))
        grams = compute_gram_matrices(batch, 1, gram_size, partial(_load_design, variables), design)[:, 0]
        weights = tree.weight[nodes]
        inflation_by_size = compute_error_inflation(
            weights[:, None], np.arange(1.0, n_variables + 2), elimination_factor
        )
        fits = fit_backward_elimination(grams, is_allowed[nodes], inflation_by_size)

        # Convert from standardized units to those of the data.
        coefficients[nodes] = fits.coefficients * design.target_stds[:, None]
        coefficients[nodes, :n_ordered] *= design.regressors.scales
        intercepts[nodes] = design.target_means + fits.intercepts * design.target_stds
        is_inexact = fits.residual_sum_squares > _EXACT_FIT_TOLERANCE * weights
        residual_sum_squares[nodes] = fits.residual_sum_squares * is_inexact * design.target_stds**2

    root = all_nodes.take(np.zeros(1, np.int64))
    min_target, max_target = (bound.item() for bound in compute_ranges(root, load_targets, np.zeros(1)))
    return NodeModels(
        metadata=all_nodes.metadata,
        variables=variables,
        centers=_fill_missing_centers(tree, centers),
        coefficients=coefficients,
        intercepts=intercepts,
        residual_sum_squares=residual_sum_squares,
        # Predictions may leave the range of the training targets by its own width on each side.
        prediction_range=(2 * min_target - max_target, 2 * max_target - min_target),
    )


def _fill_missing_centers(tree: Tree, centers: Array) -> Array:
    """Give a node its parent's center for each feature that is missing in all its rows, in place."""
    centers[0], parent = np.nan_to_num(centers[0]), tree.parent
    for nodes in tree.depth_slices:
        centers[nodes] = np.where(np.isnan(centers[nodes]), centers[parent[nodes]], centers[nodes])
    return centers


def _select_variables(
    metadata: DatasetMetadata, tree: Tree, category_ranks: Array
) -> tuple[Variables, Array]:
    """Select up to `_MAX_VARIABLES` of the variables that the tree tests, by their total gain.

    Also return the (n_nodes, n_variables) mask of the variables that are tested at or below each node.
    """
    tests = np.array(list(_iterate_split_tests(metadata, tree, category_ranks)), np.int64).reshape(-1, 4)
    test_nodes = tests[:, 0]
    # Sorting by (is_categorical, feature, threshold) puts the ordered features first.
    all_variables, test_variables = np.unique(tests[:, 1:], axis=0, return_inverse=True)
    gains = np.bincount(test_variables, tree.gain[test_nodes], len(all_variables))
    gain_fractions = safe_divide(gains, gains.sum()).astype(np.float32)  # So that rounding breaks no ties.
    selected = np.sort((-gain_fractions).argsort(kind="stable")[:_MAX_VARIABLES])
    is_selected = np.isin(test_variables, selected)
    is_tested = np.zeros((len(tree), len(selected)), np.int64)
    is_tested[test_nodes[is_selected], selected.searchsorted(test_variables[is_selected])] = 1
    variables = Variables(all_variables[selected, 1], all_variables[selected, 2], category_ranks)
    return variables, tree.sum_over_subtrees(is_tested) > 0


def _iterate_split_tests(
    metadata: DatasetMetadata, tree: Tree, category_ranks: Array
) -> Iterator[tuple[int, bool, int, int]]:
    """Yield (node, is_categorical, feature, rank_threshold) for each boundary between adjacent children."""
    node_categories, first_child = np.split(tree.categories, tree.n_categories.cumsum()), tree.first_child
    for node in np.flatnonzero(tree.n_children).tolist():
        feature = tree.feature[node]
        if not metadata.is_categorical[feature]:
            yield node, False, feature, -1
            continue
        bin_ranks = category_ranks[metadata.get_bin_slice(feature)]
        missing_rank = bin_ranks[0]  # Bin 0 holds the missing values, and bin c + 1 the category c.
        children = range(first_child[node], first_child[node] + tree.n_children[node])
        child_ranks = [bin_ranks[node_categories[child] + 1] for child in children]
        for branch, (lower_ranks, upper_ranks) in enumerate(pairwise(child_ranks)):
            has_missing = branch == tree.missing_branch[node] and (missing_rank < upper_ranks).all()
            yield node, True, feature, lower_ranks.max(initial=missing_rank if has_missing else 0)


def _load_design(variables: Variables, chunk: RowChunk, design: RegressionDesign) -> Array:
    """Load the transposed design matrix, with the indicators inserted before the target and the constant."""
    metadata, n_ordered = chunk.state.block.metadata, design.regressors.n_columns
    values = design.load_values(chunk, n_extra_regressors=len(variables.features) - n_ordered)
    for feature in np.unique(variables.features[n_ordered:]).tolist():
        bins = chunk.load_bins(np.full(len(design.target_means), feature))
        ranks = variables.category_ranks[metadata.get_bin_slice(feature)].take(bins)
        columns = np.flatnonzero(variables.features == feature)
        values[columns[0] : columns[-1] + 1] = ranks > variables.rank_thresholds[columns, None]
    return values

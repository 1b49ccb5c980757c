"""The regression model that GUIDE fits in each node, by least squares or by least median of squares (LMS).

Least squares needs one Gram matrix per node. LMS has no such sufficient statistic, so it is approximated by
concentration steps: refit by least squares on the half of the rows with the smallest residuals, as long as
the median residual decreases. Each median comes from a histogram on a logarithmic scale, which takes one
pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dasktree.model.node_types import LinearLeaf
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.cross_products import StandardizedFeatures
from dasktree.stats.least_squares import (
    LeastSquaresFits,
    RegressionDesign,
    compute_residuals,
    solve_least_squares,
)
from dasktree.stats.moments import compute_feature_moments, compute_moments, compute_ranges, load_targets
from dasktree.stats.node_batch import NodeBatch, NodeRecord, RowLabeler
from dasktree.stats.row_chunks import RowChunk, scatter_add
from dasktree.utils.typing import Array

# The F thresholds of stepwise selection.
_F_TO_ENTER = 4.0
_F_TO_REMOVE = 3.99
_MAX_CONCENTRATION_STEPS = 8
_N_RECENTERING_STEPS = 3
_MIN_RELATIVE_IMPROVEMENT = 1e-6
_MIN_POSITIVE_RESIDUAL = 1e-7  # In standard deviations of the target. Anything smaller is rounding error.

# A distance's histogram bin is its float64 exponent and first five mantissa bits. The bins cover distances
# from 2^-30 to 2^10, with a resolution of 3%.
_MANTISSA_BITS_KEPT = 5
_MANTISSA_BITS_DROPPED = 52 - _MANTISSA_BITS_KEPT
_FIRST_DISTANCE_BIN = (1023 - 30) << _MANTISSA_BITS_KEPT
_N_DISTANCE_BINS = 40 << _MANTISSA_BITS_KEPT


@dataclass(frozen=True, eq=False)
class NodeModels(NodeRecord):
    """A fitted linear model of the standardized target for each node."""

    design: RegressionDesign
    parameters: Array
    """(n_nodes, n_regressors + 1): the coefficients followed by the intercept."""
    residual_sum_squares: Array


_DistanceFunction = Callable[[RowChunk, NodeModels], Array]


def compute_residual_signs(chunk: RowChunk, models: NodeModels) -> Array:
    """Label each row 1 if its residual is positive beyond rounding error, and 0 otherwise."""
    return (_compute_model_residuals(chunk, models) > _MIN_POSITIVE_RESIDUAL).astype(np.int64)


@dataclass(frozen=True, eq=False)
class NodeModelSpec:
    """Specifies which model is fitted in every node, and fits it."""

    regressors: Array
    """The features that a model may use. Empty for a constant model."""
    kind: str
    """One of "constant", "multiple", "stepwise", or "simple" or "polynomial" in the best single regressor."""
    degree: int
    """The degree of a polynomial model."""
    is_robust: bool
    """Whether to fit by least median of squares."""

    @property
    def block_size(self) -> int:
        """The number of terms of a model in a single regressor, or 0 for other kinds."""
        return {"simple": 1, "polynomial": self.degree}.get(self.kind, 0)

    @property
    def max_terms(self) -> int:
        """The maximum number of terms of a model, excluding the intercept."""
        if not len(self.regressors):
            return 0
        return self.block_size or len(self.regressors)

    def build_design(self, batch: NodeBatch) -> RegressionDesign:
        """Standardize the regressors and the target in each node, and add any polynomial terms."""
        regressors = _standardize_regressors(batch, self.regressors)
        if self.block_size > 1:
            regressors = _add_polynomial_terms(batch, regressors, self.block_size)
        return RegressionDesign.from_batch(batch, regressors)

    def solve_grams(self, grams: Array) -> LeastSquaresFits:
        """Fit this kind of model by least squares to each Gram matrix."""
        allowed = np.ones((len(grams), grams.shape[1] - 2), bool)
        if self.kind == "stepwise":
            return solve_least_squares(grams, allowed, f_to_enter=_F_TO_ENTER, f_to_remove=_F_TO_REMOVE)
        return solve_least_squares(grams, allowed, self.block_size)

    def fit_models(self, batch: NodeBatch, design: RegressionDesign) -> NodeModels:
        """Fit each node's model. A robust fit has another design, standardized on a subset of the rows."""
        if self.is_robust:
            return self._fit_least_median(batch, design)
        return self._fit_least_squares(batch, design)

    def fit_leaf_models(self, batch: NodeBatch) -> tuple[Array, Array | None]:
        """Return each node's `LinearLeaf`, and its residual sum of squares unless the fit is robust.

        A leaf clips its predictions to the range of the node's targets. An empty node gets None.
        """
        leaves, residual_sum_squares = np.full(len(batch), None), np.empty(len(batch))
        n_columns = len(self.regressors) * max(self.block_size, 1) + 2
        for node_slice, sub_batch in batch.iterate_sub_batches(4 * n_columns**2):
            models = self.fit_models(sub_batch, self.build_design(sub_batch))
            design = models.design
            parameters = models.parameters * design.target_stds[:, None]
            residual_sum_squares[node_slice] = models.residual_sum_squares * design.target_stds**2
            min_targets, max_targets = compute_ranges(sub_batch, load_targets, sub_batch.nodes.node_id)
            for node in np.flatnonzero(sub_batch.node_weights).tolist():
                coefficients = parameters[node, None, :-1]
                intercept = parameters[node, -1:] + design.target_means[node]
                functions, _ = design.regressors.build_linear_functions(
                    batch.metadata, node, coefficients, intercept
                )
                leaf = LinearLeaf(functions, min_targets[node].item(), max_targets[node].item())
                leaves[node_slice.start + node] = leaf
        return leaves, None if self.is_robust else residual_sum_squares

    def _fit_least_squares(self, batch: NodeBatch, design: RegressionDesign) -> NodeModels:
        if not self.max_terms:  # The standardized target has mean 0 and variance 1.
            return NodeModels(design, np.zeros((len(batch), 1)), batch.node_weights)
        fits = self.solve_grams(design.compute_grams(batch, self.block_size)[:, 0])
        return NodeModels(design, fits.parameters, fits.residual_sum_squares)

    def _fit_least_median(self, batch: NodeBatch, design: RegressionDesign) -> NodeModels:
        """Concentrate from two starting fits, and keep the result with the smaller median residual.

        The first uses all rows. The second uses the most central half, which has no leverage points.
        """
        full_fit = self._fit_least_squares(batch, design)
        best, best_medians = self._run_concentration_steps(batch, full_fit)
        if not self.max_terms:
            return best
        robustly_centered = replace(full_fit, design=_build_robust_design(batch, self.regressors))
        central_half, _ = _select_nearest_half(batch, _compute_center_distances, robustly_centered)
        central_fit = self._fit_least_squares(central_half, self.build_design(central_half))
        alternative, medians = self._run_concentration_steps(batch, central_fit)
        improved = np.flatnonzero(medians < best_medians * (1 - _MIN_RELATIVE_IMPROVEMENT))
        return best.replace_nodes(improved, alternative[improved])

    def _run_concentration_steps(self, batch: NodeBatch, initial: NodeModels) -> tuple[NodeModels, Array]:
        """Refit on the best-fitting half while that helps. Return the best models and their median residuals.

        Each half is standardized anew, because an outlier's scale would leave the other rows no precision.
        """
        best, best_medians = initial, np.full(len(batch), np.inf)
        current, active_nodes = initial, np.arange(len(batch))
        for _ in range(_MAX_CONCENTRATION_STEPS):
            half, medians = _select_nearest_half(batch.take(active_nodes), _compute_model_residuals, current)
            medians *= current.design.target_stds
            improved = np.flatnonzero(medians < best_medians[active_nodes] * (1 - _MIN_RELATIVE_IMPROVEMENT))
            if not len(improved):
                break
            active_nodes, half = active_nodes[improved], half.take(improved)
            best = best.replace_nodes(active_nodes, current[improved])
            best_medians[active_nodes] = medians[improved]
            current = self._fit_least_squares(half, self.build_design(half))
        return best, best_medians


def _standardize_regressors(batch: NodeBatch, regressors: Array) -> StandardizedFeatures:
    """Center and scale the features `regressors` by their moments in each node."""
    features = batch.broadcast_to_nodes(regressors)
    return StandardizedFeatures.from_moments(features, compute_feature_moments(batch, features))


def _add_polynomial_terms(
    batch: NodeBatch, regressors: StandardizedFeatures, degree: int
) -> StandardizedFeatures:
    """Replace each regressor with its powers 1 to `degree`.

    Values are rescaled to [-1, 1], so that all their powers also lie in that range.
    """
    ranges = compute_ranges(batch, RowChunk.load_values, regressors.features, regressors.n_columns)
    low, high = (bounds[:, 0] - regressors.centers for bounds in ranges)
    scales = safe_divide(regressors.scales > 0, np.nan_to_num(np.maximum(-low, high)))
    columns, extra_powers = np.divmod(np.arange(regressors.n_columns * degree), degree)
    repeated = replace(regressors, scales=scales).select_columns(batch.broadcast_to_nodes(columns))
    return replace(repeated, powers=repeated.powers + extra_powers)


def _build_robust_design(batch: NodeBatch, regressors: Array) -> RegressionDesign:
    """Center and scale each regressor and the target by the majority of its values.

    Each step keeps the values within one standard deviation of the mean. Of two distant clusters, that keeps
    only the one with more weight.
    """
    design = RegressionDesign.from_batch(batch, _standardize_regressors(batch, regressors))
    for _ in range(_N_RECENTERING_STEPS):
        moments = compute_moments(batch, _load_central_values, design, design.n_columns - 1)
        weight, mean, sum_squares = (array[:, 0] for array in moments)
        stds = np.sqrt(safe_divide(sum_squares, weight))
        regressor_stds, target_stds = stds[:, :-1], stds[:, -1]
        scales = np.where(regressor_stds > 0, safe_divide(1.0, regressor_stds), design.regressors.scales)
        design = RegressionDesign(
            regressors=replace(design.regressors, centers=mean[:, :-1], scales=scales),
            target_means=mean[:, -1],
            target_stds=np.where(target_stds > 0, target_stds, design.target_stds),
        )
    return design


def _load_central_values(chunk: RowChunk, design: RegressionDesign) -> Array:
    """Load the raw regressors and target, with NaN for values over a standard deviation from the center."""
    is_central = np.abs(design.load_values(chunk)[:-1]) <= 1 + 1e-6
    values = chunk.load_values(design.regressors.features, n_extra_columns=1)
    values[-1] = chunk.targets
    return np.where(is_central, values, np.nan)


def _compute_model_residuals(chunk: RowChunk, models: NodeModels) -> Array:
    return compute_residuals(models.design.load_values(chunk), chunk.node_indices, models.parameters)


def _compute_center_distances(chunk: RowChunk, models: NodeModels) -> Array:
    """Return the Euclidean norm of each row's standardized regressors and target."""
    values = np.ascontiguousarray(models.design.load_values(chunk)[:-1].T).clip(-1e9, 1e9)
    return np.sqrt((values * values).sum(axis=1))


@dataclass(frozen=True, eq=False)
class _DistanceLimit(NodeRecord):
    """For each node, the models that define a row's distance, and the last distance bin that is kept."""

    models: NodeModels
    max_bins: Array


def _select_nearest_half(
    batch: NodeBatch, compute_distances: _DistanceFunction, models: NodeModels
) -> tuple[NodeBatch, Array]:
    """Return a batch that excludes the rows beyond their node's median absolute distance, and the medians."""
    accumulate = partial(_accumulate_distances, compute_distances)
    histograms = batch.aggregate_rows(
        (_N_DISTANCE_BINS,), accumulate, models, values_per_row=models.design.n_columns
    )
    cumulative = histograms.cumsum(axis=1)
    median_bins = (cumulative[:, :-1] <= cumulative[:, -1:] // 2).sum(axis=1)
    medians = ((median_bins + _FIRST_DISTANCE_BIN) << _MANTISSA_BITS_DROPPED).view(np.float64)
    labeler = RowLabeler(
        partial(_exclude_distant_rows, compute_distances), _DistanceLimit(models, median_bins)
    )
    return replace(batch, labeler=labeler), medians


def _compute_distance_bins(distances: Array) -> Array:
    leading_bits = np.abs(distances).view(np.int64) >> _MANTISSA_BITS_DROPPED
    return (leading_bits - _FIRST_DISTANCE_BIN).clip(0, _N_DISTANCE_BINS - 1)


def _accumulate_distances(
    compute_distances: _DistanceFunction, chunk: RowChunk, histograms: Array, models: NodeModels
) -> None:
    bins = _compute_distance_bins(compute_distances(chunk, models))
    scatter_add(histograms, chunk.node_indices * _N_DISTANCE_BINS + bins, chunk.weights)


def _exclude_distant_rows(
    compute_distances: _DistanceFunction, chunk: RowChunk, limit: _DistanceLimit
) -> Array:
    """Return the label -1, which excludes a row, for the rows beyond the limit, and 0 for the others."""
    bins = _compute_distance_bins(compute_distances(chunk, limit.models))
    return np.where(bins > limit.max_bins[chunk.node_indices], -1, 0)

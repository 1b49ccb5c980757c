"""Linear regression from Gram matrices, with stepwise selection and backward elimination.

Each Gram matrix is that of the columns [regressors, target, 1], so its last entry is the total weight and its
last column holds the sums. Models are fitted with the sweep operator, which adds or removes one regressor in
O(n_regressors^2) operations. After some regressors have been swept in, the target's column of the matrix
holds their coefficients, and its diagonal entry is the residual sum of squares (RSS).

Weights can be fractional, so degrees of freedom are compared with a tolerance of 0.001.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dasktree.stats.array_ops import safe_divide
from dasktree.stats.cross_products import StandardizedFeatures, compute_gram_matrices
from dasktree.stats.moments import compute_target_moments
from dasktree.stats.node_batch import NodeBatch, NodeRecord
from dasktree.stats.row_chunks import RowChunk, find_run_stop
from dasktree.utils.jit import helper, kernel, unsigned
from dasktree.utils.typing import Array

# A regressor is collinear if the others leave less than this fraction of its sum of squares unexplained.
_COLLINEARITY_TOLERANCE = 1e-9
# The standard deviation assigned to a constant target, which makes any other target value a far outlier.
_CONSTANT_TARGET_STD = 1e-100
# The target has unit variance, so RSS differences below this fraction of the weight are rounding error.
_RSS_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class RegressionDesign(NodeRecord):
    """Defines each node's design matrix: the standardized regressors, the standardized target, and a 1.

    Some methods take a `block_size`. If it is nonzero, the regressors form consecutive blocks of that size,
    and products between different blocks are not computed.
    """

    regressors: StandardizedFeatures
    target_means: Array
    target_stds: Array

    @classmethod
    def from_batch(cls, batch: NodeBatch, regressors: StandardizedFeatures) -> Self:
        """Standardize the target within each node, which takes two passes."""
        weight, mean, sum_squares = (array[:, 0, 0] for array in compute_target_moments(batch))
        stds = np.where(sum_squares > 0, np.sqrt(safe_divide(sum_squares, weight)), _CONSTANT_TARGET_STD)
        return cls(regressors, mean, stds)

    @property
    def n_columns(self) -> int:
        return self.regressors.n_columns + 2

    def load_values(self, chunk: RowChunk, n_extra_regressors: int = 0) -> Array:
        """Load the transposed design matrix. A missing regressor is 0. The next call overwrites the result.

        The extra regressors precede the target, and are uninitialized.
        """
        values = self.regressors.load_values(chunk, n_extra_columns=n_extra_regressors + 2)
        means, stds = np.array(self.target_means), np.array(self.target_stds)
        _standardize_targets(chunk.node_indices, means, stds, chunk.targets, values[-2])
        values[-1] = 1.0
        return values

    def compute_grams(self, batch: NodeBatch, block_size: int = 0) -> Array:
        """Compute each node's Gram matrix, with shape (n_nodes, 1, n_columns, n_columns)."""
        column_ranges = self._get_column_ranges(block_size)
        return compute_gram_matrices(
            batch, 1, self.n_columns, _load_design, self, column_ranges=column_ranges
        )

    def compute_grams_by_group(
        self, batch: NodeBatch, features: Array, bin_groups: Array, block_size: int
    ) -> Array:
        """Compute Gram matrices of shape (n_nodes, n_groups, n_columns, n_columns).

        A row belongs to the group `bin_groups[node, bin]`, where the bin is that of `features[node]`.
        """
        n_groups, column_ranges = int(bin_groups.max()) + 1, self._get_column_ranges(block_size)
        node_data = self, features, bin_groups
        return compute_gram_matrices(
            batch,
            n_groups,
            self.n_columns,
            _load_design,
            *node_data,
            compute_groups=_compute_bin_groups,
            column_ranges=column_ranges,
        )

    def _get_column_ranges(self, block_size: int) -> Array | None:
        if not block_size:
            return None
        columns = np.arange(self.regressors.n_columns)
        block_stops = columns - columns % block_size + block_size
        all_columns = [0, self.n_columns]  # For the target and the constant.
        return np.vstack([np.column_stack([columns, block_stops]), all_columns, all_columns])


def _load_design(chunk: RowChunk, design: RegressionDesign, *_grouping: Array) -> Array:
    return design.load_values(chunk)


def _compute_bin_groups(
    chunk: RowChunk, _design: RegressionDesign, features: Array, bin_groups: Array
) -> Array:
    flat_indices = chunk.node_indices * bin_groups.shape[1] + chunk.load_bins(features)
    return bin_groups.take(flat_indices).astype(np.int64)


@kernel
def _standardize_targets(
    node_indices: Array, means: Array, stds: Array, targets: Array, standardized: Array
) -> None:
    """Standardize each row's target within its node.

    node_indices : int64 (n_rows,), in.
    means, stds : float64 (n_nodes,), in.
    targets : float64 (n_rows,), in.
    standardized : float64 (n_rows,), out.
    """
    for index in range(len(targets)):
        node = unsigned(node_indices[index])
        standardized[index] = (targets[index] - means[node]) / stds[node]


class LeastSquaresFits(NamedTuple):
    """Linear models of the standardized target. A regressor that is not in a model has coefficient 0."""

    coefficients: Array
    """(n_fits, n_regressors)."""
    intercepts: Array
    residual_sum_squares: Array

    @classmethod
    def from_packed(cls, fits: Array) -> Self:
        """Unpack a kernel's output, whose columns are the coefficients, the intercept and the RSS."""
        return cls(fits[:, :-2], fits[:, -2], np.maximum(fits[:, -1], 0))

    @property
    def parameters(self) -> Array:
        """(n_fits, n_regressors + 1): the coefficients followed by the intercept."""
        return np.column_stack([self.coefficients, self.intercepts])


def solve_least_squares(
    grams: Array, allowed: Array, block_size: int = 0, f_to_enter: float = 0.0, f_to_remove: float = 0.0
) -> LeastSquaresFits:
    """Fit a linear model to each of `grams`, which has shape (n_fits, n_regressors + 2, n_regressors + 2).

    By default, the model uses every regressor that is `allowed[fit, regressor]` and is not collinear with
    earlier ones. With `block_size`, it uses only the block of that many consecutive regressors that has the
    lowest RSS. With `f_to_enter`, regressors are chosen by stepwise selection with these F thresholds.
    """
    matrix, in_model, fits = _allocate_sweep_arrays(grams)
    grams, allowed = np.ascontiguousarray(grams), np.array(allowed)
    _solve_least_squares(grams, allowed, block_size, f_to_enter, f_to_remove, matrix, in_model, fits)
    return LeastSquaresFits.from_packed(fits)


def fit_backward_elimination(grams: Array, allowed: Array, penalties: Array) -> LeastSquaresFits:
    """Fit all allowed regressors, then drop the least useful while that does not raise the penalized error.

    The penalized error of a model with k regressors is its RMSE times `penalties[fit, k]`.
    """
    matrix, in_model, fits = _allocate_sweep_arrays(grams)
    _fit_backward_elimination(
        np.ascontiguousarray(grams), np.array(allowed), penalties, matrix, in_model, fits
    )
    return LeastSquaresFits.from_packed(fits)


def _allocate_sweep_arrays(grams: Array) -> tuple[Array, Array, Array]:
    n_regressors = grams.shape[1] - 2
    matrix = np.empty((n_regressors + 1, n_regressors + 1))
    return matrix, np.empty(n_regressors, bool), np.zeros((len(grams), n_regressors + 2))


def compute_residuals(values: Array, node_indices: Array, parameters: Array) -> Array:
    """Return the residual of each row, given the transposed design matrix and each node's parameters."""
    residuals = np.empty(len(node_indices))
    _compute_residuals(values, node_indices, np.array(parameters), residuals)
    return residuals


@kernel
def _compute_residuals(values: Array, node_indices: Array, parameters: Array, residuals: Array) -> None:
    """Subtract each row's prediction from its target.

    values : float64 (at least n_regressors + 1, n_rows), in. The regressors followed by the target.
    node_indices : int64 (n_rows,), in.
    parameters : float64 (n_nodes, n_regressors + 1), in. The coefficients followed by the intercept.
    residuals : float64 (n_rows,), out.
    """
    start, n_regressors = 0, parameters.shape[1] - 1
    while start < len(node_indices):
        stop = find_run_stop(node_indices, start, len(node_indices))
        run, node_parameters = residuals[start:stop], parameters[node_indices[start]]
        targets, intercept = values[n_regressors, start:], node_parameters[n_regressors]
        for index in range(len(run)):
            run[index] = targets[index] - intercept
        for column in range(n_regressors):
            regressor, coefficient = values[column, start:], node_parameters[column]
            for index in range(len(run)):
                run[index] -= coefficient * regressor[index]
        start = stop


@kernel
def _solve_least_squares(
    grams: Array,
    allowed: Array,
    block_size: int,
    f_to_enter: float,
    f_to_remove: float,
    matrix: Array,
    in_model: Array,
    fits: Array,
) -> None:
    """Fit each Gram matrix that has positive weight, as described in `solve_least_squares`.

    grams : float64 (n_fits, n_regressors + 2, n_regressors + 2), in.
    allowed : bool (n_fits, n_regressors), in.
    matrix : float64 (n_regressors + 1, n_regressors + 1), overwritten.
    in_model : bool (n_regressors,), overwritten.
    fits : float64 (n_fits, n_regressors + 2), out. Must start as 0. Coefficients, intercept and RSS.
    """
    n_regressors = len(in_model)
    for index in range(len(grams)):
        gram, weight = grams[index], grams[index, -1, -1]
        if not weight > 0.0:
            continue
        start, stop, min_rss = 0, n_regressors, np.inf
        if block_size:
            for block_start in range(0, n_regressors, block_size):
                rss = _fit_block(
                    gram, allowed[index], block_start, block_start + block_size, matrix, in_model
                )
                if rss < min_rss - _RSS_TOLERANCE * weight:
                    start, stop, min_rss = block_start, block_start + block_size, rss
        if f_to_enter:
            _fit_stepwise(gram, allowed[index], f_to_enter, f_to_remove, matrix, in_model)
        else:
            _fit_block(gram, allowed[index], start, stop, matrix, in_model)
        _extract_fit(gram, start, stop - start, matrix, in_model, fits[index])


@kernel
def _fit_backward_elimination(
    grams: Array, allowed: Array, penalties: Array, matrix: Array, in_model: Array, fits: Array
) -> None:
    """Fit each Gram matrix as described in `fit_backward_elimination`.

    penalties : float64 (n_fits, n_regressors + 1), in.
    The other arrays are as in `_solve_least_squares`.
    """
    n_regressors = target = len(in_model)
    for index in range(len(grams)):
        gram, weight, n_used = grams[index], grams[index, -1, -1], 0
        _center_gram(gram, 0, n_regressors, matrix)
        for column in range(n_regressors):
            # With this regressor and the intercept, one residual degree of freedom must remain.
            has_dof = n_used + 2.999 < weight
            is_independent = _is_independent(gram, column, matrix[column, column])
            in_model[column] = allowed[index, column] and is_independent and has_dof
            if in_model[column]:
                _sweep_pivot(matrix, n_regressors + 1, column, 0)
                n_used += 1
        while n_used:
            rss = max(matrix[target, target], 0.0) + _RSS_TOLERANCE * weight
            weakest, min_increase = 0, np.inf
            for column in range(n_regressors):
                if in_model[column]:
                    increase = matrix[column, target] ** 2 / matrix[column, column]
                    if increase < min_increase * (1 - 1e-9):
                        weakest, min_increase = column, increase
            if (rss + min_increase) * penalties[index, n_used - 1] ** 2 > rss * penalties[index, n_used] ** 2:
                break
            _sweep_pivot(matrix, n_regressors + 1, weakest, 0)
            in_model[weakest] = False
            n_used -= 1
        _extract_fit(gram, 0, n_regressors, matrix, in_model, fits[index])


@helper
def _fit_block(gram: Array, allowed: Array, start: int, stop: int, matrix: Array, in_model: Array) -> float:
    """Sweep in the regressors from `start` to `stop - 1`, and return the RSS.

    A regressor is skipped if it is not allowed, is collinear, or would leave no residual degree of freedom.
    """
    size, dof_after_entry = stop - start, gram[-1, -1] - 2
    _center_gram(gram, start, stop, matrix)
    for column in range(size):
        is_independent = _is_independent(gram, start + column, matrix[column, column])
        in_model[column] = allowed[start + column] and is_independent and dof_after_entry > 0.999
        if in_model[column]:
            _sweep_pivot(matrix, size + 1, column, column)
            dof_after_entry -= 1
    return matrix[size, size]


@helper
def _fit_stepwise(
    gram: Array, allowed: Array, f_to_enter: float, f_to_remove: float, matrix: Array, in_model: Array
) -> None:
    """Repeatedly remove the weakest regressor if its partial F statistic is low, or else add the best one."""
    n_regressors = target = len(in_model)
    weight = gram[-1, -1]
    residual_dof = weight - 1
    _center_gram(gram, 0, n_regressors, matrix)
    in_model[:] = False
    for _ in range(4 * n_regressors):
        rss = matrix[target, target]
        best, max_decrease = -1, _RSS_TOLERANCE * weight
        weakest, min_increase = -1, np.inf
        for column in range(n_regressors):
            rss_change = matrix[column, target] ** 2 / matrix[column, column]
            if in_model[column] and rss_change < min_increase:
                weakest, min_increase = column, rss_change
            can_enter = allowed[column] and _is_independent(gram, column, matrix[column, column])
            if not in_model[column] and can_enter and rss_change > max_decrease * (1 + 1e-10):
                best, max_decrease = column, rss_change
        is_best_insignificant = max_decrease * (residual_dof - 1) < f_to_enter * (rss - max_decrease)
        if weakest >= 0 and min_increase * residual_dof < f_to_remove * rss:
            pivot = weakest
        elif best < 0 or residual_dof < 1.999 or is_best_insignificant:
            return
        else:
            pivot = best
        _sweep_pivot(matrix, n_regressors + 1, pivot, 0)
        in_model[pivot] = not in_model[pivot]
        residual_dof += -1 if in_model[pivot] else 1


@helper
def _center_gram(gram: Array, start: int, stop: int, matrix: Array) -> None:
    """Fill `matrix` with the centered cross-products of regressors `start` to `stop - 1` and the target."""
    size, target = stop - start, len(gram) - 2
    for row in range(size + 1):
        gram_row = start + row if row < size else target
        mean = gram[gram_row, -1] / gram[-1, -1]
        for column in range(size + 1):
            gram_column = start + column if column < size else target
            matrix[row, column] = gram[gram_row, gram_column] - mean * gram[gram_column, -1]


@helper
def _is_independent(gram: Array, column: int, unexplained_squares: float) -> bool:
    """Return whether the sum of squares that the model leaves of a regressor exceeds rounding error."""
    return unexplained_squares > _COLLINEARITY_TOLERANCE * (gram[column, column] + 1e-12 * gram[-1, -1])


@helper
def _sweep_pivot(matrix: Array, size: int, pivot: int, first_column: int) -> None:
    """Apply Goodnight's sweep operator, which is its own inverse, to `matrix[:size, :size]`.

    Columns before `first_column` are not updated, which saves time if no regressor will be removed.
    """
    pivot_row, scale = matrix[pivot], 1 / matrix[pivot, pivot]
    for column in range(first_column, size):
        pivot_row[column] *= scale
    for row in range(size):
        if row != pivot:
            other_row, factor = matrix[row], matrix[row, pivot]
            for column in range(first_column, size):
                other_row[column] -= factor * pivot_row[column]
            other_row[pivot] = -factor * scale
    pivot_row[pivot] = scale


@helper
def _extract_fit(gram: Array, start: int, size: int, matrix: Array, in_model: Array, fit: Array) -> None:
    """Write the coefficients of `size` swept regressors from `start`, the intercept and the RSS to `fit`."""
    n_regressors, weight = len(in_model), gram[-1, -1]
    intercept = gram[n_regressors, -1] / weight
    for column in range(size):
        fit[start + column] = matrix[column, size] * in_model[column]
        intercept -= fit[start + column] * gram[start + column, -1] / weight
    fit[n_regressors], fit[n_regressors + 1] = intercept, matrix[size, size]

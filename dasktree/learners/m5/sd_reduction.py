"""The split criterion of M5: the standard deviation reduction (SDR) of the target.

The reduction is n * sd(parent) minus the sum of n * sd(child), where n is a weight. It is computed from the
weight, sum and sum of squares of the standardized target in each bin, in time linear in the number of bins.
"""

import math

import numpy as np

from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

_MIN_RELATIVE_VARIANCE = 1e-11
_TIE_TOLERANCE = 1e-9


def compute_sd_reductions(
    pair_offsets: Array, sums: Array, is_multiway: Array, min_weight: float
) -> tuple[Array, Array]:
    """Find the split with the largest reduction for each (node, feature) pair.

    `sums` has shape (3, n_bins): each bin's weight, target sum and sum of squared targets. The bins of pair i
    are the slice `pair_offsets[i] : pair_offsets[i + 1]`. A multiway pair gets a child for each bin, and any
    other a binary split. Return each pair's reduction, and the index among its bins of the left child's last
    bin, or -1 if there is no binary split.
    """
    reductions, last_left_bins = np.zeros(len(is_multiway)), np.full(len(is_multiway), -1)
    _compute_reductions(
        pair_offsets, np.ascontiguousarray(sums), is_multiway, min_weight, reductions, last_left_bins
    )
    return reductions, last_left_bins


@kernel
def _compute_reductions(
    pair_offsets: Array,
    sums: Array,
    is_multiway: Array,
    min_weight: float,
    reductions: Array,
    last_left_bins: Array,
) -> None:
    """Evaluate the splits of each pair.

    pair_offsets : int64 (n_pairs + 1,), in.
    sums : float64 (3, n_bins), in. The weights, target sums and sums of squared targets.
    is_multiway : bool (n_pairs,), in.
    reductions : float64 (n_pairs,), out.
    last_left_bins : int64 (n_pairs,), out. Unchanged for multiway pairs.
    """
    for pair in range(len(is_multiway)):
        start, stop = pair_offsets[pair], pair_offsets[pair + 1]
        weights, target_sums, square_sums = sums[0, start:stop], sums[1, start:stop], sums[2, start:stop]
        if is_multiway[pair]:
            reductions[pair] = _score_multiway_split(weights, target_sums, square_sums, min_weight)
        else:
            reductions[pair], last_left_bins[pair] = _find_best_binary_split(
                weights, target_sums, square_sums, min_weight
            )


@helper
def _score_multiway_split(weights: Array, target_sums: Array, square_sums: Array, min_weight: float) -> float:
    """Return the reduction with a child per bin, or 0 unless at least two children have `min_weight`."""
    weight, target_sum, sum_squares = _sum_bins(weights, target_sums, square_sums)
    reduction, n_large_children = _compute_weighted_sd(weight, target_sum, sum_squares), 0
    for index in range(len(weights)):
        reduction -= _compute_weighted_sd(weights[index], target_sums[index], square_sums[index])
        n_large_children += weights[index] >= min_weight
    return reduction if n_large_children > 1 else 0.0


@helper
def _find_best_binary_split(
    weights: Array, target_sums: Array, square_sums: Array, min_weight: float
) -> tuple[float, int]:
    """Return the largest reduction and its last left bin, or (0, -1). The first of tied splits wins."""
    weight, target_sum, sum_squares = _sum_bins(weights, target_sums, square_sums)
    parent_sd, best_reduction, last_left_bin = _compute_weighted_sd(weight, target_sum, sum_squares), 0.0, -1
    left_weight = left_sum = left_squares = 0.0
    for index in range(len(weights) - 1):
        left_weight += weights[index]
        left_sum += target_sums[index]
        left_squares += square_sums[index]
        if min(left_weight, weight - left_weight) >= min_weight:
            left_sd = _compute_weighted_sd(left_weight, left_sum, left_squares)
            right_sd = _compute_weighted_sd(
                weight - left_weight, target_sum - left_sum, sum_squares - left_squares
            )
            reduction = parent_sd - left_sd - right_sd
            if reduction > best_reduction + _TIE_TOLERANCE * parent_sd:
                best_reduction, last_left_bin = reduction, index
    return best_reduction, last_left_bin


@helper
def _sum_bins(weights: Array, target_sums: Array, square_sums: Array) -> tuple[float, float, float]:
    weight = target_sum = sum_squares = 0.0
    for index in range(len(weights)):
        weight += weights[index]
        target_sum += target_sums[index]
        sum_squares += square_sums[index]
    return weight, target_sum, sum_squares


@helper
def _compute_weighted_sd(weight: float, target_sum: float, sum_squares: float) -> float:
    """Return weight * sd. A variance below the rounding error of the node's unit variance counts as 0."""
    scaled_variance = weight * sum_squares - target_sum * target_sum
    if scaled_variance > _MIN_RELATIVE_VARIANCE * weight * (weight + sum_squares):
        return math.sqrt(scaled_variance)
    return 0.0

"""Linear discriminant analysis (LDA) for the splits of FACT, QUEST and CRUISE.

It takes three forms: scores that turn a categorical feature into a number, thresholds on one variable, and
discriminant functions of many variables. All are computed from sums, for all nodes of a batch at once.

An entry of a `BinStatistics` is one non-empty bin of a (node, feature) pair.
"""

from typing import NamedTuple, Self

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.fixed_point import COUNT
from dasktree.engine.nodes import Splits
from dasktree.model.node_types import LinearTest
from dasktree.stats.array_ops import safe_divide, take_per_row
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.cross_products import (
    StandardizedFeatures,
    compute_gram_matrices,
    load_values_with_constant,
)
from dasktree.stats.linear_algebra import eigh, matmul
from dasktree.stats.moments import Moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import build_splits_from_tests, complete_child_sums
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

NEGLIGIBLE_VARIANCE = 1e-9
"""A variance below this fraction of the largest is treated as 0."""
_MIN_PROBABILITY = 1e-300
_ABSENT_CLASS_INTERCEPT = -1e30  # A class without rows in the node is never predicted.


def compute_category_scores(categories: BinStatistics, counts: Array) -> Array:
    """Return the discriminant coordinate of each entry, given the (n_classes, n_entries) class counts.

    This is the leading canonical variate of a feature's indicator columns. It equals the first axis of a
    correspondence analysis of the category-by-class table, which is how it is computed.
    """
    pairs = categories.pair_indices
    category_weights = counts.cumsum(axis=0)[-1]  # Unlike sum, cumsum always adds in index order.
    class_totals = np.ascontiguousarray(categories.sum_by_pair(counts).T)
    class_proportions = safe_divide(class_totals, class_totals.sum(axis=1, keepdims=True))
    # Center each category's class proportions, and scale them to the chi-square metric.
    differences = safe_divide(counts, category_weights).T - class_proportions[pairs]
    profiles = np.ascontiguousarray(differences * safe_divide(1.0, np.sqrt(class_proportions))[pairs])
    scatter = np.zeros((len(class_proportions), len(counts), len(counts)))
    _add_outer_products(pairs, category_weights, profiles, scatter)
    scores = (profiles * _compute_leading_eigenvectors(scatter)[pairs]).sum(axis=1)
    return scores.round(12)  # Categories with equal proportions must get equal scores.


@kernel
def _add_outer_products(pair_indices: Array, weights: Array, vectors: Array, scatter: Array) -> None:
    """Add each entry's weighted outer product to its pair's matrix.

    pair_indices : int64 (n_entries,), in.
    weights : float64 (n_entries,), in.
    vectors : float64 (n_entries, n_classes), in.
    scatter : float64 (n_pairs, n_classes, n_classes), in and out.
    """
    for entry in range(len(pair_indices)):
        pair = pair_indices[entry]
        for row in range(vectors.shape[1]):
            for column in range(vectors.shape[1]):
                scatter[pair, row, column] += weights[entry] * vectors[entry, row] * vectors[entry, column]


def _compute_leading_eigenvectors(matrices: Array) -> Array:
    """Return the eigenvector of each largest eigenvalue, signed so its first nonzero entry is negative."""
    vectors = eigh(matrices)[1][:, :, -1]
    first_nonzero = take_per_row(vectors, (np.abs(vectors) > 1e-6).argmax(axis=1))
    return -vectors * np.sign(first_nonzero)[:, None]


def compute_lda_thresholds(
    moments: Moments, class_weights: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """Find where the most probable class changes along one variable, between each node's `low` and `high`.

    Each class is modeled as normal with the pooled variance s^2, and with prior p proportional to its weight
    times `class_weights`. Classes a and b are equally probable at
    (m_a + m_b) / 2 + s^2 * log(p_a / p_b) / (m_b - m_a).

    Return the (n_nodes, n_classes - 1) thresholds, ascending and padded with NaN. Also return, as
    (n_nodes, n_classes), the interval in which each class is the most probable, or -1 if there is none.
    """
    priors, mean, variance = (
        moments.weight[:, :, 0] * class_weights,
        moments.mean[:, :, 0],
        moments.within_variance,
    )
    log_priors = array_math.log(np.maximum(priors, _MIN_PROBABILITY))
    # These arrays are indexed by [node, class a, class b].
    mean_differences = mean[:, None, :] - mean[:, :, None]
    log_odds = log_priors[:, :, None] - log_priors[:, None, :]
    with np.errstate(all="ignore"):
        midpoints = mean[:, :, None] / 2 + mean[:, None, :] / 2
        boundaries = midpoints + variance[:, :, None] * log_odds / mean_differences
    is_b_present, is_b_earlier = priors[:, None, :] > 0, np.tri(priors.shape[1], k=-1, dtype=bool)

    # A class is the most probable above all its boundaries with lower means and below all with higher means.
    upper = np.where(is_b_present & (mean_differences > 0), boundaries, np.inf).min(axis=2)
    lower = np.where(is_b_present & (mean_differences < 0), boundaries, -np.inf).max(axis=2)
    # Among classes with equal means, only the first one with the largest prior can win.
    is_b_preferred = (log_odds < 0) | ((log_odds == 0) & is_b_earlier)
    is_dominated = (is_b_present & (mean_differences == 0) & is_b_preferred).any(axis=2)
    overlaps_range = (lower < high[:, None]) & (upper >= low[:, None])
    has_interval = (priors > 0) & ~is_dominated & (lower < upper) & overlaps_range

    interval_ends = np.where(has_interval, upper, np.nan)
    thresholds = np.sort(interval_ends, axis=1)[:, :-1]
    thresholds[np.arange(thresholds.shape[1]) >= has_interval.sum(axis=1, keepdims=True) - 1] = np.nan
    intervals = (thresholds[:, None, :] < interval_ends[:, :, None]).sum(axis=2)
    return thresholds, np.where(has_interval, intervals, -1)


class ClassScatter(NamedTuple):
    """The means and scatter matrices of standardized features, by node and class."""

    weight: Array
    """(n_nodes, n_classes)."""
    mean: Array
    """(n_nodes, n_classes, n_columns)."""
    within: Array
    """(n_nodes, n_classes, n_columns, n_columns): sums of cross-products about the class mean."""

    @classmethod
    def from_batch(cls, batch: NodeBatch, standardized: StandardizedFeatures) -> Self:
        """Compute the scatter in one pass. Missing values are imputed with the column's center."""
        n_columns = standardized.n_columns + 1
        grams = compute_gram_matrices(
            batch, batch.n_labels, n_columns, load_values_with_constant, standardized
        )
        weight, sums = grams[:, :, -1, -1], grams[:, :, -1, :-1]  # The last column is the constant 1.
        mean = safe_divide(sums, weight[:, :, None])
        return cls(weight, mean, grams[:, :, :-1, :-1] - sums[:, :, :, None] * mean[:, :, None, :])

    @property
    def between(self) -> Array:
        """(n_nodes, n_columns, n_columns): the between-class scatter matrix."""
        sums = (self.weight[:, :, None] * self.mean).sum(axis=1)
        grand_mean = safe_divide(sums, self.weight.sum(axis=1, keepdims=True))
        deviations = (self.mean - grand_mean[:, None]) * np.sqrt(self.weight)[:, :, None]
        return matmul(deviations.swapaxes(1, 2), deviations)

    def mask_columns(self, is_used: Array) -> Self:
        """Set to 0 the columns for which `is_used[node, column]` is false."""
        are_both_used = is_used[:, None, :, None] & is_used[:, None, None, :]
        return self._replace(mean=self.mean * is_used[:, None], within=self.within * are_both_used)

    def project(self, axes: Array) -> Moments:
        """Return the moments of the projection onto each node's axis. `axes` is (n_nodes, n_columns)."""
        sum_squares = matmul(axes[:, None, None, :], self.within, axes[:, None, :, None])[:, :, 0]
        sum_squares *= sum_squares > NEGLIGIBLE_VARIANCE * self.weight[:, :, None]
        return Moments(self.weight[:, :, None], matmul(self.mean, axes[:, :, None]), sum_squares)

    def compute_canonical_axes(self) -> Array:
        """Return the (n_nodes, n_columns) direction that maximizes between-class over total scatter.

        It is scaled so that the projection has variance 1, and signed so that its largest entry is positive.
        """
        whitening = self._compute_whitening(NEGLIGIBLE_VARIANCE)
        whitened_axes = _compute_leading_eigenvectors(
            matmul(whitening.swapaxes(1, 2), self.between, whitening)
        )
        axes = matmul(whitening, whitened_axes[:, :, None])[:, :, 0]
        largest_entries = take_per_row(axes, np.abs(axes).argmax(axis=1))[:, None]
        return axes * np.sign(largest_entries) * np.sqrt(self.weight.sum(axis=1, keepdims=True))

    def compute_discriminant_functions(
        self, class_weights: Array, min_variance_ratio: float = NEGLIGIBLE_VARIANCE
    ) -> tuple[Array, Array]:
        """Return the coefficients and intercepts of each class's function x' S^-1 m - m' S^-1 m / 2 + log p.

        S is the pooled covariance, m the class mean, and p the class's proportion times its class weight.
        Principal components whose variance is below `min_variance_ratio` of the largest are dropped first.
        The shapes are (n_nodes, n_classes, n_columns) and (n_nodes, n_classes).
        """
        whitening, total_weight = self._compute_whitening(min_variance_ratio), self.weight.sum(axis=1)
        within = matmul(whitening.swapaxes(1, 2), self.within.sum(axis=1), whitening)
        # Add a ridge, because a direction may have no variance within the classes.
        within += np.eye(within.shape[1]) * NEGLIGIBLE_VARIANCE * 1e3
        dof = np.maximum(total_weight - (self.weight > 0).sum(axis=1), 1)[:, None, None]
        eigenvalues, eigenvectors = eigh(within)
        axes = matmul(whitening, eigenvectors)
        coefficients = dof * matmul(matmul(self.mean, axes) / eigenvalues[:, None], axes.swapaxes(1, 2))
        priors = safe_divide(self.weight * class_weights, total_weight[:, None])
        log_priors = array_math.log(np.maximum(priors, _MIN_PROBABILITY))
        intercepts = log_priors - (coefficients * self.mean).sum(axis=2) / 2
        return coefficients, np.where(self.weight > 0, intercepts, _ABSENT_CLASS_INTERCEPT)

    def _compute_whitening(self, min_variance_ratio: float) -> Array:
        """Return the principal axes as columns, scaled to a total scatter of 1, or set to 0 if dropped."""
        eigenvalues, eigenvectors = eigh(self.within.sum(axis=1) + self.between)
        is_kept = eigenvalues > min_variance_ratio * eigenvalues[:, -1:]
        return eigenvectors * np.sqrt(safe_divide(1.0, eigenvalues * is_kept))[:, None, :]


def build_lda_splits(
    batch: NodeBatch, standardized: StandardizedFeatures, min_variance_ratio: float
) -> Splits:
    """Split each node by LDA on all columns, with a child for each class that is predicted for some row.

    `min_variance_ratio` is as in `ClassScatter.compute_discriminant_functions`.
    """
    scatter = ClassScatter.from_batch(batch, standardized)
    coefficients, intercepts = scatter.compute_discriminant_functions(
        batch.layout.class_weights, min_variance_ratio
    )
    coefficients *= standardized.scales[:, None] > 0
    has_child, splits = _build_argmax_splits(
        batch, standardized, coefficients, intercepts, scatter.weight > 0
    )
    splits = complete_child_sums(batch, splits)
    is_nonempty = splits.child_sums[:, COUNT] > 0
    if is_nonempty.all():
        return splits
    # Dropping the functions that never win moves no row, so the remaining child sums stay valid.
    is_predicted = np.zeros_like(has_child)
    is_predicted[has_child] = is_nonempty
    keeps_child, reduced = _build_argmax_splits(batch, standardized, coefficients, intercepts, is_predicted)
    return reduced._replace(child_sums=splits.child_sums[keeps_child[has_child]])


def _build_argmax_splits(
    batch: NodeBatch,
    standardized: StandardizedFeatures,
    coefficients: Array,
    intercepts: Array,
    is_candidate: Array,
) -> tuple[Array, Splits]:
    """Build splits that send a row to the candidate class whose discriminant function is largest.

    A node whose candidates all have the same coefficients is not split. The first result, like
    `is_candidate`, has shape (n_nodes, n_classes), and marks the classes that get a child.
    """
    first_candidate = np.take_along_axis(coefficients, is_candidate.argmax(axis=1)[:, None, None], axis=1)
    column_contrasts = (np.abs(coefficients - first_candidate) * is_candidate[:, :, None]).sum(axis=1)
    is_split = column_contrasts.any(axis=1)
    tests, gain_fractions = [], []
    for node in np.flatnonzero(is_split).tolist():
        classes = is_candidate[node]
        functions, used_columns = standardized.build_linear_functions(
            batch.metadata, node, coefficients[node, classes], intercepts[node, classes]
        )
        tests.append(LinearTest(functions, np.arange(classes.sum())))
        contrasts = column_contrasts[node, used_columns]
        gain_fractions.append(contrasts / contrasts.sum())
    return is_candidate & is_split[:, None], build_splits_from_tests(
        batch.take(is_split), tests, gain_fractions
    )

"""GUIDE's kernel density and nearest-neighbor leaf models, on one or two features (Loh 2009).

The published models keep the training rows. Here the rows are summarized on a grid of grouped values, the
class probabilities are computed once for each cell, and the leaf stores them as a lookup table. The result is
exact if each distinct value has a separate group. Different categories are never smoothed together.

`counts` arrays have shape (n_first_groups, n_second_groups, n_classes). The second axis has length 1 if there
is only one feature. `positions` has an array for each feature with its groups' mean values, or None if the
feature is categorical.
"""

import math
from typing import NamedTuple

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.engine.fixed_point import SUM
from dasktree.learners.guide.interaction_splits import PairTables
from dasktree.model.node_types import MAX_MAGNITUDE, LookupTableLeaf, UnivariateTest
from dasktree.model.sort_keys import MAX_KEY
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.linear_algebra import matmul
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.split_builders import compute_threshold_keys
from dasktree.utils.typing import Array

_MAX_UNIVARIATE_GROUPS = 64
_MAX_BIVARIATE_GROUPS = 24
_CATEGORY_DISTANCE = 1e12  # The squared distance between two different categories.
_BANDWIDTH_FACTOR = 2.5
_STD_PER_IQR = 0.7413  # For a normal distribution.
_MAX_BANDWIDTHS = 40  # The Gaussian kernel underflows to 0 within this distance.
_MIN_NEIGHBORS = 3
_TOLERANCE = 1e-9


class _GridAxis(NamedTuple):
    """One feature of a leaf's lookup table."""

    test: UnivariateTest
    """Maps a value to its index along the axis."""
    groups: slice
    """The groups of the non-missing values in the node's contingency table."""
    positions: Array | None
    """The mean value of each group, or None if the feature is categorical."""


def fit_nonparametric_leaves(batch: NodeBatch, features: Array, use_kernel: bool) -> Array:
    """Return a `LookupTableLeaf` for each node, or None if no row has values for its features.

    `features` has shape (n_nodes, 2), and a univariate model has the same feature twice.
    """
    models, is_bivariate = np.full(len(batch), None), features[:, 0] != features[:, 1]
    for n_axes, n_groups in ((1, _MAX_UNIVARIATE_GROUPS), (2, _MAX_BIVARIATE_GROUPS)):
        nodes = np.flatnonzero(is_bivariate if n_axes == 2 else ~is_bivariate)
        tables = PairTables.from_features(batch.take(nodes), features[nodes], n_groups)
        for index, node in enumerate(nodes.tolist()):
            axes = [_build_axis(batch.metadata, tables, index, axis) for axis in range(n_axes)]
            second_groups = axes[1].groups if n_axes == 2 else slice(1)
            weighted_counts = tables.sums[index, axes[0].groups, second_groups, SUM:]
            if weighted_counts.any():
                models[node] = _build_leaf(axes, weighted_counts, batch.layout.class_weights, use_kernel)
    return models


def _build_axis(metadata: DatasetMetadata, tables: PairTables, node: int, axis: int) -> _GridAxis:
    bin_stats, entries = tables.bin_statistics, tables.get_entry_slice(node, axis)
    feature, is_present = int(bin_stats.features[2 * node + axis]), bin_stats.bins[entries] > 0
    bins, weights = bin_stats.bins[entries][is_present], bin_stats.weights[entries][is_present]
    groups = tables.groups[entries][is_present]
    first_group = int(groups.min(initial=tables.sums.shape[1]))
    group_slice, indices = slice(first_group, int(groups.max(initial=0)) + 1), groups - first_group
    if metadata.is_categorical[feature]:
        return _GridAxis(UnivariateTest(feature, bins - 1, indices), group_slice, None)

    last_entries = np.flatnonzero(np.diff(indices))
    features = np.full(len(last_entries), feature)
    keys = np.append(
        compute_threshold_keys(metadata, features, bins[last_entries], bins[last_entries + 1]), MAX_KEY
    )
    midpoints = metadata.bin_midpoints[metadata.bin_offsets[feature] + bins]
    finite_midpoints = midpoints[np.abs(midpoints) < MAX_MAGNITUDE / 2]
    if len(finite_midpoints):  # Otherwise an infinite value would dominate the standard deviation.
        midpoints = midpoints.clip(finite_midpoints[0], finite_midpoints[-1])
    positions = safe_divide(np.bincount(indices, weights * midpoints), np.bincount(indices, weights))
    return _GridAxis(UnivariateTest(feature, keys, np.arange(len(keys))), group_slice, positions)


def _build_leaf(
    axes: list[_GridAxis], weighted_counts: Array, class_weights: Array, use_kernel: bool
) -> LookupTableLeaf:
    """Smooth the counts into probabilities. A cell that no row influences gets the overall proportions."""
    smooth_counts = _estimate_kernel_densities if use_kernel else _count_nearest_neighbors
    scores = smooth_counts(weighted_counts / class_weights, [axis.positions for axis in axes]) * class_weights
    scores = np.where(scores.any(axis=2, keepdims=True), scores, weighted_counts.sum(axis=(0, 1)))
    return LookupTableLeaf(tuple(axis.test for axis in axes), scores / scores.sum(axis=2, keepdims=True))


def _estimate_kernel_densities(counts: Array, positions: list[Array | None]) -> Array:
    """Convolve each class's counts with a Gaussian kernel along each ordered axis.

    The bandwidth is 2.5 * min(std, 0.7413 * IQR) * n^(-1/5), with the spread of the class and the node's n.
    """
    densities = counts.copy()
    size_factor = array_math.exp(-0.2 * array_math.log(counts.sum()))
    for axis, x in enumerate(positions):
        if x is None or len(x) < 2:
            continue
        marginal_counts = counts.sum(axis=1 - axis)
        overall_std = _compute_std(x, marginal_counts.sum(axis=1)) or 1.0
        for label in np.flatnonzero(marginal_counts.any(axis=0)):
            class_std = _compute_robust_std(x, marginal_counts[:, label]) or overall_std
            bandwidth = _BANDWIDTH_FACTOR * class_std * size_factor
            max_distance = _MAX_BANDWIDTHS * bandwidth
            distances = (x[:, None] - x).clip(-max_distance, max_distance) / bandwidth
            kernel_matrix = array_math.exp(-(distances**2) / 2) * overall_std / bandwidth
            density = densities[:, :, label]
            densities[:, :, label] = (
                matmul(density, kernel_matrix) if axis else matmul(kernel_matrix, density)
            )
    return densities


def _count_nearest_neighbors(counts: Array, positions: list[Array | None]) -> Array:
    """Return the class counts of each cell's max(3, ceil(log n)) nearest rows, including ties."""
    axis_distances = [np.zeros((1, 1)), np.zeros((1, 1))]
    for axis, x in enumerate(positions):
        axis_distances[axis] = _compute_squared_distances(x, counts.sum(axis=(1 - axis, 2)))
    first_groups, second_groups = np.nonzero(counts.any(axis=2))
    nonempty_counts = counts[first_groups, second_groups]
    # From each cell to each non-empty cell, with shape (n_first_groups, n_second_groups, n_nonempty).
    distances = axis_distances[0][:, None, first_groups] + axis_distances[1][None, :, second_groups]

    n_neighbors = max(_MIN_NEIGHBORS, math.ceil(array_math.log(counts.sum()) - _TOLERANCE))
    order = distances.argsort(axis=2, kind="stable")
    cumulative_counts = nonempty_counts.sum(axis=1)[order].cumsum(axis=2)
    last_ranks = (cumulative_counts[:, :, :-1] < n_neighbors - _TOLERANCE).sum(axis=2, keepdims=True)
    radii = np.take_along_axis(distances, np.take_along_axis(order, last_ranks, axis=2), axis=2)
    is_neighbor = distances <= np.minimum(radii * (1 + _TOLERANCE), _CATEGORY_DISTANCE / 2)
    return matmul(is_neighbor, nonempty_counts)


def _compute_squared_distances(x: Array | None, weights: Array) -> Array:
    """Return the squared distances between the groups of one axis, in standard deviations."""
    if x is None:
        return _CATEGORY_DISTANCE * (1 - np.eye(len(weights)))
    distances = (x[:, None] - x) / (_compute_std(x, weights) or 1.0)
    return distances.clip(-_CATEGORY_DISTANCE, _CATEGORY_DISTANCE) ** 2


def _compute_std(x: Array, weights: Array) -> float:
    mean = (x * weights).sum() / weights.sum()
    return math.sqrt(((x - mean) ** 2 * weights).sum() / max(weights.sum() - 1, 1))


def _compute_robust_std(x: Array, weights: Array) -> float:
    """Return min(std, 0.7413 * IQR), ignoring an IQR of 0. The result is 0 if there is only one value."""
    if np.ptp(x[weights > 0]) == 0:
        return 0.0
    cumulative_fractions = weights.cumsum() / weights.sum()
    lower_quartile, upper_quartile = x[
        cumulative_fractions.searchsorted([0.25 - _TOLERANCE, 0.75 - _TOLERANCE])
    ]
    return min(_compute_std(x, weights), _STD_PER_IQR * (upper_quartile - lower_quartile) or np.inf)

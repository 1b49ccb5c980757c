"""CART's linear combination splits (Breiman et al. 1984, section 5.2).

A split tests whether v = a . z + b is positive, where z holds the node's standardized ordered features. The
arrays named `hyperplanes` have one row per node: the coefficients a, followed by the intercept b.

The search starts from the discriminant direction (classification) or the least-squares direction
(regression). Each iteration evaluates Breiman's perturbation v - delta * (z[m] + gamma) for every feature m
and gamma in one pass, applies the best one, and refits the intercept in another pass. Finally, the features
that contribute little are dropped.
"""

import numpy as np

from dasktree.engine.criteria import Criterion
from dasktree.engine.fixed_point import COUNT
from dasktree.engine.nodes import Splits
from dasktree.stats.array_ops import safe_divide, take_per_row
from dasktree.stats.cross_products import StandardizedFeatures
from dasktree.stats.discriminant import ClassScatter
from dasktree.stats.least_squares import RegressionDesign, solve_least_squares
from dasktree.stats.moments import compute_feature_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.oblique_splits import (
    COARSE_GRID_SIZE,
    Perturbations,
    build_linear_tests,
    find_best_deltas,
    find_best_thresholds,
)
from dasktree.stats.split_builders import attach_split_info, merge_splits
from dasktree.utils.typing import Array

# A node needs this many rows, in total and per feature, to be considered for a linear split.
_MIN_ROWS = 20
_MIN_ROWS_PER_FEATURE = 5
_GAMMAS = (-0.25, 0.0, 0.25)
_MIN_GAIN_RATIO = 1.01  # A new split must multiply the best gain so far by this factor.
_MAX_ITERATIONS = 10
_MIN_CONTRIBUTION_RATIO = 0.1  # Relative to the contribution of the most useful feature.


def add_linear_splits(batch: NodeBatch, criterion: Criterion, splits: Splits) -> Splits:
    """Add a linear test to each node's single-feature split, wherever that increases the gain.

    The single-feature split remains as the fallback for rows where one of the test's features is missing.
    """
    features = batch.metadata.ordered_features
    node_sizes = np.maximum(batch.nodes.sums[:, COUNT], batch.node_weights)
    large_nodes = np.flatnonzero(node_sizes >= max(_MIN_ROWS, _MIN_ROWS_PER_FEATURE * len(features)))
    if len(features) < 2 or not len(large_nodes):
        return splits
    large_batch = batch.take(large_nodes)
    node_features = large_batch.broadcast_to_nodes(features)
    standardized = StandardizedFeatures.from_moments(
        node_features, compute_feature_moments(large_batch, node_features)
    )
    hyperplanes = _compute_initial_hyperplanes(large_batch, standardized)
    gains, hyperplanes = _fit_intercepts(large_batch, criterion, standardized, hyperplanes)
    _optimize_coefficients(large_batch, criterion, standardized, gains, hyperplanes)
    gains, hyperplanes = _drop_weak_features(large_batch, criterion, standardized, gains, hyperplanes)

    is_oblique = np.count_nonzero(hyperplanes[:, :-1], axis=1) > 1
    improved = np.flatnonzero(is_oblique & (gains > _MIN_GAIN_RATIO * splits.gain[large_nodes]))
    tests, gain_fractions = build_linear_tests(
        large_batch, standardized, improved, hyperplanes, requires_all_values=True
    )
    linear_splits = attach_split_info(
        splits.take(large_nodes[improved]), primary_test=tests, gain_fractions=gain_fractions
    )
    # Zero sums make the splitter count the children's rows again.
    linear_splits = linear_splits._replace(
        gain=gains[improved], child_sums=np.zeros_like(linear_splits.child_sums)
    )
    other_nodes = np.setdiff1d(np.arange(len(batch)), large_nodes[improved])
    return merge_splits([linear_splits, splits.take(other_nodes)])


def _compute_initial_hyperplanes(batch: NodeBatch, standardized: StandardizedFeatures) -> Array:
    is_varying = standardized.scales > 0
    if batch.is_classification:
        coefficients = ClassScatter.from_batch(batch, standardized).compute_canonical_axes()
    else:
        grams = RegressionDesign.from_batch(batch, standardized).compute_grams(batch)[:, 0]
        coefficients = solve_least_squares(grams, is_varying).coefficients
    return np.column_stack([coefficients * is_varying, np.zeros(len(coefficients))])


def _fit_intercepts(
    batch: NodeBatch, criterion: Criterion, standardized: StandardizedFeatures, hyperplanes: Array
) -> tuple[Array, Array]:
    """Normalize the coefficients and find the best intercepts. Return the gains and the new hyperplanes."""
    hyperplanes = safe_divide(hyperplanes, np.sqrt((hyperplanes[:, :-1] ** 2).sum(axis=1, keepdims=True)))
    gains, thresholds = find_best_thresholds(
        batch, criterion, standardized, hyperplanes, requires_all_values=True
    )
    hyperplanes[:, -1] -= thresholds
    return gains, hyperplanes


def _evaluate_perturbations(
    batch: NodeBatch,
    criterion: Criterion,
    standardized: StandardizedFeatures,
    hyperplanes: Array,
    perturbations: Perturbations,
) -> tuple[Array, Array]:
    """Return the (n_nodes, n_perturbations) best gains and their deltas, on the rows with all features."""
    return find_best_deltas(
        batch, criterion, standardized, hyperplanes, perturbations, COARSE_GRID_SIZE, requires_all_values=True
    )


def _optimize_coefficients(
    batch: NodeBatch,
    criterion: Criterion,
    standardized: StandardizedFeatures,
    gains: Array,
    hyperplanes: Array,
) -> None:
    """Apply each node's best perturbation while the gain increases, updating `gains` and `hyperplanes`."""
    columns = np.arange(standardized.n_columns).repeat(len(_GAMMAS))
    perturbations = Perturbations(
        columns,
        drop_factors=np.zeros(len(columns)),
        slopes=np.ones(len(columns)),
        constants=np.resize(_GAMMAS, len(columns)),
    )
    active = np.arange(len(batch))
    for _ in range(_MAX_ITERATIONS):
        trial_gains, deltas = _evaluate_perturbations(
            batch.take(active), criterion, standardized[active], hyperplanes[active], perturbations
        )
        trial_gains[standardized.scales[active][:, columns] == 0] = -1  # Exclude constant features.
        best = trial_gains.argmax(axis=1)
        improves = take_per_row(trial_gains, best) > _MIN_GAIN_RATIO * np.abs(gains[active])
        active, best, deltas = active[improves], best[improves], take_per_row(deltas, best)[improves]
        if not len(active):
            return
        hyperplanes[active, columns[best]] -= deltas
        hyperplanes[active, -1] -= deltas * perturbations.constants[best]
        gains[active], hyperplanes[active] = _fit_intercepts(
            batch.take(active), criterion, standardized[active], hyperplanes[active]
        )


def _drop_weak_features(
    batch: NodeBatch,
    criterion: Criterion,
    standardized: StandardizedFeatures,
    gains: Array,
    hyperplanes: Array,
) -> tuple[Array, Array]:
    """Zero the coefficients that contribute little gain, unless together they contribute much.

    A feature's contribution is the gain that is lost by dropping it and refitting the intercept.
    """
    n_columns = standardized.n_columns
    drop_each = Perturbations(
        np.arange(n_columns),
        drop_factors=np.ones(n_columns),
        slopes=np.zeros(n_columns),
        constants=np.ones(n_columns),
    )
    gains_without, _ = _evaluate_perturbations(batch, criterion, standardized, hyperplanes, drop_each)
    contributions = gains[:, None] - gains_without
    min_contribution = _MIN_CONTRIBUTION_RATIO * contributions.max(axis=1)
    is_kept = np.column_stack([contributions >= min_contribution[:, None], np.ones(len(hyperplanes), bool)])
    sparse_gains, sparse_hyperplanes = _fit_intercepts(batch, criterion, standardized, hyperplanes * is_kept)
    is_accepted = sparse_gains >= gains - 2 * min_contribution
    return (
        np.where(is_accepted, sparse_gains, gains),
        np.where(is_accepted[:, None], sparse_hyperplanes, hyperplanes),
    )

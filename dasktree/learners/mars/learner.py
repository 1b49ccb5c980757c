"""The MARS learner: a forward phase adds terms greedily, and a backward phase prunes them.

The forward phase needs a few passes per step. The backward phase selects terms by generalized
cross-validation (GCV). It and the final fit need only the Gram matrix of the terms, whose last row and column
belong to the standardized target. The result is stored as a tree with a single leaf that holds the spline.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dasktree.engine.executor import Executor, Progress, ProgressCallback, Snapshot
from dasktree.learners.mars.basis import Basis, compute_basis_gram
from dasktree.learners.mars.forward_search import ForwardSearch, KnotSpacing
from dasktree.learners.mars.hinge_sums import compute_finite_ranges
from dasktree.learners.rules.base import build_rule_list_tree
from dasktree.learners.task import BaseLearner
from dasktree.learners.weights import restore_weight_units
from dasktree.model.ensemble import Ensemble, ModelKind
from dasktree.model.node_types import LEFT_HINGE, SplineLeaf, to_object_array
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.linear_algebra import factor_cholesky, invert_triangular, matmul
from dasktree.stats.moments import compute_target_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.utils.typing import Array

_ROUNDING_TOLERANCE = 1e-12  # As a fraction of the target's variance.


@dataclass(frozen=True, kw_only=True)
class MarsLearner(BaseLearner):
    """Fits a MARS regression model."""

    max_degree: int
    max_terms: int | None
    penalty: float | None
    min_gain: float
    min_span: int | None
    end_span: int | None
    cubic: bool

    def __call__(
        self, start: Snapshot | None, executor: Executor, report_progress: ProgressCallback
    ) -> Ensemble:
        """Fit the model. Only a finished model is ever saved, so a snapshot `start` is returned as it is."""
        task = self.make_task(executor, start=start)
        if start:
            return start.model
        root = task.make_root_batch(executor)
        total_weight, mean, sum_squares = (value.item() for value in compute_target_moments(root))
        variance = sum_squares / total_weight
        basis = Basis.make_constant(mean, math.sqrt(variance))
        basis = self._run_forward_phase(root, basis, total_weight, report_progress)
        gram = compute_basis_gram(root, basis)
        terms = self._run_backward_phase(gram, total_weight)
        basis, gram = basis.select_terms(terms), gram[np.ix_([*terms, -1], [*terms, -1])]
        if self.cubic:
            basis = replace(basis, factors=_add_side_knots(root, basis.factors)).normalize_scales(root)
            gram = compute_basis_gram(root, basis)

        fit = _fit_terms(gram, range(len(basis)))
        coefficients = fit.coefficients * (basis.scales * basis.target_std)
        coefficients[0] += mean
        residual_sum_squares = fit.residual_sum_squares * variance
        gcv = self._compute_gcv(residual_sum_squares, len(basis), total_weight)
        importances = _compute_importances(gram, basis.factors, len(root.metadata.columns)) * variance
        fit_metadata = replace(
            task.empty_model.fit_metadata,
            gcv=gcv if gcv < math.inf else variance,
            rss=residual_sum_squares * task.weight_divisor,
            feature_gains=importances.tolist(),
        )
        tree, node_sums = build_rule_list_tree([], root.nodes.sums)  # Without rules, it is a single leaf.
        tree = restore_weight_units(task.set_node_values(tree, node_sums), task.weight_divisor)
        tree = replace(tree, leaf_models=to_object_array([SplineLeaf(basis.factors, coefficients)]))
        return replace(task.empty_model, kind=ModelKind.SPLINE, trees=(tree,), fit_metadata=fit_metadata)

    def _run_forward_phase(
        self, root: NodeBatch, basis: Basis, total_weight: float, report_progress: ProgressCallback
    ) -> Basis:
        """Add terms until `max_terms` is reached, or R² cannot increase by `min_gain`."""
        metadata, min_gain = root.metadata, max(self.min_gain, _ROUNDING_TOLERANCE)
        n_categories = metadata.n_bins - 2  # Excludes the bins of missing values and of pooled categories.
        # As in earth, a categorical feature counts as its number of dummy variables.
        n_variables = int(np.where(metadata.is_categorical, np.maximum(n_categories - 1, 1), 1).sum())
        max_terms = self.max_terms or min(200, max(20, 2 * n_variables)) + 1  # The default is earth's.
        spacing = KnotSpacing(n_variables, total_weight, self.min_span, self.end_span)
        search = ForwardSearch(root, basis, self.max_degree, spacing)
        # As in earth, each step counts as two terms, even if it adds only one.
        for n_terms in range(3, max_terms + 1, 2):
            if search.unexplained_fraction <= min_gain or not search.add_best_candidate(min_gain):
                break
            report_progress(Progress(n_terms, max_terms, lambda: None))
        return search.basis

    def _run_backward_phase(self, gram: Array, total_weight: float) -> list[int]:
        """Remove the least useful term until only the constant remains. Return the subset of lowest GCV."""
        terms, best_terms, best_gcv = list(range(len(gram) - 1)), [0], math.inf
        while True:
            fit = _fit_terms(gram, terms)
            residual_sum_squares = max(fit.residual_sum_squares, _ROUNDING_TOLERANCE * total_weight)
            gcv = self._compute_gcv(residual_sum_squares, len(terms), total_weight)
            if gcv <= best_gcv:
                best_terms, best_gcv = list(terms), gcv
            if len(terms) == 1:
                return best_terms
            # The increase in the residual sum of squares from removing each term.
            removal_costs = safe_divide(fit.coefficients * fit.coefficients, fit.inverse_gram_diagonal)
            del terms[1 + int(removal_costs[1:].argmin())]

    def _compute_gcv(self, residual_sum_squares: float, n_terms: int, total_weight: float) -> float:
        """Return the generalized cross-validation error, which counts `penalty` parameters per knot."""
        default_penalty = 2.0 if self.max_degree == 1 else 3.0
        penalty = default_penalty if self.penalty is None else self.penalty
        n_parameters = n_terms + penalty * (n_terms - 1) / 2
        dof_fraction = 1 - n_parameters / total_weight
        if dof_fraction > 0:
            return residual_sum_squares / total_weight / (dof_fraction * dof_fraction)
        return math.inf


class _LeastSquaresFit(NamedTuple):
    """A regression of the standardized target on some of the scaled terms."""

    coefficients: Array
    residual_sum_squares: float
    inverse_gram_diagonal: Array


def _fit_terms(gram: Array, terms: Iterable[int]) -> _LeastSquaresFit:
    """Solve the least-squares problem for `terms` by a Cholesky factorization that includes the target."""
    indices = [*terms, -1]
    cholesky = factor_cholesky(gram[np.ix_(indices, indices)])
    inverse, residual_norm = invert_triangular(cholesky[:-1, :-1]), float(cholesky[-1, -1])
    return _LeastSquaresFit(
        coefficients=matmul(inverse, cholesky[:-1, -1]),
        residual_sum_squares=residual_norm * residual_norm,
        inverse_gram_diagonal=(inverse * inverse).sum(axis=1),
    )


def _compute_importances(gram: Array, factors: Array, n_features: int) -> Array:
    """Return, for each feature, the increase in the residual sum of squares from refitting without it."""
    terms, increases = np.arange(len(gram) - 1), np.zeros(n_features)
    full_sum_squares = _fit_terms(gram, terms).residual_sum_squares
    for feature in np.unique(factors["feature"]):
        other_terms = np.setdiff1d(terms, factors["term"][factors["feature"] == feature])
        increases[feature] = max(_fit_terms(gram, other_terms).residual_sum_squares - full_sum_squares, 0)
    return increases


def _add_side_knots(root: NodeBatch, factors: Array) -> Array:
    """Give each hinge the interval from "start" to "end" in which a cubic piece replaces it.

    The interval extends halfway to the feature's neighboring knots, or to the ends of its range. Neither side
    is more than twice as long as the other, because the cubic would then overshoot the hinge.
    """
    factors = factors.copy()
    feature_min, feature_max = compute_finite_ranges(root)
    is_hinge = factors["kind"] <= LEFT_HINGE
    for feature in np.unique(factors["feature"][is_hinge]):
        hinges = is_hinge & (factors["feature"] == feature)
        knots, knot_indices = np.unique(factors["knot"][hinges], return_inverse=True)
        half_gaps = np.diff([feature_min[feature], *knots, feature_max[feature]]) / 2
        left_widths, right_widths = half_gaps[knot_indices], half_gaps[knot_indices + 1]
        factors["start"][hinges] -= np.minimum(left_widths, 2 * right_widths)
        factors["end"][hinges] += np.minimum(right_widths, 2 * left_widths)
    return factors

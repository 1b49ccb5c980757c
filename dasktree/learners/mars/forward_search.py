"""The forward phase of MARS, which repeatedly adds the pair of terms that most reduces the squared error.

A *candidate* is an existing term, the *parent*, times the two hinges with a knot at the upper end of a bin,
or times the indicator of a category or of missing values. Candidates are therefore indexed by parent and by
global bin, which numbers the bins of all features consecutively.

Refitting the model for each candidate would be too slow. Instead, the terms are orthonormalized, and five
inner products are cached for each candidate after projecting out those terms: three among its two hinges, and
two with the residuals. They determine its gain. Each step updates the cache, with passes that compute only
the products that involve the new terms.

Inner products are weighted means over the rows and the target is standardized, so a gain is an increase in
R².
"""

import math
from typing import NamedTuple

import numpy as np

from dasktree.engine import array_math
from dasktree.learners.mars.basis import Basis, compute_basis_gram
from dasktree.learners.mars.hinge_sums import HingeSums
from dasktree.model.node_types import CATEGORY_INDICATOR, LEFT_HINGE, MISSING_INDICATOR, RIGHT_HINGE
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.linear_algebra import matmul
from dasktree.stats.node_batch import NodeBatch
from dasktree.utils.typing import Array

# A term is linearly dependent if projecting out the others leaves at most this fraction of its squared norm.
_DEPENDENCE_TOLERANCE = 1e-8
_GAIN_TIE_TOLERANCE = 1e-9
_MAX_CANDIDATES = 2**22  # Over all parents. Beyond this, new terms no longer become parents.


class KnotSpacing(NamedTuple):
    """The minimum weight between two knots (`min_span`) and beyond the outermost knots (`end_span`).

    If they are None, they follow from Friedman's (1991) equations 43 and 45.
    """

    n_variables: int
    total_weight: float
    min_span: int | None
    end_span: int | None

    def mark_knots(self, bin_weights: Array, is_interaction: bool) -> Array:
        """Return a (2, n_bins) mask of the bins whose upper end may be the knot of a right or left hinge.

        `bin_weights` holds the weight of the rows where the parent is nonzero, in each bin of one feature.
        As in earth, the knots lie on a regular grid of ranks that is centered in the data. Each one then
        moves to the end of its bin. The first bin always has a right hinge, which is the linear term.
        """
        cumulative_weights = bin_weights.cumsum().round(6)
        weight = float(cumulative_weights.max(initial=0))
        end_span = self.end_span or int(3 + array_math.log2(20 * self.n_variables))
        if is_interaction:
            end_span *= 3
        end_span = max(min(end_span, int(self.total_weight / 2) - 1), 1)
        min_span = self.min_span or int((2.9702 + array_math.log(self.n_variables * max(weight, 1))) / 1.7329)

        inner_weight = max(weight - 2 * end_span, 0)
        margin = (inner_weight if inner_weight <= min_span else inner_weight % min_span or min_span) // 2
        last_knot_rank = weight - end_span - margin
        n_knots = max((last_knot_rank - end_span - 1) // min_span + 1, 0)
        bin_edge_ranks = np.append(0, cumulative_weights)
        n_knots_above = np.ceil((last_knot_rank - bin_edge_ranks) / min_span).clip(0, n_knots)
        has_rows_above = (
            weight - cumulative_weights >= end_span if is_interaction else cumulative_weights < weight
        )
        is_knot = (np.diff(n_knots_above) < 0) & has_rows_above
        is_first_bin = (bin_weights > 0) & ((bin_weights > 0).cumsum() == 1)
        return np.stack([is_knot | is_first_bin, is_knot])


class _ParentCandidates(NamedTuple):
    """The cached inner products of one parent's candidates. The last axis of each array is the global bin."""

    term: int
    squared_norms: Array
    """(2, n_bins): for the right and the left hinge, before any projection. Zero excludes a hinge."""
    projected_products: Array
    """(3, n_bins): right with right, left with left, and right with left, after projecting out the terms."""
    residual_products: Array
    """(2, n_bins): of the right and the left hinge with the current residuals."""

    def project_out(self, hinge_products: Array, target_product: float) -> None:
        """Project out an orthonormal term, given its inner products with the hinges and with the target."""
        right, left = hinge_products
        self.projected_products[:] -= [right * right, left * left, right * left]
        self.residual_products[:] -= hinge_products * target_product

    def compute_gains(self) -> Array:
        """Return each candidate's increase in R², from adding the right hinge and then the left hinge."""
        right_norms, left_norms, cross_products = self.projected_products
        right_residuals, left_residuals = self.residual_products
        min_norms = np.where(self.squared_norms > 0, 10 * _DEPENDENCE_TOLERANCE * self.squared_norms, np.inf)
        right_norms = right_norms * (right_norms > min_norms[0])
        # Project the right hinge out of the left hinge.
        slopes = safe_divide(cross_products, right_norms)
        left_norms = left_norms - slopes * cross_products
        left_residuals = left_residuals - slopes * right_residuals
        right_gains = safe_divide(right_residuals * right_residuals, right_norms)
        left_gains = safe_divide(left_residuals * left_residuals, left_norms * (left_norms > min_norms[1]))
        return right_gains + left_gains


class ForwardSearch:
    """Extends `basis`, which must start as the constant, one step at a time."""

    def __init__(self, root: NodeBatch, basis: Basis, max_degree: int, spacing: KnotSpacing) -> None:
        self.basis = basis
        self._root, self._max_degree, self._spacing = root, max_degree, spacing
        self._hinge_sums, self._total_weight = HingeSums.from_root(root), spacing.total_weight
        self._orthonormal_coefficients = np.ones((1, 1))
        """Row i expresses the i-th orthonormal term as a linear combination of the terms of `basis`."""
        self._target_products = np.zeros(1)
        """The inner product of each orthonormal term with the target."""
        self._parents: list[_ParentCandidates] = []
        self._n_cached_terms = 0

    @property
    def unexplained_fraction(self) -> float:
        """1 - R² of the current terms."""
        return 1 - float(matmul(self._target_products, self._target_products))

    def add_best_candidate(self, min_gain: float) -> bool:
        """Add the terms of the best candidate, or return False if it increases R² by less than `min_gain`."""
        self._update_candidates()
        gains = np.stack([parent.compute_gains() for parent in self._parents])
        if gains.max() < min_gain:
            return False
        first_best = int((gains >= gains.max() * (1 - _GAIN_TIE_TOLERANCE)).argmax())
        parent_index, global_bin = divmod(first_best, gains.shape[1])
        parent, basis = self._parents[parent_index], self.basis
        feature, kinds, knot = self._describe_factors(global_bin)
        for kind, squared_norm in zip(kinds, parent.squared_norms[:, global_bin], strict=False):
            if squared_norm > 0:
                scale = basis.scales[parent.term] / math.sqrt(squared_norm)
                basis = basis.append_term(parent.term, feature, kind, knot, scale)
        gram = compute_basis_gram(self._root, basis, first_term=len(self.basis)) / self._total_weight
        self._accept_independent_terms(basis, gram)
        parent.squared_norms[:, global_bin] = 0  # Never select this candidate again.
        return True

    def _describe_factors(self, global_bin: int) -> tuple[int, list[int], float]:
        """Return a bin's feature, the kinds of its factors, and their knot or category index."""
        metadata = self._root.metadata
        feature = int(metadata.bin_offsets.searchsorted(global_bin, "right")) - 1
        feature_bin = global_bin - metadata.bin_offsets[feature]
        if feature_bin == 0:
            return feature, [MISSING_INDICATOR], 0.0
        if metadata.is_categorical[feature]:
            return feature, [CATEGORY_INDICATOR], float(feature_bin - 1)
        return feature, [RIGHT_HINGE, LEFT_HINGE], float(self._hinge_sums.bin_max[global_bin])

    def _accept_independent_terms(self, extended_basis: Basis, gram: Array) -> None:
        """Orthonormalize the new terms by Gram-Schmidt, and keep those that are linearly independent."""
        kept_terms = list(range(len(self.basis)))
        for term in range(len(self.basis), len(extended_basis)):
            projections = matmul(self._orthonormal_coefficients, gram[kept_terms, term])
            squared_norm = gram[term, term] - matmul(projections, projections)
            if squared_norm > _DEPENDENCE_TOLERANCE:
                kept_terms.append(term)
                norm = math.sqrt(squared_norm)
                coefficients = np.append(-matmul(projections, self._orthonormal_coefficients), 1) / norm
                target_product = (gram[term, -1] - matmul(projections, self._target_products)) / norm
                padded_coefficients = np.pad(self._orthonormal_coefficients, ((0, 0), (0, 1)))
                self._orthonormal_coefficients = np.vstack([padded_coefficients, coefficients])
                self._target_products = np.append(self._target_products, target_product)
        self.basis = extended_basis.select_terms(kept_terms)

    def _update_candidates(self) -> None:
        """Project the new terms out of the cached candidates, and all terms out of the new candidates."""
        n_terms, n_bins = len(self.basis), len(self._hinge_sums.bin_max)
        new_terms = range(self._n_cached_terms, n_terms)
        pairs = [(parent, term) for parent in self._parents for term in new_terms]
        for new_term in new_terms:
            fits_in_cache = new_term == 0 or (len(self._parents) + 1) * n_bins <= _MAX_CANDIDATES
            if fits_in_cache and len(self.basis.get_factors(new_term)) < self._max_degree:
                parent = self._make_parent(new_term)
                self._parents.append(parent)
                pairs += [(parent, term) for term in range(n_terms)]
        # A pair's result is two int64 sums per bin.
        batch_size = max(self._root.executor.budget.pass_bytes // (16 * n_bins), 1)
        for start in range(0, len(pairs), batch_size):
            self._project_out(pairs[start : start + batch_size])
        self._n_cached_terms = n_terms

    def _project_out(self, pairs: list[tuple[_ParentCandidates, int]]) -> None:
        """Project each pair's orthonormal term out of its parent's candidates, in one pass."""
        parent_terms = np.array([parent.term for parent, _ in pairs])
        terms, term_indices = np.unique([term for _, term in pairs], return_inverse=True)
        products = self._hinge_sums.compute_combination_products(
            self.basis, parent_terms, self._orthonormal_coefficients[terms], term_indices
        )
        for (parent, term), pair_products in zip(pairs, products, strict=True):
            parent.project_out(pair_products / self._total_weight, self._target_products[term])

    def _make_parent(self, term: int) -> _ParentCandidates:
        """Compute the inner products of a term's candidates before any projection, in one pass."""
        metadata = self._root.metadata
        bin_weights, squared_norms, target_products = self._hinge_sums.compute_parent_sums(self.basis, term)
        squared_norms /= self._total_weight
        for feature in np.flatnonzero(~metadata.is_categorical):
            value_bins = slice(metadata.bin_offsets[feature] + 1, metadata.bin_offsets[feature + 1])
            squared_norms[:, value_bins] *= self._spacing.mark_knots(
                bin_weights[value_bins], is_interaction=term > 0
            )
        for feature in self.basis.get_factors(term)["feature"]:  # A term uses each feature at most once.
            squared_norms[:, metadata.get_bin_slice(feature)] = 0
        return _ParentCandidates(
            term,
            squared_norms,
            # The two hinges are never nonzero on the same row, so their product starts at zero.
            projected_products=np.pad(squared_norms, ((0, 1), (0, 0))),
            residual_products=target_products / self._total_weight,
        )

"""The terms of a MARS model, their values on rows, and their Gram matrix.

A *term* is a product of *factors*. A factor's `kind` is a right hinge, `max(0, x - knot)`, a left hinge,
`max(0, knot - x)`, or an indicator of a category or of a missing value. The hinges have the lowest codes. If
a hinge's `start` and `end` differ, a cubic replaces it between them. `root` is a batch of one node that holds
all rows.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dasktree.model.node_types import FACTOR_DTYPE, LEFT_HINGE
from dasktree.model.predictors.compiled_leaves import evaluate_factor
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.cross_products import compute_gram_matrices
from dasktree.stats.moments import compute_ranges
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array


@dataclass(frozen=True, eq=False)
class Basis:
    """A list of terms. Term 0 is the constant, which has no factors."""

    factors: Array
    """The factors of all terms, as records of `FACTOR_DTYPE` whose field "term" is the term's index."""
    scales: Array
    """A multiplier that keeps each term's mean square near 1 or below, so that sums cannot overflow."""
    target_mean: float
    target_std: float

    @classmethod
    def make_constant(cls, target_mean: float, target_std: float) -> Self:
        """Create the basis whose only term is the constant."""
        return cls(np.empty(0, FACTOR_DTYPE), np.ones(1), target_mean, target_std)

    def __len__(self) -> int:
        return len(self.scales)

    def get_factors(self, term: int) -> Array:
        return self.factors[self.factors["term"] == term]

    def append_term(self, parent: int, feature: int, kind: int, knot: float, scale: float) -> Self:
        """Return the basis with one more term: the term `parent` times a new factor."""
        new_factor = np.array([(0, feature, kind, knot, knot, knot)], FACTOR_DTYPE)
        term_factors = np.append(self.get_factors(parent), new_factor)
        term_factors["term"] = len(self)
        return replace(
            self, factors=np.append(self.factors, term_factors), scales=np.append(self.scales, scale)
        )

    def select_terms(self, terms: list[int]) -> Self:
        """Return the basis with only `terms`, which must be ascending."""
        factors = self.factors[np.isin(self.factors["term"], terms)]
        factors["term"] = np.searchsorted(terms, factors["term"])
        return replace(self, factors=factors, scales=self.scales[terms])

    def normalize_scales(self, root: NodeBatch) -> Self:
        """Return the basis scaled so that each term's largest magnitude is 1. This takes one pass."""
        ranges = compute_ranges(root, partial(_load_terms, self), np.zeros(1), len(self) + 1)
        return replace(self, scales=safe_divide(self.scales, np.abs(ranges).max(axis=0)[0, 0, :-1]))

    def evaluate(self, chunk: RowChunk, n_extra: int = 0) -> Array:
        """Return the values of the scaled terms and then the standardized target, on the chunk's rows.

        The result is a reused buffer of shape (n_terms + 1 + n_extra, n_rows). Its last `n_extra` entries
        are uninitialized, for the caller to use.
        """
        features, feature_indices = np.unique(self.factors["feature"], return_inverse=True)
        n_rows = len(chunk.rows)
        values = chunk.buffers.get_array("term_values", (len(self) + 1 + n_extra, n_rows), np.float64)
        feature_values = chunk.load_values(features[None])
        _evaluate_terms(self.factors, feature_indices, self.scales, feature_values, values)
        values[len(self)] = (chunk.targets - self.target_mean) / (self.target_std or 1.0)
        return values


@kernel
def _evaluate_terms(
    factors: Array, feature_indices: Array, scales: Array, feature_values: Array, values: Array
) -> None:
    """Compute each term as its scale times the product of its factors.

    factors : FACTOR_DTYPE (n_factors,), in.
    feature_indices : int64 (n_factors,), in. Each factor's index in `feature_values`.
    scales : float64 (n_terms,), in.
    feature_values : float64 (n_used_features, n_rows), in. NaN if missing.
    values : float64 (at least n_terms, n_rows), out.
    """
    for term in range(len(scales)):
        values[term] = scales[term]
    for index in range(len(factors)):
        factor = factors[index]
        term_values, x = values[factor["term"]], feature_values[feature_indices[index]]
        # A hinge without cubic smoothing is the common case, and this loop for it vectorizes.
        if factor["kind"] <= LEFT_HINGE and factor["start"] == factor["end"]:
            sign, knot = -1.0 if factor["kind"] == LEFT_HINGE else 1.0, factor["knot"]
            for row in range(len(term_values)):
                distance = sign * (x[row] - knot)
                term_values[row] *= distance if distance > 0.0 else 0.0
        else:
            for row in range(len(term_values)):
                term_values[row] *= evaluate_factor(factor, x[row])


def compute_basis_gram(root: NodeBatch, basis: Basis, first_term: int = 0) -> Array:
    """Return the weighted Gram matrix of the terms and the standardized target, in one pass.

    The products among the terms before `first_term` are not computed.
    """
    size = len(basis) + 1
    column_ranges = np.column_stack([np.maximum(np.arange(size), first_term), np.full(size, size)])
    grams = compute_gram_matrices(root, 1, size, partial(_load_terms, basis), column_ranges=column_ranges)
    return grams[0, 0]


def _load_terms(basis: Basis, chunk: RowChunk, _node_data: Array | None = None) -> Array:
    """Call `basis.evaluate`. `compute_ranges` also passes per-node data, which is not needed."""
    return basis.evaluate(chunk)

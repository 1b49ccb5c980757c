"""Linear splits, linear leaves and MARS splines as ordinary ONNX operators.

The coefficients of all of a tree's equations are padded to one shape and stored as constant tensors. The
number of graph nodes is therefore independent of the number of equations.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dasktree.export.onnx_graph import DOUBLE, INT64, GraphBuilder, Tensor
from dasktree.model.node_types import (
    CATEGORY_INDICATOR,
    FACTOR_DTYPE,
    LEFT_HINGE,
    MAX_MAGNITUDE,
    RIGHT_HINGE,
    LinearFunctions,
    LinearLeaf,
    LinearTest,
    SplineLeaf,
)
from dasktree.model.schema import Column
from dasktree.utils.typing import Array


class _PaddedFunctions(NamedTuple):
    """Several `LinearFunctions` ("sets"), each a sum of terms coefficient * (x - center) ** power.

    Term 0 is the intercept. It and the padding terms have the power 0. The arrays have shape
    (n_sets, n_terms), except as noted.
    """

    features: Array
    centers: Array
    powers: Array
    coefficients: Array
    """(n_sets, n_functions, n_terms)."""
    score_offsets: Array
    """For a categorical term, the index in `category_scores` of its first category. Otherwise 0."""
    category_scores: Array
    """One-dimensional: the x of each category of every categorical term, or NaN if it has none."""


class EquationConverter:
    """Adds nodes to `graph` that evaluate equations on `matrix`, which has a column for each of `columns`."""

    def __init__(self, graph: GraphBuilder, matrix: Tensor, columns: Sequence[Column]) -> None:
        self._graph, self._matrix, self._columns = graph, matrix, columns

    @cached_property
    def _rounded_matrix(self) -> Tensor:
        """The matrix rounded to each column's training precision, with NaN beyond MAX_MAGNITUDE."""
        op, matrix = self._graph.add_node, self._matrix
        float_bits = np.array(
            [column.format.float_bits if column.type.is_float else 64 for column in self._columns]
        )
        for bits in np.unique(float_bits[float_bits < 64]):
            matrix = op("Where", float_bits == bits, self._graph.round_floats(matrix, bits), matrix)
        return op("Where", op("LessOrEqual", op("Abs", matrix), MAX_MAGNITUDE), matrix, np.nan)

    def convert_linear_tests(self, tests: Sequence[LinearTest]) -> Tensor:
        """Return each test's branch, of shape (n_rows, n_tests), or NaN where the test cannot decide."""
        op = self._graph.add_node
        function_sets = [_make_zero_function_explicit(test.functions) for test in tests]
        function_values, has_missing = self._evaluate_functions(function_sets, np.arange(len(tests)))
        all_branches = np.concatenate([test.branches for test in tests], dtype=float)
        branch_offsets = np.cumsum([0, *(len(test.branches) for test in tests[:-1])])
        largest_functions = op("ArgMax", function_values, axis=-1, keepdims=0)
        branches = op("Gather", all_branches, op("Add", largest_functions, branch_offsets))
        is_undecided = op("And", has_missing, [bool(test.requires_all_values) for test in tests])
        return op("Where", is_undecided, np.nan, branches)

    def convert_linear_leaves(
        self, linear_leaves: dict[int, LinearLeaf], values: Array, value_indices: Tensor
    ) -> Tensor:
        """Return the outputs of each row's leaf, of shape (n_rows, 1, n_outputs).

        `value_indices`, of shape (n_rows, 1), has each row's index into the constants `values`. If that index
        is a key of `linear_leaves`, the linear model replaces the constant, unless it evaluates to NaN.
        """
        op, n_outputs = self._graph.add_node, values.shape[1]
        # Model 0 is for the leaves without one. It evaluates to NaN, which selects the constant.
        nan_functions = LinearFunctions(
            features=np.empty(0, int),
            centers=np.empty(0),
            coefficients=np.empty((n_outputs, 0)),
            intercepts=np.full(n_outputs, np.nan),
        )
        leaf_models = [LinearLeaf(nan_functions), *linear_leaves.values()]
        model_index_by_leaf = np.zeros(len(values), np.int64)
        model_index_by_leaf[list(linear_leaves)] = np.arange(1, len(leaf_models))

        model_indices = op("Gather", model_index_by_leaf, value_indices)
        function_values, _ = self._evaluate_functions([leaf.functions for leaf in leaf_models], model_indices)
        min_outputs = op("Gather", [[float(leaf.min_output)] for leaf in leaf_models], model_indices)
        max_outputs = op("Gather", [[float(leaf.max_output)] for leaf in leaf_models], model_indices)
        outputs = op("Min", op("Max", function_values, min_outputs), max_outputs)
        if n_outputs > 1:
            outputs = op("Softmax", outputs)
        is_nan = self._detect_nan(function_values, keepdims=1)
        return op("Where", is_nan, op("Gather", values, value_indices), outputs)

    def _detect_nan(self, numbers: Tensor, keepdims: int) -> Tensor:
        """Return whether any element along the last axis is NaN."""
        op = self._graph.add_node
        nan_counts = op("ReduceSum", op("Cast", op("IsNaN", numbers), to=DOUBLE), [-1], keepdims=keepdims)
        return op("Greater", nan_counts, 0.0)

    def _evaluate_functions(
        self, function_sets: Sequence[LinearFunctions], set_indices: Tensor | Array
    ) -> tuple[Tensor, Tensor]:
        """Evaluate the sets that `set_indices` selects, for all rows (n_selected,) or per row (n_rows, 1).

        Return the functions' values, of shape (n_rows, n_selected, n_functions), and whether any x of each
        set is missing, of shape (n_rows, n_selected). A term with a missing x contributes zero.
        """
        op, padded = self._graph.add_node, _pad_functions(function_sets, self._columns)
        features = op("Gather", padded.features, set_indices)
        centers = op("Gather", padded.centers, set_indices)
        powers = op("Gather", padded.powers, set_indices)
        coefficients = op("Gather", padded.coefficients, set_indices)
        score_offsets = op("Gather", padded.score_offsets, set_indices)

        x = op("Where", op("Greater", powers, 0.0), self._gather_features(features), 0.0)
        is_categorical = op("Greater", score_offsets, 0)
        categories = op("Cast", op("Where", is_categorical, self._graph.fill_nan(x, -1.0), 0.0), to=INT64)
        x = op(
            "Where",
            is_categorical,
            op("Gather", padded.category_scores, op("Add", score_offsets, categories)),
            x,
        )
        basis = op("Pow", self._graph.fill_nan(op("Sub", x, centers), 0.0), powers)
        terms = op("Mul", coefficients, op("Unsqueeze", basis, [2]))
        return self._graph.sum_in_order(terms), self._detect_nan(x, keepdims=0)

    def _gather_features(self, features: Tensor) -> Tensor:
        """Return each row's values of the columns `features`, with shape (n_rows, n_selected, n_terms)."""
        op = self._graph.add_node
        row_offsets = op("Range", 0, op("Size", self._rounded_matrix), len(self._columns))
        flat_indices = op("Add", op("Unsqueeze", row_offsets, [1, 2]), features)
        return op("Gather", op("Reshape", self._rounded_matrix, [-1]), flat_indices)

    def convert_spline(self, spline: SplineLeaf) -> Tensor:
        """Return the value of a MARS spline, of shape (n_rows, 1, 1)."""
        op, term_by_factor = self._graph.add_node, spline.factors["term"]
        n_factors = len(term_by_factor)
        # factor_indices[k, term] is the term's k-th factor. Shorter terms are padded with the index of an
        # extra factor that is always 1.
        position_in_term = np.arange(n_factors) - term_by_factor.searchsorted(term_by_factor)
        factor_indices = np.full((position_in_term.max(initial=0) + 1, len(spline.coefficients)), n_factors)
        factor_indices[position_in_term, term_by_factor] = np.arange(n_factors)
        factors = self._evaluate_factors(np.append(spline.factors, np.zeros(1, FACTOR_DTYPE)))
        factors = op("Where", np.arange(n_factors + 1) == n_factors, 1.0, factors)

        products = op("Gather", factors, factor_indices[0], axis=1)
        for indices in factor_indices[1:]:
            products = op("Mul", products, op("Gather", factors, indices, axis=1))
        return op("Unsqueeze", self._graph.sum_in_order(op("Mul", products, spline.coefficients)), [1, 2])

    def _evaluate_factors(self, factors: Array) -> Tensor:
        """Return the hinges and indicators, of shape (n_rows, n_factors), as `evaluate_factor` does."""
        op = self._graph.add_node
        kind, knot, start, end = factors["kind"], factors["knot"], factors["start"], factors["end"]
        x = op("Gather", self._rounded_matrix, factors["feature"], axis=1)
        sign = np.where(kind == LEFT_HINGE, -1.0, 1.0)
        distance = op("Mul", op("Sub", x, knot), sign)
        hinge = op("Where", op("Greater", distance, 0.0), distance, 0.0)

        # A smoothed hinge is a cubic between `start` and `end`. Its parameter t runs from 0 at the end where
        # the hinge is zero to 1 at the other end, and equals `knot_t` at the knot.
        span = np.where(end > start, end - start, 1.0)
        zero_end = np.where(kind == LEFT_HINGE, end, start)
        t, knot_t = op("Div", op("Sub", x, zero_end), sign * span), sign * (knot - zero_end) / span
        scaled_square = op("Mul", op("Mul", t, span), t)
        cubic = op("Mul", scaled_square, op("Add", op("Mul", t, 2 * knot_t - 1), 2 - 3 * knot_t))
        hinge = op("Where", op("And", op("Greater", x, start), op("Less", x, end)), cubic, hinge)

        is_category, is_missing = op("Equal", x, knot), op("IsNaN", x)
        is_category, is_missing = op("Cast", is_category, to=DOUBLE), op("Cast", is_missing, to=DOUBLE)
        indicator = op("Where", kind == CATEGORY_INDICATOR, is_category, is_missing)
        return op("Where", np.isin(kind, (RIGHT_HINGE, LEFT_HINGE)), hinge, indicator)


def _make_zero_function_explicit(functions: LinearFunctions) -> LinearFunctions:
    """Prepend the constant 0 to a test's single function, which is implicitly compared with zero."""
    if len(functions.intercepts) > 1:
        return functions
    coefficients = np.pad(functions.coefficients, [(1, 0), (0, 0)])
    return replace(functions, coefficients=coefficients, intercepts=np.append(0.0, functions.intercepts))


def _pad_functions(function_sets: Sequence[LinearFunctions], columns: Sequence[Column]) -> _PaddedFunctions:
    n_sets = len(function_sets)
    n_terms = 1 + max(len(functions.features) for functions in function_sets)
    n_functions = max(len(functions.intercepts) for functions in function_sets)
    features, score_offsets = np.zeros((2, n_sets, n_terms), np.int64)
    centers, powers = np.zeros((2, n_sets, n_terms))
    coefficients = np.zeros((n_sets, n_functions, n_terms))
    coefficients[:, :, 0] = -np.inf  # With this intercept, a padding function is never the largest.
    # A missing value is looked up as category -1, so a NaN must precede each term's scores.
    category_scores = [np.nan]
    for set_index, functions in enumerate(function_sets):
        terms = slice(1, 1 + len(functions.features))
        features[set_index, terms], centers[set_index, terms] = functions.features, functions.centers
        powers[set_index, terms] = 1 if functions.powers is None else functions.powers
        coefficients[set_index, : len(functions.intercepts), : terms.stop] = np.column_stack(
            [functions.intercepts, functions.coefficients]
        )
        for feature, (categories, scores) in functions.category_scores.items():
            score_offsets[set_index, 1 + functions.features.tolist().index(feature)] = len(category_scores)
            # The two extra entries are for unseen categories, and the NaN before the next term's scores.
            score_by_category = np.full(len(columns[feature].categories) + 2, np.nan)
            score_by_category[categories] = scores
            category_scores += score_by_category.tolist()
    return _PaddedFunctions(features, centers, powers, coefficients, score_offsets, np.array(category_scores))

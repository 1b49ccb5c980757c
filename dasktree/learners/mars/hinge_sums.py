"""Sums over the rows of a multiplier times a hinge, for a knot at the upper end of every bin, in one pass.

A row's *position* in its bin runs from 0 at the bin's minimum to 1 at its maximum. The pass computes *bin
moments*: each bin's sums of multiplier * position ** k, for k up to 1, or up to 2 for squared hinges. A hinge
is linear in the position within any bin, so cumulative sums over the bins then give the exact result for
every knot.

Results have the shape (2, n_bins): the right and the left hinge, by global bin, which numbers the bins of all
features consecutively. For a category or for missing values, the indicator replaces the right hinge, and the
entry of the left hinge is zero.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dasktree.learners.mars.basis import Basis
from dasktree.model.node_types import MAX_MAGNITUDE
from dasktree.model.predictors.compiled_tests import RowKeys, get_bin, get_key, key_to_number
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.moments import compute_ranges
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk
from dasktree.utils.jit import helper, inlined, kernel, signed, unsigned
from dasktree.utils.typing import Array

# An upper bound on the rounding error of a bin's squared-hinge sum, relative to multiplier * width ** 2.
_ROUNDING_TOLERANCE = 1e-12
# The sums that `_accumulate_parent_rows` computes for each bin. With the parent term p, the target y and the
# position u, they are the weighted sums of p != 0, p², p y, p² u, p y u and p² u².
_N_PARENT_SUMS = 6
_NONZERO_WEIGHT, _SQUARE_MOMENTS, _TARGET_MOMENTS = 0, [1, 3, 5], [2, 4]


def compute_finite_ranges(root: NodeBatch) -> Array:
    """Return the (2, n_features) minimum and maximum of each feature's finite values.

    MARS treats infinite values as missing, so they must not widen a range or a bin.
    """
    ranges = np.array(root.metadata.feature_value_ranges)
    unbounded = np.flatnonzero((np.abs(ranges) >= MAX_MAGNITUDE).any(axis=0))
    finite_ranges = np.array(compute_ranges(root, RowChunk.load_values, unbounded[None], len(unbounded)))
    ranges[:, unbounded] = finite_ranges[:, 0, 0]
    return np.nan_to_num(ranges)


@dataclass(frozen=True, eq=False)
class HingeSums:
    """Runs the passes of the forward search over the rows of `root`."""

    root: NodeBatch
    bin_min: Array
    bin_max: Array
    """The largest finite value of each global bin, which is its knot."""

    @classmethod
    def from_root(cls, root: NodeBatch) -> Self:
        ranges = compute_finite_ranges(root).repeat(root.metadata.n_bins, axis=1)
        bin_min, bin_max = (bounds.clip(*ranges) for bounds in root.metadata.bin_value_ranges)
        return cls(root, bin_min, bin_max)

    def compute_parent_sums(self, basis: Basis, term: int) -> tuple[Array, Array, Array]:
        """Return three sums for the candidates that multiply `term` by a hinge.

        They are the (n_bins,) weight of the rows where the term is nonzero, and the (2, n_bins) weighted
        sums of each candidate's square and of its product with the target.

        A sum of squares that rounding error could explain is set to zero. That happens if an outlier, on
        which the term is zero, has made a bin very wide.
        """
        metadata = self.root.metadata
        sums = self._aggregate(partial(_accumulate_parent, basis, term), _N_PARENT_SUMS, len(basis) + 5)
        square_moments = sums[_SQUARE_MOMENTS]
        sum_squares = self._sum_hinges(square_moments)
        bin_errors = _ROUNDING_TOLERANCE * square_moments[0] * (self.bin_max - self.bin_min) ** 2
        for feature in np.flatnonzero(~metadata.is_categorical):
            value_bins = slice(metadata.bin_offsets[feature] + 1, metadata.bin_offsets[feature + 1])
            # The right hinge covers the bins after the knot, and the left hinge those up to it.
            right_errors = np.append(bin_errors[value_bins], 0.0)[:0:-1].cumsum()[::-1]
            left_errors = bin_errors[value_bins].cumsum()
            sum_squares[:, value_bins] *= sum_squares[:, value_bins] > [right_errors, left_errors]
        return sums[_NONZERO_WEIGHT], sum_squares, self._sum_hinges(sums[_TARGET_MOMENTS])

    def compute_combination_products(
        self, basis: Basis, parents: Array, combinations: Array, combination_indices: Array
    ) -> Array:
        """Return the (n_pairs, 2, n_bins) weighted sums of parent * hinge * a linear combination of terms.

        Pair i uses the term parents[i] and the coefficients combinations[combination_indices[i]].
        """
        n_pairs = len(parents)
        accumulate = partial(_accumulate_pairs, basis, parents, np.array(combinations), combination_indices)
        sums = self._aggregate(accumulate, 2 * n_pairs, len(basis) + len(combinations) + n_pairs // 8)
        return np.array([self._sum_hinges(sums[pair::n_pairs]) for pair in range(n_pairs)])

    def _aggregate(self, accumulate: partial[None], n_sums: int, values_per_row: int) -> Array:
        """Run one pass, and return its (n_sums, n_bins) result. `values_per_row` sets the chunk size."""
        accumulate = partial(accumulate, self.bin_min, safe_divide(1.0, self.bin_max - self.bin_min))
        (sums,) = self.root.aggregate_rows(
            (len(self.bin_min), n_sums), accumulate, values_per_row=values_per_row
        )
        return sums.T * self.root.weight_unit

    def _sum_hinges(self, bin_moments: Array) -> Array:
        """Convert two bin moments to sums with the hinges, or three to sums with the squared hinges."""
        metadata, hinge_sums = self.root.metadata, np.zeros((2, len(self.bin_min)))
        _convert_moments_to_hinge_sums(
            metadata.bin_offsets,
            metadata.is_categorical,
            self.bin_min,
            self.bin_max,
            np.ascontiguousarray(bin_moments),
            hinge_sums,
        )
        return hinge_sums


@kernel
def _convert_moments_to_hinge_sums(
    bin_offsets: Array,
    is_categorical: Array,
    bin_min: Array,
    bin_max: Array,
    bin_moments: Array,
    hinge_sums: Array,
) -> None:
    """Sweep each feature's bins downward for the right hinges, and upward for the left hinges.

    During a sweep, `total`, `first_moment` and `second_moment` are the sums over the bins passed so far of
    multiplier * distance ** k, for k = 0, 1 and 2. The distance is measured from the value `origin`.

    bin_offsets : int64 (n_features + 1,), in. Each feature's first bin, which holds its missing values.
    is_categorical : bool (n_features,), in.
    bin_min, bin_max : float64 (n_bins,), in.
    bin_moments : float64 (power + 1, n_bins), in, where power is 1 or 2.
    hinge_sums : float64 (2, n_bins), out, zero on entry. The sums of multiplier * hinge ** power.
    """
    power = len(bin_moments) - 1
    for feature in range(len(is_categorical)):
        start, stop = bin_offsets[feature], bin_offsets[feature + 1]
        for index in range(start, stop if is_categorical[feature] else start + 1):
            hinge_sums[0, index] = bin_moments[0, index]
        if is_categorical[feature]:
            continue

        total, first_moment, second_moment, origin = 0.0, 0.0, 0.0, bin_max[stop - 1]
        for index in range(stop - 1, start, -1):
            first_moment, second_moment = _shift_origin(
                total, first_moment, second_moment, origin - bin_max[index]
            )
            hinge_sums[0, index] = second_moment if power == 2 else first_moment
            width, origin = bin_max[index] - bin_min[index], bin_min[index]
            first_moment, second_moment = _shift_origin(total, first_moment, second_moment, width)
            total += bin_moments[0, index]
            first_moment += width * bin_moments[1, index]
            second_moment += width * width * bin_moments[power, index]

        total, first_moment, second_moment = 0.0, 0.0, 0.0
        for index in range(start + 1, stop):
            first_moment, second_moment = _shift_origin(
                total, first_moment, second_moment, bin_max[index] - origin
            )
            width, origin = bin_max[index] - bin_min[index], bin_max[index]
            # A row's distance from the bin's maximum is width * (1 - position).
            total += bin_moments[0, index]
            first_moment += width * (bin_moments[0, index] - bin_moments[1, index])
            second_moment += (
                width
                * width
                * (bin_moments[0, index] - 2 * bin_moments[1, index] + bin_moments[power, index])
            )
            hinge_sums[1, index] = second_moment if power == 2 else first_moment


@helper
def _shift_origin(
    total: float, first_moment: float, second_moment: float, shift: float
) -> tuple[float, float]:
    """Return the first and second moments after every distance has increased by `shift`."""
    return first_moment + shift * total, second_moment + shift * (2 * first_moment + shift * total)


def _accumulate_parent(
    basis: Basis, term: int, bin_min: Array, inverse_widths: Array, chunk: RowChunk, accumulator: Array
) -> None:
    values = basis.evaluate(chunk)
    parent, target, weights = values[term], values[-1], chunk.weights
    multipliers = np.column_stack(
        [weights * (parent != 0), weights * parent * parent, weights * parent * target]
    )
    _accumulate_parent_rows(
        _get_row_major_keys(chunk), bin_min, inverse_widths, chunk.rows, multipliers, accumulator[0]
    )


def _accumulate_pairs(
    basis: Basis,
    parents: Array,
    combinations: Array,
    combination_indices: Array,
    bin_min: Array,
    inverse_widths: Array,
    chunk: RowChunk,
    accumulator: Array,
) -> None:
    values = basis.evaluate(chunk, n_extra=len(combinations))
    term_values, combined_values = values[: len(basis)], values[len(basis) + 1 :]
    _combine_terms(combinations, term_values, chunk.weights, combined_values)
    _accumulate_pair_rows(
        _get_row_major_keys(chunk),
        bin_min,
        inverse_widths,
        chunk.rows,
        parents,
        combination_indices,
        term_values,
        combined_values,
        np.empty(len(parents)),
        np.empty(len(parents), np.int64),
        accumulator[0],
    )


def _get_row_major_keys(chunk: RowChunk) -> RowKeys:
    # The kernels read every feature of a row. Asking for more than two columns selects the row-major copy.
    return chunk.get_row_keys(3)


@kernel
def _combine_terms(combinations: Array, term_values: Array, weights: Array, combined_values: Array) -> None:
    """Compute each linear combination of the terms, times the rows' weights.

    combinations : float64 (n_combinations, n_terms), in.
    term_values : float64 (n_terms, n_rows), in.
    weights : float64 (n_rows,), in.
    combined_values : float64 (n_combinations, n_rows), out.
    """
    for index in range(len(combinations)):
        result = combined_values[index]
        result[:] = 0.0
        for term in range(len(term_values)):
            coefficient, values = combinations[index, term], term_values[term]
            for row in range(len(result) if coefficient else 0):
                result[row] += coefficient * values[row]
        for row in range(len(result)):
            result[row] *= weights[row]


@inlined
def _locate_in_bin(
    row_keys: RowKeys, bin_min: Array, inverse_widths: Array, feature: int, row: int
) -> tuple[int, float]:
    """Return a value's global bin and its position in that bin. A non-finite value counts as missing."""
    layout = row_keys.column_layouts[feature]
    global_bin = unsigned(layout["first_bin"] + get_bin(row_keys, feature, row))
    value = key_to_number(get_key(row_keys, feature, row), layout["is_float"])
    position = (value - bin_min[global_bin]) * inverse_widths[global_bin]
    return (global_bin, position) if position == position else (unsigned(layout["first_bin"]), 0.0)


@kernel
def _accumulate_parent_rows(
    row_keys: RowKeys, bin_min: Array, inverse_widths: Array, rows: Array, multipliers: Array, sums: Array
) -> None:
    """Add each row to the `_N_PARENT_SUMS` sums of its bin in every feature.

    bin_min, inverse_widths : float64 (n_bins,), in.
    rows : uint32 (n_rows,), in. Indices in the block.
    multipliers : float64 (n_rows, 3), in. The fixed-point weight times p != 0, p² and p y.
    sums : int64 (n_bins, _N_PARENT_SUMS), in and out.
    """
    for index in range(len(rows)):
        weight, square, product = multipliers[index, 0], multipliers[index, 1], multipliers[index, 2]
        for feature in range(len(row_keys.column_layouts) if weight else 0):
            global_bin, position = _locate_in_bin(row_keys, bin_min, inverse_widths, feature, rows[index])
            sums[global_bin, 0] += signed(weight)
            sums[global_bin, 1] += signed(square)
            sums[global_bin, 2] += signed(product)
            sums[global_bin, 3] += signed(square * position)
            sums[global_bin, 4] += signed(product * position)
            sums[global_bin, 5] += signed(square * position * position)


@kernel
def _accumulate_pair_rows(
    row_keys: RowKeys,
    bin_min: Array,
    inverse_widths: Array,
    rows: Array,
    parents: Array,
    combination_indices: Array,
    term_values: Array,
    combined_values: Array,
    multipliers: Array,
    nonzero_pairs: Array,
    sums: Array,
) -> None:
    """Add each row to two bin moments per pair, whose multiplier is the parent times the combination.

    Most parents are zero on most rows, so each row first lists its nonzero pairs.

    bin_min, inverse_widths : float64 (n_bins,), in.
    rows : uint32 (n_rows,), in. Indices in the block.
    parents, combination_indices : int64 (n_pairs,), in. Indices in the next two arrays.
    term_values : float64 (n_terms, n_rows), in.
    combined_values : float64 (n_combinations, n_rows), in. It includes the fixed-point weights.
    multipliers : float64 (n_pairs,), overwritten.
    nonzero_pairs : int64 (n_pairs,), overwritten.
    sums : int64 (n_bins, 2 * n_pairs), in and out. All moments of order 0, then all of order 1.
    """
    n_pairs = unsigned(len(parents))
    for index in range(len(rows)):
        n_nonzero = 0
        for pair in range(len(parents)):
            multiplier = (
                term_values[unsigned(parents[pair]), index]
                * combined_values[unsigned(combination_indices[pair]), index]
            )
            multipliers[unsigned(n_nonzero)], nonzero_pairs[unsigned(n_nonzero)] = multiplier, pair
            n_nonzero += multiplier != 0.0
        for feature in range(len(row_keys.column_layouts) if n_nonzero else 0):
            global_bin, position = _locate_in_bin(row_keys, bin_min, inverse_widths, feature, rows[index])
            for entry in range(n_nonzero):
                column, multiplier = unsigned(nonzero_pairs[entry]), multipliers[entry]
                sums[global_bin, column] += signed(multiplier)
                sums[global_bin, column + n_pairs] += signed(multiplier * position)

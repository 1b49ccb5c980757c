"""Threshold search for oblique splits, which test a linear combination of standardized features.

A combination has no precomputed bins. One pass builds its histogram on a uniform grid in t = x / (1 + |x|),
which maps the real line to (-1, 1) and is finest near 0. The same pass can evaluate many perturbations of the
combination, which CART's coefficient search uses (Breiman et al. 1984, section 5.2).

`axes` arguments have shape (n_nodes, n_columns + 1): the coefficients followed by the intercept. They should
be scaled so that the combination has a variance near 1.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dasktree.engine.criteria import Criterion, score_splits
from dasktree.engine.fixed_point import COUNT, FixedPointLayout, decode_statistics
from dasktree.engine.generic_partition import STRIP_ROWS, prefetch_strip_part
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.model.node_types import LinearTest
from dasktree.stats.cross_products import FeatureLoader, StandardizedFeatures, load_standardized_column
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk, find_run_stop
from dasktree.utils.jit import helper, inlined, kernel, unsigned
from dasktree.utils.simd import VECTOR_WIDTH
from dasktree.utils.typing import Array

FINE_GRID_SIZE = 1024
COARSE_GRID_SIZE = 128


class Perturbations(NamedTuple):
    """Families of splits of the form v - drop_factor * a * z <= delta * (slope * z + constant).

    v is the linear combination, z is one standardized column and a is its coefficient in v. The search finds
    the best delta in each family. Each array has shape (n_perturbations,).
    """

    columns: Array
    drop_factors: Array
    """1 to remove the column from the combination, or 0 to keep it."""
    slopes: Array
    constants: Array


# The family v <= delta.
_THRESHOLD_ONLY = Perturbations(np.zeros(1, np.int64), np.zeros(1), np.zeros(1), np.ones(1))


def find_best_thresholds(
    batch: NodeBatch,
    criterion: Criterion,
    standardized: StandardizedFeatures,
    axes: Array,
    requires_all_values: bool = False,
) -> tuple[Array, Array]:
    """Return the gain and the threshold of the best split of each node's combination."""
    gains, thresholds = find_best_deltas(
        batch, criterion, standardized, axes, _THRESHOLD_ONLY, FINE_GRID_SIZE, requires_all_values
    )
    return gains[:, 0], thresholds[:, 0]


def find_best_deltas(
    batch: NodeBatch,
    criterion: Criterion,
    standardized: StandardizedFeatures,
    axes: Array,
    perturbations: Perturbations,
    grid_size: int,
    requires_all_values: bool,
) -> tuple[Array, Array]:
    """Return the best gain and delta of each perturbation, both with shape (n_nodes, n_perturbations).

    A delta that falls in a gap between rows is placed in the middle of the gap. With `requires_all_values`,
    rows with a missing value in a used column are excluded. Otherwise the column's center is imputed.
    """
    layout, n_perturbations = batch.layout, len(perturbations.columns)
    # Rows where slope * z + constant is negative need a second histogram, since the inequality is reversed.
    n_signs = 2 if perturbations.slopes.any() else 1
    n_bins = n_perturbations * n_signs * grid_size
    shape = n_bins + 1, layout.n_channels  # The last bin receives the excluded rows.
    accumulate = partial(_accumulate_grid, perturbations, grid_size, n_signs, requires_all_values)
    best_gains, best_deltas = np.empty((2, len(batch), n_perturbations))
    workspace = _GridWorkspace.allocate(layout, grid_size)
    for node_slice, sub_batch in batch.iterate_sub_batches(n_bins * layout.n_channels):
        histograms = sub_batch.aggregate_rows(
            shape,
            accumulate,
            standardized[node_slice],
            axes[node_slice],
        )
        _search_grids(
            criterion,
            layout.histogram_fields,
            n_signs,
            histograms,
            workspace,
            best_gains[node_slice],
            best_deltas[node_slice],
        )
    return best_gains, best_deltas


def build_linear_tests(
    batch: NodeBatch,
    standardized: StandardizedFeatures,
    nodes: Array,
    axes: Array,
    requires_all_values: bool = False,
) -> tuple[list[LinearTest], list[Array]]:
    """Build the test `combination > 0` for each of `nodes`, and each of its terms' fraction of the gain."""
    tests, gain_fractions = [], []
    for node in nodes.tolist():
        functions, used_columns = standardized.build_linear_functions(
            batch.metadata, node, axes[node, None, :-1], axes[node, -1:]
        )
        tests.append(LinearTest(functions, np.arange(2), requires_all_values))
        magnitudes = np.abs(axes[node, used_columns])
        gain_fractions.append(magnitudes / magnitudes.sum())
    return tests, gain_fractions


class _GridWorkspace(NamedTuple):
    """Scratch arrays for searching one grid. An edge e sends the bins up to e left."""

    edges: Array
    """int64 (grid_size,): the edges that partition the rows differently from their predecessor."""
    packed_sums: Array
    """int64 (2, n_channels, grid_size + VECTOR_WIDTH): the left and right sums of each of `edges`."""
    sums: Array
    """float64 (2, n_statistics, grid_size + VECTOR_WIDTH): the decoded `packed_sums`."""
    gains: Array
    """float64 (grid_size + VECTOR_WIDTH,)."""

    @classmethod
    def allocate(cls, layout: FixedPointLayout, grid_size: int) -> Self:
        capacity = grid_size + VECTOR_WIDTH
        return cls(
            edges=np.empty(grid_size, np.int64),
            packed_sums=np.zeros((2, layout.n_channels, capacity), np.int64),
            sums=np.empty((2, layout.n_statistics, capacity)),
            gains=np.empty(capacity),
        )


@kernel
def _search_grids(
    criterion: Criterion,
    fields: Array,
    n_signs: int,
    histograms: Array,
    workspace: _GridWorkspace,
    best_gains: Array,
    best_deltas: Array,
) -> None:
    """Find each grid's maximum gain, and the delta midway along the first run of edges that attain it.

    fields : BitField records, in. The layout's `histogram_fields`.
    histograms : int64 (n_nodes, at least n_perturbations * n_signs * grid_size, n_channels), in.
    best_gains, best_deltas : float64 (n_nodes, n_perturbations), out.
    """
    edges, packed_sums, sums, gains = workspace
    grid_size = len(edges)
    for node in range(len(best_gains)):
        for perturbation in range(best_gains.shape[1]):
            histogram = histograms[node, perturbation * n_signs * grid_size :][: n_signs * grid_size]
            n_edges = _sum_edge_sides(histogram, edges, packed_sums)
            for side in range(2):
                decode_statistics(fields, COUNT, packed_sums[side], n_edges, sums[side])
            max_gain = score_splits(criterion, 0.0, sums[0], sums[1], gains[:n_edges])
            min_gain, first = max_gain - TIE_TOLERANCE * abs(max_gain), 0
            while first < n_edges - 1 and not gains[first] >= min_gain:
                first += 1
            stop = first + 1
            while stop < n_edges and gains[stop] >= min_gain:
                stop += 1
            edges[n_edges] = grid_size - 1
            low, high = 2 * (edges[first] + 1) / grid_size - 1, 2 * edges[stop] / grid_size - 1
            best_gains[node, perturbation] = max_gain
            best_deltas[node, perturbation] = (low / (1 - abs(low)) + high / (1 - abs(high))) / 2


@helper
def _sum_edge_sides(histogram: Array, edges: Array, packed_sums: Array) -> int:
    """List edge 0 and each edge that moves a row, with the sums of both sides. Return their number.

    histogram : int64 (n_signs * grid_size, n_channels), in. The second half's rows start on the left.
    edges, packed_sums : the arrays of `_GridWorkspace`, out.
    """
    grid_size, n_channels = len(edges), histogram.shape[1]
    has_reversed, reversed_bins = len(histogram) > grid_size, histogram[len(histogram) - grid_size :]
    edges[0], n_edges = 0, 1
    for edge in range(1, grid_size - 1):
        set_bits = 0
        for channel in range(n_channels):
            set_bits |= histogram[edge, channel] | reversed_bins[edge, channel]
        edges[unsigned(n_edges)] = edge
        n_edges += set_bits != 0
    for channel in range(n_channels):
        left, total = 0, 0
        for edge in range(grid_size):
            left += reversed_bins[edge, channel] * has_reversed
            total += histogram[edge, channel]
        total += left
        for index in range(n_edges):
            edge = unsigned(edges[index])
            left += histogram[edge, channel] - reversed_bins[edge, channel] * has_reversed
            packed_sums[0, channel, index], packed_sums[1, channel, index] = left, total - left
    return n_edges


def _accumulate_grid(
    perturbations: Perturbations,
    grid_size: int,
    n_signs: int,
    requires_all_values: bool,
    chunk: RowChunk,
    accumulator: Array,
    standardized: StandardizedFeatures,
    axes: Array,
) -> None:
    _add_to_grids(
        perturbations,
        grid_size,
        n_signs,
        np.array(axes),
        standardized.make_loader(chunk, np.nan if requires_all_values else 0.0),
        chunk.rows,
        chunk.node_indices,
        *chunk.load_statistics(),
        np.empty((standardized.n_columns + 1, STRIP_ROWS)),
        np.empty(STRIP_ROWS, np.uint32),
        accumulator,
    )


@kernel
def _add_to_grids(
    perturbations: Perturbations,
    grid_size: int,
    n_signs: int,
    axes: Array,
    loader: FeatureLoader,
    rows: Array,
    node_indices: Array,
    first_channels: Array,
    words: Array,
    values: Array,
    bins: Array,
    histograms: Array,
) -> None:
    """For each perturbation, add each row to the grid bin of the delta at which the row changes sides.

    axes : float64 (n_nodes, n_columns + 1), in.
    rows, node_indices : int64 (n_rows,), in.
    first_channels, words : the results of `RowChunk.load_statistics`, in.
    values : float64 (n_columns + 1, STRIP_ROWS), overwritten. A strip's z, followed by its combinations.
    bins : uint32 (STRIP_ROWS,), overwritten.
    histograms : int64 (n_nodes, n_perturbations * n_signs * grid_size + 1, n_channels), in and out. The last
        bin receives the rows for which a value that the perturbation uses is NaN.
    """
    start, n_columns = 0, len(values) - 1
    n_steps = n_columns + len(perturbations.columns)
    while start < len(rows):
        node, stop = node_indices[start], find_run_stop(node_indices, start, start + STRIP_ROWS)
        axis, histogram, next_rows = axes[node], histograms[node], rows[stop : 2 * stop - start]
        strip, channels = values[n_columns, : stop - start], first_channels[start:stop]
        strip[:] = axis[n_columns]
        for column in range(n_columns):
            prefetch_strip_part(loader.row_keys, next_rows, column, n_steps)
            coefficient, z = axis[column], values[column, : len(strip)]
            load_standardized_column(loader, node, column, rows[start:], z)
            for index in range(len(strip) if coefficient else 0):
                strip[index] += coefficient * z[index]
        for perturbation in range(len(perturbations.columns)):
            prefetch_strip_part(loader.row_keys, next_rows, n_columns + perturbation, n_steps)
            column, first_bin = perturbations.columns[perturbation], perturbation * n_signs * grid_size
            grid, excluded_bin = histogram[first_bin:], len(histogram) - 1 - first_bin
            _compute_grid_bins(
                perturbations,
                perturbation,
                axis[column],
                grid_size,
                excluded_bin,
                strip,
                values[column],
                bins,
            )
            for word in range(len(words)):
                addends = words[word, start:]
                for index in range(len(strip)):
                    grid[bins[index], unsigned(channels[index] + word)] += addends[index]
        start = stop


@inlined
def _compute_grid_bins(
    perturbations: Perturbations,
    perturbation: int,
    coefficient: float,
    grid_size: int,
    excluded_bin: int,
    combinations: Array,
    values: Array,
    bins: Array,
) -> None:
    """Find each row's bin for one perturbation of a column that has `coefficient` in the combination.

    combinations : float64 (n_rows,), in.
    values : float64 (at least n_rows,), in. The perturbed column.
    bins : uint32 (at least n_rows,), out. A flat index into (n_signs, grid_size), or `excluded_bin`.
    """
    slope, constant = perturbations.slopes[perturbation], perturbations.constants[perturbation]
    dropped_coefficient = perturbations.drop_factors[perturbation] * coefficient
    uses_column, last_bin = coefficient != 0.0 or slope != 0.0, float(grid_size - 1)
    for index in range(len(combinations)):
        value = values[index]
        z = value if uses_column else 0.0
        numerator, denominator = combinations[index] - dropped_coefficient * z, slope * z + constant
        # This is delta / (1 + |delta|) for delta = numerator / denominator, without dividing by 0.
        t = (-numerator if denominator < 0.0 else numerator) / (abs(numerator) + abs(denominator) + 1e-300)
        position = np.trunc((t + 1) * (grid_size / 2))
        position = (position if position < last_bin else last_bin) + (
            float(grid_size) if denominator < 0.0 else 0.0
        )
        bins[index] = np.int32(position if t == t else float(excluded_bin))

"""Chi-square tests of the label against grouped features and against pairs of grouped features.

A single feature's contingency table comes from the histograms. The tables of all pairs take one pass and
O(n_features^2) updates per row. In a large node, that cost is reduced by *bundling*: the group codes of
adjacent features are packed into one mixed-radix code, rows are counted for each pair of bundles, and the
pairs' tables are recovered by summation.

A table has a row for each group of bins and a column for each label (class). A pair is two features, except
in the attributes of `BinStatistics`, where it is a (node, feature) and an entry is one of its non-empty bins.
A global bin is an index into the concatenated bins of all features.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dasktree.model.predictors.compiled_tests import RowKeys, get_bin
from dasktree.stats.array_ops import repeat_indices
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import MANY_FEATURES, RowChunk
from dasktree.stats.significance import SignificanceResult, run_pearson_test
from dasktree.utils.intrinsics import prefetch
from dasktree.utils.jit import helper, kernel, unsigned
from dasktree.utils.typing import Array

MAX_PAIRED_FEATURES = 1000
MAX_GROUPS_PER_PAIRED_FEATURE = 12
_N_BUNDLE_CODES = 16  # The maximum product of the code counts of a bundle's features.
_MIN_ROWS_PER_LABEL_TO_BUNDLE = 300
_TILE_ROWS = 256  # The codes of this many rows are loaded and counted together.


class BinGrouping(NamedTuple):
    """An assignment of bins to groups, which are the rows of contingency tables."""

    bin_statistics: BinStatistics
    groups: Array
    """(n_entries,): 0 for missing values, and otherwise non-decreasing in the bin."""

    @classmethod
    def from_ordered_groups(cls, batch: NodeBatch, bin_stats: BinStatistics, groups: Array) -> Self:
        """Use `groups` for the ordered features, and give each category a separate group."""
        return cls(
            bin_stats, np.where(bin_stats.get_categorical_mask(batch.metadata), bin_stats.bins, groups)
        )

    def run_pearson_tests(self, batch: NodeBatch) -> SignificanceResult:
        """Test each feature's groups against the label. The result has shape (n_nodes, n_features)."""
        merged, _ = self.bin_statistics.merge_bins(self.groups)
        tests = run_pearson_test(merged.pair_offsets, batch.remove_class_weights(merged.sums))
        return tests.reshape(len(batch), -1)

    def encode_groups(self, max_groups: int) -> Array:
        """Return a code for each entry that numbers its feature's non-empty groups from 0.

        If a feature has more than `max_groups`, they are numbered by decreasing weight, and the remaining
        groups all get the last code.
        """
        merged, merged_indices = self.bin_statistics.merge_bins(self.groups)
        pairs = merged.pair_indices
        codes = np.arange(len(pairs)) - merged.pair_offsets[pairs]
        oversized = np.flatnonzero(merged.n_entries_per_pair[pairs] > max_groups)
        if len(oversized):
            order = np.lexsort((-merged.weights[oversized].astype(np.float32), pairs[oversized]))
            codes[oversized[order]] = np.minimum(codes[oversized], max_groups - 1)
        return codes[merged_indices]


def check_pair_test_limit(n_features: int, remedy: str) -> None:
    """Raise ValueError if there are too many features to test all pairs. `remedy` completes the message."""
    if n_features > MAX_PAIRED_FEATURES:
        raise ValueError(
            f"Testing every pair of features supports at most {MAX_PAIRED_FEATURES:,} features; got "
            f"{n_features:,}. Use fewer features, or {remedy}."
        )


def run_pair_tests(batch: NodeBatch, grouping: BinGrouping, skip_missing: bool = False) -> SignificanceResult:
    """Test the label against the cross-classification of each pair of features.

    `grouping` must cover all features of all nodes. The result has shape (n_nodes, n_pairs), in the order of
    `np.triu_indices(n_features, 1)`. A pair with a constant feature is untested. With `skip_missing`, rows
    in which either feature is missing are excluded, and `grouping` must not contain the missing-value bins.
    """
    metadata, bin_stats, n_features = batch.metadata, grouping.bin_statistics, len(batch.metadata.columns)
    codes = grouping.encode_groups(MAX_GROUPS_PER_PAIRED_FEATURE)
    bin_codes = np.zeros((len(batch), metadata.bin_offsets[-1]), np.uint8)
    bin_codes[bin_stats.pair_indices // n_features, bin_stats.get_global_bins(metadata)] = codes
    n_groups = np.ones(len(bin_stats.features), np.int64)
    np.maximum.at(n_groups, bin_stats.pair_indices, codes + 1)
    n_groups_by_node = n_groups.reshape(len(batch), n_features)
    n_codes = n_groups_by_node.max(axis=0, initial=1)

    has_missing_code = np.zeros(n_features, bool)
    if skip_missing:
        # Count missing values under an extra last code, and zero those cells afterward.
        has_missing_code = batch.get_missing_sums(batch.all_features).any(axis=(0, 2))
        bin_codes[:, metadata.bin_offsets[:-1]] = n_codes * has_missing_code
        n_codes = n_codes + has_missing_code
    layout = _PairLayout.from_code_counts(n_codes)
    n_cells = layout.table_offsets[-1]
    missing_cells = layout.mark_last_codes(has_missing_code) if has_missing_code.any() else slice(0)

    parts = [np.zeros((3, 0))]  # The rows are the three fields of SignificanceResult.
    accumulate = partial(_accumulate_pair_tables, layout)
    for node_slice, sub_batch in batch.iterate_sub_batches(2 * n_cells * batch.n_labels):
        tables = sub_batch.aggregate_rows(
            (batch.n_labels, n_cells), accumulate, bin_codes[node_slice], values_per_row=8
        )
        tables[:, :, missing_cells] = 0
        starts = np.arange(len(sub_batch))[:, None] * n_cells + layout.table_offsets[:-1]
        table_offsets = np.append(starts.ravel(), len(sub_batch) * n_cells)
        counts = tables.swapaxes(0, 1).reshape(batch.n_labels, -1) * batch.weight_unit
        parts.append(np.array(run_pearson_test(table_offsets, counts)))

    first, second = np.triu_indices(n_features, 1)
    tests = SignificanceResult(*np.concatenate(parts, axis=1)).reshape(len(batch), len(first))
    varies = n_groups_by_node > 1
    return tests._replace(dof=tests.dof * varies[:, first] * varies[:, second])


class _PairLayout(NamedTuple):
    """The layout of all pairs' tables in one flat array of cells, and the features' bundles."""

    n_codes: Array
    """(n_features,): each feature's number of group codes."""
    table_offsets: Array
    """(n_pairs + 1,): the first cell of each pair's row-major table, followed by n_cells."""
    bundle_offsets: Array
    """(n_bundles + 1,): the first feature of each bundle, followed by n_features."""
    multipliers: Array
    """(n_features,): a bundle's code is the sum over its features of code * multiplier."""
    decoded_codes: Array
    """(_N_BUNDLE_CODES, n_features): the feature's code within each code of its bundle."""

    @classmethod
    def from_code_counts(cls, n_codes: Array) -> Self:
        """Lay out the tables, and greedily fill each bundle with adjacent features."""
        first, second = np.triu_indices(len(n_codes), 1)
        table_offsets = np.concatenate([[0], (n_codes[first] * n_codes[second]).cumsum()])
        bundle_starts, multipliers, multiplier = [], np.empty(len(n_codes), np.int64), 1
        for feature, n_feature_codes in enumerate(n_codes.tolist()):
            if feature == 0 or multiplier * n_feature_codes > _N_BUNDLE_CODES:
                bundle_starts.append(feature)
                multiplier = 1
            multipliers[feature] = multiplier
            multiplier *= n_feature_codes
        decoded_codes = np.arange(_N_BUNDLE_CODES)[:, None] // multipliers % n_codes
        return cls(
            n_codes, table_offsets, np.array([*bundle_starts, len(n_codes)]), multipliers, decoded_codes
        )

    def mark_last_codes(self, is_selected: Array) -> Array:
        """Return whether each cell has the last code of a feature that `is_selected`."""
        pairs = repeat_indices(np.diff(self.table_offsets))
        features = np.array(np.triu_indices(len(self.n_codes), 1))[:, pairs]
        cells_in_table = np.arange(self.table_offsets[-1]) - self.table_offsets[pairs]
        codes = np.array(np.divmod(cells_in_table, self.n_codes[features[1]]))
        return (is_selected[features] & (codes == self.n_codes[features] - 1)).any(axis=0)


def _accumulate_pair_tables(
    layout: _PairLayout, chunk: RowChunk, accumulator: Array, bin_codes: Array
) -> None:
    n_bundles, n_labels = len(layout.bundle_offsets) - 1, accumulator.shape[1]
    bundle_shape = n_bundles * (n_bundles + 1) // 2, n_labels * _N_BUNDLE_CODES**2
    _add_pair_tables(
        layout,
        chunk.get_row_keys(MANY_FEATURES),
        np.array(bin_codes),
        chunk.rows,
        chunk.node_indices,
        chunk.labels,
        chunk.weights.astype(np.int64),
        chunk.buffers.get_array("contingency.group_codes", (len(layout.n_codes), _TILE_ROWS), np.uint8),
        np.empty(_TILE_ROWS, np.int64),
        chunk.buffers.get_array("contingency.bundle_tables", bundle_shape),
        accumulator,
    )


@kernel
def _add_pair_tables(
    layout: _PairLayout,
    row_keys: RowKeys,
    bin_codes: Array,
    rows: Array,
    node_indices: Array,
    labels: Array,
    weights: Array,
    codes: Array,
    cell_offsets: Array,
    bundle_tables: Array,
    accumulator: Array,
) -> None:
    """Add each row's weight to its cell in the table of every pair of features.

    bin_codes : uint8 (n_nodes, n_global_bins), in. Each bin's group code.
    rows, node_indices, labels, weights : int64 (n_rows,), in.
    codes : uint8 (n_features, _TILE_ROWS), overwritten.
    cell_offsets : int64 (_TILE_ROWS,), overwritten.
    bundle_tables : int64 (n_bundle_pairs, n_labels * _N_BUNDLE_CODES**2), overwritten. The pairs include each
        bundle with itself.
    accumulator : int64 (n_nodes, n_labels, n_cells), in and out.
    """
    start, n_features, n_bundles = 0, len(layout.n_codes), len(layout.bundle_offsets) - 1
    for stop in range(1, len(rows) + 1):
        if stop < len(rows) and node_indices[stop] == node_indices[start]:
            continue
        # The rows from start to stop belong to one node.
        tables, node_bin_codes = accumulator[node_indices[start]], bin_codes[node_indices[start]]
        use_bundles = (
            stop - start > _MIN_ROWS_PER_LABEL_TO_BUNDLE * len(tables) and 2 * n_bundles < n_features
        )
        if use_bundles:
            bundle_tables[:] = 0
        for tile_start in range(start, stop, _TILE_ROWS):
            tile_stop = min(tile_start + _TILE_ROWS, stop)
            next_rows = rows[tile_stop : tile_stop + _TILE_ROWS]
            _load_codes(row_keys, node_bin_codes, rows[tile_start:tile_stop], next_rows, codes)
            tile_labels, tile_weights = labels[tile_start:tile_stop], weights[tile_start:tile_stop]
            if use_bundles:
                _count_bundle_pairs(layout, tile_labels, tile_weights, codes, cell_offsets, bundle_tables)
            else:
                _count_feature_pairs(layout, tile_labels, tile_weights, codes, tables)
        if use_bundles:
            for label in range(len(tables)):
                _expand_bundle_tables(layout, bundle_tables, label * _N_BUNDLE_CODES**2, tables[label])
        start = stop


@helper
def _load_codes(row_keys: RowKeys, bin_codes: Array, rows: Array, next_rows: Array, codes: Array) -> None:
    """Set `codes[feature, i]` to the group code of `rows[i]`, and prefetch the bins of `next_rows`."""
    for row in next_rows:
        prefetch(row_keys.bin_bytes, row_keys.column_layouts[0]["bin_offset"] + row * row_keys.bin_stride)
    for feature in range(len(codes)):
        lookup, feature_codes = bin_codes[row_keys.column_layouts[feature]["first_bin"] :], codes[feature]
        bins = row_keys.bin_bytes[row_keys.column_layouts[feature]["bin_offset"] :]
        if row_keys.has_wide_bins or row_keys.column_layouts[feature]["is_bundled"]:
            for index in range(len(rows)):
                feature_codes[index] = lookup[unsigned(get_bin(row_keys, feature, rows[index]))]
        else:
            for index in range(len(rows)):
                feature_codes[index] = lookup[bins[unsigned(rows[index] * row_keys.bin_stride)]]


@helper
def _count_feature_pairs(
    layout: _PairLayout, labels: Array, weights: Array, codes: Array, tables: Array
) -> None:
    """Add a tile of rows directly to `tables[label, cell]`."""
    pair = 0
    for first in range(len(codes)):
        for second in range(first + 1, len(codes)):
            offset, stride = layout.table_offsets[pair], layout.n_codes[second]
            first_codes, second_codes = codes[first], codes[second]
            for index in range(len(labels)):
                cell = unsigned(offset + first_codes[index] * stride + second_codes[index])
                tables[unsigned(labels[index]), cell] += weights[index]
            pair += 1


@helper
def _count_bundle_pairs(
    layout: _PairLayout,
    labels: Array,
    weights: Array,
    codes: Array,
    cell_offsets: Array,
    bundle_tables: Array,
) -> None:
    """Add a tile of rows to `bundle_tables`. Each bundle's code overwrites that of its first feature."""
    bundle_offsets, n_bundles = layout.bundle_offsets, len(layout.bundle_offsets) - 1
    for bundle in range(n_bundles):
        bundle_codes = codes[bundle_offsets[bundle]]
        for feature in range(bundle_offsets[bundle] + 1, bundle_offsets[bundle + 1]):
            feature_codes, multiplier = codes[feature], np.uint8(layout.multipliers[feature])
            for index in range(len(labels)):
                bundle_codes[index] += feature_codes[index] * multiplier
    pair = 0
    for first in range(n_bundles):
        for index in range(len(labels)):
            first_code = codes[bundle_offsets[first], index]
            cell_offsets[index] = (labels[index] * _N_BUNDLE_CODES + first_code) * _N_BUNDLE_CODES
        for second in range(first, n_bundles):
            table, second_codes = bundle_tables[pair], codes[bundle_offsets[second]]
            for index in range(len(labels)):
                table[unsigned(cell_offsets[index] + second_codes[index])] += weights[index]
            pair += 1


@helper
def _expand_bundle_tables(layout: _PairLayout, bundle_tables: Array, label_offset: int, cells: Array) -> None:
    """Sum one label's bundle tables into the `cells` of every pair of features."""
    bundle_offsets, n_features, bundle_pair = layout.bundle_offsets, len(layout.n_codes), 0
    for first_bundle in range(len(bundle_offsets) - 1):
        for second_bundle in range(first_bundle, len(bundle_offsets) - 1):
            second_start, second_stop = bundle_offsets[second_bundle], bundle_offsets[second_bundle + 1]
            for first in range(bundle_offsets[first_bundle], bundle_offsets[first_bundle + 1]):
                # The index of the pair (first, second) in triangular order is pair_base + second.
                pair_base = first * (2 * n_features - first - 3) // 2 - 1
                for second in range(max(first + 1, second_start), second_stop):
                    offset, stride = layout.table_offsets[pair_base + second], layout.n_codes[second]
                    for first_code in range(_N_BUNDLE_CODES):
                        row_offset = offset + layout.decoded_codes[first_code, first] * stride
                        counts = bundle_tables[bundle_pair, label_offset + first_code * _N_BUNDLE_CODES :]
                        for second_code in range(_N_BUNDLE_CODES):
                            cell = unsigned(row_offset + layout.decoded_codes[second_code, second])
                            cells[cell] += counts[second_code]
            bundle_pair += 1

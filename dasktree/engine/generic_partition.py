"""Partitioning of row indices by splits of any kind.

Linear splits, surrogate splits and thresholds inside a bin cannot be decided from one feature's bin, as
`partition` does. This module evaluates them with the compiled tests that prediction uses.

A branch is the index of a child within its split. The branch ALL_BRANCHES divides a row among all children,
as C4.5 does for missing values.
"""

from dataclasses import dataclass

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import StateUpdate
from dasktree.engine.nodes import Splits
from dasktree.engine.partition import PartitionRows, get_partition_buffer, partition_stably
from dasktree.model.node_types import ALL_BRANCHES
from dasktree.model.predictors.compiled_splits import (
    CompiledSplits,
    are_simple_splits,
    compile_splits,
    select_branch,
)
from dasktree.model.predictors.compiled_tests import CompiledTests, RowKeys, get_bin, get_key, key_to_number
from dasktree.utils.intrinsics import bits_to_float, float_to_bits, prefetch
from dasktree.utils.jit import helper, inlined, kernel, signed, unsigned
from dasktree.utils.typing import Array

PREFETCH_DISTANCE = 16
"""The number of rows by which `prefetch_row` should run ahead."""
STRIP_ROWS = 64
"""The number of rows that a kernel processes one feature at a time. Their data stays in the L1 cache."""
_KEYS_PER_CACHE_LINE = 8
_MAX_PREFETCHED_KEYS = 64


def make_partition_update(metadata: DatasetMetadata, splits: Splits) -> StateUpdate:
    """Return the fastest state update that moves rows to the children of `splits`."""
    if splits.split_info is None:
        return PartitionRows.from_splits(splits)
    class_branches = _collect_missing_branches_by_class(splits)
    if are_simple_splits(splits) and not len(metadata.raw_features) and not class_branches.size:
        return PartitionRows.from_splits(splits)
    compiled_splits = compile_splits(splits, metadata.is_categorical)
    return PartitionRowsGeneric(
        splits.node_id, splits.root_index, compiled_splits, np.array(splits.feature), class_branches
    )


def allocate_test_buffer(tests: CompiledTests) -> Array:
    """Return the uninitialized float64 `test_buffer` that `choose_branches` needs for `tests`."""
    n_strip_values = (int(tests.records["n_functions"].max(initial=0)) + 2) * STRIP_ROWS
    return np.empty(max(tests.buffer_size, n_strip_values))


def _collect_missing_branches_by_class(splits: Splits) -> Array:
    """Return the array for `PartitionRowsGeneric.missing_branch_by_class`."""
    split_infos = [] if splits.split_info is None else splits.split_info.tolist()
    branches_by_split = {
        split_index: info.missing_branch_by_class
        for split_index, info in enumerate(split_infos)
        if info and info.missing_branch_by_class is not None
    }
    n_classes = max(map(len, branches_by_split.values()), default=0)
    class_branches = np.full((len(splits.node_id), n_classes), -1)
    for split_index, branches in branches_by_split.items():
        class_branches[split_index] = branches
    return class_branches


@dataclass(frozen=True, eq=False)
class PartitionRowsGeneric:
    """A state update that moves the rows of split nodes to their children, which take the next node IDs.

    A row that is divided fractionally among all branches belongs to no child's range. It stays at the end
    of the range of the split node.
    """

    node_ids: Array
    root_indices: Array
    compiled_splits: CompiledSplits
    features: Array
    missing_branch_by_class: Array
    """int64 (n_splits, n_classes). The branch of an in-bag row whose feature value is missing, or -1 if the
    split ignores the row's class. It has no columns if all splits do."""

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        first_child_id, n_children = state.node_ranges.shape[0], int(self.compiled_splits.first_child[-1])
        _partition_nodes(
            self.node_ids,
            self.root_indices,
            self.compiled_splits,
            self.features,
            self.missing_branch_by_class,
            state.block.target if self.missing_branch_by_class.size else np.empty(0, np.uint16),
            first_child_id,
            state.get_row_keys(by_column=True),
            allocate_test_buffer(self.compiled_splits.tests),
            np.empty(n_children + 2, np.int64),
            buffers.get_array("partition.branches", (len(state),)),
            get_partition_buffer(buffers, len(state)),
            state.row_indices.edit(buffers),
            state.append_nodes(n_children, buffers),
        )


@kernel
def _partition_nodes(
    node_ids: Array,
    root_indices: Array,
    splits: CompiledSplits,
    features: Array,
    missing_branch_by_class: Array,
    labels: Array,
    first_child_id: int,
    row_keys: RowKeys,
    test_buffer: Array,
    child_stops: Array,
    branches: Array,
    row_buffer: Array,
    row_indices: Array,
    node_ranges: Array,
) -> None:
    """Reorder the rows of each split node by branch, and write the ranges of its children.

    node_ids, root_indices, splits, features, missing_branch_by_class : see `PartitionRowsGeneric`, in.
    labels : uint16 (n_rows,), in. The class indices, or empty if no split uses them.
    test_buffer : float64, from `allocate_test_buffer`, overwritten.
    child_stops : int64 (at least n_children + 2,), overwritten.
    branches : int64 (n_rows,), overwritten.
    row_buffer : uint32 (n_rows,), overwritten.
    row_indices, node_ranges : the arrays of `BlockState`, in and out.
    """
    for split in range(len(node_ids)):
        first_child = splits.first_child[split]
        n_children = splits.first_child[split + 1] - first_child
        for bag in range(2):
            start = signed(node_ranges[node_ids[split], bag, 0])
            rows = row_indices[root_indices[split], start : node_ranges[node_ids[split], bag, 1]]
            n_fractional = choose_branches(splits, split, row_keys, rows, test_buffer, branches)
            if bag == IN_BAG and len(labels) and missing_branch_by_class[split, 0] >= 0:
                for index in range(len(rows)):
                    if get_bin(row_keys, features[split], signed(rows[index])) == 0:
                        branches[index] = missing_branch_by_class[split, labels[rows[index]]]
            if n_children == 2 and not n_fractional:
                child_stops[0], child_stops[1] = partition_stably(branches, row_buffer, rows), len(rows)
            else:
                _sort_by_branch(n_children, branches, row_buffer, rows, child_stops)
            for branch in range(n_children):
                child_range = node_ranges[first_child_id + first_child + branch, bag]
                child_range[0] = start + (child_stops[branch - 1] if branch else 0)
                child_range[1] = start + child_stops[branch]


@helper
def _sort_by_branch(n_children: int, branches: Array, buffer: Array, rows: Array, child_stops: Array) -> None:
    """Reorder rows with a stable counting sort by branch, in which ALL_BRANCHES sorts last.

    branches : int64 (at least n_rows,), in and overwritten.
    buffer : uint32 (at least n_rows,), overwritten.
    rows : uint32 (n_rows,), in and out.
    child_stops : int64 (at least n_children + 2,), out. The end of each child's range in `rows`.
    """
    child_stops[: n_children + 2] = 0
    for index in range(len(rows)):
        branches[index] = n_children if branches[index] == ALL_BRANCHES else branches[index]
        child_stops[unsigned(branches[index] + 1)] += 1
        buffer[index] = rows[index]
    for branch in range(n_children):
        child_stops[branch + 1] += child_stops[branch]
    for index in range(len(rows)):
        branch = unsigned(branches[index])
        rows[unsigned(child_stops[branch])] = buffer[index]
        child_stops[branch] += 1


@helper
def choose_branches(
    splits: CompiledSplits, split: int, row_keys: RowKeys, rows: Array, test_buffer: Array, branches: Array
) -> int:
    """Evaluate one split on `rows`, and return the number of rows whose result is ALL_BRANCHES.

    rows : integer (n_rows,), in.
    test_buffer : float64, from `allocate_test_buffer`, overwritten.
    branches : int64 (at least n_rows,), out. The branch of each entry of `rows`.
    """
    # A vectorized loop decides as many rows as possible, and marks the others with ALL_BRANCHES.
    test_index = splits.first_test[split]
    test = splits.tests.records[test_index]
    if test["n_functions"]:
        n_fractional = 0
        for start in range(0, len(rows), STRIP_ROWS):
            strip, strip_branches = rows[start : start + STRIP_ROWS], branches[start:]
            n_unresolved = _choose_by_linear_test(
                splits.tests, test_index, row_keys, rows[start:], test_buffer, strip_branches
            )
            n_fractional += _resolve_branches(
                splits, split, row_keys, strip, n_unresolved, test_buffer, strip_branches
            )
        return n_fractional
    n_unresolved, is_binary = len(rows), test["stop"] == test["start"] + 2
    if is_binary and not row_keys.column_layouts[test["feature"]]["is_categorical"]:
        n_unresolved = _choose_by_bin(splits.tests, test_index, row_keys, rows, branches)
    else:
        branches[: len(rows)] = ALL_BRANCHES
    return _resolve_branches(splits, split, row_keys, rows, n_unresolved, test_buffer, branches)


@helper
def _resolve_branches(
    splits: CompiledSplits,
    split: int,
    row_keys: RowKeys,
    rows: Array,
    n_unresolved: int,
    test_buffer: Array,
    branches: Array,
) -> int:
    """Apply the split's whole chain of tests to the `n_unresolved` rows whose branch is ALL_BRANCHES.

    The arrays and the result are those of `choose_branches`.
    """
    n_fractional = 0
    for index in range(len(rows) if n_unresolved else 0):
        if branches[index] == ALL_BRANCHES:
            if 8 * n_unresolved > len(rows):  # Otherwise few of the prefetched rows would be read.
                prefetch_row(row_keys, signed(rows[unsigned(min(index + PREFETCH_DISTANCE, len(rows) - 1))]))
            branches[index] = select_branch(splits, split, row_keys, signed(rows[index]), test_buffer)
            n_fractional += branches[index] == ALL_BRANCHES
    return n_fractional


@helper
def _choose_by_bin(tests: CompiledTests, test: int, row_keys: RowKeys, rows: Array, branches: Array) -> int:
    """Evaluate a single-threshold test on the rows' bins, and return the number of unresolved rows.

    A row is unresolved if its value is missing or its bin contains the threshold.

    rows : integer (n_rows,), in.
    branches : int64 (at least n_rows,), out. The branch of each row, or ALL_BRANCHES if it is unresolved.
    """
    feature, start = tests.records[test]["feature"], tests.records[test]["start"]
    layout, threshold = row_keys.column_layouts[feature], tests.keys[start]
    low_branch, high_branch = signed(tests.results[start]), signed(tests.results[start + 1])
    max_keys = row_keys.bin_max[layout["first_bin"] :]
    first_high_bin = 1
    while first_high_bin < layout["n_bins"] and max_keys[first_high_bin] <= threshold:
        first_high_bin += 1
    has_raw_values = layout["key_offset"] >= 0
    # Rows in the bin that contains the threshold need their raw values. If no bin does, this is bin 0.
    divided_bin = first_high_bin if has_raw_values and max_keys[first_high_bin - 1] != threshold else 0
    n_unresolved = 0
    for index in range(len(rows)):
        future_row = rows[unsigned(min(index + 2 * PREFETCH_DISTANCE, len(rows) - 1))]
        prefetch(row_keys.bin_bytes, layout["bin_offset"] + future_row * row_keys.bin_stride)
        bin_index = get_bin(row_keys, feature, signed(rows[index]))
        is_unresolved = (bin_index == 0) | (bin_index == divided_bin)
        branch = low_branch + (high_branch - low_branch) * (bin_index >= first_high_bin)
        branches[index] = ALL_BRANCHES if is_unresolved else branch
        n_unresolved += is_unresolved
    return n_unresolved


@helper
def _choose_by_linear_test(
    tests: CompiledTests, test_index: int, row_keys: RowKeys, rows: Array, buffer: Array, branches: Array
) -> int:
    """Evaluate a linear test on the first STRIP_ROWS of `rows`, and return the number of unresolved rows.

    A row is unresolved if it lacks a value. Sums are rounded exactly as in `evaluate_linear_functions`.

    rows : integer (n_rows,), in. The rows after the strip are prefetched.
    buffer : float64 (at least (n_functions + 2) * STRIP_ROWS,), overwritten.
    branches : int64 (at least the strip's length,), out. ALL_BRANCHES for an unresolved row.
    """
    test, n_rows = tests.records[test_index], min(len(rows), STRIP_ROWS)
    n_terms, n_functions = test["stop"] - test["start"], test["n_functions"]
    coefficients = tests.parameters[test["first_parameter"] :]
    intercepts = coefficients[n_functions * n_terms :]
    numbers, term_values, totals = buffer[:n_rows], buffer[STRIP_ROWS:], buffer[2 * STRIP_ROWS :]
    for function in range(n_functions):
        totals[function * STRIP_ROWS :][:n_rows] = intercepts[function]
    for term_index in range(n_terms):
        term = tests.terms[test["start"] + term_index]
        prefetch_strip_part(row_keys, rows[n_rows:], term_index, n_terms)
        load_numbers(row_keys, term["feature"], rows, numbers)
        if term["stop"]:  # The feature is categorical.
            _replace_with_scores(
                tests.keys[term["start"] : term["stop"]], tests.results[term["start"] :], numbers
            )
        center = term["center"]
        for index in range(n_rows):
            term_values[index] = numbers[index] - center
        for _ in range(1, term["power"]):
            for index in range(n_rows):
                term_values[index] *= numbers[index] - center
        for function in range(n_functions):
            coefficient, sums = coefficients[function * n_terms + term_index], totals[function * STRIP_ROWS :]
            for index in range(n_rows):
                sums[index] += coefficient * term_values[index]
    test_branches, n_unresolved = intercepts[n_functions:], 0
    for index in range(n_rows):
        maximum = totals[index]
        argmax = signed((n_functions == 1) & (maximum > 0.0))
        for function in range(1, n_functions):
            total = totals[unsigned(function * STRIP_ROWS + index)]
            argmax += (function - argmax) * (total > maximum)
            maximum = total if total > maximum else maximum
        is_unresolved = maximum != maximum  # A missing value makes every function NaN.
        branches[index] = ALL_BRANCHES if is_unresolved else signed(test_branches[unsigned(argmax)])
        n_unresolved += is_unresolved
    return n_unresolved


@helper
def _replace_with_scores(categories: Array, scores: Array, values: Array) -> None:
    """Replace each category index with its score, or with NaN if it is not among `categories`.

    categories : int64 (n_categories,), in. Ascending.
    scores : float64 (at least n_categories,), in.
    values : float64 (n_rows,), in and out. NaN if missing.
    """
    for index in range(len(values)):
        category = signed(values[index] if values[index] >= 0.0 else -1.0)
        # Large nodes usually contain all categories, which makes a search unnecessary.
        position = category
        if not (0 <= category < len(categories) and categories[category] == category):
            position = np.searchsorted(categories, category)
        is_listed = position < len(categories) and categories[position] == category
        values[index] = scores[position] if is_listed else np.nan


@inlined
def load_numbers(row_keys: RowKeys, feature: int, rows: Array, numbers: Array) -> None:
    """Load one feature's values as `key_to_number` does, with the conversion in a loop that vectorizes.

    rows : integer (at least n_rows,), in.
    numbers : float64 (n_rows,), out. NaN for a missing value, and its index for a category.
    """
    layout = row_keys.column_layouts[feature]
    if layout["key_offset"] >= 0:
        keys, stride = row_keys.keys[layout["key_offset"] :], row_keys.key_stride
        for index in range(len(numbers)):
            numbers[index] = bits_to_float(keys[unsigned(rows[index] * stride)])
    elif row_keys.has_wide_bins:
        for index in range(len(numbers)):
            numbers[index] = bits_to_float(get_key(row_keys, feature, signed(rows[index])))
    else:  # `get_key` would read the layout again for every row.
        codes, max_keys = row_keys.bin_bytes[layout["bin_offset"] :], row_keys.bin_max[layout["first_bin"] :]
        is_bundled = layout["is_bundled"]
        for index in range(len(numbers)):
            code = codes[unsigned(rows[index] * row_keys.bin_stride)]
            bin_index = row_keys.bin_tables[unsigned(feature), code] if is_bundled else code
            numbers[index] = bits_to_float(max_keys[bin_index])
    is_float = layout["is_float"]
    for index in range(len(numbers) if is_float else 0):
        numbers[index] = key_to_number(float_to_bits(numbers[index]), True)
    for index in range(0 if is_float else len(numbers)):
        numbers[index] = key_to_number(float_to_bits(numbers[index]), False)


@inlined
def prefetch_strip_part(row_keys: RowKeys, rows: Array, part: int, n_parts: int) -> None:
    """Prefetch one of `n_parts` parts of the first STRIP_ROWS of `rows`.

    Prefetching a part for each feature of the previous strip overlaps memory latency with computation. With
    a single feature there is nothing to overlap, and most of each row would not be read.
    """
    index, n_rows = part, min(len(rows), STRIP_ROWS) if n_parts > 1 else 0
    while index < n_rows:  # A `range` with a step would cost a division.
        prefetch_row(row_keys, signed(rows[unsigned(index)]))
        index += n_parts


@inlined
def prefetch_row(row_keys: RowKeys, row: int) -> None:
    """Prefetch a row's raw sort keys, up to _MAX_PREFETCHED_KEYS of them, and its first row-major bins."""
    first_key, last_offset = row * row_keys.key_stride, min(row_keys.key_stride, _MAX_PREFETCHED_KEYS) - 1
    for offset in range(0, last_offset, _KEYS_PER_CACHE_LINE):
        prefetch(row_keys.keys, first_key + offset)
    prefetch(row_keys.keys, first_key + last_offset)
    if row_keys.bin_stride > 1 + row_keys.has_wide_bins:
        prefetch(row_keys.bin_bytes, row_keys.column_layouts[0]["bin_offset"] + row * row_keys.bin_stride)

"""Builds `Splits` from a learner's decisions: a branch for each bin, thresholds, or general tests.

Each `build_*` function returns one split for every node of its batch, with a gain of 0. Thresholds are stored
as sort keys, the order-preserving int64 encoding of a feature's values. A branch is the index of a child
within its split. An entry of a `BinStatistics` is one non-empty bin of a (node, feature) pair.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.binary_splits import compute_midpoint_threshold
from dasktree.engine.criteria import Criterion
from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT
from dasktree.engine.nodes import Splits
from dasktree.model.node_types import ALL_BRANCHES, LinearTest, SplitInfo, UnivariateTest, to_object_array
from dasktree.model.predictors.compiled_splits import CompiledSplits, compile_splits
from dasktree.model.sort_keys import MAX_KEY, float_to_key, floats_to_keys, key_to_float
from dasktree.stats.array_ops import repeat_indices, safe_divide, sum_by_group
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

# Threshold rules: where to put a threshold between the left child's maximum and the right child's minimum.
THRESHOLD_MIDPOINT = 0
"""Halfway between the two values."""
THRESHOLD_LEFT_MAX = 1
"""At the left child's maximum."""
THRESHOLD_OBSERVED_BELOW_MIDPOINT = 2
"""At the largest value in the whole dataset that does not exceed the midpoint, as in C4.5."""

_MIDPOINT_TOLERANCE = 1e-6
_MAX_FLOAT_IN_INT64 = 2.0**63 - 1024


def build_splits_from_bins(
    batch: NodeBatch, bin_stats: BinStatistics, branches: Array, threshold_rule: int = THRESHOLD_MIDPOINT
) -> Splits:
    """Build splits from the branch of each entry of `bin_stats`, which has one feature per node.

    Along an ordered feature, the branches must be non-decreasing. Entries with a negative branch are left out
    of the child sums. If the missing values have no branch, they go to the child with the most weight.
    Categories that do not occur in the node are treated as missing.
    """
    metadata, n_splits = batch.metadata, len(batch)
    assigned_entries = np.flatnonzero(branches >= 0)
    assigned, branches = bin_stats.take(assigned_entries), branches[assigned_entries].astype(np.int64)
    split_indices, bins = assigned.pair_indices, assigned.bins

    n_children = np.zeros(n_splits, np.int64)
    np.maximum.at(n_children, split_indices, branches + 1)
    child_indices = (n_children.cumsum() - n_children)[split_indices] + branches
    child_sums = sum_by_group(child_indices, assigned.statistics, int(n_children.sum())).T

    is_missing = bins == 0
    missing_branch = find_largest_children(n_children, child_sums)
    missing_branch[split_indices[is_missing]] = branches[is_missing]

    is_category = assigned.get_categorical_mask(metadata) & ~is_missing
    category_entries = np.flatnonzero(is_category)[child_indices[is_category].argsort(kind="stable")]

    # An ordered feature has a threshold between each child's last entry and the entry that follows it.
    changes_branch = (np.diff(split_indices) == 0) & (np.diff(branches) != 0)
    last_entries = np.flatnonzero(changes_branch & ~is_missing[:-1] & ~is_category[:-1])
    features = assigned.features[split_indices[last_entries]]
    upper_bound = np.full(len(child_sums), MAX_KEY)
    upper_bound[child_indices[last_entries]] = compute_threshold_keys(
        metadata, features, bins[last_entries], bins[last_entries + 1], threshold_rule
    )
    return Splits(
        node_id=batch.nodes.node_id,
        root_index=batch.nodes.root_index,
        feature=bin_stats.features,
        gain=np.zeros(n_splits),
        missing_branch=missing_branch,
        n_children=n_children,
        upper_bound=upper_bound,
        n_categories=np.bincount(child_indices[category_entries], minlength=len(child_sums)),
        child_sums=child_sums,
        categories=bins[category_entries] - 1,  # Category c is in bin c + 1.
        split_info=np.full(n_splits, None),
    )


def build_best_splits(
    batch: NodeBatch, criterion: Criterion, features: Array, threshold_rule: int = THRESHOLD_MIDPOINT
) -> Splits:
    """Build the best binary split of each node on its feature. Every node must have a valid split."""
    bin_stats = batch.get_bin_statistics(features)
    sides = batch.find_best_entry_sides(criterion, bin_stats)
    return build_splits_from_bins(batch, bin_stats, sides, threshold_rule)


def build_splits_from_thresholds(
    batch: NodeBatch, features: Array, thresholds: Array, imputed_values: Array
) -> Splits:
    """Build splits at thresholds that need not be bin edges. The child sums are left as 0.

    `thresholds` has shape (n_nodes, max_n_thresholds), and each row is ascending and padded with NaN. Missing
    values go to the child that contains the node's imputed value.
    """
    n_children = 1 + np.count_nonzero(~np.isnan(thresholds), axis=1)
    keys = compute_upper_bounds(batch.metadata, features, thresholds)
    upper_bound = keys[np.arange(keys.shape[1]) < n_children[:, None]]
    return Splits(
        node_id=batch.nodes.node_id,
        root_index=batch.nodes.root_index,
        feature=features,
        gain=np.zeros(len(batch)),
        missing_branch=(thresholds < imputed_values[:, None]).sum(axis=1),
        n_children=n_children,
        upper_bound=upper_bound,
        n_categories=np.zeros(len(upper_bound), np.int64),
        child_sums=np.zeros((len(upper_bound), batch.layout.n_statistics)),
        categories=np.empty(0, np.int64),
        split_info=np.full(len(batch), None),
    )


def build_splits_from_tests(
    batch: NodeBatch,
    tests: Sequence[UnivariateTest | LinearTest],
    gain_fractions: Sequence[Array | None] | None = None,
) -> Splits:
    """Build splits that route rows by `tests`. The child sums are left as 0.

    `gain_fractions` gives each term of a linear test its fraction of the gain. The term with the largest
    fraction is reported as the split's feature.
    """
    if gain_fractions is None:
        gain_fractions = [None] * len(tests)
    features = np.array(list(map(_get_main_feature, tests, gain_fractions, strict=True)), np.int64)
    n_children = np.array([test.branches.max() + 1 for test in tests], np.int64)
    # These thresholds only set the number of children, since the primary test overrides them.
    has_threshold = np.arange(n_children.max(initial=1) - 1) < n_children[:, None] - 1
    thresholds = np.where(has_threshold, np.inf, np.nan)
    splits = build_splits_from_thresholds(batch, features, thresholds, np.zeros(len(batch)))
    splits = splits._replace(upper_bound=np.full(len(splits.upper_bound), MAX_KEY))
    return attach_split_info(splits, primary_test=tests, gain_fractions=gain_fractions)


def _get_main_feature(test: UnivariateTest | LinearTest, gain_fractions: Array | None) -> int:
    if isinstance(test, UnivariateTest):
        return test.feature
    return test.functions.features[0 if gain_fractions is None else gain_fractions.argmax()]


def build_empty_splits(batch: NodeBatch) -> Splits:
    """Return zero splits, with array shapes that allow concatenation with other splits of `batch`."""
    return build_splits_from_tests(batch.take(np.empty(0, np.int64)), [])


def attach_split_info(splits: Splits, **fields: Any) -> Splits:
    """Set fields of each split's `SplitInfo`. Each keyword is a field, with a value for each split."""
    assert splits.split_info is not None
    columns = [values.tolist() if isinstance(values, np.ndarray) else values for values in fields.values()]
    updated = []
    for info, *values in zip(splits.split_info, *columns, strict=True):
        changes = dict(zip(fields, values, strict=True))
        updated.append(replace(info, **changes) if info else SplitInfo(**changes))
    return splits._replace(split_info=to_object_array(updated))


def merge_splits(parts: Sequence[Splits]) -> Splits:
    """Concatenate the splits of disjoint sets of nodes, and sort them by node ID."""
    splits = Splits.concatenate(parts)
    return splits.take(splits.node_id.argsort(kind="stable"))


def get_node_indices(batch: NodeBatch, splits: Splits) -> Array:
    """Return the index in `batch` of each split's node."""
    return batch.nodes.node_id.searchsorted(splits.node_id)


def complete_child_sums(batch: NodeBatch, splits: Splits) -> Splits:
    """Recompute, in one pass, the child sums of the splits whose children do not account for all rows."""
    node_indices, child_splits = get_node_indices(batch, splits), repeat_indices(splits.n_children)
    n_counted_rows = sum_by_group(child_splits, splits.child_sums[:, COUNT], len(node_indices))
    has_uncounted_rows = n_counted_rows < batch.nodes.sums[node_indices, COUNT]
    incomplete = np.flatnonzero(has_uncounted_rows & (splits.missing_branch != ALL_BRANCHES))
    if not len(incomplete):
        return splits
    n_children = splits.n_children[incomplete]
    compiled = compile_splits(splits.take(incomplete), batch.metadata.is_categorical)
    branch_sums = batch.take(node_indices[incomplete]).sum_statistics_by_group(
        int(n_children.max()), partial(compute_row_branches, compiled), np.arange(len(incomplete))
    )
    is_child = np.arange(branch_sums.shape[1]) < n_children[:, None]
    child_sums = splits.child_sums.copy()
    child_sums[np.isin(child_splits, incomplete)] = branch_sums[is_child]
    return splits._replace(child_sums=child_sums)


def compute_row_branches(splits: CompiledSplits, chunk: RowChunk, split_indices: Array) -> Array:
    """Return each row's branch. Bind `splits` with `partial` to get a grouping or labeling function."""
    return chunk.compute_branches(splits, split_indices)


def find_largest_children(n_children: Array, child_sums: Array) -> Array:
    """Return the branch of each split's first child of maximum weight."""
    first_child = n_children.cumsum() - n_children
    # In float32, weights that differ only by rounding error tie.
    order = np.lexsort((-child_sums[:, WEIGHT].astype(np.float32), repeat_indices(n_children)))
    return order[first_child] - first_child


def compute_impurity_gains(n_children: Array, child_sums: Array) -> Array:
    """Return each split's weighted decrease in Gini impurity, or its decrease in the sum of squared errors.

    Both equal the sum over children of weight * ||child mean - parent mean||^2, where a mean is the vector of
    class proportions or the mean target.
    """
    child_splits, weights = repeat_indices(n_children), child_sums[:, WEIGHT]
    parent_sums = sum_by_group(child_splits, child_sums.T, len(n_children))[:, child_splits]
    parent_means = safe_divide(parent_sums[SUM:], parent_sums[WEIGHT])
    differences = safe_divide(child_sums.T[SUM:], weights) - parent_means
    squared_distances = sum(difference * difference for difference in differences)
    return sum_by_group(child_splits, weights * squared_distances, len(n_children))


def convert_to_sort_keys(metadata: DatasetMetadata, features: Array, values: Array) -> Array:
    """Return the largest sort key whose value does not exceed each of `values`, or MAX_KEY for NaN."""
    integer_keys = np.floor(np.nan_to_num(values)).clip(-_MAX_FLOAT_IN_INT64, _MAX_FLOAT_IN_INT64)
    float_keys = floats_to_keys(values.flatten()).reshape(values.shape)
    keys = np.where(metadata.is_float[features], float_keys, integer_keys.astype(np.int64))
    return np.where(np.isnan(values), MAX_KEY, keys)


def compute_upper_bounds(metadata: DatasetMetadata, features: Array, thresholds: Array) -> Array:
    """Convert NaN-padded (n_nodes, k) thresholds to (n_nodes, k + 1) sort keys that end with MAX_KEY."""
    padded = np.column_stack([thresholds, np.full(len(thresholds), np.nan)])
    return convert_to_sort_keys(metadata, features[:, None], padded)


def compute_threshold_keys(
    metadata: DatasetMetadata,
    features: Array,
    left_bins: Array,
    right_bins: Array,
    threshold_rule: int = THRESHOLD_MIDPOINT,
) -> Array:
    """Return the sort key of a threshold between each left bin and right bin of `features`."""
    keys, offsets = np.empty(len(features), np.int64), metadata.bin_offsets[features]
    is_float = metadata.is_float[features]
    _compute_threshold_keys(
        offsets + left_bins,
        offsets + right_bins,
        is_float,
        metadata.bin_min,
        metadata.bin_max,
        threshold_rule,
        keys,
    )
    return keys


@kernel
def _compute_threshold_keys(
    left_bins: Array,
    right_bins: Array,
    is_float: Array,
    bin_min: Array,
    bin_max: Array,
    threshold_rule: int,
    keys: Array,
) -> None:
    """Apply a threshold rule to each pair of bins.

    left_bins, right_bins : int64 (n_thresholds,), in. Global bins.
    is_float : bool (n_thresholds,), in.
    bin_min, bin_max : int64 (n_global_bins,), in. The smallest and largest sort key in each bin.
    keys : int64 (n_thresholds,), out.
    """
    for index in range(len(keys)):
        last_bin = left_bins[index]
        midpoint = compute_midpoint_threshold(last_bin, right_bins[index], is_float[index], bin_min, bin_max)
        if threshold_rule == THRESHOLD_OBSERVED_BELOW_MIDPOINT:
            max_key = midpoint
            if is_float[index]:
                # A value that equals the midpoint in decimal may lie just above it in binary.
                margin = _MIDPOINT_TOLERANCE * (key_to_float(midpoint) - key_to_float(bin_max[last_bin]))
                max_key = float_to_key(key_to_float(midpoint) + margin) if margin < np.inf else midpoint
            while last_bin + 1 < right_bins[index] and bin_max[last_bin + 1] <= max_key:
                last_bin += 1
        keys[index] = midpoint if threshold_rule == THRESHOLD_MIDPOINT else bin_max[last_bin]

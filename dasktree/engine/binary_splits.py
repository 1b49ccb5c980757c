"""Conversion of an assignment of bins to two sides into a split that is defined for every value.

The split search assigns only the bins that have rows in the node. The split must also route the others:

- A numeric threshold lies midway between the nearest non-empty bins on the two sides.
- If the node had no missing values, they go to the child with more rows.
- A category that the node did not have goes with the feature's last bin, which pools the rare categories.
  If that bin was empty too, it goes with the missing values.

A sort key is the order-preserving int64 encoding of a value. Bin 0 holds the missing values, and category c
is in bin c + 1.
"""

from typing import NamedTuple

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.fixed_point import COUNT
from dasktree.engine.nodes import Splits
from dasktree.engine.split_search import EMPTY, LEFT, RIGHT
from dasktree.model.sort_keys import MAX_KEY, float_to_key, key_to_float
from dasktree.utils.jit import helper, kernel, signed
from dasktree.utils.typing import Array


class BinRanges(NamedTuple):
    """The arrays of `DatasetMetadata` that kernels need to convert bins to thresholds."""

    bin_offsets: Array
    is_categorical: Array
    is_float: Array
    bin_min: Array
    bin_max: Array

    @classmethod
    def from_metadata(cls, metadata: DatasetMetadata) -> BinRanges:
        return cls(
            metadata.bin_offsets,
            metadata.is_categorical,
            metadata.is_float,
            metadata.bin_min,
            metadata.bin_max,
        )


def make_binary_splits(
    metadata: DatasetMetadata,
    node_ids: Array,
    root_indices: Array,
    features: Array,
    gains: Array,
    bin_sides: Array,
    child_sums: Array,
) -> Splits:
    """Return the splits for int8 (n_splits, max_n_bins) `bin_sides`.

    `child_sums` is float64 (n_splits, 2, n_statistics). It is modified where the children are swapped.
    """
    n_splits = len(features)
    missing_branch, n_children = np.empty((2, n_splits), np.int64)
    upper_bound, n_categories = np.empty((2, 2 * n_splits), np.int64)
    categories = np.empty(bin_sides.size, np.int64)
    ranges = BinRanges.from_metadata(metadata)
    n_listed = _encode_splits(
        ranges, features, bin_sides, child_sums, missing_branch, upper_bound, n_categories, categories
    )
    n_children.fill(2)
    return Splits(
        node_id=node_ids,
        root_index=root_indices,
        feature=features,
        gain=gains,
        missing_branch=missing_branch,
        n_children=n_children,
        upper_bound=upper_bound,
        n_categories=n_categories,
        child_sums=child_sums.reshape(2 * n_splits, child_sums.shape[2]),
        categories=categories[:n_listed].copy(),
    )


@kernel
def _encode_splits(
    ranges: BinRanges,
    features: Array,
    bin_sides: Array,
    child_sums: Array,
    missing_branch: Array,
    upper_bound: Array,
    n_categories: Array,
    categories: Array,
) -> int:
    """Call `encode_split` for each split, and return the number of entries written to `categories`.

    features : int64 (n_splits,), in.
    bin_sides : int8 (n_splits, max_n_bins), in.
    child_sums : float64 (n_splits, 2, n_statistics), in and out.
    missing_branch, upper_bound, n_categories, categories : int64 arrays of `Splits`, out.
    """
    n_listed = 0
    for split in range(len(features)):
        missing_branch[split], upper_bound[2 * split], n_categories[2 * split], _ = encode_split(
            ranges, features[split], bin_sides[split], child_sums[split], categories[n_listed:]
        )
        upper_bound[2 * split + 1], n_categories[2 * split + 1] = MAX_KEY, 0
        n_listed += n_categories[2 * split]
    return n_listed


@helper
def encode_split(
    ranges: BinRanges, feature: int, bin_sides: Array, child_sums: Array, categories: Array
) -> tuple[int, int, int, int]:
    """Return the missing-value branch, and the first child's upper bound, category count and side.

    The second child of a categorical split takes all unlisted categories. If those go LEFT, the children
    are swapped, so that the first child is the RIGHT side.

    bin_sides : int8 (at least n_bins,), in.
    child_sums : float64 (2, n_statistics), in and out. By side on entry, and by child on exit.
    categories : int64 (at least n_bins,), out. The category codes of the first child.
    """
    start, stop = ranges.bin_offsets[feature], ranges.bin_offsets[feature + 1]
    sides = bin_sides[: stop - start]
    larger_side = LEFT if child_sums[LEFT, COUNT] > child_sums[RIGHT, COUNT] else RIGHT
    missing_side = larger_side if sides[0] == EMPTY else signed(sides[0])
    if not ranges.is_categorical[feature]:
        bin_min, bin_max = ranges.bin_min[start:stop], ranges.bin_max[start:stop]
        return missing_side, _find_threshold(sides, ranges.is_float[feature], bin_min, bin_max), 0, LEFT
    default_side = missing_side if sides[-1] == EMPTY else signed(sides[-1])
    n_categories = 0
    for category in range(len(sides) - 2):
        categories[n_categories] = category
        n_categories += sides[category + 1] == 1 - default_side
    if default_side == LEFT:
        for index in range(child_sums.shape[1]):
            child_sums[0, index], child_sums[1, index] = child_sums[1, index], child_sums[0, index]
    return signed(missing_side == default_side), MAX_KEY, n_categories, 1 - default_side


@helper
def _find_threshold(bin_sides: Array, is_float: bool, bin_min: Array, bin_max: Array) -> int:
    """Return the sort key that separates the LEFT bins, or MAX_KEY if only missing values go right."""
    last_left = first_right = 1
    while first_right < len(bin_sides) and bin_sides[first_right] != RIGHT:
        last_left = first_right if bin_sides[first_right] == LEFT else last_left
        first_right += 1
    if first_right == len(bin_sides):
        return MAX_KEY
    return compute_midpoint_threshold(last_left, first_right, is_float, bin_min, bin_max)


@helper
def compute_midpoint_threshold(
    left_bin: int, right_bin: int, is_float: bool, bin_min: Array, bin_max: Array
) -> int:
    """Return the sort key midway between the values of two bins of a feature.

    A midpoint inside a third bin is moved to that bin's maximum, because rows are partitioned by bin.

    bin_min, bin_max : int64 (n_bins,), in. The smallest and largest sort key in each bin.
    """
    lower, upper = bin_max[left_bin], bin_min[right_bin]
    if is_float:
        midpoint = float_to_key(key_to_float(lower) / 2 + key_to_float(upper) / 2)
    else:
        midpoint = (lower >> 1) + (upper >> 1) + (lower & upper & 1)
    if not lower <= midpoint < upper:  # This happens for adjacent floats and for infinities.
        midpoint = lower
    for bin_index in range(left_bin + 1, right_bin):
        if bin_min[bin_index] <= midpoint < bin_max[bin_index]:
            return bin_max[bin_index]
    return midpoint

"""The bit-sliced predictor, which evaluates a node of a shallow tree for 512 rows in a few SIMD operations.

A row mask is one SIMD vector with one bit per row of a 512-row batch. The model's thresholds divide each
feature into bins, and each bin has a mask. The rows that a binary node (see `flat`) accepts are then the XOR
of a few masks, usually two.

A row's decisions, one bit per depth, form the path code of its leaf, which indexes a table of leaf values.
The cost per row grows with the number of nodes rather than with the depth, so deep trees use `flat` instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dasktree.model.bin_lookup import find_bins
from dasktree.model.predictors.flat import (
    CATEGORICAL_FLAG,
    FEATURE_SHIFT,
    FIRST_CATEGORY_BIT,
    REJECTS_MISSING_FLAG,
    FlatPredictor,
)
from dasktree.model.schema import Column
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY
from dasktree.model.tree import count_array_bytes
from dasktree.utils.arrays import allocate_aligned, allocate_temporary
from dasktree.utils.jit import helper, kernel, unsigned
from dasktree.utils.simd import VECTOR_WIDTH, broadcast_scalar, load_vector, store_vector
from dasktree.utils.typing import Array

_BATCH_ROWS = 64 * VECTOR_WIDTH
_MAX_DEPTH = 10
_MAX_LEAF_VALUES = 2**24  # This limits `BitSlicedPredictor.values` to 128 MiB.
_MAX_BINS = 2**15  # Per feature. Bin indices are uint16.
_CODE_BITS = 16  # Path codes are uint16.
_LOWEST_CODE_BITS = 0x0001_0001_0001_0001  # Bit 0 of each of the four path codes in an int64.
# All offsets are in int64 elements, so they are multiples of VECTOR_WIDTH.
_SPLIT_DTYPE = np.dtype(
    [
        ("node_offset", np.uint32),  # The node's path code, as an offset into `node_rows`.
        ("first_mask", np.uint32),  # Two offsets into `bin_masks`.
        ("second_mask", np.uint32),
        ("extra_masks_stop", np.uint32),  # The index in `extra_masks` after this split's last entry.
    ]
)


class BitSlicedPredictor(NamedTuple):
    """Shallow trees with axis-aligned splits and constant leaves, as operations on row masks."""

    bin_max: Sequence[Array]
    """For each used feature, the largest key of each bin. Bin 0 contains the missing values."""
    feature_mask_starts: Array
    """The index of each feature's first mask, followed by the number of masks. Mask 0 is always empty."""
    is_ordered: Array
    """For each feature, whether its masks are cumulative: a bin's mask includes all lower bins."""
    splits: Array
    """_SPLIT_DTYPE records, sorted by tree and depth. A split accepts the XOR of its masks."""
    extra_masks: Array
    """The offsets of the masks beyond the first two of each categorical split."""
    depth_stops: Array
    """For each tree and depth, the index in `splits` after the last split at that depth."""
    tree_depths: Array
    """The maximum depth of each tree, in binary nodes."""
    first_outputs: Array
    """Each tree's `first_output`."""
    values: Array
    """Shape (n_tree_outputs, sum(2**tree_depths)). The leaf values, by tree and then by path code."""

    @property
    def nbytes(self) -> int:
        return count_array_bytes(self)

    def add_leaf_values(self, keys: Array, outputs: Array) -> None:
        """Add each tree's predictions to `outputs`, with the same result as `FlatPredictor`."""
        n_rows = outputs.shape[1]
        bins = allocate_temporary(len(self.bin_max) * n_rows, np.uint16).reshape(-1, n_rows)
        for feature, bin_max in enumerate(self.bin_max):
            bins[feature] = find_bins(bin_max, keys[feature, :n_rows])
        bin_masks, node_rows, decisions = (
            allocate_aligned((n_masks * VECTOR_WIDTH,), np.int64)
            for n_masks in (self.feature_mask_starts[-1], 2**_MAX_DEPTH, _MAX_DEPTH)
        )
        bin_masks[:VECTOR_WIDTH] = 0
        codes = allocate_aligned((_BATCH_ROWS,), np.uint16)
        _add_leaf_values(
            *self[1:], bins, bin_masks, node_rows, decisions, codes, codes.view(np.int64), outputs
        )


class _NodePaths(NamedTuple):
    """The position in its tree of each node of a `FlatPredictor`."""

    tree: Array
    depth: Array
    code: Array
    """Bit d is set if the ancestor at depth d rejected the rows that reach the node."""
    is_split: Array


class _SplitMasks(NamedTuple):
    """The bins of each feature, and the masks whose XOR each split accepts."""

    bin_max: list[Array]
    feature_mask_starts: Array
    mask_counts: Array
    """The number of masks of each split, which is at least 2."""
    mask_indices: Array
    """The masks of all splits, concatenated."""


def compile_bit_sliced_predictor(flat: FlatPredictor, columns: Sequence[Column]) -> BitSlicedPredictor | None:
    """Convert `flat`, whose used features are `columns`. Return None if `flat` would be faster."""
    paths = _compute_node_paths(flat)
    if paths is None or not columns:
        return None
    tree, depth, code, is_split = paths
    tree_depths = np.zeros(len(flat.mean_depths), np.int64)
    np.maximum.at(tree_depths, tree, depth)
    n_codes = 2**tree_depths
    if n_codes.sum() * flat.values.shape[1] > _MAX_LEAF_VALUES:
        return None
    split_nodes = np.flatnonzero(is_split)[np.lexsort((depth[is_split], tree[is_split]))]
    masks = _assign_masks(flat.nodes[split_nodes], flat.rejected_categories, columns)
    # Both costs are in CPU cycles per row, with measured coefficients.
    mask_cycles = (4 * masks.feature_mask_starts[-1] + 2 * len(masks.mask_indices)) / _BATCH_ROWS
    bit_sliced_cycles = mask_cycles + 8 * len(columns) + 2 * len(tree_depths)
    flat_cycles = 2.5 * (flat.mean_depths + 1).sum()
    if bit_sliced_cycles > flat_cycles or max(map(len, masks.bin_max)) > _MAX_BINS:
        return None

    mask_offsets = VECTOR_WIDTH * masks.mask_indices
    starts = masks.mask_counts.cumsum() - masks.mask_counts
    splits = np.zeros(len(split_nodes), _SPLIT_DTYPE)
    splits["node_offset"] = VECTOR_WIDTH * code[split_nodes]
    splits["first_mask"], splits["second_mask"] = mask_offsets[starts], mask_offsets[starts + 1]
    splits["extra_masks_stop"] = (masks.mask_counts - 2).cumsum()
    depths_before_tree = tree_depths.cumsum() - tree_depths
    first_code = n_codes.cumsum() - n_codes
    values = np.zeros((flat.values.shape[1], n_codes.sum()))
    values[:, (first_code[tree] + code)[~is_split]] = flat.values[~is_split].T
    return BitSlicedPredictor(
        bin_max=masks.bin_max,
        feature_mask_starts=masks.feature_mask_starts,
        is_ordered=np.array([not column.type.is_categorical for column in columns]),
        splits=splits,
        extra_masks=np.delete(mask_offsets, np.concatenate([starts, starts + 1])).astype(np.uint32),
        depth_stops=np.bincount(depths_before_tree[tree[split_nodes]] + depth[split_nodes]).cumsum(),
        tree_depths=tree_depths,
        first_outputs=flat.first_outputs,
        values=values,
    )


def _compute_node_paths(flat: FlatPredictor) -> _NodePaths | None:
    """Traverse all trees breadth-first. Return None if one is deeper than _MAX_DEPTH."""
    left = flat.nodes["left"].astype(np.int64)
    tree, depth, code = np.zeros((3, len(left)), np.int64)
    is_split = left != np.arange(len(left))
    frontier = np.arange(len(flat.mean_depths))
    tree[frontier] = frontier
    for parent_depth in range(_MAX_DEPTH):
        frontier = frontier[is_split[frontier]]
        children = np.concatenate([left[frontier], left[frontier] + 1])
        tree[children], depth[children] = np.tile(tree[frontier], 2), parent_depth + 1
        code[children] = np.concatenate([code[frontier], code[frontier] | 1 << parent_depth])
        frontier = children
    return None if is_split[frontier].any() else _NodePaths(tree, depth, code, is_split)


def _assign_masks(splits: Array, rejected_categories: Array, columns: Sequence[Column]) -> _SplitMasks:
    """Bin each feature at the thresholds of the flat nodes `splits`, and express each split in bin masks."""
    feature, rejects_missing = splits["test"] >> FEATURE_SHIFT, splits["test"] & REJECTS_MISSING_FLAG
    is_categorical = splits["test"] & CATEGORICAL_FLAG > 0
    thresholds = splits["threshold"] + rejects_missing  # `flat` stores them less REJECTS_MISSING_FLAG.
    bin_max, threshold_bins = [], np.zeros(len(splits), np.int64)
    feature_stops = np.bincount(feature, minlength=len(columns)).cumsum()
    for feature_splits, column in zip(np.split(feature.argsort(), feature_stops[:-1]), columns, strict=True):
        if column.type.is_categorical:
            bin_max.append(np.append(MISSING_KEY, np.arange(len(column.categories) + 1)))
        else:
            bin_max.append(np.union1d(thresholds[feature_splits], [MISSING_KEY, MAX_KEY]))
            threshold_bins[feature_splits] = bin_max[-1].searchsorted(thresholds[feature_splits])
    feature_mask_starts = np.cumsum([1, *map(len, bin_max)])
    missing_mask = feature_mask_starts[feature]

    # An ordered split accepts its threshold's cumulative mask, XOR the missing bin's if it rejects that.
    # The empty mask 0 fills unused positions, including both of a categorical split.
    mask_pairs = np.column_stack([missing_mask + threshold_bins, missing_mask * rejects_missing])
    mask_pairs = mask_pairs * ~is_categorical[:, None]

    # A categorical split has one extra mask per accepted bin. Its threshold is its offset in the bitset.
    categorical_splits = np.flatnonzero(is_categorical)[thresholds[is_categorical].argsort()]
    n_bits = FIRST_CATEGORY_BIT + np.diff(feature_mask_starts)[feature[categorical_splits]].sum()
    is_accepted = np.unpackbits(~rejected_categories, count=n_bits, bitorder="little")
    accepted_bits = np.flatnonzero(is_accepted)[FIRST_CATEGORY_BIT:]
    bit_splits = categorical_splits[thresholds[categorical_splits].searchsorted(accepted_bits, "right") - 1]
    category_masks = missing_mask[bit_splits] + accepted_bits - thresholds[bit_splits]

    mask_splits = np.concatenate([np.arange(len(splits)).repeat(2), bit_splits])
    mask_indices = np.concatenate([mask_pairs.ravel(), category_masks])[mask_splits.argsort(kind="stable")]
    return _SplitMasks(bin_max, feature_mask_starts, np.bincount(mask_splits), mask_indices)


@kernel
def _add_leaf_values(
    feature_mask_starts: Array,
    is_ordered: Array,
    splits: Array,
    extra_masks: Array,
    depth_stops: Array,
    tree_depths: Array,
    first_outputs: Array,
    values: Array,
    bins: Array,
    bin_masks: Array,
    node_rows: Array,
    decisions: Array,
    codes: Array,
    packed_codes: Array,
    outputs: Array,
) -> None:
    """Add each tree's leaf values to `outputs`. The first eight arguments are `BitSlicedPredictor` fields.

    bins : uint16 (n_used_features, n_rows), in.
    bin_masks : int64 (n_masks * VECTOR_WIDTH,), overwritten after mask 0. The rows of each bin.
    node_rows : int64 (2**_MAX_DEPTH * VECTOR_WIDTH,), overwritten. The rows that reach each path code.
    decisions : int64 (_MAX_DEPTH * VECTOR_WIDTH,), overwritten. The rows that were rejected at each depth.
    codes : uint16 (_BATCH_ROWS,), overwritten with each row's path code. `packed_codes` is its int64 view.
    outputs : float64 (n_outputs, n_rows), in and out.
    """
    for start in range(0, outputs.shape[1], _BATCH_ROWS):
        size = min(_BATCH_ROWS, outputs.shape[1] - start)
        for feature in range(len(is_ordered)):
            feature_masks = bin_masks[
                feature_mask_starts[feature] * VECTOR_WIDTH : feature_mask_starts[feature + 1] * VECTOR_WIDTH
            ]
            _fill_bin_masks(bins[feature, start : start + size], is_ordered[feature], feature_masks)
        depth_index = first_split = extra_index = first_code = 0
        for tree in range(len(tree_depths)):
            store_vector(node_rows, 0, -1)
            for depth in range(tree_depths[tree]):
                all_rejected = broadcast_scalar(0)
                for split in splits[first_split : depth_stops[depth_index]]:
                    accepted = load_vector(bin_masks, split["first_mask"])
                    accepted = accepted ^ load_vector(bin_masks, split["second_mask"])
                    while extra_index < split["extra_masks_stop"]:
                        accepted = accepted ^ load_vector(bin_masks, extra_masks[unsigned(extra_index)])
                        extra_index += 1
                    rows = load_vector(node_rows, split["node_offset"])
                    rejected = rows ^ (rows & accepted)
                    # The left child has its parent's path code, and the right child also has bit `depth`.
                    store_vector(node_rows, split["node_offset"], rows & accepted)
                    store_vector(node_rows, split["node_offset"] + (VECTOR_WIDTH << depth), rejected)
                    all_rejected = all_rejected | rejected
                store_vector(decisions, depth * VECTOR_WIDTH, all_rejected)
                first_split, depth_index = depth_stops[depth_index], depth_index + 1
            _transpose_decisions(decisions, tree_depths[tree], packed_codes)
            for output in range(len(values)):
                batch_outputs = outputs[first_outputs[tree] + output, start:]
                leaf_values = values[output, first_code:]
                for row in range(size):
                    batch_outputs[row] += leaf_values[codes[row]]
            first_code += 1 << tree_depths[tree]


@helper
def _fill_bin_masks(bins: Array, is_ordered: bool, masks: Array) -> None:
    """Write one feature's masks for a batch of rows.

    A mask is viewed as 32 fields of 16 bits, and row r is bit r // 32 of field r % 32. This order lets
    `_transpose_decisions` produce 32 consecutive path codes with one shift.

    bins : uint16 (at most _BATCH_ROWS,), in.
    masks : int64 (n_bins * VECTOR_WIDTH,), out.
    """
    masks[:] = 0
    for row in range(len(bins)):
        # Field r % 32 is field r % 4 of the int64 lane r // 4 % 8.
        bit = (row & 3) * _CODE_BITS + (row >> 5)
        masks[unsigned(bins[row] * VECTOR_WIDTH + (row >> 2 & 7))] |= 1 << bit
    if is_ordered:
        cumulative_mask = broadcast_scalar(0)
        for offset in range(0, len(masks), VECTOR_WIDTH):
            cumulative_mask = cumulative_mask | load_vector(masks, offset)
            store_vector(masks, offset, cumulative_mask)


@helper
def _transpose_decisions(decisions: Array, tree_depth: int, packed_codes: Array) -> None:
    """Convert one row mask per depth to one 16-bit path code per row.

    decisions : int64 (at least tree_depth * VECTOR_WIDTH,), in.
    packed_codes : int64 (_BATCH_ROWS // 4,), out.
    """
    for bit in range(_CODE_BITS):
        store_vector(packed_codes, bit * VECTOR_WIDTH, 0)
    for depth in range(tree_depth):
        rejected = load_vector(decisions, depth * VECTOR_WIDTH)
        for bit in range(_CODE_BITS):
            codes = load_vector(packed_codes, bit * VECTOR_WIDTH)
            code_bits = (rejected >> bit & _LOWEST_CODE_BITS) << depth
            store_vector(packed_codes, bit * VECTOR_WIDTH, codes | code_bits)

"""Mapping sort keys to bin indices, as a faster `numpy.searchsorted`.

A guide table, indexed by a key's leading bits, gives the first bin that can contain the key. A branch-free
binary search, typically of one or two steps, then finds the exact bin. A sort key is the order-preserving
int64 encoding of a value (see `sort_keys`), and an edge is the largest key of a bin other than the last.
"""

import numpy as np

from dasktree.model.sort_keys import MAX_KEY
from dasktree.utils.arrays import allocate_temporary, as_read_only
from dasktree.utils.jit import helper, kernel, signed, unsigned
from dasktree.utils.typing import Array

_BATCH_ROWS = 256  # These searches advance together, so that the CPU overlaps their dependent loads.
_SLOTS_PER_SIGN = 2**11  # Each sign has a separate range, since float keys leave a wide gap around zero.


def find_bins(bin_max: Array, keys: Array) -> Array:
    """Return, as uint16, the index of the first bin whose largest key `bin_max` is at least each key.

    `bin_max` is int64 (n_bins,) and non-decreasing, and `keys` is int64 (n_rows,). A key that exceeds
    `bin_max[-1]` gets the same bin as `bin_max[-1]` does.
    """
    edges = np.full(3 * len(bin_max), MAX_KEY)  # The padding lets the search read past the last edge.
    edges[: len(bin_max) - 1] = bin_max[:-1]
    n_edges = int(bin_max.searchsorted(bin_max[-1]))
    guide_table = np.zeros(2 * _SLOTS_PER_SIGN + 1, np.uint16)
    bins = allocate_temporary(len(keys), np.uint16)
    _search_bins(edges, n_edges, as_read_only(keys), guide_table, bins)
    return bins


@kernel
def _search_bins(edges: Array, n_edges: int, keys: Array, guide_table: Array, bins: Array) -> None:
    """Build the guide table, then count the edges below each key.

    edges : int64 (3 * n_bins,), in. `n_edges` sorted keys, followed by padding.
    keys : int64 (n_rows,), in.
    guide_table : uint16 (2 * _SLOTS_PER_SIGN + 1,), zeros, overwritten with the edge count below each slot.
    bins : uint16 (n_rows,), out.
    """
    n_negative = 0
    for edge in edges[:n_edges]:
        n_negative += edge < 0
    negative_range = _compute_slot_range(edges[:n_negative], -1)
    positive_range = _compute_slot_range(edges[n_negative:n_edges], 0)
    max_edges_per_slot = 0
    for edge in edges[:n_edges]:
        slot = _compute_slot(edge, negative_range, positive_range) + unsigned(1)
        guide_table[slot] += 1
        max_edges_per_slot = max(max_edges_per_slot, signed(guide_table[slot]))
    cumulative_count = 0
    for slot in range(len(guide_table)):
        cumulative_count += guide_table[slot]
        guide_table[slot] = cumulative_count
    top_bit = 0
    while 2 << top_bit <= max_edges_per_slot:
        top_bit += 1

    # Each comparison result is shifted to its bit, because LLVM compiles a select or a product to a branch.
    # `& 63` does not change a shift count, but tells LLVM that the count is in range.
    for start in range(0, len(keys), _BATCH_ROWS):
        batch_keys, batch_bins = keys[start : start + _BATCH_ROWS], bins[start : start + _BATCH_ROWS]
        for row in range(len(batch_keys)):
            batch_bins[row] = _compute_slot(batch_keys[row], negative_range, positive_range)
        pivots = edges[(1 << top_bit) - 1 :]
        for row in range(len(batch_keys)):
            first_bin = guide_table[batch_bins[row]]
            batch_bins[row] = first_bin + (signed(pivots[first_bin] < batch_keys[row]) << (top_bit & 63))
        for bit in range(top_bit - 1, -1, -1):
            pivots = edges[(1 << bit) - 1 :]
            for row in range(len(batch_keys)):
                batch_bins[row] += signed(pivots[batch_bins[row]] < batch_keys[row]) << (bit & 63)


@helper
def _compute_slot_range(edges: Array, default_key: int) -> tuple[int, int, int]:
    """Return (low, high, shift): the keys that one sign's slots cover, and how many low bits they ignore.

    The range excludes the first and last of `edges`, which may be outliers: MISSING_KEY, or zero.
    """
    if not len(edges):
        return default_key, default_key, 0
    n_excluded = min(1, (len(edges) - 1) // 2)
    low, high, shift = edges[n_excluded], edges[len(edges) - 1 - n_excluded], 0
    while (high - low) >> shift >= _SLOTS_PER_SIGN - 2:  # Two slots are for keys outside the range.
        shift += 1
    return low, high, shift


@helper
def _compute_slot(
    key: int, negative_range: tuple[int, int, int], positive_range: tuple[int, int, int]
) -> int:
    """Return the guide table slot, which is monotonic in `key`. Each side of a range has an overflow slot."""
    is_positive = key >= 0
    low = positive_range[0] if is_positive else negative_range[0]
    high = positive_range[1] if is_positive else negative_range[1]
    shift = positive_range[2] if is_positive else negative_range[2]
    slot_in_range = (min(max(key, low), high) - low) >> (shift & 63)
    return unsigned(slot_in_range + (key >= low) + (key > high) + _SLOTS_PER_SIGN * is_positive)

"""64-bit hashes of strings, and a hash table over them.

Categories are counted and looked up by hash, so strings are never compared or copied. Two strings with equal
hashes would be treated as one category. The probability of that is 2**-64 for any given pair.
"""

import numpy as np
import pyarrow as pa

from dasktree.utils.arrays import allocate_temporary, as_read_only
from dasktree.utils.intrinsics import load_uint64
from dasktree.utils.jit import kernel, kernel_for, signed, unsigned
from dasktree.utils.random import GOLDEN_RATIO_64, mix64
from dasktree.utils.typing import Array

NULL_HASH = 0
"""The hash of a null, which no string has. It also marks an empty slot in a `HashIndex`."""


def hash_strings(strings: pa.Array, hashes: Array) -> None:
    """Write the hashes of an Arrow string or large_string array to the start of the uint64 `hashes`."""
    if not len(strings):
        return
    _, offset_buffer, data_buffer = strings.buffers()
    offset_dtype = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    first_byte = strings.offset * offset_dtype().itemsize
    offsets = np.frombuffer(offset_buffer, offset_dtype, len(strings) + 1, first_byte)
    _hash_strings(as_read_only(offsets), as_read_only(np.frombuffer(data_buffer or b"", np.uint8)), hashes)
    if strings.null_count:
        hashes[: len(strings)][strings.is_null().to_numpy(zero_copy_only=False)] = NULL_HASH


@kernel_for([np.int32, np.int64], "offsets")
def _hash_strings(offsets: Array, data: Array, hashes: Array) -> None:
    """Hash each string, eight bytes at a time.

    offsets : int32 or int64 (n_strings + 1,), in. String i is data[offsets[i] : offsets[i + 1]].
    data : uint8 (n_bytes,), in.
    hashes : uint64 (at least n_strings,), out.
    """
    for row in range(len(offsets) - 1):
        start, stop = signed(offsets[row]), signed(offsets[row + 1])
        state = unsigned(stop - start + 1) * unsigned(GOLDEN_RATIO_64)
        while stop - start >= 8:
            state = mix64(state ^ load_uint64(data, start))
            start += 8
        # The last 0 to 7 bytes take one masked load, unless that would read past the end of `data`.
        if start + 8 <= len(data):
            state ^= load_uint64(data, start) & ((unsigned(1) << unsigned(8 * (stop - start))) - unsigned(1))
        else:
            for byte_index in range(start, stop):
                state ^= unsigned(data[byte_index]) << unsigned(8 * (byte_index - start))
        hashes[row] = state
    for row in range(len(offsets) - 1):  # This is a separate loop so that LLVM vectorizes it.
        hashes[row] = max(mix64(hashes[row]), unsigned(NULL_HASH + 1))


class HashIndex:
    """Maps each of an array of distinct hashes to its index, by open addressing with linear probing."""

    def __init__(self, hashes: Array) -> None:
        # With a low load factor, the branch predictor can assume that a lookup ends at its first slot.
        # A small table has at least 16 slots per hash, and a large one at least 2.
        n_slots = 1 << min(16 * len(hashes), 2**16 + 2 * len(hashes)).bit_length()
        self._slots = np.zeros((n_slots, 2), np.uint64)
        _insert_hashes(as_read_only(hashes), self._slots)

    def find_indices(self, hashes: Array, absent_index: int, null_index: int) -> Array:
        """Return each hash's int32 index, `absent_index` if it is unknown, or `null_index` for NULL_HASH."""
        indices = allocate_temporary(len(hashes), np.int32)
        _find_indices(self._slots, as_read_only(hashes), absent_index, null_index, indices)
        return indices


@kernel
def _insert_hashes(hashes: Array, slots: Array) -> None:
    """Fill an empty hash table.

    hashes : uint64 (n_hashes,), in.
    slots : uint64 (a power of two, 2), in and out. Each row is a hash and its index.
    """
    slot_mask = unsigned(len(slots) - 1)
    for index in range(len(hashes)):
        slot = hashes[index] & slot_mask
        while slots[slot, 0] != NULL_HASH:
            slot = (slot + unsigned(1)) & slot_mask
        slots[slot, 0], slots[slot, 1] = hashes[index], index


@kernel
def _find_indices(slots: Array, hashes: Array, absent_index: int, null_index: int, indices: Array) -> None:
    """Look up each hash.

    slots : uint64 (a power of two, 2), in. Each row is a hash and its index.
    hashes : uint64 (n_rows,), in.
    indices : int32 (n_rows,), out.
    """
    slot_mask = unsigned(len(slots) - 1)
    for row in range(len(hashes)):
        row_hash = hashes[row]
        slot = row_hash & slot_mask
        # The minimum is zero if the slot is empty or matches, so both cases share one branch.
        while min(slots[slot, 0], slots[slot, 0] ^ row_hash) != 0:
            slot = (slot + unsigned(1)) & slot_mask
        index = np.int64(slots[slot, 1]) if slots[slot, 0] == row_hash else absent_index
        indices[row] = null_index if row_hash == NULL_HASH else index

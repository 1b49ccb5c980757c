"""Compressing query results for transfer between processes, and merging them on arrival.

A query's result is an int64 array that is accumulated over all rows. The histograms of deep tree levels are
mostly zeros. Such a result is sent as a bitmap of its nonzero elements and their values.
"""

from collections.abc import Sequence

import numpy as np

from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Query
from dasktree.utils.intrinsics import count_trailing_zeros
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

EncodedResult = Array | tuple[Array, Array]
"""A dense result, or the pair (bitmap, nonzero values)."""
_MIN_COMPRESSED_SIZE = 2**15  # Sending fewer elements is faster than compressing them.


def compress_result(query: Query, result: Array, buffers: BufferPool) -> EncodedResult:
    """Compress a large sum that is at least half zeros. The output is valid until the next call."""
    if result.size < _MIN_COMPRESSED_SIZE or query.merge is not np.add:
        return result
    n_nonzero = int(np.count_nonzero(result))
    if 2 * n_nonzero > result.size:
        return result
    bitmap = buffers.get_array("bitmap", (-(-result.size // 64),), np.uint64)
    values = buffers.get_array("values", (n_nonzero,))
    _encode_sparse(result.reshape(-1), bitmap, values)
    return bitmap, values


def merge_results(query: Query, results: Sequence[EncodedResult], buffers: BufferPool) -> Array:
    """Merge partial results into an array from `buffers`, since received arrays may be unaligned."""
    merged = buffers.get_array("merged", query.shape)
    dense_results = [result for result in results if isinstance(result, np.ndarray)]
    if len(dense_results) > 1:
        query.merge(dense_results[0], dense_results[1], out=merged)
    else:
        merged[:] = dense_results[0] if dense_results else query.identity
    for dense_result in dense_results[2:]:
        query.merge(merged, dense_result, out=merged)
    for result in results:
        if isinstance(result, tuple):
            bitmap, values = (np.require(array, requirements=["ALIGNED", "WRITEABLE"]) for array in result)
            _add_sparse(bitmap, values, merged.reshape(-1))
    return merged


@kernel
def _encode_sparse(dense: Array, bitmap: Array, values: Array) -> None:
    """Extract the nonzero elements of `dense`.

    dense : int64 (n,), in.
    bitmap : uint64 (ceil(n / 64),), out. Bit i % 64 of word i // 64 is set if dense[i] is nonzero.
    values : int64 (n_nonzero,), out.
    """
    n_values = 0
    for word in range(len(bitmap)):
        elements, bits = dense[64 * word : 64 * word + 64], unsigned(0)
        for bit in range(len(elements)):
            bits |= unsigned(elements[bit] != 0) << unsigned(bit)
        bitmap[word] = bits
        while bits:
            values[unsigned(n_values)] = elements[count_trailing_zeros(bits)]
            bits, n_values = bits & (bits - unsigned(1)), n_values + 1


@kernel
def _add_sparse(bitmap: Array, values: Array, dense: Array) -> None:
    """Add the `bitmap` and `values` from `_encode_sparse` to `dense`, which is int64 (n,), in and out."""
    n_values = 0
    for word in range(len(bitmap)):
        bits = bitmap[word]
        while bits:
            dense[unsigned(64 * word) + count_trailing_zeros(bits)] += values[unsigned(n_values)]
            bits, n_values = bits & (bits - unsigned(1)), n_values + 1

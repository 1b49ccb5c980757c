"""Allocating arrays for kernels, and preparing arrays as kernel arguments."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from dasktree.utils.intrinsics import SQUARE_SIZE, transpose_square
from dasktree.utils.jit import kernel, kernel_for, signed, unsigned
from dasktree.utils.typing import Array

CACHE_LINE_BYTES = 64
_STRIP_SIZE = 256  # A piece of a transposition with this many rows and columns stays in cache.


def as_read_only(array: Array) -> Array:
    """Return a contiguous, read-only view or copy of `array`.

    Numba compiles a kernel separately for writable and read-only arguments. Arrays from Arrow are read-only,
    so converting all others means that one compiled version suffices.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def allocate_temporary(length: int, dtype: Any) -> Array:
    """Return an uninitialized 1-D array from Arrow's memory pool.

    On Dask workers, malloc returns every large freed buffer to the operating system, so each new NumPy array
    causes page faults. The pool reuses its memory.
    """
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an uninitialized array that starts on a cache line, so that a short row never straddles two."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -_get_address(buffer) % CACHE_LINE_BYTES)


@kernel
def _get_address(array: Array) -> int:
    """Return the address of the first element. This is ten times as fast as `array.ctypes` in Python."""
    return signed(array.ctypes.data)


def take_elements(source: Array, indices: Array) -> Array:
    """Return `source[indices]` without NumPy's conversion of int32 indices to int64.

    `source` is 1-D with 2-byte or 8-byte elements. The indices are not checked.
    """
    result = allocate_temporary(len(indices), source.dtype)
    unsigned_dtype = f"u{source.itemsize}"
    _take_elements(source.view(unsigned_dtype), as_read_only(indices), result.view(unsigned_dtype))
    return result


@kernel_for([np.uint16, np.uint64], "source", "result")
def _take_elements(source: Array, indices: Array, result: Array) -> None:
    """Copy the indexed elements of `source` to `result`.

    source : uint16 or uint64 (n_values,), in.
    indices : int32 (n_rows,), in.
    result : the dtype of `source` (n_rows,), out.
    """
    for row in range(len(indices)):
        result[row] = source[unsigned(indices[row])]


@kernel_for([np.uint8, np.uint16], "source", "destination")
def copy_transposed(source: Array, destination: Array) -> None:
    """Set `destination[column, row]` to `source[row, column]` wherever both exist.

    source : uint8 or uint16, two-dimensional and contiguous, in.
    destination : the same dtype, two-dimensional and contiguous, out.
    """
    n_rows, n_columns = min(len(source), destination.shape[1]), min(source.shape[1], len(destination))
    has_squares = min(n_rows, n_columns) >= SQUARE_SIZE
    for first_row in range(0, n_rows, _STRIP_SIZE):
        for first_column in range(0, n_columns, _STRIP_SIZE):
            row_stop, column_stop = (
                min(first_row + _STRIP_SIZE, n_rows),
                min(first_column + _STRIP_SIZE, n_columns),
            )
            if not has_squares:
                for row in range(first_row, row_stop):
                    for column in range(first_column, column_stop):
                        destination[unsigned(column), unsigned(row)] = source[unsigned(row), unsigned(column)]
                continue
            for next_column in range(first_column, column_stop, SQUARE_SIZE):
                for next_row in range(first_row, row_stop, SQUARE_SIZE):
                    # At an edge, the last square overlaps the previous one.
                    row, column = (
                        min(next_row, n_rows - SQUARE_SIZE),
                        min(next_column, n_columns - SQUARE_SIZE),
                    )
                    transpose_square(
                        source[row, column:], source.shape[1], destination[column, row:], destination.shape[1]
                    )

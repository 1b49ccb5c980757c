"""CPU instructions that Numba does not expose: prefetches, unaligned loads, shuffles, atomics and bit counts.

Only Numba-compiled code (see `jit`) can call these functions, and it omits the `typing_context` argument.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from dasktree.compat.numba import emit_element_address, emit_llvm_call

SQUARE_SIZE = 16
"""The number of rows and of columns that `transpose_square` transposes."""


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading the element at a flat index of a contiguous array. An out-of-bounds index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = emit_element_address(context, builder, signature.args[0], *arguments)
        byte_address = builder.bitcast(address, ir.IntType(8).as_pointer())
        int32 = ir.IntType(32)
        for_reading, max_locality, data_cache = int32(0), int32(3), int32(1)
        emit_llvm_call(
            builder, "llvm.prefetch.p0", ir.VoidType(), [byte_address, for_reading, max_locality, data_cache]
        )

    return numba.void(array, index), emit


@intrinsic
def load_uint64(typing_context: Any, array: Any, index: Any) -> Any:
    """Load the eight bytes that start at a flat index of a contiguous array. They need not be aligned."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_element_address(context, builder, signature.args[0], *arguments)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(array, index), emit


@intrinsic
def transpose_square(
    typing_context: Any, source: Any, source_stride: Any, destination: Any, destination_stride: Any
) -> Any:
    """Transpose the SQUARE_SIZE x SQUARE_SIZE elements at the start of one flat array into another.

    The strides are the distances between rows, in elements. Each of four rounds interleaves the rows of the
    upper half with those of the lower half, which takes one SIMD instruction per row.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_pointer = ir.VectorType(ir.IntType(source.dtype.bitwidth), SQUARE_SIZE).as_pointer()

        def emit_row_address(position: int, row: int) -> Any:
            index = builder.mul(arguments[position + 1], ir.IntType(64)(row))
            address = emit_element_address(
                context, builder, signature.args[position], arguments[position], index
            )
            return builder.bitcast(address, row_pointer)

        half = SQUARE_SIZE // 2
        lanes = [lane // 2 + lane % 2 * SQUARE_SIZE for lane in range(2 * SQUARE_SIZE)]
        mask_type = ir.VectorType(ir.IntType(32), SQUARE_SIZE)
        masks = mask_type(lanes[:SQUARE_SIZE]), mask_type(lanes[SQUARE_SIZE:])
        rows = [builder.load(emit_row_address(0, row), align=1) for row in range(SQUARE_SIZE)]
        for _ in range(4):
            rows = [
                builder.shuffle_vector(rows[row], rows[half + row], mask)
                for row in range(half)
                for mask in masks
            ]
        for row, vector in enumerate(rows):
            builder.store(vector, emit_row_address(2, row), align=1)

    return numba.void(source, numba.int64, destination, numba.int64), emit


@intrinsic
def exchange_atomically(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Replace an element of an int64 array, and return its previous value. This is also a memory barrier."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_element_address(context, builder, signature.args[0], *arguments[:2])
        return builder.atomic_rmw("xchg", address, arguments[2], "seq_cst")

    return numba.int64(array, numba.int64, numba.int64), emit


@intrinsic
def get_item_bits(typing_context: Any, array: Any) -> Any:
    """Return the bit width of an array's dtype as a compile-time constant.

    A kernel that used `np.iinfo` instead would import `scipy.linalg` when it is loaded from the cache.
    """
    return numba.int64(array), lambda *_: ir.IntType(64)(array.dtype.bitwidth)


def _emit_bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def float_to_bits(typing_context: Any, value: Any) -> Any:
    """Reinterpret a float64 as an int64."""
    return numba.int64(numba.float64), _emit_bitcast


@intrinsic
def bits_to_float(typing_context: Any, bits: Any) -> Any:
    """Reinterpret an int64 as a float64."""
    return numba.float64(numba.int64), _emit_bitcast


@intrinsic
def count_trailing_zeros(typing_context: Any, value: Any) -> Any:
    """Return the index of the lowest set bit of a uint64, which must not be zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero_is_undefined = ir.IntType(1)(1)
        return builder.cttz(arguments[0], zero_is_undefined)

    return numba.uint64(numba.uint64), emit


@intrinsic
def count_set_bits(typing_context: Any, value: Any) -> Any:
    """Return the population count of an int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.int64(numba.int64), emit

"""Explicit SIMD for kernels: vectors of eight int64 or float64 lanes, which fill one cache line.

LLVM leaves short loops scalar, and adds run-time checks and remainder loops to those that it vectorizes. An
operation on one of these vectors compiles to one or a few instructions instead.

Vectors support `+ - * / & | ^ << >>`, with a vector or a scalar as the right operand. The comparisons
`< > >= !=` return a mask with one bit per lane. Only Numba-compiled code (see `jit`) can call this module's
functions, and it omits the `typing_context` argument.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, overload, register_model

from dasktree.compat.numba import NO_RUNTIME_OPTIONS, emit_element_address, emit_llvm_call, get_target_cpu

VECTOR_WIDTH = 8
_LANE_BYTES = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_LANE_INDICES = ir.Constant(ir.VectorType(_INT64, VECTOR_WIDTH), list(range(VECTOR_WIDTH)))


class _VectorType(numba.types.Type):
    """The Numba type of a vector whose lanes have `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.is_float = isinstance(dtype, numba.types.Float)
        self.llvm_type = ir.VectorType(ir.DoubleType() if self.is_float else _INT64, VECTOR_WIDTH)
        super().__init__(name=f"Vector({dtype})")


class _MaskType(numba.types.Type):
    """The Numba type of the result of a vector comparison."""

    llvm_type = ir.VectorType(ir.IntType(1), VECTOR_WIDTH)

    def __init__(self) -> None:
        super().__init__(name="VectorMask")


@register_model(_VectorType)
@register_model(_MaskType)
class _VectorDataModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType) -> Any:
    """Emit a vector with the scalar `value` in every lane. A vector or mask is returned unchanged."""
    if isinstance(value_type, _VectorType | _MaskType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = ir.Constant(vector_type.llvm_type, None)
    for lane in range(VECTOR_WIDTH):
        vector = builder.insert_element(vector, scalar, _INT32(lane))
    return vector


def _emit_vector_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a vector pointer for an intrinsic whose first two arguments are an array and a flat index."""
    array_type, index_type = signature.args[:2]
    index = context.cast(builder, arguments[1], index_type, numba.intp)
    address = emit_element_address(context, builder, array_type, arguments[0], index)
    return builder.bitcast(address, _VectorType(array_type.dtype).llvm_type.as_pointer())


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Load the eight elements that start at a flat index of a contiguous array. All must be in bounds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_address(context, builder, signature, arguments), align=_LANE_BYTES)

    return _VectorType(array.dtype)(array, index), emit


@intrinsic
def load_masked(typing_context: Any, array: Any, index: Any, mask: Any) -> Any:
    """Load the int64 lanes that are set in `mask`. The other lanes are zero, and may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_vector_address(context, builder, signature, arguments)
        llvm_type = signature.return_type.llvm_type
        operands = [address, _INT32(_LANE_BYTES), arguments[2], ir.Constant(llvm_type, None)]
        return emit_llvm_call(builder, "llvm.masked.load.v8i64.p0", llvm_type, operands)

    return _VectorType(array.dtype)(array, index, mask), emit


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a vector, or eight copies of a scalar, starting at a flat index of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _emit_broadcast(context, builder, arguments[2], value, _VectorType(array.dtype))
        builder.store(vector, _emit_vector_address(context, builder, signature, arguments), align=_LANE_BYTES)

    return numba.void(array, index, value), emit


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    vector_type = _VectorType(numba.types.unliteral(value))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(context, builder, arguments[0], value, vector_type)

    return vector_type(value), emit


@intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    """Return the int64 vector (0, 1, ..., 7)."""
    return _VectorType(numba.int64)(), lambda *_: _LANE_INDICES


@intrinsic
def convert_to_floats(typing_context: Any, vector: Any) -> Any:
    """Convert each int64 lane to the nearest float64."""
    result_type = _VectorType(numba.float64)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        triple, cpu_features = get_target_cpu(context)
        if not triple.startswith("x86") or "+avx512dq" in cpu_features:
            return builder.sitofp(*arguments, result_type.llvm_type)
        # x86 without AVX-512 would convert one lane at a time. Instead, each 32-bit half becomes the low
        # mantissa bits of a power of two (2**84 and 2**52). Subtracting those powers is exact, so only the
        # final sum is rounded, which gives the same result.
        constant = partial(ir.Constant, vector.llvm_type)
        high = builder.xor(builder.lshr(arguments[0], constant(32)), constant(0x453 << 52 | 1 << 31))
        low = builder.or_(builder.and_(arguments[0], constant(2**32 - 1)), constant(0x433 << 52))
        high, low = (builder.bitcast(half, result_type.llvm_type) for half in (high, low))
        bias = ir.Constant(result_type.llvm_type, 2.0**84 + 2.0**63 + 2.0**52)
        return builder.fadd(builder.fsub(high, bias), low)

    return result_type(vector), emit


@intrinsic
def pack_mask_bits(typing_context: Any, mask: Any) -> Any:
    """Return a uint64 whose bit i is lane i of `mask`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(VECTOR_WIDTH)), _INT64)

    return numba.uint64(mask), emit


@intrinsic
def select_lanes(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lanes like `numpy.where`. `if_true` is a vector, and `if_false` a vector or a scalar."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        false_lanes = _emit_broadcast(context, builder, arguments[2], if_false, if_true)
        return builder.select(arguments[0], arguments[1], false_lanes)

    return if_true(mask, if_true, if_false), emit


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the largest lane of a float64 vector that contains no NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        maxima = arguments[0]
        for distance in (4, 2, 1):
            partner_lanes = [lane ^ distance for lane in range(VECTOR_WIDTH)]
            permutation = ir.Constant(ir.VectorType(_INT32, VECTOR_WIDTH), partner_lanes)
            partners = builder.shuffle_vector(maxima, maxima, permutation)
            maxima = builder.select(builder.fcmp_ordered(">", maxima, partners), maxima, partners)
        return builder.extract_element(maxima, _INT32(0))

    return vector.dtype(vector), emit


def _overload_operator(
    operation: Any, emit_instruction: Callable[..., Any], returns_mask: bool = False
) -> None:
    """Implement a binary operator for vectors as `emit_instruction(builder, left_type, left, right)`."""

    @intrinsic
    def apply_operator(typing_context: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            right_vector = _emit_broadcast(context, builder, arguments[1], right, left)
            return emit_instruction(builder, left, arguments[0], right_vector)

        return (_MaskType() if returns_mask else left)(left, right), emit

    @overload(operation, jit_options={"forceinline": True, **NO_RUNTIME_OPTIONS}, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        if isinstance(left, _VectorType | _MaskType):
            return lambda left, right: apply_operator(left, right)
        return None


def _overload_arithmetic(operation: Any, integer_instruction: str, float_instruction: str = "") -> None:
    def emit_instruction(builder: Any, left_type: Any, *operands: Any) -> Any:
        instruction = float_instruction if float_instruction and left_type.is_float else integer_instruction
        return getattr(builder, instruction)(*operands)

    _overload_operator(operation, emit_instruction)


def _overload_comparison(operation: Any, symbol: str) -> None:
    def emit_instruction(builder: Any, left_type: Any, *operands: Any) -> Any:
        return (builder.fcmp_ordered if left_type.is_float else builder.icmp_signed)(symbol, *operands)

    _overload_operator(operation, emit_instruction, returns_mask=True)


_overload_arithmetic(operator.and_, "and_")
_overload_arithmetic(operator.or_, "or_")
_overload_arithmetic(operator.xor, "xor")
_overload_arithmetic(operator.lshift, "shl")
_overload_arithmetic(operator.rshift, "ashr")
_overload_arithmetic(operator.add, "add", "fadd")
_overload_arithmetic(operator.sub, "sub", "fsub")
_overload_arithmetic(operator.mul, "mul", "fmul")
_overload_arithmetic(operator.truediv, "", "fdiv")
_overload_comparison(operator.lt, "<")
_overload_comparison(operator.gt, ">")
_overload_comparison(operator.ge, ">=")
_overload_comparison(operator.ne, "!=")

"""Exponential and logarithm functions that give bit-identical results on every CPU.

The results of libm and NumPy vary with the platform and instruction set, which would make models vary too.
These functions use only basic IEEE 754 arithmetic, and LLVM can vectorize them.
"""

import math

import numpy as np

from dasktree.utils.arrays import as_read_only
from dasktree.utils.intrinsics import bits_to_float, float_to_bits
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

# Taylor coefficients for Horner's method, highest degree first: of exp(x), and of atanh(x) / x in x**2.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(degree) for degree in range(12, -1, -1))
_LOG_COEFFICIENTS = tuple(1 / degree for degree in range(23, 0, -2))
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # The float64 sqrt(0.5).
# log(2) is the sum of these two. The high part ends in zero bits, so its multiples are exact.
_LN2_HIGH = 0.693147180369123816490
_LN2_LOW = 1.90821492927058770002e-10
_LOG2_E = 1.4426950408889634
MAX_EXP_ARGUMENT = 700.0
_MIN_LOG_ARGUMENT = 1e-300
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


@helper
def exp(x: float) -> float:
    """Return e**x to within a few units in the last place, after clipping `x` to [-700, 700]."""
    x = -MAX_EXP_ARGUMENT if x < -MAX_EXP_ARGUMENT else x
    x = MAX_EXP_ARGUMENT if x > MAX_EXP_ARGUMENT else x
    # e**x = 2**exponent * e**remainder, where |remainder| <= log(2) / 2.
    exponent = np.floor(x * _LOG2_E + 0.5)
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = 0.0
    for coefficient in _EXP_COEFFICIENTS:
        series = series * remainder + coefficient
    return series * bits_to_float((np.int64(np.int32(exponent)) + _EXPONENT_BIAS) << _MANTISSA_BITS)


@helper
def decompose_log(x: float) -> tuple[int, float]:
    """Return (exponent, remainder) such that log(max(x, 1e-300)) = exponent * log(2) + remainder."""
    bits = float_to_bits(max(x, _MIN_LOG_ARGUMENT))
    # x = 2**exponent * mantissa, where sqrt(0.5) <= mantissa < sqrt(2).
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = bits_to_float(bits - (exponent << _MANTISSA_BITS))
    # log(mantissa) = 2 * atanh(ratio).
    ratio, series = (mantissa - 1.0) / (mantissa + 1.0), 0.0
    for coefficient in _LOG_COEFFICIENTS:
        series = series * (ratio * ratio) + coefficient
    return exponent, 2.0 * ratio * series


@helper
def clipped_log(x: float) -> float:
    """Return log(max(x, 1e-300))."""
    exponent, remainder = decompose_log(x)
    return exponent * _LN2_HIGH + (exponent * _LN2_LOW + remainder)


def exp_array(values: Array) -> Array:
    """Apply `exp` to each element of an array of any shape."""
    results = np.empty(values.shape)
    _fill_exp(as_read_only(values).reshape(-1), results.reshape(-1))
    return results


def clipped_log_array(values: Array) -> Array:
    """Apply `clipped_log` to each element of an array of any shape."""
    results = np.empty(values.shape)
    _fill_log(as_read_only(values).reshape(-1), results.reshape(-1))
    return results


@kernel
def _fill_exp(values: Array, results: Array) -> None:
    """Write `exp` of `values` to `results`. Both are float64 (n,)."""
    for index in range(len(values)):
        results[index] = exp(values[index])


@kernel
def _fill_log(values: Array, results: Array) -> None:
    """Write `clipped_log` of `values` to `results`. Both are float64 (n,)."""
    for index in range(len(values)):
        results[index] = clipped_log(values[index])

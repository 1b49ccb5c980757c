"""Sums of products that are truncated to integers one by one, so that the order of the rows cannot matter.

x86 CPUs without AVX-512 have no SIMD conversion from float64 to int64. However, adding 1.5 * 2**52 to an
integral float below 2**51 in magnitude puts its value in the low bits of the result, and that vectorizes.
"""

import numpy as np

from dasktree.utils.intrinsics import bits_to_float, float_to_bits
from dasktree.utils.jit import inlined, signed
from dasktree.utils.typing import Array

_CONVERSION_OFFSET = 1.5 * 2.0**52
_CONVERSION_LIMIT = 2.0**51
_MAGNITUDE_MASK = 2**63 - 1


@inlined
def find_max_magnitude(values: Array) -> float:
    """Return the largest absolute value of a float64 (n,) array, or NaN if it contains one."""
    max_bits = 0
    for index in range(len(values)):  # An integer maximum vectorizes.
        max_bits = max(max_bits, float_to_bits(values[index]) & _MAGNITUDE_MASK)
    return bits_to_float(max_bits)


@inlined
def sum_truncated_products(left: Array, right: Array, max_product: float) -> int:
    """Return the int64 sum of `trunc(left * right)`.

    left : float64 (n,), in.
    right : float64 (at least n,), in.
    max_product : an upper bound on the products' magnitudes. It affects only the speed.
    """
    total = 0
    if max_product < _CONVERSION_LIMIT:
        for index in range(len(left)):
            shifted = np.trunc(left[index] * right[index]) + _CONVERSION_OFFSET
            total += float_to_bits(shifted) - float_to_bits(_CONVERSION_OFFSET)
    else:
        for index in range(len(left)):
            total += signed(left[index] * right[index])
    return total

"""Emulating rounding to float32 or float16, for export targets that compute only in float64.

A model rounds its input to the float type that a column had in training. An export gets the same result
either by adjusting its thresholds, or by rounding with float64 arithmetic.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from dasktree.model.sort_keys import floats_to_keys, keys_to_floats
from dasktree.utils.typing import Array

_NEGATIVE_ZERO_KEY = -1
_FLOAT64_MANTISSA_BITS = 52


def widen_upper_bounds(upper_bounds: Array, float_bits: int) -> Array:
    """Return bounds for unrounded float64 input that are equivalent to `upper_bounds` for rounded input.

    Both are sort keys. Each result is the largest float64 that rounds to at most the threshold.
    """
    if float_bits == 64:
        return upper_bounds
    dtype = np.dtype(f"float{float_bits}").type
    # A bound of -0.0 excludes 0.0, which a float comparison would not. The next lower key is equivalent.
    thresholds = keys_to_floats(
        np.where(upper_bounds == _NEGATIVE_ZERO_KEY, _NEGATIVE_ZERO_KEY - 1, upper_bounds)
    )
    overflow = math.ldexp(1.0, np.finfo(dtype).maxexp)  # The value that infinity represents in rounding.
    with np.errstate(over="ignore", under="ignore"):
        nearest = thresholds.astype(dtype)
        floor = np.where(nearest > thresholds, np.nextafter(nearest, dtype(-np.inf)), nearest)
        neighbors = np.array([floor, np.nextafter(floor, dtype(np.inf))], np.float64).clip(
            -overflow, overflow
        )
        midpoint = neighbors.sum(axis=0) / 2
        widened = floats_to_keys(midpoint) - (midpoint.astype(dtype) > floor)  # A tie may round up.
    return np.where(thresholds < np.inf, widened, upper_bounds)


class RoundingConstants(NamedTuple):
    """Constants for rounding x to a narrower float, with ties to even, in float64 arithmetic."""

    min_normal: float
    """The smallest positive normal value of the narrower type."""
    shift: float
    """If |x| < `min_normal`, the rounded value is `x + shift - shift`."""
    max_finite: float
    """The largest |x| that does not round to infinity."""
    splitter: float
    """Between those limits, the rounded value is Veltkamp's `x * splitter - (x * splitter - x)`."""

    @classmethod
    def from_bits(cls, float_bits: int) -> Self:
        info = np.finfo(f"float{float_bits}")
        overflow = math.ldexp(1 - float(info.eps) / 4, info.maxexp)
        return cls(
            min_normal=float(info.smallest_normal),
            shift=math.ldexp(1.5 * float(info.smallest_subnormal), _FLOAT64_MANTISSA_BITS),
            max_finite=math.nextafter(overflow, 0),
            splitter=math.ldexp(1.0, _FLOAT64_MANTISSA_BITS - info.nmant) + 1,
        )

"""Logarithms and related functions for kernels, with the same bits on every CPU.

libm and NumPy select their implementations by CPU features. These use only IEEE 754 arithmetic, and are
accurate to a few units in the last place.
"""

import math

from dasktree.utils.exp_log import clipped_log, decompose_log
from dasktree.utils.exp_log import exp as clipped_exp
from dasktree.utils.jit import helper

_LOG2_E = 1.4426950408889634
_HALF_LOG_TWO_PI = 0.9189385332046728
_STIRLING_COEFFICIENTS = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_MIN_STIRLING_ARGUMENT = 10.0


@helper
def log(x: float) -> float:
    """Return the natural logarithm, which is -inf for zero and NaN for a negative number."""
    if 0.0 < x < math.inf:
        return clipped_log(x)
    return -math.inf if x == 0.0 else (x if x > 0.0 else math.nan)


@helper
def log2(x: float) -> float:
    """Return the binary logarithm of a positive finite number. It is exact for powers of two."""
    exponent, remainder = decompose_log(x)
    return exponent + remainder * _LOG2_E


@helper
def log1p(x: float) -> float:
    """Return log(1 + x) by Kahan's formula, in which the rounding error of 1 + x cancels."""
    rounded = 1.0 + x
    return x if rounded == 1.0 or x == math.inf else log(rounded) * (x / (rounded - 1.0))


@helper
def exp(x: float) -> float:
    """Return the exponential, which is treated as zero below -700 and as infinity above 700."""
    if abs(x) <= 700.0:
        return clipped_exp(x)
    return 0.0 if x < 0.0 else x * math.inf


@helper
def expm1(x: float) -> float:
    """Return exp(x) - 1, without cancellation for small x."""
    power = exp(x)
    if abs(x) < 1.0:
        return x if power == 1.0 else (power - 1.0) * (x / log(power))
    return power - 1.0


@helper
def lgamma(x: float) -> float:
    """Return the log-gamma function of a positive number, by Stirling's series."""
    # The series is only accurate for large x, so first apply gamma(x) = gamma(x + 1) / x.
    product = 1.0
    while 0.0 < x < _MIN_STIRLING_ARGUMENT:
        product, x = product * x, x + 1.0
    inverse, series = 1.0 / x, 0.0
    for coefficient in _STIRLING_COEFFICIENTS:
        series = series * (inverse * inverse) + coefficient
    shift = 0.0 if product == 1.0 else log(product)
    return (x - 0.5) * log(x) - x + _HALF_LOG_TWO_PI + series * inverse - shift

"""Elementwise logarithms and exponentials that, unlike NumPy's, give the same bits on every CPU.

They apply the functions of `scalar_math` to NumPy arrays and Python numbers.
"""

from functools import partial
from typing import Any

import numpy as np

# These are imported by name, because the kernel cache only detects changes in helpers that are globals.
from dasktree.engine.scalar_math import exp as _exp
from dasktree.engine.scalar_math import expm1 as _expm1
from dasktree.engine.scalar_math import lgamma as _lgamma
from dasktree.engine.scalar_math import log as _log
from dasktree.engine.scalar_math import log1p as _log1p
from dasktree.engine.scalar_math import log2 as _log2
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

_LOG, _LOG2, _LOG1P, _EXP, _EXPM1, _LGAMMA = range(6)


@kernel
def _overwrite_with_results(function_code: int, values: Array) -> None:
    """Apply the function that `function_code` selects to float64 (n,) `values`."""
    for index, value in enumerate(values):
        if function_code == _LOG:
            values[index] = _log(value)
        elif function_code == _LOG2:
            values[index] = _log2(value) if 0.0 < value < np.inf else _log(value)
        elif function_code == _LOG1P:
            values[index] = _log1p(value)
        elif function_code == _EXP:
            values[index] = _exp(value)
        elif function_code == _EXPM1:
            values[index] = _expm1(value)
        else:
            values[index] = _lgamma(value)


def _apply_function(function_code: int, values: Any) -> Any:
    """Return a float64 array of the shape of `values`, or a scalar for a scalar."""
    results = np.array(values, np.float64, order="C")
    _overwrite_with_results(function_code, results.reshape(-1))
    return results[()]


log = partial(_apply_function, _LOG)
log2 = partial(_apply_function, _LOG2)
log1p = partial(_apply_function, _LOG1P)
exp = partial(_apply_function, _EXP)
expm1 = partial(_apply_function, _EXPM1)
lgamma = partial(_apply_function, _LGAMMA)


def power(bases: Array, exponents: Array) -> Array:
    """Return `bases ** exponents` by repeated multiplication, for small non-negative integer exponents."""
    results = np.ones(np.broadcast_shapes(bases.shape, exponents.shape))
    for count in range(int(exponents.max(initial=0))):
        results *= np.where(exponents > count, bases, 1.0)
    return results

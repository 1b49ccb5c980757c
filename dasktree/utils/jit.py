"""Decorators that compile functions with Numba.

A kernel is a compiled function of arrays. It releases the GIL, allocates no memory, checks no bounds, and
writes its results to its last arguments. A helper is a compiled function that only kernels and other helpers
can call.
"""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import numba
import numpy as np

from dasktree.compat.numba import NO_RUNTIME_OPTIONS, HelperCompiler, enable_disk_cache
from dasktree.utils.compilation import track_compilation

signed: Any = np.int64
"""Casts to int64 inside a kernel."""
unsigned: Any = np.uint64
"""Casts to uint64 inside a kernel. An unsigned index avoids Numba's check for negative indices."""

# `fastmath` is off because it breaks NaN checks and makes results depend on the CPU. Numba's runtime is off
# because reference counting of array views would cost more than the short loops over those views.
_KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **NO_RUNTIME_OPTIONS}
_HELPER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": HelperCompiler, **_KERNEL_OPTIONS}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python code calls, and cache its machine code on disk."""
    dispatcher = numba.njit(**_KERNEL_OPTIONS)(function)
    enable_disk_cache(dispatcher, on_cache_miss=track_compilation)
    return dispatcher


def kernel_for[Function: Callable[..., Any]](
    dtypes: Sequence[Any], *parameter_names: str
) -> Callable[[Function], Function]:
    """Return a decorator like `kernel`, for a function whose named arrays may have any one of `dtypes`.

    Each dtype is compiled on its first use. If the environment sets DASKTREE_COMPILE_ALL_DTYPES, the first
    call compiles all of `dtypes`, which fills a cache for data that is not known yet.
    """
    if not os.environ.get("DASKTREE_COMPILE_ALL_DTYPES"):
        return kernel

    def decorate(function: Function) -> Function:
        dispatcher: Any = kernel(function)
        is_generic = [name in parameter_names for name in inspect.signature(function).parameters]

        def compile_all_dtypes(arguments: Sequence[Any]) -> None:
            argument_types = [numba.typeof(argument) for argument in arguments]
            for dtype in map(numba.from_dtype, dtypes):
                signature = tuple(
                    argument_type.copy(dtype=dtype) if varies else argument_type
                    for argument_type, varies in zip(argument_types, is_generic, strict=True)
                )
                dispatcher.compile(signature)

        def call_kernel(*arguments: Any) -> Any:
            if not dispatcher.overloads:
                compile_all_dtypes(arguments)
            return dispatcher(*arguments)

        return cast(Function, call_kernel)

    return decorate


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels and other helpers call."""
    return numba.njit(**_HELPER_OPTIONS)(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that is always inlined, because passing its arrays for every row would be slow."""
    return numba.njit(forceinline=True, **_HELPER_OPTIONS)(function)

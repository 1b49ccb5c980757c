"""Converts the Numba types of a kernel's arguments to JSON and back, for compiling it ahead of its use."""

import pkgutil
from typing import Any

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype


def encode_type(numba_type: Any) -> Any:
    """Return the JSON form of a scalar, array or tuple type. Raise TypeError for any other type."""
    match numba_type:
        case types.Array(dtype=dtype, ndim=ndim, layout=layout, mutable=mutable, aligned=aligned):
            return ["array", encode_type(dtype), ndim, layout, not mutable, aligned]
        case types.BaseNamedTuple(instance_class=tuple_class):
            class_path = f"{tuple_class.__module__}:{tuple_class.__qualname__}"
            return ["tuple", class_path, *map(encode_type, numba_type)]
        case types.BaseTuple():
            return ["tuple", "builtins:tuple", *map(encode_type, numba_type)]
        case types.Record():
            return ["record", *([name, encode_type(member)] for name, member in numba_type.members)]
        case types.Number() | types.Boolean() if not isinstance(numba_type, types.Literal):
            return as_dtype(numba_type).name
    raise TypeError(f"Cannot encode the Numba type {numba_type}.")


def decode_type(encoded: Any) -> Any:
    """Invert `encode_type`. A record's fields are assumed to have no padding."""
    match encoded:
        case ["array", dtype, ndim, layout, readonly, aligned]:
            return types.Array(decode_type(dtype), ndim, layout, readonly=readonly, aligned=aligned)
        case ["tuple", class_path, *members]:
            member_types = tuple(map(decode_type, members))
            return types.BaseTuple.from_types(member_types, pkgutil.resolve_name(class_path))
        case ["record", *fields]:
            return numba.from_dtype(np.dtype([(name, dtype) for name, dtype in fields]))
    return numba.from_dtype(np.dtype(encoded))

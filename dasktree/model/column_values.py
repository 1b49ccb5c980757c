"""Converting an Arrow array of any supported type to NumPy numbers or to hashed category strings."""

from collections.abc import Iterable
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pandas.core.arrays.arrow.extension_types  # Without it, Arrow reads Parquet periods as integers.
import pyarrow as pa
import pyarrow.compute as pc

from dasktree.model.column_types import (
    PERIOD_EXTENSION,
    UUID_EXTENSION,
    ColumnType,
    format_drop_hint,
    get_column_type,
)
from dasktree.model.string_hashing import NULL_HASH, hash_strings
from dasktree.utils.arrays import allocate_temporary, as_read_only, take_elements
from dasktree.utils.typing import Array

_MICROSECONDS_PER_UNIT = {"day": 86_400_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
_UUID_BYTES = 16
_UUID_HYPHEN_POSITIONS = [8, 12, 16, 20]


class NumericValues(NamedTuple):
    """A column's values as numbers. Temporal values are in microseconds."""

    values: Array
    """Floats, with NaN for missing values; or int64 or uint64, with 0 for missing values."""
    is_missing: Array | None = None
    """The null mask of integer values. It is None for floats, and if there are no nulls."""

    @property
    def non_missing_values(self) -> Array:
        """The values without those in `is_missing`. NaN is not removed."""
        return self.values if self.is_missing is None else self.values[~self.is_missing]


class CategoricalValues(NamedTuple):
    """A column's values as strings and their hashes, optionally dictionary-encoded."""

    strings: pa.Array
    """The dictionary, or one string per row if `codes` is None. It may contain duplicates and nulls."""
    hashes: Array
    """The uint64 hash of each string. With `codes`, it has a final NULL_HASH for null rows."""
    codes: Array | None
    """Each row's int32 index into `hashes`."""

    def expand_to_rows(self, values_by_hash: Array) -> Array:
        """Convert an array that is parallel to `hashes` to one with an entry for each row."""
        return values_by_hash if self.codes is None else take_elements(values_by_hash, self.codes)


class ColumnValues:
    """One column of one batch of rows. Its numeric and categorical forms are computed once, on first use."""

    def __init__(self, array: pa.Array, name: str) -> None:
        array = _unwrap_extension(array) if isinstance(array, pa.ExtensionArray) else array
        self.name, self.column_type = name, get_column_type(array.type, name)
        is_encoded = self.column_type is ColumnType.CATEGORICAL_CODE
        if is_encoded and array.type.ordered and _is_sorted(array.dictionary):
            array = decode_dictionary(array)  # The declared order adds nothing to that of the values.
            self.column_type = get_column_type(array.type, name)
        self.array = array
        self._numeric: NumericValues | None = None
        self._categorical: CategoricalValues | None = None

    @property
    def numeric(self) -> NumericValues:
        """The values of a numeric, boolean or temporal column as numbers."""
        if self._numeric is None:
            self._numeric = _to_numeric(decode_dictionary(self.array), self.name)
        return self._numeric

    @property
    def categorical(self) -> CategoricalValues:
        """The values of a column of any type as canonical strings and their hashes."""
        if self._categorical is None:
            self._categorical = _to_categorical(self.array, self.column_type, self.name)
        return self._categorical

    @property
    def category_order(self) -> tuple[str, ...] | None:
        """The categories of an ordered categorical, including unused ones. None for any other type."""
        if not getattr(self.array.type, "ordered", False):
            return None
        return tuple(to_strings(self.array.dictionary, self.name).drop_null().to_pylist())


def _unwrap_extension(array: pa.ExtensionArray) -> pa.Array:
    """Return a period's start time, a UUID's canonical string, or any other extension type's storage."""
    if array.type.extension_name == PERIOD_EXTENSION:
        return pa.array(pd.PeriodDtype(array.type.freq).__from_arrow__(array).to_timestamp())
    if array.type.extension_name != UUID_EXTENSION:
        return array.storage
    data = array.storage.buffers()[1][_UUID_BYTES * array.offset : _UUID_BYTES * (array.offset + len(array))]
    hex_digits = np.frombuffer(data.hex().lower(), np.uint8).reshape(-1, 2 * _UUID_BYTES)
    characters = np.insert(hex_digits, _UUID_HYPHEN_POSITIONS, ord("-"), axis=1)
    strings = pa.array(characters.view("S36").ravel(), pa.binary()).cast(pa.string())
    return pc.if_else(array.is_valid(), strings, None)


def decode_dictionary(array: pa.Array) -> pa.Array:
    """Return `array` without dictionary encoding."""
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def is_all_missing(array: pa.Array) -> bool:
    """Return whether every value is null or NaN. Writers give such a column an arbitrary type."""
    if array.null_count == len(array):
        return True
    if not pa.types.is_floating(array.type) or (array[0].is_valid and not np.isnan(array[0].as_py())):
        return False
    return pc.all(pc.is_null(array, nan_is_null=True)).as_py()


def _is_sorted(array: pa.Array) -> bool:
    return bool(np.all(np.diff(pc.sort_indices(array).to_numpy()) == 1))


def merge_category_orders(orders: Iterable[tuple[Any, ...]], column_name: str) -> list[Any]:
    """Return all categories in an order that is consistent with each of `orders`, or raise ValueError."""
    sorter: TopologicalSorter[Any] = TopologicalSorter()
    for order in sorted(orders):
        for category in order:
            sorter.add(category)
        for earlier, later in pairwise(order):
            sorter.add(later, earlier)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        first, second = error.args[1][:2]
        raise ValueError(
            f"Column {column_name!r} is an ordered categorical whose partitions disagree on whether "
            f"{first!r} comes before {second!r}. Use the same order in all of them, or ignore the order with "
            f"Dataset(..., categorical=[{column_name!r}])."
        ) from None


def _to_numeric(array: pa.Array, column_name: str) -> NumericValues:
    arrow_type = array.type
    if pa.types.is_float32(arrow_type) or pa.types.is_float64(arrow_type):
        return NumericValues(array.to_numpy(zero_copy_only=False))
    if pa.types.is_temporal(arrow_type):
        storage_type = pa.int64() if arrow_type.bit_width == 64 else pa.int32()
        ticks, is_missing = _to_numeric(array.view(storage_type), column_name)
        return NumericValues(_convert_to_microseconds(ticks, arrow_type, column_name), is_missing)
    if pa.types.is_decimal(arrow_type):
        if not arrow_type.scale:
            for integer_type in (pa.int64(), pa.uint64()):
                with suppress(pa.ArrowInvalid):
                    return _to_numeric(array.cast(integer_type), column_name)
        # Parsing a string rounds correctly, whereas Arrow's direct cast can miss the nearest float.
        return _to_numeric(array.cast(pa.string()).cast(pa.float64()), column_name)
    if not pa.types.is_integer(arrow_type):
        return _to_numeric(array.cast(pa.float64(), safe=False), column_name)
    is_missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    values = (array if is_missing is None else array.fill_null(0)).to_numpy()
    if values.itemsize < 8:
        narrow_values, values = values, allocate_temporary(len(values), np.int64)
        values[:] = narrow_values
    elif values.dtype == np.uint64 and values.max(initial=0) < 2**63:
        values = values.view(np.int64)
    return NumericValues(values, is_missing)


def _convert_to_microseconds(ticks: Array, arrow_type: pa.DataType, column_name: str) -> Array:
    """Convert the int64 storage of a temporal Arrow type to microseconds."""
    unit = getattr(arrow_type, "unit", "day" if pa.types.is_date32(arrow_type) else "ms")
    if unit == "us":
        return ticks
    microseconds = allocate_temporary(len(ticks), np.int64)
    if unit == "ns":
        return np.floor_divide(ticks, 1000, out=microseconds)
    if max(int(ticks.max(initial=0)), -int(ticks.min(initial=0))) * _MICROSECONDS_PER_UNIT[unit] >= 2**63:
        raise ValueError(
            f"Column {column_name!r} has a time over 290,000 years from 1970, which overflows int64 "
            f"microseconds. {format_drop_hint(column_name)}"
        )
    return np.multiply(ticks, _MICROSECONDS_PER_UNIT[unit], out=microseconds)


def to_microsecond_array(values: ColumnValues, zone: str | None) -> pa.Array:
    """Return temporal values as an Arrow array in microseconds. Zone-aware timestamps get the zone `zone`."""
    value_type = get_column_type(decode_dictionary(values.array[:0]).type, values.name)
    naive_types = {
        ColumnType.TIME: pa.time64("us"),
        ColumnType.DURATION: pa.duration("us"),
        ColumnType.TIMESTAMP: pa.timestamp("us"),
    }
    microseconds, is_missing = values.numeric
    return pa.array(microseconds, mask=is_missing).view(naive_types.get(value_type, pa.timestamp("us", zone)))


def _to_categorical(array: pa.Array, column_type: ColumnType, column_name: str) -> CategoricalValues:
    if pa.types.is_dictionary(array.type) and len(array.dictionary) > 2 * len(array):
        # This is a batch of a high-cardinality column. Convert only the categories that it uses.
        array = decode_dictionary(array)
    if column_type is not ColumnType.STRING and not pa.types.is_dictionary(array.type):
        array = (array.cast(pa.float64()) if array.type == pa.float16() else array).dictionary_encode()
    if not pa.types.is_dictionary(array.type):
        strings, hashes = to_strings(array, column_name), allocate_temporary(len(array), np.uint64)
        hash_strings(strings, hashes)
        return CategoricalValues(strings, hashes, None)
    strings = to_strings(array.dictionary, column_name)
    hashes = np.full(len(strings) + 1, NULL_HASH, np.uint64)
    hash_strings(strings, hashes)
    codes = array.indices if array.indices.type == pa.int32() else array.indices.cast(pa.int32())
    codes = codes.fill_null(len(strings)) if codes.null_count else codes
    return CategoricalValues(strings, hashes, as_read_only(codes.to_numpy()))


def to_strings(array: pa.Array, column_name: str) -> pa.Array:
    """Return each value's canonical string, which is independent of its type: 7 and 7.0 are both "7"."""
    string_type = pa.large_string()
    if array.type in (string_type, pa.string()):
        return array
    if isinstance(array, pa.ExtensionArray):
        return to_strings(_unwrap_extension(array), column_name)
    if pa.types.is_decimal(array.type) and array.type.scale:
        array = pa.array(ColumnValues(array, column_name).numeric.values)
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float64())
        array = pc.if_else(pc.is_nan(array), None, array)
        is_integer = pc.and_(pc.equal(array, pc.floor(array)), pc.less(pc.abs(array), 2.0**63))
        integers = pc.if_else(is_integer, array, None).cast(pa.int64())
        return pc.coalesce(integers.cast(string_type), array.cast(string_type))
    if pa.types.is_temporal(array.type):
        array = to_microsecond_array(ColumnValues(array, column_name), "UTC")
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    try:
        return array.cast(string_type)
    except pa.ArrowInvalid:
        raise ValueError(
            f"Column {column_name!r} holds bytes that are not UTF-8 text. {format_drop_hint(column_name)}"
        ) from None

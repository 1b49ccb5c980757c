"""Dictionary encoding for columns of small non-negative integers, such as indicators and counts.

The scan counts such a column's codes instead of sorting its values, and binning searches the bin edges once
for each dictionary entry instead of once for each row. Neither result depends on whether this is used.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasktree.model.column_values import ColumnValues
from dasktree.utils.typing import Array

_SMALL_INTEGERS = frozenset(range(32))  # Counting takes one vectorized comparison of all rows for each.
_MIN_ROWS = 2**12  # Fewer rows do not amortize the additional calls.
_PROBE_ROWS = 2**10


class SmallIntegers(NamedTuple):
    """One column of one batch, in which each row's value is also its index in `dictionary`."""

    codes: pa.Array
    """uint8, without nulls."""
    dictionary: ColumnValues
    """The integers from 0 to the largest code, in the column's type."""

    def count_codes(self) -> Array:
        """Return the row count of each dictionary entry."""
        codes = self.codes.to_numpy()
        return np.array([np.count_nonzero(codes == code) for code in range(len(self.dictionary.array))])

    def expand_to_rows(self, values_by_code: Array) -> Array:
        """Convert an array that is parallel to `dictionary` to a read-only one with an entry for each row."""
        return pc.take(pa.array(values_by_code), self.codes, boundscheck=False).to_numpy()


def encode_small_integers(values: ColumnValues) -> SmallIntegers | None:
    """Return the encoded column, or None if it is short, or has a null or any other value.

    Booleans and floats qualify too.
    """
    array = values.array
    if len(array) < _MIN_ROWS or array.null_count or not values.column_type.is_numeric:
        return None
    if pa.types.is_decimal(array.type) or array[0].as_py() not in _SMALL_INTEGERS:
        return None
    # A cast fails only after it has converted every row, so a few rows are tried first.
    for rows in (array[:_PROBE_ROWS], array):
        try:
            codes = rows.cast(pa.uint8())
        except pa.ArrowException:
            return None
        if (max_code := int(codes.to_numpy().max())) not in _SMALL_INTEGERS:
            return None
    dictionary = pa.array(np.arange(max_code + 1, dtype=np.uint8)).cast(array.type)
    return SmallIntegers(codes, ColumnValues(dictionary, values.name))

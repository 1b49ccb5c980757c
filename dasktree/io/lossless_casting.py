"""Type inference for string columns that `keep=` copies to the output, where no value may change."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

LOSSLESS_TYPES = (pa.int64(), pa.float64(), pa.bool_(), pa.date32(), pa.timestamp("s"))
"""The candidate types, in order of preference."""


def is_lossless(strings: pa.Array, arrow_type: pa.DataType) -> bool:
    """Return whether casting `strings` to `arrow_type` and back gives the same strings."""
    with suppress(pa.ArrowInvalid):
        round_tripped = strings.cast(arrow_type).cast(strings.type)
        if arrow_type == pa.bool_():
            strings = pc.ascii_lower(strings)
        elif arrow_type == pa.float64():  # Arrow formats 2.0 as "2".
            round_tripped = pc.replace_substring_regex(round_tripped, r"^(-?\d+)$", r"\1.0")
        return pc.all(pc.equal(round_tripped, strings), min_count=0).as_py()
    return False


def cast_losslessly(strings: pa.Array) -> pa.Array:
    """Return `strings` cast to the first lossless type, or unchanged if there is none."""
    for arrow_type in LOSSLESS_TYPES:
        if is_lossless(strings, arrow_type):
            return strings.cast(arrow_type)
    return strings

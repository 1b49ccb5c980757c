"""How a column was stored in the training data, so that every source and export reads it the same way."""

import re
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Self

NULL_MARKERS = (
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A",
    "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
)  # fmt: skip
"""CSV fields that are null in a column of any type. They are the defaults of `pandas.read_csv`."""
NON_STRING_NULL_MARKERS = (*NULL_MARKERS, "\\N", "?", "-")
"""CSV fields that are null in a column of numbers, booleans or times."""
SPACE_CHARACTERS = " \u00a0\u1680" + "".join(map(chr, range(0x2000, 0x200B))) + "\u202f\u205f\u3000"
"""Unicode's space separators, which are stripped from CSV fields."""


@dataclass(frozen=True)
class ColumnFormat:
    """The conversions that apply to a column's values before they are compared with a threshold or category.

    The default converts nothing. The field names are also the JSON keys in model files.
    """

    float_bits: int = 64
    """32 or 16 if all training values had that float type. Wider values are rounded to it."""
    is_int96: bool = False
    """Whether the timestamps were Parquet INT96, which Arrow reads as naive UTC and Spark as instants."""
    is_duration: bool = False
    """Whether the categories are durations, whose strings are counts of microseconds."""
    is_csv: bool = False
    """Whether the values were parsed from CSV. Strings are then stripped of spaces and normalized to NFC."""
    null_values: tuple[str, ...] = ()
    """Strings that are null after that normalization. A numeric one also matches that number."""
    decimal_separator: str = "."
    thousands_separator: str = ""
    unit: str = ""
    """A currency or percent sign that is removed from numbers. It does not scale them."""
    date_format: str | None = None
    """The `strptime` format of timestamps. None means ISO 8601."""

    @cached_property
    def null_numbers(self) -> tuple[float, ...]:
        """The `null_values` that denote numbers, as floats."""
        return tuple(float(value) for value in self.null_values if re.fullmatch(r"-?\d+(\.\d+)?", value))

    @property
    def converts_numbers(self) -> bool:
        """Whether the format can change a value that is already a number."""
        return self.float_bits < 64 or bool(self.null_numbers)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        defaults = asdict(type(self)())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Validate and convert the result of `to_json`. Raises TypeError or ValueError."""
        values = dict(content)
        null_values = values.pop("null_values", [])
        if not (isinstance(null_values, list) and all(isinstance(value, str) for value in null_values)):
            raise TypeError(f"a column's null_values must be a list of strings, got {null_values!r}")
        field_types = {field.name: field.type for field in fields(cls)}
        for name, value in values.items():
            if name not in field_types or not isinstance(value, field_types[name]):  # type: ignore[arg-type]
                raise TypeError(f"a column's format has the invalid entry {name}={value!r}")
        column_format = cls(**values, null_values=tuple(null_values))
        if column_format.float_bits not in (16, 32, 64):
            raise ValueError(f"a column's float_bits must be 16, 32 or 64, got {column_format.float_bits}")
        if len(column_format.decimal_separator) != 1 or len(column_format.thousands_separator) > 1:
            raise ValueError("a column's decimal and thousands separators must be single characters")
        return column_format

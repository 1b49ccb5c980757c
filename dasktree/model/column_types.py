"""The logical column types that trees distinguish, and the mapping from Arrow types to them."""

from enum import StrEnum

import pyarrow as pa


class ColumnType(StrEnum):
    """The logical type of a column. The string values are part of the model file format."""

    NUMBER = "number"
    """Values that a float64 represents."""
    INTEGER = "integer"
    """Integers. A fitted model uses this type only if a float64 cannot represent the values exactly."""
    UNSIGNED = "unsigned"
    """Integers that exceed the range of int64."""
    BOOLEAN = "boolean"
    TIMESTAMP = "timestamp"
    """Dates, and timestamps without a time zone. All temporal types are stored in microseconds."""
    TIMESTAMP_TZ = "instant"
    """Timestamps with a time zone, stored in UTC."""
    TIME = "time"
    DURATION = "duration"
    STRING = "text"
    """Unordered categories whose values are strings."""
    CATEGORICAL_CODE = "code"
    """Unordered categories whose values are numbers, booleans or times."""
    ORDINAL = "ordinal"
    """Ordered categories, which are split by a threshold."""

    @property
    def is_categorical(self) -> bool:
        """Whether the values are unordered, so that a split tests membership in a set of categories."""
        return self in (ColumnType.STRING, ColumnType.CATEGORICAL_CODE)

    @property
    def has_categories(self) -> bool:
        """Whether a column of this type has a list of categories, ordered or not."""
        return self.is_categorical or self is ColumnType.ORDINAL

    @property
    def is_numeric(self) -> bool:
        return self in (ColumnType.NUMBER, ColumnType.INTEGER, ColumnType.UNSIGNED, ColumnType.BOOLEAN)

    @property
    def is_float(self) -> bool:
        """Whether the column's sort keys encode float64 values."""
        return self in (ColumnType.NUMBER, ColumnType.BOOLEAN)

    @property
    def is_timestamp(self) -> bool:
        return self in (ColumnType.TIMESTAMP, ColumnType.TIMESTAMP_TZ)

    @property
    def plural_name(self) -> str:
        """A description of the values for messages, such as "numbers"."""
        return _IRREGULAR_PLURAL_NAMES.get(self, f"{self}s")


_IRREGULAR_PLURAL_NAMES = {
    ColumnType.UNSIGNED: "unsigned integers",
    ColumnType.STRING: "strings",
    ColumnType.CATEGORICAL_CODE: "categorical codes",
    ColumnType.ORDINAL: "ordered categories",
    ColumnType.TIMESTAMP: "timestamps without a time zone",
    ColumnType.TIMESTAMP_TZ: "timestamps with a time zone",
    ColumnType.TIME: "times of day",
}
_ARROW_TYPE_PREDICATES = (
    (ColumnType.NUMBER, (pa.types.is_floating, pa.types.is_null)),
    (ColumnType.INTEGER, (pa.types.is_integer,)),
    (ColumnType.STRING, (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)),
    (ColumnType.STRING, (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view)),
    (ColumnType.STRING, (pa.types.is_fixed_size_binary,)),
    (ColumnType.BOOLEAN, (pa.types.is_boolean,)),
    (ColumnType.TIMESTAMP, (pa.types.is_timestamp, pa.types.is_date)),
    (ColumnType.TIME, (pa.types.is_time,)),
    (ColumnType.DURATION, (pa.types.is_duration,)),
)
PERIOD_EXTENSION = "pandas.period"
UUID_EXTENSION = "arrow.uuid"
_EXTENSION_COLUMN_TYPES = {PERIOD_EXTENSION: ColumnType.TIMESTAMP, UUID_EXTENSION: ColumnType.STRING}


def get_column_type(arrow_type: pa.DataType, column_name: str) -> ColumnType:
    """Return the logical type of `arrow_type`, or raise TypeError if trees cannot split on it."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        column_type = _EXTENSION_COLUMN_TYPES.get(arrow_type.extension_name)
        return column_type or get_column_type(arrow_type.storage_type, column_name)
    if pa.types.is_dictionary(arrow_type):
        has_strings = get_column_type(arrow_type.value_type, column_name) is ColumnType.STRING
        return ColumnType.STRING if has_strings else ColumnType.CATEGORICAL_CODE
    if pa.types.is_decimal(arrow_type):  # Data warehouses export integers as decimals with scale 0.
        return ColumnType.NUMBER if arrow_type.scale else ColumnType.INTEGER
    for column_type, predicates in _ARROW_TYPE_PREDICATES:
        for predicate in predicates:
            if predicate(arrow_type):
                has_time_zone = column_type is ColumnType.TIMESTAMP and getattr(arrow_type, "tz", None)
                return ColumnType.TIMESTAMP_TZ if has_time_zone else column_type
    raise TypeError(
        f"Column {column_name!r} has type {arrow_type}, which a tree cannot split. "
        f"{format_drop_hint(column_name)}"
    )


def format_drop_hint(column_name: str) -> str:
    """Return a sentence for an error message that tells the user how to exclude a column."""
    return f"Exclude it with Dataset(..., drop=[{column_name!r}]), or with --drop on the command line."

"""The inputs of an ONNX graph, and the nodes that convert them to a float64 matrix of the features.

A model that was fitted on an array of numbers has a single input "X". Any other model has one input of shape
(n_rows, 1) per column: floats for numbers and numeric categories, strings for other categories, and int64
microseconds for times. A missing value is NaN, a designated string, or the minimum int64 (NumPy's NaT).
A model with an offset (a base margin) takes that as a further input.

The matrix holds a number unchanged, a time in microseconds, a category as its index, and NaN if missing.
Several features can have the same input, their `source_name`, as a timestamp and its hour do.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dasktree.export.binary_trees import EXACT_INTEGER_LIMIT, make_export_error
from dasktree.export.onnx_graph import DOUBLE, FORMAT_NAME, GraphBuilder, Tensor
from dasktree.model.category_strings import map_decomposed_categories, map_python_spellings
from dasktree.model.column_types import ColumnType
from dasktree.model.column_values import ColumnValues, to_strings
from dasktree.model.ensemble import Ensemble
from dasktree.model.schema import Column, TimePart
from dasktree.model.sort_keys import MISSING_KEY
from dasktree.utils.typing import Array

_MATRIX_INPUT_NAME = "X"
_MICROSECONDS_PER_HOUR = 3_600_000_000
_MICROSECONDS_PER_DAY = 24 * _MICROSECONDS_PER_HOUR
_DAYS_PER_GREGORIAN_CYCLE = 146_097  # The calendar repeats every 400 years.
_TIME_PART_CYCLES = {
    "hour": (_MICROSECONDS_PER_HOUR, 24),
    "weekday": (_MICROSECONDS_PER_DAY, 7),
    "month": (_MICROSECONDS_PER_DAY, _DAYS_PER_GREGORIAN_CYCLE),
}
"""For each part of a timestamp, a time step within which it is constant, and its period in such steps."""


class InputOptions(NamedTuple):
    """The settings that determine a graph's inputs."""

    has_feature_names: bool
    """Whether the model was fitted on named columns, which always get one input each."""
    dtype: Any
    """The NumPy scalar type of the numeric inputs."""
    null_strings: tuple[str, ...]
    """The strings that stand for a missing value in string inputs. The first is recorded in the metadata."""


def build_input_graph(model: Ensemble, options: InputOptions) -> tuple[GraphBuilder, Tensor, Tensor | None]:
    """Return a new graph, its (n_rows, n_features) matrix, and its offset input if there is one."""
    _check_columns(model, options.null_strings)
    input_types = {column.source_name: _get_input_type(column, options.dtype) for column in model.columns}
    is_all_numeric = all(dtype is options.dtype for dtype in input_types.values())
    if options.has_feature_names or model.offset or not is_all_numeric:
        if model.offset:
            input_types[model.offset] = options.dtype
        if "" in input_types:
            raise make_export_error(FORMAT_NAME, "a column has an empty name, which is invalid for an input")
        graph = GraphBuilder(input_types)
        inputs = {name: graph.add_input(name, dtype, n_columns=1) for name, dtype in input_types.items()}
        for name, dtype in input_types.items():
            if dtype is options.dtype:
                inputs[name] = graph.add_node("Cast", inputs[name], to=DOUBLE)
    else:
        graph = GraphBuilder([_MATRIX_INPUT_NAME])
        matrix_input = graph.add_input(_MATRIX_INPUT_NAME, options.dtype, len(input_types))
        matrix = graph.add_node("Cast", matrix_input, to=DOUBLE)
        if not any(column.type.has_categories or column.format.null_numbers for column in model.columns):
            return graph, matrix, None
        inputs = {
            name: graph.add_node("Gather", matrix, [index], axis=1) for index, name in enumerate(input_types)
        }
    features = [
        _convert_column(graph, column, inputs[column.source_name], options.null_strings)
        for column in model.columns
    ]
    return graph, graph.add_node("Concat", *features, axis=1), inputs[model.offset] if model.offset else None


def _check_columns(model: Ensemble, null_strings: tuple[str, ...]) -> None:
    """Raise ValueError if the graph could not compute a feature that the model uses."""
    for column in model.used_columns:
        if column.time_part and column.time_part.zone not in (None, "UTC"):
            reason = f"{column.name!r} depends on the rules of the time zone {column.time_part.zone}"
            raise make_export_error(FORMAT_NAME, reason)
        conflicts = set(null_strings).intersection(column.categories)
        if conflicts and _parse_numeric_categories(column) is None:
            raise ValueError(
                f"{min(conflicts)!r} cannot stand for a null, because it is a category of {column.name!r}. "
                "Pass another string as to_onnx(null=...), and replace the nulls in the inputs with it."
            )


def _get_input_type(column: Column, float_type: Any) -> Any:
    """Return the type of the input from which `column` is computed. `object` denotes strings."""
    if column.time_part:
        return np.int64
    if column.type.is_numeric or _parse_numeric_categories(column) is not None:
        return float_type
    return object if column.type.has_categories else np.int64


def _parse_numeric_categories(column: Column) -> Array | None:
    """Return the categories as float64 if they are all numbers that it represents exactly, or else None."""
    if column.type is not ColumnType.CATEGORICAL_CODE:  # The type of categoricals that are not strings.
        return None
    try:
        numbers = np.array([float(category) for category in column.categories])
    except ValueError:
        return None
    round_trips = tuple(to_strings(pa.array(numbers), column.name).to_pylist()) == column.categories
    return numbers if round_trips and np.all(np.abs(numbers) < EXACT_INTEGER_LIMIT) else None


def _convert_column(
    graph: GraphBuilder, column: Column, values: Tensor, null_strings: tuple[str, ...]
) -> Tensor:
    """Convert an input's `values` to one float64 column of the matrix."""
    op = graph.add_node
    if _get_input_type(column, float) is float:
        for null_number in column.format.null_numbers:  # Markers for null, such as -999.
            values = op("Where", op("Equal", values, null_number), np.nan, values)
    if column.type.has_categories:
        return _encode_categories(graph, column, values, null_strings)
    if column.type.is_numeric and not column.time_part:
        return values
    integers = _extract_time_part(graph, column.time_part, values) if column.time_part else values
    # MISSING_KEY is the minimum int64, which is also NaT.
    return op("Where", op("Equal", values, MISSING_KEY), np.nan, op("Cast", integers, to=DOUBLE))


def _encode_categories(
    graph: GraphBuilder, column: Column, values: Tensor, null_strings: tuple[str, ...]
) -> Tensor:
    """Map `values` to category indices. An unseen one gets the next index, or NaN in an ordinal column."""
    n_categories = len(column.categories)
    numeric_categories = _parse_numeric_categories(column)
    if numeric_categories is not None:
        keys, indices = np.append(numeric_categories, np.nan), np.append(np.arange(n_categories), np.nan)
        if column.format.float_bits < 64:
            values = graph.round_floats(values, column.format.float_bits)
    else:
        if column.format.is_csv:
            values = graph.trim_spaces(values)
            null_strings = (*(null.strip(" ") for null in null_strings), *column.format.null_values)
        index_by_string = {category: float(index) for index, category in enumerate(column.categories)}
        # Accept decomposed Unicode too, and Python's spellings, since onnxruntime applies `str` to objects.
        aliases = map_decomposed_categories(column) | map_python_spellings(column)
        index_by_alias = {alias: index_by_string[category] for alias, category in aliases.items()}
        mapping = index_by_alias | index_by_string | dict.fromkeys(null_strings, np.nan)
        keys, indices = np.array(list(mapping), object), np.array(list(mapping.values()))
    default = np.array([n_categories if column.type.is_categorical else np.nan], float)
    return graph.add_node(
        "LabelEncoder", values, keys_tensor=keys, values_tensor=indices, default_tensor=default
    )


def _extract_time_part(graph: GraphBuilder, time_part: TimePart, microseconds: Tensor) -> Tensor:
    """Return the hour, weekday or month in UTC, from a lookup table that covers one period."""
    op = graph.add_node
    step, n_steps = _TIME_PART_CYCLES[time_part.part]
    timestamps = ColumnValues(pa.array(step * np.arange(n_steps), pa.timestamp("us")), time_part.source_name)
    lookup_table = time_part._replace(zone=None).extract_values(timestamps).numeric.values.astype(np.uint8)
    return op("Gather", lookup_table, op("Div", op("Mod", microseconds, step * n_steps), step))

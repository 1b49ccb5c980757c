"""A builder that assembles an ONNX graph one operator at a time."""

from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dasktree.model.float_rounding import RoundingConstants

FORMAT_NAME = "ONNX"
INT64, DOUBLE = onnx.TensorProto.INT64, onnx.TensorProto.DOUBLE
Tensor = str
"""The name of a graph input or of an operator's output."""

_ML_DOMAIN = "ai.onnx.ml"
_ML_OPERATORS = ("TreeEnsemble", "LabelEncoder")
_OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid(_ML_DOMAIN, 5)]


class GraphBuilder:
    """Appends inputs, nodes and outputs to `model`. Generated names never collide with `input_names`."""

    def __init__(self, input_names: Iterable[str]) -> None:
        self.model = helper.make_model_gen_version(
            helper.make_graph([], "dasktree", [], []), opset_imports=_OPSETS, producer_name="dasktree"
        )
        self._graph, self._input_names = self.model.graph, set(input_names)
        self._unused_names = (f"t{index}" for index in count() if f"t{index}" not in self._input_names)

    def add_input(self, name: str, dtype: Any, n_columns: int) -> Tensor:
        """Declare an input of shape (n_rows, n_columns)."""
        self._graph.input.append(_make_value_info(name, dtype, [n_columns]))
        return name

    def add_output(self, name: str, tensor: Tensor, dtype: Any, n_columns: int | None = None) -> None:
        """Declare an output of shape (n_rows, n_columns), or (n_rows,) if `n_columns` is None.

        If an input already has `name`, underscores are appended to it.
        """
        while name in self._input_names:
            name += "_"
        self._graph.node.add(op_type="Identity", input=[tensor], output=[name])
        self._graph.output.append(_make_value_info(name, dtype, [] if n_columns is None else [n_columns]))

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add an operator and return its output. An operand that is not a string becomes a constant."""
        inputs = [
            operand if isinstance(operand, Tensor) else self._add_constant(operand) for operand in operands
        ]
        output = next(self._unused_names)
        domain = _ML_DOMAIN if operator in _ML_OPERATORS else ""
        node = self._graph.node.add(op_type=operator, domain=domain, input=inputs, output=[output])
        for name, value in attributes.items():
            if isinstance(value, list):
                # Lists always hold integers. `make_attribute` is slow because it inspects every element.
                node.attribute.add(name=name, type=onnx.AttributeProto.INTS, ints=value)
            else:
                value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(name, value))
        return output

    def _add_constant(self, value: Any) -> Tensor:
        name = next(self._unused_names)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def fill_nan(self, numbers: Tensor, fill_value: float) -> Tensor:
        """Replace NaN with `fill_value`."""
        return self.add_node("Where", self.add_node("IsNaN", numbers), fill_value, numbers)

    def round_floats(self, numbers: Tensor, float_bits: int) -> Tensor:
        """Round float64 values to the nearest float of `float_bits` bits, keeping the type float64.

        This uses arithmetic instead of casts, because onnxruntime rounds twice when it casts to float16.
        """
        op, constants = self.add_node, RoundingConstants.from_bits(float_bits)
        magnitudes = op("Abs", numbers)
        scaled = op("Mul", numbers, constants.splitter)
        normal = op("Sub", scaled, op("Sub", scaled, numbers))  # Veltkamp splitting keeps the leading bits.
        # Adding a much larger number and subtracting it again rounds to a fixed spacing.
        subnormal = op("Sub", op("Add", numbers, constants.shift), constants.shift)
        finite = op("Where", op("Less", magnitudes, constants.min_normal), subnormal, normal)
        return op(
            "Where", op("Greater", magnitudes, constants.max_finite), op("Mul", numbers, np.inf), finite
        )

    def trim_spaces(self, strings: Tensor) -> Tensor:
        """Remove leading and trailing spaces from a string tensor of shape (n_rows, 1)."""
        op = self.add_node
        # ONNX has no trim operator, but splitting a string into a single piece trims it.
        pieces = op("StringSplit", strings, maxsplit=0)
        self._graph.node[-1].output.append(next(self._unused_names))  # A required output: the piece counts.
        # If all rows are blank there are no pieces at all, so append an empty string before taking the first.
        padding = op("Expand", np.array("", object), op("Shape", op("Unsqueeze", strings, [2])))
        return op("Gather", op("Concat", pieces, padding, axis=2), 0, axis=2)

    def sum_in_order(self, terms: Tensor) -> Tensor:
        """Sum the last axis from left to right, which ReduceSum does not guarantee.

        The result is then rounded as in prediction, so a row on a decision boundary takes the same branch.
        """
        return self.add_node("Gather", self.add_node("CumSum", terms, -1), -1, axis=-1)


def _make_value_info(name: str, dtype: Any, row_shape: list[int]) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, [None, *row_shape])

"""Leaf models as flat arrays, and the helpers that evaluate them for a row inside kernels.

`node_types` defines the leaf models: linear functions, lookup tables and MARS splines.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dasktree.model.node_types import (
    CATEGORY_INDICATOR,
    FACTOR_DTYPE,
    RIGHT_HINGE,
    LeafModel,
    LinearLeaf,
    LookupTableLeaf,
    SplineLeaf,
)
from dasktree.model.predictors.compiled_tests import (
    CompiledTests,
    RowKeys,
    SplitTest,
    apply_univariate_test,
    compile_tests,
    evaluate_linear_functions,
    get_key,
    key_to_number,
    wrap_functions,
)
from dasktree.utils.exp_log import exp
from dasktree.utils.jit import inlined
from dasktree.utils.typing import Array

_CONSTANT, _LINEAR, _LOOKUP_TABLE, _SPLINE = range(4)
_LEAF_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("start", np.int64),  # The index of the leaf's first test, or of a spline's first factor.
        ("first_value", np.int64),  # The row of `values` where a lookup table or a spline's weights start.
        ("size", np.int64),  # A lookup table's second axis length (0 if none), or a spline's factor count.
        ("min_output", np.float64),  # The clipping range of a linear leaf.
        ("max_output", np.float64),
    ]
)


class CompiledLeaves(NamedTuple):
    """The constant values and leaf models of a list of nodes."""

    tests: CompiledTests
    """The functions of linear leaves and the axes of lookup tables."""
    records: Array
    """One _LEAF_DTYPE record per node."""
    values: Array
    """Shape (n, n_outputs). Each node's constant, followed by all table entries and spline coefficients."""
    factors: Array
    """The FACTOR_DTYPE records of all splines."""

    @property
    def features(self) -> Array:
        """The features that the leaf models read, with repeats."""
        return np.concatenate([self.tests.features, self.factors["feature"]])


def compile_leaves(values: Array, leaf_models: Iterable[LeafModel | None]) -> CompiledLeaves:
    """Compile the nodes' (n_nodes, n_outputs) constant values and their optional leaf models."""
    records, tests = np.zeros(len(values), _LEAF_DTYPE), list[SplitTest]()
    value_arrays, n_values = [values], len(values)
    factors = np.empty(0, FACTOR_DTYPE)
    for node, model in enumerate(leaf_models):
        if isinstance(model, LinearLeaf):
            records[node] = _LINEAR, len(tests), 0, 0, model.min_output, model.max_output
            tests.append(wrap_functions(model.functions))
        elif isinstance(model, LookupTableLeaf):
            second_axis_size = model.values.shape[1] if len(model.axes) == 2 else 0
            records[node] = _LOOKUP_TABLE, len(tests), n_values, second_axis_size, 0, 0
            tests += model.axes
            value_arrays.append(model.values.reshape(-1, values.shape[1]))
            n_values += len(value_arrays[-1])
        elif isinstance(model, SplineLeaf):
            records[node] = _SPLINE, len(factors), n_values, len(model.factors), 0, 0
            factors = np.concatenate([factors, model.factors])
            value_arrays.append(model.coefficients[:, None])
            n_values += len(model.coefficients)
    all_values = np.ascontiguousarray(np.concatenate(value_arrays))
    return CompiledLeaves(compile_tests(tests), records, all_values, factors)


@inlined
def evaluate_factor(factor: Any, x: float) -> float:
    """Return the value of a FACTOR_DTYPE record at `x`, which is a number, a category index or NaN."""
    if factor["kind"] >= CATEGORY_INDICATOR:
        return 1.0 if (x == factor["knot"] if factor["kind"] == CATEGORY_INDICATOR else x != x) else 0.0
    sign = 1.0 if factor["kind"] == RIGHT_HINGE else -1.0
    if factor["start"] < x < factor["end"]:
        # This is the cubic of Friedman (1991), equations 34 and 35. `position` and `knot` are scaled to
        # [0, 1], measured from the end at which the hinge is zero.
        width, origin = factor["end"] - factor["start"], factor["start"] if sign > 0 else factor["end"]
        position, knot = sign * (x - origin) / width, sign * (factor["knot"] - origin) / width
        return width * position * position * (2 - 3 * knot + (2 * knot - 1) * position)
    distance = sign * (x - factor["knot"])
    return distance if distance > 0.0 else 0.0


@inlined
def evaluate_leaf(leaves: CompiledLeaves, node: int, row_keys: RowKeys, row: int, outputs: Array) -> None:
    """Write the prediction of leaf `node` for `row` to outputs[:n_outputs].

    outputs : float64 (at least max(n_outputs, leaves.tests.buffer_size),), out. The rest is overwritten.
    """
    leaf, n_outputs = leaves.records[node], leaves.values.shape[1]
    if leaf["kind"] == _LINEAR:
        evaluate_linear_functions(leaves.tests, leaf["start"], row_keys, row, outputs)
        max_logit, total = -np.inf, 0.0
        for output in range(n_outputs):
            outputs[output] = min(max(outputs[output], leaf["min_output"]), leaf["max_output"])
            max_logit, total = max(max_logit, outputs[output]), total + outputs[output]
        if total == total and n_outputs > 1:
            total = 0.0
            for output in range(n_outputs):
                outputs[output] = exp(outputs[output] - max_logit)
                total += outputs[output]
            for output in range(n_outputs):
                outputs[output] /= total
        # The total is NaN if terms overflowed to both infinities. The constant value then applies.
        if total == total:
            return
    elif leaf["kind"] == _SPLINE:
        factors, product = leaves.factors[leaf["start"] :], 1.0
        outputs[0] = leaves.values[leaf["first_value"], 0]
        for index in range(leaf["size"]):
            feature, term = factors[index]["feature"], factors[index]["term"]
            x = key_to_number(get_key(row_keys, feature, row), row_keys.column_layouts[feature]["is_float"])
            product *= evaluate_factor(factors[index], x)
            if index + 1 == leaf["size"] or factors[index + 1]["term"] != term:
                outputs[0] += product * leaves.values[leaf["first_value"] + term, 0]
                product = 1.0
        return
    elif leaf["kind"] == _LOOKUP_TABLE:
        # `first` and `second` are the row's indices on the two axes, or UNDECIDED, which is negative.
        first = apply_univariate_test(leaves.tests, leaf["start"], row_keys, row)
        second = apply_univariate_test(leaves.tests, leaf["start"] + 1, row_keys, row) if leaf["size"] else 0
        if first >= 0 and second >= 0:
            node = leaf["first_value"] + first * max(leaf["size"], 1) + second
    for output in range(n_outputs):
        outputs[output] = leaves.values[node, output]

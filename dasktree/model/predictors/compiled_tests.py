"""Split tests of every type as flat arrays, and the helpers that apply them to a row inside kernels.

A test returns a branch (the index of a child among its siblings), or UNDECIDED. Tests form chains, in which
the first test that decides determines the branch. Training and prediction share this code, through `RowKeys`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dasktree.model.node_types import (
    MAX_MAGNITUDE,
    Condition,
    Conjunction,
    LinearFunctions,
    LinearTest,
    NodeTest,
    UnivariateTest,
)
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY, key_to_float
from dasktree.utils.jit import inlined, signed, unsigned
from dasktree.utils.typing import Array

SplitTest = UnivariateTest | LinearTest | Condition
"""One test in a chain. A `Condition` is undecided if it accepts the row, and otherwise selects branch 1."""
UNDECIDED = -1
_END_OF_CHAIN = -1
# A linear test's record has one of these as its feature, depending on `LinearTest.requires_all_values`.
_LINEAR_IMPUTING, _LINEAR_REQUIRING_ALL = -1, -2

COLUMN_LAYOUT_DTYPE = np.dtype(
    [
        ("key_offset", np.int64),  # The index of row 0 in `RowKeys.keys`, or -1 if the column has only bins.
        ("bin_offset", np.int64),  # The index of row 0 in `RowKeys.bin_bytes`.
        ("first_bin", np.int64),  # The index of the column's first bin in `RowKeys.bin_max`.
        ("n_bins", np.int32),
        ("is_float", bool),  # Whether the column's sort keys encode float64 values.
        ("is_categorical", bool),
        ("is_bundled", bool),  # Whether `bin_bytes` holds indices into `RowKeys.bin_tables` instead of bins.
    ],
    align=True,
)
"""How one feature is stored in a `RowKeys`."""


class _TestRecord(NamedTuple):
    """The fields of one entry of `CompiledTests.records`."""

    feature: int
    """The tested feature, or one of the negative `_LINEAR_*` markers."""
    start: int
    stop: int
    """`start:stop` is the test's range in `keys` and `results`, or for a linear test in `terms`."""
    n_functions: int = 0
    """The number of functions of a linear test."""
    first_parameter: int = 0
    """The offset of a linear test's values in `parameters`."""
    if_unlisted: int = UNDECIDED
    """The branch of a category that is not among the test's keys."""
    if_missing: int = UNDECIDED
    """The branch of a missing value."""
    next: int = _END_OF_CHAIN
    """The test to try if this one is undecided."""


_TEST_DTYPE = np.dtype([(name, np.int64) for name in _TestRecord._fields])
_TERM_DTYPE = np.dtype(
    [
        ("feature", np.int64),
        ("power", np.int64),
        ("start", np.int64),  # start:stop is a categorical term's range in `keys` and `results`.
        ("stop", np.int64),  # It is 0 for a numeric term.
        ("center", np.float64),
    ]
)


class RowKeys(NamedTuple):
    """Gives kernels the sort key of any row and feature, whether the column is stored as keys or as bins.

    A binned value is represented by the largest key of its bin.
    """

    column_layouts: Array
    """One COLUMN_LAYOUT_DTYPE record per feature."""
    keys: Array
    """Flat int64 storage of the unbinned columns."""
    key_stride: int
    """The distance in `keys` between consecutive rows."""
    bin_bytes: Array
    """Flat uint8 storage of the bin indices."""
    bin_stride: int
    """The distance in `bin_bytes` between consecutive rows."""
    has_wide_bins: int
    """1 if a bin index has two bytes (little-endian), and 0 if it has one."""
    bin_max: Array
    """The largest key of each bin, for all features concatenated."""
    bin_tables: Array
    """uint8 (n_features, 256). For a feature that shares its storage with others, the bin of each byte."""


class CompiledTests(NamedTuple):
    """A list of tests as flat arrays."""

    records: Array
    """One record per test, with the fields of `_TestRecord`."""
    terms: Array
    """One _TERM_DTYPE record per term of a linear test."""
    keys: Array
    """The int64 upper bounds or category indices of all univariate tests and categorical terms."""
    results: Array
    """For each of `keys`, as float64, the branch that it selects or the category's score."""
    parameters: Array
    """For each linear test, as float64: its row-major coefficients, its intercepts, then its branches."""

    @property
    def features(self) -> Array:
        """The features that the tests read, with repeats."""
        features = np.concatenate([self.records["feature"], self.terms["feature"]])
        return features[features >= 0]

    @property
    def buffer_size(self) -> int:
        """The length of the float64 buffer that evaluating any of the tests requires."""
        linear_tests = self.records[self.records["n_functions"] > 0]
        n_terms = linear_tests["stop"] - linear_tests["start"]
        return int((n_terms + linear_tests["n_functions"]).max(initial=1))


def compile_tests(tests: Sequence[SplitTest]) -> CompiledTests:
    """Compile `tests`, without linking them into chains."""
    empty = np.empty(0, np.int64)
    return compile_test_arrays(empty, empty, empty, empty, tests)


def compile_test_arrays(
    features: Array, key_counts: Array, keys: Array, branches: Array, extra_tests: Sequence[SplitTest]
) -> CompiledTests:
    """Compile univariate tests that are given as arrays, followed by `extra_tests`.

    Univariate test i reads `features[i]`, and has the next `key_counts[i]` entries of `keys` and `branches`.
    """
    records = np.zeros(len(features) + len(extra_tests), _TEST_DTYPE)
    univariate, stops = records[: len(features)], key_counts.cumsum()
    univariate["feature"], univariate["start"], univariate["stop"] = features, stops - key_counts, stops
    univariate["if_unlisted"] = univariate["if_missing"] = UNDECIDED
    univariate["next"] = _END_OF_CHAIN

    builder = _TestArrayBuilder(keys, branches)
    records[len(features) :] = [builder.add_test(test) for test in extra_tests]
    return builder.build(records)


class _TestArrayBuilder:
    """Accumulates the variable-length data of tests."""

    def __init__(self, keys: Array, branches: Array) -> None:
        self._keys, self._results, self._parameters = [keys], [branches], list[Array]()
        self._n_keys, self._n_terms, self._n_parameters = len(keys), 0, 0
        self._linear_functions: list[LinearFunctions] = []

    def add_test(self, test: SplitTest) -> _TestRecord:
        if isinstance(test, Condition):
            return self._add_condition(test)
        if isinstance(test, UnivariateTest):
            return _TestRecord(test.feature, *self._add_keys(test.keys, test.branches))
        return self._add_linear_test(test)

    def _add_keys(self, keys: Array, results: Array) -> tuple[int, int]:
        """Append keys and their results, and return their start and stop."""
        self._keys.append(keys)
        self._results.append(results)
        self._n_keys += len(keys)
        return self._n_keys - len(keys), self._n_keys

    def _add_condition(self, condition: Condition) -> _TestRecord:
        accept, reject = UNDECIDED, 1
        if condition.categories is None:
            keys = np.array([condition.low, max(condition.low, condition.high), MAX_KEY])
            branches, unlisted_branch = np.array([reject, accept, reject]), reject
        else:
            listed_branch, unlisted_branch = (reject, accept) if condition.is_negated else (accept, reject)
            keys, branches = condition.categories, np.full(len(condition.categories), listed_branch)
        start, stop = self._add_keys(keys, branches)
        missing_branch = accept if condition.accepts_missing else reject
        return _TestRecord(
            condition.feature, start, stop, if_unlisted=unlisted_branch, if_missing=missing_branch
        )

    def _add_linear_test(self, test: LinearTest) -> _TestRecord:
        functions = test.functions
        n_functions, n_terms = functions.coefficients.shape
        marker = _LINEAR_REQUIRING_ALL if test.requires_all_values else _LINEAR_IMPUTING
        record = _TestRecord(marker, self._n_terms, self._n_terms + n_terms, n_functions, self._n_parameters)
        self._linear_functions.append(functions)
        self._parameters += [functions.coefficients.ravel(), functions.intercepts, test.branches]
        self._n_terms += n_terms
        self._n_parameters += n_functions * (n_terms + 1) + len(test.branches)
        return record

    def _build_terms(self) -> Array:
        terms, first_term = np.zeros(self._n_terms, _TERM_DTYPE), 0
        if self._linear_functions:
            terms["feature"] = np.concatenate([functions.features for functions in self._linear_functions])
            terms["center"] = np.concatenate([functions.centers for functions in self._linear_functions])
            terms["power"] = 1
        for functions in self._linear_functions:
            if functions.powers is not None:
                terms["power"][first_term : first_term + len(functions.features)] = functions.powers
            for feature, (categories, scores) in functions.category_scores.items():
                term = terms[first_term + functions.features.tolist().index(feature)]
                term["start"], term["stop"] = self._add_keys(categories, scores)
            first_term += len(functions.features)
        return terms

    def build(self, records: Array) -> CompiledTests:
        terms = self._build_terms()
        padding = np.zeros(1, np.int64)  # A last test that has no keys still reads one element.
        return CompiledTests(
            records,
            terms,
            keys=np.concatenate([*self._keys, padding], dtype=np.int64),
            results=np.concatenate([*self._results, padding], dtype=np.float64),
            parameters=np.concatenate([*self._parameters, padding], dtype=np.float64),
        )


def expand_test(test: NodeTest) -> list[SplitTest]:
    """Return a chain that is equivalent to `test`."""
    if not isinstance(test, Conjunction):
        return [test]
    # A row that no condition rejects reaches a constant zero function, which selects branch 0.
    zero_function = LinearFunctions(np.empty(0, np.int64), np.empty(0), np.empty((1, 0)), np.zeros(1))
    return [*test.conditions, LinearTest(zero_function, np.arange(2))]


def wrap_functions(functions: LinearFunctions) -> LinearTest:
    """Return a test without branches, so that `functions` can be compiled for `evaluate_linear_functions`."""
    return LinearTest(functions, np.empty(0))


@inlined
def get_bin(row_keys: RowKeys, feature: int, row: int) -> int:
    """Return the row's bin index. One-byte and two-byte bins take the same branch-free path."""
    layout = row_keys.column_layouts[unsigned(feature)]
    byte_index = unsigned(layout["bin_offset"] + row * row_keys.bin_stride)
    if layout["is_bundled"]:
        return signed(row_keys.bin_tables[unsigned(feature), row_keys.bin_bytes[byte_index]])
    high_byte = (
        signed(row_keys.bin_bytes[byte_index + unsigned(row_keys.has_wide_bins)]) * row_keys.has_wide_bins
    )
    return signed(row_keys.bin_bytes[byte_index]) + (high_byte << 8)


@inlined
def get_key(row_keys: RowKeys, feature: int, row: int) -> int:
    """Return the row's sort key, or the largest key of its bin if the column has only bins."""
    layout = row_keys.column_layouts[unsigned(feature)]
    if layout["key_offset"] >= 0:
        return row_keys.keys[unsigned(layout["key_offset"] + row * row_keys.key_stride)]
    return row_keys.bin_max[unsigned(layout["first_bin"] + get_bin(row_keys, feature, row))]


@inlined
def key_to_number(key: int, is_float: bool) -> float:
    """Return the value of a sort key as a float, or NaN if it is missing or exceeds MAX_MAGNITUDE."""
    number = key_to_float(key) if is_float else float(key)
    return number if (key != MISSING_KEY) & (abs(number) <= MAX_MAGNITUDE) else np.nan


@inlined
def _search_keys(keys: Array, start: int, stop: int, key: int) -> int:
    """Return the first index in start:stop where the sorted `keys` are at least `key`, or else the last."""
    count = stop - start
    while count > 1:
        half = count >> 1
        start += half * (keys[unsigned(start + half - 1)] < key)
        count -= half
    return start


@inlined
def apply_univariate_test(tests: CompiledTests, test_index: int, row_keys: RowKeys, row: int) -> int:
    """Return the branch that a univariate test or condition selects for `row`, or UNDECIDED."""
    test = tests.records[unsigned(test_index)]
    key = get_key(row_keys, test["feature"], row)
    key_index = unsigned(_search_keys(tests.keys, test["start"], test["stop"], key))
    is_listed = (tests.keys[key_index] == key) & (test["stop"] > test["start"])
    is_unlisted_category = row_keys.column_layouts[unsigned(test["feature"])]["is_categorical"] & ~is_listed
    branch = test["if_unlisted"] if is_unlisted_category else signed(tests.results[key_index])
    return test["if_missing"] if key == MISSING_KEY else branch


@inlined
def evaluate_linear_functions(
    tests: CompiledTests, test_index: int, row_keys: RowKeys, row: int, buffer: Array
) -> bool:
    """Evaluate a linear test's functions for `row`, and return whether no value had to be imputed.

    buffer : float64 (at least tests.buffer_size,), out. The functions' values, followed by the terms'.
    """
    test, is_complete = tests.records[test_index], True
    n_terms, n_functions = test["stop"] - test["start"], test["n_functions"]
    for term_index in range(n_terms):
        term = tests.terms[unsigned(test["start"] + term_index)]
        key = get_key(row_keys, term["feature"], row)
        if term["stop"]:  # The feature is categorical.
            key_index = _search_keys(tests.keys, term["start"], term["stop"], key)
            value = tests.results[key_index] if tests.keys[key_index] == key else np.nan
        else:
            value = key_to_number(key, row_keys.column_layouts[unsigned(term["feature"])]["is_float"])
        is_complete &= value == value
        deviation = term_value = value - term["center"] if value == value else 0.0
        for _ in range(1, term["power"]):
            term_value *= deviation
        buffer[unsigned(n_functions + term_index)] = term_value
    for function in range(n_functions):
        total = tests.parameters[test["first_parameter"] + n_functions * n_terms + function]  # The intercept.
        first_coefficient = test["first_parameter"] + function * n_terms
        for term_index in range(n_terms):
            coefficient = tests.parameters[unsigned(first_coefficient + term_index)]
            total += coefficient * buffer[unsigned(n_functions + term_index)]
        buffer[function] = total
    return is_complete


@inlined
def apply_test_chain(
    tests: CompiledTests, test_index: int, row_keys: RowKeys, row: int, buffer: Array
) -> int:
    """Return the branch from the first decisive test in the chain that starts at `test_index`, or UNDECIDED.

    buffer : float64 (at least tests.buffer_size,), overwritten.
    """
    while test_index >= 0:
        test = tests.records[unsigned(test_index)]
        if test["feature"] >= 0:
            branch = apply_univariate_test(tests, test_index, row_keys, row)
            if branch >= 0:
                return branch
        elif (
            evaluate_linear_functions(tests, test_index, row_keys, row, buffer)
            or test["feature"] == _LINEAR_IMPUTING
        ):
            n_functions = test["n_functions"]
            argmax = signed(n_functions == 1 and buffer[0] > 0.0)
            for function in range(1, n_functions):
                argmax = function if buffer[function] > buffer[argmax] else argmax
            first_branch = test["first_parameter"] + n_functions * (test["stop"] - test["start"] + 1)
            return signed(tests.parameters[first_branch + argmax])
        test_index = test["next"]
    return UNDECIDED

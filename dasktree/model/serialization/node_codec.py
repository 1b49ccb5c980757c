"""Converting thresholds, split information and leaf models to and from their JSON form in a model file.

The prediction kernels check no bounds, so the decoders validate every index and shape. Their messages use the
file's JSON keys, which differ from the attribute names: for example, "levels" are category indices, "lead" is
`primary_test` and "credits" is `gain_fractions`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dasktree.model.node_types import (
    ALL_BRANCHES,
    FACTOR_DTYPE,
    Condition,
    Conjunction,
    LeafModel,
    LinearFunctions,
    LinearLeaf,
    LinearTest,
    LookupTableLeaf,
    NodeTest,
    SplineLeaf,
    SplitInfo,
    Surrogate,
    UnivariateTest,
    to_object_array,
)
from dasktree.model.schema import Column
from dasktree.model.serialization.json_stream import read_numbers
from dasktree.model.serialization.validation import require
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY, floats_to_keys, keys_to_floats
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array, JsonObject

_MAX_POWER = 8  # The limit on `LinearFunctions.powers`. Prediction takes one multiplication per power.
_INVALID_FEATURE = "a test or leaf model has a feature that is out of range"
_INVALID_OUTPUT_COUNT = "a leaf model's shape does not match the tree's outputs"


def encode_bounds(keys: Array, is_float: Array) -> list[Any]:
    """Convert sort keys to JSON values: floats where `is_float`, otherwise integers, and null for MAX_KEY."""
    bounds, floats = keys.astype(object), keys_to_floats(keys)
    bounds[is_float] = floats[is_float]
    for infinity in (-np.inf, np.inf):  # JSON has no infinities, so they are written as strings.
        bounds[is_float & (floats == infinity)] = str(infinity)
    bounds[keys == MAX_KEY] = None
    return bounds.tolist()


def decode_bounds(content: list[Any], is_float: Array) -> Array:
    """Invert `encode_bounds`."""
    require(set(map(type, content)) <= {int, float, str, type(None)}, "a bound is not a number")
    bounds = np.array(content, object)
    keys, is_set = np.full(bounds.shape, MAX_KEY), np.not_equal(bounds, np.array(None))
    keys[is_set & is_float] = floats_to_keys(bounds[is_set & is_float].astype(np.float64))
    keys[is_set & ~is_float] = read_numbers(bounds[is_set & ~is_float].tolist(), np.int64)
    return keys


def encode_node_objects(tree: Tree, columns: Sequence[Column]) -> JsonObject:
    """Return the tree's optional keys: "details" for `split_info`, and "models" for `leaf_models`."""
    content = {}
    if tree.split_info is not None:
        content["details"] = [info and _encode_split_info(info, columns) for info in tree.split_info]
    if tree.leaf_models is not None:
        content["models"] = [model and _encode_leaf_model(model, columns) for model in tree.leaf_models]
    return content


def decode_node_objects(tree: Tree, content: JsonObject, columns: Sequence[Column]) -> Tree:
    """Return `tree` with the `split_info` and `leaf_models` that its JSON object `content` has."""
    n_outputs = tree.value.shape[1]
    if "details" in content:
        split_info = (
            None if entry is None else _decode_split_info(entry, columns, n_children, n_outputs)
            for entry, n_children in zip(content["details"], tree.n_children, strict=True)
        )
        tree = replace(tree, split_info=to_object_array(split_info))
    else:
        require(
            tree.missing_branch.min() != ALL_BRANCHES, "a tree without details has a missing_branch of -1"
        )
    if "models" in content:
        require(len(content["models"]) == len(tree), "a tree's models does not have one entry per node")
        leaf_models = (
            None if entry is None else _decode_leaf_model(entry, columns, n_outputs)
            for entry in content["models"]
        )
        tree = replace(tree, leaf_models=to_object_array(leaf_models))
    return tree


def _omit_nans(numbers: dict[str, float]) -> JsonObject:
    return {key: float(number) for key, number in numbers.items() if not math.isnan(number)}


def _encode_split_info(info: SplitInfo, columns: Sequence[Column]) -> JsonObject:
    content = _omit_nans({"statistic": info.statistic, "log_p": info.log_p})
    if info.primary_test:
        content["lead"] = _encode_test(info.primary_test, columns)
    if info.gain_fractions is not None:
        content["credits"] = info.gain_fractions.tolist()
    if info.missing_branch_by_class is not None:
        content["by_class"] = info.missing_branch_by_class.tolist()
    if info.surrogates:
        content["surrogates"] = [
            _encode_test(surrogate.test, columns)
            | _omit_nans({"agreement": surrogate.agreement, "adjusted": surrogate.adjusted_agreement})
            for surrogate in info.surrogates
        ]
    return content


def _decode_split_info(
    content: JsonObject, columns: Sequence[Column], n_children: int, n_classes: int
) -> SplitInfo:
    primary_test = _decode_test(content["lead"], columns, n_children) if "lead" in content else None
    gain_fractions = read_numbers(content["credits"], np.float64) if "credits" in content else None
    require(
        gain_fractions is None
        or (
            isinstance(primary_test, LinearTest)
            and gain_fractions.shape == primary_test.functions.features.shape
        ),
        "a split's credits does not have one entry per linear term",
    )
    surrogates = tuple(
        Surrogate(
            test=_decode_test(entry, columns, n_children),
            agreement=float(entry.get("agreement", math.nan)),
            adjusted_agreement=float(entry["adjusted"]),
        )
        for entry in content.get("surrogates", [])
    )
    class_branches = read_numbers(content["by_class"], np.int64) if "by_class" in content else None
    require(
        class_branches is None
        or (class_branches.shape == (n_classes,) and np.isin(class_branches, range(n_children)).all()),
        "a split's by_class does not have one valid branch per class",
    )
    return SplitInfo(
        statistic=float(content.get("statistic", math.nan)),
        log_p=float(content.get("log_p", math.nan)),
        primary_test=primary_test,
        gain_fractions=gain_fractions,
        surrogates=surrogates,
        missing_branch_by_class=class_branches,
    )


def _encode_test(test: NodeTest, columns: Sequence[Column]) -> JsonObject:
    if isinstance(test, Conjunction):
        return {"conditions": [_encode_condition(condition, columns) for condition in test.conditions]}
    content: JsonObject = {"branches": test.branches.tolist()}
    if isinstance(test, LinearTest):
        return content | _encode_functions(test.functions) | {"needs_all": test.requires_all_values}
    is_float = np.full(len(test.keys), columns[test.feature].type.is_float)
    return content | {"feature": int(test.feature), "keys": encode_bounds(test.keys, is_float)}


def _decode_test(content: JsonObject, columns: Sequence[Column], n_branches: int) -> NodeTest:
    """Decode a test, whose type is identified by its keys."""
    if "conditions" in content:
        require(n_branches >= 2 and content["conditions"], "a rule has no conditions, or belongs to a leaf")
        return Conjunction(tuple(_decode_condition(entry, columns) for entry in content["conditions"]))
    branches = read_numbers(content["branches"], np.int64)
    require(np.all((branches >= 0) & (branches < n_branches)), "a test has a branch that is out of range")
    if "feature" not in content:
        functions = _decode_functions(content, columns)
        require(
            branches.shape == (max(len(functions.intercepts), 2),),
            "a linear test's branches do not match its functions",
        )
        return LinearTest(functions, branches, bool(content["needs_all"]))
    require(content["feature"] in range(len(columns)), _INVALID_FEATURE)
    column = columns[content["feature"]]
    keys = decode_bounds(content["keys"], np.full(len(content["keys"]), column.type.is_float))
    require(
        len(keys) and keys.shape == branches.shape == (len(keys),),
        "a test's keys and branches are empty or differ in length",
    )
    if column.type.is_categorical:
        _validate_categories(keys, column)
    else:
        require(keys[-1] == MAX_KEY, "a test's last bound is not null")
    require(np.all(keys[1:] >= keys[:-1]), "a test's keys are not ascending")
    return UnivariateTest(content["feature"], keys, branches)


def _encode_condition(condition: Condition, columns: Sequence[Column]) -> JsonObject:
    content: JsonObject = {
        "feature": int(condition.feature),
        "passes_missing": bool(condition.accepts_missing),
    }
    if condition.categories is not None:
        return content | {"levels": condition.categories.tolist(), "is_negated": bool(condition.is_negated)}
    is_float = np.array([columns[condition.feature].type.is_float])
    for name, key in (("low", condition.low), ("high", condition.high)):
        if key != MISSING_KEY:
            (content[name],) = encode_bounds(np.array([key], np.int64), is_float)
    return content


def _decode_condition(content: JsonObject, columns: Sequence[Column]) -> Condition:
    require(content["feature"] in range(len(columns)), _INVALID_FEATURE)
    column = columns[content["feature"]]
    condition = Condition(content["feature"], accepts_missing=bool(content["passes_missing"]))
    if column.type.is_categorical:
        categories = read_numbers(content["levels"], np.int64).reshape(-1)
        _validate_categories(categories, column)
        return replace(condition, categories=categories, is_negated=bool(content["is_negated"]))
    is_float = np.array([column.type.is_float])
    low, high = (
        int(decode_bounds([content[name]], is_float)[0]) if name in content else MISSING_KEY
        for name in ("low", "high")
    )
    return replace(condition, low=low, high=high)


def _validate_categories(categories: Array, column: Column) -> None:
    """Check category indices. The index `len(column.categories)` is valid, and denotes unseen categories."""
    require(
        np.all((categories >= 0) & (categories <= len(column.categories))),
        "a test or leaf model has a category index that is out of range",
    )


def _encode_functions(functions: LinearFunctions) -> JsonObject:
    content: JsonObject = {
        "features": functions.features.tolist(),
        "centres": functions.centers.tolist(),
        "coefficients": functions.coefficients.tolist(),
        "intercepts": functions.intercepts.tolist(),
    }
    if functions.powers is not None:
        content["powers"] = functions.powers.tolist()
    content["scores"] = [
        [int(feature), categories.tolist(), scores.tolist()]
        for feature, (categories, scores) in functions.category_scores.items()
    ]
    return content


def _decode_functions(content: JsonObject, columns: Sequence[Column]) -> LinearFunctions:
    features = read_numbers(content["features"], np.int64)
    centers = read_numbers(content["centres"], np.float64)
    coefficients = read_numbers(content["coefficients"], np.float64)
    intercepts = read_numbers(content["intercepts"], np.float64)
    powers = read_numbers(content["powers"], np.int64) if "powers" in content else None
    category_scores = {
        feature: (read_numbers(categories, np.int64), read_numbers(scores, np.float64))
        for feature, categories, scores in content["scores"]
    }
    require(np.all((features >= 0) & (features < len(columns))), _INVALID_FEATURE)
    require(
        features.shape == centers.shape == (len(features),)
        and coefficients.shape == (*intercepts.shape, len(features))
        and intercepts.ndim == 1
        and len(intercepts),
        "a linear function's features, centres, coefficients and intercepts have inconsistent shapes",
    )
    require(
        powers is None or (powers.shape == features.shape and np.all((powers >= 1) & (powers <= _MAX_POWER))),
        f"a linear function's powers does not have one value from 1 to {_MAX_POWER} per term",
    )
    require(
        sorted(category_scores)
        == sorted(feature for feature in features if columns[feature].type.is_categorical),
        "a linear function's scores do not match its categorical features",
    )
    for feature, (categories, scores) in category_scores.items():
        require(
            len(categories) and categories.shape == scores.shape == (len(categories),),
            "a linear function's levels and scores are empty or differ in length",
        )
        _validate_categories(categories, columns[feature])
    return LinearFunctions(features, centers, coefficients, intercepts, powers, category_scores)


def _encode_leaf_model(model: LeafModel, columns: Sequence[Column]) -> JsonObject:
    if isinstance(model, LinearLeaf):
        limits = _omit_nans({"lowest": model.min_output, "highest": model.max_output})
        return _encode_functions(model.functions) | limits
    if isinstance(model, SplineLeaf):
        return {"factors": model.factors.tolist(), "coefficients": model.coefficients.tolist()}
    return {"axes": [_encode_test(axis, columns) for axis in model.axes], "values": model.values.tolist()}


def _decode_leaf_model(content: JsonObject, columns: Sequence[Column], n_outputs: int) -> LeafModel:
    """Decode a leaf model, whose type is identified by its keys."""
    if "factors" in content:
        return _decode_spline(content, columns, n_outputs)
    if "axes" in content:
        return _decode_lookup_table(content, columns, n_outputs)
    functions = _decode_functions(content, columns)
    require(len(functions.intercepts) == n_outputs, _INVALID_OUTPUT_COUNT)
    return LinearLeaf(functions, float(content["lowest"]), float(content["highest"]))


def _decode_spline(content: JsonObject, columns: Sequence[Column], n_outputs: int) -> SplineLeaf:
    factors = np.array(list(map(tuple, content["factors"])), FACTOR_DTYPE)
    coefficients = read_numbers(content["coefficients"], np.float64)
    require(np.all((factors["feature"] >= 0) & (factors["feature"] < len(columns))), _INVALID_FEATURE)
    require(coefficients.ndim == n_outputs == 1, _INVALID_OUTPUT_COUNT)
    require(
        np.array_equal(np.append(0, np.unique(factors["term"])), np.arange(len(coefficients))),
        "a spline does not have one coefficient per term",
    )
    return SplineLeaf(factors, coefficients)


def _decode_lookup_table(content: JsonObject, columns: Sequence[Column], n_outputs: int) -> LookupTableLeaf:
    values = read_numbers(content["values"], np.float64)
    require(values.shape[2:] == (n_outputs,), _INVALID_OUTPUT_COUNT)
    tests = [
        _decode_test(entry, columns, axis_size)
        for entry, axis_size in zip(content["axes"], values.shape, strict=False)
    ]
    axes = tuple(test for test in tests if isinstance(test, UnivariateTest))
    require(
        len(axes) == len(content["axes"]) in (1, 2), "a lookup table's axes are not 1 or 2 univariate tests"
    )
    require(len(axes) == 2 or values.shape[1] == 1, "a lookup table's values do not match its axes")
    return LookupTableLeaf(axes, values)

"""Text for the equations in a model: linear functions, leaf models and MARS splines.

Coefficients are printed with 6 significant digits. Throughout, `max_items` limits the number of terms and
categories that are listed, and None lists all of them. An ordered categorical enters an equation as
position(x), the index of its category.

A spline is a sum of terms, each a coefficient times a product of factors. A factor is an indicator or a hinge
at `knot`, which is smoothed between `start` and `end` if those differ. In a category's indicator, `knot` is
the category's index.
"""

from collections.abc import Sequence

import numpy as np

from dasktree.explain.formatting import escape_unprintable, format_category_set, format_value
from dasktree.model.column_types import ColumnType
from dasktree.model.ensemble import Ensemble, ModelKind
from dasktree.model.node_types import (
    CATEGORY_INDICATOR,
    MAX_MAGNITUDE,
    MISSING_INDICATOR,
    RIGHT_HINGE,
    LeafModel,
    LinearFunctions,
    LookupTableLeaf,
    SplineLeaf,
)
from dasktree.model.schema import Column
from dasktree.model.sort_keys import MISSING_KEY

_LARGE_MAGNITUDE = 1e6
"""A center or knot of at least this magnitude is printed in full. Folding such a center into the intercept
would leave the intercept too few significant digits."""


def format_linear_function(
    functions: LinearFunctions, function_index: int, columns: Sequence[Column], max_items: int | None = None
) -> str:
    """Format one of `functions` as its intercept and nonzero terms, such as "1.5 + 2 * x + c{a: 1}"."""
    intercept, terms = functions.intercepts[function_index], []
    coefficients = functions.coefficients[function_index]
    for term_index in np.flatnonzero(coefficients):
        feature, center = functions.features[term_index], functions.centers[term_index]
        column, coefficient = columns[feature], coefficients[term_index]
        power = 1 if functions.powers is None else int(functions.powers[term_index])
        name = escape_unprintable(column.name)
        if feature in functions.category_scores:
            categories, scores = functions.category_scores[feature]
            contributions = coefficient * (scores - center) ** power
            is_nonzero = contributions != 0
            mapping = format_category_set(
                column, categories[is_nonzero], max_items, contributions[is_nonzero]
            )
            terms.append(f"+ {name}{mapping}")
        elif power == 1 and column.type.is_float and abs(center) < _LARGE_MAGNITUDE:
            intercept -= coefficient * center
            terms.append(f"{_format_signed(coefficient)} * {name}")
        else:
            exponent = f"^{power}" if power > 1 else ""
            terms.append(f"{_format_signed(coefficient)} * {_format_centered(column, center)}{exponent}")
    if max_items is not None and len(terms) > max_items:
        terms = [*terms[:max_items], "+ ..."]
    return " ".join([f"{intercept:.6g}", *terms])


def format_leaf_model(leaf_model: LeafModel, columns: Sequence[Column], max_items: int | None = None) -> str:
    """Return the equation of a regression leaf, or for other leaf models their type and features."""

    def join_names(features: Sequence[int]) -> str:
        return " and ".join(escape_unprintable(columns[feature].name) for feature in features)

    if isinstance(leaf_model, SplineLeaf):
        return " ".join(format_spline_terms(leaf_model, columns))
    if isinstance(leaf_model, LookupTableLeaf):
        return f"smoothed on {join_names([axis.feature for axis in leaf_model.axes])}"
    functions = leaf_model.functions
    if len(functions.intercepts) > 1:
        return f"discriminant on {join_names(functions.features.tolist())}"
    equation = format_linear_function(functions, 0, columns, max_items)
    has_limits = max(-leaf_model.min_output, leaf_model.max_output) < MAX_MAGNITUDE
    if has_limits and functions.coefficients.any():
        equation += f", clipped to [{leaf_model.min_output:.6g}, {leaf_model.max_output:.6g}]"
    return equation


def get_spline(model: Ensemble) -> SplineLeaf | None:
    """Return the spline of a MARS model, which is stored as a tree of one leaf, or None for other models."""
    leaf_models = model.trees[0].leaf_models
    return leaf_models[0] if model.kind is ModelKind.SPLINE and leaf_models is not None else None


def format_spline_terms(spline: SplineLeaf, columns: Sequence[Column]) -> list[str]:
    """Return the intercept, followed by one signed string per term, such as "- 2 * h(x - 1)"."""
    terms = [_format_signed(coefficient) for coefficient in spline.coefficients]
    for term_index, feature, kind, knot, start, end in spline.factors.tolist():
        terms[term_index] += f" * {_format_factor(columns[feature], kind, knot, is_smoothed=start < end)}"
    return [f"{spline.coefficients[0]:.6g}", *terms[1:]]


def _format_factor(column: Column, kind: int, knot: float, is_smoothed: bool) -> str:
    """Format a spline factor: an indicator in brackets, a hinge as h(...), or a smoothed hinge as s(...)."""
    name = escape_unprintable(column.name)
    if kind == MISSING_INDICATOR:
        return f"[{name} is missing]"
    if kind == CATEGORY_INDICATOR:
        return f"[{name} in {format_category_set(column, np.array([int(knot)]), None)}]"

    if column.type.is_float:
        knot_text = f"{knot:.{_get_precision(knot)}g}"
    elif column.type is ColumnType.ORDINAL:
        name, knot_text = f"position({name})", f"{knot:.6g}"
    else:
        knot_text = format_value(column, int(knot))
    if kind == RIGHT_HINGE:
        difference = f"{name} - {knot_text}".replace(" - -", " + ")
    else:
        difference = f"{knot_text} - {name}"
    is_temporal = not (column.type.is_numeric or column.type.has_categories)
    if is_temporal:
        difference = f"microseconds({difference})"
    return f"{'s' if is_smoothed else 'h'}({difference})"


def _format_centered(column: Column, center: float) -> str:
    """Format the difference between a column and `center`, such as "(x - 3)"."""
    name = escape_unprintable(column.name)
    if column.type is ColumnType.ORDINAL:
        return f"(position({name}) {_format_signed(-center)})"
    if not column.type.is_numeric:
        return f"microseconds({name} - {format_value(column, round(center))})"
    if column.type is ColumnType.UNSIGNED:
        center -= MISSING_KEY  # The sort key of a uint64 is its value plus MISSING_KEY, which is -2**63.
    return f"({name} {_format_signed(-center, _get_precision(center))})"


def _format_signed(number: float, precision: int = 6) -> str:
    return f"{'-' if number < 0 else '+'} {abs(number):.{precision}g}"


def _get_precision(number: float) -> int:
    return 6 if abs(number) < _LARGE_MAGNITUDE else 17

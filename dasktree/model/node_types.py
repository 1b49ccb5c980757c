"""Optional per-node objects: additional split tests, split statistics, and leaf models.

A `Tree`'s arrays describe axis-aligned splits and constant leaves. A node that needs more has a `SplitInfo`
(oblique splits, rules, surrogates, p-values) or a `LeafModel`. All thresholds are sort keys (see
`sort_keys`), and a branch is the index of a child among its siblings.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY
from dasktree.utils.typing import Array

ALL_BRANCHES = -1
"""A `missing_branch` that sends a fraction of the row to every child, in proportion to their weights."""
MAX_MAGNITUDE = 1e100
"""Sums and linear functions treat values of greater magnitude, including infinities, as missing."""


@dataclass(frozen=True, eq=False, slots=True)
class UnivariateTest:
    """A test of one feature. It is undecided for a missing value, and for a category that is not listed."""

    feature: int
    keys: Array
    """Ascending category indices, or the ascending upper bounds of intervals, the last being MAX_KEY."""
    branches: Array
    """The branch for each of `keys`."""


@dataclass(frozen=True, eq=False, slots=True)
class LinearFunctions:
    """One or more functions of the same terms: intercept + sum(coefficient * (x - center) ** power).

    A missing value, or a category without a score, is imputed with the term's center.
    """

    features: Array
    """The feature of each term."""
    centers: Array
    """The center of each term."""
    coefficients: Array
    """Shape (n_functions, n_terms)."""
    intercepts: Array
    """Shape (n_functions,)."""
    powers: Array | None = None
    """The integer exponent of each term. None means that all are 1."""
    category_scores: Mapping[int, tuple[Array, Array]] = field(default_factory=dict)
    """For each categorical feature, ascending category indices and the numeric value x of each."""


@dataclass(frozen=True, eq=False, slots=True)
class LinearTest:
    """An oblique test, which selects the branch of the function with the largest value.

    A single function selects `branches[1]` if it is positive, and `branches[0]` otherwise.
    """

    functions: LinearFunctions
    branches: Array
    requires_all_values: bool = False
    """Whether the test is undecided if any of its features is missing, rather than imputing the value."""


@dataclass(frozen=True, eq=False, slots=True)
class Condition:
    """A predicate on one feature: `low < key <= high`, or membership in `categories` if that is set."""

    feature: int
    low: int = MISSING_KEY
    high: int = MAX_KEY
    categories: Array | None = None
    """Ascending category indices."""
    is_negated: bool = False
    """Whether the condition accepts the complement of `categories`."""
    accepts_missing: bool = False
    """Whether a row whose feature is missing satisfies the condition."""


@dataclass(frozen=True, eq=False, slots=True)
class Conjunction:
    """The test of a rule. A row that satisfies every condition takes branch 0, and any other branch 1."""

    conditions: tuple[Condition, ...]


NodeTest = UnivariateTest | LinearTest | Conjunction


@dataclass(frozen=True, eq=False, slots=True)
class Surrogate:
    """A surrogate split, which routes the rows for which a node's earlier tests are undecided."""

    test: NodeTest
    agreement: float = math.nan
    """The fraction of rows that it sends to the same child as the node's split does."""
    adjusted_agreement: float = 0.0
    """`agreement`, rescaled so that always choosing the larger child scores 0 and full agreement 1."""


@dataclass(frozen=True, eq=False, slots=True)
class SplitInfo:
    """Additional tests and statistics of a split node.

    The tests are tried until one decides: `primary_test`, the tree's axis-aligned test, then `surrogates`.
    """

    statistic: float = math.nan
    """The statistic of the significance test that selected the split."""
    log_p: float = math.nan
    """The natural logarithm of that test's p-value."""
    primary_test: NodeTest | None = None
    gain_fractions: Array | None = None
    """If `primary_test` is a `LinearTest`, the fraction of the split's gain attributed to each term."""
    surrogates: tuple[Surrogate, ...] = ()
    missing_branch_by_class: Array | None = None
    """For each class, the branch of training rows whose split feature is missing. Prediction ignores it."""


@dataclass(frozen=True, eq=False, slots=True)
class LinearLeaf:
    """A leaf that predicts one clipped linear function, or the softmax of one such function per class."""

    functions: LinearFunctions
    min_output: float = -MAX_MAGNITUDE
    max_output: float = MAX_MAGNITUDE


@dataclass(frozen=True, eq=False, slots=True)
class LookupTableLeaf:
    """A leaf whose outputs are tabulated over one or two features.

    If the test of an axis is undecided, the leaf predicts its constant `Tree.value`.
    """

    axes: tuple[UnivariateTest, ...]
    """The tests whose branches index `values`."""
    values: Array
    """Shape (n_branches of the first axis, n_branches of the second axis or 1, n_outputs)."""


# The kinds of spline factor. The values are part of the model file format.
RIGHT_HINGE = 0
"""The factor max(0, x - knot)."""
LEFT_HINGE = 1
"""The factor max(0, knot - x)."""
CATEGORY_INDICATOR = 2
"""The factor that is 1 if the category index x equals `knot`."""
MISSING_INDICATOR = 3
"""The factor that is 1 if x is missing."""
FACTOR_DTYPE = np.dtype(
    [
        ("term", np.int64),
        ("feature", np.int64),
        ("kind", np.int64),
        ("knot", np.float64),
        ("start", np.float64),
        ("end", np.float64),
    ]
)
"""One factor of a spline term. A hinge is zero if x is missing. A cubic smooths it between `start` and `end`,
unless both equal `knot`."""


@dataclass(frozen=True, eq=False, slots=True)
class SplineLeaf:
    """A MARS model: a weighted sum of terms, each a product of factors. Term 0 is the intercept."""

    factors: Array
    """FACTOR_DTYPE records, sorted by term."""
    coefficients: Array
    """The weight of each term."""


LeafModel = LinearLeaf | LookupTableLeaf | SplineLeaf


def to_object_array(items: Iterable[Any]) -> Array:
    """Return a 1-D object array of `items`, even if they are sequences themselves."""
    return np.fromiter(items, object)


def has_extra_tests(split_info: Array | None) -> bool:
    """Return whether any `SplitInfo` in an object array has a primary test or surrogates."""
    return split_info is not None and any(
        info and (info.primary_test or info.surrogates) for info in split_info
    )

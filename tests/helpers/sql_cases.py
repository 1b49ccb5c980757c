"""Models, edge-case rows and assertions for tests that evaluate rules or exported SQL in a database."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

import dasktree as dt
from dasktree.model.links import Link
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.estimator_cases import CASES, get_target_name

RULE_MODELS = {
    "m5": dt.M5Regressor(),
    "m5-prime": dt.M5PrimeRegressor(),
    "mars": dt.MARSRegressor(),
    "one-rule": dt.OneRClassifier(),
    "covering": dt.SequentialCoveringClassifier(),
    "ripper": dt.RipperClassifier(),
    "bayesian": dt.BayesianRuleListClassifier(),
    **CASES,
    "fact-linear": dt.FACTClassifier(max_depth=2, linear_splits=True),  # Deeper trees have very long SQL.
}
QUOTED_COLUMN_NAME = 'the "x" that\'s'
_SPECIAL_CATEGORIES = ["it's", 'a "b"', "", "nul\0", "x\\", "%", "nan"]

COLUMN_FACTORIES = {
    "float": lambda n: pa.array(np.select([n == 3, n == 4, n == 0], [np.nan, np.inf, -np.inf], n / 10 - 1)),
    "float32": lambda n: pa.array(np.where(n == 3, np.nan, n / 10).astype(np.float32)),
    "int8": lambda n: pa.array(n.astype(np.int8)),
    "large int64": lambda n: pa.array(n + 2**62),
    "unsigned": lambda n: pa.array(n.astype(np.uint64) + np.uint64(2**63 + 5)),
    "boolean": lambda n: pa.array(n % 4 == 0),
    "string": lambda n: pa.array([_SPECIAL_CATEGORIES[value % 7] + "'" * (value % 3) for value in n]),
    "ordinal": lambda n: pa.array(pd.Categorical(n.astype(str), list(map(str, np.unique(n))), ordered=True)),
    "code": lambda n: pa.array(n),
    "float code": lambda n: pa.array(np.where(n == 3, np.nan, n / 10)),
    "boolean code": lambda n: pa.array(n % 4 == 0),
    "date": lambda n: pa.array(n.astype(np.int32)).view(pa.date32()),
    "nanoseconds": lambda n: pa.array(n * 700 - 10_000).view(pa.timestamp("ns")),
    "zoned nanoseconds": lambda n: pa.array(n * 700 - 10_000).view(pa.timestamp("ns", "Asia/Tokyo")),
    "time": lambda n: pa.array(n * 10**9).view(pa.time64("us")),
    "duration": lambda n: pa.array((n - 9) * 10**12).view(pa.duration("us")),
    "parts": lambda n: pa.array((n - 9) * 10**12).view(pa.timestamp("us")),
    "zoned parts": lambda n: pa.array(n * 10**15).view(pa.timestamp("ns", "America/New_York")),
    "offset parts": lambda n: pa.array(n * 10**12).view(pa.timestamp("us", "-03:30")),
}
"""Functions that map an array of small integers to an Arrow column. A name that contains "code" is trained as
categorical, and one that contains "parts" with `time_parts=True`."""


@cache
def fit_cached_model(name):
    """Fit `RULE_MODELS[name]` on weighted loans. Callers share the result and must not modify it."""
    model = clone(RULE_MODELS[name])
    with dt.Dataset(make_loans(600), get_target_name(model), columns=FEATURES, weight="weight") as dataset:
        return model.fit(dataset)


def fit_on_column_type(models, type_name, make_column, n_test_rows):
    """Fit `models` on the column QUOTED_COLUMN_NAME, made by `make_column`, and a float column.

    Return a table of test rows. The training values are nearly all even, so the odd test values are either
    unseen categories or exactly on thresholds.
    """
    rng = np.random.default_rng(0)

    def make_table(integers):
        other = integers + rng.normal(0, 4, len(integers))
        return pa.table({QUOTED_COLUMN_NAME: insert_nulls(make_column(integers), rng), "other": other})

    integers = rng.choice([3, *range(0, 40, 2)], 400)
    train, test = make_table(integers), make_table(rng.integers(0, 44, n_test_rows))
    labels = (integers % 4 == 0) + 2 * (integers % 6 == 0) * (train["other"].to_numpy() > integers)
    categorical = [QUOTED_COLUMN_NAME] if "code" in type_name else []
    with dt.Dataset(train, labels, categorical=categorical, time_parts="parts" in type_name) as dataset:
        for model in models:
            model.fit(dataset)
    return test


def wrap_in_estimator(ensemble):
    """Return a fitted estimator whose model is `ensemble`."""
    estimator = dt.DecisionTreeRegressor() if ensemble.classes is None else dt.DecisionTreeClassifier()
    estimator._set_fitted_state(ensemble, has_feature_names=True, n_null_targets=0)
    return estimator


def predict_leaf_indices(model, data, tree_index):
    """Return the leaf that each row reaches in one tree, or -1 for a row that is divided among several.

    It uses only `predict`, on a copy of the tree whose values are the square roots of the node indices. A
    weighted mean of several such values is not the square root of an integer.
    """
    tree = model.model_.trees[tree_index]
    square_roots = np.sqrt(np.arange(len(tree)))
    tree = replace(tree, value=square_roots[:, None], leaf_models=None, first_output=0)
    ensemble = replace(
        model.model_, trees=(tree,), classes=None, costs=None, baseline=np.zeros(1), link=Link.IDENTITY
    )
    predictions = wrap_in_estimator(ensemble).predict(data)
    nearest_nodes = (predictions**2).round().astype(int)
    return np.where(predictions == square_roots[nearest_nodes], nearest_nodes, -1)


def make_edge_case_loans(model):
    """Return loans with nulls, NaN, infinities, unseen categories, and values at and next to thresholds."""
    n_rows = 600
    frame, rng = make_loans(n_rows, seed=1)[FEATURES], np.random.default_rng(0)
    nodes = model.to_frame()
    columns = {}
    for name in FEATURES:
        array = pa.array(frame[name])
        if pa.types.is_floating(array.type):
            thresholds = nodes.threshold[nodes.feature == name].dropna().to_numpy(float)
            edge_values = [np.nan, np.inf, -np.inf, 1e15, *thresholds, *np.nextafter(thresholds, np.inf)]
            array = pa.array(np.where(rng.random(n_rows) < 0.3, rng.choice(edge_values, n_rows), frame[name]))
        elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
            array = pa.array(frame[name].mask(rng.random(n_rows) < 0.1, "new"))
        columns[name] = insert_nulls(array, rng)
    return pa.table(columns)


def insert_nulls(array, rng):
    """Replace about a tenth of an Arrow array's values with null."""
    return array.take(pa.array(np.arange(len(array)), mask=rng.random(len(array)) < 0.1))


def assert_sql_result_equal(actual, expected):
    """Compare a list of query results with an array: floats up to rounding, and other types exactly."""
    if expected.dtype.kind == "f":
        assert np.array(actual).dtype == float
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)
    else:
        assert actual == expected.tolist()

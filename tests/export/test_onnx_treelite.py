"""Tests of `to_onnx` and `to_treelite`, which run the exports and compare them with `predict`."""

from dataclasses import replace
from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import dasktree as dt
from dasktree.model.column_types import ColumnType
from dasktree.model.node_types import Conjunction, UnivariateTest
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY, floats_to_keys, keys_to_floats
from dasktree.model.tree import Tree
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.estimator_cases import CASES, get_target_name
from tests.helpers.export_runtimes import (
    assert_close,
    assert_onnx_and_treelite_match,
    assert_onnx_matches,
    assert_treelite_matches,
    create_onnx_session,
    make_onnx_inputs,
)
from tests.helpers.paths import SAVED_MODELS_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore:.*(limit|truncated):UserWarning")
COLUMNS = [*FEATURES, "tier", "branch"]
CASES_BY_TREELITE_ERROR = {
    "surrogate splits": ["cart", "cart-deep", "ctree", "fact", "cruise", "cruise-discriminant"],
    "linear splits": ["cart-linear", "fact-linear", "quest-linear", "guide"],
    "several branches": ["id3", "c45", "bagging"],
    "equations": ["guide-stepwise", "guide-robust", "bagging-regressor", "m5", "m5-prime", "mars"],
    "list of rules": ["covering", "ripper", "bayesian-rules"],
}
TREELITE_ERRORS = {name: message for message, names in CASES_BY_TREELITE_ERROR.items() for name in names}


@pytest.fixture(scope="module")
def loans():
    """Loans with two more informative features: an ordered categorical, and a categorical of integers."""
    frame, rng = make_loans(1_500), np.random.default_rng(0)
    tier, branch = (np.digitize(frame.risk + rng.normal(0, 3, len(frame)), [-2, 0, 2]) for _ in range(2))
    return frame.assign(
        tier=pd.Categorical.from_codes(tier, ["low", "middling", "high", "top"], ordered=True),
        branch=pd.Categorical(np.array([7, 0, 100, -3])[branch]),
    )


@pytest.fixture(scope="module")
def fit_case(loans):
    """A cached function that returns `CASES[name]` fitted on the loans, and edge-case rows for it."""

    @cache
    def fit_estimator(name):
        estimator = clone(CASES[name]).fit(loans[COLUMNS], loans[get_target_name(CASES[name])])
        return estimator, make_edge_case_rows(estimator, loans)

    return fit_estimator


def iterate_threshold_keys(model, feature):
    """Yield every sort key that a split, a primary test or a surrogate compares `feature` with."""
    for tree in model.trees:
        yield from tree.upper_bound[1:][tree.feature[tree.parent[1:]] == feature]
        for info in filter(None, [] if tree.split_info is None else tree.split_info):
            for test in [info.primary_test, *(surrogate.test for surrogate in info.surrogates)]:
                if isinstance(test, UnivariateTest) and test.feature == feature:
                    yield from test.keys
                elif isinstance(test, Conjunction):
                    for condition in test.conditions:
                        if condition.feature == feature:
                            yield from (condition.low, condition.high)


def make_edge_case_rows(estimator, frame, n_rows=3_000):
    """Resample `frame`, and replace 10% of its values with nulls and 20% with edge cases.

    The edge cases are unseen categories, extreme values, and the model's thresholds and their neighbors.
    """
    rng, columns = np.random.default_rng(0), {}
    frame = frame.sample(n_rows, replace=True, random_state=0)
    for feature, column in enumerate(estimator.model_.columns):
        if column.time_part:
            continue
        thresholds = set(iterate_threshold_keys(estimator.model_, feature)) - {MISSING_KEY, MAX_KEY}
        keys = np.array([key + step for key in sorted(thresholds) for step in (-1, 0, 1)], np.int64)
        series = frame[column.name]
        if column.type.has_categories:
            values, null = series.to_numpy(object), None
            is_string = isinstance(series.dropna().iloc[0], str)
            edge_values = ["unseen", "", "NaN"] if is_string else [7.5, -0.0, np.inf]
        elif column.type.is_numeric:
            values, null = series.to_numpy(float, na_value=np.nan), np.nan
            edge_values = [*keys_to_floats(keys), np.inf, -np.inf, 1e300, -0.0]
        else:
            values = series.to_numpy("datetime64[us]" if column.type.is_timestamp else "timedelta64[us]")
            null = values.dtype.type("NaT", "us")
            edge_values = np.append(keys, [-1, 2**55 + 1, -(2**55)]).view(values.dtype)
        values, uniforms = values.copy(), rng.random(n_rows)
        is_replaced = uniforms < 0.3
        values[is_replaced] = rng.choice(np.array(edge_values, values.dtype), np.count_nonzero(is_replaced))
        values[uniforms < 0.1] = null
        columns[column.name] = pd.Series(values).infer_objects()
        if column.type is ColumnType.TIMESTAMP_TZ:
            columns[column.name] = columns[column.name].dt.tz_localize("UTC")
    return pd.DataFrame(columns)


def make_regressor_with_tree(X, value, **integer_arrays):
    """Return a regressor for the columns of `X` whose tree has the given node arrays."""
    model = dt.DecisionTreeRegressor(max_depth=1).fit(X, np.arange(len(X)))
    ones = np.ones(len(value))
    arrays = {name: np.array(array, np.int64) for name, array in integer_arrays.items()}
    tree = Tree(**arrays, value=np.array(value, float)[:, None], n_samples=ones, weight=ones, gain=ones)
    model.model_ = replace(model.model_, trees=(tree,))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_onnx_matches_every_estimator(name, fit_case):
    assert_onnx_matches(*fit_case(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_treelite_matches_or_raises_with_reason(name, fit_case):
    estimator, X = fit_case(name)
    if name in TREELITE_ERRORS:
        with pytest.raises(ValueError, match=rf"Treelite cannot .*{TREELITE_ERRORS[name]}.*to_sql"):
            estimator.to_treelite()
    else:
        assert_treelite_matches(estimator, X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (dt.GradientBoostingClassifier(n_estimators=30, max_depth=5), "late"),
        (dt.GradientBoostingRegressor(loss="poisson", n_estimators=5), "weight"),
        (dt.RandomForestClassifier(6, min_samples_leaf=3), "late"),
        (dt.ExtraTreesRegressor(10), "late"),
        (dt.IsolationForest(n_estimators=20), "late"),
        (dt.IsolationForest(n_estimators=2, max_samples=1), "late"),
        (dt.DecisionTreeClassifier(max_depth=6, costs={("C", "A"): 9.0, ("B", "C"): 4.0}), "grade"),
        (dt.DecisionTreeClassifier(min_samples_leaf=1_000), "grade"),
        (dt.GradientBoostingClassifier(n_estimators=3, min_samples_leaf=1_000), "grade"),
        (dt.RandomForestRegressor(3, min_samples_leaf=1_000), "risk"),
    ],
    ids=str,
)
def test_exports_match_for_other_links_costs_and_single_leaves(estimator, target, loans):
    estimator = clone(estimator).fit(loans[COLUMNS], loans[target])
    assert_onnx_and_treelite_match(estimator, make_edge_case_rows(estimator, loans))


@pytest.mark.parametrize(
    "path", sorted(SAVED_MODELS_DIRECTORY.glob("version-*.json")), ids=lambda path: path.stem
)
def test_onnx_matches_saved_models(path):
    assert_onnx_matches(dt.load(path), pd.read_parquet(SAVED_MODELS_DIRECTORY / "rows.parquet"))


def test_onnx_matches_isolation_forest_with_score_exactly_at_threshold(loans):
    X = loans[COLUMNS][:1_001]
    forest = dt.IsolationForest(contamination=0.1).fit(X)
    assert 0 in forest.decision_function(X)
    assert_onnx_matches(forest, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_model_fitted_on_array_takes_array_input(dtype, loans):
    X = loans[["income", "age", "noise", "owner"]].to_numpy(dtype)
    model = dt.GradientBoostingRegressor(n_estimators=5).fit(X, loans.risk)
    edge_rows = make_edge_case_rows(model, pd.DataFrame(X).add_prefix("x")).clip(upper=1e38).to_numpy(dtype)
    X_test = np.concatenate(
        [edge_rows, np.nextafter(edge_rows, dtype(np.inf)), np.nextafter(edge_rows, dtype(-np.inf))]
    )
    assert_onnx_matches(model, X_test, dtype=dtype)
    assert_treelite_matches(model, X_test, matrix=X_test)
    np.testing.assert_array_equal(model.treelite_matrix(X_test), X_test)


def test_exports_match_for_array_with_categorical_column(loans):
    X = loans[["noise", "branch"]].to_numpy(float)
    with dt.Dataset(X, loans.risk, categorical=[1]) as dataset:
        model = dt.DecisionTreeRegressor(max_depth=4).fit(dataset)
    X_test = make_edge_case_rows(model, pd.DataFrame(X).add_prefix("x")).to_numpy(float)
    assert_onnx_and_treelite_match(model, X_test)


def test_onnx_input_output_and_metadata_signature(fit_case):
    forest, _ = fit_case("forest")
    session = create_onnx_session(forest.to_onnx(dtype="float32"))
    input_types = ["float", "float", "string", "float", "int64", "float", "string", "float"]
    assert [(spec.name, spec.type, spec.shape) for spec in session.get_inputs()] == [
        (name, f"tensor({input_type})", [None, 1])
        for name, input_type in zip(COLUMNS, input_types, strict=True)
    ]
    assert [(spec.name, spec.shape) for spec in session.get_outputs()] == [
        ("label", [None]),
        ("probabilities", [None, 3]),
    ]
    assert session.get_modelmeta().custom_metadata_map == {"null": "<null>", "classes": '["A", "B", "C"]'}


@pytest.mark.parametrize("name", ["cart", "c45", "fact-linear", "m5", "mars", "boosting"])
@pytest.mark.parametrize("n_rows", [0, 1])
def test_onnx_accepts_zero_rows_and_one_row(name, n_rows, fit_case):
    estimator, X = fit_case(name)
    assert_onnx_matches(estimator, X[:n_rows])


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint16, np.float32])
def test_hundred_class_labels_keep_their_dtype(dtype, loans):
    labels = (loans.risk.rank() // 15.1).to_numpy(dtype)
    model = dt.RandomForestClassifier(2, max_depth=5).fit(loans[COLUMNS], labels)
    assert len(model.classes_) == 100
    assert_onnx_and_treelite_match(model, loans)


def test_exports_match_for_single_class(loans):
    model = dt.DecisionTreeClassifier().fit(loans[COLUMNS], np.full(len(loans), 3))
    assert_onnx_and_treelite_match(model, loans)


def test_special_strings_in_names_categories_and_labels():
    # "label" and "t0" collide with the graph's own tensor names.
    strings = ["", "a", "a\0b", "'\"\\", "</script>$", "=1\n", "é雪", "<null>", "nan", "label", "t0"]
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice(np.array([*strings, None]), 600) for name in strings[1:]})
    model = dt.DecisionTreeClassifier().fit(X, X["label"].fillna("null"))
    assert_onnx_matches(model, X, null="?")
    assert_treelite_matches(model, X)
    # The model keeps the categories only of the column that it uses.
    expected_categories = {name: sorted(strings) if name == "label" else [] for name in strings[1:]}
    assert model.to_treelite().attributes["levels"] == expected_categories
    assert model.to_onnx(null="?").graph.output[0].name == "label_"
    with pytest.raises(ValueError, match=r"'<null>' cannot stand for a null.*null="):
        model.to_onnx()


@pytest.mark.parametrize(
    "estimator",
    [dt.GradientBoostingClassifier(n_estimators=3, min_samples_leaf=2), dt.OneRClassifier()],
    ids=str,
)
def test_exports_match_for_high_cardinality_and_pooled_categories(estimator):
    codes = np.random.default_rng(0).integers(0, 1_300, 4_000)
    X = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    model = clone(estimator).fit(X, codes % 2)
    assert model.model_.columns[0].has_pooled_categories
    assert_onnx_and_treelite_match(model, make_edge_case_rows(model, X))


def test_subtrees_that_differ_only_in_missing_branch_are_not_merged():
    X = pd.DataFrame({"category": [*"abcd", None] * 3, "number": [0, 1, np.nan] * 5})
    model = make_regressor_with_tree(
        X,
        n_children=[3, 2, 2, 0, 0, 0, 0, 0],
        feature=[0, 1, 1, -1, -1, -1, -1, -1],
        missing_branch=[1, 0, 1, 0, 0, 0, 0, 0],
        upper_bound=[MAX_KEY] * 4 + [0, MAX_KEY] * 2,
        n_categories=[0, 1, 1, 0, 0, 0, 0, 0],
        categories=[1, 2],
        value=[0, 0, 0, 9, 1, 2, 1, 2],
    )
    assert_onnx_and_treelite_match(model, X)


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Kolkata"])
def test_exports_match_for_timestamps_durations_and_time_parts(zone, loans):
    times = loans.opened.dt.tz_localize("UTC").dt.tz_convert(zone)
    X = pd.DataFrame({"time": times, "wait": pd.to_timedelta(loans.age, "D"), "noise": loans.noise})
    y = times.dt.hour / 4 + times.dt.day_of_week + times.dt.month / 2 + loans.age / 10
    with dt.Dataset(X, y, time_parts=True) as dataset:
        model = dt.DecisionTreeRegressor(max_depth=8).fit(dataset)
    X_test = make_edge_case_rows(model, X)
    names = ["time", "wait", "noise", "time.hour", "time.weekday", "time.month"]
    assert {column.name for column in model.model_.used_columns} == set(names)
    assert model.to_treelite().attributes["feature_names"] == names
    assert_treelite_matches(model, X_test)
    if zone == "Asia/Kolkata":
        with pytest.raises(ValueError, match=r"ONNX cannot .*'time\.hour'.*Asia/Kolkata.*to_sql"):
            model.to_onnx()
    else:
        assert_onnx_matches(model, X_test)


@pytest.mark.parametrize("method", ["to_onnx", "to_treelite"])
@pytest.mark.parametrize("min_id", [np.int64(2**60), np.int64(-(2**60)), np.uint64(2**63)])
def test_integer_threshold_beyond_float64_precision_raises(method, min_id):
    X = pd.DataFrame({"id": min_id + np.arange(100, dtype=min_id.dtype)})
    model = dt.DecisionTreeRegressor(max_depth=1).fit(X, np.arange(100))
    with pytest.raises(ValueError, match=r"'id'.*too large for a float64.*to_sql"):
        getattr(model, method)()


def test_large_integers_are_accepted_if_thresholds_are_small():
    X = pd.DataFrame({"count": [*range(99), 2**60 + 1], "id": np.uint64(2**63) + np.zeros(100, np.uint64)})
    assert_onnx_and_treelite_match(dt.DecisionTreeRegressor(max_depth=1).fit(X, np.arange(100)), X)


@pytest.mark.parametrize("offset", ["noise", "noise / 2"])
def test_offset_is_extra_onnx_input_and_unsupported_in_treelite(offset, loans):
    X = loans[COLUMNS].astype({"noise": float})
    model = dt.GradientBoostingRegressor(loss="poisson", n_estimators=3).fit(X, loans.weight, offset=offset)
    session = create_onnx_session(model.to_onnx())
    (predictions,) = session.run(None, make_onnx_inputs(session, X.assign(**{offset: X.eval(offset)})))
    assert_close(predictions[:, 0], model.predict(X))
    with pytest.raises(ValueError, match=r"Treelite cannot .*offset 'noise.*to_sql"):
        model.to_treelite()


def test_exports_match_for_deep_tree_with_subnormal_thresholds_around_zero():
    depth, X = 500, 5e-324 * np.arange(-300.0, 300)[:, None]
    nodes = np.arange(2 * depth + 1)
    is_split = (nodes % 2 == 0) & (nodes < 2 * depth)
    model = make_regressor_with_tree(
        X,
        n_children=np.where(is_split, 2, 0),
        feature=np.where(is_split, 0, -1),
        missing_branch=np.zeros_like(nodes),
        upper_bound=np.where(nodes % 2, nodes // 2 - 250, MAX_KEY),
        n_categories=np.zeros_like(nodes),
        categories=[],
        value=nodes,
    )
    assert len(set(model.predict(X))) >= depth
    assert_onnx_and_treelite_match(model, X)


@pytest.mark.slow
def test_exports_match_for_split_with_60000_children():
    n_children = 60_000
    X = np.arange(float(n_children))[:, None]
    model = make_regressor_with_tree(
        X,
        n_children=[n_children] + [0] * n_children,
        feature=[0] + [-1] * n_children,
        missing_branch=[0] * (n_children + 1),
        upper_bound=[MAX_KEY, *floats_to_keys(X[:-1, 0]), MAX_KEY],
        n_categories=[0] * (n_children + 1),
        categories=[],
        value=range(n_children + 1),
    )
    assert_onnx_and_treelite_match(model, X[::100])


def test_treelite_matrix_is_the_same_for_every_source(fit_case, loans, tmp_path):
    model, _ = fit_case("forest")
    expected = model.treelite_matrix(loans)
    tiers = model.to_treelite().attributes["levels"]["tier"]
    np.testing.assert_array_equal(expected[:, COLUMNS.index("income")], loans.income)
    assert [tiers[int(index)] for index in expected[:, COLUMNS.index("tier")]] == loans.tier.tolist()
    loans.to_parquet(tmp_path / "rows.parquet")
    for source in (loans.iloc[:, ::-1], dd.from_pandas(loans, 3), tmp_path / "rows.parquet"):
        np.testing.assert_array_equal(model.treelite_matrix(source), expected)
    assert model.treelite_matrix(loans[:0]).shape == (0, len(COLUMNS))
    with pytest.raises(ValueError, match="no column 'age'"):
        model.treelite_matrix(loans.drop(columns="age"))


def test_invalid_arguments_and_unfitted_model_raise(fit_case):
    forest, _ = fit_case("forest")
    with pytest.raises(ValueError, match="dtype must be"):
        forest.to_onnx(dtype=int)
    with pytest.raises(TypeError, match="null must be a string"):
        forest.to_onnx(null=None)
    with pytest.raises(ValueError, match="empty name"):
        dt.DecisionTreeRegressor().fit(pd.DataFrame({"": [1, 2]}), [1, 2]).to_onnx()
    for method in (dt.DecisionTreeRegressor().to_onnx, dt.DecisionTreeRegressor().to_treelite):
        with pytest.raises(NotFittedError):
            method()

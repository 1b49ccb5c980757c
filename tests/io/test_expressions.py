"""Tests of SQL expressions as targets, weights and filters."""

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor, GradientBoostingRegressor
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, make_small_estimator, write_parquet_files


@pytest.fixture
def frame():
    return make_loans(500)[FEATURES]


def test_target_expression_keeps_nulls_and_excludes_its_input_column(frame, tmp_path, backend):
    directory, labeled_rows = write_parquet_files(frame, tmp_path, 3), frame.dropna(subset="income")
    expected = make_small_estimator(DecisionTreeClassifier).fit(
        labeled_rows.drop(columns="income"), labeled_rows.income > 20_000
    )
    for data in (frame, directory):  # Missing values are NaN in the frame and null in the files.
        with pytest.warns(UserWarning, match=f"{len(frame) - len(labeled_rows)} rows with a null target"):
            model = make_small_estimator(DecisionTreeClassifier).fit(data, "income > 20000")
        assert_same_model(model, expected)
        assert model.score(data) == expected.score(labeled_rows, labeled_rows.income > 20_000)


def test_subset_of_the_target_inputs_may_be_features(frame):
    assert Dataset(frame, "ln(income) / age").feature_names == ["region", "owner", "opened", "noise"]
    assert Dataset(frame, "income / age", columns=["age", "noise"]).feature_names == ["age", "noise"]
    assert Dataset(frame, "income / age", columns=["age", "income", "noise"]).feature_names == ["noise"]


def test_weights_may_be_an_expression(frame):
    model = make_small_estimator(DecisionTreeRegressor).fit(frame, "noise", "age / 10")
    assert_same_model(model, make_small_estimator(DecisionTreeRegressor).fit(frame, "noise", frame.age / 10))


def test_column_names_are_case_sensitive_and_narrow_integers_do_not_overflow():
    table = pa.table(
        {"a": pa.array([100, 1], pa.int8()), "A": [1, 2], 'b "c".d': [0, 5], "x": [0, 1], "a > 1": [7, 8]}
    )
    model = DecisionTreeRegressor().fit(table, 'a * a + A + "b ""c"".d"')
    assert model.predict(table).tolist() == [10_001, 8]
    assert DecisionTreeRegressor().fit(table, "a > 1").predict(table).tolist() == [7, 8]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("incme > 5", "no column 'incme'.*Did you mean 'income'"),
        ("Income", "no column 'Income'.*Did you mean 'income'"),
        ("income >", "syntax error"),
        ("income > avg(income)", "only on its own row"),
        ("income > random()", "only on its own row"),
        ("lag(age) OVER ()", "only on its own row"),
        ("age > (SELECT count(*) FROM read_text('{path}'))", "only on its own row"),
        ("age; COPY (SELECT 1) TO '{path}'", "Cannot read .* as an SQL expression"),
        ("age FROM '{path}'", "not one SQL expression"),
        ("__import__('os').system('touch {path}')", "no column"),
        ("region + 1", "Cannot evaluate 'region \\+ 1'"),
    ],
)
def test_invalid_expression_is_rejected_without_side_effects(frame, target, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Dataset(frame, target.format(path=tmp_path / "side_effect"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("age", "must be true or false"),
        ("age > 200", "no rows"),
        ([("agee", ">", 2)], "Did you mean 'age'"),
        ([("age", "~", 2)], "unknown operator"),
        ([("region", "in", "r1")], "needs a list"),
        ({"age": 2}, "filters must be"),
        ("size > 'low'", "ordered categorical 'size' alphabetically"),
    ],
)
def test_invalid_filter_error_names_the_cause(frame, filters, message):
    frame = frame.assign(size=pd.cut(frame.age, 2, labels=["low", "high"]))
    with pytest.raises((ValueError, TypeError), match=message):
        Dataset(frame, "owner", filters=filters)


def test_filter_values_and_column_names_are_escaped():
    frame = pd.DataFrame({'it"s': ["x' OR '1'='1", "b", None], "y": np.arange(3)})
    for term, expected_row_count in [
        (("=", "x' OR '1'='1"), 1),
        (("in", ["b", None]), 2),
        (("not in", []), 3),
        (("is", None), 1),
    ]:
        assert Dataset(frame, "y", filters=[('it"s', *term)]).n_rows == expected_row_count


def test_decimals_dates_and_float32_behave_as_in_duckdb():
    cents = pa.array([10, 20, 30]).cast(pa.decimal128(21, 2)).cast(pa.decimal128(9, 2))
    table = pa.table(
        {
            "d": cents,
            "f": np.float32([0.1, 0.3, 0.4]),
            "day": pa.array([0, 1, 50], pa.date32()),
            "y": [0, 1, 0],
        }
    )
    for condition in (
        "d * 0.01 + 0.2 = 0.3",
        "f <= 0.3",
        "day - date '1970-01-01' > 40",
        "day::text = '1970-01-02'",
    ):
        expected = duckdb.from_arrow(table).filter(condition).shape[0]
        assert (
            0
            < Dataset(table, "y", filters=condition).n_rows
            == Dataset(table, "y").where(condition).n_rows
            == expected
        )


@pytest.mark.parametrize("null_times", [pa.nulls(2), pa.nulls(2, pa.timestamp("ms"))])
def test_date_functions_accept_a_file_of_nulls(null_times, tmp_path):
    for name, times in (("a", null_times), ("b", pa.array([0, 40], pa.date32()))):
        pq.write_table(pa.table({"t": times, "y": [0, 1]}), tmp_path / name)
    assert Dataset(tmp_path, "y", filters="month(t) = 1").n_rows == 1


def test_filtered_predictions_keep_their_index(frame):
    model = make_small_estimator(DecisionTreeRegressor).fit(frame, "noise")
    frame = frame.set_axis(frame.index * 3)
    expected = model.predict_frame(frame[frame.age > 50], keep="age")
    pd.testing.assert_frame_equal(model.predict_frame(frame, keep="age", filters="age > 50"), expected)
    lazy = model.predict_frame(dd.from_pandas(frame, 3), keep="age", filters="age > 50")
    pd.testing.assert_frame_equal(lazy.compute(), expected)


@pytest.mark.parametrize(
    "current_time_sql",
    ["now()", "today()", "current_date", "CURRENT_TIMESTAMP", "ago('1 day')", "opened + age(opened)"],
)
def test_current_time_functions_are_rejected_by_name(frame, current_time_sql):
    condition = f"opened < {current_time_sql}"
    for use_condition in (
        lambda: Dataset(frame, "noise", filters=condition),
        lambda: Dataset(frame, condition),
        lambda: Dataset(frame, "noise").where(condition),
    ):
        with pytest.raises(ValueError, match=r"uses \w+(\(\))?, which depends on the current time"):
            use_condition()


def test_column_may_be_named_current_date(frame):
    renamed = frame.rename(columns={"age": "current_date"})
    assert Dataset(renamed, "noise", filters="current_date > 50").n_rows == (frame.age > 50).sum()


def test_columns_of_an_offset_are_not_features():
    frame = pd.DataFrame({"x": [0, 1] * 5, "exposure": np.arange(1.0, 11), "claims": np.arange(10)})
    model = GradientBoostingRegressor(loss="poisson", n_estimators=2).fit(
        frame, "claims", offset="ln(exposure)"
    )
    assert model.feature_names_in_.tolist() == ["x"]
    explicit_dataset = Dataset(frame, "claims", offset="ln(exposure)", columns=["x", "exposure"])
    assert explicit_dataset.feature_names == ["x", "exposure"]


def test_offset_column_name_is_never_parsed_as_an_expression():
    frame = pd.DataFrame({"a": [0.0, 1], "b": [5.0, 7], "a-b": [0.5, 0.25], "y": [1, 2]})
    model = GradientBoostingRegressor(n_estimators=2).fit(frame, "y", offset="a-b")
    with pytest.raises(ValueError, match="no column 'a-b'"):
        model.predict(frame.drop(columns="a-b"))


@pytest.mark.parametrize("role", ["offset", "target", "weight", "filters"])
def test_log_without_a_base_is_ambiguous(role):
    frame = pd.DataFrame({"x": [0, 1], "size": [20.0, 30.0], "y": [1, 2]})
    suffix = " > 0" if role == "filters" else ""
    with pytest.raises(ValueError, match=r"ambiguous.*ln\(\) or log10\(\)"):
        Dataset(frame, **{"target": "y", role: f"LOG(size){suffix}"})
    assert Dataset(frame, **{"target": "y", role: f"log(2, size){suffix}"}).n_rows == 2

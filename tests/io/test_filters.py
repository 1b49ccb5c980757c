"""Tests of Hive partition columns, and of row filters with predicate pushdown."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_loans, make_small_estimator, write_parquet_files


def fit_tree(*arguments):
    return make_small_estimator(DecisionTreeClassifier).fit(*arguments)


@pytest.fixture
def hive_dataset(tmp_path):
    """Return a Hive-partitioned directory, and its rows in file order."""
    rng = np.random.default_rng(0)
    frame = make_loans(900)[["age", "income", "opened", "region"]]
    frame["month"], frame["city"] = rng.choice([2, 9, 10], 900), rng.choice(["007", "A/B é", None], 900)
    frame["y"] = (frame.month > 5) ^ (frame.city == "007") ^ (frame.age > 60)
    frame = frame.sort_values(["month", "city", "age"], ignore_index=True)
    frame.to_parquet(tmp_path / "hive", partition_cols=["month", "city"], index=False, row_group_size=20)
    return tmp_path / "hive", frame


def test_hive_partition_values_are_columns(hive_dataset, backend):
    directory, frame = hive_dataset
    expected = fit_tree(frame, "y")
    dataset = pyarrow.dataset.dataset(directory, partitioning="hive")
    for source in (
        directory,
        f"{directory}/month=*/*/*.parquet",
        sorted(directory.iterdir(), key=lambda path: int(path.name[6:])),
    ):
        assert_same_model(fit_tree(source, "y"), expected)
    for arrow_dataset in (dataset, dataset.filter(pyarrow.dataset.field("age") > 30)):
        assert_same_model(fit_tree(arrow_dataset, "y"), fit_tree(arrow_dataset.to_table(), "y"))
        assert expected.predict_frame(arrow_dataset, keep="month").shape[1] == 4
    assert_same_model(
        fit_tree(directory, "month"), fit_tree(frame[[*frame.columns.drop("city"), "city"]], "month")
    )


def test_hive_partitions_above_the_path_are_available_but_not_default_features(hive_dataset):
    directory, frame = hive_dataset
    model, rows = fit_tree(directory, "y"), frame.query("month == 9 and city == '007'")
    assert model.predict(directory / "month=9" / "city=007").tolist() == model.predict(rows).tolist()
    assert Dataset(directory / "month=9", "y").feature_names == ["age", "income", "opened", "region", "city"]


def test_hive_partition_is_overridden_by_a_stored_column(tmp_path):
    frame = pd.DataFrame({"seed": [1, 2, 3], "y": [0, 1, 1]})
    write_parquet_files(frame, tmp_path / "seed=0", 3)
    assert Dataset(tmp_path, "y", filters="seed > 1").n_rows == 2


FILTERS = [
    [("month", "<=", 9), ("age", ">", 50)],
    [[("month", "==", 2)], [("age", "<", 25), ("city", "in", ["007"])]],
    [("region", "not in", ["r1", "r2"]), ("income", ">=", np.float64(20_000))],
    [("opened", "<", pd.Timestamp("2021-01-01")), ("city", "!=", "007")],
]


@pytest.mark.parametrize("filters", FILTERS)
def test_filters_select_the_same_rows_as_pyarrow(hive_dataset, filters):
    directory, frame = hive_dataset
    rows = pa.Table.from_pandas(frame).filter(pq.filters_to_expression(filters))
    for data in (directory, frame):
        assert_same_model(fit_tree(Dataset(data, "y", filters=filters)), fit_tree(rows, "y"))


def test_filters_skip_directories_and_row_groups(hive_dataset, backend):
    directory, frame = hive_dataset
    for path in directory.rglob("*.parquet"):
        content, footer = bytearray(path.read_bytes()), pq.read_metadata(path)
        for group in map(footer.row_group, range(footer.num_row_groups)):
            if group.column(0).statistics.min > 40:
                start = group.column(1).data_page_offset
                content[start : start + 30] = b"\xff" * 30
        path.write_bytes(b"damaged" if "month=2" in str(path) else content)
    expected = fit_tree(frame.query("month > 2 and age <= 40"), "y")
    for filters in (
        [("month", ">", 2), ("age", "<=", 40)],
        "month IN (9, 10) AND 40 >= age",
        "month * 2 > 4 AND age BETWEEN 0 AND 40",
    ):
        assert_same_model(fit_tree(Dataset(directory, "y", filters=filters)), expected)
    with pytest.raises(ValueError, match=r"Cannot read .*month=9"):
        Dataset(directory, "y", filters="month > 2")


def test_filters_keep_rows_if_the_statistics_contain_nan(shared):
    model = DecisionTreeRegressor().fit(pd.DataFrame({"x": [0.0]}), [0])
    path = shared / "parquet-writers" / "nan_in_stats.parquet"
    assert model.predict_frame(path, keep="x", filters="x > 0").compute().x.tolist() == [1]


def test_hive_identifiers_keep_their_leading_zeros(tmp_path):
    frame = pd.DataFrame(
        {"x": 0, "zip": ["01234", "02134", "90210"], "month": ["01", "02", "10"], "y": [0, 1, 0]}
    )
    frame.to_parquet(tmp_path / "rows", partition_cols=["zip", "month"])
    assert_same_model(fit_tree(tmp_path / "rows", "y"), fit_tree(frame.astype({"month": int}), "y"))


@pytest.mark.slow
def test_pushdown_keeps_every_matching_row(tmp_path):
    columns = {
        "word": ["APPLE", "Banana", "apple", "cherry", "Ápple", "é"],
        "code": ["007", "09", "1", "10", "7", "7.0"],
        "day": ["2024-01-02", "2024-1-2", "2024-01-10", "2024-10-01", "2024-2-1", "2025-01-01"],
        "x": np.float32([0.1, 0.1, 0.3, 0.7, np.nan, 2**24]),
        "count": [1, 2, 2**53, 2**53 + 1, 2**53 + 2, 2**62],
    }
    table = pa.table(columns | {"id": range(6)})
    conditions = [
        "word = 'apple' COLLATE NOCASE",
        "word COLLATE NOCASE = 'apple'",
        "word < 'b' COLLATE NOCASE",
        "word = 'Apple' COLLATE NOCASE.NOACCENT",
        "word IN ('banana', 'x' COLLATE NOCASE)",
        "word BETWEEN 'a' AND 'c' COLLATE NOCASE",
        "code = 7",
        "code IN ('9', 7)",
        "day = DATE '2024-01-02'",
        "day IN ('2024-02-01', DATE '2025-01-01')",
        "x = 0.1",
        "x IN (0.7, 16777217)",
        "x BETWEEN 0.7 AND 1e30",
        "x BETWEEN -1e30 AND 0.3",
        "count IN (9007199254740992, 1e30)",
        "count BETWEEN 9007199254740993 AND 1e30",
    ]
    model = DecisionTreeRegressor().fit(table.select(["id"]), range(6))
    for size in (1, 2, 3):
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=size)
        for condition in conditions:
            expected = model.predict_frame(table, keep="id", filters=condition).id.tolist()
            actual = model.predict_frame(tmp_path, keep="id", filters=condition).compute().id.tolist()
            assert actual == expected != [], condition

"""Every input format gives the same model, and invalid input raises a specific error."""

import os

import dask.array as da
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
    return make_loans(600)[[*FEATURES, "grade"]]


def fit_tree(*arguments):
    return make_small_estimator(DecisionTreeClassifier).fit(*arguments)


def test_paths_globs_lists_and_urls_give_the_same_model(frame, tmp_path):
    directory = write_parquet_files(frame, tmp_path / "loans", 11)
    (directory / "_SUCCESS").touch()
    (directory / ".part.0.parquet.crc").write_bytes(b"checksum")
    files = [directory / f"part.{index}.parquet" for index in range(11)]
    for data in (
        directory,
        str(directory) + "/",
        f"{directory}/*.parquet",
        files,
        directory.as_uri(),
        os.path.relpath(directory),
    ):
        assert_same_model(fit_tree(data, "grade"), fit_tree(frame, "grade"))


def test_pandas_dtypes_and_arrow_tables_give_the_same_model(frame):
    expected = fit_tree(frame, "grade")
    assert_same_model(fit_tree(pa.Table.from_pandas(frame), "grade"), expected)
    assert_same_model(fit_tree(frame[FEATURES], frame.grade.tolist()), expected)
    assert_same_model(fit_tree(frame.astype({"region": "category", "grade": "category"}), "grade"), expected)
    assert_same_model(fit_tree(frame.convert_dtypes(dtype_backend="pyarrow"), "grade"), expected)
    assert_same_model(fit_tree(frame.convert_dtypes(), "grade"), expected)


def test_array_dtypes_and_layouts_give_the_same_model():
    X = np.random.default_rng(0).integers(0, 50, (300, 4))
    y = X[:, 0] > X[:, 3]
    for variant in (X.astype(np.float32), np.asfortranarray(X), X.tolist(), da.from_array(X, (70, 2))):
        assert_same_model(fit_tree(variant, y), fit_tree(X, y))


def test_files_may_differ_in_types_and_column_order(tmp_path):
    tables = [
        {"x": pa.array([1, 2], pa.int32()), "s": pa.array(["a", "b"]), "y": [0, 1]},
        {"y": [1, 0], "s": pa.nulls(2), "x": [2.5, 0.5]},
        {"x": pa.array([], pa.int32()), "s": pa.array([], pa.string()), "y": pa.array([], pa.int64())},
    ]
    for index, table in enumerate(tables):
        pq.write_table(pa.table(table), tmp_path / f"{index}.parquet")
    combined = pd.DataFrame({"x": [1, 2, 2.5, 0.5], "s": ["a", "b", None, None], "y": [0, 1, 1, 0]})
    assert_same_model(fit_tree(tmp_path, "y"), fit_tree(combined, "y"))


def test_stored_index_is_not_a_feature(frame, tmp_path):
    frame = frame.sample(frac=1, random_state=0)
    frame.to_parquet(tmp_path / "shuffled.parquet")
    assert_same_model(fit_tree(tmp_path, "grade"), fit_tree(frame, "grade"))


@pytest.mark.parametrize(
    "pair",
    [
        [2**24, 2**24 + 1],
        [2**53, 2**53 + 1],
        [0, 1e-7],
        [1.0, np.nextafter(1.0, 2)],
        [-np.inf, np.inf],
        [1e308, np.inf],
        [7, np.nan],
        ["a", None],
        pd.to_datetime(["2024-01-01 00:00:00", "2024-01-01 00:00:01"]),
    ],
    ids=str,
)
def test_two_close_values_are_distinguished(pair):
    X = pd.DataFrame({"x": pair})
    assert DecisionTreeClassifier().fit(X, [0, 1]).predict(X).tolist() == [0, 1]


def test_missing_values_go_to_the_child_of_their_class():
    X = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6, np.nan, np.nan]})
    for label in (0, 1):
        tree = DecisionTreeClassifier(max_depth=1).fit(X, [0, 0, 1, 1, 1, 1, label, label])
        assert tree.predict(X).tolist() == [0, 0, 1, 1, 1, 1, label, label]


def test_numeric_column_can_be_declared_categorical():
    X = pd.DataFrame({"code": np.arange(60) % 6})
    tree = DecisionTreeClassifier(max_depth=1).fit(Dataset(X, X.code % 2, categorical="code"))
    assert tree.score(X.astype(float), X.code % 2) == 1


def test_rows_with_null_target_or_zero_weight_are_dropped(frame):
    with_nulls = frame.assign(grade=frame.grade.mask(frame.index % 5 == 0))
    with pytest.warns(UserWarning, match="120 rows with a null target"):
        model = fit_tree(with_nulls, "grade")
    assert model.n_unlabelled_ == 120
    assert_same_model(model, fit_tree(with_nulls.dropna(subset="grade"), "grade"))
    assert_same_model(model, fit_tree(frame, "grade", with_nulls.grade.notna()))
    assert "120 rows with a null target" in repr(Dataset(with_nulls, "grade"))


def test_dataset_is_read_once_for_many_fits(frame, tmp_path, backend):
    write_parquet_files(frame, tmp_path, 1)
    with Dataset(tmp_path, "age", drop=["grade", "noise"]) as data:
        (tmp_path / "part.0.parquet").unlink()
        for estimator in (
            make_small_estimator(DecisionTreeRegressor),
            make_small_estimator(GradientBoostingRegressor),
        ):
            assert list(estimator.fit(data).feature_names_in_) == ["income", "region", "owner", "opened"]
    with pytest.raises(ValueError, match="closed"):
        fit_tree(data)


def test_rewritten_file_is_not_served_from_a_cache(frame, tmp_path, backend):
    for rows in (frame[:300], frame[300:]):
        assert_same_model(fit_tree(write_parquet_files(rows, tmp_path, 1), "grade"), fit_tree(rows, "grade"))


X = pd.DataFrame({"height": [1.0, 2.0], "label": [0, 1]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, "lable"), "no column 'lable'.*Did you mean 'label'"),
        ((X[:0], "label"), "no rows"),
        ((X, [np.nan, np.nan]), "null in all"),
        ((X, [1, np.inf]), "infinite"),
        ((X, [0.5, 1.5]), "continuous. Use a regressor"),
        ((X, [0, 1, 0]), "inconsistent numbers of samples"),
        ((X, "label", [1, -1]), "negative weight"),
        ((X, "label", [1, np.nan]), "missing weight"),
        ((X[["label"]], "label"), "no feature column in the data"),
        ((X.assign(tags=[[1], [2]]), "label"), r"'tags' has type list.*drop=\['tags'\]"),
        ((X.assign(mixed=[1, "a"]), "label"), "'mixed' must hold values of one type"),
        ((pd.concat([X, X.height], axis=1), "label"), "'height' appears 2 times"),
        (("/no/such/directory", "label"), "no Parquet or CSV files at /no/such/directory"),
        ((np.arange(2000)[:, None], np.arange(2000)), "limit of 1024 classes"),
    ],
)
def test_invalid_input_raises_a_specific_error(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_tree(*arguments)


def test_invalid_parameter_is_named_in_the_error():
    with pytest.raises(ValueError, match="'max_depth' parameter"):
        DecisionTreeClassifier(max_depth=0).fit(X, "label")
    with pytest.raises(ValueError, match="class_weight names 'yes'"):
        DecisionTreeClassifier(class_weight={"yes": 2}).fit(X, "label")
    with pytest.raises(ValueError, match="already binned"):
        DecisionTreeClassifier(max_bins=7).fit(Dataset(X, "label"))
    with pytest.raises(ValueError, match="a regressor needs numbers"):
        DecisionTreeRegressor().fit(X, ["a", "b"])


def test_invalid_file_among_valid_ones_is_named_in_the_error(frame, tmp_path, backend):
    damaged = write_parquet_files(frame, tmp_path, 3) / "part.1.parquet"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"Cannot read .*part\.1\.parquet"):
        fit_tree(tmp_path, "grade")
    frame.assign(age="old").to_parquet(damaged)
    with pytest.raises(
        TypeError, match=r"'age' contains integers in .*part\.0\.parquet but strings in .*part\.1"
    ):
        fit_tree(tmp_path, "grade")


def test_stored_index_is_a_feature_if_listed_in_columns(tmp_path):
    frame = make_loans(200)[["age", "late"]].assign(id=np.arange(200)[::-1] ** 2).set_index("id")
    frame.to_parquet(tmp_path / "rows.parquet")
    assert Dataset(tmp_path / "rows.parquet", "late").feature_names == ["age"]
    assert Dataset(tmp_path / "rows.parquet", "late", columns=["id", "age"]).feature_names == ["id", "age"]


@pytest.mark.parametrize(
    ("values", "other_type"), [(np.array([True, False]), int), (np.float32([0.1, 0.2]), float)]
)
def test_numeric_categories_match_by_value_in_any_dtype(values, other_type):
    frame = pd.DataFrame({"x": values, "y": ["a", "b"]})
    tree = DecisionTreeClassifier().fit(Dataset(frame, "y", categorical="x"))
    assert tree.predict(frame.astype({"x": other_type})).tolist() == ["a", "b"]


def test_bytes_targets_integer_column_labels_and_uint64_targets():
    X, labels = np.array([[0], [1]]), np.array([b"a", b"b"])
    assert DecisionTreeClassifier().fit(X, labels).score(X, labels) == 1
    assert DecisionTreeClassifier().fit(pd.DataFrame([[5, 0], [6, 1]]), 1).feature_names_in_.tolist() == ["0"]
    with pytest.raises(ValueError, match=r"2\*\*63 or more"):
        DecisionTreeClassifier().fit(X, np.array([2**63, 2**63 + 1], np.uint64))


@pytest.mark.parametrize("dtype", [float, int])
def test_masked_value_is_missing(dtype):
    X = np.ma.masked_array(np.ones((20, 1), dtype), np.arange(20) < 8)
    tree = DecisionTreeClassifier().fit(X, X.mask[:, 0])
    assert (
        tree.predict(X[6:10]).tolist()
        == tree.predict([[np.nan], [np.nan], [1], [1]]).tolist()
        == [1, 1, 0, 0]
    )

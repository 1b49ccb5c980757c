"""The content and column types of the Parquet files that `write_predictions` produces."""

import datetime
import os
import tracemalloc
from decimal import Decimal

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dasktree as dt
from dasktree.utils.filesystem import resolve_url
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)


@pytest.fixture(scope="module")
def frame():
    return make_loans(3000).assign(id=np.arange(3000))


@pytest.fixture(scope="module")
def model(frame):
    return make_small_estimator(dt.GradientBoostingClassifier).fit(frame[FEATURES], frame.grade)


def test_written_predictions_match_predict_frame(model, frame, tmp_path, backend):
    expected = model.predict_frame(frame, keep=["id", "region"])
    sources = write_parquet_files(frame, tmp_path / "in", 12), to_dask_frame(frame, [0, 2000, 0, 1000]), frame
    for index, source in enumerate(sources):
        output_directory = tmp_path / "new" / str(index)
        n_rows, columns = model.write_predictions(source, output_directory, keep=["id", "region"])
        assert (n_rows, columns) == (3000, list(expected))
        assert pd.read_parquet(output_directory).to_csv() == expected.to_csv()
        assert all(name.startswith("part.") for name in os.listdir(output_directory))


def test_overwrite_is_required_and_replaces_only_predictions(model, frame, tmp_path):
    data, output_directory = write_parquet_files(frame, tmp_path / "in", 2), tmp_path / "output"
    model.write_predictions(to_dask_frame(frame, [1000] * 3), output_directory, keep=FEATURES)
    with pytest.raises(FileExistsError, match="already exists"):
        model.write_predictions(data, output_directory)
    with pytest.raises(FileExistsError, match="is the data"):
        model.write_predictions(output_directory, output_directory, overwrite=True)
    with pytest.raises(FileExistsError, match="not a file of predictions"):
        model.write_predictions(frame, data, overwrite=True)
    with pytest.raises(TypeError, match="'age' contained numbers"):
        model.write_predictions(frame.astype({"age": str}), output_directory, overwrite=True)
    assert len(os.listdir(output_directory)) == 3
    assert len(pd.read_parquet(output_directory)) == len(pd.read_parquet(data)) == 3000
    model.write_predictions(frame[:10], output_directory, overwrite=True)
    assert pd.read_parquet(output_directory).prediction.tolist() == model.predict(frame[:10]).tolist()


def test_each_worker_receives_the_model_once(model, frame, tmp_path, client):
    def count_model_transfers(dask_worker):
        return sum(
            "dasktree-model" in str(key)
            for transfer in dask_worker.transfer_incoming_log
            for key in transfer["keys"]
        )

    initial_counts = client.run(count_model_transfers)
    model.write_predictions(to_dask_frame(frame, [75] * 40), tmp_path / "output")
    transfer_counts = [
        count - initial_counts[worker] for worker, count in client.run(count_model_transfers).items()
    ]
    assert len(os.listdir(tmp_path / "output")) == 40
    assert max(transfer_counts) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "last_value", ["a", 3, datetime.date(2020, 1, 1), Decimal("1.25"), [1, 2], {"a": 1}], ids=repr
)
def test_kept_object_column_type_is_inferred_from_all_rows(last_value, tmp_path):
    rows = pd.DataFrame(
        {"x": np.arange(140_000.0), "kept": pd.Series([None] * 139_999 + [last_value], dtype=object)}
    )
    tree = dt.DecisionTreeRegressor().fit(rows[["x"]][:9], rows.x[:9])
    with dask.config.set({"dataframe.convert-string": False}):
        dask_frame = to_dask_frame(rows[-9:], [0, 4, 5])
    for index, (source, filters) in enumerate([(rows, None), (rows, "x > 139000"), (dask_frame, None)]):
        tree.write_predictions(source, tmp_path / str(index), keep=["kept"], filters=filters)
        kept = pq.read_table(tmp_path / str(index))["kept"]
        assert (kept[-1].as_py(), kept.null_count) == (last_value, len(kept) - 1)


@pytest.mark.parametrize("labels", [["a", "b/\0"], [False, True], [-3, 2**62], [1.0, 2.0]], ids=repr)
def test_labels_keep_their_type_after_an_empty_partition(labels, tmp_path):
    rows = pd.DataFrame({"x": [0.0, 1.0] * 4})
    dt.DecisionTreeClassifier().fit(rows, labels * 4).write_predictions(to_dask_frame(rows, [0, 8]), tmp_path)
    assert list(map(repr, pq.read_table(tmp_path)["prediction"].to_pylist())) == list(map(repr, labels * 4))


def test_multiindex_columns_can_be_kept():
    rows = pd.DataFrame(np.eye(2), columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]))
    result = dt.DecisionTreeRegressor().fit(rows, [3, 4]).predict_frame(rows, keep=[("a", 2)])
    assert result.to_dict("list") == {"('a', 2)": [0, 1], "prediction": [3, 4]}


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_output_directory_name_is_not_a_glob_pattern(storage, model, frame, tmp_path, request):
    output_directory = f"{request.getfixturevalue('bucket') if storage == 's3' else tmp_path}/run[1] *?"
    model.write_predictions(to_dask_frame(frame, [1000] * 3), f"{output_directory}/")
    model.write_predictions(frame[:10], output_directory, overwrite=True)
    filesystem, path = resolve_url(output_directory)
    (part,) = filesystem.ls(path, detail=False)
    written = pq.read_table(pa.py_buffer(filesystem.cat_file(part)))
    assert written["prediction"].to_pylist() == model.predict(frame[:10]).tolist()


def test_partitions_emptied_by_a_filter_have_the_same_schema(tmp_path):
    rows = pd.DataFrame({"x": np.arange(300_000.0), "kept": pd.Categorical(["a", "b"] * 150_000)})
    tree = dt.DecisionTreeRegressor(n_jobs=2).fit(rows[["x"]][:9], rows.x[:9])
    for source in (rows, pa.table(rows)):
        tree.write_predictions(source, tmp_path, keep=["kept"], overwrite=True, filters="x >= 299998")
        assert len(os.listdir(tmp_path)) == 2
        assert pd.read_parquet(tmp_path).kept.tolist() == ["a", "b"]


def test_many_classes_are_predicted_in_small_batches(tmp_path):
    rows = pd.DataFrame({"x": np.arange(130_000.0) % 100})
    tree = dt.DecisionTreeClassifier().fit(rows[:1000], rows.x[:1000].astype(int))
    data = write_parquet_files(rows, tmp_path, 1)
    tree.predict(data)
    tracemalloc.start()
    try:
        predicted = tree.predict(data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 130_000 * 100 * 8  # The size of the float64 probabilities of all rows and classes.
    np.testing.assert_array_equal(predicted, rows.x)

"""Jobs that strain memory finish on two 700 MB workers, with Dask's default thresholds and no restart."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from dasktree import Dataset, DecisionTreeClassifier
from tests.helpers.clusters import start_cluster
from tests.helpers.datasets import write_parquet_files

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def small_workers():
    with start_cluster([1, 1], memory_limit="700MB") as client, client.as_current():
        process_ids = client.run(os.getpid)
        yield
        assert client.run(os.getpid) == process_ids


def make_multiclass_frame(n_rows, n_classes):
    rng = np.random.default_rng(0)
    y = rng.permutation(n_rows) % n_classes
    features = rng.normal(size=(n_rows, 3)) + 3 * rng.normal(size=(n_classes, 3))[y]
    return pd.DataFrame(features).add_prefix("x").assign(y=y)


def test_fit_on_20000_columns(tmp_path):
    x = np.random.default_rng(0).standard_normal((20_000, 4000), np.float32)
    table = pa.table({f"x{index}": column for index, column in enumerate(x)} | {"y": x[-1] > 0})
    pq.write_table(table, tmp_path / "data.parquet", use_dictionary=False)
    model = DecisionTreeClassifier(max_depth=2).fit(tmp_path, "y")
    assert model.feature_importances_.argmax() == 19_999
    assert model.score(tmp_path, "y") > 0.99


@pytest.mark.parametrize("n_distinct", [150, 200_000])
def test_fit_and_write_predictions_on_long_strings(n_distinct, tmp_path):
    codes = np.arange(200_000) % n_distinct
    strings = pa.array((f"{code:010}" * 500 for code in codes), pa.string(), size=len(codes))
    pq.write_table(pa.table({"text": strings, "y": codes % 2}), tmp_path / "data.parquet")
    model = DecisionTreeClassifier(max_depth=2).fit(tmp_path / "data.parquet", "y")
    assert model.score(tmp_path / "data.parquet", "y") == (1.0 if n_distinct == 150 else 0.5)
    model.write_predictions(tmp_path / "data.parquet", tmp_path / "output", keep=["text"])
    assert pq.read_table(tmp_path / "output")["text"].equals(pa.chunked_array([strings]))


def test_evaluate_1000_groups_of_20_classes(tmp_path):
    frame = make_multiclass_frame(400_000, 20)
    model = DecisionTreeClassifier(max_depth=10).fit(frame[:50_000], "y")
    frame["group"] = np.arange(len(frame)) % 1000
    by_group = model.evaluate(write_parquet_files(frame, tmp_path, 4), "y", by="group").by_group
    for group in (0, 999):
        rows = frame[frame.group == group]
        expected = roc_auc_score(rows.y, model.predict_proba(rows), multi_class="ovr")
        assert by_group.roc_auc[group] == pytest.approx(expected)


def test_fit_an_unlimited_tree_on_1024_classes(tmp_path):
    frame = make_multiclass_frame(20_000, 1024)
    with Dataset(write_parquet_files(frame, tmp_path, 2), "y") as data:
        model = DecisionTreeClassifier().fit(data)
    assert model.score(frame, "y") > 0.99


def test_predict_frame_keeps_strings_that_exceed_a_workers_memory(tmp_path):
    n_rows, string_bytes = 160_000, 5000
    codes = np.arange(n_rows) % 150
    strings = pa.array((f"{code:010}" * (string_bytes // 10) for code in codes), pa.string(), size=n_rows)
    pq.write_table(pa.table({"text": strings, "x": codes}), tmp_path / "data.parquet")
    model = DecisionTreeClassifier(max_depth=2).fit(pd.DataFrame({"x": codes}), codes > 70)
    predictions = model.predict_frame(tmp_path / "data.parquet", keep=["text"])
    assert predictions.text.str.len().sum().compute() == n_rows * string_bytes

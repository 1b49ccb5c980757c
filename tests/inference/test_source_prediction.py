"""Prediction on in-memory data, Dask collections and files."""

import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, r2_score

from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor, GradientBoostingClassifier
from dasktree.inference import result_partitioning
from tests.helpers import brute_force
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)
from tests.helpers.schedulers import fail_on_compute


@pytest.fixture(scope="module")
def new_rows():
    """Test rows with a non-default index and a category that does not occur in training."""
    frame = make_loans(900, seed=1).set_axis(np.arange(900)[::-1] * 3)
    frame.loc[frame.index[::7], "region"] = "never seen"
    return frame


@pytest.fixture(scope="module")
def model():
    frame = make_loans(2000)
    return make_small_estimator(GradientBoostingClassifier).fit(frame[FEATURES], frame.grade)


def test_prediction_equals_a_reference_traversal(new_rows):
    frame = make_loans(3000)
    tree = DecisionTreeRegressor().fit(frame[FEATURES], frame.risk)
    expected = brute_force.predict_tree(tree.model_, tree.model_.trees[0], new_rows)
    np.testing.assert_array_equal(tree.predict(new_rows), expected[:, 0])


@pytest.mark.slow
def test_node_sample_counts_match_the_routed_training_rows():
    frame = make_loans(5000)
    tree = DecisionTreeRegressor(max_depth=9, max_bins=16).fit(frame[FEATURES], frame.risk)
    masks = brute_force.compute_node_masks(tree.model_, tree.model_.trees[0], frame)
    assert [mask.sum() for mask in masks] == tree.to_frame().n_samples.tolist()


def test_columns_match_by_name_and_categories_by_value(model, new_rows):
    expected = model.predict_proba(new_rows[FEATURES])
    regions = sorted(new_rows.region.dropna().unique(), reverse=True)
    reordered = new_rows[new_rows.columns[::-1]].astype(
        {"region": pd.CategoricalDtype(regions), "age": "float32"}
    )
    np.testing.assert_array_equal(model.predict_proba(reordered), expected)
    with pytest.raises(ValueError, match="no column 'noise'"):
        model.predict(new_rows.drop(columns="noise"))
    with pytest.raises(TypeError, match="'age' contained numbers in training but contains strings"):
        model.predict(new_rows.astype({"age": str}))


def test_dask_frames_are_predicted_lazily_with_their_index(model, new_rows, backend):
    with dask.config.set(scheduler=fail_on_compute):
        dask_frame = to_dask_frame(new_rows, [400, 0, 500])
        labels, probabilities = model.predict(dask_frame), model.predict_proba(dask_frame)
    labels, probabilities = dask.compute(labels, probabilities)
    assert labels.index.tolist() == probabilities.index.tolist() == new_rows.index.tolist()
    assert labels.tolist() == model.predict(new_rows).tolist()
    assert probabilities.columns.tolist() == ["probability_A", "probability_B", "probability_C"]
    np.testing.assert_array_equal(probabilities, model.predict_proba(new_rows))


def test_dask_arrays_are_predicted_lazily(backend):
    X = np.random.default_rng(0).normal(size=(200, 4))
    tree = DecisionTreeClassifier(max_depth=3).fit(X, np.digitize(X.sum(axis=1), [-1, 1]))
    with dask.config.set(scheduler=fail_on_compute):
        dask_array = da.from_array(X, chunks=(70, 3))
        labels, probabilities = tree.predict(dask_array), tree.predict_proba(dask_array)
    assert (labels.shape, probabilities.shape) == ((200,), (200, 3))
    np.testing.assert_array_equal(labels.compute(), tree.predict(X), strict=True)
    np.testing.assert_array_equal(probabilities.compute(), tree.predict_proba(X), strict=True)


def test_lazy_predictions_can_be_assigned_to_their_frame(model, new_rows, tmp_path):
    dask_frame = dd.read_parquet(write_parquet_files(new_rows, tmp_path, 9))
    result = dask_frame.assign(predicted=model.predict(dask_frame))[["age", "predicted"]].compute()
    assert result.predicted.tolist() == model.predict(new_rows).tolist()


def test_files_are_predicted_in_order(model, new_rows, tmp_path, backend):
    directory = write_parquet_files(new_rows, tmp_path, 11)
    np.testing.assert_array_equal(model.predict(directory), model.predict(new_rows))
    expected = model.predict_frame(new_rows, keep=["region", "age"])
    assert expected.index.equals(new_rows.index)
    assert expected.columns.tolist()[:3] == ["region", "age", "prediction"]
    actual = model.predict_frame(directory, keep=["region", "age"]).compute()
    assert actual.to_csv(index=False) == expected.to_csv(index=False)


def test_single_leaf_tree_predicts_a_constant_and_accepts_zero_rows(new_rows):
    single_leaf = DecisionTreeRegressor().fit(new_rows[FEATURES], np.full(len(new_rows), 2.5))
    assert single_leaf.predict(new_rows[:3]).tolist() == [2.5] * 3
    assert single_leaf.predict(new_rows[:0]).shape == (0,)
    assert not single_leaf.feature_importances_.any()


@pytest.mark.parametrize("labels", [[True, False], [3, -7], ["no", "yes"], [2.0, 5.0]], ids=str)
def test_predicted_labels_keep_their_type(labels):
    predicted = DecisionTreeClassifier().fit([[0], [1]], labels).predict([[0], [1]]).tolist()
    assert [(label, type(label)) for label in predicted] == [(label, type(label)) for label in labels]


def test_score_accepts_every_input_of_fit(model, new_rows, tmp_path, backend):
    tree = make_small_estimator(DecisionTreeRegressor).fit(new_rows[FEATURES], new_rows.risk)
    dask_frame = to_dask_frame(new_rows, [100, 0, 800])
    directory = write_parquet_files(new_rows, tmp_path, 3)
    for fitted, target, metric in ((model, "grade", accuracy_score), (tree, "risk", r2_score)):
        expected = pytest.approx(
            metric(new_rows[target], fitted.predict(new_rows), sample_weight=new_rows.weight)
        )
        assert fitted.score(new_rows[FEATURES], new_rows[target], new_rows.weight) == expected
        assert fitted.score(dask_frame[FEATURES], dask_frame[target], dask_frame.weight) == expected
        assert fitted.score(directory, target, "weight") == expected
        assert fitted.score(Dataset(directory, target, weight="weight")) == expected
    with pytest.raises(TypeError, match="predicts strings"):
        model.score(new_rows, "age")


def test_lazy_predictions_can_be_compared_with_their_frame(tmp_path, backend):
    frame = make_loans(2000).assign(old=lambda rows: rows.age > 50)
    model = DecisionTreeClassifier().fit(frame[FEATURES], frame.old)
    files = dd.read_parquet(write_parquet_files(frame, tmp_path, 8))
    for rows in (files, files[files.owner]):
        assert (model.predict(rows) == rows.old).mean().compute() == 1
        joined = rows.assign(predicted=model.predict(rows))[["old", "predicted"]].compute()
        assert joined.old.tolist() == joined.predicted.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("string_bytes", [1000, 150_000])
def test_partitions_are_split_by_the_size_of_kept_strings(dtype, string_bytes, tmp_path, monkeypatch):
    n_rows, max_bytes = 3_000_000 // string_bytes, 100_000
    strings = pd.Series([str(row % 7) * string_bytes for row in range(n_rows)], dtype=dtype)
    frame = pd.DataFrame({"x": np.arange(n_rows), "text": strings})
    tree = DecisionTreeRegressor(max_depth=2).fit(frame[["x"]], frame.x)
    monkeypatch.setattr(result_partitioning, "MIN_RESULT_BYTES", max_bytes)
    with dask.config.set({"dasktree.memory-limit": "1MB"}):
        predictions = tree.predict_frame(write_parquet_files(frame, tmp_path, 2), keep=["x", "text"])
    row_counts = predictions.map_partitions(len).compute()
    assert 1 <= row_counts.min() <= row_counts.max() <= max(max_bytes // string_bytes, 1)
    result = predictions.compute()
    assert result.text.tolist() == strings.tolist()
    assert result.prediction.tolist() == tree.predict(frame).tolist()


@pytest.mark.long
def test_predict_proba_on_files_does_not_duplicate_its_result_in_memory(tmp_path):
    frame = pd.DataFrame({"x": np.arange(1_000_000) % 50})
    write_parquet_files(frame, tmp_path, 40)
    program = f"""
import dasktree, pandas
from tests.helpers.peak_memory import get_peak_memory
model = dasktree.DecisionTreeClassifier(n_jobs=2).fit(pandas.DataFrame(dict(x=range(50))), range(50))
model.predict_proba({str(tmp_path / "part.0.parquet")!r})
initial_peak = get_peak_memory()
probabilities = model.predict_proba({str(tmp_path)!r})
print((get_peak_memory() - initial_peak) / probabilities.nbytes)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert float(output) < 1.4  # The peak memory increase, relative to the size of the result.

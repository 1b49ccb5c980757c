"""Large models are compiled, sent, saved and loaded in chunks. Reduced chunk sizes keep the tests fast."""

import tracemalloc
from dataclasses import replace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.cluster import transfer
from dasktree.cluster.client import ClusterBackend
from dasktree.inference import model_transfer
from dasktree.model import ensemble
from dasktree.model.predictors.bit_sliced import BitSlicedPredictor
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_cluster, start_low_memory_cluster
from tests.helpers.datasets import FEATURES, make_loans, write_parquet_files
from tests.helpers.fault_injection import assert_no_leaked_resources, list_unlinked_files

FRAME = make_loans(6000)[[*FEATURES, "grade"]]
FOREST = dt.RandomForestClassifier(n_estimators=8)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_parquet_files(FRAME, tmp_path_factory.mktemp("loans"), 2)


@pytest.fixture(scope="module")
def forest():
    return clone(FOREST).fit(FRAME, "grade")


def copy_with_model(estimator, **changes):
    """Return a copy of a fitted estimator, whose model has the fields `changes` and is not yet compiled."""
    copy = clone(estimator)
    vars(copy).update(vars(estimator), model_=replace(estimator.model_, **changes))
    return copy


def split_into_chunks(estimator, monkeypatch, chunk_bytes):
    """Return a copy whose model is compiled in several chunks."""
    monkeypatch.setattr(ensemble, "_CHUNK_BYTES", chunk_bytes)
    copy = copy_with_model(estimator)
    assert len(estimator.model_.chunks) == 1
    assert len(copy.model_.chunks) > 2
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_chunked_model_predicts_identically_on_every_backend(
    backend, kind, forest, directory, monkeypatch, tmp_path
):
    if kind == "forest":
        unchunked, chunk_bytes = forest, 2**17
    else:
        unchunked, chunk_bytes = dt.GradientBoostingClassifier(n_estimators=40).fit(FRAME, "grade"), 2**16
    expected = unchunked.predict_proba(FRAME)
    monkeypatch.setattr("dasktree.cluster.client._GATHER_BYTES", 1)
    chunked = split_into_chunks(unchunked, monkeypatch, chunk_bytes)
    assert isinstance(chunked.model_.chunks[0], BitSlicedPredictor) == (kind == "boosting")
    np.testing.assert_array_equal(chunked.predict_proba(FRAME[:10]), expected[:10])
    np.testing.assert_array_equal(chunked.predict_proba(directory), expected)
    np.testing.assert_array_equal(chunked.predict_proba(dd.read_parquet(directory)).compute(), expected)
    np.testing.assert_array_equal(chunked.apply(directory), unchunked.apply(FRAME))
    chunked.write_predictions(directory, tmp_path / "predictions")
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "predictions").iloc[:, 1:], expected)
    assert str(chunked.evaluate(directory)) == str(unchunked.evaluate(directory))
    if kind == "boosting":
        pd.testing.assert_frame_equal(chunked.rules(directory).to_frame(), unchunked.rules(FRAME).to_frame())


def test_chunked_model_predicts_a_dask_array_on_any_scheduler(three_workers, monkeypatch):
    X = np.random.default_rng(0).normal(size=(3000, 4))
    unchunked = dt.RandomForestRegressor(n_estimators=6).fit(X, X[:, 0])
    expected = unchunked.predict(X)
    predictions = split_into_chunks(unchunked, monkeypatch, 2**17).predict(da.from_array(X, chunks=(500, 4)))
    np.testing.assert_array_equal(predictions.compute(scheduler="threads"), expected)
    np.testing.assert_array_equal(three_workers.compute(predictions).result(), expected)


def count_spilled_and_retained_chunks(dask_worker):
    """Return the number of spill files, and of chunk tasks whose arguments are still in memory."""
    tasks = [task for key, task in dask_worker.state.tasks.items() if "dasktree-chunk" in str(key)]
    paths = [path for path in list_unlinked_files() if dask_worker.local_directory in path]
    return len(paths), sum(task.run_spec is not None for task in tasks)


@pytest.mark.long
def test_low_memory_worker_spills_chunks_to_disk(forest, directory, monkeypatch):
    expected, chunked = forest.predict_proba(FRAME), split_into_chunks(forest, monkeypatch, 2**17)
    graph = {}
    with start_low_memory_cluster([1]) as client, client.as_current():
        predictor = chunked._make_predictor(FRAME, chunked._open_source(FRAME))
        backend = ClusterBackend(client)
        (future,) = backend.submit_graph(graph, [model_transfer.add_predictor(graph, predictor, backend)])
        result = client.submit(lambda predictor: predictor.predict_in_memory_frame(FRAME, []), future)
        np.testing.assert_array_equal(result.result().iloc[:, 1:], expected)
        ((n_spilled, n_retained),) = client.run(count_spilled_and_retained_chunks).values()
        assert n_spilled == len(chunked.model_.chunks)
        assert n_retained == 0
        del future, result
        assert_no_leaked_resources(client)


@pytest.mark.long
def test_operation_whose_trees_exceed_worker_memory_raises(forest, directory):
    large_forest = copy_with_model(forest, trees=forest.model_.trees * 100)
    with start_cluster([1], memory_limit="700MB") as client, client.as_current():
        with pytest.raises(ValueError, match=r"MB of trees in each worker.*has 700 MB. Raise memory_limit"):
            large_forest.shap_values(directory)
        assert not client.cluster.scheduler.task_prefixes.get("dasktree-model")


def test_warm_start_and_checkpoints_are_transferred_in_many_messages(
    client, forest, directory, monkeypatch, tmp_path
):
    monkeypatch.setattr(transfer, "MESSAGE_BYTES", 50_001)
    model = clone(FOREST).set_params(n_estimators=4, warm_start=True).fit(directory, "grade")
    checkpoint = dt.Checkpoint(tmp_path / "fit.json", interval=0)
    model.set_params(n_estimators=8).fit(directory, "grade", checkpoint=checkpoint)
    assert_same_model(model, forest)
    assert_same_model(dt.load(tmp_path / "fit.json"), forest)


def measure_peak_bytes(function):
    """Return the result of `function`, and the peak memory that it allocated."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_transfer_releases_each_array_once_it_is_sent(monkeypatch):
    monkeypatch.setattr(transfer, "MESSAGE_BYTES", 2**16)

    def send_arrays():
        messages = transfer.serialize_to_messages([np.full(2**15, index) for index in range(40)])
        return transfer.deserialize_messages(messages)

    arrays, peak_bytes = measure_peak_bytes(send_arrays)
    np.testing.assert_array_equal(arrays, np.arange(40).repeat(2**15).reshape(40, -1))
    assert peak_bytes < 1.1 * sum(array.nbytes for array in arrays)


@pytest.mark.long
@pytest.mark.parametrize("shape", ["many trees", "many classes"])
def test_peak_memory_of_saving_and_loading_is_bounded_by_the_model_size(shape, forest, tmp_path, monkeypatch):
    monkeypatch.setattr("dasktree.model.serialization.model_file._READ_BYTES", 2**16)
    if shape == "many trees":
        model = copy_with_model(forest, trees=forest.model_.trees * 4)
    else:
        model = dt.DecisionTreeClassifier().fit(FRAME[FEATURES][:2000], np.arange(2000) % 200)
    model_bytes = sum(tree.nbytes for tree in model.model_.trees)
    _, save_bytes = measure_peak_bytes(lambda: model.save(tmp_path / "model.json"))
    loaded, load_bytes = measure_peak_bytes(lambda: dt.load(tmp_path / "model.json"))
    assert_same_model(loaded, model)
    assert save_bytes < model_bytes / 2
    assert load_bytes < 2 * model_bytes

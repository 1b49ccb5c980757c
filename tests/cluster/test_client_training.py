"""Boosting on a cluster copies a small dataset to the client, and gives the model that the workers would."""

import os
import signal
import time

import dask
import numpy as np
import pytest

import dasktree
from dasktree.dataset.backends import LocalBackend
from dasktree.learners.boosting.booster import Booster
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_cluster, start_low_memory_cluster
from tests.helpers.datasets import FEATURES, make_loans, write_parquet_files
from tests.helpers.fault_injection import assert_no_leaked_resources, get_shard_futures, get_worker_pids

pytestmark = pytest.mark.slow

LIMIT_SETTING = "dasktree.client-training-limit"
ROW_COUNT = 20_000
FLAGS = [
    f"flag_{index}" for index in range(24)
]  # They are bundled, and add enough values for several shards.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)
    frame = make_loans(ROW_COUNT)[FEATURES].assign(**{name: rng.random(ROW_COUNT) < 0.3 for name in FLAGS})
    frame["y"] = frame[FLAGS[:5]].sum(axis=1) + rng.normal(size=ROW_COUNT)
    frame["weight"], frame["base"] = rng.uniform(0.5, 2, (2, ROW_COUNT))
    return write_parquet_files(frame, tmp_path_factory.mktemp("table") / "data", 5)


@pytest.fixture
def local_runs(monkeypatch):
    """Restore the default limit, and return a list that gets an entry for each run on local threads."""
    runs, run = [], LocalBackend.run

    def record_run(*arguments, **options):
        runs.append(None)
        return run(*arguments, **options)

    monkeypatch.setattr(LocalBackend, "run", record_run)
    settings = dask.config.config["dasktree"]
    monkeypatch.delitem(settings, dask.config.canonical_name("client-training-limit", settings))
    return runs


def fit_boosting(data, **arguments):
    return dasktree.GradientBoostingRegressor(n_estimators=4, subsample=0.7).fit(data, **arguments)


def fit_on_workers(data, **arguments):
    with dask.config.set({LIMIT_SETTING: 0}):
        return fit_boosting(data, **arguments)


def test_dataset_with_weights_an_offset_and_an_eval_set(client, path, local_runs):
    eval_path = min(path.iterdir())
    with dasktree.Dataset(path, "y", weight="weight", offset="base") as dataset:
        assert len(get_shard_futures(dataset)) > 1
        expected = fit_on_workers(dataset, eval_set=eval_path)
        assert not local_runs
        actual = fit_boosting(dataset, eval_set=eval_path)
    assert len(local_runs) == 1
    assert_same_model(actual, expected)
    assert actual.history_.equals(expected.history_)
    assert_no_leaked_resources(client)


def test_views_of_spilled_blocks(path, local_runs):
    with start_low_memory_cluster([1, 1]) as client, client.as_current(), dasktree.Dataset(path, "y") as data:
        train, test = data.drop(FLAGS[:1]).split(test_size=0.3)
        assert_same_model(fit_boosting(data), fit_on_workers(data))
        actual, expected = fit_boosting(train, eval_set=test), fit_on_workers(train, eval_set=test)
    assert len(local_runs) == 2
    assert_same_model(actual, expected)
    assert actual.history_.equals(expected.history_)


def test_other_learners_and_data_over_the_limit_stay_on_the_cluster(client, path, local_runs):
    with dasktree.Dataset(path, "y") as dataset:
        dasktree.RandomForestRegressor(2, max_depth=2).fit(dataset)
        with dask.config.set({LIMIT_SETTING: 20 * ROW_COUNT}):
            fit_boosting(dataset)
        fit_boosting(dataset, eval_set=path)  # It takes 8 bytes per value.
    assert not local_runs


def test_lost_shards_are_rebuilt_before_the_copy(path, local_runs):
    with start_cluster([1, 1]) as client, client.as_current(), dasktree.Dataset(path, "y") as dataset:
        expected = fit_on_workers(dataset)
        os.kill(min(get_worker_pids(client).values()), signal.SIGKILL)
        assert_same_model(fit_boosting(dataset), expected)
    assert len(local_runs) == 1


def test_fit_logs_progress_and_prevents_the_idle_timeout(path, local_runs, monkeypatch):
    expected, run_round = fit_boosting(dasktree.Dataset(path, "y")), Booster._run_round
    local_runs.clear()
    monkeypatch.setattr(Booster, "_run_round", lambda *arguments: time.sleep(2) or run_round(*arguments))
    with start_cluster([1]) as client, client.as_current(), dasktree.Dataset(path, "y") as dataset:
        client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "idle_timeout", 5))
        assert_same_model(fit_boosting(dataset), expected)
        events = [
            (event["action"], event["done"], event["total"]) for _, event in client.get_events("dasktree")
        ]
    assert events == [*(("progress", done, 4) for done in (1, 2, 3, 4)), ("end", 4, 4)]
    assert len(local_runs) == 1


def test_fit_finishes_after_the_client_disconnects(path, local_runs, monkeypatch):
    expected, run_round = fit_boosting(dasktree.Dataset(path, "y")), Booster._run_round
    with start_cluster([1]) as client, client.as_current():
        monkeypatch.setattr(Booster, "_run_round", lambda *arguments: client.close() or run_round(*arguments))
        assert_same_model(fit_boosting(dasktree.Dataset(path, "y")), expected)

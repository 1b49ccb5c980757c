"""Fits coexist with other fits, idle timeouts, adaptive scaling, TLS and clients that disconnect."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, worker_client
from sklearn.base import clone
from tornado.ioloop import PeriodicCallback

from dasktree import Dataset, DecisionTreeClassifier, GradientBoostingClassifier
from dasktree.cluster.compression import merge_results
from dasktree.cluster.tree_reduce import FAN_IN
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import LOOPBACK_OPTIONS, start_cluster, start_low_memory_cluster, wait_until
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)
from tests.helpers.fault_injection import (
    CountingReader,
    Delay,
    assert_no_leaked_resources,
    get_listening_sockets,
    get_shard_futures,
    get_shard_owners,
    get_worker_pids,
    inject_before_passes,
)

MODELS = [
    make_small_estimator(GradientBoostingClassifier, subsample=0.7, random_state=seed) for seed in range(3)
]
MODELS.append(DecisionTreeClassifier(max_depth=9))


@pytest.fixture(scope="module")
def frame():
    return make_loans(200_000)[[*FEATURES, "grade"]]


@pytest.fixture(scope="module")
def directory(frame, tmp_path_factory):
    return write_parquet_files(frame, tmp_path_factory.mktemp("loans"), 8)


@pytest.fixture(scope="module")
def expected_models(frame):
    """MODELS, fitted without a cluster."""
    return [fit_clone(model, frame) for model in MODELS]


@pytest.fixture(scope="module")
def shared_client():
    with start_low_memory_cluster([1, 1]) as client:
        yield client


@pytest.fixture
def client(shared_client):
    with shared_client.as_current():
        yield shared_client
    assert_no_leaked_resources(shared_client)


def fit_clone(model, data):
    return clone(model).fit(data, "grade")


def fit_in_worker_client(model, data):
    with worker_client():
        return fit_clone(model, data)


@pytest.mark.parametrize("shares_dataset", [False, True])
def test_concurrent_fits_match_local_fits(client, directory, expected_models, shares_dataset):
    def fit_on_cluster(model):
        with client.as_current():
            return fit_clone(model, data if shares_dataset else directory)

    with Dataset(directory, "grade") as data, ThreadPoolExecutor(4) as pool:
        for actual, expected in zip(pool.map(fit_on_cluster, MODELS), expected_models, strict=True):
            assert_same_model(actual, expected)


@pytest.mark.long
@pytest.mark.parametrize("task", [fit_clone, fit_in_worker_client])
def test_fits_started_by_tasks_complete_with_fewer_threads_than_fits(
    client, directory, expected_models, task
):
    n_earlier_events = len(client.get_events("dasktree"))
    actual_models = client.gather(client.map(task, MODELS, data=directory))
    for actual, expected in zip(actual_models, expected_models, strict=True):
        assert_same_model(actual, expected)
    assert len(client.get_events("dasktree")) >= n_earlier_events + len(
        MODELS
    )  # The fits ran on the cluster.


@pytest.mark.long
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_or_killed_client_leaks_nothing(client, directory, expected_models, signal_number):
    program = f"""
import dasktree, distributed, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background test run inherits SIG_IGN.
client = distributed.Client({client.scheduler.address!r})
try:
    dasktree.GradientBoostingClassifier(n_estimators=100).fit({str(directory)!r}, "grade")
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()  # Stay connected, as a notebook would.
"""

    def start_long_pass(executor):
        for _ in range(10_000):
            executor.apply_update(Delay(0.05))
        client.loop.add_callback(client.loop.call_later, 0.5, client_process.send_signal, signal_number)

    expected_output = b"interrupted\n" if signal_number == signal.SIGINT else b""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as client_process:
        with inject_before_passes({3: start_long_pass}):
            assert client_process.stdout.readline() == expected_output
        assert_no_leaked_resources(client)
    assert_same_model(fit_clone(MODELS[0], directory), expected_models[0])


def test_failed_fit_and_unclosed_dataset_leak_nothing(client, directory):
    """The teardown of the `client` fixture checks for leaks."""
    with pytest.raises(ValueError, match="class_weight names 'Z'"):
        fit_clone(DecisionTreeClassifier(class_weight={"Z": 2}), directory)
    assert Dataset(directory, "grade").n_rows == 200_000


@pytest.mark.long
def test_repeated_fits_with_a_skewed_partition_do_not_grow_memory(frame, expected_models):
    partitions = to_dask_frame(frame, [3_125] * 7 + [156_250] + [3_125] * 7)
    memory_samples = []
    with start_cluster([1, 1]) as client, client.as_current():
        processes = [psutil.Process(pid) for pid in get_worker_pids(client).values()]
        for _ in range(7):  # The first two fits load libraries on whichever worker reads the large partition.
            assert_same_model(fit_clone(MODELS[0], partitions), expected_models[0])
            assert_no_leaked_resources(client)
            memory_samples.append(sum(process.memory_info().rss for process in processes))
    assert memory_samples[-1] < 1.1 * max(memory_samples[:3])


def test_progress_is_in_the_event_log(client, directory):
    n_earlier_events = len(client.get_events("dasktree"))
    with inject_before_passes({9: lambda executor: time.sleep(0.5)}):
        fit_clone(MODELS[0], directory)
    first_event, *_, last_event = (event for _, event in client.get_events("dasktree")[n_earlier_events:])
    assert (first_event["action"], first_event["total"]) == ("progress", 4)
    assert last_event == {"action": "end", "fit": first_event["fit"], "done": 4, "total": 4}


@pytest.mark.long
def test_idle_timeout_does_not_close_the_scheduler_during_a_fit(directory, expected_models):
    with LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK_OPTIONS) as cluster:

        def enable_idle_timeout(executor):
            cluster.scheduler.idle_timeout = 1
            executor.apply_update(Delay(1.5))

        with (
            Client(cluster, set_as_default=False) as client,
            client.as_current(),
            inject_before_passes({3: enable_idle_timeout}),
        ):
            assert_same_model(fit_clone(MODELS[0], directory), expected_models[0])
        wait_until(lambda: cluster.scheduler.status.name in ("closing", "closed"))


@pytest.mark.long
def test_adaptive_cluster_scales_up_from_zero_and_keeps_workers_during_a_fit(directory, expected_models):
    owners_by_pass = []
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK_OPTIONS) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=5)

        def record_owners_and_wait(executor):
            owners_by_pass.append(get_shard_owners(executor))
            time.sleep(2)

        with Client(cluster, set_as_default=False) as client, client.as_current():
            with inject_before_passes({3: record_owners_and_wait, 4: record_owners_and_wait}):
                assert_same_model(fit_clone(MODELS[0], directory), expected_models[0])
            wait_until(lambda: not cluster.scheduler.workers)
    assert owners_by_pass[0] == owners_by_pass[1]


def read_first_partition_slowly(reader, index, partition):
    time.sleep(2 if index == 0 else 0)
    return reader(index, partition)


@pytest.mark.long
def test_workers_with_shards_are_not_offered_for_downscaling(client, frame, tmp_path):
    scheduler, offered_flags = client.cluster.scheduler, []

    def record_downscaling_offers():
        for worker in scheduler.workers.values():
            if any(task.prefix.name == "dasktree-bin" for task in worker.has_what) and not worker.processing:
                offered_flags.append(worker.address in scheduler.workers_to_close(target=0))

    callback = PeriodicCallback(record_downscaling_offers, callback_time=20)
    scheduler.loop.add_callback(callback.start)
    reader = partial(read_first_partition_slowly, CountingReader(tmp_path))
    fit_clone(MODELS[0], to_dask_frame(frame, [50_000] * 4, reader))
    scheduler.loop.add_callback(callback.stop)
    assert set(offered_flags) == {False}


@pytest.mark.slow
def test_fit_over_tls_opens_no_listening_socket(directory, expected_models):
    socket_snapshots = []
    with start_cluster([1, 1], protocol="tls", security=True) as client, client.as_current():

        def record_sockets(*_):
            socket_snapshots.append((get_listening_sockets(), client.run(get_listening_sockets)))

        record_sockets()
        with inject_before_passes({5: record_sockets}):
            assert_same_model(fit_clone(MODELS[0], directory), expected_models[0])
        assert client.scheduler.address.startswith("tls://127.0.0.1")
    assert socket_snapshots[0] == socket_snapshots[1]


@pytest.mark.long
@pytest.mark.parametrize("n_workers", [6, 23])
def test_scheduler_receives_at_most_fan_in_results(directory, expected_models, monkeypatch, n_workers):
    result_counts, owners = [], []

    def count_and_merge(query, results, buffers):
        result_counts.append(len(results))
        return merge_results(query, results, buffers)

    monkeypatch.setattr("dasktree.cluster.executor.merge_results", count_and_merge)
    monkeypatch.setattr("dasktree.data.shards._MIN_VALUES_PER_THREAD", 1)
    record_owners = inject_before_passes({2: lambda executor: owners.extend(get_shard_owners(executor))})
    with start_cluster([1] * n_workers, processes=False) as client, client.as_current(), record_owners:
        assert_same_model(fit_clone(MODELS[3], directory), expected_models[3])
    assert len(owners) == n_workers
    assert set(result_counts) == {FAN_IN}


@pytest.mark.long
def test_many_small_partitions_are_merged_into_few_shards(client, frame, expected_models):
    two_columns = frame[["age", "grade"]][:20_000]
    with Dataset(to_dask_frame(two_columns, np.full(2_000, 10)), "grade") as data:
        assert len(client.cluster.scheduler.tasks) < 1_000
        assert len(get_shard_futures(data)) <= 2
        assert_same_model(fit_clone(MODELS[3], data), fit_clone(MODELS[3], two_columns))

"""The model is bit-identical when worker processes are killed, frozen, retired or added during a fit."""

import os
import random
import signal
import time
from contextlib import suppress
from functools import partial
from itertools import count
from unittest import mock

import dask
import pytest
from distributed import Event, get_worker
from distributed.core import Status
from sklearn.base import clone

from dasktree import Dataset, DecisionTreeRegressor, GradientBoostingClassifier, RandomForestClassifier
from dasktree.cluster import job, worker_monitor
from dasktree.cluster.client import ClusterBackend
from dasktree.cluster.executor import ClusterExecutor
from dasktree.engine import histogram_budget
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_cluster, start_low_memory_cluster, wait_until
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame, write_parquet_files
from tests.helpers.fault_injection import (
    CountingReader,
    Delay,
    SendSignal,
    assert_no_leaked_resources,
    get_shard_futures,
    get_shard_owners,
    get_worker_pids,
    inject_before_passes,
)

MODEL = GradientBoostingClassifier(n_estimators=6, max_depth=4, subsample=0.8)
LAST_PASS = 6 * 4  # n_estimators * max_depth
N_ROWS = 200_000


@pytest.fixture(scope="module")
def frame():
    return make_loans(N_ROWS)[[*FEATURES, "late"]]


@pytest.fixture(scope="module")
def directory(frame, tmp_path_factory):
    return write_parquet_files(frame, tmp_path_factory.mktemp("loans"), 8)


@pytest.fixture(scope="module")
def assert_fit_matches(frame, directory):
    """A function that fits MODEL on the cluster, and asserts that it equals a local fit."""
    expected = clone(MODEL).fit(frame, "late")
    return lambda data=directory: assert_same_model(clone(MODEL).fit(data, "late"), expected)


@pytest.fixture(scope="module")
def shared_client():
    with start_cluster([1, 1]) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """A client of a shared two-worker cluster, whose nannies restart killed workers."""
    wait_for_workers(shared_client, 2)
    with shared_client.as_current():
        yield shared_client
    wait_for_workers(shared_client, 2)
    assert_no_leaked_resources(shared_client)


@pytest.fixture
def dedicated_client():
    """A client of a new cluster, for tests that leave the cluster changed."""
    with start_cluster([1, 1]) as client, client.as_current():
        yield client


def wait_for_workers(client, n_workers):
    wait_until(lambda: len(client.cluster.scheduler.running) == n_workers)


def make_kill_action(client, n_workers=1):
    """Return an action for `inject_before_passes` that kills workers during the pass."""

    def kill_workers(executor):
        pids = get_worker_pids(client)
        for address in get_shard_owners(executor)[:n_workers]:
            executor.apply_update(SendSignal(pids[address]))

    return kill_workers


def make_signal_action(pid, signal_number):
    """Return an action for `inject_before_passes` that signals the worker `pid` during the pass."""
    return lambda executor: executor.apply_update(SendSignal(pid, signal_number))


@pytest.mark.long
@pytest.mark.parametrize("fatal_read", [1, 2], ids=["scanning", "binning"])
def test_fit_survives_worker_loss_during_a_read(client, frame, assert_fit_matches, tmp_path, fatal_read):
    original_pids = get_worker_pids(client)
    assert_fit_matches(to_dask_frame(frame, [N_ROWS // 4] * 4, CountingReader(tmp_path, fatal_read)))
    assert get_worker_pids(client) != original_pids


@pytest.mark.parametrize(("pass_index", "n_workers"), [(0, 1), (11, 1), (LAST_PASS, 1), (10, 2)])
def test_fit_survives_worker_loss_during_a_pass(client, assert_fit_matches, pass_index, n_workers):
    original_pids = get_worker_pids(client)
    with inject_before_passes({pass_index: make_kill_action(client, n_workers)}):
        assert_fit_matches()
    assert len(original_pids.keys() - get_worker_pids(client).keys()) == n_workers


def test_fit_survives_worker_loss_while_passes_are_prefetched(client, assert_fit_matches, monkeypatch):
    monkeypatch.setattr(histogram_budget, "_MAX_TARGET_BYTES", 20_000)  # Each level takes several passes.
    original_pids, prefetch_query, call_indices = (
        get_worker_pids(client),
        ClusterExecutor.prefetch_query,
        count(),
    )

    def kill_and_prefetch(executor, query):
        if next(call_indices) == 4:
            os.kill(min(original_pids.values()), signal.SIGKILL)
        prefetch_query(executor, query)

    monkeypatch.setattr(ClusterExecutor, "prefetch_query", kill_and_prefetch)
    assert_fit_matches()
    assert get_worker_pids(client) != original_pids


def test_only_lost_partitions_are_reread_and_no_pass_is_repeated(client, frame, tmp_path):
    tree = DecisionTreeRegressor(max_depth=6)
    X = frame.assign(late=frame.late + frame.noise)
    # inject_before_passes raises AssertionError if this action is never reached, as expected here.
    extra_pass = {8: lambda executor: pytest.fail("six levels and the root sums take seven passes")}
    with (
        pytest.raises(AssertionError, match="ended before"),
        inject_before_passes({4: make_kill_action(client)} | extra_pass),
    ):
        tree.fit(to_dask_frame(X, [N_ROWS // 8] * 8, CountingReader(tmp_path)), "late")
    assert_same_model(tree, clone(tree).fit(X, "late"))
    # The scan and the binning read each partition. Only the killed worker's half is read a third time.
    assert len(list(tmp_path.glob("*.3"))) == 4


@pytest.mark.long
def test_dataset_survives_worker_loss_before_a_fit(client, directory, assert_fit_matches):
    with Dataset(directory, "late") as data:
        os.kill(min(get_worker_pids(client).values()), signal.SIGKILL)
        assert_fit_matches(data)


def test_death_counts_of_finished_bin_tasks_and_their_dependencies_are_reset(
    client, directory, assert_fit_matches
):
    with Dataset(directory, "late") as data:
        tasks = set()
        pending = [client.cluster.scheduler.tasks[future.key] for future in get_shard_futures(data)]
        while pending:
            task = pending.pop()
            tasks.add(task)
            task.suspicious = 3  # Dask's count of the workers that died while running the task.
            pending += task.dependencies
        assert_fit_matches(data)
        assert {task.prefix.name for task in tasks} >= {"dasktree-bin", "dasktree-files"}
        assert {task.suspicious for task in tasks} == {0}


@pytest.mark.long
def test_fit_survives_the_simultaneous_loss_of_seven_workers(assert_fit_matches):
    def kill_all(executor):
        for pid in get_worker_pids(client).values():
            os.kill(pid, signal.SIGKILL)

    with start_cluster([1] * 7) as client, client.as_current(), inject_before_passes({6: kill_all}):
        assert_fit_matches()


@pytest.mark.long
def test_fit_survives_the_loss_of_workers_with_spilled_data(assert_fit_matches):
    with start_low_memory_cluster([1, 2]) as client, client.as_current():
        with inject_before_passes({7: make_kill_action(client), 18: make_kill_action(client, 2)}):
            assert_fit_matches()
        wait_for_workers(client, 2)
        assert_no_leaked_resources(client)


@pytest.mark.slow
def test_shards_are_rebalanced_when_workers_join_and_retire(dedicated_client, assert_fit_matches):
    owner_counts = []

    def record_owner_count(executor):
        owner_counts.append(len(get_shard_owners(executor)))

    def add_worker(executor):
        dedicated_client.cluster.scale(3)
        wait_until(lambda: len(get_shard_owners(executor)) == 3)

    def retire_worker(executor):
        dedicated_client.retire_workers(get_shard_owners(executor)[:1])

    def scale_down(executor):
        dedicated_client.cluster.scale(1)

    actions = {3: add_worker, 9: retire_worker, 15: scale_down}
    with inject_before_passes(actions | dict.fromkeys([2, 8, 14], record_owner_count)):
        assert_fit_matches()
    assert owner_counts == [2, 3, 2]


def test_shards_move_off_a_frozen_worker(client, assert_fit_matches, monkeypatch):
    monkeypatch.setattr(worker_monitor, "HEARTBEAT_TIMEOUT", 3.0)
    pid = min(get_worker_pids(client).values())
    try:
        with inject_before_passes({6: make_signal_action(pid, signal.SIGSTOP)}):
            assert_fit_matches()
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.long
def test_fit_survives_a_worker_frozen_before_the_scan(dedicated_client, assert_fit_matches, monkeypatch):
    monkeypatch.setattr(worker_monitor, "HEARTBEAT_TIMEOUT", 6.0)
    assert_fit_matches()
    pid = min(get_worker_pids(dedicated_client).values())
    os.kill(pid, signal.SIGSTOP)
    try:
        assert_fit_matches()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert_no_leaked_resources(dedicated_client)


def set_status(dask_worker, status):
    dask_worker.memory_manager.memory_pause_fraction = False  # Otherwise Dask would resume the worker.
    dask_worker.status = status


@pytest.mark.long
@pytest.mark.parametrize("is_paused_before_fit", [True, False])
def test_fit_completes_with_a_paused_worker(client, assert_fit_matches, is_paused_before_fit):
    def pause_worker(*_):
        client.run(set_status, status=Status.paused, workers=[min(get_worker_pids(client))])

    if is_paused_before_fit:
        pause_worker()
    try:
        with inject_before_passes({6: pause_worker}):
            assert_fit_matches()
    finally:
        client.run(set_status, status=Status.running)


def read_and_pause(reader, index, partition):
    """Simulate a read that briefly uses enough memory to pause its worker."""
    worker = get_worker()
    worker.loop.add_callback(set_status, worker, Status.paused)
    time.sleep(1)
    worker.loop.add_callback(set_status, worker, Status.running)
    return reader(index, partition)


@pytest.mark.long
def test_reads_that_pause_their_workers_are_not_restarted(client, frame, assert_fit_matches, tmp_path):
    reader = CountingReader(tmp_path)
    assert_fit_matches(to_dask_frame(frame, [N_ROWS // 4] * 4, partial(read_and_pause, reader)))
    assert reader.max_read_count == 2  # Once for the scan, and once for the binning.


@pytest.mark.long
def test_fit_survives_a_frozen_worker_with_persisted_partitions(
    dedicated_client, frame, assert_fit_matches, monkeypatch
):
    monkeypatch.setattr(worker_monitor, "HEARTBEAT_TIMEOUT", 3.0)
    persisted = dedicated_client.persist(to_dask_frame(frame, [N_ROWS // 8] * 8))
    pid = min(get_worker_pids(dedicated_client).values())
    try:
        with inject_before_passes({6: make_signal_action(pid, signal.SIGSTOP)}):
            assert_fit_matches(persisted)
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.long
def test_fit_avoids_a_worker_that_another_task_blocks(client, assert_fit_matches):
    def block_thread(started, released):
        started.set()
        released.wait()

    started, released = Event(), Event()
    blocking_task = client.submit(block_thread, started, released)
    started.wait()
    try:
        assert_fit_matches()
        assert not blocking_task.done()
    finally:
        released.set()
        blocking_task.result()
        blocking_task.release()


@pytest.mark.long
def test_shards_move_off_a_slow_worker(dedicated_client, assert_fit_matches, monkeypatch):
    monkeypatch.setattr(job, "TIMING_WINDOW", 1.0)
    (_, slow_pid), (fast_address, _) = get_worker_pids(dedicated_client).items()
    final_owners = []

    def delay_slow_worker(executor):
        executor.apply_update(Delay(0.2, slow_pid))

    def record_owners(executor):
        final_owners.extend(get_shard_owners(executor))

    actions = dict.fromkeys(range(LAST_PASS), delay_slow_worker) | {LAST_PASS: record_owners}
    with inject_before_passes(actions):
        assert_fit_matches()
    assert final_owners == [fast_address]


def shorten_stall_timeout():
    from dasktree.cluster import worker_plugin

    worker_plugin.STALL_TIMEOUT = 3


@pytest.mark.long
def test_shards_move_off_a_stalled_worker(dedicated_client, assert_fit_matches):
    address, pid = min(get_worker_pids(dedicated_client).items(), key=lambda item: item[1])

    def stall_worker(executor):
        dedicated_client.run(shorten_stall_timeout, workers=[address])
        # With fewer updates, the pass could run on the event loop and stop the heartbeat instead.
        for _ in range(9):
            executor.apply_update(Delay(3600, pid))

    with inject_before_passes({6: stall_worker}):
        assert_fit_matches()
    os.kill(pid, signal.SIGKILL)


@pytest.mark.long
@pytest.mark.parametrize(
    ("modify_rows", "message"),
    [
        (lambda rows: rows.assign(age=rows.age + 1), "not those that were first read"),
        (lambda rows: rows[1:], "not those that were first read"),
        (lambda rows: rows[::-1], "were read in a different order"),
    ],
)
def test_changed_source_raises_when_a_shard_is_rebuilt(client, frame, tmp_path, modify_rows, message):
    def rewrite_and_kill(executor):
        modify_rows(frame[: N_ROWS // 4]).to_parquet(tmp_path / "part.0.parquet", index=False)
        make_kill_action(client, 2)(executor)

    with (
        inject_before_passes({6: rewrite_and_kill}),
        pytest.raises(ValueError, match=rf"data changed.*part\.0\.parquet.*{message}"),
    ):
        clone(MODEL).fit(write_parquet_files(frame, tmp_path, 4), "late")


@pytest.mark.long
def test_fit_times_out_without_workers(dedicated_client, directory):
    def remove_all_workers(executor):
        dedicated_client.cluster.scale(0)
        wait_for_workers(dedicated_client, 0)

    with dask.config.set({"dasktree.worker-timeout": "1s"}):
        for actions in ({6: remove_all_workers}, {}):  # The second fit starts with no workers.
            with (
                inject_before_passes(actions),
                pytest.raises(TimeoutError, match="no running worker for 1 second"),
            ):
                clone(MODEL).fit(directory, "late")
    assert_no_leaked_resources(dedicated_client)


@pytest.mark.long
def test_cluster_restart_fails_the_fit(client, directory, assert_fit_matches):
    with (
        inject_before_passes({6: lambda executor: client.restart()}),
        pytest.raises(RuntimeError, match="restarted"),
    ):
        clone(MODEL).fit(directory, "late")
    assert_fit_matches()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_model_is_unchanged_by_fifty_random_faults(assert_fit_matches, monkeypatch):
    rng, injected_faults = random.Random(0), []
    with start_cluster([1, 1, 1]) as client, client.as_current():
        scheduler, worker_names = client.cluster.scheduler, count(100)

        def select_worker():
            workers = wait_until(lambda: list(scheduler.workers.values()))
            return rng.choice(sorted(workers, key=lambda worker: worker.address))

        def get_pid(worker):
            return client.run(os.getpid, workers=[worker.address])[worker.address]

        def kill_now(executor):
            os.kill(get_pid(select_worker()), signal.SIGKILL)

        def kill_during_pass(executor):
            executor.apply_update(SendSignal(get_pid(select_worker())))

        def kill_all(executor):
            for pid in get_worker_pids(client).values():
                os.kill(pid, signal.SIGKILL)

        def freeze_briefly(executor):
            pid = get_pid(select_worker())
            os.kill(pid, signal.SIGSTOP)
            scheduler.loop.add_callback(scheduler.loop.call_later, 1, resume_process, pid)

        def resume_process(pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

        def replace_worker(executor):
            client.retire_workers([select_worker().address], close_workers=True)
            client.cluster.worker_spec[next(worker_names)] = client.cluster.new_spec
            client.sync(client.cluster._correct_state)

        def close_connections(executor):
            scheduler.loop.add_callback(scheduler.rpc.remove, select_worker().address)

        def delay_pass(executor):
            executor.apply_update(Delay(0.05, get_pid(select_worker())))

        faults = [
            kill_now,
            kill_during_pass,
            kill_all,
            freeze_briefly,
            replace_worker,
            close_connections,
            delay_pass,
        ]

        def inject_random_fault(executor):
            fault = rng.choice(faults)
            while True:
                try:
                    fault(executor)
                except OSError, KeyError:  # The selected worker was still exiting after the previous fault.
                    time.sleep(0.1)
                else:
                    injected_faults.append(fault)
                    return

        for _ in range(10):
            faulty_passes = rng.sample(range(LAST_PASS + 1), 5)
            with inject_before_passes(dict.fromkeys(faulty_passes, inject_random_fault)):
                assert_fit_matches()
        assert len(injected_faults) == 50


@pytest.mark.long
@pytest.mark.parametrize("phase", ["while rows are gathered", "before rows are fetched"])
def test_forest_fit_survives_worker_loss_during_gather_tasks(phase, frame, directory, client):
    forest = RandomForestClassifier(n_estimators=12, min_samples_leaf=30, oob_score=True)
    run_gather_tasks, send_request = ClusterExecutor.run_gather_tasks, ClusterExecutor._send_request
    killed_pid, call_indices = min(get_worker_pids(client).values()), count()

    def kill_while_gathering(executor, tasks):
        if phase == "while rows are gathered" and next(call_indices) == 1:
            executor.apply_update(SendSignal(killed_pid))
        return run_gather_tasks(executor, tasks)

    def kill_before_fetching(executor, assignments, first_update, payload, *addresses):
        if phase == "before rows are fetched" and addresses and next(call_indices) == 1:
            os.kill(killed_pid, signal.SIGKILL)
        return send_request(executor, assignments, first_update, payload, *addresses)

    with mock.patch.multiple(
        ClusterExecutor, run_gather_tasks=kill_while_gathering, _send_request=kill_before_fetching
    ):
        model = clone(forest).fit(directory, "late")
    assert killed_pid not in get_worker_pids(client).values()
    assert_same_model(model, forest.fit(frame, "late"))
    assert model.oob_score_ == forest.oob_score_


@pytest.mark.long
def test_fit_on_a_view_with_eval_sets_survives_worker_loss(frame, directory, client):
    def fit_model(data, eval_data):
        train, test = Dataset(data, "late").split(time="opened")
        return clone(MODEL).fit(train, eval_set=[test, eval_data])

    killed_pid = min(get_worker_pids(client).values())
    with inject_before_passes({10: make_signal_action(killed_pid, signal.SIGKILL)}):
        model = fit_model(directory, directory)
    expected = fit_model(frame, frame)
    assert killed_pid not in get_worker_pids(client).values()
    assert_same_model(model, expected)
    assert model.history_.equals(expected.history_)


@pytest.mark.long
def test_task_restricted_to_a_lost_worker_runs_on_a_new_one():
    with start_cluster([]) as client:
        backend = ClusterBackend(client)
        key, lost_address = "dasktree-a", "127.0.0.1:1"
        (future,) = backend.submit_graph({key: (abs, -1)}, [key], preferred_workers={key: [lost_address]})
        wait_until(lambda: client.cluster.scheduler.unrunnable)
        client.cluster.scale(1)
        wait_until(lambda: backend.call_scheduler("poll_status", job_id=None) and future.done(), timeout=20)
        assert future.result() == 1

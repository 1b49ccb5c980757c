"""The commit protocol of predictions: readers find one complete output or an error, whatever fails."""

import itertools
import os
import random
import re
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

import dask.dataframe as dd
import duckdb
import fsspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from dasktree.inference import output_directory
from dasktree.inference.output_directory import OutputDirectory
from tests.helpers.clusters import start_cluster, wait_until
from tests.helpers.prediction_output import (
    NEW_IDS,
    OLD_IDS,
    RETRY_IDS,
    assert_only_output,
    fit_id_model,
    list_names,
    make_frame,
    read_ids,
    write_ids,
)
from tests.helpers.s3_proxy import DENY, LOSE_RESPONSE, start_proxy

KILL = "kill"  # To the server, a killed process is one whose requests have no effect from some point on.


@pytest.fixture(scope="module")
def model():
    return fit_id_model()


def assert_readers_agree(model, url, expected):
    """Assert that pandas, Dask, DuckDB and dasktree read the IDs `expected`, or all fail if it is None."""
    connection, is_remote = duckdb.connect(), url.startswith("s3://")
    if is_remote:
        fsspec.filesystem("s3", anon=False).invalidate_cache()
        connection.register_filesystem(fsspec.filesystem("s3"))
    readers = [
        lambda: pd.read_parquet(url, storage_options={"anon": False} if is_remote else None),
        lambda: dd.read_parquet(url).compute(scheduler="sync"),
        lambda: connection.sql(f"SELECT id FROM '{url}/*.parquet'").df(),
        lambda: model.predict_frame(url, keep=["id"]).compute(scheduler="sync"),
    ]
    for read_frame in readers:
        try:
            ids = read_frame()["id"].tolist()
        except OSError, ValueError, KeyError, duckdb.Error:
            if expected is not None:
                raise
        else:
            assert ids == expected


@pytest.fixture
def proxy(bucket):
    with start_proxy() as proxy:
        yield proxy


@pytest.fixture
def sequential_requests(monkeypatch):
    monkeypatch.setattr(output_directory, "_MAX_CONCURRENT_REQUESTS", 1)


@pytest.mark.long
@pytest.mark.usefixtures("sequential_requests")
@pytest.mark.parametrize(
    ("fault", "overwrite"),
    [(LOSE_RESPONSE, False), (DENY, True), (KILL, False), (KILL, True)],
)
def test_fault_at_each_s3_request_leaves_one_output_or_an_error(
    fault, overwrite, model, bucket, proxy, tmp_path
):
    """The write is repeated with the fault at each request in turn, until it makes fewer requests."""
    old_ids = OLD_IDS[:4] if overwrite else None
    checked_prefixes, checked_listings = set(), set()
    write_ids(model, OLD_IDS[:4], tmp_path)
    for fault_index in itertools.count():
        url, request_paths = f"{bucket}/{uuid.uuid4().hex}", []

        def intercept(request, request_paths=request_paths, fault_index=fault_index):
            index = len(request_paths)
            request_paths.append(request.path)
            if fault == KILL:
                return DENY if index >= fault_index else None
            return fault if index == fault_index else None

        if overwrite:
            fsspec.filesystem("s3").pipe(
                {f"{url}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
            )
        proxy.intercept = intercept
        has_succeeded = False
        with suppress(OSError):
            write_ids(model, NEW_IDS, url, overwrite=overwrite, storage_options=proxy.storage_options)
            has_succeeded = True
        actual_ids = read_ids(url)
        if has_succeeded:
            assert actual_ids == NEW_IDS
        elif fault == KILL:
            assert actual_ids in (old_ids, NEW_IDS, None)
        else:
            assert actual_ids in (old_ids, NEW_IDS)
        if fault == LOSE_RESPONSE:
            assert has_succeeded or request_paths[fault_index].endswith(".partial")  # botocore retries these.
            assert not any(name.startswith(("_", "UNFINISHED")) for name in list_names(url))
        if fault == KILL:
            names = list_names(url)
            if overwrite:  # A complete output exists even while the marker makes readers fail.
                part_counts = [sum(f"-of-2.v{version}" in name for name in names) for version in (1, 2)]
                assert 2 in part_counts
            # The slow checks run once for each kind of directory listing, ignoring the random run IDs.
            listing = tuple(re.sub(r"[0-9a-f]{12,}", "", name) for name in names)
            prefixes = frozenset(name[:5] for name in listing)
            if prefixes not in checked_prefixes:
                checked_prefixes.add(prefixes)
                assert_readers_agree(model, url, actual_ids)
            if listing not in checked_listings:
                checked_listings.add(listing)
                write_ids(model, RETRY_IDS, url, overwrite=overwrite or actual_ids == NEW_IDS)
                assert_only_output(url, RETRY_IDS)
        if len(request_paths) <= fault_index:
            break
    assert fault_index > 15


def test_failed_s3_copy_keeps_the_old_predictions(model, bucket, proxy):
    url = f"{bucket}/failed-copy"
    write_ids(model, OLD_IDS, url)
    proxy.intercept = lambda request: DENY if request.command == "PUT" and "part.1" in request.path else None
    with pytest.raises(PermissionError):
        write_ids(model, NEW_IDS, url, overwrite=True, storage_options=proxy.storage_options)
    assert_only_output(url, OLD_IDS)


class RequestSchedule:
    """Alternates writers 0 and 1, for `request_counts` requests at a time, and then lets both finish."""

    def __init__(self, request_counts):
        self._writer_order = [index % 2 for index, count in enumerate(request_counts) for _ in range(count)]
        self._states = ["running", "running"]
        self._condition = threading.Condition()

    def _get_next_writer(self):
        if "running" in self._states:
            return None
        return next(writer for writer in [*self._writer_order, 0, 1] if self._states[writer] == "waiting")

    def wait_until_scheduled(self, writer):
        with self._condition:
            self._states[writer] = "waiting"
            self._condition.notify_all()
            assert self._condition.wait_for(lambda: self._get_next_writer() == writer, timeout=60)
            self._states[writer] = "running"
            with suppress(ValueError):
                self._writer_order.remove(writer)

    def run_writers(self, write):
        """Call `write(0)` and `write(1)` in two threads, and return the writers that succeeded."""

        def run_writer(writer):
            try:
                write(writer)
            except FileExistsError:
                return False
            finally:
                with self._condition:
                    self._states[writer] = "ended"
                    self._condition.notify_all()
            return True

        with ThreadPoolExecutor(2) as pool:
            return [
                writer for writer, has_succeeded in enumerate(pool.map(run_writer, (0, 1))) if has_succeeded
            ]


class InterceptedFileSystem:
    """The local disk, with a callback before each operation."""

    async_impl = False

    def __init__(self, intercept):
        self._intercept = intercept

    def __getattr__(self, name):
        if name not in ("invalidate_cache", "isfile", "exists", "makedirs"):
            self._intercept()
        return getattr(LocalFileSystem(), name)


def commit_files(filesystem, directory, label, overwrite):
    """Commit two files, which contain "<label>:0" and "<label>:1", to `directory`."""
    output, paths = OutputDirectory(filesystem, str(directory), overwrite), []
    with output.open_transaction():
        for index in range(2):
            with output.lease.open_staged_file() as (path, file):
                file.write(f"{label}:{index}".encode())
            paths.append(path)
        output.commit(paths)


def read_visible_files(directory):
    return [path.read_text() for path in sorted(directory.glob("*.parquet"))]


@pytest.mark.long
@pytest.mark.usefixtures("sequential_requests")
@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_local_writers_leave_one_output_in_any_interleaving(overwrite, tmp_path):
    rng = random.Random(0)
    schedules = [[rng.randrange(6) for _ in range(20)] for _ in range(40)]
    schedules += itertools.product(range(22), [1, 2, 3, 4, 5, 6, 12, 99])
    for index, request_counts in enumerate(schedules):
        directory, schedule = tmp_path / str(index), RequestSchedule(request_counts)
        directory.mkdir()
        if overwrite:
            commit_files(LocalFileSystem(), directory, "old", overwrite=False)

        def intercept(writer, directory=directory, schedule=schedule):
            schedule.wait_until_scheduled(writer)
            contents = read_visible_files(directory)
            outputs = [[f"{label}:0", f"{label}:1"] for label in ("old", 0, 1)]
            if overwrite:
                assert any(set(output) <= set(contents) for output in outputs)
            assert contents in [*outputs, []] or any(directory.glob("UNFINISHED*"))

        def write_output(writer, directory=directory, intercept=intercept):
            commit_files(InterceptedFileSystem(partial(intercept, writer)), directory, writer, overwrite)

        successful_writers = schedule.run_writers(write_output)
        # With `overwrite`, a run may replace one that has committed, as if it had started later.
        assert len(successful_writers) == 1 or (overwrite and len(successful_writers) == 2), request_counts
        assert read_visible_files(directory) in (
            [f"{writer}:0", f"{writer}:1"] for writer in successful_writers
        )
        assert len(os.listdir(directory)) == 2, request_counts


@pytest.mark.long
@pytest.mark.usefixtures("sequential_requests")
@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_s3_writers_leave_one_output(overwrite, model, bucket, proxy):
    rng = random.Random(1)
    with start_proxy() as other_proxy:
        proxies = proxy, other_proxy
        for first_count in (1, 7, 15, 21):
            url = f"{bucket}/{uuid.uuid4().hex}"
            schedule = RequestSchedule([first_count, *(rng.choice([1, 2, 5, 40]) for _ in range(20))])
            if overwrite:
                write_ids(model, OLD_IDS, url)

            def intercept(writer, request, schedule=schedule, url=url):
                schedule.wait_until_scheduled(writer)
                if request.command in ("PUT", "DELETE") and request.path.endswith(".parquet"):
                    assert read_ids(url) in (OLD_IDS, NEW_IDS, RETRY_IDS, None)

            def write_output(writer, url=url):
                options = {"overwrite": overwrite, "storage_options": proxies[writer].storage_options}
                write_ids(model, (NEW_IDS, RETRY_IDS)[writer], url, **options)

            proxy.intercept, other_proxy.intercept = partial(intercept, 0), partial(intercept, 1)
            successful_writers = schedule.run_writers(write_output)
            assert len(successful_writers) == 1 or (overwrite and len(successful_writers) == 2)
            actual_ids = read_ids(url)
            assert actual_ids in [(NEW_IDS, RETRY_IDS)[writer] for writer in successful_writers]
            assert_only_output(url, actual_ids)


@pytest.mark.parametrize("overwrite", [False, True])
def test_superseded_run_fails_and_leaves_no_file(overwrite, model, tmp_path):
    def read_partition(index, partition):
        if index == 1:
            write_ids(model, RETRY_IDS, tmp_path, overwrite=overwrite)
        return partition

    with pytest.raises(FileExistsError, match="Another run"):
        write_ids(model, NEW_IDS, tmp_path, read_partition, overwrite=overwrite)
    assert_only_output(tmp_path, RETRY_IDS)


def test_readers_fail_during_the_first_write_and_read_the_old_output_during_an_overwrite(model, tmp_path):
    def read_partition(expected, index, partition):
        assert_readers_agree(model, str(tmp_path), expected)
        return partition

    write_ids(model, OLD_IDS[:4], tmp_path, partial(read_partition, None))
    write_ids(model, NEW_IDS, tmp_path, partial(read_partition, OLD_IDS[:4]), overwrite=True)


def test_reader_that_listed_the_old_files_does_not_read_new_ones(model, tmp_path):
    write_ids(model, OLD_IDS, tmp_path)
    dataset = ds.dataset(tmp_path)
    write_ids(model, RETRY_IDS, tmp_path, overwrite=True)
    with pytest.raises(FileNotFoundError):
        dataset.to_table()


def test_output_that_lacks_a_part_is_replaced_only_with_overwrite(model, tmp_path):
    write_ids(model, OLD_IDS, tmp_path)
    min(tmp_path.iterdir()).unlink()
    with pytest.raises(FileExistsError, match="already exists"):
        write_ids(model, NEW_IDS, tmp_path)
    with pytest.raises(ZeroDivisionError):
        write_ids(model, NEW_IDS, tmp_path, lambda *_: 1 / 0, overwrite=True)
    assert_only_output(tmp_path, OLD_IDS[2:])


@pytest.mark.parametrize("copy_completes", [True, False])
def test_staged_file_is_kept_until_its_asynchronous_copy_ends(copy_completes, model, bucket, monkeypatch):
    """As on Azure, the destination is empty until the copy ends, which needs its source."""
    url, filesystem = f"{bucket}/asynchronous-{copy_completes}", fsspec.filesystem("s3")
    copy_timers = []
    write_ids(model, OLD_IDS, url)
    copy_file = filesystem.cp_file

    def start_copy(source, destination):
        filesystem.pipe_file(destination, b"")
        if copy_completes:
            timer = threading.Timer(0.3, copy_file, [source, destination])
            copy_timers.append(timer)
            timer.start()

    monkeypatch.setattr(filesystem, "cp_file", start_copy)
    monkeypatch.setattr(output_directory, "_COPY_TIMEOUT", 60 if copy_completes else 0)
    with nullcontext() if copy_completes else pytest.raises(TimeoutError):
        write_ids(model, NEW_IDS, url, overwrite=True)
    assert len(copy_timers) == (2 if copy_completes else 0)
    assert_only_output(url, NEW_IDS if copy_completes else OLD_IDS)


@pytest.mark.long
@pytest.mark.parametrize("location", ["local", "s3"])
def test_task_that_outlives_an_interrupt_leaves_no_file(location, model, tmp_path, client, request):
    url = f"{request.getfixturevalue('bucket') if location == 's3' else tmp_path}/interrupted"
    started_marker, resumed_marker = tmp_path / "started", tmp_path / "resumed"
    client_pid = os.getpid()

    def read_partition(index, partition):
        if index == 1:
            started_marker.touch()
            os.kill(client_pid, signal.SIGUSR1)
            wait_until(resumed_marker.exists)
        return partition

    write_ids(model, OLD_IDS, url)
    original_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_ids(model, NEW_IDS, url, read_partition, overwrite=True)
    finally:
        signal.signal(signal.SIGUSR1, original_handler)
        resumed_marker.touch()
    wait_until(lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()))
    assert_only_output(url, OLD_IDS)


def test_suspended_task_that_resumes_after_the_commit_changes_nothing(tmp_path):
    output = OutputDirectory(LocalFileSystem(), str(tmp_path), overwrite=False)
    suspended = output.lease.open_staged_file()
    with output.open_transaction():
        _, suspended_file = suspended.__enter__()
        with output.lease.open_staged_file() as (path, file):
            file.write(b"second attempt")
        output.commit([path])
    suspended_file.write(b"first attempt")
    with pytest.raises(FileNotFoundError, match="lease"):
        suspended.__exit__(None, None, None)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["second attempt"]


@pytest.mark.long
def test_worker_death_while_writing_loses_no_rows(model, tmp_path):
    killed_marker, url = tmp_path / "killed", tmp_path / "out"

    def kill_in_next_write():
        write_table = pq.ParquetWriter.write_table

        def write_and_kill_process(*args):
            write_table(*args)
            if not killed_marker.exists():
                killed_marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        pq.ParquetWriter.write_table = write_and_kill_process

    with start_cluster([1, 1]) as client, client.as_current():
        client.run(kill_in_next_write)
        write_ids(model, OLD_IDS, url)
    assert killed_marker.exists()
    assert_only_output(url, OLD_IDS)


@pytest.mark.parametrize(
    "write_parquet",
    [
        lambda frame, path: frame.to_parquet(path),
        lambda frame, path: pq.write_table(pa.table(frame.to_dict("list")), path),
        lambda frame, path: pl.from_pandas(frame).write_parquet(path),
        lambda frame, path: duckdb.from_df(frame).write_parquet(str(path)),
    ],
    ids=["pandas", "Arrow", "Polars", "DuckDB"],
)
def test_other_data_with_a_prediction_column_is_not_overwritten(write_parquet, model, tmp_path):
    write_parquet(make_frame(OLD_IDS).assign(prediction=0.5), tmp_path / "part.0.parquet")
    with pytest.raises(FileExistsError, match="not a file of predictions"):
        write_ids(model, NEW_IDS, tmp_path, overwrite=True)
    assert read_ids(tmp_path) == OLD_IDS


@pytest.mark.parametrize("was_killed", [False, True])
def test_output_with_the_file_names_of_the_first_release_is_replaced(was_killed, model, tmp_path):
    write_ids(model, OLD_IDS, tmp_path)
    for index, path in enumerate(sorted(tmp_path.iterdir())):
        path.rename(tmp_path / f"part.{index}.parquet")
    if was_killed:
        (tmp_path / "UNFINISHED.parquet").write_text("not Parquet")
        (tmp_path / f"_{'0' * 32}.3.partial").touch()
    write_ids(model, NEW_IDS, tmp_path, overwrite=not was_killed)
    assert_only_output(tmp_path, NEW_IDS)

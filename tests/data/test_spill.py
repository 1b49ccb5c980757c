"""Training on data whose bins, row state or histograms exceed the memory limit and are spilled to disk."""

import errno
import gc
import itertools
import resource
import subprocess
import sys
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from dasktree import Dataset, DecisionTreeClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from dasktree.data import spill
from dasktree.engine import local_executor
from dasktree.engine.local_executor import LocalExecutor
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_cluster, start_low_memory_cluster
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)
from tests.helpers.fault_injection import (
    CountingReader,
    assert_no_leaked_resources,
    get_worker_pids,
    inject_before_passes,
    list_dasktree_threads,
    list_unlinked_files,
)
from tests.helpers.peak_memory import get_peak_memory

BOOSTING = make_small_estimator(GradientBoostingClassifier, subsample=0.8)
DASK_PAUSE_FRACTION = 0.8  # Dask pauses a worker that uses this fraction of its memory limit.


def limit_memory(limit, spill_directory=None):
    """Return a context manager that sets the memory limit of fits without a cluster."""
    temporary_directory = str(spill_directory) if spill_directory else None
    return dask.config.set({"dasktree.memory-limit": limit, "temporary-directory": temporary_directory})


def make_float_frame(n_rows, n_columns, n_classes=2, seed=0):
    """Return uniform float32 features, and a target `y` that depends on the first and the last."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((n_rows, n_columns), np.float32)).add_prefix("x")
    noisy_sum = frame.x0 + frame.iloc[:, -1] + rng.random(n_rows) / 4
    return frame.assign(y=(noisy_sum * n_classes).astype(int) % n_classes)


@pytest.mark.long
@pytest.mark.parametrize(("n_columns", "n_classes"), [(3, 2), (70, 2), (70, 40)])
@pytest.mark.parametrize(
    "estimator", [DecisionTreeClassifier(max_depth=4), clone(BOOSTING).set_params(max_depth=2)]
)
def test_memory_limit_does_not_change_the_model(estimator, n_columns, n_classes):
    frame = make_float_frame(12_000, n_columns, n_classes)
    expected = clone(estimator).fit(frame, "y")
    with limit_memory("4MB"):
        assert_same_model(clone(estimator).fit(frame, "y"), expected)


def test_read_ahead_after_page_faults_does_not_change_the_model(monkeypatch):
    frame = make_loans(40_000)
    load_pages = mock.Mock(wraps=spill.load_pages)
    expected = clone(BOOSTING).fit(frame[FEATURES], frame.grade)
    # The page fault count increases on every call.
    monkeypatch.setattr(local_executor, "count_major_page_faults", itertools.count().__next__)
    monkeypatch.setattr("dasktree.data.blocks.load_pages", load_pages)
    with limit_memory("20MB"):
        assert_same_model(clone(BOOSTING).fit(frame[FEATURES], frame.grade), expected)
    assert load_pages.called


@pytest.mark.parametrize("max_depth", [1, 6])
def test_each_tree_depth_takes_one_pass(max_depth):
    n_expected_passes = 1 + 3 * max_depth  # The first pass counts the classes.
    passes = []
    # inject_before_passes raises AssertionError if the last action is never reached, as expected here.
    actions = dict.fromkeys(range(n_expected_passes), passes.append) | {n_expected_passes: pytest.fail}
    model = GradientBoostingClassifier(n_estimators=3, max_depth=max_depth)
    with (
        limit_memory("200MB"),
        pytest.raises(AssertionError, match="ended before"),
        inject_before_passes(actions, LocalExecutor),
    ):
        model.fit(make_float_frame(50_000, 8), "y")
    assert len(passes) == n_expected_passes


@pytest.mark.long
@pytest.mark.parametrize("partition_sizes", [[90_000], [30_000] * 3, [1_000, 80_000, 9_000], [100] * 900])
def test_dataset_reads_each_partition_twice_for_any_number_of_fits(backend, tmp_path, partition_sizes):
    reader = CountingReader(tmp_path)
    with Dataset(to_dask_frame(make_float_frame(90_000, 8), partition_sizes, reader), "y") as data:
        clone(BOOSTING).fit(data)
        DecisionTreeClassifier(max_depth=3).fit(data)
    assert reader.max_read_count == 2


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ZeroDivisionError])
def test_fit_leaves_no_spill_file_or_thread(tmp_path, error):
    def check_spill_files(executor):
        assert any(str(tmp_path) in path for path in list_unlinked_files())
        assert not list(tmp_path.iterdir())  # The files are unlinked, so even SIGKILL leaves none.
        if error:
            raise error

    with limit_memory("20MB", tmp_path), inject_before_passes({5: check_spill_files}, LocalExecutor):
        if error:
            with pytest.raises(error):
                clone(BOOSTING).fit(make_float_frame(50_000, 8), "y")
        else:
            clone(BOOSTING).fit(make_float_frame(50_000, 8), "y")
    assert [path for path in list_unlinked_files() if str(tmp_path) in path] == []
    assert list_dasktree_threads() == []


def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` of any file fail in this process, which simulates a full disk."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))


@pytest.mark.long
def test_full_spill_disk_raises_and_the_dataset_remains_usable(tmp_path):
    directory = write_parquet_files(make_float_frame(200_000, 8), tmp_path, 2)
    with start_low_memory_cluster([1]) as client, client.as_current():
        client.run(gc.disable)  # An idle worker may never collect the cycles that an error leaves.
        with Dataset(directory, "y") as data:
            expected = clone(BOOSTING).fit(data)
            client.run(limit_file_size, 10**6)
            for source in (data, directory):  # The first fails writing row state, the second writing bins.
                with pytest.raises(
                    OSError, match=r"writing the rest to /.* failed.*local_directory"
                ) as raised:
                    clone(BOOSTING).fit(source, "y")
                assert raised.value.errno == errno.EFBIG
            client.run(limit_file_size, resource.RLIM_INFINITY)
            assert_same_model(clone(BOOSTING).fit(data), expected)
        assert_no_leaked_resources(client)


@pytest.mark.long
def test_error_on_a_second_thread_leaves_no_spill_file(tmp_path):
    def failing_loss(targets, raw_predictions):
        if targets.max() > 1:
            raise ArithmeticError("in the last row")
        return raw_predictions - targets, np.ones_like(raw_predictions)

    frame = make_float_frame(200_000, 8).astype({"y": float})
    frame.loc[len(frame) - 1, "y"] = 2.5
    directory = write_parquet_files(frame, tmp_path, 2)
    with start_low_memory_cluster([2]) as client, client.as_current():
        client.run(gc.disable)
        with pytest.raises(ArithmeticError, match="in the last row"):
            GradientBoostingRegressor(loss=failing_loss).fit(directory, "y")
        assert_no_leaked_resources(client)


@pytest.mark.long
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_classes", "n_files"),
    [(500_000, 28, 2, 24), (150_000, 8, 100, 4), (30_000, 600, 30, 2)],
)
def test_workers_stay_within_600_mb(tmp_path, n_rows, n_columns, n_classes, n_files):
    """In memory, each job's bins and state, or its histograms, would take over 1 GB."""
    make_float_frame(n_rows, n_columns, n_classes).to_parquet(tmp_path / "0.parquet")
    for index in range(1, n_files):
        (tmp_path / f"{index}.parquet").hardlink_to(tmp_path / "0.parquet")
    with start_cluster([1], memory_limit="600MB") as client, client.as_current():
        initial_pids = get_worker_pids(client)
        with Dataset(tmp_path, "y") as data:
            tree = DecisionTreeClassifier(max_depth=6).fit(data)
            GradientBoostingClassifier(n_estimators=1, max_depth=2).fit(data)
        assert tree.to_frame().n_samples[0] == n_rows * n_files
        assert get_worker_pids(client) == initial_pids
        assert max(client.run(get_peak_memory).values()) < DASK_PAUSE_FRACTION * 600e6


@pytest.mark.long
def test_local_fit_stays_within_the_memory_limit(tmp_path):
    make_float_frame(500_000, 28).to_parquet(tmp_path / "0.parquet")
    program = f"""
import dask, dasktree
from tests.helpers.peak_memory import get_peak_memory
dask.config.set({{"dasktree.memory-limit": "700MB"}})
dasktree.GradientBoostingClassifier(n_estimators=2, n_jobs=2).fit([{str(tmp_path)!r}] * 24, "y")
print(get_peak_memory())
"""
    peak_bytes = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert peak_bytes < 700e6


@pytest.mark.long
def test_large_row_group_of_unique_strings_stays_within_the_memory_limit(tmp_path):
    frame = make_float_frame(3_000_000, 1)
    ids = pd.Series(np.random.default_rng(0).integers(2**62, size=len(frame))).astype(str)
    frame.assign(id=ids).to_parquet(tmp_path / "0.parquet", row_group_size=len(frame))
    with start_cluster([1], memory_limit="600MB") as client, client.as_current():
        assert DecisionTreeClassifier(max_depth=2).fit(tmp_path, "y").model_.columns[1].has_pooled_categories
        assert max(client.run(get_peak_memory).values()) < DASK_PAUSE_FRACTION * 600e6


def test_pass_can_be_retried_after_a_failed_spill_write(monkeypatch):
    frame = make_float_frame(50_000, 8)
    expected = clone(BOOSTING).fit(frame, "y")
    original_write, original_run_query = spill.FileExtent.write, LocalExecutor.run_query
    failures = []

    def run_query_with_retry(executor, query):
        monkeypatch.setattr(spill.FileExtent, "write", mock.Mock(side_effect=OSError))
        try:
            original_run_query(executor, query)
        except OSError as error:
            failures.append(error)
        monkeypatch.setattr(spill.FileExtent, "write", original_write)
        return original_run_query(executor, query)

    monkeypatch.setattr(LocalExecutor, "run_query", run_query_with_retry)
    with limit_memory("20MB"):
        assert_same_model(clone(BOOSTING).fit(frame, "y"), expected)
    assert failures

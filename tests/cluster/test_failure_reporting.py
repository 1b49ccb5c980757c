"""Failures that a cluster must report or survive within a bounded time."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, KilledWorker

import dasktree
from dasktree.cluster import worker_monitor
from dasktree.cluster.versions import compute_source_digest
from tests.helpers.clusters import find_free_port, start_cluster, wait_until
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame
from tests.helpers.fault_injection import assert_no_leaked_resources, get_worker_pids, inject_before_passes

PACKAGE_DIRECTORY = Path(dasktree.__file__).parent
FRAME = make_loans(4000)[[*FEATURES, "late"]]


def copy_package(directory):
    return shutil.copytree(
        PACKAGE_DIRECTORY, directory / "dasktree", ignore=shutil.ignore_patterns("__pycache__")
    )


def test_source_digest_ignores_location_line_endings_and_backup_files(tmp_path):
    package = copy_package(tmp_path)
    for path in package.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (package / "__init__.py~").touch()
    (package / "._model_selection.py").touch()
    shutil.copytree(package / "sql", package / ".ipynb_checkpoints")
    assert compute_source_digest(package) == compute_source_digest(PACKAGE_DIRECTORY)
    (package / "model" / "tree.py").rename(package / "model" / "trees.py")
    assert compute_source_digest(package) != compute_source_digest(PACKAGE_DIRECTORY)


@contextmanager
def start_process_with_different_code(directory, difference, *arguments):
    """Run `dask *arguments` with a modified copy of the package in `directory`.

    `difference` is "comment" to append a comment, or "no digest" for a release without source digests.
    """
    package = copy_package(directory)
    if difference == "comment":
        with (package / "cluster" / "client.py").open("a") as file:
            file.write("# edited\n")
    else:
        (package / "cluster" / "versions.py").write_text("")
    command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": str(directory)}
    with subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.long
def test_scheduler_with_different_code_is_rejected(tmp_path):
    port = find_free_port()
    with (
        start_process_with_different_code(tmp_path, "comment", "scheduler", "--port", str(port)),
        Client(f"127.0.0.1:{port}", set_as_default=False) as client,
        client.as_current(),
        pytest.raises(RuntimeError, match=rf"the scheduler has {dasktree.__version__} \(source digest"),
    ):
        dasktree.DecisionTreeClassifier().fit(to_dask_frame(FRAME, [4000]), "late")


@pytest.mark.long
@pytest.mark.parametrize(
    ("difference", "message"),
    [("comment", r"has [\d.]+ \(source digest"), ("no digest", "has an older version")],
)
def test_worker_with_different_code_is_rejected_whenever_it_joins(tmp_path, difference, message):
    model = dasktree.DecisionTreeClassifier(max_depth=3).fit(FRAME, "late")
    rows = to_dask_frame(FRAME, [4000])
    expect_rejection = partial(pytest.raises, RuntimeError, match=rf"worker tcp://127\S+ {message}")
    with start_cluster([]) as client, client.as_current():
        arguments = ["worker", client.scheduler.address, "--no-nanny", "--nthreads", "1"]
        with start_process_with_different_code(tmp_path, difference, *arguments):
            assert not client.nthreads()
            with expect_rejection():
                model.score(rows)
            with expect_rejection():
                model.predict(rows)
        wait_until(lambda: not client.nthreads())
        client.cluster.scale(1)
        assert model.score(rows) == model.score(FRAME)


@dataclass(frozen=True)
class KillWorker:
    """A partition reader and state update that records its worker's PID in `directory` and kills it."""

    directory: Path

    def __call__(self, *_):
        assert multiprocessing.parent_process(), "this is not a worker"
        (self.directory / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    apply = __call__


@pytest.mark.long
@pytest.mark.parametrize("operation", ["fit", "write_predictions"])
def test_partitions_that_kill_their_workers_raise(tmp_path, operation):
    model = dasktree.DecisionTreeClassifier(max_depth=3).fit(FRAME, "late")
    rows = to_dask_frame(FRAME, [200] * 20, KillWorker(tmp_path))
    with (
        start_cluster([1, 1]) as client,
        client.as_current(),
        pytest.raises(KilledWorker, match=r"4 workers died.*smaller partitions"),
    ):
        getattr(model, operation)(rows, "late" if operation == "fit" else tmp_path / "predictions")
    n_killed_workers = len(list(tmp_path.glob("[0-9]*")))
    assert 4 <= n_killed_workers <= 16


@pytest.mark.long
def test_pass_that_kills_its_workers_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("dasktree.cluster.executor._MAX_WORKER_LOSSES", 2)
    with (
        start_cluster([1]) as client,
        client.as_current(),
        inject_before_passes({1: lambda executor: executor.apply_update(KillWorker(tmp_path))}),
        pytest.raises(RuntimeError, match=r"died in 2 attempts of the same pass.*memory_limit"),
    ):
        dasktree.DecisionTreeClassifier().fit(to_dask_frame(FRAME, [4000]), "late")
    assert len(list(tmp_path.iterdir())) == 2


@dataclass(frozen=True)
class FreezeOnTransfer:
    """Patches the workers, so that the first to receive a request for a key with `key_prefix` freezes."""

    marker_path: Path
    key_prefix: str

    def __call__(self, dask_worker):
        async def get_data(comm, keys, **options):
            if any(self.key_prefix in str(key) for key in keys):
                with suppress(FileExistsError):  # Both workers may receive a request at once.
                    with self.marker_path.open("x") as file:
                        file.write(str(os.getpid()))
                    os.kill(os.getpid(), signal.SIGSTOP)
            return await dask_worker.get_data(comm, keys, **options)

        dask_worker.handlers["get_data"] = get_data


@pytest.mark.long
@pytest.mark.parametrize(
    ("operation", "key_prefix"),
    [("evaluate", "dasktree-model"), ("write_predictions", "dasktree-predict")],
    ids=["fetched by a peer", "fetched by the scheduler"],
)
def test_inference_survives_a_frozen_key_transfer(tmp_path, monkeypatch, operation, key_prefix):
    monkeypatch.setattr(worker_monitor, "HEARTBEAT_TIMEOUT", 4.0)
    model = dasktree.DecisionTreeClassifier(max_depth=3).fit(FRAME, "late")
    rows, marker_path = to_dask_frame(FRAME, [250] * 16), tmp_path / "frozen.pid"
    with start_cluster([1, 1]) as client, client.as_current():
        original_pids = get_worker_pids(client)
        client.run(FreezeOnTransfer(marker_path, key_prefix))
        try:
            if operation == "evaluate":
                assert model.evaluate(rows).score == model.score(FRAME)
            else:
                model.write_predictions(rows, tmp_path / "output")
                written = pd.read_parquet(tmp_path / "output").prediction
                np.testing.assert_array_equal(written, model.predict(FRAME))
        finally:
            os.kill(int(marker_path.read_text()), signal.SIGCONT)
        assert get_worker_pids(client) == original_pids  # Recovery did not wait for Dask's worker-ttl.
        assert_no_leaked_resources(client)

"""What the processes of a new cluster import, and how their compilation is reported to the client."""

import sys
import threading

import numpy as np
import pandas as pd
import pytest

import dasktree
from dasktree.cluster.client import ClusterBackend
from dasktree.utils.compilation import listen_for_compilation, track_compilation
from tests.helpers.clusters import start_cluster, wait_until

pytestmark = pytest.mark.slow

UNUSED_MODULES = ("sklearn", "dask.dataframe", "dask.array", "duckdb", "matplotlib", "dasktree.estimators")


def find_imported(client, module_names):
    """Return each worker's imported modules among `module_names`, without importing this module there."""
    code = f"[name for name in {module_names!r} if name in __import__('sys').modules]"
    return list(client.run(eval, code, {}).values())


def test_all_workers_preload_the_task_modules_and_a_fit_imports_no_unused_library(tmp_path):
    values = np.arange(1000)
    pd.DataFrame({"x": values, "y": values % 7 > 2}).to_parquet(tmp_path / "data.parquet")
    with start_cluster([1, 1]) as client, client.as_current():
        assert find_imported(client, ["numba"]) == [[], []]
        ClusterBackend(client)
        wait_until(lambda: find_imported(client, ["numba"]) == [["numba"], ["numba"]])
        dasktree.GradientBoostingClassifier(n_estimators=2).fit(tmp_path / "data.parquet", "y")
        assert find_imported(client, UNUSED_MODULES) == [[], []]


def test_compilation_on_a_worker_that_joined_later_is_reported_to_the_client(tmp_path):
    marker_path, was_notified = tmp_path / "notified", threading.Event()

    def simulate_compilation():
        with track_compilation():
            wait_until(marker_path.exists)

    def record_notification():
        was_notified.set()
        marker_path.touch()

    with start_cluster([]) as client, client.as_current(), listen_for_compilation(record_notification):
        backend = ClusterBackend(client)
        client.cluster.scale(1)
        backend.compute({"idle": (sys.getrecursionlimit,)}, ["idle"])
        assert not was_notified.is_set()
        backend.compute({"compile": (simulate_compilation,)}, ["compile"])
        assert was_notified.is_set()

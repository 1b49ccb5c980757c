"""Injecting faults at known points of a fit, and finding the resources that a cluster has leaked.

A LocalCluster's scheduler runs in the test process, so a test can act between two passes of a learner.
"""

import asyncio
import itertools
import math
import os
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
from distributed import get_worker

from dasktree.cluster.executor import ClusterExecutor
from dasktree.cluster.worker_plugin import PLUGIN_NAME
from dasktree.engine import subtree_scheduler
from dasktree.engine.histogram import HistogramQuery
from tests.helpers.clusters import wait_until


@contextmanager
def inject_before_passes(actions, executor_type=ClusterExecutor):
    """Call `actions[n](executor)` before histogram pass n (from 0), and assert that every action ran.

    Subtree offloading is disabled, so that even a small dataset takes one pass per tree level.
    """
    run_query, pass_indices, remaining_actions = executor_type.run_query, itertools.count(), dict(actions)

    def run_action_and_query(executor, query, *arguments):
        if isinstance(query, HistogramQuery) and (action := remaining_actions.pop(next(pass_indices), None)):
            action(executor)
        return run_query(executor, query, *arguments)

    with (
        mock.patch.object(executor_type, "run_query", run_action_and_query),
        mock.patch.object(subtree_scheduler, "_LEVEL_OVERHEAD_NS", -math.inf),
    ):
        yield
    assert not remaining_actions, "the fit ended before these passes"


def get_worker_pids(client):
    """Return each worker's process ID by address."""
    return client.run(os.getpid)


def get_shard_futures(dataset):
    """Return the futures of a Dataset's bin tasks."""
    # Workers import this module to unpickle its faults, and should not have to import scikit-learn.
    from dasktree.dataset.dataset import get_binned_data

    return get_binned_data(dataset).binned_source._blocks.futures


def get_shard_owners(executor):
    """Return the addresses of the workers that run a fit's passes."""
    return [address for address, _ in executor._wait_for_assignments()]


_sent_signals = set()


@dataclass(frozen=True)
class SendSignal:
    """A state update that makes the worker process `pid` signal itself, once, in the middle of a pass."""

    pid: int
    signal_number: int = signal.SIGKILL

    def apply(self, state, buffers):
        if os.getpid() == self.pid and self not in _sent_signals:
            _sent_signals.add(self)
            os.kill(self.pid, self.signal_number)


@dataclass(frozen=True)
class Delay:
    """A state update that sleeps for each block, in the process `pid` or by default in all processes."""

    seconds: float
    pid: int | None = None

    def apply(self, state, buffers):
        if self.pid in (None, os.getpid()):
            time.sleep(self.seconds)


@dataclass(frozen=True)
class CountingReader:
    """A reader for `to_dask_frame` that creates the file "<partition>.<read count>" for every read."""

    directory: Path
    fatal_read: int | None = None
    """The read of partition 0, counted from 1, that kills its worker."""

    def __call__(self, index, partition):
        for read_count in itertools.count(1):
            try:
                (self.directory / f"{index}.{read_count}").touch(exist_ok=False)
                break
            except FileExistsError:
                continue
        if (index, read_count) == (0, self.fatal_read):
            get_worker()  # Outside a worker this raises, which protects the test process.
            os.kill(os.getpid(), signal.SIGKILL)
        return partition

    @property
    def max_read_count(self):
        """The largest number of reads of any partition."""
        return max(int(path.suffix[1:]) for path in self.directory.iterdir())


def list_unlinked_files():
    """Return the paths of this process's open but deleted files, which include its spill files."""
    return [path for path in _iter_open_paths() if path.endswith("(deleted)") and "/dev/shm" not in path]


def _iter_open_paths():
    for link in Path("/proc/self/fd").iterdir():
        try:
            yield str(link.readlink())
        except FileNotFoundError:
            continue


def list_dasktree_threads():
    """Return the names of the threads that dasktree has started in this process."""
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("dasktree")]


def _list_dasktree_coroutines():
    code_objects = (getattr(task.get_coro(), "cr_code", None) for task in asyncio.all_tasks())
    package_path = os.path.join("dasktree", "cluster")
    return [code.co_name for code in code_objects if code and package_path in code.co_filename]


def _list_worker_resources(dask_worker):
    plugin = dask_worker.plugins.get(PLUGIN_NAME)
    plugin_keys = [*plugin.shards, *plugin.jobs, *plugin.spill_stores] if plugin else []
    return [
        *map(str, [*plugin_keys, *dask_worker.state.tasks]),
        *(path for path in list_unlinked_files() if dask_worker.local_directory in path),
        *list_dasktree_threads(),
        *_list_dasktree_coroutines(),
    ]


def _list_scheduler_resources(dask_scheduler):
    jobs = dask_scheduler.plugins[PLUGIN_NAME].jobs
    return [*map(str, [*dask_scheduler.tasks, *jobs]), *list_dasktree_threads(), *_list_dasktree_coroutines()]


def find_leaked_resources(client):
    """Return the names of all tasks, shards, jobs, spill files, threads and coroutines on the cluster."""
    worker_resources = itertools.chain.from_iterable(client.run(_list_worker_resources).values())
    return [*client.run_on_scheduler(_list_scheduler_resources), *worker_resources]


def assert_no_leaked_resources(client):
    """Wait until `find_leaked_resources` is empty, since cleanup is asynchronous."""
    try:
        wait_until(lambda: not find_leaked_resources(client), timeout=20)
    except AssertionError:
        raise AssertionError(f"leaked resources: {find_leaked_resources(client)}") from None


def get_listening_sockets():
    """Return the local addresses on which this process listens."""
    connections = psutil.Process().net_connections()
    return {connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN}

"""Local Dask clusters of real worker processes, and waiting for their state to change."""

import logging
import socket
import time
from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster
from distributed.exceptions import WorkerStartTimeoutError

LOOPBACK_OPTIONS = {
    "protocol": "tcp",
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "silence_logs": logging.CRITICAL,
}
TLS_START_TIMEOUTS = (20, 30, 40)


@contextmanager
def start_cluster(thread_counts, **options):
    """Yield a client, not the default one, with a worker process for each entry of `thread_counts`."""
    options = LOOPBACK_OPTIONS | {"memory_limit": 0} | options
    # Over TLS, one of a LocalCluster's workers occasionally never registers, before any dasktree code runs.
    retry_timeouts = TLS_START_TIMEOUTS if options["protocol"] == "tls" else ()
    for timeout in (*retry_timeouts, None):
        with _open_cluster(thread_counts, options) as client:
            try:
                if thread_counts:
                    client.wait_for_workers(len(thread_counts), timeout)
            except WorkerStartTimeoutError:
                continue
            yield client
            return


@contextmanager
def _open_cluster(thread_counts, options):
    # By default, a worker is closed permanently if it is restarting again 15 seconds after an earlier death.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster,
    ):
        for name, thread_count in enumerate(thread_counts):
            worker_options = cluster.new_spec["options"] | {"nthreads": thread_count}
            cluster.worker_spec[name] = cluster.new_spec | {"options": worker_options}
        cluster.scale(len(thread_counts))
        with Client(cluster, set_as_default=False) as client:
            yield client


@contextmanager
def start_low_memory_cluster(thread_counts, **options):
    """Yield a client of workers that start above their memory limit, so dasktree spills everything."""
    disabled_thresholds = {
        f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause", "terminate")
    }
    with (
        dask.config.set(disabled_thresholds),
        start_cluster(thread_counts, memory_limit="60MB", **options) as client,
    ):
        yield client


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=60):
    """Poll `condition` and return its first true result, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        time.sleep(0.02)
    return value

"""Starting or connecting to the Dask cluster that a command runs on."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

import click
import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from dasktree.cli.console import logger, silence_other_loggers
from dasktree.cli.errors import ClusterError, wrap_usage_errors
from dasktree.estimators.progress import announce_compilation

# A terminal sends Ctrl-C to the whole process group. The workers ignore it, and the command shuts them down.
_IGNORE_SIGINT_SCRIPT = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
# The command waits for the workers to exit, which takes longer if they first collect garbage.
_FAST_EXIT_SCRIPT = "import atexit, gc\natexit.register(gc.freeze)"


@contextmanager
def open_cluster(workers: int | None, scheduler: str | None, memory_limit: str | None) -> Iterator[None]:
    """Set the current Dask client to the cluster that the flags select. With none, threads do the work.

    The user is told if that work has to compile kernels.
    """
    if workers and scheduler:
        raise click.UsageError("Pass --workers or --scheduler, not both.")
    if not workers:
        # Dask fills this setting from DASK_SCHEDULER_ADDRESS.
        scheduler = scheduler or dask.config.get("scheduler-address", None)
    if scheduler and memory_limit:
        raise click.UsageError(
            f"--memory-limit does not apply to the workers at {scheduler}, which have their own limits."
        )
    with announce_compilation(), ExitStack() as stack:
        if memory_limit:
            with wrap_usage_errors():
                stack.enter_context(dask.config.set({"dasktree.memory-limit": parse_bytes(memory_limit)}))
        if workers:
            scheduler = stack.enter_context(_start_local_cluster(workers, memory_limit)).scheduler_address
        if scheduler:
            stack.enter_context(_connect_to_scheduler(scheduler))
        yield


def _start_local_cluster(n_workers: int, memory_limit: str | None) -> Any:
    from distributed import LocalCluster

    silence_other_loggers()
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=max(CPU_COUNT // n_workers, 1),
        memory_limit=memory_limit or "auto",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
        preload=[_IGNORE_SIGINT_SCRIPT, _FAST_EXIT_SCRIPT],
    )


@contextmanager
def _connect_to_scheduler(address: str) -> Iterator[None]:
    """Open a client, and convert errors that the cluster caused, rather than the data, to `ClusterError`."""
    from distributed import Client, KilledWorker
    from distributed.comm import CommClosedError

    from dasktree.cluster.client import ClusterBackend

    cluster_errors = (ConnectionError, TimeoutError, CancelledError, CommClosedError, KilledWorker)
    silence_other_loggers()
    with ExitStack() as stack:
        try:
            with wrap_usage_errors():
                client = stack.enter_context(Client(address))
            # This raises if the cluster runs another version of dasktree. That is checked here because it
            # must not become a ClusterError: a retry would not help.
            ClusterBackend(client)
            logger.info("Connected to the cluster at %s. Workers: %d.", address, len(client.nthreads()))
        except OSError as error:
            raise ClusterError(f"Cannot reach the Dask scheduler at {address}: {error}") from error
        try:
            yield
        except Exception as error:
            # A fit raises exactly RuntimeError if its data is lost, or if its passes keep failing.
            if isinstance(error, cluster_errors) or type(error) is RuntimeError or client.status != "running":
                raise ClusterError(str(error) or "The cluster canceled the computation.") from error
            raise

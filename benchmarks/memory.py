"""Run memory-intensive cases on a scheduler, two 700 MB workers and a client, each in a separate process.

Prints one Markdown table of peak resident memory. PATTERNS are shell-style; the default is every case. Each
module `benchmarks/memory_*.py` adds its cases through a dictionary `CASES` of `Case` by name.
"""

import importlib
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import click
import psutil
from distributed import Client

from benchmarks.jobs import DATA_DIRECTORY
from benchmarks.measurement import MB, get_peak_memory, run_in_subprocess

POLL_INTERVAL = 0.5


class Case(NamedTuple):
    write_data: Callable[[Path], None]
    """Fills a directory, once for all cases that have this function. It is not measured."""
    run: Callable[[Path], object]
    """Runs on the client, given that directory. A returned string is shown with the outcome."""


def find_cases():
    names = sorted(path.stem for path in Path(__file__).parent.glob("memory_*.py"))
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names]
    return {name: case for module in modules for name, case in module.CASES.items()}


def prepare_data(case):
    directory = DATA_DIRECTORY / "memory" / case.write_data.__name__.removeprefix("write_")
    if not directory.exists():
        incomplete = directory.with_suffix(".incomplete")
        shutil.rmtree(incomplete, ignore_errors=True)
        incomplete.mkdir(parents=True)
        run_in_subprocess(case.write_data, incomplete)
        incomplete.rename(directory)
    return directory


@contextmanager
def start_dask_process(*arguments, log):
    command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
    process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def run_client(case, directory, scheduler_file, connection):
    with Client(scheduler_file=scheduler_file) as client:
        client.wait_for_workers(2)
        connection.send("started")
        start_time = time.perf_counter()
        try:
            note = case.run(directory)
            outcome = f"finished: {note}" if isinstance(note, str) else "finished"
        except (ValueError, TypeError) as error:
            outcome = f"rejected: {error}"
        except Exception as error:
            outcome = f"failed: {error!r}"
        connection.send((outcome, time.perf_counter() - start_time))
        connection.recv()  # stays alive until its peak has been read


def record_peaks(peaks, cpu_seconds, processes):
    """Update each process's entry, by id, in `peaks` (bytes) and `cpu_seconds` ([first, latest])."""
    for process in processes:
        with suppress(OSError, StopIteration, psutil.NoSuchProcess):  # it has just exited
            peaks[process.pid] = get_peak_memory(process.pid)
            seconds = sum(psutil.Process(process.pid).cpu_times()[:2])
            cpu_seconds.setdefault(process.pid, [seconds, seconds])[1] = seconds


def find_workers(nanny):
    workers = []
    for child in nanny.children():
        with suppress(psutil.NoSuchProcess):
            if "--multiprocessing-fork" in child.cmdline():
                workers.append(child)
    return workers


def measure_case(case, memory_limit, timeout, log):
    """Return the outcome, the seconds and CPU seconds, the worker restarts, and each process's peak bytes."""
    directory, context = prepare_data(case), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        temporary = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=DATA_DIRECTORY)))
        scheduler_option = "--scheduler-file", temporary / "scheduler.json"
        ports = "--port", 0, "--dashboard-address", "127.0.0.1:0"
        scheduler = stack.enter_context(start_dask_process("scheduler", *scheduler_option, *ports, log=log))
        options = "--nthreads", 1, "--memory-limit", memory_limit, "--local-directory", temporary
        nannies = [
            stack.enter_context(
                start_dask_process("worker", *scheduler_option, *options, *ports[2:], log=log)
            )
            for _ in range(2)
        ]
        connection, client_connection = context.Pipe()
        client = context.Process(
            target=run_client, args=(case, directory, str(scheduler_option[1]), client_connection)
        )
        client.start()
        stack.callback(client.kill)
        client_connection.close()
        connection.recv()
        peaks, worker_peaks, deadline = {}, [{}, {}], time.monotonic() + timeout
        is_done, cpu_seconds = False, {}
        while not is_done and time.monotonic() < deadline:
            is_done = connection.poll(POLL_INTERVAL)
            record_peaks(peaks, cpu_seconds, [scheduler, client])
            for nanny, nanny_peaks in zip(nannies, worker_peaks, strict=True):
                record_peaks(nanny_peaks, cpu_seconds, find_workers(nanny))
        outcome, seconds = connection.recv() if is_done else ("timed out", timeout)
    n_restarts = sum(len(nanny_peaks) - 1 for nanny_peaks in worker_peaks)
    all_peaks = [*(max(nanny_peaks.values()) for nanny_peaks in worker_peaks), *peaks.values()]
    total_cpu = sum(last - first for first, last in cpu_seconds.values())
    return outcome, seconds, total_cpu, n_restarts, all_peaks


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--memory-limit", default="700MB", show_default=True, help="Of each worker.")
@click.option("--timeout", default=600, show_default=True, help="Seconds for each case.")
@click.option("--log", type=click.File("w"), help="A file for the scheduler's and workers' logs.")
def main(patterns, memory_limit, timeout, log):
    print("| case | s | CPU s | restarts | worker 1 MB | worker 2 MB | scheduler MB | client MB | outcome |")
    print("|---" + "|--:" * 7 + "|---|")
    for name, case in find_cases().items():
        if any(fnmatch(name, pattern) for pattern in patterns or ["*"]):
            outcome, seconds, cpu_seconds, n_restarts, peaks = measure_case(
                case, memory_limit, timeout, log or subprocess.DEVNULL
            )
            figures = [f"{seconds:.0f}", f"{cpu_seconds:.0f}", str(n_restarts)]
            figures += [f"{peak / MB:,.0f}" for peak in peaks]
            print(f"| {name} | {' | '.join(figures)} | {' '.join(outcome.split())} |", flush=True)


if __name__ == "__main__":
    main()

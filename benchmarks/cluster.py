"""Measure the cost of a pass as workers and partitions increase, and the scheduler's latency during a fit.

A pass is one scan of the binned data. Its result, usually histograms, is summed over the workers.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import click
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import dasktree
from benchmarks.instrumentation import measure_passes
from benchmarks.jobs import JOBS, TARGET
from benchmarks.libraries import fit_dasktree
from benchmarks.measurement import MB, run_in_subprocess, start_local_client, time_call
from dasktree.cluster import executor
from dasktree.cluster.tree_reduce import FAN_IN

DENSE = JOBS["dense"]
N_TREES = 20
BOOSTING = dasktree.GradientBoostingClassifier(n_estimators=N_TREES, max_depth=8, verbose=False)

LATENCY_JOBS = ["dense", "mixed", "wide", "tree"]


@click.group(help=__doc__)
def main():
    for name in LATENCY_JOBS:
        run_in_subprocess(JOBS[name].write_data)


def get_loopback_bytes():
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.strip().startswith("lo:"))


def measure_traffic(n_workers):
    """Return the cells of one row of the `workers` table."""
    received_bytes, merge_results = [], executor.merge_results

    def count_and_merge(query, results, buffers):
        # A compressed result is a tuple of arrays.
        arrays = (
            array for result in results for array in (result if isinstance(result, tuple) else [result])
        )
        received_bytes.append(sum(array.nbytes for array in arrays))
        return merge_results(query, results, buffers)

    with start_local_client(n_workers, "2GB"), dasktree.Dataset(DENSE.train_path, TARGET) as data:
        measure_passes(BOOSTING, data)  # every worker loads its kernels
        initial_bytes = get_loopback_bytes()
        with mock.patch.object(executor, "merge_results", count_and_merge):
            durations, result_bytes = measure_passes(BOOSTING, data)
        network_bytes = get_loopback_bytes() - initial_bytes
    result_mb = statistics.mean(result_bytes) / MB
    return [
        f"{len(durations) / N_TREES:.0f}",
        f"{result_mb:.2f}",
        f"{min(n_workers, FAN_IN) * result_mb:.2f}",
        f"{statistics.mean(received_bytes[1:]) / MB:.2f}",
        f"{n_workers * result_mb:.1f}",
        f"{network_bytes / len(durations) / MB:.1f}",
        f"{1000 * statistics.mean(durations):.1f}",
    ]


@main.command("workers")
def print_traffic():
    """Print the bytes and time of a pass of the dense job, beside the bounds in docs/cluster-sizing.md."""
    print(
        "| workers | passes per tree | result, MB | to the scheduler: bound | measured "
        "| all traffic: bound | measured | ms per pass |"
    )
    print("|--:" * 8 + "|")
    for n_workers in (1, 2, 4, 8, 16):
        print(f"| {n_workers} | {' | '.join(run_in_subprocess(measure_traffic, n_workers))} |", flush=True)


def generate_partition(start, stop):
    return pd.DataFrame(DENSE.generate(np.random.default_rng(start), stop - start))


def measure_partitioning(n_partitions):
    """Return the seconds to generate, scan and bin the rows, and the mean milliseconds per pass."""
    edges = np.linspace(0, DENSE.n_rows, n_partitions + 1, dtype=int).tolist()
    frame = dd.from_map(generate_partition, edges[:-1], edges[1:], meta=generate_partition(0, 0))
    with start_local_client(2):
        data, binning_seconds = time_call(dasktree.Dataset, frame, TARGET)
        with data:
            measure_passes(BOOSTING, data)  # every worker loads its kernels
            durations, _ = measure_passes(BOOSTING, data)
    return binning_seconds, 1000 * statistics.mean(durations)


@main.command("partitions")
def print_partitioning():
    """Print the times for the same number of rows in few and in many partitions."""
    print("| partitions | generate, scan and bin, s | ms per pass |\n|--:|--:|--:|")
    for n_partitions in (16, 10_000):
        binning_seconds, pass_ms = run_in_subprocess(measure_partitioning, n_partitions)
        print(f"| {n_partitions:,} | {binning_seconds:.1f} | {pass_ms:.1f} |", flush=True)


def poll_scheduler(scheduler_file, ready_event, stop_event, result_queue):
    durations = []
    with Client(scheduler_file=scheduler_file) as client:
        ready_event.set()
        while not stop_event.wait(0.01):
            durations.append(time_call(client.nthreads)[1])
    result_queue.put(durations)


def measure_latencies(job_name):
    """Return the milliseconds of each request during a fit, with the scheduler in a separate process."""
    context, dask_command = multiprocessing.get_context("spawn"), [sys.executable, "-m", "dask"]
    ready_event, stop_event, result_queue = context.Event(), context.Event(), context.Queue()
    with TemporaryDirectory() as directory, ExitStack() as stack:
        scheduler_file = os.path.join(directory, "scheduler.json")
        options = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
        options += ["--scheduler-file", scheduler_file]
        worker_command = ["worker", "--nthreads=1", "--no-nanny"]
        for command in (["scheduler", "--port=0"], worker_command, worker_command):
            process = subprocess.Popen([*dask_command, *command, *options], stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        client = stack.enter_context(Client(scheduler_file=scheduler_file))
        client.wait_for_workers(2)
        context.Process(
            target=poll_scheduler, args=(scheduler_file, ready_event, stop_event, result_queue)
        ).start()
        ready_event.wait()
        fit_dasktree(JOBS[job_name], client)
        stop_event.set()
        return 1000 * np.array(result_queue.get())


@main.command("latency")
def print_latencies():
    """Print how many milliseconds a new scheduler takes to respond to a second client during a fit."""
    print("| job | requests | median | 99th percentile | longest |\n|---|--:|--:|--:|--:|")
    for name in LATENCY_JOBS:
        latencies = run_in_subprocess(measure_latencies, name)
        cells = " | ".join(f"{latency:.1f}" for latency in np.percentile(latencies, [50, 99, 100]))
        print(f"| {name} | {len(latencies)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

"""Measure what row sampling saves on large dense data, on two one-thread workers."""

import os
import time
from dataclasses import replace
from functools import partial

import click

from benchmarks.compare import compute_test_loss
from benchmarks.instrumentation import InstrumentedExecutor, count_pauses_and_removals
from benchmarks.jobs import JOBS, TARGET
from benchmarks.libraries import LEARNING_RATE
from benchmarks.measurement import MB, measure_resources, run_in_subprocess, start_local_client, time_call
from benchmarks.out_of_core import evict_page_cache, get_bytes_read
from dasktree.dataset.dataset import get_binned_data

N_COLD_TREES = 2


def train_with_cold_cache(learner, pids, executor, on_progress):
    """Return the seconds and the bytes read of each tree but the first."""
    eviction_seconds, readings = [], []

    def evict_before_pass():
        eviction_seconds.append(time_call(evict_page_cache, pids)[1])

    def record_round(progress):
        readings.append((time.perf_counter() - sum(eviction_seconds), get_bytes_read(pids)))

    learner(None, InstrumentedExecutor(executor, evict_before_pass), record_round)
    return [
        (last - first) / (len(readings) - 1) for first, last in zip(readings[0], readings[-1], strict=True)
    ]


def measure_sampling(job, memory_limit, samplings):
    """Return a row of the results table for each pair of a `subsample` and a `sampling_method`."""
    import dasktree

    table_rows = []
    with start_local_client(2, memory_limit) as client, dasktree.Dataset(job.train_path, TARGET) as data:
        pids = list(client.run(os.getpid).values())
        for subsample, method in samplings:
            model = dasktree.GradientBoostingClassifier(
                n_estimators=1, learning_rate=LEARNING_RATE, max_depth=job.max_depth, verbose=False
            )
            model.set_params(subsample=subsample, sampling_method=method).fit(data)  # loads the kernels
            with measure_resources() as warm:
                model.set_params(n_estimators=job.n_trees).fit(data)
            loss, cold_cells = compute_test_loss(job, model.predict_proba), ["not spilled"] * 2
            if memory_limit:
                learner = model.set_params(n_estimators=N_COLD_TREES + 1)._build_learner(0)
                train = partial(train_with_cold_cache, learner, pids)
                seconds, n_bytes = get_binned_data(data).run(train, lambda progress: None, None)
                cold_cells = [f"{seconds:.2f}", f"{n_bytes / job.n_rows:.0f}"]
            cells = [memory_limit or "none", f"{subsample:g}", method, f"{warm.seconds / job.n_trees:.2f}"]
            peak_mb = max(warm.peak_bytes[pid] for pid in pids) / MB
            cells += [*cold_cells, f"{loss:.4f}", f"{peak_mb:,.0f}", str(count_pauses_and_removals(client))]
            table_rows.append(f"| {' | '.join(cells)} |")
    return table_rows


def measure_defaults(job, parameters):
    """Return the seconds from Parquet to model, the number of rounds, and the test loss."""
    import dasktree

    model = dasktree.GradientBoostingClassifier(verbose=False, **parameters)
    with start_local_client(2, memory_limit=0):
        _, seconds = time_call(model.fit, job.train_path, TARGET)
    return seconds, model.n_estimators_, compute_test_loss(job, model.predict_proba)


def prepare_job(millions, **fields):
    job = replace(JOBS["dense"], n_rows=millions * 10**6, n_files=millions, **fields)
    run_in_subprocess(job.write_data)
    return job


@click.group(help=__doc__)
def main():
    pass


@main.command("defaults")
@click.option("--millions", default=20, help="The number of rows, in millions.")
def print_default_times(millions):
    """Compare the automatic hyperparameters with and without their gradient-based sample."""
    job = prepare_job(millions)
    print("| sampling_method | seconds | rounds | test loss |\n|---|--:|--:|--:|")
    for method in ("auto", "uniform"):
        seconds, n_rounds, loss = run_in_subprocess(measure_defaults, job, {"sampling_method": method})
        print(f"| {method} | {seconds:.0f} | {n_rounds} | {loss:.4f} |", flush=True)


@main.command("spilled")
@click.option("--millions", default=100, help="The number of rows, in millions.")
@click.option("--trees", default=50, help="The number of trees.")
@click.option("--sample-rows", default=1_000_000, help="The expected number of rows in a sample.")
def print_spilled_times(millions, trees, sample_rows):
    """Compare sampled boosting on 600 MB workers with unsampled boosting on workers that hold all rows.

    "Cold" evicts the page cache before every pass. The time that this takes is excluded.
    """
    job = prepare_job(millions, n_trees=trees)
    print(
        "| memory limit | subsample | method | a tree, s: warm | cold | bytes read per row and cold tree "
        "| test loss | worker's peak MB | pauses and restarts |\n|--:|--:|---" + "|--:" * 6 + "|"
    )
    sampled = [(sample_rows / job.n_rows, method) for method in ("uniform", "gradient_based")]
    for memory_limit, samplings in (("600MB", sampled), (0, [(1.0, "uniform")])):
        print(*run_in_subprocess(measure_sampling, job, memory_limit, samplings), sep="\n", flush=True)


if __name__ == "__main__":
    main()

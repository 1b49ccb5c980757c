"""Compare dasktree with XGBoost and LightGBM, from Parquet to model, each in a separate process."""

import importlib
import math
import statistics
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import click
import numpy as np
import pandas as pd

from benchmarks.jobs import HEADLINE_JOBS, JOBS, TARGET
from benchmarks.libraries import GRADIENT_BASED_LIBRARIES, HUBER_DELTA, LIBRARIES, N_CORES, QUANTILE
from benchmarks.measurement import MB, measure_resources, run_in_subprocess, start_local_client

TWEEDIE_POWERS = {"poisson": 1, "tweedie": 1.5, "gamma": 2}
MAX_REPEATED_SLOWDOWN = 1.15  # a library that is slower than this, relative to the fastest rival, runs once
WARM_UP_FRACTION = 0.2  # with fewer rows, a fit would not use the kernels for large data
MIN_PROBABILITY = 1e-3  # a pure leaf of a single tree would otherwise give an infinite log loss


def compute_regression_loss(loss, actual, predicted):
    # Imported here, since workers import this module and must not start with extra libraries loaded.
    from scipy.special import huber
    from sklearn import metrics

    if loss == "huber":
        return huber(HUBER_DELTA, actual - predicted).mean()
    if loss in TWEEDIE_POWERS:
        return metrics.mean_tweedie_deviance(actual, predicted, power=TWEEDIE_POWERS[loss])
    if loss == "quantile":
        return metrics.mean_pinball_loss(actual, predicted, alpha=QUANTILE)
    if loss == "absolute_error":
        return metrics.mean_absolute_error(actual, predicted)
    return metrics.root_mean_squared_error(actual, predicted)


def compute_test_loss(job, predict):
    test = pd.read_parquet(job.test_path)
    actual, predicted = test.pop(TARGET).to_numpy(), predict(test)
    if not job.is_classification:
        return float(compute_regression_loss(job.loss, actual, predicted))
    probabilities = predicted if predicted.ndim == 2 else np.stack([1 - predicted, predicted], axis=1)
    likelihoods = probabilities[np.arange(len(actual)), actual].clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return float(-np.log(likelihoods).mean())


def measure_fit(job, library_name):
    """Return the seconds, the test loss, and the extra peak memory in MB."""
    library = LIBRARIES[library_name]
    importlib.import_module(library.module)  # only here: the workers start with no library imported
    cluster = start_local_client(N_CORES, memory_limit=0) if library.uses_dask else nullcontext()
    with cluster as client, measure_resources() as result:
        predict = library.fit(job, client)
    return result.seconds, compute_test_loss(job, predict), result.extra_bytes / MB


def make_warm_up_job(job_name):
    """Return a short job that uses the same kernels."""
    job = JOBS[job_name]
    return replace(job.scale_rows(WARM_UP_FRACTION), n_trees=min(job.n_trees, 3))


def is_applicable(job, library_name):
    if library_name in GRADIENT_BASED_LIBRARIES:
        return job.subsample < 1
    return library_name != "scikit-learn" or job.n_trees == 1 or job.forest_max_features


def measure_libraries(job, library_names, n_repeats):
    """Return the results of `measure_fit` by library. They take turns, so that drift affects all alike."""
    runs = {name: [run_in_subprocess(measure_fit, job, name)] for name in library_names}
    fastest_seconds = {}
    for name, ((seconds, _, _),) in runs.items():
        if not name.startswith("dasktree"):
            uses_dask = LIBRARIES[name].uses_dask
            fastest_seconds[uses_dask] = min(seconds, fastest_seconds.get(uses_dask, seconds))
    for _ in range(n_repeats - 1):
        for name, results in runs.items():
            max_seconds = MAX_REPEATED_SLOWDOWN * fastest_seconds.get(LIBRARIES[name].uses_dask, math.inf)
            if name.startswith("dasktree") or results[0][0] <= max_seconds:
                results.append(run_in_subprocess(measure_fit, job, name))
    return runs


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--only", multiple=True, type=click.Choice(list(LIBRARIES)), help="Run only these libraries.")
@click.option("--repeat", default=1, help="Report the median of this many runs.")
@click.option("--scale", default=1.0, help="Multiply the row count by this factor.")
def main(jobs, only, repeat, scale):
    print("| job | library | seconds | test loss | extra peak MB | runs |\n|---|---|--:|--:|--:|--:|")
    for job_name in jobs or HEADLINE_JOBS:
        job, warm_up_job = JOBS[job_name].scale_rows(scale), make_warm_up_job(job_name)
        run_in_subprocess(job.write_data)
        run_in_subprocess(warm_up_job.write_data)
        library_names = list(filter(partial(is_applicable, job), only or LIBRARIES))
        for name in library_names:
            if name.startswith("dasktree"):  # kernels compile once per installation
                run_in_subprocess(measure_fit, warm_up_job, name)
        for name, runs in measure_libraries(job, library_names, repeat).items():
            seconds, loss, memory = map(statistics.median, zip(*runs, strict=True))
            cells = f"{seconds:.1f} | {loss:.4f} | {memory:,.0f} | {len(runs)}"
            print(f"| {job_name} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

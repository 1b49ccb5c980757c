"""Time each optional fast path against the general path that gives the same result, in one process."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
import pandas as pd

import dasktree
from benchmarks.jobs import TARGET, generate_dense, generate_indicators
from benchmarks.measurement import time_call
from benchmarks.shapes import generate_mostly_zero
from dasktree.data import bundles
from dasktree.engine import grower, sparse_histogram, subtree_builder, subtree_scheduler
from dasktree.learners.boosting import round_rows
from dasktree.model import ensemble

N_RUNS = 3
make_boosting = partial(dasktree.GradientBoostingClassifier, learning_rate=0.1, verbose=False)


class FastPath(NamedTuple):
    description: str
    generate: Callable
    n_rows: int
    estimator: Any
    patch: tuple
    """The arguments of `mock.patch.object` that disable the path."""
    is_prediction: bool = False


FAST_PATHS = {
    "bundles": FastPath(
        "Boosting on the indicators data",
        generate_indicators,
        500_000,
        make_boosting(n_estimators=20, max_depth=8),
        (bundles, "_MIN_BLOCK_ROWS", np.inf),
    ),
    "sparse-histograms": FastPath(
        "Boosting on 100 columns of 97% zeros",
        generate_mostly_zero,
        200_000,
        make_boosting(n_estimators=20),
        (sparse_histogram, "_MIN_BLOCK_ROWS", np.inf),
    ),
    "sample-copy": FastPath(
        "Boosting with `subsample=0.1`",
        generate_dense,
        2_000_000,
        make_boosting(n_estimators=20, max_depth=8, subsample=0.1),
        (round_rows, "_MIN_ROWS_TO_COPY", np.inf),
    ),
    "complete-subtrees": FastPath(
        "Boosting on a small dataset",
        generate_dense,
        500,
        make_boosting(n_estimators=100),
        (subtree_scheduler.SubtreeScheduler, "get_complete_splits", lambda *_: None),
    ),
    "pair-histograms": FastPath(
        "A forest with a monotonic constraint",
        generate_dense,
        50_000,
        dasktree.RandomForestClassifier(4, monotonic_cst={"f0": 1}, verbose=False),
        (subtree_builder, "PairHistogramSource", grower.make_histogram_pool),
    ),
    "bit-sliced": FastPath(
        "Prediction with 100 trees of depth 6",
        generate_dense,
        200_000,
        make_boosting(n_estimators=100, subsample=0.1),
        (ensemble, "_MIN_BIT_SLICED_ROWS", np.inf),
        is_prediction=True,
    ),
}


def measure_fast_path(path):
    """Return the best seconds with the path and without it, from alternating runs."""
    frame = pd.DataFrame(path.generate(np.random.default_rng(0), path.n_rows))
    operation = partial(path.estimator.fit, frame, TARGET)
    if path.is_prediction:
        operation = partial(operation().predict_proba, frame)
    durations = np.empty((N_RUNS, 2))
    for run, is_disabled in np.ndindex(durations.shape):
        with mock.patch.object(*path.patch) if is_disabled else nullcontext():
            _, durations[run, is_disabled] = time_call(operation)
    return durations.min(axis=0)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(FAST_PATHS)))
def main(names):
    warnings.simplefilter("ignore")
    print("| fast path | workload | rows | seconds | without it | speedup |\n|---|---|--:|--:|--:|--:|")
    for name in names or FAST_PATHS:
        path = FAST_PATHS[name]
        fast, general = measure_fast_path(path)
        cells = f"{path.n_rows:,} | {fast:.2f} | {general:.2f} | {general / fast:.1f}"
        print(f"| {name} | {path.description} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

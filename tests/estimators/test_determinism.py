"""Tests that the same rows give a bit-identical model for any partitioning, threads, cluster or CPU."""

import os
import pickle
import subprocess
import sys

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from dasktree import (
    Dataset,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    load,
)
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_cluster, start_low_memory_cluster
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)

SUBSAMPLING = {"subsample": 0.7, "colsample_bytree": 0.8, "max_features": 3}
FIT_CASES = [
    (DecisionTreeClassifier(max_depth=8, class_weight="balanced"), "grade", None),
    (DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=30, max_features=3), "late", "weight"),
    (DecisionTreeRegressor(max_depth=7), "risk", "weight"),
    (make_small_estimator(GradientBoostingClassifier, **SUBSAMPLING), "late", None),
    (make_small_estimator(GradientBoostingClassifier, **SUBSAMPLING), "grade", "weight"),
    (make_small_estimator(GradientBoostingRegressor, **SUBSAMPLING), "risk", None),
    (make_small_estimator(GradientBoostingRegressor), "risk", "weight"),
]
"""The estimator, the target column and the weight column of each fit."""
# Enough for quantized accumulators, bins that hold several values, and a block for each of four threads.
N_ROWS = 100_000


def fit_all_cases(data, n_jobs=None):
    models = []
    for estimator, target, weight in FIT_CASES:
        with Dataset(data, target, columns=FEATURES, weight=weight, n_jobs=n_jobs) as dataset:
            models.append(clone(estimator).set_params(n_jobs=n_jobs).fit(dataset))
    return models


@pytest.fixture(scope="module")
def frame():
    return make_loans(N_ROWS)


@pytest.fixture(scope="module")
def assert_equal_to_single_threaded(frame):
    expected = fit_all_cases(frame, n_jobs=1)

    def assert_equal(models):
        for actual, expected_model in zip(models, expected, strict=True):
            assert_same_model(actual, expected_model)

    return assert_equal


def test_model_is_independent_of_the_thread_count(frame, assert_equal_to_single_threaded):
    assert_equal_to_single_threaded(fit_all_cases(frame, n_jobs=3))


@pytest.mark.parametrize("sizes", [[N_ROWS], [50_000, 50_000], [3, 0, 60_000, 997, 9_000, 29_999, 1]])
def test_model_is_independent_of_partitioning(frame, assert_equal_to_single_threaded, backend, sizes):
    assert_equal_to_single_threaded(fit_all_cases(to_dask_frame(frame, sizes)))


def test_files_are_read_in_natural_order(frame, assert_equal_to_single_threaded, backend, tmp_path):
    assert_equal_to_single_threaded(
        fit_all_cases(write_parquet_files(frame, tmp_path, 12, row_group_size=3_000))
    )


@pytest.mark.long
@pytest.mark.parametrize(("thread_counts", "processes"), [([1], True), ([2, 1], False)])
def test_model_is_independent_of_the_cluster_layout(
    frame, assert_equal_to_single_threaded, tmp_path, thread_counts, processes
):
    with start_cluster(thread_counts, processes=processes) as client, client.as_current():
        assert_equal_to_single_threaded(fit_all_cases(write_parquet_files(frame, tmp_path, 2)))


def test_model_is_unchanged_by_local_spilling(frame, assert_equal_to_single_threaded):
    with dask.config.set({"dasktree.memory-limit": "20MB"}):
        assert_equal_to_single_threaded(fit_all_cases(frame, n_jobs=2))


@pytest.mark.slow
def test_model_is_unchanged_by_spilling_on_workers(frame, assert_equal_to_single_threaded, tmp_path):
    with start_low_memory_cluster([1, 2]) as client, client.as_current():
        assert_equal_to_single_threaded(fit_all_cases(write_parquet_files(frame, tmp_path, 3)))


@pytest.mark.parametrize("n_partitions", [2, 9])
def test_high_cardinality_column_is_independent_of_partitioning(n_partitions):
    rng = np.random.default_rng(0)
    codes = np.where(
        rng.random(150_000) < 0.4, rng.integers(0, 3_000, 150_000), rng.integers(0, 10**9, 150_000)
    )
    frame = pd.DataFrame({"id": codes.astype(str), "y": codes % 3 == 0})
    expected = DecisionTreeClassifier(max_depth=2, n_jobs=1).fit(frame, "y")
    assert expected.model_.columns[0].has_pooled_categories
    assert_same_model(clone(expected).fit(dd.from_pandas(frame, npartitions=n_partitions), "y"), expected)


@pytest.mark.long
def test_model_is_independent_of_the_cpu_instruction_set(tmp_path):
    """The subprocess compiles the kernels for a generic CPU, without this machine's wider instructions."""
    frame = make_loans(N_ROWS)
    fits = [
        (clone(estimator), frame[FEATURES], frame[target])
        for estimator, target, weight in FIT_CASES
        if not weight
    ]
    (tmp_path / "fits").write_bytes(pickle.dumps(fits))
    script = """import pickle
for index, (estimator, X, y) in enumerate(pickle.load(open("fits", "rb"))):
    estimator.fit(X, y).save(f"{index}.json")"""
    generic_cpu_variables = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | generic_cpu_variables, check=True
    )
    for index, (estimator, X, y) in enumerate(fits):
        assert_same_model(load(tmp_path / f"{index}.json"), estimator.fit(X, y))

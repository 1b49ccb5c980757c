"""A generated dataset and small estimators that many tests use."""

from itertools import pairwise

import dask.dataframe as dd
import numpy as np
import pandas as pd

from dasktree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)

MAIN_ESTIMATORS = [
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
]
FEATURES = ["income", "age", "region", "owner", "opened", "noise"]
"""The feature columns of `make_loans`."""


def make_small_estimator(estimator_type, **parameters):
    """Return an estimator with at most 4 trees of depth 4, unless `parameters` override that."""
    ensemble_size = {} if "DecisionTree" in estimator_type.__name__ else {"n_estimators": 4}
    return estimator_type(**{"max_depth": 4, **ensemble_size, **parameters})


def make_loans(n_rows, seed=0):
    """Return a frame with `FEATURES`, which cover most column types and have nulls, and four more columns.

    `risk` is a regression target, `late` a binary one and `grade` a multiclass one.
    `weight` is a sample weight.
    """
    rng = np.random.default_rng(seed)
    income, region = rng.lognormal(10, 1, n_rows), rng.integers(0, 30, n_rows)
    age, owner = rng.integers(18, 90, n_rows), rng.random(n_rows) < 0.4
    risk = np.sin(region) - np.log(income) + 10 + (age < 30) - owner + rng.normal(0, 1, n_rows)
    return pd.DataFrame(
        {
            "income": np.where(rng.random(n_rows) < 0.1, np.nan, income),
            "age": age,
            "region": pd.Series([f"r{code}" for code in region]).mask(rng.random(n_rows) < 0.05),
            "owner": owner,
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**8, n_rows), "s"),
            "noise": rng.normal(size=n_rows).astype(np.float32),
            "risk": risk,
            "late": risk > 0.5,
            "grade": np.array(["A", "B", "C"])[np.digitize(risk, [-0.7, 0.7])],
            "weight": rng.uniform(0.5, 2, n_rows),
        }
    )


def to_dask_frame(frame, sizes, read=lambda index, partition: partition):
    """Return a Dask frame whose partitions have these `sizes`. Each task calls `read(index, partition)`."""
    assert sum(sizes) == len(frame)
    partitions = [frame.iloc[start:stop] for start, stop in pairwise(np.cumsum([0, *sizes]))]
    return dd.from_map(read, range(len(partitions)), partitions, meta=frame.iloc[:0])


def write_parquet_files(frame, directory, n_files, **options):
    """Write `frame` as `n_files` files of nearly equal row counts, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, rows in enumerate(np.array_split(np.arange(len(frame)), n_files)):
        frame.iloc[rows].to_parquet(directory / f"part.{index}.parquet", index=False, **options)
    return directory

"""Writing directories of predictions whose row IDs identify the run, and reading them back."""

import os
from contextlib import suppress

import fsspec
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import dasktree as dt
from tests.helpers.datasets import to_dask_frame

OLD_IDS, NEW_IDS, RETRY_IDS = list(range(6)), list(range(100, 104)), list(range(200, 206))


def make_frame(ids):
    return pd.DataFrame({"id": ids, "x": np.array(ids) % 2.0})


def write_ids(model, ids, url, read_partition=lambda index, partition: partition, **options):
    """Write the predictions for the rows `ids` to `url`, with two rows in each file."""
    data = to_dask_frame(make_frame(ids), [2] * (len(ids) // 2), read_partition)
    return model.write_predictions(data, url, keep=["id", "x"], **options)


def list_names(url):
    """Return the sorted base names of all files under `url`."""
    filesystem, path = fsspec.url_to_fs(str(url))
    filesystem.invalidate_cache()
    return sorted(os.path.basename(name) for name in filesystem.find(path))


def read_ids(url):
    """Return the ids that Arrow reads, or None after an error."""
    filesystem, path = fsspec.url_to_fs(str(url))
    filesystem.invalidate_cache()
    with suppress(OSError, ValueError, KeyError):
        return pq.read_table(path, filesystem=filesystem)["id"].to_pylist()
    return None


def assert_only_output(url, expected):
    """Assert that `url` contains the part files of the IDs `expected`, and no other file."""
    assert read_ids(url) == expected
    assert [name[:5] for name in list_names(url)] == ["part."] * (len(expected) // 2)


def fit_id_model():
    """Return a model for the frames of `make_frame`."""
    return dt.DecisionTreeRegressor(n_jobs=1).fit(pd.DataFrame({"x": [0.0, 1.0]}), [0, 1])

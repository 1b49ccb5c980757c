"""Tests of pairing the rows of a Dask collection with rows in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dasktree import DecisionTreeClassifier


@pytest.fixture
def shuffled_frame():
    frame = pd.DataFrame({"x": np.arange(100.0), "key": np.arange(100) % 7}).sample(frac=1, random_state=0)
    return frame.assign(y=frame.x >= 50)


def test_dask_and_pandas_arguments_pair_by_index(shuffled_frame):
    X, y = shuffled_frame[["x", "key"]], shuffled_frame.y
    dask_frame = dd.from_pandas(X, 3)
    pairs = [
        (dask_frame, y),
        (X, dd.from_pandas(y, 3)),
        (dask_frame.shuffle("key"), y),
        (dd.from_pandas(X, 3, sort=False), y),
    ]
    for pair in pairs:
        model = DecisionTreeClassifier(max_depth=1).fit(*pair)
        assert model.score(X, y) == model.score(*pair) == 1
    assert DecisionTreeClassifier().fit(dask_frame, y, sample_weight=2.0).score(X, y) == 1


def test_ambiguous_pairs_are_an_error(shuffled_frame):
    X, y = shuffled_frame[["x", "key"]], shuffled_frame.y
    pairs = [
        (dd.from_pandas(X, 3), y.to_numpy()),
        (dd.from_pandas(X, 3), da.from_array(y.to_numpy(), 34)),
        (X.to_numpy(), dd.from_pandas(y, 3)),
        (dd.from_pandas(X, 3, sort=False), y.reset_index(drop=True)),
        (dd.from_pandas(X.sort_index(), 3).shuffle("key"), y.to_numpy()),
        (dd.from_pandas(X.set_index("key"), 3), y.set_axis(X.key)),
    ]
    for pair in pairs:
        with pytest.raises(ValueError, match=r"(sorted|shuffle|index).*fit\(ddf, 'y'\)"):
            DecisionTreeClassifier().fit(*pair)


def test_predictions_of_a_shuffled_frame_pair_with_its_target(shuffled_frame):
    model = DecisionTreeClassifier().fit(shuffled_frame, "y")
    disk_shuffled = dd.from_pandas(shuffled_frame, 4).shuffle("key")
    with pytest.raises(ValueError, match=r"shuffled on disk.*persist\(\)"):
        model.predict(disk_shuffled)
    kept = model.predict_frame(disk_shuffled, keep="y").compute()
    assert kept.prediction.tolist() == kept.y.tolist()
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        for frame in (disk_shuffled.persist(), dd.from_pandas(shuffled_frame, 5).shuffle("key")):
            assert model.predict(frame).compute().tolist() == frame.y.compute().tolist()

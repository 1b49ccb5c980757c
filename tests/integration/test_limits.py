"""Input beyond a documented limit is rejected early, with a specific error."""

import numpy as np
import pandas as pd
import pytest

from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor, GradientBoostingRegressor
from dasktree.engine import size_limits
from tests.helpers.datasets import to_dask_frame


def test_too_many_columns_are_rejected():
    with pytest.raises(ValueError, match=r"100,001 feature columns.*limit is 100,000"):
        Dataset(np.zeros((2, 100_001)), [0, 1])


@pytest.mark.parametrize(
    ("target", "message"),
    [(np.arange(40_000) / 7, "is continuous"), (np.arange(40_000).astype(str), "limit of 1024 classes")],
)
def test_classifier_rejects_an_invalid_target_before_reading_all_partitions(target, message):
    read_indices = []
    frame = to_dask_frame(
        pd.DataFrame({"x": 0, "y": target}),
        [2000] * 20,
        lambda index, partition: read_indices.append(index) or partition,
    )
    with pytest.raises(ValueError, match=message):
        DecisionTreeClassifier(n_jobs=1).fit(frame, "y")
    assert len(read_indices) <= 2


def test_model_beyond_the_size_limit_is_rejected(monkeypatch):
    X, y = np.arange(500)[:, None], np.random.default_rng(0).random(500)
    with pytest.raises(ValueError, match="exceed the limit of 2,097,152 trees"):
        GradientBoostingRegressor(n_estimators=10**9).fit(X, y)
    with pytest.raises(ValueError, match="4 GiB"):
        GradientBoostingRegressor(n_estimators=10**6, max_depth=None).fit(X, y)
    monkeypatch.setattr(size_limits, "MAX_MODEL_BYTES", 10_000)
    with pytest.raises(ValueError, match="max_depth"):
        DecisionTreeRegressor().fit(X, y)

"""Every histogram kernel and addressing mode gives the exact sums by bin."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.dataset.dataset import get_binned_data
from dasktree.engine import sparse_histogram
from dasktree.engine.fixed_point import SUM
from dasktree.engine.histogram import HistogramQuery
from dasktree.engine.row_statistics import make_classification_init
from dasktree.engine.sparse_histogram import MostFrequentBins
from tests.helpers.assertions import assert_same_model
from tests.helpers.estimator_cases import get_target_name


def make_sparse_frame(n_rows, has_16_bit_bins):
    """Return 75 features (three tiles): mostly zeros, mostly nulls, indicators, and a few dense columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 75))
    X[:, 3:40] *= rng.random((n_rows, 37)) < 0.05
    X[:, 40:60][rng.random((n_rows, 20)) < 0.9] = np.nan
    X[:, 60:74] = X[:, 60:74] > -1.5
    signal = np.nan_to_num(X) @ rng.normal(size=75)
    frame = pd.DataFrame(X).add_prefix("x").assign(risk=signal, grade=np.digitize(signal, [-3, -1, 1, 3]))
    return frame.assign(x0=rng.integers(0, 400, n_rows).astype(str)) if has_16_bit_bins else frame


@pytest.mark.parametrize("has_16_bit_bins", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(dt.GradientBoostingClassifier(n_estimators=1, max_depth=3), id="quantized"),
        pytest.param(dt.DecisionTreeRegressor(max_depth=4), id="several words"),
        pytest.param(dt.RandomForestClassifier(2, max_depth=3), id="channels by class"),
    ],
)
def test_sparse_and_dense_kernels_give_the_same_model(estimator, has_16_bit_bins, monkeypatch):
    frame = make_sparse_frame(70_000, has_16_bit_bins)
    recorded_bins, from_block = [], MostFrequentBins.from_block

    def record_bins(block):
        recorded_bins.append(bins := from_block(block))
        return bins

    monkeypatch.setattr(MostFrequentBins, "from_block", record_bins)
    with dt.Dataset(frame, get_target_name(estimator), columns=frame.columns[:75]) as data:
        sparse_model = clone(estimator).fit(data)
        assert all(bins.sparse_masks.all() for bins in recorded_bins)
        monkeypatch.setattr(sparse_histogram, "_MIN_BLOCK_ROWS", np.inf)
        assert_same_model(sparse_model, clone(estimator).fit(data))
    assert not recorded_bins[-1].sparse_masks.any()


@pytest.mark.parametrize("n_features", [1, 3, 4, 6, 7, 37])
@pytest.mark.parametrize(
    "cardinality_range", [(255, 255), (2, 255), (200, 2000), (2047, 2047), (9000, 30_000)]
)
def test_histogram_equals_class_counts_by_bin(n_features, cardinality_range):
    n_rows, n_classes = 30_000, 9
    rng = np.random.default_rng(0)
    cardinalities = rng.integers(*cardinality_range, n_features, endpoint=True)
    X = np.array([rng.permutation(n_rows) % cardinality for cardinality in cardinalities]).T
    y = rng.integers(0, n_classes, n_rows)

    def compute_root_histogram(executor, on_progress):
        root_init = make_classification_init(executor.metadata, np.ones(n_classes))
        executor.apply_update(root_init)
        root, n_bins = np.zeros(1, np.int64), int(executor.metadata.bin_offsets[-1])
        (histogram,) = executor.run_query(HistogramQuery(root, root, root_init.layout.n_channels, 0, n_bins))
        return root_init.layout.decode(histogram.T)

    with dt.Dataset(X, y, max_bins=30_000) as data:
        binned = get_binned_data(data)
        actual, bin_offsets = binned.run(compute_root_histogram, print, None), binned.metadata.bin_offsets
    expected = np.zeros((bin_offsets[-1], n_classes))
    np.add.at(expected, (bin_offsets[:-1] + 1 + X, y[:, None]), 1)  # Bin 0 is for missing values.
    np.testing.assert_array_equal(actual[:, SUM:], expected)

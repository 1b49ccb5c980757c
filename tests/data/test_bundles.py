"""Bundles store features in fewer columns, and change no bin, histogram or model."""

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.data import bundles
from dasktree.dataset.dataset import get_binned_data
from dasktree.engine.executor import SumQuery
from dasktree.engine.fixed_point import SUM
from dasktree.engine.histogram import HistogramQuery
from dasktree.engine.row_statistics import make_classification_init
from tests.helpers.assertions import assert_same_model
from tests.helpers.estimator_cases import CASES, get_target_name


def make_small_integers(rng, n_rows, n_plain, plain_cardinality=200):
    """Return shuffled integer columns: three one-hot encodings, counts, rare flags and `n_plain` others."""
    columns = [rng.permutation(n_rows) % plain_cardinality for _ in range(n_plain)]
    for n_categories in (3, 14, 300):
        columns += list(np.eye(n_categories, dtype=int)[:, rng.permutation(n_rows) % n_categories])
    columns += [rng.permutation(n_rows) % cardinality for cardinality in (1, 2, 3, 5, 8, 16, 100)]
    columns += [(rng.permutation(n_rows) < n_rows // 100).astype(int) for _ in range(30)]
    return np.array(columns)[rng.permutation(len(columns))].T


class BlockCollector(SumQuery):
    """A query that records the blocks of a local dataset."""

    shape = (1,)

    def __init__(self):
        self.blocks = []

    def accumulate(self, state, buffers, accumulator):
        self.blocks.append(state.block)


def get_blocks(data):
    collector = BlockCollector()
    get_binned_data(data).run(lambda executor, _: executor.run_query(collector), print, None)
    return sorted(collector.blocks, key=lambda block: block.first_row)


@pytest.mark.parametrize("plain_cardinality", [200, 700], ids=["8-bit", "16-bit"])
def test_blocks_return_the_original_bins(plain_cardinality):
    rng = np.random.default_rng(0)
    X = make_small_integers(rng, 12_000, 3, plain_cardinality)
    with dt.Dataset(X, rng.random(len(X)), max_bins=1000, n_jobs=2) as data:
        blocks = get_blocks(data)
    assert all(block.bundles.n_columns < X.shape[1] / 8 for block in blocks)
    expected = X + 1  # Bin 0 is for missing values.
    for feature in range(X.shape[1]):
        actual = np.concatenate([block.get_bins(feature) for block in blocks])
        np.testing.assert_array_equal(actual, expected[:, feature])
    rows = np.arange(0, len(blocks[0]), 7)
    unbundled = np.concatenate(blocks[0].copy_unbundled_tiles(rows), axis=1)
    np.testing.assert_array_equal(unbundled[:, : X.shape[1]], expected[rows])


@pytest.mark.parametrize(("n_features", "n_columns"), [(8, 1), (9, 2), (16, 2)])
def test_eight_independent_flags_share_a_column(n_features, n_columns):
    rng = np.random.default_rng(0)
    with dt.Dataset(rng.integers(0, 2, (20_000, n_features)), rng.random(20_000), n_jobs=1) as data:
        assert [block.bundles.n_columns for block in get_blocks(data)] == [n_columns]


def test_one_hot_encoding_of_200_categories_takes_one_column():
    rng = np.random.default_rng(0)
    with dt.Dataset(np.eye(200)[rng.integers(0, 200, 5_000)], rng.random(5_000), n_jobs=1) as data:
        assert [block.bundles.n_columns for block in get_blocks(data)] == [1]


@pytest.mark.parametrize("n_classes", [2, 9, 400])
@pytest.mark.parametrize(("n_plain", "plain_cardinality"), [(0, 200), (5, 200), (40, 200), (3, 700)])
@pytest.mark.parametrize("feature_range", [slice(0, None), slice(20, 45)], ids=["all", "range"])
def test_histogram_equals_class_counts_by_bin(n_classes, n_plain, plain_cardinality, feature_range):
    rng = np.random.default_rng(1)
    X = make_small_integers(rng, 9_000, n_plain, plain_cardinality)
    y = rng.permutation(len(X)) % n_classes
    with dt.Dataset(X, y, max_bins=1000, n_jobs=1) as data:
        bin_offsets = get_binned_data(data).metadata.bin_offsets
        first_feature, stop_feature, _ = feature_range.indices(X.shape[1])
        first_bin, stop_bin = bin_offsets[[first_feature, stop_feature]]

        def compute_root_histogram(executor, on_progress):
            root_init = make_classification_init(executor.metadata, np.ones(n_classes))
            executor.apply_update(root_init)
            root, n_channels = np.zeros(1, np.int64), root_init.layout.n_channels
            query = HistogramQuery(root, root, n_channels, first_feature, int(stop_bin - first_bin))
            return root_init.layout.decode(executor.run_query(query)[0].T)

        actual = get_binned_data(data).run(compute_root_histogram, print, None)
    expected = np.zeros((bin_offsets[-1], n_classes))
    np.add.at(expected, (bin_offsets[:-1] + 1 + X, y[:, None]), 1)
    np.testing.assert_array_equal(actual[:, SUM:], expected[first_bin:stop_bin])


def make_indicator_frame(n_rows):
    """Return floats, one-hot columns, counts with nulls and small categories, and the targets of `CASES`."""
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["first", "second"])
    frame = frame.join(pd.get_dummies(rng.integers(0, 5, n_rows), prefix="kind"))
    frame["count"] = np.where(rng.random(n_rows) < 0.1, np.nan, rng.poisson(1.5, n_rows))
    frame["color"] = rng.choice(["red", "green", "blue", None], n_rows)
    frame["size"] = rng.choice(list("abcdefghijkl"), n_rows)
    risk = (
        frame["first"] + frame.kind_1 - frame.kind_3 + frame["count"].fillna(3) / 2 + rng.normal(size=n_rows)
    )
    risk += (frame.color == "red") * frame.second + frame["size"].isin(["b", "k"])
    return frame.assign(risk=risk, grade=np.array(list("ABC"))[np.digitize(risk, [0.5, 2])])


def assert_bundles_change_nothing(estimator, frame, monkeypatch):
    def fit_model():
        with dt.Dataset(frame, get_target_name(estimator), columns=frame.columns[:-2]) as data:
            return clone(estimator).fit(data), {block.bundles.is_trivial for block in get_blocks(data)}

    bundled_model, trivial_flags = fit_model()
    assert trivial_flags == {False}
    monkeypatch.setattr(bundles, "_MIN_BLOCK_ROWS", np.inf)
    plain_model, trivial_flags = fit_model()
    assert trivial_flags == {True}
    assert_same_model(bundled_model, plain_model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_bundles_change_no_model(name, monkeypatch):
    assert_bundles_change_nothing(CASES[name], make_indicator_frame(10_000), monkeypatch)


@pytest.mark.parametrize("memory_limit", [None, "100MB"], ids=["in memory", "spilled"])
@pytest.mark.parametrize("subsample", [1.0, 0.3])
def test_bundles_change_no_quantized_model(subsample, memory_limit, monkeypatch):
    estimator = dt.GradientBoostingClassifier(n_estimators=2, max_depth=7, subsample=subsample)
    with dask.config.set({"dasktree.memory-limit": memory_limit}):
        assert_bundles_change_nothing(estimator, make_indicator_frame(70_000), monkeypatch)

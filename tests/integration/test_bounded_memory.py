"""Wide tables, long strings and many classes: bounded memory, and the same model as with unlimited memory."""

from collections import Counter

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from dasktree import C45Classifier, Dataset, DecisionTreeClassifier, RandomForestClassifier
from dasktree.data import category_counts, scan_graph, scan_limits
from dasktree.dataset.backends import LocalBackend
from dasktree.dataset.dataset import get_binned_data
from dasktree.engine import grower, size_limits, sparse_node_sums, subtree_builder
from dasktree.inference import result_partitioning
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame, write_parquet_files

SMALL_MEMORY = {"dasktree.memory-limit": "1MB"}


def record_results(monkeypatch, owner, name):
    """Patch the function `owner.name`, and return a list that collects its results."""
    results, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: results.append(result := function(*args)) or result)
    return results


def test_scanning_in_column_groups_gives_the_same_bins(tmp_path, monkeypatch):
    frame = make_loans(3000).assign(id=lambda rows: (rows.index // 2).astype(str))
    path = write_parquet_files(frame, tmp_path, 3)
    options = {"columns": [*FEATURES, "id", "risk"], "weight": "weight", "time_parts": True}
    expected = Dataset(path, "late", **options)
    scan_results = record_results(monkeypatch, scan_graph, "scan_partition")
    monkeypatch.setattr(scan_limits.ScanLimits, "get_summary_limit", lambda *_, **__: 20_000)
    actual = Dataset(path, "late", **options)
    assert 1 < max(len(scan_result.features) for scan_result in scan_results) < 4
    actual_metadata, expected_metadata = get_binned_data(actual).metadata, get_binned_data(expected).metadata
    assert actual_metadata.columns == expected_metadata.columns
    assert actual_metadata.exact_types == expected_metadata.exact_types
    for name in ("bin_offsets", "bin_min", "bin_max", "content_checksums"):
        np.testing.assert_array_equal(getattr(actual_metadata, name), getattr(expected_metadata, name))
    assert_same_model(DecisionTreeClassifier().fit(actual), DecisionTreeClassifier().fit(expected))


def test_bin_edges_beyond_the_memory_limit_are_rejected(monkeypatch):
    X = np.random.default_rng(0).random((1100, 300))
    monkeypatch.setattr(scan_limits, "MIN_METADATA_LIMIT", 10**6)
    with dask.config.set(SMALL_MEMORY):
        with pytest.raises(ValueError, match=r"300 feature columns.*columns=\[\.\.\.\].*lower max_bins"):
            Dataset(X, X[:, 0])
        assert Dataset(X, X[:, 0], max_bins=16).n_rows == 1100


@pytest.mark.parametrize("sizes", [[6000], [1000, 0, 2000, 3000]])
@pytest.mark.parametrize("n_categories", [900, 2500, 10**9])
def test_long_strings_are_counted_by_hash(n_categories, sizes, monkeypatch):
    codes = np.random.default_rng(0).integers(n_categories, size=6000)
    frame = pd.DataFrame({"text": [f"{code:010}" * 500 for code in codes], "y": codes % 2})
    scan_results = record_results(monkeypatch, scan_graph, "scan_partition")
    (column,) = get_binned_data(Dataset(to_dask_frame(frame, sizes), "y")).metadata.columns
    assert max(scan_result.nbytes for scan_result in scan_results) < 2**22 + 10**6
    ranked = sorted((-count, text) for text, count in Counter(frame.text).items())
    min_count = 2 if len(ranked) > 1024 else 1
    assert column.categories == tuple(sorted(text for count, text in ranked[:1024] if -count >= min_count))


def test_long_strings_can_be_classes_and_ordered_categories(monkeypatch):
    order = ["z" * 100, "a" * 100, "m" * 100]
    values = pd.Categorical(order * 10, order, ordered=True)
    frame = pd.DataFrame({"x": values, "y": values.astype(str)})
    expected = DecisionTreeClassifier().fit(frame, "y")
    monkeypatch.setattr(category_counts, "_MAX_STRING_BYTES", 200)
    actual = DecisionTreeClassifier().fit(frame, "y")
    assert actual.model_.columns[0].categories == tuple(order)
    assert actual.predict(frame).tolist() == frame.y.tolist()
    assert_same_model(actual, expected)


def test_category_strings_beyond_the_memory_limit_are_rejected():
    frame = pd.DataFrame({"text": [f"{code:010}" * 10_000 for code in range(200)], "y": np.arange(200) % 2})
    with dask.config.set(SMALL_MEMORY), pytest.raises(ValueError, match=r"category strings.*drop=\['text'\]"):
        Dataset(frame, "y")


def make_multiclass_frame(n_rows, n_classes):
    rng = np.random.default_rng(0)
    y = rng.permutation(n_rows) % n_classes
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)) + rng.normal(size=(n_classes, 3))[y]).add_prefix("x")
    return frame.assign(x0=frame.x0.mask(rng.random(n_rows) < 0.1), y=y)


@pytest.mark.parametrize(
    "estimator",
    [
        DecisionTreeClassifier(),
        DecisionTreeClassifier(max_leaf_nodes=200),
        RandomForestClassifier(n_estimators=3, random_state=0, oob_score=True),
        C45Classifier(max_depth=4),
    ],
    ids=repr,
)
def test_sparse_and_dense_node_sums_give_the_same_model(estimator, monkeypatch):
    frame = make_multiclass_frame(1500, 40)
    actual = clone(estimator).fit(frame, "y")
    monkeypatch.setattr(sparse_node_sums, "MAX_DENSE_STATISTICS", 100)
    assert_same_model(actual, clone(estimator).fit(frame, "y"))


def test_subtrees_of_many_classes_fit_the_budget_of_a_pass(monkeypatch):
    subtree_splits = record_results(monkeypatch, subtree_builder, "build_subtrees")
    frame, memory_limit = make_multiclass_frame(4000, 200), 60e6
    with dask.config.set({"dasktree.memory-limit": memory_limit}):
        model = DecisionTreeClassifier(n_jobs=1).fit(frame, "y")
    sizes = [splits.child_sums.nbytes for splits in subtree_splits]
    assert max(sizes) < memory_limit / 20 < sum(sizes) / 2
    assert model.score(frame, "y") > 0.99


def test_tree_beyond_the_learners_memory_is_rejected(monkeypatch):
    monkeypatch.setattr(size_limits, "_SMALL_MODEL_BYTES", 0)
    with dask.config.set(SMALL_MEMORY), pytest.raises(ValueError, match=r"40 outputs.*Lower max_depth"):
        DecisionTreeClassifier().fit(make_multiclass_frame(1500, 40), "y")


def test_oversized_forest_is_rejected_during_its_first_trees(monkeypatch):
    finished = record_results(monkeypatch, grower, "assemble_trees")
    with pytest.raises(ValueError, match=r"4 GiB, with 20,000 trees.*Lower n_estimators"):
        RandomForestClassifier(n_estimators=20_000).fit(make_multiclass_frame(1500, 40), "y")
    assert not finished


def test_partitions_are_split_by_the_size_of_their_probabilities(tmp_path, monkeypatch):
    frame = make_multiclass_frame(1500, 40)
    model, path = DecisionTreeClassifier(max_depth=4).fit(frame, "y"), write_parquet_files(frame, tmp_path, 2)
    expected = model.predict_proba(frame)
    monkeypatch.setattr(result_partitioning, "MIN_RESULT_BYTES", 100_000)
    with dask.config.set(SMALL_MEMORY):
        np.testing.assert_array_equal(model.predict_proba(path), expected)
        predictions = model.predict_frame(path, keep=["y"])
    assert predictions.map_partitions(len).compute().max() <= 100_000 / (8 * 40)
    np.testing.assert_array_equal(predictions.compute().filter(like="probability"), expected)
    assert predictions.y.compute().tolist() == frame.y.tolist()


def test_summary_limit_is_halved_when_partitions_must_be_merged():
    with dask.config.set({"dasktree.memory-limit": "1600MB"}):  # One thread's budget is 100 MB.
        limits = [scan_limits.ScanLimits(LocalBackend(1), 1000, n_partitions) for n_partitions in (1, 8)]
        assert [limit.get_summary_limit(is_first_group=True) for limit in limits] == [75e6, 37.5e6]

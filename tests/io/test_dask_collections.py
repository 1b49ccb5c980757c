"""Tests of Dask frames and arrays as input, on local threads and on a cluster."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from dasktree import DecisionTreeClassifier, GradientBoostingClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import (
    FEATURES,
    MAIN_ESTIMATORS,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)

pytestmark = pytest.mark.usefixtures("backend")
CLASSIFIERS = [DecisionTreeClassifier, GradientBoostingClassifier]


@pytest.mark.parametrize("sizes", [[0, 5, 0, 5], [10]])
@pytest.mark.parametrize("estimator_type", MAIN_ESTIMATORS)
def test_empty_or_few_partitions_give_the_same_model(estimator_type, sizes):
    frame = make_loans(10)[[*FEATURES, "late"]]
    model = make_small_estimator(estimator_type).fit(to_dask_frame(frame, sizes), "late")
    assert_same_model(model, make_small_estimator(estimator_type).fit(frame, "late"))


def test_empty_partition_has_predictions_of_the_same_dtype():
    frame = make_loans(10)
    model = DecisionTreeClassifier().fit(frame[FEATURES], frame.grade)
    for dask_frame in (
        model.predict(to_dask_frame(frame, [0, 10])),
        model.predict_proba(to_dask_frame(frame, [0, 10])),
    ):
        empty_partition, full_partition = (
            pd.DataFrame(dask_frame.partitions[index].compute()) for index in range(2)
        )
        assert len(empty_partition) == 0
        assert list(empty_partition.dtypes) == list(full_partition.dtypes)


@pytest.mark.parametrize("estimator_type", CLASSIFIERS)
def test_classes_are_merged_across_partitions(estimator_type):
    frame = pd.DataFrame({"x": np.arange(6.0), "y": [0, 0, 1, 1, 2, 5]})
    model = estimator_type().fit(to_dask_frame(frame, [2, 2, 2]), "y")
    assert model.classes_.tolist() == [0, 1, 2, 5]
    assert model.predict(frame).tolist() == frame.y.tolist()
    assert model.predict_proba(to_dask_frame(frame, [2, 2, 2])).partitions[0].compute().shape == (2, 4)


@pytest.mark.parametrize("estimator_type", CLASSIFIERS)
def test_partitions_may_have_one_class_each(estimator_type):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(140_000, 4))).sort_values(2)
    frame["y"] = np.arange(140_000) // 35_000
    model = make_small_estimator(estimator_type).fit(to_dask_frame(frame, [35_000] * 4), "y")
    assert model.score(frame, "y") > 0.99


@pytest.mark.parametrize("max_bins", [None, 50])
def test_threshold_of_sorted_rows_is_within_one_bin(max_bins):
    frame = pd.DataFrame({"x": np.arange(1000), "y": np.arange(1000) > 900})
    tree = DecisionTreeClassifier(max_depth=1, max_bins=max_bins).fit(to_dask_frame(frame, [250] * 4), "y")
    assert tree.to_frame().threshold[0] == pytest.approx(900.5, abs=1000 / max_bins if max_bins else 0)


def test_arrays_with_different_chunks_are_aligned():
    X = np.random.default_rng(0).normal(size=(100, 3))
    y = X[:, 0] > 0
    model = DecisionTreeClassifier().fit(da.from_array(X, ((50, 50), 2)), da.from_array(y, ((51, 49),)))
    assert_same_model(model, DecisionTreeClassifier().fit(X, y))


def test_frames_with_different_partition_lengths_are_rejected():
    frame = make_loans(100)
    with pytest.raises(ValueError, match=r"partition [01]: (50 and 51|50 and 49).*fit\(ddf, 'y'\)"):
        DecisionTreeClassifier().fit(
            to_dask_frame(frame[FEATURES], [50, 50]), to_dask_frame(frame, [51, 49]).late
        )


def test_target_with_a_different_index_is_rejected():
    frame = make_loans(100)
    with pytest.raises(ValueError, match="different indexes in partition"):
        DecisionTreeClassifier().fit(
            to_dask_frame(frame[FEATURES], [50, 50]), to_dask_frame(frame[::-1], [50, 50]).late
        )


def test_x_and_y_taken_from_the_same_files_stay_paired(tmp_path):
    frame = make_loans(2000)
    dask_frame = dd.read_parquet(write_parquet_files(frame, tmp_path, 8))
    model = make_small_estimator(DecisionTreeClassifier).fit(
        dask_frame[FEATURES], dask_frame["late"], dask_frame["weight"]
    )
    assert_same_model(
        model, make_small_estimator(DecisionTreeClassifier).fit(frame[FEATURES], frame.late, frame.weight)
    )


def test_in_memory_target_is_split_like_the_dask_frame():
    frame = make_loans(100)
    model = DecisionTreeClassifier().fit(to_dask_frame(frame[FEATURES], [30, 70]), frame.late.to_numpy())
    assert_same_model(model, DecisionTreeClassifier().fit(frame[FEATURES], frame.late))


def test_shuffled_persisted_and_repartitioned_frames_give_the_same_model():
    frame = make_loans(3000)[[*FEATURES, "late"]]
    dask_frame = to_dask_frame(frame, [500] * 6)
    expected = make_small_estimator(DecisionTreeClassifier).fit(frame, "late")
    for variant in (dask_frame.shuffle("age"), dask_frame.persist(), dask_frame.repartition(npartitions=9)):
        assert_same_model(make_small_estimator(DecisionTreeClassifier).fit(variant, "late"), expected)


def test_rows_that_differ_between_reads_are_an_error():
    dask_frame = to_dask_frame(make_loans(100)[["age", "late"]], [50, 50])
    dask_frame = dask_frame.map_partitions(
        lambda partition: partition.assign(random_value=np.random.default_rng().random(len(partition)))
    )
    with pytest.raises(ValueError, match=r"changed while it was being used: the rows of partition \d"):
        DecisionTreeClassifier().fit(dask_frame, "late")

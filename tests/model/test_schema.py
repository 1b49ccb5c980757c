"""Columns of every supported type are split, saved and predicted without loss of precision."""

import datetime
import json
from collections import Counter
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasktree import Dataset, DecisionTreeClassifier, GradientBoostingClassifier
from dasktree.data.category_counts import CategoryCounts
from dasktree.dataset.dataset import get_binned_data
from dasktree.model.column_values import ColumnValues
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_small_estimator, to_dask_frame
from tests.helpers.small_files import save_and_load

SIZES = ["small", "medium", "large", "huge"]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([2**24, 2**24 + 1, None], pa.int32()),
        pa.array([2**53, 2**53 + 1, None]),
        pa.array([2**63 - 1, 2**63, None], pa.uint64()),
        pa.array([0, 1, 2**64 - 2, 2**64 - 1], pa.uint64()),
        pa.array([2**53, 2**53 + 1, None], pa.decimal128(38)),
        pa.array([Decimal("0.10"), Decimal("0.11"), None], pa.decimal256(50, 2)),
        pa.array(np.float16([1, 1.001, np.nan])),
        pa.array([0, 1e-7, np.inf, -np.inf, None]),
        pa.array([True, False, None]),
        pa.array(["", "a", "é" * 9, "é" * 8 + "e", None], pa.string_view()),
        pa.array([b"a", b"a\0", None], pa.large_binary()),
        pa.array([b"ab", b"ac", None], pa.binary(2)),
        pa.array([0, 1, -1, None], pa.date32()),
        pa.array([0, 1, None], pa.time32("s")),
        pa.array([0, 1, None], pa.duration("ms")),
        pa.array([0, 1000, -1, None], pa.timestamp("ns", "Asia/Tokyo")),
    ],
    ids=lambda values: str(values.type),
)
def test_saved_model_distinguishes_adjacent_values(values, tmp_path):
    table = pa.table({"x": values, "y": np.arange(len(values))})
    model = save_and_load(DecisionTreeClassifier().fit(table, "y"), tmp_path)
    assert model.predict(table).tolist() == list(range(len(values)))


def test_unsigned_thresholds_print_exactly_and_accept_any_numeric_type():
    model = DecisionTreeClassifier().fit(
        pa.table({"x": pa.array([2**64 - 2, 2**64 - 1], pa.uint64())}), [0, 1]
    )
    assert f"x <= {2**64 - 2}" in model.export_text()
    assert model.predict(pa.table({"x": [-5, 7]})).tolist() == [0, 0]
    assert model.predict(pa.table({"x": [-1.0, 1e19]})).tolist() == [0, 0]


def test_nan_and_null_are_both_missing():
    model = DecisionTreeClassifier().fit(pa.table({"x": [1.0, 2.0, None, np.nan]}), [0, 0, 1, 1])
    assert model.get_n_leaves() == 2
    assert model.predict(pa.table({"x": [np.nan, None, 1.5]})).tolist() == [1, 1, 0]


def test_timestamps_in_different_units_are_comparable(tmp_path):
    noon = datetime.datetime(2024, 3, 1, 12)
    later = noon + datetime.timedelta(seconds=1)
    for name, unit, times, labels in [("a", "ms", [noon, None], [0, 2]), ("b", "ns", [later, noon], [1, 0])]:
        pq.write_table(pa.table({"t": pa.array(times, pa.timestamp(unit)), "y": labels}), tmp_path / name)
    model = DecisionTreeClassifier().fit(tmp_path, "y")
    assert model.predict(tmp_path).tolist() == [0, 2, 1, 0]
    assert "t <= 2024-03-01 12:00:00.5" in model.export_text()


def test_timestamp_that_overflows_microseconds_raises():
    with pytest.raises(ValueError, match="'t' has a time over 290,000 years"):
        Dataset(pa.table({"t": pa.array([0, 2**62], pa.timestamp("s")), "y": [0, 1]}), "y")


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize(
    ("part", "attribute", "min_positive"),
    [("hour", "hour", 17), ("weekday", "day_of_week", 5), ("month", "month", 7)],
)
def test_time_parts_become_features(zone, part, attribute, min_positive, tmp_path):
    times = pd.Series(pd.date_range("2021-01-01", periods=3000, freq="631min", tz=zone))
    frame = pd.DataFrame({"t": times, "noise": 0.0, "y": getattr(times.dt, attribute) >= min_positive})
    with Dataset(frame[:2000], "y", time_parts=True) as data:
        assert data.feature_names == ["t", "t.hour", "t.weekday", "t.month", "noise"]
        model = save_and_load(DecisionTreeClassifier().fit(data), tmp_path)
    test_frame = frame[2000:].assign(t=lambda rows: rows.t.dt.tz_convert("UTC") if zone else rows.t)
    assert model.score(test_frame, "y") == 1
    assert f"t.{part} <= {min_positive - 0.5}" in model.export_text()
    assert dict(zip(model.feature_names_in_, model.feature_importances_, strict=True)) == {"t": 1, "noise": 0}
    with pytest.raises(TypeError, match="time_parts names 'noise'"):
        Dataset(frame, "y", time_parts="noise")


def make_ordered_categorical(values, categories=SIZES):
    return pd.Categorical(values, categories, ordered=True)


def test_ordered_categorical_splits_by_its_order(tmp_path):
    frame = pd.DataFrame(
        {"size": make_ordered_categorical(["small", "large", "huge", None] * 5), "y": [0, 1, 1, 0] * 5}
    )
    model = save_and_load(DecisionTreeClassifier().fit(frame, "y"), tmp_path)
    assert "size <= medium" in model.export_text()
    assert model.predict(pd.DataFrame({"size": ["huge", "medium", "unseen"]})).tolist() == [1, 0, 0]
    frame.to_parquet(tmp_path / "sizes.parquet", row_group_size=3)
    sizes = frame["size"].to_numpy(object, na_value=None).tolist()
    enum_frame = pl.DataFrame({"size": pl.Series(sizes, dtype=pl.Enum(SIZES)), "y": frame.y})
    for source in (tmp_path / "sizes.parquet", dd.from_pandas(frame, 3), enum_frame, enum_frame.lazy()):
        assert_same_model(DecisionTreeClassifier().fit(source, "y"), model)


def test_only_adjacent_ordered_categories_share_a_branch():
    frame = pd.DataFrame({"size": make_ordered_categorical(SIZES), "y": [0, 1, 0, 1]})
    assert DecisionTreeClassifier().fit(frame, "y").get_n_leaves() == 4
    assert DecisionTreeClassifier().fit(Dataset(frame, "y", categorical="size")).get_n_leaves() == 2


def test_partial_category_orders_are_merged_and_conflicts_raise():
    def make_table(*orders):
        parts = [
            pd.DataFrame({"size": make_ordered_categorical(order, order), "y": range(len(order))})
            for order in orders
        ]
        return pa.concat_tables(map(pa.table, parts))

    metadata = get_binned_data(Dataset(make_table(SIZES[2:], SIZES[:3]), "y")).metadata
    assert metadata.columns[0].categories == tuple(SIZES)
    with pytest.raises(ValueError, match="'size' is an ordered categorical whose partitions disagree"):
        Dataset(make_table(SIZES, SIZES[::-1]), "y")


def test_parquet_without_dictionaries_has_no_category_order(tmp_path):
    pd.DataFrame({"size": make_ordered_categorical(SIZES[::-1]), "y": 0}).to_parquet(
        tmp_path / "a.parquet", use_dictionary=False
    )
    assert Dataset(tmp_path, "y").summary().type.tolist() == ["text"]


def test_warm_start_preserves_category_orders_and_time_parts():
    times = pd.Series(pd.date_range("2021-01-01", periods=400, freq="7h"))
    frame = pd.DataFrame({"size": make_ordered_categorical(SIZES * 100), "t": times})
    frame["y"] = (frame["size"] > "medium") & (times.dt.hour > 11)
    expected = make_small_estimator(GradientBoostingClassifier).fit(Dataset(frame, "y", time_parts=True))
    model = make_small_estimator(GradientBoostingClassifier, n_estimators=2).fit(
        Dataset(frame, "y", time_parts=True)
    )
    model.set_params(n_estimators=4, warm_start=True).fit(frame.astype({"size": str}), "y")
    assert_same_model(model, expected)


def test_categories_match_by_value_across_partitions_and_in_prediction():
    frame = pd.DataFrame({"s": ["a", "b", "c", "a"], "y": [0, 1, 2, 0]})

    def encode_partition(index, partition):
        """Convert `s` to a categorical, with different categories in each partition."""
        return partition.assign(s=pd.Categorical(partition.s, partition.s.unique()))

    partitions = to_dask_frame(frame, [2, 2], encode_partition)
    model = DecisionTreeClassifier().fit(partitions.astype({"s": "category"}), "y")
    for column in (pd.Categorical(["b", "a"], ["b", "a"]), ["b", "a"]):
        assert model.predict(pd.DataFrame({"extra": 0, "s": column})).tolist() == [1, 0]
    unseen, missing = model.predict(pd.DataFrame({"s": ["z", None]}))
    assert unseen == missing


def test_frequent_category_is_isolated_and_identifiers_are_pooled():
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(200_000) < 0.05, 777, rng.integers(0, 1000, 200_000))
    table = pa.table({"id": np.arange(200_000).astype(str), "category": codes.astype(str), "y": codes == 777})
    with Dataset(table, "y") as data:
        model = DecisionTreeClassifier(max_depth=1).fit(data)
        assert "rare categories are pooled: 100.0% of rows" in data.describe()
    assert model.score(table) == 1
    assert "id keeps 0 frequent categories; rare ones are pooled" in model.describe()


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(1, 12), st.booleans())
def test_most_frequent_categories_are_kept_for_any_batching(seed, n_batches, is_sorted):
    rng = np.random.default_rng(seed)
    codes = (3000 ** rng.random(5000) * rng.choice([1, 1, 1, 0.02])).astype(int)
    batches = np.split(np.sort(codes) if is_sorted else codes, np.sort(rng.integers(0, 5000, n_batches)))

    def count_batches(empty_counts):
        counts = empty_counts
        for batch in batches:
            values = ColumnValues(pa.array(batch.astype(str), pa.string()), "x").categorical
            counts = counts.merge(empty_counts.add_values(values))
        return counts

    max_categories = 8
    counts = count_batches(CategoryCounts(max_categories))
    if recount := counts.start_recount():
        counts = count_batches(recount)

    # Ties are broken alphabetically. A category needs twice the mean count of the summary's 256 counters.
    exact_counts = Counter(codes.astype(str).tolist())
    by_frequency = sorted(exact_counts, key=lambda category: (-exact_counts[category], category))
    min_count = 2 * len(codes) / 256
    expected = [category for category in by_frequency[:max_categories] if exact_counts[category] >= min_count]
    assert counts.select_categories() == tuple(sorted(expected))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"], object),
        np.array([False, True]),
        pd.array([True, False], "boolean"),
        pd.Categorical(["low", "high"], ["low", "high"], ordered=True),
        pd.Categorical([20, 10]),
        pl.Series(["b", "a"], dtype=pl.Categorical),
        np.array([3, 1], np.int8),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_predictions_have_the_type_of_the_labels(labels, tmp_path):
    X = pd.DataFrame({"x": [0, 1]})
    model = save_and_load(DecisionTreeClassifier().fit(X, labels), tmp_path)
    expected = json.dumps(np.asarray(labels).tolist())  # JSON distinguishes true, 1 and 1.0.
    assert json.dumps(model.predict(X).tolist()) == expected
    assert json.dumps(model.predict(dd.from_pandas(X, 2)).compute().tolist()) == expected

"""Tests of reading Parquet files: other writers, differing schemas, pandas metadata and large row groups."""

import datetime
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from dasktree import Dataset, DecisionTreeClassifier
from dasktree.dataset.backends import LocalBackend
from dasktree.dataset.inputs import make_file_options, open_data
from dasktree.io.batches import get_column, get_max_batch_rows
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_small_estimator

UNSUPPORTED_COLUMNS = {
    ("datapage_v2.snappy", "e"),
    ("nulls.snappy", "b_struct"),
    ("int96_from_spark", "a"),
    ("fixed_length_byte_array", "flba_field"),
}


def fit_tree(*arguments):
    return make_small_estimator(DecisionTreeClassifier).fit(*arguments)


def iter_batches(data, columns):
    graph, keys = open_data(data, make_file_options()).build_partitions(columns, LocalBackend(1))
    return (
        batch
        for partition in LocalBackend(1).compute(graph, keys)
        for _, batch in partition.iter_batches(columns)
    )


def normalize_value(value):
    """Return a Python value at the precision that a model uses, with NaN as None."""
    if isinstance(value, datetime.datetime):
        return pd.Timestamp(value).floor("us")
    if isinstance(value, bytes | str | int | None):
        return value.decode() if isinstance(value, bytes) else value
    return None if value != value else float(value)


def test_files_of_other_writers_are_read_correctly_or_rejected_by_column_name(shared):
    """A tree fitted to the rank of each value must predict it from the file and from Python's values."""
    rejected_columns = set()
    for path in sorted((shared / "parquet-writers").glob("*.parquet")):
        for name, values in pq.read_table(path).to_pydict().items():
            try:
                table = pa.table(
                    {name: pa.chunked_array(get_column(batch, name) for batch in iter_batches(path, [name]))}
                )
                Dataset(table, np.zeros(len(table)))
            except (TypeError, ValueError) as error:
                assert repr(name) in str(error)  # noqa: PT017
                rejected_columns.add((path.stem, name))
                continue
            values = list(map(normalize_value, values))
            distinct = sorted(set(values) - {None})[:40]
            ranks = [distinct.index(value) if value in distinct else -1 for value in values]
            model = DecisionTreeClassifier(max_bins=10_000).fit(table, ranks)
            assert model.predict(path).tolist() == ranks, (path.name, name)
            assert model.predict(pa.table({name: values})).tolist() == ranks, (path.name, name)
    assert rejected_columns == UNSUPPORTED_COLUMNS


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("adult", "income"),
        ("diabetes_readmission", "readmitted"),
        ("flights", "arr_delay > 15"),
        ("military", "branch"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*null target")
def test_real_datasets_need_only_a_path_and_a_target(shared, name, target):
    path = shared / "data" / f"{name}.parquet"
    model = DecisionTreeClassifier(max_depth=6).fit(path, target)
    assert model.score(path) > model.model_.trees[0].value[0].max() + 0.02


def test_empty_files_and_differing_schemas_form_one_dataset(tmp_path):
    pd.DataFrame().to_parquet(tmp_path / "0.parquet")
    pq.write_table(
        pa.table({"s": pa.nulls(2), "x": pa.array([1, 2], pa.int32()), "y": [0, 1]}), tmp_path / "1.parquet"
    )
    pd.DataFrame({"y": [1, 0], "x": [2.5, 0.5], "s": ["a", "b"]}, [7, 9]).to_parquet(tmp_path / "2.parquet")
    expected_frame = pd.DataFrame({"s": [None, None, "a", "b"], "x": [1, 2, 2.5, 0.5], "y": [0, 1, 1, 0]})
    model = fit_tree(tmp_path, "y")
    assert_same_model(model, fit_tree(expected_frame, "y"))
    kept = model.predict_frame(tmp_path, keep=["s", "x"]).compute()
    assert (kept.s.dropna().tolist(), kept.x.tolist()) == (["a", "b"], expected_frame.x.tolist())


@pytest.mark.parametrize("differing_index", range(3))
def test_column_that_only_one_file_has_is_an_error(differing_index, tmp_path):
    for file_index in range(3):
        pq.write_table(
            pa.table({"x": [1], "y": [0]} | ({"new": [1]} if file_index == differing_index else {})),
            tmp_path / f"{file_index}.pq",
        )
    with pytest.raises(ValueError, match=r"'new'.*\d\.pq"):
        Dataset(tmp_path, "y")
    assert Dataset(tmp_path, "y", columns=["x"]).n_rows == 3


def test_large_row_group_is_read_in_batches(tmp_path):
    pq.write_table(pa.table({"x": np.arange(3_000_000)}), tmp_path / "a.parquet", row_group_size=10**7)
    peaks = [
        pa.total_allocated_bytes()
        for batch in iter_batches(tmp_path, ["x"])
        if len(batch) <= get_max_batch_rows(1)
    ]
    assert len(peaks) > 20
    assert max(peaks) - pa.total_allocated_bytes() < 8 * 3_000_000 / 3


def test_pandas_metadata_applies_in_every_reader(tmp_path):
    frame = pd.DataFrame({"code": pd.Categorical([3, 1, 2]), "y": [0, 1, 0]}, [9, 2**60 + 1, 4])
    frame.to_parquet(path := tmp_path / "a.parquet")
    for source in (path, pq.read_table(path), pyarrow.dataset.dataset(path)):
        assert_same_model(fit_tree(source, "y"), fit_tree(frame, "y"))
    ids = pa.table({"code": [1, 2], "id": [2**60 + 1, None]})
    assert fit_tree(frame, "y").predict_frame(ids, keep="id").id[0] == 2**60 + 1


def test_parquet_period_column_is_read(tmp_path, backend):
    frame = pd.DataFrame(
        {"period": pd.period_range("2020-01", periods=40, freq="M"), "y": np.arange(40) > 19}
    )
    frame.to_parquet(path := tmp_path / "data.parquet")
    model = DecisionTreeClassifier().fit(frame, "y")
    assert model.score(path) == 1
    assert_same_model(DecisionTreeClassifier().fit(path, "y"), model)
    model.write_predictions(frame, tmp_path / "output", keep="period")
    assert pd.read_parquet(tmp_path / "output").period.tolist() == frame.period.tolist()


def test_parquet_uuid_column_works_as_group_feature_and_kept_column(tmp_path):
    identifiers = [uuid.uuid5(uuid.NAMESPACE_OID, str(index // 4)) for index in range(120)]
    customers = pa.array([identifier.bytes for identifier in identifiers], pa.uuid())
    table = pa.table({"customer": customers, "x": np.arange(120), "y": np.arange(120) // 4 % 2})
    pq.write_table(table, path := tmp_path / "data.parquet")
    with Dataset(path, "y") as data:
        train, test = data.split(0.25, group="customer")
        assert (train.n_rows % 4, train.n_rows + test.n_rows) == (0, 120)
        model = DecisionTreeClassifier().fit(data.select("customer"))
        assert data.where(f"customer = '{identifiers[0]}'").n_rows == 4
    assert model.score(pd.DataFrame({"customer": list(map(str, identifiers))}), table["y"]) == 1
    model.write_predictions(path, tmp_path / "output", keep="customer")
    assert pq.read_table(tmp_path / "output")["customer"].to_pylist() == identifiers

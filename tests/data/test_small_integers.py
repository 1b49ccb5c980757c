"""Columns of small integers have the same sketches and bins with and without dictionary encoding."""

import math

import numpy as np
import pyarrow as pa
import pytest

from dasktree.data import small_integers
from dasktree.data.scan import ColumnSummary
from dasktree.data.small_integers import encode_small_integers
from dasktree.dataset.dataset import Dataset, get_binned_data
from dasktree.model.column_values import ColumnValues

ROW_COUNT = 5000
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "float64"]


def generate_counts(dtype, row_count=ROW_COUNT):
    return np.random.default_rng(0).choice([0, 1, 4, 31], row_count).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_encoding_of_a_slice_has_its_values_and_counts(dtype):
    values = generate_counts(dtype)
    encoded = encode_small_integers(ColumnValues(pa.array(values)[3:], "x"))
    np.testing.assert_array_equal(encoded.expand_to_rows(encoded.dictionary.numeric.values), values[3:])
    np.testing.assert_array_equal(encoded.count_codes(), np.bincount(values[3:].astype(int)))


@pytest.mark.parametrize("row", [0, 1, ROW_COUNT - 1])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *(("int64", value) for value in (None, -1, 32, 256, 2**32)),
        *(("float64", value) for value in (0.5, -1.0, 257.0, 2.0**32, 5e-324, math.nan, math.inf)),
        ("int8", -1),
        ("bool", None),
    ],
)
def test_one_other_value_prevents_encoding(dtype, value, row):
    values = generate_counts(dtype).tolist()
    values[row] = value
    assert encode_small_integers(ColumnValues(pa.array(values, dtype), "x")) is None


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize("order", [1, -1])
def test_sketch_of_encoded_and_other_batches_equals_that_of_all_values(dtype, order):
    batches = [generate_counts(dtype), np.arange(-5000, 5000).astype(dtype)][::order]
    summary = empty = ColumnSummary.create_empty("x", None)
    for batch in batches:
        summary = summary.add_values(ColumnValues(pa.array(batch), "x"), "batch")
    np.testing.assert_equal(vars(summary.sketch), vars(empty.sketch.add_values(np.concatenate(batches))))


@pytest.mark.parametrize("max_bins", [3, 255, 1000])
def test_dataset_is_the_same_without_encoding(max_bins, monkeypatch):
    columns = {dtype: generate_counts(dtype) for dtype in [*DTYPES, "float16"]}
    columns["negative zero"] = np.where(columns["bool"], 1.0, -0.0)
    table = pa.table(columns | {"code": generate_counts("int8"), "y": generate_counts("int16")})

    def read_dataset():
        with Dataset(table, "y", categorical=["code"], max_bins=max_bins, n_jobs=1) as dataset:
            data = get_binned_data(dataset)
            (block,) = data.binned_source.make_executor_input().blocks.blocks
            metadata = data.metadata
            return metadata.columns, metadata.bin_min, metadata.bin_max, block.tiled_bins, block.target

    actual = read_dataset()
    monkeypatch.setattr(small_integers, "_MIN_ROWS", math.inf)
    np.testing.assert_equal(actual, read_dataset())

"""Tests that the same values give the same model in any container, Arrow type or file layout."""

import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasktree import DecisionTreeClassifier, GradientBoostingClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_small_estimator

STRING_TYPES = [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int16(), pa.string())]
# Each entry has a function from random integers to values, and the Arrow types that can hold those values.
COLUMN_GENERATORS = {
    "small integers": (
        lambda codes: codes % 100,
        [pa.int8(), pa.uint16(), pa.int64(), pa.uint64(), pa.float32(), pa.decimal128(22, 2)],
    ),
    "large integers": (lambda codes: codes + 2**60, [pa.int64(), pa.uint64(), pa.decimal128(38)]),
    "fractions": (lambda codes: (codes - 500) / 8, [pa.float32(), pa.float64(), pa.decimal128(12, 3)]),
    "booleans": (lambda codes: codes % 3 == 0, [pa.bool_()]),
    "few categories": (lambda codes: np.char.add("é ", (codes % 7).astype(str)), STRING_TYPES),
    "many categories": (lambda codes: np.char.add("group, no. ", codes.astype(str)), STRING_TYPES),
    "days": (lambda codes: codes.astype("M8[D]"), [pa.date32(), pa.timestamp("s"), pa.timestamp("ns")]),
    "seconds": (
        lambda codes: (codes * 997).astype("M8[s]"),
        [pa.timestamp("ms"), pa.timestamp("us"), pa.timestamp("ns")],
    ),
}


def cast_to_random_types(table, rng):
    """Cast each feature, whose name is "<generator name> <digit>", to one of its generator's types."""
    types = [COLUMN_GENERATORS[name[:-2]][1] if name != "y" else STRING_TYPES for name in table.column_names]
    return pa.table(
        [
            column.cast(choices[rng.integers(len(choices))])
            for column, choices in zip(table, types, strict=True)
        ],
        table.column_names,
    )


def split_randomly(table, rng):
    edges = [0, *np.sort(rng.integers(0, len(table), rng.choice([0, 2, 12]))), len(table)]
    return map(table.slice, edges[:-1], np.diff(edges), strict=True)


def write_parquet_variants(table, rng, directory):
    """Write files with random types, row groups and encodings. Later files also permute the columns."""
    column_order = table.column_names
    for file_index, part in enumerate(split_randomly(table, rng)):
        options = {"row_group_size": rng.choice([50, 10**6]), "use_dictionary": rng.random() < 0.5}
        pq.write_table(
            cast_to_random_types(part, rng).select(column_order),
            directory / f"{file_index}.parquet",
            **options,
        )
        column_order = rng.permutation(column_order).tolist() if len(part) else column_order
    return directory


def write_csv_variants(table, rng, directory):
    for file_index, part in enumerate(split_randomly(table, rng)):
        options = pyarrow.csv.WriteOptions(delimiter=rng.choice([",", "\t"]))
        pyarrow.csv.write_csv(part, directory / f"{file_index}.csv", options)
    return directory


def make_arrow_dataset(table, rng, directory):
    pq.write_table(cast_to_random_types(table, rng), directory / "a.parquet", row_group_size=300)
    return pyarrow.dataset.dataset(directory)


def make_pandas_frame(table, rng, directory):
    return cast_to_random_types(table, rng).to_pandas(types_mapper=pd.ArrowDtype)


CONTAINER_FACTORIES = [
    write_parquet_variants,
    write_parquet_variants,
    write_csv_variants,
    make_arrow_dataset,
    make_pandas_frame,
    lambda table, rng, _: pa.concat_tables(split_randomly(cast_to_random_types(table, rng), rng)),
    lambda table, rng, _: pl.from_arrow(cast_to_random_types(table, rng)),
    lambda table, rng, _: pl.from_arrow(cast_to_random_types(table, rng)).lazy(),
    lambda table, rng, _: dd.from_pandas(
        table.to_pandas(types_mapper=pd.ArrowDtype), int(rng.integers(1, 6))
    ),
]


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(COLUMN_GENERATORS)), min_size=1, max_size=6), st.integers(0, 2**32))
def test_random_schemas_give_the_same_model_in_every_container(generator_names, seed):
    rng = np.random.default_rng(seed)
    n_rows, columns, signal = rng.choice([30, 900, 5000]), {}, 0
    for column_index, generator_name in enumerate(generator_names):
        codes = rng.integers(0, rng.choice([5, 4000]), n_rows)
        is_missing = rng.random(n_rows) < rng.choice([0, 0.1, 0.7])
        columns[f"{generator_name} {column_index}"] = pa.array(
            COLUMN_GENERATORS[generator_name][0](codes), mask=is_missing
        )
        signal = signal + np.sin(codes) + is_missing
    labels = np.array(["low", "mid", "high"])[np.argsort(np.argsort(signal)) * 3 // n_rows]
    table = pa.table(columns | {"y": labels})
    estimator = [DecisionTreeClassifier, GradientBoostingClassifier][seed % 2]
    expected = make_small_estimator(estimator).fit(table, "y")
    for factory_index in rng.choice(len(CONTAINER_FACTORIES), 3, replace=False):
        with tempfile.TemporaryDirectory() as directory:
            data = CONTAINER_FACTORIES[factory_index](table, rng, Path(directory))
            assert_same_model(make_small_estimator(estimator).fit(data, "y"), expected)
            np.testing.assert_array_equal(np.asarray(expected.predict(data)), expected.predict(table))

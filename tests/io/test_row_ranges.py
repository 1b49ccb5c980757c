"""Tests of dividing a Parquet row group among tasks, which are compared with Arrow's sequential reader."""

from dataclasses import replace

import dask
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from dasktree import Dataset, DecisionTreeClassifier
from dasktree.dataset.backends import LocalBackend
from dasktree.dataset.inputs import make_file_options, open_data
from dasktree.io.batches import get_column
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.source import ExpectedColumns
from dasktree.io.parquet.reader import ParquetReader
from dasktree.io.parquet.row_groups import READER_OPTIONS
from dasktree.io.parquet.source import MIN_RANGE_ROWS
from dasktree.model.column_values import decode_dictionary
from tests.helpers.assertions import assert_same_model

LARGE_ROW_COUNT = 6 * MIN_RANGE_ROWS + 1


def make_varied_table(n_rows):
    rng = np.random.default_rng(0)
    codes, is_null = rng.integers(50, size=n_rows), rng.random(n_rows) < 0.2
    strings = pa.array(codes, mask=is_null).cast(pa.string())
    columns = {
        "id": np.arange(n_rows),
        "float": pa.array(rng.random(n_rows), mask=is_null),
        "flag": pa.array(codes > 20, mask=is_null),
        "string": strings,
        "unique": pa.array([f"{index:0300}" for index in range(n_rows)]),
        "categorical": pa.array(np.arange(n_rows) // 3).cast(pa.string()).dictionary_encode(),
        "null": pa.nulls(n_rows, pa.int32()),
        "list": pa.array([[code] * (code % 3) for code in codes.tolist()]),
        "point": pa.StructArray.from_arrays([pa.array(codes), strings], ["x", "y"]),
    }
    return pa.table(columns)


def make_large_table():
    rng = np.random.default_rng(0)
    x, codes = rng.random(LARGE_ROW_COUNT), rng.integers(20, size=LARGE_ROW_COUNT)
    columns = {"id": np.arange(LARGE_ROW_COUNT), "x": x, "code": pa.array(codes).cast(pa.string())}
    return pa.table(columns | {"y": x + codes % 3 / 4 + rng.random(LARGE_ROW_COUNT) > 1.2})


def split_file(path, n_ranges):
    """Return fragments that divide every row group of a file into up to `n_ranges` row ranges."""
    footer, fragment = pq.ParquetFile(path), FileFragment(str(path), path.stat().st_size)
    return [
        replace(fragment, row_groups=(index,), row_range=range(rows[0], rows[-1] + 1))
        for index in range(footer.num_row_groups)
        for rows in np.array_split(np.arange(footer.metadata.row_group(index).num_rows), n_ranges)
        if len(rows)
    ]


def collect_columns(batches, names):
    chunks = {name: [] for name in names}
    for _, batch in batches:
        for name in names:
            chunks[name].append(decode_dictionary(get_column(batch, name)))
            assert len(chunks[name][-1]) == len(batch)
    return pa.table({name: pa.chunked_array(arrays) for name, arrays in chunks.items()})


def read_fragments(fragments, names, by_column=False, **options):
    reader = ParquetReader(LocalFileSystem(), None, **options)
    return collect_columns(reader.read_batches(fragments, ExpectedColumns(names, None), by_column), names)


def build_partitions(data, columns, n_threads):
    backend = LocalBackend(n_threads)
    return backend.compute(*open_data(data, make_file_options()).build_partitions(columns, backend))


def read_partition_ids(data, n_threads):
    partitions = build_partitions(data, ["id"], n_threads)
    return [collect_columns(part.iter_batches(["id"]), ["id"])["id"].to_numpy() for part in partitions]


@pytest.mark.parametrize(
    "read_options",
    [{}, {"by_column": True}, {"max_decoder_bytes": 2 * 10**6}],
    ids=["pages", "lazy", "subsets"],
)
@pytest.mark.parametrize(
    "write_options",
    [
        {},
        {"data_page_version": "2.0", "compression": "zstd"},
        {"write_page_checksum": True, "write_page_index": True, "row_group_size": 6000},
        {
            "use_dictionary": False,
            "column_encoding": {"id": "DELTA_BINARY_PACKED", "unique": "DELTA_BYTE_ARRAY"},
        },
    ],
)
def test_row_ranges_have_the_rows_of_the_file(tmp_path, write_options, read_options):
    table, path = make_varied_table(10_007), tmp_path / "data.parquet"
    page_sizes = {"data_page_size": 1000, "dictionary_pagesize_limit": 9000, "write_batch_size": 70}
    pq.write_table(table, path, max_rows_per_page=900, **page_sizes, **write_options)
    fragments = split_file(path, 5)
    actual = read_fragments(fragments, table.column_names, **read_options)
    assert actual.equals(table.cast(actual.schema))


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_row_ranges_of_duckdb_and_polars_files(tmp_path, writer):
    table, path = make_large_table(), tmp_path / "data.parquet"
    if writer == "duckdb":
        duckdb.connect().from_arrow(table).write_parquet(str(path), row_group_size=10**6)
    else:
        pl.from_arrow(table).write_parquet(path, row_group_size=10**6)
    actual = read_fragments(split_file(path, 3), table.column_names)
    assert actual.cast(table.schema).equals(table)


def test_row_ranges_of_other_writers_files(shared):
    for path in sorted((shared / "parquet-writers").glob("*.parquet")):
        if path.stem == "int96_from_spark":  # Its years are outside the supported range.
            continue
        table, fragments = pq.ParquetFile(path, **READER_OPTIONS).read(), split_file(path, 7)
        actual = read_fragments(fragments, table.column_names)
        assert repr(actual.to_pydict()) == repr(table.to_pydict()), path.name  # NaN equals NaN as a string.


def test_ordered_categorical_keeps_its_order_in_every_range(tmp_path):
    chunks = [
        pa.DictionaryArray.from_arrays(pa.array([2, 1, 0] * 1000, pa.int32()), categories, ordered=True)
        for categories in (["low", "mid", "high"], ["low", "mid", "high", "top"])
    ]
    pq.write_table(
        pa.table({"level": pa.chunked_array(chunks)}), path := tmp_path / "a.pq", max_rows_per_page=300
    )
    batches = ParquetReader(LocalFileSystem(), None).read_batches(
        split_file(path, 4), ExpectedColumns(["level"], None), False
    )
    assert {tuple(get_column(batch, "level").dictionary.to_pylist()) for _, batch in batches} == {
        ("low", "mid", "high")
    }


@pytest.mark.parametrize(
    ("n_row_groups", "n_threads", "expected_count"), [(1, 1, 1), (1, 2, 2), (1, 4, 4), (2, 2, 2), (2, 4, 4)]
)
def test_row_groups_are_divided_only_if_threads_would_be_idle(
    tmp_path, n_row_groups, n_threads, expected_count
):
    path = tmp_path / "data.parquet"
    pq.write_table(make_large_table(), path, row_group_size=-(-LARGE_ROW_COUNT // n_row_groups))
    parts = read_partition_ids(path, n_threads)
    assert len(parts) == expected_count
    assert np.ptp(list(map(len, parts))) <= 1
    np.testing.assert_array_equal(np.concatenate(parts), np.arange(LARGE_ROW_COUNT))


def test_row_group_beyond_the_memory_of_a_task_is_not_divided(tmp_path):
    table = pa.table({f"x{index}": np.arange(LARGE_ROW_COUNT) for index in range(50)})
    pq.write_table(table, path := tmp_path / "data.parquet", use_dictionary=False)
    assert len(build_partitions(path, ["x0"], 4)) == 4
    with dask.config.set({"dasktree.memory-limit": "700MB"}):
        assert len(build_partitions(path, ["x0"], 4)) == 1


def test_remote_row_group_has_one_range_per_thread(tmp_path):
    filesystem, url = MemoryFileSystem(), f"memory://{tmp_path.name}/data.parquet"
    with filesystem.open(url, "wb") as file:
        pq.write_table(make_large_table(), file)
    try:
        parts = read_partition_ids(url, 3)
        lazy_batches = build_partitions(url, ["id"], 3)[1].iter_batches(["id"], by_column=True)
        np.testing.assert_array_equal(collect_columns(lazy_batches, ["id"])["id"], parts[1])
    finally:
        filesystem.rm(url)
    assert len(parts) == 3
    np.testing.assert_array_equal(np.concatenate(parts), np.arange(LARGE_ROW_COUNT))


def test_divided_row_group_gives_the_model_and_results_of_a_table(tmp_path, backend):
    table, path = make_large_table().drop_columns("id"), tmp_path / "data.parquet"
    pq.write_table(table, path)
    expected = DecisionTreeClassifier(max_depth=4, n_jobs=1).fit(table, "y")
    model = DecisionTreeClassifier(max_depth=4, n_jobs=3).fit(path, "y")
    assert_same_model(model, expected)
    assert model.predict_frame(path).npartitions > 1
    np.testing.assert_array_equal(model.predict_proba(path), expected.predict_proba(table))
    assert model.evaluate(path).confusion_matrix.equals(expected.evaluate(table).confusion_matrix)
    with Dataset(path, "y", filters="x > 0.5") as data:
        assert data.n_rows == np.count_nonzero(table["x"].to_numpy() > 0.5)

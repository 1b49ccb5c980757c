"""Tests that batches are bounded in bytes, whatever the length of the strings or the number of columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from dasktree.io.batches import MAX_STRING_BYTES, coalesce_batches, get_column, split_by_bytes
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.source import ExpectedColumns
from dasktree.io.parquet.reader import ParquetReader
from dasktree.model.column_values import decode_dictionary

ROW_COUNT, STRING_BYTES = 20_000, 5000


def make_strings(codes):
    return pa.array([f"{code:010}" * (STRING_BYTES // 10) for code in codes])


def read_batches(path, names, by_column, **options):
    fragments = [FileFragment(str(path), path.stat().st_size, {})]
    batches = ParquetReader(LocalFileSystem(), None, **options).read_batches(
        fragments, ExpectedColumns(names, None), by_column
    )
    return (batch for _, batch in batches)


@pytest.mark.slow
@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(
    ("distinct_count", "options"),
    [
        (3, {}),
        (150, {}),
        (150, {"row_group_size": 1000}),
        (ROW_COUNT, {}),
        (3, {"use_dictionary": False}),
        (1, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_parquet_batches_of_long_strings_are_bounded(tmp_path, distinct_count, options, by_column):
    expected = make_strings(np.arange(ROW_COUNT) % distinct_count)
    pq.write_table(pa.table({"value": expected}), tmp_path / "data.parquet", **options)
    start = 0
    for batch in read_batches(tmp_path / "data.parquet", ["value"], by_column):
        values = get_column(batch, "value")
        assert (values if by_column else decode_dictionary(values)).nbytes < 1.1 * MAX_STRING_BYTES
        assert decode_dictionary(values).equals(expected.slice(start, len(batch)))
        start += len(batch)
    assert start == ROW_COUNT


@pytest.mark.parametrize("arrow_type", [pa.binary(), pa.large_string(), pa.string_view()])
def test_every_string_type_is_bounded(tmp_path, arrow_type):
    expected = make_strings(np.arange(8000) % 150)
    pq.write_table(pa.table({"value": expected.cast(arrow_type)}), tmp_path / "data.parquet")
    batches = read_batches(tmp_path / "data.parquet", ["value"], False)
    chunks = [decode_dictionary(get_column(batch, "value")).cast(pa.string()) for batch in batches]
    assert max(chunk.nbytes for chunk in chunks) < 1.1 * MAX_STRING_BYTES
    assert pa.concat_arrays(chunks).equals(expected)


def test_wide_row_groups_are_read_in_row_ranges_when_their_pages_exceed_the_limit(tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.random(9000) for index in range(40)}
    expected = pa.table(columns | {"value": pa.array(rng.integers(20, size=9000)).cast(pa.string())})
    pq.write_table(expected, tmp_path / "data.parquet", row_group_size=3500)
    tables = list(
        read_batches(tmp_path / "data.parquet", expected.column_names, False, max_decoder_bytes=10**6)
    )
    assert max(table.nbytes for table in tables) < 10**6
    assert pa.concat_tables(tables).cast(expected.schema).equals(expected)


def test_split_by_bytes_counts_decoded_and_skewed_strings():
    codes = pa.array([None] * 5000 + [0] * 10_000 + [1] * 8000, pa.int32())
    table = pa.table({"value": pa.DictionaryArray.from_arrays(codes, ["a", "b" * STRING_BYTES])})
    parts = split_by_bytes(table)
    sizes = [pc.sum(pc.binary_length(part["value"].cast(pa.string()))).as_py() for part in parts]
    assert len(parts) == 3
    assert max(sizes) <= MAX_STRING_BYTES + STRING_BYTES
    assert pa.concat_tables(parts).equals(table)


def test_small_batches_are_coalesced_up_to_the_byte_limit():
    table = pa.table({"value": make_strings(range(1000))})
    assert [len(batch) for _, batch in coalesce_batches([("file", table)] * 7, 1)] == [3000, 3000, 1000]

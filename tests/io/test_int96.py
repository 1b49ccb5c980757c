"""Tests of Parquet INT96 timestamps in each reader that can open them."""

import datetime
from functools import partial

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from dasktree import Dataset, DecisionTreeClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_small_estimator
from tests.helpers.small_files import save_and_load


def fit_tree(*arguments):
    return make_small_estimator(DecisionTreeClassifier).fit(*arguments)


def test_int96_timestamps_outside_the_nanosecond_range_are_read_correctly(tmp_path):
    times = [datetime.datetime(1816, 3, 29), datetime.datetime(2024, 1, 1), datetime.datetime(9999, 12, 31)]
    table = pa.table({"t": times, "y": [0, 0, 1]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert_same_model(fit_tree(tmp_path, "y"), fit_tree(table, "y"))


def test_int96_timestamps_are_stored_as_utc(tmp_path):
    times = pd.date_range("2024-03-01", periods=4, freq="h")
    table = pa.table({"time": times, "y": [0, 0, 1, 1]})
    pq.write_table(table, tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True)
    model = save_and_load(DecisionTreeClassifier().fit(tmp_path / "spark.parquet", "y"), tmp_path)
    in_tokyo = pd.DataFrame({"time": times.tz_localize("UTC").tz_convert("Asia/Tokyo")})
    assert model.predict(in_tokyo).tolist() == model.predict(table).tolist() == [0, 0, 1, 1]


@pytest.fixture
def write_int96_files(tmp_path):
    """Return a function that writes timestamps as INT96 in three files, and returns them as a table."""

    def write_files(times):
        table = pa.table({"t": times, "x": range(len(times)), "y": [0, 1, 1, 0, 0, 1]})
        for index in range(3):
            path = tmp_path / f"{index}.parquet"
            pq.write_table(
                table.slice(2 * index, 2), path, use_deprecated_int96_timestamps=True, store_schema=False
            )
        return table

    return write_files


def make_times(*years):
    return [year and datetime.datetime(year, 1, 1) for year in years]


def read_filtered_dask_frame(path):
    frame = dd.read_parquet(path)
    return frame[frame.x >= 0]


# Only the middle file has values that overflow nanoseconds.
OVERFLOWING_TIMES = make_times(2020, None, 9999, 1500, 2021, 2024)
LAZY_READERS = {
    "dask": dd.read_parquet,
    "dask with arrow": partial(dd.read_parquet, filesystem="arrow"),
    "filtered dask": read_filtered_dask_frame,
    "filtered dataset": lambda path: pyarrow.dataset.dataset(path).filter(pyarrow.dataset.field("x") >= 0),
}


def test_arrow_dataset_reads_timestamps_outside_the_nanosecond_range(write_int96_files, tmp_path, backend):
    table = write_int96_files(OVERFLOWING_TIMES)
    dataset = pyarrow.dataset.dataset(tmp_path)
    model = fit_tree(Dataset(dataset, "y", columns="t"))
    assert_same_model(model, fit_tree(Dataset(tmp_path, "y", columns="t")))
    result = model.predict_frame(dataset, keep="t").compute()
    assert result.prediction.tolist() == table["y"].to_pylist()
    assert pa.array(result.t).to_pylist() == OVERFLOWING_TIMES


@pytest.mark.parametrize("reader", LAZY_READERS)
def test_overflow_in_another_reader_is_an_error_if_the_column_is_used(
    write_int96_files, tmp_path, reader, backend
):
    table = write_int96_files(OVERFLOWING_TIMES)
    data, message = LAZY_READERS[reader](str(tmp_path)), r"'t' of .*1\.parquet has INT96 .* 1677 to 2262"
    with pytest.raises(ValueError, match=message):
        fit_tree(data, "y")
    model = fit_tree(Dataset(table, "y", columns="t"))
    for method in (model.predict, model.score):
        with pytest.raises(ValueError, match=message):
            method(data)
    assert_same_model(fit_tree(Dataset(data, "y", drop="t")), fit_tree(Dataset(table, "y", drop="t")))


def test_overflow_is_found_behind_derived_columns_and_filters(write_int96_files, tmp_path):
    write_int96_files(OVERFLOWING_TIMES)
    frame = dd.read_parquet(tmp_path)
    for derived in (frame.assign(x=frame.t.dt.year), frame[frame.t > pd.Timestamp("2000-01-01")]):
        with pytest.raises(ValueError, match=r"'t' of .* has INT96"):
            fit_tree(derived[["x", "y"]], "y")


@pytest.mark.parametrize("reader", [*LAZY_READERS, "dataset"])
def test_every_reader_records_the_int96_format(write_int96_files, tmp_path, reader):
    write_int96_files(make_times(2020, None, 2262, 1678, 2021, 2024))
    data = LAZY_READERS.get(reader, pyarrow.dataset.dataset)(str(tmp_path))
    assert_same_model(fit_tree(data, "y"), fit_tree(tmp_path, "y"))


def test_modified_dask_column_is_not_recorded_as_int96(write_int96_files, tmp_path):
    write_int96_files(make_times(*range(2020, 2026)))
    frame = dd.read_parquet(tmp_path)
    shifted = frame.assign(t=frame.t + pd.Timedelta(hours=9))
    assert_same_model(fit_tree(shifted, "y"), fit_tree(shifted.compute(), "y"))

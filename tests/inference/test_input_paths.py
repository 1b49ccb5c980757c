"""Predictions are never written over their input files, or where the next run would read them as input."""

import os

import dask
import dask.dataframe as dd
import duckdb
import fsspec
import pandas as pd
import polars as pl
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest

import dasktree as dt
from tests.helpers.datasets import write_parquet_files
from tests.helpers.prediction_output import OLD_IDS, assert_only_output, fit_id_model, make_frame, write_ids


@pytest.fixture(scope="module")
def model():
    return fit_id_model()


def create_directory_symlink(path):
    os.symlink(path, "link")
    return "link"


def create_file_symlink(paths):
    """Return a new directory that contains a symlink to the first file."""
    os.mkdir("in")
    os.symlink(paths[0], "in/a.parquet")
    return "in"


def scan_copy_and_second_file(paths):
    """Return a Polars lazy frame in which only the second file is one of `paths`."""
    pd.read_parquet(paths[0]).to_parquet("a.parquet")
    return pl.scan_parquet(["a.parquet", paths[1]])


# Each function takes the relative path of a directory, and returns an input that reads its files.
DIRECTORY_READERS = {
    "path": lambda path: path,
    "glob": lambda path: f"{path}/*.parquet",
    "glob of directories": lambda path: f"{path[:-1]}?",
    "recursive glob": lambda path: "**/*.parquet",
    "working directory": lambda path: ".",
    "parent reference": lambda path: f"{path}/../{path}/",
    "symlink": create_directory_symlink,
    "file URL": lambda path: f"file://{os.path.abspath(path)}",
    "Dask frame": lambda path: dd.read_parquet(path).query("id >= 0").repartition(npartitions=2),
    "Dask delayed directory": lambda path: dd.from_delayed([dask.delayed(pd.read_parquet)(path)]),
    "Dataset": lambda path: dt.Dataset(path, "id", columns=["x"]),
    "Dataset view": lambda path: dt.Dataset(path, "id", columns=["x"]).where("id > 1"),
    "Dataset of a Dask frame": lambda path: dt.Dataset(dd.read_parquet(path), "id", columns=["x"]),
    "Arrow dataset": ds.dataset,
    "filtered Arrow dataset": lambda path: ds.dataset(path).filter(pc.field("id") > 1),
    "Polars lazy frame": lambda path: pl.scan_parquet(path).filter(pl.col("id") > 1),
    "Dataset of a Polars frame": lambda path: dt.Dataset(pl.scan_parquet(path), "id", columns=["x"]),
}
# Each function takes the absolute paths of files, and returns an input that reads some of them.
FILE_READERS = {
    "list of files": lambda paths: paths,
    "symlinks to files": create_file_symlink,
    "Dask map": lambda paths: dd.from_map(pd.read_parquet, paths),
    "Dask delayed": lambda paths: dd.from_delayed([dask.delayed(pd.read_parquet)(path) for path in paths]),
    "DuckDB relation": duckdb.read_parquet,
    "second Polars file": scan_copy_and_second_file,
}


@pytest.mark.slow
@pytest.mark.parametrize("reader", [*DIRECTORY_READERS, *FILE_READERS])
def test_predictions_never_replace_their_input(reader, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ids(model, OLD_IDS, "out")
    paths = sorted(map(str, (tmp_path / "out").iterdir()))
    data = DIRECTORY_READERS[reader]("out") if reader in DIRECTORY_READERS else FILE_READERS[reader](paths)
    os.symlink("out", ".alias")
    for url in ("out", "out/../out", ".alias/"):
        with pytest.raises(FileExistsError, match="is the data"):
            model.write_predictions(data, url, overwrite=True)
    assert_only_output("out", OLD_IDS)


@pytest.mark.parametrize("reader", [name for name in DIRECTORY_READERS if name != "glob"])
def test_output_inside_the_input_directory_is_rejected(reader, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_parquet_files(make_frame(OLD_IDS), tmp_path / "data", 2)
    with pytest.raises(ValueError, match="inside"):
        model.write_predictions(DIRECTORY_READERS[reader]("data"), "data/scores/today")
    assert len(os.listdir("data")) == 2


def test_output_that_the_input_does_not_list_is_accepted(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_parquet_files(make_frame(OLD_IDS), tmp_path / "data", 2)
    for data, url in [
        ("data", "data-scores"),
        ("data", "data/_scores"),
        ("data/*.parquet", "data/scores"),
        (ds.dataset("data/part.0.parquet"), "data/other"),
        (dd.read_parquet("data/*.parquet").assign(scores=1), "scores"),
    ]:
        model.write_predictions(data, url)
        assert model.write_predictions(data, url, overwrite=True).n_rows == len(pd.read_parquet(url))


def test_output_at_or_inside_an_s3_input_is_rejected(model, bucket):
    url, filesystem = f"{bucket}/input", fsspec.filesystem("s3")
    write_ids(model, OLD_IDS, url)
    arrow_dataset = ds.dataset(url.removeprefix("s3://"), filesystem=filesystem)
    for data in (url, dd.read_parquet(url), dt.Dataset(url, "id", columns=["x"]), arrow_dataset):
        for output_url in (url, f"{url}/scores"):
            with pytest.raises(FileExistsError, match="is the data"):
                model.write_predictions(data, output_url, overwrite=True)
    assert_only_output(url, OLD_IDS)

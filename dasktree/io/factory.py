"""Selects the `Source` class for a user's data argument."""

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa

from dasktree.io.arrow_sources import open_arrow_dataset, open_lazy_frame
from dasktree.io.base import Source
from dasktree.io.csv.source import CsvSource, is_csv
from dasktree.io.dask_collections import DaskSource
from dasktree.io.files.listing import FileListing, resolve_patterns
from dasktree.io.files.source import FileOptions, FileSource
from dasktree.io.in_memory import FrameSource
from dasktree.io.parquet.source import ParquetSource
from dasktree.io.table_formats.factory import get_table_url, open_table_object, open_table_paths
from dasktree.utils.urls import redact_secrets


def get_urls(data: Any) -> list[str] | None:
    """Return the paths that `data` names, or the location of a Delta Lake or Iceberg table object.

    Return None for any other kind of data.
    """
    if url := get_table_url(data):
        return [url]
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return [os.fspath(path) for path in paths]
    return None


def _find_lazy_opener(data: Any) -> Callable[[Any], Source] | None:
    """Recognize an Arrow dataset or a Polars lazy frame by its methods, to avoid importing the libraries."""
    if hasattr(type(data), "get_fragments"):
        return open_arrow_dataset
    return open_lazy_frame if hasattr(type(data), "collect_batches") else None


def is_supported_source(data: Any) -> bool:
    """Return whether `open_source` reads `data` directly. Other data must first become a NumPy array."""
    is_arrow = hasattr(data, "__arrow_c_stream__") and getattr(data, "ndim", 2) == 2
    is_frame = isinstance(data, pd.DataFrame) or is_arrow or dask.is_dask_collection(data)
    return is_frame or bool(get_urls(data) or _find_lazy_opener(data))


def open_source(data: Any, extra_columns: Mapping[str, Any], options: FileOptions) -> Source:
    """Return the source that reads `data`.

    `extra_columns` has columns that were passed separately, such as `y`, each with one value per row.
    """
    urls, open_lazy = get_urls(data), _find_lazy_opener(data)
    if extra_columns and (urls or open_lazy):
        raise TypeError(
            "For data in files, pass the target and weights as column names, as in fit(path, 'y'), and not "
            "as arrays."
        )
    if isinstance(options.version, bool) or not isinstance(options.version, Integral | None):
        raise TypeError(
            "version must be an integer (a Delta Lake version or an Iceberg snapshot id); got "
            f"{options.version!r}."
        )
    if urls:
        source = (
            open_table_object(data, urls[0], options) if get_table_url(data) else _open_urls(urls, options)
        )
        source.urls = urls
        return source
    _reject_version(options, f"the data is a {type(data).__name__}")
    if open_lazy:
        return open_lazy(data)
    if dask.is_dask_collection(data):
        dask_source = DaskSource(data, extra_columns)
        # Prediction maps over the collection itself, so it never reaches the check in `build_partitions`.
        dask_source.require_valid_timestamps(list(options.model_columns))
        return dask_source
    if any(map(dask.is_dask_collection, extra_columns.values())):
        (extra_columns,) = dask.compute(extra_columns)
    return FrameSource(data if isinstance(data, pd.DataFrame | np.ndarray) else pa.table(data), extra_columns)


def _reject_version(options: FileOptions, reason: str) -> None:
    if options.version is not None:
        raise ValueError(
            f"version={options.version} needs a Delta Lake or Iceberg table, but {reason}. Omit version."
        )


def _open_urls(urls: Sequence[str], options: FileOptions) -> FileSource:
    filesystem, patterns = resolve_patterns(urls, options.storage_options)
    may_be_table = not all(map(is_csv, urls))  # The data files of a table are never CSV.
    if may_be_table and (source := open_table_paths(filesystem, patterns, options)):
        return source
    listing = FileListing(filesystem, patterns, options.string_columns)
    _reject_version(options, f"{listing.location} has no _delta_log or Iceberg metadata")
    return _open_files(listing, options)


def _open_files(listing: FileListing, options: FileOptions) -> FileSource:
    """Read the files as CSV if their names or `csv_options` say so, and otherwise as Parquet."""
    csv_path = next((path for path in listing.paths if is_csv(path)), None)
    other_path = next((path for path in listing.paths if not is_csv(path)), None)
    if options.csv_options is not None or other_path is None:
        return CsvSource(listing, options)
    if csv_path is not None:
        raise ValueError(
            f"{redact_secrets(csv_path)} has a CSV file extension, but {redact_secrets(other_path)} does "
            "not. Select the files of one format with a glob, as in directory/*.parquet."
        )
    return ParquetSource(listing, options)

"""Finds the paths that a source reads, so that predictions are never written over or among the input files.

Dask collections, Arrow datasets, Polars lazy frames and DuckDB relations do not expose their paths uniformly.
So the search is heuristic: it walks the object graph of the user's argument, and collects the path arguments
of known readers, and any other string that looks like a path.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import accumulate
from types import FunctionType
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task
from fsspec.utils import glob_translate
from pyarrow.fs import FileSelector

from dasktree.compat.dask import get_path_argument
from dasktree.compat.fsspec import strip_protocol
from dasktree.inference.output_directory import OutputConflictError
from dasktree.io.base import Source
from dasktree.io.derived_sources import DerivedSource
from dasktree.io.factory import get_urls
from dasktree.io.files.path_patterns import is_hidden
from dasktree.utils.filesystem import resolve_path
from dasktree.utils.retries import call_with_retries
from dasktree.utils.urls import redact_secrets

# A MessagePack map of the key "inner", and the header of its string in one of three widths.
_POLARS_PATH = re.compile(rb"\x81\xa5inner(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", re.DOTALL)


class _ReaderPath(NamedTuple):
    """A file, directory or glob that a reader was given, and would list again in the next run."""

    url: str


def require_outside_inputs(filesystem: Any, directory: str, data: Any, source: Source) -> None:
    """Raise OutputConflictError if `source` reads a file in `directory`, or would read one written there.

    `data` is the user's argument from which `source` was opened.
    """
    resolved = resolve_path(filesystem, directory)
    exists = call_with_retries(partial(filesystem.exists, resolved))
    example_paths = [f"{path}/part.0.parquet" for path in (directory.rstrip("/"), resolved)]
    inputs = [source, *map(_ReaderPath, get_urls(data) or ()), None if isinstance(data, Sequence) else data]
    for found in dict.fromkeys(_find_paths(inputs)):
        is_reader_path = isinstance(found, _ReaderPath)
        url = found.url if isinstance(found, _ReaderPath) else found
        path = _resolve_on_filesystem(filesystem, url) if is_reader_path or exists else None
        if not path:
            continue
        is_output_file = exists and posixpath.dirname(path) == resolved and path.endswith(".parquet")
        if is_output_file or (is_reader_path and path == resolved):
            problem = "is the data"
        elif is_reader_path and any(_is_listed_by(path, example) for example in example_paths):
            problem = "is the data, or is inside it, so the next run would read the predictions as data"
        else:
            continue
        raise OutputConflictError(
            f"Cannot write predictions to {redact_secrets(directory)}, since it {problem} "
            f"({redact_secrets(url)}). Choose a directory outside the data."
        )


def _resolve_on_filesystem(filesystem: Any, url: str) -> str | None:
    """Return `url` as a resolved path of `filesystem`, or None if it names another protocol."""
    url = url.rpartition("::")[2]  # The last part of a chained fsspec URL is the underlying storage.
    protocol, separator, _ = url.partition("://")
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    if (separator and protocol not in protocols) or "\0" in url:
        return None
    return resolve_path(filesystem, strip_protocol(filesystem, url))


def _is_listed_by(pattern: str, path: str) -> bool:
    """Return whether a path or glob names the file `path`, or a directory whose readers would find it."""
    parts, regex = path.split("/"), re.compile(glob_translate(pattern))
    return any(
        (parent == pattern or regex.match(parent)) and not any(map(is_hidden, parts[depth + 1 :]))
        for depth, parent in enumerate(accumulate(parts, "{}/{}".format))
    )


def _find_paths(value: Any) -> Iterator[str | _ReaderPath]:
    """Yield the path arguments of known readers, and any other path-like value reachable from `value`."""
    pending, visited = [value], {}
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited[id(value)] = value  # The reference keeps its id from being reused.
        if isinstance(value, _ReaderPath):
            yield value
        elif isinstance(value, os.PathLike) or (isinstance(value, str) and re.search(r"\w[/\\]|/\w", value)):
            yield os.fsdecode(value)
        else:
            pending += _get_children(value)


def _get_children(value: Any) -> Iterable[Any]:
    """Return the objects inside `value` that may contain paths.

    Other libraries' types are recognized by their attributes, so that none has to be imported.
    """
    match value:
        case list() | tuple() | set():
            return value
        case Mapping():
            return value.values()
        case DerivedSource():
            return [value.base]
        case Source():
            return [*map(_ReaderPath, getattr(value, "urls", ())), *vars(value).values()]
        case Task() if getattr(value.func, "__name__", None) in ("read_parquet", "read_table"):
            return [*map(_ReaderPath, get_urls(value.args[:1]) or ()), value.args, value.kwargs]
        case Task():
            return [value.func, value.args, value.kwargs]
        case DataNode():
            return [value.value]
        case partial():
            return [value.func, value.args, value.keywords]
        case FunctionType():
            with suppress(ValueError):  # A closure cell is empty.
                return [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
    value_type = type(value)
    if hasattr(value_type, "operand"):  # A Dask expression.
        return [*map(_ReaderPath, get_urls(get_path_argument(value)) or ()), *value.operands]
    if hasattr(value_type, "get_fragments"):  # An Arrow dataset.
        return _find_arrow_paths(value)
    if hasattr(value_type, "collect_batches"):  # A Polars lazy frame.
        return map(_ReaderPath, _find_polars_paths(value))
    if hasattr(value_type, "sql_query"):  # A DuckDB relation.
        return [_ReaderPath(path) for path in re.findall(r"'([^']*\.parquet)'", value.sql_query())]
    if hasattr(value_type, "__dask_graph__"):
        return [value.expr if hasattr(value_type, "divisions") else value.__dask_graph__()]
    return [getattr(value, field.name) for field in fields(value)] if is_dataclass(value_type) else ()


def _find_arrow_paths(dataset: Any) -> list[Any]:
    """Return an Arrow dataset's files, and the directory that it was opened from.

    Arrow does not record that directory. It is assumed to be their common parent, if that has nothing else.
    """
    paths = getattr(dataset, "files", [])
    if len(paths) < 2 or not (root := _get_common_directory(paths)):
        return [*map(_ReaderPath, paths), *getattr(dataset, "children", ())]
    names = {path.removeprefix(f"{root}/").partition("/")[0] for path in paths}
    entries = dataset.filesystem.get_file_info(FileSelector(root))
    is_root = all(entry.base_name in names or is_hidden(entry.base_name) for entry in entries)
    return [_ReaderPath(root), *paths] if is_root else paths


def _get_common_directory(paths: Sequence[str]) -> str:
    with suppress(ValueError):  # Absolute and relative paths are mixed.
        return posixpath.commonpath(map(posixpath.dirname, paths))
    return ""


def _find_polars_paths(frame: Any) -> list[str]:
    """Return the Parquet paths of a Polars lazy frame.

    `explain` shows only the first file of each scan. The serialized plan has every path as it was given.
    """
    paths = re.findall(r"Parquet SCAN \[(.+?)[,\]]", frame.explain(optimized=False))
    if paths:
        with suppress(Exception):  # The plan's Python functions may not be picklable.
            plan = frame.serialize()
            for match in _POLARS_PATH.finditer(plan):
                # The length is in the low five bits of a fixstr header, or in the next one or two bytes.
                length = match[1][0] % 32 if match[1] else int.from_bytes(match[2] or match[3])
                paths.append(plan[match.end() : match.end() + length].decode())
    return paths

"""The names of the files in a directory of predictions, and the state that a listing of them implies.

A run is one call of `write_predictions`. Each file name contains the id of the run that wrote it, and is
never reused. `dasktree.inference.output_directory` describes the commit protocol that uses these files.
"""

import re
import uuid
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dasktree.inference.batch_predictor import PREDICTION_COLUMN


class RunId(NamedTuple):
    """Identifies a run. Its `version` exceeds that of every existing file, so a later run's id is greater."""

    version: int
    token: str
    """Random, to distinguish runs that start at the same time."""

    def __str__(self) -> str:
        return f"v{self.version}-{self.token}"


UNVERSIONED = RunId(0, "")
"""The run of files that dasktree 0.2 wrote, whose names contain no id."""


class FileKind(Enum):
    """A file's role. The value is its name template. Readers skip names that start with an underscore."""

    PART = "part.{index}-of-{count}.{run}.parquet"
    """A final output file, one for each partition."""
    STAGED = "_{run}.{attempt}.partial"
    """A worker's output, which the commit renames or copies to a part."""
    LEASE = "_{run}.lease"
    """Exists while the run may write."""
    OUTCOME = "_{run}.outcome"
    """Is created exclusively, either by the run in order to succeed, or by a later run to abort it."""
    MARKER = "UNFINISHED.{run}.parquet"
    """Has a Parquet name but other content, so that every reader fails while it exists."""


_FIELD_PATTERNS = {
    "run": r"v(?P<version>\d+)-(?P<token>[0-9a-f]{12})",
    "index": r"\d+",
    "count": r"(?P<count>\d+)",
    "attempt": r"[0-9a-f]+",
}
_NAME_PATTERNS = [
    (kind, re.compile(kind.value.replace(".", r"\.").format(**_FIELD_PATTERNS))) for kind in FileKind
]
_NAME_PATTERNS += [  # The names that dasktree 0.2 wrote.
    (FileKind.PART, re.compile(r"part\.\d+\.parquet")),
    (FileKind.STAGED, re.compile(r"_[0-9a-f]{32}\.\d+\.partial")),
    (FileKind.MARKER, re.compile(r"UNFINISHED\.parquet")),
]


class OutputFile(NamedTuple):
    """An entry of a directory listing, with the fields of its name parsed."""

    name: str
    size: int
    kind: FileKind | None
    """None if the name is not one that a run writes."""
    run: RunId = UNVERSIONED
    part_count: int = 0
    """For a part, the number of parts in its run's complete output."""


def parse_file_name(name: str, size: int) -> OutputFile:
    for kind, pattern in _NAME_PATTERNS:
        if match := pattern.fullmatch(name):
            fields = match.groupdict()
            run = RunId(int(fields["version"]), fields["token"]) if fields else UNVERSIONED
            return OutputFile(name, size, kind, run, int(fields.get("count", 0)))
    return OutputFile(name, size, None)


def create_run_id(files: Iterable[OutputFile]) -> RunId:
    """Return an id that is greater than those of all `files`."""
    return RunId(max((file.run.version for file in files), default=0) + 1, uuid.uuid4().hex[:12])


def get_runs(files: Iterable[OutputFile], kind: FileKind) -> set[RunId]:
    """Return the runs that have a file of this kind."""
    return {file.run for file in files if file.kind is kind}


def get_finished_runs(files: Collection[OutputFile]) -> set[RunId]:
    """Return the runs that have parts and no marker."""
    return get_runs(files, FileKind.PART) - get_runs(files, FileKind.MARKER)


def get_complete_runs(files: Collection[OutputFile]) -> set[RunId]:
    """Return the runs that have all their parts. On Azure, a part is empty until its copy ends."""
    parts = [file for file in files if file.kind is FileKind.PART and file.size]
    counts = Counter(part.run for part in parts)
    complete = {part.run for part in parts if counts[part.run] == part.part_count}
    return complete | (get_finished_runs(files) & {UNVERSIONED})


def select_current_run(files: Collection[OutputFile]) -> RunId | None:
    """Return the run whose parts must be kept. A finished run is incomplete if a user has deleted a part."""
    return max(get_complete_runs(files) or get_finished_runs(files), default=None)


def is_unversioned_prediction_file(filesystem: Any, path: str) -> bool:
    """Return whether dasktree 0.2 wrote this file, whose name is also Dask's default for any data.

    That release wrote with Arrow, without pandas metadata, with the result columns last, and without the
    dictionary encoding that Arrow applies to floats by default.
    """
    with filesystem.open(path) as file, suppress(pa.ArrowInvalid):
        footer = pq.read_metadata(file)
        schema = footer.schema.to_arrow_schema()
        if (
            PREDICTION_COLUMN not in schema.names
            or schema.metadata
            or not footer.created_by.startswith("parquet-cpp")
        ):
            return False
        later_columns = schema.names[schema.names.index(PREDICTION_COLUMN) + 1 :]
        float_columns = {field.name for field in schema if pa.types.is_floating(field.type)}
        chunks = map(footer.row_group(0).column, range(footer.num_columns)) if footer.num_row_groups else ()
        return all(name.startswith("probability_") or name == "score" for name in later_columns) and not any(
            chunk.has_dictionary_page and chunk.path_in_schema in float_columns for chunk in chunks
        )
    return False

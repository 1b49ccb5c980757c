"""Tests of Iceberg's metadata files, delete files, and schema and partition evolution."""

import datetime
import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.types import DoubleType, LongType

from tests.helpers.table_writers import IcebergWriter, read_columns, read_ids, serialize_vector


@pytest.fixture
def create_table(tmp_path):
    return lambda **columns: IcebergWriter(tmp_path / "table", tmp_path, pa.table(columns))


def list_data_paths(writer):
    return [task.file.file_path for task in writer.table.scan().plan_files()]


def test_position_deletes_apply_only_to_the_referenced_files(create_table, backend):
    writer = create_table(id=range(10))
    writer.append(pa.table({"id": range(10, 20)}))
    newer, older = list_data_paths(writer)
    writer.commit_position_deletes({older: [0, 3], newer: [9]})
    writer.commit_position_deletes({older: [3, 4]})
    expected = sorted(set(range(20)) - {0, 3, 4, 19})
    assert read_ids(writer.url) == expected == sorted(writer.read()["id"].to_pylist())


def test_deletion_vectors_apply_only_to_the_referenced_files(create_table):
    writer = create_table(id=range(10))
    writer.append(pa.table({"id": range(10, 20)}))
    content, blobs = b"PFA1", []
    for path, positions in zip(list_data_paths(writer), ([9], [0, 3]), strict=True):
        vector = serialize_vector(positions)
        blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        blobs += [
            blob
            | {"offset": len(content), "length": len(vector), "properties": {"referenced-data-file": path}}
        ]
        content += vector
    footer, path = json.dumps({"blobs": blobs}).encode(), Path(writer.url, "data", "deletes.puffin")
    path.write_bytes(content + b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1")
    writer.commit_delete_file(str(path), DataFileContent.POSITION_DELETES, FileFormat.PUFFIN)
    assert (
        read_ids(writer.url) == sorted(set(range(20)) - {0, 3, 19}) == sorted(writer.read()["id"].to_pylist())
    )


@pytest.mark.parametrize(
    ("content", "file_format", "message"),
    [
        (DataFileContent.EQUALITY_DELETES, FileFormat.PARQUET, "equality deletes"),
        (DataFileContent.POSITION_DELETES, FileFormat.ORC, "ORC files are not supported"),
    ],
)
def test_unsupported_delete_files_are_rejected_by_name(create_table, content, file_format, message):
    writer = create_table(id=range(10))
    pq.write_table(pa.table({"id": [3]}), path := f"{writer.url}/data/deletes")
    writer.commit_delete_file(path, content, file_format)
    with pytest.raises(ValueError, match=f"Iceberg table.*{message}"):
        read_ids(writer.url)


def test_schema_evolution_follows_field_ids(create_table):
    point = pa.array([{"x": 1, "y": 2}, None])
    labels = pa.array([[("k", {"v": 1})], []], pa.map_(pa.string(), pa.struct({"v": pa.int64()})))
    writer = create_table(
        id=pa.array([0, 1], pa.int32()),
        a=[10, 11],
        b=np.float32([0.1, 0.5]),
        c=["old"] * 2,
        point=point,
        labels=labels,
    )
    first_version = writer.version
    with writer.table.update_schema() as update:
        update.rename_column("a", "renamed").delete_column("c").rename_column("point.x", "z")
        update.update_column("id", LongType()).update_column("b", DoubleType())
    writer.table.update_schema().add_column("c", LongType()).add_column("a", LongType()).commit()
    writer.table.append(pa.table({"id": [2**40], "renamed": [12], "b": [0.1], "c": [7], "a": [99]}))
    # pyiceberg reads a null map as an empty one.
    expected = writer.read().sort_by("id").to_pydict() | {"labels": [*labels.to_pylist(), None]}
    assert (expected["c"], expected["point"][0]) == ([None, None, 7], {"z": 1, "y": 2})
    assert read_columns(writer.url, list(expected)) == expected
    assert read_ids(writer.url, filters="renamed <= 11 AND b > 0.1 AND id >= 0") == [0, 1]
    assert read_columns(writer.url, ["a", "c"], version=first_version) == {"a": [10, 11], "c": ["old", "old"]}


def test_imported_files_follow_the_name_mapping(create_table, tmp_path):
    writer = create_table(id=[0], a=[10])
    pq.write_table(pa.table({"a": [11], "id": [1]}), path := tmp_path / "imported.parquet")
    writer.table.add_files([str(path)])
    writer.table.update_schema().rename_column("a", "b").commit()
    assert read_columns(f"{writer.url}/data", ["id", "b"]) == {"id": [0, 1], "b": [10, 11]}


def test_added_column_has_its_initial_default(create_table, tmp_path):
    writer = create_table(id=[0])
    document = json.loads(Path(writer.table.metadata_location).read_text())
    column = {"id": 2, "name": "day", "type": "date", "required": False, "initial-default": "2024-02-29"}
    document["schemas"][-1]["fields"].append(column)
    (path := tmp_path / "v3.metadata.json").write_text(
        json.dumps(document | {"format-version": 3, "next-row-id": 1})
    )
    assert read_columns(path, ["id", "day"]) == {"id": [0], "day": [datetime.date(2024, 2, 29)]}


def test_filters_skip_files_by_their_bounds_after_the_partitioning_changed(create_table):
    days = [datetime.datetime(2024, 1, day) for day in (1, 2, 3)]
    writer = create_table(id=[0], time=days[:1], city=["a"])
    writer.table.update_spec().add_identity("city").commit()
    writer.append(pa.table({"id": [1], "time": days[1:2], "city": ["b"]}))
    writer.append(pa.table({"id": [2], "time": days[2:], "city": ["a"]}))
    assert read_ids(writer.url, filters="city = 'a'") == [0, 2]
    Path(list_data_paths(writer)[-1]).write_bytes(b"damaged")
    assert read_ids(writer.url, filters="time >= DATE '2024-01-02'") == [1, 2]
    assert read_ids(writer.url, filters="city > 'a'") == [1]


def test_uncommitted_metadata_is_not_read_silently(create_table, caplog):
    caplog.set_level("WARNING")  # A running cluster raises the level of the root's handlers.
    writer = create_table(id=[0])
    writer.append(pa.table({"id": [1]}))
    current_path = Path(writer.table.metadata_location)
    assert read_ids(current_path) == read_ids(writer.table) == [0, 1]
    assert not caplog.records
    assert read_ids(writer.url) == [0, 1]
    assert current_path.name in caplog.text
    concurrent_commit = shutil.copy(
        current_path, current_path.with_name(f"{current_path.name[:5]}-{uuid.UUID(int=0)}.metadata.json")
    )
    with pytest.raises(
        ValueError, match=f"{concurrent_commit.name} and {current_path.name}.*concurrent commits"
    ):
        read_ids(writer.url)
    assert read_ids(writer.url, version=writer.version) == [0, 1]
    (hint := current_path.with_name("version-hint.text")).write_text(current_path.name)
    assert read_ids(writer.url) == [0, 1]
    writer.delete("id = 0")
    with pytest.raises(ValueError, match=r"version-hint\.text.*is later"):
        read_ids(writer.url)
    hint.unlink()
    assert read_ids(writer.url) == [1]


def test_hadoop_table_ignores_a_stale_version_hint(create_table):
    writer = create_table(id=[0, 1])
    writer.delete("id = 0")
    for number, path in enumerate(sorted(Path(writer.url, "metadata").glob("*.json")), 8):
        path.rename(path.with_name(f"v{number}.metadata.json"))
    Path(writer.url, "metadata", "version-hint.text").write_text("9")
    assert read_ids(writer.url) == [1]


def test_dropped_table_in_the_same_directory_is_not_read(create_table):
    create_table(id=[0]).append(pa.table({"id": [1]}))
    writer = create_table(id=[2])
    with pytest.raises(ValueError, match="a table that was created later"):
        read_ids(writer.url)
    assert read_ids(writer.table) == [2]


def test_current_snapshot_follows_rollbacks_and_ignores_branches(create_table):
    writer = create_table(id=[0])
    first_version = writer.version
    writer.append(pa.table({"id": [1]}))
    writer.table.manage_snapshots().create_branch(writer.version, "audit").commit()
    writer.table.manage_snapshots().rollback_to_snapshot(first_version).commit()
    writer.table.append(pa.table({"id": [2]}), branch="audit")
    assert read_ids(writer.url) == [0]

"""Helpers that write Delta Lake and Iceberg tables with those formats' libraries, and read them back."""

import os
import uuid
import zlib

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from dasktree import DecisionTreeRegressor
from tests.helpers.datasets import FEATURES, make_loans

_DELETION_VECTOR_MAGIC_NUMBER = 1681511377


def create_rows(row_count, first_id=0):
    """Return an Arrow table of loans, with consecutive values of `id` and a `month` from 1 to 3."""
    frame = make_loans(row_count, seed=first_id)[[*FEATURES, "late"]].astype({"opened": "M8[us]"})
    frame = frame.assign(id=range(first_id, first_id + row_count), month=lambda rows: rows.id % 3 + 1)
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def read_columns(data, columns, **options):
    """Return `columns` of the rows that dasktree reads from `data`, in the order of the first column."""
    model = DecisionTreeRegressor().fit(pa.table({columns[0]: [0]}), [0.0])
    frame = model.predict_frame(data, keep=columns, **options).compute()
    return pa.Table.from_pandas(frame[columns], preserve_index=False).sort_by(columns[0]).to_pydict()


def read_ids(data, **options):
    return read_columns(data, ["id"], **options)["id"]


def serialize_vector(positions):
    """Return a deletion vector as both formats store it: length, magic number, bitmap and checksum."""
    content = _DELETION_VECTOR_MAGIC_NUMBER.to_bytes(4, "little") + BitMap64(positions).serialize()
    return len(content).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)


class DeltaWriter:
    """Creates and edits a Delta Lake table. It has the same interface as `IcebergWriter`."""

    def __init__(self, url, catalog_directory, rows, partition_by=None, **configuration):
        self.url = str(url)
        self._options = {"AWS_ALLOW_HTTP": "true", "AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
        self._write(rows, partition_by=partition_by, configuration=configuration)

    @property
    def table(self):
        return deltalake.DeltaTable(self.url, storage_options=self._options)

    @property
    def version(self):
        return self.table.version()

    def _write(self, rows, **options):
        deltalake.write_deltalake(self.url, rows, storage_options=self._options, **options)

    def append(self, rows):
        self._write(rows, mode="append", schema_mode="merge")

    def delete(self, condition):
        self.table.delete(condition)

    def set_late(self, max_id):
        """Update the column `late` to true in the rows up to `max_id`."""
        self.table.update({"late": "true"}, predicate=f"id <= {max_id}")

    def read(self):
        return pa.table(self.table.scan().read_all())


class IcebergWriter:
    """Creates and edits an Iceberg table, with an SQLite catalog in `catalog_directory`."""

    def __init__(self, url, catalog_directory, rows, partition_by=None, **properties):
        self.url = str(url)
        # The default FileIO would ask AWS for the bucket's region.
        options = {
            "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO",
            "s3.endpoint": os.environ["AWS_ENDPOINT_URL"],
        }
        self.catalog = SqlCatalog(
            "test", uri=f"sqlite:///{catalog_directory}/{uuid.uuid4().hex}.db", **options
        )
        self.catalog.create_namespace("lake")
        self.table = self.catalog.create_table("lake.rows", rows.schema, self.url, properties=properties)
        for name in partition_by or ():
            self.table.update_spec().add_identity(name).commit()
        self.append(rows)

    @property
    def version(self):
        return self.table.current_snapshot().snapshot_id

    def append(self, rows):
        if set(rows.schema.names) - set(self.table.schema().column_names):
            self.table.update_schema().union_by_name(rows.schema).commit()
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def set_late(self, max_id):
        """Update the column `late` to true in the rows up to `max_id`."""
        rows = self.table.scan(f"id <= {max_id}").to_arrow()
        late = pa.repeat(True, len(rows))
        self.table.overwrite(
            rows.set_column(rows.schema.names.index("late"), "late", late), f"id <= {max_id}"
        )

    def read(self):
        return self.table.scan().to_arrow()

    def commit_position_deletes(self, positions_by_path):
        pairs = [(path, position) for path, positions in positions_by_path.items() for position in positions]
        path = f"{self.url}/data/{uuid.uuid4()}-deletes.parquet"
        pq.write_table(pa.table(list(zip(*sorted(pairs), strict=True)), ["file_path", "pos"]), path)
        self.commit_delete_file(path, DataFileContent.POSITION_DELETES)

    def commit_delete_file(self, path, content, file_format=FileFormat.PARQUET):
        """Commit a delete file as Spark and Flink do. pyiceberg deletes only by rewriting data files."""
        table = self.table
        parent, snapshot_id = table.current_snapshot(), table.metadata.new_snapshot_id()
        file = DataFile.from_args(
            content=content,
            file_path=path,
            file_format=file_format,
            partition=Record(),
            record_count=1,
            file_size_in_bytes=os.path.getsize(path),
        )
        manifest, manifest_list = (f"{self.url}/metadata/{uuid.uuid4()}.avro" for _ in range(2))
        output = table.io.new_output(manifest)
        format_version, compression = 2, "null"
        with _DeleteManifestWriter(table.spec(), table.schema(), output, snapshot_id, compression) as writer:
            writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
        sequence_number, output = parent.sequence_number + 1, table.io.new_output(manifest_list)
        with write_manifest_list(
            format_version, output, snapshot_id, parent.snapshot_id, sequence_number, compression
        ) as list_writer:
            list_writer.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
        snapshot = Snapshot(
            snapshot_id=snapshot_id,
            parent_snapshot_id=parent.snapshot_id,
            sequence_number=sequence_number,
            manifest_list=manifest_list,
            summary=Summary(Operation.DELETE),
            schema_id=parent.schema_id,
        )
        reference = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
        self.catalog.commit_table(table, (), (AddSnapshotUpdate(snapshot=snapshot), reference))
        table.refresh()


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

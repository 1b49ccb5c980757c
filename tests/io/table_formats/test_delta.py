"""Tests of Delta Lake's log, checkpoints, deletion vectors and column mapping."""

import base64
import datetime
import json
import shutil
import uuid

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor
from dasktree.dataset.backends import LocalBackend
from dasktree.dataset.dataset import get_binned_data
from dasktree.dataset.inputs import make_file_options, open_data
from dasktree.io.batches import get_column
from tests.helpers.assertions import assert_same_model
from tests.helpers.table_writers import DeltaWriter, create_rows, read_columns, read_ids, serialize_vector


def write_commit(root, *actions):
    """Append a commit to the log, for features that Spark writes and deltalake only reads."""
    (log := root / "_delta_log").mkdir(exist_ok=True)
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text("\n".join(map(json.dumps, actions)))


def make_protocol_action(*features):
    lists = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **lists}}


def make_metadata_action(types, field_metadata=None, configuration=None):
    fields = [
        {"name": name, "type": type_name, "nullable": True, "metadata": (field_metadata or {}).get(name, {})}
        for name, type_name in types.items()
    ]
    metadata = {"id": str(uuid.UUID(int=1)), "format": {"provider": "parquet", "options": {}}}
    metadata |= {"schemaString": json.dumps({"type": "struct", "fields": fields}), "partitionColumns": []}
    return {"metaData": metadata | {"configuration": configuration or {}}}


def add_file(root, name, table, **options):
    """Write `table` as a data file, and return its "add" action."""
    pq.write_table(table, root / name, **options)
    file = {
        "path": name,
        "size": (root / name).stat().st_size,
        "stats": json.dumps({"numRecords": len(table)}),
    }
    return {"add": file | {"partitionValues": {}, "modificationTime": 0, "dataChange": True}}


def add_deletion_vector(root, action, positions, storage_type="u"):
    """Return `action` with a deletion vector that is inline ("i"), by UUID ("u") or by path ("p")."""
    vector, identifier = serialize_vector(positions), uuid.uuid4()
    descriptor = {"storageType": storage_type, "sizeInBytes": len(vector) - 8, "cardinality": len(positions)}
    if storage_type == "i":
        descriptor["pathOrInlineDv"] = base64.z85encode(vector[4:-4] + bytes(-len(vector) % 4)).decode()
    else:
        (path := root / "ab" / f"deletion_vector_{identifier}.bin").parent.mkdir(exist_ok=True)
        path.write_bytes((preceding_bytes := b"\x01" + serialize_vector([0])) + vector)
        location = (
            path.as_uri() if storage_type == "p" else "ab" + base64.z85encode(identifier.bytes).decode()
        )
        descriptor |= {"pathOrInlineDv": location, "offset": len(preceding_bytes)}
    return {"add": action["add"] | {"deletionVector": descriptor}}


def test_delta_table_excludes_removed_files(tmp_path):
    old, new = (pa.table({"x": np.arange(100.0), "y": np.full(100, value)}) for value in (1.0, 5.0))
    protocol = {"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}
    metadata = make_metadata_action({"x": "double", "y": "double"})
    write_commit(tmp_path, protocol, metadata, add_file(tmp_path, "part-0.parquet", old))
    removal = {"remove": {"path": "part-0.parquet", "deletionTimestamp": 1, "dataChange": True}}
    write_commit(tmp_path, removal, add_file(tmp_path, "part-1.parquet", new))
    with Dataset(tmp_path, "y") as data:
        assert data.n_rows == len(new)
        assert set(DecisionTreeRegressor().fit(data).predict(new)) == {5.0}


def test_tables_written_by_databricks_are_read(shared, backend):
    assert read_columns(shared / "data/delta/table-with-dv-small", ["value"]) == {"value": list(range(1, 9))}
    path, target = shared / "data/delta/table_with_column_mapping", "Company Very Short"
    rows = pa.table(deltalake.DeltaTable(path).scan().read_all())
    assert_same_model(
        model := DecisionTreeClassifier().fit(path, target), DecisionTreeClassifier().fit(rows, target)
    )
    kept = model.predict_frame(path, keep="Super Name", filters=[(target, "=", "BME")]).compute()
    expected = [row["Super Name"] for row in rows.to_pylist() if row[target] == "BME"]
    assert kept["Super Name"].tolist() == expected != []


@pytest.mark.slow
@pytest.mark.parametrize("storage_type", ["u", "p", "i"])
def test_deletion_vector_applies_across_row_groups_and_partitions(tmp_path, storage_type):
    rng, ids = np.random.default_rng(0), np.arange(400_000)
    table = pa.table({"id": ids, "y": rng.random(len(ids))})
    deleted_ids = np.union1d(rng.choice(ids, 5000), np.arange(90_000, 210_000))
    action = add_file(tmp_path, "a.parquet", table, row_group_size=50_000)
    metadata = make_metadata_action({"id": "long", "y": "double"})
    write_commit(
        tmp_path,
        make_protocol_action("deletionVectors"),
        metadata,
        add_deletion_vector(tmp_path, action, deleted_ids, storage_type),
    )
    live_ids = np.setdiff1d(ids, deleted_ids)
    assert read_ids(tmp_path) == live_ids.tolist()
    assert read_ids(tmp_path, filters="id >= 360000") == live_ids[live_ids >= 360_000].tolist()
    tree = DecisionTreeRegressor(max_depth=3).fit(table.take(live_ids), "y")
    assert_same_model(DecisionTreeRegressor(max_depth=3).fit(tmp_path, "y"), tree)


def test_deletion_vector_and_column_mapping_apply_to_ranges_of_one_row_group(tmp_path):
    rng, ids = np.random.default_rng(0), np.arange(400_000)
    deleted_ids = np.unique(rng.choice(ids, 5000))
    action = add_file(tmp_path, "a.parquet", pa.table({"col-1": ids, "col-2": rng.random(len(ids))}))
    field_metadata = {
        name: {"delta.columnMapping.id": index, "delta.columnMapping.physicalName": f"col-{index}"}
        for index, name in enumerate(["id", "y"], 1)
    }
    configuration = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "2"}
    write_commit(
        tmp_path,
        make_protocol_action("deletionVectors", "columnMapping"),
        make_metadata_action({"id": "long", "y": "double"}, field_metadata, configuration),
        add_deletion_vector(tmp_path, action, deleted_ids),
    )
    backend = LocalBackend(4)
    partitions = backend.compute(*open_data(tmp_path, make_file_options()).build_partitions(["id"], backend))
    assert partitions[-1].fragments[0].row_range.start > 0
    chunks = [get_column(batch, "id") for part in partitions for _, batch in part.iter_batches(["id"])]
    np.testing.assert_array_equal(pa.concat_arrays(chunks), np.setdiff1d(ids, deleted_ids))


def test_damaged_deletion_vector_is_an_error(tmp_path):
    action = add_deletion_vector(
        tmp_path, add_file(tmp_path, "a.parquet", pa.table({"id": range(9)})), [1, 2]
    )
    write_commit(
        tmp_path, make_protocol_action("deletionVectors"), make_metadata_action({"id": "long"}), action
    )
    (path,) = tmp_path.rglob("*.bin")
    path.write_bytes(path.read_bytes()[:-6] + b"\x03\x00" + path.read_bytes()[-4:])
    with pytest.raises(ValueError, match=rf"{path.name} is damaged"):
        read_ids(tmp_path)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_follows_renames(tmp_path, mode):
    nested = {"point": [{"x": 1, "tags": ["a"]}, None, {"x": 3, "tags": None}]}
    rows = pa.table({"id": [0, 1, 2], "a": [10, 11, 12], "b": [20, 21, 22], "month": [1, 2, 1]} | nested)
    writer = DeltaWriter(tmp_path, tmp_path, rows, ["month"], **{"delta.columnMapping.mode": mode})
    assert read_columns(tmp_path, rows.column_names) == rows.to_pydict()
    actions = map(json.loads, (tmp_path / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    metadata = next(action["metaData"] for action in actions if "metaData" in action)
    schema = json.loads(metadata["schemaString"])
    for field in schema["fields"]:
        field["name"] = {"a": "b", "b": "a", "month": "period"}.get(field["name"], field["name"])
    write_commit(
        tmp_path,
        {"metaData": metadata | {"schemaString": json.dumps(schema), "partitionColumns": ["period"]}},
    )
    expected = {"id": [0, 2], "a": [20, 22], "b": [10, 12], "period": [1, 1]}
    assert read_columns(writer.url, list(expected), filters="a >= 20 AND period = 1") == expected


def test_columns_are_read_in_the_types_and_case_of_the_schema(tmp_path):
    times = [datetime.datetime(2024, 1, 1, 12), datetime.datetime(9999, 1, 1)]
    stored = pa.table({"ID": pa.array([0, 1], pa.int32()), "x": np.float32([0.1, 0.5]), "time": times})
    action = add_file(tmp_path, "a.parquet", stored, use_deprecated_int96_timestamps=True, store_schema=False)
    metadata = make_metadata_action({"id": "long", "x": "double", "time": "timestamp"})
    wide = pa.table({"id": [2**40], "x": [0.1]})
    write_commit(
        tmp_path,
        make_protocol_action("typeWidening"),
        metadata,
        action,
        add_file(tmp_path, "b.parquet", wide),
    )
    assert read_columns(tmp_path, ["id", "x", "time"]) == {
        "id": [0, 1, 2**40],
        "x": [float(np.float32(0.1)), 0.5, 0.1],
        "time": [*(time.replace(tzinfo=datetime.UTC) for time in times), None],
    }
    assert read_ids(tmp_path, filters="x > 0.1") == [0, 1]


@pytest.mark.parametrize("feature", ["futureFeature", "catalogManaged"])
def test_unknown_reader_feature_error_names_the_feature(tmp_path, feature):
    action = add_file(tmp_path, "a.parquet", pa.table({"id": [1]}))
    write_commit(tmp_path, make_protocol_action(feature), make_metadata_action({"id": "long"}), action)
    with pytest.raises(
        ValueError, match=rf"(?si)Delta Lake table.*{feature[:6]}.?{feature[6:]}|catalog.managed"
    ):
        read_ids(tmp_path)


def test_checkpoints_change_neither_the_rows_nor_their_order(tmp_path):
    writer = DeltaWriter(tmp_path, tmp_path, create_rows(30), ["month"])
    for first_id in (30, 60, 90):
        writer.append(create_rows(30, first_id))
    expected = get_binned_data(Dataset(tmp_path, "late")).compute_fingerprint()
    writer.table.create_checkpoint()
    writer.delete("id < 10")
    log = tmp_path / "_delta_log"
    (log / f"{4:020}.checkpoint.{1:010}.{2:010}.parquet").write_bytes(b"one of two parts")
    (log / f"{1:020}.json").unlink()
    assert get_binned_data(Dataset(tmp_path, "late", version=3)).compute_fingerprint() == expected
    assert read_ids(tmp_path) == list(range(10, 120))
    with pytest.raises(ValueError, match="lacks commit 1"):
        read_ids(tmp_path, version=2)
    (log / f"{4:020}.json").write_text('{"add": ')
    with pytest.raises(ValueError, match="Cannot read the Delta Lake table"):
        read_ids(tmp_path)


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_v2_checkpoint_is_read_with_its_sidecars(tmp_path, suffix):
    action = add_file(tmp_path, "a.parquet", pa.table({"id": [1, 2]}))
    write_commit(tmp_path, make_protocol_action("v2Checkpoint"), make_metadata_action({"id": "long"}), action)
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    (original_checkpoint,) = (log := tmp_path / "_delta_log").glob("*.checkpoint*")
    table = pq.read_table(original_checkpoint)
    shutil.rmtree(log)
    (sidecar := log / "_sidecars" / "a.parquet").parent.mkdir(parents=True)
    pq.write_table(table.filter(pc.field("add").is_valid()).select(["add", "remove"]), sidecar)
    actions = [
        {"checkpointMetadata": {"version": 0}},
        make_protocol_action("v2Checkpoint"),
        make_metadata_action({"id": "long"}),
    ]
    actions += [
        {"sidecar": {"path": sidecar.name, "sizeInBytes": sidecar.stat().st_size, "modificationTime": 0}}
    ]
    checkpoint = log / f"{0:020}.checkpoint.{uuid.UUID(int=2)}.{suffix}"
    if suffix == "json":
        checkpoint.write_text("\n".join(map(json.dumps, actions)))
    else:
        pq.write_table(pa.Table.from_pylist(actions, table.schema), checkpoint)
    (log / f"{1:020}.json").write_text(json.dumps(add_file(tmp_path, "b.parquet", pa.table({"id": [3]}))))
    assert read_ids(tmp_path) == [1, 2, 3]


def test_shallow_clone_reads_the_files_of_its_origin(tmp_path):
    action = add_file(tmp_path, "a b.parquet", pa.table({"id": [1, 2]}))
    action["add"]["path"] = (tmp_path / "a b.parquet").as_uri()
    (clone := tmp_path / "clone").mkdir()
    write_commit(clone, make_protocol_action(), make_metadata_action({"id": "long"}), action)
    assert read_ids(clone) == [1, 2]

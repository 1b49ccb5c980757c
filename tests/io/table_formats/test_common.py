"""Tests of the behavior that Delta Lake and Iceberg tables share."""

import datetime
import decimal
import shutil
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from sklearn.base import clone

import dasktree
from dasktree import Checkpoint, Dataset, DecisionTreeClassifier, GradientBoostingClassifier
from dasktree.engine.local_executor import LocalExecutor
from tests.helpers.assertions import assert_same_model
from tests.helpers.cli_runner import run_cli
from tests.helpers.clusters import start_cluster
from tests.helpers.datasets import make_small_estimator, write_parquet_files
from tests.helpers.fault_injection import inject_before_passes
from tests.helpers.s3_proxy import DENY, start_proxy
from tests.helpers.table_writers import DeltaWriter, IcebergWriter, create_rows, read_columns, read_ids

LIVE_IDS = [index for index in range(1000) if not 200 <= index < 300]


@pytest.fixture(params=[DeltaWriter, IcebergWriter], ids=["delta", "iceberg"])
def create_table(request, tmp_path):
    def create_writer(rows, partition_by=None, url=tmp_path / "lake" / "my table"):
        return request.param(url, tmp_path, rows, partition_by)

    return create_writer


def edit_table(writer):
    """Append, delete and update rows in a table of 600 rows, so that the rows with LIVE_IDS remain."""
    writer.append(create_rows(400, 600))
    writer.delete("id >= 200 AND id < 300")
    writer.set_late(50)
    return writer


def fit_tree(data, **options):
    with Dataset(data, "late", **options) as dataset:
        return make_small_estimator(DecisionTreeClassifier).fit(dataset)


def list_data_files(writer):
    return sorted(path for path in Path(writer.url).rglob("*.parquet"))


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["local", pytest.param("s3", marks=pytest.mark.long)])
def test_table_gives_the_model_of_its_live_rows(create_table, storage, backend, request):
    location = (
        {"url": f"{request.getfixturevalue('bucket')}/{request.node.callspec.id}"} if storage == "s3" else {}
    )
    writer = edit_table(create_table(create_rows(600), ["month"], **location))
    rows = writer.read()
    assert sorted(rows["id"].to_pylist()) == LIVE_IDS
    assert_same_model(model := fit_tree(writer.url), fit_tree(rows))
    assert_same_model(fit_tree(writer.table), model)
    assert model.score(writer.url) == model.score(rows)


def test_version_selects_a_snapshot(create_table):
    writer = create_table(rows := create_rows(600))
    first_version, loaded_table = writer.version, writer.table
    assert read_ids(edit_table(writer).url) == LIVE_IDS
    assert (
        read_ids(writer.url, version=first_version)
        == read_ids(writer.table, version=first_version)
        == list(range(600))
    )
    assert read_ids(loaded_table, version=writer.version) == LIVE_IDS
    assert_same_model(fit_tree(writer.url, version=first_version), fit_tree(rows))
    for version in (99, -1):
        with pytest.raises(ValueError, match=rf"no version {version} of the .* table at .*{writer.version}"):
            Dataset(writer.url, "late", version=version)


def test_version_needs_a_table(tmp_path):
    frame = create_rows(10).to_pandas()
    for data in (frame, write_parquet_files(frame, tmp_path, 1)):
        with pytest.raises(ValueError, match="version=0 needs a Delta Lake or Iceberg table"):
            Dataset(data, "late", version=0)
    for version in ("3", 1.5, True):
        with pytest.raises(TypeError, match="version must be an integer"):
            Dataset(tmp_path, "late", version=version)


def test_later_commits_do_not_affect_views_or_lazy_predictions(create_table):
    writer = create_table(rows := create_rows(600))
    data = Dataset(writer.url, "late", drop="id")
    model = make_small_estimator(DecisionTreeClassifier).fit(data)
    lazy_predictions = model.predict_frame(writer.url, keep="id")
    edit_table(writer)
    assert lazy_predictions.compute().id.tolist() == list(range(600))
    assert model.score(data.where("id >= 250")) == model.score(rows[250:])


@pytest.mark.long
def test_rebuilt_shards_read_the_pinned_snapshot(create_table):
    writer = create_table(create_rows(600), ["month"])
    estimator = make_small_estimator(GradientBoostingClassifier)
    expected = clone(estimator).fit(writer.url, "late")
    with start_cluster([1]) as client, client.as_current(), Dataset(writer.url, "late") as data:
        edit_table(writer)
        client.restart_workers(list(client.nthreads()))
        assert_same_model(clone(estimator).fit(data), expected)


@pytest.mark.slow
def test_fit_resumes_on_the_snapshot_that_it_started_with(create_table, tmp_path):
    writer = create_table(create_rows(600), ["month"])
    estimator = make_small_estimator(
        GradientBoostingClassifier, subsample=0.7, n_estimators=6, random_state=0
    )
    if isinstance(writer, IcebergWriter):  # Iceberg can change the schema without a new snapshot.
        writer.table.update_schema().rename_column("noise", "signal").commit()
    expected, first_version = clone(estimator).fit(writer.url, "late"), writer.version

    def raise_interrupt(executor):
        raise KeyboardInterrupt

    with inject_before_passes({14: raise_interrupt}, LocalExecutor), pytest.raises(KeyboardInterrupt):
        clone(estimator).fit(writer.url, "late", checkpoint=Checkpoint(tmp_path / "saved.json", 0))
    assert 0 < dasktree.load(tmp_path / "saved.json").model_.n_rounds < 6
    writer.delete("id < 300")
    writer.append(create_rows(100, 600).append_column("added", pa.repeat(1, 100)))
    for data in (writer.url, Dataset(writer.url, "late")):
        checkpoint = shutil.copy(tmp_path / "saved.json", tmp_path / "checkpoint.json")
        assert_same_model(clone(estimator).fit(data, "late", checkpoint=checkpoint), expected)
    with pytest.raises(ValueError, match=f"Pass version={first_version} to resume"):
        clone(estimator).fit(Dataset(writer.url, "late", version=writer.version), checkpoint=checkpoint)
    with pytest.warns(UserWarning, match=f"completed fit on version {first_version} of the table"):
        assert_same_model(clone(estimator).fit(writer.url, "late", checkpoint=checkpoint), expected)


def test_filters_skip_partitions(create_table):
    writer = create_table(create_rows(600), ["month"])
    assert read_ids(writer.url, filters="month = 7") == []
    for path in list_data_files(writer):
        if "month=2" in str(path):
            path.write_bytes(b"damaged")
    assert read_ids(writer.url, filters="month % 2 = 1 AND id < 6") == [0, 2, 3, 5]
    with pytest.raises(ValueError, match=r"Cannot read .*month=2"):
        read_ids(writer.url)


def test_partition_values_have_the_types_of_the_schema(create_table):
    values = {
        "id": [0, 1, 2, 3],
        "text": ["007", "a/b é%20+=", None, "1E5"],
        "day": [datetime.date(2024, 2, 29), None, datetime.date(1969, 1, 1), datetime.date(2024, 3, 1)],
        "time": [datetime.datetime(2024, 1, 1, 1, 2, 3, 4, datetime.UTC)] * 3 + [None],
        "flag": [True, False, None, True],
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("20.25"), decimal.Decimal("0.01")],
    }
    writer = create_table(pa.table(values), list(values)[1:])
    assert read_columns(writer.url, list(values)) == values
    assert read_ids(writer.url, filters="text IS NULL OR text = '007'") == [0, 2]


def test_added_column_is_null_in_older_files(create_table):
    writer = create_table(pa.table({"id": [0, 1]}))
    writer.append(pa.table({"id": [2], "added": ["a"], "number": [5]}))
    expected = {"id": [0, 1, 2], "added": [None, None, "a"], "number": [None, None, 5]}
    assert read_columns(writer.url, list(expected)) == expected
    assert read_ids(writer.url, filters="number IS NULL") == [0, 1]
    assert read_ids(writer.url, filters="number > 1") == [2]
    assert Dataset(writer.url, "number", columns="added").n_rows == 1


@pytest.mark.slow
def test_paths_inside_a_table_match_only_live_files(create_table, tmp_path):
    writer = edit_table(create_table(create_rows(600), ["month"]))
    data = Path(writer.url, "data" if isinstance(writer, IcebergWriter) else "")
    (tmp_path / "link").symlink_to(data)
    for path in (data, f"{data}/", f"{data}/*/*.parquet", f"{writer.url}/**/*.parquet", tmp_path / "link"):
        assert read_ids(path) == LIVE_IDS
    (data / "month=1").symlink_to((data / "month=1").rename(tmp_path / "moved"))
    assert read_ids(data / "month=1") == [index for index in LIVE_IDS if index % 3 == 0]
    assert read_ids([data / "month=1", data / "month=2"]) == [index for index in LIVE_IDS if index % 3 < 2]
    with pytest.raises(ValueError, match=r"\.parquet matches no live file of version"):
        read_ids(list_data_files(writer))


def test_tables_among_other_paths_are_rejected(create_table, tmp_path):
    writer = edit_table(create_table(create_rows(600)))
    parquet_directory = write_parquet_files(create_rows(10).to_pandas(), tmp_path / "lake" / "plain", 1)
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.parquet").symlink_to(list_data_files(writer)[0])
    for path in (
        tmp_path / "lake",
        tmp_path / "lake/**/*.parquet",
        [parquet_directory, writer.url],
        tmp_path / "links",
    ):
        with pytest.raises(ValueError, match=r"the (Delta Lake|Iceberg) table at .*my table"):
            Dataset(path, "late")
    assert read_ids(tmp_path / "lake" / "p*" / "*.parquet") == list(range(10))


def test_missing_live_file_is_an_error(create_table):
    writer = create_table(create_rows(600), ["month"])
    (path := list_data_files(writer)[1]).unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        Dataset(f"{writer.url}/**/*.parquet", "late")


def test_table_without_rows_is_an_error(create_table):
    writer = create_table(create_rows(10), ["month"])
    writer.delete("id >= 0")
    with pytest.raises(ValueError, match="no rows in version"):
        Dataset(writer.url, "late")


@pytest.mark.long
def test_storage_options_apply_to_the_log_and_the_data(create_table, bucket, request):
    writer = edit_table(create_table(create_rows(600)))
    url = f"{bucket}/copied-{request.node.callspec.id}"
    fsspec.filesystem("s3").put(writer.url, url, recursive=True)
    shutil.rmtree(writer.url)
    requests = []
    with start_proxy() as proxy:
        proxy.intercept = lambda request: requests.append((request.path, request.headers["Authorization"]))
        options = proxy.storage_options | {"key": "customkey", "secret": "customsecret"}
        assert (
            read_ids(url, storage_options=options)
            == read_ids(f"{url}/**", storage_options=options)
            == LIVE_IDS
        )
        assert all("customkey" in authorization for _, authorization in requests)
        assert {".json", ".parquet"} <= {Path(path).suffix for path, _ in requests}
        proxy.intercept = lambda request: (
            DENY if "_delta_log" in request.path or "metadata" in request.path else None
        )
        with pytest.raises((PermissionError, ValueError), match=r"_delta_log|metadata"):
            Dataset(url, "late", storage_options=options)
    assert read_ids(f"simplecache::{url}") == LIVE_IDS


def test_missing_dependency_error_names_the_extra(create_table, monkeypatch):
    writer = create_table(create_rows(10))
    extra, package = ("delta", "deltalake") if isinstance(writer, DeltaWriter) else ("iceberg", "pyiceberg")
    monkeypatch.delitem(sys.modules, "dasktree.io.table_formats.iceberg", raising=False)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"pip install '.\[{extra}\]'"):
        Dataset(writer.url, "late")


def test_cli_accepts_a_version(create_table, tmp_path, capsysbinary):
    writer, model = create_table(create_rows(600)), tmp_path / "model.json"
    version_arguments = ["--version", writer.version, "--json"]
    edit_table(writer)
    train = ["train", writer.url, "--target", "late", "--model", "tree", "--out", model]
    assert run_cli(capsysbinary, *train, "--json").json["n_rows"] == len(LIVE_IDS)
    for command in (
        train,
        ["describe", writer.url],
        ["evaluate", model, writer.url],
        ["predict", model, writer.url, "--out", tmp_path / "predictions"],
    ):
        assert run_cli(capsysbinary, *command, *version_arguments).json["n_rows"] == 600


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (".hoodie/hoodie.properties", "Hudi is not supported"),
        ("month=1/_committed_42", "_committed_42.*Databricks"),
        ("month=1/_started_42", "_started_42.*Databricks"),
        ("month=1/_spark_metadata/0", "Spark Structured Streaming"),
    ],
)
def test_other_commit_protocols_are_rejected_by_name(tmp_path, marker, message):
    write_parquet_files(create_rows(10).to_pandas(), tmp_path / "table" / "month=1", 2)
    (tmp_path / "table" / marker).parent.mkdir(exist_ok=True)
    (tmp_path / "table" / marker).touch()
    for path in ("", "table", "table/*/*.parquet", "table/month=1"):
        with pytest.raises(ValueError, match=message):
            Dataset(tmp_path / path, "late")


def test_directory_named_metadata_is_not_a_table(tmp_path):
    write_parquet_files(create_rows(10).to_pandas(), tmp_path / "metadata", 1)
    write_parquet_files(create_rows(10, 10).to_pandas(), tmp_path / "data", 1)
    assert read_ids(tmp_path) == list(range(20))
    assert read_ids(tmp_path / "data") == list(range(10, 20))

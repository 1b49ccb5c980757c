"""End-to-end tests of the commands, most of them in a subprocess."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import dasktree
from dasktree import DecisionTreeRegressor, GradientBoostingClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.cli_runner import CLI_COMMAND, get_error_lines, run_cli, run_cli_subprocess
from tests.helpers.clusters import wait_until
from tests.helpers.datasets import FEATURES, make_loans, write_parquet_files


@pytest.fixture(scope="module")
def frame():
    return make_loans(1000).assign(id=range(1000))


@pytest.fixture(scope="module")
def data_directory(frame, tmp_path_factory):
    return write_parquet_files(frame, tmp_path_factory.mktemp("loans"), 3)


@pytest.mark.slow
def test_train_show_and_predict_on_local_workers(frame, data_directory, tmp_path):
    path, out = tmp_path / "model.json", tmp_path / "predictions"
    options = "--target grade --drop id,risk --drop late --weight weight --set n_estimators=3 --workers 2"
    output = run_cli_subprocess(
        "train",
        data_directory,
        *options.split(),
        "--set",
        "class_weight=balanced",
        "--test",
        data_directory,
        "--out",
        path,
    )
    expected = GradientBoostingClassifier(n_estimators=3, class_weight="balanced")
    assert_same_model(dasktree.load(path), expected.fit(frame[FEATURES], frame.grade, frame.weight))
    assert f"accuracy: {expected.score(frame, 'grade'):.4f}" in output
    assert expected.export_text(max_depth=4, max_trees=1) in run_cli_subprocess("show", path)

    run_cli_subprocess("predict", path, data_directory, "--keep", "id", "--out", out, "--workers", 2)
    assert pd.read_parquet(out).to_csv() == expected.predict_frame(frame, keep="id").to_csv()
    assert "already exists" in run_cli_subprocess(
        "predict", path, data_directory, "--out", out, expect_success=False
    )


def test_train_regressor_on_an_existing_cluster(frame, data_directory, tmp_path, three_workers):
    options = (
        "--target risk --model tree --drop id,late,grade,weight --set max_depth=3 --set max_features=None"
    )
    n_events = len(three_workers.get_events("dasktree"))
    run_cli_subprocess(
        "train",
        data_directory,
        *options.split(),
        "--out",
        tmp_path / "m",
        "--scheduler",
        three_workers.scheduler.address,
    )
    assert len(three_workers.get_events("dasktree")) > n_events
    assert_same_model(
        dasktree.load(tmp_path / "m"), DecisionTreeRegressor(max_depth=3).fit(frame[FEATURES], frame.risk)
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target grad", "Did you mean 'grade'?"),
        ("--target grade --set depth=3", "Invalid parameter 'depth'"),
        ("--target grade --set max_depth=deep", "'max_depth' parameter"),
        ("--target grade --model jungle", "Choose from tree, boosting"),
        ("--target risk --task classification --workers 1", "continuous"),
        ("--target grade --workers 1 --scheduler 127.0.0.1:1", "not both"),
        ("", "Missing option '--target'"),
    ],
)
def test_error_is_one_line_and_writes_no_file(data_directory, tmp_path, options, message):
    assert message in run_cli_subprocess(
        "train", data_directory, *options.split(), "--out", tmp_path / "m.json", expect_success=False
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_data_file_is_neither_overwritten_nor_loaded_as_a_model(data_directory):
    file = data_directory / "part.0.parquet"
    assert "will not be replaced" in run_cli_subprocess(
        "train", data_directory, "--target", "late", "--out", file, expect_success=False
    )
    assert "not a dasktree model" in run_cli_subprocess("show", file, expect_success=False)


@pytest.mark.slow
def test_failed_prediction_leaves_no_output(frame, tmp_path):
    DecisionTreeRegressor(max_depth=2).fit(frame[["age"]], frame.risk).save(tmp_path / "m.json")
    frame.assign(age="old").to_parquet(write_parquet_files(frame, tmp_path / "data", 2) / "part.2.parquet")
    assert "'age'" in run_cli_subprocess(
        "predict", tmp_path / "m.json", tmp_path / "data", "--out", tmp_path / "out", expect_success=False
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "m.json"]


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "dasktree", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in process.stdout for name in ("train", "predict", "show"))
    assert "click" in process.stderr
    for library in ("numpy", "numba", "sklearn"):
        assert library not in process.stderr


@pytest.mark.slow
def test_kept_columns_of_any_type_are_written_through_a_symlink(frame, tmp_path):
    rows = frame[:50].astype({"region": "category"}).assign(tags=[[1, 2], []] * 25)
    rows.to_parquet(tmp_path / "rows.parquet")
    DecisionTreeRegressor(max_depth=2).fit(frame[["age"]], frame.risk).save(tmp_path / "m.json")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    run_cli_subprocess(
        "predict",
        tmp_path / "m.json",
        tmp_path / "rows.parquet",
        "--keep",
        "region,tags",
        "--out",
        tmp_path / "link",
    )
    written = pd.read_parquet(tmp_path / "empty")
    assert written[["region", "tags"]].astype({"region": "category"}).region.equals(rows.region)
    assert written.tags.map(list).tolist() == rows.tags.tolist()


@pytest.mark.long
def test_model_is_saved_to_a_temporary_directory_if_out_is_unwritable(data_directory, bucket):
    options = [
        "--target",
        "age",
        "--task",
        "classification",
        "--model",
        "tree",
        "--set",
        "class_weight={30: 2}",
    ]
    error_line = run_cli_subprocess(
        "train", data_directory, *options, "--out", "s3://absent/m.json", expect_success=False
    )
    fallback_path = Path(error_line.split()[-1].rstrip("."))
    assert dasktree.load(fallback_path).class_weight == {30: 2}
    shutil.rmtree(fallback_path.parent)


@pytest.mark.long
def test_sigint_to_the_process_group_prints_one_error_line(data_directory, tmp_path):
    options = "--target late --workers 2 --set n_estimators=1000000 --checkpoint saved.json"
    command = [*CLI_COMMAND, "train", data_directory, *options.split()]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, process_group=0, cwd=tmp_path
    ) as process:
        try:
            wait_until((tmp_path / "saved.json").exists)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert (get_error_lines(process.stderr.read()), process.wait()) == (
            ["dasktree: error: interrupted"],
            130,
        )


def test_inferred_task_is_reported_and_ambiguous_task_is_a_usage_error(tmp_path, capsysbinary):
    frame = pd.DataFrame({"x": range(100), "code": [*range(25)] * 4, "price": [*range(5, 130, 5)] * 4})
    frame.to_parquet(tmp_path / "rows.parquet")
    train = ["train", tmp_path / "rows.parquet", "--model", "tree", "--out", tmp_path / "model.json"]

    exit_code, _, message = run_cli(capsysbinary, *train, "--target", "code")
    assert exit_code == 2
    assert "every integer from 0 to 24" in message
    assert not (tmp_path / "model.json").exists()
    run_cli(capsysbinary, *train, "--target", "code", "--task", "classification")
    assert len(dasktree.load(tmp_path / "model.json").classes_) == 25
    _, output, _ = run_cli(capsysbinary, *train, "--target", "price")
    assert b"The task is regression, because the target has 25 distinct integers." in output

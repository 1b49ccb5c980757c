"""Tests of `dasktree export` and `dasktree show --html`."""

import csv
import io
import os
import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

from dasktree import DecisionTreeClassifier, GradientBoostingClassifier
from tests.helpers.cli_runner import run_cli
from tests.helpers.datasets import make_loans

ROWS = make_loans(600)[["age", "noise", "risk"]]


@pytest.fixture(scope="module")
def model():
    return GradientBoostingClassifier(n_estimators=2, max_depth=2).fit(
        ROWS[["age", "noise"]], np.digitize(ROWS.risk, [-1, 1])
    )


@pytest.fixture
def run_command(model, capsysbinary, tmp_path, monkeypatch):
    """A function that runs the command in a directory that contains the model file m.json."""
    monkeypatch.chdir(tmp_path)
    model.save("m.json")
    return partial(run_cli, capsysbinary)


@pytest.mark.parametrize(
    ("arguments", "build_expected"),
    [
        ("show m.json --html", lambda model: model.to_html().encode()),
        ("export m.json --format sql", lambda model: model.to_sql().encode()),
        ("export m.json --format dot --tree 4", lambda model: model.export_graphviz(tree=4).encode()),
        ("export m.json --format onnx", lambda model: model.to_onnx().SerializeToString()),
        ("export m.json --format treelite", lambda model: model.to_treelite().serialize_bytes()),
    ],
)
def test_output_goes_to_stdout_or_a_file_and_replaces_only_with_overwrite(
    run_command, model, arguments, build_expected
):
    stdout = run_command(*arguments.split()).stdout
    assert stdout in (build_expected(model), build_expected(model) + b"\n")
    Path("out").write_text("notes")
    rejected = run_command(*arguments.split(), "--out", "out")
    assert (rejected.exit_code, Path("out").read_text()) == (1, "notes")
    assert "--overwrite" in rejected.stderr
    assert run_command(*arguments.split(), "--out", "out", "--overwrite").exit_code == 0
    assert Path("out").read_bytes() == stdout
    assert sorted(os.listdir()) == ["m.json", "out"]


def test_html_report_is_written_to_s3(run_command, model, bucket):
    url = f"{bucket}/pages/model.html"
    assert run_command("show", "m.json", url, "--html", "--json").json["out"] == url
    assert fsspec.filesystem("s3").cat_file(url).decode() == model.to_html()
    assert run_command("show", "m.json", url, "--html").exit_code == 1


def test_sql_export_accepts_a_numeric_label(run_command, model):
    sql = run_command(
        *["export", "m.json", "--format", "sql", "--dialect", "sqlite", "--output", "proba", "--label", "2"]
    ).stdout.decode()
    with closing(sqlite3.connect(":memory:")) as database:
        ROWS.to_sql("loans", database)
        actual = [row[0] for row in database.execute(f"select {sql} from loans")]
    np.testing.assert_allclose(actual, model.predict_proba(ROWS)[:, 2], atol=1e-6)


@pytest.mark.parametrize("name", ["=1+1", "+a", "-b", "@c", "\t=d", "\r=e", " =f"])
def test_csv_export_escapes_spreadsheet_formulas(run_command, name):
    X = pd.DataFrame({name: np.arange(-40, 0)})
    DecisionTreeClassifier().fit(X, np.where(X[name] < -20, "-5", 'a,"\n')).save("m.json")
    text = run_command("export", "m.json", "--format", "csv").stdout.decode()
    root, left, right = csv.DictReader(io.StringIO(text, newline=""))
    assert (root["feature"], left["prediction"], right["prediction"]) == (f"'{name}", "'-5", 'a,"\n')
    assert (root["parent"], root["n_samples"]) == ("-1", "40")
    assert -21 <= float(root["threshold"]) <= -20
    assert not any(row["condition"].lstrip().startswith(tuple("=+-@")) for row in (left, right))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export m.json", "--format"),
        ("export m.json --format csv --dialect sqlite", "--dialect requires --format sql"),
        ("export m.json --format sql --dialect cobol --out x", "cobol"),
        ("export m.json --format sql --output proba --label 7 --out x", "7"),
        ("export m.json --format dot --tree 6 --out x", "6"),
        ("export m.json --format onnx", "terminal"),
        ("export m.json --format treelite --out -", "terminal"),
        ("show m.json x", "add --html"),
        ("show m.json x --html --out y", "not both"),
        ("show m.json --html --json", "requires a PAGE"),
    ],
)
def test_usage_error_writes_no_file(run_command, monkeypatch, arguments, message):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    result = run_command(*arguments.split())
    assert (result.exit_code, os.listdir()) == (2, ["m.json"])
    assert message in result.stderr


def test_named_pipe_is_not_overwritten(run_command):
    os.mkfifo("pipe")
    assert run_command("export", "m.json", "--format", "csv", "--out", "pipe", "--overwrite").exit_code == 1
    assert Path("pipe").is_fifo()

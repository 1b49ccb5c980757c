"""The `evaluate` command, on a model from `train --validation`."""

import json

import pytest

from tests.helpers.cli_runner import run_cli_subprocess
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    write_parquet_files,
)

TRAIN, TEST = make_loans(1500), make_loans(2000, seed=1)


@pytest.mark.long
def test_train_with_early_stopping_and_evaluate_report_the_same_loss(tmp_path):
    train, test = (
        write_parquet_files(rows[[*FEATURES, "late"]], tmp_path / name, 2)
        for name, rows in (("train", TRAIN), ("test", TEST))
    )
    model = tmp_path / "model.json"
    run_cli_subprocess(
        "train",
        train,
        "--target",
        "late",
        "--validation",
        test,
        "--set",
        "n_iter_no_change=3",
        "--set",
        "learning_rate=0.5",
        "--out",
        model,
    )
    report = json.loads(
        run_cli_subprocess("evaluate", model, test, "--by", "owner", "--json", "--importance")
    )
    assert report["metrics"]["log_loss"]["model"] == pytest.approx(
        min(json.loads(model.read_text())["model"]["findings"]["history"]["validation"])
    )
    assert report["by"]["True"]["n_rows"] == TEST.owner.sum()
    assert next(iter(report["importance"])) == "income"
    assert all(
        title in run_cli_subprocess("evaluate", model, test)
        for title in ("baseline", "Confusion matrix", "Calibration", "Thresholds")
    )

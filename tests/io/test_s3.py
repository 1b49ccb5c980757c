"""Tests of reading and writing through a local S3 server (moto)."""

import traceback
from unittest import mock

import fsspec
import pandas as pd
import pytest

import dasktree
from dasktree import Dataset, GradientBoostingClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.cli_runner import run_cli_subprocess
from tests.helpers.datasets import FEATURES, make_loans, make_small_estimator


@pytest.fixture(scope="module")
def frame(bucket):
    frame = make_loans(3000)[[*FEATURES, "late"]]
    for index in range(12):
        frame[250 * index : 250 * (index + 1)].to_parquet(f"{bucket}/loans/part.{index}.parquet")
    return frame


def test_fit_reads_from_s3_and_saves_to_s3(bucket, frame, backend):
    expected = make_small_estimator(GradientBoostingClassifier).fit(frame, "late")
    for url in (f"{bucket}/loans/", f"{bucket}/loans/*.parquet"):
        make_small_estimator(GradientBoostingClassifier).fit(url, "late").save(f"{bucket}/model.json")
        assert_same_model(dasktree.load(f"{bucket}/model.json"), expected)


def test_credentials_are_absent_from_the_model_file_and_errors(bucket, frame, tmp_path):
    options = {"key": "testkey", "secret": "a-secret-for-this-test"}
    with Dataset(f"{bucket}/loans", "late", storage_options=options) as data:
        make_small_estimator(GradientBoostingClassifier).fit(data).save(tmp_path / "model.json")
    with pytest.raises(ValueError, match="no Parquet or CSV files at tables/absent") as raised:
        Dataset(f"{bucket}/absent", "late", storage_options=options)
    assert "a-secret" not in (tmp_path / "model.json").read_text() + repr(data) + repr(raised.value)


@pytest.mark.long
def test_invalid_credentials_error_omits_the_secret(strict_s3, frame, backend):
    options = {"key": "testkey", "secret": "a-secret-for-this-test", "endpoint_url": strict_s3}
    filesystem = fsspec.filesystem("s3", **options)
    filesystem.call_s3("create_bucket", Bucket="locked")
    filesystem.call_s3("put_object", Bucket="locked", Key="loans/0.parquet", Body=frame.to_parquet())
    with pytest.raises(PermissionError, match=r"locked/loans.*credentials") as raised:
        Dataset("s3://locked/loans", "late", storage_options=options)
    assert "a-secret" not in "".join(traceback.format_exception(raised.value))


def test_access_error_on_a_worker_names_the_file(bucket, frame, client):
    def deny_access(*_, **__):
        raise PermissionError("Forbidden")

    client.run(lambda: mock.patch("s3fs.S3FileSystem._call_s3", deny_access).start() and None)
    try:
        with pytest.raises(PermissionError, match=r"tables/loans/part.*credentials"):
            Dataset(f"{bucket}/loans", "late")
    finally:
        client.run(lambda: mock.patch.stopall())


@pytest.mark.long
def test_cli_reads_from_s3_and_writes_to_s3(bucket, frame):
    model_url, output_url = f"{bucket}/tree.json", f"{bucket}/predictions"
    run_cli_subprocess("train", f"{bucket}/loans", "--target", "late", "--model", "tree", "--out", model_url)
    run_cli_subprocess("predict", model_url, f"{bucket}/loans", "--out", output_url)
    assert pd.read_parquet(output_url).prediction.tolist() == dasktree.load(model_url).predict(frame).tolist()

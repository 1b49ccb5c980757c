"""The example that trains from S3 to S3 on small workers."""

import runpy
import subprocess
import sys

import fsspec
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dasktree
from tests.helpers.assertions import assert_same_model
from tests.helpers.paths import EXAMPLES_DIRECTORY

EXAMPLE = EXAMPLES_DIRECTORY / "larger_than_memory.py"


def read_s3_directory(url):
    filesystem = fsspec.filesystem("s3")
    filesystem.invalidate_cache()
    return pd.read_parquet(url.removeprefix("s3://"), filesystem=filesystem)


@pytest.mark.long
def test_it_trains_resumes_and_scores_on_s3(bucket):
    command = [sys.executable, EXAMPLE, f"{bucket}/example", "--rows", "260000", "--rounds"]
    directory, filesystem = f"{bucket}/example/260000-rows", fsspec.filesystem("s3")
    for rounds in ("3", "6"):
        output = subprocess.check_output([*command, rounds], text=True)
    assert float(output.split("Accuracy on new rows:")[1].split()[0]) > 0.8

    data, scores = read_s3_directory(f"{directory}/data"), read_s3_directory(f"{directory}/scores")
    features = data.drop(columns=["id", "fails"])
    expected = dasktree.GradientBoostingClassifier(n_estimators=6, max_depth=6).fit(features, data.fails)
    for name in ("model", "checkpoint"):
        assert_same_model(dasktree.load(f"{directory}/{name}.json"), expected)
    np.testing.assert_array_equal(scores.id, np.arange(260_000))
    np.testing.assert_array_equal(scores.prediction, expected.predict(features))
    filesystem.rm(directory, recursive=True)


@pytest.mark.parametrize(
    ("url", "message"), [("directory", "must start with s3://"), ("s3://absent/x", "no bucket 'absent'")]
)
def test_an_invalid_url_is_explained(bucket, url, message):
    result = CliRunner().invoke(runpy.run_path(str(EXAMPLE))["main"], [url], catch_exceptions=False)
    assert result.exit_code
    assert message in result.output

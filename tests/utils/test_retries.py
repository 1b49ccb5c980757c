"""Transient storage errors are retried, and are reported as retryable once the retries are exhausted."""

from collections import Counter

import fsspec
import pandas as pd
import pytest

from dasktree import Dataset
from dasktree.utils.retries import RETRY_DELAYS, StorageUnavailableError
from tests.helpers import s3_proxy
from tests.helpers.cli_runner import run_cli
from tests.helpers.fault_injection import assert_no_leaked_resources
from tests.helpers.s3_proxy import DENY, FAIL, start_proxy
from tests.helpers.table_writers import read_ids


@pytest.fixture(params=["csv", "parquet"])
def url(request, bucket):
    url = f"{bucket}/retried-{request.param}"
    getattr(pd.DataFrame({"id": range(40), "x": 1}), f"to_{request.param}")(
        f"{url}/a.{request.param}", index=False
    )
    return url


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setattr("dasktree.utils.retries.RETRY_DELAYS", [0] * len(RETRY_DELAYS))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with start_proxy() as proxy:
        yield proxy


def is_read(request):
    return request.command == "GET" and "?" not in request.path


def test_every_request_is_retried(url, proxy):
    counts = Counter()

    def fail_first_attempts(request):
        counts[request.command, request.path] += 1
        # A request for a directory's metadata is a HEAD and then a listing.
        return FAIL if counts[request.command, request.path] <= (2 if is_read(request) else 1) else None

    proxy.intercept = fail_first_attempts
    assert read_ids(url, storage_options=proxy.storage_options) == list(range(40))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "attempt_count"), [(FAIL, StorageUnavailableError, 4), (DENY, PermissionError, 1)]
)
def test_only_transient_errors_are_retried(url, proxy, fault, error, attempt_count):
    attempts = []
    proxy.intercept = lambda request: (attempts.append(request.path) or fault) if is_read(request) else None
    with pytest.raises(error, match=r"retried-\w+/a\."):
        Dataset(url, "id", storage_options=proxy.storage_options)
    assert len(attempts) == attempt_count


def test_refused_connection_is_transient(monkeypatch):
    monkeypatch.setattr("dasktree.utils.retries.RETRY_DELAYS", [0, 0])
    with start_proxy() as proxy:
        options = proxy.storage_options
    with pytest.raises(StorageUnavailableError, match=r"tables/a.*3 times.*onnect"):
        Dataset("s3://tables/a", "id", storage_options=options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "expected"),
    [((503, "SlowDown"), (75, "storage", True)), ((400, "Unknown"), (1, "data", False))],
)
def test_cli_reports_whether_an_error_is_retryable(url, proxy, monkeypatch, capsysbinary, response, expected):
    monkeypatch.setitem(s3_proxy._ERRORS, FAIL, response)
    monkeypatch.setitem(fsspec.config.conf, "s3", proxy.storage_options)
    proxy.intercept = lambda request: FAIL if is_read(request) else None
    outcome = run_cli(capsysbinary, "describe", url, "--json")
    assert (outcome.exit_code, outcome.json["error"]["kind"], outcome.json["error"]["retry"]) == expected


@pytest.mark.long
def test_transient_error_on_a_worker_keeps_its_type(bucket, proxy, client):
    for index in range(3):  # The client reads only the first and the last.
        pd.DataFrame({"id": [index], "x": 1}).to_parquet(f"{bucket}/throttled/{index}.parquet")
    proxy.intercept = lambda request: FAIL if request.path.endswith("1.parquet") else None
    with pytest.raises(StorageUnavailableError, match=r"throttled/1\.parquet"):
        Dataset(f"{bucket}/throttled", "id", storage_options=proxy.storage_options)
    assert_no_leaked_resources(client)

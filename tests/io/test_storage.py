"""Tests of remote file access: retries, and redaction of secrets in URLs."""

import threading
import traceback
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dasktree import Checkpoint, Dataset, DecisionTreeClassifier, DecisionTreeRegressor
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, make_small_estimator


def fit_tree(*arguments):
    return make_small_estimator(DecisionTreeClassifier).fit(*arguments)


class FlakyFileSystem(MemoryFileSystem):
    """An in-memory file system on which the first read of each byte range fails."""

    protocol = "flaky"
    requests = Counter()  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def cat_file(self, path, start=None, end=None):
        self.requests[path, start] += 1
        if self.requests[path, start] == 1:
            raise ConnectionResetError("reset by peer")
        return super().cat_file(path, start, end)


def test_transient_read_errors_are_retried():
    fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
    frame = make_loans(120_000)[[*FEATURES, "late"]]
    for file_index, start in enumerate(range(0, 2000, 20)):
        frame[start : start + 20].to_parquet(f"memory://loans/{file_index}.parquet", index=False)
    frame[2000:].to_parquet("memory://loans/large.parquet", index=False, compression=None)
    try:
        assert_same_model(fit_tree("flaky://loans", "late"), fit_tree(frame, "late"))
        assert len(FlakyFileSystem.requests) > 101
    finally:
        FlakyFileSystem().rm("loans", recursive=True)


def test_url_secrets_are_redacted_from_all_output(tmp_path):
    make_loans(100).to_parquet(tmp_path / "good.parquet")
    (tmp_path / "bad.parquet").write_text("not Parquet")
    handler = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        url = "".join(
            ["http://me:", "hunter2@127.0.0.1:", str(server.server_port), "/{}.parquet?signature=", "hunter2"]
        ).format
        try:
            data = Dataset(url("good"), "risk")
            make_small_estimator(DecisionTreeRegressor).fit(data).save(tmp_path / "model.json")
            outputs = [
                repr(data),
                str(data),
                repr(Checkpoint(url("a"))),
                (tmp_path / "model.json").read_text(),
            ]
            for name, target in [("good", "absent"), ("bad", "risk"), ("absent", "risk")]:
                with pytest.raises(ValueError, match=rf"{name}\.parquet") as raised:
                    Dataset(url(name), target)
                outputs += traceback.format_exception(raised.value)
        finally:
            server.shutdown()
    assert "hunter2" not in "".join(outputs)

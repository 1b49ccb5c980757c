"""Tests of file listing: unlistable directories, symbolic links, directory markers and Hive values."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import fsspec
import pandas as pd
import pytest

from dasktree import DecisionTreeClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.s3_proxy import DENY, FAIL, start_proxy
from tests.helpers.table_writers import read_columns, read_ids

PATTERNS = ["", "/*", "/*/*.parquet", "/**/*.parquet", "/p=[012]/*"]


def write_partitions(root, names=("p=0", "p=1", "p=2")):
    filesystem, path = fsspec.url_to_fs(str(root))
    for index, name in enumerate(names):
        filesystem.makedirs(f"{path}/{name}", exist_ok=True)
        filesystem.pipe_file(f"{path}/{name}/a.parquet", pd.DataFrame({"id": [index]}).to_parquet())
    return root


@pytest.mark.parametrize("pattern", PATTERNS)
def test_unlistable_directory_is_an_error(tmp_path, monkeypatch, pattern):
    write_partitions(tmp_path, ["p=0", "p=1", "p=2", "_temporary"])
    scandir, denied_names = os.scandir, ["_temporary"]

    def scandir_or_deny(path):  # File permissions would not restrict a test that runs as root.
        if os.path.basename(path) in denied_names:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_or_deny)
    assert read_ids(f"{tmp_path}{pattern}") == [0, 1, 2]
    denied_names.append("p=1")
    with pytest.raises(PermissionError, match="p=1"):
        read_ids(f"{tmp_path}{pattern}")
    assert read_ids(f"{tmp_path}/p=[02]/*") == [0, 2]


@pytest.mark.parametrize(("fault", "error"), [(DENY, PermissionError), (FAIL, OSError)])
def test_unlistable_prefix_is_an_error(bucket, monkeypatch, fault, error):
    monkeypatch.setattr("dasktree.utils.retries.RETRY_DELAYS", [0])
    url = write_partitions(f"{bucket}/unlistable")
    with start_proxy() as proxy:
        proxy.intercept = lambda request: fault if "prefix=unlistable/p=1" in unquote(request.path) else None
        for pattern in ("/*", "/*/*.parquet"):
            with pytest.raises(error, match="unlistable/p=1"):
                read_ids(url + pattern, storage_options=proxy.storage_options)
        assert read_ids(url, storage_options=proxy.storage_options) == [0, 1, 2]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_symbolic_links_are_followed(tmp_path, pattern):
    root, outside = write_partitions(tmp_path / "root"), tmp_path / "outside"
    outside.mkdir()
    for path in (root / "p=1", root / "p=2" / "a.parquet"):
        path.symlink_to(path.rename(outside / path.name))
    assert read_columns(f"{root}{pattern}", ["id", "p"]) == {"id": [0, 1, 2], "p": [0, 1, 2]}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (".", "same directory"),
        ("p=0", "same directory"),
        ("absent", "missing file"),
        ("link", "levels of symbolic"),
    ],
)
def test_looping_repeating_and_broken_links_are_errors(tmp_path, target, message):
    (write_partitions(tmp_path) / "link").symlink_to(target)
    for pattern in ("", "/**/*.parquet"):
        with pytest.raises(ValueError, match=f"link.*{message}"):
            read_ids(f"{tmp_path}{pattern}")
    assert read_ids(tmp_path / "p=*") == [0, 1, 2]


def test_credentials_may_cover_only_the_data(bucket):
    url = write_partitions(f"{bucket}/team/allowed")

    def deny_outside_prefix(request):
        path = unquote(request.path)
        is_allowed = path.endswith("a.parquet") if request.command == "HEAD" else "team/allowed/" in path
        return None if is_allowed else DENY

    with start_proxy() as proxy:
        proxy.intercept = deny_outside_prefix
        for pattern in PATTERNS:
            assert read_ids(url + pattern, storage_options=proxy.storage_options) == [0, 1, 2]


def test_globs_work_in_archives_and_over_http(tmp_path):
    root = write_partitions(tmp_path / "root", ["a", "b"])
    assert read_ids(f"zip://*/*.parquet::{shutil.make_archive(root, 'zip', root)}") == [0, 1]
    handler = type("QuietHandler", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            assert read_ids(f"http://127.0.0.1:{server.server_port}/root/*/*.parquet") == [0, 1]
        finally:
            server.shutdown()


def test_empty_objects_named_like_directories_are_skipped(bucket):
    url, filesystem = write_partitions(f"{bucket}/marked.parquet"), fsspec.filesystem("s3")
    for suffix in ("", "/", "/p=0", "/p=1/", "/p=2_$folder$", "/p=3"):
        filesystem.call_s3("put_object", Bucket="tables", Key=f"marked.parquet{suffix}", Body=b"")
    for pattern in [*PATTERNS, "/"]:
        assert read_ids(url + pattern) == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_cached_urls_are_read(bucket, backend, suffix):
    frame = pd.DataFrame({"id": range(40)})
    for index in range(4):
        getattr(frame[10 * index :][:10], f"to_{suffix}")(
            f"{bucket}/cached-{suffix}/{index}.{suffix}", index=False
        )
    for pattern in ("", f"/*.{suffix}"):
        assert read_ids(f"simplecache::{bucket}/cached-{suffix}{pattern}") == list(range(40))


@pytest.mark.parametrize(
    ("strings", "kept", "parsed"),
    [
        (["+4415", "+4416"], None, None),
        (["1E5", "2E5"], None, None),
        (["0x1F", "32"], None, None),
        (["12345678901234567891", "92345678901234567891"], None, None),
        (["9007199254740993", "0.5"], None, None),
        (["01", "12"], None, [1, 12]),
        (["1.50", "1.0E10"], None, [1.5, 1e10]),
        (["-3", "12"], [-3, 12], [-3, 12]),
        (["0.1", "2.0"], [0.1, 2.0], [0.1, 2.0]),
    ],
)
def test_hive_values_are_not_rewritten(tmp_path, strings, kept, parsed):
    write_partitions(tmp_path, [f"{index}/key={quote(value)}" for index, value in enumerate(strings)])
    assert read_columns(tmp_path, ["id", "key"])["key"] == (kept or strings)
    frame = pd.DataFrame({"key": parsed or strings, "id": [0, 1]})
    assert_same_model(DecisionTreeClassifier().fit(tmp_path, "id"), DecisionTreeClassifier().fit(frame, "id"))
    assert (
        read_columns(tmp_path, ["id", "key"], filters=[("key", "=", frame.key[1])])["key"]
        == (kept or strings)[1:]
    )

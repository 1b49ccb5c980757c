"""Full disks, failed writes, file permissions, credentials in URLs, and a damaged kernel cache."""

import errno
import gc
import importlib.util
import os
import resource
import stat
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.compat.numba import _KernelCacheFiles
from dasktree.data.spill_settings import select_spill_directory
from dasktree.utils import filesystem
from dasktree.utils.urls import redact_secrets
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_small_estimator
from tests.helpers.fault_injection import list_unlinked_files
from tests.helpers.s3_proxy import DENY, FAIL, start_proxy

BOOSTING = make_small_estimator(dt.GradientBoostingRegressor, n_jobs=2)


@pytest.fixture(scope="module")
def frame():
    frame = pd.DataFrame(np.random.default_rng(0).random((50_000, 8))).add_prefix("x")
    return frame.assign(y=frame.x0 + frame.x7)


@pytest.fixture(scope="module")
def model(frame):
    return clone(BOOSTING).fit(frame, "y")


@contextmanager
def limit_file_size(max_bytes):
    """Make writes fail as on a full disk. Garbage collection is off, so it cannot be what frees space."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def configure_spilling(directory, **settings):
    return dask.config.set(
        {"dasktree.memory-limit": "20MB", "temporary-directory": str(directory)} | settings
    )


def list_spill_files(directory):
    return [path for path in list_unlinked_files() if str(directory) in path]


def test_save_keeps_the_mode_and_the_symlink(model, tmp_path):
    path, link = tmp_path / "model.json", tmp_path / "latest.json"
    link.symlink_to(path.name)
    for mode in (0o600, 0o664):
        path.write_bytes(b"")
        path.chmod(mode)
        model.save(link)
        assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (mode, True)
        assert_same_model(dt.load(path), model)


def test_a_full_disk_names_the_path_and_keeps_the_old_files(model, frame, tmp_path):
    path, directory = tmp_path / "model.json", tmp_path / "scores"
    model.save(path)
    model.write_predictions(frame[:10], directory)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for name, write in [
        (path, lambda: model.save(path)),
        (directory, lambda: model.write_predictions(frame, directory, overwrite=True)),
    ]:
        with limit_file_size(1000), pytest.raises(OSError, match=str(name)) as raised:
            write()
        assert raised.value.errno == errno.EFBIG
        assert list_spill_files(tmp_path) == []
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_a_failed_multipart_upload_is_aborted(bucket, monkeypatch):
    def generate_chunks(count):
        yield from [bytes(2**20)] * 7
        yield bytes(1 // count)

    monkeypatch.setattr(filesystem, "_UPLOAD_PART_BYTES", 5 * 2**20)
    url, s3 = f"{bucket}/multipart", fsspec.filesystem("s3")
    filesystem.write_file(url, generate_chunks(1))
    with pytest.raises(ZeroDivisionError):
        filesystem.write_file(url, generate_chunks(0))
    gc.collect()
    assert len(s3.cat_file(url)) == 7 * 2**20 + 1
    assert s3.list_multipart_uploads(bucket.removeprefix("s3://")) == []


def test_fit_succeeds_when_the_checkpoint_disk_is_full(model, frame, tmp_path, caplog):
    caplog.set_level("WARNING")  # A running cluster raises the level of the root's handlers.
    checkpoint = dt.Checkpoint(tmp_path / "checkpoint.json", interval=0)
    with limit_file_size(1000), pytest.warns(UserWarning, match="checkpoint.json.*model is fitted"):
        fitted = clone(BOOSTING).fit(frame, "y", checkpoint=checkpoint)
    assert_same_model(fitted, model)
    assert "The fit continues" in caplog.text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("fault", "write_index"), [(DENY, 0), (FAIL, 1), (FAIL, 4)])
def test_fit_and_checkpoint_survive_one_failed_write(fault, write_index, model, frame, bucket):
    url, writes = f"{bucket}/checkpoint-{write_index}.json", []

    def intercept(request):
        if request.command != "PUT":
            return None
        writes.append(request.path)
        return fault if len(writes) == write_index + 1 else None

    with start_proxy() as proxy:
        proxy.intercept = intercept
        fitted = clone(BOOSTING).fit(frame, "y", checkpoint=dt.Checkpoint(url, 0, proxy.storage_options))
    assert len(writes) > write_index + 1
    assert_same_model(fitted, model)
    assert_same_model(dt.load(url), model)


@pytest.mark.slow
@pytest.mark.parametrize("max_bytes", [10**5, 3 * 10**6], ids=["binning", "training"])
def test_spill_files_are_freed_while_the_error_is_still_referenced(max_bytes, model, frame, tmp_path):
    with configure_spilling(tmp_path), limit_file_size(max_bytes):
        with pytest.raises(OSError, match=str(tmp_path)) as raised:
            dt.GradientBoostingClassifier(n_estimators=2, n_jobs=2).fit(frame.assign(y=frame.index % 9), "y")
        assert list_spill_files(tmp_path) == []
    assert any(entry.name == "bin_partitions" for entry in raised.traceback) == (max_bytes == 10**5)


def test_spill_limit_is_enforced(model, frame, tmp_path):
    gc.collect()  # The limit counts every spill file of the process.
    with configure_spilling(tmp_path, **{"dasktree.spill-limit": "1MiB"}):
        with pytest.raises(OSError, match="spill-limit of 1,048,576 bytes"):
            clone(BOOSTING).fit(frame, "y")
        assert list_spill_files(tmp_path) == []
    with configure_spilling(tmp_path, **{"dasktree.spill-limit": "50MiB"}):
        assert_same_model(clone(BOOSTING).fit(frame, "y"), model)


def test_a_tmpfs_counts_as_memory_and_is_not_the_default(frame, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        with (
            configure_spilling(directory),
            pytest.raises(OSError, match=f"{directory} failed: it is a tmpfs"),
        ):
            clone(BOOSTING).fit(frame, "y")
        monkeypatch.setattr(tempfile, "tempdir", directory)
        for path in (None, f"{directory}/dask-scratch-space/worker-1"):
            assert select_spill_directory(path).path == "/var/tmp"


def test_spilling_needs_no_unix_calls(model, frame, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pwrite")
    monkeypatch.delattr(os, "preadv")
    monkeypatch.setitem(sys.modules, "resource", None)
    with configure_spilling(tmp_path), dt.Dataset(frame, "y") as data:
        assert list_spill_files(tmp_path)
        assert_same_model(clone(BOOSTING).fit(data), model)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read https://h/my file.csv?sig=SECRET now", "Cannot read https://h/my file.csv now"),
        ("'https://h/O'Brien (1).csv?a=b&key=SECRET'", "'https://h/O'Brien (1).csv'"),
        ("https://h/f?name=a b; c='d'&key=SECRET failed", "https://h/f failed"),
        ("https://h/f?a=SECRET to https://i/g h?b=SECRET", "https://h/f to https://i/g h"),
        ("https://h/f#access_token=SECRET", "https://h/f"),
        ("https://h/f?user=me@h&key=SECRET", "https://h/f"),
        ("bucket/my key?X-Amz-Date=1&X-Amz-Signature=SECRET", "bucket/my key"),
        ("s3://KEY:SEC/RET@bucket/key", "s3://bucket/key"),
        ("sftp://me:SEC RET@2@host/key", "sftp://host/key"),
        ("zip://a.csv::https://SECRET@h/a.zip?sv=SECRET", "zip://a.csv::https://h/a.zip"),
        ("http://h:9000/me@h/a=1/f.csv", None),
        ("s3://bucket/a.csv has no column 'x'. Did you mean 'y'? Set a=1.", None),
        ("/data/question=why?a=b/part.parquet", None),
    ],
)
def test_credentials_are_removed_from_urls(text, expected):
    assert redact_secrets(text) == (expected or text)


@pytest.fixture
def import_kernel(tmp_path):
    """Yield a function that imports a kernel from scratch, as another process would."""
    path = tmp_path / "kernels.py"
    path.write_text(
        "from dasktree.utils.jit import kernel\n@kernel\ndef double(value):\n    return 2 * value\n"
    )

    def import_fresh_module():
        module = importlib.util.module_from_spec(
            spec := importlib.util.spec_from_file_location("kernels", path)
        )
        sys.modules["kernels"] = module
        spec.loader.exec_module(module)
        return module.double

    yield import_fresh_module
    del sys.modules["kernels"]


def is_loaded_from_cache(kernel):
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-900], lambda data: data[:900] + bytes(99) + data[999:]]
)
def test_damaged_kernel_cache_file_is_a_cache_miss(damage, import_kernel):
    kernel = import_kernel()
    assert not is_loaded_from_cache(kernel)
    (path,) = Path(kernel.stats.cache_path).glob("kernels.*.nb?")
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded_from_cache(import_kernel())
    assert is_loaded_from_cache(import_kernel())


def test_unwritable_kernel_cache_is_a_cache_miss(import_kernel):
    kernel = import_kernel()
    with limit_file_size(100):
        assert not is_loaded_from_cache(kernel)
    assert list(Path(kernel.stats.cache_path).glob("kernels.*.nb*")) == []


def test_code_for_another_cpu_is_never_loaded(tmp_path):
    files = _KernelCacheFiles(str(tmp_path), "kernel", source_stamp=1)
    keys = {cpu: (("int64",), ("x86_64", cpu, ""), "code hash") for cpu in ("znver3", "skylake")}
    for cpu, key in keys.items():
        files.save(key, cpu)
    assert [files.load(key) for key in keys.values()] == list(keys)
    first, second = tmp_path.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert [files.load(key) for key in keys.values()] == [None, None]

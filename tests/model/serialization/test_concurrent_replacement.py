"""A model file on S3 can be read while a running fit replaces it with newer checkpoints."""

import io
import uuid
from itertools import count

import fsspec
import pytest

import dasktree
from dasktree.model.serialization import model_file
from dasktree.utils.retries import StorageUnavailableError
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.s3_proxy import start_proxy


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """The paths of two saved models. The "large" file is more than twice the size of the "small" one."""
    frame, directory = make_loans(500), tmp_path_factory.mktemp("models")
    for name, max_depth in (("small", 3), ("large", 8)):
        tree = dasktree.DecisionTreeClassifier(max_depth=max_depth).fit(frame[FEATURES], frame.grade)
        tree.save(directory / name)
    assert (directory / "large").stat().st_size > 2 * (directory / "small").stat().st_size
    return {name: directory / name for name in ("small", "large")}


@pytest.fixture
def url(bucket):
    return f"{bucket}/replaced-{uuid.uuid4().hex}.json"


@pytest.fixture
def proxy(bucket):
    with start_proxy() as proxy:
        yield proxy


def upload_object(url, content):
    fsspec.filesystem("s3").pipe_file(url, content)


def replace_before_reads(proxy, url, get_content):
    """Before object read n (from 0) through `proxy`, upload `get_content(n)` unless that is None."""
    read_indices = count()

    def intercept(request):
        is_object_read = request.command == "GET" and "?" not in request.path
        if is_object_read and (content := get_content(next(read_indices))) is not None:
            upload_object(url, content)

    proxy.intercept = intercept


def test_existence_check_tolerates_replacement_before_every_read(model_paths, url, proxy):
    content = model_paths["small"].read_bytes()
    upload_object(url, content)
    replace_before_reads(proxy, url, lambda index: content + b" " * (index + 1))
    assert model_file.model_file_exists(url, proxy.storage_options)


def test_empty_or_absent_object_is_not_a_model(url):
    assert not model_file.model_file_exists(url)
    upload_object(url, b"")
    assert not model_file.model_file_exists(url)


def test_small_file_loads_despite_replacement_before_every_read(model_paths, url, proxy):
    upload_object(url, model_paths["small"].read_bytes())
    replace_before_reads(proxy, url, lambda index: model_paths["large"].read_bytes() + b" " * index)
    # With this block size, an unbounded `cat_file` would read ranges of different versions.
    options = proxy.storage_options | {"default_block_size": 500}
    assert_same_model(dasktree.load(url, storage_options=options), dasktree.load(model_paths["large"]))


def test_small_file_is_replaced_by_one_that_exceeds_a_request(model_paths, url, proxy, monkeypatch):
    monkeypatch.setattr(model_file, "_READ_BYTES", model_paths["small"].stat().st_size)
    upload_object(url, model_paths["small"].read_bytes())
    replace_before_reads(proxy, url, {0: model_paths["large"].read_bytes()}.get)
    loaded = dasktree.load(url, storage_options=proxy.storage_options)
    assert_same_model(loaded, dasktree.load(model_paths["large"]))


@pytest.mark.parametrize("read_index", [0, 2])
@pytest.mark.parametrize(("old", "new"), [("small", "large"), ("large", "small")])
def test_streamed_load_restarts_after_replacement(model_paths, url, proxy, monkeypatch, old, new, read_index):
    monkeypatch.setattr(model_file, "_READ_BYTES", 500)
    upload_object(url, model_paths[old].read_bytes())
    replace_before_reads(proxy, url, {read_index: model_paths[new].read_bytes()}.get)
    loaded = dasktree.load(url, storage_options=proxy.storage_options)
    assert_same_model(loaded, dasktree.load(model_paths[new]))


def test_mixture_of_versions_restarts_the_load(model_paths, url, monkeypatch):
    """Simulate a store without conditional requests, which returns ranges of two versions."""
    monkeypatch.setattr(model_file, "_READ_BYTES", 500)
    old_content, new_content = model_paths["small"].read_bytes(), model_paths["large"].read_bytes()
    upload_object(url, old_content)

    def open_mixture_once(*_, **__):
        patch.undo()
        upload_object(url, new_content)
        return io.BytesIO(old_content[:1500] + new_content[1500:])

    with monkeypatch.context() as patch:
        patch.setattr("s3fs.S3FileSystem.open", open_mixture_once)
        assert_same_model(dasktree.load(url), dasktree.load(model_paths["large"]))


def test_restarts_are_bounded(model_paths, url, proxy, monkeypatch):
    monkeypatch.setattr(model_file, "_READ_BYTES", 500)
    content = model_paths["small"].read_bytes()
    upload_object(url, content)
    replace_before_reads(proxy, url, lambda index: content + b" " * (index + 1))
    with pytest.raises(StorageUnavailableError, match="was replaced during each of 5 attempts"):
        dasktree.load(url, storage_options=proxy.storage_options)


def test_unchanged_damaged_file_is_reported_as_damaged(model_paths, url, monkeypatch):
    monkeypatch.setattr(model_file, "_READ_BYTES", 500)
    upload_object(url, model_paths["small"].read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged"):
        dasktree.load(url)

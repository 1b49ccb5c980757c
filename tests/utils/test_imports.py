"""The state of the garbage collector during and after an import."""

import gc
import weakref

import pytest

from dasktree.utils.imports import skip_garbage_collection


class Node:
    def __init__(self):
        self.cycle = self


def test_collector_is_enabled_again_after_an_error_and_frees_earlier_garbage():
    with pytest.raises(ImportError), skip_garbage_collection():  # noqa: PT012
        assert not gc.isenabled()
        reference = weakref.ref(Node())
        raise ImportError
    assert gc.isenabled()
    gc.collect()
    assert reference() is None


def test_disabled_collector_stays_disabled():
    gc.disable()
    try:
        with skip_garbage_collection():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_frozen_objects_stay_frozen():
    gc.freeze()
    try:
        with skip_garbage_collection():
            pass
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()

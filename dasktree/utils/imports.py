"""Faster imports of large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def skip_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector in this context, and then treat all objects as long-lived.

    An import creates many objects and little garbage, so collections take a tenth of its time for nothing.
    A process that has disabled the collector or frozen objects manages it itself, and is left alone.
    """
    if not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This moves all objects to the oldest generation. Otherwise the collections would only be postponed.
        gc.freeze()
        gc.unfreeze()
        gc.enable()

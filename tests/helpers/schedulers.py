"""A Dask scheduler for tests that assert that an operation is lazy."""


def fail_on_compute(*_, **__):
    raise AssertionError("A Dask graph was computed, but the operation should be lazy.")

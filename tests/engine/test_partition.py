"""The shared partitioning helper is stable."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dasktree.engine.partition import partition_stably
from dasktree.utils.jit import kernel


@kernel
def call_partition_stably(goes_right, buffer, rows):
    return partition_stably(goes_right, buffer, rows)


@given(st.lists(st.booleans()))
def test_partition_preserves_the_order_within_each_child(flags):
    goes_right = np.array(flags, np.uint8)
    rows = np.random.default_rng(0).permutation(len(flags)).astype(np.uint32)
    expected = rows[goes_right.argsort(kind="stable")]
    n_left = call_partition_stably(goes_right, np.empty_like(rows), rows)
    assert n_left == flags.count(False)
    np.testing.assert_array_equal(rows, expected)

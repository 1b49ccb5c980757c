"""Tests of the order of operations, on which the bits of a model depend."""

import numpy as np
import pytest

from dasktree.stats.linear_algebra import matmul


@pytest.mark.parametrize("n_terms", [0, 3, 4, 11])
def test_matmul_adds_terms_in_index_order(n_terms):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 5, n_terms)), rng.normal(size=(n_terms, 37))
    expected = np.zeros((2, 5, 37))
    for term in range(n_terms):
        expected += left[:, :, term, None] * right[term]
    np.testing.assert_array_equal(matmul(left, right), expected)

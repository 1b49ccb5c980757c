"""Tests of the vectorized sums of truncated products against Python's exact integers."""

import math

import numpy as np
import pytest

from dasktree.stats.truncated_sums import find_max_magnitude, sum_truncated_products
from dasktree.utils.jit import kernel


@kernel
def sum_with_computed_bound(left, right):
    return sum_truncated_products(left, right, find_max_magnitude(left) * find_max_magnitude(right))


@pytest.mark.parametrize("n_values", [0, 1, 7, 64, 131])
@pytest.mark.parametrize("exponent", [-1030, -1, 0, 3, 40, 50, 51, 52, 55])
def test_sum_equals_that_of_python_integers(n_values, exponent):
    left, right = np.random.default_rng(0).uniform(-1, 1, (2, n_values))
    left = np.ldexp(left, exponent)
    assert sum_with_computed_bound(left, right) == sum(map(math.trunc, (left * right).tolist()))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("magnitude", [2.0**51 - 0.25, 2.0**51, 2.0**51 + 0.5, 2.0**51 + 1, 2.0**61])
def test_one_product_near_the_conversion_limit_is_exact(sign, magnitude):
    left = np.full(40, -1.75)
    left[17] = sign * magnitude
    assert sum_with_computed_bound(left, np.ones(40)) == math.trunc(sign * magnitude) - 39

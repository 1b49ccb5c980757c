"""Tests of the sorted, weighted keys that hold ROC curves, which are compared with NumPy's results."""

import numpy as np
import pytest

from dasktree.explain.roc_curves import RANK_BITS, CurveCounts


def make_part(rng, n_keys, n_bits):
    """Return unsorted keys of three curves, with integer weights so that their sums are exact."""
    keys = (rng.integers(3, size=n_keys) * 1000 << RANK_BITS) + rng.integers(2**n_bits, size=n_keys)
    return CurveCounts(keys, rng.integers(5, size=(2, n_keys)).astype(float))


@pytest.mark.parametrize("max_keys", [3, 100, 10**6])
@pytest.mark.parametrize("n_bits", [0, 4, 21, RANK_BITS])
@pytest.mark.parametrize("lengths", [[0], [1], [2000], [0, 50], [700, 0, 1, 3000]])
def test_concatenate_sums_weights_at_the_highest_precision_that_fits(lengths, n_bits, max_keys):
    rng = np.random.default_rng(0)
    parts = [make_part(rng, length, n_bits) for length in lengths]
    keys = np.concatenate([part.keys for part in parts])
    weights = np.concatenate([part.weights for part in parts], axis=1)
    shift = next(shift for shift in range(RANK_BITS + 1) if len(np.unique(keys >> shift)) <= max_keys)
    expected_keys, indices = np.unique(keys >> shift << shift, return_inverse=True)
    reduced_parts = [CurveCounts.concatenate([part], max_keys) for part in parts]
    for actual in (CurveCounts.concatenate(inputs, max_keys) for inputs in (parts, reduced_parts)):
        assert actual.shift == shift
        np.testing.assert_array_equal(actual.keys, expected_keys)
        np.testing.assert_array_equal(actual.weights, [np.bincount(indices, side) for side in weights])

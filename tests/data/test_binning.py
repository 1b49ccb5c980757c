"""Bin edges are exact for few values, balanced for many, and independent of order and batching."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasktree.data.quantile_sketch import QuantileSketch
from dasktree.model.bin_lookup import find_bins
from dasktree.model.column_types import ColumnType
from dasktree.model.sort_keys import floats_to_keys

DISTRIBUTIONS = {
    "normal": lambda rng, n_rows: rng.normal(size=n_rows),
    "heavy tails": lambda rng, n_rows: rng.standard_cauchy(n_rows) ** 3,
    "timestamps": lambda rng, n_rows: 1.7e15 + rng.integers(0, 10**12, n_rows),
    "a tight cluster and an outlier": lambda rng, n_rows: np.append(1e9 + rng.random(n_rows - 1), -1e300),
    "mostly zeros": lambda rng, n_rows: rng.exponential(size=n_rows) * (rng.random(n_rows) < 0.2),
}


def compute_bins(batches, max_bins=255):
    """Sketch each batch, merge the sketches, and return the minimum and maximum sort key of each bin."""
    sketches = [QuantileSketch(2048).add_values(batch) for batch in batches]
    return reduce(QuantileSketch.merge, sketches).compute_bins(max_bins, ColumnType.NUMBER)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_bins_have_similar_row_counts(distribution):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(0), 200_000)
    bin_min, bin_max = compute_bins([values])
    keys = floats_to_keys(values)
    bins = np.searchsorted(bin_max, keys)
    assert np.all(bin_min[bins] <= keys)
    counts = np.bincount(bins)[bin_min != bin_max]  # A bin of one repeated value cannot be divided.
    assert 240 <= len(bin_max) <= 255
    assert counts.max() < 3.5 * counts.mean()


@given(st.integers(0, 2**32), st.sampled_from(list(DISTRIBUTIONS)), st.integers(2, 9))
def test_bins_are_independent_of_order_and_batching(seed, distribution, n_batches):
    rng = np.random.default_rng(seed)
    values = DISTRIBUTIONS[distribution](rng, 20_000)
    reordered = np.sort(values) if seed % 2 else rng.permutation(values)
    batches = np.split(reordered, np.sort(rng.integers(0, len(values), n_batches)))
    np.testing.assert_array_equal(compute_bins(batches), compute_bins([values]))


ALL_DISTRIBUTIONS = DISTRIBUTIONS | {
    "float32": lambda rng, n_rows: rng.standard_normal(n_rows, np.float32),
    "integers above 2**53": lambda rng, n_rows: 2**62 + rng.integers(0, 10**7, n_rows),
    "unsigned": lambda rng, n_rows: rng.integers(0, 2**64, n_rows, np.uint64),
    "repeated values": lambda rng, n_rows: rng.integers(-500, 500, n_rows),
    "NaN, infinities and subnormals": lambda rng, n_rows: np.where(
        rng.random(n_rows) < 0.5,
        rng.choice([np.nan, np.inf, -np.inf, -0.0, 5e-324], n_rows),
        rng.normal(size=n_rows),
    ),
}


@pytest.mark.parametrize("distribution", ALL_DISTRIBUTIONS)
@given(seed=st.integers(0, 2**32))
def test_counting_and_sorting_give_the_same_sketch(distribution, seed):
    """Long batches are counted in a direct-mapped table, and short batches are sorted."""
    values = ALL_DISTRIBUTIONS[distribution](np.random.default_rng(seed), 12_000)
    from_counting = reduce(QuantileSketch.add_values, np.split(values, 2), QuantileSketch(64))
    from_sorting = reduce(QuantileSketch.add_values, np.split(values, 12), QuantileSketch(64))
    np.testing.assert_equal(vars(from_counting), vars(from_sorting))


@given(st.lists(st.floats(), min_size=1, max_size=200).filter(lambda values: not np.isnan(values).all()))
def test_each_of_few_distinct_values_gets_a_separate_bin(values):
    values = np.array(values)
    bin_min, bin_max = compute_bins([values])
    expected_keys = floats_to_keys(np.unique(values[~np.isnan(values)]))
    assert bin_min.tolist() == bin_max.tolist() == expected_keys.tolist()


def assert_find_bins_equals_searchsorted(bin_max, keys):
    expected = np.searchsorted(bin_max, keys).clip(0, len(bin_max) - 1)
    np.testing.assert_array_equal(find_bins(bin_max, keys), expected)


@given(st.lists(st.integers(-50, 50), min_size=1, unique=True), st.lists(st.integers(-60, 60), max_size=600))
def test_find_bins_equals_searchsorted(bin_max, keys):
    assert_find_bins_equals_searchsorted(np.sort(bin_max), np.array(keys, np.int64))


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False), min_size=1), st.integers(0, 2**32)
)
def test_find_bins_handles_the_full_int64_range(values, seed):
    bin_max = np.unique(
        [value if isinstance(value, int) else floats_to_keys(np.array([value]))[0] for value in values]
    )
    random_keys = np.random.default_rng(seed).integers(-(2**63), 2**63, 99)
    keys = np.concatenate([bin_max, bin_max - 1, bin_max + 1, random_keys])
    assert_find_bins_equals_searchsorted(bin_max, keys)

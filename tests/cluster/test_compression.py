"""Compression of query results is lossless, and its size is proportional to their density."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dasktree.cluster.compression import compress_result, merge_results
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.histogram import HistogramQuery


@given(st.integers(0, 2**32), st.lists(st.sampled_from([0, 0.01, 0.3, 1]), min_size=1, max_size=5))
def test_compressed_results_merge_exactly_and_sparse_ones_are_small(seed, densities):
    rng = np.random.default_rng(seed)
    n_bins = int(rng.integers(6_000, 7_000))  # Smaller results are not compressed.
    query = HistogramQuery(
        node_ids=np.arange(3), root_indices=np.zeros(3), n_channels=2, first_feature=0, n_bins=n_bins
    )
    results = [
        rng.integers(-(2**63), 2**63, query.shape) * (rng.random(query.shape) < density)
        for density in densities
    ]
    messages = [pickle.dumps(compress_result(query, result, BufferPool())) for result in results]
    merged = merge_results(query, list(map(pickle.loads, messages)), BufferPool())
    np.testing.assert_array_equal(merged, sum(results))
    max_overhead = 0.04  # The bitmap takes 1/64 of the dense size, and the actual density is random.
    for message, result, density in zip(messages, results, densities, strict=True):
        assert len(message) < (density + max_overhead) * result.nbytes

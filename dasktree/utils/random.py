"""A counter-based random number generator (SplitMix64).

Each number is a pure function of a seed and an index, such as a global row number. Results therefore do not
depend on how rows are partitioned, or on the order in which they are processed.
"""

import numpy as np

from dasktree.utils.arrays import as_read_only
from dasktree.utils.intrinsics import bits_to_float
from dasktree.utils.jit import helper, kernel, unsigned
from dasktree.utils.typing import Array

GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15
"""2**64 divided by the golden ratio. Its multiples are spread evenly over the 64-bit integers."""
_BITS_OF_ONE = 1023 << 52  # The float64 1.0.


@helper
def mix64(value: int) -> int:
    """Apply SplitMix64's finalizer, a bijection of uint64 in which every input bit affects every output."""
    bits = unsigned(value)
    bits = (bits ^ (bits >> unsigned(30))) * unsigned(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> unsigned(27))) * unsigned(0x94D049BB133111EB)
    return bits ^ (bits >> unsigned(31))


@helper
def random_uniform(seed: int, index: int) -> float:
    """Return the uniform random number in [0, 1) at `index` in the stream of `seed`."""
    bits = mix64(unsigned(seed) + unsigned(index) * unsigned(GOLDEN_RATIO_64))
    # The top 52 bits become the mantissa of a float in [1, 2).
    return bits_to_float(np.int64(bits >> unsigned(12)) | _BITS_OF_ONE) - 1.0


def random_uniform_array(seed: int, indices: Array) -> Array:
    """Return `random_uniform(seed, index)` for each of the 1-D `indices`."""
    uniforms = np.empty(len(indices))
    _fill_random_uniform(seed, as_read_only(indices), uniforms)
    return uniforms


@kernel
def _fill_random_uniform(seed: int, indices: Array, uniforms: Array) -> None:
    """Write one random number per index.

    indices : int64 (n,), in.
    uniforms : float64 (n,), out.
    """
    for position in range(len(indices)):
        uniforms[position] = random_uniform(seed, indices[position])

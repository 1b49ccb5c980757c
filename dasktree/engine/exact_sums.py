"""Sums of arbitrary per-row floats that are exact, and so independent of the partitioning.

The significands are summed as integers in a separate accumulator for each binary exponent. Each accumulator
is a pair of int64 limbs, for the high and the low bits. The total is rounded to a float only at the end.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, SumQuery
from dasktree.utils.arrays import as_read_only
from dasktree.utils.intrinsics import float_to_bits
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

TermGenerator = Callable[[BlockState, BufferPool], Iterable[Sequence[Array]]]
"""A function that yields, for each chunk of a block's rows, one float64 array of terms per sum."""

_LOW_LIMB_BITS = 26
_N_EXPONENTS = 2048
_EXPONENT_BIAS = 1023 + 52  # This bias treats the significand as an integer.
_OVERFLOW_EXPONENT = 2000  # From this biased exponent on, a term is treated as infinite.


@dataclass(frozen=True, eq=False)
class _ExactSumQuery(SumQuery):
    generate_terms: TermGenerator
    shape: tuple[int, ...]
    """(n_sums, _N_EXPONENTS, 2)."""

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        for terms_by_sum in self.generate_terms(state, buffers):
            for terms, limbs in zip(terms_by_sum, accumulator, strict=True):
                _add_significands(as_read_only(terms), limbs)


@kernel
def _add_significands(terms: Array, limbs: Array) -> None:
    """Add each term's signed significand to the limbs of its exponent.

    terms : float64 (n_terms,), in.
    limbs : int64 (_N_EXPONENTS, 2), in and out. The high limb comes first.
    """
    for term in terms:
        bits = float_to_bits(term)
        exponent, sign = bits >> 52 & (_N_EXPONENTS - 1), bits >> 63 | 1
        significand = bits & (2**52 - 1) | 2**52
        limbs[unsigned(exponent), 0] += sign * (significand >> _LOW_LIMB_BITS)
        limbs[unsigned(exponent), 1] += sign * (significand & (2**_LOW_LIMB_BITS - 1))


def sum_exactly(executor: Executor, generate_terms: TermGenerator, n_sums: int) -> list[float]:
    """Return `n_sums` sums over all rows, in one pass.

    A sum is NaN if a term is NaN or at least 2**977 in magnitude. Terms below 2**-1022 count as zero.
    """
    sums = []
    for limbs in executor.run_query(_ExactSumQuery(generate_terms, (n_sums, _N_EXPONENTS, 2))):
        exponents = np.flatnonzero(limbs[1:, 0] | limbs[1:, 1]) + 1
        limb_exponents = exponents[:, None] - [_EXPONENT_BIAS - _LOW_LIMB_BITS, _EXPONENT_BIAS]
        is_finite = exponents.max(initial=0) < _OVERFLOW_EXPONENT
        sums.append(math.fsum(np.ldexp(limbs[exponents], limb_exponents).flat) if is_finite else math.nan)
    return sums

"""Counts the class weights that each rule of many lists is the first to match, using bitmaps of the rows.

An *item* is a set of one feature's bins, and a rule is an array of item numbers. Each block stores an int64
array of shape (n_bitmaps, ceil(n_rows / 64)), with one bit per row in each of these bitmaps:

- The *weight planes*, n_classes * n_weight_bits of them. Plane label * n_weight_bits + b has the rows of that
  class whose fixed-point weight has the bit b set.
- Item 0, which has all rows. It pads shorter rules, and alone it is the default rule.
- The items from 1 on.

A rule's rows are then a bitwise AND of items, and their weight is a sum of shifted population counts.
"""

import math
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np

from dasktree.data.blocks import Block
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import BaseQuery, Executor, SumQuery
from dasktree.engine.fixed_point import compute_safe_unit
from dasktree.utils.intrinsics import count_set_bits
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

TILE_WORDS = 256
"""The words of each bitmap that are processed together, so that they stay in cache for all lists."""
_WEIGHT_PRECISION_BITS = 20  # Of the smallest weight, unless the total would then overflow an int64.


class WeightEncoding(NamedTuple):
    """The fixed-point format of the sample weights: integers of `n_bits` bits, in multiples of `unit`."""

    n_bits: int
    unit: float


def choose_weight_encoding(executor: Executor) -> WeightEncoding:
    """Return the encoding with the fewest bits that keeps the weights' precision.

    Each bit costs a population count per rule, and integer weights need only a few. So a pass finds the range
    of the bits that any weight uses.
    """
    min_weight, max_weight = executor.metadata.weight_range or (1.0, 1.0)
    if min_weight == max_weight:
        return WeightEncoding(1, max_weight)
    safe_unit = compute_safe_unit(math.frexp(max_weight)[1], executor.metadata.n_rows)
    unit = max(2.0 ** (math.frexp(min_weight)[1] - _WEIGHT_PRECISION_BITS), safe_unit)
    used_bits = int(executor.run_query(_FindUsedWeightBits(unit))[0]) or 1
    lowest_bit = used_bits & -used_bits
    return WeightEncoding((used_bits // lowest_bit).bit_length(), unit * lowest_bit)


def _quantize_weights(block: Block, unit: float) -> Array:
    weights = np.ones(len(block)) if block.weight is None else block.weight
    return np.rint(weights / unit).astype(np.int64)


class _BitwiseOrQuery(BaseQuery):
    """Base class of the queries whose partial results are merged by bitwise OR."""

    merge: ClassVar[np.ufunc] = np.bitwise_or


@dataclass(frozen=True)
class _FindUsedWeightBits(_BitwiseOrQuery):
    """A query for the bitwise OR of all weights, as multiples of `unit`."""

    unit: float
    shape: tuple[int, ...] = (1,)

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        accumulator |= np.bitwise_or.reduce(_quantize_weights(state.block, self.unit))


@dataclass(frozen=True, eq=False)
class BuildBitmaps:
    """An update that builds each block's bitmaps. They replace the block's packed row statistics."""

    item_features: Array
    """The feature of each item from 1 on."""
    item_bins: Array
    """(n_items, n_bins): whether each item from 1 on contains each bin of its feature."""
    weight_encoding: WeightEncoding
    n_classes: int

    def get_shape(self, n_rows: int) -> tuple[int, int]:
        """Return the shape of the bitmaps of `n_rows` rows."""
        n_weight_planes = self.n_classes * self.weight_encoding.n_bits
        return n_weight_planes + 1 + len(self.item_features), (n_rows + 63) // 64

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        self.write_bitmaps(
            state.block, 0, state.packed_statistics.allocate(self.get_shape(len(state)), buffers)
        )

    def write_bitmaps(self, block: Block, first_bit: int, bitmaps: Array) -> None:
        """Write the block's rows to `bitmaps`, starting at `first_bit`, and clear all other bits."""
        weights = _quantize_weights(block, self.weight_encoding.unit)
        plane_masks = (
            (block.target == label) & (weights >> bit & 1 == 1)
            for label in range(self.n_classes)
            for bit in range(self.weight_encoding.n_bits)
        )
        item_masks = (
            contains_bin.take(block.get_bins(feature))
            for feature, contains_bin in zip(self.item_features, self.item_bins, strict=True)
        )
        bits = np.zeros(64 * bitmaps.shape[1], bool)
        for index, row_mask in enumerate(chain(plane_masks, [True], item_masks)):
            bits[first_bit : first_bit + len(block)] = row_mask
            bitmaps[index] = np.packbits(bits, bitorder="little").view(np.int64)


@dataclass(frozen=True, eq=False)
class GatherBitmaps(_BitwiseOrQuery):
    """A query for the bitmaps of all rows together. It is meant for small datasets."""

    update: BuildBitmaps
    shape: tuple[int, ...]

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        bitmaps = buffers.get_array("bitmaps", self.shape)
        self.update.write_bitmaps(state.block, state.block.first_row, bitmaps)
        accumulator |= bitmaps


@dataclass(frozen=True, eq=False)
class CountFirstMatches(SumQuery):
    """A query for the (n_lists, max_length, n_classes) fixed-point weights that each rule matches first."""

    lists: Array
    """(n_lists, max_length, max_conditions): the items of each rule of each list."""
    lengths: Array
    n_weight_bits: int
    shape: tuple[int, ...]

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        buffer = buffers.get_array("bitmap_tiles", (2, TILE_WORDS))
        _count_lists(
            state.packed_statistics.read(), self.lists, self.lengths, self.n_weight_bits, buffer, accumulator
        )


@kernel
def _count_lists(
    bitmaps: Array, lists: Array, lengths: Array, n_weight_bits: int, buffer: Array, counts: Array
) -> None:
    """Call `count_first_matches` for every tile and list.

    bitmaps : int64 (n_bitmaps, n_words), in.
    lists : int32 (n_lists, max_length, max_conditions), in.
    lengths : int64 (n_lists,), in.
    buffer : int64 (2, TILE_WORDS), overwritten.
    counts : int64 (n_lists, max_length, n_classes), in and out.
    """
    for first_word in range(0, bitmaps.shape[1], TILE_WORDS):
        for index in range(len(lists)):
            rules = lists[index, : lengths[index]]
            count_first_matches(bitmaps, first_word, rules, n_weight_bits, buffer, counts[index])


@helper
def count_first_matches(
    bitmaps: Array, first_word: int, rules: Array, n_weight_bits: int, buffer: Array, counts: Array
) -> None:
    """Add the weight of each row in the tile at `first_word` to the first rule of one list that matches it.

    bitmaps : int64 (n_bitmaps, n_words), in.
    rules : int32 (n_rules, max_conditions), in. Item numbers.
    buffer : int64 (2, TILE_WORDS), overwritten.
    counts : int64 (at least n_rules, n_classes), in and out.
    """
    n_words, n_planes = min(TILE_WORDS, bitmaps.shape[1] - first_word), counts.shape[1] * n_weight_bits
    unmatched, matched = buffer[0], buffer[1]
    unmatched[:n_words] = -1
    for rule in range(len(rules)):
        for condition in range(rules.shape[1]):
            item = bitmaps[n_planes + rules[rule, condition], first_word:]
            remaining = matched if condition else unmatched
            for word in range(n_words):
                matched[word] = remaining[word] & item[word]
        for word in range(n_words):
            unmatched[word] ^= matched[word]
        for plane in range(n_planes):
            plane_bits, n_set_bits = bitmaps[plane, first_word:], 0
            for word in range(n_words):
                n_set_bits += count_set_bits(matched[word] & plane_bits[word])
            counts[rule, plane // n_weight_bits] += n_set_bits << (plane % n_weight_bits)

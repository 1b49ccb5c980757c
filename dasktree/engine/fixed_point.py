"""Fixed-point encoding of per-row statistics, which makes sums independent of the order of addition.

Each row has several statistics: a count of 1, a weight (for boosting, the hessian), and one or more sums
(the weighted target, the negative gradient, or a weight per class). Each is rounded to an integer multiple
of a unit and stored in a bit field of an int64 word, so that one addition updates several statistics.
A histogram is an int64 (n_channels, n_bins) array, in which each word of a row is added to one channel.

There are two kinds of layout:

- An exact layout leaves enough high bits in every field for the sum over all rows. A statistic that needs
  more bits than remain is divided into several fields, each in a separate word.
- A quantized layout stores all statistics in one word, whose fields can only hold the sum of FLUSH_INTERVAL
  rows. After that many rows the accumulators are flushed into the histogram's wider fields. Values have few
  bits, so they are rounded stochastically, which keeps sums unbiased.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dasktree.utils.jit import helper, inlined, kernel
from dasktree.utils.random import random_uniform
from dasktree.utils.simd import VECTOR_WIDTH, convert_to_floats, load_vector, store_vector
from dasktree.utils.typing import Array

COUNT, WEIGHT, SUM = range(3)
"""The indices of the statistics. In classification, SUM + j is the weight of class j."""

_WORD_BITS = 63  # The sign bit is not counted.
_FLUSH_BITS = 13
FLUSH_INTERVAL = 2**_FLUSH_BITS - 1
"""The maximum number of rows that can be summed in a quantized word."""
_MIN_QUANTIZED_ROWS = 2**16  # Smaller datasets train quickly anyway, and benefit more from exact sums.
_EXACT_EXTRA_BITS = 12  # An exact layout uses this much extra precision instead of stochastic rounding.
_MAX_PRECISION_BITS = 120
_MIN_EXPONENT = -700  # This keeps every unit a normal float64.
_SIGNED_MASK = -1  # The mask of a field that extends to the sign bit of its word.
_MAX_ROUNDING_OFFSET = 1 - 2.0**-14  # Adding an offset to an integer must never round up to the next one.


class BitField(NamedTuple):
    """A part of one statistic, whose value is `(word >> shift & mask) * unit`."""

    statistic_index: int
    channel: int
    """The index of the histogram channel or, for a row's field, of the word."""
    shift: int
    mask: int
    unit: float = 1.0
    """The value of the field's least significant bit."""
    is_first: bool = True
    """Whether this is the first field of its statistic. Decoding adds the other fields to it."""


_FIELD_DTYPE = np.dtype([(name, np.float64 if name == "unit" else np.int64) for name in BitField._fields])


class Precision(NamedTuple):
    """The range of a statistic: magnitudes up to `2**max_exponent`, resolved to `n_bits` bits below that."""

    max_exponent: int
    n_bits: int


@dataclass(frozen=True, eq=False)
class FixedPointLayout:
    """The bit fields in which rows store their statistics and histograms store their sums."""

    row_fields: Array
    """The `BitField` records of a row's words."""
    histogram_fields: Array
    """The `BitField` records of a histogram bin. If the layout is quantized, the first ones correspond to
    `row_fields`, in the same order."""
    is_quantized: bool = False
    class_channels: Array = field(default_factory=lambda: np.empty(0, np.int64))
    """For each class, the channel of its rows' first word. Empty if that is channel 0 for all rows."""
    class_weights: Array = field(default_factory=lambda: np.empty(0))
    """For each class, the factor by which decoding multiplies its weight. Empty if there are no classes."""

    @cached_property
    def n_words(self) -> int:
        return int(self.row_fields["channel"].max()) + 1

    @cached_property
    def n_channels(self) -> int:
        return int(self.histogram_fields["channel"].max()) + 1

    @cached_property
    def n_statistics(self) -> int:
        return int(self.histogram_fields["statistic_index"].max()) + 1

    @cached_property
    def count_channels(self) -> tuple[int, int]:
        """The start and stop of the channels that hold counts. A bin is empty if all of those are zero."""
        channels = self.histogram_fields["channel"][self.histogram_fields["statistic_index"] == COUNT]
        return int(channels.min()), int(channels.max()) + 1

    @cached_property
    def compact_layout(self) -> FixedPointLayout:
        """The layout for summing the same words without flushing.

        If this layout is quantized, the compact one is only valid for up to FLUSH_INTERVAL rows.
        """
        if not self.is_quantized:
            return self
        fields = _add_default_weight(_from_records(self.row_fields))
        return FixedPointLayout(self.row_fields, _to_records(fields))

    def decode_node_sums(self, histograms: Array) -> Array:
        """Return (n_nodes, n_statistics) sums from one feature's (n_nodes, n_channels, n_bins) histograms."""
        return self.decode(histograms.sum(axis=2))

    def decode(self, packed_sums: Array) -> Array:
        """Convert int64 (..., n_channels) sums to float64 (..., n_statistics)."""
        n_channels = packed_sums.shape[-1]
        n_sums = packed_sums.size // n_channels
        by_channel = np.empty((n_channels, n_sums + VECTOR_WIDTH), np.int64)
        statistics = np.empty((self.n_statistics, n_sums + VECTOR_WIDTH))
        by_channel[:, :n_sums] = packed_sums.reshape(n_sums, n_channels).T
        _decode_statistics_kernel(self.histogram_fields, by_channel, n_sums, statistics)
        return statistics[:, :n_sums].T.reshape(*packed_sums.shape[:-1], self.n_statistics)


def compute_safe_unit(max_exponent: int, n_terms: int) -> float:
    """Return a fixed-point unit in which a sum of `n_terms` values up to `2**max_exponent` cannot overflow.

    The unit is a power of two and a normal float64. The sum stays below 2**62 units.
    """
    return 2.0 ** max(max_exponent + n_terms.bit_length() - 62, -1000)


def make_exact_layout(n_rows: int, precisions: Mapping[int, Precision]) -> FixedPointLayout:
    """Return an exact layout for the statistics in `precisions`. Without WEIGHT, every row has weight 1."""
    count_bits = n_rows.bit_length()
    value_bits = _WORD_BITS - count_bits
    # If the count fits, it takes the low bits of the last word instead of a separate word.
    count_shares_word = value_bits > count_bits
    fields: list[BitField] = []
    for position, (statistic_index, (max_exponent, n_bits)) in enumerate(precisions.items(), 1):
        reserved_bits = count_bits if count_shares_word and position == len(precisions) else 0
        n_words = -(-(min(n_bits, _MAX_PRECISION_BITS) + reserved_bits) // value_bits)
        for word_number in range(1, n_words + 1):
            shift = reserved_bits if word_number == n_words else 0
            unit = 2.0 ** (max(max_exponent, _MIN_EXPONENT) - word_number * value_bits + shift)
            fields.append(BitField(statistic_index, len(fields), shift, _SIGNED_MASK, unit))
    count_word = len(fields) - 1 if count_shares_word else len(fields)
    fields.append(BitField(COUNT, count_word, 0, 2**count_bits - 1))
    return FixedPointLayout(_to_records(fields), _to_records(_add_default_weight(fields)))


def make_precise_layout(n_rows: int, precisions: Mapping[int, Precision]) -> FixedPointLayout:
    """Return an exact layout for `precisions` that are only sufficient with stochastic rounding."""
    exact_precisions = {
        statistic_index: Precision(max_exponent, n_bits + _EXACT_EXTRA_BITS)
        for statistic_index, (max_exponent, n_bits) in precisions.items()
    }
    return make_exact_layout(n_rows, exact_precisions)


def make_fastest_layout(n_rows: int, precisions: Mapping[int, Precision]) -> FixedPointLayout:
    """Return a quantized layout if it is faster and precise enough, and otherwise an exact one.

    Use it for statistics that tolerate stochastic rounding. `precisions` lists SUM, then optionally WEIGHT.
    """
    exact_layout = make_precise_layout(n_rows, precisions)
    count_bits = n_rows.bit_length()
    value_bits = min((_WORD_BITS - _FLUSH_BITS) // len(precisions) - _FLUSH_BITS, _WORD_BITS - count_bits)
    is_too_coarse = any(precision.n_bits > value_bits for precision in precisions.values())
    if n_rows < _MIN_QUANTIZED_ROWS or exact_layout.n_words == 1 or is_too_coarse:
        return exact_layout

    row_fields = [BitField(COUNT, 0, 0, FLUSH_INTERVAL)]
    histogram_fields = [BitField(COUNT, 0, 0, 2**count_bits - 1)]
    count_shares_channel = 2 * count_bits + value_bits <= _WORD_BITS
    field_bits = value_bits + _FLUSH_BITS
    # SUM may be negative, so it comes last and takes the highest bits.
    for position, (statistic_index, precision) in enumerate(reversed(list(precisions.items()))):
        unit = 2.0 ** (max(precision.max_exponent, _MIN_EXPONENT) - value_bits)
        mask = _SIGNED_MASK if statistic_index == SUM else 2**field_bits - 1
        row_fields.append(BitField(statistic_index, 0, _FLUSH_BITS + position * field_bits, mask, unit))
        channel = position if count_shares_channel else position + 1
        shift = 0 if channel else count_bits
        histogram_fields.append(BitField(statistic_index, channel, shift, _SIGNED_MASK, unit))
    return FixedPointLayout(
        _to_records(row_fields), _to_records(_add_default_weight(histogram_fields)), is_quantized=True
    )


def make_class_count_layout(n_rows: int, class_weights: Array) -> tuple[FixedPointLayout, Array]:
    """Return a layout that counts unweighted rows by class, and the word that a row of each class adds.

    Several classes share each channel.
    """
    count_bits = n_rows.bit_length()
    channels, positions = np.divmod(np.arange(len(class_weights)), _WORD_BITS // count_bits)
    shifts = positions * count_bits
    fields: list[BitField] = []
    for label, (channel, shift) in enumerate(zip(channels, shifts, strict=True)):
        count_field = BitField(COUNT, channel, shift, 2**count_bits - 1)
        fields += [count_field, *_make_class_fields(count_field, label, class_weights)]
    layout = FixedPointLayout(
        row_fields=_to_records(fields[:1]),
        histogram_fields=_to_records(fields),
        class_channels=channels if channels.any() else channels[:0],
        class_weights=class_weights,
    )
    return layout, 1 << shifts


def make_class_weight_layout(
    n_rows: int, weight_precision: Precision, class_weights: Array
) -> FixedPointLayout:
    """Return a layout that sums the counts and weights of each class in separate channels."""
    layout = make_exact_layout(n_rows, {WEIGHT: weight_precision})
    class_channels = np.arange(len(class_weights)) * layout.n_words
    fields = []
    for label, first_channel in enumerate(class_channels.tolist()):
        for row_field in _from_records(layout.row_fields):
            class_field = row_field._replace(channel=first_channel + row_field.channel)
            if class_field.statistic_index == COUNT:
                fields.append(class_field)
            else:
                fields += _make_class_fields(class_field, label, class_weights)
    return replace(
        layout,
        histogram_fields=_to_records(fields),
        class_channels=class_channels,
        class_weights=class_weights,
    )


def make_label_layout(n_labels: int, unit: float) -> FixedPointLayout:
    """Return a layout that decodes histograms with one channel of weights per label.

    It cannot encode rows. COUNT decodes to the same value as WEIGHT.
    """
    fields = [
        BitField(statistic_index, label, 0, _SIGNED_MASK, unit)
        for label in range(n_labels)
        for statistic_index in (COUNT, WEIGHT, SUM + label)
    ]
    return FixedPointLayout(_to_records([]), _to_records(fields), class_weights=np.ones(n_labels))


def _make_class_fields(source: BitField, label: int, class_weights: Array) -> list[BitField]:
    """Return the fields that add `source` to the total weight and to the weight of class `label`.

    The class weight is folded into the unit, so it costs nothing per row.
    """
    unit = source.unit * class_weights[label]
    return [source._replace(statistic_index=index, unit=unit) for index in (WEIGHT, SUM + label)]


def _add_default_weight(fields: list[BitField]) -> list[BitField]:
    """Return `fields`, extended so that WEIGHT decodes to the count if no field stores a weight."""
    if any(bit_field.statistic_index == WEIGHT for bit_field in fields):
        return fields
    count_fields = [bit_field for bit_field in fields if bit_field.statistic_index == COUNT]
    return fields + [bit_field._replace(statistic_index=WEIGHT) for bit_field in count_fields]


def _to_records(fields: Sequence[BitField]) -> Array:
    """Convert `fields` to a structured array for kernels, and set `is_first` from their order."""
    records, seen_statistics = [], set()
    for bit_field in fields:
        records.append((*bit_field[:-1], bit_field.statistic_index not in seen_statistics))
        seen_statistics.add(bit_field.statistic_index)
    return np.array(records, _FIELD_DTYPE)


def _from_records(records: Array) -> list[BitField]:
    return list(map(BitField._make, records.tolist()))


@kernel
def encode_statistics(
    row_fields: Array, statistics: Array, rounding_offsets: Array, start: int, packed_statistics: Array
) -> None:
    """Encode the statistics of a chunk of rows as fixed-point words.

    row_fields : BitField records, in.
    statistics : float64 (n_roots, n_statistics, n_rows), in and out. It is left holding the rounding errors.
    rounding_offsets : float64 (at least n_rows,), in. Added to each value, in units, before rounding down.
    packed_statistics : int64 (n_roots, n_words, at least start + n_rows), out. Written from column `start`.
    """
    n_rows = statistics.shape[2]
    for root in range(len(packed_statistics)):
        for word_index in range(packed_statistics.shape[1]):
            packed_statistics[root, word_index, start : start + n_rows] = 0
        for bit_field in row_fields:
            words = packed_statistics[root, bit_field["channel"], start:]
            shift, unit = bit_field["shift"] & 63, bit_field["unit"]
            if bit_field["statistic_index"] == COUNT:
                for row in range(n_rows):
                    words[row] += 1 << shift
                continue
            remainders, scale = statistics[root, bit_field["statistic_index"]], 1.0 / unit
            for row in range(n_rows):
                n_units = np.floor(remainders[row] * scale + rounding_offsets[row])
                remainders[row] -= n_units * unit
                words[row] += np.int64(n_units) << shift


@kernel
def draw_row_uniforms(seed: int, first_row: int, rows: Array, uniforms: Array) -> None:
    """Draw a number in [0, 1) for each row, by global row index. Adding it to an integer never rounds up.

    rows : uint32 (n_rows,), in. The indices minus `first_row`, or empty if they are consecutive.
    uniforms : float64 (n_rows,), out.
    """
    for index in range(len(uniforms)):
        row = first_row + (rows[index] if len(rows) else index)
        uniforms[index] = random_uniform(seed, row) * _MAX_ROUNDING_OFFSET


@inlined
def decode_statistics(
    fields: Array, first_statistic: int, packed_sums: Array, n_sums: int, statistics: Array
) -> None:
    """Convert the first `n_sums` fixed-point sums to floats, for the statistics from `first_statistic` on.

    fields : BitField records, in. The layout's `histogram_fields`.
    packed_sums : int64 (n_channels, capacity), in.
    statistics : float64 (n_statistics, capacity), out.

    `capacity` must be at least `n_sums` rounded up to a multiple of VECTOR_WIDTH.
    """
    for bit_field in fields:
        words, values = packed_sums[bit_field["channel"]], statistics[bit_field["statistic_index"]]
        is_first = bit_field["is_first"]
        shift, mask, unit = bit_field["shift"] & 63, bit_field["mask"], bit_field["unit"]
        for start in range(0, n_sums if bit_field["statistic_index"] >= first_statistic else 0, VECTOR_WIDTH):
            decoded = convert_to_floats(load_vector(words, start) >> shift & mask) * unit
            store_vector(values, start, decoded if is_first else load_vector(values, start) + decoded)


@kernel
def _decode_statistics_kernel(fields: Array, packed_sums: Array, n_sums: int, statistics: Array) -> None:
    """Make `decode_statistics` callable from Python."""
    decode_statistics(fields, COUNT, packed_sums, n_sums, statistics)


@helper
def flush_accumulators(
    row_fields: Array, histogram_fields: Array, start: int, stop: int, accumulators: Array, histogram: Array
) -> None:
    """Add the quantized sums of the bins from `start` to `stop` to a histogram, and reset them to zero.

    row_fields, histogram_fields : BitField records of a quantized layout, in.
    accumulators : int64 (n_bins,), in and out.
    histogram : int64 (n_channels * n_bins,), in and out.
    """
    words = accumulators[start:stop]
    for field_index in range(len(row_fields)):
        source, target = row_fields[field_index], histogram_fields[field_index]
        channel = histogram[target["channel"] * len(accumulators) + start :]
        source_shift, mask, target_shift = source["shift"] & 63, source["mask"], target["shift"] & 63
        for bin_index in range(len(words)):
            channel[bin_index] += ((words[bin_index] >> source_shift) & mask) << target_shift
    words[:] = 0

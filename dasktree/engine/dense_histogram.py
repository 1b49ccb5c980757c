"""The innermost loop of histogram construction, which adds rows to every column of one tile.

A tile is the row-major bins of up to TILE_WIDTH columns. The loop prefetches rows, and reads four adjacent
bins (a quad) with one load. A word is an int64 that packs a row's fixed-point statistics.
"""

from dasktree.data.blocks import MAX_PREFETCH_DISTANCE, TILE_WIDTH
from dasktree.data.metadata import DENSE_BIN_COUNT
from dasktree.utils.intrinsics import get_item_bits, prefetch
from dasktree.utils.jit import helper, inlined, signed, unsigned
from dasktree.utils.typing import Array

_PREFETCH_UPDATES = 3000  # This many histogram updates take about as long as one access to main memory.

# A histogram index is a bin plus its feature's offset. The modes of adding the offset, fastest first:
_CONSTANT_OFFSETS = 0  # Every feature has DENSE_BIN_COUNT bins, so the offsets are compile-time constants.
_PACKED_OFFSETS = 1  # All indices fit in 16 bits, so one 64-bit addition serves a whole quad.
_SEPARATE_OFFSETS = 2  # Each feature's offset is loaded and added separately.


@helper
def add_dense_rows(
    rows: Array,
    quads: Array,
    quads_per_row: int,
    bin_offsets: Array,
    words: Array,
    labels: Array,
    class_offsets: Array,
    workspace: Array,
    sums: Array,
) -> None:
    """Add the word of each of `rows` to `sums` at each column's offset plus its bin.

    rows : uint32 (n_rows,), in. MAX_PREFETCH_DISTANCE entries after its end must be readable.
    quads : uint32 or uint64, in. The tile's bins, in which a row starts at `row * quads_per_row`.
    bin_offsets : int64 (n_columns + 1,), in. The columns' offsets, plus the constant `bin_offsets[0]`.
    words : int64 (n_block_rows,), in.
    labels : uint16 (n_block_rows,), in. The class indices, or empty if they do not select the channel.
    class_offsets : int64 (n_classes,), in. Where each class's channel starts in `sums`.
    workspace : int64 (at least TILE_WIDTH // 4,), overwritten.
    sums : int64, in and out. The flat histogram.
    """
    has_byte_bins, has_constant_offsets = get_item_bits(quads) == 32, True
    packed_offsets = workspace[: TILE_WIDTH // 4]
    packed_offsets[:] = 0
    for column in range(len(bin_offsets) - 1):
        offset = bin_offsets[column] - bin_offsets[0]
        has_constant_offsets &= offset == column * DENSE_BIN_COUNT
        packed_offsets[column // 4] |= offset << _get_bin_shift(column % 4, has_byte_bins)
    # Each call is inlined with a constant mode, which compiles to three specialized loops.
    args = rows, quads, quads_per_row, len(bin_offsets) - 1, words, labels, class_offsets
    if has_byte_bins and has_constant_offsets:
        _add_rows_in_mode(*args, _CONSTANT_OFFSETS, packed_offsets, sums)
    elif has_byte_bins or bin_offsets[-1] - bin_offsets[0] <= 2**16:
        _add_rows_in_mode(*args, _PACKED_OFFSETS, packed_offsets, sums)
    else:
        _add_rows_in_mode(*args, _SEPARATE_OFFSETS, bin_offsets, sums)


@inlined
def _get_bin_shift(position: int, has_byte_bins: bool) -> int:
    """Return the bit position of a quad's bin after the quad is widened to 16 bits per bin.

    Widening bytes takes the fewest instructions if it swaps the two middle bins.
    """
    return 16 * (3 - position if has_byte_bins and 0 < position < 3 else position)


@inlined
def _add_rows_in_mode(
    rows: Array,
    quads: Array,
    quads_per_row: int,
    n_columns: int,
    words: Array,
    labels: Array,
    class_offsets: Array,
    mode: int,
    offsets: Array,
    sums: Array,
) -> None:
    """Run the inner loop of `add_dense_rows`. `offsets` is by quad or by column, according to `mode`."""
    n_full_quads, n_last_columns = n_columns >> 2, n_columns & 3
    distance = min(_PREFETCH_UPDATES // (n_columns + 4), MAX_PREFETCH_DISTANCE)
    for index in range(min(len(rows), distance)):
        prefetch(quads, unsigned(rows[index]) * quads_per_row)
        prefetch(words, unsigned(rows[index]))
    for index in range(len(rows)):
        future_row, row = unsigned(rows[unsigned(index + distance)]), unsigned(rows[index])
        prefetch(quads, future_row * quads_per_row)
        prefetch(words, future_row)
        word, first_quad, class_offset = words[row], row * quads_per_row, 0
        if len(labels):
            prefetch(labels, future_row)
            class_offset = class_offsets[labels[row]]
        # A constant bound with an early exit makes the compiler unroll the loop.
        for quad_index in range(TILE_WIDTH // 4):
            if quad_index >= n_full_quads:
                break
            _add_quad(quads, first_quad, quad_index, 4, word, class_offset, mode, offsets, sums)
        if n_last_columns:
            _add_quad(
                quads, first_quad, n_full_quads, n_last_columns, word, class_offset, mode, offsets, sums
            )


@inlined
def _add_quad(
    quads: Array,
    first_quad: int,
    quad_index: int,
    n_columns: int,
    word: int,
    class_offset: int,
    mode: int,
    offsets: Array,
    sums: Array,
) -> None:
    """Add `word` to the bins of the first `n_columns` columns of one of a row's quads."""
    has_byte_bins, quad = get_item_bits(quads) == 32, signed(quads[first_quad + unsigned(quad_index)])
    if mode == _PACKED_OFFSETS:
        widened_quad = quad & 0xFF00FF | (quad & 0xFF00FF00) << 24 if has_byte_bins else quad
        quad = widened_quad + offsets[unsigned(quad_index)]
    for position in range(4):
        if position and position >= n_columns:
            break
        column = 4 * quad_index + position
        if mode == _CONSTANT_OFFSETS:
            bin_index = column * DENSE_BIN_COUNT + (quad >> 8 * position & 0xFF)
        else:
            bin_index = quad >> _get_bin_shift(position, has_byte_bins) & 0xFFFF
        column_offset = offsets[unsigned(column)] - offsets[0] if mode == _SEPARATE_OFFSETS else 0
        sums[unsigned(class_offset + bin_index + column_offset)] += word

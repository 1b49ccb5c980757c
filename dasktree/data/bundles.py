"""Feature bundling: stores several features in one column of a block, without loss.

A bundle is a group of features that take at most MAX_CODES distinct combinations of bins in a block. Its
column holds the number of each row's combination, called a code. This covers mutually exclusive features,
such as a one-hot encoding, and also small independent ones, such as eight flags. A histogram then needs one
update per bundle instead of one per feature. A plain feature has its own column, whose codes are its bins.

Each block is bundled separately, from all of its rows, so there are no conflicts and no model depends on the
bundles. The cost is about one table lookup per row and feature.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from dasktree.data.metadata import BIN_DTYPES, DatasetMetadata
from dasktree.utils.jit import helper, inlined, kernel_for, signed, unsigned
from dasktree.utils.typing import Array

MAX_CODES = 256
_MAX_BUNDLED_BINS = MAX_CODES // 2  # A feature with more bins leaves no codes for a second one.
_MIN_BLOCK_ROWS = 2**12  # In a smaller block, the tables would outweigh the saving.
_MAX_COLUMN_FRACTION = 3 / 4  # With more columns than this, decoding costs more than bundling saves.
_INDICATOR_BINS = 3  # Two values, and the bin for missing values.
_N_OPEN_BUNDLES = 8  # A feature is tried in only this many of the latest bundles.
_STRIP_ROWS = 128  # This many rows stay in the L1 cache while they are decoded.
_UNSEEN = -1
_EMPTY_TABLES = (
    np.empty((0, MAX_CODES), np.uint8),
    np.empty(0, np.int32),
    np.empty((0, 3), np.int32),
    np.empty((0, 2), np.int64),
)


class FeatureBundles(NamedTuple):
    """The mapping between a block's features and its columns. The plain features have the first columns.

    The last three arrays convert a tile's histogram by code into a histogram by global bin. With `prefix[i]`
    as the histogram's sum over the first i of the tile's `summed_codes`, each term adds a difference of two
    prefixes to a bin. A feature's most common bin is its bundle's total minus its other bins, so a one-hot
    encoding costs a few additions per feature.
    """

    feature_columns: Array
    """int64 (n_features,). The column that stores each feature."""
    plain_features: Array
    """int64 (n_plain,), ascending."""
    code_offsets: Array
    """int64 (n_columns + 1,). Where each column starts in a histogram by code."""
    bin_tables: Array
    """uint8 (n_features, MAX_CODES). A bundled feature's bin for each code."""
    summed_codes: Array
    """int32. Indices into a tile's histogram by code, concatenated over the tiles."""
    terms: Array
    """int32 (n_terms, 3). A global bin, and the indices of the prefixes to add to it and to subtract."""
    tile_offsets: Array
    """int64 (n_tiles + 1, 2). Where each tile starts in `summed_codes` and in `terms`."""

    @classmethod
    def make_trivial(cls, metadata: DatasetMetadata) -> Self:
        """Return the mapping in which every feature is plain. Its last four arrays are empty."""
        features = np.arange(len(metadata.columns))
        return cls(features, features, np.array(metadata.bin_offsets), *_EMPTY_TABLES)

    @property
    def n_columns(self) -> int:
        return len(self.code_offsets) - 1

    @property
    def is_trivial(self) -> bool:
        return not len(self.bin_tables)

    def count_tile_codes(self, tile_width: int) -> int:
        """Return the largest size of a tile's histogram by code."""
        if self.n_columns <= tile_width:
            return int(self.code_offsets[-1])
        return int(np.diff(self.code_offsets[::tile_width], append=self.code_offsets[-1]).max())

    def is_plain(self, feature: int) -> bool:
        return self.feature_columns[feature] < len(self.plain_features)


@inlined
def decode_bin(bundles: FeatureBundles, feature: int, code: int) -> int:
    """Return the bin of `feature` in a row whose column holds `code`."""
    if bundles.feature_columns[feature] < len(bundles.plain_features):
        return signed(code)
    return signed(bundles.bin_tables[feature, unsigned(code)])


@helper
def add_code_sums_to_bins(
    bundles: FeatureBundles,
    bin_offsets: Array,
    tile: int,
    tile_width: int,
    first_bin: int,
    prefixes: Array,
    code_sums: Array,
    bin_sums: Array,
) -> None:
    """Add a tile's histogram by code to a histogram by global bin, and reset the former to zero.

    bin_offsets : int64 (n_features + 1,), in. The first global bin of each feature.
    prefixes : int64 (len(bundles.summed_codes) + 1,), overwritten.
    code_sums : int64 (n_tile_codes,), in and out.
    bin_sums : int64 (n_bins,), in and out. It covers some whole features, from the global bin `first_bin`.
    """
    first_column = tile * tile_width
    for column in range(first_column, min(first_column + tile_width, len(bundles.plain_features))):
        feature = bundles.plain_features[column]
        if first_bin <= bin_offsets[feature] < first_bin + len(bin_sums):
            source = code_sums[bundles.code_offsets[column] - bundles.code_offsets[first_column] :]
            target = bin_sums[bin_offsets[feature] - first_bin : bin_offsets[feature + 1] - first_bin]
            for bin_index in range(len(target)):
                target[bin_index] += source[bin_index]
    starts, stops = bundles.tile_offsets[tile], bundles.tile_offsets[tile + 1]
    codes, terms = bundles.summed_codes[starts[0] : stops[0]], bundles.terms[starts[1] : stops[1]]
    prefixes[0] = prefix = 0  # A prefix may overflow, which leaves the differences correct.
    for index in range(len(codes)):
        prefix += code_sums[unsigned(codes[index])]
        prefixes[index + 1] = prefix
    for term in terms:
        if unsigned(term[0] - first_bin) < unsigned(len(bin_sums)):
            bin_sums[unsigned(term[0] - first_bin)] += (
                prefixes[unsigned(term[1])] - prefixes[unsigned(term[2])]
            )
    for code in range(len(code_sums)):
        code_sums[code] = 0


@dataclass
class _Bundle:
    codes: Array
    """uint8 (n_rows,)."""
    example_rows: Array
    """For each code, a row that has it."""
    features: list[int] = field(default_factory=list)


def bundle_features(
    metadata: DatasetMetadata, column_bins: Array, tile_width: int
) -> tuple[FeatureBundles, Array] | None:
    """Return the bundles of (n_features, n_rows) `column_bins`, and the (n_columns, n_rows) codes.

    Return None if the block is small, or if bundling would remove few columns.
    """
    n_features, n_rows = column_bins.shape
    candidates = np.flatnonzero(metadata.n_bins <= _MAX_BUNDLED_BINS)
    max_columns = _MAX_COLUMN_FRACTION * n_features
    if n_rows < _MIN_BLOCK_ROWS or n_features - len(candidates) + 1 > max_columns:
        return None
    # The indicators come first and in order, which keeps a one-hot encoding together. The others pack best
    # from the largest to the smallest.
    n_bins = metadata.n_bins[candidates]
    candidates = candidates[np.where(n_bins <= _INDICATOR_BINS, -MAX_CODES, -n_bins).argsort(kind="stable")]
    packed = _pack_features(metadata, column_bins, candidates)
    bundles = [bundle for bundle in packed if len(bundle.features) > 1]
    bundled_features = [feature for bundle in bundles for feature in bundle.features]
    plain_features = np.delete(np.arange(n_features), bundled_features)
    if len(plain_features) + len(bundles) > max_columns:
        return None
    columns = [column_bins[feature] for feature in plain_features] + [bundle.codes for bundle in bundles]
    mapping = _make_mapping(metadata, column_bins, plain_features, bundles, tile_width)
    return mapping, np.stack(columns, dtype=column_bins.dtype)


def _make_mapping(
    metadata: DatasetMetadata,
    column_bins: Array,
    plain_features: Array,
    bundles: list[_Bundle],
    tile_width: int,
) -> FeatureBundles:
    n_features, n_plain = len(column_bins), len(plain_features)
    # Columns of equal size have the fastest histogram kernel.
    n_codes = np.append(metadata.n_bins[plain_features].clip(MAX_CODES), np.full(len(bundles), MAX_CODES))
    code_offsets = np.append(0, n_codes.cumsum())
    feature_columns, bin_tables = np.empty(n_features, np.int64), np.zeros((n_features, MAX_CODES), np.uint8)
    feature_columns[plain_features] = np.arange(n_plain)
    tile_sizes = np.zeros((-(-len(n_codes) // tile_width), 2), np.int64)
    all_codes, all_terms = [], []
    for column, bundle in enumerate(bundles, n_plain):
        features, tile = np.sort(bundle.features), column // tile_width
        tables = column_bins[np.ix_(features, bundle.example_rows)]
        feature_columns[features], bin_tables[features, : tables.shape[1]] = column, tables
        codes, terms = _plan_sums(metadata.bin_offsets[features, None] + tables)
        terms[:, 1:] += tile_sizes[tile, 0]
        tile_sizes[tile] += len(codes), len(terms)
        all_codes.append(codes + code_offsets[column] - code_offsets[tile * tile_width])
        all_terms.append(terms)
    return FeatureBundles(
        feature_columns,
        plain_features,
        code_offsets,
        bin_tables,
        summed_codes=np.concatenate(all_codes, dtype=np.int32),
        terms=np.concatenate(all_terms, dtype=np.int32),
        tile_offsets=np.cumulative_sum(tile_sizes, axis=0, include_initial=True),
    )


def _plan_sums(global_bins: Array) -> tuple[Array, Array]:
    """Return the `summed_codes` and `terms` of a bundle, given each feature's global bin for each code."""
    n_features, n_codes = global_bins.shape
    common_bins = np.sort(global_bins, axis=1)[:, n_codes // 2]  # A bin with most of the codes is the median.
    feature_indices, codes = (global_bins != common_bins[:, None]).nonzero()
    code_bins = global_bins[feature_indices, codes]
    # The list starts with all codes, for the total. The codes of each other bin follow, feature by feature.
    bins, bin_sizes = np.unique(code_bins, return_counts=True)
    bin_stops, feature_sizes = (
        n_codes + bin_sizes.cumsum(),
        np.bincount(feature_indices, minlength=n_features),
    )
    feature_stops = n_codes + feature_sizes.cumsum()
    terms = [
        np.column_stack([bins, bin_stops, bin_stops - bin_sizes]),
        np.column_stack([common_bins, np.full(n_features, n_codes), np.zeros(n_features, np.int64)]),
        np.column_stack([common_bins, feature_stops - feature_sizes, feature_stops]),
    ]
    return np.append(np.arange(n_codes), codes[code_bins.argsort()]), np.concatenate(terms)


def _pack_features(metadata: DatasetMetadata, column_bins: Array, features: Array) -> list[_Bundle]:
    """Add each of `features` to the first open bundle in which it fits, or else to a new one."""
    n_rows = column_bins.shape[1]
    bundles: list[_Bundle] = []
    pair_codes, example_rows = (
        np.empty(MAX_CODES * _MAX_BUNDLED_BINS, np.int16),
        np.empty(MAX_CODES, np.int64),
    )
    zero_codes, joint_codes = np.zeros(n_rows, np.uint8), np.empty(n_rows, np.uint8)
    for feature in features.tolist():
        new_bundle = _Bundle(zero_codes, example_rows[:0])
        pair_table = pair_codes[: MAX_CODES * metadata.n_bins[feature]]
        for bundle in (*bundles[-_N_OPEN_BUNDLES:], new_bundle):
            if n_codes := _join_codes(
                bundle.codes, column_bins[feature], pair_table, example_rows, joint_codes
            ):
                break
        if bundle is new_bundle:
            bundle.codes = np.empty(n_rows, np.uint8)
            bundles.append(bundle)
        bundle.codes, joint_codes = joint_codes, bundle.codes
        bundle.example_rows = example_rows[:n_codes].copy()
        bundle.features.append(feature)
    return bundles


@kernel_for(BIN_DTYPES, "bins")
def _join_codes(codes: Array, bins: Array, pair_codes: Array, example_rows: Array, joint_codes: Array) -> int:
    """Number the distinct (code, bin) pairs. Return their count, or 0 as soon as it exceeds MAX_CODES.

    codes : uint8 (n_rows,), in.
    bins : uint8 or uint16 (n_rows,), in.
    pair_codes : int16 (n_bins * MAX_CODES,), overwritten.
    example_rows : int64 (MAX_CODES,), out. The first row of each pair.
    joint_codes : uint8 (n_rows,), out.
    """
    pair_codes[:] = _UNSEEN
    n_codes = 0
    for row in range(len(codes)):
        pair = unsigned(signed(bins[row]) * MAX_CODES + codes[row])
        if pair_codes[pair] == _UNSEEN:
            if n_codes == MAX_CODES:
                return 0
            pair_codes[pair], example_rows[n_codes] = n_codes, row
            n_codes += 1
        joint_codes[row] = pair_codes[pair]
    return n_codes


@kernel_for(BIN_DTYPES, "code_tiles", "bin_tiles")
def decode_tiles(bundles: FeatureBundles, code_tiles: Array, bin_tiles: Array) -> None:
    """Convert row-major tiles of columns to tiles of features.

    code_tiles : uint8 or uint16 (n_code_tiles, n_rows, width), in.
    bin_tiles : the same dtype (n_bin_tiles, n_rows, width), out. The padding of the last tile is not written.
    """
    for start in range(0, code_tiles.shape[1], _STRIP_ROWS):
        for feature in range(len(bundles.feature_columns)):
            code_tile, code_column = divmod(bundles.feature_columns[feature], code_tiles.shape[2])
            bin_tile, bin_column = divmod(feature, bin_tiles.shape[2])
            codes = code_tiles[code_tile, start : start + _STRIP_ROWS, code_column]
            bins = bin_tiles[bin_tile, start:, bin_column]
            for row in range(len(codes)):
                bins[row] = decode_bin(bundles, feature, codes[row])

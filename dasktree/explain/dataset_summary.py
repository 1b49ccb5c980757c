"""The summary of a `Dataset` as a frame, as text and as HTML: its size, its target and a row per feature.

Everything is derived from the bin counts and the metadata, so the source data is not read again.
"""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dasktree.data.metadata import DatasetMetadata
from dasktree.explain.formatting import (
    describe_unlabeled_rows,
    escape_unprintable,
    format_range,
    get_type_name,
)
from dasktree.io.base import NO_TARGET
from dasktree.model.schema import Column
from dasktree.utils.typing import Array

_MAX_CLASSES = 8
_MAX_DISPLAYED_FEATURES = 100
_MAX_EXAMPLE_CATEGORIES = 3
_MAX_CATEGORY_LENGTH = 24
_COUNT_COLUMNS = ("nulls", "categories", "bins")
_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB")


@dataclass(frozen=True, eq=False)
class DatasetSummary:
    """Formats the bin counts of a dataset."""

    metadata: DatasetMetadata
    counts: Array
    """The number of rows in each bin of every feature, followed by the number of rows in each class."""

    def to_frame(self) -> pd.DataFrame:
        """Return the frame of `Dataset.summary`, whose column names are public."""
        columns = self.metadata.columns
        rows = [self._summarize_feature(feature, column) for feature, column in enumerate(columns)]
        names = pd.Index([column.name for column in columns], name="feature")
        return pd.DataFrame(rows, names).astype({"levels": "Int64"})

    def to_text(self) -> str:
        """Return the header and a table of the features, with the counts aligned to the right."""
        frame, footer = self._build_display_frame()
        padded_columns = []
        for name in frame.columns:
            cells = [name, *frame[name]]
            width = max(map(len, cells))
            pad = str.rjust if name in _COUNT_COLUMNS else str.ljust
            padded_columns.append([pad(cell, width) for cell in cells])
        rows = ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]
        return "\n".join([*self._format_header(), "", *rows, *footer])

    def to_html(self) -> str:
        """Return the content of `to_text` as an HTML fragment for notebooks."""
        frame, footer = self._build_display_frame()
        header_html = "<br>".join(map(html.escape, self._format_header()))
        footer_html = "<br>".join(map(html.escape, footer))
        body = f"<p>{header_html}</p>{frame.to_html(index=False)}<p>{footer_html}</p>"
        # These classes stop notebooks from rendering the text between two dollar signs as LaTeX.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _summarize_feature(self, feature: int, column: Column) -> dict[str, Any]:
        # Bin 0 holds the missing values. A categorical feature's last bin holds its rare categories.
        bins = self.metadata.get_bin_slice(feature)
        n_missing, bin_counts = self.counts[bins][0], self.counts[bins][1:]
        nonempty_bins = np.flatnonzero(bin_counts)
        n_categories, values = len(column.categories), ""
        if column.type.is_categorical:
            n_categories = int(np.count_nonzero(bin_counts[:-1]))
            values = self._format_frequent_categories(column, bin_counts)
        elif len(nonempty_bins):
            min_key = self.metadata.bin_min[bins][1 + nonempty_bins[0]]
            max_key = self.metadata.bin_max[bins][1 + nonempty_bins[-1]]
            values = format_range(column, min_key, max_key)
        return {
            "type": get_type_name(column),
            "nulls": n_missing,
            "levels": n_categories if column.type.has_categories else None,
            "bins": len(nonempty_bins),
            "values": values.strip(),
        }

    def _format_frequent_categories(self, column: Column, bin_counts: Array) -> str:
        category_counts, n_pooled_rows = bin_counts[:-1], bin_counts[-1]
        text = ", ".join(
            escape_unprintable(column.categories[index])[:_MAX_CATEGORY_LENGTH]
            for index in np.argsort(-category_counts, kind="stable")[:_MAX_EXAMPLE_CATEGORIES]
            if category_counts[index]
        )
        if np.count_nonzero(bin_counts) > _MAX_EXAMPLE_CATEGORIES:
            text += ", ..."
        if column.has_pooled_categories:
            text += f" (rare categories are pooled: {n_pooled_rows / self.metadata.n_rows:.1%} of rows)"
        return text

    def _format_header(self) -> list[str]:
        metadata, target = self.metadata, self.metadata.target
        binned_size = _format_bytes(metadata.n_rows * metadata.row_bytes)
        size_line = f"{metadata.n_rows:,} rows and {len(metadata.columns):,} features, {binned_size} binned"
        if target.column.name == NO_TARGET:
            return [size_line]
        target_line = f"Target {escape_unprintable(target.name or 'y')}: {target.column.type.plural_name}"
        if target.classes is not None:
            class_counts = self.counts[metadata.bin_offsets[-1] :]
            target_line += f", {np.count_nonzero(class_counts):,} distinct values"
            if len(class_counts) <= _MAX_CLASSES:
                distribution = ", ".join(
                    f"{escape_unprintable(label)} {count / metadata.n_rows:.1%}"
                    for label, count in zip(target.classes.tolist(), class_counts, strict=True)
                )
                target_line += f" ({distribution})"
        return [size_line, target_line, *describe_unlabeled_rows(metadata.n_unlabelled)]

    def _build_display_frame(self) -> tuple[pd.DataFrame, list[str]]:
        """Return the first features with every cell as a string, and a footer line if any are omitted."""
        full_frame = self.to_frame()
        frame = full_frame[:_MAX_DISPLAYED_FEATURES]
        frame = frame.rename(index=escape_unprintable, columns={"levels": "categories"}).reset_index()
        for name in _COUNT_COLUMNS:
            frame[name] = ["" if pd.isna(count) else f"{count:,}" for count in frame[name]]
        n_omitted = len(full_frame) - len(frame)
        return frame, [f"... and {n_omitted:,} more. summary() lists all features."] if n_omitted else []


def _format_bytes(n_bytes: int) -> str:
    unit_index = min((len(str(n_bytes)) - 1) // 3, len(_BYTE_UNITS) - 1)
    return f"{n_bytes / 1000**unit_index:.3g} {_BYTE_UNITS[unit_index]}"

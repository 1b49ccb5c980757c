"""Parquet files: partitioning by row group, and reading with bounded memory."""

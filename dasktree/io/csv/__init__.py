"""CSV and TSV files: dialect detection, type inference across files, and reading."""

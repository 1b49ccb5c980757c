"""Delta Lake and Iceberg tables, whose logs determine which files and rows are live."""

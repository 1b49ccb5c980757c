"""Format-independent file access through fsspec: listing, reading and change detection."""

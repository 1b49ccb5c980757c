"""CHAID: chi-square automatic interaction detection (Kass 1980)."""

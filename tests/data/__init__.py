"""Tests of scanning, binning and spilling."""

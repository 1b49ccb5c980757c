"""Tests of saving and loading model files."""

"""Tests of gradient boosting."""

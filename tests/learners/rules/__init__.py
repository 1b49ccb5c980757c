"""Tests of the rule learners."""

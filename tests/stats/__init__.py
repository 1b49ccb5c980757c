"""Tests of the statistics that the classic learners share."""

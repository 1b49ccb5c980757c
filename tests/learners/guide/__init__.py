"""Tests of the GUIDE learners."""

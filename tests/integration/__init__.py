"""Tests that span several packages, and tests of the manual, examples, packaging and deployment."""

"""Tests of distributed training: fault tolerance, resource cleanup and transport."""

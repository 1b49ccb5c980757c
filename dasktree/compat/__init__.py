"""Adapters that confine the use of each third-party library's private API to one module."""

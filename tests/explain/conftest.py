"""Fixtures that the tests of dasktree.explain share."""

import matplotlib.pyplot as plt
import pytest


@pytest.fixture
def close_figures():
    """Close all Matplotlib figures after the test."""
    yield
    plt.close("all")

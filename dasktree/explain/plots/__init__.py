"""Matplotlib figures.

Matplotlib is an optional dependency, so import these modules only inside the methods that draw a figure.
"""

from dasktree.utils.extras import require_extra

with require_extra("plot"):
    import matplotlib  # noqa: F401

"""Error messages for optional dependencies that are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to an ImportError that says how to install the package extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature requires {error.name}, which is part of dasktree's {extra!r} extra. To install "
            f"it, run this in a clone of dasktree: pip install '.[{extra}]'"
        ) from None

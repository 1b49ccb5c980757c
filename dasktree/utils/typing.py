"""Type aliases that are used throughout the package."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
"""A NumPy array of any shape and dtype. Docstrings state both where they matter."""
JsonObject = dict[str, Any]
"""A JSON object as the `json` module decodes it."""

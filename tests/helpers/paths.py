"""Locations of the repository's files that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES_DIRECTORY = ROOT / "examples"
SAVED_MODELS_DIRECTORY = ROOT / "tests" / "fixtures" / "models"

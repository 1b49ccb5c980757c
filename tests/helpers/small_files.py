"""Helpers that write a small CSV file, or pass a model through a model file."""

import dasktree


def write_csv(directory, header, rows, name="data.csv"):
    """Write the line `header` and the lines `rows` to a file in `directory`, and return its path."""
    (directory / name).write_text("".join(f"{line}\n" for line in [header, *rows]))
    return directory / name


def save_and_load(model, directory):
    """Return a copy of `model` that was read from a model file in `directory`."""
    model.save(directory / "model.json")
    return dasktree.load(directory / "model.json")

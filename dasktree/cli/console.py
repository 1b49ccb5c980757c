"""The command's output: results on standard output, and the log on standard error."""

import json
import logging
import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import click

from dasktree.utils.urls import redact_secrets

logger = logging.getLogger("dasktree")


class CommandResult(NamedTuple):
    """The output of a subcommand, in both of its formats."""

    content: str | bytes
    """Text to print with a final newline, or the exact bytes of a file."""
    build_json: Callable[[], Mapping[str, Any]] = dict
    """Returns the document for --json. It is called only if that flag is given."""


def print_result(result: CommandResult, as_json: bool) -> None:
    """Write a command's result to standard output."""
    if as_json:
        print_json(result.build_json())
    elif isinstance(result.content, str):
        click.echo(result.content)
    else:
        remaining = memoryview(result.content)
        while remaining:  # If Python runs unbuffered, a write may be partial.
            n_written = sys.stdout.buffer.write(remaining)
            remaining = remaining[n_written:]
        sys.stdout.buffer.flush()


def print_json(document: Mapping[str, Any]) -> None:
    """Write `document` to standard output as strict JSON, in which NaN and infinity become null."""
    click.echo(json.dumps(_to_strict_json(document), indent=2, allow_nan=False, default=str))


def _to_strict_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy arrays and scalars.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sanitize_message(message: object) -> str:
    """Return `message` as one line, with secrets redacted and terminal control characters escaped."""
    line = " ".join(redact_secrets(message).split())
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


class _LogFormatter(logging.Formatter):
    def __init__(self, show_timestamps: bool) -> None:
        self._show_timestamps = show_timestamps

    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        line = f"dasktree: {level}{sanitize_message(record.getMessage())}"
        if self._show_timestamps:
            return time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime(record.created)) + line
        return line


def configure_logging(quiet: bool) -> None:
    """Send the log and Python's warnings to standard error.

    A batch job gets timestamped INFO lines. A terminal has the progress bar instead, and gets only warnings.
    """
    is_batch_log = not (quiet or (sys.stderr and sys.stderr.isatty()))
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter(show_timestamps=is_batch_log))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if is_batch_log else logging.WARNING)
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)


def silence_other_loggers() -> None:
    """Discard the logs of Dask and other libraries, which would only repeat the one-line error message."""
    for other_logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(other_logger, logging.Logger) and other_logger is not logger:
            other_logger.handlers = [logging.NullHandler()]

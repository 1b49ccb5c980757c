"""Functions that run the `dasktree` command, in this process or in a subprocess."""

import json
import logging
import re
import signal
import subprocess
import sys
import warnings
from typing import NamedTuple

import pytest

from dasktree.cli import main

CLI_COMMAND = [sys.executable, "-m", "dasktree"]
INFO_LOG_LINE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ dasktree: (?!warning)[^\x00-\x1f]+")


class CliResult(NamedTuple):
    """The exit code, standard output and standard error of a command."""

    exit_code: int
    stdout: bytes
    stderr: str

    @property
    def json(self):
        """The standard output, parsed as strict JSON, in which NaN and Infinity are invalid."""
        return json.loads(self.stdout, parse_constant=lambda name: pytest.fail(f"{name} is not valid JSON"))


def run_cli(capture, *arguments):
    """Run the command in this process, which saves a second or two of imports.

    `capture` is pytest's `capsysbinary` fixture. The process-wide state that the command changes is restored.
    """
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    logger = logging.getLogger("dasktree")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(sys, "argv", ["dasktree", *map(str, arguments)])
        patch.setattr(sys, "unraisablehook", sys.unraisablehook)
        patch.setattr(logger, "handlers", [])
        patch.setattr(logger, "propagate", True)
        try:
            with pytest.raises(SystemExit) as exit_info:
                main()
        finally:
            signal.signal(signal.SIGTERM, sigterm_handler)
            logger.setLevel(logging.NOTSET)
    stdout, stderr = capture.readouterr()
    return CliResult(exit_info.value.code or 0, stdout, stderr.decode())


def run_cli_subprocess(*arguments, expect_success=True):
    """Run the command in a subprocess, and return its standard output, or its error line if it should fail.

    Apart from that one line, standard error must contain only INFO log lines.
    """
    process = subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True)
    error_lines = get_error_lines(process.stderr)
    assert (process.returncode == 0) == expect_success, process.stderr
    assert len(error_lines) == (0 if expect_success else 1), process.stderr
    return process.stdout if expect_success else error_lines[0]


def get_error_lines(stderr):
    """Return the lines of `stderr` that are not INFO log lines."""
    return [line for line in stderr.split("\n") if line and not INFO_LOG_LINE.fullmatch(line)]

"""Conversion of exceptions and SIGTERM to a one-line error message and an exit code."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any

import click

from dasktree.cli.console import print_json, sanitize_message
from dasktree.utils.retries import is_transient
from dasktree.utils.urls import redact_secrets


class ErrorKind(Enum):
    """The kinds of failure. Their lowercase names are part of the --json output."""

    DATA = auto()
    USAGE = auto()
    CLUSTER = auto()
    STORAGE = auto()
    INTERRUPTED = auto()
    CLOSED_PIPE = auto()
    TERMINATED = auto()


_EXIT_CODES = {
    ErrorKind.DATA: 1,
    ErrorKind.USAGE: 2,
    # EX_TEMPFAIL of sysexits.h.
    ErrorKind.CLUSTER: 75,
    ErrorKind.STORAGE: 75,
    # 128 plus the number of SIGINT, SIGPIPE or SIGTERM, as shells report them.
    ErrorKind.INTERRUPTED: 130,
    ErrorKind.CLOSED_PIPE: 141,
    ErrorKind.TERMINATED: 143,
}
_RETRYABLE_KINDS = (ErrorKind.CLUSTER, ErrorKind.STORAGE, ErrorKind.TERMINATED)
_RESEND_DELAY_SECONDS = 0.05


class ClusterError(ConnectionError):
    """The cluster cannot be reached, or has lost its workers."""


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. As a KeyboardInterrupt, it triggers the same cleanup as Ctrl-C."""


class _SigtermHandler:
    """Raises `Terminated` only once, so that a repeated signal does not interrupt the cleanup."""

    def __init__(self) -> None:
        self.was_received = False
        self._has_raised = False

    def __call__(self, *_: Any) -> None:
        if not self._has_raised:
            self.was_received = self._has_raised = True
            raise Terminated

    def handle_unraisable(self, unraisable: Any) -> None:
        """Resend the signal if Python discarded `Terminated`, as it does in a finalizer or a C callback."""
        if unraisable.exc_type is Terminated:
            self._has_raised = False
            threading.Timer(_RESEND_DELAY_SECONDS, os.kill, [os.getpid(), signal.SIGTERM]).start()
        elif not self.was_received:
            sys.__unraisablehook__(unraisable)


@contextmanager
def exit_on_error(as_json: bool) -> Iterator[None]:
    """Turn SIGTERM into an exception, and any exception into an error message and an exit code."""
    sigterm_handler = _SigtermHandler()
    signal.signal(signal.SIGTERM, sigterm_handler)
    sys.unraisablehook = sigterm_handler.handle_unraisable
    try:
        yield
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(_EXIT_CODES[ErrorKind.USAGE])
    except (Exception, KeyboardInterrupt) as error:
        # Check the flag rather than the type, since a library may have replaced `Terminated` with its error.
        if sigterm_handler.was_received:
            kind, message = ErrorKind.TERMINATED, "terminated"
        else:
            kind, message = _classify_error(error)
        if kind is not ErrorKind.CLOSED_PIPE:
            with suppress(BrokenPipeError):
                _print_error(kind, sanitize_message(message), as_json)
        _flush_or_discard_output()
        sys.exit(_EXIT_CODES[kind])


@contextmanager
def wrap_usage_errors() -> Iterator[None]:
    """Report ValueError and TypeError as usage errors, in code where only the options can be at fault."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise click.UsageError(str(error)) from error


def _classify_error(error: BaseException) -> tuple[ErrorKind, str]:
    """Return the kind of `error` and the message to print."""
    match error:
        case click.ClickException():
            return ErrorKind.USAGE, error.format_message()
        case KeyboardInterrupt() | click.Abort():
            return ErrorKind.INTERRUPTED, "interrupted"
        case BrokenPipeError():
            return ErrorKind.CLOSED_PIPE, ""
        case ClusterError():
            return ErrorKind.CLUSTER, str(error)
        case _ if is_transient(error):
            return ErrorKind.STORAGE, str(error) or type(error).__name__
        case ValueError() | TypeError() | OSError() | RuntimeError() | ImportError() if str(error):
            return ErrorKind.DATA, str(error)
    return ErrorKind.DATA, f"{type(error).__name__}: {error}"


def _print_error(kind: ErrorKind, message: str, as_json: bool) -> None:
    if "--traceback" in sys.argv:
        click.echo(redact_secrets(traceback.format_exc()), err=True, nl=False)
    click.echo(f"dasktree: error: {message}", err=True)
    if as_json:
        details = {
            "kind": kind.name.lower(),
            "message": message,
            "exit_code": _EXIT_CODES[kind],
            "retry": kind in _RETRYABLE_KINDS,
        }
        print_json({"error": details})


def _flush_or_discard_output() -> None:
    """Redirect a closed pipe to the null device.

    Otherwise Python's final flush would fail, print another error, and change the exit code.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

"""Classifying storage errors as transient or permanent, and retrying requests with bounded backoff."""

import errno
import time
from collections.abc import Callable, Iterator

RETRY_DELAYS = (0.05, 0.5, 2.0)
"""Seconds to wait before each retry."""
RETRY_TIMEOUT = 30.0
"""Seconds after the first failure within which a retry may start. Storage clients retry internally too."""
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_ERRNO_NAMES = {
    "EAGAIN",
    "EBUSY",
    "EIO",
    "EHOSTUNREACH",
    "ENETDOWN",
    "ENETUNREACH",
    "EREMOTEIO",
    "ESTALE",
}
# These are matched by package and class name, because the libraries are optional and the classes do not
# derive from OSError.
_CONNECTION_ERRORS = {
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("azure", "ServiceRequestError"),
    ("azure", "ServiceResponseError"),
    ("botocore", "ConnectionError"),
    ("botocore", "HTTPClientError"),
    ("botocore", "IncompleteReadError"),
    ("botocore", "ResponseParserError"),
}


class StorageUnavailableError(OSError):
    """A storage request failed on every attempt, with a transient error, so a later run may succeed."""


def is_transient(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is a throttled, failed or interrupted request."""
    causes = list(_iter_causes(error))
    if any(isinstance(cause, StorageUnavailableError | TimeoutError) for cause in causes):
        return True
    # The HTTP status takes precedence: s3fs reports unknown 4xx codes as EIO, and fsspec reports a 503 as
    # a missing file.
    if status := next(filter(None, map(_get_http_status, causes)), None):
        return status in _TRANSIENT_STATUSES
    return any(map(_is_connection_error, causes))


def call_with_retries[Result](request: Callable[[], Result]) -> Result:
    """Return `request()`, retrying after transient errors. The request must be idempotent.

    Raises StorageUnavailableError when RETRY_DELAYS or RETRY_TIMEOUT is exhausted.
    """
    delays, deadline = list(RETRY_DELAYS), None
    while True:
        try:
            return request()
        except Exception as error:
            is_unclassified = type(error) is OSError and error.errno is None
            if not (is_unclassified or is_transient(error)):
                raise
            deadline = deadline or time.monotonic() + RETRY_TIMEOUT
            if not delays or time.monotonic() > deadline:
                attempt_count = len(RETRY_DELAYS) - len(delays) + 1
                *_, root_cause = _iter_causes(error)
                raise StorageUnavailableError(
                    f"The storage request failed {attempt_count} times "
                    f"({type(root_cause).__name__}: {root_cause}). Check the endpoint, or try again later."
                ) from error
        time.sleep(delays.pop(0))


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = None if error.__cause__ is error else error.__cause__


def _get_http_status(error: BaseException) -> int | None:
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # These are the attribute names of aiohttp, Azure and GCS errors.
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)


def _is_connection_error(error: BaseException) -> bool:
    classes = {(base.__module__.partition(".")[0], base.__name__) for base in type(error).__mro__}
    return (
        isinstance(error, ConnectionError)
        or (isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _TRANSIENT_ERRNO_NAMES)
        or not classes.isdisjoint(_CONNECTION_ERRORS)
    )

"""Redacting credentials from URLs in messages and exceptions.

The command-line interface imports this module at startup, so it must use only the standard library.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_URL_CHARACTER = r"(?:(?!://).)"  # Any character before the end of the line or the next URL.
# A password may contain slashes and spaces. A port differs from a password in having only digits.
_USER_INFO = re.compile(rf"(?<=://)(?:[^/\s:@\[]{{2,}}:(?!\d+\b|\s){_URL_CHARACTER}*?@)?(?:[^/\s?]*@)?")
# A path may contain spaces and quotes. So may a query string, which therefore extends to its last parameter.
_PARAMETER = r"""[^\s'"=&?/]+=[^\s'"]*"""
_PARAMETERS = rf"{_PARAMETER}(?:{_URL_CHARACTER}*?&{_PARAMETER})*"
_QUERY = re.compile(rf"(://{_URL_CHARACTER}*?)[?#]{_PARAMETERS}")
# File systems and HTTP clients also report paths without a scheme. Their query is recognized by its keys.
_SIGNED_QUERY = re.compile(
    rf"\?(?=(?:.*&)?[\w-]*(?:sig|signature|token|credential)=){_PARAMETERS}", re.IGNORECASE
)
_PRESERVED_ERROR_TYPES = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    ConnectionError,
    TimeoutError,
    ValueError,
    TypeError,
)


def redact_secrets(text: object) -> str:
    """Return `str(text)` without the user name, password and query string of any URL in it.

    The query string is removed because that of a signed URL is a credential.
    """
    return _SIGNED_QUERY.sub("", _QUERY.sub(r"\1", _USER_INFO.sub("", str(text))))


@contextmanager
def redact_errors() -> Iterator[None]:
    """Replace an exception whose traceback, including its causes, would show a credential.

    The replacement has a redacted message, no cause, and the closest built-in type (by default OSError).
    """
    try:
        yield
    except Exception as error:
        formatted = "".join(traceback.format_exception(error))
        if formatted == redact_secrets(formatted):
            raise
        error_type = next((base for base in _PRESERVED_ERROR_TYPES if isinstance(error, base)), OSError)
        if isinstance(error, OSError) and type(error).__module__.startswith("dasktree."):
            error_type = type(error)  # The command-line exit code depends on the exact type.
        raise error_type(redact_secrets(error)) from None

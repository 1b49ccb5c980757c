"""A workaround that stops one broken TLS connection from closing the others on its event loop.

With OpenSSL 3.4 or later, Python leaves a broken-pipe error in the thread's OpenSSL error queue, and later
raises it on healthy sockets: https://github.com/python/cpython/issues/148594. The loss of one worker then
disconnects the rest. This module can be removed once every supported Python release has a fix.
"""

import ssl
from typing import Any

from tornado.iostream import IOStream, SSLIOStream

_FIRST_AFFECTED_OPENSSL = (3, 4)


def is_tls_address(address: str) -> bool:
    return address.startswith("tls://")


def listens_with_tls(server: Any) -> bool:
    """Return whether a Dask scheduler or worker accepts TLS connections."""
    return any(is_tls_address(listener.listen_address) for listener in server.listeners)


def isolate_broken_connections() -> None:
    """Make Tornado clear OpenSSL's error queue whenever it closes a TLS stream in this process.

    It does nothing if the OpenSSL version is unaffected, and repeated calls are harmless. dasktree calls it
    in the client, the scheduler and the workers when it first uses a `tls://` cluster.
    """
    if _get_openssl_version() >= _FIRST_AFFECTED_OPENSSL:
        SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign]


def _get_openssl_version() -> tuple[int, int]:
    return ssl.OPENSSL_VERSION_INFO[:2]


def _close_and_clear_errors(self: IOStream) -> None:
    IOStream.close_fd(self)
    # Python has no function that only clears the queue, but it clears it whenever it creates a TLS object.
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)

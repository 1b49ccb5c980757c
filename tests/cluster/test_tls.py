"""The workaround for broken TLS connections is effective, and is applied only where it is needed."""

import asyncio
import socket
import ssl
import subprocess
import sys
from functools import partial

import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, listen
from tornado.iostream import IOStream, SSLIOStream

from dasktree.cluster import tls
from dasktree.cluster.client import ClusterBackend
from tests.helpers.clusters import start_cluster, wait_until

IS_OPENSSL_AFFECTED = ssl.OPENSSL_VERSION_INFO >= (3, 4)
PROTOCOL_OPTIONS = {"tcp": {"protocol": "tcp"}, "tls": {"protocol": "tls", "security": True}}


@pytest.fixture(autouse=True)
def remove_workaround(monkeypatch):
    """Start each test with Tornado's original method, whatever earlier tests have applied."""
    monkeypatch.setattr(SSLIOStream, "close_fd", IOStream.close_fd)


def is_workaround_applied():
    return SSLIOStream.close_fd is not IOStream.close_fd


def test_broken_connection_leaves_the_others_open():
    security = Security.temporary()
    tls.isolate_broken_connections()

    async def break_one_connection_and_use_another():
        accepted = asyncio.Queue()
        async with listen("tls://127.0.0.1", accepted.put, **security.get_listen_args("scheduler")) as server:
            open_connection = partial(
                connect, server.contact_address, **security.get_connection_args("worker")
            )
            healthy_client, healthy_server = await open_connection(), await accepted.get()
            broken_client, broken_server = await open_connection(), await accepted.get()
            await broken_server.write("never read")
            broken_client.stream.socket.shutdown(socket.SHUT_RDWR)
            broken_client.abort()
            with pytest.raises(CommClosedError):
                await broken_server.read()
            received, _ = await asyncio.gather(healthy_server.read(), healthy_client.write("still open"))
            await asyncio.gather(healthy_client.close(), healthy_server.close())
            return received

    assert asyncio.run(break_one_connection_and_use_another()) == "still open"


@pytest.mark.parametrize(("version", "expected"), [((3, 3), False), ((3, 4), True)])
def test_workaround_depends_on_the_openssl_version(version, expected, monkeypatch):
    monkeypatch.setattr(tls, "_get_openssl_version", lambda: version)
    tls.isolate_broken_connections()
    assert is_workaround_applied() == expected


def test_importing_the_scheduler_plugin_patches_nothing_and_does_not_import_numba():
    program = """
import sys
from tornado.iostream import IOStream, SSLIOStream
import dasktree.cluster.scheduler_plugin
assert SSLIOStream.close_fd is IOStream.close_fd
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.long
@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_backend_applies_the_workaround_to_current_and_future_tls_workers(protocol):
    expected = protocol == "tls" and IS_OPENSSL_AFFECTED
    with start_cluster([1], **PROTOCOL_OPTIONS[protocol]) as client:
        assert list(client.run(is_workaround_applied).values()) == [False]
        ClusterBackend(client)
        assert is_workaround_applied() == expected
        client.cluster.scale(2)
        wait_until(lambda: list(client.run(is_workaround_applied).values()) == [expected, expected])


@pytest.mark.long
@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_preload_applies_the_workaround_to_a_tls_worker(protocol):
    expected = protocol == "tls" and IS_OPENSSL_AFFECTED
    with start_cluster([1], preload=["dasktree.cluster"], **PROTOCOL_OPTIONS[protocol]) as client:
        assert list(client.run(is_workaround_applied).values()) == [expected]

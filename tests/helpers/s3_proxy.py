"""A loopback proxy in front of the test S3 server, which lets a test delay or fail each request."""

import os
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DENY, FAIL, LOSE_RESPONSE = "deny", "fail", "lose response"
_ERRORS = {DENY: (403, "AccessDenied"), FAIL: (500, "InternalError"), LOSE_RESPONSE: (500, "InternalError")}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.intercept(self)
        if fault in (None, LOSE_RESPONSE):
            with closing(HTTPConnection(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))) as server:
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                server.request(self.command, self.path, body, headers)
                response = server.getresponse()
                status, headers, body = response.status, dict(response.getheaders()), response.read()
        if fault:
            status, code = _ERRORS[fault]
            body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            headers = {"Content-Length": len(body)}
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


class Proxy(ThreadingHTTPServer):
    """Calls `intercept(request)` before each request. That may block, and returns a fault or None.

    DENY and FAIL return an error without forwarding the request. LOSE_RESPONSE forwards it first.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.intercept = lambda request: None
        self.storage_options = {
            "endpoint_url": f"http://127.0.0.1:{self.server_port}",
            "config_kwargs": {"retries": {"total_max_attempts": 1}},  # Retries would hide faults.
        }


@contextmanager
def start_proxy():
    """Yield a running `Proxy`. Pass its `storage_options` to send requests through it."""
    with Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()

"""A server in a thread, whose answers a test writes."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

DROP = object()
"""The connection is closed with no reply."""


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


@contextmanager
def mock_server(routes, host="127.0.0.1", port=0, tls=None):
    """A route gives JSON, bytes, `DROP` or (status, body, headers); or it is a function of the request that does."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            seen.append(
                request := Seen(
                    self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0)))
                )
            )
            given = routes.get(self.path, (404, {"error": "no such route"}, {}))
            given = given(request) if callable(given) else given
            if given is DROP:
                self.close_connection = True
                return
            status, body, more = given if isinstance(given, tuple) else (200, given, {})
            if not isinstance(body, bytes):
                body, more = json.dumps(body).encode(), {"content-type": "application/json", **more}
            self.send_response_only(status)
            for name, value in {"content-length": len(body), **more}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_PATCH = do_HEAD = answer

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        request_queue_size = 128

    with Server((host, port), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield (
                f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}",
                seen,
            )
        finally:
            server.shutdown()

"""Keep-alive connections to one server. There is no cap: a request that finds none free opens its own."""

import ssl
import time
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

from gevent import Timeout, socket

REST_S = 0.025
"""Some servers close right after a reply, whatever its headers say. A short rest lets that close arrive."""
RETIRE_S = 2.0
"""Servers commonly drop a connection that has idled for 5 s, and a request sent just then would be lost."""


class Connections:
    def __init__(self, base_url: str) -> None:
        url = urlsplit(base_url)
        self._host = url.hostname
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._address = (url.hostname, url.port or (443 if self._tls else 80))
        self._family: int | None = None
        self._idle: deque[tuple[socket.socket, float]] = deque()

    def open_ahead(self, count: int) -> None:
        """Best effort: if the server cannot be reached, the requests will record why."""
        with suppress(OSError), Timeout(RETIRE_S / 2, False):
            for _ in range(count):
                self.put_back(self._open())

    def take(self) -> socket.socket:
        now_s = time.monotonic()
        while self._idle and now_s - self._idle[0][1] >= REST_S:
            connection, since_s = self._idle.popleft()
            if now_s - since_s < RETIRE_S and _is_open(connection):
                return connection
            connection.close()
        return self._open()

    def put_back(self, connection: socket.socket) -> None:
        self._idle.append((connection, time.monotonic()))

    def _open(self) -> socket.socket:
        if self._family is None:
            connection = socket.create_connection(self._address)
            # Later connections go straight to the address that worked, with no name lookup.
            self._family, self._address = connection.family, connection.getpeername()
        else:
            connection = socket.socket(self._family)
            try:
                connection.connect(self._address)
            except BaseException:
                connection.close()
                raise
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(connection, server_hostname=self._host) if self._tls else connection


def _is_open(connection: socket.socket) -> bool:
    """An idle connection has nothing to read. If it has, that is the server closing it."""
    connection.settimeout(0)
    try:
        connection.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    finally:
        connection.settimeout(None)
    return False

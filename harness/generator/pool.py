"""Keep-alive connections to one server. There is no cap: a request that finds none free opens its own."""

from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

import gevent
from gevent import socket

from harness.apis.endpoint import Endpoint
from harness.generator.clock import PollClock
from harness.generator.connection import Connection, TlsConnection

REST_S = 0.025
"""Some servers close right after a reply, whatever its headers say.

Waiting this long before reuse lets the close arrive.
"""
RETIRE_S = 2.0
"""Servers commonly drop a connection that has idled for 5 s, and a request sent just then would be lost."""
OPENING_AT_ONCE = 64
CONNECT_TIMEOUT_S = 5


class Pool:
    def __init__(self, endpoint: Endpoint, poll_clock: PollClock, reuses_at_once: bool) -> None:
        """Resolve the host name now, and use the first address that answers for every connection."""
        self.reuses_at_once = reuses_at_once or endpoint.is_grpc  # HTTP/2 announces a close.
        """Whether a connection is reused without its rest, as a closed loop's user would keep one connection."""
        self._host, self._poll_clock = endpoint.address[0], poll_clock
        self._tls = endpoint.tls_context(endpoint.is_grpc) if endpoint.uses_tls else None
        self._plain_kind, self._tls_kind = _kinds_of_connection(endpoint)
        self._idle: deque[tuple[Connection, float]] = deque()
        self._address: tuple[int, Any] | OSError
        try:
            self._address = _find_address(*endpoint.address)
        except OSError as error:
            self._address = error

    def open_ahead(self, count: int) -> None:
        """Open connections in advance. Errors are ignored: if the server is unreachable, the requests record why."""
        opened: list[Connection] = []
        with suppress(OSError), gevent.Timeout(RETIRE_S / 2, False):
            for _ in range(count):
                opened.append(self.open())
                if len(opened) % OPENING_AT_ONCE == 0 or len(opened) == count:
                    while not all(each.is_ready or each.closed for each in opened[-OPENING_AT_ONCE:]):
                        gevent.sleep(0.001)
        for connection in opened:
            self.put_back(connection)

    def take_idle(self) -> Connection | None:
        polled_s = self._poll_clock.polled_s
        while self._idle and (self.reuses_at_once or polled_s - self._idle[0][1] >= REST_S):
            connection, since_s = self._idle.pop() if self.reuses_at_once else self._idle.popleft()
            if not connection.closed and monotonic() - since_s < RETIRE_S:
                return connection
            connection.close()
        return None

    def put_back(self, connection: Connection) -> None:
        connection.listener = None
        self._idle.append((connection, monotonic())) if connection.is_ready else connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def open(self) -> Connection:
        if isinstance(self._address, OSError):
            raise OSError(*self._address.args)
        if self._tls:
            return self._tls_kind(*self._address, self._poll_clock, self._tls, self._host)
        return self._plain_kind(*self._address, self._poll_clock)


def _kinds_of_connection(endpoint: Endpoint) -> tuple[type[Connection], type[TlsConnection]]:
    if not endpoint.is_grpc:
        return Connection, TlsConnection
    from harness.generator.grpc.connection import GrpcConnection, TlsGrpcConnection

    return GrpcConnection, TlsGrpcConnection


def _find_address(host: str, port: int) -> tuple[int, Any]:
    found = [(family, address) for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    for family, address in found[:-1]:
        with suppress(OSError), socket.socket(family) as attempt:
            attempt.settimeout(CONNECT_TIMEOUT_S)
            attempt.connect(address)
            return family, address
    return found[-1]

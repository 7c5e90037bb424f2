"""Keep-alive connections to one server. There is no cap: a request that finds none free opens its own."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from time import monotonic
from typing import Any

import gevent
from gevent import socket
from msgspec import Struct

from harness.apis.endpoint import Endpoint
from harness.generator.clock import PollClock
from harness.generator.connection import Connection, TlsConnection
from harness.generator.reuse import REST_S, Reuse

RETIRE_S = 2.0
"""Servers commonly drop a connection that has idled for 5 s, and a request sent just then would be lost."""
OPENING_AT_ONCE = 64
CONNECT_TIMEOUT_S = 5

Address = tuple[int, Any]
"""A socket's family and address."""


class Idle(Struct, frozen=True, gc=False):
    connection: Connection
    since_s: float
    has_answered: bool


class Pool:
    def __init__(self, endpoint: Endpoint, poll_clock: PollClock, reuses_at_once: bool) -> None:
        """Resolve the host name now. New connections go in turn to each of its addresses that accepts one."""
        self.reuses_at_once = reuses_at_once or endpoint.is_grpc  # HTTP/2 announces a close.
        """Whether a connection is reused without its rest, as a closed loop's user would keep one connection."""
        self.reuse = Reuse()
        self._host, self._poll_clock = endpoint.address[0], poll_clock
        self._tls = endpoint.tls_context(endpoint.is_grpc) if endpoint.uses_tls else None
        self._tunnel_request = endpoint.tunnel_request
        self._plain_kind, self._tls_kind = _kinds_of_connection(endpoint)
        self._idle: deque[Idle] = deque()
        self._addresses: Iterator[Address] | OSError
        try:
            self._addresses = cycle(_find_addresses(*endpoint.first_hop))
        except OSError as error:
            self._addresses = error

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
            self.put_back(connection, has_answered=False)

    def take_idle(self) -> Idle | None:
        while self._idle and (self.reuses_at_once or self._has_rested(self._idle[0])):
            idle = self._idle.pop() if self.reuses_at_once else self._idle.popleft()
            if idle.connection.closed:
                self.reuse.note_idle_close()
            elif monotonic() - idle.since_s < RETIRE_S:
                return idle
            idle.connection.close()
        return None

    def _has_rested(self, idle: Idle) -> bool:
        """The rest is for a close that follows a reply, so a new connection needs none."""
        return not idle.has_answered or self._poll_clock.polled_s - idle.since_s >= REST_S

    def put_back(self, connection: Connection, has_answered: bool = True) -> None:
        connection.listener = None
        if connection.is_ready:
            self.reuse.note_round_trip(connection.handshake_s)
            self._idle.append(Idle(connection, monotonic(), has_answered))
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().connection.close()

    def open(self) -> Connection:
        if isinstance(self._addresses, OSError):
            raise OSError(*self._addresses.args)
        family, address = next(self._addresses)
        if self._tls:
            return self._tls_kind(family, address, self._poll_clock, self._tunnel_request, self._tls, self._host)
        return self._plain_kind(family, address, self._poll_clock, self._tunnel_request)


def _kinds_of_connection(endpoint: Endpoint) -> tuple[type[Connection], type[TlsConnection]]:
    if not endpoint.is_grpc:
        return Connection, TlsConnection
    from harness.generator.grpc.connection import GrpcConnection, TlsGrpcConnection

    return GrpcConnection, TlsGrpcConnection


def _find_addresses(host: str, port: int) -> list[Address]:
    """Any client passes over an address that accepts no connection, such as `localhost` in the other IP version."""
    listed = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    found: list[Address] = list(dict.fromkeys((family, address) for family, *_, address in listed))
    if len(found) == 1:
        return found
    attempts = [gevent.spawn(_accepts, *each) for each in found]
    return [each for each, attempt in zip(found, attempts, strict=True) if attempt.get()] or found


def _accepts(family: int, address: Any) -> bool:
    with suppress(OSError), socket.socket(family) as attempt:
        attempt.settimeout(CONNECT_TIMEOUT_S)
        attempt.connect(address)
        return True
    return False

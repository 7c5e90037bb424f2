"""Keep-alive connections to one server. There is no cap: a request that finds none free opens its own."""

from collections import deque
from contextlib import suppress
from itertools import cycle
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import urlsplit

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


class Address(NamedTuple):
    family: int
    of_socket: Any
    name: str | None = None
    """What a record calls it, if the target has several."""


class Idle(Struct, frozen=True, gc=False):
    connection: Connection
    address: str | None
    since_s: float
    has_answered: bool


class Pool:
    def __init__(self, endpoint: Endpoint, poll_clock: PollClock, reuses_at_once: bool) -> None:
        """Resolve the host name now. New connections go in turn to each of its addresses that accepts one."""
        self.reuses_at_once = reuses_at_once or endpoint.is_grpc  # HTTP/2 announces a close.
        """Whether a connection is reused without its rest, as a closed loop's user would keep one connection."""
        self.reuse = Reuse()
        self._host = endpoint.address[0]
        self._poll_clock = poll_clock
        self._tls = endpoint.tls_context(endpoint.is_grpc) if endpoint.uses_tls else None
        self._tunnel_request = endpoint.tunnel_request
        self._plain_kind, self._tls_kind = _kinds_of_connection(endpoint)
        self._idle: deque[Idle] = deque()
        self._lookup_error: OSError | None = None
        try:
            addresses = _find_addresses(*endpoint.first_hop)
        except OSError as error:
            addresses = [Address(0, None)]
            self._lookup_error = error
        self._addresses = cycle(_named(addresses, endpoint))

    def open_ahead(self, count: int) -> None:
        """Open connections in advance. Errors are ignored: if the server is unreachable, the requests record why."""
        opened: list[tuple[Connection, Address]] = []
        with suppress(OSError), gevent.Timeout(RETIRE_S / 2, exception=False):
            for _ in range(count):
                address = self.next_address()
                opened.append((self.open(address), address))
                if len(opened) % OPENING_AT_ONCE == 0 or len(opened) == count:
                    while not all(each.is_ready or each.closed for each, _ in opened[-OPENING_AT_ONCE:]):
                        gevent.sleep(0.001)
        for connection, address in opened:
            self.put_back(connection, address.name, has_answered=False)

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

    def put_back(self, connection: Connection, address: str | None, has_answered: bool = True) -> None:
        connection.listener = None
        if connection.is_ready:
            self.reuse.note_round_trip(connection.handshake_s)
            self._idle.append(Idle(connection, address, monotonic(), has_answered))
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().connection.close()

    def next_address(self) -> Address:
        return next(self._addresses)

    def open(self, to: Address) -> Connection:
        if self._lookup_error:
            raise OSError(*self._lookup_error.args)
        family, address, _ = to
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
    found = list(dict.fromkeys(Address(family, address) for family, *_, address in listed))
    if len(found) == 1:
        return found
    attempts = [gevent.spawn(_accepts, each.family, each.of_socket) for each in found]
    return [each for each, attempt in zip(found, attempts, strict=True) if attempt.get()] or found


def _named(addresses: list[Address], endpoint: Endpoint) -> list[Address]:
    """A server may have an address in each IP version. So several servers are reached, and named, in only one."""
    if endpoint.origins:
        return [each._replace(name=urlsplit(endpoint.origin).netloc) for each in addresses]
    by_family = [[each for each in addresses if each.family == family] for family in (socket.AF_INET, socket.AF_INET6)]
    servers = max(by_family, key=len)
    if endpoint.proxy or len(servers) < 2:
        return addresses
    named = []
    for each in servers:
        host, port = each.of_socket[:2]
        named.append(each._replace(name=f"[{host}]:{port}" if ":" in host else f"{host}:{port}"))
    return named


def _accepts(family: int, address: Any) -> bool:
    with suppress(OSError), socket.socket(family) as attempt:
        attempt.settimeout(CONNECT_TIMEOUT_S)
        attempt.connect(address)
        return True
    return False

"""Sends one untimed request on a connection of its own, and reads its reply with the generator's own parsers."""

import math
import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic

from harness.apis.endpoint import Endpoint
from harness.apis.proxy import after_tunnel_reply
from harness.generator.reply import Reply

READ_BYTES = 65_536


def exchange(
    endpoint: Endpoint, payload: bytes, reply: Reply, timeout_s: float, watch_s: float = math.inf, attempt: int = 0
) -> None:
    """Raises `OSError` if the connection fails.

    The reply has not ended if the time ran out, or if it went on for `watch_s` after its first output.
    Each `attempt` begins with another of the host's addresses.
    """
    deadline_s = monotonic() + timeout_s

    def goes_on() -> bool:
        now_s = monotonic()
        is_watched = not reply.output_times_s or now_s < reply.output_times_s[0] + watch_s
        return not reply.ended and now_s < deadline_s and is_watched

    with ExitStack() as stack:
        connection = stack.enter_context(_connect(*endpoint.first_hop, timeout_s, attempt))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if endpoint.tunnel_request:
            _open_tunnel(connection, endpoint.tunnel_request)
        if endpoint.uses_tls:
            context = endpoint.tls_context(endpoint.is_grpc)
            connection = stack.enter_context(context.wrap_socket(connection, server_hostname=endpoint.address[0]))
        converse = _over_grpc if endpoint.is_grpc else _over_http
        converse(connection, payload, reply, goes_on)


def _connect(host: str, port: int, timeout_s: float, attempt: int) -> socket.socket:
    hosts = deque(str(address[0]) for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    hosts.rotate(-attempt)
    last = hosts.pop()
    for each in hosts:
        with suppress(OSError):
            return socket.create_connection((each, port), timeout_s)
    return socket.create_connection((last, port), timeout_s)


def _open_tunnel(connection: socket.socket, request: bytes) -> None:
    """The reply is read a byte at a time, since what follows it is the server's."""
    connection.sendall(request)
    received = b""
    while True:
        data = connection.recv(1)
        received += data
        if after_tunnel_reply(received, is_closed=not data) is not None:
            return


def _over_http(connection: socket.socket, payload: bytes, reply: Reply, goes_on: Callable[[], bool]) -> None:
    connection.sendall(payload)
    while goes_on():
        data = connection.recv(READ_BYTES)
        reply.feed(data, monotonic())
        if reply.saw_done and not reply.ended:
            reply.feed(b"", monotonic())


def _over_grpc(connection: socket.socket, payload: bytes, reply: Reply, goes_on: Callable[[], bool]) -> None:
    from harness.generator.grpc.http2 import Http2

    http2 = Http2()
    http2.start(payload)
    while goes_on():
        connection.sendall(http2.take_outgoing())
        data = connection.recv(READ_BYTES)
        piece = http2.feed(data) if data else None
        if not data or (piece and piece.was_ignored):
            reply.feed(b"", monotonic())
        elif piece:
            reply.feed(piece, monotonic())

"""Sends one untimed request on a connection of its own, and reads its reply with the generator's own parsers."""

import socket
from contextlib import ExitStack
from time import monotonic

from harness.apis.endpoint import Endpoint
from harness.generator.reply import Reply

READ_BYTES = 65_536


def exchange(endpoint: Endpoint, payload: bytes, reply: Reply, timeout_s: float) -> None:
    """Raises `OSError` if the connection fails. The reply has not ended if the time ran out."""
    deadline_s = monotonic() + timeout_s
    with ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(endpoint.address, timeout_s))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if endpoint.uses_tls:
            context = endpoint.tls_context(endpoint.is_grpc)
            connection = stack.enter_context(context.wrap_socket(connection, server_hostname=endpoint.address[0]))
        (_over_grpc if endpoint.is_grpc else _over_http)(connection, payload, reply, deadline_s)


def _over_http(connection: socket.socket, payload: bytes, reply: Reply, deadline_s: float) -> None:
    connection.sendall(payload)
    while not reply.ended and monotonic() < deadline_s:
        reply.feed(connection.recv(READ_BYTES), 0)
        if reply.saw_done and not reply.ended:
            reply.feed(b"", 0)


def _over_grpc(connection: socket.socket, payload: bytes, reply: Reply, deadline_s: float) -> None:
    from harness.generator.grpc.http2 import Http2

    http2 = Http2()
    http2.start(payload)
    while not reply.ended and monotonic() < deadline_s:
        connection.sendall(http2.take_outgoing())
        piece = http2.feed(data) if (data := connection.recv(READ_BYTES)) else None
        if not data or (piece and piece.was_ignored):
            reply.feed(b"", 0)
        elif piece:
            reply.feed(piece, 0)

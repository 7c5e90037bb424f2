"""Limits the header size and read time of a request, and tells its handler when the client disconnects.

By itself, uvicorn would wait and buffer indefinitely.
"""

import asyncio
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

MAX_HEADER_BYTES = 2**16
READ_TIMEOUT_S = 10
"""The timeout counts one-second sleeps instead of reading a clock, so that a pause of the server is not mistaken for
a slow client."""
DISCONNECTED = "disconnected"
"""The key, in a request's ASGI state, of a future that is done once its connection has closed.

Waiting for ASGI's own disconnect message would take a second task for each request.
"""


class _HeadWithBody:
    """Holds a reply's first write, which is its head, until the second. That saves a system call on both sides."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.close = transport.close
        self.is_closing = transport.is_closing
        self._write = transport.write
        self._held: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._held = data
        else:
            self._write(self._held + data)
            self._held = b""


class BoundedProtocol(HttpToolsProtocol):
    seconds_reading: int | None = 0
    """How long the current request has been arriving, or None if no request is being read.

    The count starts when the connection opens or a request's first byte arrives, and ends at that request's last byte.
    """
    _bytes_without_body = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {DISCONNECTED: self.loop.create_future()}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state[DISCONNECTED].set_result(None)

    def data_received(self, data: bytes) -> None:
        if self.seconds_reading is None:
            self.seconds_reading = 0
        self._bytes_without_body += len(data)
        super().data_received(data)
        if self._bytes_without_body > MAX_HEADER_BYTES:
            self.transport.abort()

    def on_message_begin(self) -> None:
        # A pipelined request can arrive in the same read as the end of the previous request.
        self.seconds_reading = self.seconds_reading or 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        earlier = self.cycle
        super().on_headers_complete()
        if self.cycle is not earlier and self.scope["method"] == "POST" and not self.expect_100_continue:
            self.cycle.transport = cast(asyncio.Transport, _HeadWithBody(self.transport))

    def on_body(self, body: bytes) -> None:
        self._bytes_without_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.seconds_reading = None
        self._bytes_without_body = 0
        super().on_message_complete()


async def close_slow_connections(state: ServerState) -> None:
    while True:
        await asyncio.sleep(1)
        for connection in list(state.connections):
            if isinstance(connection, BoundedProtocol) and connection.seconds_reading is not None:
                connection.seconds_reading += 1
                if connection.seconds_reading > READ_TIMEOUT_S:
                    connection.transport.abort()

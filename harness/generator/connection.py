"""One connection, driven by the event loop's callbacks, with no greenlet of its own."""

import _socket  # gevent leaves it unpatched
import errno
import math
import os
import resource
import ssl
import struct
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

import gevent

from harness.apis.proxy import after_tunnel_reply
from harness.generator import clock

READ_BYTES = 65_536
WINDOW_MAY_BE_FULL_BYTES = READ_BYTES // 2
"""After a read of this size, the server may have been waiting for room in the TCP receive window."""
SPARE_DESCRIPTORS = 16
"""These file descriptors are reserved for Locust, which opens files as it runs."""
STARVED_S = 0.025
"""Sends are interleaved with reads only until reads are this late.

Beyond that, each send would have to open a new connection, which would delay the reads further.
"""
SO_TIMESTAMPNS, IP_LOCAL_PORT_RANGE = 35, 51
ANY_PORT = struct.pack("I", 65_535 << 16 | 1)
"""Without its own port range, a socket tries every even port before any odd one, which is slow past 14,000 sockets."""
_unpack_timespec = struct.Struct("ll").unpack


class Listener(Protocol):
    def received(self, data: Any, read_s: float, stamped: bool) -> None:
        """Handle a read. Empty data means that the server closed the connection.

        If `stamped`, `read_s` is the kernel's timestamp for the last of these bytes.
        """

    def held_up(self) -> None:
        """Note that the server may have been waiting for this iteration of the event loop."""

    def broke(self, error: OSError) -> None: ...

    def was_ignored(self) -> None:
        """The server is closing the connection, and has said that it did not begin this request."""


class Connection:
    """A non-blocking TCP connection. It is idle while it has no listener, and then closes if it receives anything."""

    def __init__(self, family: int, address: Any, poll_clock: clock.PollClock, tunnel_request: bytes) -> None:
        """With a `tunnel_request`, the address is a proxy's, and nothing else is sent until it has agreed."""
        self.listener: Listener | None = None
        self.closed = False
        self.handshake_s = math.inf
        """How long it took to connect, which is at least a round trip."""
        self._opened_s = monotonic()
        self._tunnel_request = tunnel_request
        self._tunnel_reply = b"" if tunnel_request else None
        self._poll_clock = poll_clock
        self._connected = False
        self._unsent: bytes | memoryview = b""
        self._socket = _socket.socket(family)
        if self._socket.fileno() >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_DESCRIPTORS:
            self._socket.close()
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._socket.setblocking(False)
        self._socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        if clock.LINUX:
            with suppress(OSError):
                self._socket.setsockopt(_socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
                self._socket.setsockopt(_socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, ANY_PORT)
        code = self._socket.connect_ex(address)
        if code not in (0, errno.EINPROGRESS):
            self._socket.close()
            raise OSError(code, os.strerror(code))
        loop = gevent.get_hub().loop
        self._reader = loop.io(self._socket.fileno(), clock.READABLE)
        self._writer = loop.io(self._socket.fileno(), clock.WRITABLE)
        self._reader.start(self._readable)
        self._writer.start(self._writable)

    @property
    def is_ready(self) -> bool:
        return self._connected and not self._unsent and not self.closed

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent) and not self.closed

    def send(self, data: bytes) -> None:
        self._unsent = bytes(self._unsent) + data if self._unsent else data
        self._flush()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.listener = None
            self._reader.close()
            self._writer.close()
            self._socket.close()

    def _flush(self) -> None:
        if self._tunnel_reply is not None:
            return None
        try:
            sent = self._socket.send(self._unsent)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                return self._break(error)
            sent = 0
        self._unsent = memoryview(self._unsent)[sent:] if sent < len(self._unsent) else b""
        if self._unsent and not self._writer.active:
            self._writer.start(self._writable)
        return None

    def _writable(self) -> None:
        self._writer.stop()
        if self._tunnel_reply is not None:
            return self._ask_for_tunnel()
        if not self._connected:
            self._connected = True
            self.handshake_s = monotonic() - self._opened_s
        if self._unsent:
            if self.listener:
                self.listener.held_up()
            self._flush()
        return None

    def _ask_for_tunnel(self) -> None:
        try:
            self._socket.sendall(self._tunnel_request)
        except OSError as error:
            self._break(error)

    def _read_tunnel_reply(self, received: bytes, is_closed: bool) -> None:
        try:
            rest = after_tunnel_reply(received, is_closed)
        except OSError as error:
            return self._break(error)
        if rest is None:
            self._tunnel_reply = received
            return None
        self._tunnel_reply = None
        self._writable()
        if rest:
            self._deliver(rest, monotonic(), stamped=False)
        return None

    def _readable(self) -> None:
        try:
            data, ancillary, _, _ = self._socket.recvmsg(READ_BYTES, 32)
        except BlockingIOError:
            return None
        except OSError as error:
            return self._break(error)
        if self._tunnel_reply is not None:
            return self._read_tunnel_reply(self._tunnel_reply + data, is_closed=not data)
        poll_clock = self._poll_clock
        read_s = now_s = monotonic()
        if ancillary:
            seconds, nanoseconds = _unpack_timespec(ancillary[0][2])
            stamp_s = seconds - poll_clock.unix_minus_monotonic_s + nanoseconds * 1e-9
            if stamp_s < now_s:
                read_s = stamp_s
        if len(data) > WINDOW_MAY_BE_FULL_BYTES and self.listener:
            self.listener.held_up()
        self._deliver(data, read_s, bool(ancillary))
        if poll_clock.alarm.at_s <= now_s < poll_clock.polled_s + STARVED_S:
            poll_clock.alarm.ring()
        return None

    def _deliver(self, data: bytes, read_s: float, stamped: bool) -> None:
        self._hand_over(data, read_s, stamped)

    def _hand_over(self, data: bytes, read_s: float, stamped: bool) -> None:
        """`data` has been decrypted."""
        if self.listener:
            self.listener.received(data, read_s, stamped)
        else:
            self.close()

    def _break(self, error: OSError) -> None:
        listener = self.listener
        self.close()
        if listener:
            listener.broke(error)


class TlsConnection(Connection):
    """TLS runs in memory, above the socket, so that reads keep the kernel's timestamps."""

    def __init__(
        self,
        family: int,
        address: Any,
        poll_clock: clock.PollClock,
        tunnel_request: bytes,
        context: ssl.SSLContext,
        host: str,
    ) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._secured = False
        self._waiting = b""
        super().__init__(family, address, poll_clock, tunnel_request)
        self._advance()
        # The handshake is sent once the socket has connected, when there is a listener to report errors to.
        self._unsent = self._outgoing.read()

    @property
    def is_ready(self) -> bool:
        return self._secured and super().is_ready

    def send(self, data: bytes) -> None:
        self._waiting += data
        self._advance()
        super().send(self._outgoing.read())

    def _advance(self) -> None:
        with suppress(ssl.SSLWantReadError):
            if not self._secured:
                self._tls.do_handshake()
                self._secured = True
            if self._waiting:
                self._tls.write(self._waiting)
                self._waiting = b""

    def _deliver(self, data: bytes, read_s: float, stamped: bool) -> None:
        self._incoming.write(data)
        plain = b""
        ended = not data
        fault = None
        try:
            if not self._secured:
                if self.listener:
                    self.listener.held_up()
                self._advance()
            while self._secured and self._incoming.pending and not ended:
                part = self._tls.read(READ_BYTES)
                plain += part
                ended = not part
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            fault = error.with_traceback(None)
        if plain:
            self._hand_over(plain, read_s, stamped and not ended)
        if fault:
            self._break(fault)
        elif ended:
            self._hand_over(b"", read_s, stamped=False)
        elif self._outgoing.pending and not self.closed:
            super().send(self._outgoing.read())

"""The client's side of an HTTP/2 connection (RFC 9113) that carries one request at a time. It uses no socket.

With one stream on each connection, the server's limit on streams cannot queue a request in the client, and each read's
timestamp belongs to one request. docs/architecture.md says why this is not built on h2 or grpcio.
"""

import struct
from collections.abc import Mapping

import hpack
from msgspec import Struct, field

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
ENABLE_PUSH, INITIAL_WINDOW_SIZE = 2, 4
FRAME_BYTES, DEFAULT_WINDOW, LARGEST = 2**14, 2**16 - 1, 2**31 - 1
REFILL_BYTES = 2**24
MAX_HEADER_BYTES = 2**16
NO_TABLE = b"\x20"
"""Opens each header block, and says that our blocks use no dynamic table. So any connection can send any block."""
_HEAD = struct.Struct(">IBI")
"""A frame's length and type, its flags, and its stream."""


def encode_headers(headers: Mapping[str, str]) -> bytes:
    """Encode part of a header block. Parts can be joined, as none refers to another."""
    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    return b"".join(b"\x10%s%s%s%s" % (_length(name), name, _length(value), value) for name, value in fields)


def _length(text: bytes) -> bytes:
    return bytes(hpack.hpack.encode_integer(len(text), 7))


def encode_request(header_block: bytes, *body: bytes) -> bytes:
    """Make the argument of `Http2.start`."""
    return b"".join([(len(header_block) + 1).to_bytes(4), NO_TABLE, header_block, *body])


class Piece(Struct):
    """What one read added to the reply."""

    headers: dict[bytes, bytes] = field(default_factory=dict)
    """Trailers are given in the same way."""
    body: bytes = b""
    ended: bool = False
    reset_code: int | None = None
    was_ignored: bool = False
    """Whether the server is shutting the connection down, and says that it did not begin this request."""
    malformed: str | None = None
    ends_read: bool = False
    """Whether nothing followed it in that read."""


class Http2:
    def __init__(self) -> None:
        self.is_going_away = False
        self._has_settings = self._is_open = False
        self._stream = -1
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._incoming = self._header_block = b""
        self._block_ends_stream = False
        self._unsent = memoryview(b"")
        self._window = self._stream_window = self._initial_window = DEFAULT_WINDOW
        self._received_bytes = 0
        self._outgoing: list[bytes | memoryview] = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
        self._write(SETTINGS, 0, 0, struct.pack(">HIHI", ENABLE_PUSH, 0, INITIAL_WINDOW_SIZE, LARGEST))
        self._write(WINDOW_UPDATE, 0, 0, (LARGEST - DEFAULT_WINDOW).to_bytes(4))

    @property
    def is_ready(self) -> bool:
        """Whether it has been set up, and is free for a request."""
        return self._has_settings and not (self._is_open or self._unsent or self.is_going_away)

    @property
    def is_blocked(self) -> bool:
        """Whether part of the request waits for the server to open its window."""
        return bool(self._unsent)

    def start(self, request: bytes) -> None:
        self._stream += 2
        self._is_open = True
        self._stream_window = self._initial_window
        self.is_going_away |= self._stream == LARGEST
        body_start = 4 + int.from_bytes(request[:4])
        for start in range(4, body_start, FRAME_BYTES):
            end = min(start + FRAME_BYTES, body_start)
            kind = HEADERS if start == 4 else CONTINUATION
            flags = END_HEADERS if end == body_start else 0
            self._write(kind, flags, self._stream, request[start:end])
        self._unsent = memoryview(request)[body_start:]
        self._write_body()

    def take_outgoing(self) -> bytes:
        outgoing, self._outgoing = self._outgoing, []
        return b"".join(outgoing)

    def feed(self, data: bytes) -> Piece | None:
        """Return None if the read had nothing for the request that is under way."""
        data = self._incoming + data
        start = 0
        piece = Piece()
        has_news = False
        try:
            while len(data) - start >= _HEAD.size:
                length_and_kind, flags, stream = _HEAD.unpack_from(data, start)
                length, kind = divmod(length_and_kind, 256)
                if length > FRAME_BYTES or not (self._has_settings or kind == SETTINGS):
                    raise ValueError("the server does not speak HTTP/2 on this port")
                end = start + _HEAD.size + length
                if end > len(data):
                    break
                is_ours = self._is_open and stream & LARGEST == self._stream
                self._read(kind, flags, stream, data[end - length : end], piece if is_ours else None)
                if kind == GOAWAY and int.from_bytes(data[end - length :][:4]) & LARGEST < self._stream:
                    piece.was_ignored = is_ours = self._is_open
                self._is_open &= not (piece.ended or piece.was_ignored)
                start = end
                piece.ends_read = is_ours
                has_news |= is_ours and kind != WINDOW_UPDATE
        except (ValueError, IndexError, struct.error, hpack.HPACKError) as error:
            self.is_going_away = True
            return Piece(malformed=str(error))
        self._incoming = data[start:]
        if self._unsent and self._is_open:
            self._write_body()
        return piece if has_news else None

    def _read(self, kind: int, flags: int, stream: int, payload: bytes, piece: Piece | None) -> None:
        """`piece` is None unless the frame belongs to the request that is under way."""
        if kind == DATA:
            self._refill(len(payload))
            if piece:
                piece.body += _unpadded(payload, flags)
                piece.ended = bool(flags & END_STREAM)
        elif kind in (HEADERS, CONTINUATION):
            self._read_headers(kind, flags, payload, piece)
        elif kind == WINDOW_UPDATE and not stream:
            self._window += int.from_bytes(payload) & LARGEST
        elif kind == WINDOW_UPDATE and piece:
            self._stream_window += int.from_bytes(payload) & LARGEST
        elif kind == RST_STREAM and piece:
            piece.ended = True
            piece.reset_code = int.from_bytes(payload)
        elif kind == PING and not flags & ACK:
            self._write(PING, ACK, 0, payload)
        elif kind == SETTINGS and not flags & ACK:
            window = dict(struct.iter_unpack(">HI", payload)).get(INITIAL_WINDOW_SIZE, self._initial_window)
            self._stream_window += window - self._initial_window
            self._initial_window = window
            self._has_settings = True
            self._write(SETTINGS, ACK, 0, b"")
        elif kind == GOAWAY:
            self.is_going_away = True

    def _read_headers(self, kind: int, flags: int, payload: bytes, piece: Piece | None) -> None:
        """Every block is decoded, even of a stream that has ended, since it may change the decoder's table."""
        if kind == HEADERS:
            payload = _unpadded(payload, flags)
            if flags & PRIORITY:
                payload = payload[5:]
            self._block_ends_stream = bool(flags & END_STREAM)
        self._header_block += payload
        if len(self._header_block) > MAX_HEADER_BYTES:
            raise ValueError(f"its headers passed {MAX_HEADER_BYTES} bytes")
        if flags & END_HEADERS:
            headers = self._decoder.decode(self._header_block, raw=True)
            self._header_block = b""
            if piece:
                piece.headers.update(headers)
                piece.ended = self._block_ends_stream

    def _refill(self, received_bytes: int) -> None:
        """A stream's own window is larger than any reply that we accept, so only the connection's needs this."""
        self._received_bytes += received_bytes
        if self._received_bytes >= REFILL_BYTES:
            self._write(WINDOW_UPDATE, 0, 0, self._received_bytes.to_bytes(4))
            self._received_bytes = 0

    def _write_body(self) -> None:
        while (size := min(len(self._unsent), FRAME_BYTES, self._window, self._stream_window)) > 0:
            part, self._unsent = self._unsent[:size], self._unsent[size:]
            self._window -= size
            self._stream_window -= size
            self._write(DATA, 0 if self._unsent else END_STREAM, self._stream, part)
        if not self._unsent:
            self._unsent = memoryview(b"")  # An empty slice would keep the whole request in memory.

    def _write(self, kind: int, flags: int, stream: int, payload: bytes | memoryview) -> None:
        self._outgoing += _HEAD.pack(len(payload) << 8 | kind, flags, stream), payload


def _unpadded(payload: bytes, flags: int) -> bytes:
    return payload[1 : len(payload) - payload[0]] if flags & PADDED else payload

"""Connections that speak HTTP/2. Their listener gets pieces of its reply, in place of bytes."""

from functools import cached_property

from harness.generator.connection import Connection, TlsConnection
from harness.generator.grpc.http2 import Http2


class GrpcConnection(Connection):
    @cached_property
    def _http2(self) -> Http2:
        return Http2()

    @property
    def is_ready(self) -> bool:
        return self._http2.is_ready and super().is_ready

    def send(self, data: bytes) -> None:
        self._http2.start(data)
        self._send_frames()

    def _send_frames(self) -> None:
        if self.closed:
            return
        if frames := self._http2.take_outgoing():
            super().send(frames)

    def _writable(self) -> None:
        super()._writable()
        self._send_frames()

    def _hand_over(self, data: bytes, read_s: float, stamped: bool) -> None:
        if not data:
            return super()._hand_over(data, read_s, stamped)
        if self._http2.is_blocked and self.listener:
            self.listener.held_up()
        piece = self._http2.feed(data)
        if piece and piece.was_ignored:
            if self.listener:
                self.listener.was_ignored()
            else:
                self.close()
        elif piece and self.listener:
            self.listener.received(piece, read_s, stamped and piece.ends_read)
        elif self._http2.is_going_away and not self.listener:
            self.close()
        return self._send_frames()


class TlsGrpcConnection(GrpcConnection, TlsConnection):
    pass
